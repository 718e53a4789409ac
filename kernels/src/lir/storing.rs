//! Lowers the sinks that store what each row computes: a bit, columns, or its sorted position.

use super::builder::{LoweringOptions, ProgramBuilder};
use super::sink::ProjectedColumn;
use super::{Call, KernelProgram, MergePass, Operand, RowSelection, Sink, SinkOperation};
use crate::column::{Column, Layout};
use crate::error::Result;
use crate::ir::{DeviceType, Expr, Op, function};
use crate::runtime::Buffer;

/// Sets the bit at `position`, or with a `mask` those bits of the 32-bit word at `position`. A NULL
/// position sets nothing.
pub(crate) fn lower_set_bits(
    options: LoweringOptions,
    selection: RowSelection,
    words: &Buffer,
    position: &Expr,
    mask: Option<&Expr>,
) -> Result<KernelProgram> {
    let mut builder = ProgramBuilder::new(options);
    let position_count = mask.map_or(words.byte_count() * 8, |_| words.byte_count() / 4);
    let sink = Sink::SetBits {
        words: builder.add_buffer(words),
        has_repeats: !matches!(position.op(), Op::RowIndex(_)),
    };
    let inputs: Vec<_> = [position].into_iter().chain(mask).collect();
    let pipeline = builder.lower_pipeline(selection, Some(&inputs), |builder| {
        let index = builder.lower_expr(position)?;
        let index = builder.assert_index(position, index, position_count)?;
        let (word_index, mask) = match mask {
            Some(mask) => (index.value, builder.lower_expr(mask)?.value),
            None => (
                builder.emit_call(&function::GET_WORD_INDEX, &[index.value])?,
                builder.emit_call(&function::GET_BIT_MASK, &[index.value])?,
            ),
        };
        builder.emit_unless(index.is_null, |builder| {
            builder.emit_sink(SinkOperation::SetBits { word_index, mask });
            Ok(())
        })
    })?;
    Ok(builder.into_program(pipeline, sink))
}

/// An expression, and the column to store it in. The column has capacity for whole warps of rows,
/// and a validity bitmap exactly if the expression can be NULL.
pub(crate) struct OutputColumn {
    pub value: Expr,
    pub column: Column,
}

/// Stores `outputs` for every row. NULLs and the rows that pad the last warp are stored as zero.
pub(crate) fn lower_project(
    options: LoweringOptions,
    row_count: usize,
    outputs: &[OutputColumn],
) -> Result<KernelProgram> {
    let (mut builder, mut columns) = (ProgramBuilder::new(options), Vec::new());
    let selection = RowSelection {
        row_count,
        filters: &[],
    };
    let pipeline = builder.lower_pipeline(selection, None, |builder| {
        for (column_index, output) in outputs.iter().enumerate() {
            let (value, column) = (builder.lower_expr(&output.value)?, &output.column);
            let (width, stored_value) = match column.values.layout {
                Layout::Fixed { width, base, .. } => (
                    Some(width),
                    builder.emit_stored_bits(value.value, width, base)?,
                ),
                _ => (None, value.value),
            };
            builder.emit_unless(value.is_null, |builder| {
                builder.emit_sink(SinkOperation::StoreColumn {
                    column_index,
                    value: stored_value,
                });
                Ok(())
            })?;
            columns.push(ProjectedColumn {
                values: builder.add_array(&column.values),
                width,
                validity: column
                    .validity
                    .as_ref()
                    .map(|validity| builder.add_array(validity)),
            });
        }
        Ok(())
    })?;
    Ok(builder.into_program(pipeline, Sink::Project(columns)))
}

impl ProgramBuilder {
    /// The bits of a float, or an integer's distance from `base` in at least `width` bytes.
    fn emit_stored_bits(&mut self, value: Operand, width: usize, base: i128) -> Result<Operand> {
        match value.data_type() {
            DeviceType::F32 => self.emit_call(&function::F32_TO_BITS, &[value]),
            DeviceType::F64 => self.emit_call(&function::F64_TO_BITS, &[value]),
            _ => {
                let stored_type = DeviceType::from_byte_count(width);
                let base = self.add_number(base, stored_type);
                let call =
                    Call::try_new(&function::WRAPPING_SUBTRACT, stored_type, &[value, base])?;
                Ok(self.emit_typed_call(call, stored_type))
            }
        }
    }
}

/// Merges sorted runs of `run_length` rows. `input` and `output` each have the rows' 64-bit key
/// prefixes and their indices. `precedes` compares the current row with a candidate.
pub(crate) fn lower_merge_pass(
    options: LoweringOptions,
    row_count: usize,
    run_length: usize,
    input: &[Buffer; 2],
    output: &[Buffer; 2],
    precedes: &Expr,
) -> Result<KernelProgram> {
    let mut builder = ProgramBuilder::new(options);
    let selection = RowSelection {
        row_count,
        filters: &[],
    };
    let pipeline = builder.lower_pipeline(selection, None, |_| Ok(()))?;
    let pass = MergePass {
        run_length: builder.add_count(run_length),
        input_keys: builder.add_buffer(&input[0]),
        input_rows: builder.add_buffer(&input[1]),
        output_keys: builder.add_buffer(&output[0]),
        output_rows: builder.add_buffer(&output[1]),
        precedes: builder.lower_candidate_test(precedes)?,
    };
    Ok(builder.into_program(pipeline, Sink::MergeRuns(pass)))
}
