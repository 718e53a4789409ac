//! Benchmarks `datafusion-cuda` against DataFusion's CPU execution in one process, and compares
//! their results.

mod chart;
mod data;
mod external;
mod options;
mod pass;
mod progress;
mod record;
mod result_digest;
mod result_table;
mod results;
mod runner;
mod session;
mod statistics;
mod suite;

use std::env;
use std::ffi::OsString;
use std::path::Path;
use std::process::ExitCode;
use std::sync::Arc;

use clap::Parser;
use datafusion::prelude::SessionContext;
use datafusion_cuda::internal::Gpu;
use tempfile::TempDir;
use tokio::runtime::Runtime;

use data::{Dataset, PreparedDataset};
use external::Client;
use options::{Command, Options, Source};
use pass::Pass;
use results::{Report, Results};
use runner::BenchmarkRunner;
use session::Session;
use suite::Suite;

type Error = Box<dyn std::error::Error + Send + Sync>;
type Result<T, E = Error> = std::result::Result<T, E>;

/// Registers the TPC-H tables in `context` as memory tables. Returns each query's name and SQL.
pub fn register_tpch_tables(context: &SessionContext, scale: f64) -> Result<Vec<(String, String)>> {
    for table in Dataset::Tpch.create_tables(scale)? {
        table.register_in_memory(context)?;
    }
    let queries = suite::tpch::generate_queries(scale, None, false).into_iter();
    Ok(queries.map(|query| (query.name, query.sql)).collect())
}

/// Runs the benchmark with the command line `args`, whose first item is the program's name.
///
/// Runs every query, then fails if any of them failed or returned a wrong result. The calling
/// binary chooses the allocator, and must not have started a thread.
pub fn main(args: Vec<OsString>) -> ExitCode {
    // A binary that links several runners may have set a logger already.
    env_logger::try_init().ok();
    let options = Options::parse_from(args);
    let result = match &options.command {
        Some(Command::Chart {
            json_path,
            svg_path,
        }) => draw_saved_results(json_path, svg_path),
        None => run_benchmark(&options),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

fn draw_saved_results(json_path: &Path, svg_path: &Path) -> Result<()> {
    let results = Results::read_json(json_path)?;
    if results.records.is_empty() {
        return Err(format!("{} contains no records", json_path.display()).into());
    }
    results.write_chart(svg_path)
}

fn run_benchmark(options: &Options) -> Result<()> {
    let suites = Suite::load_selected(options)?;
    let starts_cold = options.starts_cold(&suites)?;
    let _kernel_cache = starts_cold.then(use_empty_kernel_cache).transpose()?;
    // A missing program must fail before any measurement.
    for &interface in &options.interface {
        Client::spawn(interface, options)?;
    }
    let mut report = Report::create(options)?;
    let runtime = Runtime::new()?;
    let gpu = match starts_cold {
        true => None,
        false => open_optional_gpu(&runtime, options, &mut report)?,
    };

    for &scale in &options.scale {
        for dataset in Dataset::ALL {
            let suites: Vec<_> = suites
                .iter()
                .filter(|suite| suite.dataset == dataset)
                .collect();
            if !suites.is_empty() {
                let data = PreparedDataset::prepare(dataset, scale, options)?;
                let mut runner = BenchmarkRunner::new(&runtime, options, gpu.clone(), &data);
                run_passes(&mut runner, &suites, &mut report)?;
            }
        }
    }
    match report.count_failures() {
        0 => Ok(()),
        failure_count => {
            Err(format!("{failure_count} of the queries failed or returned a wrong result").into())
        }
    }
}

fn run_passes(runner: &mut BenchmarkRunner, suites: &[&Suite], report: &mut Report) -> Result<()> {
    let options = runner.options;
    let repeated_pass = options.source.last().zip(options.then.as_deref());
    let passes = (options.source.iter().map(|source| (source, None)))
        .chain(repeated_pass.map(|(source, statement)| (source, Some(statement))));
    for (&source, after_statement) in passes {
        let Some(storage) = source.select_storage(runner.data.fits_memory) else {
            println!("\nSkipping `{source}`: the tables exceed the maximum in-memory scale.");
            continue;
        };
        let pass = Pass {
            source,
            storage,
            after_statement,
        };
        pass.run_suites(runner, suites, report)?;
        if source == Source::Cold {
            println!();
            runner.gpu = open_optional_gpu(runner.runtime, options, report)?;
        }
    }
    Ok(())
}

/// Points the kernel cache of this process and its children at a new directory.
fn use_empty_kernel_cache() -> Result<TempDir> {
    let directory = TempDir::new()?;
    // SAFETY: no thread has been started yet.
    unsafe { env::set_var("DATAFUSION_CUDA_CACHE_DIR", directory.path()) };
    Ok(directory)
}

/// Returns `None` if there is no GPU and every source allows CPU fallback.
fn open_optional_gpu(
    runtime: &Runtime,
    options: &Options,
    report: &mut Report,
) -> Result<Option<Arc<Gpu>>> {
    let gpu = match Session::new_plugin(runtime, options, Source::Resident)?.open_gpu() {
        Ok(gpu) => Some(gpu),
        Err(error)
            if options
                .source
                .iter()
                .all(|&source| options.may_fall_back(source)) =>
        {
            println!("No GPU, so both sessions run on the CPU: {error}");
            None
        }
        Err(error) => return Err(error),
    };
    report.set_device(gpu.as_ref().map(|gpu| gpu.info().name.clone()))?;
    Ok(gpu)
}
