//! Multi-pass aggregates: variances and percentiles.
//!
//! The first pass assigns an index to each group. Later passes use that index as the group key.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::slice;

use super::execute_aggregate;
use super::group::group_batch;
use crate::column::{compute_offsets, compute_prefix_sum};
use crate::error::Result;
use crate::exec::key_table::KeyTable;
use crate::exec::keys::get_grouping_keys;
use crate::exec::materialize::{materialize_expr, materialize_unsigned};
use crate::exec::{Input, LazyBatch, sort};
use crate::ir::function::{self, FLOAT_DIVIDE, FLOAT_MULTIPLY, FLOAT_SUBTRACT};
use crate::ir::{Aggregate, AggregateExpr, Comparison, Expr, Reduction, SortKey};
use crate::runtime::ExecutionContext;
use crate::types::PhysicalType;

/// Computes `aggregates` over `batch`, whose first `key_count` columns are the group keys.
pub(in crate::exec) fn execute_multi_pass_aggregate(
    context: &ExecutionContext,
    batch: LazyBatch,
    key_count: usize,
    aggregates: &[AggregateExpr],
) -> Result<LazyBatch> {
    let batch = batch.materialize_columns(context)?;
    if batch.row_count == 0 {
        let get_empty_result = |aggregate: &AggregateExpr| match aggregate {
            AggregateExpr::SinglePass(simple_aggregate)
                if simple_aggregate.reduction == Reduction::Count =>
            {
                Expr::int(0)
            }
            _ => Expr::null(aggregate.physical_type()),
        };
        let columns = batch.columns[..key_count]
            .iter()
            .cloned()
            .chain(aggregates.iter().map(get_empty_result));
        return Ok(LazyBatch::new(
            usize::from(key_count == 0),
            columns.collect(),
        ));
    }
    let groups = FirstPassGroups::new(context, &batch, key_count, aggregates)?;

    // The second pass computes the single-pass aggregates, and sums each value's deviation from the
    // center of its group.
    let (mut input, mut simple_aggregates) = (batch.clone(), Vec::new());
    let mut add_column = |value: Expr| {
        input.columns.push(value.clone());
        value.as_input(input.columns.len() - 1)
    };
    let key = add_column(groups.group_index.clone());
    for (aggregate, summary) in aggregates.iter().zip(&groups.summaries) {
        match aggregate {
            AggregateExpr::SinglePass(simple_aggregate) => {
                simple_aggregates.push(simple_aggregate.clone())
            }
            AggregateExpr::SquaredDeviations(value) => {
                let center = compute_center(summary)
                    .evaluate_at_position(&groups.group_index, groups.group_count);
                let deviation =
                    Expr::call(&FLOAT_SUBTRACT, [batch.bind_expr(context, value)?, center]);
                let terms = [square_value(&deviation), deviation];
                simple_aggregates
                    .extend(terms.map(|term| Aggregate::new(Reduction::Sum, add_column(term))));
            }
            AggregateExpr::OrderStatistic { .. } => {}
        }
    }
    let second_pass = execute_aggregate(context, Input::Single(input), &[key], &simple_aggregates)?;
    let physical_types: Vec<_> = [PhysicalType::Int]
        .into_iter()
        .chain(simple_aggregates.iter().map(Aggregate::physical_type))
        .collect();
    let second_pass = Input::new(second_pass, &physical_types)?.into_single_batch(context)?;

    let load_for_group =
        |value: &Expr| value.evaluate_at_position(&second_pass.columns[0], groups.group_count);
    let mut columns: Vec<_> = groups.keys.iter().map(load_for_group).collect();
    let (mut column_index, mut sorted_by_value_id) = (1, HashMap::new());
    for (aggregate, summary) in aggregates.iter().zip(&groups.summaries) {
        let (column, used_column_count) = match aggregate {
            AggregateExpr::SinglePass(_) => (second_pass.columns[column_index].clone(), 1),
            AggregateExpr::SquaredDeviations(_) => {
                let sums = &second_pass.columns[column_index..];
                (
                    correct_squared_deviations(&sums[0], &sums[1], &load_for_group(&summary[0])),
                    2,
                )
            }
            AggregateExpr::OrderStatistic { value, position } => {
                let (value, value_count) = (batch.bind_expr(context, value)?, &summary[0]);
                let values = match sorted_by_value_id.entry(value.id()) {
                    Entry::Occupied(occupied) => occupied.into_mut(),
                    Entry::Vacant(vacant) => vacant.insert(groups.sort_values(
                        context,
                        batch.row_count,
                        value,
                        value_count,
                    )?),
                };
                (
                    load_for_group(&values.get_nth_value(position, value_count)),
                    0,
                )
            }
        };
        columns.push(column);
        column_index += used_column_count;
    }
    Ok(second_pass.with_columns(columns))
}

/// The result of the first pass. Expressions are evaluated per group, except `group_index`.
struct FirstPassGroups {
    group_count: usize,
    /// The group of the current input row.
    group_index: Expr,
    keys: Vec<Expr>,
    /// For each aggregate, the results of its [`get_first_pass_reductions`].
    summaries: Vec<Vec<Expr>>,
}

/// Returns the per-group reductions that `aggregate` requires from the first pass. The first one is
/// the value count.
fn get_first_pass_reductions(
    context: &ExecutionContext,
    batch: &LazyBatch,
    aggregate: &AggregateExpr,
) -> Result<Vec<(Reduction, Expr)>> {
    Ok(match aggregate {
        AggregateExpr::SinglePass(_) => Vec::new(),
        AggregateExpr::OrderStatistic { value, .. } => {
            vec![(Reduction::Count, batch.bind_expr(context, value)?)]
        }
        AggregateExpr::SquaredDeviations(value) => {
            let value = batch.bind_expr(context, value)?;
            let rank = value.call_unary(&function::FLOAT_RANK);
            vec![
                (Reduction::Count, value.clone()),
                (Reduction::Sum, value),
                (Reduction::Min, rank.clone()),
                (Reduction::Max, rank),
            ]
        }
    })
}

impl FirstPassGroups {
    fn new(
        context: &ExecutionContext,
        batch: &LazyBatch,
        key_count: usize,
        aggregates: &[AggregateExpr],
    ) -> Result<Self> {
        let codes = get_grouping_keys(&batch.columns[..key_count]);
        let required_reductions = aggregates
            .iter()
            .map(|aggregate| get_first_pass_reductions(context, batch, aggregate));
        let required_reductions = required_reductions.collect::<Result<Vec<_>>>()?;
        let first_row = (Reduction::Min, batch.get_row_index());
        let (reductions, values): (Vec<_>, Vec<_>) = [first_row]
            .into_iter()
            .chain(required_reductions.concat())
            .unzip();
        let groups = group_batch(
            context,
            batch.with_columns([codes.clone(), values].concat()),
            &reductions,
        )?
        .materialize_columns(context)?;

        let group_index = KeyTable::try_new(
            context,
            groups.row_count,
            &groups.columns[..key_count],
            true,
        )?
        .find_head_row(&codes);
        let group_index =
            materialize_expr(context, batch.row_count, group_index.if_null(Expr::int(0)))?;
        let load_from_head_row =
            |key: &Expr| key.evaluate_at_position(&groups.columns[key_count], batch.row_count);
        let mut results = groups.columns[key_count + 1..].iter().cloned();
        Ok(Self {
            group_count: groups.row_count,
            group_index,
            keys: batch.columns[..key_count]
                .iter()
                .map(load_from_head_row)
                .collect(),
            summaries: required_reductions
                .iter()
                .map(|required| results.by_ref().take(required.len()).collect())
                .collect(),
        })
    }

    /// Sorts the non-NULL `value`s of `row_count` input rows within each group. `value_count` is
    /// their number per group.
    fn sort_values(
        &self,
        context: &ExecutionContext,
        row_count: usize,
        value: Expr,
        value_count: &Expr,
    ) -> Result<SortedValues> {
        let valid_rows = LazyBatch::new(
            row_count,
            vec![self.group_index.clone(), value.if_null(Expr::int(0))],
        )
        .with_filter(!value.is_null());
        let keys =
            [0, 1].map(|index| SortKey::new_ascending(valid_rows.columns[index].as_input(index)));
        let [counts] = materialize_unsigned(context, self.group_count, [(value_count.clone(), 4)])?;
        let starts = compute_offsets(
            context,
            &compute_prefix_sum(context, &counts, self.group_count)?,
            4,
        )?;
        Ok(SortedValues {
            batch: sort::execute_sort(context, Input::Single(valid_rows), &keys, None)?,
            start: Expr::load(&starts, &Expr::row_index(self.group_count)),
        })
    }
}

/// Rows of (group index, value), sorted by both columns.
struct SortedValues {
    batch: LazyBatch,
    /// The index of the first row of the current group.
    start: Expr,
}

impl SortedValues {
    fn get_nth_value(&self, position: &Expr, value_count: &Expr) -> Expr {
        if self.batch.row_count == 0 {
            return Expr::null(PhysicalType::Int);
        }
        let position =
            Expr::substitute_inputs(slice::from_ref(position), slice::from_ref(value_count))
                .swap_remove(0);
        self.batch.columns[1]
            .evaluate_at_position(&(self.start.clone() + position), self.batch.row_count)
            .null_unless(&value_count.compare(Comparison::Greater, &Expr::int(0)))
    }
}

fn square_value(value: &Expr) -> Expr {
    Expr::call(&FLOAT_MULTIPLY, [value.clone(), value.clone()])
}

/// Returns the mean, clamped to the minimum and maximum so that equal values have a variance of
/// exactly 0.
fn compute_center(summary: &[Expr]) -> Expr {
    let (value_count, sum, min_rank, max_rank) =
        (&summary[0], &summary[1], &summary[2], &summary[3]);
    let mean = Expr::call(
        &FLOAT_DIVIDE,
        [sum.clone(), value_count.call_unary(&function::TO_F64)],
    )
    .call_unary(&function::FLOAT_RANK);
    let bounds = [
        (Comparison::Less, min_rank),
        (Comparison::Greater, max_rank),
    ];
    let clamps = bounds.map(|(comparison, bound)| (mean.compare(comparison, bound), bound.clone()));
    Expr::case(clamps, mean).call_unary(&function::F64_FROM_RANK)
}

/// Returns the sum of squared deviations from the exact mean, given the sums of deviations from the
/// rounded mean.
fn correct_squared_deviations(square_sum: &Expr, deviation_sum: &Expr, value_count: &Expr) -> Expr {
    let correction = Expr::call(
        &FLOAT_DIVIDE,
        [
            square_value(deviation_sum),
            value_count.call_unary(&function::TO_F64),
        ],
    );
    let sum = Expr::call(&FLOAT_SUBTRACT, [square_sum.clone(), correction]);
    sum.call_unary(&function::FLOAT_RANK)
        .is_negative()
        .if_else(Expr::f64(0.0), sum)
}
