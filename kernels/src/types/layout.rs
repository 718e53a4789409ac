//! Compile-time checks of the structs that Rust and CUDA share.

/// Asserts the size of a `#[repr(C)]` struct and the offsets of its fields, in bytes. The CUDA
/// definition asserts the same values with `ASSERT_SIZE` and `ASSERT_OFFSET`.
macro_rules! assert_layout {
    ($type:ty, size = $size:expr, { $($field:ident: $offset:expr),+ $(,)? }) => {
        const _: () = {
            assert!(size_of::<$type>() == $size);
            $(assert!(std::mem::offset_of!($type, $field) == $offset);)+
        };
    };
}
pub(crate) use assert_layout;
