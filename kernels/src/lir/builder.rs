//! Appends instructions, registers and arguments to a program.

use std::collections::HashMap;
use std::mem;

use super::{
    Argument, ArgumentIndex, Assertion, Block, Call, Instruction, KernelProgram, Operand, Pipeline,
    Predicate, Register, Sink, SinkOperation,
};
use crate::error::{Error, Result};
use crate::ir::function::{self, Function};
use crate::ir::{DeviceType, Expr, SignatureType};
use crate::runtime::Buffer;

#[derive(Debug, Clone, Copy)]
pub(crate) struct LoweringOptions {
    /// Whether to check every value against its inferred range and nullability.
    pub asserts_ranges: bool,
}

/// A lowered expression. `value` is undefined where `is_null` is true.
#[derive(Debug, Clone, Copy)]
pub(super) struct NullableValue {
    pub value: Operand,
    pub is_null: Operand,
}

impl NullableValue {
    pub fn from_non_null(value: Operand) -> Self {
        Self {
            value,
            is_null: Operand::Bool(false),
        }
    }
}

pub(super) struct ProgramBuilder {
    pub options: LoweringOptions,
    arguments: Vec<Argument>,
    flags: Option<ArgumentIndex>,
    pub assertions: Vec<Assertion>,
    register_count: usize,
    block: Block,
    /// The values computed in each open block, by expression id. Holding the expression keeps the
    /// id unique.
    pub scopes: Vec<HashMap<usize, (Expr, NullableValue)>>,
    /// The register of the innermost loop's candidate row.
    pub candidate: Option<Register>,
    /// Present in unrolled code: the argument of each array that has a vector load, by address.
    pub vector_arrays: Option<HashMap<u64, ArgumentIndex>>,
}

impl ProgramBuilder {
    pub fn new(options: LoweringOptions) -> Self {
        Self {
            options,
            arguments: Vec::new(),
            flags: None,
            assertions: Vec::new(),
            register_count: 0,
            block: Block::new(),
            scopes: Vec::new(),
            candidate: None,
            vector_arrays: None,
        }
    }

    pub fn into_program(self, pipeline: Pipeline, sink: Sink) -> KernelProgram {
        KernelProgram {
            arguments: self.arguments,
            flags: self.flags,
            pipeline,
            sink,
            assertions: self.assertions,
        }
    }

    pub fn add_argument(&mut self, argument: Argument) -> ArgumentIndex {
        self.arguments.push(argument);
        ArgumentIndex(self.arguments.len() - 1)
    }

    pub fn arguments(&self) -> &[Argument] {
        &self.arguments
    }

    pub fn add_buffer(&mut self, buffer: &Buffer) -> ArgumentIndex {
        self.add_argument(Argument::Address {
            buffer: buffer.clone(),
            offset: 0,
        })
    }

    pub fn add_address_operand(&mut self, buffer: &Buffer) -> Operand {
        Operand::Argument(self.add_buffer(buffer), DeviceType::U64)
    }

    pub fn add_count(&mut self, count: usize) -> ArgumentIndex {
        self.add_argument(Argument::Word(count as u64))
    }

    /// Adds a Boolean, an integer or the bits of a float, truncated to `data_type`.
    pub fn add_number(&mut self, value: i128, data_type: DeviceType) -> Operand {
        let index = self.add_argument(Argument::Word(value as u64));
        if matches!(data_type, DeviceType::I128 | DeviceType::U128) {
            self.add_argument(Argument::Word((value >> 64) as u64));
        }
        Operand::Argument(index, data_type)
    }

    pub fn require_flags(&mut self) -> ArgumentIndex {
        let flags = self
            .flags
            .unwrap_or_else(|| self.add_argument(Argument::Flags));
        *self.flags.insert(flags)
    }

    pub fn create_register(&mut self, data_type: DeviceType) -> Register {
        self.register_count += 1;
        Register {
            index: self.register_count - 1,
            data_type,
        }
    }

    pub fn emit(&mut self, instruction: Instruction) {
        self.block.push(instruction);
    }

    pub fn emit_sink(&mut self, operation: SinkOperation) {
        self.emit(Instruction::Sink(operation));
    }

    pub fn emit_assign(&mut self, target: Register, source: Operand) {
        self.emit(Instruction::Assign { target, source });
    }

    /// Copies `source` to a new register of `data_type`.
    pub fn emit_copy(&mut self, source: Operand, data_type: DeviceType) -> Register {
        let target = self.create_register(data_type);
        self.emit_assign(target, source);
        target
    }

    /// `source` as `data_type`.
    pub fn emit_conversion(&mut self, source: Operand, data_type: DeviceType) -> Operand {
        if source.data_type() == data_type {
            source
        } else {
            self.emit_copy(source, data_type).into()
        }
    }

    /// Emits `call`, and returns its result as `result_type`.
    pub fn emit_typed_call(&mut self, call: Call, result_type: DeviceType) -> Operand {
        let target = (result_type != DeviceType::Void).then(|| self.create_register(result_type));
        self.emit(Instruction::Call { target, call });
        target.map_or(Operand::Zero(result_type), Operand::from)
    }

    /// Calls `function`, with the widest of its generic operands' types as the type argument.
    pub fn emit_call(
        &mut self,
        function: &'static Function,
        operands: &[Operand],
    ) -> Result<Operand> {
        let call = Call::try_infer(function, operands)?;
        let result_type = function.signature.result.resolve_type(call.type_argument);
        Ok(self.emit_typed_call(call, result_type))
    }

    pub fn emit_not(&mut self, operand: Operand) -> Result<Operand> {
        match operand {
            Operand::Bool(value) => Ok(Operand::Bool(!value)),
            _ => self.emit_call(&function::LOGICAL_NOT, &[operand]),
        }
    }

    pub fn emit_and(&mut self, left: Operand, right: Operand) -> Result<Operand> {
        self.emit_logical(&function::LOGICAL_AND, true, left, right)
    }

    pub fn emit_or(&mut self, left: Operand, right: Operand) -> Result<Operand> {
        self.emit_logical(&function::LOGICAL_OR, false, left, right)
    }

    /// Folds constant operands, so that a value that cannot be NULL has no code for NULLs.
    fn emit_logical(
        &mut self,
        function: &'static Function,
        identity: bool,
        left: Operand,
        right: Operand,
    ) -> Result<Operand> {
        match (left, right) {
            (Operand::Bool(value), other) | (other, Operand::Bool(value)) => {
                Ok(if value == identity {
                    other
                } else {
                    Operand::Bool(value)
                })
            }
            _ => self.emit_call(function, &[left, right]),
        }
    }

    /// Whether `condition` is true and `is_null` is false.
    pub fn emit_and_not(&mut self, condition: Operand, is_null: Operand) -> Result<Operand> {
        let is_valid = self.emit_not(is_null)?;
        self.emit_and(is_valid, condition)
    }

    /// Whether the Boolean `value` is `expected`, and so not NULL.
    pub fn emit_is(&mut self, value: NullableValue, expected: bool) -> Result<Operand> {
        let condition = if expected {
            value.value
        } else {
            self.emit_not(value.value)?
        };
        self.emit_and_not(condition, value.is_null)
    }

    /// Returns the instructions that `emit_body` emits. Their values are not reused afterwards.
    pub fn build_block<T>(
        &mut self,
        emit_body: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<(Block, T)> {
        let outer_block = mem::take(&mut self.block);
        self.scopes.push(HashMap::new());
        let result = emit_body(self)?;
        self.scopes.pop();
        Ok((mem::replace(&mut self.block, outer_block), result))
    }

    pub fn emit_if(
        &mut self,
        condition: Operand,
        emit_body: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        let (body, ()) = self.build_block(emit_body)?;
        match condition {
            Operand::Bool(false) => {}
            Operand::Bool(true) => self.block.extend(body),
            _ => self.emit(Instruction::If { condition, body }),
        }
        Ok(())
    }

    /// Runs `emit_body` only where `is_null` is false.
    pub fn emit_unless(
        &mut self,
        is_null: Operand,
        emit_body: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        let is_valid = self.emit_not(is_null)?;
        self.emit_if(is_valid, emit_body)
    }

    /// The value that `emit_value` computes where `is_null` is false, and `default` elsewhere.
    pub fn emit_guarded(
        &mut self,
        is_null: Operand,
        default: Operand,
        emit_value: impl FnOnce(&mut Self) -> Result<Operand>,
    ) -> Result<Operand> {
        if is_null == Operand::Bool(false) {
            let value = emit_value(self)?;
            return Ok(self.emit_conversion(value, default.data_type()));
        }
        let target = self.emit_copy(default, default.data_type());
        self.emit_unless(is_null, |builder| {
            let value = emit_value(builder)?;
            builder.emit_assign(target, value);
            Ok(())
        })?;
        Ok(target.into())
    }

    pub fn emit_skip_row(&mut self, condition: Operand) {
        if condition != Operand::Bool(false) {
            self.emit(Instruction::SkipRow { condition });
        }
    }

    pub fn emit_raise(&mut self, condition: Operand, code: Operand) {
        if condition != Operand::Bool(false) {
            self.require_flags();
            self.emit(Instruction::Raise { condition, code });
        }
    }

    /// Lowers the test that a loop applies to each candidate row.
    pub fn lower_candidate_test(&mut self, test: &Expr) -> Result<Predicate> {
        let candidate = Some(self.create_register(DeviceType::U32));
        let outer_candidate = mem::replace(&mut self.candidate, candidate);
        let (body, result) = self.build_block(|builder| builder.lower_condition(test))?;
        self.candidate = outer_candidate;
        Ok(Predicate {
            candidate,
            body,
            result,
        })
    }
}

impl Call {
    /// Checks `operands` against the signature of `function` for `type_argument`.
    pub(super) fn try_new(
        function: &'static Function,
        type_argument: DeviceType,
        operands: &[Operand],
    ) -> Result<Self> {
        let signature = &function.signature;
        let is_accepted = |(operand, parameter): (&Operand, &SignatureType)| {
            operand
                .data_type()
                .converts_to(parameter.resolve_type(type_argument))
        };
        if !signature.type_arguments.contains(&type_argument)
            || operands.len() != signature.parameters.len()
            || !operands.iter().zip(signature.parameters).all(is_accepted)
        {
            return Err(Error::Internal(format!(
                "the device function {} has {signature:?}, but is called with {operands:?} for {type_argument:?}",
                function.name
            )));
        }
        Ok(Self {
            function,
            type_argument,
            operands: operands.to_vec(),
        })
    }

    /// As [`Call::try_new`], for the widest of the generic operands' types.
    pub(super) fn try_infer(function: &'static Function, operands: &[Operand]) -> Result<Self> {
        let pairs = operands.iter().zip(function.signature.parameters);
        let generic_pairs = pairs.filter(|(_, parameter)| **parameter == SignatureType::Generic);
        let type_argument = generic_pairs.map(|(operand, _)| operand.data_type()).max();
        Self::try_new(
            function,
            type_argument.unwrap_or(DeviceType::Void),
            operands,
        )
    }
}
