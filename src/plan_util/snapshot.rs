//! A snapshot of a memory table, whose scan is planned in microseconds.
//!
//! DataFusion copies the list of a table's batches twice per scan, and sums their statistics each
//! time an optimizer rule requests them. A snapshot does both once per version of the table.

use std::ops::Range;
use std::sync::{Arc, OnceLock, Weak};

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::catalog::TableProvider;
use datafusion::common::Statistics;
use datafusion::execution::SendableRecordBatchStream;
use datafusion::physical_plan::common::compute_record_batch_statistics;
use datafusion::physical_plan::coop::make_cooperative;
use datafusion::physical_plan::limit::LimitStream;
use datafusion::physical_plan::metrics::{BaselineMetrics, ExecutionPlanMetricsSet};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion_cuda_kernels::{CacheKey, estimate_upload_bytes};
use futures::stream;
use lru::LruCache;
use parking_lot::Mutex;

/// The maximum number of cached statistics, each for one batch range and projection.
const MAX_CACHED_STATISTICS_COUNT: usize = 4096;

pub(crate) fn get_array_address(batch: &RecordBatch, column_index: usize) -> usize {
    Arc::as_ptr(batch.column(column_index)).addr()
}

pub(crate) fn compute_column_key<'a>(
    batches: impl IntoIterator<Item = &'a RecordBatch>,
    column_index: usize,
) -> CacheKey {
    CacheKey::from_description(
        &batches
            .into_iter()
            .flat_map(|batch| get_array_address(batch, column_index).to_le_bytes())
            .collect::<Vec<_>>(),
    )
}

/// A column's cache key, and the array addresses that it was computed from.
type ColumnIdentity = (CacheKey, Vec<usize>);
type StatisticsCache = LruCache<(Range<usize>, Vec<usize>), Arc<Statistics>>;

/// Consecutive rows that can be read independently: a batch or a row group.
#[derive(Debug, Clone, Copy)]
pub(crate) struct RowBlock {
    pub row_count: usize,
    /// The size of all the table's columns, so that segments do not depend on a query's projection.
    pub byte_count: usize,
}

/// The batches of a memory table at one point in time.
pub(crate) struct Snapshot {
    pub schema: SchemaRef,
    pub batches: Vec<RecordBatch>,
    pub row_count: usize,
    pub table: Option<Weak<dyn TableProvider>>,
    /// For each partition, its range in `batches`.
    pub partitions: Vec<Range<usize>>,
    blocks: Vec<RowBlock>,
    column_identities: Vec<OnceLock<ColumnIdentity>>,
    statistics: Mutex<StatisticsCache>,
}

impl Snapshot {
    pub fn new(
        schema: SchemaRef,
        partitions: &[impl AsRef<[RecordBatch]>],
        table: Option<Weak<dyn TableProvider>>,
    ) -> Self {
        let mut batches = Vec::new();
        let mut append_partition = |partition: &[RecordBatch]| {
            batches.extend_from_slice(partition);
            batches.len() - partition.len()..batches.len()
        };
        let partitions = partitions
            .iter()
            .map(|partition| append_partition(partition.as_ref()))
            .collect();
        let sample = batches.iter().find(|batch| batch.num_rows() > 0);
        let bytes_per_row = sample.map_or(0, |batch| {
            batch
                .columns()
                .iter()
                .map(|column| estimate_upload_bytes(column))
                .sum::<usize>()
                / batch.num_rows()
        });
        let blocks: Vec<_> = batches
            .iter()
            .map(|batch| RowBlock {
                row_count: batch.num_rows(),
                byte_count: batch.num_rows() * bytes_per_row,
            })
            .collect();
        let column_identities = schema.fields().iter().map(|_| OnceLock::new()).collect();
        Self {
            row_count: blocks.iter().map(|block| block.row_count).sum(),
            schema,
            batches,
            table,
            partitions,
            blocks,
            column_identities,
            statistics: Mutex::new(LruCache::unbounded()),
        }
    }

    pub fn blocks(&self) -> &[RowBlock] {
        &self.blocks
    }

    fn get_column_identity(&self, column_index: usize) -> &ColumnIdentity {
        let collect_addresses = || {
            self.batches
                .iter()
                .map(|batch| get_array_address(batch, column_index))
                .collect()
        };
        self.column_identities[column_index].get_or_init(|| {
            (
                compute_column_key(&self.batches, column_index),
                collect_addresses(),
            )
        })
    }

    pub fn get_column_key(&self, column_index: usize) -> CacheKey {
        self.get_column_identity(column_index).0
    }

    /// Whether the columns `column_indices` of `partitions` are those of this snapshot. The
    /// snapshot keeps its arrays alive, so an equal address means the same array.
    pub fn is_current(
        &self,
        partitions: &[impl AsRef<[RecordBatch]>],
        column_indices: &[usize],
    ) -> bool {
        let addresses: Vec<_> = column_indices
            .iter()
            .map(|column_index| (*column_index, &self.get_column_identity(*column_index).1))
            .collect();
        let is_same_batch = |(batch, index): (&RecordBatch, usize)| {
            batch.num_rows() == self.blocks[index].row_count
                && addresses.iter().all(|(column_index, expected)| {
                    get_array_address(batch, *column_index) == expected[index]
                })
        };
        partitions.len() == self.partitions.len()
            && partitions
                .iter()
                .zip(&self.partitions)
                .all(|(current_batches, snapshot_range)| {
                    current_batches.as_ref().len() == snapshot_range.len()
                        && current_batches
                            .as_ref()
                            .iter()
                            .zip(snapshot_range.clone())
                            .all(is_same_batch)
                })
    }

    pub fn stream_batches(
        self: &Arc<Self>,
        batch_range: Range<usize>,
        projection: Vec<usize>,
        schema: SchemaRef,
        fetch: Option<usize>,
    ) -> SendableRecordBatchStream {
        let snapshot = self.clone();
        let batches =
            batch_range.map(move |index| Ok(snapshot.batches[index].project(&projection)?));
        let unlimited_stream = make_cooperative(Box::pin(RecordBatchStreamAdapter::new(
            schema,
            stream::iter(batches),
        )));
        match fetch {
            Some(_) => Box::pin(LimitStream::new(
                unlimited_stream,
                0,
                fetch,
                BaselineMetrics::new(&ExecutionPlanMetricsSet::new(), 0),
            )),
            None => unlimited_stream,
        }
    }

    pub fn get_statistics(
        &self,
        batch_range: Range<usize>,
        projection: &[usize],
    ) -> Arc<Statistics> {
        let mut cache = self.statistics.lock();
        if cache.len() >= MAX_CACHED_STATISTICS_COUNT {
            cache.pop_lru();
        }
        let compute_statistics = || {
            let selected_batches = self.batches[batch_range.clone()].to_vec();
            Arc::new(compute_record_batch_statistics(
                &[selected_batches],
                &self.schema,
                Some(projection.into()),
            ))
        };
        cache
            .get_or_insert((batch_range.clone(), projection.into()), compute_statistics)
            .clone()
    }
}
