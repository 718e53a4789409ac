//! The proxy nodes through which the foreign library executes a plan of this library.

use std::fmt;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::common::exec_err;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_plan::metrics::MetricsSet;
use datafusion::physical_plan::stream::RecordBatchReceiverStream;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties, displayable,
};
use futures::{FutureExt, TryStreamExt};
use tokio::sync::mpsc::Sender;

use crate::PlanRef;
use crate::rule::PlanningMode;
use crate::runtime::get_runtime;
use crate::table_copy::TableCopier;

/// Every query imports each batch of a table, so a stored table has few, large batches.
const STORED_BATCH_ROWS: usize = 1 << 20;
const STORED_BATCH_BYTES: usize = 1 << 28;

/// A proxy for a node of this library. It executes the node on this library's threads, so that the
/// foreign library's threads can still handle Ctrl-C.
#[derive(Debug, Clone)]
pub struct ProxyExec {
    node: PlanRef,
    /// The foreign library displays only the name and the metrics of a foreign node.
    name: String,
    children: Vec<PlanRef>,
    /// Replaces the foreign library's task context, which has no typed extension options and no
    /// runtime.
    context: Arc<TaskContext>,
    planning_mode: PlanningMode,
}

impl ProxyExec {
    /// Wraps `node` and each of its descendants in a proxy that executes in `context`.
    pub fn wrap_plan(
        node: &PlanRef,
        context: &Arc<TaskContext>,
        planning_mode: PlanningMode,
    ) -> PlanRef {
        let name = match planning_mode {
            PlanningMode::Explain => displayable(&**node)
                .one_line()
                .to_string()
                .trim_end()
                .into(),
            _ => node.name().into(),
        };
        let children = node.children().into_iter();
        Arc::new(Self {
            node: node.clone(),
            name,
            children: children
                .map(|child| Self::wrap_plan(child, context, planning_mode))
                .collect(),
            context: context.clone(),
            planning_mode,
        })
    }

    async fn execute_partition(
        self,
        partition: usize,
        output: Sender<Result<RecordBatch>>,
    ) -> Result<()> {
        let mut batches = self.node.execute(partition, self.context)?;
        let (mut pending_batches, mut row_count, mut byte_count) = (Vec::new(), 0, 0);
        loop {
            let batch = batches.try_next().await?;
            let is_last = batch.is_none();
            if let Some(batch) = batch {
                (row_count, byte_count) = (
                    row_count + batch.num_rows(),
                    byte_count + batch.get_array_memory_size(),
                );
                pending_batches.push(batch);
            }
            if self.planning_mode == PlanningMode::Store {
                if !is_last && row_count < STORED_BATCH_ROWS && byte_count < STORED_BATCH_BYTES {
                    continue;
                }
                // A batch may share its memory with an unregistered table or a UDF's result.
                pending_batches = TableCopier::default().copy_batches(&pending_batches, 1)?;
            }
            for batch in pending_batches.drain(..) {
                if output.send(Ok(batch)).await.is_err() {
                    return Ok(());
                }
            }
            if is_last {
                return Ok(());
            }
            (row_count, byte_count) = (0, 0);
        }
    }
}

impl DisplayAs for ProxyExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl ExecutionPlan for ProxyExec {
    fn name(&self) -> &str {
        &self.name
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        self.node.properties()
    }

    fn children(&self) -> Vec<&PlanRef> {
        self.children.iter().collect()
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    /// The children are only displayed. The foreign library replaces them when it optimizes a plan
    /// over a view.
    fn with_new_children(self: Arc<Self>, _: Vec<PlanRef>) -> Result<PlanRef> {
        Ok(self)
    }

    fn metrics(&self) -> Option<MetricsSet> {
        self.node.metrics()
    }

    fn execute(&self, partition: usize, _: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let mut stream = RecordBatchReceiverStream::builder(self.schema(), 2);
        // A panic that unwinds across the FFI boundary aborts the process.
        let task =
            AssertUnwindSafe(self.clone().execute_partition(partition, stream.tx())).catch_unwind();
        let task = task.map(move |result| {
            result.unwrap_or_else(|_| {
                exec_err!("executing partition {partition} of the plan panicked")
            })
        });
        stream.spawn_on(task, get_runtime()?.handle());
        Ok(stream.build())
    }
}
