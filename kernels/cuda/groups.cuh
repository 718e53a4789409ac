// Grouped accumulation in three tiers: registers while a thread's consecutive rows are in one group,
// a shared-memory cache for the groups that claim a line first, and global memory.
// The initial state of every accumulator is all zero bits. `stride` is the distance between its words.

// Adds limb by limb with carries, since atomics are at most 64 bits wide, and 32 in shared memory.
template <class Limb, class T> DEV void add_limbs(u64* state, u32 stride, T value) {
    constexpr u32 LIMB_COUNT = sizeof(T) / sizeof(Limb), LIMBS_PER_WORD = 8 / sizeof(Limb);
#pragma unroll
    for (u32 limb_index = 0; limb_index < LIMB_COUNT && value != 0; limb_index++) {
        Limb addend = (Limb)value;
        Limb previous =
            atomicAdd((Limb*)(state + limb_index / LIMBS_PER_WORD * stride) + limb_index % LIMBS_PER_WORD, addend);
        if constexpr (LIMB_COUNT > 1) value = (value >> 8 * sizeof(Limb)) + ((Limb)(previous + addend) < previous);
    }
}

template <class T> struct Sum {
    T total = 0;
    DEV void add(T value) { total += value; }
    DEV void load_state(const u64* state, u32 stride) {
        total = sizeof(T) == 8 ? state[0] : (T)join_words(state[0], state[stride]);
    }
    DEV void merge_into_shared(u64* state, u32 stride) const { add_limbs<u32>(state, stride, total); }
    DEV void merge_into_global(u64* state) const { add_limbs<u64>(state, 1, total); }
};

struct FloatSum {
    double total = 0;
    DEV void add(double value) { total += value; }
    DEV void load_state(const u64* state, u32) { total = __longlong_as_double(*state); }
    DEV void merge_into_shared(u64* state, u32) const { merge_into_global(state); }
    DEV void merge_into_global(u64* state) const {
        if (total != 0) atomicAdd((double*)state, total);
    }
};

struct Max {
    u64 maximum = 0;
    DEV void add(u64 value) { maximum = max(maximum, value); }
    DEV void load_state(const u64* state, u32) { maximum = *state; }
    DEV void merge_into_shared(u64* state, u32) const { merge_into_global(state); }
    DEV void merge_into_global(u64* state) const {
        if (maximum != 0) atomicMax(state, maximum);
    }
};

// MIN or MAX of values too wide for an atomic. `*state` is the index of the best row so far plus one,
// or zero if there is none. `compare(best_row, is_better)` tests whether `row` replaces it.
template <class Compare> DEV void update_best_row(u64* state, u32 row, Compare compare) {
    for (u64 expected = *state;;) {
        bool is_better = true;
        if (expected != 0) compare((u32)expected - 1, is_better);
        if (!is_better) return;
        u64 observed = atomicCAS(state, expected, row + 1ull);
        if (observed == expected) return;
        expected = observed;
    }
}

// `Partial::for_each_field(visit)` calls `visit(accumulator, word_index)` for each accumulator.
// With HAS_DEDICATED_LINES every group has its own cache lines, and `owners` is unused.
template <class Partial, u32 WORD_COUNT, u32 LINE_COUNT, bool HAS_DEDICATED_LINES> struct Groups {
    u64* lines;
    u32* owners;
    u64* records;
    // Each group has 2^replication_shift lines, which reduces contention between the lanes of a warp.
    u32 replication_shift;
    u32 slot = NO_ROW;
    Partial partial;

    DEV void clear_lines() {
        for (u32 index = threadIdx.x; index < WORD_COUNT * LINE_COUNT; index += BLOCK) lines[index] = 0;
        if constexpr (!HAS_DEDICATED_LINES)
            for (u32 index = threadIdx.x; index < LINE_COUNT; index += BLOCK) owners[index] = NO_ROW;
        __syncthreads();
    }

    DEV u64* get_record(u32 group_slot) const { return records + (u64)group_slot * WORD_COUNT; }

    DEV void merge_into_global(Partial& source, u32 group_slot) const {
        source.for_each_field([&](auto& accumulator, u32 word_index) {
            accumulator.merge_into_global(get_record(group_slot) + word_index);
        });
    }

    DEV void flush() {
        if (slot == NO_ROW) return;
        u32 line = (slot << replication_shift | get_lane_index() & (1u << replication_shift) - 1) % LINE_COUNT;
        u32 owner = HAS_DEDICATED_LINES ? slot : atomicCAS(owners + line, NO_ROW, slot);
        if (owner == slot || owner == NO_ROW)
            partial.for_each_field([&](auto& accumulator, u32 word_index) {
                accumulator.merge_into_shared(lines + word_index * LINE_COUNT + line, LINE_COUNT);
            });
        else
            merge_into_global(partial, slot);
        partial = Partial();
    }

    DEV void enter_group(u32 next_slot) {
        if (next_slot != slot) flush();
        slot = next_slot;
    }

    DEV void flush_lines() {
        flush();
        __syncthreads();
        for (u32 line = threadIdx.x; line < LINE_COUNT; line += BLOCK) {
            // An unused line is all zero, so merging it writes nothing.
            partial.for_each_field([&](auto& accumulator, u32 word_index) {
                accumulator.load_state(lines + word_index * LINE_COUNT + line, LINE_COUNT);
            });
            merge_into_global(partial, HAS_DEDICATED_LINES ? line >> replication_shift : owners[line]);
        }
    }
};
