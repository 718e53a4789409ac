//! The properties of a node's output that its parent relies on.

use std::sync::Arc;

use datafusion::physical_plan::joins::{CrossJoinExec, HashJoinExec, NestedLoopJoinExec};
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::union::{InterleaveExec, UnionExec};
use datafusion::physical_plan::{Distribution, ExecutionPlanProperties};

use crate::plan_util::{PlanRef, UnsupportedReason, is_input_limited, unsupported};
use crate::plan_util::{
    get_partition_count, has_partition_constants, is_generated_source, may_stream_unbounded_rows,
    mixes_partitions, nodes, streams_input,
};
use crate::translate::GpuOperator;

#[derive(Debug, Clone, Copy)]
pub(super) struct Requirements {
    /// Whether the order of the rows is required. It may depend on columns that were projected
    /// away.
    pub needs_order: bool,
    /// Whether each row must stay in its partition.
    pub needs_partitioning: bool,
    /// Whether rows must be emitted incrementally, because a `LIMIT` may end the query early.
    pub needs_early_rows: bool,
}

impl Requirements {
    pub fn for_root(plan: &PlanRef) -> Self {
        Self {
            needs_order: get_partition_count(plan) == 1 || plan.output_ordering().is_some(),
            needs_partitioning: false,
            needs_early_rows: false,
        }
    }

    /// Returns what the CPU node `parent` requires of `descendant`, which is at the end of a chain
    /// of single-input nodes that starts at the child `child_index`.
    pub fn for_descendant(
        self,
        parent: &PlanRef,
        child_index: usize,
        descendant: &PlanRef,
    ) -> Self {
        let (mut requirements, mut node) = (
            self.for_child(parent, child_index),
            parent.children()[child_index],
        );
        while let ([child], false) = (&node.children()[..], Arc::ptr_eq(node, descendant)) {
            (requirements, node) = (requirements.for_child(node, 0), child);
        }
        requirements
    }

    /// Returns what the CPU node `parent` requires of its child `child_index`. A node of an unknown
    /// type is assumed to require the order.
    pub fn for_child(self, parent: &PlanRef, child_index: usize) -> Self {
        let is_read_in_order = self.needs_order || parent.fetch().is_some();
        let is_join = parent.is::<HashJoinExec>()
            || parent.is::<NestedLoopJoinExec>()
            || parent.is::<CrossJoinExec>();
        let needs_order = if parent
            .required_input_ordering()
            .get(child_index)
            .is_some_and(Option::is_some)
        {
            true
        } else if parent.maintains_input_order().get(child_index) == Some(&true) {
            is_read_in_order
        } else if is_join {
            // A join may guarantee its left input's order among the matches of each right row.
            is_read_in_order
                && parent.maintains_input_order().contains(&true)
                && parent.children()[child_index].output_ordering().is_some()
        } else {
            !(mixes_partitions(parent) || parent.is::<SortExec>())
        };

        let distributions = parent.input_distribution_requirements();
        let requires_key_partitioning = !matches!(
            distributions.per_child_distributions().nth(child_index),
            None | Some(Distribution::UnspecifiedDistribution | Distribution::SinglePartition)
        );
        // DataFusion omits a key that is constant in each partition from that partition's sort.
        let sorts_by_constants = is_read_in_order && has_partition_constants(parent);
        let inherits_partitioning =
            (self.needs_partitioning || sorts_by_constants) && !mixes_partitions(parent);
        Self {
            needs_order,
            needs_partitioning: requires_key_partitioning
                || inherits_partitioning
                || parent.is::<InterleaveExec>(),
            needs_early_rows: is_input_limited(parent, child_index, self.needs_early_rows),
        }
    }
}

/// Rejects an `operator` that would wait for the end of an input where `node`, which it replaces,
/// stops early.
pub(super) fn check_terminates(
    node: &PlanRef,
    operator: &GpuOperator,
    is_limited: bool,
) -> Result<(), UnsupportedReason> {
    for (child_index, child) in node.children().into_iter().enumerate() {
        if !is_input_limited(node, child_index, is_limited) {
            continue;
        }
        if operator.is_blocking && may_stream_unbounded_rows(child) {
            unsupported!(
                "a LIMIT can stop {} before the end of its input, but {} reads all of it",
                node.name(),
                operator.name
            );
        }
        // A GPU union reads one input at a time, so a blocking input would delay the others.
        let is_blocked = |descendant: &PlanRef| {
            let mut children = descendant.children().into_iter().enumerate();
            children.any(|(child_index, input)| {
                !streams_input(descendant, child_index) && nodes(input).any(is_generated_source)
            })
        };
        if node.is::<UnionExec>() && nodes(child).any(is_blocked) {
            unsupported!(
                "a LIMIT can stop UnionExec before its input {child_index} has produced a row"
            );
        }
    }
    Ok(())
}
