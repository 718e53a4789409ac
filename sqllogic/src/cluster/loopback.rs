//! Worker processes on loopback, and coordinators for them.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use datafusion::execution::SessionState;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::prelude::SessionContext;
use datafusion_cuda::distributed::datafusion_distributed::DistributedExec;
use datafusion_cuda::distributed::{ClusterExt, ConnectionOptions, Url};
use datafusion_cuda::nodes;

use super::process::{self, WorkerProcess};
use crate::harness::TestResult;
use crate::session;

/// Its workers are killed when it is dropped.
pub struct LoopbackCluster {
    pub(super) workers: Vec<WorkerProcess>,
    /// Random, so that other users of the machine cannot use the workers.
    pub(super) token: String,
    shell: PathBuf,
}

impl LoopbackCluster {
    /// Starts `worker_count` workers on `device`, with the shell that is beside this program.
    pub fn start_workers(device: &str, worker_count: usize) -> TestResult<Self> {
        Self::start_on_devices(&process::find_shell()?, vec![Some(device); worker_count])
    }

    /// Starts a worker for each of `devices`. One whose device is `None` sees no GPU.
    pub(super) fn start_on_devices(shell: &Path, devices: Vec<Option<&str>>) -> TestResult<Self> {
        let token = generate_token();
        let start_worker =
            |device| WorkerProcess::start_worker(shell, "127.0.0.1:0", device, &token);
        let workers = devices
            .into_iter()
            .map(start_worker)
            .collect::<TestResult<_>>()?;
        Ok(Self {
            workers,
            token,
            shell: shell.into(),
        })
    }

    /// Starts the killed worker at `index` again, at the same address.
    pub(super) fn restart_worker(&mut self, index: usize, device: &str) -> TestResult {
        let address = &self.workers[index].address;
        self.workers[index] =
            WorkerProcess::start_worker(&self.shell, address, Some(device), &self.token)?;
        Ok(())
    }

    /// A session with the tables and settings of `baseline`, which distributes even the smallest
    /// Parquet scan over all workers, and forces their stages onto the GPU.
    pub fn create_coordinator(&self, baseline: SessionState) -> TestResult<SessionContext> {
        let urls = self
            .workers
            .iter()
            .map(WorkerProcess::get_url)
            .collect::<TestResult<_>>()?;
        create_coordinator(
            baseline,
            urls,
            ConnectionOptions::default().with_token(&self.token)?,
        )
    }
}

pub(super) fn generate_token() -> String {
    format!("{:032x}", rand::random::<u128>())
}

pub(super) fn create_coordinator(
    baseline: SessionState,
    urls: Vec<Url>,
    options: ConnectionOptions,
) -> TestResult<SessionContext> {
    let coordinator = SessionContext::from(baseline).with_gpu_workers_and_options(urls, options);
    session::set_option(&coordinator, "gpu.mode", "force")?;
    // Each worker has its own device, so this setting must not be sent to it.
    session::set_option(&coordinator, "gpu.device", "9999")?;
    session::set_option(
        &coordinator,
        "distributed.file_scan_config_bytes_per_partition",
        1,
    )?;
    session::set_option(
        &coordinator,
        "datafusion.optimizer.repartition_file_min_size",
        1,
    )?;
    Ok(coordinator)
}

/// Whether `plan` has stages on workers, rather than running wholly in the coordinator.
pub fn is_distributed(plan: &Arc<dyn ExecutionPlan>) -> bool {
    nodes(plan).any(|node| node.is::<DistributedExec>())
}
