//! Allocation failures, compilation failures and context loss.

use std::sync::Arc;

use datafusion::execution::memory_pool::{
    GreedyMemoryPool, MemoryPool, PeakRecordingPool, UnboundedMemoryPool,
};
use datafusion::execution::runtime_env::RuntimeEnvBuilder;

use super::fixture::{
    FILTER, Fixture, JOIN_GROUP_SORT, WORKLOAD, format_incompressible_table, wait_until,
};
use super::streams::{StreamEnd, register_stream};
use crate::harness::{TestResult, ensure};
use crate::result_set::ResultSet;

/// Returns the fault injector of the fixture's device.
macro_rules! get_faults {
    ($fixture:expr) => {
        $fixture
            .gpu
            .faults()
            .ok_or("fault injection requires the emulator")?
    };
}

/// Runs `sql` once for each allocation that it makes, failing that one.
async fn fail_each_allocation(fixture: &Fixture, sql: &str, may_fail: bool) -> TestResult {
    let faults = get_faults!(fixture);
    fixture.assert_matches_on_gpu(sql).await?;
    fixture.assert_no_leak().await?;
    let initial_bytes = faults.live_byte_count();
    for allocation_index in 0.. {
        let initial_allocation_count = faults.allocation_count();
        faults.fail_allocation(Some(allocation_index));
        let outcome = if may_fail {
            assert_matches_or_is_out_of_memory(fixture, sql).await
        } else {
            fixture.assert_matches_baseline(sql).await.map(drop)
        };
        faults.fail_allocation(None);
        (outcome.and(fixture.assert_no_leak().await))
            .map_err(|error| format!("when allocation {allocation_index} fails: {error}"))?;
        if faults.allocation_count() - initial_allocation_count <= allocation_index {
            ensure!(allocation_index > 0, "{sql} allocates nothing");
            break;
        }
    }
    ensure!(
        wait_until(|| faults.live_byte_count() <= initial_bytes).await,
        "{} bytes are live, but {initial_bytes} were before fault injection",
        faults.live_byte_count()
    );
    fixture.assert_matches_on_gpu(sql).await.map(drop)
}

async fn assert_matches_or_is_out_of_memory(fixture: &Fixture, sql: &str) -> TestResult {
    match ResultSet::from_sql(&fixture.gpu_session, sql).await {
        Ok(result_set) => {
            fixture
                .assert_result_matches_baseline(sql, &result_set)
                .await
        }
        Err(error) => {
            let message = error.to_string().to_lowercase();
            ensure!(
                message.contains("memory") || message.contains("exhausted"),
                "expected an out-of-memory error, got: {error}"
            );
            Ok(())
        }
    }
}

/// Shrinks `facts` first, because each query runs once per allocation.
async fn fail_each_allocation_of_the_workload(fixture: &Fixture) -> TestResult {
    fixture
        .execute_sql("DELETE FROM facts WHERE id > 4500")
        .await?;
    let outer_join =
        "SELECT count(DISTINCT s), count(name) FROM facts f FULL JOIN dims d ON f.v = d.k";
    let top_k = "SELECT id, s FROM facts WHERE k < 9 UNION ALL SELECT -k, name FROM dims
        ORDER BY s DESC, id LIMIT 5";
    for sql in WORKLOAD.into_iter().chain([outer_join, top_k]) {
        fail_each_allocation(fixture, sql, false).await?;
    }
    Ok(())
}

pub async fn each_allocation_fails_resident(fixture: &Fixture) -> TestResult {
    fail_each_allocation_of_the_workload(fixture).await
}

pub async fn each_allocation_fails_streamed(fixture: &Fixture) -> TestResult {
    fixture.set_option("gpu.cache", "false").await?;
    fixture.set_option("gpu.chunk_rows", "3001").await?;
    fail_each_allocation_of_the_workload(fixture).await
}

/// If the input cannot be replayed, an out-of-memory error is also a valid outcome.
pub async fn allocation_fails_over_a_stream(fixture: &Fixture) -> TestResult {
    register_stream(fixture, "stream", 3, StreamEnd::End)?;
    fail_each_allocation(fixture, "SELECT x + 1 FROM stream WHERE x % 7 = 0", false).await?;
    fail_each_allocation(fixture, "SELECT x % 7, sum(x) FROM stream GROUP BY 1", true).await
}

pub async fn another_process_occupies_device_memory(fixture: &Fixture) -> TestResult {
    let (faults, total_bytes) = (get_faults!(fixture), fixture.gpu.info().total_memory);
    for free_bytes in [64 << 20, 100 << 10, 0] {
        fixture.assert_no_leak().await?;
        faults.set_external_memory_usage(total_bytes - free_bytes);
        for sql in WORKLOAD {
            let is_on_gpu = fixture
                .assert_matches_baseline(sql)
                .await?
                .is_fully_on_gpu();
            ensure!(
                is_on_gpu || free_bytes < 64 << 20,
                "64 MB is not enough for {sql}"
            );
            ensure!(!is_on_gpu || free_bytes > 0, "{sql} ran on a full device");
        }
    }
    faults.set_external_memory_usage(0);
    fixture
        .assert_matches_on_gpu(JOIN_GROUP_SORT)
        .await
        .map(drop)
}

async fn assert_workload_falls_back(fixture: &Fixture) -> TestResult {
    for cache in ["true", "false"] {
        fixture.set_option("gpu.cache", cache).await?;
        for sql in WORKLOAD {
            let is_on_gpu = fixture
                .assert_matches_baseline(sql)
                .await?
                .is_fully_on_gpu();
            ensure!(
                !is_on_gpu,
                "{sql} ran on the GPU despite the injected fault"
            );
        }
    }
    Ok(())
}

pub async fn compile_fails(fixture: &Fixture) -> TestResult {
    let faults = get_faults!(fixture);
    fixture.gpu.clear_kernel_cache();
    faults.fail_compiles(true);
    assert_workload_falls_back(fixture).await?;
    fixture.set_option("gpu.fallback", "error").await?;
    let error = fixture.expect_error(FILTER).await?;
    ensure!(
        error.contains("compile"),
        "expected a compilation error, got: {error}"
    );
    faults.fail_compiles(false);
    // A compilation failure may be cached, so that later queries do not repeat it.
    fixture.gpu.clear_kernel_cache();
    fixture.assert_matches_on_gpu(FILTER).await.map(drop)
}

pub async fn compile_times_out(fixture: &Fixture) -> TestResult {
    let faults = get_faults!(fixture);
    fixture.set_option("gpu.compile_timeout_ms", "100").await?;
    fixture.gpu.clear_kernel_cache();
    faults.hang_compiles(true);
    let outcome = assert_workload_falls_back(fixture).await;
    faults.hang_compiles(false);
    outcome?;
    fixture.gpu.clear_kernel_cache();
    fixture
        .clone_with_new_session()?
        .assert_matches_on_gpu(FILTER)
        .await
        .map(drop)
}

pub async fn context_is_lost(fixture: &Fixture) -> TestResult {
    fixture
        .assert_matches_when_resident(JOIN_GROUP_SORT)
        .await?;
    let plan = fixture.gpu_session.sql(JOIN_GROUP_SORT).await?;
    let plan = plan.create_physical_plan().await?;
    get_faults!(fixture).lose_context();
    let result_set = ResultSet::from_physical_plan(&fixture.gpu_session.state(), plan).await?;
    fixture
        .assert_result_matches_baseline(JOIN_GROUP_SORT, &result_set)
        .await?;
    drop(result_set);
    assert_workload_falls_back(fixture).await?;
    let problems = fixture.query_lines("SELECT 1 FROM gpu_devices() WHERE problem <> ''");
    ensure!(
        !problems.await?.is_empty(),
        "gpu_devices() reports no problem"
    );
    Ok(())
}

pub async fn memory_limit_of_64_mb(fixture: &Fixture) -> TestResult {
    fixture.set_option("gpu.memory_limit", "64M").await?;
    for sql in WORKLOAD {
        fixture.assert_matches_on_gpu(sql).await?;
    }
    fixture
        .baseline
        .sql(&format_incompressible_table("numbers", "x", 9_000_000))
        .await?;
    // Two inputs exceed the limit: a scan, which can stream, and a build side, which cannot.
    fixture
        .assert_matches_on_gpu("SELECT sum(x) FROM numbers WHERE x > 0")
        .await?;
    let create_wide_table = "CREATE TABLE wide AS
        SELECT value AS id, repeat('x', 4000) || value AS text FROM range(20000)";
    fixture.baseline.sql(create_wide_table).await?;
    let join = "SELECT count(*) FROM wide a JOIN wide b ON a.id = b.id AND a.text >= b.text";
    fixture.assert_matches_baseline(join).await?;
    let used_bytes = fixture.gpu.get_used_memory();
    ensure!(
        used_bytes <= 64 << 20,
        "{used_bytes} bytes are allocated with gpu.memory_limit = 64M"
    );
    Ok(())
}

pub async fn host_buffers_count_against_the_pool(fixture: &Fixture) -> TestResult {
    // With one partition, DataFusion reserves no memory for a projection.
    const SQL: &str = "SELECT x * 3 FROM stream";
    register_stream(fixture, "stream", 20, StreamEnd::End)?;
    let pool = Arc::new(PeakRecordingPool::new(Arc::new(
        UnboundedMemoryPool::default(),
    )));
    let monitored_fixture =
        fixture.with_runtime(RuntimeEnvBuilder::new().with_memory_pool(pool.clone()))?;
    monitored_fixture
        .set_option("datafusion.execution.target_partitions", "1")
        .await?;
    let result_set = ResultSet::from_sql(&monitored_fixture.gpu_session, SQL).await?;
    ensure!(
        result_set.get_gpu_report().is_fully_on_gpu(),
        "{SQL} ran on the CPU"
    );
    fixture
        .assert_result_matches_baseline(SQL, &result_set)
        .await?;
    drop(result_set);
    ensure!(
        pool.peak_reserved() > 0,
        "the pool's peak reservation is 0 bytes"
    );
    ensure!(
        wait_until(|| pool.reserved() == 0).await,
        "{} bytes are still reserved",
        pool.reserved()
    );

    let small_pool = Arc::new(GreedyMemoryPool::new(1024));
    let mut limited_fixture =
        fixture.with_runtime(RuntimeEnvBuilder::new().with_memory_pool(small_pool))?;
    limited_fixture
        .set_option("datafusion.execution.target_partitions", "1")
        .await?;
    limited_fixture.baseline = fixture.baseline.clone();
    assert_matches_or_is_out_of_memory(&limited_fixture, SQL).await
}
