//! Monitors each statement from planning to its last row, to show progress and to stop at Ctrl-C.
//!
//! `datafusion-cli` runs and prints a statement in one call, so its plan is the only hook.

use std::fmt;
use std::io::{IsTerminal, stderr};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use async_trait::async_trait;
use datafusion::catalog::Session;
use datafusion::common::exec_err;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::error::Result;
use datafusion::execution::context::QueryPlanner;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::logical_expr::LogicalPlan;
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, ExecutionPlanProperties, PlanProperties,
};
use datafusion::prelude::SessionContext;
use futures::{FutureExt, StreamExt, future, stream};
use tokio::signal::ctrl_c;
use tokio::sync::Mutex;

use crate::arguments::Arguments;
use crate::progress::Progress;

type PlanRef = Arc<dyn ExecutionPlan>;

/// Wraps the query planner of `context`, if the shell is interactive or shows progress.
pub fn monitor_statements(context: SessionContext, arguments: &Arguments) -> SessionContext {
    let monitor = StatementMonitor {
        planner: Arc::clone(context.state().query_planner()),
        shows_progress: !arguments.quiet && stderr().is_terminal(),
        is_interactive: arguments.is_interactive(),
        planning_lock: Mutex::default(),
    };
    if !monitor.shows_progress && !monitor.is_interactive {
        return context;
    }
    let state = context.into_state_builder();
    state.with_query_planner(Arc::new(monitor)).build().into()
}

#[derive(Debug)]
struct StatementMonitor {
    planner: Arc<dyn QueryPlanner + Send + Sync>,
    shows_progress: bool,
    /// Otherwise Ctrl-C terminates the process.
    is_interactive: bool,
    /// Held while a statement is planned. `gpu_explain` plans another inside it.
    planning_lock: Mutex<()>,
}

#[async_trait]
impl QueryPlanner for StatementMonitor {
    async fn create_physical_plan(
        &self,
        plan: &LogicalPlan,
        session: &dyn Session,
    ) -> Result<PlanRef> {
        let planning = self.planner.create_physical_plan(plan, session);
        let Ok(_guard) = self.planning_lock.try_lock() else {
            return planning.await;
        };
        let progress = Progress::spawn_ticker(self.shows_progress);
        let input = planning.await.inspect_err(|_| progress.clear_bar())?;
        // An unbounded result is printed incrementally.
        if input.boundedness().is_unbounded() {
            progress.clear_bar();
        }
        progress.set_plan(&input);
        let statement = StatementState {
            progress,
            open_partition_count: input.output_partitioning().partition_count().into(),
        };
        Ok(Arc::new(MonitorExec {
            input,
            statement: Arc::new(statement),
            stops_at_ctrl_c: self.is_interactive,
        }))
    }
}

struct StatementState {
    progress: Progress,
    open_partition_count: AtomicUsize,
}

/// Forwards its input's batches. It is above any `ExplainExec`, so `EXPLAIN` does not show it.
struct MonitorExec {
    input: PlanRef,
    statement: Arc<StatementState>,
    /// `datafusion-cli` cancels a typed statement, but not one from `\i`.
    stops_at_ctrl_c: bool,
}

impl fmt::Debug for MonitorExec {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_tuple(self.name()).field(&self.input).finish()
    }
}

impl DisplayAs for MonitorExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl ExecutionPlan for MonitorExec {
    fn name(&self) -> &str {
        "MonitorExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        self.input.properties()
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

    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let batches = self.input.execute(partition, context);
        let batches = batches.inspect_err(|_| self.statement.progress.clear_bar())?;
        let interrupt = match self.stops_at_ctrl_c {
            true => ctrl_c().boxed(),
            false => future::pending().boxed(),
        };
        let initial_state = Some((batches.take_until(interrupt), Arc::clone(&self.statement)));
        let batches = stream::unfold(initial_state, async |state| {
            let (mut batches, statement) = state?;
            match batches.next().await {
                Some(Ok(batch)) => Some((Ok(batch), Some((batches, statement)))),
                Some(Err(error)) => {
                    statement.progress.clear_bar();
                    Some((Err(error), None))
                }
                None if batches.take_result().is_some() => {
                    statement.progress.stop_drawing();
                    Some((exec_err!("the statement was cancelled"), None))
                }
                None => {
                    if statement.open_partition_count.fetch_sub(1, Relaxed) == 1 {
                        statement.progress.clear_bar();
                    }
                    None
                }
            }
        });
        Ok(Box::pin(RecordBatchStreamAdapter::new(
            self.schema(),
            batches.fuse(),
        )))
    }
}
