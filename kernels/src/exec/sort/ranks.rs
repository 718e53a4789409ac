//! Computes dense ranks of strings, so that integer comparisons can replace string comparisons.

use std::slice;

use super::sort_batch;
use crate::column::Array;
use crate::error::Result;
use crate::exec::LazyBatch;
use crate::exec::aggregate::group::{estimate_group_count, group_batch};
use crate::exec::key_table::KeyTable;
use crate::exec::materialize::materialize_expr;
use crate::ir::{Expr, SortKey};
use crate::runtime::ExecutionContext;
use crate::types::PhysicalType;

/// The minimum ratio of rows to distinct strings at which sorting only the distinct strings is
/// faster.
const MIN_ROWS_PER_DISTINCT_VALUE: usize = 4;

/// The distinct values of a string expression, and an integer expression with the same ordering.
pub(in crate::exec) struct StringRanks {
    /// The distinct non-NULL strings in ascending order. Has at least one row.
    pub strings: LazyBatch,
    /// The index in `strings` of the current row's string.
    pub rank: Expr,
}

impl StringRanks {
    pub fn try_new(context: &ExecutionContext, row_count: usize, string: &Expr) -> Result<Self> {
        if let Some((entries, position)) = as_small_dictionary(row_count, string) {
            let entry = Expr::load(entries, &Expr::row_index(entries.row_count));
            let Self { strings, rank } = Self::try_new(context, entries.row_count, &entry)?;
            let ranks = materialize_expr(context, entries.row_count, rank.if_null(Expr::int(0)))?;
            let rank = ranks.evaluate_at_position(position, entries.row_count);
            return Ok(Self {
                strings,
                rank: if string.is_nullable() {
                    rank.null_unless(&!position.is_null())
                } else {
                    rank
                },
            });
        }
        let valid_rows =
            LazyBatch::new(row_count, vec![string.clone()]).with_filter(!string.is_null());
        let keys = [SortKey::new_ascending(string.as_input(0))];
        let strings = sort_batch(context, group_batch(context, valid_rows, &[])?, &keys, None)?
            .materialize_columns(context)?;
        if strings.row_count == 0 {
            return Ok(Self {
                strings: LazyBatch::new(1, strings.columns),
                rank: Expr::null(PhysicalType::Int),
            });
        }
        let rank = KeyTable::try_new(context, strings.row_count, &strings.columns, false)?
            .find_head_row(slice::from_ref(string));
        let rank = materialize_expr(context, row_count, rank)?;
        Ok(Self { strings, rank })
    }
}

/// Returns the array that `string` references and the current row's index into it, if the array has
/// far fewer than `row_count` entries.
fn as_small_dictionary(row_count: usize, string: &Expr) -> Option<(&Array, &Expr)> {
    string.as_string_reference().filter(|(entries, _)| {
        (1..=row_count / MIN_ROWS_PER_DISTINCT_VALUE).contains(&entries.row_count)
    })
}

pub(super) fn rank_if_low_cardinality(
    context: &ExecutionContext,
    row_count: usize,
    string: &Expr,
) -> Result<Option<Expr>> {
    let is_low_cardinality = as_small_dictionary(row_count, string).is_some()
        || estimate_group_count(
            context,
            &LazyBatch::new(row_count, Vec::new()),
            slice::from_ref(string),
        )? <= row_count / MIN_ROWS_PER_DISTINCT_VALUE;
    is_low_cardinality
        .then(|| Ok(StringRanks::try_new(context, row_count, string)?.rank))
        .transpose()
}
