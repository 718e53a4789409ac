//! Uploads the column chunks of row groups to the device, on all cores.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use datafusion::arrow::array::{ArrayRef, DictionaryArray, Int8Array};
use datafusion::common::ScalarValue;
use datafusion::common::runtime::SpawnedTask;
use datafusion::execution::TaskContext;
use datafusion::parquet::basic::Compression;
use datafusion::parquet::column::page::Page;
use datafusion::parquet::file::metadata::ColumnChunkMetaData;
use datafusion::parquet::file::serialized_reader::SerializedPageReader;
use datafusion_cuda_kernels::parquet::{
    ColumnChunk, ColumnFormat, PageHeader, PageType, PageUploader,
};
use datafusion_cuda_kernels::{Error, Result, UploadedBatch};
use futures::TryStreamExt;

use super::ParquetFiles;
use super::checksum::verifies_page_checksums;
use super::decode_path::{DecodePath, convert_encoding, get_chunk_byte_range};
use super::read_scheduler::ReadTicket;
use super::versioned_file::FetchedRanges;
use crate::plan_util::errors::{convert_join_error, convert_read_error};
use crate::source::PassThroughColumns;
use crate::source::batch_upload::{HostBatches, Uploader};
use crate::source::cached::BlockStorage;

/// A task receives column chunks of one row group until they roughly fill a pinned buffer.
const TARGET_TASK_BYTES: u64 = 3 << 20;

/// Row groups on the device.
#[derive(Default)]
pub(super) struct LoadedRowGroups {
    /// For each row group, its columns.
    pub column_chunks: Vec<Vec<ColumnChunk>>,
    /// The pass-through columns, and the host batches that hold their memory reservations.
    pub pass_through: Vec<(PassThroughColumns, HostBatches)>,
}

/// A column chunk whose pages go to the device.
struct ColumnChunkRange {
    leaf_index: usize,
    format: ColumnFormat,
    range: Range<u64>,
}

enum LoadTask {
    Pages(Vec<ColumnChunkRange>),
    Constant(ScalarValue),
    Host(usize),
}

#[derive(Clone)]
pub(super) struct RowGroupLoader {
    pub files: Arc<ParquetFiles>,
    pub uploader: Arc<Uploader>,
    pub task_context: Arc<TaskContext>,
}

impl RowGroupLoader {
    /// A corrupt-page error identifies the row group by its position in `row_groups`.
    pub async fn load_row_groups(
        self,
        mut ticket: ReadTicket,
        row_groups: Vec<usize>,
        columns: Vec<usize>,
    ) -> Result<LoadedRowGroups> {
        let mut spawned_tasks = Vec::new();
        for (position, row_group_index) in row_groups.iter().copied().enumerate() {
            for task in self.create_tasks(row_group_index, &columns) {
                let (permit, loader) = (ticket.acquire_permit().await, self.clone());
                spawned_tasks.push(SpawnedTask::spawn(async move {
                    let _permit = permit;
                    loader
                        .execute_task(row_group_index, task)
                        .await
                        .map_err(|error| match error {
                            Error::CorruptPage { .. } => Error::CorruptPage {
                                row_group_index: position,
                            },
                            other => other,
                        })
                }));
            }
        }
        drop(ticket);
        let (mut column_chunks, mut pass_through) = (Vec::new(), Vec::new());
        for task in spawned_tasks {
            let loaded = task.await.map_err(convert_join_error)??;
            column_chunks.extend(loaded.column_chunks.into_iter().flatten());
            pass_through.extend(loaded.pass_through);
        }
        let mut column_chunks = column_chunks.into_iter();
        let take_row_group = |_| column_chunks.by_ref().take(columns.len()).collect();
        Ok(LoadedRowGroups {
            column_chunks: row_groups.iter().map(take_row_group).collect(),
            pass_through,
        })
    }

    /// Returns tasks whose outputs, concatenated, are `columns` in order.
    fn create_tasks(&self, row_group_index: usize, columns: &[usize]) -> Vec<LoadTask> {
        let row_group = &self.files.row_groups[row_group_index];
        let file_size = self.files.files[row_group.file_index]
            .partitioned_file
            .object_meta
            .size;
        let has_capacity = |chunks: &[ColumnChunkRange]| {
            let sizes = chunks
                .iter()
                .map(|chunk| chunk.range.end - chunk.range.start);
            sizes.sum::<u64>() < TARGET_TASK_BYTES
        };
        let mut tasks = Vec::new();
        for column in columns {
            let task = match self.files.get_decode_path(row_group, *column) {
                DecodePath::Host => LoadTask::Host(*column),
                DecodePath::Constant(value) => LoadTask::Constant(value.clone()),
                &DecodePath::Device(leaf_index, format) => {
                    let chunk = self
                        .files
                        .get_row_group_metadata(row_group)
                        .column(leaf_index);
                    get_chunk_byte_range(chunk, file_size).map_or(
                        LoadTask::Host(*column),
                        |range| {
                            LoadTask::Pages(vec![ColumnChunkRange {
                                leaf_index,
                                format,
                                range,
                            }])
                        },
                    )
                }
            };
            match (tasks.last_mut(), task) {
                (Some(LoadTask::Pages(chunks)), LoadTask::Pages(next_chunks))
                    if has_capacity(chunks) =>
                {
                    chunks.extend(next_chunks)
                }
                (_, task) => tasks.push(task),
            }
        }
        tasks
    }

    async fn execute_task(self, row_group_index: usize, task: LoadTask) -> Result<LoadedRowGroups> {
        let uploaded = match task {
            LoadTask::Host(column) => return self.decode_on_host(row_group_index, column).await,
            LoadTask::Constant(value) => {
                self.spawn_upload(move |loader| loader.upload_constant(row_group_index, &value))
                    .await
            }
            LoadTask::Pages(chunks) => {
                let fetched = self.fetch_column_chunks(row_group_index, &chunks).await?;
                self.spawn_upload(move |loader| {
                    loader.upload_pages(row_group_index, &chunks, &fetched)
                })
                .await
            }
        };
        Ok(LoadedRowGroups {
            column_chunks: vec![uploaded?],
            pass_through: Vec::new(),
        })
    }

    async fn spawn_upload(
        self,
        upload: impl FnOnce(&Self) -> Result<Vec<ColumnChunk>> + Send + 'static,
    ) -> Result<Vec<ColumnChunk>> {
        let timed_upload = move || {
            self.uploader
                .counters
                .upload_timer
                .time_operation(|| upload(&self))
        };
        SpawnedTask::spawn_blocking(timed_upload)
            .await
            .map_err(convert_join_error)?
    }

    async fn decode_on_host(
        &self,
        row_group_index: usize,
        column: usize,
    ) -> Result<LoadedRowGroups> {
        self.uploader
            .counters
            .host_decoded_column_count
            .fetch_add(1, Relaxed);
        let input = self.files.read_column(
            row_group_index..row_group_index + 1,
            column,
            self.task_context.clone(),
        );
        let upload_batches = self.uploader.upload_stream(
            input.map_err(convert_read_error)?,
            crate::runtime::get_core_count(),
            false,
        );
        let upload_batches: Vec<_> = upload_batches
            .try_collect()
            .await
            .map_err(create_corrupt_page_error)?;
        let (mut staged, mut pass_through) = (Vec::new(), Vec::new());
        for upload_batch in upload_batches {
            staged.push(upload_batch.staged?);
            if !upload_batch.pass_through.is_empty() {
                pass_through.push((upload_batch.pass_through, upload_batch.host_batches));
            }
        }
        let actual_row_count: usize = staged.iter().map(UploadedBatch::row_count).sum();
        let expected_row_count = self.files.row_groups[row_group_index].row_count;
        if actual_row_count != expected_row_count {
            return Err(create_corrupt_page_error(format!(
                "row group {} of {}: decoded {actual_row_count} rows, but the metadata declares \
                 {expected_row_count}",
                self.files.row_groups[row_group_index].index,
                self.files.get_row_group_path(row_group_index)
            )));
        }
        let column_chunks = vec![vec![ColumnChunk::Decoded(staged)]];
        Ok(LoadedRowGroups {
            column_chunks,
            pass_through,
        })
    }

    fn upload_constant(
        &self,
        row_group_index: usize,
        value: &ScalarValue,
    ) -> Result<Vec<ColumnChunk>> {
        const MAX_SLICE_ROWS: usize = 1 << 14;
        let row_count = self.files.row_groups[row_group_index].row_count;
        let slice_row_count = row_count.min(MAX_SLICE_ROWS);
        let slice: ArrayRef = match value.try_as_str() {
            Some(Some(string)) => Arc::new(DictionaryArray::new(
                Int8Array::from_value(0, slice_row_count),
                ScalarValue::from(string)
                    .to_array()
                    .map_err(convert_read_error)?,
            )),
            _ => value
                .to_array_of_size(slice_row_count)
                .map_err(convert_read_error)?,
        };
        let starts = (0..row_count).step_by(slice_row_count);
        let slices = starts.map(|start| slice.slice(0, slice_row_count.min(row_count - start)));
        let staged =
            UploadedBatch::upload_arrays(&self.uploader.context, row_count, &[slices.collect()])?;
        Ok(vec![ColumnChunk::Decoded(vec![staged])])
    }

    async fn fetch_column_chunks(
        &self,
        row_group_index: usize,
        chunks: &[ColumnChunkRange],
    ) -> Result<FetchedRanges> {
        let file =
            &self.files.files[self.files.row_groups[row_group_index].file_index].versioned_file;
        let ranges = chunks.iter().map(|chunk| chunk.range.clone()).collect();
        file.fetch_ranges(ranges).await.map_err(convert_read_error)
    }

    fn upload_pages(
        &self,
        row_group_index: usize,
        chunks: &[ColumnChunkRange],
        fetched: &FetchedRanges,
    ) -> Result<Vec<ColumnChunk>> {
        let row_group = &self.files.row_groups[row_group_index];
        let mut page_uploader = PageUploader::new(&self.uploader.context)?;
        for (index, chunk) in chunks.iter().enumerate() {
            let metadata = self
                .files
                .get_row_group_metadata(row_group)
                .column(chunk.leaf_index);
            let byte_count = (chunk.range.end - chunk.range.start) as usize;
            let read_chunk_bytes = |offset, buffer: &mut [u8]| {
                fetched
                    .read_into(index, offset, buffer)
                    .map_err(convert_read_error)
            };
            page_uploader.begin_column_chunk(chunk.format, row_group.row_count)?;
            match metadata.compression() {
                codec @ (Compression::UNCOMPRESSED | Compression::SNAPPY)
                    if !verifies_page_checksums() =>
                {
                    page_uploader.add_stored_chunk(
                        byte_count,
                        codec == Compression::SNAPPY,
                        read_chunk_bytes,
                    )?
                }
                _ => {
                    let mut bytes = vec![0; byte_count];
                    read_chunk_bytes(0, &mut bytes)?;
                    decompress_pages(
                        bytes.into(),
                        metadata,
                        row_group.row_count,
                        &mut page_uploader,
                    )?;
                }
            }
        }
        Ok(page_uploader
            .finish()?
            .into_iter()
            .map(ColumnChunk::Pages)
            .collect())
    }
}

fn create_corrupt_page_error(cause: impl std::fmt::Display) -> Error {
    log::debug!("cannot read a column chunk: {cause}");
    Error::CorruptPage { row_group_index: 0 }
}

/// Decompresses pages on the host, for codecs that have no kernel. Their values are still decoded
/// on the device.
fn decompress_pages(
    bytes: Bytes,
    chunk: &ColumnChunkMetaData,
    row_count: usize,
    page_uploader: &mut PageUploader,
) -> Result<()> {
    let rebased_chunk = chunk
        .clone()
        .into_builder()
        .set_dictionary_page_offset(None);
    let rebased_chunk = rebased_chunk
        .set_data_page_offset(0)
        .build()
        .map_err(create_corrupt_page_error)?;
    for page in SerializedPageReader::new(Arc::new(bytes), &rebased_chunk, row_count, None)
        .map_err(create_corrupt_page_error)?
    {
        let page = page.map_err(create_corrupt_page_error)?;
        let page_type = match page {
            Page::DictionaryPage { .. } => PageType::Dictionary,
            Page::DataPage {
                def_level_encoding, ..
            } => PageType::V1 {
                definition_level_encoding: convert_encoding(def_level_encoding),
            },
            Page::DataPageV2 {
                rep_levels_byte_len,
                def_levels_byte_len,
                num_nulls,
                ..
            } => PageType::V2 {
                repetition_byte_count: rep_levels_byte_len as usize,
                definition_byte_count: def_levels_byte_len as usize,
                null_count: num_nulls as usize,
            },
        };
        let header = PageHeader {
            page_type,
            encoding: convert_encoding(page.encoding()),
            value_count: page.num_values() as usize,
        };
        page_uploader.add_page(header, page.buffer())?;
    }
    Ok(())
}
