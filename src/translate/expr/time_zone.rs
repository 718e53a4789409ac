//! Time zones, represented as tables of the periods with a constant UTC offset.

use std::num::NonZeroUsize;
use std::sync::{Arc, LazyLock};

use datafusion::arrow::array::timezone::Tz;
use datafusion::arrow::array::{ArrayRef, Int64Array};
use datafusion::arrow::datatypes::TimestampSecondType;
use datafusion::arrow::temporal_conversions::as_datetime_with_timezone;
use datafusion_cuda_kernels::ir::{Expr, OverflowMode};
use lru::LruCache;
use parking_lot::Mutex;

use crate::plan_util::UnsupportedReason;

const MAX_CACHED_ZONE_COUNT: NonZeroUsize = NonZeroUsize::new(256).unwrap();

pub(in crate::translate) enum TimeZone {
    Fixed(i64),
    Variable(Arc<OffsetPeriods>),
}

pub(in crate::translate) struct OffsetPeriods {
    offsets: ArrayRef,
    /// The last second of each period, in UTC.
    ends: ArrayRef,
    /// The last second of each period, in its local time.
    local_ends: ArrayRef,
    /// The last second of each period, in the local time of the next period.
    next_local_starts: ArrayRef,
}

impl TimeZone {
    pub const UTC: Self = Self::Fixed(0);

    pub fn try_from_name(name: &str) -> Result<Self, UnsupportedReason> {
        static CACHE: LazyLock<Mutex<LruCache<String, Arc<OffsetPeriods>>>> =
            LazyLock::new(|| Mutex::new(LruCache::new(MAX_CACHED_ZONE_COUNT)));
        let zone: Tz = name.parse()?;
        if name.starts_with(['+', '-']) || name == "UTC" {
            return Ok(Self::Fixed(get_offset_at(zone, 0)));
        }
        let mut cache = CACHE.lock();
        let periods = cache.get_or_insert_ref(name, || Arc::new(find_offset_periods(zone)));
        Ok(Self::Variable(periods.clone()))
    }

    /// Returns the UTC offset, in seconds, at the second `utc`.
    pub fn get_offset(&self, utc: &Expr) -> Expr {
        match self {
            Self::Fixed(offset) => Expr::int(*offset),
            Self::Variable(periods) => utc.look_up_sorted(&periods.ends, &periods.offsets),
        }
    }

    /// Returns the offsets of the first period that has not ended at the second `local`, and of the
    /// last period that has started. They differ if `local` is ambiguous or nonexistent.
    fn get_candidate_offsets(&self, local: &Expr) -> [Expr; 2] {
        match self {
            Self::Fixed(offset) => [Expr::int(*offset), Expr::int(*offset)],
            Self::Variable(periods) => [&periods.local_ends, &periods.next_local_starts]
                .map(|bounds| local.look_up_sorted(bounds, &periods.offsets)),
        }
    }

    /// Converts `utc`, which has `units_per_second`, to local time.
    pub fn to_local(&self, utc: &Expr, units_per_second: i128) -> Expr {
        utc.clone()
            + self.get_offset(&utc.floor_divide(units_per_second)) * Expr::int(units_per_second)
    }

    /// Converts `local` to UTC. `overflow` applies to an ambiguous or nonexistent local time.
    pub fn to_utc(&self, local: &Expr, units_per_second: i128, overflow: OverflowMode) -> Expr {
        let [first, last] = self.get_candidate_offsets(&local.floor_divide(units_per_second));
        let utc = local.clone() - first.clone() * Expr::int(units_per_second);
        match (self, overflow) {
            (Self::Fixed(_), _) => utc,
            (_, OverflowMode::Null) => utc.null_unless(&first.equals(&last)),
            _ => utc.require_condition(&first.equals(&last)),
        }
    }

    /// Converts the second `local` to UTC as `date_trunc` does: an ambiguous time uses
    /// `preferred_offset`, and a nonexistent time uses the offset of three hours earlier.
    pub fn to_utc_preferring(&self, local: &Expr, preferred_offset: &Expr) -> Expr {
        let [first, last] = self.get_candidate_offsets(local);
        let utc_with_first_offset = local.clone() - first.clone();
        if let Self::Fixed(_) = self {
            return utc_with_first_offset;
        }
        let three_hours = Expr::int(3 * 3600);
        let utc_if_nonexistent = self.to_utc(
            &(local.clone() - three_hours.clone()),
            1,
            OverflowMode::RowError,
        ) + three_hours;
        let is_existent = self.get_offset(&utc_with_first_offset).equals(&first);
        let branches = [
            (first.equals(&last), utc_with_first_offset.clone()),
            (!is_existent, utc_if_nonexistent),
            (first.equals(preferred_offset), utc_with_first_offset),
        ];
        Expr::case(branches, local.clone() - last)
    }
}

fn get_offset_at(zone: Tz, second: i64) -> i64 {
    let time = as_datetime_with_timezone::<TimestampSecondType>(second, zone);
    time.map_or(0, |time| {
        (time.naive_local() - time.naive_utc()).num_seconds()
    })
}

/// Finds the offset transitions of `zone` by sampling, because `Tz` does not expose them. The
/// database has none outside the years 1800 to 2200, and no two within 12 hours.
fn find_offset_periods(zone: Tz) -> OffsetPeriods {
    const STEP_SECONDS: i64 = 43_200;
    let (mut ends, mut offsets) = (Vec::new(), vec![get_offset_at(zone, -5_400_000_000)]);
    for start in (-5_400_000_000..7_300_000_000).step_by(STEP_SECONDS as usize) {
        let (current, next) = (
            offsets[ends.len()],
            get_offset_at(zone, start + STEP_SECONDS),
        );
        if next != current {
            let (mut last, mut after_transition) = (start, start + STEP_SECONDS);
            while after_transition - last > 1 {
                let middle = last.midpoint(after_transition);
                *if get_offset_at(zone, middle) == current {
                    &mut last
                } else {
                    &mut after_transition
                } = middle;
            }
            ends.push(last);
            offsets.push(next);
        }
    }
    let shift_ends = |shifts: &[i64]| -> ArrayRef {
        let ends = ends.iter().zip(shifts).map(|(end, offset)| end + offset);
        Arc::new(Int64Array::from_iter_values(ends.chain([i64::MAX])))
    };
    OffsetPeriods {
        ends: shift_ends(&vec![0; ends.len()]),
        local_ends: shift_ends(&offsets),
        next_local_starts: shift_ends(&offsets[1..]),
        offsets: Arc::new(Int64Array::from(offsets)),
    }
}
