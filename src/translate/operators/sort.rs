//! Translates sorts, top-k and sort-preserving merges.

use datafusion::physical_expr::{ConstExpr, LexOrdering};
use datafusion::physical_plan::ExecutionPlanProperties;
use datafusion::physical_plan::aggregates::AggregateExec;
use datafusion_cuda_kernels::ir::Plan;

use super::GpuOperator;
use super::limit::translate_limit;
use crate::plan_util::{
    PlanRef, UnsupportedReason, check_single_order, get_partition_constants, get_partition_count,
    has_partition_constants, nodes, unsupported,
};
use crate::translate::expr::{ExprScope, ExprTranslator};

/// Appends a sort to `operator`, whose output has the schema of `node`.
fn add_sort(
    translator: &mut ExprTranslator,
    node: &PlanRef,
    operator: GpuOperator,
    ordering: &LexOrdering,
    fetch: Option<usize>,
) -> Result<GpuOperator, UnsupportedReason> {
    let mut scope = ExprScope::new(translator, node);
    let keys = scope.translate_sort_keys(ordering)?;
    let operator = operator
        .add_cpu_columns(&mut scope)
        .into_blocking()
        .add_step(move |input| Plan::Sort {
            input,
            keys: keys.clone(),
            fetch,
        });
    Ok(if scope.uses_cpu() {
        operator.add_projection(scope.get_input_columns())
    } else {
        operator
    })
}

/// DataFusion treats a key that is constant below grouping sets as constant above them, where it
/// can also be NULL. As with a per-partition constant, only the merge then has that key.
fn is_above_grouping_sets(node: &PlanRef) -> bool {
    let mut aggregates = nodes(node).filter_map(|node| node.downcast_ref::<AggregateExec>());
    get_partition_count(node) > 1
        && aggregates.any(|aggregate| aggregate.group_expr().has_grouping_set())
}

/// Sorts all the input rows of `node` globally, even if DataFusion sorts each partition.
///
/// DataFusion omits the keys that are constant in each partition, such as a literal in each input
/// of a union. Only the merge above has all the keys, so [`translate_merge`] then sorts and limits.
pub(super) fn translate_sort(
    translator: &mut ExprTranslator,
    node: &PlanRef,
    ordering: &LexOrdering,
    fetch: Option<usize>,
    needs_order: bool,
) -> Result<GpuOperator, UnsupportedReason> {
    let operator = GpuOperator::from_input("GpuSortExec", node.children()[0], false);
    let is_key = |constant: ConstExpr| ordering.iter().any(|key| key.expr.eq(&constant.expr));
    let lacks_keys = !get_partition_constants(node).all(is_key);
    if !needs_order && (lacks_keys || is_above_grouping_sets(node)) {
        Ok(operator)
    } else if lacks_keys {
        unsupported!(
            "{} is not supported when its parent relies on its order and its sort keys omit a \
             column that is constant only within each partition",
            node.name()
        );
    } else {
        add_sort(translator, node, operator, ordering, fetch)
    }
}

/// A GPU subplan outputs one stream, which is already sorted unless the sort below lacked keys.
pub(super) fn translate_merge(
    translator: &mut ExprTranslator,
    node: &PlanRef,
    ordering: &LexOrdering,
) -> Result<GpuOperator, UnsupportedReason> {
    let input = node.children()[0];
    let may_lack_keys = has_partition_constants(input) || is_above_grouping_sets(input);
    if may_lack_keys && !input.boundedness().is_unbounded() {
        let operator = GpuOperator::from_input("GpuSortExec", input, false);
        add_sort(translator, node, operator, ordering, node.fetch())
    } else {
        Ok(translate_limit(input, true, 0, node.fetch()))
    }
}

/// Sorts the output of `operator`, which does not preserve the order that `node` guarantees.
pub(super) fn restore_order(
    translator: &mut ExprTranslator,
    node: &PlanRef,
    operator: GpuOperator,
) -> Result<GpuOperator, UnsupportedReason> {
    check_single_order(node)?;
    match node.output_ordering() {
        Some(ordering) => add_sort(translator, node, operator, ordering, None),
        None => Ok(operator),
    }
}
