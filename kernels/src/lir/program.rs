//! Typed register instructions with structured control flow.

use std::sync::Arc;

use super::{Sink, SinkOperation};
use crate::ir::function::Function;
use crate::ir::{DeviceTable, DeviceType, Expr};
use crate::regex::Automaton;
use crate::runtime::Buffer;
use crate::types::ValueRange;

/// One kernel launch.
///
/// Addresses, literals, patterns and sizes are all in `arguments`. The other fields depend only on
/// types and operators, so users' text never enters generated source, and other values reuse it.
pub(crate) struct KernelProgram {
    pub arguments: Vec<Argument>,
    /// The argument that is [`Argument::Flags`], if the kernel can set any.
    pub flags: Option<ArgumentIndex>,
    pub pipeline: Pipeline,
    pub sink: Sink,
    /// A failed range assertion stores its index here, plus one.
    pub assertions: Vec<Assertion>,
}

impl KernelProgram {
    /// The byte offset, in the flags, of a row error's 32-bit code.
    pub const ROW_ERROR_OFFSET: usize = 0;
    /// The offset of 32 bits that the sink sets to report its finding.
    pub const SINK_FLAG_OFFSET: usize = 4;
    /// The offset of a failed assertion's number.
    pub const ASSERTION_OFFSET: usize = 8;
    pub const FLAGS_BYTE_COUNT: usize = 16;
}

/// A 64-bit word of the argument array.
pub(crate) enum Argument {
    Word(u64),
    /// The address of the byte at `offset` in `buffer`.
    Address {
        buffer: Buffer,
        offset: usize,
    },
    /// The address of a padded device copy, which the launch makes.
    Constant(Constant),
    /// The address of the kernel's zeroed flags, which the launch allocates and reads back.
    Flags,
}

pub(crate) enum Constant {
    String(Arc<str>),
    Table(Arc<dyn DeviceTable>),
    Automaton(Arc<Automaton>),
}

impl Constant {
    pub fn as_bytes(&self) -> &[u8] {
        match self {
            Self::String(string) => string.as_bytes(),
            Self::Table(table) => table.as_bytes(),
            Self::Automaton(automaton) => automaton.table(),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct ArgumentIndex(pub usize);

/// What runs for each row.
pub(crate) struct Pipeline {
    pub row_count: usize,
    pub row_count_argument: ArgumentIndex,
    /// Branch-free filters that run first, each for a thread's [`Pipeline::UNROLLED_ROW_COUNT`]
    /// consecutive rows.
    pub prefilters: Vec<Predicate>,
    /// Runs for each row that passes the prefilters.
    pub body: Block,
    /// Whether `body` is unrolled like a prefilter. Otherwise a thread takes one row at a time.
    pub is_body_unrolled: bool,
}

impl Pipeline {
    pub const UNROLLED_ROW_COUNT: usize = 8;

    /// The maximum number of threads that have work.
    pub fn get_thread_count(&self) -> usize {
        if self.is_body_unrolled || !self.prefilters.is_empty() {
            self.row_count.div_ceil(Self::UNROLLED_ROW_COUNT)
        } else {
            self.row_count
        }
    }
}

/// A variable of one row. It is in scope from its first write to the end of that block.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Register {
    pub index: usize,
    pub data_type: DeviceType,
}

/// An instruction's input. It is converted to the type that the instruction expects.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Operand {
    Register(Register),
    /// A value in the argument array. A 128-bit integer takes two words, low first, and so does a
    /// string: its address and its length.
    Argument(ArgumentIndex, DeviceType),
    Bool(bool),
    Immediate(u32),
    /// The value of a type whose bits are all zero.
    Zero(DeviceType),
    RowIndex,
    /// In unrolled code, whether the row exists and has passed the earlier prefilters.
    IsLive,
}

impl Operand {
    pub fn data_type(self) -> DeviceType {
        match self {
            Self::Register(Register { data_type, .. })
            | Self::Argument(_, data_type)
            | Self::Zero(data_type) => data_type,
            Self::Bool(_) | Self::IsLive => DeviceType::Bool,
            Self::Immediate(_) | Self::RowIndex => DeviceType::U32,
        }
    }
}

impl From<Register> for Operand {
    fn from(register: Register) -> Self {
        Self::Register(register)
    }
}

/// A call of a device function, checked against its signature.
pub(crate) struct Call {
    pub function: &'static Function,
    /// `Void` if the function has no type parameter.
    pub type_argument: DeviceType,
    pub operands: Vec<Operand>,
}

pub(crate) type Block = Vec<Instruction>;

/// A block that computes a Boolean. If `body` leaves early, the result is undefined.
pub(crate) struct Predicate {
    /// Holds the index of the row that a loop is testing. `None` for a prefilter.
    pub candidate: Option<Register>,
    pub body: Block,
    pub result: Operand,
}

/// How an array's elements are stored.
#[derive(Clone, Copy)]
pub(crate) enum ArrayAccess {
    Bit,
    /// An unsigned integer of `width` bytes, every `stride` bytes.
    Fixed {
        width: usize,
        stride: usize,
    },
    /// Offsets of `width` bytes into the bytes at the argument `bytes`.
    String {
        width: usize,
        bytes: ArgumentIndex,
    },
}

#[derive(Clone, Copy)]
pub(crate) struct HashTableOperand {
    pub slots: ArgumentIndex,
    pub capacity: ArgumentIndex,
    /// The distance between slots, in words.
    pub stride: usize,
}

/// A value that is written to `target` is converted to the register's type.
pub(crate) enum Instruction {
    Assign {
        target: Register,
        source: Operand,
    },
    Call {
        target: Option<Register>,
        call: Call,
    },
    Load {
        target: Register,
        array: ArgumentIndex,
        access: ArrayAccess,
        /// `None` in unrolled code for the current row, which allows one vector load for all of a
        /// thread's rows.
        index: Option<Operand>,
    },
    /// Whether the [`LoadFromHost::Automaton`] at `automaton` accepts `string`.
    MatchRegex {
        target: Register,
        automaton: ArgumentIndex,
        string: Operand,
    },
    If {
        condition: Operand,
        body: Block,
    },
    /// Ends the work on the current row, or the enclosing predicate.
    SkipRow {
        condition: Operand,
    },
    /// As `SkipRow`, and reports the row error with this code.
    Raise {
        condition: Operand,
        code: Operand,
    },
    /// A loop that finds the first candidate below `count` for which `is_before` is false.
    BinarySearch {
        target: Register,
        count: Operand,
        is_before: Predicate,
    },
    /// A loop that finds the row with an equal key, or `u32::MAX`.
    FindKey {
        target: Register,
        table: HashTableOperand,
        hash: Operand,
        is_equal: Predicate,
    },
    /// A loop that finds the key's slot, and takes one for the current row if the key is new. The
    /// slot is `u32::MAX` if the table has no capacity left.
    ClaimKey {
        slot: Register,
        is_new: Register,
        table: HashTableOperand,
        hash: Operand,
        is_equal: Predicate,
    },
    Sink(SinkOperation),
}

/// What a range assertion checks.
pub(crate) struct Assertion {
    pub expr: Expr,
    /// `None` asserts that the value is not NULL.
    pub expected_range: Option<ValueRange>,
}
