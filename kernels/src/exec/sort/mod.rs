//! Sorting. Only row indices move, each with a 64-bit key prefix.
//!
//! Large inputs use a radix sort. Small inputs and high-cardinality strings use a merge sort, which
//! compares the full keys where prefixes are equal.

mod radix;
pub(super) mod ranks;

use crate::column::Array;
use crate::error::Result;
use crate::exec::materialize::{BatchCollector, materialize_unsigned};
use crate::exec::sinks;
use crate::exec::{Input, LazyBatch};
use crate::ir::{Comparison, Expr, SortKey, function};
use crate::runtime::ExecutionContext;
use crate::types::{PhysicalType, ValueRange};

const PREFIX_BITS: u32 = 63;
/// Below this row count, a full sort is as fast as first computing a top-k bound from a sample.
const MIN_SAMPLED_ROWS: usize = 1 << 15;
/// Below this row count, the kernel launches of a radix sort cost more than the searches of a merge
/// sort.
const MIN_RADIX_SORT_ROWS: usize = 1 << 16;

pub(super) fn execute_sort(
    context: &ExecutionContext,
    input: Input,
    keys: &[SortKey],
    fetch: Option<usize>,
) -> Result<LazyBatch> {
    match input {
        Input::Chunked(batches) if fetch.is_some() => {
            let mut top_rows = BatchCollector::default();
            for batch in batches {
                top_rows.push_batch(context, sort_batch(context, batch?, keys, fetch)?)?;
            }
            sort_batch(context, top_rows.take_batch(context)?, keys, fetch)
        }
        input => sort_batch(context, input.into_single_batch(context)?, keys, fetch),
    }
}

pub(super) fn sort_batch(
    context: &ExecutionContext,
    batch: LazyBatch,
    keys: &[SortKey],
    fetch: Option<usize>,
) -> Result<LazyBatch> {
    let mut batch = batch.compact_rows(context)?;
    let output_row_count = fetch.unwrap_or(usize::MAX).min(batch.row_count);
    if output_row_count == 0 {
        return Ok(LazyBatch::new(0, batch.columns));
    }
    let values: Vec<_> = keys.iter().map(|key| key.value.clone()).collect();
    if batch.row_count == 1 {
        // One row needs no sorting, but a key may still raise a row error.
        let key_check = Expr::boolean(true).evaluate_after(&batch.bind_exprs(context, &values)?);
        return batch.with_filter(key_check).compact_rows(context);
    }

    // The k-th row of a sample never precedes the k-th row of the input, so rows after it can be
    // dropped.
    let sample_size = (batch.row_count * output_row_count).isqrt();
    if batch.row_count >= MIN_SAMPLED_ROWS && sample_size < batch.row_count / 4 {
        let sample_row =
            Expr::row_index(sample_size) * Expr::from_usize(batch.row_count / sample_size);
        let sampled = sort_batch(
            context,
            batch.take_rows(sample_size, &sample_row),
            keys,
            fetch,
        )?
        .slice_rows(output_row_count - 1, 1);
        let bound = sampled
            .project_columns(context, &values)?
            .materialize_columns(context)?
            .take_rows(1, &Expr::int(0));
        batch = batch
            .with_filter(!build_precedes_predicate(
                keys,
                &bound.columns,
                &batch.bind_exprs(context, &values)?,
            ))
            .compact_rows(context)?;
    }

    let mut values = batch.bind_exprs(context, &values)?;
    let (_, encoded_key_count) = build_key_prefix(keys, &values);
    if encoded_key_count < keys.len() || batch.row_count >= MIN_RADIX_SORT_ROWS {
        let materialized_keys = LazyBatch::new(batch.row_count, values.clone())
            .materialize_columns(context)?
            .columns;
        // Reuse a materialized key that is also an output column.
        for column in &mut batch.columns {
            if let Some(index) = values.iter().position(|value| value.id() == column.id()) {
                *column = materialized_keys[index].clone();
            }
        }
        values = materialized_keys;
    }
    let mut sorted_indices = if batch.row_count >= MIN_RADIX_SORT_ROWS
        && let Some(sorted_indices) =
            radix::radix_sort_indices(context, batch.row_count, keys, &values)?
    {
        sorted_indices
    } else {
        let (prefix, encoded_key_count) = build_key_prefix(keys, &values);
        let precedes_candidate = build_candidate_predicate(
            &keys[encoded_key_count..],
            &values[encoded_key_count..],
            batch.row_count,
        );
        merge_sort_indices(context, batch.row_count, &prefix, &precedes_candidate)?
    };
    sorted_indices.row_count = output_row_count;
    Ok(batch.take_indices(&sorted_indices))
}

fn merge_sort_indices(
    context: &ExecutionContext,
    row_count: usize,
    prefix: &Expr,
    precedes_candidate: &Expr,
) -> Result<Array> {
    let [prefixes] = materialize_unsigned(context, row_count, [(prefix.clone(), 8)])?;
    Ok(Array::new_unsigned(
        sinks::merge_sort(context, row_count, prefixes, precedes_candidate)?,
        row_count,
        4,
        ValueRange::from_index_count(row_count),
    ))
}

impl SortKey {
    /// Returns 0 or 1, ordering NULLs relative to other values according to `nulls_first`.
    pub(super) fn get_null_digit(&self, value: &Expr) -> Expr {
        value
            .is_null()
            .equals(&Expr::boolean(!self.nulls_first))
            .to_numeric()
    }

    /// Returns the offset of `number` from the bound of its range that sorts first, or 0 for NULL.
    pub(super) fn get_value_digit(&self, number: Expr) -> Expr {
        let ValueRange { lo, hi } = number.range();
        let offset = if self.descending {
            Expr::int(hi) - number
        } else {
            number - Expr::int(lo)
        };
        offset.if_null(Expr::int(0))
    }
}

/// Returns an order-preserving integer prefix of the keys, and the number of keys that it encodes
/// completely.
fn build_key_prefix(keys: &[SortKey], values: &[Expr]) -> (Expr, usize) {
    let (mut prefix, mut available_bits) = (Expr::int(0), PREFIX_BITS);
    let mut append_digit = |digit: Expr, bit_count: u32| {
        prefix = prefix.clone() * Expr::int(1i128 << bit_count) + digit;
    };
    let mut encoded_key_count = 0;
    for (key, value) in keys.iter().zip(values) {
        if value.is_nullable() {
            if available_bits == 0 {
                break;
            }
            append_digit(key.get_null_digit(value), 1);
            available_bits -= 1;
        }
        let number = if value.physical_type() == PhysicalType::String {
            value.call_unary(&function::STRING_PREFIX)
        } else {
            value.to_numeric()
        };
        let mut shift = 0;
        let count_bits_after_shift = |shift: u32| {
            128 - ValueRange::new(number.range().lo >> shift, number.range().hi >> shift)
                .get_span()
                .leading_zeros()
        };
        while shift < 127 && count_bits_after_shift(shift) > available_bits {
            shift += 1;
        }
        let bit_count = count_bits_after_shift(shift);
        if bit_count > available_bits {
            break;
        }
        let number = Expr::call(&function::SHIFT_RIGHT, [number, Expr::int(shift)]);
        append_digit(key.get_value_digit(number), bit_count);
        available_bits -= bit_count;
        if shift > 0 || value.physical_type() == PhysicalType::String {
            break;
        }
        encoded_key_count += 1;
    }
    (prefix, encoded_key_count)
}

/// Returns a predicate that is true if the current row sorts strictly before the candidate row.
fn build_candidate_predicate(keys: &[SortKey], values: &[Expr], row_count: usize) -> Expr {
    build_precedes_predicate(
        keys,
        values,
        &Expr::substitute_row_index(values, &Expr::candidate_index(row_count)),
    )
}

/// Returns a predicate that is true if `left_values` sort strictly before `right_values`. It is
/// never NULL.
fn build_precedes_predicate(keys: &[SortKey], left_values: &[Expr], right_values: &[Expr]) -> Expr {
    let compare_key = |((key, left), right): ((&SortKey, &Expr), &Expr)| {
        let is_before = left.compare(
            if key.descending {
                Comparison::Greater
            } else {
                Comparison::Less
            },
            right,
        );
        (
            !left.is_not_distinct_from(right),
            is_before.if_null(if key.nulls_first { left } else { right }.is_null()),
        )
    };
    Expr::case(
        keys.iter()
            .zip(left_values)
            .zip(right_values)
            .map(compare_key),
        Expr::boolean(false),
    )
}
