//! Publishes a hash join's dynamic filter, which prunes the Parquet scan on its probe side.

use std::sync::Arc;

use datafusion::arrow::datatypes::DataType;
use datafusion::logical_expr::Operator;
use datafusion::physical_expr::expressions::{BinaryExpr, DynamicFilterPhysicalExpr, lit};
use datafusion::physical_expr::{PhysicalExpr, conjunction};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::joins::HashJoinExec;
use datafusion::scalar::ScalarValue;
use datafusion_cuda_kernels::ir::RangeListener;
use datafusion_cuda_kernels::types::ValueRange;

use crate::plan_util::{PlanRef, is_parquet_scan, nodes};

/// Returns a listener that sets the dynamic filter of `join` to the range of its build keys, if the
/// probe side has a Parquet scan. The filter is never marked complete, because a later execution
/// sets it again.
pub(super) fn create_range_listener(join: &HashJoinExec) -> Option<RangeListener> {
    let filter = join.dynamic_expressions_produced().pop()?;
    nodes(join.right()).find(|node| is_parquet_scan(node))?;
    let schema = join.right().schema();
    let keys = join
        .on()
        .iter()
        .map(|(_, key)| Some((key.clone(), key.data_type(&schema).ok()?)))
        .collect::<Option<Vec<_>>>()?;
    Some(RangeListener(Arc::new(move |ranges| {
        let bounds = keys
            .iter()
            .zip(ranges)
            .filter_map(|((key, data_type), range)| {
                build_bound_predicates(key, data_type, (*range)?)
            });
        update_filter(&filter, conjunction(bounds.flatten()));
    })))
}

/// Resets the dynamic filter of `node` to `true`. A runtime fallback must call it first, because
/// the CPU plan may build the join from different rows.
pub(crate) fn withdraw_dynamic_filter(node: &PlanRef) {
    if node.is::<HashJoinExec>() {
        node.dynamic_expressions_produced()
            .iter()
            .for_each(|filter| update_filter(filter, lit(true)));
    }
}

fn update_filter(filter: &Arc<dyn PhysicalExpr>, predicate: Arc<dyn PhysicalExpr>) {
    if let Some(Err(error)) = filter
        .downcast_ref::<DynamicFilterPhysicalExpr>()
        .map(|filter| filter.update(predicate))
    {
        log::warn!("failed to update the dynamic filter {filter}: {error}");
    }
}

fn build_bound_predicates(
    key: &Arc<dyn PhysicalExpr>,
    data_type: &DataType,
    range: ValueRange,
) -> Option<[Arc<dyn PhysicalExpr>; 2]> {
    // Only for these types is the stored integer equal to the logical value.
    if !(data_type.is_integer() || matches!(data_type, DataType::Date32 | DataType::Timestamp(..)))
    {
        return None;
    }
    let build_predicate = |op, value: i128| {
        let value = ScalarValue::Int64(i64::try_from(value).ok())
            .cast_to(data_type)
            .ok()
            .filter(|value| !value.is_null())?;
        Some(Arc::new(BinaryExpr::new(key.clone(), op, lit(value))) as Arc<dyn PhysicalExpr>)
    };
    Some([
        build_predicate(Operator::GtEq, range.lo)?,
        build_predicate(Operator::LtEq, range.hi)?,
    ])
}
