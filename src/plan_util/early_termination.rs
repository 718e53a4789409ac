//! Finds where DataFusion stops reading an input early, so that the GPU does too.
//!
//! A `LIMIT` ends a query as soon as its rows have streamed through the operators below it, however
//! long their input is. GPU aggregates, windows and sorts read their whole input first. That is safe
//! over a stored table, but not over a series, a stream or the output of a join.

use datafusion::common::JoinType;
use datafusion::physical_plan::aggregates::AggregateExec;
use datafusion::physical_plan::empty::EmptyExec;
use datafusion::physical_plan::joins::{
    CrossJoinExec, HashJoinExec, NestedLoopJoinExec, SortMergeJoinExec,
};
use datafusion::physical_plan::placeholder_row::PlaceholderRowExec;
use datafusion::physical_plan::scalar_subquery::ScalarSubqueryExec;
use datafusion::physical_plan::sorts::partitioned_topk::PartitionedTopKExec;
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::windows::WindowAggExec;
use datafusion::physical_plan::{ExecutionPlanProperties, InputOrderMode};

use super::{PlanRef, is_stored_scan};

/// Whether `node` is a `DISTINCT` that stops once it has seen enough groups.
fn is_limited_distinct(node: &PlanRef) -> bool {
    node.downcast_ref()
        .is_some_and(|aggregate: &AggregateExec| {
            aggregate.limit_options().is_some()
                && aggregate.is_unordered_unfiltered_group_by_distinct()
        })
}

/// The type of a join that buffers its left input and streams its right input.
fn get_buffering_join_type(node: &PlanRef) -> Option<JoinType> {
    let hash_join_type = node.downcast_ref().map(HashJoinExec::join_type);
    let get_nested_loop_join_type = || node.downcast_ref().map(NestedLoopJoinExec::join_type);
    let get_cross_join_type = || node.is::<CrossJoinExec>().then_some(&JoinType::Inner);
    hash_join_type
        .or_else(get_nested_loop_join_type)
        .or_else(get_cross_join_type)
        .copied()
}

/// Whether DataFusion's `node` can produce rows before its input `child_index` has ended.
pub(crate) fn streams_input(node: &PlanRef, child_index: usize) -> bool {
    if let Some(join_type) = get_buffering_join_type(node) {
        use JoinType::{LeftAnti, LeftMark, LeftSemi};
        child_index == 1 && !matches!(join_type, LeftSemi | LeftAnti | LeftMark)
    } else if let Some(aggregate) = node.downcast_ref::<AggregateExec>() {
        *aggregate.input_order_mode() != InputOrderMode::Linear || is_limited_distinct(node)
    } else if let Some(sort) = node.downcast_ref::<SortExec>() {
        // A top-k stops once an input that is sorted by its first key has passed the k-th row.
        let input = sort.input().equivalence_properties();
        sort.fetch().is_some()
            && input.output_ordering().is_some()
            && input
                .ordering_satisfy([sort.expr().first().clone()])
                .unwrap_or(true)
    } else if node.is::<ScalarSubqueryExec>() {
        child_index == 0
    } else {
        !node.is::<WindowAggExec>() && !node.is::<PartitionedTopKExec>()
    }
}

/// Whether `node` may stop reading its input `child_index` before that ends. `is_limited` says the
/// same of `node` itself.
pub(crate) fn is_input_limited(node: &PlanRef, child_index: usize, is_limited: bool) -> bool {
    (is_limited || node.fetch().is_some() || is_limited_distinct(node))
        && streams_input(node, child_index)
}

/// Whether `node` is a leaf whose row count no stored data bounds.
pub(crate) fn is_generated_source(node: &PlanRef) -> bool {
    node.children().is_empty()
        && !is_stored_scan(node)
        && !node.is::<EmptyExec>()
        && !node.is::<PlaceholderRowExec>()
}

/// Whether DataFusion streams the rows of `node`, and they may far outnumber the stored rows.
pub(crate) fn may_stream_unbounded_rows(node: &PlanRef) -> bool {
    let join_type = get_buffering_join_type(node)
        .or_else(|| node.downcast_ref().map(SortMergeJoinExec::join_type));
    let multiplies_rows =
        join_type.is_some_and(|join_type| join_type == JoinType::Inner || join_type.is_outer());
    let mut children = node.children().into_iter().enumerate();
    multiplies_rows
        || is_generated_source(node)
        || children
            .any(|(index, child)| streams_input(node, index) && may_stream_unbounded_rows(child))
}
