//! Chooses the build side of a join from the row counts observed at run time.

use super::runtime_filter::RuntimeFilter;
use crate::error::Result;
use crate::exec::materialize::BatchCollector;
use crate::exec::spill::MIN_PARTITION_ROWS;
use crate::exec::{Input, LazyBatch, LazyBatches, yield_nothing};
use crate::ir::{Expr, Join, JoinSideRole};
use crate::runtime::ExecutionContext;

/// A side with at most this many rows, or at most `1 / SMALL_SIDE_RATIO` of the other side's,
/// becomes the build side without the other being read.
const MAX_SMALL_SIDE_ROWS: usize = 1 << 16;
const SMALL_SIDE_RATIO: usize = 16;
/// The side with fewer rows before filtering is more likely to have unique, dense keys. The other
/// side replaces it only if it is smaller by this factor.
const SIDE_SWAP_RATIO: usize = 4;
/// The size of a key table and its keys per row.
const TABLE_ROW_BYTES: usize = 32;

pub(super) enum BuildSideChoice<'a> {
    Build {
        side: usize,
        build: LazyBatch,
        probe: LazyBatches<'a>,
        probe_row_count: usize,
    },
    /// Neither side fits in device memory. Contains all rows of both sides.
    TooLarge([LazyBatches<'a>; 2]),
}

/// A join input, read only as far as needed to determine whether it is the smaller one.
struct SideReader<'a> {
    /// `Single` once the input is exhausted.
    input: Input<'a>,
    collector: BatchCollector,
    estimated_row_count: usize,
}

impl<'a> SideReader<'a> {
    fn estimate_max_row_count(&self) -> usize {
        match &self.input {
            Input::Single(batch) => batch.get_max_row_count(),
            Input::Chunked(_) => self.estimated_row_count.max(self.collector.get_row_count()),
        }
    }

    fn count_min_rows(&mut self, context: &ExecutionContext) -> Result<usize> {
        match &mut self.input {
            Input::Single(batch) => batch.count_rows(context),
            Input::Chunked(_) => Ok(self.collector.get_row_count()),
        }
    }

    /// Estimates the additional device memory needed to build on the rows read so far.
    fn estimate_build_bytes(&self) -> usize {
        match &self.input {
            Input::Single(batch) if batch.get_max_row_count() > MIN_PARTITION_ROWS => {
                batch.get_max_row_count() * (TABLE_ROW_BYTES + 4 * batch.columns.len())
            }
            Input::Chunked(_) if self.collector.get_row_count() > MIN_PARTITION_ROWS => {
                self.collector.get_byte_count() + self.collector.get_row_count() * TABLE_ROW_BYTES
            }
            _ => 0,
        }
    }

    /// Reads one more chunk. Returns false if the input was already exhausted.
    fn read_next_chunk(&mut self, context: &ExecutionContext) -> Result<bool> {
        let Input::Chunked(batches) = &mut self.input else {
            return Ok(false);
        };
        match batches.next() {
            Some(batch) => self.collector.push_batch(context, batch?)?,
            None => self.input = Input::Single(self.collector.take_batch(context)?),
        }
        Ok(true)
    }

    fn into_batches(self) -> LazyBatches<'a> {
        Box::new(
            self.collector
                .into_batches()
                .chain(self.input.into_batches()),
        )
    }
}

pub(super) fn choose_build_side<'a>(
    context: &ExecutionContext,
    join: &Join,
    inputs: [Input<'a>; 2],
    estimated_row_counts: [usize; 2],
    can_partition: bool,
) -> Result<BuildSideChoice<'a>> {
    let mut sides = inputs.map(|input| SideReader {
        input,
        collector: BatchCollector::default(),
        estimated_row_count: 0,
    });
    (sides[0].estimated_row_count, sides[1].estimated_row_count) = estimated_row_counts.into();
    let max_row_counts = sides.each_ref().map(SideReader::estimate_max_row_count);

    // A side that is only tested for key existence is inserted directly into a bitmap, regardless
    // of its size.
    let fits_exact_filter = |side: &usize| match &sides[*side].input {
        Input::Single(batch)
            if join.roles[*side] == JoinSideRole::Omitted && join.residual.is_none() =>
        {
            let keys = Expr::substitute_inputs(&join.keys[*side], &batch.columns);
            RuntimeFilter::try_create_exact_packer(
                context,
                &keys,
                join.nulls_equal,
                max_row_counts[0].saturating_add(max_row_counts[1]),
            )
            .is_some()
        }
        _ => false,
    };
    let mut chosen_side = (0..2).find(fits_exact_filter);
    let preferred_side = usize::from(max_row_counts[1] < max_row_counts[0]);
    let small_row_count =
        MAX_SMALL_SIDE_ROWS.max(max_row_counts[1 - preferred_side] / SMALL_SIDE_RATIO);

    // Read from the currently smaller side until one side is exhausted.
    let side = loop {
        if let Some(side) = chosen_side {
            break side;
        }
        let row_count = sides[preferred_side].count_min_rows(context)?;
        let should_swap = row_count > small_row_count
            && sides[1 - preferred_side].count_min_rows(context)? < row_count / SIDE_SWAP_RATIO;
        let mut side = if should_swap {
            1 - preferred_side
        } else {
            preferred_side
        };
        let is_too_large = |side: &SideReader| {
            can_partition
                && side.estimate_build_bytes() > 0
                && side.estimate_build_bytes() > context.get_available_bytes()
        };
        if is_too_large(&sides[side]) {
            side = 1 - side;
            sides[side].count_min_rows(context)?;
            if is_too_large(&sides[side]) {
                return Ok(BuildSideChoice::TooLarge(
                    sides.map(SideReader::into_batches),
                ));
            }
        }
        chosen_side = (!sides[side].read_next_chunk(context)?).then_some(side);
    };

    let build = std::mem::replace(&mut sides[side].input, Input::Chunked(yield_nothing()))
        .into_single_batch(context)?;
    let [left, right] = sides;
    let probe = if side == 0 { right } else { left };
    Ok(BuildSideChoice::Build {
        side,
        build,
        probe_row_count: probe.estimate_max_row_count(),
        probe: probe.into_batches(),
    })
}
