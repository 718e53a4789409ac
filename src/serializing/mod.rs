//! Which physical plans keep their behavior through `datafusion-proto` 55.
//!
//! Its encoder drops what it has no field for, without an error. [`check_serializable`] is an allow
//! list for a node, and [`check_round_trip`] compares a decoded plan with its original.

mod expressions;
mod files;
mod functions;
mod windows;

use std::any::Any;
use std::sync::Arc;

use datafusion::arrow::datatypes::DataType;
use datafusion::common::not_impl_err;
use datafusion::datasource::memory::MemorySourceConfig;
use datafusion::datasource::source::DataSourceExec;
use datafusion::error::Result;
use datafusion::physical_expr::aggregate::AggregateFunctionExpr;
use datafusion::physical_plan::aggregates::AggregateExec;
use datafusion::physical_plan::analyze::AnalyzeExec;
use datafusion::physical_plan::buffer::BufferExec;
use datafusion::physical_plan::coalesce_partitions::CoalescePartitionsExec;
use datafusion::physical_plan::coop::CooperativeExec;
use datafusion::physical_plan::empty::EmptyExec;
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::joins::{
    CrossJoinExec, HashJoinExec, NestedLoopJoinExec, SortMergeJoinExec,
};
use datafusion::physical_plan::limit::{GlobalLimitExec, LocalLimitExec};
use datafusion::physical_plan::memory::LazyMemoryExec;
use datafusion::physical_plan::placeholder_row::PlaceholderRowExec;
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::scalar_subquery::ScalarSubqueryExec;
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::sorts::sort_preserving_merge::SortPreservingMergeExec;
use datafusion::physical_plan::union::{InterleaveExec, UnionExec};
use datafusion::physical_plan::unnest::UnnestExec;
use datafusion::physical_plan::windows::{BoundedWindowAggExec, WindowAggExec};
use datafusion::physical_plan::{ExecutionPlan, ExecutionPlanProperties, displayable};

use crate::plan_util;

/// Whether a `&dyn Any` has one of the listed types.
macro_rules! is_any_of {
    ($value:expr, [$($type:ty),+ $(,)?]) => {{
        let value: &dyn std::any::Any = $value;
        $(value.is::<$type>())||+
    }};
}
use is_any_of;

/// Checks that a node, apart from its inputs, is of a type that `datafusion-proto` serializes, and
/// has only options, expressions and functions that are known to survive serialization.
///
/// A function is serialized as its name. One that has no built-in function's name passes, so the
/// caller must make sure that the decoder resolves that name to the same function.
///
/// # Errors
/// Names the first element of the node that is not on the allow list.
pub fn check_serializable(node: &Arc<dyn ExecutionPlan>) -> Result<()> {
    // Not `ExecutionPlan::is`, which identifies a wrapper with the node that it delegates to.
    let is_allowed = is_any_of!(
        &**node,
        [
            AggregateExec,
            AnalyzeExec,
            BoundedWindowAggExec,
            BufferExec,
            CoalescePartitionsExec,
            CooperativeExec,
            CrossJoinExec,
            DataSourceExec,
            EmptyExec,
            FilterExec,
            GlobalLimitExec,
            HashJoinExec,
            InterleaveExec,
            LazyMemoryExec,
            LocalLimitExec,
            NestedLoopJoinExec,
            PlaceholderRowExec,
            ProjectionExec,
            RepartitionExec,
            ScalarSubqueryExec,
            SortExec,
            SortMergeJoinExec,
            SortPreservingMergeExec,
            UnionExec,
            UnnestExec,
            WindowAggExec,
        ]
    );
    if !is_allowed {
        return not_impl_err!("{} is not known to survive serialization", node.name());
    }
    check_options(node)?;
    check_source(node)?;
    windows::check_windows(node)?;
    expressions::check_expressions(node)
}

fn check_options(node: &Arc<dyn ExecutionPlan>) -> Result<()> {
    let schema = node.schema();
    // A Float16 literal is decoded as Float32.
    if (schema.flattened_fields().iter()).any(|field| field.data_type() == &DataType::Float16) {
        return not_impl_err!("{} has a Float16 column", node.name());
    }
    let offset = node.downcast_ref().map(GlobalLimitExec::skip);
    if node.fetch().max(offset) > Some(u32::MAX as usize) {
        return not_impl_err!("{} has a LIMIT or OFFSET of 2^32 or more", node.name());
    }
    let Some(aggregate) = node.downcast_ref::<AggregateExec>() else {
        return Ok(());
    };
    if aggregate.group_expr().has_grouping_set() && aggregate.group_expr().expr().is_empty() {
        return not_impl_err!("AggregateExec has only empty grouping sets");
    }
    (aggregate.aggr_expr().iter()).try_for_each(|call| functions::check_aggregate(call.fun()))
}

fn check_source(node: &Arc<dyn ExecutionPlan>) -> Result<()> {
    // The projection of a series is not serialized.
    if node.is::<LazyMemoryExec>() && node.schema().fields().is_empty() {
        return not_impl_err!("LazyMemoryExec projects no column of a series");
    }
    if let Some(config) = plan_util::get_file_scan_config(node) {
        return files::check_file_scan(config);
    }
    match node.downcast_ref().map(DataSourceExec::data_source) {
        Some(source) if !source.is::<MemorySourceConfig>() => {
            not_impl_err!("DataSourceExec reads a source that is neither files nor a memory table")
        }
        _ => Ok(()),
    }
}

/// Checks that `decoded`, the result of serializing and deserializing `original`, is the same plan:
/// node by node, in type, schema, partition count, options, expressions, functions and files.
///
/// This complements [`check_serializable`], which also rejects state that cannot be compared.
///
/// # Errors
/// Names the first node that differs, and the property in which it does.
pub fn check_round_trip(
    original: &Arc<dyn ExecutionPlan>,
    decoded: &Arc<dyn ExecutionPlan>,
) -> Result<()> {
    for (original, decoded) in
        crate::plan_util::nodes(original).zip(crate::plan_util::nodes(decoded))
    {
        if let Some(property) = find_difference(original, decoded)? {
            log::debug!(
                "original: {}decoded: {}",
                format_node(original),
                format_node(decoded)
            );
            return not_impl_err!("serializing {} changes its {property}", original.name());
        }
    }
    Ok(())
}

/// The first property in which two nodes differ, apart from their inputs.
fn find_difference(
    original: &Arc<dyn ExecutionPlan>,
    decoded: &Arc<dyn ExecutionPlan>,
) -> Result<Option<&'static str>> {
    let count_partitions =
        |node: &Arc<dyn ExecutionPlan>| node.output_partitioning().partition_count();
    Ok(Some(if !has_same_type(&**original, &**decoded) {
        "type"
    } else if original.children().len() != decoded.children().len() {
        "inputs"
    } else if original.schema() != decoded.schema() {
        "schema"
    } else if count_partitions(original) != count_partitions(decoded) {
        "partition count"
    } else if original.boundedness() != decoded.boundedness() {
        "boundedness"
    } else if original.fetch() != decoded.fetch() || !has_same_options(original, decoded) {
        "options"
    } else if !windows::has_same_windows(original, decoded) {
        "window functions or ordered partition keys"
    } else if !expressions::has_same_expressions(original, decoded)? {
        "expressions or functions"
    } else {
        return Ok(None);
    }))
}

fn has_same_type(original: &dyn Any, decoded: &dyn Any) -> bool {
    original.type_id() == decoded.type_id()
}

/// Compares the display strings, except for nodes whose string includes optimization hints, which
/// serialization may drop.
fn has_same_options(original: &Arc<dyn ExecutionPlan>, decoded: &Arc<dyn ExecutionPlan>) -> bool {
    if let Some((original, decoded)) =
        plan_util::get_file_scan_config(original).zip(plan_util::get_file_scan_config(decoded))
    {
        return files::is_same_file_scan(original, decoded);
    }
    if let Some((original, decoded)) = original.downcast_ref().zip(decoded.downcast_ref()) {
        return is_same_aggregate(original, decoded);
    }
    format_node(original) == format_node(decoded)
}

fn format_node(node: &Arc<dyn ExecutionPlan>) -> String {
    displayable(&**node).one_line().to_string()
}

fn is_same_aggregate(original: &AggregateExec, decoded: &AggregateExec) -> bool {
    // The decoder infers the order mode from its input, whose constants serialization may drop.
    let preserves_order = original.properties().output_ordering().is_none()
        || original.input_order_mode() == decoded.input_order_mode();
    let get_options = |aggregate: &AggregateExec| {
        let filters = aggregate.filter_expr().iter().map(Option::is_some);
        (
            *aggregate.mode(),
            aggregate.limit_options(),
            aggregate.group_expr().has_grouping_set(),
            aggregate.group_expr().groups().concat(),
            filters.collect::<Vec<_>>(),
            aggregate.aggr_expr().len(),
        )
    };
    let mut calls = original.aggr_expr().iter().zip(decoded.aggr_expr());
    preserves_order
        && get_options(original) == get_options(decoded)
        && calls.all(|(original, decoded)| is_same_aggregate_call(original, decoded))
}

fn is_same_aggregate_call(
    original: &AggregateFunctionExpr,
    decoded: &AggregateFunctionExpr,
) -> bool {
    let get_options = |call: &AggregateFunctionExpr| {
        let sort_options = call.order_bys().iter().map(|key| key.options);
        (
            call.is_distinct(),
            call.ignore_nulls(),
            call.is_reversed(),
            sort_options.collect::<Vec<_>>(),
        )
    };
    original.fun() == decoded.fun() && get_options(original) == get_options(decoded)
}
