//! Translates the operators that skip and fetch rows.

use std::sync::Arc;

use datafusion_cuda_kernels::ir::Plan;

use super::GpuOperator;
use crate::plan_util::PlanRef;

pub(super) fn translate_limit(
    input: &PlanRef,
    needs_order: bool,
    skip: usize,
    fetch: Option<usize>,
) -> GpuOperator {
    GpuOperator::new(
        "GpuLimitExec",
        vec![(input.clone(), needs_order)],
        move |inputs| match (skip, fetch) {
            (0, None) => inputs[0].clone(),
            _ => Arc::new(Plan::Limit {
                input: inputs[0].clone(),
                skip,
                fetch,
            }),
        },
    )
}
