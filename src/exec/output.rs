//! Distributes the rows of a GPU subplan to its output partitions.
//!
//! All partitions receive from one queue, so none can starve while another is full, and any one of
//! them can drain it. Each converts what it receives to Arrow, which parallelizes the conversion.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use async_channel::Receiver;
use datafusion::arrow::array::RecordBatch;
use datafusion::common::internal_err;
use datafusion::common::runtime::SpawnedTask;
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::coop::make_cooperative;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use futures::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use tokio_util::sync::DropGuard;

use super::driver;
use super::gpu_exec::OperatorDefinition;
use super::result_batch::ResultBatch;
use crate::runtime::get_core_count;
use crate::source::split_batch;

pub(super) enum DriverOutput {
    Batch(RecordBatch),
    Unconverted(ResultBatch),
    Error(DataFusionError),
}

impl DriverOutput {
    async fn into_batches(self) -> Result<Vec<RecordBatch>> {
        match self {
            Self::Batch(batch) => Ok(vec![batch]),
            Self::Unconverted(batch) => {
                let converted = SpawnedTask::spawn_blocking(|| batch.into_record_batches()).await;
                converted.map_err(|error| DataFusionError::ExecutionJoin(Box::new(error)))?
            }
            Self::Error(error) => Err(error),
        }
    }
}

/// A running driver. It is cancelled when the last stream that reads from it is dropped.
pub(super) struct DriverHandle {
    pub receiver: Receiver<DriverOutput>,
    pub _cancel_on_drop: DropGuard,
}

/// One execution of a subplan, shared by its partitions.
struct Execution {
    task_context: Arc<TaskContext>,
    is_reexecution: bool,
    /// Set when the first partition is polled.
    driver_handle: Mutex<Option<Weak<DriverHandle>>>,
}

impl Execution {
    /// Returns `None` if every partition that had started has stopped reading. The unread rows
    /// are attributed to them, since any row may be in any partition.
    fn get_or_start_driver(&self, subplan: &Arc<OperatorDefinition>) -> Option<Arc<DriverHandle>> {
        let mut driver_handle = self.driver_handle.lock();
        if let Some(driver_handle) = &*driver_handle {
            return driver_handle.upgrade();
        }
        let new_handle = Arc::new(driver::start_driver(
            subplan.clone(),
            self.task_context.clone(),
            self.is_reexecution,
        ));
        *driver_handle = Some(Arc::downgrade(&new_handle));
        Some(new_handle)
    }

    fn is_finished(&self) -> bool {
        self.driver_handle
            .lock()
            .as_ref()
            .is_some_and(|driver_handle| driver_handle.strong_count() == 0)
    }
}

#[derive(Default)]
struct TrackerState {
    /// The executions for which some partitions have not been requested yet, with those partitions.
    pending_executions: Vec<(Arc<Execution>, Vec<usize>)>,
    has_executed: bool,
}

/// Assigns each call of `execute` to an execution. Requesting a partition again starts a new one.
#[derive(Default)]
pub(super) struct ExecutionTracker(Mutex<TrackerState>);

impl ExecutionTracker {
    fn assign_execution(
        &self,
        partition: usize,
        partition_count: usize,
        task_context: Arc<TaskContext>,
    ) -> Arc<Execution> {
        let state = &mut *self.0.lock();
        let candidate_indices = (0..state.pending_executions.len())
            .filter(|index| state.pending_executions[*index].1.contains(&partition));
        let index = candidate_indices
            .min_by_key(|index| {
                !Arc::ptr_eq(
                    &state.pending_executions[*index].0.task_context,
                    &task_context,
                )
            })
            .unwrap_or_else(|| {
                state
                    .pending_executions
                    .retain(|(execution, _)| !execution.is_finished());
                let is_reexecution = std::mem::replace(&mut state.has_executed, true);
                state.pending_executions.push((
                    Arc::new(Execution {
                        task_context,
                        is_reexecution,
                        driver_handle: Mutex::default(),
                    }),
                    (0..partition_count).collect(),
                ));
                state.pending_executions.len() - 1
            });
        let execution = state.pending_executions[index].0.clone();
        state.pending_executions[index]
            .1
            .retain(|pending_partition| *pending_partition != partition);
        state
            .pending_executions
            .retain(|(_, pending_partitions)| !pending_partitions.is_empty());
        execution
    }

    pub fn execute_partition(
        &self,
        subplan: &Arc<OperatorDefinition>,
        partition: usize,
        task_context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let partition_count = subplan.properties.partitioning.partition_count();
        if partition >= partition_count {
            return internal_err!(
                "{} has {partition_count} partitions, but partition {partition} was requested",
                subplan.operator.name
            );
        }
        let batch_size = task_context.session_config().batch_size();
        let (execution, subplan) = (
            self.assign_execution(partition, partition_count, task_context),
            subplan.clone(),
        );
        let (schema, output_row_count) = (
            subplan.cpu_plan.schema(),
            subplan.metrics.output_row_count.clone(),
        );

        let receive_output = |driver_handle: Option<Arc<DriverHandle>>| async move {
            Some((
                driver_handle.as_ref()?.receiver.recv().await.ok()?,
                driver_handle,
            ))
        };
        let outputs = stream::once(async move {
            stream::unfold(execution.get_or_start_driver(&subplan), receive_output)
        })
        .flatten();
        let conversions = outputs
            .map(DriverOutput::into_batches)
            .buffered((get_core_count() / partition_count).clamp(1, 8));
        let batches = conversions.map_ok(move |batches| {
            output_row_count.fetch_add(batches.iter().map(RecordBatch::num_rows).sum(), Relaxed);
            stream::iter(
                batches
                    .into_iter()
                    .flat_map(move |batch| split_batch(batch, batch_size))
                    .map(Ok),
            )
        });
        Ok(make_cooperative(Box::pin(RecordBatchStreamAdapter::new(
            schema,
            batches.try_flatten(),
        ))))
    }
}
