//! Runs each record of DataFusion's sqllogictest suite on the baseline and on the GPU.
//!
//! The expected result is the baseline's, not the one in the file. Both sessions read the same
//! tables. For a statement that writes rows, its input query is compared, and then only the
//! baseline writes: otherwise a different but valid row order would make every later record differ.

pub mod suite;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use datafusion::error::{DataFusionError, Result};
use datafusion::execution::SessionState;
use datafusion::execution::memory_pool::MemoryLimit;
use datafusion::logical_expr::{DdlStatement, LogicalPlan, Statement, WriteOp};
use datafusion::prelude::SessionContext;
use datafusion_sqllogictest::{TestContext, setup_scratch_dir};
use tokio::sync::{RwLock, Semaphore};

use crate::files::list_slt_files;
use crate::harness::{
    Harness, TestReport, TestResult, catch_panic, ensure, is_caught_panic, truncate_string,
};
use crate::oracle::{Verdict, compare_result_sets, list_plan_nodes, may_discard_rows};
use crate::result_set::ResultSet;
use crate::session;

const ON_GPU: &str = "ran a GPU operator";

/// The arguments of `upstream`.
#[derive(Debug, clap::Args)]
pub struct Upstream {
    /// Run only the files whose paths under test_files/ start with one of these
    prefixes: Vec<String>,
    /// The directory of the datafusion-sqllogictest crate [default: from `cargo metadata`]
    #[arg(long)]
    suite: Option<PathBuf>,
    /// Stream the tables, rather than keep them on the device
    #[arg(long)]
    streamed: bool,
    /// Stop after this many seconds, and report the unfinished files as failures
    #[arg(long)]
    time_limit: Option<u64>,
}

impl Upstream {
    pub async fn run(&self, harness: &Harness, test_report: &Arc<TestReport>) -> TestResult {
        let suite_directory = self
            .suite
            .clone()
            .map_or_else(suite::find_suite_directory, Ok)?;
        let _working_copy = suite::WorkingCopy::try_new(&suite_directory)?;
        let mut names = Vec::new();
        for file in list_slt_files(Path::new("test_files"))? {
            let name = file.strip_prefix("test_files")?;
            let has_prefix = |prefix: &String| name.to_string_lossy().starts_with(prefix);
            if self.prefixes.is_empty() || self.prefixes.iter().any(has_prefix) {
                // All scratch directories are created first, since test files may share one.
                setup_scratch_dir(name)?;
                names.push(name.to_path_buf());
            }
        }
        let runner = &Arc::new(SuiteRunner {
            harness: harness.clone(),
            test_report: Arc::clone(test_report),
            is_resident: !self.streamed,
            deadline: self
                .time_limit
                .map(|limit| Instant::now() + Duration::from_secs(limit)),
            comparison_permits: Arc::new(Semaphore::new(harness.get_job_count())),
        });
        let files = names.iter().map(|name| async move {
            if let Err(error) = runner.run_file(name).await {
                test_report.record_failure(name.display(), error);
            }
        });
        harness.run_concurrently(files).await;
        ensure!(
            test_report.get_counter(ON_GPU) > 0,
            "no record ran a GPU operator"
        );
        Ok(())
    }
}

struct SuiteRunner {
    harness: Harness,
    test_report: Arc<TestReport>,
    is_resident: bool,
    deadline: Option<Instant>,
    comparison_permits: Arc<Semaphore>,
}

/// Each comparison of a file holds a read lock, and a statement that modifies rows waits for the
/// write lock. The comparisons of one file, which mostly wait for compilation, can thus use all
/// cores.
type TableLock = Arc<RwLock<()>>;

impl SuiteRunner {
    async fn run_file(self: &Arc<Self>, name: &Path) -> TestResult {
        let owned_name = name.to_path_buf();
        let fixtures = async move { Ok(TestContext::try_new_for_test_file(&owned_name).await) };
        let Ok(Some(fixtures)) = self.harness.spawn_with_timeout(fixtures).await else {
            self.test_report
                .increment_counter("files skipped: the baseline lacks their fixtures");
            return Ok(());
        };
        let table_lock = TableLock::default();
        let mut outcome = Ok(());
        for (location, sql) in suite::read_records(&Path::new("test_files").join(name))? {
            if self
                .deadline
                .is_some_and(|deadline| Instant::now() > deadline)
            {
                outcome = Err(format!("--time-limit expired at {location}").into());
                break;
            }
            let (runner, table_lock) = (Arc::clone(self), Arc::clone(&table_lock));
            let (baseline, task_location) = (fixtures.session_ctx().clone(), location.clone());
            let record = async move {
                runner
                    .run_record(&baseline, &table_lock, &task_location, &sql)
                    .await
            };
            if let Err(error) = self.harness.spawn_with_timeout(record).await {
                self.test_report.record_failure(location, error);
            }
        }
        drop(table_lock.write().await);
        self.test_report.increment_counter("files run");
        outcome
    }

    /// Spawns the comparison of the query in `sql`, if any, and applies its side effects to
    /// `baseline`.
    async fn run_record(
        self: &Arc<Self>,
        baseline: &SessionContext,
        table_lock: &TableLock,
        location: &str,
        sql: &str,
    ) -> TestResult {
        if suite::has_remote_location(sql) {
            self.test_report
                .increment_counter("skipped: names a URL as a location");
            return Ok(());
        }
        let Ok((state, plan)) = catch_panic(plan_record(baseline, sql)).await else {
            self.test_report
                .increment_counter("skipped: the baseline cannot plan it");
            return Ok(());
        };
        let query = find_query(&plan);
        let mut must_finish = writes_rows(&plan);
        if sql.to_uppercase().starts_with("SHOW ALL") {
            self.test_report
                .increment_counter("skipped: prints all settings");
        } else if let Some(query) = query {
            must_finish |= needs_exclusive_session(&state, query)?;
            let read_guard = Arc::clone(table_lock).read_owned().await;
            let permit = Arc::clone(&self.comparison_permits).acquire_owned().await?;
            let description = format!("{location}\n{}", truncate_string(sql, 2000));
            let comparison =
                compare_query(Arc::clone(self), location.to_string(), state, query.clone());
            let runner = Arc::clone(self);
            tokio::spawn(async move {
                match runner.harness.spawn_with_timeout(comparison).await {
                    Ok(false) => runner
                        .test_report
                        .increment_counter("skipped: fails on the baseline too"),
                    outcome => runner.test_report.record_outcome(description, outcome),
                }
                drop((read_guard, permit));
            });
        } else if matches!(plan, LogicalPlan::Explain(_) | LogicalPlan::Analyze(_)) {
            self.test_report.increment_counter("skipped: prints a plan");
        } else {
            self.test_report
                .increment_counter("statements without a query");
        }
        if must_finish {
            drop(table_lock.write().await);
        }
        if query != Some(&plan) {
            let side_effects = async { baseline.execute_logical_plan(plan).await?.collect().await };
            if catch_panic(side_effects).await.is_err() {
                self.test_report
                    .increment_counter("statements that fail on the baseline");
            }
        }
        Ok(())
    }
}

/// Plans `sql` without executing it. Also returns the session state for its execution.
async fn plan_record(baseline: &SessionContext, sql: &str) -> Result<(SessionState, LogicalPlan)> {
    let state = baseline.state();
    let plan = state.create_logical_plan(sql).await?;
    if matches!(plan, LogicalPlan::Statement(Statement::Execute(_))) {
        return Ok(baseline.execute_logical_plan(plan).await?.into_parts());
    }
    Ok((state, plan))
}

/// Returns `plan` if it is a query, or else the input query whose rows it writes.
fn find_query(plan: &LogicalPlan) -> Option<&LogicalPlan> {
    match plan {
        LogicalPlan::Ddl(DdlStatement::CreateMemoryTable(create)) => Some(&create.input),
        LogicalPlan::Dml(statement) if matches!(statement.op, WriteOp::Insert(_)) => {
            Some(&statement.input)
        }
        LogicalPlan::Copy(copy) => Some(&copy.input),
        LogicalPlan::Ddl(_)
        | LogicalPlan::Dml(_)
        | LogicalPlan::Statement(_)
        | LogicalPlan::Explain(_)
        | LogicalPlan::Analyze(_) => None,
        query => Some(query),
    }
}

/// A planned query holds its tables and settings, so only a write to those tables can affect it.
fn writes_rows(plan: &LogicalPlan) -> bool {
    matches!(
        plan,
        LogicalPlan::Dml(_) | LogicalPlan::Copy(_) | LogicalPlan::Analyze(_)
    )
}

/// Whether `query` reads the catalog during execution, or shares a limited memory pool.
fn needs_exclusive_session(state: &SessionState, query: &LogicalPlan) -> Result<bool> {
    let limit = state.runtime_env().memory_pool.memory_limit();
    let reads_catalog = |node: &LogicalPlan| {
        matches!(node, LogicalPlan::TableScan(scan)
            if scan.table_name.schema() == Some("information_schema"))
    };
    Ok(
        matches!(limit, MemoryLimit::Finite(_))
            || list_plan_nodes(query)?.iter().any(reads_catalog),
    )
}

/// Runs `query` on the baseline and on the GPU. Returns false if both fail or the baseline panics.
async fn compare_query(
    runner: Arc<SuiteRunner>,
    location: String,
    state: SessionState,
    query: LogicalPlan,
) -> TestResult<bool> {
    let test_report = &runner.test_report;
    let plugin =
        session::create_gpu_session(state.clone(), &runner.harness.device, runner.is_resident)?;
    let mut plugin = plugin.state();
    // One start time for both, so that `now()` can be compared too.
    plugin.execution_props_mut().query_execution_start_time =
        state.execution_props().query_execution_start_time;
    let expected = match catch_panic(ResultSet::from_logical_plan(&state, &query)).await {
        Ok(expected) => expected,
        Err(error) if is_caught_panic(&error) => return Ok(false),
        Err(error) => {
            let Ok(actual) = ResultSet::from_logical_plan(&plugin, &query).await else {
                return Ok(false);
            };
            let is_out_of_memory =
                matches!(error.find_root(), DataFusionError::ResourcesExhausted(_));
            ensure!(
                is_out_of_memory || may_discard_rows(&query)?,
                "the GPU succeeds where the baseline fails: {error}\n{}",
                actual.format_plan()
            );
            println!("open {location}: only the baseline fails: {error}");
            test_report.increment_counter(
                "open: only the baseline fails, out of memory or on a row that may be discarded",
            );
            return Ok(true);
        }
    };
    let actual = ResultSet::from_logical_plan(&plugin, &query).await;
    let actual =
        actual.map_err(|error| format!("the GPU fails where the baseline succeeds: {error}"))?;
    let gpu_report = actual.get_gpu_report();
    if !gpu_report.gpu_operators.is_empty() {
        test_report.increment_counter(ON_GPU);
    }
    if gpu_report.is_fully_on_gpu() {
        test_report.increment_counter("ran entirely on the GPU");
    }
    test_report.record_fallback_reasons(
        session::list_fallback_reasons(&plugin, &query, &gpu_report).await?,
    );
    let verdict = compare_result_sets(&state, &query, &expected, &actual).await;
    match verdict.map_err(|error| format!("{error}\n{}", actual.format_plan()))? {
        Verdict::Equal => test_report.increment_counter("returned the same result"),
        Verdict::ValidTieBreak => {
            test_report.increment_counter("returned another valid selection of tied rows")
        }
        Verdict::Nondeterministic(reason) => {
            println!("open {location}: {reason}");
            test_report.increment_counter(format!("open: {reason}"));
        }
    }
    Ok(true)
}
