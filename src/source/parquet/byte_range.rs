//! The byte ranges of a file that a scan reads. A worker's scan may cover only some of each file.

use std::collections::HashMap;
use std::ops::Range;

use datafusion::datasource::listing::PartitionedFile;
use datafusion::datasource::physical_plan::{FileGroup, FileScanConfig};
use datafusion::parquet::file::metadata::RowGroupMetaData;

/// Sorted, disjoint byte ranges; `None` for the whole file, regardless of its size.
#[derive(Debug, Clone)]
pub(super) struct FileByteRanges(Option<Vec<Range<u64>>>);

impl FileByteRanges {
    /// Returns `None` if `ranges` overlap.
    fn try_from_ranges(mut ranges: Vec<Range<u64>>, file_size: u64) -> Option<Self> {
        ranges.sort_by_key(|range| range.start);
        if !ranges.is_sorted_by(|previous, next| previous.end <= next.start) {
            return None;
        }
        let byte_count: u64 = ranges.iter().map(|range| range.end - range.start).sum();
        Some(Self((byte_count != file_size).then_some(ranges)))
    }

    pub fn is_whole_file(&self) -> bool {
        self.0.is_none()
    }

    /// As in DataFusion's reader, a row group belongs to the range in which its first page starts.
    pub fn contains_row_group(&self, row_group: &RowGroupMetaData) -> bool {
        let (Some(ranges), Some(column)) = (&self.0, row_group.columns().first()) else {
            return self.is_whole_file();
        };
        let start = (column.dictionary_page_offset()).unwrap_or(column.data_page_offset());
        ranges.iter().any(|range| range.contains(&(start as u64)))
    }
}

/// Returns each distinct file of `config` with its byte ranges, or `None` if the scan selects rows
/// by other means.
pub(super) fn collect_file_byte_ranges(
    config: &FileScanConfig,
) -> Option<Vec<(PartitionedFile, FileByteRanges)>> {
    let (mut files, mut ranges) = (Vec::new(), HashMap::new());
    for file in config.file_groups.iter().flat_map(FileGroup::iter) {
        if !file.extensions.is_empty() || file.arrow_schema.is_some() {
            return None;
        }
        let (start, end) = file.range();
        let file_ranges = ranges.entry(file.path()).or_insert_with(|| {
            files.push(file);
            Vec::new()
        });
        file_ranges.push(start..end);
    }
    let attach_byte_ranges = |file: &PartitionedFile| {
        let byte_ranges =
            FileByteRanges::try_from_ranges(ranges[file.path()].clone(), file.object_meta.size)?;
        let range = None;
        Some((
            PartitionedFile {
                range,
                ..file.clone()
            },
            byte_ranges,
        ))
    };
    files.into_iter().map(attach_byte_ranges).collect()
}
