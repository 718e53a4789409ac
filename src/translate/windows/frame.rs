//! Translates window frames.

use datafusion::arrow::datatypes::{DataType, TimeUnit};
use datafusion::logical_expr::{WindowFrame, WindowFrameBound, WindowFrameUnits};
use datafusion::scalar::ScalarValue;
use datafusion_cuda_kernels::ir::{Frame, FrameBound};
use datafusion_cuda_kernels::types::ValueRange;

use crate::plan_util::{UnsupportedReason, unsupported};
use crate::translate::expr::calendar::{
    NANOSECONDS_PER_DAY, NANOSECONDS_PER_SECOND, get_units_per_second,
};
use crate::translate::expr::get_physical_type_and_range;

pub(in crate::translate) const BEFORE_ROW: Frame =
    [FrameBound::PartitionStart, FrameBound::RowOffset(0)];
pub(super) const THROUGH_ROW: Frame = [FrameBound::PartitionStart, FrameBound::RowOffset(1)];
pub(in crate::translate) const BEFORE_PEERS: Frame =
    [FrameBound::PartitionStart, FrameBound::PeersStart];
pub(super) const THROUGH_PEERS: Frame = [FrameBound::PartitionStart, FrameBound::PeersEnd];
pub(super) const WHOLE_PARTITION: Frame = [FrameBound::PartitionStart, FrameBound::PartitionEnd];

/// Clamps a row `offset` to a value that still exceeds the row count of every partition.
pub(super) fn clamp_row_offset(offset: u64) -> i32 {
    offset.min(i32::MAX as u64 - 1) as i32
}

fn get_nanoseconds_per_unit(unit: TimeUnit) -> i128 {
    NANOSECONDS_PER_SECOND / get_units_per_second(unit)
}

/// Returns the range of `key_type` in which DataFusion's arithmetic neither overflows nor exceeds
/// the calendar's range.
pub(super) fn get_safe_key_range(key_type: &DataType) -> ValueRange {
    match key_type {
        DataType::Timestamp(unit, _) => {
            let max_key = ValueRange::I64.hi / get_nanoseconds_per_unit(*unit);
            ValueRange::new(-max_key, max_key)
        }
        _ => get_physical_type_and_range(key_type).1,
    }
}

/// Converts `distance` to units of `key_type`, if it does not depend on the key's value.
fn get_key_distance(distance: &ScalarValue, key_type: &DataType) -> Option<i128> {
    let distance = match (distance, key_type) {
        (ScalarValue::IntervalMonthDayNano(Some(interval)), DataType::Timestamp(unit, None)) => {
            let length =
                i128::from(interval.days) * NANOSECONDS_PER_DAY + i128::from(interval.nanoseconds);
            let unit_length = get_nanoseconds_per_unit(*unit);
            (interval.months == 0 && length % unit_length == 0).then_some(length / unit_length)?
        }
        _ if key_type.is_signed_integer() && distance.data_type() == *key_type => {
            i64::try_from(distance.cast_to(&DataType::Int64).ok()?)
                .ok()?
                .into()
        }
        _ => return None,
    };
    (distance >= 0).then_some(distance)
}

/// `key_type` is the type of the window's sort key if there is exactly one, and Null otherwise.
pub(super) fn translate_frame_bounds(
    frame: &WindowFrame,
    key_type: &DataType,
) -> Result<Frame, UnsupportedReason> {
    let translate_bound = |bound: &WindowFrameBound, is_end: bool| {
        let (sign, distance) = match bound {
            WindowFrameBound::Preceding(distance) if distance.is_null() => {
                return Some(FrameBound::PartitionStart);
            }
            WindowFrameBound::Following(distance) if distance.is_null() => {
                return Some(FrameBound::PartitionEnd);
            }
            WindowFrameBound::Preceding(distance) => (-1, Some(distance)),
            WindowFrameBound::Following(distance) => (1, Some(distance)),
            WindowFrameBound::CurrentRow => (0, None),
        };
        Some(match (frame.units, distance) {
            (WindowFrameUnits::Rows, None) => FrameBound::RowOffset(is_end.into()),
            (WindowFrameUnits::Rows, Some(ScalarValue::UInt64(Some(offset)))) => {
                FrameBound::RowOffset(sign * clamp_row_offset(*offset) + i32::from(is_end))
            }
            (_, None) if is_end => FrameBound::PeersEnd,
            (_, None) => FrameBound::PeersStart,
            (WindowFrameUnits::Range, Some(distance)) => {
                let create_bound = if is_end {
                    FrameBound::RangeEnd
                } else {
                    FrameBound::RangeStart
                };
                create_bound(i128::from(sign) * get_key_distance(distance, key_type)?)
            }
            _ => return None,
        })
    };
    match [
        translate_bound(&frame.start_bound, false),
        translate_bound(&frame.end_bound, true),
    ] {
        [Some(start), Some(end)] => Ok([start, end]),
        _ => {
            unsupported!("the window frame {frame} is not supported with sort key type {key_type}")
        }
    }
}
