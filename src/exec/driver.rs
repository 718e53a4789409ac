//! Executes a GPU subplan on a dedicated thread, and falls back to the CPU plan if that fails.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use async_channel::Sender;
use datafusion::common::{exec_datafusion_err, exec_err, internal_err};
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::TaskContext;
use datafusion::execution::memory_pool::MemoryConsumer;
use datafusion::physical_plan::execution_plan::reset_plan_states;
use datafusion::physical_plan::sorts::sort_preserving_merge::SortPreservingMergeExec;
use datafusion::physical_plan::{ExecutionPlanProperties, execute_stream};
use datafusion_cuda_kernels::{
    self as kernels, Error, ExecutionContext, Gpu, ReserveHostMemory, Source,
};
use futures::TryStreamExt;
use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;

use super::gpu_exec::{ExecutionPolicy, OperatorDefinition};
use super::output::{DriverHandle, DriverOutput};
use super::result_buffer::ResultBuffer;
use crate::options::{Fallback, GpuOptions};
use crate::plan_util::PlanRef;
use crate::plan_util::errors::{CPU_PLAN_PANIC_CONTEXT, to_internal_error};
use crate::runtime::{GpuRuntime, get_core_count};
use crate::source::{ReplayPolicy, ScanContext, SourceScan, Waiter};

/// Under `gpu.mode = 'force'`, a result of more batches than this is emitted before it is complete.
const MAX_FORCED_BATCH_COUNT: usize = 256;

/// Starts executing `subplan`. If `is_reexecution`, the state of its sources is reset first.
pub(super) fn start_driver(
    subplan: Arc<OperatorDefinition>,
    task_context: Arc<TaskContext>,
    is_reexecution: bool,
) -> DriverHandle {
    let (sender, receiver) =
        async_channel::bounded(2 * subplan.properties.partitioning.partition_count());
    let cancellation = CancellationToken::new();
    let driver_handle = DriverHandle {
        receiver,
        _cancel_on_drop: cancellation.clone().drop_guard(),
    };
    subplan.metrics.execution_count.fetch_add(1, Relaxed);
    let tokio_runtime = Handle::current();
    let gpu_runtime = GpuRuntime::from_config(task_context.session_config().options());
    // A warm-up stays on its low-priority threads.
    let pool = (gpu_runtime.get_driver_pool())
        .filter(|_| subplan.policy != ExecutionPolicy::WarmUp)
        .unwrap_or(&tokio_runtime)
        .clone();
    pool.spawn_blocking(move || {
        let _runtime_guard = tokio_runtime.enter();
        let options = GpuOptions::of(task_context.session_config().options());
        let driver = Driver {
            subplan,
            task_context,
            options,
            waiter: Waiter::new(tokio_runtime.clone(), cancellation),
            sender,
            has_emitted: false,
            has_assertions: false,
        };
        driver.run_to_completion(is_reexecution);
    });
    driver_handle
}

struct Driver {
    subplan: Arc<OperatorDefinition>,
    task_context: Arc<TaskContext>,
    options: GpuOptions,
    waiter: Waiter,
    sender: Sender<DriverOutput>,
    /// Whether the driver has emitted rows that the CPU plan would emit again.
    has_emitted: bool,
    /// Whether an internal error fails the query, instead of being masked by a runtime fallback.
    has_assertions: bool,
}

/// Converts a panic in `operation` to an error that names `component`.
fn catch_panic<T>(component: &str, operation: impl FnOnce() -> T) -> kernels::Result<T> {
    catch_unwind(AssertUnwindSafe(operation))
        .map_err(|payload| Error::from_panic(component, payload))
}

/// Whether `error` comes from the query's rows, inputs or UDFs, and not from running on the GPU.
fn is_query_error(error: &Error) -> bool {
    match error {
        Error::RowError | Error::Interrupted => true,
        Error::Panic { context, .. } => context == CPU_PLAN_PANIC_CONTEXT,
        _ => false,
    }
}

impl Driver {
    fn run_to_completion(mut self, is_reexecution: bool) {
        // An uncaught panic would close the channel, which signals the end of the result.
        let name = self.subplan.operator.name;
        let result =
            catch_panic(name, || self.execute_subplan(is_reexecution)).unwrap_or_else(|error| {
                self.log_internal_error(&error);
                internal_err!("{error}")
            });
        if let Err(error) = result {
            // This fails only if no stream is left to receive the error.
            let _ = self.send_output(DriverOutput::Error(error));
        }
    }

    fn log_internal_error(&self, error: &Error) {
        log::warn!("internal error in {}: {error}", self.subplan.operator.name);
    }

    fn send_output(&self, output: DriverOutput) -> kernels::Result<()> {
        self.sender
            .send_blocking(output)
            .map_err(|_| Error::Interrupted)
    }

    fn execute_subplan(&mut self, is_reexecution: bool) -> Result<()> {
        let is_row_wise = self.subplan.is_row_wise();
        let create_scan = |source: &PlanRef| {
            let source = if is_reexecution {
                reset_plan_states(source.clone())?
            } else {
                source.clone()
            };
            Ok(SourceScan::new(source, is_row_wise))
        };
        let sources = self.subplan.collect_sources().into_iter();
        let mut scans = sources.map(create_scan).collect::<Result<Vec<_>>>()?;

        let Err(error) =
            catch_panic("a GPU operator", || self.execute_on_gpu(&mut scans)).flatten()
        else {
            return Ok(());
        };
        if error.is_internal() {
            self.log_internal_error(&error);
            if self.has_assertions {
                return internal_err!("{error}");
            }
        }
        if self.subplan.policy == ExecutionPolicy::WarmUp {
            exec_err!("{error}")
        } else if self.sender.is_closed() {
            Ok(())
        } else {
            self.fall_back_to_cpu(&error, scans)
        }
    }

    fn create_spill_reserver(&self) -> ReserveHostMemory {
        let spill_reservation =
            MemoryConsumer::new("GpuSpill").register(self.task_context.memory_pool());
        Box::new(move |byte_count| {
            let reservation = spill_reservation.new_empty();
            reservation
                .try_grow(byte_count)
                .map_err(|error| Error::Unsupported(error.to_string()))?;
            Ok(Box::new(reservation))
        })
    }

    fn execute_on_gpu(&mut self, scans: &mut [SourceScan]) -> kernels::Result<()> {
        if self.subplan.policy == ExecutionPolicy::Speculative
            && let Some(largest_scan) = scans.iter().max_by_key(|scan| scan.estimate_row_count())
            && largest_scan.is_point_lookup(&self.task_context, &self.waiter)
        {
            return Err(Error::Unsupported(
                "Parquet statistics prune most of the largest input".into(),
            ));
        }
        let gpu = Gpu::open(&self.options.device)?;
        let settings = self
            .options
            .to_kernel_settings(&gpu, self.subplan.is_profiled);
        let metrics = self.subplan.metrics.clone();
        let context = Arc::new(
            ExecutionContext::new(gpu, settings, metrics.device_metrics.clone())
                .with_host_budget(self.create_spill_reserver()),
        );
        self.has_assertions = context.should_assert_ranges();
        let plan = self.subplan.lower_subplan()?;
        context.set_non_blocking(self.subplan.policy == ExecutionPolicy::NonBlocking);
        let _cancellation_task = self.waiter.spawn_cancellation_callback({
            let context = context.clone();
            move || context.cancel()
        });

        let scan_context = ScanContext::new(
            context.clone(),
            self.task_context.clone(),
            self.waiter.clone(),
            metrics.clone(),
            self.options.cache,
            plan.has_limit(),
            self.subplan
                .has_operator(|operator| operator.loses_null_entries),
        );
        let open_scans = scan_context.open_scans(scans)?;
        let sources: Vec<_> = open_scans.iter().map(|scan| scan as &dyn Source).collect();

        // Until a row is emitted, the CPU plan can restart. Only `force` gives up that fallback.
        let is_forced = self.subplan.policy == ExecutionPolicy::Forced;
        let must_stream =
            self.subplan.is_limited || self.subplan.properties.boundedness.is_unbounded();
        let mut buffer = ResultBuffer::new(
            self.subplan.cpu_plan.schema(),
            self.task_context.memory_pool(),
            if is_forced {
                context.settings().memory_limit / 8
            } else {
                usize::MAX
            },
        );
        // The CPU plan can resume only at a chunk boundary of its input.
        for device_batch in
            kernels::execute_plan(&context, &plan, &sources, !self.subplan.is_row_wise())?
        {
            let device_batch = device_batch?;
            let can_resume = open_scans
                .iter()
                .all(|scan| scan.get_replay_policy() == ReplayPolicy::CurrentChunk);
            let fits_buffer = !self.has_emitted && buffer.try_reserve(&device_batch);
            if !fits_buffer && !is_forced {
                return Err(Error::Unsupported(
                    "the result exceeds an eighth of the host's memory or a quarter of the memory pool".into(),
                ));
            }
            let emits_early = is_forced
                && (!fits_buffer
                    || must_stream && !can_resume
                    || buffer.get_batch_count() > MAX_FORCED_BATCH_COUNT);
            for ranges in device_batch
                .split_download_ranges(&context)?
                .chunks(4 * get_core_count())
            {
                let download_rows =
                    || buffer.download_rows(&context, &scan_context, &device_batch, ranges);
                metrics.download_timer.time_operation(download_rows)?;
                if emits_early {
                    self.emit_rows(&mut buffer, &scan_context)?;
                }
            }
            drop(device_batch);
            if can_resume {
                self.emit_rows(&mut buffer, &scan_context)?;
                self.has_emitted = false;
            }
        }
        self.emit_rows(&mut buffer, &scan_context)
    }

    fn emit_rows(
        &mut self,
        buffer: &mut ResultBuffer,
        scan_context: &ScanContext,
    ) -> kernels::Result<()> {
        let (is_small, mut outputs) = (buffer.is_small() && !self.has_emitted, Vec::new());
        for batch in buffer.take_batches(scan_context)? {
            if is_small {
                let batches = batch.into_record_batches().map_err(to_internal_error)?;
                outputs.extend(batches.into_iter().map(DriverOutput::Batch));
            } else {
                outputs.push(DriverOutput::Unconverted(batch));
            }
        }
        self.has_emitted |= !outputs.is_empty();
        outputs
            .into_iter()
            .try_for_each(|output| self.send_output(output))
    }

    /// Executes the CPU plan, which produces the rest of the result or DataFusion's own error.
    fn fall_back_to_cpu(&self, error: &Error, scans: Vec<SourceScan>) -> Result<()> {
        const ROWS_EMITTED: &str = "it has already returned rows";

        let name = self.subplan.operator.name;
        log::info!("{name} falls back to the CPU: {error}");
        self.subplan.metrics.fallback_count.fetch_add(1, Relaxed);
        if self.options.fallback == Fallback::Error && !is_query_error(error) {
            return exec_err!(
                "gpu.fallback is 'error', and {name} would fall back to the CPU: {error}"
            );
        }
        let create_fallback_error = |reason: &str| {
            exec_datafusion_err!(
                "{error}, and {name} cannot fall back to the CPU because {reason}; set gpu.mode = 'off' to run the query on the CPU"
            )
        };
        if self.has_emitted && !is_query_error(error) {
            return Err(create_fallback_error(ROWS_EMITTED));
        }

        let sources = scans.into_iter().map(|scan| {
            scan.into_remainder_plan()?
                .ok_or_else(|| create_fallback_error("its input cannot be read again"))
        });
        let mut plan = self
            .subplan
            .build_cpu_plan(&mut sources.collect::<Result<Vec<_>>>()?.into_iter(), true)?;
        if self.subplan.is_order_required
            && plan.output_partitioning().partition_count() > 1
            && let Some(ordering) = plan.output_ordering()
        {
            plan = Arc::new(SortPreservingMergeExec::new(ordering.clone(), plan.clone()));
        }
        let forward_batches = async {
            let mut batches = execute_stream(plan, self.task_context.clone())?;
            while let Some(batch) = batches.try_next().await? {
                // Once rows have been emitted, the CPU plan runs only to reproduce its error.
                if !self.has_emitted && self.sender.send(DriverOutput::Batch(batch)).await.is_err()
                {
                    break;
                }
            }
            Ok::<_, DataFusionError>(())
        };
        self.waiter.block_on(forward_batches).unwrap_or(Ok(()))?;
        if self.has_emitted {
            Err(create_fallback_error(ROWS_EMITTED))
        } else {
            Ok(())
        }
    }
}
