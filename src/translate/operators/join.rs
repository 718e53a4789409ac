//! Translates joins. All run as hash joins; nested-loop and cross joins have no keys.

use std::sync::Arc;

use datafusion::common::{JoinSide, JoinType, NullEquality};
use datafusion::physical_plan::ExecutionPlanProperties;
use datafusion::physical_plan::joins::{HashJoinExec, NestedLoopJoinExec, SortMergeJoinExec};
use datafusion_cuda_kernels::ir::{Expr, Join, JoinSideRole, Plan};
use datafusion_cuda_kernels::types::{PhysicalType, ValueRange};

use super::{GpuOperator, dynamic_filter, sort};
use crate::plan_util::{
    PlanRef, UnsupportedReason, guarantees_order, may_stream_unbounded_rows, propagates_order,
    unsupported,
};
use crate::translate::expr::{ExprTranslator, TypedExpr, build_input_columns};

fn get_side_roles(join_type: JoinType) -> [JoinSideRole; 2] {
    use JoinSideRole::{Anti, Inner, Mark, Omitted, Outer, Semi};
    match join_type {
        JoinType::Inner => [Inner, Inner],
        JoinType::Left => [Outer, Inner],
        JoinType::Right => [Inner, Outer],
        JoinType::Full => [Outer, Outer],
        JoinType::LeftSemi => [Semi, Omitted],
        JoinType::RightSemi => [Omitted, Semi],
        JoinType::LeftAnti => [Anti, Omitted],
        JoinType::RightAnti => [Omitted, Anti],
        JoinType::LeftMark => [Mark, Omitted],
        JoinType::RightMark => [Omitted, Mark],
    }
}

pub(super) fn translate_join(
    translator: &mut ExprTranslator,
    node: &PlanRef,
    needs_order: bool,
) -> Result<GpuOperator, UnsupportedReason> {
    let hash_join = node.downcast_ref::<HashJoinExec>();
    let merge_join = node.downcast_ref::<SortMergeJoinExec>();
    let (join_type, filter, projection) = match (
        hash_join,
        merge_join,
        node.downcast_ref::<NestedLoopJoinExec>(),
    ) {
        (Some(join), ..) => (*join.join_type(), join.filter(), join.projection.as_deref()),
        (_, Some(join), _) => (join.join_type(), join.filter().as_ref(), None),
        (.., Some(join)) => (
            *join.join_type(),
            join.filter(),
            join.projection().as_deref(),
        ),
        _ => (JoinType::Inner, None, None),
    };
    let equijoin = hash_join
        .map(|join| (join.on(), join.null_equality()))
        .or(merge_join.map(|join| (join.on(), join.null_equality())));
    let (roles, [left, right]) = (
        get_side_roles(join_type),
        [0, 1].map(|side| node.children()[side]),
    );
    let left_column_count = left.schema().fields().len();
    let sides = [
        build_input_columns(&left.schema(), 0),
        build_input_columns(&right.schema(), left_column_count),
    ];

    let mut keys = [Vec::new(), Vec::new()];
    let right_columns = build_input_columns(&right.schema(), 0);
    for (left_key, right_key) in equijoin.map_or(&[][..], |(on, _)| on) {
        let key_pair = [
            translator.translate_value(left_key, &sides[0])?,
            translator.translate_value(right_key, &right_columns)?,
        ];
        key_pair[0].check_comparable(&key_pair[1])?;
        keys.iter_mut()
            .zip(key_pair)
            .for_each(|(keys, key)| keys.push(key.to_comparison_key()));
    }
    let residual = filter.map(|filter| {
        let filter_columns = filter.column_indices().iter().map(|column| {
            let side = &sides[usize::from(column.side == JoinSide::Right)];
            side.get(column.index).cloned()
        });
        // DataFusion pushes a projection below a sort-merge join without updating the column
        // indices of its filter.
        let Some(filter_columns) = filter_columns.collect::<Option<Vec<TypedExpr>>>() else {
            unsupported!(
                "the filter of {} references a column index that is out of range for its inputs",
                node.name()
            );
        };
        translator.translate_predicate(filter.expression(), &filter_columns)
    });
    let residual = residual.transpose()?;

    let output_sides = sides
        .iter()
        .zip(roles)
        .filter(|(_, role)| *role != JoinSideRole::Omitted);
    let mut output: Vec<_> = output_sides
        .flat_map(|(side, _)| side)
        .map(|column| column.expr.clone())
        .collect();
    if roles.contains(&JoinSideRole::Mark) {
        output.push(Expr::input(
            left_column_count + sides[1].len(),
            PhysicalType::Bool,
            ValueRange::new(0, 1),
        ));
    }
    if let Some(column_indices) = projection {
        output = column_indices
            .iter()
            .map(|index| output[*index].clone())
            .collect();
    }

    let null_aware = hash_join.is_some_and(|join| join.null_aware);
    if null_aware && (join_type != JoinType::LeftAnti || keys[0].len() != 1) {
        unsupported!(
            "HashJoinExec with null_aware=true is supported only with join_type=LeftAnti and 1 \
             key, but has join_type={join_type} and {} keys",
            keys[0].len()
        );
    }
    let nulls_equal = matches!(equijoin, Some((_, NullEquality::NullEqualsNull)));
    let on_left_ranges = hash_join
        .filter(|_| !nulls_equal && !null_aware)
        .and_then(dynamic_filter::create_range_listener);
    let keep_order = needs_order
        && merge_join.is_none()
        && node.maintains_input_order()[1]
        && propagates_order(right);
    let right_may_be_endless = may_stream_unbounded_rows(right);
    let name = match equijoin {
        Some(_) if roles.contains(&JoinSideRole::Omitted) => "GpuSemiJoinExec",
        Some(_) => "GpuHashJoinExec",
        None => "GpuNestedLoopJoinExec",
    };
    let mut operator = GpuOperator::new(
        name,
        vec![(left.clone(), false), (right.clone(), keep_order)],
        move |inputs| {
            let (inputs, keys, residual, output) = (
                [inputs[0].clone(), inputs[1].clone()],
                keys.clone(),
                residual.clone(),
                output.clone(),
            );
            Arc::new(Plan::Join(Box::new(Join {
                inputs,
                roles,
                keys,
                residual,
                output,
                nulls_equal,
                null_aware,
                preserves_right_order: keep_order,
                right_may_be_unbounded: right_may_be_endless,
                left_range_listener: on_left_ranges.clone(),
            })))
        },
    );
    // DataFusion streams both inputs of a sort-merge join.
    operator.is_blocking = merge_join.is_some();
    // DataFusion may also guarantee the left input's order among the matches of one right row.
    if needs_order
        && guarantees_order(node)
        && (!keep_order || roles[0] != JoinSideRole::Omitted && left.output_ordering().is_some())
    {
        operator = sort::restore_order(translator, node, operator)?;
    }
    Ok(operator.add_limit(node.fetch()))
}
