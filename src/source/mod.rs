//! Supplies a GPU subplan's input to the device: from resident columns if possible, else as a
//! stream.

mod batch_upload;
mod cached;
mod mapped_memory;
mod memory_table;
mod parquet;
mod pass_through;
mod replay;
mod scan_context;
mod scan_state;
mod snapshot_table;
mod source_dictionaries;
mod stream_source;
mod table_registry;
mod waiter;

use std::hash::{Hash, Hasher};

use datafusion::arrow::array::RecordBatch;
use datafusion::physical_plan::{StatisticsArgs, StatisticsContext};

pub(crate) use pass_through::PassThroughColumns;
pub(crate) use scan_context::ScanContext;
pub(crate) use scan_state::SourceScan;
pub(crate) use snapshot_table::rewrite_with_snapshots;
pub(crate) use source_dictionaries::{SourceDictionary, get_narrow_key_capacity};
pub(crate) use stream_source::ReplayPolicy;
pub(crate) use table_registry::register_file_tables;
pub(crate) use waiter::Waiter;

use crate::plan_util::PlanRef;
use crate::plan_util::get_file_scan_config;
use memory_table::MemoryScan;

/// The row count assumed for an input that has no estimate.
const DEFAULT_ROW_COUNT: usize = 1 << 24;

/// Estimates the number of rows that `node` produces.
pub(crate) fn estimate_row_count(node: &PlanRef) -> usize {
    if let Some(memory_scan) = MemoryScan::try_from_plan(node) {
        return memory_scan.count_rows();
    }
    let statistics = StatisticsContext::new()
        .compute(&**node, &StatisticsArgs::new())
        .ok();
    statistics
        .and_then(|statistics| statistics.num_rows.get_value().copied())
        .unwrap_or_else(|| match get_file_scan_config(node) {
            Some(scan) => scan
                .file_groups
                .iter()
                .flat_map(|group| group.iter())
                .map(|file| file.effective_size() as usize / 100)
                .sum(),
            None if node.children().is_empty() => DEFAULT_ROW_COUNT,
            None => node
                .children()
                .into_iter()
                .map(estimate_row_count)
                .max()
                .unwrap_or(0),
        })
}

/// Hashes the identity of the data that `node` scans, as far as the plan describes it.
pub(crate) fn hash_source_identity(node: &PlanRef, hasher: &mut impl Hasher) {
    if let Some(memory_scan) = MemoryScan::try_from_plan(node) {
        (0..node.schema().fields().len())
            .for_each(|column| memory_scan.compute_column_key(column).hash(hasher));
    } else if let Some(scan) = get_file_scan_config(node) {
        for file in scan
            .file_groups
            .iter()
            .flat_map(|group| group.iter())
            .map(|file| &file.object_meta)
        {
            (&file.location, file.size, file.last_modified).hash(hasher);
        }
    }
}

/// Splits `batch` into slices of at most `max_row_count` rows.
pub(crate) fn split_batch(
    batch: RecordBatch,
    max_row_count: usize,
) -> impl Iterator<Item = RecordBatch> {
    (0..batch.num_rows())
        .step_by(max_row_count.max(1))
        .map(move |start| batch.slice(start, max_row_count.max(1).min(batch.num_rows() - start)))
}
