//! Lowers leaves, loops and the expressions that skip some of their arguments.

use super::builder::{NullableValue, ProgramBuilder};
use super::{Argument, Constant, HashTableOperand, Instruction, Operand};
use crate::column::HashSlots;
use crate::error::{Error, Result};
use crate::ir::{DeviceType, Expr, Op, function};

/// What a hash table returns for a key that it does not have.
pub(super) const NO_ROW: Operand = Operand::Immediate(u32::MAX);

pub(super) fn get_register_type(expr: &Expr) -> DeviceType {
    DeviceType::from_physical_type(expr.physical_type(), expr.range())
}

impl ProgramBuilder {
    /// Lowers `expr`, unless an enclosing block has its value already.
    pub(super) fn lower_expr(&mut self, expr: &Expr) -> Result<NullableValue> {
        let mut scopes = self.scopes.iter().rev();
        if let Some((_, value)) = scopes.find_map(|scope| scope.get(&expr.id())) {
            return Ok(*value);
        }
        let value = self.lower_unchecked(expr)?;
        let value = self.assert_inferred_range(expr, value)?;
        // A candidate's value belongs to the innermost loop.
        if let (Some(scope), false) = (
            self.scopes.last_mut(),
            matches!(expr.op(), Op::CandidateIndex(_)),
        ) {
            scope.insert(expr.id(), (expr.clone(), value));
        }
        Ok(value)
    }

    pub(super) fn lower_exprs(&mut self, exprs: &[Expr]) -> Result<Vec<NullableValue>> {
        exprs.iter().map(|expr| self.lower_expr(expr)).collect()
    }

    /// Whether the Boolean `expr` is true. Never NULL.
    pub(super) fn lower_condition(&mut self, expr: &Expr) -> Result<Operand> {
        let value = self.lower_expr(expr)?;
        self.emit_is(value, true)
    }

    pub(super) fn add_hash_table(&mut self, slots: &HashSlots) -> HashTableOperand {
        HashTableOperand {
            slots: self.add_buffer(&slots.buffer),
            capacity: self.add_count(slots.capacity),
            stride: slots.stride,
        }
    }

    /// The NULL flag of `expr`: `is_null`, or false if `expr` was inferred never to be NULL.
    pub(super) fn resolve_null_flag(&mut self, expr: &Expr, is_null: Operand) -> Result<Operand> {
        if expr.is_nullable() {
            return Ok(is_null);
        }
        self.assert_not_null(expr, is_null)?;
        Ok(Operand::Bool(false))
    }

    /// `value` in the register type of `expr`, with its NULL flag.
    pub(super) fn finish_value(
        &mut self,
        expr: &Expr,
        value: Operand,
        is_null: Operand,
    ) -> Result<NullableValue> {
        Ok(NullableValue {
            value: self.emit_conversion(value, get_register_type(expr)),
            is_null: self.resolve_null_flag(expr, is_null)?,
        })
    }

    fn lower_unchecked(&mut self, expr: &Expr) -> Result<NullableValue> {
        let (args, register_type) = (expr.args(), get_register_type(expr));
        let unbound_error = || {
            Error::Internal(format!(
                "the expression {:?} is not bound to data",
                expr.op()
            ))
        };
        let value = match expr.op() {
            Op::Input { .. } | Op::LoadFromHost(_) => return Err(unbound_error()),
            _ if expr.properties().builds_string => return Err(unbound_error()),
            Op::RowIndex(_) => self.emit_conversion(Operand::RowIndex, DeviceType::I32),
            Op::CandidateIndex(_) => {
                let candidate = self.candidate.ok_or_else(unbound_error)?;
                self.emit_conversion(candidate.into(), DeviceType::I32)
            }
            Op::NumericLiteral(_, number) => self.add_number(*number, register_type),
            Op::StringLiteral(string) => {
                let index = self.add_argument(Argument::Constant(Constant::String(string.clone())));
                self.add_count(string.len());
                Operand::Argument(index, DeviceType::String)
            }
            Op::Table(table) => {
                let index = self.add_argument(Argument::Constant(Constant::Table(table.clone())));
                Operand::Argument(index, table.device_type())
            }
            Op::Null(_) => {
                return Ok(NullableValue {
                    value: Operand::Zero(register_type),
                    is_null: Operand::Bool(true),
                });
            }
            Op::And => return self.lower_connective(expr, false),
            Op::Or => return self.lower_connective(expr, true),
            Op::Case => return self.lower_case(expr),
            Op::BinarySearch(count) => return self.lower_search(expr, *count),
            Op::HashLookup(slots, _) => return self.lower_find(expr, slots),
            // A stored value is undefined under a NULL, so only the masked value has a range.
            Op::NullUnless
                if self.options.asserts_ranges && matches!(args[1].op(), Op::Load(_)) =>
            {
                let values = [self.lower_expr(&args[0])?, self.lower_unchecked(&args[1])?];
                return self.lower_operator(expr, &values);
            }
            _ => {
                let values = self.lower_exprs(args)?;
                return self.lower_operator(expr, &values);
            }
        };
        Ok(NullableValue::from_non_null(value))
    }

    fn lower_search(&mut self, expr: &Expr, count: usize) -> Result<NullableValue> {
        let key = self.lower_expr(&expr.args()[1])?;
        let is_null = self.resolve_null_flag(expr, key.is_null)?;
        let value =
            self.emit_guarded(is_null, Operand::Zero(get_register_type(expr)), |builder| {
                let is_before = builder.lower_candidate_test(&expr.args()[0])?;
                let count = Operand::Argument(builder.add_count(count), DeviceType::U32);
                let target = builder.create_register(DeviceType::U32);
                builder.emit(Instruction::BinarySearch {
                    target,
                    count,
                    is_before,
                });
                Ok(target.into())
            })?;
        Ok(NullableValue { value, is_null })
    }

    fn lower_find(&mut self, expr: &Expr, slots: &HashSlots) -> Result<NullableValue> {
        // The keys are lowered before the loop, so that it computes them once.
        let hash = self.lower_exprs(&expr.args()[1..])?[0];
        let row_index = self.emit_guarded(hash.is_null, NO_ROW, |builder| {
            let table = builder.add_hash_table(slots);
            let is_equal = builder.lower_candidate_test(&expr.args()[0])?;
            let target = builder.create_register(DeviceType::U32);
            builder.emit(Instruction::FindKey {
                target,
                table,
                hash: hash.value,
                is_equal,
            });
            Ok(target.into())
        })?;
        let is_null = self.emit_call(&function::IS_EQUAL, &[row_index, NO_ROW])?;
        self.finish_value(expr, row_index, is_null)
    }

    /// AND or OR. An operand equal to `dominant_value` decides the result. Without one, a NULL
    /// operand makes it NULL.
    fn lower_connective(&mut self, expr: &Expr, dominant_value: bool) -> Result<NullableValue> {
        let mut state = [Operand::Bool(false); 2];
        for (index, operand) in expr.args().iter().enumerate() {
            let [is_decided, has_null] = state;
            let merge_operand = |builder: &mut Self| -> Result<[Operand; 2]> {
                let value = builder.lower_expr(operand)?;
                let is_dominant = builder.emit_is(value, dominant_value)?;
                Ok([
                    builder.emit_or(is_decided, is_dominant)?,
                    builder.emit_or(has_null, value.is_null)?,
                ])
            };
            if index == 0
                || !(operand.properties().is_fallible || operand.properties().is_expensive)
            {
                state = merge_operand(self)?;
                continue;
            }
            let targets = state.map(|flag| self.emit_copy(flag, DeviceType::Bool));
            self.emit_unless(is_decided, |builder| {
                for (target, flag) in targets.into_iter().zip(merge_operand(builder)?) {
                    builder.emit_assign(target, flag);
                }
                Ok(())
            })?;
            state = targets.map(Operand::from);
        }
        let [is_decided, has_null] = state;
        let value = if dominant_value {
            is_decided
        } else {
            self.emit_not(is_decided)?
        };
        let is_null = self.emit_and_not(has_null, is_decided)?;
        self.finish_value(expr, value, is_null)
    }

    /// The branches follow one another instead of nesting, so that there can be many.
    fn lower_case(&mut self, expr: &Expr) -> Result<NullableValue> {
        let register_type = get_register_type(expr);
        let result = self.emit_copy(Operand::Zero(register_type), register_type);
        let is_null = self.emit_copy(Operand::Bool(false), DeviceType::Bool);
        let is_pending = self.emit_copy(Operand::Bool(true), DeviceType::Bool);
        for (index, branch) in expr.args().chunks(2).enumerate() {
            let lower_branch = |builder: &mut Self| {
                let condition = match branch {
                    [condition, _] => builder.lower_condition(condition)?,
                    _ => Operand::Bool(true),
                };
                builder.emit_if(condition, |builder| {
                    let value = builder.lower_expr(&branch[branch.len() - 1])?;
                    builder.emit_assign(result, value.value);
                    if value.is_null != Operand::Bool(false) {
                        builder.emit_assign(is_null, value.is_null);
                    }
                    builder.emit_assign(is_pending, Operand::Bool(false));
                    Ok(())
                })
            };
            if index == 0 {
                lower_branch(self)?;
            } else {
                self.emit_if(is_pending.into(), lower_branch)?;
            }
        }
        self.finish_value(expr, result.into(), is_null.into())
    }
}
