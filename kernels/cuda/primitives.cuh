// The fixed kernels that all queries share: concatenation, prefix sums and row index lists.

// One input range of a concatenation. Mirrors `FragmentDescriptor` in column/fragment.rs.
struct Fragment {
    u64 address;
    u64 output_start;  // the output index of the first row
    u64 row_count;
    u64 format;        // for values, their width in bytes, CONSTANT or SEQUENCE; for bits, the bit offset
    Wide addend;       // added end each value
};
ASSERT_SIZE(Fragment, 48);
ASSERT_OFFSET(Fragment, address, 0);
ASSERT_OFFSET(Fragment, output_start, 8);
ASSERT_OFFSET(Fragment, row_count, 16);
ASSERT_OFFSET(Fragment, format, 24);
ASSERT_OFFSET(Fragment, addend, 32);

constexpr u64 CONSTANT = 0;
constexpr u64 SEQUENCE = 255;

DEV u128 load_fragment_value(const Fragment& fragment, u32 row) {
    switch (fragment.format) {
        case CONSTANT: return 0;
        case SEQUENCE: return row;
        case 1: return load<u8>(fragment.address, row);
        case 2: return load<u16>(fragment.address, row);
        case 4: return load<u32>(fragment.address, row);
        case 8: return load<u64>(fragment.address, row);
        default: return load<Wide>(fragment.address, row);
    }
}

// Arguments: (fragments, fragment_count, output, width). One block copies each fragment.
KERNEL concat_values(const Args args) {
    for (u32 index = blockIdx.x; index < args.at[1]; index += gridDim.x) {
        Fragment fragment = ((const Fragment*)args.at[0])[index];
        for (u32 row = threadIdx.x; row < fragment.row_count; row += BLOCK) {
            u128 value = load_fragment_value(fragment, row) + fragment.addend;
            store_number(args.at[2], args.at[3], fragment.output_start + row, value);
        }
    }
}

// Returns `count` bits, at most 32, from bit `offset` of `address`. The other bits are zero.
DEV u32 read_bits(u64 address, u64 offset, u32 count) {
    u64 bits = 0;
    for (u32 byte = 0; byte * 8 < offset % 8 + count; byte++) bits |= (u64)load<u8>(address, offset / 8 + byte) << byte * 8;
    return bits >> offset % 8 & (1ull << count) - 1;
}

// Arguments: (fragments, fragment_count, output, word_count). One thread writes each word.
// A fragment with a null address yields set bits.
KERNEL concat_bits(const Args args) {
    const Fragment* fragments = (const Fragment*)args.at[0];
    for_each_row(args.at[3], [&](u32 word) {
        u64 start = word * 32ull;
        u32 index = partition_point(args.at[1], [&](u32 candidate, bool& ends_before) {
            ends_before = fragments[candidate].output_start + fragments[candidate].row_count <= start;
        });
        u32 bits = 0;
        for (; index < args.at[1] && fragments[index].output_start < start + 32; index++) {
            Fragment fragment = fragments[index];
            u64 begin = max(start, fragment.output_start);
            u32 count = min(start + 32, fragment.output_start + fragment.row_count) - begin;
            u32 fragment_bits = fragment.address
                ? read_bits(fragment.address, fragment.format + begin - fragment.output_start, count)
                : (1ull << count) - 1;
            bits |= fragment_bits << begin - start;
        }
        ((u32*)args.at[2])[word] = bits;
    });
}

// The number of items that one block of a prefix sum processes.
constexpr u32 SPAN_ITEMS = 8 * BLOCK;

// Returns the block's exclusive prefix sum of `value`, and sets `total` to the sum over all threads.
DEV u64 compute_block_prefix_sum(u64 value, u64& total) {
    __shared__ u64 warp_sums[BLOCK / WARP];
    u64 inclusive_sum = compute_warp_prefix_sum(value), exclusive_sum = inclusive_sum - value;
    __syncthreads();
    if (get_lane_index() == WARP - 1) warp_sums[threadIdx.x / WARP] = inclusive_sum;
    __syncthreads();
    total = 0;
    for (u32 warp = 0; warp < BLOCK / WARP; warp++) {
        if (warp == threadIdx.x / WARP) exclusive_sum += total;
        total += warp_sums[warp];
    }
    return exclusive_sum;
}

// Arguments: (items, item_count, span_sums, is_bitmap). If is_bitmap, sums the population counts.
KERNEL sum_spans(const Args args) {
    for (u64 span = blockIdx.x; span * SPAN_ITEMS < args.at[1]; span += gridDim.x) {
        u64 sum = 0, total;
        for (u64 index = span * SPAN_ITEMS + threadIdx.x; index < min((span + 1) * SPAN_ITEMS, args.at[1]); index += BLOCK) {
            u32 item = load<u32>(args.at[0], index);
            sum += args.at[3] ? __popc(item) : item;
        }
        compute_block_prefix_sum(sum, total);
        if (threadIdx.x == 0) ((u64*)args.at[2])[span] = total;
    }
}

// Arguments: (span_sums, span_count). Runs in one block. Replaces the sums by their exclusive
// prefix sum, and appends the total.
KERNEL scan_span_sums(const Args args) {
    u64 *sums = (u64*)args.at[0], spans_per_thread = (args.at[1] + BLOCK - 1) / BLOCK;
    u64 begin = min(threadIdx.x * spans_per_thread, args.at[1]), end = min(begin + spans_per_thread, args.at[1]);
    u64 sum = 0, total;
    for (u64 index = begin; index < end; index++) sum += sums[index];
    u64 prefix_sum = compute_block_prefix_sum(sum, total);
    for (u64 index = begin; index < end; index++) {
        u64 next = prefix_sum + sums[index];
        sums[index] = prefix_sum;
        prefix_sum = next;
    }
    if (threadIdx.x == 0) sums[args.at[1]] = total;
}

// Arguments: (items, item_count, span_starts, ...). Every thread calls
// `visit_item(index, item, exclusive_sum)`. Past the last item, `item` is zero.
template <bool IS_BITMAP, class Visit> DEV void for_each_prefix_sum(const Args& args, Visit visit_item) {
    for (u64 span = blockIdx.x; span * SPAN_ITEMS < args.at[1]; span += gridDim.x) {
        u64 start = load<u64>(args.at[2], span), total;
        for (u64 begin = span * SPAN_ITEMS; begin < min((span + 1) * SPAN_ITEMS, args.at[1]); begin += BLOCK) {
            u64 index = begin + threadIdx.x;
            u32 item = index < args.at[1] ? load<u32>(args.at[0], index) : 0;
            visit_item(index, item, start + compute_block_prefix_sum(IS_BITMAP ? __popc(item) : item, total));
            start += total;
        }
    }
}

// Arguments: (counts, item_count, span_starts, output, width). Writes item_count + 1 offsets.
KERNEL write_offsets(const Args args) {
    auto store_offset = [&](u64 index, u64 offset) {
        if (args.at[4] == 4) ((u32*)args.at[3])[index] = offset;
        else ((u64*)args.at[3])[index] = offset;
    };
    if (get_thread_index() == 0) store_offset(0, 0);
    for_each_prefix_sum<false>(args, [&](u64 index, u32 count, u64 start) {
        if (index < args.at[1]) store_offset(index + 1, start + count);
    });
}

// Arguments: (words, word_count, span_starts, output). Writes the ascending indices of the set bits.
KERNEL list_set_bits(const Args args) {
    for_each_prefix_sum<true>(args, [&](u64 index, u32 word, u64 start) {
        u32* output = (u32*)args.at[3];
        if (!__any_sync(ALL_LANES, __popc(word) > 6)) {
            for (; word; word &= word - 1) output[start++] = index * 32 + __ffs(word) - 1;
            return;
        }
        // For dense words, the whole warp processes one word at a time, so that its stores coalesce.
        for (u32 source_lane = 0; source_lane < WARP; source_lane++) {
            u32 bits = __shfl_sync(ALL_LANES, word, source_lane), first = __shfl_sync(ALL_LANES, (u32)start, source_lane);
            if (bits >> get_lane_index() & 1) output[first + __popc(bits & get_lower_lanes_mask())] = (index - get_lane_index() + source_lane) * 32 + get_lane_index();
        }
    });
}

// Arguments: (addresses, offsets, offset_width, row_count, output). Eight lanes copy each string.
KERNEL gather_strings(const Args args) {
    for (u32 row = get_thread_index() / 8; row < args.at[3]; row += get_thread_count() / 8) {
        String destination = args.at[2] == 4 ? load_string<u32>(args.at[1], args.at[4], row)
                                             : load_string<u64>(args.at[1], args.at[4], row);
        u64 source = load<u64>(args.at[0], row);
        for (u32 byte = threadIdx.x % 8; byte < destination.length; byte += 8) ((u8*)destination.bytes)[byte] = load<u8>(source, byte);
    }
}

// Arguments: (head_rows, row_count, counts, ranks). A row's head row represents its key, and is
// row_count for an excluded row.
KERNEL rank_rows_by_key(const Args args) {
    for_each_row(args.at[1], [&](u32 row) {
        u32 head_row = load<u32>(args.at[0], row);
        ((u32*)args.at[3])[row] = head_row < args.at[1] ? atomicAdd((u32*)args.at[2] + head_row, 1u) : 0;
    });
}

// Arguments: (head_rows, row_count, starts, ranks, row_indices). Appends the sentinel index
// row_count, which denotes no row.
KERNEL scatter_rows_by_key(const Args args) {
    u32* row_indices = (u32*)args.at[4];
    if (get_thread_index() == 0) row_indices[args.at[1]] = args.at[1];
    for_each_row(args.at[1], [&](u32 row) {
        u32 head_row = load<u32>(args.at[0], row);
        if (head_row < args.at[1]) row_indices[load<u64>(args.at[2], head_row) + load<u32>(args.at[3], row)] = row;
    });
}

// Arguments: (offsets, probe_row_count, starts, row_indices, first_pair, pair_count, probe_output,
// build_output). One thread writes each pair, so a key with millions of matches uses the whole device.
KERNEL list_pairs(const Args args) {
    for_each_row(args.at[5], [&](u32 index) {
        u64 pair = args.at[4] + index;
        u32 probe = partition_point(args.at[1], [&](u32 row, bool& ends_before) {
            ends_before = load<u64>(args.at[0], row + 1) <= pair;
        });
        ((u32*)args.at[6])[index] = probe;
        ((u32*)args.at[7])[index] = load<u32>(args.at[3], load<u32>(args.at[2], probe) + pair - load<u64>(args.at[0], probe));
    });
}
