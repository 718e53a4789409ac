//! Addition of intervals to dates and timestamps.

use datafusion::arrow::datatypes::{DataType, IntervalUnit};
use datafusion::physical_expr::expressions::CastExpr;
use datafusion::scalar::ScalarValue;
use datafusion_cuda_kernels::ir::{Expr, OverflowMode, function};
use datafusion_cuda_kernels::types::ValueRange;

use super::calendar::{
    CALENDAR_DAYS, NANOSECONDS_PER_SECOND, SECONDS_PER_DAY, get_units_per_second,
};
use super::time_zone::TimeZone;
use super::{ExprTranslator, TypedExpr, TypedExprResult};
use crate::plan_util::{PhysicalExprRef, UnsupportedReason, unsupported};

const MAX_MONTHS: i128 = 120_000;
/// The days that DataFusion's calendar arithmetic can represent in every time zone.
const SAFE_DAYS: ValueRange = ValueRange::new(CALENDAR_DAYS.lo + 2, CALENDAR_DAYS.hi - 2);

/// The fields of an interval, in the order in which they are added.
pub(in crate::translate) struct Interval<N = i128> {
    pub months: i128,
    pub days: i128,
    pub nanoseconds: N,
}

impl Interval {
    pub fn try_from_scalar(value: &ScalarValue) -> Result<Self, UnsupportedReason> {
        let (months, days, nanoseconds) = match *value {
            ScalarValue::IntervalYearMonth(Some(months)) => (months, 0, 0),
            ScalarValue::IntervalDayTime(Some(fields)) => {
                (0, fields.days, i64::from(fields.milliseconds) * 1_000_000)
            }
            ScalarValue::IntervalMonthDayNano(Some(fields)) => {
                (fields.months, fields.days, fields.nanoseconds)
            }
            _ => unsupported!("the interval {value} is not supported"),
        };
        if i128::from(months).abs() > MAX_MONTHS {
            unsupported!("an interval of {months} months exceeds the limit of {MAX_MONTHS} months");
        }
        Ok(Self {
            months: months.into(),
            days: days.into(),
            nanoseconds: nanoseconds.into(),
        })
    }
}

impl ExprTranslator {
    /// Translates `time + sign * interval`. Returns `None` if `interval` is not an interval.
    pub(in crate::translate) fn add_interval(
        &mut self,
        time: &PhysicalExprRef,
        sign: i128,
        interval: &PhysicalExprRef,
        input: &[TypedExpr],
    ) -> Result<Option<TypedExpr>, UnsupportedReason> {
        let cast = interval.downcast_ref::<CastExpr>();
        let cast =
            cast.filter(|cast| *cast.cast_type() == DataType::Interval(IntervalUnit::MonthDayNano));
        let interval = match (self.get_constant(interval)?, cast) {
            (Some(value), _) if matches!(value.data_type(), DataType::Interval(_)) => {
                let Interval {
                    months,
                    days,
                    nanoseconds,
                } = Interval::try_from_scalar(&value)?;
                Interval {
                    months: sign * months,
                    days: sign * days,
                    nanoseconds: Expr::int(sign * nanoseconds),
                }
            }
            // DataFusion plans `date + integer` as a cast from a duration to an interval.
            (_, Some(cast)) => {
                let TypedExpr {
                    expr,
                    data_type: DataType::Duration(unit),
                } = self.translate_value(cast.expr(), input)?
                else {
                    unsupported!(
                        "the interval {interval} is not supported: it is neither a constant nor \
                         a cast of a duration"
                    )
                };
                let nanoseconds = (expr
                    * Expr::int(NANOSECONDS_PER_SECOND / get_units_per_second(unit)))
                .restrict_to_range(ValueRange::I64, OverflowMode::RowError);
                Interval {
                    months: 0,
                    days: 0,
                    nanoseconds: nanoseconds * Expr::int(sign),
                }
            }
            _ => return Ok(None),
        };
        shift_by_interval(self.translate_value(time, input)?, interval).map(Some)
    }
}

pub(in crate::translate) fn add_months(days: &Expr, months: &Expr) -> Expr {
    Expr::call(&function::ADD_MONTHS, [days.clone(), months.clone()])
}

/// Returns `time`, with a row error for a value outside [`SAFE_DAYS`].
pub(in crate::translate) fn check_calendar_range(time: Expr, units_per_day: i128) -> Expr {
    time.restrict_to_range(
        ValueRange::new(SAFE_DAYS.lo * units_per_day, SAFE_DAYS.hi * units_per_day),
        OverflowMode::RowError,
    )
}

fn shift_by_interval(time: TypedExpr, interval: Interval<Expr>) -> TypedExprResult {
    let (units_per_day, zone, remainder) = match &time.data_type {
        DataType::Date32 => (
            1,
            TimeZone::UTC,
            interval.nanoseconds / Expr::int(SECONDS_PER_DAY * NANOSECONDS_PER_SECOND),
        ),
        DataType::Timestamp(unit, zone) => (
            SECONDS_PER_DAY * get_units_per_second(*unit),
            zone.as_deref()
                .map_or(Ok(TimeZone::UTC), TimeZone::try_from_name)?,
            interval
                .nanoseconds
                .floor_divide(NANOSECONDS_PER_SECOND / get_units_per_second(*unit)),
        ),
        other => unsupported!("adding an interval to {other} is not supported"),
    };
    // Months and days are added in local time.
    let shift_in_local_time = |time: Expr, apply_shift: &dyn Fn(Expr) -> Expr| {
        let units_per_second = (units_per_day / SECONDS_PER_DAY).max(1);
        let local = check_calendar_range(
            apply_shift(zone.to_local(&time, units_per_second)),
            units_per_day,
        );
        zone.to_utc(&local, units_per_second, OverflowMode::RowError)
    };
    let mut result = check_calendar_range(time.expr, units_per_day);
    if interval.months != 0 {
        result = shift_in_local_time(result, &|local| {
            let day = local.floor_divide(units_per_day);
            local + (add_months(&day, &Expr::int(interval.months)) - day) * Expr::int(units_per_day)
        });
    }
    if interval.days != 0 {
        result = shift_in_local_time(result, &|local| {
            local + Expr::int(interval.days * units_per_day)
        });
    }
    Ok(TypedExpr::new(
        check_calendar_range(result + remainder, units_per_day),
        time.data_type,
    )
    .fit_to_type(OverflowMode::RowError))
}
