//! Lowers the loads of stored values.

use super::builder::{NullableValue, ProgramBuilder};
use super::{Argument, ArgumentIndex, ArrayAccess, Call, Instruction, Operand};
use crate::column::{Array, Layout};
use crate::error::Result;
use crate::ir::{DeviceType, Expr, Op, function};
use crate::types::PhysicalType;

impl ProgramBuilder {
    /// The element of `array` at `position`, whose lowered value is `index`.
    pub(super) fn lower_load(
        &mut self,
        array: &Array,
        position: &Expr,
        index: NullableValue,
    ) -> Result<Operand> {
        let (access, stored_type, is_contiguous) = match array.layout {
            Layout::Bits { .. } => (ArrayAccess::Bit, DeviceType::Bool, true),
            Layout::Fixed { width, stride, .. } => (
                ArrayAccess::Fixed { width, stride },
                DeviceType::from_byte_count(width),
                stride == width,
            ),
            Layout::String {
                width, ref data, ..
            } => (
                ArrayAccess::String {
                    width,
                    bytes: self.add_buffer(data),
                },
                DeviceType::String,
                false,
            ),
        };
        let index = self.assert_index(position, index, array.row_count)?;
        let is_vector_load = is_contiguous
            && self.vector_arrays.is_some()
            && matches!(position.op(), Op::RowIndex(_));
        let (argument, index) = if is_vector_load {
            (self.add_vector_array(array), None)
        } else {
            (self.add_array(array), Some(self.emit_safe_index(index)?))
        };
        let target = self.create_register(stored_type);
        self.emit(Instruction::Load {
            target,
            array: argument,
            access,
            index,
        });

        match (array.physical_type, &array.layout) {
            (PhysicalType::F32, _) => self.emit_call(&function::F32_FROM_BITS, &[target.into()]),
            (PhysicalType::F64, _) => self.emit_call(&function::F64_FROM_BITS, &[target.into()]),
            (_, Layout::Fixed { base, .. }) => {
                let value_type = DeviceType::from_range(array.range);
                let base = self.add_number(*base, value_type.to_unsigned());
                let call = Call::try_new(
                    &function::WRAPPING_ADD,
                    base.data_type(),
                    &[target.into(), base],
                )?;
                Ok(self.emit_typed_call(call, value_type))
            }
            _ => Ok(target.into()),
        }
    }

    pub(super) fn add_array(&mut self, array: &Array) -> ArgumentIndex {
        self.add_argument(Argument::Address {
            buffer: array.buffer.clone(),
            offset: array.byte_offset,
        })
    }

    /// Loads of one array share an argument, and so one vector load.
    fn add_vector_array(&mut self, array: &Array) -> ArgumentIndex {
        let existing = self
            .vector_arrays
            .as_ref()
            .and_then(|arrays| arrays.get(&array.address()));
        let argument = existing.copied().unwrap_or_else(|| self.add_array(array));
        self.vector_arrays
            .get_or_insert_default()
            .insert(array.address(), argument);
        argument
    }

    /// A NULL index and a row that is not live read the first element, so no load needs a branch.
    fn emit_safe_index(&mut self, index: NullableValue) -> Result<Operand> {
        let is_dead = self.emit_not(self.get_liveness())?;
        let is_skipped = self.emit_or(index.is_null, is_dead)?;
        let index = self.emit_conversion(index.value, index.value.data_type().to_unsigned());
        if is_skipped == Operand::Bool(false) {
            return Ok(index);
        }
        self.emit_call(
            &function::SELECT_VALUE,
            &[is_skipped, Operand::Zero(index.data_type()), index],
        )
    }

    /// Whether the current row exists. Unrolled code also runs on padding and on dropped rows.
    pub(super) fn get_liveness(&self) -> Operand {
        if self.vector_arrays.is_some() {
            Operand::IsLive
        } else {
            Operand::Bool(true)
        }
    }
}
