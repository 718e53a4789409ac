//! Classifies the nodes of a physical plan.

use std::sync::Arc;

use datafusion::datasource::sink::DataSinkExec;
use datafusion::physical_expr::window::WindowExpr;
use datafusion::physical_plan::analyze::AnalyzeExec;
use datafusion::physical_plan::buffer::BufferExec;
use datafusion::physical_plan::coalesce_partitions::CoalescePartitionsExec;
use datafusion::physical_plan::coop::CooperativeExec;
use datafusion::physical_plan::limit::{GlobalLimitExec, LocalLimitExec};
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::scalar_subquery::ScalarSubqueryExec;
use datafusion::physical_plan::sorts::sort_preserving_merge::SortPreservingMergeExec;
use datafusion::physical_plan::union::{InterleaveExec, UnionExec};
use datafusion::physical_plan::windows::{BoundedWindowAggExec, WindowAggExec};

use super::{PlanRef, StopwatchExec, has_computed_projection};

/// Whether `node` only repartitions, merges or buffers its input.
pub(crate) fn is_local_exchange(node: &PlanRef) -> bool {
    node.is::<RepartitionExec>()
        || node.is::<CoalescePartitionsExec>()
        || node.is::<SortPreservingMergeExec>()
        || node.is::<CooperativeExec>()
        || node.is::<BufferExec>()
}

/// Returns the first node at or below `node` that a GPU subplan cannot omit, and whether its row
/// order is required. `is_order_required` says the same of `node`.
pub(crate) fn skip_exchanges(mut node: &PlanRef, mut is_order_required: bool) -> (&PlanRef, bool) {
    while is_local_exchange(node)
        && node.fetch().is_none()
        && !(is_order_required && node.is::<SortPreservingMergeExec>())
    {
        is_order_required &= node.maintains_input_order()[0];
        node = node.children()[0];
    }
    (node, is_order_required)
}

/// Returns `scan` or `exchange` for a CPU node that computes nothing, and so is not a fallback.
pub(crate) fn classify_non_compute_node(node: &PlanRef) -> Option<&'static str> {
    if node.children().is_empty() {
        return (!has_computed_projection(node)).then_some("scan");
    }
    #[cfg(feature = "distributed")]
    if super::is_cluster_exchange(node) {
        return Some("exchange");
    }
    let forwards_rows = is_local_exchange(node)
        || node.is::<GlobalLimitExec>()
        || node.is::<LocalLimitExec>()
        || node.is::<UnionExec>()
        || node.is::<InterleaveExec>()
        || node.is::<ScalarSubqueryExec>()
        || node.is::<AnalyzeExec>()
        || node.is::<DataSinkExec>()
        || node.is::<StopwatchExec>();
    forwards_rows.then_some("exchange")
}

/// Returns the window expressions of a `BoundedWindowAggExec` or a `WindowAggExec`.
pub(crate) fn get_window_exprs(node: &PlanRef) -> Option<&[Arc<dyn WindowExpr>]> {
    let bounded_window_exprs = node.downcast_ref().map(BoundedWindowAggExec::window_expr);
    bounded_window_exprs.or_else(|| node.downcast_ref().map(WindowAggExec::window_expr))
}
