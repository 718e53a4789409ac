//! Appends a column computed by a host function. Only the arguments of the selected rows are copied
//! to the host.

use super::LazyBatch;
use super::aggregate::group::{estimate_group_count, group_batch};
use super::key_table::KeyTable;
use super::keys::get_grouping_keys;
use crate::error::Result;
use crate::ir::{Expr, HostFunction, Reduction};
use crate::runtime::ExecutionContext;
use crate::types::PhysicalType;

/// The minimum ratio of rows to distinct arguments at which the arguments are deduplicated.
const MIN_ROWS_PER_DISTINCT_VALUE: usize = 4;
/// Below this row count, calling the function for every row is faster than deduplication.
const MIN_DEDUPLICATED_ROWS: usize = 4096;

pub(super) fn append_host_column(
    context: &ExecutionContext,
    batch: LazyBatch,
    arguments: &[Expr],
    function: &dyn HostFunction,
) -> Result<LazyBatch> {
    let mut batch = batch.compact_rows(context)?;
    if batch.row_count == 0 {
        return Ok(batch);
    }
    let arguments = batch.project_columns(context, arguments)?;
    let call_function = |arguments: LazyBatch| {
        let row = arguments.get_row_index();
        Ok(function
            .call(context, &arguments.into_device_batch(context)?)?
            .load_at(&row))
    };

    let keys = get_grouping_keys(&arguments.columns);
    let should_deduplicate = batch.row_count >= MIN_DEDUPLICATED_ROWS
        && keys
            .iter()
            .all(|key| !matches!(key.physical_type(), PhysicalType::F32 | PhysicalType::F64))
        && estimate_group_count(context, &arguments, &keys)?
            <= batch.row_count / MIN_ROWS_PER_DISTINCT_VALUE;
    let result: Result<Expr> = if should_deduplicate {
        let keys_and_row_index =
            arguments.with_columns([keys.clone(), vec![batch.get_row_index()]].concat());
        let mut distinct = group_batch(context, keys_and_row_index, &[Reduction::Min])?
            .materialize_columns(context)?;
        let head_row = distinct.columns.remove(keys.len());
        let distinct_arguments = arguments
            .columns
            .iter()
            .map(|argument| argument.evaluate_at_position(&head_row, batch.row_count));
        let results = call_function(LazyBatch::new(
            distinct.row_count,
            distinct_arguments.collect(),
        ))?;
        let group_index = KeyTable::try_new(context, distinct.row_count, &distinct.columns, true)?
            .find_head_row(&keys);
        Ok(results.evaluate_at_position(&group_index, distinct.row_count))
    } else {
        call_function(arguments)
    };
    batch.columns.push(result?);
    Ok(batch)
}
