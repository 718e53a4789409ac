//! Lowers and launches the kernels that consume rows.

use crate::backend::launch_program;
use crate::error::Result;
use crate::ir::Expr;
use crate::lir::{self, Accumulator, LoweringOptions, OutputColumn, RowSelection, SlotIndex};
use crate::runtime::{Buffer, ExecutionContext};

pub(super) fn get_lowering_options(context: &ExecutionContext) -> LoweringOptions {
    LoweringOptions {
        asserts_ranges: context.should_assert_ranges(),
    }
}

/// See [`lir::lower_set_bits`].
pub(super) fn set_bits(
    context: &ExecutionContext,
    selection: RowSelection,
    words: &Buffer,
    position: &Expr,
    mask: Option<&Expr>,
) -> Result<()> {
    let program = lir::lower_set_bits(
        get_lowering_options(context),
        selection,
        words,
        position,
        mask,
    )?;
    launch_program(context, &program).map(drop)
}

/// See [`lir::lower_project`].
pub(super) fn store_columns(
    context: &ExecutionContext,
    row_count: usize,
    outputs: &[OutputColumn],
) -> Result<()> {
    launch_program(
        context,
        &lir::lower_project(get_lowering_options(context), row_count, outputs)?,
    )
    .map(drop)
}

/// See [`lir::lower_insert`]. Returns whether any key occurs more than once.
pub(super) fn insert_keys(
    context: &ExecutionContext,
    selection: RowSelection,
    slots: &SlotIndex,
) -> Result<bool> {
    launch_program(
        context,
        &lir::lower_insert(get_lowering_options(context), selection, slots)?,
    )
}

/// See [`lir::lower_accumulate`].
pub(super) fn accumulate_rows(
    context: &ExecutionContext,
    selection: RowSelection,
    slots: &SlotIndex,
    used_slot_count: usize,
    record_word_count: usize,
    accumulators: &[Accumulator],
) -> Result<()> {
    let options = get_lowering_options(context);
    let program = lir::lower_accumulate(
        options,
        selection,
        slots,
        used_slot_count,
        record_word_count,
        accumulators,
    )?;
    launch_program(context, &program).map(drop)
}

/// Sorts `row_count` 64-bit `keys`, and returns the row indices in order. `precedes` compares the
/// current row with a candidate whose key is equal.
pub(super) fn merge_sort(
    context: &ExecutionContext,
    row_count: usize,
    keys: Buffer,
    precedes: &Expr,
) -> Result<Buffer> {
    /// The number of runs that one pass merges. Must match `cuda/sort.cuh`.
    const FAN_IN: usize = 4;
    let (mut input, mut run_length) = ([keys, Buffer::default()], 1);
    while run_length == 1 || run_length < row_count {
        let output = [
            context.allocate_uninitialized(row_count * 8)?,
            context.allocate_padded(row_count * 4)?,
        ];
        let options = get_lowering_options(context);
        launch_program(
            context,
            &lir::lower_merge_pass(options, row_count, run_length, &input, &output, precedes)?,
        )?;
        (input, run_length) = (output, run_length * FAN_IN);
    }
    let [_, row_indices] = input;
    Ok(row_indices)
}
