// Decoders for Parquet's encodings. All lanes of a warp hold the same decoder state.
//
// `take_values(rank, count)` consumes the next `count` values, at most 32, and returns to each lane
// the value at index `rank` among them. After a failure a decoder returns undefined values, but
// never reads out of bounds.

struct Cursor {
    u64 position, end;
    bool has_failed = false;

    DEV u64 count_remaining() const { return end - position; }

    // Consumes `byte_count` bytes and returns their address.
    DEV u64 skip_bytes(u64 byte_count) {
        u64 start = position;
        if (byte_count > count_remaining()) has_failed = true;
        else position += byte_count;
        return start;
    }

    DEV u32 read_byte() { return load<u8>(skip_bytes(1), 0); }

    DEV u64 read_varint() {
        u64 value = 0;
        for (u32 shift = 0; shift < 64; shift += 7) {
            u64 next_byte = read_byte();
            value |= (next_byte & 127) << shift;
            if (next_byte < 128) return value;
        }
        has_failed = true;
        return 0;
    }

    DEV u64 read_zigzag() {
        u64 value = read_varint();
        return value >> 1 ^ -(value & 1);
    }

    // Consumes a 32-bit length and that many bytes, and returns a cursor over those bytes.
    DEV Cursor read_length_prefixed() {
        u32 length = load_unaligned_u32(skip_bytes(4));
        u64 start = has_failed ? position : skip_bytes(length);
        return Cursor{start, position, has_failed};
    }
};

// The RLE/bit-packing hybrid encoding.
struct RleDecoder {
    Cursor input;
    u32 width;
    // The current run. An RLE run is read as bit-packed values with a stride of zero.
    u32 remaining = 0, stride = 0;
    u64 start = 0, bit_offset = 0;

    DEV bool read_next_run() {
        u64 header = input.read_varint();
        u64 count = header >> 1;
        if (count > (header & 1 ? 1u << 28 : 0x7fffffffu)) count = 0;
        start = input.position;
        bit_offset = 0;
        if (header & 1) {
            // Some writers omit the padding of the last run.
            u64 byte_count = min(count * width, input.count_remaining());
            remaining = byte_count == count * width ? count * 8 : byte_count * 8 / width;
            stride = width;
            input.skip_bytes(((u64)remaining * width + 7) / 8);
        } else {
            remaining = count;
            stride = 0;
            input.skip_bytes((width + 7) / 8);
            if (width % 8 && load<u8>(start, width / 8 * !input.has_failed) >> width % 8) remaining = 0;
        }
        if (remaining == 0) input.has_failed = true;
        return !input.has_failed;
    }

    // Whether no run failed, and only zero padding follows the current one. The parquet crate reads
    // ahead up to a zero header, so it reports a corrupt run even if no row needs that run.
    DEV bool is_complete() const { return !input.has_failed && (input.count_remaining() == 0 || load<u8>(input.position, 0) == 0); }

    DEV u32 peek_value(u32 index) const { return load_bits(start, bit_offset + (u64)index * stride) & (u32)((1ull << width) - 1); }

    DEV void skip_values(u32 count) {
        remaining -= count;
        bit_offset += (u64)count * stride;
    }

    DEV u32 take_values(u32 rank, u32 count) {
        u32 value = 0;
        for (u32 taken_count = 0; taken_count < count && !input.has_failed && (remaining || read_next_run());) {
            u32 batch_count = min(remaining, count - taken_count);
            if (rank - taken_count < batch_count) value = peek_value(rank - taken_count);
            skip_values(batch_count);
            taken_count += batch_count;
        }
        return value;
    }
};

// DELTA_BINARY_PACKED.
struct DeltaDecoder {
    Cursor input;
    // The size of the physical type: 32 or 64.
    u32 value_bits;
    u32 miniblock_count = 0, values_per_miniblock = 0;
    u64 remaining_value_count = 0, last_value = 0, min_delta = 0;
    // The address and count of the current block's unread miniblock bit widths.
    u64 widths = 0;
    u32 remaining_width_count = 0;
    // The current miniblock. The page's first value is treated as a miniblock with one delta from
    // zero.
    u32 remaining = 1, width = 0;
    u64 start = 0, bit_offset = 0;

    // Reads the first value or a block's minimum delta, which must fit the physical type.
    DEV u64 read_signed_value() {
        u64 value = input.read_zigzag();
        if (value_bits == 32 && (i64)value != (i32)value) input.has_failed = true;
        return value;
    }

    // Reads the header of a page that has `row_count` rows.
    DEV void read_header(u32 row_count) {
        u64 values_per_block = input.read_varint(), declared_miniblock_count = input.read_varint();
        remaining_value_count = input.read_varint();
        min_delta = read_signed_value();
        start = input.position;
        if (remaining_value_count > row_count || values_per_block - 1 >= 1 << 24 || values_per_block % 128 || declared_miniblock_count - 1 >= values_per_block || (u32)values_per_block % ((u32)declared_miniblock_count * 32)) {
            input.has_failed = true;
            return;
        }
        miniblock_count = declared_miniblock_count;
        values_per_miniblock = (u32)values_per_block / miniblock_count;
    }

    DEV bool read_next_miniblock() {
        if (remaining_width_count == 0) {
            min_delta = read_signed_value();
            widths = input.skip_bytes(miniblock_count);
            remaining_width_count = miniblock_count;
        }
        if (input.has_failed) return false;
        width = load<u8>(widths++, 0);
        remaining_width_count--;
        remaining = min((u64)values_per_miniblock, remaining_value_count);
        start = input.skip_bytes(((u64)remaining * width + 7) / 8);
        bit_offset = 0;
        if (width > value_bits) input.has_failed = true;
        return !input.has_failed;
    }

    DEV u64 take_values(u32 rank, u32 count) {
        if (count > remaining_value_count) input.has_failed = true;
        u64 delta = 0;
        for (u32 taken_count = 0; taken_count < count && !input.has_failed && (remaining || read_next_miniblock());) {
            u32 batch_count = min(remaining, count - taken_count);
            if (get_lane_index() - taken_count < batch_count) {
                u64 value_offset = bit_offset + (get_lane_index() - taken_count) * width;
                u64 bits = (u64)load_bits(start, value_offset + 32) << 32 | load_bits(start, value_offset);
                delta = min_delta + (width < 64 ? bits & (1ull << width) - 1 : bits);
            }
            remaining -= batch_count;
            remaining_value_count -= batch_count;
            bit_offset += batch_count * width;
            taken_count += batch_count;
        }
        u64 value = last_value + compute_warp_prefix_sum(delta);
        last_value = __shfl_sync(ALL_LANES, value, WARP - 1);
        return __shfl_sync(ALL_LANES, value, rank);
    }
};

DEV bool is_utf8(String string) {
    u64 all_bits = 0;
#pragma unroll 4
    for (u32 offset = 0; offset < string.length; offset += 8) all_bits |= load_string_word(string, offset);
    if (!(all_bits & HIGH_BITS)) return true;
    for (u32 offset = 0; offset < string.length;) {
        u32 lead_byte = string.bytes[offset++];
        if (lead_byte < 0x80) continue;
        u32 continuation_count = __clz(~(lead_byte << 24)) - 1, code_point = lead_byte & 0x3f >> continuation_count;
        if (continuation_count - 1 > 2 || continuation_count > string.length - offset) return false;
        u32 min_code_point = continuation_count == 1 ? 0x80 : continuation_count == 2 ? 0x800 : 0x10000;
        for (; continuation_count > 0; continuation_count--) {
            u32 next_byte = string.bytes[offset++];
            if (next_byte >> 6 != 2) return false;
            code_point = code_point << 6 | next_byte & 0x3f;
        }
        if (code_point < min_code_point || code_point > 0x10ffff || code_point >> 11 == 0x1b) return false;
    }
    return true;
}

// PLAIN strings. Each length must be read to locate the next, so this serial dependency chain reads
// from a window of the page in shared memory, whose latency is a tenth of global memory's.
struct PlainStringDecoder {
    static constexpr u32 WINDOW_WORDS = 512;

    Cursor input;
    // The offset of the next length within the window. Initially past the end, which forces a load.
    u32 offset = WINDOW_WORDS * 4;

    DEV String take_values(u32 rank, u32 count) {
        __shared__ u32 windows[BLOCK / WARP][WINDOW_WORDS];
        u32* window = windows[threadIdx.x / WARP];
        // Each lane validates its own length afterwards, to keep the dependency chain short.
        u32 consumed = 0, start = 0, length = 0;
        for (u32 index = 0; index < count; index++) {
            if (offset >= (WINDOW_WORDS - 1) * 4) {
                offset = (input.position + consumed) % 4;
                u64 window_address = input.position + consumed - offset;
                __syncwarp();
#pragma unroll
                for (u32 word = get_lane_index(); word < WINDOW_WORDS; word += WARP)
                    window[word] = window_address + word * 4 < input.end ? load<u32>(window_address, word) : 0;
                __syncwarp();
            }
            u32 next_length = __funnelshift_r(window[offset / 4], window[offset / 4 + 1], offset * 8);
            if (index == rank) start = consumed, length = next_length;
            consumed += 4 + next_length;
            offset += 4 + next_length;
        }
        String string{(const u8*)input.position + start + 4, length};
        bool is_corrupt = rank < count && (4ull + start + length > input.count_remaining() || !is_utf8(string));
        if (__any_sync(ALL_LANES, is_corrupt)) input.has_failed = true;
        input.skip_bytes(consumed);
        return string;
    }
};
