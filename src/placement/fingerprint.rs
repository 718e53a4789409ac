//! Computes a fingerprint that is equal for plans that differ only in their literals.

use std::any::Any;
use std::hash::{DefaultHasher, Hash, Hasher};

use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::physical_expr::ScalarFunctionExpr;
use datafusion::physical_expr::expressions::{BinaryExpr, Column, DynamicFilterPhysicalExpr};
use datafusion::physical_plan::aggregates::AggregateExec;
use datafusion::physical_plan::joins::HashJoinExec;
use datafusion_cuda_kernels::Gpu;

use crate::options::GpuOptions;
use crate::plan_util::{PhysicalExprRef, PlanRef, get_window_exprs, nodes};
use crate::source;

pub(super) fn for_each_expr(node: &PlanRef, mut visit_expr: impl FnMut(&PhysicalExprRef)) {
    // Neither closure fails. A node that cannot list its expressions is treated as having none.
    let _ = node.apply_expressions(&mut |root| {
        root.apply(|expr| {
            visit_expr(expr);
            Ok(if expr.is::<DynamicFilterPhysicalExpr>() {
                TreeNodeRecursion::Jump
            } else {
                TreeNodeRecursion::Continue
            })
        })
    });
}

/// Returns the key of `plan` in the history. It includes the device and its generation, so timings
/// do not outlive the caches that they were measured with.
pub(super) fn compute_fingerprint(plan: &PlanRef, options: &GpuOptions) -> u64 {
    let mut hasher = DefaultHasher::new();
    hash_plan(plan, &mut hasher);
    let generation = Gpu::get_if_open(&options.device)
        .and_then(Result::ok)
        .map_or(0, |gpu| gpu.kernel_cache_generation());
    (&options.device, options.cache, generation).hash(&mut hasher);
    hasher.finish()
}

/// Hashes a plan's operators, expressions and data, but not its literals.
fn hash_plan(plan: &PlanRef, hasher: &mut impl Hasher) {
    for node in nodes(plan) {
        (node.name(), node.fetch()).hash(hasher);
        node.schema()
            .fields()
            .iter()
            .for_each(|field| field.data_type().hash(hasher));
        node.downcast_ref::<HashJoinExec>()
            .map(HashJoinExec::join_type)
            .hash(hasher);
        if let Some(aggregate) = node.downcast_ref::<AggregateExec>() {
            aggregate
                .aggr_expr()
                .iter()
                .for_each(|function| function.fun().name().hash(hasher));
        }
        for function in get_window_exprs(node).unwrap_or_default() {
            function.name().hash(hasher);
        }
        source::hash_source_identity(node, hasher);
        for_each_expr(node, |expr| {
            (expr.as_ref() as &dyn Any).type_id().hash(hasher);
            expr.downcast_ref::<Column>()
                .map(Column::index)
                .hash(hasher);
            expr.downcast_ref::<BinaryExpr>()
                .map(BinaryExpr::op)
                .hash(hasher);
            expr.downcast_ref::<ScalarFunctionExpr>()
                .map(ScalarFunctionExpr::name)
                .hash(hasher);
        });
    }
}
