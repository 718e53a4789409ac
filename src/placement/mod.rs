//! `gpu.mode = 'auto'`: each subplan runs on the device on which it was measured to be faster.
//!
//! The first execution stays on the CPU unless it is long enough to amortize device initialization,
//! compilation and loading; meanwhile the plan is translated in the background. A repeated subplan
//! is timed on the CPU, and then loaded, compiled and timed on the GPU in the background. After
//! that, every execution updates the time of the device that it ran on.

mod cost_model;
mod fingerprint;
mod history;
mod warm_up;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use datafusion::error::Result;
use datafusion::physical_plan::ExecutionPlanProperties;
use datafusion_cuda_kernels::Gpu;

use crate::exec::{ExecutionPolicy, GpuExec};
use crate::options::GpuOptions;
use crate::plan_util::{
    PlanRef, StopwatchExec, UnsupportedReason, is_replayable, is_stored_scan, nodes, unsupported,
};
use crate::runtime::GpuRuntime;
use cost_model::CostEstimate;
use history::{History, SharedTimings};

/// A subplan that takes the CPU less time than this cannot amortize the GPU's latency.
const MIN_CPU_TIME: Duration = Duration::from_micros(300);
const MIN_ROW_COUNT: usize = 50_000;

/// The plan to execute in place of a subplan.
pub(crate) enum PlacementDecision {
    Gpu(PlanRef),
    Cpu(PlanRef, UnsupportedReason),
}

/// Decides between the CPU and the GPU.
pub(crate) struct AutoPlacer<'a> {
    options: &'a GpuOptions,
    runtime: Arc<GpuRuntime>,
    history: Arc<History>,
    /// False when a plan is only explained.
    will_execute: bool,
}

/// Rejects a query whose scans produce `row_count` rows, if that number or a device failure already
/// rules out the GPU.
pub(crate) fn check_input_size(
    row_count: usize,
    options: &GpuOptions,
) -> Result<(), UnsupportedReason> {
    get_started_gpu(options)?;
    if row_count < MIN_ROW_COUNT {
        unsupported!(
            "the input is too small for the GPU to be faster: it has {row_count} rows, and gpu.mode = 'auto' requires {MIN_ROW_COUNT}"
        );
    }
    Ok(())
}

/// Returns the device, if it has been initialized.
fn get_started_gpu(options: &GpuOptions) -> Result<Option<Arc<Gpu>>, UnsupportedReason> {
    Ok(Gpu::get_if_open(&options.device).transpose()?)
}

/// The cost model does not cover such a subplan, so only a measurement can move it to the GPU.
fn has_cpu_expressions(subplan: &Arc<GpuExec>) -> bool {
    nodes(&(subplan.clone() as PlanRef)).any(|node| {
        node.downcast_ref()
            .is_some_and(GpuExec::has_cpu_expressions)
    })
}

impl<'a> AutoPlacer<'a> {
    pub fn new(options: &'a GpuOptions, runtime: Arc<GpuRuntime>, will_execute: bool) -> Self {
        Self {
            options,
            history: runtime.get_state(),
            runtime,
            will_execute,
        }
    }

    /// Whether a GPU with no compiled kernels and no resident columns would take less than `cpu_time`.
    fn amortizes_cold_start(
        &self,
        cost: &CostEstimate,
        cpu_time: Duration,
    ) -> Result<bool, UnsupportedReason> {
        Ok(cpu_time > cost.get_cold_start_time(get_started_gpu(self.options)?.as_deref()))
    }

    /// Rejects a small or new query, which saves the time to translate it. For a new query,
    /// `translate_plan` is called in the background.
    pub fn check_should_translate(
        &self,
        plan: &PlanRef,
        translate_plan: fn(&PlanRef, &GpuOptions),
    ) -> Result<(), UnsupportedReason> {
        // `gpu_explain` reports a missing GPU in preference to any other reason.
        if !self.will_execute {
            Gpu::open(&self.options.device)?;
        }
        let cost = CostEstimate::from_plan(plan);
        check_input_size(cost.scanned_row_count, self.options)?;
        let lookup = self
            .history
            .look_up_query(plan, self.options, self.will_execute);
        if lookup.is_translated.load(Relaxed) {
            return Ok(());
        }
        if self.amortizes_cold_start(&cost, cost.get_cpu_time())? {
            lookup.is_translated.store(true, Relaxed);
            return Ok(());
        }
        if lookup.is_new && self.will_execute {
            let (plan, options) = (plan.clone(), self.options.clone());
            // Translation fills caches, so the next execution does not have to wait for that.
            self.runtime.warm_ups.spawn_blocking(move || {
                translate_plan(&plan, &options);
                lookup.is_translated.store(true, Relaxed);
            });
        }
        unsupported!(
            "gpu.mode = 'auto' estimates that a first run is faster on the CPU than compiling kernels and loading columns"
        );
    }

    /// Chooses between `subplan` and `original_plan`, which it would replace.
    pub fn choose_device(
        &self,
        original_plan: &PlanRef,
        subplan: &Arc<GpuExec>,
    ) -> Result<PlacementDecision, UnsupportedReason> {
        let sources = subplan.collect_sources();
        let reads_only_scans = sources.iter().copied().all(is_stored_scan);
        let cpu_plan = if reads_only_scans {
            original_plan.clone()
        } else {
            subplan.to_cpu_plan()?
        };
        if original_plan.boundedness().is_unbounded() || !sources.into_iter().all(is_replayable) {
            let reason = format!(
                "the input of {} could not be read again if the GPU ran out of memory, which gpu.mode = 'auto' requires",
                original_plan.name()
            );
            return Ok(PlacementDecision::Cpu(cpu_plan, UnsupportedReason(reason)));
        }
        if subplan.emits_before_completion() {
            let reason = format!(
                "a LIMIT needs the first rows of {} before it completes, which rules out the runtime fallback that gpu.mode = 'auto' requires",
                original_plan.name()
            );
            return Ok(PlacementDecision::Cpu(cpu_plan, UnsupportedReason(reason)));
        }

        let shared_timings = self.history.get_timings(original_plan, self.options);
        let cost = CostEstimate::from_plan(original_plan);
        let timings = shared_timings.lock().clone();
        let gpu_time =
            get_started_gpu(self.options)?.and_then(|gpu| timings.get_warm_gpu_time(&gpu));
        let cpu_time = timings.cpu_time.unwrap_or(cost.get_cpu_time());
        let reason = match gpu_time {
            Some(gpu_time) if gpu_time < cpu_time => {
                return Ok(self.place_on_gpu(
                    subplan,
                    ExecutionPolicy::NonBlocking,
                    shared_timings,
                ));
            }
            Some(gpu_time) => {
                format!("the subplan took {gpu_time:.1?} on the GPU and {cpu_time:.1?} on the CPU")
            }
            None if timings.has_failed => {
                "the last execution of the subplan on the GPU failed".into()
            }
            None if !has_cpu_expressions(subplan)
                && self.amortizes_cold_start(&cost, cpu_time)? =>
            {
                let policy = if timings.cpu_time.is_some() {
                    ExecutionPolicy::Blocking
                } else {
                    ExecutionPolicy::Speculative
                };
                return Ok(self.place_on_gpu(subplan, policy, shared_timings));
            }
            None => "the subplan is not yet compiled and loaded".into(),
        };

        // A warm-up executes the sources again. Any source but a scan might have side effects.
        let pending_warm_up = (reads_only_scans && timings.needs_warm_up(gpu_time.is_some()))
            .then(|| (self.runtime.clone(), subplan.clone()));
        let timed_plan = StopwatchExec::wrap_plan(
            cpu_plan,
            format!("cpu, because {reason}"),
            move |elapsed, _, task_context| {
                shared_timings.lock().record_cpu_execution(elapsed);
                if let Some((runtime, subplan)) = &pending_warm_up
                    && elapsed >= MIN_CPU_TIME
                {
                    warm_up::start_warm_up(runtime, subplan, &shared_timings, task_context);
                }
            },
        );
        Ok(PlacementDecision::Cpu(
            timed_plan,
            UnsupportedReason(reason),
        ))
    }

    fn place_on_gpu(
        &self,
        subplan: &GpuExec,
        policy: ExecutionPolicy,
        timings: SharedTimings,
    ) -> PlacementDecision {
        let device = self.options.device.clone();
        PlacementDecision::Gpu(StopwatchExec::wrap_plan(
            subplan.clone_with_policy(policy),
            "gpu".into(),
            move |elapsed, executed_plan, _| {
                if let Some(subplan) = executed_plan.downcast_ref::<GpuExec>() {
                    timings
                        .lock()
                        .record_gpu_execution(elapsed, subplan, &device);
                }
            },
        ))
    }
}
