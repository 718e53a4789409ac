//! Groups records into chart panels and their bar series.

use plotters::style::RGBColor;

use crate::data::Storage;
use crate::options::Source;
use crate::record::Record;
use crate::statistics::{Comparison, TimeGetter, format_number};

// The plugin's series use the Okabe-Ito palette, which colour-blind readers can distinguish.
const BASELINE_COLOR: RGBColor = RGBColor(87, 96, 106);
const DUCKDB_COLOR: RGBColor = RGBColor(182, 189, 197);
const COLD_COLOR: RGBColor = RGBColor(230, 159, 0);
const PARQUET_COLOR: RGBColor = RGBColor(0, 114, 178);
const MEMORY_COLOR: RGBColor = RGBColor(86, 180, 233);
const RESIDENT_COLOR: RGBColor = RGBColor(0, 158, 115);
const AFTER_STATEMENT_COLOR: RGBColor = RGBColor(204, 121, 167);

/// One suite at one scale and storage, so that all its bars have the same baseline.
pub struct Panel<'a> {
    pub title: String,
    pub queries: Vec<&'a str>,
    pub series: Vec<Series>,
}

pub struct Series {
    pub name: String,
    pub color: RGBColor,
    /// Milliseconds, for each of the panel's queries.
    pub times: Vec<Option<f64>>,
    /// The formatted total time.
    pub summary: String,
}

impl<'a> Panel<'a> {
    /// Builds the panels from the Rust API's records.
    pub fn from_records(records: &'a [Record]) -> Vec<Self> {
        let rust_records = records.iter().filter(|record| record.interface.is_none());
        let groups = group_by(rust_records, |record| {
            (&record.suite, record.scale, record.storage)
        });
        let panels = groups.iter().map(|records| Self::new(records));
        panels.filter(|panel| !panel.series.is_empty()).collect()
    }

    fn new(records: &[&'a Record]) -> Self {
        let queries = group_by(records.iter().copied(), |record| &record.query);
        let mut panel = Self {
            title: format_title(records[0]),
            queries: queries
                .iter()
                .map(|query_records| &*query_records[0].query)
                .collect(),
            series: Vec::new(),
        };
        panel.add_series(
            "DataFusion (CPU)".into(),
            BASELINE_COLOR,
            records,
            |record| record.cpu_ms,
            "",
        );
        panel.add_series(
            "DuckDB".into(),
            DUCKDB_COLOR,
            records,
            |record| record.duckdb_ms,
            "",
        );

        let passed = records
            .iter()
            .copied()
            .filter(|record| record.error.is_none());
        let mut passes = group_by(passed, |record| (record.source, &record.after_statement));
        passes.sort_by_key(|pass| pass[0].source);
        for pass in passes {
            let (name, color) = describe_series(pass[0]);
            let speed_up = Comparison::from_records(pass.iter().copied(), |record| record.cpu_ms)
                .map(|comparison| {
                    format!(
                        ", {}× speed-up",
                        format_number(comparison.compute_speed_up())
                    )
                })
                .unwrap_or_default();
            panel.add_series(name, color, &pass, |record| record.gpu_ms, &speed_up);
        }
        panel
    }

    /// Adds a series, unless `get_time` returns no time for any query.
    fn add_series(
        &mut self,
        name: String,
        color: RGBColor,
        records: &[&Record],
        get_time: TimeGetter,
        summary_suffix: &str,
    ) {
        let find_query_time = |query: &&str| {
            let query_records = records.iter().filter(|record| record.query == *query);
            query_records
                .filter_map(|record| get_time(record))
                .find(|&ms| ms > 0.0)
        };
        let times: Vec<_> = self.queries.iter().map(find_query_time).collect();
        let total = match times.iter().flatten().sum() {
            ms @ ..1e3 => format!("{} ms", format_number(ms)),
            ms => format!("{} s", format_number(ms / 1e3)),
        };
        let summary = match (times.iter().flatten().count(), times.len()) {
            (0, _) => return,
            (timed_count, query_count) if timed_count == query_count => {
                format!("{total} total{summary_suffix}")
            }
            (timed_count, query_count) => {
                format!("{total} for {timed_count} of {query_count}{summary_suffix}")
            }
        };
        self.series.push(Series {
            name,
            color,
            times,
            summary,
        });
    }
}

fn format_title(record: &Record) -> String {
    let tables = match record.storage {
        Storage::Memory => "tables in memory",
        Storage::Parquet => "Parquet files",
    };
    match &*record.suite {
        "tpch" => format!("TPC-H SF{}, {tables}", record.scale),
        suite => format!("{suite} at scale {}, {tables}", record.scale),
    }
}

fn describe_series(record: &Record) -> (String, RGBColor) {
    let (description, color) = match record.source {
        Source::Cold => ("cold start", COLD_COLOR),
        Source::Parquet => ("reading the files", PARQUET_COLOR),
        Source::Memory => ("uploading the tables", MEMORY_COLOR),
        Source::Resident => ("columns resident on the GPU", RESIDENT_COLOR),
    };
    match &record.after_statement {
        Some(statement) => (
            format!("datafusion-cuda, {description}, {statement}"),
            AFTER_STATEMENT_COLOR,
        ),
        None => (format!("datafusion-cuda, {description}"), color),
    }
}

/// Groups `records` by `get_key`, in order of each key's first occurrence.
fn group_by<'a, K: PartialEq>(
    records: impl Iterator<Item = &'a Record>,
    get_key: impl Fn(&'a Record) -> K,
) -> Vec<Vec<&'a Record>> {
    let mut groups: Vec<Vec<_>> = Vec::new();
    for record in records {
        match groups
            .iter_mut()
            .find(|group| get_key(group[0]) == get_key(record))
        {
            Some(group) => group.push(record),
            None => groups.push(vec![record]),
        }
    }
    groups
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::options::Interface;

    fn create_record(query: &str, source: Source, storage: Storage) -> Record {
        Record {
            suite: "tpch".into(),
            query: query.into(),
            scale: 10.0,
            source,
            storage,
            cpu_ms: Some(100.0),
            gpu_ms: Some(5.0),
            ..Record::default()
        }
    }

    #[test]
    fn each_storage_has_a_panel_without_other_interfaces() {
        let resident = create_record("q1", Source::Resident, Storage::Memory);
        let records = [
            resident.to_interface_record(Interface::Shell),
            resident,
            create_record("q1", Source::Parquet, Storage::Parquet),
            create_record("q1", Source::Cold, Storage::Parquet),
        ];
        let panels = Panel::from_records(&records);
        let series_counts: Vec<_> = panels
            .iter()
            .map(|panel| (&*panel.title, panel.series.len()))
            .collect();
        assert_eq!(
            series_counts,
            [
                ("TPC-H SF10, tables in memory", 2),
                ("TPC-H SF10, Parquet files", 3)
            ]
        );
    }

    #[test]
    fn wrong_result_is_excluded_from_bars_and_speed_up() {
        let mut records =
            ["q1", "q2"].map(|name| create_record(name, Source::Resident, Storage::Memory));
        records[0].record_comparison(Err("row mismatch".into()));
        let [baseline, plugin] = &Panel::from_records(&records)[0].series[..] else {
            panic!("expected two series");
        };
        assert_eq!(baseline.summary, "200 ms total");
        assert_eq!(plugin.times, [None, Some(5.0)]);
        assert_eq!(plugin.summary, "5.00 ms for 1 of 2, 20.0× speed-up");
    }
}
