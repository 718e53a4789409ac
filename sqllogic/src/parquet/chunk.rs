//! Converts between a file with one column chunk and that chunk's pages, without validating them.

use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::parquet::arrow::ArrowWriter;
use datafusion::parquet::arrow::arrow_reader::ArrowReaderMetadata;
use datafusion::parquet::basic::Compression;
use datafusion::parquet::column::page::{CompressedPage, Page, PageWriter};
use datafusion::parquet::column::writer::ColumnCloseResult;
use datafusion::parquet::file::metadata::ColumnChunkMetaData;
use datafusion::parquet::file::serialized_reader::SerializedPageReader;
use datafusion::parquet::file::writer::{SerializedPageWriter, TrackedWrite};

use crate::harness::TestResult;

/// The only column chunk of a file.
#[derive(Clone)]
pub struct ColumnChunk {
    pub schema: SchemaRef,
    /// The row count that the footer declares.
    pub row_count: usize,
    /// The pages, decompressed.
    pub pages: Vec<Page>,
}

impl ColumnChunk {
    /// Reads the first row group of the single-column file at `path`.
    pub fn read_first_chunk(path: &Path) -> TestResult<Self> {
        let file = File::open(path)?;
        let footer = ArrowReaderMetadata::load(&file, Default::default())?;
        let row_group = footer.metadata().row_group(0);
        let row_count = row_group.num_rows() as usize;
        let reader =
            SerializedPageReader::new(Arc::new(file), row_group.column(0), row_count, None)?;
        Ok(Self {
            schema: footer.schema().clone(),
            row_count,
            pages: reader.collect::<Result<_, _>>()?,
        })
    }

    /// Returns the pages with their headers, uncompressed.
    pub fn encode_pages(&self) -> TestResult<Vec<u8>> {
        let mut sink = TrackedWrite::new(Vec::new());
        let mut writer = SerializedPageWriter::new(&mut sink);
        for page in &self.pages {
            writer.write_page(CompressedPage::new(page.clone(), page.buffer().len()))?;
        }
        Ok(sink.into_inner()?)
    }

    /// Returns an uncompressed file that holds the pages.
    pub fn encode_file(&self) -> TestResult<Vec<u8>> {
        self.encode_file_from(self.encode_pages()?, Compression::UNCOMPRESSED)
    }

    /// Returns a file with this schema and row count, whose footer declares `codec` for
    /// `chunk_bytes`.
    pub fn encode_file_from(
        &self,
        chunk_bytes: Vec<u8>,
        codec: Compression,
    ) -> TestResult<Vec<u8>> {
        let writer = ArrowWriter::try_new(Vec::new(), self.schema.clone(), None)?;
        let (mut writer, _) = writer.into_serialized_writer()?;
        let metadata = ColumnChunkMetaData::builder(writer.schema_descr().column(0))
            .set_compression(codec)
            .set_num_values(self.row_count as i64)
            .set_total_compressed_size(chunk_bytes.len() as i64)
            .set_total_uncompressed_size(chunk_bytes.len() as i64)
            .build()?;
        let column = ColumnCloseResult {
            bytes_written: chunk_bytes.len() as u64,
            rows_written: self.row_count as u64,
            metadata,
            bloom_filter: None,
            column_index: None,
            offset_index: None,
        };
        let mut row_group = writer.next_row_group()?;
        row_group.append_column(&Bytes::from(chunk_bytes), column)?;
        row_group.close()?;
        Ok(writer.into_inner()?)
    }
}
