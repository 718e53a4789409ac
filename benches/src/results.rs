//! The measurements of a benchmark run, and their JSON and SVG output files.

use std::fs;
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::data::get_core_count;
use crate::options::Options;
use crate::record::Record;
use crate::{Result, chart};

/// The contents of the JSON file.
#[derive(Serialize, Deserialize)]
pub struct Results {
    /// The GPU's name, once one has been opened.
    pub device: Option<String>,
    #[serde(rename = "cores")]
    pub core_count: usize,
    pub records: Vec<Record>,
}

impl Results {
    pub fn read_json(path: &Path) -> Result<Self> {
        let parse_file = || -> Result<Self> { Ok(serde_json::from_slice(&fs::read(path)?)?) };
        Ok(parse_file().map_err(|error| format!("cannot read {}: {error}", path.display()))?)
    }

    pub fn describe_hardware(&self) -> String {
        let device = self.device.as_deref().unwrap_or("no GPU");
        format!("{device}, {} CPU cores", self.core_count)
    }

    pub fn write_chart(&self, path: &Path) -> Result<()> {
        write_file(path, chart::render_svg(self)?)
    }
}

/// Accumulates results. The files are rewritten on each change, so an interrupted run keeps them.
pub struct Report<'a> {
    options: &'a Options,
    results: Results,
}

impl<'a> Report<'a> {
    /// Writes the files immediately, so that an invalid path fails before any measurement.
    pub fn create(options: &'a Options) -> Result<Self> {
        let results = Results {
            device: None,
            core_count: get_core_count(),
            records: Vec::new(),
        };
        let report = Self { options, results };
        report.write_outputs()?;
        Ok(report)
    }

    pub fn set_device(&mut self, device: Option<String>) -> Result<()> {
        self.results.device = device;
        println!("{}. Times are in ms.", self.results.describe_hardware());
        self.write_outputs()
    }

    pub fn add_record(&mut self, record: Record) -> Result<()> {
        self.results.records.push(record);
        self.write_outputs()
    }

    pub fn count_failures(&self) -> usize {
        let records = self.results.records.iter();
        records.filter(|record| record.error.is_some()).count()
    }

    fn write_outputs(&self) -> Result<()> {
        if let Some(path) = &self.options.json {
            write_file(path, serde_json::to_string_pretty(&self.results)?)?;
        }
        if let Some(path) = &self.options.chart {
            self.results.write_chart(path)?;
        }
        Ok(())
    }
}

fn write_file(path: &Path, contents: String) -> Result<()> {
    Ok(fs::write(path, contents)
        .map_err(|error| format!("cannot write {}: {error}", path.display()))?)
}
