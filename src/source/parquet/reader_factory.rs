//! Supplies DataFusion's Parquet reader with the footers of the file versions that a scan opened.

use std::collections::HashMap;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use datafusion::common::internal_datafusion_err;
use datafusion::datasource::listing::PartitionedFile;
use datafusion::datasource::physical_plan::parquet::{
    DefaultParquetFileReaderFactory, ParquetFileReaderFactory,
};
use datafusion::error::Result;
use datafusion::object_store::path::Path;
use datafusion::parquet::arrow::arrow_reader::ArrowReaderOptions;
use datafusion::parquet::arrow::async_reader::AsyncFileReader;
use datafusion::parquet::errors::ParquetError;
use datafusion::parquet::file::metadata::ParquetMetaData;
use datafusion::physical_plan::metrics::ExecutionPlanMetricsSet;
use futures::TryFutureExt;
use futures::future::BoxFuture;

use super::footer::Footer;
use super::versioned_file::VersionedFile;

#[derive(Clone)]
pub(super) struct ReaderInput {
    pub file: Arc<VersionedFile>,
    pub footer: Arc<Footer>,
    /// Whether to supply a cached page index. DataFusion otherwise reads it on every scan.
    pub loads_page_index: bool,
}

pub(super) struct FooterReaderFactory {
    pub inputs: HashMap<Path, ReaderInput>,
    /// If present, it reads the pages without checking the file's version. That suits rows that
    /// are not cached: a query must not fail because `chmod` or `ln` changed a ctime.
    pub unverified_factory: Option<DefaultParquetFileReaderFactory>,
}

/// Omits the store, whose `Debug` output can contain credentials.
impl fmt::Debug for FooterReaderFactory {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("FooterReaderFactory")
    }
}

impl ParquetFileReaderFactory for FooterReaderFactory {
    fn create_reader(
        &self,
        partition_index: usize,
        file: PartitionedFile,
        size_hint: Option<usize>,
        metrics: &ExecutionPlanMetricsSet,
    ) -> Result<Box<dyn AsyncFileReader + Send>> {
        let input = (self.inputs.get(file.path()).cloned())
            .ok_or_else(|| internal_datafusion_err!("no footer was loaded for {}", file.path()))?;
        let unverified_reader = (self.unverified_factory.as_ref())
            .map(|factory| factory.create_reader(partition_index, file, size_hint, metrics))
            .transpose()?;
        Ok(Box::new(FooterReader {
            input,
            unverified_reader,
        }))
    }
}

struct FooterReader {
    input: ReaderInput,
    unverified_reader: Option<Box<dyn AsyncFileReader + Send>>,
}

impl AsyncFileReader for FooterReader {
    fn get_bytes(&mut self, range: Range<u64>) -> BoxFuture<'_, Result<Bytes, ParquetError>> {
        let buffers = self.get_byte_ranges(vec![range]);
        Box::pin(buffers.map_ok(|mut buffers| buffers.swap_remove(0)))
    }

    fn get_byte_ranges(
        &mut self,
        ranges: Vec<Range<u64>>,
    ) -> BoxFuture<'_, Result<Vec<Bytes>, ParquetError>> {
        match &mut self.unverified_reader {
            Some(reader) => reader.get_byte_ranges(ranges),
            None => {
                let buffers = self.input.file.read_ranges(ranges);
                Box::pin(buffers.map_err(|error| ParquetError::External(error.into())))
            }
        }
    }

    fn get_metadata<'a>(
        &'a mut self,
        _: Option<&'a ArrowReaderOptions>,
    ) -> BoxFuture<'a, Result<Arc<ParquetMetaData>, ParquetError>> {
        let input = &self.input;
        Box::pin(async move {
            // After a failure DataFusion reads the page index itself, and reports its own error.
            if input.loads_page_index
                && let Ok(metadata) = input.footer.load_page_index(&input.file).await
            {
                return Ok(metadata);
            }
            Ok(input.footer.metadata.clone())
        })
    }
}
