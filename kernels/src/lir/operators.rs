//! Lowers the operators that evaluate all of their arguments.
//!
//! A value under a NULL is undefined. Cheap operators compute with it anyway, in unsigned
//! arithmetic. One that loops, divides, reads a string or raises is guarded.

use std::sync::Arc;

use super::builder::{NullableValue, ProgramBuilder};
use super::expr::get_register_type;
use super::{Argument, ArgumentIndex, Call, Constant, Instruction, Operand};
use crate::error::{Error, Result};
use crate::ir::{Comparison, DeviceType, Expr, Op, OverflowMode, RowError, function};
use crate::regex::Automaton;
use crate::types::{Arithmetic, PhysicalType, ValueRange};

impl ProgramBuilder {
    /// `values` are the lowered arguments of `expr`.
    pub(super) fn lower_operator(
        &mut self,
        expr: &Expr,
        values: &[NullableValue],
    ) -> Result<NullableValue> {
        let (first, last) = (values[0], values[values.len() - 1]);
        let (value, is_null) = match expr.op() {
            Op::EvaluateAfter => return Ok(first),
            Op::IsNull => (first.is_null, Operand::Bool(false)),
            Op::IfNull => (
                self.emit_call(
                    &function::SELECT_VALUE,
                    &[first.is_null, last.value, first.value],
                )?,
                self.emit_and(first.is_null, last.is_null)?,
            ),
            Op::NullUnless => {
                let is_true = self.emit_is(first, true)?;
                let is_masked = self.emit_not(is_true)?;
                (last.value, self.emit_or(is_masked, last.is_null)?)
            }
            _ => {
                let mut null_flags = values.iter().map(|value| value.is_null);
                let has_null = null_flags.try_fold(Operand::Bool(false), |has_null, is_null| {
                    self.emit_or(has_null, is_null)
                })?;
                self.lower_null_propagating(expr, values, has_null)?
            }
        };
        self.finish_value(expr, value, is_null)
    }

    /// Returns the value and its NULL flag. `has_null` is whether any of `values` is NULL.
    fn lower_null_propagating(
        &mut self,
        expr: &Expr,
        values: &[NullableValue],
        has_null: Operand,
    ) -> Result<(Operand, Operand)> {
        let (args, first, last) = (expr.args(), values[0], values[values.len() - 1]);
        let zero = Operand::Zero(get_register_type(expr));
        let reads_string = args
            .iter()
            .any(|arg| arg.physical_type() == PhysicalType::String);
        let skips_if = |needs_guard: bool| {
            if needs_guard {
                has_null
            } else {
                Operand::Bool(false)
            }
        };
        let value = match expr.op() {
            Op::Load(array) => self.lower_load(array, &args[0], first)?,
            Op::Not => self.emit_not(first.value)?,
            Op::IsNotDistinctFrom => {
                let are_both_null = self.emit_and(first.is_null, last.is_null)?;
                let is_same = self.emit_guarded(has_null, are_both_null, |builder| {
                    builder.emit_comparison(Comparison::Equal, first.value, last.value)
                })?;
                return Ok((is_same, Operand::Bool(false)));
            }
            Op::Require => {
                let is_violated = self.emit_not(first.value)?;
                self.emit_row_error(is_violated, has_null, RowError::InvalidValue)?;
                return Ok((last.value, last.is_null));
            }
            Op::Raise => {
                let has_code = self.emit_conversion(first.value, DeviceType::Bool);
                let condition = self.emit_and_not(has_code, has_null)?;
                self.emit_raise(condition, first.value);
                Operand::Bool(true)
            }
            Op::RestrictToRange(range, OverflowMode::Wrap) => {
                self.emit_wrap(first.value, *range)?
            }
            Op::RestrictToRange(_, mode) => {
                let [low, high] = [expr.range().lo, expr.range().hi]
                    .map(|bound| self.add_number(bound, zero.data_type()));
                let is_outside =
                    self.emit_call(&function::IS_OUTSIDE, &[first.value, low, high])?;
                let Some(row_error) = RowError::from_overflow_mode(*mode) else {
                    return Ok((first.value, self.emit_or(has_null, is_outside)?));
                };
                self.emit_row_error(is_outside, has_null, row_error)?;
                first.value
            }
            Op::Arithmetic { op, checked } => {
                self.lower_arithmetic(expr, *op, *checked, [first.value, last.value], has_null)?
            }
            Op::Compare(comparison) => {
                self.emit_guarded(skips_if(reads_string), zero, |builder| {
                    builder.emit_comparison(*comparison, first.value, last.value)
                })?
            }
            Op::Call(function) => {
                let operands: Vec<_> = values.iter().map(|value| value.value).collect();
                let call = Call::try_infer(function, &operands)?;
                self.emit_guarded(skips_if(function.loops || reads_string), zero, |builder| {
                    Ok(builder.emit_typed_call(call, zero.data_type()))
                })?
            }
            Op::RegexMatch(automaton) => self.emit_guarded(has_null, zero, |builder| {
                let (automaton, target) = (
                    builder.add_automaton(automaton),
                    builder.create_register(DeviceType::Bool),
                );
                builder.emit(Instruction::MatchRegex {
                    target,
                    automaton,
                    string: first.value,
                });
                Ok(target.into())
            })?,
            other => {
                return Err(Error::Internal(format!(
                    "the operator {other:?} has no lowering"
                )));
            }
        };
        Ok((value, has_null))
    }

    /// Raises `row_error` where `condition` is true and `is_null` is false.
    pub(super) fn emit_row_error(
        &mut self,
        condition: Operand,
        is_null: Operand,
        row_error: RowError,
    ) -> Result<()> {
        let condition = self.emit_and_not(condition, is_null)?;
        self.emit_raise(condition, Operand::Immediate(row_error as u32));
        Ok(())
    }

    /// Equal automata share an argument, and so one copy in shared memory.
    fn add_automaton(&mut self, automaton: &Arc<Automaton>) -> ArgumentIndex {
        let is_equal = |argument: &Argument| matches!(argument, Argument::Constant(Constant::Automaton(other)) if other.table() == automaton.table());
        match self.arguments().iter().position(is_equal) {
            Some(index) => ArgumentIndex(index),
            None => self.add_argument(Argument::Constant(Constant::Automaton(automaton.clone()))),
        }
    }

    /// Wraps `value` into `range`, which is that of an integer type of up to 64 bits.
    fn emit_wrap(&mut self, value: Operand, range: ValueRange) -> Result<Operand> {
        let (is_signed, bit_count) = (range.lo < 0, 128 - range.get_span().leading_zeros());
        let data_type = match (is_signed, bit_count) {
            (true, 8) => return self.emit_call(&function::WRAP_TO_I8, &[value]),
            (true, 16) => return self.emit_call(&function::WRAP_TO_I16, &[value]),
            (false, 8) => return self.emit_call(&function::WRAP_TO_U8, &[value]),
            (false, 16) => return self.emit_call(&function::WRAP_TO_U16, &[value]),
            (true, _) => DeviceType::from_range(range),
            (false, _) => DeviceType::from_byte_count(range.get_byte_width()),
        };
        Ok(self.emit_conversion(value, data_type))
    }

    fn emit_comparison(
        &mut self,
        comparison: Comparison,
        mut left: Operand,
        mut right: Operand,
    ) -> Result<Operand> {
        if left.data_type() == DeviceType::String {
            (left, right) = match comparison {
                Comparison::Equal => {
                    return self.emit_call(&function::STRING_EQUAL, &[left, right]);
                }
                Comparison::NotEqual => (
                    self.emit_call(&function::STRING_EQUAL, &[left, right])?,
                    Operand::Bool(true),
                ),
                _ => (
                    self.emit_call(&function::COMPARE_STRINGS, &[left, right])?,
                    Operand::Zero(DeviceType::I32),
                ),
            };
        }
        let (function, operands) = match comparison {
            Comparison::Equal => (&function::IS_EQUAL, [left, right]),
            Comparison::NotEqual => (&function::IS_NOT_EQUAL, [left, right]),
            Comparison::Less => (&function::IS_LESS, [left, right]),
            Comparison::LessOrEqual => (&function::IS_LESS_OR_EQUAL, [left, right]),
            Comparison::Greater => (&function::IS_LESS, [right, left]),
            Comparison::GreaterOrEqual => (&function::IS_LESS_OR_EQUAL, [right, left]),
        };
        self.emit_call(function, &operands)
    }

    fn lower_arithmetic(
        &mut self,
        expr: &Expr,
        operator: Arithmetic,
        is_checked: bool,
        [left, right]: [Operand; 2],
        has_null: Operand,
    ) -> Result<Operand> {
        let [left_range, right_range] = [0, 1].map(|index| expr.args()[index].range());
        let result_type = get_register_type(expr);
        let (function, overflow_test) = match operator {
            Arithmetic::Add => (&function::WRAPPING_ADD, Some(&function::ADD_OVERFLOWS)),
            Arithmetic::Subtract => (
                &function::WRAPPING_SUBTRACT,
                Some(&function::SUBTRACT_OVERFLOWS),
            ),
            Arithmetic::Multiply => (
                &function::WRAPPING_MULTIPLY,
                Some(&function::MULTIPLY_OVERFLOWS),
            ),
            Arithmetic::Divide => (&function::DIVIDE, Some(&function::DIVIDE_OVERFLOWS)),
            Arithmetic::Remainder => (&function::REMAINDER, None),
        };
        let result = if matches!(operator, Arithmetic::Divide | Arithmetic::Remainder) {
            if right_range.contains_value(0) {
                let is_zero = self.emit_call(
                    &function::IS_EQUAL,
                    &[right, Operand::Zero(DeviceType::I32)],
                )?;
                self.emit_row_error(is_zero, has_null, RowError::InvalidValue)?;
            }
            let common_type =
                DeviceType::from_range(expr.range().union(left_range).union(right_range));
            let call = Call::try_new(function, common_type, &[left, right])?;
            self.emit_guarded(has_null, Operand::Zero(result_type), |builder| {
                Ok(builder.emit_typed_call(call, result_type))
            })?
        } else {
            let call = Call::try_new(function, result_type.to_unsigned(), &[left, right])?;
            self.emit_typed_call(call, result_type)
        };
        let may_overflow =
            is_checked && left_range.apply_arithmetic(operator, right_range).is_none();
        if let Some(overflow_test) = overflow_test.filter(|_| may_overflow) {
            let has_overflowed = self.emit_call(overflow_test, &[left, right, result])?;
            self.emit_row_error(has_overflowed, has_null, RowError::InvalidValue)?;
        }
        Ok(result)
    }
}
