//! Serializes a DFA in the layout that `cuda/regex.cuh` documents.

use bytemuck::{Pod, Zeroable};

use super::classes::{ASCII_END, CharClasses};
use super::dfa::{ACCEPT, Dfa, REJECT, StateId};
use super::trie;
use crate::types::assert_layout;

/// The shared memory sizes in bytes for which kernels are compiled.
const SHARED_MEMORY_SIZES: [usize; 2] = [8 << 10, 32 << 10];
const SECTION_ALIGNMENT: usize = 16;

/// Mirrors `RegexHeader` in `cuda/regex.cuh`.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
struct RegexHeader {
    start_state: u32,
    trie_offset: u32,
    direct_offset: u32,
    direct_stride: u32,
    direct_byte_count: u32,
    columns_offset: u32,
    class_rows_offset: u32,
    class_rows_stride: u32,
}

assert_layout!(RegexHeader, size = 32, {
    start_state: 0, trie_offset: 4, direct_offset: 8, direct_stride: 12, direct_byte_count: 16,
    columns_offset: 20, class_rows_offset: 24, class_rows_stride: 28,
});

pub(super) struct DfaTable {
    pub(super) bytes: Vec<u8>,
    pub(super) shared_byte_count: Option<usize>,
}

impl DfaTable {
    pub(super) fn new(dfa: &Dfa, classes: &CharClasses) -> DfaTable {
        let mut table = DfaTable {
            bytes: vec![0; size_of::<RegexHeader>()],
            shared_byte_count: None,
        };
        let columns = build_code_columns(classes);
        let mut header = RegexHeader {
            start_state: dfa.start_state,
            columns_offset: table.append_section(&columns),
            class_rows_stride: dfa.class_count as u32 + 2,
            ..RegexHeader::default()
        };
        let class_rows = build_class_rows(dfa);
        header.class_rows_offset = table.append_section(&class_rows);
        if classes.count_non_ascii_classes() > 1 {
            header.trie_offset = table.append_section(trie::build_trie(classes).as_flattened());
        }

        // The stride is an odd number of words, so that one column of different rows maps to
        // different shared memory banks.
        let stride = ((columns.len() + 1).div_ceil(4) | 1) * 4;
        let direct_byte_count = (dfa.state_count() * stride).next_multiple_of(SECTION_ALIGNMENT);
        // A code must fit in a byte. A state always does, because fewer than 256 rows fit.
        if columns.len() <= 256 {
            table.shared_byte_count = SHARED_MEMORY_SIZES
                .into_iter()
                .find(|&size| direct_byte_count <= size);
        }
        if table.shared_byte_count.is_some() {
            let rows = class_rows.chunks(header.class_rows_stride as usize);
            let direct_rows = rows.flat_map(|row| build_direct_row(row, &columns, stride));
            header.direct_offset = table.append_section(&direct_rows.collect::<Vec<u8>>());
            header.direct_stride = stride as u32;
            header.direct_byte_count = direct_byte_count as u32;
        }
        table.bytes[..size_of::<RegexHeader>()].copy_from_slice(bytemuck::bytes_of(&header));
        table
    }

    /// Appends an aligned section and returns its byte offset.
    fn append_section<T: Pod>(&mut self, section: &[T]) -> u32 {
        let offset = self.bytes.len();
        self.bytes.extend_from_slice(bytemuck::cast_slice(section));
        let padded_length = self.bytes.len().next_multiple_of(SECTION_ALIGNMENT);
        self.bytes.resize(padded_length, 0);
        offset as u32
    }
}

/// Returns the column of each code: ASCII, then the no-op code, then the non-ASCII classes.
fn build_code_columns(classes: &CharClasses) -> Vec<u16> {
    let ascii_columns = (0..ASCII_END).map(|code_point| classes.get_class(code_point));
    let columns = ascii_columns
        .chain([classes.len()])
        .chain(0..classes.count_non_ascii_classes());
    columns.map(|column| column as u16).collect()
}

/// Returns a row for each state: its transitions, the state itself, and the end-of-input result.
fn build_class_rows(dfa: &Dfa) -> Vec<StateId> {
    let mut rows = Vec::with_capacity(dfa.state_count() * (dfa.class_count + 2));
    for (state, &is_accepting) in (0..).zip(&dfa.accepts_at_end) {
        rows.extend_from_slice(dfa.get_row(state));
        rows.extend([state, if is_accepting { ACCEPT } else { REJECT }]);
    }
    rows
}

/// Returns the next state for each code, padded to `stride` with the end-of-input result.
fn build_direct_row(
    class_row: &[StateId],
    columns: &[u16],
    stride: usize,
) -> impl Iterator<Item = u8> {
    let result_column = class_row.len() - 1;
    (0..stride).map(move |code| {
        class_row[columns
            .get(code)
            .map_or(result_column, |&column| column.into())] as u8
    })
}
