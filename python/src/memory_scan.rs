//! Imports the foreign library's scans of memory tables without serializing, and so copying, them.

use datafusion::arrow::array::RecordBatch;
use datafusion::common::not_impl_err;
use datafusion::common::stats::Precision;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::datasource::memory::MemorySourceConfig;
use datafusion::datasource::source::DataSourceExec;
use datafusion::error::Result;
use datafusion::physical_plan::{
    ExecutionPlanProperties, Partitioning, StatisticsArgs, StatisticsContext,
};
use datafusion_cuda::internal::UncachedMemorySource;
use futures::TryStreamExt;
use futures::future::try_join_all;

use crate::PlanRef;
use crate::array_registry::find_registered_batch;
use crate::foreign_library::ForeignLibrary;
use crate::runtime::run_blocking;

/// Returns the output row count of `node`, according to its statistics.
pub fn estimate_row_count(node: &PlanRef) -> Result<Precision<usize>> {
    let statistics = StatisticsContext::new().compute(&**node, &StatisticsArgs::new())?;
    Ok(statistics.num_rows)
}

/// File scans and memory scans are both named `DataSourceExec`, but only file scans have
/// expressions. A file scan that reads no columns has none either, and is cheap to execute.
fn has_expressions(scan: &PlanRef) -> Result<bool> {
    Ok(scan.apply_expressions(&mut |_| Ok(TreeNodeRecursion::Stop))? == TreeNodeRecursion::Stop)
}

/// Returns a scan of this library over the same memory, or `None` if `scan` is not a memory scan.
/// Its columns may become resident only if all their memory is registered.
pub fn import_memory_scan(
    scan: &PlanRef,
    row_count: Precision<usize>,
    foreign_library: &ForeignLibrary,
) -> Result<Option<PlanRef>> {
    if row_count.is_exact() != Some(true)
        || scan.name() != "DataSourceExec"
        || has_expressions(scan)?
    {
        return Ok(None);
    }
    let (None, &Partitioning::UnknownPartitioning(partition_count)) =
        (scan.output_ordering(), scan.output_partitioning())
    else {
        return not_impl_err!(
            "DataSourceExec scans a memory table with a declared ordering or partitioning"
        );
    };
    let streams = (0..partition_count)
        .map(|partition| Ok(foreign_library.execute_scan(scan, partition)?.try_collect()));
    let partitions: Vec<Vec<RecordBatch>> =
        run_blocking(try_join_all(streams.collect::<Result<Vec<_>>>()?))?;
    let registered: Option<Vec<Vec<_>>> = (partitions.iter())
        .map(|batches| batches.iter().map(find_registered_batch).collect())
        .collect();
    let create_source = |partitions| MemorySourceConfig::try_new(partitions, scan.schema(), None);
    Ok(Some(match &registered {
        Some(partitions) => DataSourceExec::from_data_source(create_source(partitions)?),
        None => {
            DataSourceExec::from_data_source(UncachedMemorySource::new(create_source(&partitions)?))
        }
    }))
}
