//! Keeps columns in the resident cache.

use super::{Column, Layout};
use crate::error::Result;
use crate::runtime::{self, CacheKey, CachedValue, ColumnOrigin, ExecutionContext};
use crate::types::PhysicalType;

/// Returns the resident column for `key`. On a miss, calls `create_origin` and `load_column`, and
/// keeps the column resident if it fits without evicting a column used since `context` was created.
pub fn load_resident_column(
    context: &ExecutionContext,
    key: &CacheKey,
    create_origin: impl FnOnce() -> ColumnOrigin,
    load_column: impl FnOnce() -> Result<Column>,
) -> Result<Column> {
    runtime::get_or_load(context, key, create_origin, load_column)
}

impl CachedValue for Column {
    fn get_byte_count(&self) -> usize {
        self.get_byte_count()
    }

    fn get_row_count(&self) -> usize {
        self.get_row_count()
    }

    fn describe_encoding(&self) -> String {
        let encoding = match (&self.values.layout, &self.dictionary) {
            (Layout::Bits { .. }, _) => "bits".into(),
            (Layout::String { .. }, _) => "text".into(),
            (Layout::Fixed { width, .. }, Some(dictionary)) => {
                format!("dictionary of {}, {width}-byte codes", dictionary.row_count)
            }
            (Layout::Fixed { width, .. }, None)
                if self.get_physical_type() == PhysicalType::Int =>
            {
                format!("{width}-byte integers")
            }
            (Layout::Fixed { width, .. }, None) => format!("{width}-byte floats"),
        };
        if self.validity.is_some() {
            encoding + ", null mask"
        } else {
            encoding
        }
    }

    fn is_shared(&self) -> bool {
        self.iter_arrays().any(|array| array.buffer.is_shared())
    }
}
