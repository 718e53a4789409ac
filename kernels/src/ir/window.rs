//! Window functions, expressed as frame bounds and reductions.

use std::sync::Arc;

use super::{Expr, Plan, Reduction, SortKey};
use crate::types::PhysicalType;

/// A window operator. It preserves the input order and appends one column per function.
#[derive(Debug, Clone)]
pub struct Window {
    /// The input, which is already sorted.
    pub input: Arc<Plan>,
    /// The PARTITION BY keys. A partition is a run of rows with equal keys.
    pub partition_keys: Vec<Expr>,
    /// The ORDER BY keys. A peer group is a run of rows of one partition with equal keys.
    pub order_keys: Vec<SortKey>,
    /// The functions to evaluate for each row.
    pub functions: Vec<WindowFunction>,
}

/// A position between two rows of the current row's partition, or at one of its ends.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum FrameBound {
    /// Before the partition's first row.
    PartitionStart,
    /// Before the current row's first peer.
    PeersStart,
    /// Before the row at this offset from the current row, clamped to the partition.
    RowOffset(i32),
    /// Before the first row whose key is at least this offset after the current row's. Requires a
    /// single integer order key. If the current key is NULL, it is [`FrameBound::PeersStart`].
    RangeStart(i128),
    /// After the last row whose key is at most this offset after the current row's. If the current
    /// key is NULL, it is [`FrameBound::PeersEnd`].
    RangeEnd(i128),
    /// After the current row's last peer.
    PeersEnd,
    /// After the partition's last row.
    PartitionEnd,
}

/// The start and end bounds of a frame. The frame is empty unless the end is after the start.
pub type Frame = [FrameBound; 2];

/// A function that yields one value per row.
#[derive(Debug, Clone)]
pub enum WindowFunction {
    /// The number of rows in the frame.
    RowCount(Frame),
    /// The one-based index of the row's peer group in its partition.
    DenseRank,
    /// The value in the frame's first row, or NULL if the frame is empty.
    FirstValue(Expr, Frame),
    /// The value in the frame's last row, or NULL if the frame is empty.
    LastValue(Expr, Frame),
    /// A reduction of the frame's values. See [`WindowFunction::can_reduce`].
    Reduce(Reduction, Expr, Frame),
}

impl WindowFunction {
    /// Whether `reduction` of `value` is supported over the frame. A frame that does not begin at
    /// the partition start is computed as the difference of two prefix scans, which is exact only
    /// for counts and integer sums.
    pub fn can_reduce(reduction: Reduction, value: &Expr, [start, _]: Frame) -> bool {
        start == FrameBound::PartitionStart
            || reduction == Reduction::Count
            || reduction == Reduction::Sum && value.physical_type() == PhysicalType::Int
    }

    pub(crate) fn physical_type(&self) -> PhysicalType {
        match self {
            Self::RowCount(_) | Self::DenseRank | Self::Reduce(Reduction::Count, ..) => {
                PhysicalType::Int
            }
            Self::FirstValue(value, _) | Self::LastValue(value, _) | Self::Reduce(_, value, _) => {
                value.physical_type()
            }
        }
    }
}
