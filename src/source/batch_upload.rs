//! Coalesces a stream's record batches into upload batches of one pinned buffer each, and uploads
//! them.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::task::Poll;

use datafusion::arrow::array::{ArrayRef, AsArray, RecordBatch};
use datafusion::common::runtime::SpawnedTask;
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::SendableRecordBatchStream;
use datafusion::execution::memory_pool::MemoryReservation;
use datafusion_cuda_kernels::{
    self as kernels, Error, ExecutionContext, UploadedBatch, estimate_upload_bytes,
    get_physical_type,
};
use futures::{Stream, StreamExt, stream};

use super::parquet::ReadScheduler;
use super::source_dictionaries::SourceDictionaries;
use super::{PassThroughColumns, split_batch};
use crate::metrics::OperatorMetrics;
use crate::plan_util::errors::convert_read_error;

/// Narrowing at least halves most columns, so this many input bytes roughly fill a pinned buffer.
const MAX_UPLOAD_BATCH_BYTES: usize = 6 << 20;

/// The minimum row count of the slices into which a large record batch is split.
const MIN_SLICE_ROWS: usize = 256;

/// Record batches in host memory, with their reservation in DataFusion's memory pool.
pub(super) struct HostBatches {
    pub batches: Vec<RecordBatch>,
    pub byte_count: usize,
    _reservation: MemoryReservation,
}

/// Consecutive record batches of one partition, and the result of uploading them.
pub(super) struct UploadBatch {
    pub host_batches: HostBatches,
    pub pass_through: PassThroughColumns,
    pub staged: kernels::Result<UploadedBatch>,
}

/// State shared by the tasks that upload a GPU subplan's input.
pub(super) struct Uploader {
    pub context: Arc<ExecutionContext>,
    pub counters: Arc<OperatorMetrics>,
    pub reservation: MemoryReservation,
    pub next_pass_through_id: AtomicU32,
    /// Whether a dictionary with a NULL entry requires a runtime fallback.
    pub rejects_null_entries: bool,
    pub read_scheduler: ReadScheduler,
    pub dictionaries: SourceDictionaries,
}

fn estimate_batch_bytes(batch: &RecordBatch) -> usize {
    let compute_column_bytes = |column: &ArrayRef| match get_physical_type(column.data_type()) {
        Some(_) => estimate_upload_bytes(column),
        None => column.to_data().get_slice_memory_size().unwrap_or(0),
    };
    batch
        .columns()
        .iter()
        .map(compute_column_bytes)
        .sum::<usize>()
        .max(batch.num_rows())
}

pub(super) fn has_null_entries(batch: &RecordBatch) -> bool {
    let mut dictionaries = batch
        .columns()
        .iter()
        .filter_map(|column| column.as_any_dictionary_opt());
    dictionaries.any(|dictionary| dictionary.values().null_count() > 0)
}

impl Uploader {
    /// Uploads `input`, one of `stream_count` concurrent streams, and yields its upload batches in
    /// order. An error follows the rows that preceded it. If `is_eager`, a partial batch is
    /// uploaded as soon as `input` is pending.
    pub fn upload_stream(
        self: &Arc<Self>,
        input: SendableRecordBatchStream,
        stream_count: usize,
        is_eager: bool,
    ) -> impl Stream<Item = Result<UploadBatch>> + use<> {
        let (uploader, settings) = (self.clone(), self.context.settings());
        // Enough concurrent uploads to saturate PCIe while other batches are being filled.
        let max_concurrent_uploads = (crate::runtime::get_core_count() / stream_count).max(2);
        let max_bytes =
            (settings.memory_limit / 16 / (stream_count * (max_concurrent_uploads + 2)))
                .clamp(1, MAX_UPLOAD_BATCH_BYTES);
        let max_rows = settings.chunk_rows.unwrap_or(usize::MAX);
        let spawn_upload = move |coalesced: Result<(Vec<RecordBatch>, usize)>| {
            let uploader = uploader.clone();
            async move {
                let (batches, byte_count) = coalesced?;
                let task = SpawnedTask::spawn_blocking(move || {
                    uploader.upload_batches(batches, byte_count)
                });
                // `input` is polled first, and can exhaust tokio's coop budget without yielding
                // rows.
                let upload_batch = tokio::task::unconstrained(task).await;
                upload_batch.map_err(|error| DataFusionError::ExecutionJoin(Box::new(error)))
            }
        };
        coalesce_batches(input, max_bytes, max_rows, is_eager)
            .map(spawn_upload)
            .buffered(max_concurrent_uploads)
    }

    fn upload_batches(&self, batches: Vec<RecordBatch>, byte_count: usize) -> UploadBatch {
        self.dictionaries.record_batch(&batches[0]);
        let (reservation, mut pass_through) =
            (self.reservation.new_empty(), PassThroughColumns::default());
        let staged = reservation
            .try_grow(byte_count)
            .map_err(convert_read_error)
            .and_then(|()| {
                if self.rejects_null_entries && batches.iter().any(has_null_entries) {
                    return Err(Error::RowError);
                }
                let mut to_uploadable_array =
                    |column: &ArrayRef| match get_physical_type(column.data_type()) {
                        Some(_) => column.clone(),
                        None => pass_through.insert_array(column, &self.next_pass_through_id),
                    };
                let columns: Vec<Vec<_>> = (0..batches[0].num_columns())
                    .map(|index| {
                        batches
                            .iter()
                            .map(|batch| to_uploadable_array(batch.column(index)))
                            .collect()
                    })
                    .collect();
                let row_count = batches.iter().map(RecordBatch::num_rows).sum();
                self.counters.upload_timer.time_operation(|| {
                    UploadedBatch::upload_arrays(&self.context, row_count, &columns)
                })
            });
        UploadBatch {
            host_batches: HostBatches {
                batches,
                byte_count,
                _reservation: reservation,
            },
            pass_through,
            staged,
        }
    }
}

/// Yields groups of non-empty record batches, each with its approximate byte count.
fn coalesce_batches(
    input: SendableRecordBatchStream,
    max_bytes: usize,
    max_rows: usize,
    is_eager: bool,
) -> impl Stream<Item = Result<(Vec<RecordBatch>, usize)>> {
    let split_oversized_batch = move |batch: Result<RecordBatch>| match batch {
        Ok(batch) => {
            let rows_per_upload_batch = batch
                .num_rows()
                .div_ceil(estimate_batch_bytes(&batch) / max_bytes + 1);
            stream::iter(
                split_batch(
                    batch,
                    max_rows.min(rows_per_upload_batch.max(MIN_SLICE_ROWS)),
                )
                .map(Ok),
            )
            .left_stream()
        }
        Err(error) => stream::iter([Err(error)]).right_stream(),
    };
    let mut input = input.flat_map(split_oversized_batch).fuse();
    let (mut batches, mut byte_count, mut row_count, mut deferred) = (Vec::new(), 0, 0, None);
    stream::poll_fn(move |poll_context| {
        while byte_count < max_bytes {
            match deferred.take().map_or_else(
                || input.poll_next_unpin(poll_context),
                |next| Poll::Ready(Some(next)),
            ) {
                Poll::Ready(Some(Ok(batch))) if row_count + batch.num_rows() <= max_rows => {
                    row_count += batch.num_rows();
                    byte_count += estimate_batch_bytes(&batch);
                    batches.push(batch);
                }
                Poll::Ready(Some(Err(error))) if batches.is_empty() => {
                    return Poll::Ready(Some(Err(error)));
                }
                Poll::Ready(None) if batches.is_empty() => return Poll::Ready(None),
                Poll::Pending if batches.is_empty() || !is_eager => return Poll::Pending,
                Poll::Ready(next) => {
                    deferred = next;
                    break;
                }
                Poll::Pending => break,
            }
        }
        row_count = 0;
        Poll::Ready(Some(Ok((
            std::mem::take(&mut batches),
            std::mem::take(&mut byte_count),
        ))))
    })
}
