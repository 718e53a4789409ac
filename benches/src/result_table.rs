//! Prints the results of one suite and source as a table, one row at a time.

use crate::data::Dataset;
use crate::options::{Interface, Mode, Options, Source};
use crate::progress;
use crate::record::Record;
use crate::statistics::{Comparison, TimeGetter, format_number};
use crate::suite::Suite;

const NAME_WIDTH: usize = 18;
const CELL_WIDTH: usize = 8;

/// A column title, and the function that formats its cell from a record.
type Column = (&'static str, fn(&Record) -> Option<String>);

const ROW_COUNT_COLUMN: Column = ("rows", |record| {
    record.row_count.map(|row_count| row_count.to_string())
});
const TIME_COLUMNS: &[Column] = &[
    ROW_COUNT_COLUMN,
    ("cpu_ms", |record| record.cpu_ms.map(format_number)),
    ("gpu_ms", |record| record.gpu_ms.map(format_number)),
    ("speed-up", |record| {
        format_speed_up(record.cpu_ms, record.gpu_ms)
    }),
    ("plan_ms", |record| record.plan_ms.map(format_number)),
];
const FIRST_RUN_COLUMNS: &[Column] =
    &[("gpu_first", |record| record.gpu_first_ms.map(format_number))];
const WARM_UP_COLUMNS: &[Column] = &[
    ("cpu_first", |record| record.cpu_first_ms.map(format_number)),
    ("gpu_second", |record| {
        record.gpu_second_ms.map(format_number)
    }),
    ("cpu_second", |record| {
        record.cpu_second_ms.map(format_number)
    }),
];
const DUCKDB_COLUMNS: &[Column] = &[
    ("duckdb_ms", |record| record.duckdb_ms.map(format_number)),
    ("vs_duckdb", |record| {
        format_speed_up(record.duckdb_ms, record.gpu_ms)
    }),
];
const UPLOAD_COLUMNS: &[Column] = &[
    ("pcie_GB/s", |record| {
        format_throughput(record.upload_bytes, record.upload_ms)
    }),
    ("input_GB/s", |record| {
        format_throughput(record.input_bytes, record.upload_ms)
    }),
    ("host_decoded", |record| {
        record
            .gpu_ms
            .map(|_| record.host_decoded_columns.to_string())
    }),
];
const RESIDENT_COLUMNS: &[Column] = &[
    ("kernel_ms", |record| record.kernel_ms.map(format_number)),
    ("scan_GB/s", |record| {
        format_throughput(record.resident_bytes, record.kernel_ms)
    }),
];
const TEXT_COLUMNS: &[Column] = &[
    ("text_GB/s", |record| {
        format_throughput(record.text_bytes, record.gpu_ms)
    }),
    ("in_kernels", |record| {
        format_throughput(record.text_bytes, record.kernel_ms)
    }),
];
const CHECK_COLUMNS: &[Column] = &[
    ("on_gpu", |record| {
        let fallback_label = if record.used_gpu { "partly" } else { "no" };
        record
            .gpu_ms
            .map(|_| if record.on_gpu { "yes" } else { fallback_label }.into())
    }),
    ("equal", |record| {
        record
            .equal
            .map(|equal| if equal { "yes" } else { "NO" }.into())
    }),
];
const TOLERANCE_COLUMNS: &[Column] = &[("10%+1ms", |record| {
    record
        .cpu_ms
        .and(record.gpu_ms)
        .map(|_| match record.find_slow_runs().as_slice() {
            [] => "ok".into(),
            runs => format!("SLOW: {}", runs.join(", ")),
        })
})];
const RUST_COMPARISON_COLUMNS: &[Column] = &[
    ("rust_ms", |record| record.rust_ms.map(format_number)),
    ("extra_ms", |record| {
        Some(format!("{:+.2}", record.gpu_ms? - record.rust_ms?))
    }),
    ("10%+2ms", |record| {
        Some(
            if record.is_within_rust_tolerance()? {
                "ok"
            } else {
                "SLOW"
            }
            .into(),
        )
    }),
];

/// The type of summary printed under a table.
#[derive(Clone, Copy)]
enum SummaryType {
    Rust { checks_tolerance: bool },
    External(Interface),
}

pub struct ResultTable {
    columns: Vec<Column>,
    summary_type: SummaryType,
    records: Vec<Record>,
}

impl ResultTable {
    /// Prints the heading of the Rust API's table.
    pub fn start_rust_table(suite: &Suite, scale: f64, source: Source, options: &Options) -> Self {
        let checks_tolerance = options.get_mode(source) == Mode::Auto && !options.gpu_only;
        let groups = [
            (TIME_COLUMNS, true),
            (FIRST_RUN_COLUMNS, source != Source::Cold),
            (WARM_UP_COLUMNS, checks_tolerance && source != Source::Cold),
            (DUCKDB_COLUMNS, options.duckdb),
            (UPLOAD_COLUMNS, source != Source::Resident),
            (RESIDENT_COLUMNS, source == Source::Resident),
            (TEXT_COLUMNS, suite.dataset == Dataset::Text),
            (CHECK_COLUMNS, true),
            (TOLERANCE_COLUMNS, checks_tolerance),
        ];
        let shown_groups = groups.into_iter().filter(|(_, is_shown)| *is_shown);
        let columns = shown_groups.flat_map(|(group, _)| group).copied().collect();
        println!("\n{}", format_title(suite, scale, source));
        Self::new(columns, SummaryType::Rust { checks_tolerance })
    }

    /// Prints the heading of the table that compares `interface` with the Rust API.
    pub fn start_interface_table(
        suite: &Suite,
        scale: f64,
        source: Source,
        interface: Interface,
    ) -> Self {
        println!(
            "\n{}, through {interface}",
            format_title(suite, scale, source)
        );
        let name = match interface {
            Interface::Python => "python_ms",
            Interface::Shell => "shell_ms",
        };
        let interface_columns: &[Column] = &[
            ROW_COUNT_COLUMN,
            (name, |record| record.gpu_ms.map(format_number)),
        ];
        Self::new(
            [interface_columns, RUST_COMPARISON_COLUMNS].concat(),
            SummaryType::External(interface),
        )
    }

    fn new(columns: Vec<Column>, summary_type: SummaryType) -> Self {
        let table = Self {
            columns,
            summary_type,
            records: Vec::new(),
        };
        table.print_line("query", |(title, _)| title.to_string());
        table
    }

    pub fn add_row(&mut self, record: &Record) {
        progress::suspend_bars(|| {
            self.print_line(&record.query, |(_, format_cell)| {
                format_cell(record).unwrap_or("-".into())
            });
            if let Some(error) = &record.error {
                println!("    FAILED: {error}");
            }
            if let Some(plan) = &record.plan {
                println!("{plan}");
            }
        });
        self.records.push(record.clone());
    }

    /// Prints the totals, which exclude failed queries.
    pub fn print_totals(mut self) {
        let query_count = self.records.len();
        self.records.retain(|record| record.error.is_none());
        let total = self.format_total_time(|record| record.gpu_ms);
        match self.summary_type {
            SummaryType::Rust { checks_tolerance } => {
                let (passed_count, on_gpu_count) = (
                    self.records.len(),
                    self.count_records(|record| record.on_gpu),
                );
                println!(
                    "{passed_count} of {query_count} queries passed, {on_gpu_count} entirely \
                     on the GPU, in {total} ms"
                );
                self.print_comparison("the baseline", |record| record.cpu_ms);
                self.print_comparison("DuckDB", |record| record.duckdb_ms);
                if checks_tolerance {
                    let within_tolerance_count =
                        self.count_records(|record| record.find_slow_runs().is_empty());
                    println!(
                        "{within_tolerance_count} of {query_count} stayed within 10% plus 1 ms of \
                         the baseline in every run"
                    );
                }
            }
            SummaryType::External(interface) => {
                let within_tolerance_count =
                    self.count_records(|record| record.is_within_rust_tolerance() == Some(true));
                println!(
                    "{within_tolerance_count} of {query_count} stayed within 10% plus 2 ms of the \
                     Rust API through {interface}: {total} ms against {} ms",
                    self.format_total_time(|record| record.rust_ms)
                );
            }
        }
    }

    fn count_records(&self, predicate: fn(&Record) -> bool) -> usize {
        self.records
            .iter()
            .filter(|record| predicate(record))
            .count()
    }

    fn format_total_time(&self, get_time: TimeGetter) -> String {
        let times = self.records.iter().filter_map(get_time);
        format_number(times.fold(0.0, |sum, ms| sum + ms))
    }

    fn print_comparison(&self, baseline_name: &str, get_baseline_ms: TimeGetter) {
        let Some(comparison) = Comparison::from_records(&self.records, get_baseline_ms) else {
            return;
        };
        let (minimum, slowest) = comparison.minimum;
        println!(
            "against {baseline_name}, {} queries: total {} / {} ms = {}x, geometric mean {}x, \
             minimum {}x ({slowest})",
            comparison.query_count,
            format_number(comparison.baseline_ms),
            format_number(comparison.plugin_ms),
            format_number(comparison.compute_speed_up()),
            format_number(comparison.geometric_mean),
            format_number(minimum),
        );
    }

    fn print_line(&self, name: &str, format_cell: impl Fn(&Column) -> String) {
        print!("{name:NAME_WIDTH$}");
        for column in &self.columns {
            print!(
                " {:>1$}",
                format_cell(column),
                column.0.len().max(CELL_WIDTH)
            );
        }
        println!();
    }
}

fn format_title(suite: &Suite, scale: f64, source: Source) -> String {
    format!("{}, scale {scale}, {source}", suite.name)
}

fn format_speed_up(baseline_ms: Option<f64>, plugin_ms: Option<f64>) -> Option<String> {
    Some(format!("{}x", format_number(baseline_ms? / plugin_ms?)))
}

/// Formats the throughput in GB/s.
fn format_throughput(byte_count: usize, ms: Option<f64>) -> Option<String> {
    ms.filter(|&ms| byte_count > 0 && ms > 0.0)
        .map(|ms| format_number(byte_count as f64 / ms / 1e6))
}
