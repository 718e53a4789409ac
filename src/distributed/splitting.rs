//! Detects the plans whose result would change if they were split over workers.

use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::error::Result;
use datafusion::execution::SessionState;
use datafusion::logical_expr::LogicalPlan;
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateMode};
use datafusion::physical_plan::recursive_query::RecursiveQueryExec;
use datafusion::physical_plan::scalar_subquery::ScalarSubqueryExec;
use datafusion::physical_plan::{Distribution, ExecutionPlanProperties};
use datafusion_distributed::{
    BroadcastExec, DesiredTaskCountEvent, DesiredTaskCountEventResponse, NetworkBoundaryExt,
    NetworkBroadcastExec, NetworkShuffleExec,
};

use crate::plan_util::is_cluster_exchange;
use crate::plan_util::{PlanRef, UnsupportedReason, nodes, unsupported};

fn has_one_partition(node: &PlanRef) -> bool {
    node.output_partitioning().partition_count() == 1
}

/// Keeps a stage in one task if a node expects all rows in one partition. DataFusion plans that
/// for a small file, which would still be split if its stage also scans a large one.
pub(super) fn limit_stage_tasks(
    event: DesiredTaskCountEvent,
) -> Option<Result<DesiredTaskCountEventResponse>> {
    let node = event.plan;
    let requirements = node.input_distribution_requirements();
    let is_broadcast = |input| {
        nodes(input)
            .take(2)
            .any(|descendant| descendant.is::<BroadcastExec>())
    };
    let mut inputs = (node.children().into_iter()).zip(requirements.per_child_distributions());
    let needs_all_rows = inputs.any(|(input, distribution)| {
        !matches!(distribution, Distribution::UnspecifiedDistribution)
            && has_one_partition(input)
            && !is_broadcast(input)
    });
    (needs_all_rows || node.fetch().is_some() && has_one_partition(node))
        .then(|| Ok(DesiredTaskCountEventResponse::maximum(1)))
}

/// Fails if running `plan` in separate stages would change its result.
pub(super) fn check_splitting(plan: &PlanRef) -> Result<(), UnsupportedReason> {
    if loses_order(plan, true) {
        unsupported!(
            "the plan requires an ordering that NetworkShuffleExec or NetworkBroadcastExec does not preserve"
        );
    }
    let mut recursive_queries = nodes(plan).filter(|node| node.is::<RecursiveQueryExec>());
    if recursive_queries.any(|node| nodes(node).any(|descendant| descendant.is_network_boundary()))
    {
        unsupported!("RecursiveQueryExec would execute a stage more than once");
    }
    // `PartialReduce` drops the grouping id, and expands the grouping sets a second time.
    let mut aggregates = nodes(plan).filter_map(|node| node.downcast_ref::<AggregateExec>());
    if aggregates.any(|aggregate| {
        *aggregate.mode() == AggregateMode::PartialReduce
            && aggregate.group_expr().has_grouping_set()
    }) {
        unsupported!("distributed.partial_reduce does not support grouping sets");
    }
    // Only the subqueries of filters and projections become joins.
    if nodes(plan).any(|node| node.is::<ScalarSubqueryExec>()) {
        unsupported!("the value of a ScalarSubqueryExec cannot be shared between stages");
    }
    Ok(())
}

/// A shuffle or a broadcast declares its input's ordering, but interleaves the rows of its workers.
fn loses_order(node: &PlanRef, is_order_needed: bool) -> bool {
    let is_sorted = |node: &PlanRef| node.output_ordering().is_some();
    let interleaves_rows = node.is::<NetworkShuffleExec>() || node.is::<NetworkBroadcastExec>();
    if is_order_needed && interleaves_rows && is_sorted(node) {
        return true;
    }
    let (inputs, maintains_order) = (node.children(), node.maintains_input_order());
    // A join may declare its left side's ordering among the matches of each right row.
    let maintains_all_orders = is_cluster_exchange(node)
        || maintains_order.contains(&true) && inputs.iter().copied().all(is_sorted);
    let required_orderings = node.required_input_ordering();
    inputs.iter().enumerate().any(|(index, input)| {
        let is_maintained = maintains_all_orders || maintains_order.get(index) == Some(&true);
        let is_required = required_orderings.get(index).is_some_and(Option::is_some);
        let is_needed = is_required || node.fetch().is_some() || is_order_needed && is_maintained;
        loses_order(input, is_needed)
    })
}

/// Rewrites the scalar subqueries of `plan` as joins, since workers cannot share their values.
pub(super) fn rewrite_subqueries_as_joins(
    plan: &LogicalPlan,
    state: &SessionState,
) -> Result<LogicalPlan, UnsupportedReason> {
    let mut max_row_counts = Vec::new();
    plan.apply_with_subqueries(|node| {
        if let LogicalPlan::Subquery(subquery) = node {
            max_row_counts.push(subquery.subquery.max_rows());
        }
        Ok(TreeNodeRecursion::Continue)
    })?;
    if max_row_counts.is_empty() {
        return Ok(plan.clone());
    }
    if !max_row_counts
        .iter()
        .all(|row_count| matches!(row_count, Some(0 | 1)))
    {
        unsupported!(
            "a scalar subquery may return more than one row, which a join would not report as an error"
        );
    }
    let mut state = state.clone();
    let optimizer = &mut state.config_mut().options_mut().optimizer;
    optimizer.enable_physical_uncorrelated_scalar_subquery = false;
    Ok(state.optimize(plan)?)
}
