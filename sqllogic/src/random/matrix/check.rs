//! Runs one batch of expressions over one table, with and without the plugin.

use std::sync::Arc;

use datafusion::error::Result;
use datafusion::execution::SessionState;
use datafusion::logical_expr::LogicalPlan;
use datafusion_cuda::GpuReport;

use super::templates::{Clause, Expression};
use crate::harness::{
    Harness, TestReport, TestResult, catch_panic, ensure, is_caught_panic, truncate_string,
};
use crate::oracle::{Verdict, compare_result_sets, fails_intermittently};
use crate::result_set::{ResultSet, describe_difference};

pub const COMPARED: &str = "expressions compared";
pub const ON_GPU: &str = "expressions compared that ran entirely on the GPU";
pub const KERNELS: &str = "kernels compiled";

/// Two sessions with the same table `t`.
pub struct Sessions {
    pub baseline: SessionState,
    pub plugin: SessionState,
}

/// The outcome of planning and running one expression in isolation.
enum Probe {
    /// The baseline cannot plan it, or panics.
    Invalid,
    /// The baseline fails on a row.
    RowError,
    Valid {
        is_planned_on_gpu: bool,
    },
}

/// A comparison that found no difference.
struct Match {
    report: GpuReport,
    verdict: Verdict,
}

impl Sessions {
    async fn run_baseline(&self, sql: &str) -> Result<(LogicalPlan, ResultSet)> {
        catch_panic(async {
            let query = self.baseline.create_logical_plan(sql).await?;
            let result = ResultSet::from_logical_plan(&self.baseline, &query).await?;
            Ok((query, result))
        })
        .await
    }

    async fn probe_query(self: Arc<Self>, sql: String) -> TestResult<Probe> {
        let planned = catch_panic(async {
            let query = self.baseline.create_logical_plan(&sql).await?;
            Ok((self.baseline.create_physical_plan(&query).await?, query))
        });
        let Ok((plan, query)) = planned.await else {
            return Ok(Probe::Invalid);
        };
        match catch_panic(ResultSet::from_physical_plan(&self.baseline, plan)).await {
            Ok(_) => {}
            Err(error) if is_caught_panic(&error) => return Ok(Probe::Invalid),
            Err(_) => return Ok(Probe::RowError),
        }
        let plan = self.plugin.create_physical_plan(&query).await?;
        let is_planned_on_gpu = GpuReport::of(&plan).cpu_operators.is_empty();
        Ok(Probe::Valid { is_planned_on_gpu })
    }

    /// `None` if the baseline fails.
    async fn compare_query(self: Arc<Self>, sql: String) -> TestResult<Option<Match>> {
        let Ok((query, expected)) = self.run_baseline(&sql).await else {
            return Ok(None);
        };
        let actual = match ResultSet::from_logical_plan(&self.plugin, &query).await {
            Ok(actual) => actual,
            Err(_) if fails_intermittently(&self.baseline, &query).await => return Ok(None),
            Err(error) => {
                return Err(
                    format!("the plugin fails where the baseline succeeds: {error}").into(),
                );
            }
        };
        let verdict = compare_result_sets(&self.baseline, &query, &expected, &actual).await?;
        // Each window template has one correct result, even where its sort keys tie.
        ensure!(
            !matches!(verdict, Verdict::Nondeterministic(reason) if reason.contains("tied rows")),
            "{}",
            describe_difference(&expected.rows, &actual.rows)
        );
        let report = actual.get_gpu_report();
        Ok(Some(Match { report, verdict }))
    }

    async fn expect_error(self: Arc<Self>, sql: String) -> TestResult {
        let query = self.baseline.create_logical_plan(&sql).await?;
        if ResultSet::from_logical_plan(&self.plugin, &query)
            .await
            .is_ok()
        {
            let error = self.run_baseline(&sql).await.err();
            let error = error.map_or(String::new(), |error| error.to_string());
            return Err(format!("the plugin succeeds where the baseline fails: {error}").into());
        }
        Ok(())
    }
}

/// Checks the expressions of one case, and records the outcome of each.
pub struct CaseRunner<'a> {
    pub harness: &'a Harness,
    pub test_report: &'a TestReport,
    pub sessions: Arc<Sessions>,
    pub clause: Clause,
    /// Whether the plugin must fail where the baseline fails on a row.
    pub requires_row_errors: bool,
    /// The command and the parameters of the case, for the report of a failure.
    pub description: String,
}

impl CaseRunner<'_> {
    pub async fn check_expressions(&self, expressions: Vec<String>) {
        // One expression on the CPU may keep its whole operator there, so such expressions are
        // batched separately.
        let (mut gpu_batch, mut cpu_batch) = (Vec::new(), Vec::new());
        for sql in expressions {
            let expression = self.resolve_type(sql).await;
            let sql = self.clause.format_query(std::slice::from_ref(&expression));
            let probe = Arc::clone(&self.sessions).probe_query(sql.clone());
            match self.harness.spawn_with_timeout(probe).await {
                Ok(Probe::Invalid) => self
                    .test_report
                    .increment_counter("skipped: the baseline rejects the expression"),
                Ok(Probe::RowError) if self.requires_row_errors => {
                    let check = Arc::clone(&self.sessions).expect_error(sql.clone());
                    match self.harness.spawn_with_timeout(check).await {
                        Ok(()) => {
                            self.test_report.record_pass();
                            self.test_report.increment_counter(
                                "expressions that fail with and without the plugin",
                            );
                        }
                        Err(error) => self.record_failure(&sql, error),
                    }
                }
                Ok(Probe::RowError) => self
                    .test_report
                    .increment_counter("skipped: the baseline fails on a row"),
                Ok(Probe::Valid {
                    is_planned_on_gpu: true,
                }) => gpu_batch.push(expression),
                Ok(Probe::Valid {
                    is_planned_on_gpu: false,
                }) => cpu_batch.push(expression),
                Err(error) => self.record_failure(&sql, error),
            }
        }
        for batch in [gpu_batch, cpu_batch] {
            if !batch.is_empty() {
                self.check_batch(&batch).await;
            }
        }
    }

    async fn resolve_type(&self, sql: String) -> Expression {
        let mut data_type = None;
        if self.clause == Clause::Filter {
            let query = format!("SELECT {sql} FROM t");
            let query = catch_panic(self.sessions.baseline.create_logical_plan(&query)).await;
            data_type = query
                .ok()
                .map(|plan| plan.schema().field(0).data_type().clone());
        }
        Expression { sql, data_type }
    }

    /// Bisects `batch` where one of its expressions could hide a difference in another: by failing,
    /// by a runtime fallback, or by having more than one correct result. Returns whether it
    /// recorded a failure.
    async fn check_batch(&self, batch: &[Expression]) -> bool {
        let sql = self.clause.format_query(batch);
        let comparison = Arc::clone(&self.sessions).compare_query(sql.clone());
        let outcome = self.harness.spawn_with_timeout(comparison).await;
        if let Ok(Some(Match { report, .. })) = &outcome {
            self.test_report
                .add_to_counter(KERNELS, report.kernels_compiled);
        }
        match outcome {
            Ok(Some(Match { report, verdict }))
                if batch.len() == 1 || report.redos == 0 && verdict == Verdict::Equal =>
            {
                self.test_report.record_pass();
                self.test_report.add_to_counter(COMPARED, batch.len());
                if report.is_fully_on_gpu() {
                    self.test_report.add_to_counter(ON_GPU, batch.len());
                } else if report.redos > 0 {
                    self.test_report
                        .increment_counter("expressions compared with a runtime fallback");
                }
                if let Verdict::Nondeterministic(reason) = verdict {
                    self.test_report
                        .increment_counter(format!("expressions that differ by {reason}"));
                }
                false
            }
            Ok(None) if batch.len() == 1 => {
                self.test_report
                    .increment_counter("skipped: the baseline fails on a row");
                false
            }
            outcome => {
                let mut has_failure = false;
                if batch.len() > 1 {
                    for half in batch.chunks(batch.len().div_ceil(2)) {
                        has_failure |= Box::pin(self.check_batch(half)).await;
                    }
                }
                // If both halves pass, the failure needs expressions from both.
                if let (Err(error), false) = (&outcome, has_failure) {
                    self.record_failure(&sql, error);
                }
                has_failure || outcome.is_err()
            }
        }
    }

    fn record_failure(&self, sql: &str, error: impl ToString) {
        let error = truncate_string(&error.to_string(), 1500);
        self.test_report
            .record_failure(format!("{}\n{sql}", self.description), error);
    }
}
