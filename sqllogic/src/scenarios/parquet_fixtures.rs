//! Parquet files and tables for the scenarios about the cache and pruning.

use std::fs;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use datafusion::arrow::array::{ArrayRef, Int64Array, RecordBatch};
use datafusion::execution::object_store::ObjectStoreUrl;
use datafusion::object_store::ObjectStore;
use datafusion::parquet::arrow::ArrowWriter;
use datafusion::parquet::file::properties::{
    EnabledStatistics, WriterProperties, WriterPropertiesBuilder,
};
use datafusion_cuda::GpuReport;

use super::fixture::Fixture;
use crate::harness::TestResult;

/// The result is the greatest even number in the table `numbers`.
pub const MAX_EVEN_NUMBER: &str = "SELECT max(x) FROM numbers WHERE x % 2 = 0";

/// The mtime of every file that `write_with_fixed_mtime` writes, in three formats.
pub const FIXED_UNIX_SECONDS: u64 = 1_704_067_200;
pub const FIXED_HTTP_DATE: &str = "Mon, 01 Jan 2024 00:00:00 GMT";
pub const FIXED_RFC3339_DATE: &str = "2024-01-01T00:00:00Z";

pub fn get_fixed_mtime() -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_secs(FIXED_UNIX_SECONDS)
}

pub fn encode_batch(
    batch: &RecordBatch,
    properties: WriterPropertiesBuilder,
) -> TestResult<Vec<u8>> {
    let mut writer = ArrowWriter::try_new(Vec::new(), batch.schema(), Some(properties.build()))?;
    writer.write(batch)?;
    Ok(writer.into_inner()?)
}

/// A file with `values` in the column `x`. Its size depends only on the row count.
pub fn encode_numbers_with(
    values: Range<i64>,
    statistics: EnabledStatistics,
) -> TestResult<Vec<u8>> {
    let values: ArrayRef = Arc::new(Int64Array::from_iter_values(values));
    let properties = WriterProperties::builder()
        .set_dictionary_enabled(false)
        .set_statistics_enabled(statistics);
    encode_batch(&RecordBatch::try_from_iter([("x", values)])?, properties)
}

/// A file without statistics, so that its footer also depends only on the row count.
pub fn encode_numbers(values: Range<i64>) -> TestResult<Vec<u8>> {
    encode_numbers_with(values, EnabledStatistics::None)
}

/// A file of fixed size and footer, for which `MAX_EVEN_NUMBER` returns the even number `max`.
pub fn encode_numbers_up_to(max: i64) -> TestResult<Vec<u8>> {
    encode_numbers(max - 1000..max + 1)
}

/// Overwrites `path` in place, as `cp -p` does with files that have equal mtimes.
pub fn write_with_fixed_mtime(path: &Path, contents: &[u8]) -> TestResult {
    fs::write(path, contents)?;
    let file = fs::File::options().write(true).open(path)?;
    Ok(file.set_modified(get_fixed_mtime())?)
}

/// `table` may include a column list.
pub async fn create_table(
    fixture: &Fixture,
    table: &str,
    location: impl AsRef<Path>,
) -> TestResult {
    let location = location.as_ref().display();
    let sql = format!("CREATE EXTERNAL TABLE {table} STORED AS PARQUET LOCATION '{location}'");
    fixture.execute_sql(&sql).await
}

pub fn register_store(fixture: &Fixture, url: &str, store: Arc<dyn ObjectStore>) -> TestResult {
    let url = ObjectStoreUrl::parse(url)?;
    fixture
        .gpu_session
        .register_object_store(url.as_ref(), store);
    Ok(())
}

/// The location of `numbers.parquet` once `store` is registered as `test://store`. DataFusion finds
/// a file in a `PrefixStore` only by listing its directory.
pub fn get_table_location(store: &Arc<dyn ObjectStore>) -> &'static str {
    if store.to_string().contains("PrefixObjectStore") {
        "test://store/"
    } else {
        "test://store/numbers.parquet"
    }
}

/// An isolated session whose table `numbers` is `numbers.parquet` in `store`. The store's URL is
/// the same in all such sessions.
pub async fn create_session_with_store(
    fixture: &Fixture,
    store: Arc<dyn ObjectStore>,
) -> TestResult<Fixture> {
    let session = fixture.create_isolated_session()?;
    let location = get_table_location(&store);
    register_store(&session, "test://store", store)?;
    create_table(&session, "numbers", location).await?;
    Ok(session)
}

pub async fn assert_max_number(fixture: &Fixture, expected: i64) -> TestResult<GpuReport> {
    let expected = expected.to_string();
    fixture
        .assert_gpu_result(MAX_EVEN_NUMBER, &[&expected])
        .await
}

/// Returns once every local file that was written before the call is old enough to be cached.
pub async fn wait_until_files_are_cacheable(fixture: &Fixture) -> TestResult {
    let (directory, session) = (tempfile::tempdir()?, fixture.create_isolated_session()?);
    let path = directory.path().join("probe.parquet");
    fs::write(&path, encode_numbers_up_to(2000)?)?;
    create_table(&session, "numbers", &path).await?;
    session.wait_until_resident(MAX_EVEN_NUMBER).await?;
    session.execute_sql("DROP TABLE numbers").await
}

/// The distinct values of the `gpu_cache()` column `name`, in ascending order.
pub async fn list_cache_values(fixture: &Fixture, name: &str) -> TestResult<Vec<String>> {
    let observer = fixture.clone_with_new_session()?;
    observer.set_option("gpu.mode", "off").await?;
    let sql = format!(r#"SELECT DISTINCT "{name}" FROM gpu_cache() ORDER BY 1"#);
    observer.query_lines(&sql).await
}
