// Integer division, and overflow checks for 128-bit arithmetic.

// Requires `b` != 0. -1 is a special case because dividing the minimum value by it traps.
template <class T> DEV T divide_integers(T a, T b) { return b == -1 ? (T)(0 - (u128)a) : a / b; }
template <class T> DEV T compute_remainder(T a, T b) { return b == -1 ? 0 : a % b; }

DEV bool add_overflows(i128 a, i128 b, i128 sum) { return ((a ^ sum) & (b ^ sum)) < 0; }
DEV bool subtract_overflows(i128 a, i128 b, i128 difference) { return ((a ^ b) & (a ^ difference)) < 0; }
DEV bool divide_overflows(i128 a, i128 b, i128 result) { return a < 0 && b < 0 && result < 0; }

DEV bool multiply_overflows(i128 a, i128 b, i128 product) {
    Wide x = split_words(a < 0 ? 0 - (u128)a : a), y = split_words(b < 0 ? 0 - (u128)b : b);
    if (x.high != 0 && y.high != 0) return true;
    u128 upper = (u128)x.high * y.low + (u128)x.low * y.high + __umul64hi(x.low, y.low);
    return upper >> 64 != 0 || (product != 0 && (product < 0) != ((a < 0) != (b < 0)));
}
