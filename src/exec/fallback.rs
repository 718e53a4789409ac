//! Rebuilds a GPU subplan from CPU operators, for a runtime fallback.

use std::sync::Arc;

use datafusion::common::internal_datafusion_err;
use datafusion::error::Result;
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::{ExecutionPlanProperties, Partitioning};

use super::gpu_exec::{GpuExec, OperatorDefinition};
use crate::plan_util::PlanRef;
use crate::plan_util::{replace_children, replace_descendant};
use crate::translate::withdraw_dynamic_filter;

impl GpuExec {
    /// Returns the CPU operators of the subplan, over its current sources.
    pub fn to_cpu_plan(&self) -> Result<PlanRef> {
        self.definition
            .build_cpu_plan(&mut self.collect_sources().into_iter().cloned(), false)
    }
}

impl OperatorDefinition {
    /// Returns the CPU operators of the subplan, over `sources`. If `resets_state`, they share no
    /// execution state with any earlier copy.
    pub(super) fn build_cpu_plan(
        &self,
        sources: &mut dyn Iterator<Item = PlanRef>,
        resets_state: bool,
    ) -> Result<PlanRef> {
        if resets_state {
            withdraw_dynamic_filter(&self.cpu_plan);
        }
        let mut children = Vec::new();
        for (input, child) in self.inputs.iter().zip(self.cpu_plan.children()) {
            let cpu_input = match input.node.downcast_ref::<GpuExec>() {
                Some(operator) => operator.definition.build_cpu_plan(sources, resets_state)?,
                None => sources.next().ok_or_else(|| {
                    internal_datafusion_err!(
                        "no source is left for an input of {}",
                        self.operator.name
                    )
                })?,
            };
            children.push(replace_descendant(
                child,
                &input.cpu_plan,
                restore_partitioning(&input.cpu_plan, cpu_input)?,
                resets_state,
            )?);
        }
        replace_children(&self.cpu_plan, children, resets_state)
    }
}

/// Repartitions a merged `source` if it replaces a `cpu_plan` that is partitioned by key.
fn restore_partitioning(cpu_plan: &PlanRef, source: PlanRef) -> Result<PlanRef> {
    let required = cpu_plan.output_partitioning();
    if matches!(required, Partitioning::Hash(..) | Partitioning::Range(_))
        && source.output_partitioning().partition_count() != required.partition_count()
    {
        return Ok(Arc::new(RepartitionExec::try_new(
            source,
            required.clone(),
        )?));
    }
    Ok(source)
}
