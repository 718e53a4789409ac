//! Supports `regexp_match` lists that one operator computes and the next one reads.
//!
//! DataFusion moves a list that is used twice into a separate projection. Kernels have no list
//! type, so that projection is fused into the operator above it, and outputs the searched string
//! instead.

use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, FieldRef};
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateMode};
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion_cuda_kernels::ir::Plan;

use super::{GpuOperator, scan};
use crate::plan_util::{
    PlanRef, UnsupportedReason, has_computed_projection, is_local_exchange, replace_descendant,
    skip_exchanges,
};
use crate::translate::expr::{ExprTranslator, build_input_columns};

/// Whether the expressions of an operator above `node` reference the columns of the input of
/// `node`.
fn is_transparent(node: &PlanRef) -> bool {
    let is_partial = |aggregate: &AggregateExec| *aggregate.mode() == AggregateMode::Partial;
    is_local_exchange(node) || node.downcast_ref().is_some_and(is_partial)
}

fn has_lists(node: &PlanRef) -> bool {
    let is_list = |field: &FieldRef| matches!(field.data_type(), DataType::List(_));
    node.schema().fields().iter().any(is_list)
}

/// Returns the node whose columns `node` reads, if it has list columns and `node` has none.
fn find_list_input(node: &PlanRef) -> Option<&PlanRef> {
    fn get_only_child(node: &PlanRef) -> Option<&PlanRef> {
        match node.children()[..] {
            [child] => Some(child),
            _ => None,
        }
    }
    let mut descendants = std::iter::successors(get_only_child(node), |&node| get_only_child(node));
    descendants
        .find(|node| !is_transparent(node))
        .filter(|input| has_lists(input) && !has_lists(node))
}

/// Returns `node`, with the projection split out of a file scan that computes its list inputs.
pub(super) fn split_list_scan(node: &PlanRef) -> Result<PlanRef, UnsupportedReason> {
    let Some(scan) = find_list_input(node).filter(|input| has_computed_projection(input)) else {
        return Ok(node.clone());
    };
    match scan::split_scan(scan) {
        Ok(split) => Ok(replace_descendant(node, scan, split, false)?),
        Err(_) => Ok(node.clone()),
    }
}

/// Translates `node` fused with the projection below it, if that projection computes lists that
/// only `node` reads.
pub(super) fn fuse_list_projection(
    node: &PlanRef,
    translate_node: impl FnOnce(ExprTranslator) -> Option<GpuOperator>,
) -> Option<GpuOperator> {
    let list_input = find_list_input(node)?;
    let projection = list_input.downcast_ref::<ProjectionExec>()?;
    let exprs = projection.expr().iter().map(|output| &output.expr);
    let (outputs, translator) = ExprTranslator::translate_match_list_projection(
        exprs,
        &build_input_columns(&projection.input().schema(), 0),
    )?;
    let operator = translate_node(translator).filter(|operator| operator.cpu_exprs.is_empty())?;

    let [(input, needs_order)] = &operator.inputs[..] else {
        return None;
    };
    let (input, needs_order) = skip_exchanges(input, *needs_order);
    let build_plan = operator.build_plan.clone();
    Arc::ptr_eq(input, list_input).then_some(GpuOperator {
        inputs: vec![(projection.input().clone(), needs_order)],
        build_plan: Arc::new(move |inputs| {
            build_plan(vec![Arc::new(Plan::Project(
                inputs[0].clone(),
                outputs.clone(),
            ))])
        }),
        ..operator
    })
}
