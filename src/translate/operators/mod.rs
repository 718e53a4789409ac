//! Translates a DataFusion operator into a fragment of a kernel plan.

mod aggregate;
mod dynamic_filter;
mod filter;
mod gpu_operator;
mod join;
mod limit;
mod match_lists;
mod projection;
mod scan;
mod sort;
mod union;
mod window;

use datafusion::physical_plan::ExecutionPlanProperties;
use datafusion::physical_plan::aggregates::AggregateExec;
use datafusion::physical_plan::coalesce_partitions::CoalescePartitionsExec;
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::joins::{
    CrossJoinExec, HashJoinExec, NestedLoopJoinExec, SortMergeJoinExec,
};
use datafusion::physical_plan::limit::{GlobalLimitExec, LocalLimitExec};
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::sorts::partitioned_topk::PartitionedTopKExec;
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::sorts::sort_preserving_merge::SortPreservingMergeExec;
use datafusion::physical_plan::union::{InterleaveExec, UnionExec};

pub(crate) use dynamic_filter::withdraw_dynamic_filter;
pub(crate) use gpu_operator::GpuOperator;
pub(crate) use scan::split_scan;

use super::expr::ExprTranslator;
use crate::plan_util::{PlanRef, UnsupportedReason, get_window_exprs, unsupported};

/// Translates `node`. `needs_order` is whether its parent relies on the order of its rows.
pub(crate) fn translate_operator(
    node: &PlanRef,
    needs_order: bool,
) -> Result<GpuOperator, UnsupportedReason> {
    let translate_fused = |translator| translate_node(translator, node, needs_order).ok();
    match_lists::fuse_list_projection(node, translate_fused).map_or_else(
        || translate_node(ExprTranslator::default(), node, needs_order),
        Ok,
    )
}

fn translate_node(
    mut translator: ExprTranslator,
    node: &PlanRef,
    needs_order: bool,
) -> Result<GpuOperator, UnsupportedReason> {
    let (parent_needs_order, needs_order) = (needs_order, needs_order || node.fetch().is_some());
    let translator = &mut translator;
    let operator = if let Some(filter) = node.downcast_ref::<FilterExec>() {
        filter::translate_filter(translator, filter, needs_order)?
    } else if let Some(projection) = node.downcast_ref::<ProjectionExec>() {
        projection::translate_projection(translator, projection, needs_order)?
    } else if let Some(limit) = node.downcast_ref::<GlobalLimitExec>() {
        limit::translate_limit(limit.input(), true, limit.skip(), limit.fetch())
    } else if let Some(merge) = node.downcast_ref::<SortPreservingMergeExec>() {
        sort::translate_merge(translator, node, merge.expr())?
    } else if node.is::<LocalLimitExec>() {
        limit::translate_limit(node.children()[0], true, 0, node.fetch())
    } else if node.is::<CoalescePartitionsExec>() && node.fetch().is_some() {
        limit::translate_limit(node.children()[0], false, 0, node.fetch())
    } else if node
        .children()
        .iter()
        .any(|child| child.boundedness().is_unbounded())
    {
        unsupported!("{} is not supported with an unbounded input", node.name());
    } else if node.is::<UnionExec>() || node.is::<InterleaveExec>() {
        union::translate_union(node, needs_order)?
    } else if let Some(aggregate) = node.downcast_ref::<AggregateExec>() {
        let operator = aggregate::translate_aggregate(translator, aggregate)?;
        if needs_order {
            sort::restore_order(translator, node, operator)?
        } else {
            operator
        }
    } else if let Some(sort) = node.downcast_ref::<SortExec>() {
        sort::translate_sort(
            translator,
            node,
            sort.expr(),
            sort.fetch(),
            parent_needs_order,
        )?
    } else if let Some(functions) = get_window_exprs(node) {
        window::translate_window(translator, node, functions)?
    } else if let Some(top_k) = node.downcast_ref::<PartitionedTopKExec>() {
        window::translate_partitioned_top_k(translator, node, top_k)?
    } else if node.is::<HashJoinExec>()
        || node.is::<SortMergeJoinExec>()
        || node.is::<NestedLoopJoinExec>()
        || node.is::<CrossJoinExec>()
    {
        join::translate_join(translator, node, needs_order)?
    } else {
        unsupported!("{} has no GPU implementation", node.name());
    };
    Ok(GpuOperator {
        reads_subquery: translator.reads_subquery,
        loses_null_entries: translator.loses_null_entries,
        ..operator
    })
}
