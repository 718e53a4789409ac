// String search and substring extraction. A substring references the bytes of its input.

constexpr u64 LOW_BITS = 0x0101010101010101ull;
constexpr u32 NOT_FOUND = 0xffffffffu;

// Reads eight bytes per call with one load. Bytes past the end of the string are undefined.
struct WordReader {
    u64 address, low;
    u32 shift;

    DEV WordReader(const u8* bytes) : address((u64)bytes & ~7ull), low(load<u64>(address, 0)), shift((u64)bytes % 8 * 8) {}
    DEV u64 next() {
        u64 high = load<u64>(address += 8, 0), word = low >> shift | high << 1 << 63 - shift;
        low = high;
        return word;
    }
};

// Returns a mask of the low `byte_count` bytes of a word.
DEV u64 get_low_bytes_mask(u32 byte_count) { return byte_count < 8 ? (1ull << byte_count * 8) - 1 : ~0ull; }

// Returns a mask with the high bit set in each byte of `word` that equals `byte`.
DEV u64 find_equal_bytes(u64 word, u32 byte) {
    u64 difference = word ^ LOW_BITS * byte;
    return ~((difference & ~HIGH_BITS) + ~HIGH_BITS | difference) & HIGH_BITS;
}

DEV u32 count_lead_bytes(u64 word, u32 byte_count) { return __popcll((~word | word << 1) & HIGH_BITS & get_low_bytes_mask(byte_count)); }
DEV bool is_continuation_byte(u32 byte) { return (byte & 0xC0) == 0x80; }
DEV String slice_bytes(String string, u32 start, u32 end) { return String{string.bytes + start, end - start}; }

DEV String get_character_at(String string, u32 offset) {
    u32 lead_byte = string.bytes[offset];
    return String{string.bytes + offset, lead_byte < 0x80 ? 1u : __clz(~(lead_byte << 24))};
}

DEV String get_character_before(String string, u32 end) {
    u32 offset = end - 1;
    while (is_continuation_byte(string.bytes[offset])) offset--;
    return slice_bytes(string, offset, end);
}

DEV u32 decode_code_point(String character) {
    u32 code_point = character.bytes[0];
    if (character.length > 1) code_point &= 0x7F >> character.length;
#pragma unroll 1
    for (u32 offset = 1; offset < character.length; offset++) code_point = code_point << 6 | character.bytes[offset] & 63;
    return code_point;
}

DEV u32 first_code_point(String string) { return string.length ? decode_code_point(get_character_at(string, 0)) : 0; }

// A count is independent of byte order, so this reads aligned 16-byte blocks, with half the loads
// of a WordReader.
DEV u32 count_characters(String string) {
    const u32 misalignment = (u64)string.bytes % 16;
    const u64 end = (u64)misalignment + string.length;
    const ulonglong2* blocks = (const ulonglong2*)(string.bytes - misalignment);
    const auto count_in_block = [](ulonglong2 block, u32 byte_count) {
        return count_lead_bytes(block.x, byte_count) + count_lead_bytes(block.y, max(byte_count, 8u) - 8);
    };
    ulonglong2 block = __ldg(blocks);
    u32 count = 0 - count_in_block(block, misalignment);
#pragma unroll 2
    for (u32 block_index = 1; block_index <= end / 16; block_index++) {
        count += count_in_block(block, 16);
        block = __ldg(blocks + block_index);
    }
    return count + count_in_block(block, end % 16);
}

// Returns the first offset of `substring` at or after `start`, or NOT_FOUND. Tests eight offsets at
// once against the first two bytes of `substring`.
DEV u32 find_substring(String string, String substring, u32 start) {
    if (substring.length > string.length - start) return NOT_FOUND;
    if (substring.length == 0) return start;
    const u32 max_offset = string.length - substring.length, first_byte = substring.bytes[0], second_byte = substring.bytes[1];
    const u64 unchecked_mask = substring.length == 1 ? HIGH_BITS : HIGH_BITS << 56;
    WordReader reader(string.bytes + start);
#pragma unroll 1
    for (u32 offset = start; offset <= max_offset; offset += 8) {
        u64 word = reader.next();
        u64 candidates = find_equal_bytes(word, first_byte) & (find_equal_bytes(word, second_byte) >> 8 | unchecked_mask);
#pragma unroll 1
        for (; candidates; candidates &= candidates - 1) {
            u32 match_offset = offset + __ffsll(candidates) / 8 - 1;
            if (match_offset > max_offset) return NOT_FOUND;
            if (substring.length == 1 || has_substring_at(string, match_offset, substring)) return match_offset;
        }
    }
    return NOT_FOUND;
}

// Returns the last offset of `substring` that ends at or before `end`, or NOT_FOUND.
DEV u32 find_last_substring(String string, String substring, u32 end) {
#pragma unroll 1
    for (; end >= substring.length; end--) {
        u32 match_offset = end - substring.length;
        if (string.bytes[match_offset] == substring.bytes[0] && has_substring_at(string, match_offset, substring)) return match_offset;
    }
    return NOT_FOUND;
}

DEV bool string_contains(String string, String substring) { return find_substring(string, substring, 0) != NOT_FOUND; }

DEV u32 string_position(String string, String substring) {
    u32 match_offset = find_substring(string, substring, 0);
    return match_offset == NOT_FOUND ? 0 : count_characters(String{string.bytes, match_offset}) + 1;
}

DEV String string_field(String string, String delimiter, i64 field_number) {
    const String empty{string.bytes, 0};
    if (delimiter.length == 0) return field_number == 1 ? string : empty;
#pragma unroll 1
    for (u32 start = 0; field_number > 0; field_number--) {
        u32 end = find_substring(string, delimiter, start);
        if (field_number == 1) return slice_bytes(string, start, min(end, string.length));
        if (end == NOT_FOUND) return empty;
        start = end + delimiter.length;
    }
    return empty;
}

DEV String string_field_from_end(String string, String delimiter, i64 field_number) {
    const String empty{string.bytes, 0};
    if (delimiter.length == 0) return field_number == -1 ? string : empty;
#pragma unroll 1
    for (u32 end = string.length; field_number < 0 && end != NOT_FOUND; field_number++) {
        u32 delimiter_offset = find_last_substring(string, delimiter, end);
        if (field_number == -1) return slice_bytes(string, delimiter_offset == NOT_FOUND ? 0 : delimiter_offset + delimiter.length, end);
        end = delimiter_offset;
    }
    return empty;
}

// Returns the byte offset of the character with index `count`, clamped to [0, `string.length`].
DEV u32 skip_characters(String string, i128 count) {
    if (count >= string.length) return string.length;
    if (count <= 0) return 0;
    WordReader reader(string.bytes);
    u32 offset = 0, remaining = (u32)count;
#pragma unroll 1
    for (; remaining >= 8 && offset + 8 <= string.length; offset += 8) remaining -= count_lead_bytes(reader.next(), 8);
#pragma unroll 1
    for (; offset < string.length; offset++)
        if (!is_continuation_byte(string.bytes[offset]) && remaining-- == 0) break;
    return offset;
}

// Returns the byte offset at which the last `count` characters start, or 0 if there are fewer.
DEV u32 find_suffix_offset(String string, i128 count) {
    if (count >= string.length) return 0;
    u32 offset = string.length;
#pragma unroll 1
    for (u32 remaining = (u32)count; remaining > 0 && offset > 0;) remaining -= !is_continuation_byte(string.bytes[--offset]);
    return offset;
}

// Returns the characters with 0-based indices in [`start`, `end`).
DEV String string_slice(String string, i128 start, i128 end) {
    start = start > 0 ? start : 0;
    String suffix = slice_bytes(string, skip_characters(string, start), string.length);
    return String{suffix.bytes, skip_characters(suffix, end - start)};
}

DEV String string_left(String string, i128 count) {
    return String{string.bytes, count < 0 ? find_suffix_offset(string, -count) : skip_characters(string, count)};
}

DEV String string_right(String string, i128 count) {
    return slice_bytes(string, count < 0 ? skip_characters(string, -count) : find_suffix_offset(string, count), string.length);
}

template <class Predicate> DEV String trim_start_while(String string, Predicate predicate) {
#pragma unroll 1
    while (string.length > 0 && predicate(get_character_at(string, 0)))
        string = slice_bytes(string, get_character_at(string, 0).length, string.length);
    return string;
}

template <class Predicate> DEV String trim_end_while(String string, Predicate predicate) {
#pragma unroll 1
    while (string.length > 0) {
        String last_character = get_character_before(string, string.length);
        if (!predicate(last_character)) break;
        string.length -= last_character.length;
    }
    return string;
}

struct IsInCharacterSet {
    String characters;
    DEV bool operator()(String character) const {
        return characters.length == 1 ? character.bytes[0] == characters.bytes[0] : string_contains(characters, character);
    }
};

DEV String string_trim_start(String string, String characters) { return trim_start_while(string, IsInCharacterSet{characters}); }
DEV String string_trim_end(String string, String characters) { return trim_end_while(string, IsInCharacterSet{characters}); }
