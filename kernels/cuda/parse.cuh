// Parses numbers from strings, with the semantics of the arrow-cast crate.

DEV String trim_ascii_spaces(String string) {
    const auto is_space = [](String character) {
        const u32 code_point = character.bytes[0];
        return code_point == ' ' || code_point == '\t' || code_point == '\n' || code_point == '\f' || code_point == '\r';
    };
    return trim_end_while(trim_start_while(string, is_space), is_space);
}

DEV bool is_unicode_space(u32 code_point) {
    return code_point == ' ' || code_point - '\t' < 5 || code_point == 0x85 || code_point == 0xA0 || code_point == 0x1680 || code_point - 0x2000 <= 10 ||
           code_point - 0x2028 < 2 || code_point == 0x202F || code_point == 0x205F || code_point == 0x3000;
}

// Removes a leading sign from `string`, and returns whether it was a minus.
DEV bool strip_sign(String& string) {
    const u32 first_byte = string.length ? string.bytes[0] : 0;
    if (first_byte == '-' || first_byte == '+') string = slice_bytes(string, 1, string.length);
    return first_byte == '-';
}

// Returns 2^64 if `string` is malformed or its magnitude exceeds 64 bits.
DEV i128 parse_integer(String string) {
    const i128 malformed = (i128)1 << 64;
    string = trim_ascii_spaces(string);
    const bool is_negative = strip_sign(string);
    if (string.length == 0) return malformed;
    u64 magnitude = 0;
#pragma unroll 1
    for (u32 offset = 0; offset < string.length; offset++) {
        const u32 digit = string.bytes[offset] - '0';
        if (digit > 9 || magnitude > ~0ull / 10 || magnitude * 10 + digit < digit) return malformed;
        magnitude = magnitude * 10 + digit;
    }
    return is_negative ? -(i128)magnitude : (i128)magnitude;
}

// Returns the value times 10^scale, rounded half away from zero. Returns the maximum i128 if
// `string` is malformed or exceeds 38 digits, and the minimum i128 if it is so long that arrow's
// arithmetic may overflow.
DEV i128 parse_decimal(String string, u32 scale) {
    constexpr u32 MAX_LENGTH = 70;
    const u128 malformed = ~(u128)0 >> 1, overflow_threshold = (u128)10000000000000000000ull * 1000000000000000000ull;
    const auto is_space = [](String character) { return is_unicode_space(decode_code_point(character)); };
    string = trim_end_while(trim_start_while(string, is_space), is_space);
    const bool is_negative = strip_sign(string);
    u128 magnitude = 0;
    u32 fraction_digit_count = 0;
    bool has_point = false, rounds_up = false, overflows = false;
    const auto append_digit = [&](u32 digit) {
        overflows |= magnitude >= overflow_threshold;
        magnitude = magnitude * 10 + digit;
    };
#pragma unroll 1
    for (u32 offset = 0; offset < string.length; offset++) {
        const u32 digit = string.bytes[offset] - '0';
        if (string.bytes[offset] == '.' && !has_point) has_point = true;
        else if (digit > 9) return malformed;
        else if ((fraction_digit_count += has_point) <= scale) append_digit(digit);
        else if (fraction_digit_count == scale + 1) rounds_up = digit >= 5;
    }
    if (string.length == has_point) return malformed;
    if (string.length > MAX_LENGTH) return ~malformed;
#pragma unroll 1
    for (; fraction_digit_count < scale; fraction_digit_count++) append_digit(0);
    magnitude += rounds_up;
    return overflows ? malformed : is_negative ? 0 - magnitude : magnitude;
}

// Returns the double nearest to `significand` * 10^exponent, for `exponent` in [-27, 27].
DEV double scale_by_power_of_ten(u64 significand, i32 exponent) {
    u64 power_of_five = 1;
#pragma unroll 1
    for (i32 remaining = exponent < 0 ? -exponent : exponent; remaining > 0; remaining--) power_of_five *= 5;
    double result;
    if ((significand | power_of_five) >> 53 == 0) {
        result = exponent < 0 ? (double)significand / (double)power_of_five : (double)significand * (double)power_of_five;
    } else {
        // The top 64 bits, with the lowest as a sticky bit, round as the exact value does.
        const u32 left_shift = exponent < 0 ? __clzll(significand) + 63 : 0;
        const u128 wide = (u128)significand << left_shift, exact = exponent < 0 ? wide / power_of_five : wide * power_of_five;
        const u32 right_shift = 64 - __clzll((u64)(exact >> 64));
        const bool is_inexact = exact >> right_shift << right_shift != exact || exponent < 0 && exact * power_of_five != wide;
        result = (double)((u64)(exact >> right_shift) | is_inexact);
        exponent += right_shift - left_shift;
    }
    return result * __longlong_as_double((i64)(1023 + exponent) << 52);
}

// Returns the bits of a double. Returns -1 if `string` is malformed, and -2 if it is a NaN, has
// more than 19 significant digits, or has a decimal exponent outside [-27, 27].
DEV i64 parse_float(String string) {
    constexpr i64 MALFORMED = -1, UNSUPPORTED = -2, INFINITY_BITS = 0x7FFll << 52;
    string = trim_ascii_spaces(string);
    const i64 sign = strip_sign(string) ? (i64)(1ull << 63) : 0;
    if (string.length == 3 || string.length == 8) {
        const u64 lowercase_word = load_string_word(string, 0) | LOW_BITS * 0x20 & get_low_bytes_mask(string.length);
        // "inf", "infinity" and "nan".
        if (lowercase_word == 0x666E69 || lowercase_word == 0x7974696E69666E69) return sign | INFINITY_BITS;
        if (lowercase_word == 0x6E616E) return UNSUPPORTED;
    }
    u64 significand = 0;
    i64 exponent = 0;
    bool has_point = false, is_truncated = false;
    u32 offset = 0;
#pragma unroll 1
    for (; offset < string.length && (string.bytes[offset] | 0x20) != 'e'; offset++) {
        const u32 digit = string.bytes[offset] - '0';
        if (string.bytes[offset] == '.' && !has_point) {
            has_point = true;
            continue;
        }
        if (digit > 9) return MALFORMED;
        const bool fits = significand < 1000000000000000000ull;
        significand = fits ? significand * 10 + digit : significand;
        is_truncated |= !fits && digit > 0;
        exponent += (i32)!fits - has_point;
    }
    if (offset == has_point) return MALFORMED;
    if (offset < string.length) {
        string = slice_bytes(string, offset + 1, string.length);
        const bool is_negative = strip_sign(string);
        if (string.length == 0) return MALFORMED;
        i64 explicit_exponent = 0;
#pragma unroll 1
        for (offset = 0; offset < string.length; offset++) {
            const u32 digit = string.bytes[offset] - '0';
            if (digit > 9) return MALFORMED;
            explicit_exponent = min(explicit_exponent * 10 + digit, 1ll << 40);
        }
        exponent += is_negative ? -explicit_exponent : explicit_exponent;
    }
    if (significand == 0) return sign;
    if (is_truncated || exponent < -27 || exponent > 27) return UNSUPPORTED;
    return sign | __double_as_longlong(scale_by_power_of_ten(significand, (i32)exponent));
}
