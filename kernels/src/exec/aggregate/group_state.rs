//! Per-group accumulator records, and the expressions that load their results.

use std::collections::HashMap;

use crate::column::Array;
use crate::error::Result;
use crate::exec::sinks;
use crate::exec::{LazyBatch, keys};
use crate::ir::{Comparison, DeviceType, Expr, OverflowMode, Reduction, function};
use crate::lir::{Accumulation, Accumulator, AccumulatorType, SlotIndex};
use crate::runtime::{Buffer, ExecutionContext};
use crate::types::{Arithmetic, PhysicalType, ValueRange};

/// The minimum number of rows per group at which atomic updates contend.
const MIN_CONTENDED_ROWS_PER_GROUP: usize = 1 << 15;

/// The location of a reduction's state in a record.
struct StateField {
    reduction: Reduction,
    value: Expr,
    word_index: usize,
    /// The index of the word that counts the non-NULL values.
    count_word_index: usize,
}

/// Assigns the words of a record. Identical reductions share one accumulator.
struct RecordLayout {
    record_word_count: usize,
    accumulators: Vec<Accumulator>,
    word_indices: HashMap<(u8, usize), usize>,
}

impl RecordLayout {
    fn add_accumulator(
        &mut self,
        reduction: Reduction,
        value_id: usize,
        create_accumulator: impl FnOnce() -> (Accumulation, Expr),
    ) -> usize {
        *self
            .word_indices
            .entry((reduction as u8, value_id))
            .or_insert_with(|| {
                let ((accumulation, value), word_index) =
                    (create_accumulator(), self.record_word_count);
                self.record_word_count += accumulation.get_word_count();
                self.accumulators.push(Accumulator {
                    accumulation,
                    value,
                    word_index,
                });
                word_index
            })
    }

    fn add_count(&mut self, value: &Expr) -> usize {
        let value_id = if value.is_nullable() || value.properties().is_fallible {
            value.id()
        } else {
            0
        };
        self.add_accumulator(Reduction::Count, value_id, || {
            (
                Accumulation::Atomic(AccumulatorType::new(Reduction::Sum, DeviceType::U64)),
                (!value.is_null()).to_numeric(),
            )
        })
    }

    fn add_field(&mut self, reduction: Reduction, value: &Expr, row_count: usize) -> StateField {
        let count_word_index = self.add_count(value);
        let ValueRange { lo, hi } = value.range();
        let word_index = match reduction {
            Reduction::Count => count_word_index,
            Reduction::Sum => {
                self.add_accumulator(reduction, value.id(), || match value.physical_type() {
                    PhysicalType::F64 => (
                        Accumulation::Atomic(AccumulatorType::new(Reduction::Sum, DeviceType::F64)),
                        value.clone(),
                    ),
                    _ => (
                        Accumulation::Atomic(get_sum_type(value, row_count)),
                        value.clone(),
                    ),
                })
            }
            _ if !fits_in_word(value) => self.add_accumulator(reduction, value.id(), || {
                let candidate_values = Expr::substitute_row_index(
                    std::slice::from_ref(value),
                    &Expr::candidate_index(row_count),
                );
                let comparison = if reduction == Reduction::Min {
                    Comparison::Less
                } else {
                    Comparison::Greater
                };
                (
                    Accumulation::BestRow(value.compare(comparison, &candidate_values[0])),
                    value.clone(),
                )
            }),
            Reduction::Min => self.add_accumulator(reduction, value.id(), || {
                (
                    Accumulation::Atomic(AccumulatorType::new(Reduction::Max, DeviceType::U64)),
                    Expr::int(hi) - value.to_numeric(),
                )
            }),
            Reduction::Max => self.add_accumulator(reduction, value.id(), || {
                (
                    Accumulation::Atomic(AccumulatorType::new(Reduction::Max, DeviceType::U64)),
                    value.to_numeric() - Expr::int(lo),
                )
            }),
        };
        StateField {
            reduction,
            value: value.clone(),
            word_index,
            count_word_index,
        }
    }
}

fn fits_in_word(value: &Expr) -> bool {
    value.physical_type() != PhysicalType::String && value.range().get_byte_width() <= 8
}

pub(in crate::exec) fn get_sum_range(value: &Expr, row_count: usize) -> ValueRange {
    value
        .range()
        .apply_arithmetic(
            Arithmetic::Multiply,
            ValueRange::from_index_count(row_count + 1),
        )
        .unwrap_or(ValueRange::ANY)
}

/// Returns the accumulator type for the sum of `row_count` integers.
pub(in crate::exec) fn get_sum_type(value: &Expr, row_count: usize) -> AccumulatorType {
    let is_narrow = ValueRange::I64.contains_range(get_sum_range(value, row_count));
    AccumulatorType::new(
        Reduction::Sum,
        if is_narrow {
            DeviceType::U64
        } else {
            DeviceType::U128
        },
    )
}

/// The accumulator records of all groups.
pub(super) struct GroupStates {
    pub buffer: Buffer,
    slot_count: usize,
    pub record_word_count: usize,
    accumulators: Vec<Accumulator>,
    fields: Vec<StateField>,
    input_row_count: usize,
    /// The index of the current record.
    pub slot_index: Expr,
    /// The number of input rows in the current group.
    pub group_row_count: Expr,
}

impl GroupStates {
    /// Allocates `slot_count` zeroed records. The first `reserved_word_count` words of each belong
    /// to the hash table.
    pub fn new(
        context: &ExecutionContext,
        batch: &LazyBatch,
        reductions: &[Reduction],
        reserved_word_count: usize,
        slot_count: usize,
    ) -> Result<Self> {
        let mut layout = RecordLayout {
            record_word_count: reserved_word_count,
            accumulators: Vec::new(),
            word_indices: HashMap::new(),
        };
        let values = &batch.columns[batch.columns.len() - reductions.len()..];
        let row_count_word_index = if reserved_word_count == 0 {
            layout.add_count(&Expr::boolean(true))
        } else {
            0
        };
        let fields = reductions
            .iter()
            .zip(values)
            .map(|(reduction, value)| layout.add_field(*reduction, value, batch.row_count))
            .collect();
        let RecordLayout {
            record_word_count,
            accumulators,
            ..
        } = layout;
        let (buffer, slot_index) = (
            context.allocate_zeroed(slot_count * record_word_count * 8)?,
            Expr::row_index(slot_count),
        );
        let mut states = Self {
            buffer,
            slot_count,
            record_word_count,
            accumulators,
            fields,
            input_row_count: batch.row_count,
            group_row_count: slot_index.clone(),
            slot_index,
        };
        states.group_row_count = states.load_count(row_count_word_index);
        Ok(states)
    }

    pub fn accumulate_batch(
        &self,
        context: &ExecutionContext,
        batch: &LazyBatch,
        slots: &SlotIndex,
        used_slot_count: usize,
    ) -> Result<()> {
        // On monotonic input every row improves the extremum, which serializes the updates of one
        // atomic. After a pass over a random sample, few rows improve it, regardless of their
        // order.
        let is_best_row = |accumulator: &&Accumulator| {
            matches!(accumulator.accumulation, Accumulation::BestRow(_))
        };
        let best_row_accumulators: Vec<_> = self
            .accumulators
            .iter()
            .filter(is_best_row)
            .cloned()
            .collect();
        let is_contended = !best_row_accumulators.is_empty()
            && batch.row_count / used_slot_count >= MIN_CONTENDED_ROWS_PER_GROUP;
        for sampling_interval in [4096, 64].into_iter().filter(|_| is_contended) {
            let sample_hash = Expr::call(
                &function::BIT_AND,
                [
                    keys::hash_keys(&[batch.get_row_index()], false),
                    Expr::int(sampling_interval - 1),
                ],
            );
            let sample = batch.with_filter(sample_hash.equals(&Expr::int(0)));
            sinks::accumulate_rows(
                context,
                sample.get_selection(),
                slots,
                used_slot_count,
                self.record_word_count,
                &best_row_accumulators,
            )?;
        }
        if batch.row_count == 0 {
            return Ok(());
        }
        sinks::accumulate_rows(
            context,
            batch.get_selection(),
            slots,
            used_slot_count,
            self.record_word_count,
            &self.accumulators,
        )
    }

    fn load_field(
        &self,
        word_index: usize,
        width: usize,
        physical_type: PhysicalType,
        range: ValueRange,
        base: i128,
    ) -> Expr {
        let array = Array::new_fixed_width(
            self.buffer.clone(),
            self.slot_count,
            width,
            physical_type,
            range,
            base,
        );
        Expr::load(
            &array.with_record_layout(word_index * 8, self.record_word_count * 8),
            &self.slot_index,
        )
    }

    fn load_count(&self, word_index: usize) -> Expr {
        self.load_field(
            word_index,
            8,
            PhysicalType::Int,
            ValueRange::from_index_count(self.input_row_count + 1),
            0,
        )
    }

    /// Loads a row index that is stored, plus 1, in the low half of the word at `word_index`.
    pub fn load_row_index(&self, word_index: usize, row_count: usize) -> Expr {
        self.load_field(
            word_index,
            4,
            PhysicalType::Int,
            ValueRange::new(-1, row_count as i128 - 1),
            -1,
        )
        .restrict_to_range(ValueRange::from_index_count(row_count), OverflowMode::Null)
    }

    fn load_result(
        &self,
        StateField {
            reduction,
            value,
            word_index,
            count_word_index,
        }: &StateField,
        may_be_empty: bool,
    ) -> Expr {
        let (row_count, range) = (self.input_row_count, value.range());
        let load_offset = || {
            self.load_field(
                *word_index,
                8,
                PhysicalType::Int,
                ValueRange::new(0, range.get_span() as i128),
                0,
            )
        };
        let result = match reduction {
            Reduction::Count => return self.load_count(*count_word_index),
            _ if row_count == 0 => return Expr::null(value.physical_type()),
            Reduction::Sum if value.physical_type() == PhysicalType::F64 => {
                self.load_field(*word_index, 8, PhysicalType::F64, ValueRange::ANY, 0)
            }
            Reduction::Sum => self.load_field(
                *word_index,
                8 * get_sum_type(value, row_count).get_word_count(),
                PhysicalType::Int,
                get_sum_range(value, row_count),
                0,
            ),
            _ if !fits_in_word(value) => {
                let best_row = self.load_row_index(*word_index, row_count);
                let value = Expr::substitute_row_index(
                    std::slice::from_ref(value),
                    &best_row.if_null(Expr::int(0)),
                )
                .swap_remove(0);
                return best_row
                    .is_null()
                    .if_else(Expr::null(value.physical_type()), value);
            }
            Reduction::Min => Expr::int(range.hi) - load_offset(),
            Reduction::Max => load_offset() + Expr::int(range.lo),
        };
        let result = if value.physical_type() == PhysicalType::Bool {
            result.equals(&Expr::int(1))
        } else {
            result
        };
        if may_be_empty || value.is_nullable() {
            result.null_unless(
                &self
                    .load_count(*count_word_index)
                    .compare(Comparison::Greater, &Expr::int(0)),
            )
        } else {
            result
        }
    }

    pub fn build_output(
        &self,
        slot_count: usize,
        mut columns: Vec<Expr>,
        is_occupied: Expr,
    ) -> LazyBatch {
        let is_ungrouped = columns.is_empty();
        columns.extend(
            self.fields
                .iter()
                .map(|field| self.load_result(field, is_ungrouped)),
        );
        LazyBatch::new(slot_count, columns).with_filter(is_occupied)
    }
}
