//! Compares datafusion-cuda's query results, on the emulator or a real device, with those of the
//! baseline: DataFusion without the plugin.

mod cluster;
mod files;
mod harness;
mod huge;
mod oracle;
mod parquet;
mod placement;
mod random;
mod result_set;
mod scenarios;
mod session;
#[cfg(test)]
mod tests;
mod trials;
mod upstream;

use std::ffi::OsString;
use std::process::ExitCode;
use std::sync::Arc;

use clap::{Parser, Subcommand};

use crate::harness::{Harness, TestReport, TestResult, ensure};
use crate::result_set::ResultSet;
use crate::trials::TrialList;

/// Compares datafusion-cuda's query results with those of the baseline, DataFusion without it
#[derive(Debug, Parser)]
#[command(name = "sqllogic")]
struct Arguments {
    #[command(flatten)]
    harness: Harness,
    #[command(subcommand)]
    command: Command,
}

#[derive(Debug, Subcommand)]
enum Command {
    /// Run .slt files on the baseline and the GPU: resident and streamed, in default and tiny chunks
    Files(files::Files),
    /// Run DataFusion's sqllogictest suite, and compare each record with the baseline
    Upstream(upstream::Upstream),
    /// Run random queries over edge-case data, and shrink those that differ from the baseline
    Random(random::Random),
    /// Read generated or given Parquet files on the baseline and the GPU: streamed and resident, intact and corrupt
    Parquet(parquet::Parquet),
    /// Run the scenarios for the cache, placement, settings, faults and limits
    Scenarios(scenarios::Scenarios),
    /// Run TPC-H on three worker processes and the baseline, and the other cluster checks
    Cluster(cluster::Cluster),
    /// Run 32 concurrent clients, and monitor memory and throughput
    Soak(scenarios::Soak),
    /// Query more than 2^32 rows and more than 4 GiB of string data; for real devices
    Huge,
}

/// Runs the command line `args`, whose first item is the program name.
pub fn main(args: Vec<OsString>) -> ExitCode {
    let (arguments, test_report) = (Arguments::parse_from(args), Arc::default());
    if let Err(error) = block_on(&arguments.harness, run_command(&arguments, &test_report)) {
        test_report.record_failure("the command", error);
    }
    if test_report.print_summary() {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    }
}

/// Lists or runs the trials of `files --quick` and `scenarios` that the libtest `arguments` select.
pub fn run_tests(arguments: libtest_mimic::Arguments) -> ExitCode {
    let harness = Harness::parse_from(["sqllogic"]);
    let outcome: TestResult<_> = block_on(&harness, async {
        let mut trials = TrialList::new(&harness);
        files::Files::new_quick().add_trials(&mut trials, &harness, &Arc::default())?;
        scenarios::Scenarios::default().add_trials(&mut trials, &harness);
        if !trials.has_selected_trial(&arguments) {
            return trials.run_selected(arguments).await;
        }
        check_device(&harness.device).await?;
        let conclusion = trials.run_selected(arguments).await?;
        check_device(&harness.device).await?;
        Ok(conclusion)
    });
    match outcome {
        Ok(conclusion) => conclusion.exit_code(),
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

/// Initializes logging, and runs `future` on a new multi-threaded runtime.
fn block_on<T>(harness: &Harness, future: impl Future<Output = T>) -> T {
    // In unoptimized builds, DataFusion's planner overflows Tokio's default stack.
    const STACK_BYTES: usize = 8 << 20;

    // Fails only if a logger is already installed.
    env_logger::try_init().ok();
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(harness.get_job_count().max(4))
        .thread_stack_size(STACK_BYTES)
        .enable_all()
        .build()
        .expect("the Tokio runtime can start its threads");
    let output = runtime.block_on(Box::pin(future));
    // A task that timed out must not block process exit.
    runtime.shutdown_background();
    output
}

async fn run_command(
    Arguments { harness, command }: &Arguments,
    test_report: &Arc<TestReport>,
) -> TestResult {
    check_device(&harness.device).await?;
    match command {
        Command::Files(files) => files.run_files(harness, test_report).await?,
        Command::Upstream(upstream) => upstream.run(harness, test_report).await?,
        Command::Random(random) => random.run(harness, test_report).await?,
        Command::Parquet(parquet) => parquet.run_checks(harness, test_report).await?,
        Command::Scenarios(scenarios) => scenarios.run_scenarios(harness, test_report).await?,
        Command::Cluster(cluster) => cluster.run_checks(harness, test_report).await?,
        Command::Soak(soak) => soak.run_soak_test(harness, test_report).await,
        Command::Huge => huge::run_queries(harness, test_report).await?,
    }
    check_device(&harness.device).await
}

/// Checks that `device` executes queries. Otherwise each would fall back to the CPU, and trivially
/// match the baseline.
async fn check_device(device: &str) -> TestResult {
    let context = session::create_gpu_session(session::create_baseline(1).state(), device, false)?;
    datafusion_cuda::open_gpu(context.state().config_options())?;
    let sql = "SELECT value + 1 FROM generate_series(1, 3)";
    let report = ResultSet::from_sql(&context, sql).await?.get_gpu_report();
    ensure!(
        report.is_fully_on_gpu(),
        "`{sql}` fell back to the CPU with gpu.device = {device}"
    );
    Ok(())
}
