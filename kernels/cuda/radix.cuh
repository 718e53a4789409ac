// One pass of a stable LSD radix sort, by one byte of 64-bit keys that are paired with row indices.
// The items are split into partitions of whole tiles. `count_digits` builds a histogram for each
// partition. After a prefix sum over the histograms, `scatter_items` writes each item to its output index.

constexpr u32 DIGIT_COUNT = BLOCK;
constexpr u32 WARPS_PER_BLOCK = BLOCK / WARP;
constexpr u32 TILE_ITEMS = GROUP * BLOCK;

struct RadixPass {
    u64 item_count, items_per_partition, partition_count, shift;
    u64 histogram;                // indexed by digit, then partition: an item count, or its prefix sum
    u64 keys_in, indices_in;      // if `indices_in` is 0, the row index is the item index
    u64 keys_out, indices_out;    // if `keys_out` is 0, the keys are not written

    DEV u32 get_digit(u64 key) const { return key >> shift & DIGIT_COUNT - 1; }
    DEV u32 get_partition_start(u32 partition) const { return min(partition * items_per_partition, item_count); }
};
ASSERT_SIZE(RadixPass, 72);
ASSERT_OFFSET(RadixPass, item_count, 0);
ASSERT_OFFSET(RadixPass, items_per_partition, 8);
ASSERT_OFFSET(RadixPass, partition_count, 16);
ASSERT_OFFSET(RadixPass, shift, 24);
ASSERT_OFFSET(RadixPass, histogram, 32);
ASSERT_OFFSET(RadixPass, keys_in, 40);
ASSERT_OFFSET(RadixPass, indices_in, 48);
ASSERT_OFFSET(RadixPass, keys_out, 56);
ASSERT_OFFSET(RadixPass, indices_out, 64);

KERNEL count_digits(const RadixPass pass) {
    __shared__ u32 counts[DIGIT_COUNT];
    for (u32 partition = blockIdx.x; partition < pass.partition_count; partition += gridDim.x) {
        counts[threadIdx.x] = 0;
        __syncthreads();
        for (u32 tile_start = pass.get_partition_start(partition), end = pass.get_partition_start(partition + 1);
             tile_start < end; tile_start += TILE_ITEMS) {
            u64 keys[GROUP];
#pragma unroll
            for (u32 i = 0; i < GROUP; i++)
                keys[i] = load<u64>(pass.keys_in, min(tile_start + i * BLOCK + threadIdx.x, end - 1));
#pragma unroll
            for (u32 i = 0; i < GROUP; i++)
                if (tile_start + i * BLOCK + threadIdx.x < end) atomicAdd(counts + pass.get_digit(keys[i]), 1u);
        }
        __syncthreads();
        ((u32*)pass.histogram)[threadIdx.x * pass.partition_count + partition] = counts[threadIdx.x];
    }
}

// Returns the number of items with `digit` that precede this lane's item in the warp's tile.
// Adds the warp's current items to `counts`.
DEV u32 compute_warp_rank(u32 digit, u32* counts) {
    u32 peer_mask = ALL_LANES;
#pragma unroll
    for (u32 bit = 1; bit < DIGIT_COUNT; bit *= 2) {
        u32 bit_ballot = __ballot_sync(ALL_LANES, digit & bit);
        peer_mask &= digit & bit ? bit_ballot : ~bit_ballot;
    }
    u32 previous_count = counts[digit], lower_peer_count = __popc(peer_mask & get_lower_lanes_mask());
    __syncwarp();
    if (lower_peer_count == 0) counts[digit] = previous_count + __popc(peer_mask);
    __syncwarp();
    return previous_count + lower_peer_count;
}

// Sorts each tile in shared memory first, so that the writes to global memory coalesce.
// Thread `i` also maintains the offsets of digit `i`.
KERNEL scatter_items(const RadixPass pass) {
    __shared__ u64 tile_keys[TILE_ITEMS];
    __shared__ u32 tile_indices[TILE_ITEMS], warp_offsets[WARPS_PER_BLOCK][DIGIT_COUNT];
    __shared__ u32 warp_sums[WARPS_PER_BLOCK], output_offsets[DIGIT_COUNT];
    const u32 warp = threadIdx.x / WARP;
    for (u32 partition = blockIdx.x; partition < pass.partition_count; partition += gridDim.x) {
        u32 next_output_index = load<u32>(pass.histogram, threadIdx.x * pass.partition_count + partition);
        for (u32 tile_start = pass.get_partition_start(partition), end = pass.get_partition_start(partition + 1);
             tile_start < end; tile_start += TILE_ITEMS) {
            u64 keys[GROUP];
            u32 row_indices[GROUP], ranks[GROUP];
            // The padding items of the last tile have the maximum key, so they stay at its end.
#pragma unroll
            for (u32 i = 0; i < GROUP; i++) {
                u32 index = tile_start + warp * TILE + i * WARP + get_lane_index();
                keys[i] = index < end ? load<u64>(pass.keys_in, index) : ~0ull;
                row_indices[i] = index < end && pass.indices_in ? load<u32>(pass.indices_in, index) : index;
            }
            for (u32 digit = get_lane_index(); digit < DIGIT_COUNT; digit += WARP) warp_offsets[warp][digit] = 0;
            __syncwarp();
#pragma unroll
            for (u32 i = 0; i < GROUP; i++) ranks[i] = compute_warp_rank(pass.get_digit(keys[i]), warp_offsets[warp]);
            __syncthreads();

            u32 count = 0;
            for (u32 other_warp = 0; other_warp < WARPS_PER_BLOCK; other_warp++)
                count += warp_offsets[other_warp][threadIdx.x];
            u32 inclusive_sum = compute_warp_prefix_sum(count), tile_offset = inclusive_sum - count;
            if (get_lane_index() == WARP - 1) warp_sums[warp] = inclusive_sum;
            __syncthreads();
            for (u32 other_warp = 0; other_warp < warp; other_warp++) tile_offset += warp_sums[other_warp];
            output_offsets[threadIdx.x] = next_output_index - tile_offset;
            next_output_index += count;
            for (u32 other_warp = 0; other_warp < WARPS_PER_BLOCK; other_warp++) {
                u32 warp_item_count = warp_offsets[other_warp][threadIdx.x];
                warp_offsets[other_warp][threadIdx.x] = tile_offset;
                tile_offset += warp_item_count;
            }
            __syncthreads();

#pragma unroll
            for (u32 i = 0; i < GROUP; i++) {
                u32 index = warp_offsets[warp][pass.get_digit(keys[i])] + ranks[i];
                tile_keys[index] = keys[i];
                tile_indices[index] = row_indices[i];
            }
            __syncthreads();
            for (u32 index = threadIdx.x; index < min(end - tile_start, TILE_ITEMS); index += BLOCK) {
                u32 output_index = output_offsets[pass.get_digit(tile_keys[index])] + index;
                if (pass.keys_out) ((u64*)pass.keys_out)[output_index] = tile_keys[index];
                ((u32*)pass.indices_out)[output_index] = tile_indices[index];
            }
        }
    }
}
