//! Checks of state that a worker keeps over time.

use std::fs::{self, File};
use std::sync::Arc;
use std::time::Duration;

use datafusion::execution::SessionStateBuilder;
use datafusion::physical_plan::execute_stream;
use datafusion_cuda::GpuOptions;
use datafusion_cuda::distributed::datafusion_distributed::{Worker, WorkerQueryContext};
use datafusion_cuda::distributed::{ConnectionOptions, WorkerServer, worker_session};
use futures::TryStreamExt;
use tokio::sync::watch;
use tokio::time::timeout;

use super::fixture::{Dataset, Sessions, WORKER_COUNT, start_cluster};
use super::in_process::InProcessCluster;
use super::loopback::{generate_token, is_distributed};
use crate::harness::{TestResult, ensure};

/// The ten-minute task expiry cannot be shortened, so this counts the refreshes that reset it.
pub async fn waiting_tasks_are_refreshed(dataset: Arc<Dataset>) -> TestResult {
    const MIN_REFRESH_COUNT: usize = 20;
    const REFRESH_INTERVAL: Duration = Duration::from_millis(10);
    let options = ConnectionOptions::default().with_token(&generate_token())?;
    let (sender, mut refresh_count) = watch::channel(0);
    let mut cluster = InProcessCluster::default();
    for _ in 0..2 {
        let sender = sender.clone();
        let worker = Worker::from_session_builder(move |query: WorkerQueryContext| {
            if query.headers.contains_key("x-datafusion-cuda-refresh") {
                sender.send_modify(|count| *count += 1);
            }
            let builder = worker_session(query, &GpuOptions::default());
            std::future::ready(builder.map(SessionStateBuilder::build))
        });
        let server = WorkerServer::try_new(worker, options.clone())?
            .with_task_refresh_interval(REFRESH_INTERVAL);
        cluster.add_server("http", server).await?;
    }
    let sessions = cluster.create_sessions(&dataset, options).await?;
    sessions.set_option("datafusion.execution.batch_size", "1000")?;

    // The result has more batches than the coordinator buffers, so the query waits for its reader.
    let frame = sessions
        .coordinator
        .sql("SELECT l_orderkey FROM lineitem")
        .await?;
    let plan = frame.create_physical_plan().await?;
    ensure!(is_distributed(&plan), "the query runs without the workers");
    let batches = execute_stream(plan, sessions.coordinator.task_ctx())?;
    refresh_count
        .wait_for(|count| *count >= MIN_REFRESH_COUNT)
        .await?;
    let row_count = batches
        .try_fold(0, async |sum, batch| Ok(sum + batch.num_rows()))
        .await?;
    let expected = sessions.baseline.table("lineitem").await?.count().await?;
    ensure!(
        row_count == expected,
        "read {row_count} rows, expected {expected}"
    );

    // Refreshes that outlived their query would keep this loop running.
    while timeout(50 * REFRESH_INTERVAL, refresh_count.changed())
        .await
        .is_ok()
    {}
    Ok(())
}

pub async fn replaced_file_is_read_again(dataset: Arc<Dataset>) -> TestResult {
    let (cluster, sessions) = start_cluster(&dataset, WORKER_COUNT).await?;
    let [path, replacement] = ["replaced", "replacement"].map(|name| dataset.get_path(name));
    for (path, start) in [(&path, 1_000_000), (&replacement, 2_000_000)] {
        let copy = format!(
            "COPY (SELECT value + {start} AS k FROM range(12000)) TO '{path}' OPTIONS \
            (compression uncompressed, dictionary_enabled false, max_row_group_size 1000)"
        );
        sessions.run_script(&copy).await?;
    }
    let metadata = fs::metadata(&path)?;
    ensure!(
        metadata.len() == fs::metadata(&replacement)?.len(),
        "the sizes differ"
    );
    // A file that has just been written is not cached.
    tokio::time::sleep(Duration::from_secs(2)).await;

    for is_replaced in [false, true] {
        if is_replaced {
            fs::write(&path, fs::read(&replacement)?)?;
            File::options()
                .write(true)
                .open(&path)?
                .set_modified(metadata.modified()?)?;
        }
        for mode in ["force", "off"] {
            // New sessions, since DataFusion's own caches do not notice the replacement.
            let baseline = dataset.create_baseline().await?;
            baseline
                .register_parquet("t", &path, Default::default())
                .await?;
            let coordinator = cluster.create_coordinator(baseline.state())?;
            let sessions = Sessions {
                baseline,
                coordinator,
            };
            sessions.set_option("gpu.mode", mode)?;
            // A stale footer would prune most row groups of the replacement.
            sessions
                .verify_placement(
                    "SELECT sum(k) FROM t WHERE k > 1500000 OR k < 1000100",
                    true,
                )
                .await?;
            let metrics = sessions
                .verify_query("SELECT sum(k % 7), max(k + 1) FROM t")
                .await?;
            let has_run_on_gpu = metrics.is_nonzero_on(WORKER_COUNT, "kernels_launched");
            ensure!(
                has_run_on_gpu == (mode == "force"),
                "the workers reported {metrics:?}"
            );
        }
    }
    Ok(())
}
