//! Translates `UnionExec` and `InterleaveExec`.

use std::sync::Arc;

use datafusion_cuda_kernels::ir::Plan;

use super::GpuOperator;
use crate::plan_util::{PlanRef, UnsupportedReason, guarantees_order, unsupported};

pub(super) fn translate_union(
    union: &PlanRef,
    needs_order: bool,
) -> Result<GpuOperator, UnsupportedReason> {
    if needs_order && guarantees_order(union) {
        unsupported!(
            "{} is not supported when its parent relies on the order within each input",
            union.name()
        );
    }
    let get_column_types = |node: &PlanRef| {
        node.schema()
            .fields()
            .iter()
            .map(|field| field.data_type().clone())
            .collect::<Vec<_>>()
    };
    let output_types = get_column_types(union);
    let mut input_types = union.children().into_iter().map(get_column_types);
    if let Some(input_index) = input_types.position(|types| types != output_types) {
        unsupported!(
            "the column types of input {input_index} of {} differ from its output types",
            union.name()
        );
    }
    let inputs = union
        .children()
        .into_iter()
        .map(|input| (input.clone(), false))
        .collect();
    Ok(GpuOperator::new("GpuUnionExec", inputs, |inputs| {
        Arc::new(Plan::Union(inputs))
    }))
}
