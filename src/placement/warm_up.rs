//! Loads, compiles and times a GPU subplan in the background.

use std::sync::Arc;
use std::time::Instant;

use datafusion::error::Result;
use datafusion::execution::TaskContext;
use datafusion::physical_plan::execution_plan::reset_plan_states;
use datafusion::physical_plan::{ExecutionPlan, execute_stream};
use futures::TryStreamExt;

use super::history::SharedTimings;
use crate::exec::{ExecutionPolicy, GpuExec};
use crate::options::GpuOptions;
use crate::runtime::GpuRuntime;

/// Keeps `is_warming_up` set until it is dropped.
struct WarmUpGuard(SharedTimings);

impl Drop for WarmUpGuard {
    fn drop(&mut self) {
        self.0.lock().is_warming_up = false;
    }
}

/// Queues a warm-up of `subplan`, unless one is already queued or running for `timings`.
pub(super) fn start_warm_up(
    runtime: &GpuRuntime,
    subplan: &Arc<GpuExec>,
    timings: &SharedTimings,
    task_context: &Arc<TaskContext>,
) {
    if std::mem::replace(&mut timings.lock().is_warming_up, true) {
        return;
    }
    let guard = WarmUpGuard(timings.clone());
    let (subplan, task_context) = (subplan.clone(), task_context.clone());
    runtime.warm_ups.spawn_exclusive(async move {
        if let Err(error) = measure_gpu_time(&subplan, &guard.0, &task_context).await {
            log::info!(
                "{} stays on the CPU, because its warm-up failed: {error}",
                subplan.name()
            );
            guard.0.lock().record_gpu_failure();
        }
        drop(guard);
    });
}

/// Executes `subplan` twice: once to load columns and compile kernels, and once to time it.
async fn measure_gpu_time(
    subplan: &GpuExec,
    timings: &SharedTimings,
    task_context: &Arc<TaskContext>,
) -> Result<()> {
    let device = GpuOptions::of(task_context.session_config().options()).device;
    for is_timed in [false, true] {
        let plan = reset_plan_states(subplan.clone_with_policy(ExecutionPolicy::WarmUp))?;
        let start_time = Instant::now();
        execute_stream(plan.clone(), task_context.clone())?
            .try_for_each(async |_| Ok(()))
            .await?;
        if is_timed && let Some(executed_subplan) = plan.downcast_ref() {
            timings
                .lock()
                .record_gpu_execution(start_time.elapsed(), executed_subplan, &device);
        }
    }
    Ok(())
}
