//! Sink descriptors: the state that a kernel keeps across rows, and the operations on it.

use super::{ArgumentIndex, Block, Call, Operand, Predicate, Register};
use crate::ir::{DeviceType, Reduction};

pub(crate) enum Sink {
    /// Sets bits in the 32-bit words at `words`.
    SetBits {
        words: ArgumentIndex,
        /// Whether several rows may set the same bit.
        has_repeats: bool,
    },
    /// Writes every column for every row. A value that the row does not store is zero and NULL.
    Project(Vec<ProjectedColumn>),
    /// Sets the sink flag if a row recorded a duplicate key.
    Insert,
    Accumulate(GroupCache),
    /// Has no body: it runs only the pass's predicate.
    MergeRuns(MergePass),
    /// A row error sets the sink flag, and stores its code in the row's byte at `codes`.
    FindRowErrors {
        codes: ArgumentIndex,
    },
    /// Counts the bytes of each row's string, and stores their maximum at `max_length`.
    MeasureStrings {
        max_length: ArgumentIndex,
    },
    WriteStrings,
}

pub(crate) struct ProjectedColumn {
    pub values: ArgumentIndex,
    /// The bytes of a value, or `None` for a bitmap.
    pub width: Option<usize>,
    pub validity: Option<ArgumentIndex>,
}

/// A reduction that starts from all zero bits, as groups and windows both use it.
///
/// A count is a sum of ones, and a minimum is the maximum of the distances from the range's end.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct AccumulatorType {
    /// `Sum` or `Max`.
    pub reduction: Reduction,
    /// `U64`, `U128`, or for a sum `F64`.
    pub state_type: DeviceType,
}

impl AccumulatorType {
    pub fn new(reduction: Reduction, state_type: DeviceType) -> Self {
        Self {
            reduction,
            state_type,
        }
    }

    pub fn get_word_count(self) -> usize {
        1 + usize::from(self.state_type == DeviceType::U128)
    }
}

/// The groups' records in device memory, and the lines in shared memory that cache them.
pub(crate) struct GroupCache {
    pub records: ArgumentIndex,
    pub record_word_count: usize,
    /// Each accumulator, and the index of its first word in a record.
    pub accumulators: Vec<(AccumulatorType, usize)>,
    pub line_count: usize,
    /// Whether every group has lines of its own.
    pub has_dedicated_lines: bool,
    /// The base-2 logarithm of the number of lines for each group.
    pub spread: ArgumentIndex,
}

/// One pass of the merge sort in `cuda/sort.cuh`.
pub(crate) struct MergePass {
    pub run_length: ArgumentIndex,
    pub input_keys: ArgumentIndex,
    pub input_rows: ArgumentIndex,
    pub output_keys: ArgumentIndex,
    pub output_rows: ArgumentIndex,
    /// Whether the current row precedes the candidate, given equal key prefixes.
    pub precedes: Predicate,
}

/// What a row does to the state of its kernel's [`Sink`].
pub(crate) enum SinkOperation {
    SetBits {
        word_index: Operand,
        mask: Operand,
    },
    /// Stores the bits of a value that is not NULL.
    StoreColumn {
        column_index: usize,
        value: Operand,
    },
    RecordDuplicate {
        is_duplicate: Operand,
    },
    /// Makes `slot` the group of the operations that follow.
    EnterGroup {
        slot: Operand,
    },
    Accumulate {
        word_index: usize,
        value: Operand,
    },
    /// Stores the current row's index in the group's word, if the row is better than the candidate.
    UpdateBestRow {
        slot: Operand,
        word_index: usize,
        is_better: Predicate,
    },
    /// Starts the row's string: at `bytes` plus this offset, or else only to measure it.
    BeginString(Option<(ArgumentIndex, Operand)>),
    /// Calls a function that appends to the row's string.
    Append(Call),
    /// A loop that appends `string`, with each match replaced by what `replacement` appends.
    /// `call` has the operands of `replace_matches`.
    ReplaceMatches {
        call: Call,
        match_start: Register,
        replacement: Block,
    },
    /// Ends the row's string. `length` is written only by a sink that measures.
    EndString {
        length: Option<Register>,
    },
}
