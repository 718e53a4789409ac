//! Repeats the Rust API's runs through the Python package or the shell.

use std::time::Duration;

use super::python::Python;
use super::shell::Shell;
use super::{StatementStats, format_sql_literal};
use crate::data::{BATCH_SIZE, PreparedDataset, Storage};
use crate::options::{Interface, Mode, Options};
use crate::pass::Pass;
use crate::record::Record;
use crate::statistics::measure_median_ms;
use crate::suite::Query;
use crate::{Result, progress};

/// A plugin session in a child process.
pub enum Client {
    Python(Python),
    Shell(Shell),
}

impl Client {
    /// Starts the child process, which does not open the GPU yet.
    pub fn spawn(interface: Interface, options: &Options) -> Result<Self> {
        let client = match interface {
            Interface::Python => {
                Python::spawn(options, include_str!("plugin_timer.py")).map(Self::Python)
            }
            Interface::Shell => Shell::spawn(options).map(Self::Shell),
        };
        Ok(client.map_err(|error| format!("--interface {interface}: {error}"))?)
    }

    /// Applies the tables and settings that the Rust API used in `pass`.
    pub fn prepare_session(
        mut self,
        pass: &Pass,
        data: &PreparedDataset,
        options: &Options,
    ) -> Result<Self> {
        // `gpu.mode` is set last, so that loading the tables caches nothing on the GPU.
        let (mode_settings, other_settings): (Vec<_>, _) =
            (options.get_plugin_settings(pass.source)).partition(|(key, _)| *key == "gpu.mode");
        self.apply_settings(&other_settings)?;
        let tables = data.list_parquet_directories();
        for (table, directory) in progress::track_items("Loading".into(), &tables, |table| table.0)
        {
            self.register_table(table, directory, pass.storage)?;
        }
        self.apply_settings(&mode_settings)?;
        if let Some(statement) = pass.after_statement {
            self.execute_sql(statement, None)?;
        }
        Ok(self)
    }

    /// Sets `record.gpu_ms` for `query`, and checks each run against `record.row_count`.
    pub fn time_query(
        &mut self,
        record: &mut Record,
        query: &Query,
        options: &Options,
    ) -> Result<()> {
        let timeout = options.get_timeout();
        let mut time_run = |client: &mut Self| -> Result<f64> {
            let StatementStats { ms, row_count } = client.execute_sql(&query.sql, Some(timeout))?;
            record.record_comparison(
                match record.row_count.filter(|&expected| expected != row_count) {
                    Some(expected) => Err(format!("{row_count} rows, expected {expected}").into()),
                    None => Ok(()),
                },
            );
            Ok(ms)
        };
        time_run(self)?;
        if options.mode == Mode::Auto {
            for _ in 0..2 {
                time_run(self)?;
                self.wait_for_warm_ups(timeout)?;
            }
        }
        record.gpu_ms = Some(measure_median_ms(options.runs.get(), || time_run(self))?);
        Ok(())
    }

    fn apply_settings(&mut self, settings: &[(&str, &str)]) -> Result<()> {
        for (key, value) in settings {
            self.execute_sql(&format!("SET {key} = {}", format_sql_literal(value)), None)?;
        }
        Ok(())
    }

    fn register_table(&mut self, table: &str, directory: &str, storage: Storage) -> Result<()> {
        match (self, storage) {
            (Self::Python(python), Storage::Memory) => {
                let request = ["register_memory", table, directory, &BATCH_SIZE.to_string()];
                python.call_action(&request, None).map(drop)
            }
            (Self::Python(python), Storage::Parquet) => {
                let request = ["register_parquet", table, directory];
                python.call_action(&request, None).map(drop)
            }
            (Self::Shell(shell), Storage::Memory) => shell.register_memory(table, directory),
            (Self::Shell(shell), Storage::Parquet) => shell.register_parquet(table, directory),
        }
    }

    fn execute_sql(&mut self, sql: &str, timeout: Option<Duration>) -> Result<StatementStats> {
        match self {
            Self::Python(python) => python.call_action(&["sql", sql], timeout),
            Self::Shell(shell) => shell.execute_sql(sql, timeout),
        }
    }

    fn wait_for_warm_ups(&mut self, timeout: Duration) -> Result<()> {
        match self {
            Self::Python(python) => python
                .call_action(&["wait_for_warm_ups"], Some(timeout))
                .map(drop),
            Self::Shell(shell) => shell.wait_until_idle(timeout),
        }
    }
}
