//! The ordering and partitioning that a plan node guarantees.

use datafusion::physical_expr::{AcrossPartitions, ConstExpr};
use datafusion::physical_plan::coalesce_partitions::CoalescePartitionsExec;
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::sorts::sort_preserving_merge::SortPreservingMergeExec;
use datafusion::physical_plan::union::{InterleaveExec, UnionExec};
use datafusion::physical_plan::{ExecutionPlanProperties, Partitioning};

use super::{PlanRef, UnsupportedReason, get_file_scan_config, unsupported};

pub(crate) fn get_partition_count(node: &PlanRef) -> usize {
    node.output_partitioning().partition_count()
}

pub(crate) fn is_key_partitioned(node: &PlanRef) -> bool {
    matches!(
        node.output_partitioning(),
        Partitioning::Hash(..) | Partitioning::Range(_)
    )
}

pub(crate) fn mixes_partitions(node: &PlanRef) -> bool {
    node.is::<CoalescePartitionsExec>()
        || node.is::<RepartitionExec>()
        || node.is::<SortPreservingMergeExec>()
}

fn get_heterogeneous_constants(node: &PlanRef) -> impl Iterator<Item = ConstExpr> {
    let constants = node.equivalence_properties().constants().into_iter();
    constants.filter(|constant| constant.across_partitions == AcrossPartitions::Heterogeneous)
}

/// Whether the partitions of `node` come from a union with a column that is constant in each input.
fn is_tagged_union(node: &PlanRef) -> bool {
    if node.is::<UnionExec>() || node.is::<InterleaveExec>() {
        return get_heterogeneous_constants(node).next().is_some();
    }
    !mixes_partitions(node) && node.children().into_iter().any(is_tagged_union)
}

/// Returns the expressions that are constant within each partition, but may differ between
/// partitions.
pub(crate) fn get_partition_constants(node: &PlanRef) -> impl Iterator<Item = ConstExpr> {
    // DataFusion marks other constants as heterogeneous too, but only those of a union can differ.
    let may_differ = get_partition_count(node) > 1 && is_tagged_union(node);
    may_differ
        .then(|| get_heterogeneous_constants(node))
        .into_iter()
        .flatten()
}

pub(crate) fn has_partition_constants(node: &PlanRef) -> bool {
    get_partition_constants(node).next().is_some()
}

/// Whether DataFusion treats each partition of `node` as sorted, possibly only by a constant.
pub(crate) fn guarantees_order(node: &PlanRef) -> bool {
    node.output_ordering().is_some() || has_partition_constants(node)
}

/// Whether `node` produces rows in an order that an ancestor could rely on.
pub(crate) fn propagates_order(node: &PlanRef) -> bool {
    let mut children = node
        .children()
        .into_iter()
        .zip(node.maintains_input_order());
    // `generate_series` declares its order only in its equivalence properties.
    let is_ordered_leaf =
        node.children().is_empty() && !node.equivalence_properties().oeq_class().is_empty();
    is_ordered_leaf
        || guarantees_order(node)
        || children.any(|(child, maintains_order)| maintains_order && propagates_order(child))
}

/// A file scan adds the equalities of its predicate to its equivalence properties, although only
/// the filter above it enforces them. Its rows do not have the ordering that is derived from them.
fn claims_unfiltered_order(node: &PlanRef) -> bool {
    get_file_scan_config(node).is_some_and(|files| files.file_source.filter().is_some())
        && !node.equivalence_properties().eq_group().is_empty()
}

/// A GPU subplan has a single stream of rows, so every per-partition ordering of `node` must follow
/// from one global ordering.
pub(crate) fn check_single_order(node: &PlanRef) -> Result<(), UnsupportedReason> {
    let ordering_count = node.equivalence_properties().oeq_class().len();
    if get_partition_count(node) > 1
        && (ordering_count > 1
            || has_partition_constants(node)
            || ordering_count == 1 && claims_unfiltered_order(node))
    {
        unsupported!(
            "merging the {} partitions of {} would lose their per-partition ordering",
            get_partition_count(node),
            node.name()
        );
    }
    Ok(())
}
