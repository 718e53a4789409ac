//! Runs the subcommands at sizes that suit an unoptimized build, and tests the oracle.
//!
//! The `.slt` files and the scenarios run in `tests/sqllogic.rs`. That is a separate process, so
//! `upstream` cannot change their working directory.

use std::ffi::OsString;
use std::process::ExitCode;
use std::sync::Mutex;

use crate::harness::TestResult;
use crate::oracle::{Verdict, compare_result_sets};
use crate::result_set::ResultSet;
use crate::session;
use crate::upstream::suite::has_remote_location;

fn run_command(arguments: &[&str]) -> ExitCode {
    // Each command uses every core, and `upstream` changes the working directory.
    static COMMAND_LOCK: Mutex<()> = Mutex::new(());
    let _guard = COMMAND_LOCK.lock();
    crate::main(
        ["sqllogic"]
            .iter()
            .chain(arguments)
            .map(OsString::from)
            .collect(),
    )
}

#[test]
fn upstream_command_passes() {
    let command = [
        "upstream",
        "in_list.slt",
        "intersection.slt",
        "join_is_not_distinct_from.slt",
        "negative_zero.slt",
        "null_aware_anti_join.slt",
        "nullif.slt",
    ];
    assert_eq!(run_command(&command), ExitCode::SUCCESS);
}

#[test]
fn random_command_passes() {
    let command = ["random", "--shapes=40", "--trials=2"];
    assert_eq!(run_command(&command), ExitCode::SUCCESS);
}

#[test]
fn random_plans_pass() {
    let command = ["random", "plans", "--count=16", "--variants=2"];
    assert_eq!(run_command(&command), ExitCode::SUCCESS);
}

#[test]
fn random_plans_pass_on_a_cluster() {
    let command = [
        "random",
        "plans",
        "--mode=cluster",
        "--count=6",
        "--variants=2",
    ];
    assert_eq!(run_command(&command), ExitCode::SUCCESS);
}

#[test]
fn random_plans_pass_under_a_memory_limit() {
    let command = [
        "random",
        "plans",
        "--mode=spill",
        "--count=2",
        "--variants=1",
    ];
    assert_eq!(run_command(&command), ExitCode::SUCCESS);
}

#[test]
fn random_functions_pass() {
    assert_eq!(
        run_command(&["random", "functions", "--count=80"]),
        ExitCode::SUCCESS
    );
}

#[test]
fn parquet_command_passes() {
    let command = ["parquet", "--file-count=34", "--mutations=8"];
    assert_eq!(run_command(&command), ExitCode::SUCCESS);
}

#[test]
fn cluster_command_passes() {
    assert_eq!(run_command(&["cluster"]), ExitCode::SUCCESS);
}

#[tokio::test]
async fn oracle_accepts_only_nondeterministic_differences() -> TestResult {
    let context = session::create_baseline(1);
    let table = "CREATE TABLE t(k INT, v INT) AS VALUES (1, 1), (1, 2), (2, 3), (2, 4)";
    context.sql(table).await?;
    let inner_limit = Some(Verdict::Nondeterministic("an inner LIMIT among tied rows"));
    let ties = Some(Verdict::Nondeterministic(
        "an order-sensitive function over tied rows",
    ));
    let rounding = Some(Verdict::Nondeterministic("the rounding of a float sum"));
    // The baseline's query, the query that simulates the GPU's result, and the verdict if accepted.
    #[rustfmt::skip]
    let cases = [
        ("SELECT v FROM t", "SELECT v FROM t ORDER BY v DESC", Some(Verdict::Equal)),
        ("SELECT v FROM t", "SELECT v FROM t WHERE v > 1", None),
        ("SELECT v FROM t", "SELECT v + 0 AS v FROM t", None),
        ("SELECT v FROM t ORDER BY k", "SELECT v FROM t ORDER BY k, v DESC", Some(Verdict::ValidTieBreak)),
        ("SELECT v FROM t ORDER BY k", "SELECT v FROM t ORDER BY k DESC", None),
        ("SELECT v FROM t LIMIT 1", "SELECT v FROM t WHERE v = 4", Some(Verdict::ValidTieBreak)),
        ("SELECT v FROM t LIMIT 2", "SELECT k AS v FROM t WHERE k = 1", None),
        ("SELECT v FROM t ORDER BY k LIMIT 1 OFFSET 2", "SELECT v FROM t WHERE v = 2", None),
        ("SELECT max(v) AS m FROM (SELECT v FROM t LIMIT 1)", "SELECT max(v) AS m FROM t", inner_limit),
        ("SELECT max(v) AS m FROM (SELECT v FROM t ORDER BY k LIMIT 2)", "SELECT max(v) AS m FROM t", None),
        ("SELECT first_value(v) AS m FROM t", "SELECT max(v) AS m FROM t", ties),
        ("SELECT first_value(v ORDER BY v) AS m FROM t", "SELECT max(v) AS m FROM t", None),
        ("SELECT avg(v) AS m FROM t", "SELECT avg(v) + 1e-12 AS m FROM t", rounding),
        ("SELECT avg(v) AS m FROM t", "SELECT avg(v) + 1e-6 AS m FROM t", None),
    ];
    for (sql, simulated_gpu_sql, expected) in cases {
        let (state, query) = context.sql(sql).await?.into_parts();
        let baseline = ResultSet::from_logical_plan(&state, &query).await?;
        let simulated_gpu = ResultSet::from_sql(&context, simulated_gpu_sql).await?;
        let verdict = compare_result_sets(&state, &query, &baseline, &simulated_gpu).await;
        assert_eq!(verdict.ok(), expected, "{sql} against {simulated_gpu_sql}");
    }
    Ok(())
}

#[test]
fn remote_locations_are_recognized() {
    for (sql, is_remote) in [
        (
            "CREATE EXTERNAL TABLE t STORED AS CSV\nlocation 's3://bucket/t'",
            true,
        ),
        ("COPY (SELECT 1) TO 'gs://bucket/t.csv'", true),
        ("SELECT * FROM 'https://example.invalid/t.csv'", true),
        (
            "SELECT * FROM t WHERE url = 'https://example.invalid/'",
            false,
        ),
        ("COPY t TO 'test_files/scratch/t.csv'", false),
    ] {
        assert_eq!(has_remote_location(sql), is_remote, "{sql}");
    }
}
