//! Aggregate functions over a window frame.

use datafusion::physical_expr::aggregate::AggregateFunctionExpr;
use datafusion::physical_expr::window::WindowExpr;
use datafusion_cuda_kernels::ir::{AggregateExpr, Expr, FrameBound, WindowFunction};

use super::WindowBuilder;
use crate::plan_util::{UnsupportedReason, unsupported};
use crate::translate::aggregates::{AggregateBuilder, AggregateOptions};

/// Translates the aggregate `function` of `window`, if its frame supports all of its reductions.
pub(super) fn translate_aggregate(
    builder: &mut WindowBuilder,
    function: &AggregateFunctionExpr,
    window: &dyn WindowExpr,
) -> Result<Expr, UnsupportedReason> {
    let name = function.fun().name();
    // The FILTER clause has no getter. If the `Debug` format changes, every call is rejected.
    if !format!("{window:?}").ends_with(" filter: None }") {
        unsupported!("the window aggregate {name} is not supported with FILTER");
    }
    let frame = builder.translate_frame(window)?;
    let options = AggregateOptions {
        is_sliding: frame[0] != FrameBound::PartitionStart,
        ..AggregateOptions::default()
    };
    let first_index = builder.get_next_index();
    let mut aggregates = AggregateBuilder::new(&mut builder.scope, first_index, options);
    let result = aggregates.add_aggregate(function, None)?.swap_remove(0);
    for reduction in aggregates.into_reductions() {
        match reduction {
            AggregateExpr::SinglePass(aggregate) if aggregate.distinct.is_some() => {
                unsupported!("the window aggregate {name} is not supported with DISTINCT")
            }
            AggregateExpr::SinglePass(aggregate)
                if WindowFunction::can_reduce(aggregate.reduction, &aggregate.value, frame) =>
            {
                builder.add_function(WindowFunction::Reduce(
                    aggregate.reduction,
                    aggregate.value,
                    frame,
                ));
            }
            _ => unsupported!(
                "the window aggregate {name} with result type {} is not supported over the frame \
                 {}",
                function.field().data_type(),
                window.get_window_frame()
            ),
        }
    }
    Ok(result)
}
