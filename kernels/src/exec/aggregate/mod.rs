//! Grouped aggregation of inputs of any size.
//!
//! Each chunk is aggregated separately, and the partial groups are merged. If they exceed device
//! memory, they are hash-partitioned and merged one partition at a time.

pub(super) mod group;
pub(super) mod group_state;
pub(super) mod multi_pass;

use std::rc::Rc;

use group::group_batch;

use crate::error::{Error, Result};
use crate::exec::key_table::KeyTable;
use crate::exec::keys::get_grouping_keys;
use crate::exec::materialize::BatchCollector;
use crate::exec::spill::{self, SpilledPartitions};
use crate::exec::{Input, LazyBatch, LazyBatches, flatten_result, yield_batch};
use crate::ir::{Aggregate, Expr, Reduction};
use crate::runtime::ExecutionContext;

pub(super) fn execute_aggregate<'a>(
    context: &'a ExecutionContext,
    input: Input<'a>,
    keys: &[Expr],
    aggregates: &[Aggregate],
) -> Result<LazyBatches<'a>> {
    let values = aggregates.iter().map(|aggregate| &aggregate.value);
    let distinct_keys = aggregates.iter().flat_map(|aggregate| &aggregate.distinct);
    let input_exprs: Vec<_> = keys
        .iter()
        .chain(values)
        .chain(distinct_keys)
        .cloned()
        .collect();
    let aggregator = Rc::new(Aggregator {
        context,
        key_count: keys.len(),
        aggregates: aggregates.to_vec(),
        is_merge: false,
    });
    match input {
        Input::Single(batch) => {
            aggregator.aggregate_batch(batch.project_columns(context, &input_exprs)?, 0)
        }
        Input::Chunked(batches) => {
            let batches = batches.map(move |batch| batch?.project_columns(context, &input_exprs));
            // DISTINCT aggregates have no partial state, so their input rows are collected
            // unaggregated.
            if aggregates
                .iter()
                .any(|aggregate| aggregate.distinct.is_some())
            {
                return aggregator.aggregate_stream(Box::new(batches), 0);
            }
            let merger = Rc::new(Aggregator {
                is_merge: true,
                aggregates: aggregates.to_vec(),
                ..*aggregator
            });
            merger.aggregate_stream(
                Box::new(batches.map(move |batch| aggregator.compute_groups(batch?))),
                0,
            )
        }
    }
}

/// Aggregates batches whose columns are the group keys, one value per aggregate, and the keys of
/// the DISTINCT aggregates.
struct Aggregator<'a> {
    context: &'a ExecutionContext,
    key_count: usize,
    aggregates: Vec<Aggregate>,
    /// Whether the values are partial aggregate states.
    is_merge: bool,
}

impl<'a> Aggregator<'a> {
    fn compute_groups(&self, batch: LazyBatch) -> Result<LazyBatch> {
        let merges_counts =
            |aggregate: &Aggregate| self.is_merge && aggregate.reduction == Reduction::Count;
        let reductions = self.aggregates.iter().map(|aggregate| {
            if merges_counts(aggregate) {
                Reduction::Sum
            } else {
                aggregate.reduction
            }
        });
        let batch = mask_duplicate_values(self.context, batch, self.key_count, &self.aggregates)?;
        let mut groups = group_batch(self.context, batch, &reductions.collect::<Vec<_>>())?;
        for (column, aggregate) in groups.columns[self.key_count..]
            .iter_mut()
            .zip(&self.aggregates)
        {
            if merges_counts(aggregate) {
                *column = column.if_null(Expr::int(0));
            }
        }
        Ok(groups)
    }

    fn can_partition(&self, depth: u32) -> bool {
        self.key_count > 0 && depth < spill::MAX_PARTITION_DEPTH
    }

    /// Aggregates `batch`. If its groups exceed device memory, makes one pass over it per
    /// partition.
    fn aggregate_batch(self: Rc<Self>, batch: LazyBatch, depth: u32) -> Result<LazyBatches<'a>> {
        match self.compute_groups(batch.clone()) {
            Err(Error::OutOfMemory { .. })
                if self.can_partition(depth) && batch.row_count > spill::MIN_PARTITION_ROWS =>
            {
                let partitions =
                    spill::partition_batch(&batch, &batch.columns[..self.key_count], depth);
                Ok(Box::new(partitions.flat_map(move |partition| {
                    flatten_result(self.clone().aggregate_batch(partition, depth + 1))
                })))
            }
            groups => groups.map(yield_batch),
        }
    }

    fn aggregate_stream(
        self: Rc<Self>,
        mut batches: LazyBatches<'a>,
        depth: u32,
    ) -> Result<LazyBatches<'a>> {
        let (context, mut collector) = (self.context, BatchCollector::default());
        // A hash table has a load factor of 0.5, and a record has one word for the key and up to
        // two per aggregate.
        let fits_in_memory = |collector: &BatchCollector| {
            collector.get_byte_count()
                + collector.get_row_count() * 16 * (1 + 2 * self.aggregates.len())
                <= context.get_available_bytes()
        };
        let mut merge_threshold = context.settings.memory_limit / 4096;
        while let Some(batch) = batches.next() {
            collector.push_batch(context, batch?)?;
            if !fits_in_memory(&collector)
                && self.can_partition(depth)
                && collector.get_row_count() > spill::MIN_PARTITION_ROWS
            {
                let key_count = self.key_count;
                let spill = SpilledPartitions::try_from_batches(
                    context,
                    Box::new(collector.into_batches().chain(batches)),
                    depth,
                    |batch| Ok(batch.columns[..key_count].to_vec()),
                )?;
                let partitions = spill
                    .into_partitions(context)
                    .filter(|(row_count, _)| *row_count > 0);
                return Ok(Box::new(partitions.flat_map(move |(_, partition)| {
                    flatten_result(self.clone().aggregate_stream(partition, depth + 1))
                })));
            }
            if self.is_merge && collector.get_row_count() > merge_threshold {
                let (unmerged_row_count, merged) = (
                    collector.get_row_count(),
                    self.compute_groups(collector.take_batch(context)?)?,
                );
                collector.push_batch(context, merged)?;
                // Merge less often if merging removed few rows.
                merge_threshold = merge_threshold.max(
                    collector.get_row_count()
                        * if collector.get_row_count() > unmerged_row_count / 4 * 3 {
                            16
                        } else {
                            2
                        },
                );
            }
        }
        self.aggregate_batch(collector.take_batch(context)?, depth)
    }
}

/// Removes the DISTINCT key columns from `batch`, and sets the value of each DISTINCT aggregate to
/// NULL in all but one row per group and distinct key.
fn mask_duplicate_values(
    context: &ExecutionContext,
    mut batch: LazyBatch,
    key_count: usize,
    aggregates: &[Aggregate],
) -> Result<LazyBatch> {
    if batch.columns.len() > key_count + aggregates.len() {
        batch = batch.materialize_columns(context)?;
    }
    let mut distinct_keys = batch
        .columns
        .split_off(key_count + aggregates.len())
        .into_iter();
    for (index, _) in aggregates
        .iter()
        .enumerate()
        .filter(|(_, aggregate)| aggregate.distinct.is_some() && batch.row_count > 0)
    {
        let distinct_key = get_grouping_keys(
            batch.columns[..key_count]
                .iter()
                .chain(&distinct_keys.next()),
        );
        let is_head_row = KeyTable::try_new(context, batch.row_count, &distinct_key, true)?
            .head_row
            .equals(&batch.get_row_index());
        batch.columns[key_count + index] =
            batch.columns[key_count + index].null_unless(&is_head_row);
    }
    Ok(batch)
}
