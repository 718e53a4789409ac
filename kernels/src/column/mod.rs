//! Columns in device memory: their layout, upload, download, concatenation and caching.

mod array;
mod cache;
mod concat;
mod download;
mod fragment;
mod hash_slots;
mod primitives;
mod upload;

pub(crate) use array::{Array, Layout, Packing};
pub use cache::load_resident_column;
pub(crate) use concat::concat_columns;
pub use download::HostBatch;
pub(crate) use hash_slots::HashSlots;
pub(crate) use primitives::{
    PRIMITIVES, PrefixSum, RowsByKey, allocate_bitmap, compute_offsets, compute_prefix_sum,
    count_set_bits, gather_strings, group_rows_by_key, list_pairs, list_set_bits,
};
pub use upload::{UploadedBatch, estimate_upload_bytes};

use crate::error::{Error, Result};
use crate::types::PhysicalType;

/// The maximum row count of a chunk, join build side or sort. Row indices are 32-bit integers.
pub(crate) const MAX_ROWS: usize = (1 << 31) - (1 << 16);

/// Returns [`Error::Unsupported`] if `row_count` exceeds [`MAX_ROWS`].
pub(crate) fn check_row_count(row_count: usize) -> Result<()> {
    if row_count > MAX_ROWS {
        Err(Error::Unsupported(format!(
            "{row_count} rows exceed the limit of {MAX_ROWS} for one join build side, sort or chunk"
        )))
    } else {
        Ok(())
    }
}

/// A column in device memory. Clones share its memory.
#[derive(Debug, Clone)]
pub struct Column {
    /// The values, or their indices in `dictionary`. The value of a NULL row is undefined.
    pub(crate) values: Array,
    /// The validity bitmap, or `None` if no row is NULL.
    pub(crate) validity: Option<Array>,
    /// The strings that `values` indexes. None is NULL.
    pub(crate) dictionary: Option<Array>,
}

impl Column {
    /// Returns the number of rows.
    pub fn get_row_count(&self) -> usize {
        self.values.row_count
    }

    /// Whether the column has a validity bitmap. A non-nullable column has none.
    pub fn has_validity_bitmap(&self) -> bool {
        self.validity.is_some()
    }

    /// Whether the column contains a NaN. This is tracked only for uploaded columns.
    pub fn has_nan(&self) -> bool {
        matches!(self.values.layout, Layout::Fixed { has_nan: true, .. })
    }

    pub(crate) fn get_physical_type(&self) -> PhysicalType {
        self.dictionary
            .as_ref()
            .unwrap_or(&self.values)
            .physical_type
    }

    fn iter_arrays(&self) -> impl Iterator<Item = &Array> {
        [&self.values]
            .into_iter()
            .chain(&self.validity)
            .chain(&self.dictionary)
    }

    pub(crate) fn get_byte_count(&self) -> usize {
        self.iter_arrays().map(Array::get_byte_count).sum()
    }
}

/// Device columns of equal length. A batch may have rows but no columns.
#[derive(Debug, Clone)]
pub struct DeviceBatch {
    /// The number of rows.
    pub row_count: usize,
    /// The columns.
    pub columns: Vec<Column>,
}

impl DeviceBatch {
    /// Returns the device memory used, in bytes.
    pub fn get_byte_count(&self) -> usize {
        self.columns.iter().map(Column::get_byte_count).sum()
    }
}
