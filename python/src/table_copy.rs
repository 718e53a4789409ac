//! Copies a table into registered memory, which nothing can write and the GPU may therefore cache.

use std::panic::resume_unwind;
use std::{slice, thread};

use datafusion::arrow::array::{RecordBatch, RecordBatchOptions};
use datafusion::error::Result;
use parking_lot::Mutex;

use crate::array_copy::ArrayCopier;
use crate::array_registry::register_array;

/// Every query imports each batch, while every core needs a batch of its own to upload.
const MAX_BATCH_ROWS: usize = 1 << 21;
/// A partition with more batches than this is coalesced, if they are small.
const MAX_SMALL_BATCH_COUNT: usize = 64;
const SMALL_BATCH_ROWS: usize = 100_000;
/// Coalescing leaves at least this many batches in a partition.
const MIN_COALESCED_BATCH_COUNT: usize = 16;
/// For a smaller table, starting threads takes longer than the copy.
const MIN_PARALLEL_ROWS: usize = 1 << 16;

/// Copies the batches of one table.
#[derive(Default)]
pub struct TableCopier {
    arrays: ArrayCopier,
    /// The indices of columns whose buffers nothing else references, and which need no copy.
    private_columns: Vec<usize>,
}

impl TableCopier {
    /// `private_columns` are the indices of columns whose buffers nothing else references.
    pub fn new(private_columns: Vec<usize>) -> Self {
        Self {
            private_columns,
            ..Self::default()
        }
    }

    /// Copies `partitions` on all cores. Each source batch is released as soon as it is copied.
    pub fn copy_table(&self, partitions: Vec<Vec<RecordBatch>>) -> Result<Vec<Vec<RecordBatch>>> {
        let row_count: usize = partitions.iter().flatten().map(RecordBatch::num_rows).sum();
        let thread_count = if row_count < MIN_PARALLEL_ROWS {
            1
        } else {
            thread::available_parallelism().map_or(1, usize::from)
        };
        let mut copies = vec![Vec::new(); partitions.len()];
        let mut groups = Vec::new();
        for (partition, batches) in partitions.into_iter().enumerate() {
            let partition_groups = group_batches(&batches).into_iter();
            groups.extend(partition_groups.map(|group| (partition, group)));
        }
        let threads_per_group = thread_count.div_ceil(groups.len().max(1));
        let copy_group = |(partition, group): (usize, Vec<RecordBatch>)| {
            (partition, self.copy_batches(&group, threads_per_group))
        };
        for (partition, batches) in map_in_parallel(groups, thread_count, copy_group) {
            copies[partition].extend(batches?);
        }
        Ok(copies)
    }

    /// Copies `batches` into one batch, or separately if one batch's dictionary keys or offsets
    /// would overflow. The columns are divided among `thread_count` threads.
    pub fn copy_batches(
        &self,
        batches: &[RecordBatch],
        thread_count: usize,
    ) -> Result<Vec<RecordBatch>> {
        if batches.len() > 1
            && let Ok(coalesced) = self.coalesce_batches(batches, thread_count)
        {
            return Ok(vec![coalesced]);
        }
        let copy_batch = |batch| self.coalesce_batches(slice::from_ref(batch), thread_count);
        batches.iter().map(copy_batch).collect()
    }

    fn coalesce_batches(
        &self,
        batches: &[RecordBatch],
        thread_count: usize,
    ) -> Result<RecordBatch> {
        let copy_column = |index: usize| {
            if let [batch] = batches
                && self.private_columns.contains(&index)
            {
                return register_array(batch.column(index).clone());
            }
            let arrays = batches.iter().map(|batch| batch.column(index).as_ref());
            register_array(self.arrays.copy_arrays(&arrays.collect::<Vec<_>>())?)
        };
        let indices = (0..batches[0].num_columns()).collect();
        let columns = map_in_parallel(indices, thread_count, copy_column);
        let row_count = batches.iter().map(RecordBatch::num_rows).sum();
        Ok(RecordBatch::try_new_with_options(
            batches[0].schema(),
            columns.into_iter().collect::<Result<_>>()?,
            &RecordBatchOptions::new().with_row_count(Some(row_count)),
        )?)
    }
}

/// Slices large batches and groups small ones. Each group becomes one batch of the copy.
fn group_batches(batches: &[RecordBatch]) -> Vec<Vec<RecordBatch>> {
    let mut slices = Vec::new();
    for batch in batches {
        let starts = (0..batch.num_rows().max(1)).step_by(MAX_BATCH_ROWS);
        slices.extend(
            starts.map(|start| batch.slice(start, MAX_BATCH_ROWS.min(batch.num_rows() - start))),
        );
    }
    let row_count: usize = slices.iter().map(RecordBatch::num_rows).sum();
    let mean_row_count = row_count / slices.len().max(1);
    // Batches of different schemas are left for the `datafusion` package to accept or reject.
    let should_coalesce = slices.len() > MAX_SMALL_BATCH_COUNT
        && mean_row_count < SMALL_BATCH_ROWS
        && (slices.iter()).all(|slice| slice.schema_ref() == slices[0].schema_ref());
    let group_size = if should_coalesce {
        (MAX_BATCH_ROWS / mean_row_count.max(1)).min(slices.len() / MIN_COALESCED_BATCH_COUNT)
    } else {
        1
    };
    slices.chunks(group_size).map(<[_]>::to_vec).collect()
}

/// Applies `map` to `items` on up to `thread_count` threads, and keeps their order. The threads
/// are scoped, because a pool that outlived the call would be missing in a forked process.
fn map_in_parallel<T: Send, U: Send>(
    items: Vec<T>,
    thread_count: usize,
    map: impl Fn(T) -> U + Sync,
) -> Vec<U> {
    let extra_thread_count = thread_count.min(items.len()).saturating_sub(1);
    let queue = Mutex::new(items.into_iter().enumerate());
    let drain_queue = || -> Vec<(usize, U)> {
        let items = std::iter::from_fn(|| queue.lock().next());
        items.map(|(index, item)| (index, map(item))).collect()
    };
    let mut results = thread::scope(|scope| {
        let workers: Vec<_> = (0..extra_thread_count)
            .map(|_| scope.spawn(drain_queue))
            .collect();
        let mut results = drain_queue();
        for worker in workers {
            results.extend(worker.join().unwrap_or_else(|panic| resume_unwind(panic)));
        }
        results
    });
    results.sort_unstable_by_key(|(index, _)| *index);
    results.into_iter().map(|(_, result)| result).collect()
}
