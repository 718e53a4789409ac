//! The table of device functions. Each row names a function in `cuda/`, and gives its signature.
//!
//! A function never sees a NULL and never fails. In an expression, it is NULL if an argument is.

use super::{DeviceType, Expr, Signature, SignatureType};
use crate::runtime::Header;
use crate::types::{PhysicalType, ValueRange};

/// The maximum length of a string that a function builds.
pub(crate) const MAX_BUILT_STRING_BYTE_COUNT: i128 = i32::MAX as i128;

/// A device function.
#[derive(Debug)]
pub struct Function {
    pub(crate) name: &'static str,
    pub(crate) header: Header,
    pub(crate) signature: Signature,
    pub(crate) returns: Returns,
    /// Whether its cost depends on the data, so that it is worth skipping and not worth unrolling.
    pub(crate) loops: bool,
}

/// What is known of a function's result in an expression.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Returns {
    /// Any Boolean or float of the signature's type. Also for a function that only lowering calls.
    Any,
    /// The type of the first argument. A string is no longer than that argument.
    LikeFirst,
    /// A new string, which it appends to a builder as `cuda/compose.cuh` describes.
    BuiltString,
    /// An integer. Kernels rely on the range, so it must hold for all arguments.
    InRange(fn(&[Expr]) -> ValueRange),
}

macro_rules! define_functions {
    ($(
        $(#[$doc:meta])*
        $visibility:vis $constant:ident = $header:ident::$name:ident $(<$type_arguments:ident>)?
            ($($parameter:ident),*) -> $result:ident, $returns:expr, $loops:expr;
    )*) => {
        $(
            $(#[$doc])*
            $visibility static $constant: Function = Function {
                name: stringify!($name),
                header: Header::$header,
                signature: Signature {
                    type_arguments: [$($type_arguments,)? NOT_GENERIC][0],
                    parameters: &[$($parameter),*],
                    result: $result,
                },
                returns: $returns,
                loops: $loops,
            };
        )*

        #[cfg(all(test, feature = "emulator"))]
        pub(crate) static ALL_FUNCTIONS: &[&Function] = &[$(&$constant),*];
    };
}

use DeviceType as D;
use Returns::{Any, BuiltString, InRange, LikeFirst};
use SignatureType::{Exact, Generic as T};

const LOOPS: bool = true;
const NO_LOOP: bool = false;

const VOID: SignatureType = Exact(D::Void);
const BOOL: SignatureType = Exact(D::Bool);
const I32: SignatureType = Exact(D::I32);
const U32: SignatureType = Exact(D::U32);
const I64: SignatureType = Exact(D::I64);
const U64: SignatureType = Exact(D::U64);
const I128: SignatureType = Exact(D::I128);
const F32: SignatureType = Exact(D::F32);
const F64: SignatureType = Exact(D::F64);
const STRING: SignatureType = Exact(D::String);
const CASE_TABLE: SignatureType = Exact(D::CaseTable);

const NOT_GENERIC: &[D] = &[D::Void];
const SIGNED: &[D] = &[D::I32, D::I64, D::I128];
const UNSIGNED: &[D] = &[D::U32, D::U64, D::U128];
const FLOATS: &[D] = &[D::F32, D::F64];
const NUMBERS: &[D] = &[D::I32, D::I64, D::I128, D::F32, D::F64];
const ORDERED: &[D] = &[D::Bool, D::I32, D::U32, D::I64, D::U64, D::I128];
const VALUES: &[D] = &[
    D::Bool,
    D::I32,
    D::U32,
    D::I64,
    D::U64,
    D::I128,
    D::U128,
    D::F32,
    D::F64,
    D::String,
];
const CAPTURE_TABLES: &[D] = &[D::SmallCaptureTable, D::LargeCaptureTable];

define_functions! {
    /// `a & b`
    pub BIT_AND = Base::bit_and<SIGNED>(T, T) -> T, InRange(infer_masked_range), NO_LOOP;
    /// `a | b`
    pub BIT_OR = Base::bit_or<SIGNED>(T, T) -> T, InRange(infer_bitwise_range), NO_LOOP;
    /// `a ^ b`
    pub BIT_XOR = Base::bit_xor<SIGNED>(T, T) -> T, InRange(infer_bitwise_range), NO_LOOP;
    /// `value << count`, wrapping at 64 bits.
    pub SHIFT_LEFT = Base::shift_left(U64, U32) -> I64, InRange(|_| ValueRange::I64), NO_LOOP;
    /// `value >> count`, keeping the sign. The count is not negative.
    pub SHIFT_RIGHT = Base::shift_right<SIGNED>(T, U32) -> T, InRange(infer_shifted_range), NO_LOOP;
    pub(crate) BOOL_TO_INTEGER = Base::bool_to_integer(BOOL) -> I32, InRange(|_| ValueRange::new(0, 1)), NO_LOOP;
    pub(crate) HASH_NUMBER = Base::hash_number(U64, I128) -> I64, InRange(|_| ValueRange::I64), NO_LOOP;
    pub(crate) BLOOM_MASK = Base::compute_bloom_mask(U64) -> U32, InRange(|_| ValueRange::from_unsigned_bits(32)), NO_LOOP;

    /// `a + b`
    pub FLOAT_ADD = Float::float_add<FLOATS>(T, T) -> T, LikeFirst, NO_LOOP;
    /// `a - b`
    pub FLOAT_SUBTRACT = Float::float_subtract<FLOATS>(T, T) -> T, LikeFirst, NO_LOOP;
    /// `a * b`
    pub FLOAT_MULTIPLY = Float::float_multiply<FLOATS>(T, T) -> T, LikeFirst, NO_LOOP;
    /// `a / b`
    pub FLOAT_DIVIDE = Float::float_divide<FLOATS>(T, T) -> T, LikeFirst, NO_LOOP;
    /// `a % b`
    pub FLOAT_REMAINDER = Float::float_remainder<FLOATS>(T, T) -> T, LikeFirst, LOOPS;
    /// `-x`
    pub FLOAT_NEGATE = Float::float_negate<FLOATS>(T) -> T, LikeFirst, NO_LOOP;
    /// The absolute value.
    pub FLOAT_ABS = Float::float_abs<FLOATS>(T) -> T, LikeFirst, NO_LOOP;
    /// Rounds half away from zero.
    pub FLOAT_ROUND = Float::float_round<FLOATS>(T) -> T, LikeFirst, NO_LOOP;
    /// Rounds down.
    pub FLOAT_FLOOR = Float::float_floor<FLOATS>(T) -> T, LikeFirst, NO_LOOP;
    /// Rounds up.
    pub FLOAT_CEIL = Float::float_ceil<FLOATS>(T) -> T, LikeFirst, NO_LOOP;
    /// The square root.
    pub FLOAT_SQRT = Float::float_sqrt<FLOATS>(T) -> T, LikeFirst, NO_LOOP;
    /// `x < 0`, which is false for -0 and for any NaN.
    pub FLOAT_BELOW_ZERO = Float::float_below_zero<FLOATS>(T) -> BOOL, Any, NO_LOOP;
    /// Replaces -0 by +0.
    pub NORMALIZE_ZERO = Float::normalize_zero<FLOATS>(T) -> T, LikeFirst, NO_LOOP;
    /// An integer that orders as the float does in IEEE 754's total order.
    pub FLOAT_RANK = Float::float_rank<FLOATS>(T) -> I64, InRange(infer_rank_range), NO_LOOP;
    /// The inverse of [`FLOAT_RANK`].
    pub F32_FROM_RANK = Float::f32_from_rank(I32) -> F32, Any, NO_LOOP;
    /// The inverse of [`FLOAT_RANK`].
    pub F64_FROM_RANK = Float::f64_from_rank(I64) -> F64, Any, NO_LOOP;
    pub(crate) F32_FROM_BITS = Float::f32_from_bits(U32) -> F32, Any, NO_LOOP;
    /// The 64-bit float that has these bits.
    pub F64_FROM_BITS = Float::f64_from_bits(U64) -> F64, Any, NO_LOOP;
    pub(crate) F32_TO_BITS = Float::float_to_bits(F32) -> I32, Any, NO_LOOP;
    pub(crate) F64_TO_BITS = Float::float_to_bits(F64) -> I64, Any, NO_LOOP;
    /// The nearest 32-bit float to a number.
    pub TO_F32 = Float::to_f32<NUMBERS>(T) -> F32, Any, NO_LOOP;
    /// The nearest 64-bit float to a number.
    pub TO_F64 = Float::to_f64<NUMBERS>(T) -> F64, Any, NO_LOOP;
    /// Truncates a float. Returns `i128::MIN` for one that no integer holds.
    pub FLOAT_TO_INT = Float::float_to_int(F64) -> I128, InRange(|_| ValueRange::ANY), NO_LOOP;

    /// `(string, prefix)`
    pub STARTS_WITH = String::string_starts_with(STRING, STRING) -> BOOL, Any, LOOPS;
    /// `(string, suffix)`
    pub ENDS_WITH = String::string_ends_with(STRING, STRING) -> BOOL, Any, LOOPS;
    /// `(string, substring)`
    pub CONTAINS = Substring::string_contains(STRING, STRING) -> BOOL, Any, LOOPS;
    /// `(string, pattern)`, for a pattern that differs from row to row.
    pub LIKE = Regex::like_dynamic(STRING, STRING) -> BOOL, Any, LOOPS;
    /// `(string, start, end)`, in characters counted from zero.
    pub SLICE = Substring::string_slice(STRING, I128, I128) -> STRING, LikeFirst, LOOPS;
    /// `(string, count)`: the first characters, or all but the last if `count` is negative.
    pub LEFT = Substring::string_left(STRING, I128) -> STRING, LikeFirst, LOOPS;
    /// `(string, count)`: the last characters, or all but the first if `count` is negative.
    pub RIGHT = Substring::string_right(STRING, I128) -> STRING, LikeFirst, LOOPS;
    /// `(string, characters)`
    pub TRIM_START = Substring::string_trim_start(STRING, STRING) -> STRING, LikeFirst, LOOPS;
    /// `(string, characters)`
    pub TRIM_END = Substring::string_trim_end(STRING, STRING) -> STRING, LikeFirst, LOOPS;
    /// `(string, delimiter, number)`, from 1. Empty if there is no such field.
    pub FIELD = Substring::string_field(STRING, STRING, I64) -> STRING, LikeFirst, LOOPS;
    /// `(string, delimiter, number)`, from -1 for the last.
    pub FIELD_FROM_END = Substring::string_field_from_end(STRING, STRING, I64) -> STRING, LikeFirst, LOOPS;
    /// `(string, substring)`: the number of the character at which it starts, from 1, or zero.
    pub POSITION = Substring::string_position(STRING, STRING) -> U32, InRange(infer_boundary_range), LOOPS;
    /// The first character's code point, or zero.
    pub CODE_POINT = Substring::first_code_point(STRING) -> U32, InRange(|_| ValueRange::from_unsigned_bits(21)), NO_LOOP;
    /// The length in characters.
    pub CHARACTERS = Substring::count_characters(STRING) -> U32, InRange(|args| ValueRange::new(0, args[0].range().hi)), LOOPS;
    /// The length in bytes.
    pub STRING_LENGTH = String::string_length(STRING) -> U32, InRange(|args| args[0].range()), NO_LOOP;
    pub(crate) STRING_ADDRESS = String::string_address(STRING) -> I64, InRange(|_| ValueRange::from_unsigned_bits(63)), NO_LOOP;
    pub(crate) STRING_PREFIX = String::string_prefix(STRING) -> I64, InRange(|_| ValueRange::from_unsigned_bits(62)), NO_LOOP;
    pub(crate) HASH_STRING = String::hash_string(U64, STRING) -> I64, InRange(|_| ValueRange::I64), LOOPS;
    pub(crate) STRING_EQUAL = String::string_equal(STRING, STRING) -> BOOL, Any, LOOPS;
    pub(crate) COMPARE_STRINGS = String::compare_strings(STRING, STRING) -> I32, Any, LOOPS;

    /// `(strings...)`. Lowering calls it once for each.
    pub CONCAT = Compose::append_string(STRING) -> VOID, BuiltString, LOOPS;
    /// `(string, from, to)`. An empty `from` changes nothing.
    pub REPLACE = Compose::string_replace(STRING, STRING, STRING) -> VOID, BuiltString, LOOPS;
    /// `(string, count)`
    pub REPEAT = Compose::string_repeat(STRING, I64) -> VOID, BuiltString, LOOPS;
    /// The characters in reverse.
    pub REVERSE = Compose::string_reverse(STRING) -> VOID, BuiltString, LOOPS;
    /// `(string, length, fill, pads_start)`
    pub PAD = Compose::string_pad(STRING, I64, STRING, BOOL) -> VOID, BuiltString, LOOPS;
    /// `(integer, scale)`, with a scale of 0 to 38.
    pub NUMBER_TO_STRING = Compose::number_to_string<SIGNED>(T, U32) -> VOID, BuiltString, LOOPS;
    pub(crate) LOWER = Casing::string_lower(STRING, CASE_TABLE) -> VOID, BuiltString, LOOPS;
    pub(crate) UPPER = Casing::string_upper(STRING, CASE_TABLE) -> VOID, BuiltString, LOOPS;
    /// Returns 2^64 for a string that is not a 64-bit integer.
    pub PARSE_INTEGER = Parse::parse_integer(STRING) -> I128, InRange(|_| ValueRange::from_signed_bits(66)), LOOPS;
    /// `(string, scale)`. Returns `i128::MAX` for an invalid decimal, and `i128::MIN` if undecided.
    pub PARSE_DECIMAL = Parse::parse_decimal(STRING, U32) -> I128, InRange(|_| ValueRange::ANY), LOOPS;
    /// The bits of a 64-bit float. Returns -1 for an invalid float, and -2 if undecided.
    pub PARSE_FLOAT = Parse::parse_float(STRING) -> I64, InRange(|_| ValueRange::I64), LOOPS;

    pub(crate) CAPTURE_GROUP = Capture::capture_group<CAPTURE_TABLES>(STRING, T) -> STRING, LikeFirst, LOOPS;
    pub(crate) CAPTURE_OR_ALL = Capture::capture_or_all<CAPTURE_TABLES>(STRING, T) -> STRING, LikeFirst, LOOPS;
    pub(crate) COUNT_MATCHES = Capture::count_matches<CAPTURE_TABLES>(STRING, T) -> U32, InRange(infer_boundary_range), LOOPS;
    /// `(string, table, replace_all, tokens...)`. Each token is a string or a group's table, and
    /// lowering turns them into a loop body.
    pub(crate) REPLACE_MATCHES = Capture::replace_matches<CAPTURE_TABLES>(STRING, T, BOOL) -> VOID, BuiltString, LOOPS;
    pub(crate) APPEND_GROUP = Capture::append_group<CAPTURE_TABLES>(STRING, U32, T) -> VOID, BuiltString, LOOPS;

    /// The year of a day since 1970, up to 100 million days either way.
    pub YEAR = Calendar::extract_year(I32) -> I32, InRange(infer_year_range), NO_LOOP;
    /// The month of a day, from 1.
    pub MONTH = Calendar::extract_month(I32) -> I32, InRange(|_| ValueRange::new(1, 12)), NO_LOOP;
    /// The day of the month, from 1.
    pub DAY = Calendar::extract_day(I32) -> I32, InRange(|_| ValueRange::new(1, 31)), NO_LOOP;
    /// The day of the year, from 1.
    pub DAY_OF_YEAR = Calendar::extract_day_of_year(I32) -> I32, InRange(|_| ValueRange::new(1, 366)), NO_LOOP;
    /// `(day, month_count)`: the same day of another month, or its last. Up to a million months.
    pub ADD_MONTHS = Calendar::add_months(I32, I32) -> I32, InRange(infer_added_months_range), NO_LOOP;

    // Only lowering calls the rest.
    pub(crate) LOGICAL_NOT = Operators::logical_not(BOOL) -> BOOL, Any, NO_LOOP;
    pub(crate) LOGICAL_AND = Operators::logical_and(BOOL, BOOL) -> BOOL, Any, NO_LOOP;
    pub(crate) LOGICAL_OR = Operators::logical_or(BOOL, BOOL) -> BOOL, Any, NO_LOOP;
    pub(crate) SELECT_VALUE = Operators::select_value<VALUES>(BOOL, T, T) -> T, Any, NO_LOOP;
    pub(crate) IS_EQUAL = Operators::is_equal<ORDERED>(T, T) -> BOOL, Any, NO_LOOP;
    pub(crate) IS_NOT_EQUAL = Operators::is_not_equal<ORDERED>(T, T) -> BOOL, Any, NO_LOOP;
    pub(crate) IS_LESS = Operators::is_less<ORDERED>(T, T) -> BOOL, Any, NO_LOOP;
    pub(crate) IS_LESS_OR_EQUAL = Operators::is_less_or_equal<ORDERED>(T, T) -> BOOL, Any, NO_LOOP;
    pub(crate) IS_OUTSIDE = Operators::is_outside<SIGNED>(T, T, T) -> BOOL, Any, NO_LOOP;
    pub(crate) WRAPPING_ADD = Operators::wrapping_add<UNSIGNED>(T, T) -> T, Any, NO_LOOP;
    pub(crate) WRAPPING_SUBTRACT = Operators::wrapping_subtract<UNSIGNED>(T, T) -> T, Any, NO_LOOP;
    pub(crate) WRAPPING_MULTIPLY = Operators::wrapping_multiply<UNSIGNED>(T, T) -> T, Any, NO_LOOP;
    pub(crate) WRAP_TO_I8 = Operators::wrap_to_i8(U32) -> I32, Any, NO_LOOP;
    pub(crate) WRAP_TO_I16 = Operators::wrap_to_i16(U32) -> I32, Any, NO_LOOP;
    pub(crate) WRAP_TO_U8 = Operators::wrap_to_u8(U32) -> U32, Any, NO_LOOP;
    pub(crate) WRAP_TO_U16 = Operators::wrap_to_u16(U32) -> U32, Any, NO_LOOP;
    pub(crate) GET_WORD_INDEX = Operators::get_word_index(U64) -> U64, Any, NO_LOOP;
    pub(crate) GET_BIT_MASK = Operators::get_bit_mask(U64) -> U32, Any, NO_LOOP;
    pub(crate) STORE_BYTE = Operators::store_byte(U64, U32, U32) -> VOID, Any, NO_LOOP;
    pub(crate) STORE_U32 = Operators::store_u32(U64, U32, U32) -> VOID, Any, NO_LOOP;
    pub(crate) STORE_STRING_VIEW = Operators::store_string_view(U64, U32, STRING) -> VOID, Any, NO_LOOP;
    pub(crate) LOAD_STRING_VIEW = Operators::load_string_view(U64, U32) -> STRING, Any, NO_LOOP;
    pub(crate) DIVIDE = Checked::divide_integers<SIGNED>(T, T) -> T, Any, NO_LOOP;
    pub(crate) REMAINDER = Checked::compute_remainder<SIGNED>(T, T) -> T, Any, NO_LOOP;
    pub(crate) ADD_OVERFLOWS = Checked::add_overflows(I128, I128, I128) -> BOOL, Any, NO_LOOP;
    pub(crate) SUBTRACT_OVERFLOWS = Checked::subtract_overflows(I128, I128, I128) -> BOOL, Any, NO_LOOP;
    pub(crate) MULTIPLY_OVERFLOWS = Checked::multiply_overflows(I128, I128, I128) -> BOOL, Any, NO_LOOP;
    pub(crate) DIVIDE_OVERFLOWS = Checked::divide_overflows(I128, I128, I128) -> BOOL, Any, NO_LOOP;
    pub(crate) CLAIM_DIRECT_SLOT = HashTable::claim_direct_slot(U64, U32, U32) -> BOOL, Any, NO_LOOP;
    pub(crate) ASSERT_FALSE = Assertions::assert_false(BOOL, U64, U32) -> VOID, Any, NO_LOOP;
    pub(crate) ASSERT_IN_RANGE = Assertions::assert_in_range<SIGNED>(BOOL, T, T, T, U64, U32) -> T, Any, NO_LOOP;
}

fn infer_bitwise_range(args: &[Expr]) -> ValueRange {
    let union = args[0].range().union(args[1].range());
    let bit_count = 128 - (!union.lo).max(union.hi).leading_zeros();
    if union.lo < 0 {
        ValueRange::from_signed_bits(bit_count + 1)
    } else {
        ValueRange::from_unsigned_bits(bit_count)
    }
}

fn infer_masked_range(args: &[Expr]) -> ValueRange {
    let masks = args.iter().map(Expr::range).filter(|range| range.lo >= 0);
    masks
        .map(|mask| mask.hi)
        .min()
        .map_or_else(|| infer_bitwise_range(args), |hi| ValueRange::new(0, hi))
}

fn infer_shifted_range(args: &[Expr]) -> ValueRange {
    let (value, count) = (
        args[0].range(),
        args[1].range().clamp(ValueRange::new(0, 127)),
    );
    let shift_range = |count: i128| ValueRange::new(value.lo >> count, value.hi >> count);
    shift_range(count.lo).union(shift_range(count.hi))
}

fn infer_rank_range(args: &[Expr]) -> ValueRange {
    if args[0].physical_type() == PhysicalType::F32 {
        ValueRange::I32
    } else {
        ValueRange::I64
    }
}

/// Up to the number of boundaries before, between and after a string's bytes.
fn infer_boundary_range(args: &[Expr]) -> ValueRange {
    ValueRange::new(0, args[0].range().hi + 1)
}

fn infer_added_months_range(args: &[Expr]) -> ValueRange {
    let [days, months] = [0, 1].map(|index| args[index].range().clamp(ValueRange::I32));
    let (min_day_count, max_day_count) = (
        (28 * months.lo).min(31 * months.lo),
        (28 * months.hi).max(31 * months.hi),
    );
    ValueRange::new(days.lo + min_day_count - 3, days.hi + max_day_count + 3)
}

fn infer_year_range(args: &[Expr]) -> ValueRange {
    let days = args[0].range().clamp(ValueRange::I32);
    let estimate_year = |days: i128| 1970 + (days * 400).div_euclid(146_097);
    ValueRange::new(estimate_year(days.lo) - 1, estimate_year(days.hi) + 1)
}
