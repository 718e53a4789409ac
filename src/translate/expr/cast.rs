//! CAST and TRY_CAST, with the semantics of the `arrow-cast` crate.

use datafusion::arrow::datatypes::{DataType, TimeUnit};
use datafusion_cuda_kernels::get_physical_type;
use datafusion_cuda_kernels::ir::{Expr, OverflowMode, function};
use datafusion_cuda_kernels::types::{PhysicalType, ValueRange};

use super::calendar::{LocalTime, SECONDS_PER_DAY, get_units_per_second};
use super::interval::check_calendar_range;
use super::time_zone::TimeZone;
use super::{TypedExpr, TypedExprResult, get_decimal_range, get_power_of_ten};
use crate::plan_util::UnsupportedReason;

/// Casts `value` to the type `to`. `overflow` applies to a value that `to` cannot represent.
pub(in crate::translate) fn cast_value(
    value: TypedExpr,
    to: &DataType,
    overflow: OverflowMode,
) -> TypedExprResult {
    use DataType::{
        Boolean, Date32, Date64, Decimal128, Dictionary, Duration, Int32, Int64, Timestamp,
    };
    let (from, expr) = (&value.data_type, &value.expr);
    let create_reason = || UnsupportedReason(format!("casting {from} to {to} is not supported"));
    if from == to {
        return Ok(value);
    } else if from.is_null() {
        return Ok(TypedExpr::null(to));
    }
    let (physical_type, _) = get_physical_type(to).ok_or_else(create_reason)?;
    let float_conversion = if physical_type == PhysicalType::F32 {
        &function::TO_F32
    } else {
        &function::TO_F64
    };
    let is_integer_like = |data_type: &DataType| {
        data_type.is_integer() || matches!(data_type, Boolean | Timestamp(..) | Duration(_))
    };

    let converted = match (from, to) {
        // DataFusion fails when a batch has more distinct values than a narrow key type can index.
        (_, Dictionary(keys, _)) if keys.primitive_width() < Some(4) => return Err(create_reason()),
        _ if expr.physical_type() == PhysicalType::String
            && physical_type == PhysicalType::String =>
        {
            expr.clone()
        }
        (_, Dictionary(..)) => return Err(create_reason()),
        (_, _) if expr.physical_type() == PhysicalType::String && to.is_integer() => {
            expr.call_unary(&function::PARSE_INTEGER)
        }
        (_, &Decimal128(precision, scale @ 0..))
            if expr.physical_type() == PhysicalType::String =>
        {
            let parsed = Expr::call(&function::PARSE_DECIMAL, [expr.clone(), Expr::int(scale)]);
            let is_parsed = !parsed.equals(&Expr::int(i128::MIN));
            parsed
                .require_condition(&is_parsed)
                .restrict_to_range(get_decimal_range(precision)?, overflow)
        }
        (_, _)
            if expr.physical_type() == PhysicalType::String
                && physical_type == PhysicalType::F64 =>
        {
            let bits = expr.call_unary(&function::PARSE_FLOAT);
            let differs_from_sentinel = |sentinel: i32| !bits.equals(&Expr::int(sentinel));
            let value = bits
                .call_unary(&function::F64_FROM_BITS)
                .require_condition(&differs_from_sentinel(-2));
            match overflow {
                OverflowMode::Null => value.null_unless(&differs_from_sentinel(-1)),
                _ => value.require_condition(&differs_from_sentinel(-1)),
            }
        }
        (_, _) if from.is_integer() && physical_type == PhysicalType::String => {
            Expr::call(&function::NUMBER_TO_STRING, [expr.clone(), Expr::int(0)])
        }
        (&Decimal128(precision, scale @ 0..), _) if physical_type == PhysicalType::String => {
            let expr =
                expr.restrict_to_range(get_decimal_range(precision)?, OverflowMode::RowError);
            Expr::call(&function::NUMBER_TO_STRING, [expr, Expr::int(scale)])
        }
        (Boolean, _) if physical_type == PhysicalType::String => Expr::case(
            [
                (expr.clone(), Expr::string("true")),
                (!expr.clone(), Expr::string("false")),
            ],
            Expr::null(physical_type),
        ),
        (_, Boolean) if from.is_integer() => !expr.equals(&Expr::int(0)),
        (_, Boolean) if from.is_floating() => !value.to_comparison_key().equals(&Expr::int(0)),
        (_, _) if is_integer_like(from) && to.is_integer() => expr.to_numeric(),
        (_, _) if (is_integer_like(from) || from.is_floating()) && to.is_floating() => {
            expr.to_numeric().call_unary(float_conversion)
        }
        (_, _) if from.is_floating() && to.is_integer() => expr.call_unary(&function::FLOAT_TO_INT),

        (_, &Decimal128(precision, scale)) if from.is_integer() => {
            upscale_decimal(expr, scale, get_decimal_range(precision)?, overflow)?
        }
        (_, &Decimal128(precision, scale @ 0..)) if from.is_floating() => {
            let scaled = Expr::call(
                &function::FLOAT_MULTIPLY,
                [
                    Expr::f64(10f64.powi(scale.into())),
                    expr.call_unary(&function::TO_F64),
                ],
            );
            scaled
                .call_unary(&function::FLOAT_ROUND)
                .call_unary(&function::FLOAT_TO_INT)
                .restrict_to_range(get_decimal_range(precision)?, overflow)
        }
        (&Decimal128(from_precision, from_scale), &Decimal128(precision, scale)) => {
            let exponent = scale - from_scale;
            // DataFusion checks the result's precision only if `from_precision` can overflow it.
            let always_fits =
                i16::from(from_precision) + i16::from(exponent) + i16::from(exponent < 0)
                    <= i16::from(precision);
            let range = if always_fits {
                ValueRange::ANY
            } else {
                get_decimal_range(precision)?
            };
            match exponent {
                0.. if always_fits => expr.clone() * Expr::int(get_power_of_ten(exponent)?),
                0.. => upscale_decimal(expr, exponent, range, overflow)?,
                _ => divide_rounding(expr, get_power_of_ten(-exponent)?)
                    .restrict_to_range(range, overflow),
            }
        }
        (&Decimal128(_, scale), _) if to.is_integer() => {
            expr.clone() / Expr::int(get_power_of_ten(scale)?)
        }
        (&Decimal128(_, scale), _) if to.is_floating() => Expr::call(
            &function::FLOAT_DIVIDE,
            [
                expr.call_unary(&function::TO_F64),
                Expr::f64(10f64.powi(scale.into())),
            ],
        )
        .call_unary(float_conversion),

        (Int32 | Int64, Date32) | (Date32 | Date64, Int32 | Int64) | (Int64, Date64) => {
            expr.clone()
        }
        (_, Timestamp(..) | Duration(_)) if from.is_integer() => expr.clone(),
        (Date32 | Int32, Date64) => expr.clone() * Expr::int(SECONDS_PER_DAY * 1000),
        (Date64, Date32) => expr.clone() / Expr::int(SECONDS_PER_DAY * 1000),
        (Date32, Timestamp(unit, None)) => {
            expr.clone() * Expr::int(SECONDS_PER_DAY * get_units_per_second(*unit))
        }
        (Timestamp(from_unit, from_zone), Timestamp(unit, zone))
            if from_zone.is_some() || zone.is_none() =>
        {
            convert_time_unit(expr, *from_unit, *unit)
        }
        (Timestamp(_, None) | Date32, Timestamp(unit, Some(zone))) => {
            let local = cast_value(value.clone(), &Timestamp(*unit, None), overflow)?.expr;
            let units_per_second = get_units_per_second(*unit);
            TimeZone::try_from_name(zone)?.to_utc(
                &check_calendar_range(local, SECONDS_PER_DAY * units_per_second),
                units_per_second,
                overflow,
            )
        }
        (Timestamp(..), Date32) => LocalTime::try_from_value(&value, OverflowMode::RowError)?.days,
        _ => return Err(create_reason()),
    };
    Ok(TypedExpr::new(converted, to.clone()).fit_to_type(overflow))
}

/// Returns `value * 10^exponent` within `range`. The range check precedes the multiplication, so
/// the product cannot overflow.
fn upscale_decimal(
    value: &Expr,
    exponent: i8,
    range: ValueRange,
    overflow: OverflowMode,
) -> Result<Expr, UnsupportedReason> {
    let factor = get_power_of_ten(exponent)?;
    Ok(value.restrict_to_range(
        ValueRange::new(range.lo / factor, range.hi / factor),
        overflow,
    ) * Expr::int(factor))
}

/// Divides `value` by `divisor`, rounding half away from zero.
pub(in crate::translate) fn divide_rounding(value: &Expr, divisor: i128) -> Expr {
    value.clone() / Expr::int(divisor) + value.clone() % Expr::int(divisor) / Expr::int(divisor / 2)
}

/// Divides the integers `dividend` and `divisor` as Float64 values.
pub(in crate::translate) fn divide_as_floats(dividend: &Expr, divisor: &Expr) -> Expr {
    Expr::call(
        &function::FLOAT_DIVIDE,
        [dividend, divisor].map(|integer| integer.call_unary(&function::TO_F64)),
    )
}

fn convert_time_unit(value: &Expr, from: TimeUnit, to: TimeUnit) -> Expr {
    match (get_units_per_second(from), get_units_per_second(to)) {
        (from, to) if from > to => value.clone() / Expr::int(from / to),
        (from, to) => value.clone() * Expr::int(to / from),
    }
}
