//! Inserts operators that the plugin does not support into a physical plan, as a user's own
//! optimizer rule may. They split GPU subplans anywhere, even between a partial and a final
//! aggregate.

use std::fmt;
use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::config::ConfigOptions;
use datafusion::error::Result;
use datafusion::execution::{SessionState, SessionStateBuilder, TaskContext};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateMode};
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties, SendableRecordBatchStream,
};
use rand::Rng;

use crate::random::column::create_rng;

/// `state`, with a rule that inserts barriers just before the final sanity check.
pub fn add_barrier_rule(state: SessionState, seed: u64) -> SessionState {
    let mut rules = state.physical_optimizers().to_vec();
    rules.insert(rules.len() - 1, Arc::new(InsertBarriers { seed }));
    let builder = SessionStateBuilder::new_from_existing(state);
    builder.with_physical_optimizer_rules(rules).build()
}

#[derive(Debug)]
struct InsertBarriers {
    seed: u64,
}

impl PhysicalOptimizerRule for InsertBarriers {
    fn optimize(
        &self,
        plan: Arc<dyn ExecutionPlan>,
        _: &ConfigOptions,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let mut rng = create_rng(self.seed);
        let transformed = plan.transform_up(|input| {
            let aggregate = input.downcast_ref::<AggregateExec>();
            let is_partial = aggregate.is_some_and(|node| *node.mode() == AggregateMode::Partial);
            Ok(if rng.random_bool(if is_partial { 0.7 } else { 0.12 }) {
                Transformed::yes(Arc::new(BarrierExec { input }) as _)
            } else {
                Transformed::no(input)
            })
        })?;
        Ok(transformed.data)
    }

    fn name(&self) -> &str {
        "InsertBarriers"
    }

    fn schema_check(&self) -> bool {
        true
    }
}

/// Returns each partition of its input unchanged.
#[derive(Debug)]
struct BarrierExec {
    input: Arc<dyn ExecutionPlan>,
}

impl DisplayAs for BarrierExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl ExecutionPlan for BarrierExec {
    fn name(&self) -> &str {
        "BarrierExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        self.input.properties()
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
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

    fn with_new_children(
        self: Arc<Self>,
        mut children: Vec<Arc<dyn ExecutionPlan>>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let input = children.swap_remove(0);
        Ok(Arc::new(Self { input }))
    }

    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        self.input.execute(partition, context)
    }
}
