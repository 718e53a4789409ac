//! Concatenates row groups into chunks, from column chunks that were uploaded as pages or decoded
//! on the host.

use super::ColumnChunkPages;
use super::decode::{ChunkRun, ColumnLayout, decode_runs};
use crate::column::{Column, Packing, UploadedBatch, concat_columns};
use crate::error::Result;
use crate::runtime::ExecutionContext;
use crate::types::PhysicalType;

/// One column of one row group, on the device.
#[derive(Debug)]
pub enum ColumnChunk {
    /// Encoded pages.
    Pages(ColumnChunkPages),
    /// Upload batches of a single column that was decoded on the host.
    Decoded(Vec<UploadedBatch>),
}

impl ColumnChunk {
    fn as_pages(&self) -> Option<&ColumnChunkPages> {
        match self {
            Self::Pages(pages) => Some(pages),
            Self::Decoded(_) => None,
        }
    }
}

/// Builds the chunks of one scan.
#[derive(Debug)]
pub struct ChunkAssembler {
    packing: Packing,
    layouts: Vec<ColumnLayout>,
}

impl ChunkAssembler {
    /// Creates an assembler for chunks that a query reads once. They have a uniform layout, so that
    /// they reuse kernels.
    pub fn with_uniform_packing() -> Self {
        Self {
            packing: Packing::Uniform,
            layouts: Vec::new(),
        }
    }

    /// Creates an assembler for chunks that are passed to [`Column::encode_chunks`].
    pub fn with_narrow_packing() -> Self {
        Self {
            packing: Packing::Narrow,
            layouts: Vec::new(),
        }
    }

    /// Returns the concatenated columns of `row_groups`. Each row group must have rows and a chunk
    /// for every column. The error for a corrupt page holds an index into `row_groups`.
    pub fn assemble_columns(
        &mut self,
        context: &ExecutionContext,
        row_groups: &[Vec<ColumnChunk>],
    ) -> Result<Vec<Column>> {
        let get_parquet_type =
            |chunk: &ColumnChunk| chunk.as_pages().map(|pages| pages.format.parquet_type);
        self.layouts
            .resize(row_groups[0].len(), ColumnLayout::default());
        // Splits the row groups into spans in which a column has the same representation.
        let split_into_spans = |column_index: usize| {
            row_groups.chunk_by(move |a, b| {
                get_parquet_type(&a[column_index]) == get_parquet_type(&b[column_index])
            })
        };

        let mut runs = Vec::new();
        for (column_index, layout) in self.layouts.iter().enumerate() {
            let mut first_row_group_index = 0;
            for span in split_into_spans(column_index) {
                let chunks = span
                    .iter()
                    .map(|row_group| row_group[column_index].as_pages());
                runs.extend(chunks.collect::<Option<_>>().map(|chunks| ChunkRun {
                    first_row_group_index,
                    chunks,
                    layout: *layout,
                }));
                first_row_group_index += span.len();
            }
        }
        let mut decoded_columns = match runs.is_empty() {
            true => Vec::new(),
            false => decode_runs(context, &runs, self.packing)?,
        }
        .into_iter();

        let mut columns = Vec::new();
        for (column_index, layout) in self.layouts.iter_mut().enumerate() {
            let mut segments = Vec::new();
            for span in split_into_spans(column_index) {
                if span[0][column_index].as_pages().is_some() {
                    segments.extend(decoded_columns.next());
                }
                for row_group in span {
                    if let ColumnChunk::Decoded(batches) = &row_group[column_index] {
                        segments.extend(
                            batches
                                .iter()
                                .flat_map(|batch| batch.get_column_slices(0))
                                .cloned(),
                        );
                    }
                }
            }
            let column = match &segments[..] {
                [segment] if row_groups[0][column_index].as_pages().is_some() => segment.clone(),
                _ => concat_columns(context, &segments.iter().collect::<Vec<_>>(), self.packing)?,
            };
            layout.has_nulls |= column.validity.is_some();
            if column.get_physical_type() == PhysicalType::Int {
                layout.width = layout.width.max(column.values.get_width_and_base().0);
            }
            columns.push(column);
        }
        Ok(columns)
    }
}
