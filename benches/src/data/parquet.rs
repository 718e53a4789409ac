//! Writes tables as Parquet: one directory per table, and one file per partition.

use std::fs::{self, File};
use std::path::Path;
use std::sync::Arc;

use datafusion::parquet::arrow::ArrowWriter;
use datafusion::parquet::basic::Compression;
use datafusion::parquet::file::properties::WriterProperties;

use super::{Batches, TableGenerator};
use crate::Result;

/// Written last, so that the files of an interrupted run are not reused as complete tables.
const COMPLETION_MARKER: &str = "complete";

pub fn is_complete(directory: &Path) -> bool {
    directory.join(COMPLETION_MARKER).exists()
}

pub fn write_tables(tables: &[TableGenerator], directory: &Path, use_zstd: bool) -> Result<()> {
    let codec = match use_zstd {
        true => Compression::ZSTD(Default::default()),
        false => Compression::SNAPPY,
    };
    for table in tables {
        let table_directory = directory.join(table.name);
        if table_directory.exists() {
            fs::remove_dir_all(&table_directory)?;
        }
        fs::create_dir_all(&table_directory)?;
        table.consume_partitions("Writing", |partition, batches| {
            let path = table_directory.join(format!("{partition:04}.parquet"));
            write_partition(table, batches, codec, &path)
        })?;
    }
    Ok(fs::write(directory.join(COMPLETION_MARKER), "")?)
}

fn write_partition(
    table: &TableGenerator,
    batches: Batches,
    codec: Compression,
    path: &Path,
) -> Result<()> {
    let properties = WriterProperties::builder().set_compression(codec).build();
    let schema = Arc::clone(&table.schema);
    let mut writer = ArrowWriter::try_new(File::create(path)?, schema, Some(properties))?;
    for batch in batches {
        writer.write(&batch?)?;
    }
    writer.close()?;
    Ok(())
}
