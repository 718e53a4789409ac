//! Detects arrays in memory-mapped files and shared memory, which another process can modify
//! while the array stays the same.

use std::fs;
use std::ops::Range;

use datafusion::arrow::array::ArrayData;
use datafusion::arrow::buffer::Buffer;

/// The address ranges of this process that are backed by a file or shared, in ascending order.
pub(super) struct FileMappings(Vec<Range<usize>>);

impl FileMappings {
    /// Empty on a system without `/proc`.
    pub fn read_current() -> Self {
        let maps = fs::read("/proc/self/maps").unwrap_or_default();
        let maps = String::from_utf8_lossy(&maps);
        Self(maps.lines().filter_map(parse_file_mapping).collect())
    }

    pub fn contains_array(&self, array: &ArrayData) -> bool {
        let validity = array.nulls().map(|nulls| nulls.buffer());
        (array.buffers().iter().chain(validity)).any(|buffer| self.contains_buffer(buffer))
            || (array.child_data().iter()).any(|child| self.contains_array(child))
    }

    fn contains_buffer(&self, buffer: &Buffer) -> bool {
        let address = buffer.as_ptr().addr();
        let index = self.0.partition_point(|range| range.end <= address);
        !buffer.is_empty() && (self.0.get(index)).is_some_and(|range| range.contains(&address))
    }
}

/// Parses `start-end permissions offset device inode path`; `None` for private anonymous memory.
fn parse_file_mapping(line: &str) -> Option<Range<usize>> {
    let mut fields = line.split_ascii_whitespace();
    let (start, end) = fields.next()?.split_once('-')?;
    let is_shared = fields.next()?.ends_with('s');
    let has_inode = fields.nth(2)? != "0";
    // An allocator's anonymous huge pages have an inode too.
    let is_file = has_inode && fields.next() != Some("/anon_hugepage");
    let parse_address = |address| usize::from_str_radix(address, 16).ok();
    (is_shared || is_file).then_some(parse_address(start)?..parse_address(end)?)
}
