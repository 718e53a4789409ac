//! Compares random queries on the GPU with the baseline, and shrinks those that differ. The
//! subcommands [`plans`] and [`matrix`] have their own generators.
//!
//! Kernel compilation costs far more than execution, so each query shape runs in many trials, with
//! different literals, data, chunk sizes and partition counts, each both resident and streamed.

mod column;
mod expression;
mod function;
mod matrix;
mod pattern;
mod plans;
mod progress;
mod query;
mod rng;
mod table;
mod trial;
mod window;

use std::sync::Arc;
use std::time::{Duration, Instant};

use proptest::strategy::{Strategy, ValueTree};
use proptest::test_runner::{Config, RngAlgorithm, TestRng, TestRunner};

use self::trial::{COMPARED, ENTIRELY_ON_GPU, QueryShape, Trial};
use crate::harness::{Harness, TestReport, TestResult, ensure};

/// The arguments of `random`.
#[derive(Debug, clap::Args)]
#[command(args_conflicts_with_subcommands = true)]
pub struct Random {
    #[command(subcommand)]
    generator: Option<Generator>,
    /// The seed of the queries and the tables
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// The number of query shapes to run
    #[arg(long = "shapes", default_value_t = 450)]
    shape_count: u64,
    /// The index of the first query shape
    #[arg(long, default_value_t = 0)]
    first_shape: u64,
    /// The number of trials per shape. A trial is two GPU queries, one resident and one streamed
    #[arg(long = "trials", default_value_t = 24)]
    trial_count: u64,
    /// Start no shape after this many seconds
    #[arg(long)]
    time_limit: Option<u64>,
    /// The time limit for shrinking each failure, in seconds
    #[arg(long, default_value_t = 15)]
    shrink_seconds: u64,
    /// The minimum percentage of the compared queries that must run entirely on the GPU
    #[arg(long, default_value_t = 70)]
    min_gpu_percent: usize,
}

#[derive(Debug, clap::Subcommand)]
enum Generator {
    /// Run multi-operator plans over memory tables and files: locally, spilling or on a cluster
    Plans(plans::Plans),
    /// Run every supported function over every Arrow type and encoding
    Functions(matrix::Functions),
}

impl Random {
    pub async fn run(&self, harness: &Harness, test_report: &Arc<TestReport>) -> TestResult {
        match &self.generator {
            Some(Generator::Plans(plans)) => plans.run(harness, test_report).await,
            Some(Generator::Functions(functions)) => functions.run(harness, test_report).await,
            None => self.run_shapes(harness, test_report).await,
        }
    }

    async fn run_shapes(&self, harness: &Harness, test_report: &Arc<TestReport>) -> TestResult {
        let start = Instant::now();
        let is_within_time_limit = |_: &u64| {
            self.time_limit
                .is_none_or(|limit| start.elapsed().as_secs() < limit)
        };
        let shape_indices = (self.first_shape..self.first_shape + self.shape_count)
            .take_while(is_within_time_limit);
        let shapes =
            shape_indices.map(|shape_index| self.run_shape(harness, test_report, shape_index));
        harness.run_concurrently(shapes).await;
        let (gpu_count, compared_count) = (
            test_report.get_counter(ENTIRELY_ON_GPU),
            test_report.get_counter(COMPARED),
        );
        ensure!(
            gpu_count > 0 && gpu_count * 100 >= compared_count * self.min_gpu_percent,
            "{gpu_count} of {compared_count} queries ran entirely on the GPU, but --min-gpu-percent is {}",
            self.min_gpu_percent
        );
        Ok(())
    }

    async fn run_shape(&self, harness: &Harness, test_report: &Arc<TestReport>, shape_index: u64) {
        let seed = [self.seed, shape_index, 0, 0].map(u64::to_le_bytes);
        let rng = TestRng::from_seed(RngAlgorithm::ChaCha, seed.as_flattened());
        let mut runner = TestRunner::new_with_rng(Config::default(), rng);
        let shape = QueryShape::create_strategy().new_tree(&mut runner);
        let shape = shape.expect("the strategy has no filter");
        test_report.increment_counter("shapes");
        for trial_index in 0..self.trial_count {
            let trial = shape.current().generate_trial(trial_index);
            let check = trial
                .clone()
                .check_query(harness.device.clone(), Arc::clone(test_report));
            if let Err(error) = harness.spawn_with_timeout(check).await {
                let (trial, error) = self
                    .shrink_failure(harness, shape, trial_index, (trial, error.to_string()))
                    .await;
                let command = format!(
                    "random --device {} --seed {} --first-shape {shape_index} --shapes 1 --trials {}",
                    harness.device,
                    self.seed,
                    trial_index + 1
                );
                return test_report.record_failure(format!("{command}\n{trial}"), error);
            }
        }
    }

    /// Returns the simplest trial that still fails, and its error message.
    async fn shrink_failure(
        &self,
        harness: &Harness,
        mut shape: impl ValueTree<Value = QueryShape>,
        trial_index: u64,
        mut failure: (Trial, String),
    ) -> (Trial, String) {
        let deadline = Instant::now() + Duration::from_secs(self.shrink_seconds);
        let mut has_changed = shape.simplify();
        while has_changed && Instant::now() < deadline {
            let trial = shape.current().generate_trial(trial_index);
            // Most steps prune a node that is not in the query, and leave the trial unchanged.
            if trial != failure.0 {
                let check = trial
                    .clone()
                    .check_query(harness.device.clone(), Arc::default());
                let Err(error) = harness.spawn_with_timeout(check).await else {
                    has_changed = shape.complicate() || shape.simplify();
                    continue;
                };
                failure = (trial, error.to_string());
            }
            has_changed = shape.simplify();
        }
        failure
    }
}
