//! Joins, aggregates and sorts that exceed `gpu.memory_limit`.

use std::sync::Arc;

use datafusion::execution::memory_pool::{PeakRecordingPool, UnboundedMemoryPool};
use datafusion::execution::runtime_env::RuntimeEnvBuilder;

use super::fixture::Fixture;
use crate::harness::{TestResult, ensure};

const MEMORY_LIMIT_BYTES: usize = 3 << 20;
const GROUP_BY_QUERY: &str = "SELECT count(*), sum(n), sum(total % 1000), max(last) FROM
    (SELECT k, count(*) AS n, sum(id) AS total, max(s) AS last FROM big GROUP BY k)";

/// Creates the table `big`, with sparse, NULL and duplicate keys, and sets a memory limit below
/// its size.
async fn create_oversized_table(fixture: &Fixture) -> TestResult {
    let create_table = "CREATE TABLE big AS SELECT value AS id, nullif(value % 110000, 9) * 6364136223846793005 AS k,
        'row ' || CAST(value AS VARCHAR) AS s FROM range(120000)";
    fixture.baseline.sql(create_table).await?;
    fixture
        .set_option(
            "gpu.memory_limit",
            &format!("{}M", MEMORY_LIMIT_BYTES >> 20),
        )
        .await?;
    fixture.set_option("gpu.cache", "false").await
}

async fn assert_spills_and_matches_baseline(fixture: &Fixture, sql: &str) -> TestResult {
    let report = fixture.assert_matches_on_gpu(sql).await?;
    ensure!(
        report.download_bytes > MEMORY_LIMIT_BYTES / 4,
        "nothing was spilled for {sql}"
    );
    Ok(())
}

pub async fn joins_run_in_passes(fixture: &Fixture) -> TestResult {
    create_oversized_table(fixture).await?;
    for sql in [
        "SELECT count(*), count(a.id), sum(a.id - 2 * b.id), max(a.s), min(b.s) FROM big a FULL JOIN big b ON a.k = b.k AND a.id <= b.id",
        "SELECT count(*), sum(id) FROM big a WHERE NOT EXISTS (SELECT 1 FROM big b WHERE a.k = b.k AND a.id < b.id)",
    ] {
        assert_spills_and_matches_baseline(fixture, sql).await?;
    }
    Ok(())
}

pub async fn aggregates_run_in_passes(fixture: &Fixture) -> TestResult {
    create_oversized_table(fixture).await?;
    assert_spills_and_matches_baseline(fixture, GROUP_BY_QUERY).await?;
    assert_spills_and_matches_baseline(fixture, "SELECT sum(n), sum(total) FROM (SELECT count(DISTINCT s) AS n, sum(id) AS total FROM big GROUP BY k)").await
}

pub async fn sort_falls_back_to_the_cpu(fixture: &Fixture) -> TestResult {
    create_oversized_table(fixture).await?;
    let report = fixture
        .assert_matches_baseline("SELECT id, k, s FROM big ORDER BY s DESC")
        .await?;
    ensure!(
        report.redos == 1,
        "expected 1 runtime fallback of the sort, got {}",
        report.redos
    );
    Ok(())
}

pub async fn spilled_rows_count_against_the_pool(fixture: &Fixture) -> TestResult {
    let pool = Arc::new(PeakRecordingPool::new(Arc::new(
        UnboundedMemoryPool::default(),
    )));
    let fixture = fixture.with_runtime(RuntimeEnvBuilder::new().with_memory_pool(pool.clone()))?;
    create_oversized_table(&fixture).await?;
    fixture.execute_sql(GROUP_BY_QUERY).await?;
    ensure!(
        pool.peak_reserved() > MEMORY_LIMIT_BYTES,
        "the pool's peak reservation is {} bytes, expected more than {MEMORY_LIMIT_BYTES}",
        pool.peak_reserved()
    );
    Ok(())
}

pub async fn wide_results_are_split_into_batches(fixture: &Fixture) -> TestResult {
    fixture.set_option("gpu.memory_limit", "8M").await?;
    fixture.baseline.sql("CREATE TABLE wide AS SELECT value % 2 AS k, repeat(CAST(value AS VARCHAR), 45) AS s FROM range(100, 400)").await?;
    fixture
        .assert_matches_on_gpu("SELECT wide.s FROM wide JOIN facts ON wide.k = facts.k")
        .await
        .map(drop)
}
