//! Large results: a device that fails while they are read, and dictionaries with narrow keys.

use std::sync::Arc;
use std::time::Duration;

use datafusion::arrow::array::{
    Array, ArrayRef, AsArray, DictionaryArray, Int8Array, Int64Array, RecordBatch, StringArray,
};
use datafusion::arrow::compute::{concat_batches, sum};
use datafusion::arrow::datatypes::Int64Type;
use datafusion::datasource::MemTable;
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::parquet::arrow::ArrowWriter;
use datafusion::physical_plan::{ExecutionPlan, collect, execute_stream};
use datafusion_cuda::{GpuReport, warm_ups_done};
use futures::{StreamExt, TryStreamExt};

use super::fixture::Fixture;
use crate::harness::{TestResult, ensure};
use crate::result_set::ResultSet;

const ROW_COUNT: i64 = 60_000;
/// Has ten rows for each row of `numbers`.
const SELF_JOIN: &str = "SELECT a.id, b.id AS other FROM numbers a JOIN numbers b USING (k)";

async fn create_numbers_table(fixture: &Fixture) -> TestResult {
    let query = format!("SELECT value AS id, value / 10 AS k FROM range({ROW_COUNT})");
    fixture
        .baseline
        .sql(&format!("CREATE TABLE numbers AS {query}"))
        .await?;
    Ok(())
}

/// Repeats `sql` under `auto`, doubling its CPU run time each time, until its plan uses the GPU.
async fn plan_on_gpu_under_auto(
    fixture: &Fixture,
    sql: &str,
) -> TestResult<Arc<dyn ExecutionPlan>> {
    fixture.set_option("gpu.mode", "auto").await?;
    for exponent in 0..10 {
        let plan = fixture
            .gpu_session
            .sql(sql)
            .await?
            .create_physical_plan()
            .await?;
        if !GpuReport::of(&plan).gpu_operators.is_empty() {
            return Ok(plan);
        }
        let mut stream = execute_stream(plan, fixture.gpu_session.task_ctx())?;
        stream.next().await.ok_or("the query produced no batch")??;
        tokio::time::sleep(Duration::from_millis(100 << exponent)).await;
        drop(stream);
        warm_ups_done().await;
    }
    Err(format!("auto never placed {sql} on the GPU").into())
}

/// Loses the context after the first batch, and checks that each `id` occurs `repeat_count` times.
async fn check_context_loss(
    fixture: &Fixture,
    plan: Arc<dyn ExecutionPlan>,
    repeat_count: i64,
) -> TestResult {
    let mut stream = execute_stream(plan.clone(), fixture.gpu_session.task_ctx())?;
    let first_batch = stream.next().await.ok_or("the query produced no batch")??;
    let report = GpuReport::of(&plan);
    ensure!(
        report.kernels_launched > 0 && report.redos == 0,
        "{report:?}"
    );
    fixture
        .gpu
        .faults()
        .ok_or("fault injection requires the emulator")?
        .lose_context();

    let batches = [vec![first_batch], stream.try_collect().await?].concat();
    let rows = concat_batches(&plan.schema(), &batches)?;
    let actual = (
        rows.num_rows() as i64,
        sum(rows.column(0).as_primitive::<Int64Type>()),
    );
    let expected = (
        repeat_count * ROW_COUNT,
        Some(repeat_count * (0..ROW_COUNT).sum::<i64>()),
    );
    ensure!(
        actual == expected,
        "the row count and sum are {actual:?}, not {expected:?}"
    );
    Ok(())
}

pub async fn auto_survives_context_loss_during_a_join_result(fixture: &Fixture) -> TestResult {
    create_numbers_table(fixture).await?;
    fixture.set_option("gpu.memory_limit", "16M").await?;
    check_context_loss(
        fixture,
        plan_on_gpu_under_auto(fixture, SELF_JOIN).await?,
        10,
    )
    .await
}

pub async fn filter_survives_context_loss_during_its_result(fixture: &Fixture) -> TestResult {
    create_numbers_table(fixture).await?;
    fixture.set_option("gpu.chunk_rows", "20000").await?;
    let sql = "SELECT id, repeat('x', 1000) || k FROM numbers WHERE id + k >= 0";
    let plan = fixture
        .gpu_session
        .sql(sql)
        .await?
        .create_physical_plan()
        .await?;
    check_context_loss(fixture, plan, 1).await
}

pub async fn auto_falls_back_when_a_result_exceeds_its_buffer(fixture: &Fixture) -> TestResult {
    create_numbers_table(fixture).await?;
    let plan = plan_on_gpu_under_auto(fixture, SELF_JOIN).await?;
    let limited_fixture =
        fixture.with_runtime(RuntimeEnvBuilder::new().with_memory_limit(16 << 20, 1.0))?;
    let batches = collect(plan.clone(), limited_fixture.gpu_session.task_ctx()).await?;
    let row_count: usize = batches.iter().map(RecordBatch::num_rows).sum();
    let report = GpuReport::of(&plan);
    ensure!(
        row_count as i64 == 10 * ROW_COUNT,
        "the result has {row_count} rows"
    );
    ensure!(
        report.kernels_launched > 0 && report.redos == 1,
        "{report:?}"
    );
    Ok(())
}

/// Rows with 120 categories and Int8 keys, in order of category: as strings, which kernels read,
/// and as integers, which pass through.
fn create_categorical_batch() -> TestResult<RecordBatch> {
    let keys =
        Int8Array::from_iter((0..ROW_COUNT).map(|id| (id % 97 > 0).then_some((id / 500) as i8)));
    let names = StringArray::from_iter_values((0..120).map(|key| format!("category {key}")));
    let codes = Int64Array::from_iter_values((0..120).map(|key| key * 1000));
    let columns: [(_, ArrayRef); _] = [
        ("id", Arc::new(Int64Array::from_iter_values(0..ROW_COUNT))),
        (
            "name",
            Arc::new(DictionaryArray::try_new(keys.clone(), Arc::new(names))?),
        ),
        (
            "code",
            Arc::new(DictionaryArray::try_new(keys, Arc::new(codes))?),
        ),
    ];
    Ok(RecordBatch::try_from_iter(columns)?)
}

pub async fn narrow_dictionaries_can_be_concatenated(fixture: &Fixture) -> TestResult {
    let batch = create_categorical_batch()?;
    let slices = (0..60)
        .map(|index| batch.slice(index * 1000, 1000))
        .collect();
    let table = MemTable::try_new(batch.schema(), vec![slices])?;
    fixture
        .baseline
        .register_table("in_memory", Arc::new(table))?;

    let (file, file_batch) = (
        tempfile::NamedTempFile::with_suffix(".parquet")?,
        batch.project(&[0, 1])?,
    );
    let mut writer = ArrowWriter::try_new(file.reopen()?, file_batch.schema(), None)?;
    writer.write(&file_batch)?;
    writer.close()?;
    let path = file.path().to_string_lossy();
    fixture
        .baseline
        .register_parquet("in_file", path, Default::default())
        .await?;

    fixture.set_option("gpu.chunk_rows", "7000").await?;
    for cache in ["true", "false"] {
        fixture.set_option("gpu.cache", cache).await?;
        for sql in [
            "SELECT id, name FROM in_memory WHERE id % 3 > 0",
            "SELECT name AS renamed, code FROM in_memory WHERE id % 3 > 0",
            "SELECT name FROM in_file WHERE id % 3 > 0",
            "SELECT in_memory.name, code FROM in_memory JOIN dims ON id % 50 = k",
            "SELECT name, facts.id FROM in_file JOIN facts ON in_file.id / 3 = facts.id",
        ] {
            let plan = fixture
                .gpu_session
                .sql(sql)
                .await?
                .create_physical_plan()
                .await?;
            let batches = collect(plan.clone(), fixture.gpu_session.task_ctx()).await?;
            ensure!(
                GpuReport::of(&plan).is_fully_on_gpu(),
                "{sql} ran on the CPU"
            );
            for column_index in 0..plan.schema().fields().len() {
                let columns = batches.iter().map(|batch| batch.column(column_index));
                let dictionaries = columns.filter_map(|column| column.as_any_dictionary_opt());
                let values: Vec<_> = dictionaries
                    .map(|column| column.values().to_data())
                    .collect();
                let is_shared = values.iter().all(|other| other.ptr_eq(&values[0]));
                ensure!(
                    is_shared,
                    "column {column_index} of {sql} has several dictionaries"
                );
            }
            concat_batches(&plan.schema(), &batches)?;
            fixture
                .assert_result_matches_baseline(
                    sql,
                    &ResultSet::from_sql(&fixture.gpu_session, sql).await?,
                )
                .await?;
        }
    }
    Ok(())
}
