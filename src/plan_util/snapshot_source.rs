//! The data source over a snapshot.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::Statistics;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::datasource::source::DataSource;
use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::projection::ProjectionExprs;
use datafusion::physical_expr::{EquivalenceProperties, LexOrdering, PhysicalExpr};
use datafusion::physical_plan::execution_plan::SchedulingType;
use datafusion::physical_plan::projection::{all_alias_free_columns, new_projections_for_columns};
use datafusion::physical_plan::{DisplayFormatType, Partitioning};

use super::snapshot::Snapshot;

/// Produces the same rows, statistics and `EXPLAIN` output as DataFusion's `MemorySourceConfig`.
#[derive(Clone)]
pub(crate) struct SnapshotSource {
    pub snapshot: Arc<Snapshot>,
    pub projection: Vec<usize>,
    schema: SchemaRef,
    partitions: Vec<Range<usize>>,
    fetch: Option<usize>,
}

impl SnapshotSource {
    pub fn new(snapshot: Arc<Snapshot>, projection: Vec<usize>) -> Result<Self> {
        let schema = Arc::new(snapshot.schema.project(&projection)?);
        Ok(Self {
            partitions: snapshot.partitions.clone(),
            snapshot,
            projection,
            schema,
            fetch: None,
        })
    }
}

impl fmt::Debug for SnapshotSource {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.fmt_as(DisplayFormatType::Default, formatter)
    }
}

impl DataSource for SnapshotSource {
    fn open(&self, partition: usize, _: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        Ok(self.snapshot.stream_batches(
            self.partitions[partition].clone(),
            self.projection.clone(),
            self.schema.clone(),
            self.fetch,
        ))
    }

    fn fmt_as(&self, format: DisplayFormatType, formatter: &mut fmt::Formatter) -> fmt::Result {
        if format == DisplayFormatType::TreeRender {
            return writeln!(formatter, "format=memory\nrows={}", self.snapshot.row_count);
        }
        let sizes: Vec<_> = self.partitions.iter().map(Range::len).collect();
        write!(
            formatter,
            "partitions={}, partition_sizes={sizes:?}",
            sizes.len()
        )?;
        self.fetch
            .map_or(Ok(()), |fetch| write!(formatter, ", fetch={fetch}"))
    }

    fn repartitioned(
        &self,
        target_partition_count: usize,
        _: usize,
        _: Option<LexOrdering>,
    ) -> Result<Option<Arc<dyn DataSource>>> {
        let batch_count = self.snapshot.batches.len();
        if self.partitions.len() >= target_partition_count
            || batch_count < target_partition_count
            || self.fetch.is_some()
        {
            return Ok(None);
        }
        let partitions = (0..target_partition_count)
            .map(|index| {
                index * batch_count / target_partition_count
                    ..(index + 1) * batch_count / target_partition_count
            })
            .collect();
        Ok(Some(Arc::new(Self {
            partitions,
            ..self.clone()
        })))
    }

    fn output_partitioning(&self) -> Partitioning {
        Partitioning::UnknownPartitioning(self.partitions.len())
    }

    fn eq_properties(&self) -> EquivalenceProperties {
        EquivalenceProperties::new(self.schema.clone())
    }

    fn scheduling_type(&self) -> SchedulingType {
        SchedulingType::Cooperative
    }

    fn partition_statistics(&self, partition: Option<usize>) -> Result<Arc<Statistics>> {
        let batch_range = partition.map_or(Some(0..self.snapshot.batches.len()), |partition| {
            self.partitions.get(partition).cloned()
        });
        Ok(batch_range.map_or_else(
            || Arc::new(Statistics::new_unknown(&self.schema)),
            |batch_range| self.snapshot.get_statistics(batch_range, &self.projection),
        ))
    }

    fn with_fetch(&self, fetch: Option<usize>) -> Option<Arc<dyn DataSource>> {
        Some(Arc::new(Self {
            fetch,
            ..self.clone()
        }))
    }

    fn fetch(&self) -> Option<usize> {
        self.fetch
    }

    fn try_swapping_with_projection(
        &self,
        projection: &ProjectionExprs,
    ) -> Result<Option<Arc<dyn DataSource>>> {
        if !all_alias_free_columns(projection.as_ref()) {
            return Ok(None);
        }
        let projection = new_projections_for_columns(projection.as_ref(), &self.projection);
        let schema = Arc::new(self.snapshot.schema.project(&projection)?);
        Ok(Some(Arc::new(Self {
            projection,
            schema,
            ..self.clone()
        })))
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }
}
