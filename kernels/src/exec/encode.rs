//! Encodes a column into its resident representation.

use super::LazyBatch;
use super::aggregate::group::{estimate_group_count, group_batch};
use super::key_table::KeyTable;
use super::materialize::{StringStorage, materialize_exprs};
use crate::column::{Array, Column, DeviceBatch, Packing, UploadedBatch, concat_columns};
use crate::error::Result;
use crate::ir::Expr;
use crate::runtime::ExecutionContext;
use crate::types::PhysicalType;

/// The minimum ratio of rows to distinct strings at which a column is dictionary-encoded.
const MIN_ROWS_PER_DISTINCT_VALUE: usize = 16;
/// A string column of at most this many rows is always dictionary-encoded: a join may replicate its
/// rows, and dictionary codes allow direct-indexed grouping.
const MAX_ALWAYS_ENCODED_ROWS: usize = 256;

impl Column {
    /// Concatenates and encodes the single column of `uploads`, which must contain at least one
    /// row.
    pub fn encode_uploads(context: &ExecutionContext, uploads: Vec<UploadedBatch>) -> Result<Self> {
        let mut device_batch =
            DeviceBatch::concat_uploads_with_packing(context, &uploads, Packing::Narrow)?;
        drop(uploads);
        device_batch
            .columns
            .swap_remove(0)
            .encode_dictionary(context)
    }

    /// Concatenates and encodes narrow-packed `chunks`, which must not be empty.
    pub fn encode_chunks(context: &ExecutionContext, chunks: Vec<Self>) -> Result<Self> {
        let column = match &chunks[..] {
            [single_chunk] => single_chunk.clone(),
            _ => concat_columns(context, &chunks.iter().collect::<Vec<_>>(), Packing::Narrow)?,
        };
        drop(chunks);
        match &column.dictionary {
            Some(dictionary) if dictionary.is_distinct() => Ok(column),
            _ => column.encode_dictionary(context),
        }
    }

    /// Encodes a low-cardinality string column with a dictionary of distinct values.
    fn encode_dictionary(self, context: &ExecutionContext) -> Result<Self> {
        let batch = LazyBatch::from_device_batch(&DeviceBatch {
            row_count: self.get_row_count(),
            columns: vec![self.clone()],
        });
        let column = self;
        if column.get_physical_type() != PhysicalType::String
            || batch.row_count > MAX_ALWAYS_ENCODED_ROWS
                && estimate_group_count(context, &batch, &batch.columns)?
                    > batch.row_count / MIN_ROWS_PER_DISTINCT_VALUE
        {
            return Ok(column);
        }

        let Some((dictionary, codes)) = build_string_dictionary(context, &batch)? else {
            return Ok(column);
        };
        let mut codes = materialize_exprs(
            context,
            batch.row_count,
            &[codes.if_null(Expr::int(0))],
            StringStorage::Copied,
            Packing::Narrow,
        )?;
        Ok(Self {
            values: codes.swap_remove(0).values,
            validity: column.validity,
            dictionary: Some(dictionary),
        })
    }
}

/// Returns the distinct strings of the single column of `batch`, and each row's dictionary code,
/// which is NULL for a NULL string. Returns `None` if all strings are NULL.
pub(super) fn build_string_dictionary(
    context: &ExecutionContext,
    batch: &LazyBatch,
) -> Result<Option<(Array, Expr)>> {
    let string = &batch.columns[0];
    let distinct = group_batch(context, batch.with_filter(!string.is_null()), &[])?;
    let distinct = distinct
        .with_columns(vec![distinct.columns[0].if_null(Expr::string(""))])
        .into_device_batch(context)?;
    let Some(entries) = distinct.columns.first() else {
        return Ok(None);
    };
    let codes = KeyTable::try_new(
        context,
        distinct.row_count,
        &LazyBatch::from_device_batch(&distinct).columns,
        false,
    )?
    .find_head_row(&batch.columns);
    Ok(Some((entries.values.clone().with_distinct_values(), codes)))
}
