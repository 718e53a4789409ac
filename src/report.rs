//! Reports the placement of a query's operators, and the metrics of an executed plan.

use std::sync::Arc;

use datafusion::common::plan_err;
use datafusion::common::tree_node::TreeNode;
use datafusion::error::Result;
use datafusion::execution::SessionState;
use datafusion::logical_expr::{LogicalPlan, WriteOp};
use datafusion::physical_plan::ExecutionPlan;

use crate::exec::GpuExec;
use crate::metrics::GpuReport;
use crate::optimizer::{Placement, explain_physical_plan};
use crate::options::{GpuOptions, Mode};
use crate::plan_util::{classify_non_compute_node, nodes};

/// Returns the placement that each operator of `plan` would have now, in pre-order.
///
/// # Errors
/// If `plan` is an `UPDATE` or a `DELETE`, which physical planning would execute.
pub async fn explain_logical_plan(
    state: &SessionState,
    plan: &LogicalPlan,
) -> Result<Vec<Placement>> {
    if changes_rows_when_planned(plan)? {
        return plan_err!(
            "gpu_explain takes a query or an INSERT, not a statement that changes rows"
        );
    }
    let cpu_plan = create_cpu_session_state(state)
        .create_physical_plan(plan)
        .await?;
    explain_physical_plan(&cpu_plan, state.config_options())
}

/// A memory table executes `UPDATE` and `DELETE` during physical planning.
pub(crate) fn changes_rows_when_planned(plan: &LogicalPlan) -> Result<bool> {
    plan.exists(|node| {
        Ok(matches!(node, LogicalPlan::Dml(statement) if !matches!(statement.op, WriteOp::Insert(_))))
    })
}

/// Returns a copy of `state` with `gpu.mode = 'off'`.
pub(crate) fn create_cpu_session_state(state: &SessionState) -> SessionState {
    let mut cpu_state = state.clone();
    let options = cpu_state.config_mut().options_mut();
    options.extensions.insert(GpuOptions {
        mode: Mode::Off,
        ..GpuOptions::of(state.config_options())
    });
    cpu_state
}

impl GpuReport {
    /// Sums the metrics of all nodes of `plan`.
    pub fn of(plan: &Arc<dyn ExecutionPlan>) -> Self {
        let mut report = Self::default();
        for node in nodes(plan) {
            if let Some(gpu_exec) = node.downcast_ref::<GpuExec>() {
                report.gpu_operators.push(node.name().into());
                if gpu_exec.has_cpu_expressions() {
                    report.cpu_operators.push(node.name().into());
                }
                gpu_exec.operator_metrics().add_to_report(&mut report);
            } else if classify_non_compute_node(node).is_none() {
                report.cpu_operators.push(node.name().into());
            }
        }
        report
    }

    /// Whether the plan has GPU operators, and no operator fell back to the CPU during planning or
    /// execution.
    pub fn is_fully_on_gpu(&self) -> bool {
        !self.gpu_operators.is_empty() && self.cpu_operators.is_empty() && self.redos == 0
    }
}
