//! The metrics of GPU subplans, for `EXPLAIN ANALYZE` and [`GpuReport`].

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use datafusion::physical_plan::metrics::{ExecutionPlanMetricsSet, MetricBuilder, MetricsSet};
use datafusion_cuda_kernels::{CacheKey, ExecutionStats};
use parking_lot::Mutex;

/// The GPU metrics of a whole plan. Read it after executing the plan.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct GpuReport {
    /// The names of the GPU operators.
    pub gpu_operators: Vec<String>,
    /// The names of the operators that run fully or partly on the CPU, except scans and exchanges.
    pub cpu_operators: Vec<String>,
    /// The number of runtime fallbacks from the GPU to the CPU.
    pub redos: usize,
    /// The number of Parquet columns, of a row group or of a whole scan, decoded on the host.
    pub host_decoded_columns: usize,
    /// The number of kernel launches.
    pub kernels_launched: usize,
    /// The number of kernels that were in neither the memory cache nor the disk cache.
    pub kernels_compiled: usize,
    /// The number of bytes copied from the host to the device.
    pub upload_bytes: usize,
    /// The size of the uploaded data in Arrow's layout. For Parquet columns that the device
    /// decodes, the size of their pages.
    pub input_bytes: usize,
    /// The number of bytes copied from the device to the host.
    pub download_bytes: usize,
    /// The size of the resident columns that were scanned.
    pub resident_bytes: usize,
    /// The time during which at least one upload was in progress, including its file reads and
    /// decompression on the host.
    pub upload_time: Duration,
    /// The time that the query waited for kernels to compile or load.
    pub compile_time: Duration,
    /// The kernels' execution time under `EXPLAIN ANALYZE`; otherwise only the time to enqueue them.
    pub kernel_time: Duration,
    /// The time during which at least one download was in progress.
    pub download_time: Duration,
}

/// Measures the wall-clock time during which at least one thread is in a timed operation.
#[derive(Debug, Default)]
pub(crate) struct ConcurrentTimer(Mutex<TimerState>);

#[derive(Debug, Default)]
struct TimerState {
    active_thread_count: usize,
    /// The time of the last update, if a thread was active after it.
    interval_start: Option<Instant>,
    total_time: Duration,
}

impl ConcurrentTimer {
    pub fn time_operation<T>(&self, operation: impl FnOnce() -> T) -> T {
        self.update_state(|state| state.active_thread_count += 1);
        let result = operation();
        self.update_state(|state| state.active_thread_count -= 1);
        result
    }

    fn update_state(&self, apply_update: impl FnOnce(&mut TimerState)) {
        let (mut state, now) = (self.0.lock(), Instant::now());
        let elapsed = state
            .interval_start
            .map_or(Duration::ZERO, |start| now - start);
        state.total_time += elapsed;
        apply_update(&mut state);
        state.interval_start = (state.active_thread_count > 0).then_some(now);
    }

    fn get_total_time(&self) -> Duration {
        self.0.lock().total_time
    }
}

/// The metrics of one GPU operator. Only the root of a subplan records more than `output_row_count`.
#[derive(Debug, Default)]
pub(crate) struct OperatorMetrics {
    pub output_row_count: Arc<AtomicUsize>,
    pub execution_count: AtomicUsize,
    pub fallback_count: AtomicUsize,
    pub host_decoded_column_count: AtomicUsize,
    pub device_metrics: Arc<ExecutionStats>,
    pub upload_timer: ConcurrentTimer,
    pub download_timer: ConcurrentTimer,
    /// The keys of the columns that were requested from the column cache.
    pub requested_columns: Mutex<Vec<CacheKey>>,
}

impl OperatorMetrics {
    pub fn add_to_report(&self, report: &mut GpuReport) {
        let device = &self.device_metrics;
        report.redos += self.fallback_count.load(Relaxed);
        report.host_decoded_columns += self.host_decoded_column_count.load(Relaxed);
        report.kernels_launched += device.kernels_launched.load(Relaxed);
        report.kernels_compiled += device.kernels_compiled.load(Relaxed);
        report.upload_bytes += device.upload_bytes.load(Relaxed);
        report.input_bytes += device.input_bytes.load(Relaxed);
        report.download_bytes += device.download_bytes.load(Relaxed);
        report.resident_bytes += device.resident_bytes.load(Relaxed);
        report.upload_time += self.upload_timer.get_total_time();
        report.compile_time += Duration::from_nanos(device.compile_time.load(Relaxed));
        report.kernel_time += Duration::from_nanos(device.kernel_time.load(Relaxed));
        report.download_time += self.download_timer.get_total_time();
    }

    pub fn to_report(&self) -> GpuReport {
        let mut report = GpuReport::default();
        self.add_to_report(&mut report);
        report
    }

    /// An operator below the root of a subplan has a row count only if `is_profiled`.
    pub fn to_metrics_set(&self, is_profiled: bool) -> MetricsSet {
        let metrics = ExecutionPlanMetricsSet::new();
        let is_root = self.execution_count.load(Relaxed) > 0;
        let create_builder = || MetricBuilder::new(&metrics);
        if is_root || is_profiled {
            create_builder()
                .output_rows(0)
                .add(self.output_row_count.load(Relaxed));
        }
        if is_root {
            let report = self.to_report();
            for (name, count) in [
                ("redos", report.redos),
                ("host_decoded_columns", report.host_decoded_columns),
                ("kernels_launched", report.kernels_launched),
                ("kernels_compiled", report.kernels_compiled),
                ("upload_bytes", report.upload_bytes),
                ("input_bytes", report.input_bytes),
                ("download_bytes", report.download_bytes),
                ("resident_bytes", report.resident_bytes),
            ] {
                create_builder().global_counter(name).add(count);
            }
            for (name, time) in [
                ("upload_time", report.upload_time),
                ("compile_time", report.compile_time),
                ("kernel_time", report.kernel_time),
                ("download_time", report.download_time),
            ] {
                create_builder().subset_time(name, 0).add_duration(time);
            }
        }
        metrics.clone_inner()
    }
}
