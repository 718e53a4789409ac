//! Date and time functions.

use datafusion::arrow::datatypes::DataType::{Date32, Int64, Timestamp};
use datafusion::physical_expr::utils::collect_columns;
use datafusion::scalar::ScalarValue;
use datafusion_cuda_kernels::ir::{Comparison, Expr, OverflowMode, function};
use datafusion_cuda_kernels::types::ValueRange;

use super::{ExprResult, FunctionCall};
use crate::plan_util::{UnsupportedReason, unsupported};
use crate::translate::expr::calendar::{
    self, NANOSECONDS_PER_DAY, NANOSECONDS_PER_SECOND, SECONDS_PER_DAY, get_units_per_second,
};
use crate::translate::expr::cast::cast_value;
use crate::translate::expr::interval::{Interval, add_months};
use crate::translate::expr::time_zone::TimeZone;

impl FunctionCall<'_> {
    /// Returns the second argument, which must be a timestamp, its units per second and its time
    /// zone.
    fn translate_timestamp(&mut self) -> Result<(Expr, i128, Option<TimeZone>), UnsupportedReason> {
        let value = self.translate_value(1)?;
        let Timestamp(unit, zone) = &value.data_type else {
            unsupported!("{} is not supported for {}", self.name, value.data_type)
        };
        Ok((
            value.expr,
            get_units_per_second(*unit),
            zone.as_deref().map(TimeZone::try_from_name).transpose()?,
        ))
    }
}

fn floor_to_multiple(value: &Expr, step: i128) -> Expr {
    value.floor_divide(step) * Expr::int(step)
}

/// Restricts `value` to the range of nanosecond timestamps, in which DataFusion computes.
/// `overflow` applies to other values.
fn fit_to_nanosecond_range(value: &Expr, units_per_second: i128, overflow: OverflowMode) -> Expr {
    let scale = NANOSECONDS_PER_SECOND / units_per_second;
    value.restrict_to_range(
        ValueRange::new(ValueRange::I64.lo / scale, ValueRange::I64.hi / scale),
        overflow,
    )
}

pub(super) fn translate_date_part(mut call: FunctionCall) -> ExprResult {
    calendar::extract_date_part(&call.get_constant_string(0)?, &call.translate_value(1)?)
}

pub(super) fn translate_to_timestamp(mut call: FunctionCall) -> ExprResult {
    let mut value = call.translate_value(0)?;
    if value.data_type.is_floating() {
        value = cast_value(value, &Int64, OverflowMode::RowError)?;
    }
    let has_format = call.args.len() > 1 && !matches!(call.return_type, Timestamp(_, Some(_)));
    if has_format || !(value.data_type.is_integer() || matches!(value.data_type, Timestamp(..))) {
        unsupported!(
            "{} is not supported for {} with {} arguments",
            call.name,
            value.data_type,
            call.args.len()
        );
    }
    Ok(cast_value(value, call.return_type, OverflowMode::RowError)?.expr)
}

pub(super) fn translate_to_unixtime(mut call: FunctionCall) -> ExprResult {
    let value = call.translate_value(0)?;
    match value.data_type {
        Timestamp(unit, _) => Ok(value.expr / Expr::int(get_units_per_second(unit))),
        Date32 => Ok(value.expr * Expr::int(SECONDS_PER_DAY)),
        other => unsupported!("to_unixtime is not supported for {other}"),
    }
}

pub(super) fn translate_date_trunc(mut call: FunctionCall) -> ExprResult {
    let (precision, (time, units_per_second, zone)) = (
        call.get_constant_string(0)?.to_lowercase(),
        call.translate_timestamp()?,
    );
    if collect_columns(&call.args[1]).is_empty() {
        unsupported!(
            "date_trunc is not supported for the scalar {}: DataFusion truncates scalars and \
             arrays differently",
            call.args[1]
        );
    }
    let length = match precision.as_str() {
        "microsecond" => Some(units_per_second / 1_000_000),
        "millisecond" => Some(units_per_second / 1_000),
        "second" => Some(units_per_second),
        "minute" => Some(units_per_second * 60),
        "hour" if zone.is_none() => Some(units_per_second * 3600),
        "day" if zone.is_none() => Some(units_per_second * SECONDS_PER_DAY),
        _ => None,
    };
    if let Some(length) = length {
        return Ok(floor_to_multiple(&time, length.max(1)));
    }

    let zone = zone.unwrap_or(TimeZone::UTC);
    let seconds = fit_to_nanosecond_range(&time, units_per_second, OverflowMode::RowError)
        .floor_divide(units_per_second);
    let offset = zone.get_offset(&seconds);
    let local = seconds + offset.clone();
    let days = local.floor_divide(SECONDS_PER_DAY);
    let get_zero_based_field = |field| days.call_unary(field) - Expr::int(1);
    let get_midnight = |days: Expr| days * Expr::int(SECONDS_PER_DAY);
    let start = match precision.as_str() {
        "hour" => floor_to_multiple(&local, 3600),
        "day" => get_midnight(days.clone()),
        "week" => get_midnight(days.clone() - calendar::get_weekday(&days)),
        "month" => get_midnight(days.clone() - get_zero_based_field(&function::DAY)),
        "quarter" => {
            let month_offset = Expr::int(0) - get_zero_based_field(&function::MONTH) % Expr::int(3);
            get_midnight(add_months(
                &(days.clone() - get_zero_based_field(&function::DAY)),
                &month_offset,
            ))
        }
        "year" => get_midnight(days.clone() - get_zero_based_field(&function::DAY_OF_YEAR)),
        _ => unsupported!("date_trunc is not supported with precision='{precision}'"),
    };
    let start = zone.to_utc_preferring(&start, &offset) * Expr::int(units_per_second);
    Ok(fit_to_nanosecond_range(
        &start,
        units_per_second,
        OverflowMode::RowError,
    ))
}

/// Translates `date_bin`, which ignores the time zone. The result is NULL where DataFusion's
/// arithmetic overflows.
pub(super) fn translate_date_bin(mut call: FunctionCall) -> ExprResult {
    let (stride, (time, units_per_second, _)) = (
        Interval::try_from_scalar(&call.get_constant(0)?)?,
        call.translate_timestamp()?,
    );
    if call.args.len() > 2 && !matches!(call.get_constant(2)?, ScalarValue::TimestampNanosecond(..))
    {
        unsupported!("date_bin is not supported with origin={}", call.args[2]);
    }
    let (origin, scale) = (
        call.get_constant_integer(2, 0)?,
        NANOSECONDS_PER_SECOND / units_per_second,
    );
    let time =
        fit_to_nanosecond_range(&time, units_per_second, OverflowMode::Null) * Expr::int(scale);
    let fit_to_i64 = |value: Expr| value.restrict_to_range(ValueRange::I64, OverflowMode::Null);

    let bin = match (
        stride.months,
        i64::try_from(stride.days * NANOSECONDS_PER_DAY + stride.nanoseconds),
    ) {
        (0, Ok(length @ 1..)) => {
            let elapsed = fit_to_i64(time - Expr::int(origin));
            fit_to_i64(floor_to_multiple(&elapsed, length.into())) + Expr::int(origin)
        }
        (months @ 1.., _) if stride.days == 0 && stride.nanoseconds == 0 => {
            let origin_day = Expr::int(origin).floor_divide(NANOSECONDS_PER_DAY);
            let get_month_number = |day: &Expr| {
                day.call_unary(&function::YEAR) * Expr::int(12) + day.call_unary(&function::MONTH)
            };
            let elapsed = get_month_number(&time.floor_divide(NANOSECONDS_PER_DAY))
                - get_month_number(&origin_day);
            let get_bin_start = |months: &Expr| {
                add_months(&origin_day, months) * Expr::int(NANOSECONDS_PER_DAY)
                    + Expr::int(origin.rem_euclid(NANOSECONDS_PER_DAY))
            };
            let elapsed = floor_to_multiple(&elapsed, months);
            let is_after_time = get_bin_start(&elapsed).compare(Comparison::Greater, &time);
            get_bin_start(&(elapsed - is_after_time.to_numeric() * Expr::int(months)))
        }
        _ => unsupported!("date_bin is not supported with stride={}", call.args[0]),
    };
    Ok(fit_to_i64(bin) / Expr::int(scale))
}
