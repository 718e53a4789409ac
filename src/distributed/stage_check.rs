//! Decides whether each stage would reach a worker unchanged.

use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::error::Result;
use datafusion::execution::object_store::ObjectStoreUrl;
use datafusion::execution::{FunctionRegistry, SessionState, SessionStateBuilder};
use datafusion::object_store::local::LocalFileSystem;
use datafusion::physical_expr::PhysicalExprRef;
use datafusion::physical_expr::expressions::BinaryExpr;
use datafusion::physical_plan::ExecutionPlanProperties;
use datafusion::physical_plan::empty::EmptyExec;
use datafusion::physical_plan::execution_plan::replace_children_if_necessary;
use datafusion_distributed::{DistributedCodec, DistributedLeafExec, NetworkBoundaryExt};
use datafusion_proto::bytes::{
    physical_plan_from_bytes_with_proto_converter, physical_plan_to_bytes_with_proto_converter,
};
use datafusion_proto::physical_plan::{DeduplicatingProtoConverter, PhysicalExtensionCodec};

use crate::plan_util::is_cluster_exchange;
use crate::plan_util::{PlanRef, UnsupportedReason, nodes, unsupported};
use crate::serializing::{check_round_trip, check_serializable};
use crate::{plan_util, source};

/// A memory table is serialized into the plan of every query.
const MAX_MEMORY_TABLE_ROWS: usize = 1 << 16;

/// prost recurses once for each nested node or expression, and nothing guards its stack.
const MAX_STAGE_DEPTH: usize = 128;

/// Fails unless every stage of `plan` survives serialization. Returns the stages that need more
/// than a default worker has: a user's function or codec, or a store other than the file system.
pub(super) fn check_stages(
    plan: &PlanRef,
    state: &SessionState,
) -> Result<Vec<PlanRef>, UnsupportedReason> {
    let default_state = SessionStateBuilder::new_with_default_features()
        .with_config(state.config().clone())
        .with_runtime_env(state.runtime_env().clone())
        .build();
    let codec = DistributedCodec::new_combined_with_user(state.config());
    let converter = DeduplicatingProtoConverter::default();
    let mut stages_to_probe = Vec::new();
    for boundary in nodes(plan).filter(|node| node.is_network_boundary()) {
        let stage = isolate_stage(boundary.children()[0])?;
        let mut needs_probe = false;
        for node in nodes(&stage).filter(|node| !is_cluster_exchange(node)) {
            // A node with a user's codec bypasses the allow list, but not the round-trip check.
            let has_user_codec = codec
                .try_encode(node.clone(), &mut Vec::new(), &converter)
                .is_ok();
            if !has_user_codec {
                check_serializable(node)?;
            }
            if plan_util::is_stored_scan(node)
                && plan_util::get_file_scan_config(node).is_none()
                && source::estimate_row_count(node) > MAX_MEMORY_TABLE_ROWS
            {
                unsupported!(
                    "{} scans a memory table of over {MAX_MEMORY_TABLE_ROWS} rows",
                    node.name()
                );
            }
            needs_probe |= needs_object_store(node, state)? || has_user_codec;
        }
        check_depth(&stage)?;
        let bytes = physical_plan_to_bytes_with_proto_converter(stage.clone(), &codec, &converter)?;
        let decode_stage = |state: &SessionState| {
            physical_plan_from_bytes_with_proto_converter(
                &bytes,
                &state.task_ctx(),
                &codec,
                &converter,
            )
        };
        let decoded = decode_stage(&default_state).or_else(|_| {
            needs_probe = true;
            decode_stage(&add_user_functions(default_state.clone(), state)?)
        })?;
        check_round_trip(&stage, &decoded)?;
        if needs_probe {
            stages_to_probe.push(stage);
        }
    }
    Ok(stages_to_probe)
}

/// The stage whose root is `root`, as one task that reads all its files. The stages below it are
/// replaced with empty plans, since a worker decodes each stage by itself.
fn isolate_stage(root: &PlanRef) -> Result<PlanRef> {
    let isolated = root.clone().transform_down(|node| {
        if let Some(leaf) = node.downcast_ref::<DistributedLeafExec>() {
            return Ok(Transformed::yes(leaf.original().clone()));
        }
        if !node.is_network_boundary() {
            return Ok(Transformed::no(node));
        }
        let partition_count = node.children()[0].output_partitioning().partition_count();
        let input = Arc::new(EmptyExec::new(node.schema()).with_partitions(partition_count));
        replace_children_if_necessary(node, vec![input]).map(Transformed::yes)
    });
    Ok(isolated?.data)
}

/// Whether `node` reads from a store that a worker has only if its owner has registered it.
fn needs_object_store(node: &PlanRef, state: &SessionState) -> Result<bool, UnsupportedReason> {
    let Some(url) = plan_util::get_file_scan_config(node).map(|config| &config.object_store_url)
    else {
        return Ok(false);
    };
    if *url != ObjectStoreUrl::local_filesystem() {
        return Ok(true);
    }
    // A wrapper, such as the shell's, displays the store that it wraps.
    let store = state.runtime_env().object_store(url)?.to_string();
    if !store.contains(&LocalFileSystem::new().to_string()) {
        unsupported!("the session's store for {url} is not the root of the file system");
    }
    Ok(false)
}

/// `worker_state`, plus the functions of `state` whose names it does not have.
fn add_user_functions(
    mut worker_state: SessionState,
    state: &SessionState,
) -> Result<SessionState> {
    macro_rules! add_missing {
        ($registry:ident, $register:ident) => {
            for function in state.$registry().values() {
                if !worker_state.$registry().contains_key(function.name()) {
                    worker_state.$register(function.clone())?;
                }
            }
        };
    }
    add_missing!(scalar_functions, register_udf);
    add_missing!(aggregate_functions, register_udaf);
    add_missing!(window_functions, register_udwf);
    add_missing!(higher_order_functions, register_higher_order_function);
    Ok(worker_state)
}

fn check_depth(stage: &PlanRef) -> Result<(), UnsupportedReason> {
    let mut pending_nodes = vec![(stage, 1)];
    while let Some((node, node_depth)) = pending_nodes.pop() {
        let mut depth = node_depth;
        node.apply_expressions(&mut |expr| {
            depth = depth.max(node_depth + compute_encoded_depth(expr));
            Ok(TreeNodeRecursion::Continue)
        })?;
        if depth > MAX_STAGE_DEPTH {
            unsupported!("a stage nests nodes and expressions over {MAX_STAGE_DEPTH} levels deep");
        }
        pending_nodes.extend(
            node.children()
                .into_iter()
                .map(|child| (child, node_depth + 1)),
        );
    }
    Ok(())
}

/// A left-deep chain of one binary operator is encoded as a flat list, so it counts as one level.
fn compute_encoded_depth(root: &PhysicalExprRef) -> usize {
    let get_operator = |expr: &PhysicalExprRef| expr.downcast_ref().map(BinaryExpr::op).copied();
    let (mut pending, mut max_depth) = (vec![(root, 1)], 0);
    while let Some((expr, depth)) = pending.pop() {
        max_depth = max_depth.max(depth);
        let operator = get_operator(expr);
        for (index, child) in expr.children().into_iter().enumerate() {
            let is_flattened = index == 0 && operator.is_some() && get_operator(child) == operator;
            pending.push((child, depth + usize::from(!is_flattened)));
        }
    }
    max_depth
}
