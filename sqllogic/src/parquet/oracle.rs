//! Compares the plugin's result for a Parquet file with the baseline's, streamed and resident.

use std::fs;
use std::path::Path;
use std::time::Duration;

use datafusion::arrow::datatypes::DataType;
use datafusion::error::Result;
use datafusion::prelude::{ParquetReadOptions, SessionContext};

use crate::harness::{TestReport, TestResult, catch_panic, ensure, is_caught_panic};
use crate::result_set::{ResultSet, describe_difference};
use crate::session;

/// The literal makes every column pass through the device.
const SELECT_ALL: &str = "SELECT *, 1 AS \"(one)\" FROM t";

/// The plugin does not cache the columns of a file that was written less than 100 ms ago.
const CACHEABLE_AGE: Duration = Duration::from_millis(120);

/// The number of corrupt files that are written before one wait for [`CACHEABLE_AGE`].
const MUTANT_BATCH_SIZE: usize = 32;

/// The decode path of a query for which the host decoded no column.
pub const DEVICE_DECODED: &str = "decoded on the device";
/// The decode path of a query that fails with and without the plugin.
pub const REJECTED: &str = "rejected as by the baseline";
/// The counter of the queries that read resident columns.
pub const RESIDENT: &str = "queries over resident columns";

async fn create_baseline_session(path: &Path, collects_statistics: bool) -> Result<SessionContext> {
    let baseline = session::create_baseline(1);
    session::set_option(
        &baseline,
        "datafusion.execution.collect_statistics",
        collects_statistics,
    )?;
    let options = ParquetReadOptions::default();
    baseline
        .register_parquet("t", path.to_string_lossy(), options)
        .await?;
    Ok(baseline)
}

/// Requires the baseline's rows or the baseline's error from `sql`, with and without `gpu.cache`.
/// Returns the plugin's streamed result.
async fn compare_query(
    baseline: &SessionContext,
    sql: &str,
    device: &str,
    test_report: &TestReport,
) -> TestResult<Result<ResultSet>> {
    let expected = catch_panic(ResultSet::from_sql(baseline, sql)).await;
    let run_query = async |is_resident: bool| -> TestResult<Result<ResultSet>> {
        let context = session::create_gpu_session(baseline.state(), device, is_resident)?;
        let actual = catch_panic(ResultSet::from_sql(&context, sql)).await;
        ensure_same_result(&expected, &actual, sql == SELECT_ALL)
            .map_err(|error| format!("{sql} with gpu.cache = {is_resident}: {error}"))?;
        Ok(actual)
    };
    if (run_query(true).await?).is_ok_and(|result| result.get_gpu_report().resident_bytes > 0) {
        test_report.increment_counter(RESIDENT);
    }
    run_query(false).await
}

fn ensure_same_result(
    expected: &Result<ResultSet>,
    actual: &Result<ResultSet>,
    is_ordered: bool,
) -> TestResult {
    match (expected, actual) {
        (Ok(expected), Ok(actual)) => {
            actual.validate_batches()?;
            let (mut expected_rows, mut actual_rows) = (expected.rows.clone(), actual.rows.clone());
            if !is_ordered {
                expected_rows.sort();
                actual_rows.sort();
            }
            ensure!(
                expected_rows == actual_rows,
                "{}",
                describe_difference(&expected_rows, &actual_rows)
            );
            Ok(())
        }
        (Err(expected), Err(actual)) => {
            let expected_message = expected.find_root().strip_backtrace();
            ensure!(
                is_caught_panic(expected) || actual.to_string().contains(&expected_message),
                "expected the error `{expected_message}`, but got `{actual}`"
            );
            Ok(())
        }
        (Ok(_), Err(error)) => Err(format!("expected rows, but got the error `{error}`").into()),
        (Err(error), Ok(_)) => Err(format!("expected the error `{error}`, but got rows").into()),
    }
}

fn describe_decode_path(result: &Result<ResultSet>) -> &'static str {
    match result.as_ref().map(ResultSet::get_gpu_report) {
        Err(_) => REJECTED,
        Ok(report) if !report.is_fully_on_gpu() => "run on the CPU",
        Ok(report) if report.host_decoded_columns == 0 => DEVICE_DECODED,
        Ok(_) => "decoded at least partly on the host",
    }
}

/// Compares all rows of the file at `path`, and the groups of each string column. Returns how the
/// rows were decoded.
pub async fn compare_intact_file(
    path: &Path,
    device: &str,
    test_report: &TestReport,
) -> TestResult<&'static str> {
    tokio::time::sleep(CACHEABLE_AGE).await;
    let Ok(baseline) = catch_panic(create_baseline_session(path, true)).await else {
        test_report.increment_counter("files that the baseline cannot open");
        return Ok(REJECTED);
    };
    let compare_and_count = async |sql: &str| -> TestResult<&'static str> {
        let decode_path =
            describe_decode_path(&compare_query(&baseline, sql, device, test_report).await?);
        test_report.increment_counter(format!("queries {decode_path}"));
        Ok(decode_path)
    };
    for field in baseline.table_provider("t").await?.schema().fields() {
        if matches!(
            field.data_type(),
            DataType::Utf8View | DataType::Dictionary(..)
        ) {
            let name = field.name().replace('"', "\"\"");
            compare_and_count(&format!("SELECT \"{name}\", count(*) FROM t GROUP BY 1")).await?;
        }
    }
    compare_and_count(SELECT_ALL).await
}

/// Compares all rows of each of `mutants`, which are pairs of a name and a file's bytes.
pub async fn compare_corrupt_files(
    mut mutants: impl Iterator<Item = TestResult<(String, Vec<u8>)>>,
    device: &str,
    test_report: &TestReport,
) -> TestResult {
    loop {
        let (directory, mut paths) = (tempfile::tempdir()?, Vec::new());
        for mutant in mutants.by_ref().take(MUTANT_BATCH_SIZE) {
            let (name, bytes) = mutant?;
            let path = directory.path().join(format!("{name}.parquet"));
            fs::write(&path, bytes)?;
            paths.push(path);
        }
        if paths.is_empty() {
            return Ok(());
        }
        tokio::time::sleep(CACHEABLE_AGE).await;
        for path in paths {
            if let Err(error) = compare_corrupt_file(&path, device, test_report).await {
                // The file is kept, to reproduce the failure.
                _ = directory.keep();
                return Err(format!("{}: {error}", path.display()).into());
            }
        }
    }
}

async fn compare_corrupt_file(path: &Path, device: &str, test_report: &TestReport) -> TestResult {
    // With statistics, the baseline does not read the pages of a column that has a single value.
    let Ok(baseline) = catch_panic(create_baseline_session(path, false)).await else {
        test_report.increment_counter("files that the baseline cannot open");
        return Ok(());
    };
    let result = compare_query(&baseline, SELECT_ALL, device, test_report).await?;
    let file_name = path.file_name().unwrap_or_default().to_string_lossy();
    test_report.increment_counter(format!("mutants {}", describe_decode_path(&result)));
    match result {
        Ok(_) => test_report.increment_counter("mutants that return the baseline's rows"),
        Err(error) if error.to_string().contains(&*file_name) => {
            test_report.increment_counter("mutants whose error names the file")
        }
        Err(_) => {}
    }
    Ok(())
}
