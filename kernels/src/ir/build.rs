//! Expression constructors and operators.

use std::ops;
use std::sync::Arc;

use arrow::array::{Array as _, ArrayRef};

use super::function::{self, Function};
use super::{Comparison, DeviceTable, Expr, Op, OverflowMode};
use crate::column::Array;
use crate::regex::Automaton;
use crate::types::{Arithmetic, PhysicalType, ValueRange};

impl Expr {
    fn new_leaf(op: Op) -> Self {
        Self::new(op, Vec::new())
    }

    fn apply_unary(&self, op: Op) -> Self {
        Self::new(op, vec![self.clone()])
    }

    fn apply_binary(&self, op: Op, other: &Self) -> Self {
        Self::new(op, vec![self.clone(), other.clone()])
    }

    /// A reference to column `index` of an operator's input, whose values are in `range`.
    pub fn input(index: usize, physical_type: PhysicalType, range: ValueRange) -> Self {
        Self::new_leaf(Op::Input {
            index,
            physical_type,
            range,
        })
    }

    /// A NULL literal.
    pub fn null(physical_type: PhysicalType) -> Self {
        Self::new_leaf(Op::Null(physical_type))
    }

    /// A boolean literal.
    pub fn boolean(value: bool) -> Self {
        Self::new_leaf(Op::NumericLiteral(PhysicalType::Bool, value.into()))
    }

    /// An integer literal. Every literal is a kernel argument and never appears in kernel source.
    pub fn int(value: impl Into<i128>) -> Self {
        Self::new_leaf(Op::NumericLiteral(PhysicalType::Int, value.into()))
    }

    /// A 32-bit float literal.
    pub fn f32(value: f32) -> Self {
        Self::new_leaf(Op::NumericLiteral(
            PhysicalType::F32,
            value.to_bits().into(),
        ))
    }

    /// A 64-bit float literal.
    pub fn f64(value: f64) -> Self {
        Self::new_leaf(Op::NumericLiteral(
            PhysicalType::F64,
            value.to_bits().into(),
        ))
    }

    /// A string literal.
    pub fn string(value: &str) -> Self {
        Self::new_leaf(Op::StringLiteral(value.into()))
    }

    pub(crate) fn table(table: Arc<dyn DeviceTable>) -> Self {
        Self::new_leaf(Op::Table(table))
    }

    pub(crate) fn from_usize(value: usize) -> Self {
        Self::int(value as i128)
    }

    pub(crate) fn row_index(row_count: usize) -> Self {
        Self::new_leaf(Op::RowIndex(row_count))
    }

    pub(crate) fn candidate_index(row_count: usize) -> Self {
        Self::new_leaf(Op::CandidateIndex(row_count))
    }

    pub(crate) fn load(array: &Array, position: &Self) -> Self {
        position.apply_unary(Op::Load(array.clone()))
    }

    /// A call of a device function.
    pub fn call(function: &'static Function, args: impl Into<Vec<Self>>) -> Self {
        Self::new(Op::Call(function), args.into())
    }

    /// A call of `function` with `self` as its only argument.
    pub fn call_unary(&self, function: &'static Function) -> Self {
        self.apply_unary(Op::Call(function))
    }

    /// Three-valued AND.
    pub fn all(operands: impl IntoIterator<Item = Self>) -> Self {
        Self::new_connective(Op::And, true, operands)
    }

    /// Three-valued OR.
    pub fn any(operands: impl IntoIterator<Item = Self>) -> Self {
        Self::new_connective(Op::Or, false, operands)
    }

    fn new_connective(op: Op, identity: bool, operands: impl IntoIterator<Item = Self>) -> Self {
        let mut flattened = Vec::new();
        for operand in operands {
            if std::mem::discriminant(operand.op()) == std::mem::discriminant(&op) {
                flattened.extend_from_slice(operand.args());
            } else if !operand.is_boolean_literal(identity) {
                flattened.push(operand);
            }
        }
        match flattened.len() {
            0 => Self::boolean(identity),
            1 => flattened.swap_remove(0),
            _ => Self::new(op, flattened),
        }
    }

    /// The value of the first branch whose condition is true. No other value is evaluated.
    pub fn case(branches: impl IntoIterator<Item = (Self, Self)>, otherwise: Self) -> Self {
        let branches = branches.into_iter().flat_map(<[Self; 2]>::from);
        Self::new(Op::Case, branches.chain([otherwise]).collect())
    }

    /// `then` if `self` is true, `otherwise` if it is false or NULL.
    pub fn if_else(&self, then: Self, otherwise: Self) -> Self {
        Self::case([(self.clone(), then)], otherwise)
    }

    /// `self IS NULL`.
    pub fn is_null(&self) -> Self {
        self.apply_unary(Op::IsNull)
    }

    /// `self IS TRUE`: false if `self` is NULL.
    pub fn is_true(&self) -> Self {
        if self.is_nullable() {
            self.is_not_distinct_from(&Self::boolean(true))
        } else {
            self.clone()
        }
    }

    /// `fallback` if `self` is NULL, otherwise `self`. Nullable only if `fallback` is.
    pub fn if_null(&self, fallback: Self) -> Self {
        self.apply_binary(Op::IfNull, &fallback)
    }

    /// `self` if `condition` is true, otherwise NULL.
    pub fn null_unless(&self, condition: &Self) -> Self {
        condition.apply_binary(Op::NullUnless, self)
    }

    /// `self`. Raises a row error if `condition` is false.
    pub fn require_condition(&self, condition: &Self) -> Self {
        condition.apply_binary(Op::Require, self)
    }

    /// Raises the row error whose code is `self`, unless `self` is zero.
    pub(crate) fn raise_row_error(&self) -> Self {
        self.apply_unary(Op::Raise)
    }

    /// `self`. `others` are also evaluated, so that their row errors are raised.
    pub fn evaluate_after(&self, others: &[Self]) -> Self {
        Self::new(
            Op::EvaluateAfter,
            [std::slice::from_ref(self), others].concat(),
        )
    }

    /// The integer `self`, with `overflow_mode` applied if it is outside `range`.
    pub fn restrict_to_range(&self, range: ValueRange, overflow_mode: OverflowMode) -> Self {
        self.apply_unary(Op::RestrictToRange(range, overflow_mode))
    }

    /// Integer arithmetic that raises a row error on 128-bit overflow. The `std::ops` operators
    /// wrap.
    pub fn checked_arithmetic(&self, op: Arithmetic, other: &Self) -> Self {
        self.apply_binary(Op::Arithmetic { op, checked: true }, other)
    }

    /// Integer arithmetic that wraps at 128 bits.
    pub fn wrapping_arithmetic(&self, op: Arithmetic, other: &Self) -> Self {
        self.apply_binary(Op::Arithmetic { op, checked: false }, other)
    }

    /// `self / divisor`, rounded toward negative infinity. `divisor` must be positive.
    pub fn floor_divide(&self, divisor: i128) -> Self {
        if divisor == 1 {
            return self.clone();
        } else if let Op::NumericLiteral(_, value) = self.op() {
            return Self::int(value.div_euclid(divisor));
        }
        let adjustment = self
            .is_negative()
            .if_else(Self::int(divisor - 1), Self::int(0));
        (self.clone() - adjustment) / Self::int(divisor)
    }

    /// The remainder of [`Expr::floor_divide`].
    pub fn floor_remainder(&self, divisor: i128) -> Self {
        (self.clone() % Self::int(divisor) + Self::int(divisor)) % Self::int(divisor)
    }

    /// Whether the integer `self` is less than zero.
    pub fn is_negative(&self) -> Self {
        self.compare(Comparison::Less, &Self::int(0))
    }

    /// A comparison of integers, booleans or strings. Compare floats by their
    /// [`function::FLOAT_RANK`].
    pub fn compare(&self, comparison: Comparison, other: &Self) -> Self {
        self.apply_binary(Op::Compare(comparison), other)
    }

    /// `self = other`.
    pub fn equals(&self, other: &Self) -> Self {
        self.compare(Comparison::Equal, other)
    }

    /// Whether `self` and `other` are equal or both NULL. Never NULL.
    pub fn is_not_distinct_from(&self, other: &Self) -> Self {
        self.apply_binary(Op::IsNotDistinctFrom, other)
    }

    /// Converts a boolean to 0 or 1. Returns any other type unchanged.
    pub fn to_numeric(&self) -> Self {
        if self.physical_type() == PhysicalType::Bool {
            self.call_unary(&function::BOOL_TO_INTEGER)
        } else {
            self.clone()
        }
    }

    /// Whether `automaton` accepts the string `self`.
    pub fn matches(&self, automaton: Arc<Automaton>) -> Self {
        self.apply_unary(Op::RegexMatch(automaton))
    }

    /// `results[i]` for the first `i` with `bounds[i] >= self`, or the last element if there is
    /// none. `bounds` is sorted ascending. Both arrays have the same nonzero length and no NULLs.
    pub fn look_up_sorted(&self, bounds: &ArrayRef, results: &ArrayRef) -> Self {
        let bound =
            Self::candidate_index(bounds.len()).apply_unary(Op::LoadFromHost(bounds.clone()));
        let is_less = bound.compare(Comparison::Less, self);
        let position = is_less.apply_binary(Op::BinarySearch(bounds.len() - 1), self);
        position.apply_unary(Op::LoadFromHost(results.clone()))
    }
}

macro_rules! wrapping_operators {
    ($($operator:ident::$method:ident = $op:ident),*) => {$(
        impl ops::$operator for Expr {
            type Output = Self;

            fn $method(self, other: Self) -> Self {
                self.wrapping_arithmetic(Arithmetic::$op, &other)
            }
        }
    )*};
}

wrapping_operators!(
    Add::add = Add,
    Sub::sub = Subtract,
    Mul::mul = Multiply,
    Div::div = Divide,
    Rem::rem = Remainder
);

impl ops::Not for Expr {
    type Output = Self;

    fn not(self) -> Self {
        self.apply_unary(Op::Not)
    }
}
