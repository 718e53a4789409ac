//! Command-line options.

use std::fmt;
use std::num::{NonZeroU64, NonZeroUsize};
use std::path::PathBuf;
use std::time::Duration;

use clap::{Parser, Subcommand, ValueEnum};
use serde::{Deserialize, Serialize};

use crate::data::{PreparedDataset, Storage};
use crate::suite::Suite;

/// The scale at which TPC-H has one supplier. A smaller scale has none.
const MIN_SCALE: f64 = 0.0001;

/// Benchmarks datafusion-cuda against DataFusion's CPU execution, and compares their results.
#[derive(Debug, Parser)]
#[command(name = "bench", args_conflicts_with_subcommands = true)]
pub struct Options {
    #[command(subcommand)]
    pub command: Option<Command>,

    /// Scale factors. 1 is six million lineitem rows, and 0.00017 about a thousand. For the logs,
    /// 1 is a million requests
    #[arg(long, value_delimiter = ',', num_args = 1.., default_value = "1", value_parser = parse_scale)]
    pub scale: Vec<f64>,

    /// tpch, predicates, untuned, text, logs, logs_untuned, or the path of a file of queries over
    /// the tables of TPC-H or of the logs
    #[arg(long, value_delimiter = ',', num_args = 1.., default_value = "tpch")]
    pub suite: Vec<String>,

    /// Where the tables are read from
    #[arg(long, value_delimiter = ',', num_args = 1.., default_value = "resident")]
    pub source: Vec<Source>,

    /// Runs only the queries with these names, such as q1,q6
    #[arg(long, value_delimiter = ',', num_args = 1..)]
    pub query: Vec<String>,

    /// Number of timed runs with the plugin. With --mode auto, also of the CPU baseline
    #[arg(long, default_value = "5")]
    pub runs: NonZeroUsize,

    /// Number of timed runs of the CPU baseline and DuckDB [default: 3, or 1 if the tables exceed
    /// the maximum in-memory scale]
    #[arg(long)]
    cpu_runs: Option<NonZeroUsize>,

    /// Skips the CPU baseline, and therefore the result comparison
    #[arg(long)]
    pub gpu_only: bool,

    /// Keeps kernels and resident columns between queries, and reports no first run
    #[arg(long)]
    pub no_first: bool,

    /// Repeats the last source after this `SET` statement, against the same baseline runs
    #[arg(long, value_name = "SQL")]
    pub then: Option<String>,

    /// The plugin's gpu.mode, for every source but `cold`
    #[arg(long, default_value = "force")]
    pub mode: Mode,

    /// With --mode force, allows CPU fallback instead of failing the query
    #[arg(long)]
    allow_fallback: bool,

    /// Sets a configuration option. Keys that start with `datafusion.` also apply to the baseline
    #[arg(long, value_name = "KEY=VALUE", value_parser = parse_setting)]
    pub set: Vec<(String, String)>,

    /// Writes the results to this file, after every query
    #[arg(long, value_name = "FILE")]
    pub json: Option<PathBuf>,

    /// Renders the results to this SVG file, after every query
    #[arg(long, value_name = "FILE")]
    pub chart: Option<PathBuf>,

    /// Prints each query's EXPLAIN ANALYZE with the plugin
    #[arg(long)]
    pub explain: bool,

    /// Generates TPC-H's parameters from this seed [default: the validation parameters]
    #[arg(long)]
    pub seed: Option<u64>,

    /// Shuffles the rows of every table, and scatters the keys over 64 bits
    #[arg(long)]
    pub scatter: bool,

    /// Compresses the Parquet files with ZSTD rather than Snappy
    #[arg(long)]
    pub zstd: bool,

    /// Times DuckDB too, if its Python package is installed
    #[arg(long)]
    pub duckdb: bool,

    /// Repeats every source except `cold` through these interfaces, and compares them with the Rust
    /// API
    #[arg(long, value_delimiter = ',', num_args = 1..)]
    pub interface: Vec<Interface>,

    /// The interpreter that runs DuckDB and `--interface python`
    #[arg(long, value_name = "PROGRAM", default_value = "python3")]
    pub python: PathBuf,

    /// The program of `--interface shell`
    #[arg(
        long,
        value_name = "PROGRAM",
        default_value = "datafusion-cuda",
        requires = "interface"
    )]
    pub shell: PathBuf,

    /// Stores and reuses the Parquet files in this directory [default: a temporary directory]
    #[arg(long, value_name = "DIR")]
    pub data: Option<PathBuf>,

    /// The timeout of each run
    #[arg(long, value_name = "SECONDS", default_value = "300")]
    timeout: NonZeroU64,
}

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Renders the chart of an earlier run, without running any query
    Chart {
        /// The file that --json wrote
        #[arg(value_name = "JSON")]
        json_path: PathBuf,
        /// The output SVG file
        #[arg(value_name = "SVG")]
        svg_path: PathBuf,
    },
}

impl Options {
    pub fn get_cpu_run_count(&self, data: &PreparedDataset) -> usize {
        let default = if data.fits_memory { 3 } else { 1 };
        self.cpu_runs.map_or(default, NonZeroUsize::get)
    }

    pub fn get_timeout(&self) -> Duration {
        Duration::from_secs(self.timeout.get())
    }

    pub fn get_mode(&self, source: Source) -> Mode {
        match source {
            Source::Cold => Mode::Auto,
            _ => self.mode,
        }
    }

    pub fn may_fall_back(&self, source: Source) -> bool {
        self.get_mode(source) == Mode::Auto || self.allow_fallback
    }

    /// Returns the plugin's settings as key-value pairs, in the order in which to apply them.
    pub fn get_plugin_settings(&self, source: Source) -> impl Iterator<Item = (&str, &str)> {
        let is_forced = self.get_mode(source) == Mode::Force;
        let is_cached = matches!(source, Source::Cold | Source::Resident);
        let may_fall_back = self.may_fall_back(source);
        let defaults = [
            ("gpu.mode", if is_forced { "force" } else { "auto" }),
            ("gpu.cache", if is_cached { "true" } else { "false" }),
            ("gpu.fallback", if may_fall_back { "cpu" } else { "error" }),
        ];
        let overrides = self.set.iter().map(|(key, value)| (&**key, &**value));
        defaults.into_iter().chain(overrides)
    }

    /// Whether the run starts with a cold pass. Fails if a cold pass would follow other work.
    pub fn starts_cold(&self, suites: &[Suite]) -> Result<bool, String> {
        let has_single_dataset = suites
            .iter()
            .all(|suite| suite.dataset == suites[0].dataset);
        let constraint = match self
            .source
            .iter()
            .rposition(|&source| source == Source::Cold)
        {
            None => return Ok(false),
            Some(1..) => "must be the first source",
            _ if self.scale.len() > 1 => "takes one scale",
            _ if !has_single_dataset => "takes suites over the same tables",
            _ if self.source.len() == 1 && self.then.is_some() => "cannot be repeated by --then",
            _ if self.source.len() == 1 && !self.interface.is_empty() => {
                "cannot be repeated by --interface"
            }
            _ => return Ok(true),
        };
        Err(format!(
            "--source cold requires a new process, so it {constraint}"
        ))
    }
}

#[derive(Debug, Clone, Copy, PartialEq, ValueEnum)]
pub enum Mode {
    /// Everything runs on the GPU
    Force,
    /// The plugin decides the placement, and must be at most 10% plus 1 ms slower than the baseline
    Auto,
}

#[derive(
    Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, ValueEnum, Serialize, Deserialize,
)]
#[serde(rename_all = "lowercase")]
pub enum Source {
    /// Parquet files in a new process: default settings, an uninitialized GPU, no compiled kernels,
    /// and one run per query. The whole benchmark then uses an empty kernel cache
    Cold,
    /// Memory tables, uploaded by every run. Up to scale 30, or 100 for the logs
    Memory,
    /// Parquet files, read by every run
    Parquet,
    /// Columns cached on the GPU. The baseline reads memory tables, or Parquet above that scale
    #[default]
    Resident,
}

impl Source {
    /// Returns the storage to register the tables with, or `None` if they must fit in memory and do
    /// not.
    pub fn select_storage(self, fits_memory: bool) -> Option<Storage> {
        match (self, fits_memory) {
            (Self::Memory | Self::Resident, true) => Some(Storage::Memory),
            (Self::Memory, false) => None,
            _ => Some(Storage::Parquet),
        }
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write_in_lower_case(self, f)
    }
}

/// An interface to the plugin other than the Rust API.
#[derive(Debug, Clone, Copy, PartialEq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Interface {
    /// The package datafusion_cuda, from `sql()` to the end of `collect()`
    Python,
    /// The SQL shell, from sending a statement to the end of its output
    Shell,
}

impl fmt::Display for Interface {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write_in_lower_case(self, f)
    }
}

fn write_in_lower_case(variant: &impl fmt::Debug, f: &mut fmt::Formatter) -> fmt::Result {
    f.write_str(&format!("{variant:?}").to_lowercase())
}

fn parse_scale(argument: &str) -> Result<f64, String> {
    argument
        .parse()
        .ok()
        .filter(|scale: &f64| scale.is_finite() && *scale >= MIN_SCALE)
        .ok_or_else(|| format!("expected a finite number >= {MIN_SCALE}"))
}

fn parse_setting(argument: &str) -> Result<(String, String), &'static str> {
    let (key, value) = argument.split_once('=').ok_or("expected KEY=VALUE")?;
    Ok((key.trim().to_owned(), value.trim().to_owned()))
}
