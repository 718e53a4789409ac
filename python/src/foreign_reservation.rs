//! Reserves memory in the pool of the `datafusion` package's session.
//!
//! The FFI has no interface to a memory pool, but it can execute that package's operators in the
//! session's task context. A `CrossJoinExec` reserves the size of each batch of its left input
//! until it is dropped. Its left input here is a sequence of slices of one buffer that is never
//! accessed, and never ends, so the join holds a reservation but uses no physical memory.

use std::sync::{Arc, LazyLock};

use datafusion::arrow::array::{RecordBatch, UInt8Array};
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::{internal_err, resources_err};
use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::execution_plan::replace_children_if_necessary;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::streaming::{PartitionStream, StreamingTableExec};
use datafusion_ffi::execution::FFI_TaskContext;
use datafusion_ffi::record_batch_stream::FFI_RecordBatchStream;
use futures::{FutureExt, StreamExt, stream};
use tokio::task::unconstrained;

use crate::PlanRef;
use crate::foreign_library::execute_foreign_plan;

const PADDING_BATCH_BYTES: usize = 1 << 24;

static PADDING_BATCH: LazyLock<RecordBatch> = LazyLock::new(|| {
    let zeros = UInt8Array::from(vec![0; PADDING_BATCH_BYTES]);
    RecordBatch::try_from_iter([("padding", Arc::new(zeros) as _)]).expect("one column is valid")
});

/// Yields batches of `byte_count` bytes in total, and then stays pending.
#[derive(Debug)]
struct PaddingStream {
    byte_count: usize,
}

impl PartitionStream for PaddingStream {
    fn schema(&self) -> &SchemaRef {
        PADDING_BATCH.schema_ref()
    }

    fn execute(&self, _: Arc<TaskContext>) -> SendableRecordBatchStream {
        let byte_count = self.byte_count;
        let batches = (0..byte_count)
            .step_by(PADDING_BATCH_BYTES)
            .map(move |start| PADDING_BATCH.slice(0, PADDING_BATCH_BYTES.min(byte_count - start)));
        let batches = stream::iter(batches.map(Ok)).chain(stream::pending());
        Box::pin(RecordBatchStreamAdapter::new(
            self.schema().clone(),
            batches,
        ))
    }
}

/// A task context of the `datafusion` package's session, which keeps its memory pool alive.
#[derive(Debug)]
pub struct ForeignTaskContext(pub FFI_TaskContext);

// SAFETY: the handle owns an `Arc<TaskContext>`, which is `Send` and `Sync`.
unsafe impl Send for ForeignTaskContext {}
// SAFETY: as above.
unsafe impl Sync for ForeignTaskContext {}

impl ForeignTaskContext {
    /// A handle that releases nothing when dropped. It must not outlive `self`.
    fn borrow_handle(&self) -> FFI_TaskContext {
        extern "C" fn skip_release(_: &mut FFI_TaskContext) {}
        FFI_TaskContext {
            release: skip_release,
            ..self.0
        }
    }
}

/// Holds `byte_count` bytes of the session's memory pool until it is dropped.
#[derive(Debug)]
pub struct ForeignReservation {
    pub byte_count: usize,
    _stream: FFI_RecordBatchStream,
}

impl ForeignReservation {
    /// Reserves `byte_count` bytes in the pool of `context`, through a copy of `cross_join`, which
    /// is a `CrossJoinExec` of the `datafusion` package.
    pub fn try_new(
        byte_count: usize,
        cross_join: &PlanRef,
        context: &ForeignTaskContext,
    ) -> Result<Self> {
        let padding = Arc::new(PaddingStream { byte_count });
        let schema = PADDING_BATCH.schema();
        let left = StreamingTableExec::try_new(schema, vec![padding], None, [], false, None)?;
        let inputs = vec![Arc::new(left) as PlanRef, cross_join.children()[1].clone()];
        let join = replace_children_if_necessary(cross_join.clone(), inputs)?;
        // The foreign library clones the handle's context, and drops the handle before it returns.
        let mut stream = execute_foreign_plan(&join, 0, context.borrow_handle())?;
        // Cooperative scheduling must not suspend the stream before its last batch.
        if let Some(Some(Err(error))) = unconstrained(stream.next()).now_or_never() {
            return resources_err!("{}", error.message());
        }
        let metric = join
            .metrics()
            .and_then(|metrics| metrics.sum_by_name("build_mem_used"));
        let reserved_bytes = metric.map_or(0, |metric| metric.as_usize());
        if reserved_bytes < byte_count {
            return internal_err!("reserved {reserved_bytes} bytes, but expected {byte_count}");
        }
        Ok(Self {
            byte_count,
            _stream: stream,
        })
    }
}
