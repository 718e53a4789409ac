//! Queries at and beyond the documented limits. `--timeout` bounds their run time.

use std::time::Instant;

use super::fixture::Fixture;
use crate::harness::{TestResult, ensure};
use crate::session::list_fallback_reasons;

fn format_case_query(branch_count: usize) -> String {
    let branches =
        (0..branch_count).map(|index| format!(" WHEN v < {} THEN k + {index}", index + 1));
    let branches: String = branches.collect();
    format!("SELECT sum(CASE{branches} END) FROM facts WHERE id < 300")
}

fn format_in_list_query(item_count: usize) -> String {
    let items: Vec<_> = (0..item_count)
        .map(|index| (index * 7).to_string())
        .collect();
    format!(
        "SELECT sum(v) FROM facts WHERE id IN ({})",
        items.join(", ")
    )
}

fn format_alternation_query(word_count: usize) -> String {
    let words: Vec<_> = (0..word_count)
        .map(|index| format!("m {}$", index * 7))
        .collect();
    format!("SELECT sum(v) FROM facts WHERE s ~ '{}'", words.join("|"))
}

/// Checks the result of `sql`. An operator that exceeds a limit must be placed on the CPU during
/// planning, with a reason, and not after a failed compilation.
async fn assert_no_runtime_fallback(fixture: &Fixture, sql: &str) -> TestResult {
    let report = fixture.assert_matches_baseline(sql).await?;
    ensure!(report.redos == 0, "the limit caused a runtime fallback");
    if report.is_fully_on_gpu() {
        return Ok(());
    }
    let (state, query) = fixture.gpu_session.sql(sql).await?.into_parts();
    let reasons = list_fallback_reasons(&state, &query, &report).await?;
    ensure!(
        !reasons.is_empty(),
        "no reason for {:?}",
        report.cpu_operators
    );
    for reason in reasons {
        ensure!(
            reason.len() < 1000,
            "a fallback reason has {} bytes, expected under 1000",
            reason.len()
        );
        println!("   fallback reason: {reason}");
    }
    Ok(())
}

pub async fn regex_with_exponential_dfa(fixture: &Fixture) -> TestResult {
    let words = "CREATE TABLE words AS
        SELECT repeat('b', value % 3) || repeat('ab', value) AS s FROM range(50)";
    fixture.baseline.sql(words).await?;
    // With the `$` anchor, no regex engine can stop at the first match.
    for anchor in ["", "$"] {
        let sql = format!("SELECT s FROM words WHERE s ~ '(a|b)*a(a|b){{40}}{anchor}'");
        assert_no_runtime_fallback(fixture, &sql).await?;
    }
    Ok(())
}

pub async fn case_of_5000_branches(fixture: &Fixture) -> TestResult {
    assert_no_runtime_fallback(fixture, &format_case_query(5000)).await
}

pub async fn in_list_of_100000_items(fixture: &Fixture) -> TestResult {
    assert_no_runtime_fallback(fixture, &format_in_list_query(100_000)).await
}

pub async fn string_of_32_mb(fixture: &Fixture) -> TestResult {
    let create_table = "CREATE TABLE strings AS SELECT value AS id,
        repeat('abcd', CASE WHEN value = 5 THEN 8000000 ELSE value END) || value AS s FROM range(9)";
    fixture.baseline.sql(create_table).await?;
    for cache in ["true", "false"] {
        fixture.set_option("gpu.cache", cache).await?;
        // A string's length is known only at run time, so a runtime fallback is allowed.
        let report = fixture
            .assert_matches_baseline("SELECT id, s FROM strings WHERE s LIKE '%d5' OR id = 1")
            .await?;
        ensure!(
            !report.gpu_operators.is_empty(),
            "nothing was planned for the GPU"
        );
    }
    Ok(())
}

/// Prints the times, to show how they scale. Asserting on them would make the test flaky.
pub async fn large_expressions_run_on_the_gpu(fixture: &Fixture) -> TestResult {
    for (name, queries) in [
        (
            "CASE of 10 and 100 branches",
            [10, 100].map(format_case_query),
        ),
        (
            "IN list of 100 and 1,000 items",
            [100, 1000].map(format_in_list_query),
        ),
        (
            "regex of 10 and 100 words",
            [10, 100].map(format_alternation_query),
        ),
    ] {
        let mut times = Vec::new();
        for sql in queries {
            let start = Instant::now();
            fixture.assert_matches_on_gpu(&sql).await?;
            times.push(start.elapsed());
        }
        println!("   {name}: {times:.1?}");
    }
    Ok(())
}

/// If a name or literal were embedded in kernel source, each would compile another kernel.
pub async fn names_and_literals_are_not_in_kernel_source(fixture: &Fixture) -> TestResult {
    let strings = [
        "plain text, nothing else",
        r#"*/ }"); asm("trap;"); /*"#,
        "'; -- \\\n#error injected \\",
    ];
    for (index, string) in strings.into_iter().enumerate() {
        let name = format!(r#""{}""#, string.replace('"', r#""""#));
        let literal = format!("'{}'", string.replace('\'', "''"));
        let create = format!(
            "CREATE OR REPLACE TABLE code AS SELECT k, CASE WHEN k % 4 = 0 THEN {literal}
                ELSE 'some other text, as long' END AS {name} FROM dims"
        );
        fixture.baseline.sql(&create).await?;
        let sql = format!(
            "SELECT k, CASE WHEN k > 9 THEN {name} ELSE {literal} END AS {name} FROM code
                WHERE {name} >= {literal} OR k = 2"
        );
        let compile_count = fixture.assert_matches_on_gpu(&sql).await?.kernels_compiled;
        ensure!(
            index == 0 || compile_count == 0,
            "the string {string} compiled {compile_count} kernels"
        );
    }
    Ok(())
}
