//! Generates the tables once, and registers them with sessions.

mod logs;
mod parquet;
mod scatter;
mod text;
mod tpch;

use std::num::NonZeroUsize;
use std::path::{self, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::arrow::error::ArrowError;
use datafusion::datasource::MemTable;
use datafusion::prelude::{ParquetReadOptions, SessionContext};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};
use tempfile::TempDir;

use crate::options::Options;
use crate::{Result, progress};

/// DataFusion's default batch size.
pub const BATCH_SIZE: usize = 8192;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Dataset {
    Tpch,
    Text,
    Logs,
}

impl Dataset {
    pub const ALL: [Self; 3] = [Self::Tpch, Self::Text, Self::Logs];

    /// Returns the data set that contains the table `name`. The default is TPC-H.
    pub fn from_table_name(name: &str) -> Self {
        if logs::has_table(name) {
            Self::Logs
        } else {
            Self::Tpch
        }
    }

    /// The maximum scale at which the tables are loaded into memory.
    pub fn get_max_in_memory_scale(self) -> f64 {
        match self {
            Self::Tpch | Self::Text => 30.0,
            Self::Logs => 100.0,
        }
    }

    /// Creates the table generators, without generating any rows.
    pub fn create_tables(self, scale: f64) -> Result<Vec<TableGenerator>> {
        match self {
            Self::Tpch => Ok(tpch::create_tables(scale)),
            Self::Text => Ok(text::create_tables(scale)),
            Self::Logs => logs::create_tables(scale),
        }
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Storage {
    #[default]
    Memory,
    Parquet,
}

type Batches = Box<dyn Iterator<Item = Result<RecordBatch, ArrowError>>>;

/// Generates a table's partitions independently, each on its own core.
pub struct TableGenerator {
    pub name: &'static str,
    pub schema: SchemaRef,
    /// An estimate, for the progress bar.
    row_count: usize,
    partition_count: usize,
    read_partition: Box<dyn Fn(usize) -> Batches + Send + Sync>,
}

impl TableGenerator {
    /// Calls `consume` with each partition's index and batches, in parallel, with a progress bar.
    fn consume_partitions<T: Send>(
        &self,
        progress_label: &str,
        consume: impl Fn(usize, Batches) -> Result<T> + Sync,
    ) -> Result<Vec<T>> {
        let bar = progress::create_bar(format!("{progress_label} {}", self.name), self.row_count);
        let partitions = (0..self.partition_count).into_par_iter().map(|partition| {
            let bar = bar.clone();
            let batches = (self.read_partition)(partition).inspect(move |batch| {
                bar.inc(batch.as_ref().map_or(0, RecordBatch::num_rows) as u64);
            });
            consume(partition, Box::new(batches))
        });
        partitions.collect()
    }

    fn collect_partitions(&self) -> Result<Vec<Vec<RecordBatch>>> {
        self.consume_partitions("Preparing", |_, batches| {
            Ok(batches.collect::<Result<_, _>>()?)
        })
    }

    /// Generates the rows, and adds them to `context` as a memory table.
    pub fn register_in_memory(&self, context: &SessionContext) -> Result<()> {
        let provider = MemTable::try_new(Arc::clone(&self.schema), self.collect_partitions()?)?;
        context.register_table(self.name, Arc::new(provider))?;
        Ok(())
    }

    /// Returns a generator that yields the already generated `partitions`.
    fn with_partitions(self, partitions: Vec<Vec<RecordBatch>>) -> Self {
        Self {
            partition_count: partitions.len(),
            read_partition: Box::new(move |index| {
                Box::new(partitions[index].clone().into_iter().map(Ok))
            }),
            ..self
        }
    }
}

pub fn get_core_count() -> usize {
    std::thread::available_parallelism().map_or(1, NonZeroUsize::get)
}

/// Returns one partition per core, or fewer if a partition would have less than one batch.
fn compute_partition_count(row_count: usize) -> usize {
    (row_count / BATCH_SIZE).clamp(1, get_core_count())
}

/// One data set at one scale, in every storage that the run requires.
pub struct PreparedDataset {
    pub scale: f64,
    pub fits_memory: bool,
    dataset: Dataset,
    tables: Vec<TableGenerator>,
    directory: PathBuf,
    _temporary_directory: TempDir,
}

impl PreparedDataset {
    pub fn prepare(dataset: Dataset, scale: f64, options: &Options) -> Result<Self> {
        let (start, max_scale) = (Instant::now(), dataset.get_max_in_memory_scale());
        let fits_memory = scale <= max_scale;
        if options.scatter && !fits_memory {
            return Err(format!(
                "--scatter requires in-memory tables: scale {scale} exceeds the maximum {max_scale}"
            )
            .into());
        }
        let name = format!("{dataset:?}-sf{scale}").to_lowercase();
        let name = if options.scatter {
            name + "-scattered"
        } else {
            name
        };
        let name = if options.zstd { name + "-zstd" } else { name };
        let temporary_directory = TempDir::new()?;
        // The path is absolute, because the shell has a different working directory.
        let directory = path::absolute(
            options
                .data
                .as_deref()
                .unwrap_or(temporary_directory.path()),
        )?
        .join(&name);

        let needs_storage = |storage| {
            options
                .source
                .iter()
                .any(|source| source.select_storage(fits_memory) == Some(storage))
        };
        let has_external_reader = options.duckdb || !options.interface.is_empty();
        let must_write = (needs_storage(Storage::Parquet) || has_external_reader)
            && !parquet::is_complete(&directory);
        let mut tables = dataset.create_tables(scale)?;
        if needs_storage(Storage::Memory) || (must_write && options.scatter) {
            let materialize_table = |table: TableGenerator| {
                let mut partitions = table.collect_partitions()?;
                if options.scatter {
                    partitions = scatter::scatter_table(&partitions)?;
                }
                Ok(table.with_partitions(partitions))
            };
            tables = tables
                .into_iter()
                .map(materialize_table)
                .collect::<Result<_>>()?;
        }
        if must_write {
            parquet::write_tables(&tables, &directory, options.zstd)
                .map_err(|error| format!("cannot write {}: {error}", directory.display()))?;
        }
        println!("\nPrepared {name} in {:.1?}.", start.elapsed());
        Ok(Self {
            scale,
            fits_memory,
            dataset,
            tables,
            directory,
            _temporary_directory: temporary_directory,
        })
    }

    pub async fn register_tables(&self, context: &SessionContext, storage: Storage) -> Result<()> {
        match storage {
            Storage::Memory => {
                for table in &self.tables {
                    table.register_in_memory(context)?;
                }
            }
            Storage::Parquet => {
                for (name, directory) in self.list_parquet_directories() {
                    context
                        .register_parquet(name, directory, ParquetReadOptions::default())
                        .await?;
                }
            }
        }
        Ok(())
    }

    /// Returns each table's name and its Parquet directory, with a trailing slash.
    pub fn list_parquet_directories(&self) -> Vec<(&'static str, String)> {
        let format_directory = |name| format!("{}/{name}/", self.directory.display());
        let names = self.tables.iter().map(|table| table.name);
        names.map(|name| (name, format_directory(name))).collect()
    }

    /// Returns the string bytes per table for the `text` data set, and 0 for the others.
    pub fn get_text_bytes(&self) -> usize {
        match self.dataset {
            Dataset::Text => text::compute_table_bytes(self.scale),
            Dataset::Tpch | Dataset::Logs => 0,
        }
    }
}
