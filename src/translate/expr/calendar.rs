//! Extraction of calendar fields from dates and timestamps.

use datafusion::arrow::compute::kernels::cast_utils::IntervalUnit;
use datafusion::arrow::datatypes::{DataType, TimeUnit};
use datafusion_cuda_kernels::ir::{Expr, OverflowMode, function};
use datafusion_cuda_kernels::types::ValueRange;

use super::TypedExpr;
use super::time_zone::TimeZone;
use crate::plan_util::{UnsupportedReason, unsupported};

pub(in crate::translate) const SECONDS_PER_DAY: i128 = 86_400;
pub const NANOSECONDS_PER_DAY: i128 = SECONDS_PER_DAY * NANOSECONDS_PER_SECOND;
pub const NANOSECONDS_PER_SECOND: i128 = 1_000_000_000;
/// The days since 1970-01-01 that DataFusion's calendar arithmetic can represent.
pub(in crate::translate) const CALENDAR_DAYS: ValueRange = ValueRange::new(-96_465_292, 95_026_236);

pub fn get_units_per_second(unit: TimeUnit) -> i128 {
    match unit {
        TimeUnit::Second => 1,
        TimeUnit::Millisecond => 1_000,
        TimeUnit::Microsecond => 1_000_000,
        TimeUnit::Nanosecond => NANOSECONDS_PER_SECOND,
    }
}

/// A date or timestamp in the local time of its time zone.
pub(in crate::translate) struct LocalTime {
    pub days: Expr,
    second_of_day: Expr,
    nanosecond: Expr,
}

impl LocalTime {
    /// `overflow` applies to a `value` outside [`CALENDAR_DAYS`].
    pub fn try_from_value(
        value: &TypedExpr,
        overflow: OverflowMode,
    ) -> Result<Self, UnsupportedReason> {
        let time = &value.expr;
        let (units_per_second, zone) = match &value.data_type {
            DataType::Date32 => {
                let zero = time.clone() * Expr::int(0);
                return Ok(Self {
                    days: time.restrict_to_range(CALENDAR_DAYS, overflow),
                    second_of_day: zero.clone(),
                    nanosecond: zero,
                });
            }
            DataType::Timestamp(unit, zone) => (get_units_per_second(*unit), zone),
            other => unsupported!("extracting a date part is not supported for {other}"),
        };
        let time = time.restrict_to_range(
            ValueRange::new(
                CALENDAR_DAYS.lo * SECONDS_PER_DAY * units_per_second,
                (CALENDAR_DAYS.hi + 1) * SECONDS_PER_DAY * units_per_second - 1,
            ),
            overflow,
        );
        let mut seconds = time.floor_divide(units_per_second);
        if let Some(zone) = zone {
            seconds = TimeZone::try_from_name(zone)?.to_local(&seconds, 1);
        }
        Ok(Self {
            days: seconds.floor_divide(SECONDS_PER_DAY),
            second_of_day: seconds.floor_remainder(SECONDS_PER_DAY),
            nanosecond: time.floor_remainder(units_per_second)
                * Expr::int(NANOSECONDS_PER_SECOND / units_per_second),
        })
    }

    /// Returns the Thursday of the same ISO week, which determines the ISO year.
    fn get_thursday(&self) -> Expr {
        self.days.clone() - get_weekday(&self.days) + Expr::int(3)
    }

    /// Returns the seconds field with its fraction, multiplied by `units_per_second`.
    fn get_seconds(&self, units_per_second: i128) -> Expr {
        self.second_of_day.clone() % Expr::int(60) * Expr::int(units_per_second)
            + self.nanosecond.clone() / Expr::int(NANOSECONDS_PER_SECOND / units_per_second)
    }
}

/// Returns the day of the week of `days` since 1970-01-01, where Monday is 0.
pub(in crate::translate) fn get_weekday(days: &Expr) -> Expr {
    (days.clone() + Expr::int(3)).floor_remainder(7)
}

pub(in crate::translate) fn extract_date_part(
    part: &str,
    value: &TypedExpr,
) -> Result<Expr, UnsupportedReason> {
    let quotes = ['\'', '"'];
    let part = part
        .strip_prefix(quotes)
        .and_then(|suffix| suffix.strip_suffix(quotes))
        .unwrap_or(part)
        .to_lowercase();
    if part == "epoch" {
        let (function, factor) = match value.data_type {
            DataType::Timestamp(unit, _) => (&function::FLOAT_DIVIDE, get_units_per_second(unit)),
            DataType::Date32 => (&function::FLOAT_MULTIPLY, SECONDS_PER_DAY),
            ref other => unsupported!("date_part('epoch') is not supported for {other}"),
        };
        return Ok(Expr::call(
            function,
            [
                value.expr.call_unary(&function::TO_F64),
                Expr::f64(factor as f64),
            ],
        ));
    }

    let time = LocalTime::try_from_value(value, OverflowMode::Null)?;
    Ok(match (part.parse(), part.as_str()) {
        (Ok(IntervalUnit::Year), _) => time.days.call_unary(&function::YEAR),
        (Ok(IntervalUnit::Month), _) => time.days.call_unary(&function::MONTH),
        (Ok(IntervalUnit::Week), _) => {
            (time.get_thursday().call_unary(&function::DAY_OF_YEAR) - Expr::int(1)) / Expr::int(7)
                + Expr::int(1)
        }
        (Ok(IntervalUnit::Day), _) => time.days.call_unary(&function::DAY),
        (Ok(IntervalUnit::Hour), _) => time.second_of_day / Expr::int(3600),
        (Ok(IntervalUnit::Minute), _) => time.second_of_day / Expr::int(60) % Expr::int(60),
        (Ok(IntervalUnit::Second), _) => time.second_of_day % Expr::int(60),
        (Ok(IntervalUnit::Millisecond), _) => time.get_seconds(1_000),
        (Ok(IntervalUnit::Microsecond), _) => time.get_seconds(1_000_000),
        (Ok(IntervalUnit::Nanosecond), _) => time.get_seconds(NANOSECONDS_PER_SECOND),
        (_, "isoyear") => time.get_thursday().call_unary(&function::YEAR),
        (_, "qtr" | "quarter") => {
            (time.days.call_unary(&function::MONTH) + Expr::int(2)) / Expr::int(3)
        }
        (_, "doy") => time.days.call_unary(&function::DAY_OF_YEAR),
        (_, "dow") => (get_weekday(&time.days) + Expr::int(1)) % Expr::int(7),
        (_, "isodow") => get_weekday(&time.days) + Expr::int(1),
        _ => unsupported!("date_part is not supported with part='{part}'"),
    })
}
