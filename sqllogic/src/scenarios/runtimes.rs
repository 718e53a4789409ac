//! The state that sessions share through a `GpuRuntime`.

use std::sync::Arc;

use datafusion_cuda::{GpuExt, GpuRuntime};

use super::fixture::Fixture;
use crate::harness::{TestResult, ensure};

const SQL: &str = "SELECT count(*) FROM messages WHERE s LIKE '%7'";

/// Creates a session with `gpu.mode = auto` over the tables of `fixture`.
async fn create_auto_session(fixture: &Fixture, runtime: Arc<GpuRuntime>) -> TestResult<Fixture> {
    let mut new_fixture = fixture.clone_with_new_session()?;
    new_fixture.gpu_session = new_fixture.gpu_session.with_gpu_runtime(runtime);
    new_fixture.set_option("gpu.mode", "auto").await?;
    Ok(new_fixture)
}

/// Whether `gpu_explain` reports that the session's runtime has not planned [`SQL`] before.
async fn is_first_run(fixture: &Fixture) -> TestResult<bool> {
    let explain_sql = format!(
        "SELECT reason FROM gpu_explain('{}')",
        SQL.replace('\'', "''")
    );
    let reasons = fixture.query_lines(&explain_sql).await?;
    Ok(reasons.iter().any(|reason| reason.contains("first run")))
}

pub async fn runtimes_share_no_history(fixture: &Fixture) -> TestResult {
    let create_table = "CREATE TABLE messages AS SELECT 'message ' || value AS s FROM range(60000)";
    fixture.baseline.sql(create_table).await?;
    let runtime = Arc::new(GpuRuntime::new());
    let first_session = create_auto_session(fixture, runtime.clone()).await?;
    ensure!(
        is_first_run(&first_session).await?,
        "a new runtime has a history"
    );
    first_session.assert_matches_baseline(SQL).await?;
    runtime.wait_for_warm_ups().await;

    for (description, runtime, expected) in [
        ("the same runtime", runtime, false),
        ("another runtime", Arc::new(GpuRuntime::new()), true),
        ("the shared runtime", GpuRuntime::shared(), true),
    ] {
        let session = create_auto_session(fixture, runtime).await?;
        let actual = is_first_run(&session).await?;
        ensure!(
            actual == expected,
            "is_first_run is {actual} in a session with {description}"
        );
        // This also starts each runtime's threads, which must stop without blocking this task.
        session.set_option("gpu.mode", "force").await?;
        session.assert_matches_on_gpu(SQL).await?;
    }
    Ok(())
}
