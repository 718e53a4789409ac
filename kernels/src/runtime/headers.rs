//! The headers of the device library in `cuda/`.

/// A header of the device library. Each depends only on those before it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Header {
    Base,
    Rows,
    Operators,
    Assertions,
    Checked,
    Float,
    String,
    Substring,
    Compose,
    Casing,
    Parse,
    Regex,
    Capture,
    Calendar,
    HashTable,
    Groups,
    Sort,
    Arguments,
    Primitives,
}

impl Header {
    /// Returns the headers that this one requires, besides those that every kernel includes.
    pub(crate) fn get_dependencies(self) -> &'static [Self] {
        match self {
            Self::Substring => &[Self::String],
            Self::Compose | Self::Casing | Self::Parse => &[Self::Substring],
            Self::Capture => &[Self::Substring, Self::Regex],
            _ => &[],
        }
    }

    /// Returns the source code of the header.
    pub(crate) fn get_source(self) -> &'static str {
        // A static, because the compiler's cache identifies a header by its address.
        static SOURCES: &[&str] = &[
            include_str!("../../cuda/base.cuh"),
            include_str!("../../cuda/rows.cuh"),
            include_str!("../../cuda/operators.cuh"),
            include_str!("../../cuda/assertions.cuh"),
            include_str!("../../cuda/checked.cuh"),
            if cfg!(target_arch = "x86_64") {
                concat!(
                    "#define HOST_NAN_IS_NEGATIVE 1\n",
                    include_str!("../../cuda/float.cuh")
                )
            } else {
                concat!(
                    "#define HOST_NAN_IS_NEGATIVE 0\n",
                    include_str!("../../cuda/float.cuh")
                )
            },
            include_str!("../../cuda/string.cuh"),
            include_str!("../../cuda/substring.cuh"),
            include_str!("../../cuda/compose.cuh"),
            include_str!("../../cuda/casing.cuh"),
            include_str!("../../cuda/parse.cuh"),
            include_str!("../../cuda/regex.cuh"),
            include_str!("../../cuda/capture.cuh"),
            include_str!("../../cuda/calendar.cuh"),
            include_str!("../../cuda/hash_table.cuh"),
            include_str!("../../cuda/groups.cuh"),
            include_str!("../../cuda/sort.cuh"),
            include_str!("../../cuda/arguments.cuh"),
            include_str!("../../cuda/primitives.cuh"),
        ];
        SOURCES[self as usize]
    }
}
