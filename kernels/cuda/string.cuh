// String comparison and hashing.

// Loads eight bytes at `offset`, zero-padded past the end. Requires `offset` < `string.length`.
DEV u64 load_string_word(String string, u32 offset) {
    u64 word = load_unaligned_u64((u64)string.bytes + offset);
    u32 remaining = string.length - offset;
    return remaining < 8 ? word & (1ull << remaining * 8) - 1 : word;
}

DEV u64 swap_bytes(u64 word) {
    return (u64)__byte_perm((u32)word, 0, 0x0123) << 32 | __byte_perm((u32)(word >> 32), 0, 0x0123);
}

DEV bool string_equal(String a, String b) {
    if (a.length != b.length) return false;
    if (a.bytes == b.bytes) return true;
    for (u32 offset = 0; offset < a.length; offset += 8)
        if (load_string_word(a, offset) != load_string_word(b, offset)) return false;
    return true;
}

DEV i32 compare_strings(String a, String b) {
    for (u32 offset = 0; offset < a.length && offset < b.length; offset += 8) {
        u64 a_word = load_string_word(a, offset), b_word = load_string_word(b, offset);
        if (a_word != b_word) return swap_bytes(a_word) < swap_bytes(b_word) ? -1 : 1;
    }
    return (a.length > b.length) - (a.length < b.length);
}

DEV i64 hash_string(u64 seed, String string) {
    for (u32 offset = 0; offset < string.length; offset += 8) {
        seed = (seed ^ load_string_word(string, offset)) * 0x9e3779b97f4a7c15ull;
        seed ^= seed >> 29;
    }
    return hash_combine(seed, string.length);
}

// Returns the leading bytes as an integer that is monotonic in string order.
DEV i64 string_prefix(String string) { return string.length ? swap_bytes(load_string_word(string, 0)) >> 2 : 0; }

DEV i64 string_address(String string) { return (i64)string.bytes; }
DEV u32 string_length(String string) { return string.length; }

DEV bool has_substring_at(String string, u32 offset, String substring) { return string_equal(String{string.bytes + offset, substring.length}, substring); }
DEV bool string_starts_with(String string, String substring) { return substring.length <= string.length && has_substring_at(string, 0, substring); }
DEV bool string_ends_with(String string, String substring) {
    return substring.length <= string.length && has_substring_at(string, string.length - substring.length, substring);
}
