//! Math functions.

use datafusion::arrow::datatypes::DataType::{Decimal128, Float32, Float64};
use datafusion_cuda_kernels::ir::function::{self, Function};
use datafusion_cuda_kernels::ir::{Expr, OverflowMode};
use datafusion_cuda_kernels::types::{Arithmetic, PhysicalType};

use super::{ExprResult, FunctionCall};
use crate::plan_util::unsupported;
use crate::translate::expr::cast::divide_rounding;
use crate::translate::expr::{
    get_decimal_range, get_physical_type_and_range, get_power_of_ten, translate_negation,
};

pub(super) fn translate_abs(mut call: FunctionCall) -> ExprResult {
    let value = call.translate_value(0)?;
    Ok(match value.expr.physical_type() {
        PhysicalType::F32 | PhysicalType::F64 => value.expr.call_unary(&function::FLOAT_ABS),
        _ if value.data_type.is_unsigned_integer() || value.data_type.is_null() => value.expr,
        // DataFusion's abs of a decimal wraps, which differs only for a value with 39 digits.
        _ => value.expr.is_negative().if_else(
            translate_negation(value.clone(), OverflowMode::RowError)?.expr,
            value.expr,
        ),
    })
}

pub(super) fn translate_round(mut call: FunctionCall) -> ExprResult {
    let (value, decimal_places) = (call.translate_value(0)?, call.get_constant_integer(1, 0)?);
    let (expr, decimal_places @ -38..=38) = (value.expr, decimal_places.clamp(-99, 99) as i8)
    else {
        unsupported!(
            "round is supported with decimal_places from -38 to 38, but it is {decimal_places}"
        )
    };
    Ok(match (&value.data_type, call.return_type) {
        (Float32 | Float64, _) => {
            let factor = 10f64.powi(decimal_places.into());
            let factor = if expr.physical_type() == PhysicalType::F32 {
                Expr::f32(factor as f32)
            } else {
                Expr::f64(factor)
            };
            let scaled = Expr::call(&function::FLOAT_MULTIPLY, [expr, factor.clone()]);
            Expr::call(
                &function::FLOAT_DIVIDE,
                [scaled.call_unary(&function::FLOAT_ROUND), factor],
            )
        }
        (from, to) if from.is_integer() && from == to => {
            match get_power_of_ten(-decimal_places.min(0))? {
                1 => expr,
                factor if factor > get_physical_type_and_range(from).1.hi => expr * Expr::int(0),
                factor => divide_rounding(&expr, factor) * Expr::int(factor),
            }
        }
        (&Decimal128(_, scale), _) if decimal_places >= scale => expr,
        (&Decimal128(input_precision, scale @ 0..), &Decimal128(precision, new_scale))
            if scale - decimal_places <= input_precision as i8 =>
        {
            divide_rounding(&expr, get_power_of_ten(scale - decimal_places)?)
                .checked_arithmetic(
                    Arithmetic::Multiply,
                    &Expr::int(get_power_of_ten(new_scale - decimal_places)?),
                )
                .restrict_to_range(get_decimal_range(precision)?, OverflowMode::RowError)
        }
        (other, _) => {
            unsupported!("round is not supported for {other} with decimal_places={decimal_places}")
        }
    })
}

pub(super) fn translate_floor(call: FunctionCall) -> ExprResult {
    round_to_integer(call, &function::FLOAT_FLOOR, |_| 0)
}

pub(super) fn translate_ceil(call: FunctionCall) -> ExprResult {
    round_to_integer(call, &function::FLOAT_CEIL, |unscaled_one| unscaled_one - 1)
}

/// Translates `floor` or `ceil`. A decimal is rounded down after adding `get_bias(10^scale)` to its
/// unscaled value.
fn round_to_integer(
    mut call: FunctionCall,
    float_function: &'static Function,
    get_bias: fn(i128) -> i128,
) -> ExprResult {
    let value = call.translate_value(0)?;
    Ok(match value.data_type {
        Float32 | Float64 => value.expr.call_unary(float_function),
        Decimal128(_, ..=0) => value.expr,
        Decimal128(precision, scale @ ..38) => {
            let (unscaled_one, range) = (get_power_of_ten(scale)?, get_decimal_range(precision)?);
            let biased = value.expr.restrict_to_range(range, OverflowMode::RowError)
                + Expr::int(get_bias(unscaled_one));
            (biased.floor_divide(unscaled_one) * Expr::int(unscaled_one))
                .restrict_to_range(range, OverflowMode::RowError)
        }
        other => unsupported!("{} is not supported for {other}", call.name),
    })
}

pub(super) fn translate_sqrt(mut call: FunctionCall) -> ExprResult {
    let value = call.translate_value(0)?;
    if !value.data_type.is_floating() {
        unsupported!("sqrt is not supported for {}", value.data_type);
    }
    let expr = value.expr;
    Ok(expr
        .call_unary(&function::FLOAT_SQRT)
        .require_condition(&!expr.call_unary(&function::FLOAT_BELOW_ZERO)))
}
