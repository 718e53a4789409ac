//! Lowers the sinks that find a slot for each row's key: to insert the row, or to accumulate it.

use super::builder::{LoweringOptions, ProgramBuilder};
use super::expr::NO_ROW;
use super::{
    AccumulatorType, GroupCache, Instruction, KernelProgram, Operand, RowSelection, Sink,
    SinkOperation,
};
use crate::column::HashSlots;
use crate::error::Result;
use crate::ir::{DeviceType, Expr, RowError, function};
use crate::runtime::Buffer;

/// The shared memory that a block uses for its groups' accumulators.
const GROUP_CACHE_BYTE_COUNT: usize = 24 << 10;

/// How to find a row's key in a hash table.
pub(crate) struct KeyLookup {
    /// Whether the candidate row has the same key.
    pub is_equal: Expr,
    /// NULL for a key that matches nothing.
    pub hash: Expr,
    /// What `is_equal` reads of the current row.
    pub keys: Vec<Expr>,
}

/// How each row's key maps to a slot.
pub(crate) enum SlotIndex {
    /// The expression is the slot's index in the buffer.
    Direct(Buffer, Expr),
    Hashed(HashSlots, KeyLookup),
}

impl SlotIndex {
    fn buffer(&self) -> &Buffer {
        match self {
            Self::Direct(buffer, _) | Self::Hashed(HashSlots { buffer, .. }, _) => buffer,
        }
    }
}

impl ProgramBuilder {
    /// Returns the row's slot, and for a hash table whether its key is new. Skips the row if its
    /// key matches nothing.
    fn lower_slot(
        &mut self,
        slots: &SlotIndex,
        slot_byte_count: usize,
    ) -> Result<(Operand, Option<Operand>)> {
        let (SlotIndex::Direct(_, key_expr)
        | SlotIndex::Hashed(_, KeyLookup { hash: key_expr, .. })) = slots;
        let key = self.lower_expr(key_expr)?;
        self.emit_skip_row(key.is_null);
        let SlotIndex::Hashed(table, lookup) = slots else {
            let slot =
                self.assert_index(key_expr, key, slots.buffer().byte_count() / slot_byte_count)?;
            return Ok((slot.value, None));
        };
        // The keys are lowered before the loop, so that it computes them once.
        self.lower_exprs(&lookup.keys)?;
        let (table, is_equal) = (
            self.add_hash_table(table),
            self.lower_candidate_test(&lookup.is_equal)?,
        );
        let (slot, is_new) = (
            self.create_register(DeviceType::U32),
            self.create_register(DeviceType::Bool),
        );
        self.emit(Instruction::ClaimKey {
            slot,
            is_new,
            table,
            hash: key.value,
            is_equal,
        });
        let is_full = self.emit_call(&function::IS_EQUAL, &[slot.into(), NO_ROW])?;
        self.emit_row_error(is_full, Operand::Bool(false), RowError::ProbeLimitExceeded)?;
        Ok((slot.into(), Some(is_new.into())))
    }
}

/// Stores one row for each key in `slots`, as its index plus one. Sets the sink flag if any key
/// occurs twice.
pub(crate) fn lower_insert(
    options: LoweringOptions,
    selection: RowSelection,
    slots: &SlotIndex,
) -> Result<KernelProgram> {
    let mut builder = ProgramBuilder::new(options);
    builder.require_flags();
    // Adjacent lanes should fill adjacent slots, which an unrolled body would prevent.
    let pipeline = builder.lower_pipeline(selection, None, |builder| {
        let is_new = match builder.lower_slot(slots, size_of::<u32>())? {
            (_, Some(is_new)) => is_new,
            (slot, None) => {
                let address = builder.add_address_operand(slots.buffer());
                builder.emit_call(
                    &function::CLAIM_DIRECT_SLOT,
                    &[address, slot, Operand::RowIndex],
                )?
            }
        };
        let is_duplicate = builder.emit_not(is_new)?;
        builder.emit_sink(SinkOperation::RecordDuplicate { is_duplicate });
        Ok(())
    })?;
    Ok(builder.into_program(pipeline, Sink::Insert))
}

/// How a field of a group's record changes with each value.
#[derive(Clone)]
pub(crate) enum Accumulation {
    Atomic(AccumulatorType),
    /// For a minimum or maximum that fits no atomic: the field is the best row's index plus one.
    /// The expression is whether the current row is better than a candidate.
    BestRow(Expr),
}

impl Accumulation {
    pub fn get_word_count(&self) -> usize {
        match self {
            Self::Atomic(accumulator_type) => accumulator_type.get_word_count(),
            Self::BestRow(_) => 1,
        }
    }
}

/// A field of each group's record.
#[derive(Clone)]
pub(crate) struct Accumulator {
    pub accumulation: Accumulation,
    /// NULLs are skipped.
    pub value: Expr,
    pub word_index: usize,
}

/// Accumulates each row into its slot's record of `record_word_count` words, which start as zero.
/// `used_slot_count` bounds direct slots, and estimates how many hashed slots are taken.
pub(crate) fn lower_accumulate(
    options: LoweringOptions,
    selection: RowSelection,
    slots: &SlotIndex,
    used_slot_count: usize,
    record_word_count: usize,
    accumulators: &[Accumulator],
) -> Result<KernelProgram> {
    let mut builder = ProgramBuilder::new(options);
    let record_byte_count = record_word_count * size_of::<u64>();
    // A single group is flushed once for each thread, and each of its lines costs a device atomic.
    let max_line_count = if used_slot_count == 1 { 8 } else { 1024 };
    let line_count = 1
        << (GROUP_CACHE_BYTE_COUNT / record_byte_count)
            .clamp(1, max_line_count)
            .ilog2();
    let has_dedicated_lines =
        matches!(slots, SlotIndex::Direct(..)) && used_slot_count <= line_count;
    let lines_per_group = line_count
        / if has_dedicated_lines {
            used_slot_count
        } else {
            4 * used_slot_count
        };
    let atomic_fields =
        accumulators
            .iter()
            .filter_map(|accumulator| match accumulator.accumulation {
                Accumulation::Atomic(accumulator_type) => {
                    Some((accumulator_type, accumulator.word_index))
                }
                Accumulation::BestRow(_) => None,
            });
    let cache = GroupCache {
        records: builder.add_buffer(slots.buffer()),
        record_word_count,
        accumulators: atomic_fields.collect(),
        line_count,
        has_dedicated_lines,
        spread: builder.add_count(lines_per_group.clamp(1, 32).ilog2() as usize),
    };

    let accumulator_inputs =
        accumulators
            .iter()
            .map(|accumulator| match &accumulator.accumulation {
                Accumulation::BestRow(is_better) => is_better,
                Accumulation::Atomic(_) => &accumulator.value,
            });
    let unrollable_inputs: Option<Vec<_>> = match slots {
        SlotIndex::Direct(_, index) => {
            Some([index].into_iter().chain(accumulator_inputs).collect())
        }
        SlotIndex::Hashed(..) => None,
    };
    let pipeline = builder.lower_pipeline(selection, unrollable_inputs.as_deref(), |builder| {
        let (slot, _) = builder.lower_slot(slots, record_byte_count)?;
        builder.emit_sink(SinkOperation::EnterGroup { slot });
        for accumulator in accumulators {
            let (value, word_index) = (
                builder.lower_expr(&accumulator.value)?,
                accumulator.word_index,
            );
            builder.emit_unless(value.is_null, |builder| {
                let operation = match &accumulator.accumulation {
                    Accumulation::Atomic(_) => SinkOperation::Accumulate {
                        word_index,
                        value: value.value,
                    },
                    Accumulation::BestRow(is_better) => SinkOperation::UpdateBestRow {
                        slot,
                        word_index,
                        is_better: builder.lower_candidate_test(is_better)?,
                    },
                };
                builder.emit_sink(operation);
                Ok(())
            })?;
        }
        Ok(())
    })?;
    Ok(builder.into_program(pipeline, Sink::Accumulate(cache)))
}
