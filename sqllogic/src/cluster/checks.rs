//! Checks of residency, placement, settings and failures in a cluster.

use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use datafusion_cuda::distributed::TOKEN_VARIABLE;
use futures::TryStreamExt;

use super::fixture::{Dataset, WORKER_COUNT, start_cluster};
use super::process::WorkerProcess;
use crate::harness::{TestResult, ensure};
use crate::result_set::ResultSet;

const AGGREGATE_QUERY: &str = "SELECT l_returnflag, sum(l_quantity), count(*) FROM lineitem \
    WHERE l_discount > 0.02 GROUP BY 1";

/// Returns more rows than the connections can buffer, or a check can read within its timeout.
const LONG_RUNNING_QUERY: &str = "SELECT l_orderkey, o_orderkey FROM lineitem, orders";

pub async fn row_groups_stay_resident(dataset: Arc<Dataset>) -> TestResult {
    let (_cluster, sessions) = start_cluster(&dataset, WORKER_COUNT).await?;
    // A file that has just been written is not cached.
    tokio::time::sleep(Duration::from_secs(2)).await;
    let first_upload_bytes = sessions
        .verify_query(AGGREGATE_QUERY)
        .await?
        .get_worker_counts("upload_bytes");
    ensure!(
        first_upload_bytes.len() == WORKER_COUNT && !first_upload_bytes.contains(&0),
        "the workers loaded {first_upload_bytes:?} bytes"
    );

    // Two workers read other row groups of the same file in between.
    sessions.set_option("distributed.max_tasks_per_stage", "2")?;
    sessions.verify_query(AGGREGATE_QUERY).await?;
    sessions.set_option("distributed.max_tasks_per_stage", "0")?;
    let resident_metrics = sessions.verify_query(AGGREGATE_QUERY).await?;
    // A later stage still uploads the few aggregated groups.
    let is_small_upload = |worker: usize| {
        resident_metrics.get_worker_counts("upload_bytes")[worker] < first_upload_bytes[worker] / 10
    };
    ensure!(
        (0..WORKER_COUNT).all(is_small_upload)
            && resident_metrics.is_nonzero_on(WORKER_COUNT, "resident_bytes"),
        "a resident run reported {resident_metrics:?}"
    );

    sessions.set_option("gpu.cache", "false")?;
    let streamed_metrics = sessions.verify_query(AGGREGATE_QUERY).await?;
    ensure!(
        streamed_metrics.is_nonzero_on(WORKER_COUNT, "upload_bytes")
            && streamed_metrics.get_worker_counts("host_decoded_columns") == [0; WORKER_COUNT],
        "a streamed run reported {streamed_metrics:?}"
    );
    Ok(())
}

/// The join reads a broadcast. The pattern is slow enough on the CPU that even the emulator is faster.
pub async fn auto_mode_selects_the_gpu(dataset: Arc<Dataset>) -> TestResult {
    const MAX_RUN_COUNT: usize = 60;
    let sql = r"SELECT count(*) FROM lineitem JOIN supplier ON l_suppkey = s_suppkey
        WHERE l_shipinstruct ~* '^(\w+\b\W*){2,}\w\b$'";
    let (_cluster, sessions) = start_cluster(&dataset, WORKER_COUNT).await?;
    sessions.set_option("gpu.mode", "auto")?;
    for _ in 0..MAX_RUN_COUNT {
        let metrics = sessions.verify_query(sql).await?;
        if metrics.is_nonzero_on(WORKER_COUNT, "GpuHashJoinExec")
            && metrics.get_worker_counts("redos") == [0; WORKER_COUNT]
        {
            return Ok(());
        }
        tokio::time::sleep(Duration::from_millis(500)).await;
    }
    Err(format!("some workers were still on the CPU after {MAX_RUN_COUNT} runs").into())
}

pub async fn worker_without_gpu_runs_on_cpu(dataset: Arc<Dataset>) -> TestResult {
    let (_cluster, sessions) = start_cluster(&dataset, WORKER_COUNT - 1).await?;
    let join_query = "SELECT o_orderpriority, count(*) FROM orders \
        JOIN lineitem ON l_orderkey = o_orderkey GROUP BY 1";
    for sql in [AGGREGATE_QUERY, join_query] {
        let metrics = sessions.verify_query(sql).await?;
        let kernel_counts = metrics.get_worker_counts("kernels_launched").into_iter();
        let is_on_gpu: Vec<_> = kernel_counts.map(|count| count > 0).collect();
        ensure!(
            is_on_gpu == [true, true, false] && metrics.is_nonzero_on(WORKER_COUNT, "output_rows"),
            "the workers reported {metrics:?}"
        );
    }
    Ok(())
}

pub async fn query_variants_match_baseline(dataset: Arc<Dataset>) -> TestResult {
    let (_cluster, sessions) = start_cluster(&dataset, WORKER_COUNT).await?;
    let sorted = dataset.get_path("sorted");
    let setup_script = format!(
        "SET datafusion.optimizer.join_reordering = false; \
        SET datafusion.optimizer.prefer_existing_sort = true; \
        CREATE TABLE few(k BIGINT) AS VALUES (1), (7), (NULL), (9999); \
        UPDATE few SET k = k + 1; \
        CREATE TABLE many AS SELECT value AS k FROM range(100000); \
        COPY (SELECT l_orderkey FROM lineitem ORDER BY 1) TO '{sorted}' \
            OPTIONS (max_row_group_size 5000); \
        CREATE EXTERNAL TABLE sorted STORED AS PARQUET LOCATION '{sorted}'"
    );
    sessions.run_script(&setup_script).await?;
    let minimum = ResultSet::from_sql(&sessions.baseline, "SELECT min(k) FROM few").await?;
    ensure!(
        minimum.format_lines() == ["2"],
        "the UPDATE did not run exactly once"
    );

    // A query, and whether it is distributed.
    #[rustfmt::skip]
    let cases = [
        ("SELECT o_orderkey FROM orders WHERE o_custkey > 9 ORDER BY o_totalprice, 1", true),
        ("SELECT o_orderkey, rank() OVER (PARTITION BY o_custkey ORDER BY o_totalprice) FROM orders", true),
        ("SELECT k, count(*) FROM (SELECT o_custkey AS k FROM orders UNION ALL \
            SELECT l_partkey FROM lineitem JOIN few ON l_suppkey = k) GROUP BY 1", true),
        ("SELECT count(*) FROM orders WHERE o_custkey NOT IN (SELECT k FROM few)", true),
        // Nothing reads the stages on one side of the join.
        ("SELECT count(*) FROM (SELECT * FROM orders WHERE o_custkey % 2 = 2) \
            JOIN lineitem ON l_orderkey = o_orderkey", true),
        // DataFusion aggregates the one partition of this small file with mode=Single.
        ("SELECT total, count(*) FROM (SELECT 1 FROM orders WHERE o_custkey = 7), \
            (SELECT sum(n_nationkey * n_regionkey) AS total FROM nation) GROUP BY 1", true),
        // DataFusion preserves this file's order through a repartition, and does not sort again.
        ("SELECT l_orderkey, count(*) FROM sorted GROUP BY 1 ORDER BY 1", false),
        ("WITH RECURSIVE r(k) AS (SELECT 1::BIGINT UNION ALL SELECT max(l_linenumber) * 0 + k + 1 \
            FROM r JOIN lineitem ON l_suppkey = k WHERE k < 3 GROUP BY k) SELECT k FROM r", false),
        ("SELECT count(*) FROM orders WHERE o_custkey > (SELECT k FROM few WHERE k = 8)", false),
        ("SELECT count(*) FROM many JOIN lineitem ON l_orderkey = k", false),
        // Serialization drops FILTER and IGNORE NULLS.
        ("SELECT sum(o_orderkey) FILTER (WHERE o_orderkey % 2 = 0) OVER (PARTITION BY o_custkey) FROM orders", false),
        ("SELECT o_orderkey, lag(nullif(o_orderstatus, 'F')) IGNORE NULLS \
            OVER (PARTITION BY o_custkey ORDER BY o_orderkey) FROM orders", false),
    ];
    for (sql, is_distributed) in cases {
        sessions.verify_placement(sql, is_distributed).await?;
    }
    Ok(())
}

pub async fn settings_reach_the_workers(dataset: Arc<Dataset>) -> TestResult {
    let (_cluster, sessions) = start_cluster(&dataset, WORKER_COUNT).await?;
    sessions.set_option("gpu.mode", "off")?;
    for context in [&sessions.baseline, &sessions.coordinator] {
        context.sql("SET TIME ZONE = '+05:30'").await?;
    }
    let sql = "SELECT max(to_unixtime(o_orderdate::VARCHAR)) FROM orders WHERE o_custkey > 9";
    let metrics = sessions.verify_query(sql).await?;
    ensure!(
        metrics.is_distributed() && metrics.list_gpu_operators().next().is_none(),
        "with gpu.mode off, the workers reported {metrics:?}"
    );
    Ok(())
}

pub async fn killed_worker_fails_the_query(dataset: Arc<Dataset>) -> TestResult {
    let (mut cluster, sessions) = start_cluster(&dataset, WORKER_COUNT).await?;
    let address = cluster.workers[1].address.clone();
    let check_error = |error: Option<String>| -> TestResult {
        let error = error.ok_or("the query succeeded, expected an error")?;
        let expected = format!("no response from the worker at http://{address}");
        ensure!(error.contains(&expected), "the error is: {error}");
        Ok(())
    };

    let mut batches = sessions
        .coordinator
        .sql(LONG_RUNNING_QUERY)
        .await?
        .execute_stream()
        .await?;
    batches.try_next().await?;
    cluster.workers[1].kill_process();
    let result = batches.try_for_each(async |_| Ok(())).await;
    check_error(result.err().map(|error| error.to_string()))?;
    check_error(
        sessions
            .verify_query(AGGREGATE_QUERY)
            .await
            .err()
            .map(|error| error.to_string()),
    )?;

    cluster.restart_worker(1, &dataset.device)?;
    sessions.verify_query(AGGREGATE_QUERY).await.map(drop)
}

pub async fn dropped_query_stops_the_workers(dataset: Arc<Dataset>) -> TestResult {
    const TIMEOUT_SECONDS: usize = 15;
    let (cluster, sessions) = start_cluster(&dataset, WORKER_COUNT).await?;
    sessions.set_option("gpu.mode", "off")?;
    sessions.set_option("datafusion.execution.batch_size", "1")?;
    let sql = "SELECT l_returnflag, max(md5(repeat(l_comment, 10000))) FROM lineitem GROUP BY 1";
    let query = ResultSet::from_sql(&sessions.coordinator, sql);
    let outcome = tokio::time::timeout(Duration::from_secs(3), query).await;
    ensure!(outcome.is_err(), "the query finished before the timeout");

    let read_cpu_ticks = || {
        cluster
            .workers
            .iter()
            .map(WorkerProcess::read_cpu_ticks)
            .sum::<TestResult<u64>>()
    };
    for _ in 0..TIMEOUT_SECONDS {
        let before = read_cpu_ticks()?;
        tokio::time::sleep(Duration::from_secs(1)).await;
        if read_cpu_ticks()? - before <= WORKER_COUNT as u64 {
            return Ok(());
        }
    }
    Err(format!("the workers were still busy after {TIMEOUT_SECONDS} s").into())
}

pub async fn shell_runs_as_coordinator(dataset: Arc<Dataset>) -> TestResult {
    let (cluster, sessions) = start_cluster(&dataset, WORKER_COUNT).await?;
    let addresses: Vec<_> = cluster
        .workers
        .iter()
        .map(|worker| &*worker.address)
        .collect();
    let sql = format!(
        "SELECT count(*) FROM '{}' WHERE l_discount > 0.02",
        dataset.get_path("lineitem")
    );
    let output = Command::new(&dataset.shell)
        .env(TOKEN_VARIABLE, &cluster.token)
        .args(["-q", "--format", "csv", "--workers", &addresses.join(",")])
        .args(["--set", "gpu.mode=force", "--set", "gpu.device=9999"])
        .args([
            "--set",
            "distributed.file_scan_config_bytes_per_partition=1",
        ])
        .args([
            "-c",
            &sql,
            &format!("EXPLAIN {sql}"),
            &format!("EXPLAIN ANALYZE {sql}"),
        ])
        .output()?;
    let stdout = String::from_utf8_lossy(&output.stdout);
    let expected = ResultSet::from_sql(&sessions.baseline.clone().enable_url_table(), &sql).await?;
    ensure!(
        stdout.lines().nth(1) == Some(&expected.format_lines()[0])
            && stdout.matches("NetworkCoalesceExec").count() == 2
            && stdout.contains("GpuFilterExec=3"),
        "the shell printed\n{stdout}{}",
        String::from_utf8_lossy(&output.stderr)
    );
    Ok(())
}
