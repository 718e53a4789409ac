//! Sessions with and without the plugin.

use std::collections::BTreeSet;

use datafusion::error::Result;
use datafusion::execution::{SessionState, SessionStateBuilder};
use datafusion::logical_expr::LogicalPlan;
use datafusion::prelude::{SessionConfig, SessionContext};
use datafusion_cuda::internal::explain_logical_plan;
use datafusion_cuda::{GpuExt, GpuReport};

/// Creates a session without the plugin. A fixed `partition_count` makes plans machine-independent.
pub fn create_baseline(partition_count: usize) -> SessionContext {
    SessionContext::new_with_config(SessionConfig::new().with_target_partitions(partition_count))
}

/// Creates a session with the tables and settings of `baseline`, `gpu.mode = force` and
/// `gpu.cache = is_resident`.
pub fn create_gpu_session(
    baseline: SessionState,
    device: &str,
    is_resident: bool,
) -> Result<SessionContext> {
    let state = SessionStateBuilder::new_from_existing(baseline).with_gpu();
    let context = SessionContext::new_with_state(state.build());
    set_option(&context, "gpu.device", device)?;
    set_option(&context, "gpu.mode", "force")?;
    set_option(&context, "gpu.cache", is_resident)?;
    Ok(context)
}

pub fn set_option(context: &SessionContext, key: &str, value: impl ToString) -> Result<()> {
    let state = context.state_ref();
    let mut state = state.write();
    let options = state.config_mut().options_mut();
    options.set(key, &value.to_string())
}

/// Returns the distinct reasons why `query`, whose execution produced `report`, used the CPU.
pub async fn list_fallback_reasons(
    state: &SessionState,
    query: &LogicalPlan,
    report: &GpuReport,
) -> Result<BTreeSet<String>> {
    let mut reasons = BTreeSet::new();
    if !report.cpu_operators.is_empty() {
        let all_placements = explain_logical_plan(state, query).await?.into_iter();
        reasons.extend(all_placements.filter_map(|placement| placement.reason));
        reasons.retain(|reason| reason != "scan" && reason != "exchange");
    }
    if report.redos > 0 {
        reasons.insert("runtime fallback to the CPU".to_string());
    }
    Ok(reasons)
}
