//! Range assertions: instructions that check each value against its inferred range and nullability.
//!
//! Kernels omit bounds checks and narrow arithmetic wherever inference allows it, so a wrong range
//! is a wrong result or an access out of bounds. Nothing here is emitted unless `asserts_ranges`.

use super::builder::{NullableValue, ProgramBuilder};
use super::{Assertion, Call, KernelProgram, Operand};
use crate::error::Result;
use crate::ir::{DeviceType, Expr, Op, function};
use crate::types::{PhysicalType, ValueRange};

impl ProgramBuilder {
    /// Asserts that `value`, which `expr` computed, lies in the range inferred for `expr`.
    pub(super) fn assert_inferred_range(
        &mut self,
        expr: &Expr,
        value: NullableValue,
    ) -> Result<NullableValue> {
        let is_exact = matches!(
            expr.op(),
            Op::Null(_) | Op::NumericLiteral(..) | Op::StringLiteral(_) | Op::EvaluateAfter
        );
        let type_ranges = [ValueRange::I32, ValueRange::I64, ValueRange::ANY];
        match expr.physical_type() {
            _ if is_exact || !self.options.asserts_ranges => Ok(value),
            PhysicalType::Int if !type_ranges.contains(&expr.range()) => {
                self.assert_in_range(expr, value, expr.range())
            }
            PhysicalType::String => {
                let length = self.emit_call(&function::STRING_LENGTH, &[value.value])?;
                self.assert_in_range(
                    expr,
                    NullableValue {
                        value: length,
                        ..value
                    },
                    expr.range(),
                )?;
                Ok(value)
            }
            _ => Ok(value),
        }
    }

    /// Asserts that `value`, which `expr` computed, is an index of one of `element_count` elements.
    pub(super) fn assert_index(
        &mut self,
        expr: &Expr,
        value: NullableValue,
        element_count: usize,
    ) -> Result<NullableValue> {
        let indices = ValueRange::from_index_count(element_count);
        if !self.options.asserts_ranges || indices.contains_range(expr.range()) {
            return Ok(value);
        }
        self.assert_in_range(expr, value, indices)
    }

    /// Asserts that `is_null` is false.
    pub(super) fn assert_not_null(&mut self, expr: &Expr, is_null: Operand) -> Result<()> {
        if self.options.asserts_ranges && is_null != Operand::Bool(false) {
            let has_failed = self.emit_and(self.get_liveness(), is_null)?;
            let [flags, number] = self.register_assertion(expr, None);
            self.emit_call(&function::ASSERT_FALSE, &[has_failed, flags, number])?;
        }
        Ok(())
    }

    fn assert_in_range(
        &mut self,
        expr: &Expr,
        value: NullableValue,
        range: ValueRange,
    ) -> Result<NullableValue> {
        let common_type = DeviceType::from_range(expr.range().union(range));
        let [low, high] = [range.lo, range.hi].map(|bound| self.add_number(bound, common_type));
        let is_defined = self.emit_and_not(self.get_liveness(), value.is_null)?;
        let [flags, number] = self.register_assertion(expr, Some(range));
        let operands = [is_defined, value.value, low, high, flags, number];
        let call = Call::try_new(&function::ASSERT_IN_RANGE, common_type, &operands)?;
        Ok(NullableValue {
            value: self.emit_typed_call(call, value.value.data_type()),
            ..value
        })
    }

    /// Returns the last two operands of the device's assertion functions.
    fn register_assertion(
        &mut self,
        expr: &Expr,
        expected_range: Option<ValueRange>,
    ) -> [Operand; 2] {
        const {
            assert!(
                KernelProgram::ASSERTION_OFFSET == 8,
                "`cuda/assertions.cuh` has this offset"
            )
        };
        self.assertions.push(Assertion {
            expr: expr.clone(),
            expected_range,
        });
        [
            Operand::Argument(self.require_flags(), DeviceType::U64),
            Operand::Immediate(self.assertions.len() as u32),
        ]
    }
}
