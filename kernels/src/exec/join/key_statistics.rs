//! Reduces the join keys of a batch to scalars that the host reads for run-time decisions.

use crate::error::Result;
use crate::exec::LazyBatch;
use crate::exec::aggregate::group::group_batch;
use crate::exec::materialize::materialize_unsigned;
use crate::ir::{Expr, Reduction};
use crate::runtime::ExecutionContext;
use crate::types::{PhysicalType, ValueRange};

/// Computes `reductions` over all selected rows of `batch`. Each result must fit in 64 bits. NULL
/// is returned as 0.
fn read_reductions<const N: usize>(
    context: &ExecutionContext,
    batch: &LazyBatch,
    reductions: [(Reduction, &Expr); N],
) -> Result<[i64; N]> {
    let values = reductions
        .iter()
        .map(|(_, value)| (*value).clone())
        .collect();
    let result = group_batch(
        context,
        batch.with_columns(values),
        &reductions.map(|(reduction, _)| reduction),
    )?;
    let buffers = materialize_unsigned::<N>(
        context,
        1,
        std::array::from_fn(|index| (result.columns[index].clone(), 8)),
    )?;
    let words = context.read_ranges(&buffers.each_ref().map(|buffer| (buffer, 0, 8)))?;
    Ok(std::array::from_fn(|index| {
        words[index].typed_data::<i64>()[0]
    }))
}

/// Counts the selected rows of `batch` in which `value` is NULL. Returns `None` if no row is
/// selected.
pub(super) fn count_nulls(
    context: &ExecutionContext,
    batch: &LazyBatch,
    value: &Expr,
) -> Result<Option<usize>> {
    let [row_count, valid_count] = read_reductions(
        context,
        batch,
        [
            (Reduction::Count, &Expr::boolean(true)),
            (Reduction::Count, value),
        ],
    )?;
    Ok((row_count > 0).then_some((row_count - valid_count) as usize))
}

/// Returns the range of `value` over the selected rows of `batch`, or `None` unless it is a 64-bit
/// integer.
pub(super) fn compute_value_range(
    context: &ExecutionContext,
    batch: &LazyBatch,
    value: &Expr,
) -> Result<Option<ValueRange>> {
    if value.physical_type() != PhysicalType::Int || !ValueRange::I64.contains_range(value.range())
    {
        return Ok(None);
    }
    let [min, max] = read_reductions(
        context,
        batch,
        [(Reduction::Min, value), (Reduction::Max, value)],
    )?;
    Ok(Some(ValueRange::new(min.into(), max.into())))
}
