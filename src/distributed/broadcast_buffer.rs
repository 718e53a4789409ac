//! Buffers the broadcast inputs of a stage, which their joins would collect in any case.
//!
//! A network stream is not replayable, so `auto` would keep its join on the CPU, along with the scan
//! on the probe side. Buffered rows have a known row count, and are replayable.

use std::sync::Arc;

use datafusion::datasource::memory::MemorySourceConfig;
use datafusion::error::Result;
use datafusion::execution::TaskContext;
use datafusion::execution::memory_pool::MemoryConsumer;
use datafusion::physical_plan::execute_stream_partitioned;
use datafusion::physical_plan::execution_plan::replace_children_if_necessary;
use datafusion::physical_plan::spill::get_record_batch_memory_size;
use datafusion_distributed::NetworkBroadcastExec;
use futures::future::{BoxFuture, try_join_all};
use futures::{FutureExt, TryStreamExt};

use crate::plan_util::ReceivedExec;
use crate::plan_util::is_isolating_union;
use crate::plan_util::{PlanRef, nodes};

/// Returns `plan` with each broadcast input replaced by a scan of its buffered rows.
pub(super) fn buffer_broadcasts<'a>(
    plan: &'a PlanRef,
    context: &'a Arc<TaskContext>,
) -> BoxFuture<'a, Result<PlanRef>> {
    async move {
        if plan.is::<NetworkBroadcastExec>() {
            return receive_broadcast(plan, context).await;
        }
        // An isolating union executes its inputs under task numbers that are private to it.
        if is_isolating_union(plan) || !nodes(plan).any(|node| node.is::<NetworkBroadcastExec>()) {
            return Ok(plan.clone());
        }
        let children = plan.children().into_iter();
        let children = children.map(|child| buffer_broadcasts(child, context));
        replace_children_if_necessary(plan.clone(), try_join_all(children).await?)
    }
    .boxed()
}

async fn receive_broadcast(input: &PlanRef, context: &Arc<TaskContext>) -> Result<PlanRef> {
    let reservation = MemoryConsumer::new("GpuBroadcast").register(context.memory_pool());
    let reserve_batch = |batch| {
        let reserved = reservation.try_grow(get_record_batch_memory_size(&batch));
        std::future::ready(reserved.map(|()| batch))
    };
    let partitions = execute_stream_partitioned(input.clone(), context.clone())?.into_iter();
    let partitions = partitions.map(|batches| batches.and_then(reserve_batch).try_collect());
    let partitions: Vec<Vec<_>> = try_join_all(partitions).await?;
    let scan = MemorySourceConfig::try_new_exec(&partitions, input.schema(), None)?;
    Ok(Arc::new(ReceivedExec::new(scan, reservation)))
}
