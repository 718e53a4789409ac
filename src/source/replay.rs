//! Replays the remaining batches of a stream source to DataFusion's operators.

use std::fmt;
use std::sync::Arc;

use datafusion::common::internal_datafusion_err;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties};
use parking_lot::Mutex;

use super::stream_source::InputPartition;
use crate::plan_util::PlanRef;

pub(super) struct ReplayExec {
    properties: Arc<PlanProperties>,
    input_partitions: Mutex<Vec<Option<InputPartition>>>,
}

impl ReplayExec {
    pub fn create_plan(plan: &PlanRef, input_partitions: Vec<InputPartition>) -> PlanRef {
        Arc::new(Self {
            properties: plan.properties().clone(),
            input_partitions: Mutex::new(input_partitions.into_iter().map(Some).collect()),
        })
    }
}

impl fmt::Debug for ReplayExec {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl DisplayAs for ReplayExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl ExecutionPlan for ReplayExec {
    fn name(&self) -> &str {
        "ReplayExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&PlanRef> {
        Vec::new()
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(self: Arc<Self>, _: Vec<PlanRef>) -> Result<PlanRef> {
        Ok(self)
    }

    fn execute(&self, partition: usize, _: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let input_partition = self
            .input_partitions
            .lock()
            .get_mut(partition)
            .and_then(Option::take);
        let input_partition = input_partition.ok_or_else(|| {
            internal_datafusion_err!("partition {partition} cannot be replayed twice")
        })?;
        Ok(Box::pin(RecordBatchStreamAdapter::new(
            self.schema(),
            input_partition.into_batches(),
        )))
    }
}
