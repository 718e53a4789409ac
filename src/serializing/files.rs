//! The allow list and the comparison for file scans.

use std::fmt::{self, Write};
use std::sync::Arc;

use datafusion::common::not_impl_err;
use datafusion::config::ParquetEncryptionOptions;
use datafusion::datasource::listing::PartitionedFile;
use datafusion::datasource::physical_plan::parquet::DefaultParquetFileReaderFactory;
use datafusion::datasource::physical_plan::{CsvSource, FileGroup, FileScanConfig, ParquetSource};
use datafusion::error::Result;
use datafusion::object_store::memory::InMemory;

/// The `Debug` output of an in-memory store includes all its data, so only a prefix is read.
const MAX_DEBUG_BYTES: usize = 1024;

pub(super) fn check_file_scan(config: &FileScanConfig) -> Result<()> {
    let source = &config.file_source;
    if let Some(parquet) = source.downcast_ref() {
        check_parquet(parquet)?;
    } else if let Some(csv) = source.downcast_ref::<CsvSource>() {
        if csv.terminator().is_some() {
            return not_impl_err!("DataSourceExec reads CSV with a custom line terminator");
        }
    } else {
        let file_type = source.file_type();
        return not_impl_err!(
            "DataSourceExec reads {file_type} files, not with ParquetSource or CsvSource"
        );
    }
    if config.file_compression_type.is_compressed() {
        return not_impl_err!("DataSourceExec reads compressed files");
    }
    if config.expr_adapter_factory.is_some() {
        return not_impl_err!("DataSourceExec has an expr_adapter_factory");
    }
    // The decoder derives `preserve_order` from `output_ordering`, and without it a limit may
    // select other rows.
    if config.preserve_order && config.output_ordering.is_empty() && config.limit.is_some() {
        return not_impl_err!(
            "DataSourceExec has a limit and preserve_order, but no output_ordering"
        );
    }
    if !source.table_schema().virtual_columns().is_empty() {
        return not_impl_err!("DataSourceExec reads a virtual column, such as file_row_index()");
    }
    let mut files = config.file_groups.iter().flat_map(FileGroup::iter);
    match files.find(|file| !file.extensions.is_empty()) {
        Some(file) => not_impl_err!("{} has extensions, such as an access plan", file.path()),
        None => Ok(()),
    }
}

fn check_parquet(source: &ParquetSource) -> Result<()> {
    if source.parquet_file_reader_factory().is_some() && describe_store(source).is_none() {
        return not_impl_err!("ParquetSource has a custom reader factory");
    }
    let crypto = &source.table_parquet_options().crypto;
    if *crypto != ParquetEncryptionOptions::default() || has_encryption_factory(source) {
        return not_impl_err!("ParquetSource has encryption options");
    }
    Ok(())
}

/// The field has no getter, so it is read from the `Debug` output.
fn has_encryption_factory(source: &ParquetSource) -> bool {
    // The real factory would print its store and the whole metadata cache.
    let factory = Arc::new(DefaultParquetFileReaderFactory::new(Arc::new(
        InMemory::new(),
    )));
    let source = source.clone().with_parquet_file_reader_factory(factory);
    format!("{source:?}").contains("encryption_factory: Some(")
}

/// A prefix of the `Debug` output of the store that one of DataFusion's reader factories holds.
/// `None` for any other factory, or none. A factory reveals its type only through that output.
fn describe_store(source: &ParquetSource) -> Option<String> {
    struct Prefix(String);
    impl Write for Prefix {
        fn write_str(&mut self, fragment: &str) -> fmt::Result {
            if fragment == "metadata_cache" || self.0.len() >= 2 * MAX_DEBUG_BYTES {
                return Err(fmt::Error);
            }
            self.0.push_str(fragment);
            Ok(())
        }
    }
    let mut prefix = Prefix(String::new());
    // The error only ends the formatting early.
    let _ = write!(prefix, "{:?}", source.parquet_file_reader_factory()?);
    let (name, store) = prefix.0.split_once("ParquetFileReaderFactory { store: ")?;
    let store = store.trim_end_matches([' ', ',', '}']);
    matches!(name, "Cached" | "Default").then(|| store.chars().take(MAX_DEBUG_BYTES).collect())
}

pub(super) fn is_same_file_scan(original: &FileScanConfig, decoded: &FileScanConfig) -> bool {
    let get_options = |config: &FileScanConfig| {
        let orderings = config.output_ordering.iter().map(ToString::to_string);
        (
            config.object_store_url.clone(),
            config.file_source.table_schema().table_schema().clone(),
            config.file_compression_type,
            config.batch_size,
            config.output_partitioning.as_ref().map(ToString::to_string),
            orderings.collect::<Vec<_>>(),
            config
                .file_groups
                .iter()
                .map(FileGroup::len)
                .collect::<Vec<_>>(),
        )
    };
    let [original_files, decoded_files] =
        [original, decoded].map(|config| config.file_groups.iter().flat_map(FileGroup::iter));
    get_options(original) == get_options(decoded)
        && is_same_source(original, decoded)
        && (original_files.zip(decoded_files)).all(|(left, right)| is_same_file(left, right))
}

fn is_same_source(original: &FileScanConfig, decoded: &FileScanConfig) -> bool {
    let (original, decoded) = (&original.file_source, &decoded.file_source);
    if let Some(original) = original.downcast_ref::<ParquetSource>() {
        return decoded
            .downcast_ref::<ParquetSource>()
            .is_some_and(|decoded| {
                let (options, decoded_options) = (
                    original.table_parquet_options(),
                    decoded.table_parquet_options(),
                );
                options.global == decoded_options.global
                    && options.crypto == decoded_options.crypto
                    && describe_store(original)
                        .is_none_or(|store| describe_store(decoded) == Some(store))
            });
    }
    let get_csv_options = |csv: &CsvSource| {
        let flags = [
            csv.has_header(),
            csv.newlines_in_values(),
            csv.truncate_rows(),
        ];
        let optional_bytes = [csv.terminator(), csv.escape(), csv.comment()];
        (flags, csv.delimiter(), csv.quote(), optional_bytes)
    };
    (original.downcast_ref().zip(decoded.downcast_ref()))
        .is_some_and(|(original, decoded)| get_csv_options(original) == get_csv_options(decoded))
}

fn is_same_file(original: &PartitionedFile, decoded: &PartitionedFile) -> bool {
    original.path() == decoded.path()
        && original.object_meta.size == decoded.object_meta.size
        && original.range == decoded.range
        && original.partition_values == decoded.partition_values
        && original.arrow_schema == decoded.arrow_schema
        && original.extensions.len() == decoded.extensions.len()
}
