//! Queries for which DataFusion's result violates SQL semantics. The plugin's is correct, and is the
//! same for resident, streamed and host-decoded columns, and for every chunk size.

use std::fs;
use std::sync::Arc;

use datafusion::arrow::array::{DictionaryArray, Int32Array, Int64Array, RecordBatch, StringArray};
use datafusion::arrow::compute::concat_batches;
use datafusion::arrow::datatypes::{DataType, Field, Schema, TimeUnit};
use datafusion::arrow::ipc::writer::FileWriter;
use datafusion::parquet::basic::Encoding;
use datafusion::parquet::file::metadata::{ParquetMetaDataReader, ParquetMetaDataWriter};
use datafusion::parquet::file::properties::{
    EnabledStatistics, WriterProperties, WriterPropertiesBuilder,
};
use datafusion::parquet::file::statistics::Statistics;
use datafusion::prelude::ParquetReadOptions;
use tempfile::{TempDir, tempdir};

use super::fixture::Fixture;
use super::parquet_fixtures::{encode_batch, wait_until_files_are_cacheable};
use crate::harness::{TestResult, ensure};
use crate::result_set::ResultSet;
use crate::session;

/// The table `t` of one Parquet file with the columns `id`, which counts from 0, and `v`.
struct FileTable<'a> {
    fixture: &'a Fixture,
    directory: TempDir,
}

fn set_row_group_size(row_count: usize) -> WriterPropertiesBuilder {
    WriterProperties::builder().set_max_row_group_row_count(Some(row_count))
}

/// The device has no decoder for `encoding`, so a scan of only `v` uses DataFusion's reader.
fn set_host_encoding(
    properties: WriterPropertiesBuilder,
    encoding: Encoding,
) -> WriterPropertiesBuilder {
    properties
        .set_column_dictionary_enabled("v".into(), false)
        .set_column_encoding("v".into(), encoding)
}

impl<'a> FileTable<'a> {
    /// `query` returns `id` and `v`.
    async fn write_query(
        fixture: &'a Fixture,
        query: &str,
        properties: WriterPropertiesBuilder,
    ) -> TestResult<Self> {
        let batches = fixture.baseline.sql(query).await?.collect().await?;
        let batch = concat_batches(&batches[0].schema(), &batches)?;
        let directory = tempdir()?;
        let table = Self { fixture, directory };
        fs::write(table.get_path(), encode_batch(&batch, properties)?)?;
        Ok(table)
    }

    /// `values` are SQL expressions, which are cast to `arrow_type`.
    async fn write_values(
        fixture: &'a Fixture,
        arrow_type: &str,
        values: &[&str],
        properties: WriterPropertiesBuilder,
    ) -> TestResult<Self> {
        let rows = values.iter().enumerate();
        let rows: Vec<_> = rows
            .map(|(id, value)| format!("({id}, arrow_cast({value}, '{arrow_type}'))"))
            .collect();
        let sql = format!("SELECT * FROM (VALUES {}) t(id, v)", rows.join(", "));
        Self::write_query(fixture, &sql, properties).await
    }

    fn get_path(&self) -> String {
        let path = self.directory.path().join("t.parquet");
        path.to_string_lossy().into_owned()
    }

    /// Rewrites the footer with `statistics` for `v` in the last row group, as another writer would.
    fn replace_statistics(&self, statistics: Statistics) -> TestResult {
        let file = fs::File::open(self.get_path())?;
        let mut metadata = ParquetMetaDataReader::new()
            .parse_and_finish(&file)?
            .into_builder();
        let mut row_groups = metadata.take_row_groups();
        let chunk = &mut row_groups.last_mut().ok_or("no row group")?.columns_mut()[1];
        *chunk = (chunk.clone().into_builder().set_statistics(statistics)).build()?;
        // Readers find the last footer, and ignore the old one.
        let mut contents = fs::read(self.get_path())?;
        let metadata = metadata.set_row_groups(row_groups).build();
        ParquetMetaDataWriter::new(&mut contents, &metadata).finish()?;
        Ok(fs::write(self.get_path(), contents)?)
    }

    /// Registers the table with `v` as `table_type`, or else as the file's type.
    async fn register(&self, table_type: Option<DataType>) -> TestResult {
        let schema = table_type.map(|table_type| {
            let id = Field::new("id", DataType::Int64, true);
            Schema::new(vec![id, Field::new("v", table_type, true)])
        });
        let options = ParquetReadOptions {
            schema: schema.as_ref(),
            ..ParquetReadOptions::default()
        };
        let context = &self.fixture.baseline;
        context.deregister_table("t")?;
        (context.register_parquet("t", self.get_path(), options)).await?;
        wait_until_files_are_cacheable(self.fixture).await
    }

    /// Also checks `sql` with all columns resident, even if its own scan would not load them.
    async fn assert_result(&self, sql: &str, expected: &[&str]) -> TestResult {
        assert_result_in_all_modes(self.fixture, sql, expected).await?;
        let load_all = "SELECT count(id), count(v) FROM t WHERE id % 2 < 2";
        self.fixture.wait_until_resident(load_all).await?;
        let report = self.fixture.assert_gpu_result(sql, expected).await?;
        ensure!(report.resident_bytes > 0, "nothing was resident for {sql}");
        Ok(())
    }

    /// Also checks that the file triggers DataFusion's bug.
    async fn assert_bug_is_avoided(&self, sql: &str, expected: &[&str]) -> TestResult {
        assert_baseline_is_wrong(self.fixture, sql, expected).await?;
        self.assert_result(sql, expected).await
    }
}

async fn assert_baseline_is_wrong(fixture: &Fixture, sql: &str, expected: &[&str]) -> TestResult {
    let baseline = ResultSet::from_sql(&fixture.baseline, sql)
        .await?
        .format_lines();
    ensure!(
        baseline != expected,
        "the baseline's result is unexpectedly correct: {sql}"
    );
    Ok(())
}

/// Checks a first and a repeated run, without and with the cache, in small and default chunks.
async fn assert_result_in_all_modes(fixture: &Fixture, sql: &str, expected: &[&str]) -> TestResult {
    for (cache, chunk_rows) in [
        ("false", "3"),
        ("false", "auto"),
        ("true", "3"),
        ("true", "auto"),
    ] {
        fixture.set_option("gpu.cache", cache).await?;
        fixture.set_option("gpu.chunk_rows", chunk_rows).await?;
        for _ in 0..2 {
            (fixture.assert_gpu_result(sql, expected).await).map_err(|error| {
                format!("gpu.cache = {cache}, gpu.chunk_rows = {chunk_rows}: {error}")
            })?;
        }
    }
    Ok(())
}

async fn create_nan_table(fixture: &Fixture) -> TestResult<FileTable<'_>> {
    let values = ["1", "'NaN'", "2", "5", "6", "7"];
    let table = FileTable::write_values(fixture, "Float64", &values, set_row_group_size(3)).await?;
    table.register(None).await?;
    Ok(table)
}

pub async fn nan_under_a_join_filter(fixture: &Fixture) -> TestResult {
    let sql = "SELECT t.id FROM (VALUES (CAST('NaN' AS DOUBLE))) k(v) JOIN t ON t.v = k.v";
    let table = create_nan_table(fixture).await?;
    table.assert_bug_is_avoided(sql, &["1"]).await
}

/// DataFusion's result depends on when its dynamic filter is updated.
pub async fn nan_under_a_top_k_filter(fixture: &Fixture) -> TestResult {
    let sql = "SELECT id, v FROM t ORDER BY v DESC, id LIMIT 1";
    let table = create_nan_table(fixture).await?;
    table.assert_result(sql, &["1 NaN"]).await
}

/// DataFusion always prunes this NaN, so the GPU does too, also once the column is resident.
pub async fn nan_under_a_comparison(fixture: &Fixture) -> TestResult {
    let _table = create_nan_table(fixture).await?;
    let sql = "SELECT sum(id) FROM t WHERE v > 6.5";
    assert_result_in_all_modes(fixture, sql, &["5"]).await?;
    fixture
        .wait_until_resident("SELECT count(id), count(v) FROM t WHERE id % 2 < 2")
        .await?;
    fixture.assert_matches_on_gpu(sql).await.map(drop)
}

pub async fn nan_in_an_otherwise_constant_column(fixture: &Fixture) -> TestResult {
    let properties = set_host_encoding(set_row_group_size(3), Encoding::BYTE_STREAM_SPLIT);
    for properties in [set_row_group_size(3), properties] {
        let values = ["1", "'NaN'", "1"];
        let table = FileTable::write_values(fixture, "Float64", &values, properties).await?;
        table.register(None).await?;
        let sql = "SELECT count(*) FILTER (WHERE v <> 1) FROM t";
        table.assert_bug_is_avoided(sql, &["1"]).await?;
    }
    Ok(())
}

/// Old writers include NaN in the min and max statistics.
pub async fn nan_as_a_bound(fixture: &Fixture) -> TestResult {
    let values = ["'NaN'", "1", "2"];
    let table = FileTable::write_values(fixture, "Float64", &values, set_row_group_size(3)).await?;
    let nan = Some(f64::NAN);
    table.replace_statistics(Statistics::double(nan, nan, None, Some(0), false))?;
    table.register(None).await?;
    let sql = "SELECT sum(id) FROM t WHERE v = 2";
    table.assert_bug_is_avoided(sql, &["2"]).await
}

/// The condition on `id` makes the plugin use DataFusion's reader, for its page index.
pub async fn nan_in_a_page_that_the_index_prunes(fixture: &Fixture) -> TestResult {
    let query = "SELECT value AS id, CASE value WHEN 123 THEN CAST('NaN' AS DOUBLE)
        WHEN 60000 THEN 9 ELSE value % 2 END AS v FROM range(70000) ORDER BY id";
    let table = FileTable::write_query(
        fixture,
        query,
        set_row_group_size(70_000).set_data_page_row_count_limit(2000),
    )
    .await?;
    table.register(None).await?;
    let sql = "SELECT sum(id) FROM t WHERE id < 500 AND v > 5";
    for cache in ["false", "true"] {
        fixture.set_option("gpu.cache", cache).await?;
        let report = fixture.assert_matches_on_gpu(sql).await?;
        ensure!(
            report.host_decoded_columns > 0 && report.input_bytes < 70_000,
            "the page index was not used: {report:?}"
        );
    }
    fixture
        .wait_until_resident("SELECT count(id), count(v) FROM t WHERE id % 2 < 2")
        .await?;
    fixture.assert_matches_on_gpu(sql).await.map(drop)
}

pub async fn negative_zero_and_a_bloom_filter(fixture: &Fixture) -> TestResult {
    let properties = || set_row_group_size(3).set_bloom_filter_enabled(true);
    let host_properties = set_host_encoding(properties(), Encoding::BYTE_STREAM_SPLIT);
    for properties in [properties(), host_properties] {
        let values = ["-1", "'-0.0'", "1"];
        let table = FileTable::write_values(fixture, "Float64", &values, properties).await?;
        table.register(None).await?;
        let sql = "SELECT count(*) FROM t WHERE v = 0.0";
        table.assert_bug_is_avoided(sql, &["1"]).await?;
    }
    Ok(())
}

/// pyarrow omits the bounds of long strings, and DataFusion treats the other row group's as exact.
pub async fn row_group_without_string_bounds(fixture: &Fixture) -> TestResult {
    let properties = || set_row_group_size(2).set_statistics_enabled(EnabledStatistics::Chunk);
    let host_properties = set_host_encoding(properties(), Encoding::DELTA_BYTE_ARRAY);
    for properties in [properties(), host_properties] {
        let values = ["'a'", "'a'", "repeat('b', 5000)", "repeat('c', 5000)"];
        let table = FileTable::write_values(fixture, "Utf8", &values, properties).await?;
        table.replace_statistics(Statistics::byte_array(None, None, None, Some(0), false))?;
        table.register(None).await?;
        let sql = "SELECT id, length(v) FROM t ORDER BY id";
        let expected = ["0 1", "1 1", "2 5000", "3 5000"];
        table.assert_bug_is_avoided(sql, &expected).await?;
        let sql = "SELECT count(*) FROM t WHERE v > 'b'";
        table.assert_bug_is_avoided(sql, &["2"]).await?;

        // The CPU computes `md5`, but the scan below it must still be the plugin's.
        let sql = "SELECT count(*) FROM t WHERE md5(v) <> md5('a')";
        for cache in ["false", "true"] {
            fixture.set_option("gpu.cache", cache).await?;
            let result = ResultSet::from_sql(&fixture.gpu_session, sql).await?;
            let (lines, report) = (result.format_lines(), result.get_gpu_report());
            ensure!(
                lines == ["2"] && report.kernels_launched > 0 && report.redos == 0,
                "gpu.cache = {cache}: {sql} returned {lines:?} with {report:?}"
            );
        }
    }
    Ok(())
}

/// The deprecated bounds were computed by signed comparison.
pub async fn deprecated_bounds_of_unsigned_values(fixture: &Fixture) -> TestResult {
    let strings = Statistics::byte_array(Some("é".into()), Some("z".into()), None, Some(0), true);
    let integers = Statistics::int32(Some(-1), Some(7), None, Some(0), true);
    for (arrow_type, values, statistics) in [
        ("Utf8", ["'0'", "'1'", "'2'", "'é'", "'a'", "'z'"], strings),
        ("UInt32", ["0", "1", "2", "4294967295", "3", "7"], integers),
    ] {
        let table = FileTable::write_values(fixture, arrow_type, &values, set_row_group_size(3));
        let table = table.await?;
        table.replace_statistics(statistics)?;
        table.register(None).await?;
        let sql = format!("SELECT sum(id) FROM t WHERE v = {}", values[4]);
        table.assert_bug_is_avoided(&sql, &["4"]).await?;
    }
    Ok(())
}

pub async fn missing_null_count(fixture: &Fixture) -> TestResult {
    let values = ["1", "NULL", "3"];
    let table = FileTable::write_values(fixture, "Int64", &values, set_row_group_size(3)).await?;
    table.replace_statistics(Statistics::int64(Some(1), Some(3), None, None, false))?;
    table.register(None).await?;
    let sql = "SELECT sum(id) FROM t WHERE v IS NULL";
    table.assert_bug_is_avoided(sql, &["1"]).await
}

/// The table rounds both 1.25 and 1.30 to 1.3.
pub async fn decimal_with_a_smaller_scale_in_the_table(fixture: &Fixture) -> TestResult {
    let values = ["'1.25'", "'1.30'"];
    let table =
        FileTable::write_values(fixture, "Decimal128(4, 2)", &values, set_row_group_size(1));
    let table = table.await?;
    table.register(Some(DataType::Decimal128(10, 1))).await?;
    let sql = "SELECT id FROM t WHERE v = 1.3 ORDER BY id";
    table.assert_bug_is_avoided(sql, &["0", "1"]).await?;
    // Without `id`, DataFusion's reader does the whole scan.
    let sql = "SELECT count(*) FROM t WHERE v = 1.3";
    table.assert_bug_is_avoided(sql, &["2"]).await
}

pub async fn timestamp_with_another_unit_or_zone_in_the_table(fixture: &Fixture) -> TestResult {
    let zoned = DataType::Timestamp(TimeUnit::Millisecond, Some("+05:00".into()));
    for (table_type, bound) in [
        (
            DataType::Timestamp(TimeUnit::Nanosecond, None),
            "2024-01-01T00:00:00.0015",
        ),
        (zoned, "2024-01-01T00:00:00.002+05:00"),
    ] {
        let values = ["'2024-01-01T00:00:00.001'", "'2024-01-02T00:00:00'"];
        let table =
            FileTable::write_values(fixture, "Timestamp(ms)", &values, set_row_group_size(1));
        let table = table.await?;
        table.register(Some(table_type)).await?;
        let sql = format!("SELECT sum(id + 1) FROM t WHERE v < '{bound}'");
        table.assert_bug_is_avoided(&sql, &["1"]).await?;
    }
    Ok(())
}

/// Both values round to the same `REAL`.
pub async fn float_with_less_precision_in_the_table(fixture: &Fixture) -> TestResult {
    let values = ["0.1", "0.1000000001", "'NaN'", "0.2"];
    let table = FileTable::write_values(fixture, "Float64", &values, set_row_group_size(1)).await?;
    table.register(Some(DataType::Float32)).await?;
    let sql = "SELECT sum(id + 1) FROM t WHERE v = CAST(0.1 AS REAL)";
    table.assert_result(sql, &["3"]).await
}

pub async fn expression_that_does_not_preserve_order(fixture: &Fixture) -> TestResult {
    // With file statistics, planning fails on the negation of the minimum.
    for context in [&fixture.baseline, &fixture.gpu_session] {
        session::set_option(context, "datafusion.execution.collect_statistics", false)?;
    }
    let values = ["-1", "0", "1", "-9223372036854775808", "-7", "-6"];
    let table = FileTable::write_values(fixture, "Int64", &values, set_row_group_size(3)).await?;
    table.register(None).await?;
    for (condition, expected) in [("CAST(v AS BOOLEAN) < true", "1"), ("-v < -1", "3")] {
        let sql = format!("SELECT sum(id) FROM t WHERE {condition}");
        table.assert_bug_is_avoided(&sql, &[expected]).await?;
    }
    Ok(())
}

/// DataFusion evaluates the function on a scalar, which it truncates towards 1970.
pub async fn date_trunc_of_a_constant_column(fixture: &Fixture) -> TestResult {
    let values = ["'1969-12-31T23:59:59.9995'"; 2];
    let table = FileTable::write_values(fixture, "Timestamp(us)", &values, set_row_group_size(2));
    let table = table.await?;
    table.register(None).await?;
    let sql = "SELECT date_trunc('millisecond', v) FROM t";
    let expected = ["1969-12-31T23:59:59.999"; 2];
    table.assert_bug_is_avoided(sql, &expected).await
}

pub async fn not_in_over_a_null_dictionary_entry(fixture: &Fixture) -> TestResult {
    let entries = Arc::new(StringArray::from(vec![Some("a"), None, Some("b")]));
    let strings = DictionaryArray::new(Int32Array::from_iter_values(0..3), entries);
    let batch = RecordBatch::try_from_iter_with_nullable([
        (
            "id",
            Arc::new(Int64Array::from_iter_values(0..3)) as _,
            true,
        ),
        ("v", Arc::new(strings) as _, true),
    ])?;
    let directory = tempdir()?;
    let path = directory.path().join("t.arrow");
    let mut writer = FileWriter::try_new(fs::File::create(&path)?, &batch.schema())?;
    writer.write(&batch)?;
    writer.finish()?;
    let path = path.display();
    let create = format!("CREATE EXTERNAL TABLE t STORED AS ARROW LOCATION '{path}'");
    fixture.execute_sql(&create).await?;
    let sql = "SELECT id FROM t WHERE v NOT IN (SELECT v FROM t WHERE id = 0) ORDER BY id";
    assert_baseline_is_wrong(fixture, sql, &["2"]).await?;
    assert_result_in_all_modes(fixture, sql, &["2"]).await
}

/// DataFusion's result depends on the order of the rows.
pub async fn grouped_min_and_max_of_nan_and_zeros(fixture: &Fixture) -> TestResult {
    let create = "CREATE TABLE t AS SELECT column1 AS g, CAST(column2 AS DOUBLE) AS v
        FROM (VALUES (1, '1'), (1, 'NaN'), (2, '-0.0'), (2, '0.0'))";
    fixture.baseline.sql(create).await?;
    let sql = "SELECT g, min(v), max(v) FROM t GROUP BY g ORDER BY g";
    assert_result_in_all_modes(fixture, sql, &["1 1.0 NaN", "2 -0.0 0.0"]).await
}

/// Predicates for which the statistics are reliable must still prune row groups.
pub async fn reliable_statistics_still_prune(fixture: &Fixture) -> TestResult {
    let nanoseconds = DataType::Timestamp(TimeUnit::Nanosecond, None);
    fixture.set_option("gpu.cache", "false").await?;
    for (file_type, table_type, condition) in [
        ("Float64", None, "v = 7"),
        ("Float64", None, "v IN (7, -1, -2, -3)"),
        ("Float32", None, "v > 6.5 AND v < 7.5"),
        ("Float64", None, "v < 7.5 AND id % 1000 = 7"),
        ("Int32", Some(DataType::Int64), "v = 7"),
        (
            "Decimal128(9, 1)",
            Some(DataType::Decimal128(12, 2)),
            "v = 7",
        ),
        (
            "Timestamp(ms)",
            Some(nanoseconds),
            "id % 1000 = 7 AND v < '1970-01-01T00:00:01'",
        ),
    ] {
        let query = format!(
            "SELECT value AS id, arrow_cast(value, '{file_type}') AS v FROM range(10000) ORDER BY id"
        );
        let table = FileTable::write_query(fixture, &query, set_row_group_size(1000)).await?;
        table.register(table_type).await?;
        let sql = format!("SELECT sum(id) FROM t WHERE {condition}");
        let pruned_bytes = fixture.assert_gpu_result(&sql, &["7"]).await?.upload_bytes;
        let all_ids = "SELECT sum(id) FROM t WHERE id % 2 < 2";
        let all_bytes = fixture.assert_matches_on_gpu(all_ids).await?.upload_bytes;
        ensure!(
            pruned_bytes < all_bytes / 2,
            "{file_type}: {sql} uploaded {pruned_bytes} bytes, and a full scan {all_bytes}"
        );
    }
    Ok(())
}
