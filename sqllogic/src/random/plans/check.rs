//! Runs one plan with and without the plugin, and compares the results.

use std::sync::Arc;

use datafusion::execution::SessionState;
use datafusion::logical_expr::LogicalPlan;
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateMode};
use datafusion::prelude::SessionContext;

use super::barrier::add_barrier_rule;
use super::catalog::Catalog;
use super::generator::Plan;
use crate::cluster::{LoopbackCluster, WorkerMetrics, is_distributed};
use crate::harness::{TestResult, catch_panic, ensure};
use crate::oracle::{check_schema, fails_intermittently};
use crate::result_set::{ResultSet, Row, describe_difference, diff_row_counts};
use crate::session;

pub const ON_GPU: &str = "plans that ran a GPU operator";
pub const WITH_ROWS: &str = "plans that returned rows";

/// The state that all plans of a run share.
pub struct Fixture {
    pub catalog: Catalog,
    pub device: String,
    pub cluster: Option<LoopbackCluster>,
    /// Compare the baseline with its stepwise evaluation, and do not run the plugin.
    pub is_baseline_only: bool,
}

pub enum Outcome {
    /// The baseline failed with this error.
    Rejected(String),
    /// The baseline's result differs from its stepwise evaluation, as described. Empty if the
    /// plugin returned the stepwise result.
    BaselineIsWrong(String),
    /// The coordinator of a cluster planned to run the whole query itself.
    NotDistributed,
    /// The GPU reached `gpu.memory_limit` when a runtime fallback was no longer possible.
    OutOfMemory,
    Matched {
        counter_names: Vec<&'static str>,
        compiled_kernel_count: usize,
    },
}

impl Fixture {
    pub async fn check_plan(self: Arc<Self>, plan: Plan) -> TestResult<Outcome> {
        self.catalog.create_tables(&plan.tables).await?;
        let baseline = self.catalog.create_session();
        apply_settings(&baseline, &plan, true)?;
        let state = baseline.state();
        let baseline_run = catch_panic(async {
            let query = state.create_logical_plan(&plan.to_sql()).await?;
            Ok((ResultSet::from_logical_plan(&state, &query).await?, query))
        });
        let (expected, query) = match baseline_run.await {
            Ok(result) => result,
            Err(error) => return Ok(Outcome::Rejected(error.find_root().to_string())),
        };
        let counter_names = Vec::from_iter((!expected.rows.is_empty()).then_some(WITH_ROWS));
        if self.is_baseline_only {
            let stepwise = self.evaluate_stepwise(&plan).await?;
            return Ok(if has_same_rows(&plan, &expected.rows, &stepwise) {
                Outcome::Matched {
                    counter_names,
                    compiled_kernel_count: 0,
                }
            } else {
                Outcome::BaselineIsWrong(describe_difference(&expected.rows, &stepwise))
            });
        }
        self.check_plugin(&plan, &state, &query, &expected, counter_names)
            .await
    }

    async fn check_plugin(
        &self,
        plan: &Plan,
        baseline: &SessionState,
        query: &LogicalPlan,
        expected: &ResultSet,
        mut counter_names: Vec<&'static str>,
    ) -> TestResult<Outcome> {
        let state = self.create_plugin_state(plan, baseline.clone())?;
        let actual = match state.create_physical_plan(query).await {
            Ok(physical) if self.cluster.is_some() && !is_distributed(&physical) => {
                return Ok(Outcome::NotDistributed);
            }
            Ok(physical) => ResultSet::from_physical_plan(&state, physical).await,
            Err(error) => Err(error),
        };
        let actual = match actual {
            Ok(actual) => actual,
            Err(error) => {
                let message = error.to_string();
                let is_limited = plan
                    .settings
                    .iter()
                    .any(|(key, _)| *key == "gpu.memory_limit");
                if is_limited && message.contains("memory") && message.contains("gpu.mode") {
                    return Ok(Outcome::OutOfMemory);
                }
                ensure!(
                    fails_intermittently(baseline, query).await,
                    "the plugin fails where the baseline succeeds: {message}"
                );
                return Ok(Outcome::Rejected("an intermittent error".into()));
            }
        };
        check_schema(expected, &actual)?;
        if !has_same_rows(plan, &expected.rows, &actual.rows) {
            return match self.evaluate_stepwise(plan).await {
                Ok(rows) if has_same_rows(plan, &rows, &actual.rows) => {
                    Ok(Outcome::BaselineIsWrong(String::new()))
                }
                Ok(rows) if !has_same_rows(plan, &rows, &expected.rows) => Ok(
                    Outcome::BaselineIsWrong(describe_difference(&rows, &actual.rows)),
                ),
                _ => Err((describe_difference(&expected.rows, &actual.rows)
                    + &actual.format_plan())
                    .into()),
            };
        }
        let compiled_kernel_count = append_counter_names(&actual, &mut counter_names).await?;
        Ok(Outcome::Matched {
            counter_names,
            compiled_kernel_count,
        })
    }

    fn create_plugin_state(
        &self,
        plan: &Plan,
        mut state: SessionState,
    ) -> TestResult<SessionState> {
        if let Some(seed) = plan.barrier_seed {
            state = add_barrier_rule(state, seed);
        }
        let context = match &self.cluster {
            Some(cluster) => cluster.create_coordinator(state)?,
            None => session::create_gpu_session(state, &self.device, true)?,
        };
        session::set_option(&context, "gpu.device", &self.device)?;
        apply_settings(&context, plan, false)?;
        Ok(context.state())
    }

    /// The baseline's rows when each step is materialized in one partition. No optimization spans
    /// two steps, so this is correct where DataFusion's optimizer is not.
    async fn evaluate_stepwise(&self, plan: &Plan) -> TestResult<Vec<Row>> {
        let (shared, context) = (self.catalog.create_session(), session::create_baseline(1));
        let dynamic_filters = "datafusion.optimizer.enable_dynamic_filter_pushdown";
        session::set_option(&context, dynamic_filters, false)?;
        for name in plan.tables.iter().map(ToString::to_string) {
            context.register_table(&name, shared.table_provider(&name).await?)?;
        }
        let rows = catch_panic(async {
            for step in &plan.steps {
                let statement = format!("CREATE TABLE {} AS {}", step.name, step.sql);
                context.sql(&statement).await?;
            }
            Ok(ResultSet::from_sql(&context, &plan.format_result_query())
                .await?
                .rows)
        });
        Ok(rows.await?)
    }
}

/// Applies either the `datafusion.*` settings of `plan`, or all the others.
fn apply_settings(context: &SessionContext, plan: &Plan, is_baseline: bool) -> TestResult {
    for (key, value) in &plan.settings {
        if key.starts_with("datafusion.") == is_baseline {
            session::set_option(context, key, value)?;
        }
    }
    Ok(())
}

fn has_same_rows(plan: &Plan, left: &[Row], right: &[Row]) -> bool {
    left == right || plan.order_by.is_empty() && diff_row_counts(left, right).is_empty()
}

/// Appends to `counter_names` the counters for where `result` was computed. Returns the number of
/// kernels that its query compiled.
async fn append_counter_names(
    result: &ResultSet,
    counter_names: &mut Vec<&'static str>,
) -> TestResult<usize> {
    let (report, plan) = (result.get_gpu_report(), result.get_plan());
    let (mut launch_count, mut compiled_count) = (report.kernels_launched, report.kernels_compiled);
    let mut fallback_count = report.redos;
    if is_distributed(plan) {
        let metrics = WorkerMetrics::collect_from_plan(Arc::clone(plan)).await?;
        let sum_metric = |name| metrics.get_worker_counts(name).iter().sum::<usize>();
        counter_names.push("plans that were distributed");
        launch_count += sum_metric("kernels_launched");
        compiled_count += sum_metric("kernels_compiled");
        fallback_count += sum_metric("redos");
    }
    let has_split_aggregate = datafusion_cuda::nodes(plan).any(|node| {
        let mode = node
            .downcast_ref::<AggregateExec>()
            .map(|node| *node.mode());
        let mut descendants = datafusion_cuda::nodes(node).skip(1);
        let partial = descendants.find(|node| node.name().ends_with("AggregateExec"));
        matches!(
            mode,
            Some(AggregateMode::Final | AggregateMode::FinalPartitioned)
        ) && partial.is_some_and(|node| node.name().starts_with("Gpu"))
    });
    // No metric counts spills, but only a spill downloads many bytes for a small result.
    let has_spilled =
        report.is_fully_on_gpu() && result.rows.len() < 100 && report.download_bytes > 1 << 18;
    let conditions = [
        (
            has_spilled,
            "plans with a small result that spilled to the host",
        ),
        (launch_count > 0, ON_GPU),
        (
            report.is_fully_on_gpu(),
            "plans that ran entirely on the GPU",
        ),
        (fallback_count > 0, "plans with a runtime fallback"),
        (
            has_split_aggregate,
            "plans with a final aggregate on the CPU above a partial one on the GPU",
        ),
    ];
    counter_names.extend(
        conditions
            .iter()
            .filter_map(|(is_met, name)| is_met.then_some(*name)),
    );
    Ok(compiled_count)
}
