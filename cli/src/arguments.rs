//! The command line.

use std::io::{IsTerminal, stdin};
use std::path::PathBuf;
use std::sync::Arc;

use clap::Parser;
use datafusion_cli::object_storage::instrumented::InstrumentedObjectStoreRegistry;
use datafusion_cli::object_storage::is_stdin_location;
use datafusion_cli::print_format::PrintFormat;
use datafusion_cli::print_options::{MaxRows, PrintOptions};

const SETTINGS_PREFIX: &str = "DATAFUSION_GPU_";

/// DataFusion's SQL shell, running its queries on NVIDIA GPUs.
///
/// With neither -c nor -f it reads SQL from standard input. Unless that is a terminal, the first
/// statement that fails exits the program with a non-zero status.
///
/// Settings also come from the environment: DATAFUSION_EXECUTION_BATCH_SIZE sets
/// datafusion.execution.batch_size, and DATAFUSION_GPU_MODE sets gpu.mode.
#[derive(Debug, Parser)]
#[command(
    name = "datafusion-cuda",
    version,
    args_conflicts_with_subcommands = true
)]
pub struct Arguments {
    /// Runs these statements, after any files, and exits
    #[arg(short, long, value_name = "SQL", num_args = 1..)]
    pub command: Vec<String>,

    /// Runs the statements in these files, and exits
    #[arg(short, long, num_args = 1..)]
    pub file: Vec<PathBuf>,

    /// Changes a setting, such as gpu.mode=force or gpu.device=1
    #[arg(long, value_name = "KEY=VALUE", value_parser = parse_setting)]
    set: Vec<(String, String)>,

    /// How results are printed
    #[arg(long, value_enum, default_value_t = PrintFormat::Automatic)]
    format: PrintFormat,

    /// Prints results only: no banner, progress, row counts or times
    #[arg(short, long)]
    pub quiet: bool,

    /// The maximum number of rows that a table shows, or `inf`. Other formats print every row
    #[arg(long, default_value = "40")]
    maxrows: MaxRows,

    /// Highlights SQL as it is typed
    #[arg(long)]
    color: bool,

    #[cfg(feature = "distributed")]
    #[command(flatten)]
    pub cluster: crate::cluster::ClusterArguments,
}

impl Arguments {
    pub fn has_sql(&self) -> bool {
        !self.command.is_empty() || !self.file.is_empty()
    }

    pub fn is_interactive(&self) -> bool {
        !self.has_sql() && stdin().is_terminal()
    }

    pub fn reads_sql_from_stdin(&self) -> bool {
        !self.has_sql()
            || self
                .file
                .iter()
                .any(|file| is_stdin_location(&file.to_string_lossy()))
    }

    /// The environment's GPU settings, which DataFusion does not read itself, and then `--set`.
    pub fn list_settings(&self) -> impl Iterator<Item = (String, String)> {
        let from_environment = std::env::vars_os().filter_map(|(name, value)| {
            let key = name.to_str()?.strip_prefix(SETTINGS_PREFIX)?.to_lowercase();
            Some((format!("gpu.{key}"), value.to_string_lossy().into_owned()))
        });
        from_environment.chain(self.set.iter().cloned())
    }

    pub fn create_print_options(
        &self,
        stores: Arc<InstrumentedObjectStoreRegistry>,
    ) -> PrintOptions {
        PrintOptions {
            format: self.format,
            quiet: self.quiet,
            // Under a limit, `datafusion-cli` would silently truncate CSV and JSON.
            maxrows: match self.format {
                PrintFormat::Table | PrintFormat::Automatic => self.maxrows,
                _ => MaxRows::Unlimited,
            },
            color: self.color,
            instrumented_registry: stores,
        }
    }
}

fn parse_setting(argument: &str) -> Result<(String, String), &'static str> {
    let (key, value) = argument.split_once('=').ok_or("expected KEY=VALUE")?;
    Ok((key.trim().to_owned(), value.trim().to_owned()))
}
