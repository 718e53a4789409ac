//! Operator placement under each `gpu.mode`.

use datafusion_cuda::warm_ups_done;

use super::fixture::{Fixture, WORKLOAD};
use crate::harness::{TestResult, ensure};
use crate::result_set::ResultSet;

pub async fn tiny_query_stays_on_the_cpu(fixture: &Fixture) -> TestResult {
    const SQL: &str = "SELECT k + 1 FROM dims WHERE k < 9";
    // Even with resident columns and compiled kernels, a launch costs more than the CPU plan.
    fixture.assert_matches_when_resident(SQL).await?;
    fixture.set_option("gpu.mode", "auto").await?;
    for run_number in 1..=3 {
        let launch_count = fixture.assert_matches_baseline(SQL).await?.kernels_launched;
        ensure!(
            launch_count == 0,
            "run {run_number} launched {launch_count} kernels"
        );
        warm_ups_done().await;
    }
    Ok(())
}

pub async fn repeated_query_is_warmed_up_in_the_background(fixture: &Fixture) -> TestResult {
    const SQL: &str = "SELECT count(*) FROM notes WHERE s ~ '7\\d$'";
    let create_table = "CREATE TABLE notes AS SELECT 'note ' || value AS s FROM range(60000)";
    fixture.baseline.sql(create_table).await?;
    fixture.gpu.clear_cache();
    fixture.set_option("gpu.mode", "auto").await?;
    for run_number in 1..=2 {
        warm_ups_done().await;
        ensure!(
            fixture.gpu.get_used_memory() == 0,
            "columns were resident before run {run_number}"
        );
        let report = fixture.assert_matches_baseline(SQL).await?;
        ensure!(
            report.gpu_operators.is_empty(),
            "run {run_number} waited for the GPU"
        );
    }
    warm_ups_done().await;
    ensure!(
        fixture.gpu.get_used_memory() > 0,
        "the warm-up loaded no column"
    );
    // The faster plan depends on the machine, but both have been timed.
    let third_result = ResultSet::from_sql(&fixture.gpu_session, SQL).await?;
    fixture
        .assert_result_matches_baseline(SQL, &third_result)
        .await?;
    let (report, plan) = (third_result.get_gpu_report(), third_result.format_plan());
    let is_ready = report.is_fully_on_gpu() && report.upload_bytes + report.kernels_compiled == 0;
    ensure!(
        is_ready || plan.contains("on the GPU and"),
        "the third run used neither the warmed-up GPU nor measured times:\n{plan}"
    );
    let analyzed =
        ResultSet::from_sql(&fixture.gpu_session, &format!("EXPLAIN ANALYZE {SQL}")).await?;
    ensure!(
        analyzed.get_gpu_report().redos == 0,
        "EXPLAIN ANALYZE profiled the CPU"
    );
    Ok(())
}

pub async fn mode_off_produces_the_baseline_plan(fixture: &Fixture) -> TestResult {
    fixture.set_option("gpu.mode", "off").await?;
    for sql in WORKLOAD {
        let baseline_plan = ResultSet::from_sql(&fixture.baseline, sql)
            .await?
            .format_plan();
        let disabled_plan = ResultSet::from_sql(&fixture.gpu_session, sql)
            .await?
            .format_plan();
        ensure!(
            baseline_plan == disabled_plan,
            "the baseline's plan is\n{baseline_plan}but with gpu.mode = off it is\n{disabled_plan}"
        );
    }
    Ok(())
}
