//! Streams any plan's output to the device in chunks, and can replay the remaining batches.

use std::panic::AssertUnwindSafe;
use std::task::{Context, Poll};

use datafusion::arrow::array::RecordBatch;
use datafusion::common::internal_err;
use datafusion::common::runtime::SpawnedTask;
use datafusion::error::{DataFusionError, Result};
use datafusion::physical_plan::ExecutionPlanProperties;
use datafusion_cuda_kernels::{self as kernels, DeviceBatch, Error};
use futures::future::poll_fn;
use futures::{StreamExt, TryStreamExt, stream};
use tokio::sync::mpsc;

use super::PassThroughColumns;
use super::batch_upload::{HostBatches, UploadBatch};
use super::replay::ReplayExec;
use super::scan_context::ScanContext;
use crate::plan_util::PlanRef;
use crate::plan_util::errors::{CPU_PLAN_PANIC_CONTEXT, find_panic};

const MAX_CHUNK_BYTES: usize = 512 << 20;
/// The maximum size of the input that is retained only for a possible runtime fallback.
const MAX_RETAINED_BYTES: usize = 1 << 30;

/// Which input batches a source retains for a runtime fallback.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum ReplayPolicy {
    /// No batches: the input is replayable, or exceeds `MAX_RETAINED_BYTES`.
    Nothing,
    /// The current chunk's batches. Requesting a chunk implies that the previous one's rows were
    /// emitted.
    CurrentChunk,
    /// All batches, since the input is not replayable.
    Everything,
}

/// One input partition. It has its own task, since DataFusion's operators in the input may block
/// until all of their partitions are polled.
pub(super) struct InputPartition {
    /// `None` marks the end of the stream, which distinguishes completion from an aborted
    /// task.
    receiver: mpsc::Receiver<Option<Result<UploadBatch>>>,
    is_done: bool,
    retained_batches: Vec<HostBatches>,
    error: Option<DataFusionError>,
    _task: SpawnedTask<()>,
}

impl InputPartition {
    fn spawn_task(
        plan: &PlanRef,
        partition: usize,
        scan_context: &ScanContext,
        is_eager: bool,
    ) -> Self {
        let (sender, receiver) = mpsc::channel(2);
        let (plan, task_context, uploader) = (
            plan.clone(),
            scan_context.task_context.clone(),
            scan_context.uploader.clone(),
        );
        let task = SpawnedTask::spawn(async move {
            let stream_count = plan.output_partitioning().partition_count();
            let open_stream = async {
                let input = plan.execute(partition, task_context);
                input.map(|input| uploader.upload_stream(input, stream_count, is_eager))
            };
            let convert_panic = |payload| {
                let error = Error::from_panic(CPU_PLAN_PANIC_CONTEXT, payload);
                Err(DataFusionError::External(Box::new(error)))
            };
            let mut upload_batches = AssertUnwindSafe(stream::once(open_stream).try_flatten())
                .catch_unwind()
                .map(|result| result.unwrap_or_else(convert_panic))
                .boxed();
            loop {
                let next = upload_batches.next().await;
                let has_more = matches!(next, Some(Ok(_)));
                if sender.send(next).await.is_err() || !has_more {
                    break;
                }
            }
        });
        Self {
            receiver,
            is_done: false,
            retained_batches: Vec::new(),
            error: None,
            _task: task,
        }
    }

    fn poll_upload_batch(
        &mut self,
        poll_context: &mut Context,
    ) -> Poll<Option<Result<UploadBatch>>> {
        if self.is_done {
            return Poll::Ready(None);
        }
        let next = std::task::ready!(self.receiver.poll_recv(poll_context));
        let next = next.unwrap_or_else(|| {
            Some(internal_err!(
                "the task that reads the input of a GPU operator was aborted"
            ))
        });
        self.is_done = !matches!(next, Some(Ok(_)));
        Poll::Ready(next)
    }

    pub fn into_batches(mut self) -> impl futures::Stream<Item = Result<RecordBatch>> {
        let retained_batches: Vec<_> = self
            .retained_batches
            .drain(..)
            .map(Ok)
            .chain(self.error.take().map(Err))
            .collect();
        let remaining_batches =
            stream::poll_fn(move |poll_context| self.poll_upload_batch(poll_context))
                .map_ok(|upload_batch| upload_batch.host_batches);
        stream::iter(retained_batches)
            .chain(remaining_batches)
            .map_ok(|host_batches| stream::iter(host_batches.batches.into_iter().map(Ok)))
            .try_flatten()
    }
}

pub(super) struct StreamSource {
    input_partitions: Vec<InputPartition>,
    last_polled_index: usize,
    pub replay_policy: ReplayPolicy,
    retained_bytes: usize,
    /// The batches of pass-through columns, retained so that their memory reservations stay alive.
    pass_through_batches: Vec<HostBatches>,
    chunk_bytes: usize,
    /// Whether to emit the available rows without waiting for more, which may never arrive.
    is_eager: bool,
    has_failed: bool,
}

impl StreamSource {
    /// With `start_small`, the first chunk is minimal for low latency, and later chunks grow.
    pub fn start_reading(
        scan_context: &ScanContext,
        plan: &PlanRef,
        replay_policy: ReplayPolicy,
        start_small: bool,
    ) -> Self {
        let is_eager = plan.boundedness().is_unbounded() || scan_context.may_stop_early;
        let partitions = 0..plan.output_partitioning().partition_count();
        Self {
            input_partitions: partitions
                .map(|partition| {
                    InputPartition::spawn_task(plan, partition, scan_context, is_eager)
                })
                .collect(),
            last_polled_index: 0,
            replay_policy,
            retained_bytes: 0,
            pass_through_batches: Vec::new(),
            chunk_bytes: if start_small { 1 } else { MAX_CHUNK_BYTES },
            is_eager,
            has_failed: false,
        }
    }

    /// Polls the partitions round-robin for an upload batch and its partition index. If
    /// `is_non_blocking`, returns `None` instead of `Pending`.
    fn poll_upload_batch(
        &mut self,
        poll_context: &mut Context,
        is_non_blocking: bool,
    ) -> Poll<Option<(usize, Result<UploadBatch>)>> {
        for _ in 0..self.input_partitions.len() {
            self.last_polled_index = (self.last_polled_index + 1) % self.input_partitions.len();
            if let Poll::Ready(Some(upload_batch)) =
                self.input_partitions[self.last_polled_index].poll_upload_batch(poll_context)
            {
                return Poll::Ready(Some((self.last_polled_index, upload_batch)));
            }
        }
        if is_non_blocking
            || self
                .input_partitions
                .iter()
                .all(|input_partition| input_partition.is_done)
        {
            Poll::Ready(None)
        } else {
            Poll::Pending
        }
    }

    fn clear_retained_batches(&mut self) {
        self.input_partitions
            .iter_mut()
            .for_each(|input_partition| input_partition.retained_batches.clear());
        self.retained_bytes = 0;
    }

    pub fn next_chunk(
        &mut self,
        scan_context: &ScanContext,
    ) -> kernels::Result<Option<DeviceBatch>> {
        let context = &scan_context.uploader.context;
        if self.replay_policy == ReplayPolicy::CurrentChunk {
            self.clear_retained_batches();
            scan_context.pass_through.take();
        }
        let max_bytes = self.chunk_bytes.min(context.settings().memory_limit / 16);
        let (mut staged, mut byte_count, mut row_count) = (Vec::new(), 0, 0);
        while !self.has_failed
            && byte_count < max_bytes.max(1)
            && row_count < context.settings().chunk_rows.unwrap_or(usize::MAX)
        {
            let is_non_blocking = self.is_eager && row_count > 0;
            let Some((partition_index, upload_batch)) =
                scan_context.waiter.block_on(poll_fn(|poll_context| {
                    self.poll_upload_batch(poll_context, is_non_blocking)
                }))?
            else {
                break;
            };
            match upload_batch {
                Ok(UploadBatch {
                    host_batches,
                    pass_through,
                    staged: upload_result,
                }) => {
                    byte_count += host_batches.byte_count;
                    self.retain_batches(partition_index, host_batches, &pass_through);
                    scan_context
                        .pass_through
                        .borrow_mut()
                        .merge_from(&pass_through);
                    row_count += upload_result
                        .as_ref()
                        .map_or(0, |staged| staged.row_count());
                    staged.push(upload_result?);
                }
                // The preceding rows are emitted first, since a LIMIT may not request more.
                Err(error) => {
                    (
                        self.input_partitions[partition_index].error,
                        self.has_failed,
                    ) = (Some(error), true)
                }
            }
        }
        self.chunk_bytes = (8 * byte_count).clamp(self.chunk_bytes, MAX_CHUNK_BYTES);
        match staged.is_empty() {
            true if self.has_failed => {
                let mut errors = self.input_partitions.iter().flat_map(|input| &input.error);
                Err(errors.find_map(find_panic).unwrap_or(Error::Interrupted))
            }
            true => Ok(None),
            false => DeviceBatch::concat_uploads(context, &staged).map(Some),
        }
    }

    fn retain_batches(
        &mut self,
        partition_index: usize,
        host_batches: HostBatches,
        pass_through: &PassThroughColumns,
    ) {
        if self.replay_policy == ReplayPolicy::Everything
            && self.retained_bytes > MAX_RETAINED_BYTES
            && pass_through.is_empty()
        {
            self.clear_retained_batches();
            self.replay_policy = ReplayPolicy::Nothing;
        }
        if self.replay_policy != ReplayPolicy::Nothing {
            self.retained_bytes += host_batches.byte_count;
            self.input_partitions[partition_index]
                .retained_batches
                .push(host_batches);
        } else if !pass_through.is_empty() {
            self.pass_through_batches.push(host_batches);
        }
    }

    /// Takes the input's error, if it has failed.
    pub fn take_error(&mut self) -> Option<DataFusionError> {
        self.input_partitions
            .iter_mut()
            .find_map(|input_partition| input_partition.error.take())
    }

    /// Returns a replacement for `plan` that yields the retained batches and then the remaining
    /// ones, each in its original partition.
    pub fn into_replay(self, plan: &PlanRef) -> PlanRef {
        ReplayExec::create_plan(plan, self.input_partitions)
    }
}
