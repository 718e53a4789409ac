//! Times a subplan, from the start of its first partition to the end of its last.

use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{Statistics, internal_err};
use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    ChildStats, DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties, StatisticsArgs,
};
use futures::TryStreamExt;
use parking_lot::Mutex;

use super::PlanRef;

/// Receives the elapsed time, the timed plan and its context.
type CompletionCallback = Arc<dyn Fn(Duration, &PlanRef, &Arc<TaskContext>) + Send + Sync>;

/// Forwards its input, and shows in `EXPLAIN` where `gpu.mode = 'auto'` has placed it.
pub(crate) struct StopwatchExec {
    input: PlanRef,
    placement_description: String,
    on_completion: CompletionCallback,
    execution: Mutex<Weak<TimedExecution>>,
}

/// Shared by the open streams of one execution. Dropping the last calls `on_completion`, unless a
/// stream has failed.
struct TimedExecution {
    start_time: Instant,
    has_failed: AtomicBool,
    input: PlanRef,
    context: Arc<TaskContext>,
    on_completion: CompletionCallback,
}

impl Drop for TimedExecution {
    fn drop(&mut self) {
        if !self.has_failed.load(Relaxed) {
            (self.on_completion)(self.start_time.elapsed(), &self.input, &self.context);
        }
    }
}

impl StopwatchExec {
    pub(crate) fn wrap_plan(
        input: PlanRef,
        placement_description: String,
        on_completion: impl Fn(Duration, &PlanRef, &Arc<TaskContext>) + Send + Sync + 'static,
    ) -> PlanRef {
        Arc::new(Self {
            input,
            placement_description,
            on_completion: Arc::new(on_completion),
            execution: Mutex::default(),
        })
    }
}

impl fmt::Debug for StopwatchExec {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter
            .debug_tuple(self.name())
            .field(&self.placement_description)
            .field(&self.input)
            .finish()
    }
}

impl DisplayAs for StopwatchExec {
    fn fmt_as(&self, format: DisplayFormatType, formatter: &mut fmt::Formatter) -> fmt::Result {
        match format {
            DisplayFormatType::TreeRender => {
                write!(formatter, "device={}", self.placement_description)
            }
            _ => write!(
                formatter,
                "{}: device={}",
                self.name(),
                self.placement_description
            ),
        }
    }
}

impl ExecutionPlan for StopwatchExec {
    fn name(&self) -> &str {
        "StopwatchExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        self.input.properties()
    }

    fn children(&self) -> Vec<&PlanRef> {
        vec![&self.input]
    }

    fn maintains_input_order(&self) -> Vec<bool> {
        vec![true]
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(self: Arc<Self>, children: Vec<PlanRef>) -> Result<PlanRef> {
        let child_count = children.len();
        let Ok([input]) = <[PlanRef; 1]>::try_from(children) else {
            return internal_err!("{} requires 1 input, but got {child_count}", self.name());
        };
        Ok(Arc::new(Self {
            input,
            placement_description: self.placement_description.clone(),
            on_completion: self.on_completion.clone(),
            execution: Mutex::default(),
        }))
    }

    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let execution = {
            let mut current_execution = self.execution.lock();
            let (input, context, on_completion) = (
                self.input.clone(),
                context.clone(),
                self.on_completion.clone(),
            );
            let execution = current_execution.upgrade().unwrap_or_else(|| {
                Arc::new(TimedExecution {
                    start_time: Instant::now(),
                    has_failed: false.into(),
                    input,
                    context,
                    on_completion,
                })
            });
            *current_execution = Arc::downgrade(&execution);
            execution
        };
        let batches = self
            .input
            .execute(partition, context)?
            .inspect_err(move |_| execution.has_failed.store(true, Relaxed));
        Ok(Box::pin(RecordBatchStreamAdapter::new(
            self.schema(),
            batches,
        )))
    }

    fn child_stats_requests(&self, partition: Option<usize>) -> Vec<ChildStats> {
        vec![ChildStats::At(partition)]
    }

    fn statistics_from_inputs(
        &self,
        inputs: &[Arc<Statistics>],
        _: &StatisticsArgs,
    ) -> Result<Arc<Statistics>> {
        Ok(inputs[0].clone())
    }
}
