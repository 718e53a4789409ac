//! Times queries in other processes: in DuckDB, and through the plugin's other interfaces.

mod duckdb;
mod interface;
mod process;
mod python;
mod shell;

use std::fmt::Display;

use serde::Deserialize;

pub use duckdb::DuckDb;
pub use interface::Client;

/// The elapsed time and result row count of one statement.
#[derive(Deserialize)]
struct StatementStats {
    ms: f64,
    #[serde(rename = "rows")]
    row_count: usize,
}

/// Formats `value` as an SQL string literal.
fn format_sql_literal(value: impl Display) -> String {
    format!("'{}'", value.to_string().replace('\'', "''"))
}
