// Floating-point operations that match the host's results, including the sign and payload of a NaN,
// which affect comparisons. HOST_NAN_IS_NEGATIVE is defined before this file.

DEV i32 float_to_bits(float x) { return __float_as_uint(x); }
DEV i64 float_to_bits(double x) { return __double_as_longlong(x); }
DEV float f32_from_bits(u32 bits) { return __uint_as_float(bits); }
DEV double f64_from_bits(u64 bits) { return __longlong_as_double(bits); }

DEV float set_quiet_bit(float x) { return f32_from_bits(float_to_bits(x) | 1u << 22); }
DEV double set_quiet_bit(double x) { return f64_from_bits(float_to_bits(x) | 1ull << 51); }
DEV float get_default_nan(float) { return f32_from_bits(HOST_NAN_IS_NEGATIVE ? 0xffc00000u : 0x7fc00000u); }
DEV double get_default_nan(double) { return f64_from_bits((HOST_NAN_IS_NEGATIVE ? 0xfff8ull : 0x7ff8ull) << 48); }

template <class F> DEV F propagate_host_nan(F result, F a, F b) {
    if (result == result) return result;
    return a != a ? set_quiet_bit(a) : b != b ? set_quiet_bit(b) : get_default_nan(a);
}

template <class F> DEV F float_add(F a, F b) { return propagate_host_nan(a + b, a, b); }
template <class F> DEV F float_subtract(F a, F b) { return propagate_host_nan(a - b, a, b); }
template <class F> DEV F float_multiply(F a, F b) { return propagate_host_nan(a * b, a, b); }
template <class F> DEV F float_divide(F a, F b) { return propagate_host_nan(a / b, a, b); }
DEV float float_remainder(float a, float b) { return propagate_host_nan(fmodf(a, b), a, b); }
DEV double float_remainder(double a, double b) { return propagate_host_nan(fmod(a, b), a, b); }

// The device's negation and absolute value may canonicalize a NaN, so these operate on the bits.
DEV float float_negate(float x) { return f32_from_bits((u32)float_to_bits(x) + (1u << 31)); }
DEV double float_negate(double x) { return f64_from_bits((u64)float_to_bits(x) + (1ull << 63)); }
template <class F> DEV F float_abs(F x) { return float_to_bits(x) < 0 ? float_negate(x) : x; }
template <class F> DEV F float_round(F x) { return propagate_host_nan<F>(round(x), x, x); }
template <class F> DEV F float_floor(F x) { return propagate_host_nan<F>(floor(x), x, x); }
template <class F> DEV F float_ceil(F x) { return propagate_host_nan<F>(ceil(x), x, x); }
template <class F> DEV F float_sqrt(F x) { return propagate_host_nan<F>(sqrt(x), x, x); }
template <class F> DEV bool float_below_zero(F x) { return x < 0; }
template <class F> DEV F normalize_zero(F x) { return x == 0 ? 0 : x; }

// Maps float bits to integers in IEEE 754 total order. The mapping is its own inverse.
DEV i32 flip_negative_bits(i32 bits) { return bits ^ (i32)((u32)(bits >> 31) >> 1); }
DEV i64 flip_negative_bits(i64 bits) { return bits ^ (i64)((u64)(bits >> 63) >> 1); }
template <class F> DEV i64 float_rank(F x) { return flip_negative_bits(float_to_bits(x)); }
DEV float f32_from_rank(i32 rank) { return f32_from_bits(flip_negative_bits(rank)); }
DEV double f64_from_rank(i64 rank) { return f64_from_bits(flip_negative_bits(rank)); }

template <class T> DEV float to_f32(T x) { return (float)x; }
template <class T> DEV double to_f64(T x) { return (double)x; }
template <> DEV float to_f32(double x) {
    u64 bits = float_to_bits(x);
    return x == x ? (float)x : f32_from_bits((u32)(bits >> 32) & 1u << 31 | 0x7fc00000u | (u32)(bits >> 29) & 0x7fffffu);
}
template <> DEV double to_f64(float x) {
    u64 bits = (u32)float_to_bits(x);
    return x == x ? (double)x : f64_from_bits(bits >> 31 << 63 | 0x7ff8ull << 48 | (bits & 0x7fffffu) << 29);
}

// Truncates `x`. A NaN or a value out of range gives the minimum i128, which fails every range
// check.
DEV i128 float_to_int(double x) {
    if (fabs(x) < 9e18) return (i64)x;
    if (!(fabs(x) < 1.7e38)) return (i128)((u128)1 << 127);
    u64 bits = float_to_bits(x);
    i128 magnitude = (i128)(bits & (1ull << 52) - 1 | 1ull << 52) << (bits >> 52 & 0x7ff) - 1075;
    return x < 0 ? -magnitude : magnitude;
}
