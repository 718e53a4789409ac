//! Parquet files, decoded on the device.

use std::fs;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::compute::concat_batches;
use datafusion::arrow::datatypes::DataType;
use datafusion::execution::object_store::ObjectStoreUrl;
use datafusion::object_store::ObjectStoreExt;
use datafusion::object_store::local::LocalFileSystem;
use datafusion::object_store::memory::InMemory;
use datafusion::parquet::basic::{Compression, Encoding};
use datafusion::parquet::file::properties::{
    WriterProperties, WriterPropertiesBuilder, WriterVersion,
};
use datafusion::prelude::ParquetReadOptions;
use datafusion_cuda::GpuReport;
use tempfile::{TempDir, tempdir};

use super::fixture::Fixture;
use super::mock_store::MockStore;
use super::parquet_fixtures::{
    encode_batch, register_store, wait_until_files_are_cacheable, write_with_fixed_mtime,
};
use crate::harness::{TestReport, TestResult, ensure};
use crate::parquet::{check_mutants, list_column_chunk_ranges};

/// Every physical type, with long and short runs of values and of NULLs.
const ALL_TYPE_COLUMNS: &str = "i AS id, i * 6364136223846793005 AS scattered,
    CASE WHEN i % 500 > 200 THEN CAST(i % 256 - 128 AS TINYINT) END AS tiny,
    arrow_cast(4294967295 - i / 40, 'UInt32') AS unsigned,
    arrow_cast(i, 'UInt64') + arrow_cast('18446744073709000000', 'UInt64') AS huge,
    CAST(CAST(nullif(i % 11, 3) - 5 AS INT) AS DATE) AS day,
    nullif(i % 3, 1) = 0 AS flag, CAST(i % 50 AS REAL) / 4 AS single, nullif(i % 97, 0) / 7.0 AS double,
    CAST(i % 90 - 40 AS DECIMAL(7, 2)) AS cents, CAST(i - 1000 AS DECIMAL(22, 2)) AS long,
    CAST(nullif(i % 7, 0) - 3 AS DECIMAL(38, 30)) AS wide, CAST(NULL AS INT) AS all_null,
    CASE i % 5 WHEN 0 THEN '' WHEN 1 THEN 'Ünï😀' WHEN 2 THEN 'plain' END AS category,
    CASE WHEN i % 13 > 0 THEN repeat('né ', i % 9) || CAST(i AS VARCHAR) END AS description";
const BASIC_COLUMNS: &str =
    "i AS id, nullif(i % 10, 4) AS k, 'item ' || CAST(nullif(i % 30, 29) AS VARCHAR) AS s";

const FILTER_QUERY: &str = "SELECT * FROM t WHERE id % 7 <> 3";
const GROUP_BY_QUERY: &str = "SELECT s, count(k), sum(id) FROM t GROUP BY s";

async fn create_batch(
    fixture: &Fixture,
    columns: &str,
    row_count: usize,
) -> TestResult<RecordBatch> {
    let sql = format!("SELECT {columns} FROM range({row_count}) AS t(i) ORDER BY i");
    let batches = fixture.baseline.sql(&sql).await?.collect().await?;
    Ok(concat_batches(&batches[0].schema(), &batches)?)
}

fn create_snappy_properties() -> WriterPropertiesBuilder {
    WriterProperties::builder().set_compression(Compression::SNAPPY)
}

fn create_row_group_properties(row_count: usize) -> WriterPropertiesBuilder {
    create_snappy_properties().set_max_row_group_row_count(Some(row_count))
}

fn write_file(path: &Path, batch: &RecordBatch, properties: WriterPropertiesBuilder) -> TestResult {
    Ok(fs::write(path, encode_batch(batch, properties)?)?)
}

/// Registers `BASIC_COLUMNS` as `t`, in row groups of 500 rows. Returns the file's directory.
async fn create_multi_row_group_table(fixture: &Fixture, row_count: usize) -> TestResult<TempDir> {
    let (directory, batch) = (
        tempdir()?,
        create_batch(fixture, BASIC_COLUMNS, row_count).await?,
    );
    let path = directory.path().join("t.parquet");
    create_file_table(fixture, &path, &batch, create_row_group_properties(500)).await?;
    Ok(directory)
}

async fn register_table(
    fixture: &Fixture,
    path: &Path,
    options: ParquetReadOptions<'_>,
) -> TestResult {
    fixture.baseline.deregister_table("t")?;
    Ok(fixture
        .baseline
        .register_parquet("t", path.to_string_lossy(), options)
        .await?)
}

/// Writes `batch` to `path`, and registers the file as the table `t`.
async fn create_file_table(
    fixture: &Fixture,
    path: &Path,
    batch: &RecordBatch,
    properties: WriterPropertiesBuilder,
) -> TestResult {
    write_file(path, batch, properties)?;
    register_table(fixture, path, ParquetReadOptions::default()).await
}

async fn assert_device_decodes_streamed(fixture: &Fixture, sql: &str) -> TestResult<GpuReport> {
    fixture.set_option("gpu.cache", "false").await?;
    let report = fixture.assert_matches_on_gpu(sql).await?;
    ensure!(
        report.host_decoded_columns == 0,
        "the host decoded columns for {sql}"
    );
    Ok(report)
}

async fn assert_device_decodes_streamed_and_resident(fixture: &Fixture, sql: &str) -> TestResult {
    assert_device_decodes_streamed(fixture, sql).await?;
    wait_until_files_are_cacheable(fixture).await?;
    fixture.set_option("gpu.cache", "true").await?;
    let report = fixture.assert_matches_on_gpu(sql).await?;
    ensure!(report.resident_bytes > 0, "nothing was resident for {sql}");
    ensure!(
        report.host_decoded_columns == 0,
        "the host decoded resident columns for {sql}"
    );
    Ok(())
}

/// Writer properties that cover each page version, encoding and codec class, with small pages.
fn list_layouts() -> [WriterPropertiesBuilder; 5] {
    let create_v1_properties = || {
        create_row_group_properties(1100)
            .set_write_batch_size(50)
            .set_data_page_row_count_limit(333)
    };
    let create_v2_properties =
        || create_v1_properties().set_writer_version(WriterVersion::PARQUET_2_0);
    let create_delta_properties = || {
        let set_plain_encoding = |builder: WriterPropertiesBuilder, name: &str| {
            builder.set_column_encoding(name.into(), Encoding::PLAIN)
        };
        ["long", "wide", "category", "description"]
            .into_iter()
            .fold(create_v2_properties(), set_plain_encoding)
    };
    [
        create_v1_properties().set_compression(Compression::UNCOMPRESSED),
        create_v1_properties().set_dictionary_page_size_limit(600),
        create_delta_properties().set_dictionary_enabled(false),
        create_delta_properties().set_compression(Compression::ZSTD(Default::default())),
        create_v1_properties()
            .set_dictionary_enabled(false)
            .set_compression(Compression::LZ4_RAW),
    ]
}

pub async fn encodings_and_codecs(fixture: &Fixture) -> TestResult {
    let (directory, batch) = (
        tempdir()?,
        create_batch(fixture, ALL_TYPE_COLUMNS, 2500).await?,
    );
    for (layout_index, layout) in list_layouts().into_iter().enumerate() {
        create_file_table(
            fixture,
            &directory.path().join(format!("{layout_index}.parquet")),
            &batch,
            layout,
        )
        .await?;
        for sql in [
            FILTER_QUERY,
            "SELECT category, count(*), max(description) FROM t GROUP BY category",
        ] {
            let outcome = assert_device_decodes_streamed_and_resident(fixture, sql).await;
            outcome.map_err(|error| format!("layout {layout_index}: {error}"))?;
        }
    }
    Ok(())
}

pub async fn host_decoded_columns_are_merged_into_the_chunk(fixture: &Fixture) -> TestResult {
    let columns = format!("{BASIC_COLUMNS}, [i, 1] AS list");
    let (directory, batch) = (tempdir()?, create_batch(fixture, &columns, 900).await?);
    let layout = create_row_group_properties(300)
        .set_column_dictionary_enabled("s".into(), false)
        .set_column_encoding("s".into(), Encoding::DELTA_BYTE_ARRAY);
    create_file_table(fixture, &directory.path().join("t.parquet"), &batch, layout).await?;
    let host_decoded_count = fixture
        .assert_matches_on_gpu(FILTER_QUERY)
        .await?
        .host_decoded_columns;
    ensure!(
        host_decoded_count == 6,
        "the host decoded {host_decoded_count} column chunks, expected 6 (two per row group)"
    );
    Ok(())
}

pub async fn thousands_of_small_files(fixture: &Fixture) -> TestResult {
    let (directory, batch) = (
        tempdir()?,
        create_batch(fixture, BASIC_COLUMNS, 6000).await?,
    );
    for file_index in 0..2000 {
        let path = directory.path().join(format!("{file_index}.parquet"));
        write_file(
            &path,
            &batch.slice(file_index * 3, file_index % 4),
            create_snappy_properties(),
        )?;
    }
    register_table(fixture, directory.path(), ParquetReadOptions::default()).await?;
    assert_device_decodes_streamed(fixture, GROUP_BY_QUERY)
        .await
        .map(drop)
}

/// The column chunks, and one page, are larger than a buffer of the pinned buffer pool.
pub async fn one_huge_row_group(fixture: &Fixture) -> TestResult {
    let columns = "i * 6364136223846793005 AS id, i * 1442695040888963407 AS one_page, i / 50 AS k";
    let (directory, batch) = (tempdir()?, create_batch(fixture, columns, 600_000).await?);
    let layout = create_snappy_properties()
        .set_data_page_row_count_limit(usize::MAX)
        .set_column_dictionary_enabled("one_page".into(), false)
        .set_column_data_page_size_limit("one_page".into(), usize::MAX);
    create_file_table(fixture, &directory.path().join("t.parquet"), &batch, layout).await?;
    let sql = "SELECT sum(id % 1000), sum(one_page % 1000), sum(k) FROM t";
    assert_device_decodes_streamed(fixture, sql).await?;
    fixture.set_option("gpu.memory_limit", "16M").await?;
    let report = fixture.assert_matches_on_gpu(sql).await?;
    ensure!(
        report.host_decoded_columns > 0,
        "the host did not decode a row group that exceeds gpu.memory_limit"
    );
    Ok(())
}

pub async fn partitions_with_a_missing_column(fixture: &Fixture) -> TestResult {
    let (directory, batch) = (tempdir()?, create_batch(fixture, BASIC_COLUMNS, 700).await?);
    for (partition, columns) in [
        ("year=2020/region=east", &[0, 1, 2][..]),
        ("year=2020/region=west", &[0, 2]),
        ("year=2021/region=east", &[1, 0]),
    ] {
        let partition = directory.path().join(partition);
        fs::create_dir_all(&partition)?;
        write_file(
            &partition.join("t.parquet"),
            &batch.project(columns)?,
            create_row_group_properties(400),
        )?;
    }
    let keys = vec![
        ("year".into(), DataType::Int32),
        ("region".into(), DataType::Utf8),
    ];
    let options = ParquetReadOptions::default().table_partition_cols(keys);
    register_table(fixture, directory.path(), options).await?;
    for sql in [
        FILTER_QUERY,
        "SELECT region, s, sum(k), max(year) FROM t GROUP BY region, s",
        "SELECT id, s FROM t WHERE k IS NULL OR year > 2020 AND id < 9",
    ] {
        assert_device_decodes_streamed_and_resident(fixture, sql).await?;
    }
    Ok(())
}

pub async fn store_without_local_files(fixture: &Fixture) -> TestResult {
    let (directory, store) = (tempdir()?, Arc::new(InMemory::new()));
    let path = directory.path().join("t.parquet");
    write_file(
        &path,
        &create_batch(fixture, BASIC_COLUMNS, 2000).await?,
        create_row_group_properties(700),
    )?;
    store
        .put(&"t.parquet".into(), fs::read(path)?.into())
        .await?;
    fixture
        .baseline
        .register_object_store(ObjectStoreUrl::parse("memory://")?.as_ref(), store);
    register_table(
        fixture,
        "memory:///t.parquet".as_ref(),
        ParquetReadOptions::default(),
    )
    .await?;
    assert_device_decodes_streamed(fixture, GROUP_BY_QUERY)
        .await
        .map(drop)
}

pub async fn statistics_prune_row_groups(fixture: &Fixture) -> TestResult {
    let _directory = create_multi_row_group_table(fixture, 5000).await?;
    let full_scan_bytes = assert_device_decodes_streamed(fixture, FILTER_QUERY)
        .await?
        .upload_bytes;
    let lookup_bytes =
        assert_device_decodes_streamed(fixture, "SELECT * FROM t WHERE id BETWEEN 1200 AND 1210")
            .await?
            .upload_bytes;
    ensure!(
        lookup_bytes > 0 && lookup_bytes * 5 < full_scan_bytes,
        "a range lookup uploaded {lookup_bytes} of {full_scan_bytes} bytes"
    );
    Ok(())
}

pub async fn join_prunes_a_scan_that_started_early(fixture: &Fixture) -> TestResult {
    let columns = "i AS id, i * 6364136223846793005 AS scattered";
    let (directory, batch) = (tempdir()?, create_batch(fixture, columns, 400_000).await?);
    let layout = create_row_group_properties(10_000).set_dictionary_enabled(false);
    create_file_table(fixture, &directory.path().join("t.parquet"), &batch, layout).await?;
    fixture.set_option("gpu.chunk_rows", "30000").await?;
    let file_bytes = fs::metadata(directory.path().join("t.parquet"))?.len() as usize;
    // The keys are in most of the first chunk and little of the second, or in neither.
    for keys in ["k * 300 + 10000", "k + 333333"] {
        let sql = format!("SELECT scattered FROM dims JOIN t ON id = {keys}");
        let upload_bytes = assert_device_decodes_streamed(fixture, &sql)
            .await?
            .upload_bytes;
        ensure!(
            upload_bytes < file_bytes / 2,
            "{sql} uploaded {upload_bytes} of {file_bytes} bytes"
        );
    }
    Ok(())
}

pub async fn fallback_resumes_after_partial_output(fixture: &Fixture) -> TestResult {
    let directory = create_multi_row_group_table(fixture, 3000).await?;
    fixture.set_option("gpu.cache", "false").await?;
    fixture.set_option("gpu.chunk_rows", "500").await?;
    let error = fixture
        .expect_error("SELECT 10 / (id - 2700) FROM t")
        .await?;
    ensure!(
        error.contains("Divide by zero"),
        "expected a division by zero, got: {error}"
    );

    // `chmod` changes the file's version after some row groups were loaded.
    let (path, read_count) = (directory.path().join("t.parquet"), AtomicUsize::new(0));
    let local_store = Arc::new(LocalFileSystem::new_with_prefix(directory.path())?);
    let contents = fs::read(&path)?;
    write_with_fixed_mtime(&path, &contents)?;
    let is_armed = Arc::new(AtomicBool::new(false));
    let store = MockStore::wrap(local_store, {
        let is_armed = is_armed.clone();
        move || {
            if is_armed.load(SeqCst) && read_count.fetch_add(1, SeqCst) == 6 {
                let permissions = fs::metadata(&path).map(|metadata| metadata.permissions());
                (permissions.and_then(|permissions| fs::set_permissions(&path, permissions)))
                    .expect("the file's owner may set its permissions");
            }
            Ok(())
        }
    });
    register_store(fixture, "test://store", store)?;
    register_table(
        fixture,
        "test://store/t.parquet".as_ref(),
        Default::default(),
    )
    .await?;
    wait_until_files_are_cacheable(fixture).await?;
    fixture.assert_matches_on_gpu(FILTER_QUERY).await?;
    is_armed.store(true, SeqCst);
    let report = fixture.assert_matches_on_gpu(FILTER_QUERY).await?;
    ensure!(
        report.host_decoded_columns > 0,
        "host_decoded_columns = 0 after the file's version changed"
    );
    Ok(())
}

pub async fn corruption_error_names_the_file(fixture: &Fixture) -> TestResult {
    type Corruption = fn(&mut [u8]);
    fn find_first_string(chunk: &mut [u8]) -> &mut [u8] {
        let start = chunk.windows(4).position(|bytes| bytes == b"item");
        &mut chunk[start.expect("the first string is stored as a Snappy literal") - 4..]
    }
    let corruptions: [(&str, Corruption); 4] = [
        ("header", |chunk| chunk[..8].fill(0xff)),
        ("truncated", |chunk| {
            let kept_bytes = chunk.len() / 3;
            chunk[kept_bytes..].fill(0);
        }),
        ("length", |chunk| find_first_string(chunk)[2] = 0x7f),
        ("utf8", |chunk| find_first_string(chunk)[5] = 0xc0),
    ];
    let batch = create_batch(fixture, BASIC_COLUMNS, 1500).await?;
    for (name, corrupt_chunk) in corruptions {
        let (directory, name) = (tempdir()?, format!("{name}.parquet"));
        let path = directory.path().join(&name);
        write_file(
            &directory.path().join("an_intact_file.parquet"),
            &batch,
            create_snappy_properties(),
        )?;
        write_file(&path, &batch, create_row_group_properties(500))?;
        let mut bytes = fs::read(&path)?;
        corrupt_chunk(&mut bytes[list_column_chunk_ranges(&path)?[5].clone()]);
        fs::write(&path, bytes)?;
        wait_until_files_are_cacheable(fixture).await?;
        register_table(fixture, directory.path(), ParquetReadOptions::default()).await?;
        for (cache, sql) in [
            ("false", FILTER_QUERY),
            ("false", GROUP_BY_QUERY),
            ("true", GROUP_BY_QUERY),
        ] {
            fixture.set_option("gpu.cache", cache).await?;
            let error = fixture.expect_error(sql).await?;
            ensure!(
                error.contains(&name),
                "the error does not name {name}: {error}"
            );
        }
    }
    Ok(())
}

pub async fn mutated_pages(fixture: &Fixture) -> TestResult {
    let (directory, batch, test_report) = (
        tempdir()?,
        create_batch(fixture, ALL_TYPE_COLUMNS, 150).await?,
        TestReport::default(),
    );
    for (layout_index, layout) in list_layouts().into_iter().take(3).enumerate() {
        let path = directory.path().join(format!("{layout_index}.parquet"));
        write_file(&path, &batch, layout)?;
        let outcome = check_mutants(&path, &fixture.device, 0..60, &test_report).await;
        outcome.map_err(|error| format!("layout {layout_index}: {error}"))?;
    }
    for counter_name in [
        "mutants that return the baseline's rows",
        "mutants whose error names the file",
    ] {
        ensure!(
            test_report.get_counter(counter_name) > 0,
            "the counter `{counter_name}` is zero"
        );
    }
    Ok(())
}
