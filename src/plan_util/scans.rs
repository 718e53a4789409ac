//! Inspects and rewrites the scans of a physical plan.

use std::sync::Arc;

use datafusion::datasource::memory::MemorySourceConfig;
use datafusion::datasource::physical_plan::{
    FileScanConfig, FileScanConfigBuilder, FileSource, ParquetSource,
};
use datafusion::datasource::source::DataSourceExec;
use datafusion::error::Result;
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_expr::projection::ProjectionExprs;
use datafusion::physical_plan::ExecutionPlanProperties;
use datafusion::physical_plan::empty::EmptyExec;
use datafusion::physical_plan::memory::LazyMemoryExec;
use datafusion::physical_plan::placeholder_row::PlaceholderRowExec;

use super::snapshot_source::SnapshotSource;
use super::{PlanRef, UncachedMemorySource, nodes};

pub(crate) fn get_file_scan_config(node: &PlanRef) -> Option<&FileScanConfig> {
    node.downcast_ref::<DataSourceExec>()?
        .data_source()
        .downcast_ref()
}

/// Whether `node` scans files or batches in memory, which execution does not consume.
pub(crate) fn is_stored_scan(node: &PlanRef) -> bool {
    #[cfg(feature = "distributed")]
    if node.is::<super::ReceivedExec>() {
        return true;
    }
    node.downcast_ref::<DataSourceExec>().is_some_and(|scan| {
        let source = scan.data_source();
        source.is::<FileScanConfig>()
            || source.is::<MemorySourceConfig>()
            || source.is::<SnapshotSource>()
            || source.is::<UncachedMemorySource>()
    })
}

/// Whether executing a reset copy of `plan` produces the same rows again. A dynamic filter that the
/// first execution has narrowed would drop some.
pub(crate) fn is_replayable(plan: &PlanRef) -> bool {
    let is_replayable_leaf = |leaf: &PlanRef| {
        is_stored_scan(leaf)
            || leaf.is::<LazyMemoryExec>()
            || leaf.is::<EmptyExec>()
            || leaf.is::<PlaceholderRowExec>()
    };
    !plan.boundedness().is_unbounded()
        && nodes(plan).all(|node| {
            node.dynamic_expressions_produced().is_empty()
                && (!node.children().is_empty() || is_replayable_leaf(node))
        })
}

pub(crate) fn is_parquet_scan(node: &PlanRef) -> bool {
    get_file_scan_config(node).is_some_and(|scan| scan.file_source.is::<ParquetSource>())
}

/// Returns `None` unless `node` scans unencrypted Parquet files.
pub(crate) fn get_parquet_scan(node: &PlanRef) -> Option<(&FileScanConfig, &ParquetSource)> {
    let (config, source) = node
        .downcast_ref::<DataSourceExec>()?
        .downcast_to_file_source::<ParquetSource>()?;
    let crypto = &source.table_parquet_options().crypto;
    (crypto.file_decryption.is_none() && crypto.factory_id.is_none()).then_some((config, source))
}

/// Returns a copy of `source` with no projection and no predicate.
pub(crate) fn create_unprojected_source(source: &ParquetSource) -> ParquetSource {
    let base_source = ParquetSource::new(source.table_schema().clone())
        .with_table_parquet_options(source.table_parquet_options().clone());
    let source_with_hint = source
        .table_parquet_options()
        .global
        .metadata_size_hint
        .into_iter()
        .fold(base_source, ParquetSource::with_metadata_size_hint);
    source
        .parquet_file_reader_factory()
        .cloned()
        .into_iter()
        .fold(
            source_with_hint,
            ParquetSource::with_parquet_file_reader_factory,
        )
}

/// Returns a copy of the Parquet scan `node` that reads only `column_indices` of its table, or
/// `None` for any other node.
pub(crate) fn project_parquet_scan(
    node: &PlanRef,
    column_indices: &[usize],
) -> Result<Option<PlanRef>> {
    let Some((config, source)) = get_parquet_scan(node) else {
        return Ok(None);
    };
    let base_source = source.filter().into_iter().fold(
        create_unprojected_source(source),
        |base_source, predicate| base_source.with_predicate(predicate),
    );
    let builder = FileScanConfigBuilder::from(config.clone()).with_source(Arc::new(base_source));
    Ok(Some(DataSourceExec::from_data_source(
        builder
            .with_projection_indices(Some(column_indices.into()))?
            .build(),
    )))
}

/// Returns the projection of a file scan, if it has an expression other than a column.
pub(crate) fn get_computed_projection(node: &PlanRef) -> Option<&ProjectionExprs> {
    get_file_scan_config(node)?
        .file_source
        .projection()
        .filter(|projection| projection.iter().any(|output| !output.expr.is::<Column>()))
}

pub(crate) fn has_computed_projection(node: &PlanRef) -> bool {
    get_computed_projection(node).is_some()
}
