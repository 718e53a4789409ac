//! Runs `.slt` files on the baseline and on the GPU.
//!
//! Every `query` record must run entirely on the GPU, unless a comment directly above it lists the
//! operators that may run on the CPU: `# cpu: ProjectionExec, FilterExec`. The entry `fallback`
//! permits a runtime fallback. In SQL, `$SCRATCH` expands to an empty directory. `skipif baseline`
//! marks a query whose baseline result depends on the partitioning of its rows.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use datafusion::error::Result;
use datafusion::logical_expr::LogicalPlan;
use datafusion::physical_plan::{ExecutionPlan, collect};
use datafusion::prelude::{DataFrame, SessionContext};
use datafusion_cuda::GpuReport;
use datafusion_sqllogictest::{
    DFColumnType, DFOutput, DFSqlLogicTestError, convert_batches, convert_schema_to_types,
    df_value_validator, read_dir_recursive, value_normalizer,
};
use futures::future::ready;
use sqllogictest::{
    AsyncDB, DBOutput, MakeConnection, QueryExpect, Record, Runner, strict_column_validator,
};
use tempfile::TempDir;
use tokio::sync::Mutex;

use crate::harness::{Harness, TestReport, TestResult, ensure};
use crate::oracle::list_plan_nodes;
use crate::placement::{RUNTIME_FALLBACK, check_placement};
use crate::result_set::format_plan;
use crate::session;
use crate::trials::{DeviceAccess, TrialList};

/// The arguments of `files`.
#[derive(Debug, Default, clap::Args)]
pub struct Files {
    /// .slt files, or directories that contain them [default: sqllogic/cases]
    paths: Vec<PathBuf>,
    /// Use two of the four GPU configurations: resident in default chunks, streamed in tiny chunks
    #[arg(long)]
    quick: bool,
    /// Write the baseline's results into the files instead of checking them
    #[arg(long)]
    complete: bool,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Engine {
    Baseline,
    Gpu {
        is_resident: bool,
        has_tiny_chunks: bool,
    },
}

impl fmt::Display for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self::Gpu {
            is_resident,
            has_tiny_chunks,
        } = *self
        else {
            return write!(f, "baseline");
        };
        let residency = if is_resident { "resident" } else { "streamed" };
        let chunk_size = if has_tiny_chunks { "tiny" } else { "default" };
        write!(f, "{residency}, {chunk_size} chunks")
    }
}

impl Files {
    /// The arguments of `files --quick`.
    pub fn new_quick() -> Self {
        Self {
            quick: true,
            ..Self::default()
        }
    }

    pub async fn run_files(&self, harness: &Harness, test_report: &Arc<TestReport>) -> TestResult {
        if self.complete {
            for file in self.list_files()? {
                test_report.record_outcome(file.display(), write_expected_results(&file).await);
            }
            return Ok(());
        }
        let mut trials = TrialList::new(harness);
        self.add_trials(&mut trials, harness, test_report)?;
        trials.run_all(test_report).await
    }

    /// Adds the trial `files::STEM` for each file. `test_report` receives the query counts.
    pub fn add_trials(
        &self,
        trials: &mut TrialList,
        harness: &Harness,
        test_report: &Arc<TestReport>,
    ) -> TestResult {
        for file in self.list_files()? {
            let name = format!("files::{}", file.file_stem().unwrap_or_default().display());
            let check = check_file(
                file,
                self.list_engines(),
                harness.clone(),
                Arc::clone(test_report),
            );
            trials.add_trial(&name, DeviceAccess::Shared, check);
        }
        Ok(())
    }

    fn list_engines(&self) -> Vec<Engine> {
        let gpu_engines = [(true, false), (false, true), (false, false), (true, true)];
        let gpu_engines = gpu_engines.into_iter().take(if self.quick { 2 } else { 4 });
        let gpu_engines = gpu_engines.map(|(is_resident, has_tiny_chunks)| Engine::Gpu {
            is_resident,
            has_tiny_chunks,
        });
        gpu_engines.chain([Engine::Baseline]).collect()
    }

    fn list_files(&self) -> TestResult<Vec<PathBuf>> {
        let mut paths = self.paths.clone();
        if paths.is_empty() {
            // The binary may have been built in a checkout other than the working directory.
            let build_directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("cases");
            let local_directory = Path::new("sqllogic/cases").canonicalize();
            paths.push(local_directory.unwrap_or(build_directory));
        }
        let mut files = Vec::new();
        for path in paths {
            if path.is_dir() {
                files.extend(list_slt_files(&path)?);
            } else {
                files.push(path);
            }
        }
        Ok(files)
    }
}

/// Returns the `.slt` files under `directory`, largest first to balance parallel runs.
pub fn list_slt_files(directory: &Path) -> TestResult<Vec<PathBuf>> {
    let mut files = read_dir_recursive(directory)?;
    files.retain(|file| file.extension().is_some_and(|extension| extension == "slt"));
    files.sort_by_cached_key(|file| {
        std::cmp::Reverse(file.metadata().map_or(0, |metadata| metadata.len()))
    });
    Ok(files)
}

async fn write_expected_results(file: &Path) -> TestResult {
    let mut runner = Database::new(Engine::Baseline, "")?.create_runner();
    let update = runner.update_test_file(
        file,
        " ",
        df_value_validator,
        value_normalizer,
        strict_column_validator,
    );
    Ok(update.await.map_err(|error| error.to_string())?)
}

/// Runs `file` on each of `engines`, each with its own timeout, and reports all failures. The runs
/// are sequential, so that later ones reuse the compiled kernels.
async fn check_file(
    file: PathBuf,
    engines: Vec<Engine>,
    harness: Harness,
    test_report: Arc<TestReport>,
) -> TestResult {
    let failures = Arc::<Mutex<Vec<String>>>::default();
    for engine in engines {
        let (device, test_report) = (harness.device.clone(), Arc::clone(&test_report));
        let task = run_records(
            file.clone(),
            engine,
            device,
            test_report,
            Arc::clone(&failures),
        );
        if let Err(error) = harness.spawn_with_timeout(task).await {
            let failure = format!("{} ({engine})\n{error}", file.display());
            failures.lock().await.push(failure);
        }
    }
    let failures = failures.lock().await;
    ensure!(failures.is_empty(), "{}", failures.join("\n\n"));
    Ok(())
}

/// Appends each failed query to `failures` and continues. Any other failed record ends the run.
async fn run_records(
    file: PathBuf,
    engine: Engine,
    device: String,
    test_report: Arc<TestReport>,
    failures: Arc<Mutex<Vec<String>>>,
) -> TestResult {
    let database = Database::new(engine, &device)?;
    let mut runner = database.create_runner();
    let mut allow_list = Vec::new();
    for record in sqllogictest::parse_file::<DFColumnType>(&file)? {
        match &record {
            Record::Comment(lines) => allow_list = parse_allow_list(lines),
            Record::Query {
                loc, sql, expected, ..
            } => {
                let description = format!("{loc} ({engine})\n{sql}");
                let mut allow_list = std::mem::take(&mut allow_list);
                if matches!(expected, QueryExpect::Error(_)) {
                    // A row error triggers a runtime fallback, which raises DataFusion's error.
                    allow_list.push(RUNTIME_FALLBACK.to_string());
                }
                let output = runner.run_async(record).await;
                let plan = database.last_plan.lock().await.take();
                let mut outcome: TestResult = output.map(drop).map_err(Into::into);
                if let Some(plan) = plan.filter(|_| engine != Engine::Baseline) {
                    outcome = outcome
                        .and_then(|()| check_placement(&GpuReport::of(&plan), &allow_list))
                        .map_err(|error| format!("{error}\n{}", format_plan(plan.as_ref())).into());
                }
                if let Err(error) = outcome {
                    let failure = format!("{description}\n{error}");
                    failures.lock().await.push(failure);
                }
                test_report.increment_counter(format!("queries: {engine}"));
            }
            _ => {
                allow_list.clear();
                runner.run_async(record).await?;
            }
        }
    }
    Ok(())
}

/// Returns the entries of the `cpu:` directives among `comment_lines`.
fn parse_allow_list(comment_lines: &[String]) -> Vec<String> {
    let lists = comment_lines
        .iter()
        .filter_map(|line| line.trim().strip_prefix("cpu:"));
    let names = lists.flat_map(|list| list.split(','));
    names.map(|name| name.trim().to_string()).collect()
}

#[derive(Clone)]
struct Database {
    context: SessionContext,
    engine: Engine,
    scratch_directory: Arc<TempDir>,
    last_plan: Arc<Mutex<Option<Arc<dyn ExecutionPlan>>>>,
}

impl Database {
    fn new(engine: Engine, device: &str) -> TestResult<Self> {
        let mut context = session::create_baseline(4);
        if let Engine::Gpu { is_resident, .. } = engine {
            context = session::create_gpu_session(context.state(), device, is_resident)?;
        }
        Ok(Self {
            context,
            engine,
            scratch_directory: Arc::new(TempDir::new()?),
            last_plan: Arc::default(),
        })
    }

    fn create_runner(
        &self,
    ) -> Runner<Self, impl MakeConnection<Conn = Self, MakeFuture: Send> + use<>> {
        let database = self.clone();
        let mut runner = Runner::new(move || ready(Ok(database.clone())));
        runner.with_column_validator(strict_column_validator);
        runner.with_normalizer(value_normalizer);
        runner.with_validator(df_value_validator);
        runner
    }

    /// Returns an odd `gpu.chunk_rows` that splits the largest table of `query` into several
    /// chunks, but not thousands.
    async fn choose_tiny_chunk_rows(&self, query: &LogicalPlan) -> Result<usize> {
        let mut scans = list_plan_nodes(query)?;
        scans.retain(|node| matches!(node, LogicalPlan::TableScan(_)));
        let cpu_context = SessionContext::new_with_state(self.context.state());
        session::set_option(&cpu_context, "gpu.mode", "off")?;
        let mut max_row_count = 0;
        for scan in scans {
            max_row_count =
                max_row_count.max(DataFrame::new(cpu_context.state(), scan).count().await?);
        }
        Ok(match max_row_count {
            ..=64 => 3,
            65..=20_000 => 331,
            _ => 4_099,
        })
    }
}

#[async_trait]
impl AsyncDB for Database {
    type Error = DFSqlLogicTestError;
    type ColumnType = DFColumnType;

    async fn run(&mut self, sql: &str) -> Result<DFOutput, Self::Error> {
        *self.last_plan.lock().await = None;
        let sql = sql.replace("$SCRATCH", &self.scratch_directory.path().to_string_lossy());
        let query = self.context.state().create_logical_plan(&sql).await?;
        if let Engine::Gpu {
            has_tiny_chunks, ..
        } = self.engine
            && has_tiny_chunks
        {
            let chunk_rows = self.choose_tiny_chunk_rows(&query).await?;
            session::set_option(&self.context, "gpu.chunk_rows", chunk_rows)?;
        }
        let frame = self.context.execute_logical_plan(query).await?;
        let task = Arc::new(frame.task_ctx());
        let plan = frame.create_physical_plan().await?;
        *self.last_plan.lock().await = Some(Arc::clone(&plan));
        let schema = plan.schema();
        let rows = convert_batches(&schema, collect(plan, task).await?, false)?;
        let types = convert_schema_to_types(schema.fields());
        Ok(if types.is_empty() {
            DBOutput::StatementComplete(0)
        } else {
            DBOutput::Rows { types, rows }
        })
    }

    fn engine_name(&self) -> &str {
        match self.engine {
            Engine::Baseline => "baseline",
            Engine::Gpu { .. } => "gpu",
        }
    }

    async fn sleep(duration: Duration) {
        tokio::time::sleep(duration).await;
    }

    async fn shutdown(&mut self) {}
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    #[derive(Parser)]
    struct HarnessArguments {
        #[command(flatten)]
        harness: Harness,
    }

    #[tokio::test(flavor = "multi_thread")]
    async fn file_fails_on_wrong_result_or_unlisted_cpu_operator() -> TestResult {
        let harness = HarnessArguments::parse_from(["sqllogic"]).harness;
        let file = tempfile::NamedTempFile::with_suffix(".slt")?;
        let query = "query I\nSELECT ascii(md5(CAST(value AS VARCHAR))) FROM range(1)\n----";
        for (directive, expected_value, should_pass) in [
            ("# cpu: ProjectionExec", 99, true),
            ("# cpu: ProjectionExec", 98, false),
            ("# cpu: FilterExec", 99, false),
            ("", 99, false),
        ] {
            std::fs::write(&file, format!("{directive}\n{query}\n{expected_value}\n"))?;
            let engines = Files::new_quick().list_engines();
            let outcome =
                check_file(file.path().into(), engines, harness.clone(), Arc::default()).await;
            assert_eq!(outcome.is_ok(), should_pass, "{directive} {expected_value}");
        }
        Ok(())
    }
}
