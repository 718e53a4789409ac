//! Translates the window operators and `PartitionedTopKExec`.
//!
//! DataFusion sorts each input partition below a window. The GPU sort orders all rows globally, so
//! the window's input is in the required order, and its output is in the order that DataFusion
//! guarantees.

use std::sync::Arc;

use datafusion::physical_expr::window::WindowExpr;
use datafusion::physical_plan::InputOrderMode;
use datafusion::physical_plan::sorts::partitioned_topk::{PartitionedTopKExec, WindowFnKind};
use datafusion::physical_plan::windows::BoundedWindowAggExec;
use datafusion_cuda_kernels::ir::{Comparison, Expr, Plan};

use super::{GpuOperator, sort};
use crate::plan_util::{PlanRef, UnsupportedReason, unsupported};
use crate::translate::expr::ExprTranslator;
use crate::translate::windows::{BEFORE_PEERS, BEFORE_ROW, WindowBuilder, translate_window_expr};

pub(super) fn translate_window(
    translator: &mut ExprTranslator,
    node: &PlanRef,
    functions: &[Arc<dyn WindowExpr>],
) -> Result<GpuOperator, UnsupportedReason> {
    if let Some(bounded) = node.downcast_ref::<BoundedWindowAggExec>() {
        if bounded.input_order_mode != InputOrderMode::Sorted {
            unsupported!(
                "BoundedWindowAggExec is supported only with mode=Sorted, but has mode={:?}",
                bounded.input_order_mode
            );
        } else if bounded.state_observer().is_some() {
            unsupported!("BoundedWindowAggExec is not supported with a state observer");
        }
    }
    let input = node.children()[0];
    let (partition_by, order_by) = (functions[0].partition_by(), functions[0].order_by());
    if functions
        .iter()
        .any(|function| function.partition_by() != partition_by || function.order_by() != order_by)
    {
        unsupported!(
            "{} is supported only if all its functions have the same PARTITION BY and ORDER BY",
            node.name()
        );
    }

    let mut builder = WindowBuilder::new(translator, input);
    let mut output = builder.scope.get_input_columns();
    for function in functions {
        output.push(translate_window_expr(&mut builder, &**function)?);
    }
    Ok(GpuOperator::from_input("GpuWindowExec", input, true)
        .add_step(builder.into_step(partition_by, order_by)?)
        .add_projection(output)
        .into_blocking())
}

pub(super) fn translate_partitioned_top_k(
    translator: &mut ExprTranslator,
    node: &PlanRef,
    top_k: &PartitionedTopKExec,
) -> Result<GpuOperator, UnsupportedReason> {
    let sorted = sort::translate_sort(translator, node, top_k.expr(), None, true)?;
    let mut builder = WindowBuilder::new(translator, top_k.input());
    let preceding_row_count = builder.add_row_count(match top_k.fn_kind() {
        WindowFnKind::RowNumber => BEFORE_ROW,
        WindowFnKind::Rank => BEFORE_PEERS,
    });
    let is_selected =
        preceding_row_count.compare(Comparison::Less, &Expr::int(top_k.fetch() as u64));
    let (partition_by, order_by) = top_k.expr().split_at(top_k.partition_prefix_len());
    let partition_by: Vec<_> = partition_by.iter().map(|key| key.expr.clone()).collect();
    let output = builder.scope.get_input_columns();
    Ok(sorted
        .add_step(builder.into_step(&partition_by, order_by)?)
        .add_step(move |input| Plan::Filter(input, is_selected.clone()))
        .add_projection(output))
}
