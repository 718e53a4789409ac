//! Serves a scan from columns that are cached on the device, and loads those that are missing.
//!
//! A table is one segment if it is expected to fit in GPU memory. Otherwise it has many segments,
//! so that those that fit can stay cached.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use datafusion::common::runtime::SpawnedTask;
use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion_cuda_kernels::{
    self as kernels, CacheKey, Column, ColumnOrigin, DeviceBatch, Error, ExecutionSettings,
    UploadedBatch, get_physical_type,
};
use futures::{StreamExt, TryStreamExt, stream};

use super::memory_table::MemoryScan;
use super::parquet::ParquetFiles;
use super::scan_context::ScanContext;
use crate::plan_util::PlanRef;
use crate::plan_util::errors::{convert_join_error, convert_read_error};
use crate::plan_util::snapshot::RowBlock;

const MAX_SEGMENT_ROWS: usize = 1 << 30;
/// The minimum number of rows that one load task reads.
const MIN_TASK_ROWS: usize = 1 << 17;

/// A sequence of blocks (record batches or row groups) whose rows have the same order on every
/// read. Column indices refer to the scan's output schema.
pub(super) trait BlockStorage: Send + Sync {
    fn get_block_sizes(&self) -> &[RowBlock];

    /// A cache key that changes whenever the contents of `column` may have changed.
    fn compute_column_key(&self, column: usize) -> CacheKey;

    /// Whether the column keys are guaranteed to change with the contents. Called only before
    /// loading.
    fn is_cacheable(&self) -> bool;

    fn describe_origin(&self, column: usize) -> ColumnOrigin;

    fn read_column(
        &self,
        blocks: Range<usize>,
        column: usize,
        task_context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream>;

    /// Returns a plan for the output of `scan`, which reads this storage, from `first_block` on.
    fn create_remainder_plan(&self, scan: &PlanRef, first_block: usize) -> Result<PlanRef>;

    /// Whether the scan may skip a row with a NaN that its predicate matches.
    fn prunes_nan(&self) -> bool {
        false
    }
}

/// Splits `range` into runs of blocks, each the shortest whose total size satisfies `is_full`.
/// Returns each run with its row count.
fn split_into_runs(
    block_sizes: &[RowBlock],
    range: Range<usize>,
    is_full: impl Fn(RowBlock) -> bool,
) -> VecDeque<(Range<usize>, usize)> {
    let (mut runs, mut start, mut total) = (
        VecDeque::new(),
        range.start,
        RowBlock {
            row_count: 0,
            byte_count: 0,
        },
    );
    for index in range.clone() {
        total = RowBlock {
            row_count: total.row_count + block_sizes[index].row_count,
            byte_count: total.byte_count + block_sizes[index].byte_count,
        };
        if total.row_count > 0 && (is_full(total) || index + 1 == range.end) {
            runs.push_back((start..index + 1, total.row_count));
            (start, total) = (
                index + 1,
                RowBlock {
                    row_count: 0,
                    byte_count: 0,
                },
            );
        }
    }
    runs
}

fn split_into_segments(
    block_sizes: &[RowBlock],
    settings: &ExecutionSettings,
) -> VecDeque<(Range<usize>, usize)> {
    let fits_in_memory = block_sizes
        .iter()
        .map(|size| size.byte_count)
        .sum::<usize>()
        <= settings.memory_limit / 4 * 3;
    let max_bytes = if fits_in_memory {
        usize::MAX
    } else {
        settings.memory_limit / 32
    };
    let max_rows = settings
        .chunk_rows
        .unwrap_or(usize::MAX)
        .min(MAX_SEGMENT_ROWS);
    split_into_runs(block_sizes, 0..block_sizes.len(), |total| {
        total.row_count >= max_rows || total.byte_count >= max_bytes
    })
}

fn compute_segment_key(
    storage: &dyn BlockStorage,
    column: usize,
    blocks: &Range<usize>,
) -> CacheKey {
    storage.compute_column_key(column).derive_key(
        [blocks.start, blocks.end]
            .map(usize::to_le_bytes)
            .as_flattened(),
    )
}

pub(super) struct CachedSource {
    storage: Arc<dyn BlockStorage>,
    /// The same object as `storage`, if that is Parquet.
    pub files: Option<Arc<ParquetFiles>>,
    column_count: usize,
    /// The block range and row count of each remaining segment.
    segments: VecDeque<(Range<usize>, usize)>,
    /// Whether every segment was resident when the scan was opened.
    pub is_loaded: bool,
    /// The index of the first block of the current segment.
    pub current_block: usize,
}

impl CachedSource {
    /// Returns `None` if `plan` must be streamed. `files` are its Parquet files, if it has any.
    pub fn try_open(
        scan_context: &ScanContext,
        plan: &PlanRef,
        files: Option<Arc<ParquetFiles>>,
    ) -> Option<Self> {
        let (schema, context) = (plan.schema(), &scan_context.uploader.context);
        let mut types = schema.fields().iter().map(|field| field.data_type());
        if plan.fetch().is_some() || types.any(|data_type| get_physical_type(data_type).is_none()) {
            return None;
        }
        let storage: Arc<dyn BlockStorage> = match &files {
            Some(files) => files.clone(),
            None => MemoryScan::try_from_plan(plan)
                .filter(|scan| {
                    !(scan_context.uploader.rejects_null_entries && scan.has_null_entries())
                })?
                .into_storage(),
        };
        let (segments, column_count) = (
            split_into_segments(storage.get_block_sizes(), context.settings()),
            schema.fields().len(),
        );
        let is_segment_loaded = |(blocks, _): &(Range<usize>, usize)| {
            (0..column_count).all(|column| {
                context
                    .gpu()
                    .is_resident(&compute_segment_key(&*storage, column, blocks))
            })
        };
        let is_loaded = segments.iter().all(is_segment_loaded);
        let is_point_lookup = || files.as_ref().is_some_and(|files| files.is_mostly_pruned());
        (is_loaded || storage.is_cacheable() && !is_point_lookup()).then_some(Self {
            is_loaded,
            storage,
            files,
            column_count,
            segments,
            current_block: 0,
        })
    }

    /// Returns a plan for the current segment and all later ones.
    pub fn create_remainder_plan(&self, scan: PlanRef) -> Result<PlanRef> {
        match self.current_block {
            0 if self.files.is_none() => Ok(scan),
            first_block => self.storage.create_remainder_plan(&scan, first_block),
        }
    }

    pub fn next_segment(
        &mut self,
        scan_context: &ScanContext,
    ) -> kernels::Result<Option<DeviceBatch>> {
        let Some((blocks, row_count)) = self.segments.pop_front() else {
            self.current_block = self.storage.get_block_sizes().len();
            return Ok(None);
        };
        self.current_block = blocks.start;
        let mut columns = Vec::new();
        for column in 0..self.column_count {
            let key = compute_segment_key(&*self.storage, column, &blocks);
            scan_context
                .uploader
                .counters
                .requested_columns
                .lock()
                .push(key);
            columns.push(datafusion_cuda_kernels::load_resident_column(
                &scan_context.uploader.context,
                &key,
                || self.storage.describe_origin(column),
                || self.load_column(scan_context, &blocks, row_count, column),
            )?);
        }
        if columns.iter().any(Column::has_nan) && self.storage.prunes_nan() {
            return Err(kernels::Error::Unsupported(
                "Parquet statistics omit NaN, so the scan must prune as DataFusion does".into(),
            ));
        }
        Ok(Some(DeviceBatch { row_count, columns }))
    }

    /// Loads a single column, so that peak memory is at most twice that column's size.
    fn load_column(
        &self,
        scan_context: &ScanContext,
        blocks: &Range<usize>,
        row_count: usize,
        column: usize,
    ) -> kernels::Result<Column> {
        if let Some(files) = &self.files {
            if files.supports_device_decoding(
                &[column],
                scan_context.uploader.context.settings().memory_limit,
            ) {
                return files.load_column(scan_context, blocks.clone(), column);
            }
            scan_context
                .uploader
                .counters
                .host_decoded_column_count
                .fetch_add(1, Relaxed);
        }
        let core_count = crate::runtime::get_core_count();
        let task_rows = (row_count / (4 * core_count)).max(MIN_TASK_ROWS);
        let tasks = split_into_runs(self.storage.get_block_sizes(), blocks.clone(), |total| {
            total.row_count >= task_rows
        })
        .into_iter()
        .map(|(blocks, _)| {
            let (storage, uploader, task_context) = (
                self.storage.clone(),
                scan_context.uploader.clone(),
                scan_context.task_context.clone(),
            );
            SpawnedTask::spawn(async move {
                let input = storage
                    .read_column(blocks, column, task_context)
                    .map_err(convert_read_error)?;
                let staged = uploader
                    .upload_stream(input, core_count, false)
                    .map(|upload_batch| upload_batch.map_err(convert_read_error)?.staged);
                staged.try_collect::<Vec<UploadedBatch>>().await
            })
        });
        let task_results = stream::iter(tasks)
            .buffered(core_count)
            .map(|join_result| join_result.map_err(convert_join_error)?);
        let upload_batches = scan_context.waiter.block_on(task_results.try_concat())??;
        let actual_row_count: usize = upload_batches.iter().map(UploadedBatch::row_count).sum();
        if actual_row_count != row_count {
            return Err(Error::from_io(
                "cannot load a column",
                format!(
                    "column {column}: decoded {actual_row_count} rows, but the metadata declares \
                 {row_count}"
                ),
            ));
        }
        Column::encode_uploads(&scan_context.uploader.context, upload_batches)
    }
}
