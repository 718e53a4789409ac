// A linear-probing hash table of row indices. The high 32 bits of a slot are the low half of the hash,
// and its low 32 bits are the index of one row with that key, plus one. Keys are compared in their
// columns, value by value, so no key can equal the empty-slot sentinel and padding is never compared.

// At a load factor of 0.5, a probe sequence this long means that the capacity was underestimated.
constexpr u32 MAX_PROBE_LENGTH = 4096;

// Claims slot `index` of a direct-address table, used for dense keys. Returns whether the key is new.
DEV bool claim_direct_slot(u64 slots, u32 index, u32 row) {
    u32* slot = (u32*)slots + index;
    return *slot == 0 && atomicCAS(slot, 0u, row + 1) == 0;
}

struct HashTable {
    u64* slots;
    u32 capacity;
    u32 stride;

    DEV u32 get_home_slot(u64 hash) const { return __umulhi((u32)(hash >> 32), capacity); }
    DEV u32 get_next_slot(u32 slot) const { return slot + 1 == capacity ? 0 : slot + 1; }

    template <class CompareKeys> DEV static bool is_matching_entry(u64 entry, u64 hash, CompareKeys compare_keys) {
        bool is_equal = false;
        if (entry >> 32 == (u32)hash) compare_keys((u32)entry - 1, is_equal);
        return is_equal;
    }

    // Returns the index of one row with the key, or NO_ROW.
    template <class CompareKeys> DEV u32 find(u64 hash, CompareKeys compare_keys) const {
        for (u32 slot = get_home_slot(hash);; slot = get_next_slot(slot)) {
            u64 entry = __ldg(slots + (u64)slot * stride);
            if (entry == 0 || is_matching_entry(entry, hash, compare_keys)) return (u32)entry - 1;
        }
    }

    // Returns the key's slot, claiming it for `row` if the key is new, or NO_ROW after MAX_PROBE_LENGTH probes.
    template <class CompareKeys> DEV u32 claim(u64 hash, u32 row, bool& is_new, CompareKeys compare_keys) const {
        u32 slot = get_home_slot(hash);
        for (u32 probe_count = 0; probe_count < MAX_PROBE_LENGTH; probe_count++, slot = get_next_slot(slot)) {
            u64* entry_address = slots + (u64)slot * stride;
            // A slot never changes once claimed, so reading a stale zero only costs one atomic.
            u64 entry = *entry_address;
            if (entry == 0) entry = atomicCAS(entry_address, 0ull, hash << 32 | row + 1);
            is_new = entry == 0;
            if (is_new || is_matching_entry(entry, hash, compare_keys)) return slot;
        }
        return NO_ROW;
    }
};
