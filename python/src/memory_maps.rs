//! Detects tables in memory-mapped files, which may be too large to copy.

use std::fs;
use std::ops::Range;

use datafusion::arrow::array::RecordBatch;

use crate::array_copy::for_each_buffer;

/// Parses a line of `/proc/self/maps`. `None` for private anonymous memory, whose inode is 0.
fn parse_file_mapping(line: &str) -> Option<Range<usize>> {
    let mut fields = line.split_ascii_whitespace();
    let (start, end) = fields.next()?.split_once('-')?;
    fields.nth(3).filter(|inode| *inode != "0")?;
    Some(usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?)
}

/// Whether a buffer of `batches` is in a memory-mapped file or in shared memory. False if `/proc`
/// cannot be read.
pub fn is_memory_mapped<'a>(batches: impl Iterator<Item = &'a RecordBatch>) -> bool {
    let maps = fs::read("/proc/self/maps").unwrap_or_default();
    let maps = String::from_utf8_lossy(&maps);
    // The kernel lists the mappings in ascending address order.
    let mappings: Vec<_> = maps.lines().filter_map(parse_file_mapping).collect();
    let mut is_mapped = false;
    // The offsets of an empty array may be a constant in a shared library.
    let columns = batches.flat_map(RecordBatch::columns);
    for column in columns.filter(|column| !column.is_empty()) {
        for_each_buffer(&column.to_data(), &mut |buffer| {
            let address = buffer.as_ptr().addr();
            let index = mappings.partition_point(|mapping| mapping.end <= address);
            is_mapped |= !buffer.is_empty()
                && (mappings.get(index)).is_some_and(|mapping| mapping.contains(&address));
        });
    }
    is_mapped
}
