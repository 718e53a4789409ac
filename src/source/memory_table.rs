//! Memory tables as resident columns. A scan does not identify its table, so a column is keyed by
//! the addresses of its arrays.

use std::ops::Range;
use std::sync::{Arc, Weak};

use datafusion::arrow::array::{Array, RecordBatch};
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::datasource::memory::MemorySourceConfig;
use datafusion::datasource::source::DataSourceExec;
use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::ExecutionPlanProperties;
use datafusion_cuda_kernels::{CacheKey, ColumnOrigin};

use super::batch_upload::has_null_entries;
use super::cached::BlockStorage;
use super::mapped_memory::FileMappings;
use crate::plan_util::PlanRef;
use crate::plan_util::snapshot::{RowBlock, Snapshot, compute_column_key, get_array_address};
use crate::plan_util::snapshot_source::SnapshotSource;

pub(super) enum MemoryScan<'a> {
    MemorySource(&'a MemorySourceConfig),
    Snapshot(&'a SnapshotSource),
}

impl<'a> MemoryScan<'a> {
    pub fn try_from_plan(node: &'a PlanRef) -> Option<Self> {
        let source = node.downcast_ref::<DataSourceExec>()?.data_source();
        source
            .downcast_ref()
            .map(Self::MemorySource)
            .or_else(|| source.downcast_ref().map(Self::Snapshot))
    }

    pub fn count_rows(&self) -> usize {
        match self {
            Self::MemorySource(scan) => scan
                .partitions()
                .iter()
                .flatten()
                .map(RecordBatch::num_rows)
                .sum(),
            Self::Snapshot(scan) => scan.snapshot.row_count,
        }
    }

    pub fn has_null_entries(&self) -> bool {
        match self {
            Self::MemorySource(scan) => scan.partitions().iter().flatten().any(has_null_entries),
            Self::Snapshot(scan) => scan.snapshot.batches.iter().any(has_null_entries),
        }
    }

    /// Returns the cache key of the scan's output column `column`.
    pub fn compute_column_key(&self, column: usize) -> CacheKey {
        match self {
            Self::MemorySource(scan) => compute_column_key(
                scan.partitions().iter().flatten(),
                scan.projection()
                    .as_ref()
                    .map_or(column, |projection| projection[column]),
            ),
            Self::Snapshot(scan) => scan.snapshot.get_column_key(scan.projection[column]),
        }
    }

    pub fn into_storage(self) -> Arc<dyn BlockStorage> {
        Arc::new(match self {
            Self::MemorySource(scan) => {
                let schema = scan.original_schema();
                let projection = scan
                    .projection()
                    .clone()
                    .unwrap_or_else(|| (0..schema.fields().len()).collect());
                MemoryColumns {
                    snapshot: Arc::new(Snapshot::new(schema, scan.partitions(), None)),
                    projection,
                }
            }
            Self::Snapshot(scan) => MemoryColumns {
                snapshot: scan.snapshot.clone(),
                projection: scan.projection.clone(),
            },
        })
    }
}

struct MemoryColumns {
    snapshot: Arc<Snapshot>,
    projection: Vec<usize>,
}

impl BlockStorage for MemoryColumns {
    fn get_block_sizes(&self) -> &[RowBlock] {
        self.snapshot.blocks()
    }

    fn compute_column_key(&self, column: usize) -> CacheKey {
        self.snapshot.get_column_key(self.projection[column])
    }

    fn is_cacheable(&self) -> bool {
        let mappings = FileMappings::read_current();
        let is_mapped = |batch: &RecordBatch| {
            (self.projection.iter())
                .any(|column| mappings.contains_array(&batch.column(*column).to_data()))
        };
        !self.snapshot.batches.iter().any(is_mapped)
    }

    fn describe_origin(&self, column: usize) -> ColumnOrigin {
        let (snapshot, index) = (&self.snapshot, self.projection[column]);
        // A weak reference lets the data be freed, but prevents reuse of the array's address.
        let arrays: Vec<Weak<dyn Array>> = snapshot
            .batches
            .iter()
            .map(|batch| Arc::downgrade(batch.column(index)))
            .collect();
        let table = snapshot.table.clone();
        ColumnOrigin {
            source: "memory".into(),
            column: snapshot.schema.field(index).name().clone(),
            lineage: CacheKey::from_description(
                &get_array_address(&snapshot.batches[0], index).to_le_bytes(),
            ),
            version: self.compute_column_key(column),
            is_alive: Box::new(move || {
                table.as_ref().is_none_or(|table| table.strong_count() > 0)
                    && arrays.iter().all(|array| array.strong_count() > 0)
            }),
        }
    }

    fn create_remainder_plan(&self, scan: &PlanRef, first_block: usize) -> Result<PlanRef> {
        let batches = self.snapshot.batches[first_block..].iter();
        let batches = batches.map(|batch| batch.project(&self.projection));
        let batches = batches.collect::<Result<Vec<_>, _>>()?;
        let partition_count = scan.output_partitioning().partition_count();
        let compute_boundary = |partition: usize| partition * batches.len() / partition_count;
        let partitions = (0..partition_count)
            .map(|index| batches[compute_boundary(index)..compute_boundary(index + 1)].to_vec());
        let ordering = scan
            .output_ordering()
            .filter(|_| partition_count == 1)
            .cloned();
        let source =
            MemorySourceConfig::try_new(&partitions.collect::<Vec<_>>(), scan.schema(), None)?
                .try_with_sort_information(ordering.into_iter().collect())?;
        Ok(DataSourceExec::from_data_source(source))
    }

    fn read_column(
        &self,
        blocks: Range<usize>,
        column: usize,
        _: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let projection = vec![self.projection[column]];
        let schema: SchemaRef = Arc::new(self.snapshot.schema.project(&projection)?);
        Ok(self
            .snapshot
            .stream_batches(blocks, projection, schema, None))
    }
}
