//! `random plans`: multi-operator plans over memory tables and files, compared with the baseline.
//!
//! Kernel compilation costs far more than execution, so consecutive plans are variants of one query
//! shape: they differ in literals and settings, and share most kernels.

mod aggregate;
mod barrier;
mod catalog;
mod check;
mod expression;
mod generator;
mod join;
mod relation;
mod settings;

use std::num::NonZeroU64;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use clap::ValueEnum;
use rand::Rng;

use self::catalog::Catalog;
use self::check::{Fixture, ON_GPU, Outcome, WITH_ROWS};
use self::generator::{Plan, Step};
use super::column::create_rng;
use super::progress::run_with_progress;
use crate::cluster::LoopbackCluster;
use crate::harness::{Harness, TestReport, TestResult, ensure, truncate_string};

const PLANS: &str = "plans";
const KERNELS: &str = "kernels compiled";

#[derive(Debug, Clone, Copy, PartialEq, Hash, ValueEnum)]
pub enum Mode {
    /// In this process
    Local,
    /// On worker processes on loopback
    Cluster,
    /// Large tables under a small gpu.memory_limit, one plan at a time
    Spill,
}

/// The arguments of `random plans`.
#[derive(Debug, clap::Args)]
pub struct Plans {
    /// Where the plans run
    #[arg(long, value_enum, default_value_t = Mode::Local)]
    mode: Mode,
    /// The seed of the tables and the plans
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Stop once this many plans have matched. On a cluster, only distributed plans count
    #[arg(long, default_value_t = 1000)]
    count: usize,
    /// Run only the plan with this index, and print it
    #[arg(long)]
    replay: Option<u64>,
    /// With --replay: run this query instead, with the plan's tables and settings
    #[arg(long, requires = "replay")]
    sql: Option<String>,
    /// The number of consecutive plans that share a query shape
    #[arg(long, default_value = "8")]
    variants: NonZeroU64,
    /// Start no shape after this many seconds
    #[arg(long)]
    time_limit: Option<u64>,
    /// The number of workers of --mode cluster
    #[arg(long, default_value_t = 2)]
    workers: usize,
    /// Write the tables' files here and keep them [default: a temporary directory]
    #[arg(long)]
    data_directory: Option<PathBuf>,
    /// Test the generator: compare the baseline with its stepwise evaluation, without the plugin
    #[arg(long)]
    baseline_only: bool,
}

impl Plans {
    pub async fn run(&self, harness: &Harness, test_report: &TestReport) -> TestResult {
        let temporary_directory = tempfile::tempdir()?;
        let directory = self
            .data_directory
            .as_deref()
            .unwrap_or(temporary_directory.path());
        let has_workers = self.mode == Mode::Cluster && !self.baseline_only;
        let cluster =
            has_workers.then(|| LoopbackCluster::start_workers(&harness.device, self.workers));
        let runner = Runner {
            arguments: self,
            // The memory limit applies to the whole process, so concurrent plans would share it.
            harness: &match self.mode {
                Mode::Spill => harness.with_one_job(),
                Mode::Local | Mode::Cluster => harness.clone(),
            },
            test_report,
            fixture: Arc::new(Fixture {
                catalog: Catalog::new(self.seed, std::path::absolute(directory)?),
                device: harness.device.clone(),
                cluster: cluster.transpose()?,
                is_baseline_only: self.baseline_only,
            }),
        };
        if let Some(index) = self.replay {
            runner.run_shape(index..index + 1).await;
            return Ok(());
        }
        let variants = self.variants.get();
        // The bound ends a run in which most plans fail or are skipped.
        let shapes = (0..=4 * self.count as u64)
            .step_by(variants as usize)
            .take_while(|_| test_report.get_counter(PLANS) < self.count)
            .map(|first| runner.run_shape(first..first + variants));
        let mut required = vec![WITH_ROWS];
        required.extend((!self.baseline_only).then_some(ON_GPU));
        let counter_names = [&[PLANS], &required[..], &[KERNELS]].concat();
        run_with_progress(
            runner.harness,
            test_report,
            self.time_limit,
            &counter_names,
            shapes,
        )
        .await;
        for counter_name in required {
            let (count, plan_count) = (
                test_report.get_counter(counter_name),
                test_report.get_counter(PLANS),
            );
            ensure!(
                2 * count >= plan_count,
                "expected at least half of {plan_count} plans, but there are {count} {counter_name}"
            );
        }
        Ok(())
    }

    fn generate_plan(&self, index: u64) -> Plan {
        let shape_seed = create_rng((self.seed, self.mode, index / self.variants)).random();
        let mut plan = Plan::generate(self.mode, shape_seed, index % self.variants);
        if let Some(sql) = self.sql.clone() {
            let name = "t1".to_string();
            (plan.steps, plan.order_by) = (vec![Step { name, sql }], String::new());
        }
        plan
    }
}

struct Runner<'a> {
    arguments: &'a Plans,
    harness: &'a Harness,
    test_report: &'a TestReport,
    fixture: Arc<Fixture>,
}

impl Runner<'_> {
    /// Runs the plans with `indices`, which share a shape, until one of them fails.
    async fn run_shape(&self, indices: Range<u64>) {
        self.test_report.increment_counter("shapes");
        for index in indices {
            let plan = self.arguments.generate_plan(index);
            if self.arguments.replay.is_some() {
                println!("{}", self.format_reproduction(index, &plan).await);
            }
            match self.check_plan(&plan).await {
                Ok(outcome) => self.record_outcome(index, &plan, outcome),
                Err(error) => {
                    let (plan, error) = self.shrink_failure(plan, error.to_string()).await;
                    let reproduction = self.format_reproduction(index, &plan).await;
                    return self
                        .test_report
                        .record_failure(reproduction, truncate_string(&error, 5000));
                }
            }
        }
    }

    async fn check_plan(&self, plan: &Plan) -> TestResult<Outcome> {
        let check = Arc::clone(&self.fixture).check_plan(plan.clone());
        self.harness.spawn_with_timeout(check).await
    }

    fn record_outcome(&self, index: u64, plan: &Plan, outcome: Outcome) {
        let test_report = self.test_report;
        match outcome {
            Outcome::Rejected(error) => {
                test_report.increment_counter("skipped: the baseline fails");
                if self.arguments.baseline_only || self.arguments.replay.is_some() {
                    println!(
                        "The baseline fails on plan {index}: {}",
                        truncate_string(&error, 300)
                    );
                }
            }
            Outcome::BaselineIsWrong(difference) if difference.is_empty() => {
                test_report.increment_counter(
                    "skipped: the baseline is wrong, and the plugin returns the stepwise result",
                );
                println!("Only the baseline is wrong: {}", self.format_command(index));
            }
            Outcome::BaselineIsWrong(difference) => {
                test_report.increment_counter(
                    "skipped: the baseline is wrong, with or without the plugin",
                );
                let command = self.format_command(index);
                println!("The baseline differs from its stepwise result: {command}\n{difference}");
            }
            Outcome::NotDistributed => {
                test_report.increment_counter("skipped: planned to run without the workers")
            }
            Outcome::OutOfMemory => {
                test_report.increment_counter("skipped: out of GPU memory after returning rows")
            }
            Outcome::Matched {
                counter_names,
                compiled_kernel_count,
            } => {
                test_report.record_pass();
                test_report.increment_counter(PLANS);
                test_report.add_to_counter(KERNELS, compiled_kernel_count);
                counter_names
                    .into_iter()
                    .for_each(|counter_name| test_report.increment_counter(counter_name));
                for feature in &plan.features {
                    test_report.increment_counter(format!("SQL with {feature}"));
                }
            }
        }
    }

    /// The first step of `plan` that fails as a query of its own, and its error.
    async fn shrink_failure(&self, plan: Plan, error: String) -> (Plan, String) {
        for step_count in 1..plan.steps.len() {
            let prefix = plan.truncate(step_count);
            if let Err(error) = self.check_plan(&prefix).await {
                return (prefix, error.to_string());
            }
        }
        (plan, error)
    }

    fn format_command(&self, index: u64) -> String {
        let arguments = self.arguments;
        format!(
            "random plans --device {} --mode {} --workers {} --seed {} --variants {} --replay {index}",
            self.harness.device,
            format!("{:?}", arguments.mode).to_lowercase(),
            arguments.workers,
            arguments.seed,
            arguments.variants,
        )
    }

    async fn format_reproduction(&self, index: u64, plan: &Plan) -> String {
        let tables = self.fixture.catalog.create_tables(&plan.tables).await;
        let tables = tables.unwrap_or_else(|error| format!("-- cannot create tables: {error}\n"));
        let mut script = format!("{}\n{tables}", self.format_command(index));
        for (key, value) in &plan.settings {
            script += &format!("SET {key} = '{value}';\n");
        }
        if plan.barrier_seed.is_some() {
            script += "-- BarrierExec nodes are inserted into the physical plan\n";
        }
        format!("{script}{};", plan.to_sql())
    }
}
