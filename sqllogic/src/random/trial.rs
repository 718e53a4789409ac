//! One random query over one set of tables, run on the baseline and on the GPU.

use std::fmt;
use std::sync::Arc;

use datafusion::arrow::util::pretty::pretty_format_batches;
use datafusion::datasource::MemTable;
use datafusion::execution::SessionState;
use datafusion::logical_expr::LogicalPlan;
use datafusion::prelude::SessionContext;
use proptest::prelude::{Strategy, any};

use super::query::generate_query;
use super::rng::QueryRng;
use super::table::{TABLE_NAMES, TableSpec};
use crate::harness::{TestReport, TestResult, catch_panic, is_caught_panic, truncate_string};
use crate::oracle::{Verdict, compare_result_sets, fails_intermittently};
use crate::result_set::ResultSet;
use crate::session;

pub const COMPARED: &str = "queries compared";
pub const ENTIRELY_ON_GPU: &str = "queries compared that ran entirely on the GPU";

/// The parameters that all trials of a query shape share. Shrinking prunes nodes and removes rows.
#[derive(Debug, Clone)]
pub struct QueryShape {
    seed: u64,
    enabled_nodes: Vec<bool>,
    /// One row count for the scalar kernels and one for the vectorized kernels.
    row_counts: [usize; 2],
}

impl QueryShape {
    pub fn create_strategy() -> impl Strategy<Value = Self> {
        let enabled_nodes = proptest::collection::vec(proptest::bool::weighted(1.0), 512);
        let row_counts = [1..400_usize, 4096..9000];
        (any::<u64>().no_shrink(), enabled_nodes, row_counts).prop_map(
            |(seed, enabled_nodes, row_counts)| Self {
                seed,
                enabled_nodes,
                row_counts,
            },
        )
    }

    pub fn generate_trial(&self, index: u64) -> Trial {
        // Different values may be stored in different widths and need new kernels, so a shape has
        // only four data sets.
        let data_set = index % 4;
        let row_count = self.row_counts[data_set as usize % 2];
        let rng = &mut QueryRng::new(self.seed, index, &self.enabled_nodes);
        let chunk_rows = [
            None,
            None,
            Some(row_count / 7 + 3),
            Some(row_count / 2 + 1),
            Some(4099),
        ];
        Trial {
            sql: generate_query(rng),
            table_spec: TableSpec {
                profile_seed: self.seed,
                value_seed: self.seed ^ data_set,
                row_count,
            },
            chunk_rows: rng.choose_literal(&chunk_rows),
            partition_count: rng.choose_literal(&[1, 2, 3, 7]),
            batch_size: rng.choose_literal(&[8192, 8192, 1001]),
        }
    }
}

#[derive(Debug, Clone, PartialEq)]
pub struct Trial {
    sql: String,
    table_spec: TableSpec,
    chunk_rows: Option<usize>,
    partition_count: usize,
    batch_size: usize,
}

impl Trial {
    pub async fn check_query(self, device: String, test_report: Arc<TestReport>) -> TestResult {
        let state = self.create_baseline_session()?.state();
        let Ok(query) = catch_panic(state.create_logical_plan(&self.sql)).await else {
            test_report.increment_counter("trials that the baseline cannot plan");
            return Ok(());
        };
        let expected = catch_panic(ResultSet::from_logical_plan(&state, &query)).await;
        if expected.as_ref().is_err_and(is_caught_panic) {
            test_report.increment_counter("trials in which the baseline panics");
            return Ok(());
        }
        for is_resident in [true, false] {
            let plugin = session::create_gpu_session(state.clone(), &device, is_resident)?;
            if let Some(row_count) = self.chunk_rows {
                session::set_option(&plugin, "gpu.chunk_rows", row_count)?;
            }
            test_report.increment_counter("queries");
            let plugin = plugin.state();
            if let Ok(expected) = &expected {
                let comparison =
                    compare_results(&state, &plugin, &query, expected, &test_report).await;
                comparison.map_err(|error| format!("gpu.cache = {is_resident}: {error}"))?;
            } else if ResultSet::from_logical_plan(&plugin, &query).await.is_ok() {
                test_report.increment_counter("queries that fail only on the baseline");
            } else {
                test_report.increment_counter("queries that fail with and without the plugin");
            }
            test_report.record_pass();
        }
        Ok(())
    }

    fn create_baseline_session(&self) -> TestResult<SessionContext> {
        let context = session::create_baseline(self.partition_count);
        session::set_option(&context, "datafusion.execution.batch_size", self.batch_size)?;
        for name in TABLE_NAMES {
            let (schema, partitions) = self.table_spec.create_table(name, &self.sql)?;
            context.register_table(name, Arc::new(MemTable::try_new(schema, partitions)?))?;
        }
        Ok(context)
    }
}

async fn compare_results(
    state: &SessionState,
    plugin: &SessionState,
    query: &LogicalPlan,
    expected: &ResultSet,
    test_report: &TestReport,
) -> TestResult {
    let actual = match ResultSet::from_logical_plan(plugin, query).await {
        Ok(actual) => actual,
        Err(_) if fails_intermittently(state, query).await => {
            test_report.increment_counter("open: the baseline fails in some runs only");
            return Ok(());
        }
        Err(error) => {
            return Err(format!("the GPU fails where the baseline succeeds: {error}").into());
        }
    };
    let gpu_report = actual.get_gpu_report();
    test_report.increment_counter(COMPARED);
    if gpu_report.is_fully_on_gpu() {
        test_report.increment_counter(ENTIRELY_ON_GPU);
    }
    if !expected.rows.is_empty() {
        test_report.increment_counter("queries compared that returned rows");
    }
    test_report
        .record_fallback_reasons(session::list_fallback_reasons(plugin, query, &gpu_report).await?);
    match compare_result_sets(state, query, expected, &actual).await {
        Ok(Verdict::Equal | Verdict::ValidTieBreak) => {}
        Ok(Verdict::Nondeterministic(reason)) => {
            test_report.increment_counter(format!("open: {reason}"))
        }
        Err(error) => {
            if !matches_single_partition_baseline(state, query, &actual)
                .await
                .unwrap_or(false)
            {
                return Err(format!("{error}\n{}", actual.format_plan()).into());
            }
            test_report.increment_counter(
                "open: the baseline result depends on partitioning or dynamic filters",
            );
        }
    }
    Ok(())
}

/// Whether `actual` matches the baseline with one partition and no dynamic filters. If these
/// settings change the baseline result, either result is accepted.
async fn matches_single_partition_baseline(
    state: &SessionState,
    query: &LogicalPlan,
    actual: &ResultSet,
) -> TestResult<bool> {
    let context = SessionContext::new_with_state(state.clone());
    session::set_option(&context, "datafusion.execution.target_partitions", 1)?;
    let dynamic_filters = "datafusion.optimizer.enable_dynamic_filter_pushdown";
    session::set_option(&context, dynamic_filters, false)?;
    let state = context.state();
    let expected = ResultSet::from_logical_plan(&state, query).await?;
    Ok(compare_result_sets(&state, query, &expected, actual)
        .await
        .is_ok())
}

impl fmt::Display for Trial {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const MAX_PRINTED_ROWS: usize = 30;
        writeln!(f, "{}", self.sql)?;
        write!(
            f,
            "{:?}, target_partitions {}, batch_size {}, gpu.chunk_rows {:?}",
            self.table_spec, self.partition_count, self.batch_size, self.chunk_rows
        )?;
        let is_referenced = |name: &&str| {
            self.sql
                .split([' ', ')'])
                .any(|identifier| identifier == *name)
        };
        for name in TABLE_NAMES.into_iter().filter(is_referenced) {
            let (_, partitions) = self
                .table_spec
                .create_table(name, &self.sql)
                .map_err(|_| fmt::Error)?;
            let batches = partitions.concat();
            let row_count: usize = batches.iter().map(|batch| batch.num_rows()).sum();
            write!(f, "\n{name}: {row_count} rows in {} batches", batches.len())?;
            if (1..=MAX_PRINTED_ROWS).contains(&row_count)
                && let Ok(table) = pretty_format_batches(&batches)
            {
                write!(f, "\n{}", truncate_string(&table.to_string(), 6000))?;
            }
        }
        Ok(())
    }
}
