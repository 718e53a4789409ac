// Range assertions. A failure stores the assertion's number, which is not zero, in the flags.

constexpr u32 ASSERTION_OFFSET = 8;

DEV void assert_false(bool has_failed, u64 flags, u32 number) {
    if (has_failed) raise_flag(flags + ASSERTION_OFFSET, number);
}

// Returns `value`, or `low` after a failure, so that the kernel finishes without a stray access.
template <class T> DEV T assert_in_range(bool is_defined, T value, T low, T high, u64 flags, u32 number) {
    const bool has_failed = is_defined & (value < low | value > high);
    assert_false(has_failed, flags, number);
    return has_failed ? low : value;
}
