//! Interval arithmetic on the values of integer expressions.

/// A binary integer operator.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Arithmetic {
    /// `left + right`.
    Add,
    /// `left - right`.
    Subtract,
    /// `left * right`.
    Multiply,
    /// `left / right`, truncated toward zero. A zero divisor is a row error.
    Divide,
    /// `left % right`, with the sign of `left`. A zero divisor is a row error.
    Remainder,
}

/// The closed interval that every non-NULL value of an expression lies in.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ValueRange {
    /// The lower bound, inclusive.
    pub lo: i128,
    /// The upper bound, inclusive.
    pub hi: i128,
}

impl ValueRange {
    /// Every 128-bit integer.
    pub const ANY: Self = Self::new(i128::MIN, i128::MAX);
    /// Every 32-bit integer.
    pub const I32: Self = Self::from_signed_bits(32);
    /// Every 64-bit integer.
    pub const I64: Self = Self::from_signed_bits(64);

    /// Returns the range `lo..=hi`.
    pub const fn new(lo: i128, hi: i128) -> Self {
        Self { lo, hi }
    }

    /// Returns the range that contains only `value`.
    pub const fn from_value(value: i128) -> Self {
        Self::new(value, value)
    }

    /// Returns the range of the indices `0..count`, or of zero alone if `count` is zero.
    pub const fn from_index_count(count: usize) -> Self {
        Self::new(0, count.saturating_sub(1) as i128)
    }

    /// Returns the range of a two's complement integer of `bit_count` bits.
    pub const fn from_signed_bits(bit_count: u32) -> Self {
        Self::new(
            i128::MIN >> (128 - bit_count),
            i128::MAX >> (128 - bit_count),
        )
    }

    /// Returns the range of an unsigned integer of `bit_count` bits, which is less than 128.
    pub const fn from_unsigned_bits(bit_count: u32) -> Self {
        Self::new(0, i128::MAX >> (127 - bit_count))
    }

    /// Whether `other` is a subset of this range.
    pub fn contains_range(self, other: Self) -> bool {
        self.lo <= other.lo && other.hi <= self.hi
    }

    /// Returns `hi - lo`.
    pub fn get_span(self) -> u128 {
        self.hi.abs_diff(self.lo)
    }

    pub(crate) fn contains_value(self, value: i128) -> bool {
        self.contains_range(Self::from_value(value))
    }

    pub(crate) fn union(self, other: Self) -> Self {
        Self::new(self.lo.min(other.lo), self.hi.max(other.hi))
    }

    /// Returns the intersection with `bounds`, or the nearest end of `bounds` if that is empty.
    pub(crate) fn clamp(self, bounds: Self) -> Self {
        let clamp_value = |value: i128| value.clamp(bounds.lo, bounds.hi);
        Self::new(clamp_value(self.lo), clamp_value(self.hi))
    }

    /// Returns the smallest power of two of bytes that holds `hi - lo`.
    pub(crate) fn get_byte_width(self) -> usize {
        let bit_count = 128 - self.get_span().leading_zeros() as usize;
        bit_count.div_ceil(8).next_power_of_two()
    }

    /// Returns the range of `self operator other`, or `None` if that can overflow 128 bits.
    pub(crate) fn apply_arithmetic(self, operator: Arithmetic, other: Self) -> Option<Self> {
        let evaluate_corners = |other: Self, apply_operator: fn(i128, i128) -> Option<i128>| {
            let mut range = Self::from_value(apply_operator(self.lo, other.lo)?);
            for (a, b) in [
                (self.lo, other.hi),
                (self.hi, other.lo),
                (self.hi, other.hi),
            ] {
                range = range.union(Self::from_value(apply_operator(a, b)?));
            }
            Some(range)
        };
        match operator {
            Arithmetic::Add => evaluate_corners(other, i128::checked_add),
            Arithmetic::Subtract => evaluate_corners(other, i128::checked_sub),
            Arithmetic::Multiply => evaluate_corners(other, i128::checked_mul),
            Arithmetic::Divide if other.contains_value(0) => {
                evaluate_corners(Self::new(-1, 1), i128::checked_div)
            }
            Arithmetic::Divide => evaluate_corners(other, i128::checked_div),
            Arithmetic::Remainder => {
                let max_divisor = other.lo.unsigned_abs().max(other.hi.unsigned_abs());
                let max_remainder = max_divisor.saturating_sub(1) as i128;
                Some(
                    self.union(Self::from_value(0))
                        .clamp(Self::new(-max_remainder, max_remainder)),
                )
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn result_range_contains_every_result() {
        let ranges: Vec<_> = (-4..=4)
            .flat_map(|lo| (lo..=4).map(move |hi| ValueRange::new(lo, hi)))
            .collect();
        let operations = [
            (Arithmetic::Add, i128::checked_add as fn(_, _) -> _),
            (Arithmetic::Subtract, i128::checked_sub),
            (Arithmetic::Multiply, i128::checked_mul),
            (Arithmetic::Divide, i128::checked_div),
            (Arithmetic::Remainder, i128::checked_rem),
        ];
        for (operator, apply_operator) in operations {
            for (a, b) in ranges
                .iter()
                .flat_map(|a| ranges.iter().map(move |b| (a, b)))
            {
                let range = a.apply_arithmetic(operator, *b).unwrap();
                let mut results = (a.lo..=a.hi)
                    .flat_map(|x| (b.lo..=b.hi).filter_map(move |y| apply_operator(x, y)));
                assert!(
                    results.all(|value| range.contains_value(value)),
                    "{a:?} {operator:?} {b:?}"
                );
            }
        }
    }

    #[test]
    fn byte_width_depends_only_on_the_span() {
        assert_eq!(ValueRange::from_value(1 << 90).get_byte_width(), 1);
        assert_eq!(ValueRange::new(-1, 254).get_byte_width(), 1);
        assert_eq!(ValueRange::new(-1, 255).get_byte_width(), 2);
        assert_eq!(ValueRange::new(0, 1 << 16).get_byte_width(), 4);
        assert_eq!(ValueRange::I64.get_byte_width(), 8);
        assert_eq!(ValueRange::ANY.get_byte_width(), 16);
    }
}
