//! The window functions that return the value of another row.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, Int8Array};
use datafusion::arrow::datatypes::DataType;
use datafusion::physical_expr::expressions::Literal;
use datafusion::physical_expr::window::StandardWindowFunctionExpr;
use datafusion::physical_plan::windows::WindowUDFExpr;
use datafusion::scalar::ScalarValue;
use datafusion_cuda_kernels::ir::{Expr, Frame, FrameBound, WindowFunction};

use super::frame::clamp_row_offset;
use super::{WindowBuilder, WindowCall};
use crate::plan_util::{UnsupportedReason, unsupported};
use crate::translate::expr::TypedExpr;

/// Translates `first_value` or `last_value` into the kernel function from `create_function`.
pub(super) fn translate_frame_value(
    builder: &mut WindowBuilder,
    call: &WindowCall,
    create_function: fn(Expr, Frame) -> WindowFunction,
) -> Result<Expr, UnsupportedReason> {
    // IGNORE NULLS has no getter, but changes the evaluator's result for this input.
    let sample: ArrayRef = Arc::new(Int8Array::from(vec![None, Some(0), None]));
    let mut evaluator = call.function.create_evaluator()?;
    if !evaluator.evaluate(&[sample], &(0..3))?.is_null() {
        return Err(create_ignore_nulls_reason(call.function));
    }
    let value = translate_first_argument(builder, call.function)?.expr;
    let frame = builder.translate_frame(call.window)?;
    Ok(value.as_input(builder.add_function(create_function(value.clone(), frame))))
}

/// Translates `lag` or `lead`. DataFusion has checked that the offset and default are literals.
pub(super) fn translate_shift(
    builder: &mut WindowBuilder,
    call: &WindowCall,
) -> Result<Expr, UnsupportedReason> {
    let function = call.function;
    let get_literal = |index: usize| {
        Some(
            function
                .args()
                .get(index)?
                .downcast_ref::<Literal>()?
                .value(),
        )
    };
    let distance = match get_literal(1)
        .map(|offset| offset.cast_to(&DataType::Int64))
        .transpose()?
    {
        None => 1,
        Some(ScalarValue::Int64(Some(offset))) => offset.unsigned_abs(),
        Some(_) => 0,
    };
    let offset = get_shift_offset(function, clamp_row_offset(distance))?;
    let frame = [
        FrameBound::RowOffset(offset),
        FrameBound::RowOffset(offset + 1),
    ];
    let value = translate_first_argument(builder, function)?;
    let column_index = builder.add_function(WindowFunction::FirstValue(value.expr.clone(), frame));
    let shifted = value.expr.as_input(column_index);
    let Some(default) = get_literal(2).filter(|default| !default.is_null()) else {
        return Ok(shifted);
    };
    let default = TypedExpr::try_from_scalar(&default.cast_to(&value.data_type)?)?;
    let is_frame_empty = builder.add_row_count(frame).equals(&Expr::int(0));
    Ok(is_frame_empty.if_else(default.expr, shifted))
}

fn translate_first_argument(
    builder: &mut WindowBuilder,
    function: &WindowUDFExpr,
) -> Result<TypedExpr, UnsupportedReason> {
    let argument = function.args().first();
    match argument
        .map(|argument| builder.scope.translate_value(argument))
        .transpose()?
    {
        Some(value) if value.data_type != DataType::Null => Ok(value),
        _ => unsupported!(
            "the window function {} requires a first argument whose type is not Null",
            function.fun().name()
        ),
    }
}

/// Returns the signed row offset of a shift by `distance`. IGNORE NULLS and a reversal by the
/// optimizer have no getters, but they change the row range that the evaluator requests.
fn get_shift_offset(function: &WindowUDFExpr, distance: i32) -> Result<i32, UnsupportedReason> {
    let evaluator = function.create_evaluator()?;
    let requested_rows = evaluator.get_range(usize::MAX / 2, usize::MAX)?;
    if requested_rows.start == 0 || requested_rows.end == usize::MAX {
        return Err(create_ignore_nulls_reason(function));
    }
    Ok(if evaluator.is_causal() {
        -distance
    } else {
        distance
    })
}

fn create_ignore_nulls_reason(function: &WindowUDFExpr) -> UnsupportedReason {
    UnsupportedReason(format!(
        "the window function {} is not supported with IGNORE NULLS",
        function.fun().name()
    ))
}
