// Functions that produce new strings. Each takes `out` as its first parameter and runs twice per
// row: with a StringMeasurer, then with a StringWriter whose capacity is exactly the measured length.

struct StringMeasurer {
    u64 length = 0;

    DEV void push(u64, u32 byte_count) { length += byte_count; }
    DEV void append(String string) { length += string.length; }
};

// Writes whole words to zeroed memory. The first and last words may be shared with other rows.
struct StringWriter {
    u64* word;
    u64 pending = 0;
    u32 pending_byte_count;
    bool is_first_word = true;

    DEV StringWriter(const u8* start) : word((u64*)((u64)start & ~7ull)), pending_byte_count((u64)start % 8) {}

    // Appends the low `byte_count` bytes of `bytes`, at most eight. The other bytes must be zero.
    DEV void push(u64 bytes, u32 byte_count) {
        pending |= bytes << pending_byte_count * 8;
        if (pending_byte_count + byte_count >= 8) {
            if (is_first_word) atomicOr(word, pending);
            else *word = pending;
            word++;
            is_first_word = false;
            pending = bytes >> 1 >> 63 - pending_byte_count * 8;
        }
        pending_byte_count = (pending_byte_count + byte_count) % 8;
    }

    DEV void append(String string) {
        WordReader reader(string.bytes);
#pragma unroll 1
        for (u32 offset = 0; offset < string.length; offset += 8) push(reader.next() & get_low_bytes_mask(string.length - offset), min(string.length - offset, 8u));
    }

    DEV void finish() {
        if (pending) atomicOr(word, pending);
    }
};

// Reads the word first, because atomics on one address are serialized.
DEV void store_atomic_max(u64 address, u32 value) {
    if (value > *(volatile u32*)address) atomicMax((u32*)address, value);
}

template <class Out> DEV void append_string(Out& out, String string) { out.append(string); }

template <class Out> DEV void string_replace(Out& out, String string, String pattern, String replacement) {
#pragma unroll 1
    for (u32 offset = 0;;) {
        u32 match_offset = pattern.length ? find_substring(string, pattern, offset) : NOT_FOUND;
        out.append(slice_bytes(string, offset, min(match_offset, string.length)));
        if (match_offset == NOT_FOUND) return;
        out.append(replacement);
        offset = match_offset + pattern.length;
    }
}

// Formats `value` with `scale` digits, at most 38, after the decimal point.
template <class Out, class T> DEV void number_to_string(Out& out, T value, u32 scale) {
    if (value < 0) out.push('-', 1);
    u8 digits[40];
    u32 digit_count = 0;
#pragma unroll 1
    for (; value != 0 || digit_count <= scale; value /= 10) digits[digit_count++] = value < 0 ? -(i32)(value % 10) : (i32)(value % 10);
#pragma unroll 1
    for (; digit_count > 0; digit_count--) {
        if (digit_count == scale) out.push('.', 1);
        out.push('0' + digits[digit_count - 1], 1);
    }
}

template <class Out> DEV void string_repeat(Out& out, String string, i64 repeat_count) {
#pragma unroll 1
    for (; repeat_count > 0; repeat_count--) out.append(string);
}

template <class Out> DEV void string_reverse(Out& out, String string) {
#pragma unroll 1
    while (string.length > 0) {
        const String last_character = get_character_before(string, string.length);
        out.push(load_string_word(last_character, 0), last_character.length);
        string.length -= last_character.length;
    }
}

// Truncates `string` to `length` characters, or pads it to that length by repeating `fill`.
template <class Out> DEV void string_pad(Out& out, String string, i64 length, String fill, bool pad_left) {
    string.length = skip_characters(string, length);
    if (!pad_left) out.append(string);
    const u32 fill_length = count_characters(fill);
#pragma unroll 1
    for (i64 remaining = length > 0 ? length - count_characters(string) : 0; remaining > 0 && fill_length > 0; remaining -= fill_length)
        out.append(String{fill.bytes, skip_characters(fill, remaining)});
    if (pad_left) out.append(string);
}
