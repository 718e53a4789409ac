//! Seeded corruptions of pages.

use std::fs::File;
use std::ops::Range;
use std::path::Path;

use datafusion::parquet::basic::Encoding;
use datafusion::parquet::column::page::Page;
use datafusion::parquet::file::metadata::{PageIndexPolicy, ParquetMetaDataReader};
use rand::Rng;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;

use super::chunk::ColumnChunk;
use super::list_column_chunk_ranges;
use crate::harness::TestResult;

/// Returns the byte range of each page of the file at `path`, header included. A column chunk that
/// has no offset index counts as one page.
pub fn list_page_ranges(path: &Path) -> TestResult<Vec<Range<usize>>> {
    let file = File::open(path)?;
    let file_size = file.metadata()?.len() as usize;
    let reader = ParquetMetaDataReader::new().with_offset_index_policy(PageIndexPolicy::Optional);
    let footer = reader.parse_and_finish(&file)?;
    let indexes = footer.offset_index().into_iter().flatten().flatten();
    let locations = indexes.flat_map(|index| index.page_locations());
    let page_offsets: Vec<_> = locations.map(|page| page.offset as usize).collect();
    let mut ranges = Vec::new();
    for chunk in list_column_chunk_ranges(path)? {
        let mut boundaries = vec![chunk.start];
        boundaries.extend(page_offsets.iter().filter(|offset| chunk.contains(offset)));
        boundaries.push(chunk.end);
        ranges.extend(boundaries.windows(2).map(|pair| pair[0]..pair[1]));
    }
    ranges.retain(|range| !range.is_empty() && range.end <= file_size);
    Ok(ranges)
}

/// Returns a copy of `file` with other bytes in one of `page_ranges`.
pub fn corrupt_stored_bytes(
    file: &[u8],
    page_ranges: &[Range<usize>],
    rng: &mut StdRng,
) -> Vec<u8> {
    /// About the size of a page header without statistics.
    const HEADER_BYTES: usize = 24;
    let mut file = file.to_vec();
    let range = page_ranges[rng.random_range(0..page_ranges.len())].clone();
    corrupt_bytes(&mut file[range], HEADER_BYTES, rng);
    file
}

/// Returns a copy of `chunk` with one corrupt page, whose header still has the correct sizes.
pub fn corrupt_decompressed_page(chunk: &ColumnChunk, rng: &mut StdRng) -> ColumnChunk {
    let mut chunk = chunk.clone();
    let index = rng.random_range(0..chunk.pages.len());
    match rng.random_range(0..20) {
        0 if chunk.pages.len() > 1 => drop(chunk.pages.remove(index)),
        1 => chunk.pages.insert(index, chunk.pages[index].clone()),
        2..6 => corrupt_header_field(&mut chunk.pages[index], rng),
        _ => corrupt_page_body(&mut chunk.pages[index], rng),
    }
    for page in &mut chunk.pages {
        if let Page::DataPageV2 { is_compressed, .. } = page {
            *is_compressed = false;
        }
    }
    chunk
}

fn corrupt_header_field(page: &mut Page, rng: &mut StdRng) {
    const ENCODINGS: [Encoding; 5] = [
        Encoding::PLAIN,
        Encoding::PLAIN_DICTIONARY,
        Encoding::RLE,
        Encoding::DELTA_BINARY_PACKED,
        Encoding::RLE_DICTIONARY,
    ];
    let (mut counts, encoding) = match page {
        Page::DictionaryPage {
            num_values,
            encoding,
            ..
        }
        | Page::DataPage {
            num_values,
            encoding,
            ..
        } => (vec![num_values], encoding),
        Page::DataPageV2 {
            num_values,
            encoding,
            num_nulls,
            num_rows,
            def_levels_byte_len,
            rep_levels_byte_len,
            ..
        } => (
            vec![
                num_values,
                num_nulls,
                num_rows,
                def_levels_byte_len,
                rep_levels_byte_len,
            ],
            encoding,
        ),
    };
    let index = rng.random_range(0..=counts.len());
    match counts.get_mut(index) {
        Some(count) if rng.random_ratio(1, 5) => **count = 0,
        Some(count) => **count = count.saturating_add_signed([-1, 1, 8][rng.random_range(0..3)]),
        None => *encoding = ENCODINGS[rng.random_range(0..ENCODINGS.len())],
    }
}

fn corrupt_page_body(page: &mut Page, rng: &mut StdRng) {
    /// The levels of a small page, and the lengths, widths and run headers after them.
    const PREFIX_BYTES: usize = 16;
    let (Page::DictionaryPage { buf, .. }
    | Page::DataPage { buf, .. }
    | Page::DataPageV2 { buf, .. }) = page;
    let mut body = buf.to_vec();
    match rng.random_range(0..8) {
        0 => body.truncate(rng.random_range(0..=body.len())),
        1 => body.truncate(body.len().saturating_sub(rng.random_range(1..=4))),
        2..8 if !body.is_empty() && rng.random_ratio(5, 6) => {
            corrupt_bytes(&mut body, PREFIX_BYTES, rng)
        }
        _ => body.extend((0..rng.random_range(1..=3)).map(|_| rng.random::<u8>())),
    }
    *buf = body.into();
}

/// Makes one to three changes to `bytes`, half of them within the first `prefix_bytes`.
fn corrupt_bytes(bytes: &mut [u8], prefix_bytes: usize, rng: &mut StdRng) {
    for _ in 0..*[1, 1, 1, 2, 3].choose(rng).unwrap_or(&1) {
        let range = match rng.random_range(0..6) {
            0..3 => 0..prefix_bytes.min(bytes.len()),
            3 => bytes.len().saturating_sub(4)..bytes.len(),
            _ => 0..bytes.len(),
        };
        let suffix = &mut bytes[rng.random_range(range)..];
        match rng.random_range(0..12) {
            0..4 => suffix[0] ^= 1 << rng.random_range(0..8),
            // A step of two changes a zigzag-encoded number by one.
            4..7 => {
                suffix[0] = suffix[0].wrapping_add_signed([-2, -1, 1, 2][rng.random_range(0..4)])
            }
            7 => suffix[0] = rng.random(),
            8 => suffix[0] = [0, 0x7f, 0x80, 0xff][rng.random_range(0..4)],
            9 => suffix.fill([0, 0xff][rng.random_range(0..2)]),
            10 => suffix.rotate_left(1),
            _ => suffix.rotate_right(1),
        }
    }
}
