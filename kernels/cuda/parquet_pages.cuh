// Decodes pages, with one warp per page. `collect_page_statistics` computes the value range of each
// column and locates the strings of its dictionaries. The host then chooses the output widths, and
// `decode_pages` writes the rows.

enum Encoding : u32 { DICTIONARY_PAGE, PLAIN, DICTIONARY_INDICES, RLE, DELTA };
enum LevelLayout : u32 { NO_LEVELS, PREFIXED_LEVELS, SEPARATE_LEVELS };
// DECIMAL is big-endian. DICTIONARY_CODES is a string column that stays dictionary-encoded.
enum ValueType : u32 { BOOLEAN, SIGNED, UNSIGNED, FLOAT, DECIMAL, STRING, DICTIONARY_CODES };

// The number of independent loads that a lane keeps in flight.
constexpr u32 LOADS_IN_FLIGHT = 4;

struct PageTask {
    u64 data, levels;
    u64 dictionary;  // the address of the dictionary's values, if they have a fixed width
    u32 data_size, levels_size;
    u32 row_count, first_row;
    u32 entry_count, first_entry;
    Encoding encoding;
    LevelLayout level_layout;
    u32 column_index, row_group_index;
    u32 max_valid_count;  // row_count minus the NULLs that a v2 header declares
    u32 max_index_width;  // in bits, at most 32
};
ASSERT_SIZE(PageTask, 72);
ASSERT_OFFSET(PageTask, data, 0);
ASSERT_OFFSET(PageTask, levels, 8);
ASSERT_OFFSET(PageTask, dictionary, 16);
ASSERT_OFFSET(PageTask, data_size, 24);
ASSERT_OFFSET(PageTask, levels_size, 28);
ASSERT_OFFSET(PageTask, row_count, 32);
ASSERT_OFFSET(PageTask, first_row, 36);
ASSERT_OFFSET(PageTask, entry_count, 40);
ASSERT_OFFSET(PageTask, first_entry, 44);
ASSERT_OFFSET(PageTask, encoding, 48);
ASSERT_OFFSET(PageTask, level_layout, 52);
ASSERT_OFFSET(PageTask, column_index, 56);
ASSERT_OFFSET(PageTask, row_group_index, 60);
ASSERT_OFFSET(PageTask, max_valid_count, 64);
ASSERT_OFFSET(PageTask, max_index_width, 68);

struct DecodeTarget {
    u64 values;    // for STRING, the addresses
    u64 lengths;   // for STRING only
    u64 validity;  // zeroed
    u64 entry_addresses, entry_lengths, entry_codes;
    Wide base;
    ValueType value_type;
    u32 stored_width, width, padding;
};
ASSERT_SIZE(DecodeTarget, 80);
ASSERT_OFFSET(DecodeTarget, values, 0);
ASSERT_OFFSET(DecodeTarget, lengths, 8);
ASSERT_OFFSET(DecodeTarget, validity, 16);
ASSERT_OFFSET(DecodeTarget, entry_addresses, 24);
ASSERT_OFFSET(DecodeTarget, entry_lengths, 32);
ASSERT_OFFSET(DecodeTarget, entry_codes, 40);
ASSERT_OFFSET(DecodeTarget, base, 48);
ASSERT_OFFSET(DecodeTarget, value_type, 64);
ASSERT_OFFSET(DecodeTarget, stored_width, 68);
ASSERT_OFFSET(DecodeTarget, width, 72);
ASSERT_OFFSET(DecodeTarget, padding, 76);

// Zero-initialized. Values are compared as unsigned, so signed values have their top bit flipped.
struct ColumnStatistics {
    u64 inverted_minimum, maximum;
    u32 has_nulls, has_nan, exceeds_64_bits, max_string_length;
};
ASSERT_SIZE(ColumnStatistics, 32);
ASSERT_OFFSET(ColumnStatistics, inverted_minimum, 0);
ASSERT_OFFSET(ColumnStatistics, maximum, 8);
ASSERT_OFFSET(ColumnStatistics, has_nulls, 16);
ASSERT_OFFSET(ColumnStatistics, has_nan, 20);
ASSERT_OFFSET(ColumnStatistics, exceeds_64_bits, 24);
ASSERT_OFFSET(ColumnStatistics, max_string_length, 28);

struct PageSections {
    RleDecoder levels;
    Cursor values;
};

DEV PageSections split_page(const PageTask& page) {
    Cursor values{page.data, page.data + page.data_size};
    Cursor levels = page.level_layout == PREFIXED_LEVELS ? values.read_length_prefixed() : Cursor{page.levels, page.levels + page.levels_size};
    return PageSections{RleDecoder{levels, 1}, values};
}

// Sign- or zero-extends the low `stored_width` bytes of `bits`, according to the column's type.
DEV u64 extend_to_u64(const DecodeTarget& target, u64 bits) {
    if (target.stored_width == 8) return bits;
    return target.value_type == SIGNED ? (u64)(i64)(i32)bits : (u32)bits;
}

DEV i128 extend_to_i128(const DecodeTarget& target, u64 bits) {
    bits = extend_to_u64(target, bits);
    return target.value_type == SIGNED ? (i128)(i64)bits : (i128)bits;
}

DEV i128 load_stored_value(const DecodeTarget& target, u64 values, u32 index) {
    u64 address = values + (u64)index * target.stored_width;
    if (target.value_type != DECIMAL) return extend_to_i128(target, load_unaligned_u64(address));
    u128 bits = join_words(swap_bytes(load_unaligned_u64(address + 8)), swap_bytes(load_unaligned_u64(address)));
    return (i128)bits >> 128 - 8 * target.stored_width;
}

DEV void reduce_warp_maximum(u64* address, u64 value) {
    for (u32 distance = WARP / 2; distance > 0; distance /= 2) value = max(value, (u64)__shfl_xor_sync(ALL_LANES, value, distance));
    if (get_lane_index() == 0) atomicMax(address, value);
}

// Updates `statistics` with every value that `decode_pages` can read from the page. Reads no
// levels.
DEV bool collect_numeric_statistics(const PageTask& page, const DecodeTarget& target, ColumnStatistics& statistics) {
    Cursor values = split_page(page).values;
    u64 inverted_minimum = 0, maximum = 0;
    bool has_nan = false, exceeds_64_bits = false;
    auto record_value = [&](i128 value) {
        u64 key = (u64)value ^ (u64)(target.value_type != UNSIGNED) << 63;
        inverted_minimum = max(inverted_minimum, ~key);
        maximum = max(maximum, key);
        exceeds_64_bits |= value != (i64)value;
        has_nan |= target.stored_width == 4 ? (u32)value << 1 > 0xffu << 24 : (u64)value << 1 > 0x7ffull << 53;
    };
    if (page.encoding == DELTA) {
        DeltaDecoder deltas{values, target.stored_width * 8};
        deltas.read_header(page.row_count);
        for (u32 remaining = deltas.remaining_value_count; remaining > 0 && !deltas.input.has_failed; remaining -= min(remaining, WARP)) {
            u64 value = deltas.take_values(get_lane_index(), min(remaining, WARP));
            if (get_lane_index() < remaining) record_value(extend_to_i128(target, value));
        }
        values = deltas.input;
    } else {
        u32 count = min((u32)values.count_remaining() / target.stored_width, page.row_count);
        for (u32 first_index = get_lane_index(); first_index < count; first_index += LOADS_IN_FLIGHT * WARP) {
            auto get_index = [&](u32 step) { return min(first_index + step * WARP, count - 1); };
            if (target.value_type == DECIMAL) {
                for (u32 step = 0; step < LOADS_IN_FLIGHT; step++) record_value(load_stored_value(target, values.position, get_index(step)));
                continue;
            }
            u64 bits[LOADS_IN_FLIGHT];
#pragma unroll
            for (u32 step = 0; step < LOADS_IN_FLIGHT; step++) bits[step] = load_unaligned_u64(values.position + get_index(step) * target.stored_width);
#pragma unroll
            for (u32 step = 0; step < LOADS_IN_FLIGHT; step++) record_value(extend_to_i128(target, bits[step]));
        }
    }
    reduce_warp_maximum(&statistics.inverted_minimum, inverted_minimum);
    reduce_warp_maximum(&statistics.maximum, maximum);
    if (has_nan && target.value_type == FLOAT) raise_flag((u64)&statistics.has_nan);
    if (exceeds_64_bits && target.value_type == DECIMAL) raise_flag((u64)&statistics.exceeds_64_bits);
    return !values.has_failed;
}

DEV bool locate_dictionary_entries(const PageTask& page, const DecodeTarget& target, ColumnStatistics& statistics) {
    PlainStringDecoder strings{split_page(page).values};
    u32 max_string_length = 0;
    for (u32 row_offset = 0; row_offset < page.row_count && !strings.input.has_failed; row_offset += WARP) {
        String string = strings.take_values(get_lane_index(), min(page.row_count - row_offset, WARP));
        max_string_length = max(max_string_length, string.length);
        if (row_offset + get_lane_index() < page.row_count) {
            ((u64*)target.entry_addresses)[page.first_entry + row_offset + get_lane_index()] = (u64)string.bytes;
            ((u32*)target.entry_lengths)[page.first_entry + row_offset + get_lane_index()] = string.length;
        }
    }
    if (max_string_length > statistics.max_string_length) atomicMax(&statistics.max_string_length, max_string_length);
    return !strings.input.has_failed;
}

// Arguments: pages, page count, targets, statistics, error word, task counter.
template <class Visit> DEV void for_each_page(const Args& args, Visit visit) {
    for_each_warp_task(args.at[5], args.at[1], [&](u32 index) {
        PageTask page = ((const PageTask*)args.at[0])[index];
        DecodeTarget target = ((const DecodeTarget*)args.at[2])[page.column_index];
        if (!visit(page, target, ((ColumnStatistics*)args.at[3])[page.column_index])) report_corrupt_page(args.at[4], page.row_group_index);
    });
}

KERNEL collect_page_statistics(const Args args) {
    for_each_page(args, [](const PageTask& page, const DecodeTarget& target, ColumnStatistics& statistics) {
        if (target.value_type == BOOLEAN || page.encoding == DICTIONARY_INDICES) return true;
        if (target.value_type != STRING && target.value_type != DICTIONARY_CODES) return collect_numeric_statistics(page, target, statistics);
        return page.encoding != DICTIONARY_PAGE || locate_dictionary_entries(page, target, statistics);
    });
}

// A page can start at any row, so adjacent pages may write to the same word.
DEV void set_bitmap_bits(u64 bitmap, u32 row, u32 bits) {
    u32 lane_bits = (u64)bits << row % 32 >> get_lane_index() % 2 * 32;
    if (get_lane_index() < 2 && lane_bits) atomicOr((u32*)bitmap + row / 32 + get_lane_index(), lane_bits);
}

DEV RleDecoder create_index_decoder(const PageTask& page, Cursor values) {
    u32 width = values.read_byte();
    if (width > page.max_index_width) values.has_failed = true;
    return RleDecoder{values, min(width, 32u)};
}

// Calls `store(row, is_valid, rank, count)` on all lanes for each batch of 32 rows, of which
// `count` are not NULL. `row` is NO_ROW past the end of the page.
template <class Store>
DEV bool for_each_stored_row(const PageTask& page, const DecodeTarget& target, ColumnStatistics& statistics, RleDecoder levels, Store store) {
    u32 valid_count = 0;
    for (u32 row_offset = 0; row_offset < page.row_count && !levels.input.has_failed; row_offset += WARP) {
        u32 row_count = min(page.row_count - row_offset, WARP);
        bool is_valid = page.level_layout == NO_LEVELS ? get_lane_index() < row_count : levels.take_values(get_lane_index(), row_count);
        u32 valid_mask = __ballot_sync(ALL_LANES, is_valid);
        valid_count += __popc(valid_mask);
        if (target.validity) set_bitmap_bits(target.validity, page.first_row + row_offset, valid_mask);
        store(get_lane_index() < row_count ? page.first_row + row_offset + get_lane_index() : NO_ROW, is_valid, is_valid ? __popc(valid_mask & get_lower_lanes_mask()) : WARP, __popc(valid_mask));
    }
    if (valid_count < page.row_count) raise_flag((u64)&statistics.has_nulls);
    return !levels.input.has_failed && valid_count <= page.max_valid_count;
}

DEV bool decode_booleans(const PageTask& page, const DecodeTarget& target, ColumnStatistics& statistics, PageSections sections) {
    Cursor values = sections.values;
    RleDecoder runs{Cursor{values.end, values.end}, 1, (u32)min(values.count_remaining() * 8, (u64)page.row_count), 1, values.position};
    if (page.encoding == RLE) runs = RleDecoder{values.read_length_prefixed(), 1};
    return for_each_stored_row(page, target, statistics, sections.levels, [&](u32 row, bool, u32 rank, u32 count) {
        u32 bits = __ballot_sync(ALL_LANES, runs.take_values(rank, count));
        set_bitmap_bits(target.values, __shfl_sync(ALL_LANES, row, 0), bits);
    }) && runs.is_complete();
}

DEV bool decode_strings(const PageTask& page, const DecodeTarget& target, ColumnStatistics& statistics, PageSections sections) {
    PlainStringDecoder strings{sections.values};
    RleDecoder indices = create_index_decoder(page, sections.values);
    u32 max_string_length = 0;
    bool has_valid_indices = true;
    bool has_valid_levels = for_each_stored_row(page, target, statistics, sections.levels, [&](u32 row, bool is_valid, u32 rank, u32 count) {
        String string{nullptr, 0};
        if (page.encoding == PLAIN) {
            string = strings.take_values(rank, count);
        } else if (u32 index = indices.take_values(rank, count); is_valid && index < page.entry_count) {
            string = String{(const u8*)load<u64>(target.entry_addresses, page.first_entry + index),
                        load<u32>(target.entry_lengths, page.first_entry + index)};
        } else if (is_valid) {
            has_valid_indices = false;
        }
        if (row == NO_ROW) return;
        max_string_length = max(max_string_length, string.length);
        ((u64*)target.values)[row] = (u64)string.bytes;
        ((u32*)target.lengths)[row] = string.length;
    });
    if (max_string_length > statistics.max_string_length) atomicMax(&statistics.max_string_length, max_string_length);
    return has_valid_levels && has_valid_indices && (page.encoding == PLAIN ? !strings.input.has_failed : indices.is_complete());
}

// The array in which values are looked up: the dictionary, or the page's PLAIN values.
struct ValueArray {
    u64 address;
    u32 count;
};

DEV ValueArray get_value_array(const PageTask& page, const DecodeTarget& target, Cursor page_values) {
    if (page.encoding != DICTIONARY_INDICES) return ValueArray{page_values.position, (u32)page_values.count_remaining() / target.stored_width};
    return ValueArray{target.value_type == DICTIONARY_CODES ? target.entry_codes + page.first_entry * 4ull : page.dictionary, page.entry_count};
}

DEV bool decode_numbers(const PageTask& page, const DecodeTarget& target, ColumnStatistics& statistics, PageSections sections) {
    ValueArray values = get_value_array(page, target, sections.values);
    RleDecoder indices = create_index_decoder(page, sections.values);
    DeltaDecoder deltas{sections.values, target.stored_width * 8};
    if (page.encoding == DELTA) deltas.read_header(page.row_count);
    u32 consumed_count = 0;
    bool has_valid_indices = true;
    bool has_valid_levels = for_each_stored_row(page, target, statistics, sections.levels, [&](u32 row, bool is_valid, u32 rank, u32 count) {
        u128 value = 0;
        if (page.encoding == DELTA) {
            value = extend_to_i128(target, deltas.take_values(rank, count));
        } else if (u32 index = page.encoding == DICTIONARY_INDICES ? indices.take_values(rank, count) : consumed_count + rank; is_valid) {
            if (index < values.count) value = load_stored_value(target, values.address, index);
            else has_valid_indices = false;
        }
        consumed_count += count;
        if (row != NO_ROW) store_number(target.values, target.width, row, is_valid ? value - target.base : 0);
    });
    return has_valid_levels && has_valid_indices && !deltas.input.has_failed && (page.encoding != DICTIONARY_INDICES || indices.is_complete());
}

// Returns whether the fast path applies, as it does to most pages of a streamed scan: no NULLs, and
// four bytes per output row.
DEV bool is_dense_page(const PageTask& page, const DecodeTarget& target, RleDecoder levels) {
    if (target.width != 4 || target.value_type == DECIMAL || page.encoding == DELTA || page.max_valid_count < page.row_count) return false;
    return page.level_layout == NO_LEVELS || levels.read_next_run() && levels.stride == 0 && levels.remaining >= page.row_count && levels.peek_value(0);
}

DEV bool decode_dense_page(const PageTask& page, const DecodeTarget& target, Cursor page_values) {
    ValueArray values = get_value_array(page, target, page_values);
    if (values.count == 0) return false;
    u32* output = (u32*)target.values + page.first_row;
    u32 max_index = 0;
    auto store_rows = [&](u32 row_count, auto get_index) {
        for (u32 first_index = get_lane_index(); first_index < row_count; first_index += LOADS_IN_FLIGHT * WARP) {
            u32 bits[LOADS_IN_FLIGHT];
#pragma unroll
            for (u32 step = 0; step < LOADS_IN_FLIGHT; step++) {
                u32 index = get_index(min(first_index + step * WARP, row_count - 1));
                max_index = max(max_index, index);
                bits[step] = load_unaligned_u32(values.address + (u64)min(index, values.count - 1) * target.stored_width);
            }
#pragma unroll
            for (u32 step = 0; step < LOADS_IN_FLIGHT; step++)
                if (first_index + step * WARP < row_count) output[first_index + step * WARP] = bits[step] - (u32)target.base.low;
        }
        output += row_count;
    };
    if (page.encoding == PLAIN) {
        store_rows(page.row_count, [](u32 row) { return row; });
    } else {
        RleDecoder indices = create_index_decoder(page, page_values);
        for (u32 remaining = page.row_count; remaining > 0; remaining -= min(remaining, indices.remaining)) {
            if (!indices.read_next_run()) return false;
            store_rows(min(remaining, indices.remaining), [&](u32 row) { return indices.peek_value(row); });
        }
        if (!indices.is_complete()) return false;
    }
    if (target.validity) {
        u32 start = page.first_row, end = start + page.row_count;
        for (u32 word = start / 32 + get_lane_index(); word * 32 < end; word += WARP) {
            u32 first_bit = max(start, word * 32) - word * 32, end_bit = min(end - word * 32, 32u);
            atomicOr((u32*)target.validity + word, (u32)((1ull << end_bit) - (1ull << first_bit)));
        }
    }
    return max_index < values.count;
}

KERNEL decode_pages(const Args args) {
    for_each_page(args, [](const PageTask& page, const DecodeTarget& target, ColumnStatistics& statistics) {
        if (page.encoding == DICTIONARY_PAGE) return true;
        PageSections sections = split_page(page);
        if (target.value_type == BOOLEAN) return decode_booleans(page, target, statistics, sections);
        if (target.value_type == STRING) return decode_strings(page, target, statistics, sections);
        if (is_dense_page(page, target, sections.levels)) return decode_dense_page(page, target, sections.values);
        return decode_numbers(page, target, statistics, sections);
    });
}
