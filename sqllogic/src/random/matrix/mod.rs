//! `random functions`: every supported function over every Arrow type and encoding, in every
//! clause, compared with the baseline in values and types.
//!
//! A case is one type, one value range, one clause and a batch of templates. The seed determines
//! the values, the settings and the order of the cases, so that any prefix is a uniform sample.

mod check;
mod templates;
mod types;

use std::sync::Arc;

use datafusion::arrow::datatypes::DataType;
use rand::Rng;
use rand::seq::SliceRandom;

use self::check::{COMPARED, CaseRunner, KERNELS, ON_GPU, Sessions};
use self::templates::Clause;
use self::types::{Operand, list_operands};
use super::column::{ValueRange, choose_element, create_rng};
use super::progress::run_with_progress;
use crate::harness::{Harness, TestReport, TestResult, ensure};
use crate::session;

const CASES: &str = "cases";

/// The arguments of `random functions`.
#[derive(Debug, clap::Args)]
pub struct Functions {
    /// The seed of the tables and of the sample
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// The number of cases to sample
    #[arg(long, default_value_t = 500)]
    count: usize,
    /// Run every case instead of a sample
    #[arg(long, conflicts_with = "count")]
    all: bool,
    /// Run only the case with this index
    #[arg(long, conflicts_with_all = ["count", "all"])]
    replay: Option<usize>,
    /// Run only types whose name starts with this, such as "Dictionary(Int8"
    #[arg(long, default_value = "")]
    data_type: String,
    /// Run only expressions that contain this, such as "length("
    #[arg(long, default_value = "")]
    expression: String,
    /// Start no case after this many seconds
    #[arg(long)]
    time_limit: Option<u64>,
}

struct Case {
    index: usize,
    operand: Operand,
    value_range: ValueRange,
    clause: Clause,
    expressions: Vec<String>,
}

fn list_cases() -> Vec<Case> {
    let mut cases = Vec::new();
    for operand in list_operands() {
        for clause in Clause::ALL {
            let value_ranges: &[_] = if clause.repeats_projection() {
                &[ValueRange::Medium]
            } else {
                &[ValueRange::Narrow, ValueRange::Medium, ValueRange::Extreme]
            };
            let expressions = clause.list_expressions(&operand);
            for expressions in expressions.chunks(clause.get_batch_size()) {
                for &value_range in value_ranges {
                    cases.push(Case {
                        index: cases.len(),
                        operand: operand.clone(),
                        value_range,
                        clause,
                        expressions: expressions.to_vec(),
                    });
                }
            }
        }
    }
    cases
}

impl Functions {
    pub async fn run(&self, harness: &Harness, test_report: &TestReport) -> TestResult {
        let mut cases = list_cases();
        cases.retain_mut(|case| {
            case.expressions
                .retain(|sql| sql.contains(&self.expression));
            self.replay.is_none_or(|index| index == case.index)
                && case.operand.to_string().starts_with(&self.data_type)
                && !case.expressions.is_empty()
        });
        test_report.add_to_counter("cases in the matrix", cases.len());
        cases.shuffle(&mut create_rng(self.seed));
        if !self.all {
            cases.truncate(self.count);
        }
        println!("Running {} cases", cases.len());
        let tasks = cases
            .into_iter()
            .map(|case| self.run_case(harness, test_report, case));
        let counter_names = [CASES, COMPARED, ON_GPU, KERNELS];
        run_with_progress(harness, test_report, self.time_limit, &counter_names, tasks).await;
        let is_filtered =
            self.replay.is_some() || !self.data_type.is_empty() || !self.expression.is_empty();
        ensure!(
            is_filtered || test_report.get_counter(ON_GPU) > 0,
            "no expression ran entirely on the GPU"
        );
        Ok(())
    }

    async fn run_case(&self, harness: &Harness, test_report: &TestReport, case: Case) {
        // Arrow's `take` ignores NULL indices into a run-end encoded array.
        let is_outer_join = |sql: &String| sql.contains("LEFT JOIN") || sql.contains("FULL JOIN");
        if matches!(case.operand.data_type, DataType::RunEndEncoded(..))
            && case.expressions.iter().any(is_outer_join)
        {
            return test_report.increment_counter("skipped: the baseline's outer join is wrong");
        }
        let rng = &mut create_rng((self.seed, case.index));
        let (is_resident, partition_count) = (rng.random(), choose_element(rng, &[1, 3]));
        let chunk_rows = choose_element(rng, &["auto", "auto", "47"]);
        let description = format!(
            "random functions --device {} --seed {} --replay {}\n\
             x and y are {} with value range {:?}; target_partitions = {partition_count}, \
             gpu.cache = {is_resident}, gpu.chunk_rows = {chunk_rows}",
            harness.device, self.seed, case.index, case.operand, case.value_range
        );
        let create_sessions = || -> TestResult<Sessions> {
            let baseline = session::create_baseline(partition_count);
            let table = case.operand.create_table(case.value_range, self.seed)?;
            baseline.register_table("t", Arc::new(table))?;
            let plugin =
                session::create_gpu_session(baseline.state(), &harness.device, is_resident)?;
            session::set_option(&plugin, "gpu.chunk_rows", chunk_rows)?;
            Ok(Sessions {
                baseline: baseline.state(),
                plugin: plugin.state(),
            })
        };
        let sessions = match create_sessions() {
            Ok(sessions) => Arc::new(sessions),
            Err(error) => return test_report.record_failure(description, error),
        };
        // The baseline also evaluates the entries of an encoded array that no row refers to.
        let is_encoded = *case.operand.get_value_type() != case.operand.data_type;
        let runner = CaseRunner {
            harness,
            test_report,
            sessions,
            clause: case.clause,
            requires_row_errors: case.clause == Clause::Projection && !is_encoded,
            description,
        };
        runner.check_expressions(case.expressions).await;
        test_report.increment_counter(CASES);
    }
}
