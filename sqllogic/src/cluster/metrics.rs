//! The counters that workers report for a query.

use std::collections::BTreeMap;
use std::sync::Arc;

use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::metrics::MetricValue;
use datafusion_cuda::distributed::datafusion_distributed::{
    DISTRIBUTED_DATAFUSION_TASK_ID_LABEL as TASK_LABEL, DistributedMetricsFormat,
    NetworkBoundaryExt, rewrite_distributed_plan_with_metrics,
};

use crate::harness::TestResult;

/// The sum of each counter over all stages, by name and then by task. Task N runs on worker N.
#[derive(Debug, Default)]
pub struct WorkerMetrics {
    sums: BTreeMap<String, BTreeMap<usize, usize>>,
    worker_count: usize,
}

impl WorkerMetrics {
    /// Waits for the metrics of `plan`, which has been run.
    pub async fn collect_from_plan(plan: Arc<dyn ExecutionPlan>) -> TestResult<Self> {
        let plan = rewrite_distributed_plan_with_metrics(plan, DistributedMetricsFormat::PerTask);
        let mut metrics = Self::default();
        metrics.add_node(&plan.await?, false)?;
        Ok(metrics)
    }

    /// The counter `name` on each worker that had a task.
    pub fn get_worker_counts(&self, name: &str) -> Vec<usize> {
        let get_sum = |worker| self.sums.get(name)?.get(&worker).copied();
        (0..self.worker_count)
            .map(|worker| get_sum(worker).unwrap_or(0))
            .collect()
    }

    /// Whether `worker_count` workers had a task, and the counter `name` is nonzero on each.
    pub(super) fn is_nonzero_on(&self, worker_count: usize, name: &str) -> bool {
        self.worker_count == worker_count && !self.get_worker_counts(name).contains(&0)
    }

    pub(super) fn list_gpu_operators(&self) -> impl Iterator<Item = &String> {
        self.sums.keys().filter(|name| name.starts_with("Gpu"))
    }

    pub(super) fn is_distributed(&self) -> bool {
        self.worker_count > 0
    }

    fn add_node(&mut self, node: &Arc<dyn ExecutionPlan>, is_remote: bool) -> TestResult {
        for metric in node.metrics().iter().flat_map(|set| set.iter()) {
            let task = metric
                .labels()
                .iter()
                .find(|label| label.name() == TASK_LABEL);
            let value = metric.value();
            let is_count = matches!(
                value,
                MetricValue::Count { .. } | MetricValue::OutputRows(_)
            );
            if let Some(task) = task.filter(|_| is_remote && is_count) {
                let worker: usize = task.value().parse()?;
                let sums = self.sums.entry(value.name().into()).or_default();
                *sums.entry(worker).or_default() += value.as_usize();
                self.worker_count = self.worker_count.max(worker + 1);
            }
        }
        let is_remote = is_remote || node.is_network_boundary();
        (node.children().into_iter()).try_for_each(|child| self.add_node(child, is_remote))
    }
}
