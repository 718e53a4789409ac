//! Builds strings with two kernels: one computes the length of each, and one writes them
//! contiguously.

use super::sinks::get_lowering_options;
use crate::backend::launch_program;
use crate::column::{Array, compute_offsets, compute_prefix_sum};
use crate::error::Result;
use crate::ir::Expr;
use crate::ir::function::{Function, MAX_BUILT_STRING_BYTE_COUNT};
use crate::lir::{self, RowSelection, StringCall};
use crate::runtime::ExecutionContext;
use crate::types::{PhysicalType, ValueRange};

/// The size of a `String` on the device.
const STRING_VIEW_BYTE_COUNT: usize = 16;

/// Allocates `row_count` zeros of `width` bytes, to which a kernel may write values up to
/// `max_value`.
fn allocate_zeroed_array(
    context: &ExecutionContext,
    row_count: usize,
    width: usize,
    max_value: i128,
) -> Result<Array> {
    let buffer = context.allocate_zeroed(row_count * width)?;
    Ok(Array::new_unsigned(
        buffer,
        row_count,
        width,
        ValueRange::new(0, max_value),
    ))
}

fn is_nonzero(array: &Array) -> Expr {
    !Expr::load(array, &Expr::row_index(array.row_count)).equals(&Expr::int(0))
}

/// Returns the code of the row error that `exprs` raise in the current row, or `None` if no row of
/// `selection` has one.
pub(super) fn find_row_errors(
    context: &ExecutionContext,
    selection: RowSelection,
    exprs: &[Expr],
) -> Result<Option<Expr>> {
    if !exprs.iter().any(|expr| expr.properties().is_fallible) {
        return Ok(None);
    }
    let codes = allocate_zeroed_array(context, selection.row_count, 1, u8::MAX.into())?;
    let program = lir::lower_find_row_errors(
        get_lowering_options(context),
        selection,
        exprs,
        &codes.buffer,
    )?;
    let has_error = launch_program(context, &program)?;
    Ok(has_error.then(|| Expr::load(&codes, &Expr::row_index(selection.row_count))))
}

/// Materializes the strings that `function` builds from `args`, and returns an expression that
/// loads them. Its value is undefined for rows outside `selection`.
pub(super) fn build_strings(
    context: &ExecutionContext,
    selection: RowSelection,
    function: &'static Function,
    args: &[Expr],
) -> Result<Expr> {
    let (row_count, options) = (selection.row_count, get_lowering_options(context));
    let lengths = allocate_zeroed_array(context, row_count, 4, MAX_BUILT_STRING_BYTE_COUNT)?;
    let max_length = context.allocate_zeroed(8)?;
    let is_nullable = args.iter().any(Expr::is_nullable);
    let validity = is_nullable
        .then(|| allocate_zeroed_array(context, row_count, 1, 1))
        .transpose()?;
    // A string argument that is expensive to compute is saved for the second kernel.
    let saved_args = args.iter().map(|arg| {
        let is_saved = arg.physical_type() == PhysicalType::String && arg.properties().is_expensive;
        is_saved
            .then(|| context.allocate_uninitialized(row_count * STRING_VIEW_BYTE_COUNT))
            .transpose()
    });
    let saved_args = saved_args.collect::<Result<Vec<_>>>()?;
    let call = StringCall {
        function,
        args,
        saved_args: &saved_args,
    };
    let validity_buffer = validity.as_ref().map(|validity| &validity.buffer);
    launch_program(
        context,
        &lir::lower_measure_strings(
            options,
            selection,
            &call,
            &lengths.buffer,
            &max_length,
            validity_buffer,
        )?,
    )?;

    let prefix_sum = compute_prefix_sum(context, &lengths.buffer, row_count)?;
    let offsets = compute_offsets(
        context,
        &prefix_sum,
        Array::choose_offset_width(prefix_sum.total),
    )?;
    let bytes = context.allocate_zeroed(prefix_sum.total)?;
    let max_length = context.read_word(&max_length, 0)?.into();
    let nonempty_rows = RowSelection {
        row_count,
        filters: &[is_nonzero(&lengths)],
    };
    launch_program(
        context,
        &lir::lower_write_strings(options, nonempty_rows, &call, &offsets, &bytes)?,
    )?;

    let strings = Array::new_string(
        offsets.buffer,
        bytes,
        row_count,
        prefix_sum.total,
        max_length,
    );
    let is_valid = validity.as_ref().map_or(Expr::boolean(true), is_nonzero);
    Ok(Expr::load(
        &strings,
        &Expr::row_index(row_count).null_unless(&is_valid),
    ))
}
