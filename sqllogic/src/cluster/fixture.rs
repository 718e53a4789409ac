//! TPC-H files, three workers, and a coordinator beside a baseline session.

use std::path::PathBuf;
use std::sync::Arc;

use datafusion::prelude::SessionContext;
use tempfile::TempDir;

use super::loopback::LoopbackCluster;
use super::metrics::WorkerMetrics;
use crate::harness::{TestResult, ensure};
use crate::oracle::compare_result_sets;
use crate::result_set::ResultSet;
use crate::session;

pub const WORKER_COUNT: usize = 3;
const PARTITION_COUNT: usize = 2;

/// The files and programs that all checks use.
pub struct Dataset {
    pub shell: PathBuf,
    pub device: String,
    /// The name and SQL of each TPC-H query.
    pub queries: Vec<(String, String)>,
    tables: Vec<String>,
    pub directory: TempDir,
}

impl Dataset {
    /// Each table is one file, so that workers must split it by row groups.
    pub async fn generate_tpch(shell: PathBuf, device: &str, scale: f64) -> TestResult<Self> {
        let (context, directory) = (session::create_baseline(PARTITION_COUNT), TempDir::new()?);
        let queries = datafusion_cuda_bench::register_tpch_tables(&context, scale)?;
        let tables = context.state().schema_for_ref("lineitem")?.table_names();
        let dataset = Self {
            shell,
            device: device.into(),
            queries,
            tables,
            directory,
        };
        for table in &dataset.tables {
            let row_count = context.table(table).await?.count().await?;
            let (path, row_group_size) = (
                dataset.get_path(table),
                row_count.div_ceil(4 * WORKER_COUNT),
            );
            let options = format!("compression snappy, max_row_group_size {row_group_size}");
            let copy = format!("COPY {table} TO '{path}' OPTIONS ({options})");
            ResultSet::from_sql(&context, &copy).await?;
        }
        Ok(dataset)
    }

    pub fn get_path(&self, table: &str) -> String {
        format!("{}/{table}.parquet", self.directory.path().display())
    }

    /// A session without the plugin, which has the tables.
    pub async fn create_baseline(&self) -> TestResult<SessionContext> {
        let baseline = session::create_baseline(PARTITION_COUNT);
        for table in &self.tables {
            (baseline.register_parquet(table, self.get_path(table), Default::default())).await?;
        }
        Ok(baseline)
    }
}

/// Two sessions that share a catalog and object stores.
pub struct Sessions {
    pub baseline: SessionContext,
    pub coordinator: SessionContext,
}

impl Sessions {
    /// Changes a setting of the coordinator only.
    pub fn set_option(&self, key: &str, value: &str) -> TestResult {
        Ok(session::set_option(&self.coordinator, key, value)?)
    }

    /// Runs the statements in `script`, which are separated by semicolons, in the coordinator.
    pub async fn run_script(&self, script: &str) -> TestResult {
        for sql in script.split(';') {
            ResultSet::from_sql(&self.coordinator, sql).await?;
        }
        Ok(())
    }

    /// Checks the cluster's result against the baseline's, and returns the workers' metrics.
    pub async fn verify_query(&self, sql: &str) -> TestResult<WorkerMetrics> {
        let (state, query) = self.baseline.sql(sql).await?.into_parts();
        let expected = ResultSet::from_logical_plan(&state, &query).await?;
        let frame = self.coordinator.sql(sql).await?;
        let plan = frame.create_physical_plan().await?;
        let actual =
            ResultSet::from_physical_plan(&self.coordinator.state(), Arc::clone(&plan)).await;
        let actual = actual.map_err(|error| format!("{sql}\n{error}"))?;
        let comparison = compare_result_sets(&state, &query, &expected, &actual).await;
        comparison.map_err(|error| format!("{sql}\n{error}\n{}", actual.format_plan()))?;
        WorkerMetrics::collect_from_plan(plan).await
    }

    /// As [`Self::verify_query`], and checks whether the query ran on workers.
    pub async fn verify_placement(&self, sql: &str, is_distributed: bool) -> TestResult {
        let metrics = self.verify_query(sql).await?;
        ensure!(
            metrics.is_distributed() == is_distributed,
            "{sql}\nexpected is_distributed={is_distributed}, but the workers reported {metrics:?}"
        );
        Ok(())
    }

    /// Checks that `sql` fails in the coordinator, and returns the error, which contains `expected`.
    pub async fn expect_error(&self, sql: &str, expected: &str) -> TestResult<String> {
        let error = ResultSet::from_sql(&self.coordinator, sql).await.err();
        let error = error.ok_or_else(|| format!("{sql}\nexpected the error: {expected}"))?;
        let error = error.to_string();
        ensure!(
            error.contains(expected),
            "{sql}\nexpected: {expected}\nactual: {error}"
        );
        Ok(error)
    }
}

/// Starts [`WORKER_COUNT`] workers, of which the first `gpu_count` have the device.
pub async fn start_cluster(
    dataset: &Dataset,
    gpu_count: usize,
) -> TestResult<(LoopbackCluster, Sessions)> {
    let devices = (0..WORKER_COUNT).map(|index| (index < gpu_count).then_some(&*dataset.device));
    let cluster = LoopbackCluster::start_on_devices(&dataset.shell, devices.collect())?;
    let baseline = dataset.create_baseline().await?;
    let coordinator = cluster.create_coordinator(baseline.state())?;
    let sessions = Sessions {
        baseline,
        coordinator,
    };
    // Lower thresholds give small tables the plans of large ones.
    sessions.set_option("distributed.file_scan_config_bytes_per_partition", "16384")?;
    sessions.set_option("datafusion.optimizer.repartition_file_min_size", "16384")?;
    sessions.set_option(
        "datafusion.optimizer.hash_join_single_partition_threshold",
        "65536",
    )?;
    Ok((cluster, sessions))
}
