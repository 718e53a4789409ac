//! A `LIMIT` terminates a query over a practically infinite input whenever it does in DataFusion.

use datafusion_cuda::{GpuReport, warm_ups_done};

use super::fixture::Fixture;
use crate::harness::{TestResult, ensure};
use crate::result_set::ResultSet;

const SERIES: &str = "generate_series(1, 1000000000000000)";

async fn check_three_rows(fixture: &Fixture, sql: &str) -> TestResult<GpuReport> {
    let sql = format!("{} LIMIT 3", sql.replace("$SERIES", SERIES));
    let result_set = ResultSet::from_sql(&fixture.gpu_session, &sql).await?;
    ensure!(
        result_set.rows.len() == 3,
        "{sql} returned {:?}",
        result_set.format_lines()
    );
    Ok(result_set.get_gpu_report())
}

pub async fn blocking_operators_stay_on_the_cpu(fixture: &Fixture) -> TestResult {
    fixture.set_option("gpu.chunk_rows", "5000").await?;
    for sql in [
        "SELECT unnest([value]) FROM range(100000) t(v) JOIN $SERIES ON value = v",
        "SELECT DISTINCT value % 100 FROM $SERIES",
        "SELECT value, count(*) FROM $SERIES GROUP BY value",
        "SELECT unnest([total]) FROM (SELECT sum(value) OVER (ORDER BY value) AS total FROM $SERIES)",
        "SELECT value FROM $SERIES ORDER BY value, value % 7",
        "SELECT DISTINCT a.id + b.id + c.id FROM facts a, facts b, facts c",
        "SELECT max(value) FROM $SERIES UNION ALL SELECT id FROM facts WHERE k > 0",
    ] {
        check_three_rows(fixture, sql).await?;
    }
    // Over a stored table, or above a sort, the input is known to be finite.
    for sql in [
        "SELECT DISTINCT k FROM facts",
        "SELECT sum(value) OVER (ORDER BY -value) FROM range(10000)",
    ] {
        ensure!(
            check_three_rows(fixture, sql).await?.is_fully_on_gpu(),
            "{sql} ran on the CPU"
        );
    }
    Ok(())
}

pub async fn joins_stream_their_probe_side(fixture: &Fixture) -> TestResult {
    fixture
        .set_option("datafusion.execution.target_partitions", "1")
        .await?;
    for sql in [
        "SELECT unnest([value]) FROM facts JOIN $SERIES ON value = id",
        "SELECT value FROM facts JOIN (SELECT * FROM $SERIES WHERE value < 9) ON value = id + 1",
        "SELECT value FROM facts JOIN $SERIES ON value = k",
    ] {
        let report = check_three_rows(fixture, sql).await?;
        let has_gpu_join = report
            .gpu_operators
            .iter()
            .any(|name| name == "GpuHashJoinExec");
        ensure!(has_gpu_join && report.redos == 0, "{sql}: {report:?}");
    }
    Ok(())
}

/// The input task never yields, because its join keeps probing without a match.
pub async fn rows_are_emitted_while_the_input_never_yields(fixture: &Fixture) -> TestResult {
    fixture
        .set_option("datafusion.execution.target_partitions", "1")
        .await?;
    let sql = "SELECT unnest([value]) FROM range(100000) t(v) JOIN $SERIES ON value = v";
    let report = check_three_rows(fixture, sql).await?;
    ensure!(
        report.kernels_launched > 0 && report.redos == 0,
        "{report:?}"
    );
    Ok(())
}

pub async fn repeated_queries_terminate_in_auto_mode(fixture: &Fixture) -> TestResult {
    fixture.set_option("gpu.mode", "auto").await?;
    for sql in [
        "SELECT unnest([a, b, c, d]) FROM (SELECT sum(value) OVER w AS a, min(value) OVER w AS b,
            max(value) OVER w AS c, count(value) OVER w AS d FROM $SERIES WINDOW w AS (ORDER BY value))",
        "SELECT unnest([value]) FROM range(100000) t(v) JOIN $SERIES ON value = v",
    ] {
        for _ in 0..3 {
            check_three_rows(fixture, sql).await?;
            warm_ups_done().await;
        }
    }
    Ok(())
}
