//! Restores the ordering of `range` and `generate_series`, which serialization drops.

use std::sync::Arc;

use datafusion::arrow::compute::SortOptions;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::error::Result;
use datafusion::functions_table::generate_series::GenericSeriesState;
use datafusion::physical_expr::PhysicalSortExpr;
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::memory::LazyMemoryExec;

use crate::PlanRef;

/// The step of `series`, if it is a series of integers. DataFusion declares no other as sorted.
fn get_integer_step(series: &LazyMemoryExec) -> Option<i64> {
    let [generator] = &series.generators()[..] else {
        return None;
    };
    let generator = generator.read();
    let state: &GenericSeriesState<i64> = generator.as_any().downcast_ref()?;
    Some(*state.step())
}

/// Declares each integer series in the decoded `plan` as sorted. The optimizer may have removed a
/// sort because of that ordering.
pub fn restore_series_ordering(plan: PlanRef) -> Result<PlanRef> {
    let restore_ordering = |node: PlanRef| {
        if let Some(series) = node.downcast_ref::<LazyMemoryExec>()
            && let Some(step) = get_integer_step(series)
            && let [field] = &series.schema().fields()[..]
        {
            let mut sorted = LazyMemoryExec::try_new(series.schema(), series.generators().clone())?;
            let column = Arc::new(Column::new(field.name(), 0));
            let options = SortOptions::new(step < 0, false);
            sorted.add_ordering([PhysicalSortExpr::new(column, options)]);
            return Ok(Transformed::yes(Arc::new(sorted) as PlanRef));
        }
        Ok(Transformed::no(node))
    };
    Ok(plan.transform_up(restore_ordering)?.data)
}
