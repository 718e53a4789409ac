//! The physical optimizer rule that moves operators to the GPU.
//!
//! Adjacent GPU operators form a subplan, inside which exchanges are removed.

mod planner;
mod requirements;
mod subplan;

use datafusion::common::plan_err;
use datafusion::config::ConfigOptions;
use datafusion::error::Result;
use datafusion::physical_optimizer::PhysicalOptimizerRule;

use crate::exec::GpuExec;
use crate::options::{Fallback, GpuOptions, Mode};
use crate::placement::check_input_size;
use crate::plan_util::{PlanRef, classify_non_compute_node, nodes};
use planner::Planner;

/// The optimizer rule that moves operators to the GPU, according to the `gpu.*` settings.
///
/// [`GpuExt::with_gpu`](crate::GpuExt::with_gpu) adds it to a session. Call it directly for physical
/// plans that were created elsewhere.
#[derive(Debug)]
pub struct GpuRule;

impl PhysicalOptimizerRule for GpuRule {
    fn optimize(&self, plan: PlanRef, config: &ConfigOptions) -> Result<PlanRef> {
        let options = GpuOptions::of(config);
        if options.mode == Mode::Off {
            return Ok(plan);
        }
        let mut planner = Planner::from_config(&options, config, true);
        let placed_plan = planner.place_plan(&plan, config)?;
        if options.fallback == Fallback::Error {
            let reasons: Vec<_> = nodes(&placed_plan)
                .filter(|node| classify_non_compute_node(node).is_none())
                .filter_map(|node| {
                    Some(format!(
                        "{}: {}",
                        node.name(),
                        planner.get_cpu_reason(node)?
                    ))
                })
                .collect();
            if !reasons.is_empty() {
                return plan_err!(
                    "gpu.fallback is 'error', and these operators would run on the CPU:\n{}",
                    reasons.join("\n")
                );
            }
        }
        Ok(placed_plan)
    }

    fn name(&self) -> &str {
        "GpuOperators"
    }

    fn schema_check(&self) -> bool {
        true
    }
}

/// The placement of one operator: a row of `gpu_explain`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Placement {
    /// The name of the plan node.
    pub operator: String,
    /// Whether the operator runs on the GPU.
    pub is_on_gpu: bool,
    /// Why the operator, or one of its expressions, runs on the CPU. For a node that only reads or
    /// forwards rows, `scan` or `exchange`.
    pub reason: Option<String>,
}

/// Returns false if [`GpuRule`] leaves every plan unchanged whose scans produce `row_count` rows in
/// total.
pub fn may_rewrite_plan(row_count: usize, config: &ConfigOptions) -> bool {
    let options = GpuOptions::of(config);
    match (options.mode, options.fallback) {
        (Mode::Off, _) => false,
        (Mode::Auto, Fallback::Cpu) => check_input_size(row_count, &options).is_ok(),
        _ => true,
    }
}

/// Returns the placement that each node of `cpu_plan` would have, in pre-order. It does not count
/// as an execution in the history of `gpu.mode = 'auto'`.
pub fn explain_physical_plan(cpu_plan: &PlanRef, config: &ConfigOptions) -> Result<Vec<Placement>> {
    let options = GpuOptions::of(config);
    let mut planner = Planner::from_config(&options, config, false);
    let placed_plan = planner.place_plan(cpu_plan, config)?;
    let describe_node = |node: &PlanRef| Placement {
        operator: node.name().into(),
        is_on_gpu: node.is::<GpuExec>(),
        reason: classify_non_compute_node(node)
            .map(String::from)
            .or_else(|| planner.get_cpu_reason(node)),
    };
    Ok(nodes(&placed_plan).map(describe_node).collect())
}
