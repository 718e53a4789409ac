//! User-defined functions that the CPU evaluates inside GPU operators.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use datafusion::arrow::array::{AsArray, Int64Array};
use datafusion::arrow::datatypes::{DataType, Int64Type};
use datafusion::common::exec_err;
use datafusion::logical_expr::{ColumnarValue, Volatility, create_udf};
use datafusion::physical_plan::collect;
use datafusion_cuda::GpuReport;
use tokio::sync::RwLock;

use super::fixture::{Fixture, wait_until};
use crate::harness::{TestResult, ensure};
use crate::result_set::ResultSet;

const GROUP_BY_UDF: &str = "SELECT reciprocal(k + 1), sum(id), max(s) FROM facts GROUP BY 1";

/// Registers the UDF `reciprocal`, which fails on zero. Returns the count of failed calls.
fn register_udf(fixture: &Fixture, volatility: Volatility) -> Arc<AtomicUsize> {
    let failure_count = Arc::new(AtomicUsize::new(0));
    let counter = Arc::clone(&failure_count);
    let compute_reciprocals = move |args: &[ColumnarValue]| {
        let args = ColumnarValue::values_to_arrays(args)?;
        let divisors = args[0].as_primitive::<Int64Type>();
        if divisors.iter().any(|divisor| divisor == Some(0)) {
            counter.fetch_add(1, Relaxed);
            return exec_err!("the argument of reciprocal is zero");
        }
        let reciprocals: Int64Array = divisors
            .iter()
            .map(|divisor| Some(1000 / divisor?))
            .collect();
        Ok(ColumnarValue::Array(Arc::new(reciprocals)))
    };
    let function = create_udf(
        "reciprocal",
        vec![DataType::Int64],
        DataType::Int64,
        volatility,
        Arc::new(compute_reciprocals),
    );
    fixture.baseline.register_udf(function.clone());
    fixture.gpu_session.register_udf(function);
    failure_count
}

pub async fn only_udf_arguments_are_transferred(fixture: &Fixture) -> TestResult {
    register_udf(fixture, Volatility::Immutable);
    fixture.assert_matches_baseline(GROUP_BY_UDF).await?;
    let report = fixture.assert_matches_baseline(GROUP_BY_UDF).await?;
    ensure!(report.redos == 0 && report.resident_bytes > 0, "{report:?}");
    // The 20,011 rows have 100 distinct arguments.
    ensure!(report.upload_bytes < 20_000, "{report:?}");
    Ok(())
}

pub async fn udf_receives_only_the_baseline_rows(fixture: &Fixture) -> TestResult {
    let failure_count = register_udf(fixture, Volatility::Immutable);
    for sql in [
        "SELECT sum(reciprocal(k)) FROM facts WHERE k > 0",
        "SELECT sum(CASE WHEN k > 0 THEN reciprocal(k) END) FROM facts",
        "SELECT sum(coalesce(nullif(k = 0, false)::BIGINT, reciprocal(k))) FROM facts",
        "SELECT count(*) FROM facts WHERE k > 95 AND reciprocal(k) = 10",
        "SELECT count(*) FROM facts WHERE k < 95 OR reciprocal(k) = 10",
        "SELECT sum(reciprocal(k)) FILTER (WHERE k > 0) FROM facts WHERE id > 7",
    ] {
        let report = fixture.assert_matches_baseline(sql).await?;
        ensure!(
            report.kernels_launched > 0 && report.redos == 0,
            "{sql}: {report:?}"
        );
        ensure!(
            failure_count.load(Relaxed) == 0,
            "{sql} called reciprocal(0)"
        );
    }
    Ok(())
}

pub async fn udf_error_is_propagated(fixture: &Fixture) -> TestResult {
    register_udf(fixture, Volatility::Immutable);
    let error = fixture
        .expect_error("SELECT sum(reciprocal(k)) FROM facts")
        .await?;
    ensure!(
        error.contains("the argument of reciprocal is zero"),
        "{error}"
    );
    Ok(())
}

pub async fn volatile_udf_keeps_its_operator_on_the_cpu(fixture: &Fixture) -> TestResult {
    for volatility in [Volatility::Stable, Volatility::Volatile] {
        register_udf(fixture, volatility);
        let report = fixture.assert_matches_baseline(GROUP_BY_UDF).await?;
        ensure!(
            report
                .cpu_operators
                .iter()
                .any(|name| name == "AggregateExec"),
            "{report:?}"
        );
    }
    Ok(())
}

pub async fn udf_is_reported_as_a_fallback(fixture: &Fixture) -> TestResult {
    const EXPECTED_REASON: &str = "reciprocal(k@1 + 1) is computed on the CPU";
    register_udf(fixture, Volatility::Immutable);
    let lines = fixture
        .query_lines(&format!("SELECT * FROM gpu_explain('{GROUP_BY_UDF}')"))
        .await?;
    let has_reason =
        |line: &String| line.starts_with("GpuAggregateExec gpu") && line.contains(EXPECTED_REASON);
    ensure!(lines.iter().any(has_reason), "{lines:?}");
    let report = ResultSet::from_sql(&fixture.gpu_session, GROUP_BY_UDF)
        .await?
        .get_gpu_report();
    ensure!(!report.is_fully_on_gpu(), "{report:?}");

    fixture.set_option("gpu.fallback", "error").await?;
    let error = fixture.expect_error(GROUP_BY_UDF).await?;
    ensure!(error.contains(EXPECTED_REASON), "{error}");
    Ok(())
}

pub async fn cancellation_stops_the_calls(fixture: &Fixture) -> TestResult {
    const BATCH_COUNT: usize = 400;
    let (call_count, gate) = (Arc::new(AtomicUsize::new(0)), Arc::new(RwLock::new(())));
    let closed_gate = gate.clone().write_owned().await;
    let counter = call_count.clone();
    let identity = move |args: &[ColumnarValue]| {
        counter.fetch_add(1, Relaxed);
        drop(futures::executor::block_on(gate.read()));
        // Cancellation is asynchronous, so each call waits for it to propagate.
        std::thread::sleep(Duration::from_millis(20));
        Ok(args[0].clone())
    };
    let (int64, immutable) = (DataType::Int64, Volatility::Immutable);
    let function = create_udf(
        "identity",
        vec![int64.clone()],
        int64,
        immutable,
        Arc::new(identity),
    );
    fixture.gpu_session.register_udf(function);
    let source_query = format!("SELECT value FROM range({})", BATCH_COUNT * 8192);
    fixture
        .baseline
        .sql(&format!("CREATE TABLE numbers AS {source_query}"))
        .await?;

    let query = fixture
        .gpu_session
        .sql("SELECT sum(identity(value)) FROM numbers")
        .await?;
    let plan = query.create_physical_plan().await?;
    let task = tokio::spawn(collect(plan.clone(), fixture.gpu_session.task_ctx()));
    ensure!(
        wait_until(|| call_count.load(Relaxed) > 0).await,
        "the function was not called"
    );
    task.abort();
    ensure!(
        task.await.is_err(),
        "the query ended before it was cancelled"
    );
    drop(closed_gate);
    // The execution context's device memory is released only after its last call.
    fixture.assert_no_leak().await?;

    let (call_count, report) = (call_count.load(Relaxed), GpuReport::of(&plan));
    ensure!(
        report.kernels_launched > 0 && report.redos == 0,
        "{report:?}"
    );
    ensure!(
        call_count < BATCH_COUNT,
        "all {call_count} batches were evaluated"
    );
    Ok(())
}
