//! The fixture of a scenario: a baseline and a GPU session over the same tables, and the device.

use std::sync::Arc;
use std::time::Duration;

use datafusion::execution::SessionStateBuilder;
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::prelude::SessionContext;
use datafusion_cuda::internal::Gpu;
use datafusion_cuda::{GpuReport, open_gpu};

use crate::harness::{TestResult, ensure, truncate_string};
use crate::oracle::{Verdict, compare_result_sets};
use crate::placement::check_placement;
use crate::result_set::ResultSet;
use crate::session;

const CREATE_TABLE_STATEMENTS: [&str; 2] = [
    "CREATE TABLE facts AS SELECT i AS id, i % 100 AS k, nullif(i * 37 % 1009, 5) AS v,
        'item ' || CAST(i % 997 AS VARCHAR) AS s FROM generate_series(1, 20011) AS t(i)",
    "CREATE TABLE dims AS SELECT i * 2 AS k, 'group ' || CAST(i % 7 AS VARCHAR) AS name
        FROM generate_series(0, 40) AS t(i)",
];

/// Queries over the fixture's tables. Together they cover filters, joins, aggregates and sorts.
pub const FILTER: &str = "SELECT id + v, s FROM facts WHERE s ~ '7\\d$' AND k < 50";
pub const SEMI_JOIN: &str = "SELECT sum(v) FROM facts WHERE k IN (SELECT k FROM dims)";
pub const JOIN_GROUP_SORT: &str = "SELECT name, count(*), max(s), sum(v) AS total
    FROM facts JOIN dims USING (k) GROUP BY name ORDER BY total, name";
pub const WORKLOAD: [&str; 3] = [FILTER, SEMI_JOIN, JOIN_GROUP_SORT];

pub struct Fixture {
    pub baseline: SessionContext,
    /// Has `gpu.mode = force` and `gpu.cache = true`.
    pub gpu_session: SessionContext,
    pub gpu: Arc<Gpu>,
    pub device: String,
}

impl Fixture {
    pub async fn new(device: &str) -> TestResult<Self> {
        let baseline = session::create_baseline(4);
        for table in CREATE_TABLE_STATEMENTS {
            baseline.sql(table).await?;
        }
        let gpu_session = session::create_gpu_session(baseline.state(), device, true)?;
        Ok(Self {
            gpu: open_gpu(gpu_session.state().config_options())?,
            baseline,
            gpu_session,
            device: device.to_string(),
        })
    }

    fn with_baseline(&self, baseline: SessionContext) -> TestResult<Self> {
        Ok(Self {
            gpu_session: session::create_gpu_session(baseline.state(), &self.device, true)?,
            baseline,
            gpu: Arc::clone(&self.gpu),
            device: self.device.clone(),
        })
    }

    /// Creates a fixture with a new GPU session over the same tables.
    pub fn clone_with_new_session(&self) -> TestResult<Self> {
        self.with_baseline(self.baseline.clone())
    }

    /// Creates new sessions over the same tables, with the runtime environment `runtime`.
    pub fn with_runtime(&self, runtime: RuntimeEnvBuilder) -> TestResult<Self> {
        let state = SessionStateBuilder::new_from_existing(self.baseline.state());
        let state = state.with_runtime_env(runtime.build_arc()?).build();
        self.with_baseline(SessionContext::new_with_state(state))
    }

    /// Creates sessions on the same device, with their own tables, stores and DataFusion caches.
    pub fn create_isolated_session(&self) -> TestResult<Self> {
        self.with_baseline(session::create_baseline(4))
    }

    /// Sets `key` to `value` in the GPU session, with a `SET` statement.
    pub async fn set_option(&self, key: &str, value: &str) -> TestResult {
        self.execute_sql(&format!("SET {key} = '{value}'")).await
    }

    pub async fn execute_sql(&self, sql: &str) -> TestResult {
        self.query_lines(sql).await.map(drop)
    }

    pub async fn query_lines(&self, sql: &str) -> TestResult<Vec<String>> {
        Ok(ResultSet::from_sql(&self.gpu_session, sql)
            .await?
            .format_lines())
    }

    pub async fn expect_error(&self, sql: &str) -> TestResult<String> {
        match self.query_lines(sql).await {
            Ok(_) => Err(format!("expected an error from {sql}").into()),
            Err(error) => Ok(error.to_string()),
        }
    }

    /// Checks that `result_set` matches the baseline's result of `sql`.
    pub async fn assert_result_matches_baseline(
        &self,
        sql: &str,
        result_set: &ResultSet,
    ) -> TestResult {
        let (state, query) = self.baseline.sql(sql).await?.into_parts();
        let baseline = ResultSet::from_logical_plan(&state, &query).await?;
        let message = match compare_result_sets(&state, &query, &baseline, result_set).await {
            Ok(Verdict::Equal | Verdict::ValidTieBreak) => return Ok(()),
            Ok(Verdict::Nondeterministic(reason)) => {
                format!("differs from the baseline because of {reason}")
            }
            Err(error) => error.to_string(),
        };
        Err(format!(
            "{}\n{message}\n{}",
            truncate_string(sql, 500),
            result_set.format_plan()
        )
        .into())
    }

    /// Checks the result of `sql`, regardless of its placement.
    pub async fn assert_matches_baseline(&self, sql: &str) -> TestResult<GpuReport> {
        let result_set = ResultSet::from_sql(&self.gpu_session, sql).await;
        let result_set =
            result_set.map_err(|error| format!("{}\n{error}", truncate_string(sql, 500)))?;
        self.assert_result_matches_baseline(sql, &result_set)
            .await?;
        Ok(result_set.get_gpu_report())
    }

    /// Checks the result of `sql`, and that it ran entirely on the GPU.
    pub async fn assert_matches_on_gpu(&self, sql: &str) -> TestResult<GpuReport> {
        let report = self.assert_matches_baseline(sql).await?;
        check_placement(&report, &[])
            .map_err(|error| format!("{}\n{error}", truncate_string(sql, 500)))?;
        Ok(report)
    }

    /// Checks that `sql` runs entirely on the GPU and returns the lines `expected`, in order.
    pub async fn assert_gpu_result(&self, sql: &str, expected: &[&str]) -> TestResult<GpuReport> {
        let result = ResultSet::from_sql(&self.gpu_session, sql).await;
        let result = result.map_err(|error| format!("{sql}\n{error}"))?;
        let (actual, report) = (result.format_lines(), result.get_gpu_report());
        ensure!(
            actual == expected,
            "{sql}\nexpected {expected:?}, got {actual:?}"
        );
        check_placement(&report, &[]).map_err(|error| format!("{sql}\n{error}"))?;
        Ok(report)
    }

    /// Repeats `sql` until it scans a resident column. A file that was just written is not cached.
    pub async fn wait_until_resident(&self, sql: &str) -> TestResult {
        const MAX_RUN_COUNT: usize = 200;
        for _ in 0..MAX_RUN_COUNT {
            let result = ResultSet::from_sql(&self.gpu_session, sql).await?;
            if result.get_gpu_report().resident_bytes > 0 {
                return Ok(());
            }
            tokio::time::sleep(Duration::from_millis(25)).await;
        }
        Err(format!("nothing was resident after {MAX_RUN_COUNT} runs of {sql}").into())
    }

    /// Checks the result of `sql` twice, and that the second run read resident columns.
    pub async fn assert_matches_when_resident(&self, sql: &str) -> TestResult<GpuReport> {
        if self.assert_matches_on_gpu(sql).await?.resident_bytes == 0 {
            self.wait_until_resident(sql).await?;
        }
        let report = self.assert_matches_on_gpu(sql).await?;
        ensure!(report.resident_bytes > 0, "nothing was resident for {sql}");
        Ok(report)
    }

    /// Checks that no device memory is allocated once the cache is cleared.
    pub async fn assert_no_leak(&self) -> TestResult {
        let is_memory_free = || {
            self.gpu.clear_cache();
            self.gpu.get_used_memory() == 0
        };
        ensure!(
            wait_until(is_memory_free).await,
            "{} bytes of device memory leaked",
            self.gpu.get_used_memory()
        );
        Ok(())
    }

    /// Checks that another query succeeds and, if `is_exclusive`, that no device memory leaked.
    pub async fn check_postconditions(&self, is_exclusive: bool) -> TestResult {
        if is_exclusive {
            self.assert_no_leak().await?;
        }
        let next_fixture = self.clone_with_new_session()?;
        next_fixture
            .assert_matches_baseline("SELECT k + 1 FROM dims")
            .await
            .map(drop)
    }
}

/// Polls `condition` for at least 20 s, and returns whether it became true. For cleanup that other
/// threads complete after a query has ended.
pub async fn wait_until(mut condition: impl FnMut() -> bool) -> bool {
    for _ in 0..2000 {
        if condition() {
            return true;
        }
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    false
}

/// Returns SQL that creates `table` with one `column` of incompressible 64-bit values.
pub fn format_incompressible_table(table: &str, column: &str, row_count: usize) -> String {
    format!(
        "CREATE TABLE {table} AS SELECT value * 6364136223846793005 AS {column}
            FROM generate_series(1, {row_count})"
    )
}
