//! Summary statistics of run times, and number formatting.

use std::time::Duration;

use crate::Result;
use crate::record::Record;

/// Selects one of a record's times.
pub type TimeGetter = fn(&Record) -> Option<f64>;

/// The plugin's times compared with a baseline engine's, over the queries that both ran.
pub struct Comparison<'a> {
    pub query_count: usize,
    pub baseline_ms: f64,
    pub plugin_ms: f64,
    pub geometric_mean: f64,
    /// The minimum speed-up and the name of its query.
    pub minimum: (f64, &'a str),
}

impl<'a> Comparison<'a> {
    /// Returns `None` if no record has both a baseline time and a plugin time.
    pub fn from_records(
        records: impl IntoIterator<Item = &'a Record>,
        get_baseline_ms: TimeGetter,
    ) -> Option<Self> {
        let pairs: Vec<_> = (records.into_iter())
            .filter_map(|record| Some((get_baseline_ms(record)?, record.gpu_ms?, &*record.query)))
            .collect();
        let iter_ratios = || {
            (pairs.iter()).map(|&(baseline_ms, plugin_ms, query)| (baseline_ms / plugin_ms, query))
        };
        let log_sum: f64 = iter_ratios().map(|(ratio, _)| ratio.ln()).sum();
        Some(Self {
            minimum: iter_ratios().min_by(|a, b| a.0.total_cmp(&b.0))?,
            query_count: pairs.len(),
            baseline_ms: pairs.iter().map(|pair| pair.0).sum(),
            plugin_ms: pairs.iter().map(|pair| pair.1).sum(),
            geometric_mean: (log_sum / pairs.len() as f64).exp(),
        })
    }

    pub fn compute_speed_up(&self) -> f64 {
        self.baseline_ms / self.plugin_ms
    }
}

pub fn to_milliseconds(time: Duration) -> f64 {
    time.as_secs_f64() * 1e3
}

/// Returns the median item by `get_key`; for an even count, the upper median.
pub fn find_median<T>(mut items: Vec<T>, get_key: impl Fn(&T) -> f64) -> Option<T> {
    items.sort_by(|a, b| get_key(a).total_cmp(&get_key(b)));
    let middle = items.len() / 2;
    items.into_iter().nth(middle)
}

/// Calls `time_run` `run_count` times, and returns the median of its results.
pub fn measure_median_ms(
    run_count: usize,
    mut time_run: impl FnMut() -> Result<f64>,
) -> Result<f64> {
    let times = (0..run_count).map(|_| time_run()).collect::<Result<_>>()?;
    Ok(find_median(times, |&ms| ms).ok_or("the run count is 0")?)
}

/// Formats `value` with about three significant digits.
pub fn format_number(value: f64) -> String {
    let decimal_count = match value {
        ..10.0 => 2,
        10.0..100.0 => 1,
        _ => 0,
    };
    format!("{value:.decimal_count$}")
}
