//! The table of window functions. Window aggregates use the aggregate table instead.

mod aggregate;
mod builder;
mod frame;
mod ranking;
mod value;

use std::sync::{Arc, LazyLock};

use datafusion::functions_window::{cume_dist, lead_lag, nth_value, rank, row_number};
use datafusion::logical_expr::WindowUDF;
use datafusion::physical_expr::window::{
    PlainAggregateWindowExpr, SlidingAggregateWindowExpr, StandardWindowExpr, WindowExpr,
};
use datafusion::physical_plan::windows::WindowUDFExpr;
use datafusion_cuda_kernels::ir::{Expr, WindowFunction};

pub(super) use builder::WindowBuilder;
use frame::THROUGH_ROW;
pub(super) use frame::{BEFORE_PEERS, BEFORE_ROW};

use crate::plan_util::{UnsupportedReason, unsupported};

/// A window function call that is being translated.
struct WindowCall<'a> {
    function: &'a WindowUDFExpr,
    /// The call with its OVER clause.
    window: &'a dyn WindowExpr,
}

type TranslateFunction = fn(&mut WindowBuilder, &WindowCall) -> Result<Expr, UnsupportedReason>;

/// One row for each supported function. Keys are compared by the type and the value of the
/// implementation, because several functions, such as `rank` and `dense_rank`, share a type.
static WINDOW_FUNCTIONS: LazyLock<Vec<(Arc<WindowUDF>, TranslateFunction)>> = LazyLock::new(|| {
    #[rustfmt::skip]
    let functions: [(Arc<WindowUDF>, TranslateFunction); _] = [
        (row_number::row_number_udwf(), |builder, _| Ok(builder.add_row_count(THROUGH_ROW))),
        (rank::rank_udwf(), |builder, _| Ok(builder.add_row_count(BEFORE_PEERS) + Expr::int(1))),
        (rank::dense_rank_udwf(), |builder, _| Ok(builder.add_counter(WindowFunction::DenseRank))),
        (rank::percent_rank_udwf(), |builder, _| Ok(ranking::translate_percent_rank(builder))),
        (cume_dist::cume_dist_udwf(), |builder, _| Ok(ranking::translate_cume_dist(builder))),

        (lead_lag::lag_udwf(), value::translate_shift),
        (lead_lag::lead_udwf(), value::translate_shift),
        (nth_value::first_value_udwf(), |builder, call| value::translate_frame_value(builder, call, WindowFunction::FirstValue)),
        (nth_value::last_value_udwf(), |builder, call| value::translate_frame_value(builder, call, WindowFunction::LastValue)),
    ];
    functions.into()
});

/// Adds the kernel functions that `window` needs to `builder`, and returns its result.
pub(super) fn translate_window_expr(
    builder: &mut WindowBuilder,
    window: &dyn WindowExpr,
) -> Result<Expr, UnsupportedReason> {
    let any = window.as_any();
    let plain = any
        .downcast_ref()
        .map(PlainAggregateWindowExpr::get_aggregate_expr);
    let sliding = any
        .downcast_ref()
        .map(SlidingAggregateWindowExpr::get_aggregate_expr);
    if let Some(function) = plain.or(sliding) {
        return aggregate::translate_aggregate(builder, function, window);
    }
    let standard = any
        .downcast_ref()
        .map(StandardWindowExpr::get_standard_func_expr);
    let Some(function) =
        standard.and_then(|function| function.as_any().downcast_ref::<WindowUDFExpr>())
    else {
        unsupported!("the window expression {} is not supported", window.name());
    };
    match WINDOW_FUNCTIONS
        .iter()
        .find(|(key, _)| key == function.fun())
    {
        Some((_, translate_call)) => translate_call(builder, &WindowCall { function, window }),
        None => unsupported!(
            "the window function {} is not supported",
            function.fun().name()
        ),
    }
}
