//! The measurements of one query.

use serde::{Deserialize, Serialize};

use crate::Result;
use crate::data::Storage;
use crate::options::{Interface, Source};

/// Times are medians, except those of a first or second run. Unmeasured values are `None`.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Record {
    pub suite: String,
    pub query: String,
    pub scale: f64,
    pub source: Source,
    pub storage: Storage,
    /// The `--then` statement, if the runs followed it.
    #[serde(skip_serializing_if = "Option::is_none", rename = "after")]
    pub after_statement: Option<String>,
    /// The interface that `gpu_ms` was measured through, if not the Rust API. Then `rust_ms` is the
    /// only other time, and `equal` compares only row counts.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub interface: Option<Interface>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rust_ms: Option<f64>,
    pub cpu_ms: Option<f64>,
    pub gpu_ms: Option<f64>,
    /// The first run, with no resident column and no compiled kernel.
    pub gpu_first_ms: Option<f64>,
    /// The planning time included in `gpu_ms`.
    pub plan_ms: Option<f64>,
    /// No operator fell back in any timed run.
    pub on_gpu: bool,
    /// Every run matched the baseline result, and the TPC-H reference result if there is one.
    pub equal: Option<bool>,
    /// At least one operator ran on the GPU.
    pub used_gpu: bool,
    #[serde(rename = "rows")]
    pub row_count: Option<usize>,
    pub duckdb_ms: Option<f64>,
    pub cpu_first_ms: Option<f64>,
    /// The second run is the one during which `auto` loads and compiles.
    pub gpu_second_ms: Option<f64>,
    pub cpu_second_ms: Option<f64>,
    pub upload_ms: Option<f64>,
    pub upload_bytes: usize,
    pub input_bytes: usize,
    pub host_decoded_columns: usize,
    pub kernel_ms: Option<f64>,
    pub resident_bytes: usize,
    /// The number of string bytes that a query of the `text` suite searches.
    pub text_bytes: usize,
    pub error: Option<String>,
    #[serde(skip)]
    pub plan: Option<String>,
}

impl Record {
    /// Returns an unmeasured record for the same query in `interface`.
    pub fn to_interface_record(&self, interface: Interface) -> Self {
        Self {
            suite: self.suite.clone(),
            query: self.query.clone(),
            scale: self.scale,
            source: self.source,
            storage: self.storage,
            after_statement: self.after_statement.clone(),
            interface: Some(interface),
            rust_ms: self.gpu_ms,
            row_count: self.row_count,
            ..Self::default()
        }
    }

    /// Records the outcome of one result comparison. A mismatch is never overwritten.
    pub fn record_comparison(&mut self, outcome: Result<()>) {
        self.equal = Some(self.equal.unwrap_or(true) && outcome.is_ok());
        if let Err(difference) = outcome {
            self.error
                .get_or_insert(format!("wrong result: {difference}"));
        }
    }

    /// Returns the runs in which the plugin was over 10% plus 1 ms slower than the baseline.
    pub fn find_slow_runs(&self) -> Vec<&'static str> {
        let timed_run_name = match self.source {
            Source::Cold => "first",
            _ => "repeated",
        };
        [
            ("first", self.cpu_first_ms, self.gpu_first_ms),
            ("second", self.cpu_second_ms, self.gpu_second_ms),
            (timed_run_name, self.cpu_ms, self.gpu_ms),
        ]
        .into_iter()
        .filter_map(|(run_name, baseline_ms, plugin_ms)| {
            (!is_within_tolerance(plugin_ms?, baseline_ms?, 1.0)).then_some(run_name)
        })
        .collect()
    }

    /// Whether `interface` was at most 10% plus 2 ms slower than the Rust API.
    pub fn is_within_rust_tolerance(&self) -> Option<bool> {
        Some(is_within_tolerance(self.gpu_ms?, self.rust_ms?, 2.0))
    }
}

fn is_within_tolerance(ms: f64, baseline_ms: f64, extra_ms: f64) -> bool {
    ms <= baseline_ms * 1.1 + extra_ms
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn plugin_tolerance_is_10_percent_plus_1_ms() {
        let record = Record {
            cpu_first_ms: Some(100.0),
            gpu_first_ms: Some(111.5),
            cpu_ms: Some(100.0),
            gpu_ms: Some(110.5),
            ..Record::default()
        };
        assert_eq!(record.find_slow_runs(), ["first"]);
    }

    #[test]
    fn interface_tolerance_is_10_percent_plus_2_ms() {
        let check_tolerance = |ms| {
            let record = Record {
                rust_ms: Some(100.0),
                gpu_ms: Some(ms),
                ..Record::default()
            };
            record.is_within_rust_tolerance()
        };
        assert_eq!(
            [111.5, 112.5].map(check_tolerance),
            [Some(true), Some(false)]
        );
    }

    #[test]
    fn mismatch_is_not_overwritten_by_a_later_match() {
        let mut record = Record::default();
        record.record_comparison(Err("row mismatch".into()));
        record.record_comparison(Ok(()));
        assert_eq!(record.equal, Some(false));
        assert_eq!(record.error.as_deref(), Some("wrong result: row mismatch"));
    }
}
