//! Loading, invalidation and eviction of resident columns.

use std::fs;

use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use tempfile::TempDir;

use super::fixture::{FILTER, Fixture, SEMI_JOIN, format_incompressible_table, wait_until};
use super::parquet_fixtures::{
    create_table, encode_numbers, list_cache_values, wait_until_files_are_cacheable,
};
use crate::harness::{TestResult, ensure};

const SUM_AND_MAX: &str = "SELECT sum(x), max(x) FROM numbers WHERE x % 2 = 0";

/// Checks the greatest even number against `expected_max`, as the baseline could be stale too.
async fn assert_max_even_number(fixture: &Fixture, expected_max: i64) -> TestResult {
    let actual = fixture.query_lines(SUM_AND_MAX).await?;
    ensure!(
        actual[0].ends_with(&format!(" {expected_max}")),
        "expected numbers up to {expected_max}, got {actual:?}"
    );
    Ok(())
}

async fn list_resident_columns(fixture: &Fixture) -> TestResult<Vec<String>> {
    list_cache_values(fixture, "column").await
}

pub async fn insert_update_delete(fixture: &Fixture) -> TestResult {
    for statement in [
        "INSERT INTO facts VALUES (1, 2, 3, 'item 77')",
        "INSERT INTO facts SELECT id, k, v * 100000, s FROM facts WHERE id < 500",
        "UPDATE facts SET v = v + 1 WHERE k = 2",
        "UPDATE dims SET k = k + 1",
        "DELETE FROM facts WHERE id % 3 = 0",
        "DELETE FROM facts",
    ] {
        fixture.assert_matches_when_resident(SEMI_JOIN).await?;
        let result_before = fixture.query_lines(SEMI_JOIN).await?;
        fixture.execute_sql(statement).await?;
        fixture.assert_matches_baseline(SEMI_JOIN).await?;
        let result_after = fixture.query_lines(SEMI_JOIN).await?;
        ensure!(
            result_before != result_after,
            "`{statement}` did not change the result {result_after:?}"
        );
    }
    Ok(())
}

/// Successive tables have equal sizes, so that the allocator reuses their addresses.
pub async fn drop_and_create_again(fixture: &Fixture) -> TestResult {
    for first_value in 1000..1012 {
        let query =
            format!("SELECT value AS x FROM generate_series({first_value}, {first_value} + 9000)");
        fixture
            .execute_sql(&format!("CREATE TABLE numbers AS {query}"))
            .await?;
        fixture.assert_matches_when_resident(SUM_AND_MAX).await?;
        fixture.execute_sql("DROP TABLE numbers").await?;
    }
    Ok(())
}

pub async fn file_overwritten_at_the_same_size(fixture: &Fixture) -> TestResult {
    let directory = TempDir::new()?;
    let file = directory.path().join("numbers.parquet");
    fs::write(&file, encode_numbers(0..5001)?)?;
    create_table(fixture, "numbers", &file).await?;
    fixture.assert_matches_when_resident(SUM_AND_MAX).await?;
    let file_bytes = file.metadata()?.len();
    fs::write(&file, encode_numbers(1000..6001)?)?;
    ensure!(
        file.metadata()?.len() == file_bytes,
        "the file's size changed"
    );
    fixture.assert_matches_when_resident(SUM_AND_MAX).await?;
    assert_max_even_number(fixture, 6000).await
}

/// Two writes may fall within one tick of the file system's clock.
pub async fn file_overwritten_immediately(fixture: &Fixture) -> TestResult {
    let directory = TempDir::new()?;
    let file = directory.path().join("numbers.parquet");
    fs::write(&file, encode_numbers(0..101)?)?;
    create_table(fixture, "numbers", &file).await?;
    for first_value in (0..40).step_by(2) {
        fs::write(&file, encode_numbers(first_value..first_value + 101)?)?;
        assert_max_even_number(fixture, first_value + 100).await?;
    }
    fixture.assert_matches_on_gpu(SUM_AND_MAX).await.map(drop)
}

/// Makes the only file of a directory resident, and then adds a second file.
async fn create_table_and_add_file(fixture: &Fixture) -> TestResult<TempDir> {
    let directory = TempDir::with_prefix("numbers")?;
    fs::write(directory.path().join("a.parquet"), encode_numbers(0..5001)?)?;
    create_table(fixture, "numbers", directory.path().join("")).await?;
    fixture.assert_matches_when_resident(SUM_AND_MAX).await?;
    fs::write(
        directory.path().join("b.parquet"),
        encode_numbers(5001..9001)?,
    )?;
    fixture.assert_matches_when_resident(SUM_AND_MAX).await?;
    Ok(directory)
}

pub async fn files_added_and_removed(fixture: &Fixture) -> TestResult {
    let fixture =
        &fixture.with_runtime(RuntimeEnvBuilder::new().with_object_list_cache_limit(0))?;
    let directory = create_table_and_add_file(fixture).await?;
    assert_max_even_number(fixture, 9000).await?;
    fs::remove_file(directory.path().join("b.parquet"))?;
    fixture.assert_matches_when_resident(SUM_AND_MAX).await?;
    assert_max_even_number(fixture, 5000).await
}

/// DataFusion still scans the deleted file and fails. Its resident columns must not be used.
pub async fn files_added_and_removed_behind_a_cached_listing(fixture: &Fixture) -> TestResult {
    let directory = create_table_and_add_file(fixture).await?;
    fs::remove_file(directory.path().join("a.parquet"))?;
    let cached = fixture.query_lines(SUM_AND_MAX).await.ok();
    fixture.set_option("gpu.cache", "false").await?;
    let uncached = fixture.query_lines(SUM_AND_MAX).await.ok();
    ensure!(
        cached == uncached,
        "{cached:?} with the cache, {uncached:?} without"
    );
    Ok(())
}

pub async fn same_path_with_two_schemas(fixture: &Fixture) -> TestResult {
    let directory = TempDir::new()?;
    let file = directory.path().join("numbers.parquet");
    fs::write(&file, encode_numbers(0..5001)?)?;
    for (table, columns) in [
        ("exact", "x BIGINT"),
        ("inexact", "x DOUBLE"),
        ("shifted", "absent BIGINT, x INT"),
    ] {
        create_table(fixture, &format!("{table}({columns})"), &file).await?;
    }
    fixture
        .assert_matches_when_resident("SELECT sum(x / 3) FROM exact")
        .await?;
    for sql in [
        "SELECT max(x / 3) FROM inexact",
        "SELECT sum(absent), sum(x * x * x) FROM shifted",
    ] {
        fixture.assert_matches_on_gpu(sql).await?;
        fixture.assert_matches_on_gpu(sql).await?;
    }
    fixture
        .assert_matches_when_resident("SELECT sum(x / 3) FROM exact")
        .await
        .map(drop)
}

pub async fn same_name_in_two_schemas(fixture: &Fixture) -> TestResult {
    fixture.execute_sql("CREATE SCHEMA other").await?;
    let copy = "CREATE TABLE other.facts AS SELECT id, k, 1008 - v AS v, s FROM facts";
    fixture.execute_sql(copy).await?;
    fixture.assert_matches_when_resident(SEMI_JOIN).await?;
    let other_schema_sql = SEMI_JOIN.replace("facts", "other.facts");
    fixture
        .assert_matches_when_resident(&other_schema_sql)
        .await
        .map(drop)
}

pub async fn second_run_uploads_nothing(fixture: &Fixture) -> TestResult {
    fixture.set_option("gpu.cache", "false").await?;
    let streamed = fixture.assert_matches_on_gpu(FILTER).await?;
    ensure!(streamed.upload_bytes > 0, "streaming uploaded nothing");
    let columns = list_resident_columns(fixture).await?;
    ensure!(
        columns.is_empty(),
        "{columns:?} are resident with gpu.cache = false"
    );
    fixture.set_option("gpu.cache", "true").await?;
    let upload_bytes = fixture
        .assert_matches_when_resident(FILTER)
        .await?
        .upload_bytes;
    ensure!(
        upload_bytes == 0,
        "the second run uploaded {upload_bytes} bytes"
    );
    Ok(())
}

pub async fn drop_frees_memory(fixture: &Fixture) -> TestResult {
    const SQL: &str = "SELECT sum(x) FROM numbers";
    fixture
        .execute_sql(&format_incompressible_table("numbers", "x", 50_000))
        .await?;
    fixture.assert_matches_when_resident(SQL).await?;
    let columns = list_resident_columns(fixture).await?;
    ensure!(columns == ["x"], "resident: {columns:?}");
    let batches = fixture.baseline.table("numbers").await?.collect().await?;
    let host_buffer = batches[0].column(0).to_data().buffers()[0].clone();
    drop(batches);
    fixture.execute_sql("DROP TABLE numbers").await?;
    let columns = list_resident_columns(fixture).await?;
    ensure!(columns.is_empty(), "still resident: {columns:?}");
    ensure!(
        wait_until(|| fixture.gpu.get_used_memory() == 0).await,
        "{} bytes of device memory are still allocated",
        fixture.gpu.get_used_memory()
    );
    ensure!(
        wait_until(|| host_buffer.strong_count() == 1).await,
        "the table's host buffer is still referenced"
    );
    Ok(())
}

pub async fn drop_frees_columns_loaded_by_insert(fixture: &Fixture) -> TestResult {
    let directory = tempfile::tempdir()?;
    let file = directory.path().join("t.parquet");
    fs::write(&file, encode_numbers(0..1000)?)?;
    create_table(fixture, "t", &file).await?;
    wait_until_files_are_cacheable(fixture).await?;
    fixture.execute_sql("CREATE TABLE copied(a BIGINT)").await?;
    fixture
        .execute_sql("INSERT INTO copied SELECT sum(x * 2) FROM t")
        .await?;
    ensure!(
        !list_resident_columns(fixture).await?.is_empty(),
        "INSERT made no column resident"
    );
    fixture.execute_sql("DROP TABLE t").await?;
    let remaining_columns = list_resident_columns(fixture).await?;
    ensure!(
        remaining_columns.is_empty(),
        "still resident: {remaining_columns:?}"
    );
    Ok(())
}

pub async fn pruned_lookup_loads_no_column(fixture: &Fixture) -> TestResult {
    const ROW_COUNT: usize = 100_000;
    let directory = TempDir::new()?;
    let file = directory.path().join("numbers.parquet");
    let copy = format!(
        "COPY (SELECT value AS x FROM generate_series(1, {ROW_COUNT}) ORDER BY x) TO '{}'
            OPTIONS ('format.max_row_group_size' '1000')",
        file.display()
    );
    fixture.baseline.sql(&copy).await?.collect().await?;
    wait_until_files_are_cacheable(fixture).await?;
    create_table(fixture, "numbers", &file).await?;
    for _ in 0..3 {
        let lookup = "SELECT x + 1 FROM numbers WHERE x = 54321";
        let input_bytes = fixture.assert_matches_on_gpu(lookup).await?.input_bytes;
        ensure!(
            input_bytes < ROW_COUNT,
            "the lookup read {input_bytes} bytes"
        );
    }
    let columns = list_resident_columns(fixture).await?;
    ensure!(columns.is_empty(), "the lookup loaded {columns:?}");
    fixture
        .assert_matches_when_resident(SUM_AND_MAX)
        .await
        .map(drop)
}

async fn set_memory_limit_to_16_mb(fixture: &Fixture) -> TestResult<usize> {
    fixture.set_option("gpu.memory_limit", "16M").await?;
    fixture.set_option("gpu.chunk_rows", "65536").await?;
    Ok(16 << 20)
}

pub async fn oversized_table_is_partially_resident(fixture: &Fixture) -> TestResult {
    const SQL: &str = "SELECT sum(x) FROM numbers";
    fixture
        .execute_sql(&format_incompressible_table("numbers", "x", 3_000_000))
        .await?;
    let limit_bytes = set_memory_limit_to_16_mb(fixture).await?;
    let first_bytes = fixture.assert_matches_on_gpu(SQL).await?.upload_bytes;
    // If a scan evicted its first segments to cache its last, each run would upload all of them.
    let later_bytes = fixture
        .assert_matches_when_resident(SQL)
        .await?
        .upload_bytes;
    ensure!(
        0 < later_bytes && later_bytes < first_bytes,
        "the first run uploaded {first_bytes} bytes, and a later run {later_bytes}"
    );
    let used_bytes = fixture.gpu.get_used_memory();
    ensure!(
        used_bytes <= limit_bytes,
        "{used_bytes} bytes are allocated, above the limit of {limit_bytes}"
    );
    Ok(())
}

pub async fn least_recently_used_column_is_evicted(fixture: &Fixture) -> TestResult {
    let format_scan = |table: usize| format!("SELECT sum(x{table}) FROM t{table}");
    set_memory_limit_to_16_mb(fixture).await?;
    for table in 0..10 {
        let create =
            format_incompressible_table(&format!("t{table}"), &format!("x{table}"), 250_000);
        fixture.baseline.sql(&create).await?;
        fixture.assert_matches_on_gpu(&format_scan(table)).await?;
        let upload_bytes = fixture
            .assert_matches_on_gpu(&format_scan(0))
            .await?
            .upload_bytes;
        ensure!(
            upload_bytes == 0,
            "table {table} evicted the most recently used table"
        );
    }
    for (table, is_evicted) in [(9, false), (8, false), (1, true)] {
        let upload_bytes = fixture
            .assert_matches_on_gpu(&format_scan(table))
            .await?
            .upload_bytes;
        ensure!(
            (upload_bytes > 0) == is_evicted,
            "reading table {table} again uploaded {upload_bytes} bytes"
        );
    }
    Ok(())
}

pub async fn changed_literals_reuse_kernels(fixture: &Fixture) -> TestResult {
    let format_query = |literal: u32| {
        format!(
            "SELECT sum(v + {literal}) FROM facts WHERE k > {literal} AND s ~ '[1-{literal}]\\d$'
                AND s <> 'item {literal}' AND v NOT IN (1, {literal}0, {literal}1, {literal}2, 99)"
        )
    };
    fixture.gpu.clear_kernel_cache();
    fixture
        .assert_matches_when_resident(&format_query(4))
        .await?;
    let report = fixture.assert_matches_on_gpu(&format_query(7)).await?;
    ensure!(report.kernels_launched > 0, "no kernel ran");
    let compile_count = report.kernels_compiled;
    ensure!(
        compile_count == 0,
        "changing the literals compiled {compile_count} kernels"
    );
    Ok(())
}
