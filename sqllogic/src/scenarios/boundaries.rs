//! The plan properties that CPU operators require of a GPU subplan, and cases that need the CPU.

use std::sync::Arc;

use datafusion::arrow::array::{DictionaryArray, Int32Array, RecordBatch, StringArray};
use tempfile::TempDir;

use super::fixture::Fixture;
use crate::harness::{TestResult, ensure};

/// Registers the result of each `(name, query)` as a Parquet table. Returns the files' directory.
async fn create_parquet_tables(fixture: &Fixture, tables: &[(&str, &str)]) -> TestResult<TempDir> {
    let directory = tempfile::tempdir()?;
    for (name, query) in tables {
        let file = directory.path().join(format!("{name}.parquet"));
        let file = file.display();
        let copy = format!("COPY ({query}) TO '{file}' OPTIONS (max_row_group_size 2000)");
        fixture.baseline.sql(&copy).await?.collect().await?;
        fixture
            .execute_sql(&format!(
                "CREATE EXTERNAL TABLE {name} STORED AS PARQUET LOCATION '{file}'"
            ))
            .await?;
    }
    Ok(directory)
}

pub async fn not_in_does_not_prune_nulls(fixture: &Fixture) -> TestResult {
    let _directory = create_parquet_tables(
        fixture,
        &[(
            "nullable_keys",
            "SELECT nullif(value, 25000) AS k FROM range(1, 30000)",
        )],
    )
    .await?;
    fixture
        .execute_sql("CREATE TABLE probe_keys(k BIGINT NOT NULL) AS VALUES (-5), (0), (3)")
        .await?;
    fixture
        .assert_matches_on_gpu(
            "SELECT * FROM probe_keys WHERE k NOT IN (SELECT k FROM nullable_keys)",
        )
        .await
        .map(drop)
}

pub async fn fallback_preserves_partitioning_and_order(fixture: &Fixture) -> TestResult {
    let _directory = create_parquet_tables(
        fixture,
        &[(
            "a",
            "SELECT value AS k, value % 7 AS v FROM range(30000) ORDER BY k",
        )],
    )
    .await?;
    fixture
        .set_option(
            "datafusion.optimizer.hash_join_single_partition_threshold",
            "0",
        )
        .await?;
    fixture
        .set_option(
            "datafusion.optimizer.hash_join_single_partition_threshold_rows",
            "0",
        )
        .await?;
    fixture.set_option("gpu.memory_limit", "64K").await?;
    // A computed list keeps its projection on the CPU, between two GPU subplans.
    for sql in [
        "SELECT count(*), count(m) FROM (SELECT k, [sum(v)] AS m FROM a GROUP BY k) x JOIN a b ON x.k = b.k",
        "SELECT k, count(m) FROM (SELECT k, [v] AS m FROM a WHERE v <> 3) GROUP BY k ORDER BY k",
    ] {
        let report = fixture.assert_matches_baseline(sql).await?;
        ensure!(
            report.redos > 0 && !report.cpu_operators.is_empty(),
            "{sql}: expected a runtime fallback and a CPU operator, got {report:?}"
        );
    }
    Ok(())
}

pub async fn cpu_join_preserves_build_side_order(fixture: &Fixture) -> TestResult {
    let tables = [
        (
            "l",
            "SELECT value * 1000000007 AS k, 1 AS v FROM range(1, 7) ORDER BY k",
        ),
        (
            "r",
            "SELECT value AS k, value % 5 AS w FROM range(3000) ORDER BY k",
        ),
    ];
    let _directory = create_parquet_tables(fixture, &tables).await?;
    fixture
        .set_option("datafusion.execution.target_partitions", "1")
        .await?;
    // A list as a key keeps the join on the CPU.
    let sql = "SELECT r.k, x.k FROM (SELECT k, max(v) AS s FROM l GROUP BY k) x JOIN r ON [x.s] = [r.w] ORDER BY r.k, x.k";
    let report = fixture.assert_matches_baseline(sql).await?;
    ensure!(
        report.kernels_launched > 0
            && report
                .cpu_operators
                .iter()
                .any(|name| name == "HashJoinExec"),
        "{report:?}"
    );
    Ok(())
}

pub async fn cast_of_null_dictionary_entries_matches_baseline(fixture: &Fixture) -> TestResult {
    let entries = Arc::new(StringArray::from(vec![Some("a"), None]));
    let column = DictionaryArray::new(Int32Array::from(vec![Some(0), Some(1), None]), entries);
    fixture.baseline.register_batch(
        "dictionary_table",
        RecordBatch::try_from_iter([("s", Arc::new(column) as _)])?,
    )?;
    fixture
        .assert_matches_when_resident("SELECT s, s IS NULL FROM dictionary_table")
        .await?;
    let report = fixture
        .assert_matches_baseline("SELECT arrow_cast(s, 'Utf8View') FROM dictionary_table")
        .await?;
    ensure!(report.redos == 1, "{report:?}");
    Ok(())
}

pub async fn page_index_prunes_a_large_row_group(fixture: &Fixture) -> TestResult {
    let directory = tempfile::tempdir()?;
    let file = directory.path().join("sorted.parquet");
    let file = file.display();
    let query = "SELECT value AS k, value * 7919 % 100003 AS v FROM range(300000) ORDER BY k";
    fixture
        .baseline
        .sql(&format!("COPY ({query}) TO '{file}'"))
        .await?
        .collect()
        .await?;
    fixture
        .execute_sql(&format!(
            "CREATE EXTERNAL TABLE sorted STORED AS PARQUET LOCATION '{file}'"
        ))
        .await?;
    tokio::time::sleep(std::time::Duration::from_millis(200)).await;
    for cache in ["false", "true"] {
        fixture.set_option("gpu.cache", cache).await?;
        let point_lookup = fixture
            .assert_matches_on_gpu("SELECT sum(v) FROM sorted WHERE k = 123456")
            .await?;
        let range_scan = fixture
            .assert_matches_on_gpu("SELECT sum(v) FROM sorted WHERE k > 50000")
            .await?;
        ensure!(
            point_lookup.upload_bytes < range_scan.upload_bytes / 5
                && range_scan.host_decoded_columns == 0,
            "point lookup: {point_lookup:?}, range scan: {range_scan:?}"
        );
    }
    Ok(())
}

/// Only the last segment raises a row error, after more batches than a GPU subplan buffers.
pub async fn fallback_resumes_between_resident_segments(fixture: &Fixture) -> TestResult {
    for (key, value) in [("target_partitions", "1"), ("batch_size", "10")] {
        let statement = format!("SET datafusion.execution.{key} = {value}");
        fixture.baseline.sql(&statement).await?;
        fixture.execute_sql(&statement).await?;
    }
    fixture.execute_sql("CREATE TABLE t AS SELECT value AS a, CAST(value <= 3000 AS BIGINT) AS b FROM generate_series(1, 3010)").await?;
    fixture.set_option("gpu.chunk_rows", "10").await?;
    let report = fixture
        .assert_matches_baseline("SELECT a, b <> 0 AND a / b > 1 FROM t")
        .await?;
    ensure!(report.resident_bytes > 0 && report.redos == 1, "{report:?}");
    Ok(())
}
