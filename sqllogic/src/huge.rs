//! Columns that exceed 32-bit indices: more than 2^32 rows, and more than 4 GiB of string data.
//!
//! Each table is one repeated batch followed by a sentinel row. It therefore needs little host
//! memory, and the expected results are computed without the baseline.

use std::sync::Arc;
use std::time::Instant;

use datafusion::arrow::array::{ArrayRef, AsArray, Int16Array, RecordBatch, StringArray};
use datafusion::datasource::MemTable;
use datafusion::physical_plan::execute_stream;
use datafusion::prelude::SessionContext;
use datafusion_cuda::{GpuReport, open_gpu};
use futures::TryStreamExt;

use crate::harness::{Harness, TestReport, TestResult, ensure};
use crate::placement::check_placement;
use crate::result_set::ResultSet;
use crate::session;

const BATCH_ROWS: usize = 1 << 20;
const NUMBER_BATCH_COUNT: usize = 4100;
const STRING_BATCH_COUNT: usize = 70;
const STRING_BYTES: usize = 64;
const PARTITION_COUNT: usize = 16;

pub async fn run_queries(harness: &Harness, test_report: &TestReport) -> TestResult {
    let baseline = session::create_baseline(PARTITION_COUNT);
    let numbers = Int16Array::from_iter_values((0..BATCH_ROWS).map(|row| (row % 128) as i16));
    let sentinel = Int16Array::from(vec![999]);
    register_table(
        &baseline,
        "numbers",
        Arc::new(numbers),
        NUMBER_BATCH_COUNT,
        Arc::new(sentinel),
    )?;
    // The values of a batch are distinct, so that dictionary encoding cannot shrink the column.
    let strings =
        StringArray::from_iter_values((0..BATCH_ROWS).map(|row| format!("{row:x>STRING_BYTES$}")));
    let sentinel = StringArray::from(vec!["z, the last row"]);
    register_table(
        &baseline,
        "strings",
        Arc::new(strings),
        STRING_BATCH_COUNT,
        Arc::new(sentinel),
    )?;

    baseline
        .sql("CREATE TABLE keys AS SELECT value FROM range(1000)")
        .await?;

    for is_resident in [false, true] {
        let context = session::create_gpu_session(baseline.state(), &harness.device, is_resident)?;
        // A runtime fallback would take minutes.
        session::set_option(&context, "gpu.fallback", "error")?;
        for (sql, expected) in list_queries() {
            let description = format!("{sql} (gpu.cache = {is_resident})");
            let start = Instant::now();
            let check = check_result(context.clone(), sql, expected, is_resident);
            test_report.record_outcome(&description, harness.spawn_with_timeout(check).await);
            println!("{:>8.1?} {description}", start.elapsed());
        }
        let outcome = harness
            .spawn_with_timeout(check_large_string_result(context.clone()))
            .await;
        test_report.record_outcome(
            format!("download of all strings (gpu.cache = {is_resident})"),
            outcome,
        );
        open_gpu(context.state().config_options())?.clear_cache();
    }
    Ok(())
}

fn register_table(
    context: &SessionContext,
    name: &str,
    values: ArrayRef,
    batch_count: usize,
    sentinel: ArrayRef,
) -> TestResult {
    let batch = RecordBatch::try_from_iter([("x", values)])?;
    let mut partitions = vec![Vec::new(); PARTITION_COUNT];
    for index in 0..batch_count {
        partitions[index % PARTITION_COUNT].push(batch.clone());
    }
    partitions[PARTITION_COUNT - 1].push(RecordBatch::try_from_iter([("x", sentinel)])?);
    context.register_table(
        name,
        Arc::new(MemTable::try_new(batch.schema(), partitions)?),
    )?;
    Ok(())
}

fn list_queries() -> Vec<(&'static str, Vec<String>)> {
    let row_count = BATCH_ROWS * NUMBER_BATCH_COUNT;
    let rows_per_value = row_count / 128;
    let sum = rows_per_value * (127 * 128 / 2) + 999;
    let match_count = (0..BATCH_ROWS).filter(|row| row % 10 == 7).count() * STRING_BATCH_COUNT;
    let sentinel = "z, the last row";
    vec![
        (
            "SELECT count(*), sum(x), max(x) FROM numbers WHERE x * 2 <> 1",
            vec![format!("{} {sum} 999", row_count + 1)],
        ),
        (
            "SELECT x + 1 FROM numbers WHERE x > 127",
            vec!["1000".into()],
        ),
        (
            "SELECT x > 127, count(*) FROM numbers GROUP BY 1 ORDER BY 1",
            vec![format!("false {row_count}"), "true 1".into()],
        ),
        (
            "SELECT count(*) FROM numbers WHERE x IN (SELECT value FROM keys WHERE value >= 127)",
            vec![format!("{}", rows_per_value + 1)],
        ),
        (
            "SELECT count(*), sum(value) FROM numbers JOIN keys ON x = value",
            vec![format!("{} {sum}", row_count + 1)],
        ),
        (
            "SELECT x FROM numbers ORDER BY x DESC LIMIT 2",
            vec!["999".into(), "127".into()],
        ),
        (
            "SELECT count(*) FROM strings WHERE x ~ 'x\\d*7$'",
            vec![match_count.to_string()],
        ),
        (
            "SELECT x FROM strings WHERE x LIKE '%last%'",
            vec![sentinel.into()],
        ),
        ("SELECT max(x) FROM strings", vec![sentinel.into()]),
    ]
}

async fn check_result(
    context: SessionContext,
    sql: &'static str,
    expected: Vec<String>,
    is_resident: bool,
) -> TestResult {
    let result_set = ResultSet::from_sql(&context, sql).await?;
    let (actual, report) = (result_set.format_lines(), result_set.get_gpu_report());
    ensure!(actual == expected, "expected {expected:?}, got {actual:?}");
    let resident_bytes = report.resident_bytes;
    ensure!(
        (resident_bytes > 0) == is_resident,
        "resident_bytes = {resident_bytes} with gpu.cache = {is_resident}"
    );
    check_placement(&report, &[])
}

/// Checks a result of more than 4 GiB, which exceeds the capacity of one Utf8 array.
async fn check_large_string_result(context: SessionContext) -> TestResult {
    let sql = "SELECT substr(x, 2) FROM strings WHERE x LIKE 'x%'";
    let plan = context.sql(sql).await?.create_physical_plan().await?;
    let mut batches = execute_stream(Arc::clone(&plan), context.task_ctx())?;
    let (mut byte_count, mut suffix_sum) = (0, 0);
    while let Some(batch) = batches.try_next().await? {
        for string in batch.column(0).as_string::<i32>().iter().flatten() {
            byte_count += string.len();
            let digits = string
                .get(STRING_BYTES - 8..)
                .ok_or("a string is truncated")?;
            suffix_sum += digits.trim_start_matches('x').parse::<usize>()?;
        }
    }
    let expected_bytes = BATCH_ROWS * STRING_BATCH_COUNT * (STRING_BYTES - 1);
    let expected_sum = BATCH_ROWS * (BATCH_ROWS - 1) / 2 * STRING_BATCH_COUNT;
    ensure!(
        (byte_count, suffix_sum) == (expected_bytes, expected_sum),
        "expected {expected_bytes} bytes with suffix sum {expected_sum}, got {byte_count} with {suffix_sum}"
    );
    check_placement(&GpuReport::of(&plan), &[])
}
