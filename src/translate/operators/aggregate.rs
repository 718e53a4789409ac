//! Translates `AggregateExec`. A partial and a final aggregate are fused into one operator. A
//! partial aggregate alone outputs DataFusion's state columns.

use datafusion::physical_plan::aggregates::{AggregateExec, AggregateMode, PhysicalGroupBy};
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion_cuda_kernels::ir::{Expr, GroupingSet, Plan};
use datafusion_cuda_kernels::types::{PhysicalType, ValueRange};

use super::GpuOperator;
use crate::plan_util::{PlanRef, UnsupportedReason, skip_exchanges, unsupported};
use crate::translate::aggregates::{AggregateBuilder, AggregateOptions};
use crate::translate::expr::{ExprScope, ExprTranslator, TypedExpr};

/// Each grouping set costs a pass over the rows, and may need its own kernels.
const MAX_GROUPING_SETS: usize = 64;
const MAX_GROUPING_SET_KEYS: usize = 32;

/// Skips the exchanges and sorts at the top of `input`, which a GPU aggregate does not need.
fn skip_exchanges_and_sorts(input: &PlanRef) -> &PlanRef {
    let (input, _) = skip_exchanges(input, false);
    match input.downcast_ref::<SortExec>() {
        Some(sort) if sort.fetch().is_none() => skip_exchanges_and_sorts(sort.input()),
        _ => input,
    }
}

/// Returns the partial aggregate below `input`, the input of a final aggregate.
fn find_partial_aggregate(input: &PlanRef) -> Option<&AggregateExec> {
    skip_exchanges_and_sorts(input)
        .downcast_ref::<AggregateExec>()
        .filter(|partial| *partial.mode() == AggregateMode::Partial)
}

pub(super) fn translate_aggregate(
    translator: &mut ExprTranslator,
    node: &AggregateExec,
) -> Result<GpuOperator, UnsupportedReason> {
    let first_stage = match (node.mode(), find_partial_aggregate(node.input())) {
        (AggregateMode::Partial | AggregateMode::Single | AggregateMode::SinglePartitioned, _) => {
            node
        }
        (AggregateMode::Final | AggregateMode::FinalPartitioned, Some(partial)) => partial,
        _ if node.aggr_expr().is_empty() => node,
        (mode, _) => unsupported!(
            "AggregateExec with mode={mode:?} is supported only directly above its Partial \
             aggregate, but its input is {}",
            skip_exchanges_and_sorts(node.input()).name()
        ),
    };

    let (mut scope, group_by) = (
        ExprScope::new(translator, first_stage.input()),
        first_stage.group_expr(),
    );
    let keys = group_by
        .expr()
        .iter()
        .map(|(key, _)| scope.translate_value(key));
    let keys = keys.collect::<Result<Vec<_>, _>>()?;
    let build_key_output =
        |(index, key): (usize, &TypedExpr)| key.decode_key(key.to_comparison_key().as_input(index));
    let mut output: Vec<_> = keys.iter().enumerate().map(build_key_output).collect();
    let keys: Vec<_> = keys.iter().map(TypedExpr::to_comparison_key).collect();
    let sets = group_by
        .has_grouping_set()
        .then(|| build_grouping_sets(group_by, &keys))
        .transpose()?;
    if sets.is_some() {
        output.push(Expr::input(
            keys.len(),
            PhysicalType::Int,
            ValueRange::from_unsigned_bits(64),
        ));
    }

    let options = AggregateOptions {
        is_partial: *node.mode() == AggregateMode::Partial,
        has_finite_initial_extremes: !output.is_empty() && node.limit_options().is_none(),
        is_sliding: false,
    };
    let mut builder = AggregateBuilder::new(&mut scope, output.len(), options);
    for (function, filter) in first_stage
        .aggr_expr()
        .iter()
        .zip(first_stage.filter_expr())
    {
        output.extend(builder.add_aggregate(function, filter.as_ref())?);
    }

    let reductions = builder.into_reductions();
    let build_plan = move |input| match &sets {
        Some(sets) => Plan::new_grouping_sets(input, sets, reductions.clone()),
        None => Plan::new_aggregate(input, keys.clone(), reductions.clone()),
    };
    let operator = GpuOperator::from_input(
        "GpuAggregateExec",
        skip_exchanges_and_sorts(first_stage.input()),
        false,
    );
    Ok(operator
        .add_cpu_columns(&mut scope)
        .add_step(build_plan)
        .add_projection(output)
        .into_blocking())
}

/// The last key of each set is DataFusion's grouping id: one bit for each omitted key and, in the
/// higher bits, the number of earlier occurrences of the same set.
fn build_grouping_sets(
    group_by: &PhysicalGroupBy,
    keys: &[Expr],
) -> Result<Vec<GroupingSet>, UnsupportedReason> {
    let sets = group_by.groups();
    if !(1..=MAX_GROUPING_SETS).contains(&sets.len()) || keys.len() > MAX_GROUPING_SET_KEYS {
        unsupported!(
            "AggregateExec with {} grouping sets of {} keys exceeds the limit of \
             {MAX_GROUPING_SETS} sets of {MAX_GROUPING_SET_KEYS} keys",
            sets.len(),
            keys.len()
        );
    }
    let build_set = |(index, omitted_keys): (usize, &Vec<bool>)| {
        let repeat_count = sets[..index]
            .iter()
            .filter(|set| *set == omitted_keys)
            .count() as u64;
        let id = omitted_keys.iter().fold(repeat_count, |id, is_omitted| {
            id << 1 | u64::from(*is_omitted)
        });
        let keys = keys.iter().zip(omitted_keys).map(|(key, is_omitted)| {
            if *is_omitted {
                Expr::null(key.physical_type())
            } else {
                key.clone()
            }
        });
        GroupingSet {
            keys: keys.chain([Expr::int(id)]).collect(),
            is_grand_total: !omitted_keys.contains(&false),
        }
    };
    Ok(sets.iter().enumerate().map(build_set).collect())
}
