//! The allow list and the comparison for window functions.

use std::sync::Arc;

use datafusion::common::not_impl_err;
use datafusion::error::Result;
use datafusion::logical_expr::WindowUDF;
use datafusion::physical_expr::aggregate::AggregateFunctionExpr;
use datafusion::physical_expr::window::{
    PlainAggregateWindowExpr, SlidingAggregateWindowExpr, StandardWindowExpr,
};
use datafusion::physical_plan::windows::{BoundedWindowAggExec, WindowAggExec, WindowUDFExpr};
use datafusion::physical_plan::{ExecutionPlan, WindowExpr};

use super::{functions, is_same_aggregate_call};

fn get_windows(node: &Arc<dyn ExecutionPlan>) -> &[Arc<dyn WindowExpr>] {
    (node.downcast_ref().map(WindowAggExec::window_expr))
        .or(node.downcast_ref().map(BoundedWindowAggExec::window_expr))
        .unwrap_or_default()
}

fn get_aggregate(window: &Arc<dyn WindowExpr>) -> Option<&AggregateFunctionExpr> {
    let (plain, sliding) = (
        window.as_any().downcast_ref(),
        window.as_any().downcast_ref(),
    );
    (plain.map(PlainAggregateWindowExpr::get_aggregate_expr))
        .or(sliding.map(SlidingAggregateWindowExpr::get_aggregate_expr))
}

fn get_window_function(window: &Arc<dyn WindowExpr>) -> Option<&WindowUDF> {
    let standard = window.as_any().downcast_ref::<StandardWindowExpr>()?;
    let call = standard.get_standard_func_expr().as_any();
    Some(call.downcast_ref::<WindowUDFExpr>()?.fun())
}

pub(super) fn check_windows(node: &Arc<dyn ExecutionPlan>) -> Result<()> {
    get_windows(node).iter().try_for_each(check_window)
}

fn check_window(window: &Arc<dyn WindowExpr>) -> Result<()> {
    let name = window.name();
    match (get_aggregate(window), get_window_function(window)) {
        (Some(aggregate), _) => functions::check_aggregate(aggregate.fun())?,
        (_, Some(function)) => functions::check_window(function)?,
        _ => return not_impl_err!("{name} is not known to survive serialization"),
    }
    if has_unserialized_fields(window) || !has_plain_name(window) {
        return not_impl_err!("{name} may be filtered or reversed, or ignore NULLs");
    }
    Ok(())
}

/// These fields have no getters, so they are read from the `Debug` output.
fn has_unserialized_fields(window: &Arc<dyn WindowExpr>) -> bool {
    let debug_output = format!("{window:?}");
    let fields = ["filter: Some(", "is_reversed: true", "ignore_nulls: true"];
    fields.iter().any(|field| debug_output.contains(field))
}

/// Whether the name, which contains the call as written, has no `FILTER` or `IGNORE NULLS` and
/// states the order that the window has. It is the only evidence of these in a decoded plan.
fn has_plain_name(window: &Arc<dyn WindowExpr>) -> bool {
    let name = window.name();
    let before_frame = (name.rsplit_once(" BETWEEN ")).and_then(|(call, _)| call.rsplit_once(' '));
    let states_order = before_frame.is_some_and(|(call, _)| {
        window.order_by().last().is_none_or(|key| {
            let direction = if key.options.descending {
                "DESC"
            } else {
                "ASC"
            };
            let nulls = if key.options.nulls_first {
                "FIRST"
            } else {
                "LAST"
            };
            call.ends_with(&format!("{direction} NULLS {nulls}]"))
        })
    });
    states_order && !name.contains("FILTER (WHERE") && !name.contains("IGNORE NULLS")
}

/// The partition keys by which a window node assumes that its input is sorted. The decoder infers
/// them from the input, whose constants and equalities serialization may drop.
fn format_ordered_keys(node: &Arc<dyn ExecutionPlan>) -> Option<Vec<String>> {
    let unbounded = node
        .downcast_ref()
        .map(WindowAggExec::partition_by_sort_keys);
    let bounded = (node.downcast_ref()).map(BoundedWindowAggExec::partition_by_sort_keys);
    let keys = unbounded.or(bounded)?.ok()?;
    Some(keys.iter().map(ToString::to_string).collect())
}

pub(super) fn has_same_windows(
    original: &Arc<dyn ExecutionPlan>,
    decoded: &Arc<dyn ExecutionPlan>,
) -> bool {
    let mut windows = get_windows(original).iter().zip(get_windows(decoded));
    format_ordered_keys(original) == format_ordered_keys(decoded)
        && windows.all(|(original, decoded)| {
            let mut aggregates = get_aggregate(original)
                .into_iter()
                .zip(get_aggregate(decoded));
            get_window_function(original) == get_window_function(decoded)
                && aggregates.all(|(original, decoded)| is_same_aggregate_call(original, decoded))
                && has_unserialized_fields(original) == has_unserialized_fields(decoded)
        })
}
