// The row loops of a pipeline. No thread uses scratch memory whose size depends on the data. Only
// `for_each_lane` visits row indices at or above `row_count`.

constexpr u32 GROUP = 8;
constexpr u32 TILE = GROUP * WARP;

// The values of one thread's consecutive rows, read in as few loads as their width allows.
template <class T> struct alignas(sizeof(T) == 1 ? 8 : 16) Group {
    T at[GROUP];
};

template <class T> DEV Group<T> load_group(u64 address, u32 first_row) {
    Group<T> group;
    if constexpr (sizeof(T) == 1) {
        *(uint2*)&group = __ldg((const uint2*)(address + first_row));
    } else {
#pragma unroll
        for (u32 vector_index = 0; vector_index < sizeof(group) / 16; vector_index++)
            ((uint4*)&group)[vector_index] = __ldg((const uint4*)((const T*)address + first_row) + vector_index);
    }
    return group;
}

DEV u32 compute_row_mask(u32 first_row, u32 row_count) { return (1u << min(row_count - first_row, GROUP)) - 1; }

template <class Visit> DEV void for_each_row(u32 row_count, Visit visit) {
    for (u32 row = get_thread_index(); row < row_count; row += get_thread_count()) visit(row);
}

// Runs whole warps, so that they can write bitmaps. The visited index may be `row_count` or greater.
template <class Visit> DEV void for_each_lane(u32 row_count, Visit visit) {
    for_each_row((row_count + WARP - 1) / WARP * WARP, visit);
}

// Calls `head(first_row, row_mask)` for each group. `row_mask` has a bit for each row below `row_count`.
template <class Head> DEV void for_each_group(u32 row_count, Head head) {
    for (u32 first_row = get_thread_index() * GROUP; first_row < row_count; first_row += get_thread_count() * GROUP)
        head(first_row, compute_row_mask(first_row, row_count));
}

// `head` returns the mask of rows that pass the cheap filters. Each warp queues these rows until it
// has one per lane, so the expensive `tail` runs on full warps at any selectivity.
template <class Head, class Tail> DEV void for_each_selected_row(u32 row_count, Head head, Tail tail) {
    __shared__ u32 queues[BLOCK / WARP][TILE + WARP];
    u32* queue = queues[threadIdx.x / WARP];
    u32 queued_count = 0;
    for (u32 tile_start = get_thread_index() / WARP * TILE;; tile_start += get_thread_count() * GROUP) {
        bool is_draining = tile_start >= row_count;
        u32 first_row = tile_start + get_lane_index() * GROUP;
        u32 row_mask = first_row < row_count ? head(first_row, compute_row_mask(first_row, row_count)) : 0;
        if (!is_draining && !__any_sync(ALL_LANES, row_mask)) continue;

        u32 inclusive_count = compute_warp_prefix_sum<u32>(__popc(row_mask));
        for (u32 queue_index = queued_count + inclusive_count - __popc(row_mask); row_mask; row_mask &= row_mask - 1)
            queue[queue_index++] = first_row + __ffs(row_mask) - 1;
        queued_count += __shfl_sync(ALL_LANES, inclusive_count, WARP - 1);
        __syncwarp();

        u32 ready_count = is_draining ? queued_count : queued_count / WARP * WARP;
        for (u32 queue_index = 0; queue_index < ready_count; queue_index += WARP) {
            if (queue_index + get_lane_index() < ready_count) tail(queue[queue_index + get_lane_index()]);
            __syncwarp();
        }
        if (is_draining) return;
        queued_count -= ready_count;
        if (ready_count && get_lane_index() < queued_count) queue[get_lane_index()] = queue[ready_count + get_lane_index()];
        __syncwarp();
    }
}

// Sets bits in device memory, with one atomic for each run of rows that share a word.
// With HAS_DUPLICATES it reads the word first, to avoid atomic contention on a hot word.
template <bool HAS_DUPLICATES> struct BitSetter {
    u32* words;
    u64 word_index = 0;
    u32 pending_bits = 0;

    DEV void flush() {
        if (pending_bits && (!HAS_DUPLICATES || pending_bits & ~words[word_index]))
            atomicOr(words + word_index, pending_bits);
        pending_bits = 0;
    }
    DEV void set(u64 next_word_index, u32 mask) {
        if (next_word_index != word_index) flush();
        word_index = next_word_index;
        pending_bits |= mask;
    }
};
