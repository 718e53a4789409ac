//! Lowers the kernels that build strings: one measures each row's, and one writes them end to end.

use super::builder::{LoweringOptions, ProgramBuilder};
use super::{Call, KernelProgram, Operand, RowSelection, Sink, SinkOperation};
use crate::column::Array;
use crate::error::Result;
use crate::ir::function::{self, Function, MAX_BUILT_STRING_BYTE_COUNT};
use crate::ir::{DeviceType, Expr, RowError};
use crate::runtime::Buffer;

/// Evaluates `exprs` for their row errors, and stores each row's code in its byte of `codes`. Sets
/// the sink flag if there is one.
pub(crate) fn lower_find_row_errors(
    options: LoweringOptions,
    selection: RowSelection,
    exprs: &[Expr],
    codes: &Buffer,
) -> Result<KernelProgram> {
    let mut builder = ProgramBuilder::new(options);
    let sink = Sink::FindRowErrors {
        codes: builder.add_buffer(codes),
    };
    let pipeline = builder.lower_pipeline(selection, None, |builder| {
        builder.lower_exprs(exprs).map(drop)
    })?;
    Ok(builder.into_program(pipeline, sink))
}

/// A call of a function that builds a string.
pub(crate) struct StringCall<'a> {
    pub function: &'static Function,
    pub args: &'a [Expr],
    /// For each argument, a `String` for each row in which the first kernel saves its value for the
    /// second, or `None` to compute it twice.
    pub saved_args: &'a [Option<Buffer>],
}

/// Stores each row's 32-bit length in `lengths`, their maximum in `max_length`, and a byte of one in
/// `validity` for each row whose arguments are not NULL.
pub(crate) fn lower_measure_strings(
    options: LoweringOptions,
    selection: RowSelection,
    call: &StringCall,
    lengths: &Buffer,
    max_length: &Buffer,
    validity: Option<&Buffer>,
) -> Result<KernelProgram> {
    let mut builder = ProgramBuilder::new(options);
    let sink = Sink::MeasureStrings {
        max_length: builder.add_buffer(max_length),
    };
    let pipeline = builder.lower_pipeline(selection, None, |builder| {
        let mut operands = Vec::new();
        for (value, saved_arg) in builder
            .lower_exprs(call.args)?
            .into_iter()
            .zip(call.saved_args)
        {
            builder.emit_skip_row(value.is_null);
            if let Some(buffer) = saved_arg {
                builder.emit_row_store(&function::STORE_STRING_VIEW, buffer, value.value)?;
            }
            operands.push(value.value);
        }
        builder.emit_sink(SinkOperation::BeginString(None));
        builder.emit_appends(call.function, &operands)?;
        let length = builder.create_register(DeviceType::U64);
        builder.emit_sink(SinkOperation::EndString {
            length: Some(length),
        });
        let limit = Operand::Immediate(MAX_BUILT_STRING_BYTE_COUNT as u32);
        let is_too_long = builder.emit_call(&function::IS_LESS, &[limit, length.into()])?;
        builder.emit_row_error(
            is_too_long,
            Operand::Bool(false),
            RowError::BuiltStringTooLong,
        )?;
        builder.emit_row_store(&function::STORE_U32, lengths, length.into())?;
        validity.map_or(Ok(()), |validity| {
            builder.emit_row_store(&function::STORE_BYTE, validity, Operand::Immediate(1))
        })
    })?;
    Ok(builder.into_program(pipeline, sink))
}

/// Writes each row's string into the zeroed `bytes`, at its element of `offsets`.
pub(crate) fn lower_write_strings(
    options: LoweringOptions,
    selection: RowSelection,
    call: &StringCall,
    offsets: &Array,
    bytes: &Buffer,
) -> Result<KernelProgram> {
    let mut builder = ProgramBuilder::new(options);
    let pipeline = builder.lower_pipeline(selection, None, |builder| {
        let mut operands = Vec::new();
        for (arg, saved_arg) in call.args.iter().zip(call.saved_args) {
            operands.push(match saved_arg {
                Some(buffer) => {
                    let address = builder.add_address_operand(buffer);
                    builder.emit_call(&function::LOAD_STRING_VIEW, &[address, Operand::RowIndex])?
                }
                None => builder.lower_expr(arg)?.value,
            });
        }
        let offset =
            builder.lower_expr(&Expr::load(offsets, &Expr::row_index(selection.row_count)))?;
        let bytes = builder.add_buffer(bytes);
        builder.emit_sink(SinkOperation::BeginString(Some((bytes, offset.value))));
        builder.emit_appends(call.function, &operands)?;
        builder.emit_sink(SinkOperation::EndString { length: None });
        Ok(())
    })?;
    Ok(builder.into_program(pipeline, Sink::WriteStrings))
}

impl ProgramBuilder {
    fn emit_row_store(
        &mut self,
        store_function: &'static Function,
        buffer: &Buffer,
        value: Operand,
    ) -> Result<()> {
        let address = self.add_address_operand(buffer);
        self.emit_call(store_function, &[address, Operand::RowIndex, value])
            .map(drop)
    }

    fn emit_append(&mut self, function: &'static Function, operands: &[Operand]) -> Result<()> {
        self.emit_sink(SinkOperation::Append(Call::try_infer(function, operands)?));
        Ok(())
    }

    /// Appends the result of `function`. The variadic functions become one append for each argument.
    fn emit_appends(&mut self, function: &'static Function, operands: &[Operand]) -> Result<()> {
        if std::ptr::eq(function, &function::CONCAT) {
            return operands
                .iter()
                .try_for_each(|operand| self.emit_append(function, &[*operand]));
        } else if !std::ptr::eq(function, &function::REPLACE_MATCHES) {
            return self.emit_append(function, operands);
        }
        let (fixed_operands, segments) = operands.split_at(function.signature.parameters.len());
        let match_start = self.create_register(DeviceType::U32);
        let (replacement, ()) = self.build_block(|builder| {
            segments
                .iter()
                .try_for_each(|segment| match segment.data_type() {
                    DeviceType::String => builder.emit_append(&function::CONCAT, &[*segment]),
                    _ => builder.emit_append(
                        &function::APPEND_GROUP,
                        &[fixed_operands[0], match_start.into(), *segment],
                    ),
                })
        })?;
        let call = Call::try_infer(function, fixed_operands)?;
        self.emit_sink(SinkOperation::ReplaceMatches {
            call,
            match_start,
            replacement,
        });
        Ok(())
    }
}
