//! The session that divides queries into stages.

use std::sync::Arc;

use async_trait::async_trait;
use datafusion::catalog::Session;
use datafusion::common::display::{PlanType, StringifiedPlan};
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{config_err, plan_datafusion_err};
use datafusion::error::Result;
use datafusion::execution::context::QueryPlanner;
use datafusion::execution::{SessionState, SessionStateBuilder};
use datafusion::logical_expr::{Explain, LogicalPlan};
use datafusion::physical_plan::ExecutionPlanProperties;
use datafusion::physical_plan::execution_plan::replace_children_if_necessary;
use datafusion::physical_plan::explain::ExplainExec;
use datafusion::prelude::SessionContext;
use datafusion_distributed::{
    DistributedConfig, DistributedExec, DistributedExt, NetworkBoundaryExt, NetworkCoalesceExec,
    RouteTasksEvent, RouteTasksEventResponse, RouteTasksHandler, SessionStateBuilderExt,
    WorkerResolver, display_plan_ascii,
};
use url::Url;

use super::connection::ConnectionPool;
use super::file_splitting::{limit_scan_tasks, split_scan};
use super::nullability::NullabilityPlanner;
use super::options::ConnectionOptions;
use super::probe::{ProbeCodec, probe_workers};
use super::splitting::{check_splitting, limit_stage_tasks, rewrite_subqueries_as_joins};
use super::stage::{GpuStageExec, StageCodec};
use super::stage_check::check_stages;
use crate::plan_util::{PlanRef, UnsupportedReason, nodes};
use crate::report::{changes_rows_when_planned, create_cpu_session_state};
use crate::session::{GpuExt, rebuild_session};

/// Makes a session the coordinator of a cluster.
pub trait ClusterExt: Sized {
    /// As [`GpuExt::with_gpu`], and queries that read enough files are distributed over `workers`, each
    /// an address such as `http://127.0.0.1:50051`. All must see the files under the same paths,
    /// and have the token of the default [`ConnectionOptions`].
    ///
    /// On a builder, call this last.
    #[must_use]
    fn with_gpu_workers(self, workers: Vec<Url>) -> Self {
        self.with_gpu_workers_and_options(workers, ConnectionOptions::default())
    }

    /// As [`with_gpu_workers`](Self::with_gpu_workers), with a token or TLS set by the caller.
    #[must_use]
    fn with_gpu_workers_and_options(self, workers: Vec<Url>, options: ConnectionOptions) -> Self;
}

impl ClusterExt for SessionStateBuilder {
    fn with_gpu_workers_and_options(self, workers: Vec<Url>, options: ConnectionOptions) -> Self {
        let connections = ConnectionPool::new(options);
        let mut builder = self.with_gpu();
        let local_planner = builder
            .query_planner()
            .clone()
            .expect("with_gpu sets a query planner");
        let optimizer_options = builder
            .config()
            .get_or_insert_default()
            .options()
            .optimizer
            .clone();
        let mut builder = builder
            .with_query_planner(Arc::new(NullabilityPlanner(local_planner.clone())))
            .with_distributed_worker_resolver(WorkerUrls(workers.clone()))
            .with_distributed_route_tasks_handler(WorkerUrls(workers.clone()))
            .with_distributed_desired_task_count_handler(limit_stage_tasks)
            .with_distributed_desired_task_count_handler(limit_scan_tasks)
            .with_distributed_scale_up_leaf_node_handler(split_scan)
            .with_distributed_channel_resolver(connections.clone())
            .with_distributed_user_codec(StageCodec)
            .with_distributed_user_codec(ProbeCodec)
            .with_distributed_planner();
        // `with_distributed_planner` turns all scalar subqueries into joins, which can change results.
        builder
            .config()
            .get_or_insert_default()
            .options_mut()
            .optimizer = optimizer_options;
        let stage_planner = builder
            .query_planner()
            .take()
            .expect("with_distributed_planner sets a query planner");
        builder.with_query_planner(Arc::new(ClusterPlanner {
            local_planner,
            stage_planner,
            workers,
            connections,
        }))
    }
}

impl ClusterExt for SessionContext {
    fn with_gpu_workers_and_options(self, workers: Vec<Url>, options: ConnectionOptions) -> Self {
        rebuild_session(self, |builder| {
            builder.with_gpu_workers_and_options(workers, options)
        })
    }
}

struct WorkerUrls(Vec<Url>);

impl WorkerResolver for WorkerUrls {
    fn get_urls(&self) -> Result<Vec<Url>> {
        Ok(self.0.clone())
    }
}

impl RouteTasksHandler for WorkerUrls {
    /// Routes task N to worker N, not at random, so that it finds its columns resident.
    fn handle(&self, event: RouteTasksEvent) -> Option<Result<RouteTasksEventResponse>> {
        let urls = self.0.iter().cycle().take(event.task_count).cloned();
        Some(Ok(RouteTasksEventResponse::new(urls.collect())))
    }
}

#[derive(Debug)]
struct ClusterPlanner {
    /// Plans as if there were no workers.
    local_planner: Arc<dyn QueryPlanner + Send + Sync>,
    /// Divides the plan of `local_planner` into stages.
    stage_planner: Arc<dyn QueryPlanner + Send + Sync>,
    workers: Vec<Url>,
    connections: ConnectionPool,
}

impl ClusterPlanner {
    /// `None` if the query is too small for more than one worker.
    async fn plan_stages(
        &self,
        plan: &LogicalPlan,
        state: &SessionState,
    ) -> Result<Option<PlanRef>, UnsupportedReason> {
        if changes_rows_when_planned(plan)? {
            return Ok(None);
        }
        let (plan, cpu_state) = (
            rewrite_subqueries_as_joins(plan, state)?,
            create_cpu_session_state(state),
        );
        let staged_plan = self
            .stage_planner
            .create_physical_plan(&plan, &cpu_state)
            .await?;
        if !nodes(&staged_plan).any(|node| node.is::<DistributedExec>()) {
            return Ok(None);
        }
        check_splitting(&staged_plan)?;
        let stages = check_stages(&staged_plan, state)?;
        if !stages.is_empty() {
            probe_workers(
                &staged_plan,
                stages,
                &self.workers,
                &self.connections,
                &state.task_ctx(),
            )
            .await?;
        }
        Ok(Some(staged_plan.transform_up(insert_gpu_stage)?.data))
    }
}

#[async_trait]
impl QueryPlanner for ClusterPlanner {
    async fn create_physical_plan(
        &self,
        plan: &LogicalPlan,
        session: &dyn Session,
    ) -> Result<PlanRef> {
        let state = session.as_any().downcast_ref::<SessionState>();
        let state = state.ok_or_else(|| {
            plan_datafusion_err!("GPU workers require the session to be a SessionState")
        })?;
        if DistributedConfig::from_session_config(state.config())?.dynamic_task_count {
            return config_err!("GPU workers do not support distributed.dynamic_task_count");
        }
        // DataFusion plans the input of EXPLAIN without this planner, and would show no stages.
        let query = match plan {
            LogicalPlan::Explain(explain) => &explain.plan,
            _ => plan,
        };
        match (self.plan_stages(query, state).await, plan) {
            (Ok(Some(stages)), LogicalPlan::Explain(explain)) => {
                Ok(create_explain_plan(explain, &stages))
            }
            (Ok(Some(stages)), _) => Ok(stages),
            (result, _) => {
                // An invalid query returns its planning error here, without the warning.
                let local_planner = self
                    .local_planner
                    .create_physical_plan(plan, session)
                    .await?;
                if let Err(UnsupportedReason(reason)) = result {
                    log::warn!("a query runs without the workers: {reason}");
                }
                Ok(local_planner)
            }
        }
    }
}

fn create_explain_plan(explain: &Explain, stages: &PlanRef) -> PlanRef {
    let formatted_plan = display_plan_ascii(stages.as_ref(), false);
    Arc::new(ExplainExec::new(
        explain.schema.inner().clone(),
        vec![StringifiedPlan::new(
            PlanType::FinalPhysicalPlan,
            formatted_plan,
        )],
        explain.verbose,
    ))
}

/// If `node` reads a stage, inserts a [`GpuStageExec`] above that stage's operators.
fn insert_gpu_stage(node: PlanRef) -> Result<Transformed<PlanRef>> {
    let wrap_input = |parent: &PlanRef, is_ordered| {
        let stage = GpuStageExec::create_node(parent.children()[0].clone(), is_ordered);
        replace_children_if_necessary(parent.clone(), vec![stage])
    };
    if node.is::<DistributedExec>() || node.is::<NetworkCoalesceExec>() {
        wrap_input(&node, true).map(Transformed::yes)
    } else if node.is_network_boundary() {
        // DataFusion's repartition or broadcast stays at the root. It assigns the rows to consumers,
        // each of which may request only some of the partitions.
        let head = wrap_input(node.children()[0], node.output_ordering().is_some())?;
        replace_children_if_necessary(node, vec![head]).map(Transformed::yes)
    } else {
        Ok(Transformed::no(node))
    }
}
