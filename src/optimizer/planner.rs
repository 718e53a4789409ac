//! Rewrites a plan from the root down, and records why each CPU node stays on the CPU.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::config::ConfigOptions;
use datafusion::error::Result;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_optimizer::sanity_checker::SanityCheckPlan;
use datafusion::physical_plan::execution_plan::replace_children_if_necessary;
use datafusion_cuda_kernels::Gpu;

use super::requirements::Requirements;
use crate::exec::GpuExec;
use crate::options::{GpuOptions, Mode};
use crate::placement::AutoPlacer;
use crate::plan_util::{PlanRef, UnsupportedReason, unsupported};
use crate::runtime::GpuRuntime;

pub(super) struct Planner<'a> {
    pub options: &'a GpuOptions,
    /// Without it, every supported operator moves to the GPU.
    pub auto_placer: Option<AutoPlacer<'a>>,
    /// Keyed by node address. Each entry keeps its node alive, so that the address is not reused.
    reasons: HashMap<usize, (PlanRef, UnsupportedReason)>,
    /// The reason for a node that is not in `reasons`.
    default_reason: UnsupportedReason,
}

fn get_node_address(node: &PlanRef) -> usize {
    Arc::as_ptr(node).addr()
}

/// Translates `plan` only to fill the caches of patterns and time zones.
fn fill_translation_caches(plan: &PlanRef, options: &GpuOptions) {
    // An error recurs, and is reported, when the query is planned for execution.
    let _ = Planner::new(options, None).place_node(plan, Requirements::for_root(plan));
}

impl<'a> Planner<'a> {
    fn new(options: &'a GpuOptions, auto_placer: Option<AutoPlacer<'a>>) -> Self {
        Self {
            options,
            auto_placer,
            reasons: HashMap::new(),
            default_reason: UnsupportedReason(
                "the node is part of an operator that stays on the CPU".into(),
            ),
        }
    }

    /// `options` are those of `config`. `will_execute` is false when a plan is only explained.
    pub fn from_config(
        options: &'a GpuOptions,
        config: &ConfigOptions,
        will_execute: bool,
    ) -> Self {
        let auto_placer = (options.mode == Mode::Auto)
            .then(|| AutoPlacer::new(options, GpuRuntime::from_config(config), will_execute));
        Self::new(options, auto_placer)
    }

    /// Returns why `node` runs on the CPU or, for a GPU operator, which of its expressions do.
    pub fn get_cpu_reason(&self, node: &PlanRef) -> Option<String> {
        if let Some(gpu_exec) = node.downcast_ref::<GpuExec>() {
            return gpu_exec.describe_cpu_expressions();
        }
        let entry = self.reasons.get(&get_node_address(node));
        Some(
            entry
                .map_or(&self.default_reason, |(_, reason)| reason)
                .0
                .clone(),
        )
    }

    /// Only the first reason for each node is kept.
    pub fn record_reason(&mut self, node: &PlanRef, reason: &UnsupportedReason) {
        self.reasons
            .entry(get_node_address(node))
            .or_insert_with(|| (node.clone(), reason.clone()));
    }

    fn check_should_translate(&self, plan: &PlanRef) -> Result<(), UnsupportedReason> {
        match (&self.auto_placer, self.options.mode) {
            (Some(auto_placer), _) => {
                auto_placer.check_should_translate(plan, fill_translation_caches)
            }
            (_, Mode::Off) => unsupported!("gpu.mode is off"),
            _ => Ok(Gpu::open(&self.options.device).map(drop)?),
        }
    }

    /// Returns `plan` with its operators placed, or unchanged if the whole plan stays on the CPU.
    pub fn place_plan(&mut self, plan: &PlanRef, config: &ConfigOptions) -> Result<PlanRef> {
        let validate_plan =
            |plan: &PlanRef| Ok(SanityCheckPlan::new().optimize(plan.clone(), config)?);
        // GPU operators would mask the defect of a plan that DataFusion is about to reject.
        let result = match self
            .check_should_translate(plan)
            .and_then(|()| validate_plan(plan))
        {
            // DataFusion infers orderings that `Requirements` misses. That must cost only speed.
            Ok(_) => validate_plan(&self.place_node(plan, Requirements::for_root(plan))?),
            Err(reason) => Err(reason),
        };
        Ok(result.unwrap_or_else(|reason| {
            self.default_reason = reason;
            plan.clone()
        }))
    }

    /// Returns `node`, whose parent is on the CPU, with as much as possible moved to the GPU.
    fn place_node(&mut self, node: &PlanRef, requirements: Requirements) -> Result<PlanRef> {
        self.build_subplan(node, requirements)
            .or_else(|reason| self.keep_on_cpu(node, requirements, &reason))
    }

    /// Returns `node` on the CPU, over inputs that may be on the GPU.
    pub fn keep_on_cpu(
        &mut self,
        node: &PlanRef,
        requirements: Requirements,
        reason: &UnsupportedReason,
    ) -> Result<PlanRef> {
        // Replacing a leaf's children may return a copy, whose metrics the caller could not read.
        if node.children().is_empty() {
            self.record_reason(node, reason);
            return Ok(node.clone());
        }
        let children = (node.children().into_iter().enumerate())
            .map(|(index, child)| self.place_node(child, requirements.for_child(node, index)));
        let node = replace_children_if_necessary(node.clone(), children.collect::<Result<_>>()?)?;
        self.record_reason(&node, reason);
        Ok(node)
    }
}
