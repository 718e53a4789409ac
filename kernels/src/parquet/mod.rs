//! Decodes Parquet pages on the device, so that they cross PCIe encoded and compressed.
//!
//! Each reader thread uploads column chunks with a [`PageUploader`]. A [`ChunkAssembler`] then
//! decodes the pages of many row groups together. The caller parses the file metadata.
//!
//! The decoder accepts only pages that the parquet crate decodes to the same rows. Any other page
//! is an [`Error::CorruptPage`], so that the caller can let the parquet crate decide its result.

mod assemble;
mod decode;
mod header;
mod snappy;
mod strings;
mod tags;
#[cfg(all(test, feature = "emulator"))]
mod tests;
mod thrift;
mod upload;

use std::sync::LazyLock;

pub use assemble::{ChunkAssembler, ColumnChunk};
pub use header::{Encoding, PageHeader, PageType};
pub use upload::{ColumnChunkPages, PageUploader};

use crate::column::PRIMITIVES;
use crate::error::Error;
use crate::runtime::{ExecutionContext, Header, Program};
use crate::types::{PhysicalType, ValueRange};

/// A column's Parquet physical type, with the logical information that decoding needs.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ParquetType {
    /// `BOOLEAN`.
    Boolean,
    /// `INT32` or `INT64`. A value outside the range makes the page corrupt.
    Integer {
        /// The width in bytes: 4 or 8.
        width: usize,
        /// The value range of the column's logical type. If it is non-negative, the values are
        /// stored unsigned.
        range: ValueRange,
    },
    /// `FLOAT` or `DOUBLE`.
    Float {
        /// The width in bytes: 4 or 8.
        width: usize,
    },
    /// `FIXED_LEN_BYTE_ARRAY` that holds a big-endian integer.
    Decimal {
        /// The width in bytes: 1 to 16.
        width: usize,
    },
    /// `BYTE_ARRAY` that holds UTF-8.
    String,
}

impl ParquetType {
    /// Returns the minimum size in bytes of a PLAIN value. The result is not meaningful for
    /// booleans.
    fn get_min_value_size(self) -> usize {
        match self {
            Self::Integer { width: size, .. }
            | Self::Float { width: size }
            | Self::Decimal { width: size } => size,
            Self::Boolean | Self::String => 4,
        }
    }

    fn to_physical_type(self) -> PhysicalType {
        match self {
            Self::Boolean => PhysicalType::Bool,
            Self::Integer { .. } | Self::Decimal { .. } => PhysicalType::Int,
            Self::Float { width: 4 } => PhysicalType::F32,
            Self::Float { .. } => PhysicalType::F64,
            Self::String => PhysicalType::String,
        }
    }

    fn has_valid_width(self) -> bool {
        match self {
            Self::Decimal { width: size } => (1..=16).contains(&size),
            other => matches!(other.get_min_value_size(), 4 | 8),
        }
    }
}

/// The storage format of a column that is not nested.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ColumnFormat {
    /// The type of the values.
    pub parquet_type: ParquetType,
    /// Whether the pages have definition levels.
    pub is_optional: bool,
    /// The maximum number of entries in a dictionary page: the largest value of an Arrow
    /// dictionary's key type, or `u32::MAX` for any other column.
    pub max_dictionary_entries: u32,
}

impl ColumnFormat {
    /// Returns the largest valid bit width of dictionary indices, which is that of the key type.
    fn get_max_index_width(self) -> u32 {
        (u32::BITS - self.max_dictionary_entries.leading_zeros()).next_multiple_of(8)
    }
}

/// Creates the error for corruption that is detected on the host, where the caller knows the row
/// group.
fn create_corrupt_page_error() -> Error {
    Error::CorruptPage { row_group_index: 0 }
}

static COMMON_HEADER: &str = include_str!("../../cuda/parquet_common.cuh");

/// Starts compiling the decoder kernels in parallel, so that compilation overlaps the first reads.
pub fn prepare_decoders(context: &ExecutionContext) {
    for program in [&DECODE_PROGRAM, &SNAPPY_PROGRAM, &PRIMITIVES] {
        context.gpu().compiler.compile_in_background(program);
    }
}

/// A separate program, so that files without Snappy never wait for these kernels to compile.
static SNAPPY_PROGRAM: LazyLock<Program> = LazyLock::new(|| Program {
    headers: vec![
        Header::Base.get_source(),
        Header::Arguments.get_source(),
        COMMON_HEADER,
        include_str!("../../cuda/parquet_snappy.cuh"),
    ],
    body: String::new(),
    kernel_names: &[
        "find_fragment_offsets",
        "decompress_fragments",
        "decompress_unsplittable_streams",
    ],
});

static DECODE_PROGRAM: LazyLock<Program> = LazyLock::new(|| Program {
    headers: vec![
        Header::Base.get_source(),
        Header::Rows.get_source(),
        Header::String.get_source(),
        Header::Arguments.get_source(),
        COMMON_HEADER,
        include_str!("../../cuda/parquet_encodings.cuh"),
        include_str!("../../cuda/parquet_pages.cuh"),
        include_str!("../../cuda/parquet_dictionary.cuh"),
    ],
    body: String::new(),
    kernel_names: &[
        "collect_page_statistics",
        "decode_pages",
        "find_representative_entries",
        "assign_dictionary_codes",
    ],
});

const WARP_THREADS: usize = 32;
