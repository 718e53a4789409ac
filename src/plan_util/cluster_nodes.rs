//! Classifies the nodes of a distributed plan.

use datafusion_distributed::{BroadcastExec, DistributedExec, NetworkBoundaryExt};

use super::PlanRef;

/// The name of the node that wraps a stage, whose type belongs to a higher layer.
pub(crate) const GPU_STAGE_EXEC_NAME: &str = "GpuStageExec";

/// Whether `node` is the union of `datafusion_distributed` that runs each input in a subset of the
/// tasks. Its type is private.
pub(crate) fn is_isolating_union(node: &PlanRef) -> bool {
    node.name() == "ChildrenIsolatorUnionExec"
}

/// Whether `node` is a node of a distributed plan that only forwards rows.
pub(crate) fn is_cluster_exchange(node: &PlanRef) -> bool {
    node.is_network_boundary()
        || node.is::<DistributedExec>()
        || node.is::<BroadcastExec>()
        || node.name() == GPU_STAGE_EXEC_NAME
        || is_isolating_union(node)
}
