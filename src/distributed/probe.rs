//! Checks, while a query is planned, that the workers have the functions, codecs and object
//! stores that its stages need.

use std::fmt;
use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::Schema;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{exec_err, not_impl_err};
use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::object_store::ObjectStoreExt;
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_plan::empty::EmptyExec;
use datafusion::physical_plan::metrics::ExecutionPlanMetricsSet;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties};
use datafusion_distributed::{
    ExecuteTaskRequest, MaybeEncoded, NetworkBoundaryExt, ProducerHead, SetPlanRequest, TaskKey,
};
use datafusion_proto::physical_plan::{PhysicalExtensionCodec, PhysicalProtoConverterExtension};
use futures::channel::mpsc;
use futures::future::try_join_all;
use futures::{StreamExt, TryStreamExt, stream};
use tonic::codegen::http::HeaderMap;
use url::Url;

use super::connection::{ConnectionPool, get_transport_status};
use super::settings;
use crate::plan_util;
use crate::plan_util::{PlanRef, UnsupportedReason, nodes, unsupported};

/// Fails unless every worker can decode `stages`, which are taken from `plan`, and find their files.
///
/// A worker that is unreachable or fails authentication passes, so that running the query reports it.
pub(super) async fn probe_workers(
    plan: &PlanRef,
    stages: Vec<PlanRef>,
    urls: &[Url],
    connections: &ConnectionPool,
    context: &Arc<TaskContext>,
) -> Result<(), UnsupportedReason> {
    let Some(boundary) = nodes(plan).find_map(|node| node.as_network_boundary()) else {
        return Ok(());
    };
    let query_id = boundary.input_stage().query_id();
    let probe = ProbeExec::create_node(stages);
    let probes = urls.iter().enumerate().map(|(task_number, url)| {
        let request = SetPlanRequest {
            // `datafusion-distributed` numbers stages from 1.
            task_key: TaskKey {
                query_id,
                stage_id: 0,
                task_number,
            },
            task_count: urls.len(),
            plan: MaybeEncoded::Decoded(probe.clone()),
            work_unit_feed_declarations: Vec::new(),
            target_worker_url: url.clone(),
            query_start_time_ns: 0,
        };
        async move {
            match run_probe(request, connections, context).await {
                Err(error) if get_transport_status(&error).is_none() => {
                    unsupported!("the worker at {url} cannot run a stage: {error}")
                }
                _ => Ok(()),
            }
        }
    });
    try_join_all(probes).await.map(drop)
}

async fn run_probe(
    request: SetPlanRequest,
    connections: &ConnectionPool,
    context: &Arc<TaskContext>,
) -> Result<()> {
    // Running the query reports a failed handshake or an invalid address too.
    let Ok(mut client) = connections.create_client(&request.target_worker_url).await else {
        return Ok(());
    };
    let (mut headers, metrics) = (HeaderMap::new(), ExecutionPlanMetricsSet::new());
    settings::insert_settings_header(context.session_config().options(), &mut headers)?;
    let execute_request = ExecuteTaskRequest {
        task_key: request.task_key,
        target_partition_start: 0,
        target_partition_end: 1,
        producer_head: ProducerHead::None,
    };
    // The worker keeps the task until the sender is dropped.
    let (_sender, messages) = mpsc::unbounded();
    let set_plan =
        client.coordinator_channel(headers, request, messages.boxed(), metrics.clone(), context);
    let _replies = set_plan.await?;
    for mut partition in client
        .execute_task(HeaderMap::new(), execute_request, metrics, context)
        .await?
    {
        while partition.try_next().await?.is_some() {}
    }
    Ok(())
}

/// Has stages as its inputs only so that they are decoded. It executes none, and returns no rows.
#[derive(Debug)]
struct ProbeExec {
    stages: Vec<PlanRef>,
    properties: Arc<PlanProperties>,
}

impl ProbeExec {
    fn create_node(stages: Vec<PlanRef>) -> PlanRef {
        let properties = EmptyExec::new(Arc::new(Schema::empty()))
            .properties()
            .clone();
        Arc::new(Self { stages, properties })
    }
}

/// Checks that the first file of each scan in `stages` is readable and has the planned size.
async fn check_files(stages: Vec<PlanRef>, context: Arc<TaskContext>) -> Result<()> {
    let mut first_files = Vec::new();
    for config in stages
        .iter()
        .flat_map(nodes)
        .filter_map(plan_util::get_file_scan_config)
    {
        let store = context
            .runtime_env()
            .object_store(&config.object_store_url)?;
        let file = config
            .file_groups
            .iter()
            .find_map(|group| group.iter().next());
        first_files.extend(file.map(|file| (store, file.object_meta.clone())));
    }
    for (store, expected) in first_files {
        let (path, expected_size) = (expected.location, expected.size);
        let actual_size = store.head(&path).await?.size;
        if actual_size != expected_size {
            return exec_err!("{path} has {actual_size} bytes, expected {expected_size}");
        }
    }
    Ok(())
}

impl DisplayAs for ProbeExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl ExecutionPlan for ProbeExec {
    fn name(&self) -> &str {
        "ProbeExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&PlanRef> {
        self.stages.iter().collect()
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(self: Arc<Self>, children: Vec<PlanRef>) -> Result<PlanRef> {
        Ok(Self::create_node(children))
    }

    fn execute(&self, _: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let result = stream::once(check_files(self.stages.clone(), context));
        let batches = result.try_filter_map(|()| std::future::ready(Ok(None::<RecordBatch>)));
        Ok(Box::pin(RecordBatchStreamAdapter::new(
            self.schema(),
            batches,
        )))
    }
}

#[derive(Debug)]
pub(super) struct ProbeCodec;

impl PhysicalExtensionCodec for ProbeCodec {
    fn try_decode(
        &self,
        _: &[u8],
        inputs: &[PlanRef],
        _: &TaskContext,
        _: &dyn PhysicalProtoConverterExtension,
    ) -> Result<PlanRef> {
        Ok(ProbeExec::create_node(inputs.to_vec()))
    }

    fn try_encode(
        &self,
        node: PlanRef,
        _: &mut Vec<u8>,
        _: &dyn PhysicalProtoConverterExtension,
    ) -> Result<()> {
        if !node.is::<ProbeExec>() {
            return not_impl_err!("{} cannot be sent to a worker", node.name());
        }
        Ok(())
    }
}
