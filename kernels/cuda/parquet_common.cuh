// Functions that all Parquet kernels use. Pages are untrusted: every offset is checked against the
// end of the page before it is read. At least 64 bytes after each page are readable.

// Loads the 32 bits that start `bit_offset` bits after `address`, which need not be aligned.
DEV u32 load_bits(u64 address, u64 bit_offset) {
    bit_offset += address % 4 * 8;
    address -= address % 4;
    return __funnelshift_r(load<u32>(address, bit_offset / 32), load<u32>(address, bit_offset / 32 + 1), bit_offset);
}

DEV u32 load_unaligned_u32(u64 address) { return load_bits(address, 0); }

// Distributes tasks to warps dynamically, because pages differ in cost. `task_counter` is the
// address of a zeroed counter.
template <class Visit> DEV void for_each_warp_task(u64 task_counter, u32 task_count, Visit visit) {
    for (;;) {
        u32 task_index = get_lane_index() == 0 ? atomicAdd((u32*)task_counter, 1u) : 0;
        task_index = __shfl_sync(ALL_LANES, task_index, 0);
        if (task_index >= task_count) return;
        visit(task_index);
    }
}

// Stores the highest index of a corrupt row group, plus one, at `address`.
DEV void report_corrupt_page(u64 address, u32 row_group_index) { atomicMax((u32*)address, row_group_index + 1); }
