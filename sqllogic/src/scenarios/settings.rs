//! Settings, and the table functions and EXPLAIN output that report on the plugin.

use super::fixture::{FILTER, Fixture, JOIN_GROUP_SORT, WORKLOAD};
use crate::harness::{TestResult, ensure};
use crate::result_set::ResultSet;

/// Has two operators that need the CPU, for different reasons, and others that do not.
const MIXED_PLACEMENT_QUERY: &str =
    "SELECT md5(s), ntile(4) OVER (ORDER BY id) FROM facts WHERE k = 3";

pub async fn valid_and_invalid_values(fixture: &Fixture) -> TestResult {
    let settings: [(&str, &[&str], &[&str]); 8] = [
        ("gpu.mode", &["off", "auto", "force"], &["always", ""]),
        ("gpu.fallback", &["error", "cpu"], &["never"]),
        ("gpu.cache", &["false", "true"], &["maybe"]),
        ("gpu.device", &["1", &fixture.device], &["-1", "fastest"]),
        (
            "gpu.memory_limit",
            &["64M", "8G", "90%"],
            &["lots", "-1G", "101%", "99999999999999999G"],
        ),
        ("gpu.chunk_rows", &["1000", "auto"], &["0", "-5", "1.5"]),
        ("gpu.compile_timeout_ms", &["60000"], &["soon", "-1"]),
        ("gpu.no_such_setting", &[], &["1"]),
    ];
    for (key, valid_values, invalid_values) in settings {
        for value in valid_values {
            fixture.set_option(key, value).await?;
        }
        for value in invalid_values {
            fixture
                .expect_error(&format!("SET {key} = '{value}'"))
                .await?;
        }
    }
    // A rejected value leaves the setting unchanged.
    fixture.assert_matches_when_resident(FILTER).await.map(drop)
}

/// The `operator`, `device` and `reason` of each row of `gpu_explain`.
pub async fn explain_query(fixture: &Fixture, sql: &str) -> TestResult<Vec<[String; 3]>> {
    let sql = sql.replace('\'', "''");
    let sql = format!("SELECT operator, device, reason FROM gpu_explain('{sql}')");
    let rows = ResultSet::from_sql(&fixture.gpu_session, &sql).await?.rows;
    let extract_columns =
        |row: &Vec<Option<String>>| [0, 1, 2].map(|index| row[index].clone().unwrap_or_default());
    Ok(rows.iter().map(extract_columns).collect())
}

pub async fn explain_reports_reasons(fixture: &Fixture) -> TestResult {
    let rows = explain_query(fixture, MIXED_PLACEMENT_QUERY).await?;
    let has_row = |name: &str, expected_device: &str, substring: &str| {
        (rows.iter()).any(|[operator, device, reason]| {
            operator.contains(name) && device == expected_device && reason.contains(substring)
        })
    };
    let is_unexplained = |[_, device, reason]: &[String; 3]| device != "gpu" && reason.is_empty();
    ensure!(
        has_row("Filter", "gpu", "")
            && has_row("Projection", "cpu", "md5")
            && has_row("Window", "cpu", "")
            && !rows.iter().any(is_unexplained),
        "gpu_explain returned {rows:#?}"
    );
    for arguments in ["", "1", "'SELECT nonsense FROM facts'"] {
        fixture
            .expect_error(&format!("SELECT * FROM gpu_explain({arguments})"))
            .await?;
    }
    // Explaining a statement, even if that succeeds, must not execute it.
    explain_query(fixture, "DROP TABLE facts").await.ok();
    fixture.assert_matches_on_gpu(FILTER).await.map(drop)
}

pub async fn devices_lists_the_device(fixture: &Fixture) -> TestResult {
    let sql = "SELECT name FROM gpu_devices() WHERE problem IS NULL AND architecture <> ''
        AND free_memory <= total_memory AND driver IS NOT NULL AND compiler IS NOT NULL";
    let names = fixture.query_lines(sql).await?;
    ensure!(
        names.contains(&fixture.gpu.info().name),
        "usable devices: {names:?}"
    );
    Ok(())
}

/// No machine has this ordinal, whether or not it has a driver.
pub async fn missing_device_falls_back_to_the_cpu(fixture: &Fixture) -> TestResult {
    fixture.set_option("gpu.device", "99").await?;
    for sql in WORKLOAD {
        let launch_count = fixture.assert_matches_baseline(sql).await?.kernels_launched;
        ensure!(
            launch_count == 0,
            "{launch_count} kernels ran with gpu.device = 99"
        );
    }
    let problems = "SELECT problem FROM gpu_devices() WHERE problem <> ''";
    let problems = fixture.query_lines(problems).await?;
    ensure!(!problems.is_empty(), "gpu_devices() reports no problem");
    let rows = explain_query(fixture, FILTER).await?;
    let is_explained = |[_, device, reason]: &[String; 3]| device == "cpu" && !reason.is_empty();
    ensure!(
        rows.iter().all(is_explained),
        "gpu_explain returned {rows:#?}"
    );
    fixture.set_option("gpu.fallback", "error").await?;
    fixture.expect_error(FILTER).await.map(drop)
}

pub async fn fallback_error_names_every_reason(fixture: &Fixture) -> TestResult {
    fixture.set_option("gpu.fallback", "error").await?;
    fixture.assert_matches_on_gpu(JOIN_GROUP_SORT).await?;
    let error = fixture.expect_error(MIXED_PLACEMENT_QUERY).await?;
    ensure!(
        error.contains("md5") && error.to_lowercase().contains("window"),
        "a reason is missing from: {error}"
    );
    Ok(())
}

pub async fn fallback_error_preserves_query_errors(fixture: &Fixture) -> TestResult {
    fixture.set_option("gpu.fallback", "error").await?;
    let error = fixture
        .expect_error("SELECT sum(id / k) FROM facts")
        .await?;
    ensure!(
        error.contains("Divide by zero"),
        "expected a division by zero, got: {error}"
    );
    Ok(())
}

pub async fn explain_analyze_shows_metrics(fixture: &Fixture) -> TestResult {
    fixture.set_option("gpu.cache", "false").await?;
    let output = fixture
        .query_lines(&format!("EXPLAIN {JOIN_GROUP_SORT}"))
        .await?
        .concat();
    for operator in ["GpuHashJoinExec", "GpuAggregateExec", "GpuSortExec"] {
        ensure!(output.contains(operator), "no {operator} in\n{output}");
    }
    let analyze = "EXPLAIN ANALYZE SELECT id FROM facts WHERE k = 3";
    let output = fixture.query_lines(analyze).await?.concat();
    let lines = output.lines().filter(|line| line.contains("Gpu"));
    let metrics: String = lines.collect();
    for metric in [
        "output_rows=201",
        "upload_time",
        "compile_time",
        "kernel_time",
        "download_time",
        "upload_bytes",
        "download_bytes",
    ] {
        ensure!(metrics.contains(metric), "no {metric} in\n{output}");
    }
    Ok(())
}

pub async fn explain_does_not_modify_tables(fixture: &Fixture) -> TestResult {
    let result_before = fixture.query_lines("SELECT sum(k) FROM dims").await?;
    for statement in ["DELETE FROM dims", "EXPLAIN UPDATE dims SET k = 0"] {
        let error = fixture
            .expect_error(&format!("SELECT * FROM gpu_explain('{statement}')"))
            .await?;
        ensure!(error.contains("changes rows"), "{error}");
    }
    ensure!(
        fixture.query_lines("SELECT sum(k) FROM dims").await? == result_before,
        "the table has changed"
    );
    Ok(())
}
