//! The join operator.

use std::fmt;
use std::sync::Arc;

use super::{Expr, Plan};
use crate::types::ValueRange;

/// The rows that a join emits from one of its sides.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum JoinSideRole {
    /// Each row, once per match.
    Inner,
    /// Like `Inner`, plus each unmatched row, padded with NULLs.
    Outer,
    /// The rows that have a match.
    Semi,
    /// The rows that have no match.
    Anti,
    /// Every row, with a boolean mark column that is true if it has a match.
    Mark,
    /// No rows: the other side is `Semi`, `Anti` or `Mark`.
    Omitted,
}

/// An equi-join, or a nested-loop join if `keys` are empty.
///
/// `residual` and `output` read the left columns, then the right columns, then any mark column.
#[derive(Debug, Clone)]
pub struct Join {
    /// The left and right inputs.
    pub inputs: [Arc<Plan>; 2],
    /// The role of each side.
    pub roles: [JoinSideRole; 2],
    /// Each side's keys, over that side's own columns.
    pub keys: [Vec<Expr>; 2],
    /// An additional predicate that a match must satisfy.
    pub residual: Option<Expr>,
    /// The output columns.
    pub output: Vec<Expr>,
    /// Whether NULL keys match each other.
    pub nulls_equal: bool,
    /// Whether this is NOT IN, a left anti join on one key. A NULL right key makes the result
    /// empty, and a row with a NULL left key is emitted only if the right side is empty.
    pub null_aware: bool,
    /// Whether the result must preserve the order of the right side.
    pub preserves_right_order: bool,
    /// Whether the right side may be too large to read completely. Under a limit it is then
    /// never the build side.
    pub right_may_be_unbounded: bool,
    /// Receives the left key ranges before the right side is read, so that its source can prune
    /// data.
    pub left_range_listener: Option<RangeListener>,
}

/// A callback that receives the measured range of each key, or `None` if it was not measured.
#[derive(Clone)]
pub struct RangeListener(pub Arc<RangeCallback>);

type RangeCallback = dyn Fn(&[Option<ValueRange>]) + Send + Sync;

impl fmt::Debug for RangeListener {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("RangeListener")
    }
}
