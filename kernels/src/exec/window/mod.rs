//! Window functions over sorted rows. Aggregates use a segmented scan. All other functions are
//! arithmetic on partition and peer group boundaries, and remain lazy expressions.

mod segmented_scan;

use segmented_scan::SegmentedScan;

use crate::column::{Array, compute_offsets, compute_prefix_sum};
use crate::error::Result;
use crate::exec::LazyBatch;
use crate::exec::bind::preserve_row_errors;
use crate::exec::keys::get_grouping_key;
use crate::exec::materialize::{materialize_expr, materialize_unsigned};
use crate::exec::sort::ranks::StringRanks;
use crate::ir::{
    Comparison, Expr, Frame, FrameBound, Op, OverflowMode, Reduction, SortKey, Window,
    WindowFunction,
};
use crate::runtime::ExecutionContext;
use crate::types::{PhysicalType, ValueRange};

pub(super) fn execute_window(
    context: &ExecutionContext,
    batch: LazyBatch,
    window: &Window,
) -> Result<LazyBatch> {
    let batch = batch.compact_rows(context)?;
    if batch.row_count == 0 {
        return Ok(batch);
    }
    let partition_keys = batch.bind_exprs(context, &window.partition_keys)?;
    let mut evaluator = WindowEvaluator {
        context,
        batch: &batch,
        partitions: Runs::new(context, batch.row_count, &partition_keys)?,
        order: &window.order_keys,
        peers: None,
    };
    let mut columns = batch.columns.clone();
    for function in &window.functions {
        columns.push(evaluator.evaluate_function(function)?);
    }
    Ok(batch.with_columns(columns))
}

/// Returns a predicate that is true for the first row, and for a row whose `keys` differ from the
/// previous row's.
fn differs_from_previous(row_count: usize, keys: &[Expr]) -> Expr {
    let previous = Expr::row_index(row_count) - Expr::int(1);
    let key_differs = |key: &Expr| {
        let key = get_grouping_key(key);
        !key.is_not_distinct_from(&key.evaluate_at_position(&previous, row_count))
    };
    Expr::any(
        [previous.is_negative()]
            .into_iter()
            .chain(keys.iter().map(key_differs)),
    )
}

/// Like [`Expr::null_unless`], but a string reference remains an index into its array.
fn mask_value(condition: &Expr, value: &Expr) -> Expr {
    match value.as_string_reference() {
        Some((strings, position)) => Expr::load(strings, &position.null_unless(condition)),
        None => value.null_unless(condition),
    }
}

fn compare_less(left: &Expr, right: &Expr) -> Expr {
    left.compare(Comparison::Less, right)
}

/// A division of the rows into runs of equal keys.
#[derive(Clone)]
struct Runs {
    /// The zero-based run index of each row.
    run_indices: Array,
    /// The current row's run index, and the half-open row range `start..end` of that run.
    run_index: Expr,
    start: Expr,
    end: Expr,
}

impl Runs {
    fn new(context: &ExecutionContext, row_count: usize, keys: &[Expr]) -> Result<Self> {
        let [is_first] = materialize_unsigned(
            context,
            row_count,
            [(differs_from_previous(row_count, keys).to_numeric(), 4)],
        )?;
        let prefix_sum = compute_prefix_sum(context, &is_first, row_count)?;

        // A sentinel run starts at `row_count`, so that every run has a successor.
        let (run_count, boundary) = (prefix_sum.total, Expr::row_index(row_count + 1));
        let run_offsets = compute_offsets(context, &prefix_sum, 4)?;
        let is_first = Expr::load(
            &Array::new_unsigned(is_first, row_count, 4, ValueRange::from_index_count(2)),
            &Expr::row_index(row_count),
        );
        let starts = LazyBatch::new(row_count + 1, vec![boundary.clone()])
            .with_filter(Expr::any([
                boundary.equals(&Expr::from_usize(row_count)),
                is_first
                    .evaluate_at_position(&boundary, row_count)
                    .equals(&Expr::int(1)),
            ]))
            .compact_rows(context)?;

        let started_run_count =
            Expr::load(&run_offsets, &(Expr::row_index(row_count) + Expr::int(1)));
        let [run_indices] =
            materialize_unsigned(context, row_count, [(started_run_count - Expr::int(1), 4)])?;
        let run_indices = Array::new_unsigned(
            run_indices,
            row_count,
            4,
            ValueRange::from_index_count(run_count),
        );
        let run_index = Expr::load(&run_indices, &Expr::row_index(row_count));
        let get_run_start = |run: Expr| starts.take_rows(row_count, &run).columns.swap_remove(0);
        Ok(Self {
            start: get_run_start(run_index.clone()),
            end: get_run_start(run_index.clone() + Expr::int(1)),
            run_indices,
            run_index,
        })
    }
}

struct WindowEvaluator<'a> {
    context: &'a ExecutionContext,
    batch: &'a LazyBatch,
    partitions: Runs,
    order: &'a [SortKey],
    /// Computed on first use.
    peers: Option<Runs>,
}

impl WindowEvaluator<'_> {
    fn get_peer_groups(&mut self) -> Result<Runs> {
        match &self.peers {
            _ if self.order.is_empty() => Ok(self.partitions.clone()),
            Some(peers) => Ok(peers.clone()),
            None => {
                let mut keys = vec![self.partitions.run_index.clone()];
                for key in self.order {
                    keys.push(self.batch.bind_expr(self.context, &key.value)?);
                }
                Ok(self
                    .peers
                    .insert(Runs::new(self.context, self.batch.row_count, &keys)?)
                    .clone())
            }
        }
    }

    /// Returns the index of the first row after `bound`.
    fn get_bound_position(&mut self, bound: FrameBound) -> Result<Expr> {
        let Runs { start, end, .. } = self.partitions.clone();
        Ok(match bound {
            FrameBound::PartitionStart => start,
            FrameBound::PeersStart => self.get_peer_groups()?.start,
            FrameBound::PeersEnd => self.get_peer_groups()?.end,
            FrameBound::PartitionEnd => end,
            FrameBound::RangeStart(distance) => {
                self.search_range_bound(distance, FrameBound::PeersStart)?
            }
            FrameBound::RangeEnd(distance) => {
                self.search_range_bound(distance + 1, FrameBound::PeersEnd)?
            }
            FrameBound::RowOffset(offset) => {
                let position = self.batch.get_row_index() + Expr::int(offset);
                match offset {
                    ..0 => compare_less(&position, &start).if_else(start, position),
                    0..=1 => position,
                    2.. => compare_less(&end, &position).if_else(end, position),
                }
            }
        })
    }

    /// Returns the first row of the partition whose key is at least `distance` after the current
    /// row's key, or `null_key_bound` if that key is NULL.
    fn search_range_bound(&mut self, distance: i128, null_key_bound: FrameBound) -> Result<Expr> {
        let (context, row_count, key) = (self.context, self.batch.row_count, &self.order[0]);
        let materialize = |value| materialize_expr(context, row_count, value);
        let current_key = materialize(self.batch.bind_expr(context, &key.value)?)?;
        let candidate = Expr::candidate_index(row_count);
        let candidate_key = self.load_at(&current_key, &candidate);
        let key_distance = if key.descending {
            current_key.clone() - candidate_key
        } else {
            candidate_key - current_key.clone()
        };
        let is_below_distance = compare_less(&key_distance, &Expr::int(distance))
            .if_null(Expr::boolean(key.nulls_first));
        let Runs { start, end, .. } = &self.partitions;
        let is_before = Expr::any([
            compare_less(&candidate, start),
            Expr::all([compare_less(&candidate, end), is_below_distance]),
        ]);
        let found_position = Expr::new(
            Op::BinarySearch(row_count),
            vec![is_before, current_key.clone()],
        );
        materialize(if current_key.is_nullable() {
            found_position.if_null(self.get_bound_position(null_key_bound)?)
        } else {
            found_position
        })
    }

    fn get_frame_positions(&mut self, [start, end]: Frame) -> Result<[Expr; 2]> {
        Ok([
            self.get_bound_position(start)?,
            self.get_bound_position(end)?,
        ])
    }

    fn load_at(&self, value: &Expr, position: &Expr) -> Expr {
        value.evaluate_at_position(position, self.batch.row_count)
    }

    fn load_before(&self, value: &Expr, position: &Expr) -> Expr {
        self.load_at(value, &(position.clone() - Expr::int(1)))
    }

    fn evaluate_function(&mut self, function: &WindowFunction) -> Result<Expr> {
        let (context, batch) = (self.context, self.batch);
        Ok(match function {
            WindowFunction::RowCount(frame) => self.count_in_frame(&Expr::boolean(true), *frame)?,
            WindowFunction::DenseRank => {
                let run_index = self.get_peer_groups()?.run_index;
                let first = self.load_at(&run_index, &self.partitions.start);
                self.clamp_row_count(run_index - first + Expr::int(1))
            }
            // A row error in `value` is raised in its own row, even if no frame starts or ends
            // there.
            WindowFunction::FirstValue(value, frame) => {
                let ([start, end], value) = (
                    self.get_frame_positions(*frame)?,
                    batch.bind_expr(context, value)?,
                );
                let first = mask_value(&compare_less(&start, &end), &self.load_at(&value, &start));
                preserve_row_errors(first, &[value])
            }
            WindowFunction::LastValue(value, frame) => {
                let ([start, end], value) = (
                    self.get_frame_positions(*frame)?,
                    batch.bind_expr(context, value)?,
                );
                let last = mask_value(&compare_less(&start, &end), &self.load_before(&value, &end));
                preserve_row_errors(last, &[value])
            }
            WindowFunction::Reduce(reduction, value, frame) => {
                let value = batch.bind_expr(context, value)?;
                let count = self.count_in_frame(&value, *frame)?;
                let reduced = match reduction {
                    Reduction::Count => return Ok(count.evaluate_after(&[value])),
                    Reduction::Sum => self.sum_in_frame(&value, *frame)?,
                    Reduction::Min | Reduction::Max => {
                        self.compute_extremum(*reduction, &value, frame[1])?
                    }
                };
                mask_value(&compare_less(&Expr::int(0), &count), &reduced)
            }
        })
    }

    /// Restricts the range of `count` to `0..=row_count`. A negative `count` becomes 0.
    fn clamp_row_count(&self, count: Expr) -> Expr {
        count
            .restrict_to_range(
                ValueRange::from_index_count(self.batch.row_count + 1),
                OverflowMode::Null,
            )
            .if_null(Expr::int(0))
    }

    fn create_segmented_scan(&self) -> SegmentedScan<'_> {
        SegmentedScan {
            context: self.context,
            segments: &self.partitions.run_indices,
        }
    }

    fn count_in_frame(&mut self, value: &Expr, frame: Frame) -> Result<Expr> {
        let count = if value.is_nullable() {
            self.sum_in_frame(&(!value.is_null()).to_numeric(), frame)?
        } else {
            let [start, end] = self.get_frame_positions(frame)?;
            end - start
        };
        Ok(self.clamp_row_count(count))
    }

    fn sum_in_frame(&mut self, value: &Expr, frame: Frame) -> Result<Expr> {
        let ([start, end], scanned) = (
            self.get_frame_positions(frame)?,
            self.create_segmented_scan().scan_sum(value)?,
        );
        if value.physical_type() == PhysicalType::F64 {
            return Ok(self.load_before(&scanned, &end));
        }
        let sum_before = |position: &Expr| {
            compare_less(&self.partitions.start, position)
                .if_else(self.load_before(&scanned, position), Expr::int(0))
        };
        Ok(match frame[0] {
            FrameBound::PartitionStart => sum_before(&end),
            _ => sum_before(&end) - sum_before(&start),
        })
    }

    /// Computes the minimum or maximum of `value` from the start of the partition to `end`.
    fn compute_extremum(
        &mut self,
        reduction: Reduction,
        value: &Expr,
        end: FrameBound,
    ) -> Result<Expr> {
        let end = self.get_bound_position(end)?;
        let scan_extremum = |integer: &Expr| {
            let scanned = match reduction {
                Reduction::Min => self.create_segmented_scan().scan_min(integer)?,
                _ => self.create_segmented_scan().scan_max(integer)?,
            };
            Ok(self.load_before(&scanned, &end))
        };
        match value.physical_type() {
            PhysicalType::Bool => Ok(scan_extremum(&value.to_numeric())?.equals(&Expr::int(1))),
            PhysicalType::String => {
                let StringRanks { strings, rank } =
                    StringRanks::try_new(self.context, self.batch.row_count, value)?;
                Ok(strings.columns[0]
                    .evaluate_at_position(&scan_extremum(&rank)?, strings.row_count))
            }
            _ => scan_extremum(value),
        }
    }
}
