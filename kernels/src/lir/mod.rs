//! The lowered form of a kernel, and the lowering of expressions and sinks to it.
//!
//! A [`KernelProgram`] spells out NULL propagation, guards, short circuits, overflow checks and
//! integer widths, so a backend only has to execute its instructions. Lowering is pure: it does not
//! allocate, upload or launch.

mod assertions;
mod builder;
mod expr;
mod grouping;
mod load;
mod operators;
mod pipeline;
mod program;
mod sink;
mod storing;
mod strings;

pub(crate) use builder::LoweringOptions;
pub(crate) use grouping::{
    Accumulation, Accumulator, KeyLookup, SlotIndex, lower_accumulate, lower_insert,
};
pub(crate) use pipeline::RowSelection;
pub(crate) use program::{
    Argument, ArgumentIndex, ArrayAccess, Assertion, Block, Call, Constant, HashTableOperand,
    Instruction, KernelProgram, Operand, Pipeline, Predicate, Register,
};
pub(crate) use sink::{
    AccumulatorType, GroupCache, MergePass, ProjectedColumn, Sink, SinkOperation,
};
pub(crate) use storing::{OutputColumn, lower_merge_pass, lower_project, lower_set_bits};
pub(crate) use strings::{
    StringCall, lower_find_row_errors, lower_measure_strings, lower_write_strings,
};
