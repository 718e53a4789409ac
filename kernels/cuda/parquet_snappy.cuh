// Snappy decompression.
//
// Common compressors emit independent fragments of 64 KiB of output. One kernel finds their input
// offsets, and the next decompresses each with one warp. The format does not guarantee this, so a
// stream with a fragment that fails is marked as unsplittable, and one warp then decompresses all
// of it.

constexpr u32 FRAGMENT_BYTES = 1 << 16;
// The maximum length of a copy. Only a literal can be longer.
constexpr u32 MAX_COPY_LENGTH = 64;
// A parse that starts inside an element almost always resynchronizes within this many bytes.
constexpr u32 RESYNC_BYTES = 160;

// A compressed stream without its length prefix. Both sizes are below 2^31.
struct SnappyStream {
    u64 input, output;
    u32 input_size, output_size;
    u32 first_fragment;
    u32 row_group_index;
    u64 is_unsplittable;
};
ASSERT_SIZE(SnappyStream, 40);
ASSERT_OFFSET(SnappyStream, input, 0);
ASSERT_OFFSET(SnappyStream, output, 8);
ASSERT_OFFSET(SnappyStream, input_size, 16);
ASSERT_OFFSET(SnappyStream, output_size, 20);
ASSERT_OFFSET(SnappyStream, first_fragment, 24);
ASSERT_OFFSET(SnappyStream, row_group_index, 28);
ASSERT_OFFSET(SnappyStream, is_unsplittable, 32);

struct Element {
    u32 size;    // input bytes
    u32 length;  // output bytes
    u32 offset;  // the backward distance of a copy
    bool is_literal;
};

// `next_bytes` holds the four bytes that follow `tag`.
DEV Element parse_element(u32 tag, u32 next_bytes) {
    u32 element_type = tag & 3, upper_bits = tag >> 2;
    if (element_type == 0) {
        u32 length_byte_count = upper_bits < 60 ? 0 : upper_bits - 59;
        u32 length = (length_byte_count ? min(next_bytes & ~0u >> 32 - 8 * length_byte_count, 0x7fffff00u) : upper_bits) + 1;
        return Element{1 + length_byte_count + length, length, 0, true};
    }
    if (element_type == 1) return Element{2, (upper_bits & 7) + 4, tag >> 5 << 8 | next_bytes & 0xff, false};
    return Element{element_type == 2 ? 3u : 5u, upper_bits + 1, element_type == 2 ? next_bytes & 0xffff : next_bytes, false};
}

// Parses only the size and length of an element, which usually takes a single load.
DEV Element parse_element_size(u64 address) {
    u32 tag = load<u8>(address, 0);
    return parse_element(tag, (tag & 0xf3) == 0xf0 ? load_unaligned_u32(address + 1) : 0);
}

struct Position {
    u32 input, output;
};

DEV Position skip_element(u64 input, Position position) {
    Element element = parse_element_size(input + position.input);
    return Position{position.input + element.size, position.output + element.length};
}

// Skips elements until either limit is reached.
DEV Position skip_elements(u64 input, Position position, u32 input_limit, u32 output_limit) {
    while (position.input < input_limit && position.output < output_limit) position = skip_element(input, position);
    return position;
}

// Guesses the offset of the first element at or after `range_start`. Sorted numbers produce
// patterns in which a misaligned parse never resynchronizes, so the parse advances by one byte at
// each element that compressors do not emit.
DEV u32 guess_element_offset(u64 input, u32 range_start) {
    constexpr u32 LONG_OFFSET_COPY_SIZE = 5;
    u32 position = range_start - RESYNC_BYTES;
    for (bool follows_literal = false; position < range_start;) {
        Element element = parse_element_size(input + position);
        bool is_implausible = element.is_literal ? follows_literal || element.size > MAX_COPY_LENGTH : element.size == LONG_OFFSET_COPY_SIZE;
        follows_literal = element.is_literal && !is_implausible;
        position += is_implausible ? 1 : element.size;
    }
    return position;
}

// Returns where the parse from `position` exits the byte range that ends at `range_end`, given that
// the parse from `guess` exits it at `exit`. The two parses are usually identical or converge
// quickly.
DEV Position correct_exit_position(const SnappyStream& stream, Position position, Position guess, Position exit, u32 range_end) {
    while (position.input != guess.input) {
        if (position.input >= range_end || position.output >= stream.output_size) return position;
        if (guess.input < position.input) guess = skip_element(stream.input, guess);
        else position = skip_element(stream.input, position);
    }
    return Position{exit.input, position.output + exit.output - guess.output};
}

// Arguments: streams, stream count, fragment offsets (output). One block per stream. Each thread
// guesses the first element of its byte range and parses from there. One thread then chains the
// ranges and corrects the wrong guesses.
KERNEL find_fragment_offsets(const Args args) {
    __shared__ Position entries[BLOCK], exits[BLOCK];
    for (u32 stream_index = blockIdx.x; stream_index < args.at[1]; stream_index += gridDim.x) {
        SnappyStream stream = ((const SnappyStream*)args.at[0])[stream_index];
        if (stream.output_size <= FRAGMENT_BYTES) continue;
        u32 range_size = max(stream.input_size / BLOCK + 1, RESYNC_BYTES);
        auto get_range_start = [&](u32 thread) { return min(thread * range_size, stream.input_size); };
        u32 range_start = get_range_start(threadIdx.x), range_end = get_range_start(threadIdx.x + 1);

        u32 guess = range_start < range_end && range_start > 0 ? guess_element_offset(stream.input, range_start) : range_start;
        entries[threadIdx.x] = Position{guess, 0};
        exits[threadIdx.x] = skip_elements(stream.input, Position{guess, 0}, range_end, ~0u);
        __syncthreads();

        if (threadIdx.x == 0) {
            Position position{0, 0};
            for (u32 thread = 0; thread < BLOCK; thread++) {
                Position guessed = entries[thread];
                entries[thread] = position;
                position = correct_exit_position(stream, position, guessed, exits[thread], get_range_start(thread + 1));
                exits[thread] = position;
            }
        }
        __syncthreads();

        Position position = entries[threadIdx.x];
        u32 output_end = min(exits[threadIdx.x].output, stream.output_size);
        for (u64 fragment = ((u64)position.output + FRAGMENT_BYTES - 1) / FRAGMENT_BYTES; fragment * FRAGMENT_BYTES < output_end; fragment++) {
            position = skip_elements(stream.input, position, range_end, fragment * FRAGMENT_BYTES);
            ((u32*)args.at[2])[stream.first_fragment + fragment] = position.input;
        }
        __syncthreads();
    }
}

DEV void copy_literal(u8* output, u64 input, u32 length) {
    u32 head_size = min((u32)(-(u64)output % 8), length), word_count = (length - head_size) / 8, tail_offset = head_size + word_count * 8;
    if (get_lane_index() < head_size) output[get_lane_index()] = load<u8>(input, get_lane_index());
#pragma unroll 4
    for (u32 word = get_lane_index(); word < word_count; word += WARP) ((u64*)(output + head_size))[word] = load_unaligned_u64(input + head_size + word * 8);
    if (tail_offset + get_lane_index() < length) output[tail_offset + get_lane_index()] = load<u8>(input, tail_offset + get_lane_index());
}

// Returns the mask of lanes at which elements start, given that one starts at lane 0. Uses pointer
// doubling: each lane extends its chain with that of the last lane that it has reached.
DEV u32 find_element_starts(u32 size) {
    u32 chain = 1u << get_lane_index() | (size < WARP - get_lane_index() ? 1u << get_lane_index() + size : 0);
#pragma unroll
    for (u32 round = 0; round < 4; round++) chain |= __shfl_sync(ALL_LANES, chain, 31 - __clz(chain));
    return __shfl_sync(ALL_LANES, chain, 0);
}

// Decompresses with one warp. Returns false unless the input produces exactly `output_size` bytes.
// Each iteration speculatively parses an element at each of the next 32 bytes, keeps those that
// start an element, and writes their output with one byte per lane.
DEV bool decompress_elements(u64 input, u32 input_size, u8* output, u32 output_size) {
    constexpr u32 INPUT_FLAG = 1u << 31;
    u32 input_offset = 0, output_offset = 0;
    while (input_offset < input_size) {
        u32 position = input_offset + get_lane_index();
        u64 bytes = load_unaligned_u64(input + position);
        Element element = parse_element((u8)bytes, bytes >> 8);
        u32 start_mask = find_element_starts(element.size);
        if (input_size - input_offset < WARP) start_mask &= (1u << input_size - input_offset) - 1;
        u32 last_lane = 31 - __clz(start_mask);
        bool is_element_start = start_mask >> get_lane_index() & 1;
        u32 length = is_element_start ? element.length : 0;
        u32 end = output_offset + compute_warp_prefix_sum(length), start = end - length;
        bool is_corrupt = element.size > input_size - position || end > output_size || end < start ||
                        !element.is_literal && element.offset - 1 >= start;
        if (__any_sync(ALL_LANES, is_element_start && is_corrupt)) return false;

        // The difference between a byte's source offset and its output offset.
        u32 source_delta = element.is_literal ? INPUT_FLAG + position + element.size - end : -element.offset;
        u32 step_end = __shfl_sync(ALL_LANES, end, last_lane), last_length = __shfl_sync(ALL_LANES, length, last_lane);
        input_offset = __shfl_sync(ALL_LANES, position + element.size, last_lane);
        u32 short_end = last_length > MAX_COPY_LENGTH ? step_end - last_length : step_end;

        for (; output_offset < short_end; output_offset += WARP) {
            u32 output_index = output_offset + get_lane_index(), element_lane = 0;
#pragma unroll
            for (u32 half = WARP / 2; half > 0; half /= 2)
                if (__shfl_sync(ALL_LANES, end, element_lane + half - 1) <= output_index) element_lane += half;
            u32 source = output_index + __shfl_sync(ALL_LANES, source_delta, element_lane);
            if (output_index >= short_end) source = INPUT_FLAG;
            // If another lane is writing the source byte in this step, use that lane's source.
            while (__any_sync(ALL_LANES, (i32)source >= (i32)output_offset)) {
                u32 forwarded_source = __shfl_sync(ALL_LANES, source, source - output_offset);
                if ((i32)source >= (i32)output_offset) source = forwarded_source;
            }
            if (output_index < short_end) output[output_index] = source & INPUT_FLAG ? load<u8>(input, source - INPUT_FLAG) : output[source];
            __syncwarp();
        }
        if (short_end < step_end) {
            copy_literal(output + short_end, input + input_offset - last_length, last_length);
            __syncwarp();
        }
        output_offset = step_end;
    }
    return output_offset == output_size;
}

// Arguments: streams, stream index of each fragment, fragment count, fragment offsets, task
// counter.
KERNEL decompress_fragments(const Args args) {
    for_each_warp_task(args.at[4], args.at[2], [&](u32 fragment_index) {
        SnappyStream& stream = ((SnappyStream*)args.at[0])[load<u32>(args.at[1], fragment_index)];
        u32 output_offset = (fragment_index - stream.first_fragment) * FRAGMENT_BYTES, remaining = stream.output_size - output_offset;
        u32 range_start = output_offset ? load<u32>(args.at[3], fragment_index) : 0;
        u32 range_end = remaining > FRAGMENT_BYTES ? load<u32>(args.at[3], fragment_index + 1) : stream.input_size;
        bool is_valid = range_start <= range_end && range_end <= stream.input_size &&
                       decompress_elements(stream.input + range_start, range_end - range_start, (u8*)stream.output + output_offset, min(remaining, FRAGMENT_BYTES));
        if (!is_valid) raise_flag((u64)&stream.is_unsplittable);
    });
}

// Arguments: streams, stream count, error word.
KERNEL decompress_unsplittable_streams(const Args args) {
    for (u32 stream_index = get_thread_index() / WARP; stream_index < args.at[1]; stream_index += get_thread_count() / WARP) {
        SnappyStream stream = ((const SnappyStream*)args.at[0])[stream_index];
        if (stream.is_unsplittable && !decompress_elements(stream.input, stream.input_size, (u8*)stream.output, stream.output_size))
            report_corrupt_page(args.at[2], stream.row_group_index);
    }
}
