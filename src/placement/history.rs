//! The queries and subplans that a runtime has planned, and their measured times, by fingerprint.

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use datafusion_cuda_kernels::{CacheKey, DeviceId, Gpu};
use lru::LruCache;
use parking_lot::Mutex;

use super::fingerprint::compute_fingerprint;
use crate::exec::{ExecutionPolicy, GpuExec};
use crate::options::GpuOptions;
use crate::plan_util::PlanRef;

/// The capacity for queries, and for subplans. An evicted one runs on the CPU again a few times.
const MAX_FINGERPRINT_COUNT: NonZeroUsize = NonZeroUsize::new(1 << 14).unwrap();
/// A subplan that was slower on the GPU, or failed there, is retried after this many CPU executions.
const CPU_EXECUTIONS_PER_RETRY: usize = 32;

pub(super) type SharedTimings = Arc<Mutex<Timings>>;

pub(super) struct History {
    /// The values are [`HistoryLookup::is_translated`].
    queries: Mutex<LruCache<u64, Arc<AtomicBool>>>,
    subplans: Mutex<LruCache<u64, SharedTimings>>,
}

pub(super) struct HistoryLookup {
    /// Whether the query was not in the history.
    pub is_new: bool,
    /// Set once the query has been translated, which caches its patterns and time zones.
    pub is_translated: Arc<AtomicBool>,
}

impl Default for History {
    fn default() -> Self {
        Self {
            queries: Mutex::new(LruCache::new(MAX_FINGERPRINT_COUNT)),
            subplans: Mutex::new(LruCache::new(MAX_FINGERPRINT_COUNT)),
        }
    }
}

impl History {
    /// Looks up the query `plan`. Adds it if it is new and `should_insert`.
    pub fn look_up_query(
        &self,
        plan: &PlanRef,
        options: &GpuOptions,
        should_insert: bool,
    ) -> HistoryLookup {
        let fingerprint = compute_fingerprint(plan, options);
        let mut queries = self.queries.lock();
        let existing_flag = queries.get(&fingerprint).cloned();
        let lookup = HistoryLookup {
            is_new: existing_flag.is_none(),
            is_translated: existing_flag.unwrap_or_default(),
        };
        if lookup.is_new && should_insert {
            queries.put(fingerprint, lookup.is_translated.clone());
        }
        lookup
    }

    /// Returns the timings of `cpu_plan`, which are empty if it is new.
    pub fn get_timings(&self, cpu_plan: &PlanRef, options: &GpuOptions) -> SharedTimings {
        let fingerprint = compute_fingerprint(cpu_plan, options);
        self.subplans
            .lock()
            .get_or_insert(fingerprint, Arc::default)
            .clone()
    }
}

#[derive(Debug, Clone, Default)]
pub(super) struct Timings {
    pub cpu_time: Option<Duration>,
    /// The time with all kernels compiled and `resident_columns` on the device.
    gpu_time: Option<Duration>,
    resident_columns: Vec<CacheKey>,
    pub has_failed: bool,
    pub is_warming_up: bool,
    /// The number of CPU executions since the last GPU execution.
    cpu_execution_count: usize,
}

/// Adopts a lower `sample` immediately and a higher one gradually, since noise only adds time.
fn update_estimate(estimate: &mut Option<Duration>, sample: Duration) {
    let lower_estimate = estimate.filter(|estimate| *estimate < sample);
    *estimate = Some(lower_estimate.map_or(sample, |estimate| (3 * estimate + sample) / 4));
}

impl Timings {
    /// Returns the GPU time, if the columns that it was measured with are still resident on `gpu`.
    pub fn get_warm_gpu_time(&self, gpu: &Gpu) -> Option<Duration> {
        self.gpu_time.filter(|_| {
            self.resident_columns
                .iter()
                .all(|column| gpu.is_resident(column))
        })
    }

    pub fn needs_warm_up(&self, is_warm: bool) -> bool {
        !self.is_warming_up
            && (!is_warm && !self.has_failed
                || self.cpu_execution_count >= CPU_EXECUTIONS_PER_RETRY)
    }

    pub fn record_cpu_execution(&mut self, elapsed: Duration) {
        update_estimate(&mut self.cpu_time, elapsed);
        self.cpu_execution_count += 1;
    }

    pub fn record_gpu_failure(&mut self) {
        (self.has_failed, self.gpu_time, self.cpu_execution_count) = (true, None, 0);
    }

    pub fn record_gpu_execution(
        &mut self,
        elapsed: Duration,
        subplan: &GpuExec,
        device: &DeviceId,
    ) {
        let report = subplan.operator_metrics().to_report();
        self.cpu_execution_count = 0;
        // A non-blocking execution falls back to avoid a compilation, and only needs a new warm-up.
        self.has_failed = report.redos > 0 && subplan.policy() != ExecutionPolicy::NonBlocking;
        if report.redos > 0 {
            self.gpu_time = None;
            return;
        }
        let Some(Ok(gpu)) = Gpu::get_if_open(device) else {
            return;
        };
        let requested_columns = subplan.operator_metrics().requested_columns.lock();
        let resident_columns: Vec<_> = requested_columns
            .iter()
            .filter(|column| gpu.is_resident(column))
            .copied()
            .collect();
        let has_loaded_columns = report.upload_bytes > 1 << 20
            && !requested_columns.is_empty()
            && resident_columns.len() == requested_columns.len();
        let load_time = if has_loaded_columns {
            report.upload_time
        } else {
            Duration::ZERO
        };
        update_estimate(
            &mut self.gpu_time,
            elapsed.saturating_sub(report.compile_time + load_time),
        );
        self.resident_columns = resident_columns;
    }
}
