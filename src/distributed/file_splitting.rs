//! Assigns the files of a scan to tasks, where splitting by byte ranges would change the rows.

use std::sync::Arc;

use datafusion::common::plan_err;
use datafusion::datasource::physical_plan::{FileGroup, FileScanConfig, ParquetSource};
use datafusion::datasource::source::DataSourceExec;
use datafusion::error::Result;
use datafusion_distributed::{
    DesiredTaskCountEvent, DesiredTaskCountEventResponse, DistributedLeafExec,
    ScaleUpLeafNodeEvent, ScaleUpLeafNodeEventResponse,
};

use crate::plan_util;
use crate::plan_util::PlanRef;

enum SplitMode {
    /// At any byte offset, as `datafusion-distributed` does.
    ByteRanges,
    /// Each file is assigned to one task.
    WholeFiles,
    /// The plan relies on which partition each row is in, as with `preserve_file_partitions`.
    SingleTask,
}

/// A text file is split only if DataFusion has split it already. A value can hold a line break
/// whether or not `newlines_in_values` is set, and DataFusion reads a small file in one pass.
fn get_split_mode(config: &FileScanConfig) -> SplitMode {
    let mut files = config.file_groups.iter().flat_map(FileGroup::iter);
    let source = &config.file_source;
    // `datafusion-distributed` splits sorted files only if each partition has one.
    let is_sorted_sequence = !config.output_ordering.is_empty()
        && config.file_groups.iter().any(|group| group.len() > 1);
    if config.output_partitioning.is_some() {
        SplitMode::SingleTask
    } else if source.supports_repartitioning()
        && !is_sorted_sequence
        && (source.is::<ParquetSource>() || files.any(|file| file.range.is_some()))
    {
        SplitMode::ByteRanges
    } else {
        SplitMode::WholeFiles
    }
}

/// Keeps a scan in one task if it cannot be split, or has only one file that cannot be.
pub(super) fn limit_scan_tasks(
    event: DesiredTaskCountEvent,
) -> Option<Result<DesiredTaskCountEventResponse>> {
    let config = plan_util::get_file_scan_config(event.plan)?;
    let file_count: usize = config.file_groups.iter().map(FileGroup::len).sum();
    match get_split_mode(config) {
        SplitMode::SingleTask => Some(Ok(DesiredTaskCountEventResponse::maximum(1))),
        // Not a maximum: a larger scan in the same stage may still use every worker.
        SplitMode::WholeFiles if file_count <= 1 => {
            Some(Ok(DesiredTaskCountEventResponse::desired(1)))
        }
        SplitMode::WholeFiles | SplitMode::ByteRanges => None,
    }
}

/// Takes precedence over the default handler, which regroups and splits files even for one task.
pub(super) fn split_scan(
    event: ScaleUpLeafNodeEvent,
) -> Option<Result<ScaleUpLeafNodeEventResponse>> {
    let config = plan_util::get_file_scan_config(event.plan)?;
    let plan = match get_split_mode(config) {
        SplitMode::ByteRanges => return None,
        SplitMode::SingleTask if event.task_count == 1 => Ok(event.plan.clone()),
        SplitMode::SingleTask => plan_err!(
            "a scan with declared partitioning cannot be split into {} tasks",
            event.task_count
        ),
        SplitMode::WholeFiles => {
            let variants = (0..event.task_count)
                .map(|task_index| select_files(config, task_index, event.task_count));
            DistributedLeafExec::try_new(event.plan.clone(), variants)
                .map(|leaf| Arc::new(leaf) as PlanRef)
        }
    };
    Some(plan.map(ScaleUpLeafNodeEventResponse::new))
}

/// A scan of every `task_count`-th file of `config`. Files keep their partition and their order.
fn select_files(config: &FileScanConfig, task_index: usize, task_count: usize) -> PlanRef {
    let mut task_indexes = (0..task_count).cycle();
    let mut selection = config.clone();
    for group in &mut selection.file_groups {
        let files = group
            .iter()
            .filter(|_| task_indexes.next() == Some(task_index));
        *group = files.cloned().collect();
    }
    DataSourceExec::from_data_source(selection)
}
