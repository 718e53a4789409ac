//! The node that moves a stage's operators to the GPU of whichever process runs it.
//!
//! `datafusion-distributed`'s hook for rewriting a stage on its worker may not add or remove a node,
//! since metrics are returned as a list in plan order, nor move a row to another partition. A GPU
//! subplan does both, so the coordinator plans this node instead. It declares unknown partitioning,
//! and its child remains the CPU plan while a rewritten copy executes.

use std::fmt;
use std::panic::AssertUnwindSafe;
use std::sync::{Arc, OnceLock};

use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{internal_err, not_impl_err};
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::coalesce_partitions::CoalescePartitionsExec;
use datafusion::physical_plan::metrics::{ExecutionPlanMetricsSet, MetricBuilder, MetricsSet};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, ExecutionPlanProperties, Partitioning,
    PlanProperties,
};
use datafusion_proto::physical_plan::{PhysicalExtensionCodec, PhysicalProtoConverterExtension};
use futures::future::{BoxFuture, Shared};
use futures::{FutureExt, StreamExt, TryFutureExt};

use super::broadcast_buffer::buffer_broadcasts;
use super::query_end::stop_at_query_end;
use crate::exec::GpuExec;
use crate::optimizer::GpuRule;
use crate::plan_util::GPU_STAGE_EXEC_NAME;
use crate::plan_util::{PlanRef, nodes};

type PlacementFuture = Shared<BoxFuture<'static, Result<PlanRef, Arc<DataFusionError>>>>;

#[derive(Debug)]
pub(super) struct GpuStageExec {
    cpu_plan: PlanRef,
    /// Whether the next stage may rely on the order of each partition. The coordinator sets it,
    /// since a decoded plan lacks the orderings of earlier stages.
    is_ordered: bool,
    properties: Arc<PlanProperties>,
    /// Started by the first partition, and shared by all.
    placed_plan: OnceLock<PlacementFuture>,
}

impl GpuStageExec {
    pub fn create_node(cpu_plan: PlanRef, is_ordered: bool) -> PlanRef {
        let partition_count = cpu_plan.output_partitioning().partition_count();
        let mut equivalences = cpu_plan.equivalence_properties().clone();
        if !is_ordered {
            equivalences.clear_orderings();
        }
        if partition_count > 1 {
            equivalences.clear_per_partition_constants();
        }
        let properties = PlanProperties::new(
            equivalences,
            Partitioning::UnknownPartitioning(partition_count),
            cpu_plan.pipeline_behavior(),
            cpu_plan.boundedness(),
        );
        Arc::new(Self {
            cpu_plan,
            is_ordered,
            properties: Arc::new(properties),
            placed_plan: OnceLock::new(),
        })
    }

    fn try_from_inputs(inputs: &[PlanRef], is_ordered: bool) -> Result<PlanRef> {
        match inputs {
            [cpu_plan] => Ok(Self::create_node(cpu_plan.clone(), is_ordered)),
            _ => internal_err!("GpuStageExec has {} inputs, expected 1", inputs.len()),
        }
    }

    fn start_placement(&self, context: Arc<TaskContext>) -> PlacementFuture {
        let (cpu_plan, is_ordered) = (self.cpu_plan.clone(), self.is_ordered);
        let placement = async move {
            let cpu_plan = buffer_broadcasts(&cpu_plan, &context).await?;
            // `GpuRule` preserves the ordering under an unknown parent, but not under a coalesce.
            let parent = match is_ordered {
                true => Self::create_node(cpu_plan, is_ordered),
                false => Arc::new(CoalescePartitionsExec::new(cpu_plan)),
            };
            let parent = GpuRule.optimize(parent, context.session_config().options())?;
            Ok(parent.children()[0].clone())
        };
        placement.map_err(Arc::new).boxed().shared()
    }
}

impl DisplayAs for GpuStageExec {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        match format {
            DisplayFormatType::TreeRender => write!(f, "ordered={}", self.is_ordered),
            _ => write!(f, "{}: ordered={}", self.name(), self.is_ordered),
        }
    }
}

impl ExecutionPlan for GpuStageExec {
    fn name(&self) -> &str {
        GPU_STAGE_EXEC_NAME
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&PlanRef> {
        vec![&self.cpu_plan]
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(self: Arc<Self>, children: Vec<PlanRef>) -> Result<PlanRef> {
        Self::try_from_inputs(&children, self.is_ordered)
    }

    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let placed_plan = self
            .placed_plan
            .get_or_init(|| self.start_placement(context.clone()));
        let stage_context = context.clone();
        let batches = (placed_plan.clone().map_err(DataFusionError::Shared))
            .and_then(async move |placed_plan| placed_plan.execute(partition, stage_context))
            .try_flatten_stream();
        // `datafusion-distributed` would report a panic as the end of the stream.
        let batches = AssertUnwindSafe(batches)
            .catch_unwind()
            .map(|batch| batch.unwrap_or_else(|_| internal_err!("GpuStageExec panicked")));
        Ok(Box::pin(RecordBatchStreamAdapter::new(
            self.schema(),
            stop_at_query_end(batches.boxed(), context.session_config()),
        )))
    }

    /// The count of each GPU operator by name, and the metrics of their GPU subplans.
    fn metrics(&self) -> Option<MetricsSet> {
        let placed_plan = self.placed_plan.get()?.peek()?.as_ref().ok()?;
        let metrics = ExecutionPlanMetricsSet::new();
        for operator in nodes(placed_plan).filter(|node| node.is::<GpuExec>()) {
            let name = operator.name().to_owned();
            MetricBuilder::new(&metrics).global_counter(name).add(1);
            // `output_rows` is omitted, since its sum over several GPU subplans is meaningless.
            let operator_metrics = operator.metrics().into_iter().flatten();
            operator_metrics
                .filter(|metric| metric.value().name() != "output_rows")
                .for_each(|metric| metrics.register(metric));
        }
        Some(metrics.clone_inner())
    }
}

#[derive(Debug)]
pub(super) struct StageCodec;

impl PhysicalExtensionCodec for StageCodec {
    fn try_decode(
        &self,
        bytes: &[u8],
        inputs: &[PlanRef],
        _: &TaskContext,
        _: &dyn PhysicalProtoConverterExtension,
    ) -> Result<PlanRef> {
        match bytes {
            [is_ordered @ (0 | 1)] => GpuStageExec::try_from_inputs(inputs, *is_ordered == 1),
            _ => internal_err!("the coordinator runs another version of datafusion-cuda"),
        }
    }

    fn try_encode(
        &self,
        node: PlanRef,
        bytes: &mut Vec<u8>,
        _: &dyn PhysicalProtoConverterExtension,
    ) -> Result<()> {
        let Some(stage) = node.downcast_ref::<GpuStageExec>() else {
            return not_impl_err!("{} cannot be sent to a worker", node.name());
        };
        bytes.push(stage.is_ordered.into());
        Ok(())
    }
}
