//! Times DuckDB, through its Python package.

use std::collections::HashMap;
use std::time::Duration;

use super::format_sql_literal;
use super::python::Python;
use crate::data::{PreparedDataset, Storage, get_core_count};
use crate::options::Options;
use crate::statistics::measure_median_ms;
use crate::suite::Query;
use crate::{Result, progress};

pub struct DuckDb {
    python: Python,
    run_count: usize,
    timeout: Duration,
    /// Median times in milliseconds, keyed by SQL string.
    times: HashMap<String, Option<f64>>,
}

impl DuckDb {
    /// Starts DuckDB and registers the Parquet files, as in-memory tables or as views.
    pub fn spawn(options: &Options, data: &PreparedDataset, storage: Storage) -> Result<Self> {
        let mut python = Python::spawn(options, include_str!("duckdb_timer.py"))?;
        python.call_action(
            &["sql", &format!("SET threads = {}", get_core_count())],
            None,
        )?;
        let object_type = match storage {
            Storage::Memory => "TABLE",
            Storage::Parquet => "VIEW",
        };
        let tables = data.list_parquet_directories();
        for (table, directory) in
            progress::track_items("Loading into DuckDB".into(), &tables, |table| table.0)
        {
            let files = format_sql_literal(format!("{directory}*.parquet"));
            let create_statement = format!("CREATE {object_type} {table} AS FROM {files}");
            python.call_action(&["sql", &create_statement], None)?;
        }
        Ok(Self {
            python,
            run_count: options.get_cpu_run_count(data),
            timeout: options.get_timeout(),
            times: HashMap::new(),
        })
    }

    /// Returns the median time in milliseconds, or `None` if DuckDB cannot run `query`.
    pub fn time_query(&mut self, query: &Query) -> Option<f64> {
        // DuckDB's `~` is a full match, so such a query has different semantics there.
        if query.sql.contains('~') {
            return None;
        }
        *self.times.entry(query.sql.clone()).or_insert_with(|| {
            let time_run = || {
                Ok(self
                    .python
                    .call_action(&["sql", &query.sql], Some(self.timeout))?
                    .ms)
            };
            let print_error =
                |error| progress::suspend_bars(|| eprintln!("DuckDB, {}: {error}", query.name));
            measure_median_ms(self.run_count, time_run)
                .map_err(print_error)
                .ok()
        })
    }
}
