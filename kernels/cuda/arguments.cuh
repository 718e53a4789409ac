// The argument of a fixed kernel. The kernel's comment lists the words that it reads.

// Mirrors `FixedArguments` in runtime/context.rs.
struct Args {
    u64 at[8];
};
ASSERT_SIZE(Args, 64);
ASSERT_OFFSET(Args, at, 0);
