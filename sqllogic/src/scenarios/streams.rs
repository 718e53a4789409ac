//! A GPU subplan inside a running plan: cancellation, limits, re-execution and adjacent CPU nodes.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use datafusion::arrow::array::{Int64Array, RecordBatch};
use datafusion::arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::catalog::streaming::StreamingTable;
use datafusion::common::exec_err;
use datafusion::datasource::MemTable;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::execute_stream;
use datafusion::physical_plan::execution_plan::reset_plan_states;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::streaming::PartitionStream;
use datafusion::prelude::col;
use datafusion_cuda::GpuReport;
use futures::{StreamExt, stream};
use tempfile::TempDir;

use super::fixture::{FILTER, Fixture, WORKLOAD, wait_until};
use crate::harness::{TestResult, ensure};
use crate::result_set::ResultSet;

/// What a stream does after its batches.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum StreamEnd {
    End,
    Fail,
    Wait,
    /// Stays pending, and is declared unbounded to the planner.
    Unbounded,
}

/// Consecutive integers from zero in the column `x`, in batches of 1,000 rows.
#[derive(Debug)]
pub struct SequenceSource {
    schema: SchemaRef,
    batch_count: usize,
    ending: StreamEnd,
    /// The number of batches produced. Each live stream holds a reference.
    produced_batch_count: Arc<AtomicUsize>,
}

impl PartitionStream for SequenceSource {
    fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    fn execute(&self, _: Arc<TaskContext>) -> SendableRecordBatchStream {
        let (schema, produced_batch_count) = (
            Arc::clone(&self.schema),
            Arc::clone(&self.produced_batch_count),
        );
        let batches = stream::iter(0..self.batch_count).map(move |index| {
            produced_batch_count.fetch_add(1, Ordering::Relaxed);
            let first_value = index as i64 * 1000;
            let values = Arc::new(Int64Array::from_iter_values(
                first_value..first_value + 1000,
            ));
            Ok(RecordBatch::try_new(Arc::clone(&schema), vec![values])?)
        });
        let ending = match self.ending {
            StreamEnd::End => stream::empty().boxed(),
            StreamEnd::Fail => stream::iter([exec_err!("injected source error")]).boxed(),
            StreamEnd::Wait | StreamEnd::Unbounded => stream::pending().boxed(),
        };
        let schema = Arc::clone(&self.schema);
        Box::pin(RecordBatchStreamAdapter::new(schema, batches.chain(ending)))
    }
}

impl SequenceSource {
    async fn check_released(&self) -> TestResult {
        let is_released = wait_until(|| Arc::strong_count(&self.produced_batch_count) == 1).await;
        ensure!(is_released, "the source is still being read");
        Ok(())
    }
}

pub fn register_stream(
    fixture: &Fixture,
    name: &str,
    batch_count: usize,
    ending: StreamEnd,
) -> TestResult<Arc<SequenceSource>> {
    let schema = Arc::new(Schema::new(vec![Field::new("x", DataType::Int64, false)]));
    let source = Arc::new(SequenceSource {
        schema: Arc::clone(&schema),
        batch_count,
        ending,
        produced_batch_count: Arc::default(),
    });
    let table = StreamingTable::try_new(schema, vec![source.clone()])?;
    let table = Arc::new(table.with_infinite_table(ending == StreamEnd::Unbounded));
    fixture.baseline.register_table(name, table)?;
    Ok(source)
}

/// Starts a query that has a GPU operator.
async fn start_query(fixture: &Fixture, sql: &str) -> TestResult<SendableRecordBatchStream> {
    let plan = fixture
        .gpu_session
        .sql(sql)
        .await?
        .create_physical_plan()
        .await?;
    let is_on_gpu = !GpuReport::of(&plan).gpu_operators.is_empty();
    ensure!(is_on_gpu, "{sql} has no GPU operator");
    Ok(execute_stream(plan, fixture.gpu_session.task_ctx())?)
}

pub async fn dropped_mid_query(fixture: &Fixture) -> TestResult {
    let source = register_stream(fixture, "infinite", usize::MAX, StreamEnd::End)?;
    fixture.set_option("gpu.chunk_rows", "5000").await?;
    for sql in [
        "SELECT x + 1 FROM infinite WHERE x % 2 = 0",
        "SELECT a.id + b.id FROM facts a CROSS JOIN facts b",
        "SELECT id, s FROM facts ORDER BY s, id",
    ] {
        drop(start_query(fixture, sql).await?);
        let mut stream = start_query(fixture, sql).await?;
        stream.next().await.ok_or("the query produced no batch")??;
        drop(stream);
        source.check_released().await?;
        fixture.assert_no_leak().await?;
    }
    Ok(())
}

pub async fn dropped_while_waiting_for_input(fixture: &Fixture) -> TestResult {
    let source = register_stream(fixture, "stalled", 20, StreamEnd::Wait)?;
    fixture.set_option("gpu.chunk_rows", "5000").await?;
    let mut stream = start_query(fixture, "SELECT x % 9, sum(x) FROM stalled GROUP BY 1").await?;
    let pending_task = tokio::spawn(async move { stream.next().await });
    let is_drained = wait_until(|| source.produced_batch_count.load(Ordering::Relaxed) == 20).await;
    ensure!(is_drained, "the source was not read");
    // A query that waits for input must not block other queries.
    fixture.assert_matches_on_gpu(FILTER).await?;
    pending_task.abort();
    ensure!(
        pending_task.await.is_err(),
        "an aggregate ended before its input"
    );
    source.check_released().await
}

async fn assert_five_rows(fixture: &Fixture, sql: &str) -> TestResult<GpuReport> {
    let result_set = ResultSet::from_sql(&fixture.gpu_session, sql).await?;
    let lines = result_set.format_lines();
    ensure!(lines == ["3"; 5], "{sql} returned {lines:?}");
    Ok(result_set.get_gpu_report())
}

pub async fn limit_over_huge_input(fixture: &Fixture) -> TestResult {
    fixture.set_option("gpu.chunk_rows", "50000").await?;
    for sql in [
        "SELECT value % 7 FROM range(1000000000000000) WHERE value % 70 = 3 LIMIT 5",
        "SELECT a.k - b.k FROM facts a JOIN facts b ON a.k - b.k = 3 LIMIT 5",
    ] {
        let is_on_gpu = assert_five_rows(fixture, sql).await?.is_fully_on_gpu();
        ensure!(is_on_gpu, "{sql} ran on the CPU");
    }
    Ok(())
}

/// Rows must be emitted even if the input is unbounded or never fills a chunk.
pub async fn limit_over_unbounded_input(fixture: &Fixture) -> TestResult {
    fixture
        .set_option("datafusion.execution.target_partitions", "1")
        .await?;
    for (name, batch_count) in [("infinite", usize::MAX), ("stalled", 2)] {
        let source = register_stream(fixture, name, batch_count, StreamEnd::Unbounded)?;
        let sql = format!("SELECT x % 7 FROM {name} WHERE x % 70 = 3 LIMIT 5");
        assert_five_rows(fixture, &sql).await?;
        source.check_released().await?;
    }
    Ok(())
}

pub async fn limit_over_infinite_recursion(fixture: &Fixture) -> TestResult {
    let recursive_cte = "WITH RECURSIVE r AS (SELECT 1 AS n UNION ALL SELECT n + 1 FROM r)";
    let sql = format!("{recursive_cte} SELECT n * 2 FROM r WHERE n < 4 LIMIT 3");
    let result_set = ResultSet::from_sql(&fixture.gpu_session, &sql).await?;
    let (mut rows, report) = (result_set.format_lines(), result_set.get_gpu_report());
    rows.sort();
    ensure!(rows == ["2", "4", "6"], "{rows:?}");
    let is_limit_on_gpu = report
        .gpu_operators
        .iter()
        .any(|name| name == "GpuLimitExec");
    ensure!(
        is_limit_on_gpu && report.kernels_launched > 0 && report.redos == 0,
        "{report:?}"
    );
    Ok(())
}

pub async fn failing_child(fixture: &Fixture) -> TestResult {
    let source = register_stream(fixture, "failing", 12, StreamEnd::Fail)?;
    fixture.set_option("gpu.chunk_rows", "5000").await?;
    for sql in [
        "SELECT x + 1 FROM failing WHERE x % 2 = 0",
        "SELECT x % 9, sum(x) FROM failing GROUP BY 1",
        "SELECT id FROM facts WHERE id IN (SELECT x FROM failing)",
        "SELECT x FROM failing WHERE x IN (SELECT k FROM dims)",
    ] {
        let mut stream = start_query(fixture, sql).await?;
        let error = loop {
            if let Err(error) = stream
                .next()
                .await
                .ok_or("the stream ended without the source's error")?
            {
                break error.to_string();
            }
        };
        ensure!(
            error.contains("injected source error"),
            "{sql} failed with: {error}"
        );
        drop(stream);
        source.check_released().await?;
    }
    Ok(())
}

pub async fn plan_executed_twice(fixture: &Fixture) -> TestResult {
    // DataFusion can re-execute a plan only without dynamic filters, and after a reset.
    fixture
        .set_option(
            "datafusion.optimizer.enable_dynamic_filter_pushdown",
            "false",
        )
        .await?;
    let state = fixture.gpu_session.state();
    for sql in WORKLOAD {
        let mut plan = fixture
            .gpu_session
            .sql(sql)
            .await?
            .create_physical_plan()
            .await?;
        for _ in 0..2 {
            let result_set = ResultSet::from_physical_plan(&state, Arc::clone(&plan)).await?;
            ensure!(
                result_set.get_gpu_report().is_fully_on_gpu(),
                "{sql} ran on the CPU"
            );
            fixture
                .assert_result_matches_baseline(sql, &result_set)
                .await?;
            plan = reset_plan_states(plan)?;
        }
    }
    // Without an exchange or a join, it needs no reset.
    fixture
        .set_option("datafusion.execution.target_partitions", "1")
        .await?;
    let state = fixture.gpu_session.state();
    let plan = fixture
        .gpu_session
        .sql(FILTER)
        .await?
        .create_physical_plan()
        .await?;
    for _ in 0..2 {
        let result_set = ResultSet::from_physical_plan(&state, Arc::clone(&plan)).await?;
        fixture
            .assert_result_matches_baseline(FILTER, &result_set)
            .await?;
    }
    Ok(())
}

async fn assert_matches_with_cpu_operator(
    fixture: &Fixture,
    sql: &str,
    cpu_operator: &str,
) -> TestResult<String> {
    let result_set = ResultSet::from_sql(&fixture.gpu_session, sql).await?;
    fixture
        .assert_result_matches_baseline(sql, &result_set)
        .await?;
    let plan = result_set.format_plan();
    let is_cpu_operator = |line: &str| line.trim_start().starts_with(cpu_operator);
    ensure!(
        result_set.get_gpu_report().kernels_launched > 0 && plan.lines().any(is_cpu_operator),
        "expected GPU operators and a CPU {cpu_operator} in\n{plan}"
    );
    Ok(plan)
}

/// The join in the recursive term must read the current iteration's rows, not cached ones.
pub async fn recursive_cte(fixture: &Fixture) -> TestResult {
    let sql = "WITH RECURSIVE walk(k, steps) AS (
            SELECT k, 0 FROM dims WHERE k < 5
            UNION ALL SELECT d.k, w.steps + 1 FROM walk w JOIN dims d ON d.k = w.k + 6)
        SELECT steps, sum(k) FROM walk GROUP BY steps ORDER BY steps";
    assert_matches_with_cpu_operator(fixture, sql, "RecursiveQueryExec")
        .await
        .map(drop)
}

pub async fn prepared_statement(fixture: &Fixture) -> TestResult {
    let sql = "SELECT sum(v) FROM facts WHERE k > $1 AND s LIKE $2";
    fixture
        .execute_sql(&format!("PREPARE total(BIGINT, VARCHAR) AS {sql}"))
        .await?;
    for (bound, pattern) in [("10", "'%1_'"), ("90", "'%_7'"), ("10", "'%1_'")] {
        let execute = format!("EXECUTE total({bound}, {pattern})");
        let result_set = ResultSet::from_sql(&fixture.gpu_session, &execute).await?;
        ensure!(
            result_set.get_gpu_report().is_fully_on_gpu(),
            "{execute} ran on the CPU"
        );
        let inlined = sql.replace("$1", bound).replace("$2", pattern);
        fixture
            .assert_result_matches_baseline(&inlined, &result_set)
            .await?;
        fixture
            .execute_sql("INSERT INTO facts VALUES (0, 99, 1, 'item 17')")
            .await?;
    }
    Ok(())
}

/// A join that stays on the CPU for its residual filter, and whose dynamic filter reaches a Parquet scan.
async fn check_cpu_join(fixture: &Fixture, select: &str, probe_side: &str) -> TestResult {
    let directory = TempDir::new()?;
    let file = directory.path().join("facts.parquet").display().to_string();
    let options = "OPTIONS ('format.max_row_group_size' '2000')";
    let copy = format!("COPY (SELECT * FROM facts ORDER BY id) TO '{file}' {options}");
    fixture.baseline.sql(&copy).await?.collect().await?;
    let create_table = format!("CREATE EXTERNAL TABLE stored STORED AS PARQUET LOCATION '{file}'");
    fixture.execute_sql(&create_table).await?;
    let sql = format!(
        "SELECT {select} FROM dims d JOIN {probe_side} f ON d.k = f.id AND md5(d.name || f.s) < 'c'"
    );
    // The CPU join's partitions synchronize in both CollectLeft and Partitioned mode.
    for threshold in ["1000000", "0"] {
        for setting in ["threshold", "threshold_rows"] {
            let key = format!("datafusion.optimizer.hash_join_single_partition_{setting}");
            fixture.set_option(&key, threshold).await?;
        }
        for cache in ["true", "false"] {
            fixture.set_option("gpu.cache", cache).await?;
            let plan = assert_matches_with_cpu_operator(fixture, &sql, "HashJoinExec").await?;
            let has_dynamic_filter = cache == "true" || plan.contains("DynamicFilter");
            ensure!(has_dynamic_filter, "no dynamic filter in\n{plan}");
        }
    }
    Ok(())
}

pub async fn cpu_join_below_gpu_operator(fixture: &Fixture) -> TestResult {
    check_cpu_join(fixture, "sum(f.v + d.k), max(f.s)", "stored").await
}

pub async fn cpu_join_above_gpu_operator(fixture: &Fixture) -> TestResult {
    let filtered = "(SELECT id, v + 1 AS v, s FROM stored WHERE s ~ '[1-8]$')";
    check_cpu_join(fixture, "f.v, d.name", filtered).await
}

/// A merge takes one batch from each partition in turn, and relies on their order.
pub async fn merge_above_gpu_operator(fixture: &Fixture) -> TestResult {
    fixture.set_option("gpu.chunk_rows", "1001").await?;
    fixture
        .set_option("datafusion.execution.batch_size", "100")
        .await?;
    let mut partitions = Vec::new();
    for remainder in 0..3 {
        let rows = format!("SELECT value * 3 + {remainder} AS x FROM range(9000) ORDER BY x");
        partitions.push(fixture.baseline.sql(&rows).await?.collect().await?);
    }
    let order = vec![vec![col("x").sort(true, false)]];
    let table = MemTable::try_new(partitions[0][0].schema(), partitions)?.with_sort_order(order);
    fixture.baseline.register_table("sorted", Arc::new(table))?;
    fixture
        .set_option("datafusion.execution.target_partitions", "3")
        .await?;
    for cache in ["true", "false"] {
        fixture.set_option("gpu.cache", cache).await?;
        // The second filter leaves one partition empty.
        for filter in ["x % 7 < 5", "x % 3 < 2"] {
            fixture
                .assert_matches_on_gpu(&format!(
                    "SELECT x, x * x FROM sorted WHERE {filter} ORDER BY x"
                ))
                .await?;
        }
        // The merge above the window polls partitions that a GPU subplan feeds through an exchange.
        let windowed = "SELECT k, id, nth_value(v, 2) OVER (PARTITION BY k ORDER BY id) FROM facts
            WHERE id % 5 = 0 OR v > 900 ORDER BY k, id";
        assert_matches_with_cpu_operator(fixture, windowed, "BoundedWindowAggExec").await?;
    }
    Ok(())
}

pub async fn single_threaded_runtime(fixture: &Fixture) -> TestResult {
    let fixture = fixture.clone_with_new_session()?;
    register_stream(&fixture, "stream", 30, StreamEnd::End)?;
    let queries = async move {
        fixture.set_option("gpu.chunk_rows", "5000").await?;
        for cache in ["true", "false"] {
            fixture.set_option("gpu.cache", cache).await?;
            let streamed = "SELECT sum(x) FROM stream WHERE x IN (SELECT id FROM facts)";
            for sql in WORKLOAD.into_iter().chain([streamed]) {
                fixture.assert_matches_on_gpu(sql).await?;
            }
        }
        Ok(())
    };
    let thread = tokio::task::spawn_blocking(move || {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()?;
        runtime.block_on(queries)
    });
    thread.await?
}

pub async fn gpu_join_prunes_its_probe_scan(fixture: &Fixture) -> TestResult {
    let directory = tempfile::tempdir()?;
    let file = directory.path().join("keys.parquet");
    let rows = "SELECT value AS k, value * 7919 % 100003 AS v FROM range(200000) ORDER BY k";
    let file = file.display();
    fixture
        .baseline
        .sql(&format!(
            "COPY ({rows}) TO '{file}' OPTIONS (max_row_group_size 5000)"
        ))
        .await?
        .collect()
        .await?;
    fixture
        .execute_sql(&format!(
            "CREATE EXTERNAL TABLE keys STORED AS PARQUET LOCATION '{file}'"
        ))
        .await?;
    fixture.set_option("gpu.cache", "false").await?;
    let full_scan = fixture
        .assert_matches_on_gpu("SELECT sum(v), max(k % 3) FROM keys")
        .await?;
    let pruned_scan = fixture
        .assert_matches_on_gpu("SELECT sum(v) FROM dims JOIN keys USING (k)")
        .await?;
    ensure!(
        pruned_scan.upload_bytes < full_scan.upload_bytes / 10,
        "the join uploaded {} of {} bytes",
        pruned_scan.upload_bytes,
        full_scan.upload_bytes
    );
    Ok(())
}
