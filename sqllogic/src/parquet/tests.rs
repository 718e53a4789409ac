//! One valid and one corrupt column chunk for each check that the parquet crate makes.

use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, Field, Schema};
use datafusion::parquet::basic::Compression;
use datafusion::parquet::basic::Encoding::{self, DELTA_BINARY_PACKED, PLAIN, RLE, RLE_DICTIONARY};
use datafusion::parquet::column::page::Page;

use super::chunk::ColumnChunk;
use super::oracle::{DEVICE_DECODED, REJECTED, compare_corrupt_files};
use crate::harness::{TestReport, TestResult, ensure};

/// Each data page has eight rows. These are its definition levels, as one run.
const ALL_VALID: &[u8] = &[16, 1];
const ALL_NULL: &[u8] = &[16, 0];

/// The header of a DELTA_BINARY_PACKED page up to its value count: blocks of 128 values, in four
/// miniblocks.
const DELTA_HEADER: &[u8] = &[0x80, 1, 4];
/// The zigzag encoding of 2^31.
const ABOVE_I32_MAX: &[u8] = &[0x80, 0x80, 0x80, 0x80, 0x10];

fn create_v1_page(encoding: Encoding, levels: &[u8], values: &[u8]) -> Page {
    Page::DataPage {
        buf: [&(levels.len() as u32).to_le_bytes(), levels, values]
            .concat()
            .into(),
        num_values: 8,
        encoding,
        def_level_encoding: RLE,
        rep_level_encoding: RLE,
        statistics: None,
    }
}

fn create_v2_page(encoding: Encoding, null_count: u32, levels: &[u8], values: &[u8]) -> Page {
    Page::DataPageV2 {
        buf: [levels, values].concat().into(),
        num_values: 8,
        encoding,
        num_nulls: null_count,
        num_rows: 8,
        def_levels_byte_len: levels.len() as u32,
        rep_levels_byte_len: 0,
        is_compressed: false,
        statistics: None,
    }
}

/// Zeros are a valid number and a valid empty string. Each entry is 4 bytes.
fn create_dictionary_page(entry_count: u32) -> Page {
    Page::DictionaryPage {
        buf: vec![0; 4 * entry_count as usize].into(),
        num_values: entry_count,
        encoding: PLAIN,
        is_sorted: false,
    }
}

fn create_chunk<const N: usize>(data_type: &DataType, pages: [Page; N]) -> ColumnChunk {
    ColumnChunk {
        schema: Arc::new(Schema::new(vec![Field::new("v", data_type.clone(), true)])),
        row_count: 8,
        pages: pages.into(),
    }
}

/// Requires that the device decodes `valid_file`, and that each of `corrupt_files` gives the
/// baseline's error.
async fn check_files(valid_file: Vec<u8>, corrupt_files: Vec<Vec<u8>>) -> TestResult {
    let device = std::env::var("DATAFUSION_CUDA_TEST_DEVICE").unwrap_or("emulator".into());
    for (files, decode_path) in [
        (vec![valid_file], DEVICE_DECODED),
        (corrupt_files, REJECTED),
    ] {
        let (test_report, expected_count) = (TestReport::default(), files.len());
        let files = files.into_iter().enumerate();
        let files = files.map(|(index, bytes)| Ok((format!("case-{index}"), bytes)));
        compare_corrupt_files(files, &device, &test_report).await?;
        let actual_count = test_report.get_counter(&format!("mutants {decode_path}"));
        ensure!(
            actual_count == expected_count,
            "{actual_count} of {expected_count} files were {decode_path}"
        );
    }
    Ok(())
}

async fn check_chunks<const N: usize>(
    valid_chunk: ColumnChunk,
    corrupt_chunks: [ColumnChunk; N],
) -> TestResult {
    let corrupt_files = corrupt_chunks.iter().map(ColumnChunk::encode_file);
    check_files(
        valid_chunk.encode_file()?,
        corrupt_files.collect::<TestResult<_>>()?,
    )
    .await
}

/// Checks `chunk`, and a copy of it for each pair of `replacements`, in which the first occurrence
/// of the first bytes is replaced with the second.
async fn check_replacements(chunk: ColumnChunk, replacements: &[(&[u8], &[u8])]) -> TestResult {
    let (valid_bytes, mut corrupt_files) = (chunk.encode_pages()?, Vec::new());
    for (old, new) in replacements {
        let start = valid_bytes
            .windows(old.len())
            .position(|window| window == *old);
        let start = start.ok_or_else(|| format!("{old:x?} is not in {valid_bytes:x?}"))?;
        let bytes = [
            &valid_bytes[..start],
            new,
            &valid_bytes[start + old.len()..],
        ]
        .concat();
        corrupt_files.push(chunk.encode_file_from(bytes, Compression::UNCOMPRESSED)?);
    }
    check_files(chunk.encode_file()?, corrupt_files).await
}

#[tokio::test]
async fn v2_null_count_bounds_the_value_count() -> TestResult {
    let cases: [(_, _, &[u8]); 4] = [
        (DataType::Boolean, RLE, &[2, 0, 0, 0, 16, 1]),
        (DataType::Boolean, PLAIN, &[0x5a]),
        (DataType::Int32, PLAIN, &[0; 32]),
        (DataType::Utf8, PLAIN, &[0; 32]),
    ];
    for (data_type, encoding, values) in cases {
        for codec in [Compression::UNCOMPRESSED, Compression::LZ4_RAW] {
            let encode_file = |null_count| {
                let page = create_v2_page(encoding, null_count, ALL_VALID, values);
                let chunk = create_chunk(&data_type, [page]);
                chunk.encode_file_from(chunk.encode_pages()?, codec)
            };
            check_files(encode_file(0)?, vec![encode_file(1)?, encode_file(9)?]).await?;
        }
    }
    Ok(())
}

#[tokio::test]
async fn a_page_of_nulls_needs_the_header_of_its_encoding() -> TestResult {
    let create_booleans =
        |values| create_chunk(&DataType::Boolean, [create_v1_page(RLE, ALL_NULL, values)]);
    let truncated_run: &[u8] = &[1, 0, 0, 0, 16];
    check_chunks(
        create_booleans(&[0; 4]),
        [&[], truncated_run].map(create_booleans),
    )
    .await?;

    let create_deltas = |values: &[u8]| {
        create_chunk(
            &DataType::Int32,
            [create_v1_page(DELTA_BINARY_PACKED, ALL_NULL, values)],
        )
    };
    check_chunks(
        create_deltas(&[DELTA_HEADER, &[0, 0]].concat()),
        [create_deltas(&[])],
    )
    .await?;

    for data_type in [DataType::Int32, DataType::Utf8] {
        let create_indices = |values: &[u8]| {
            let page = create_v1_page(RLE_DICTIONARY, ALL_NULL, values);
            create_chunk(&data_type, [create_dictionary_page(1), page])
        };
        check_chunks(
            create_indices(&[1]),
            [create_indices(&[]), create_indices(&[1, 16])],
        )
        .await?;
    }
    Ok(())
}

#[tokio::test]
async fn dictionary_indices_are_checked_to_the_end_of_the_page() -> TestResult {
    let create_indices = |values: &[u8]| {
        let page = create_v1_page(RLE_DICTIONARY, ALL_VALID, values);
        create_chunk(&DataType::Utf8, [create_dictionary_page(2), page])
    };
    let corrupt_chunks = [
        // The header of a repeated run without its value.
        create_indices(&[1, 16, 1, 16]),
        // The same, in the incomplete value at the end of a truncated bit-packed run.
        create_indices(&[&[16, 5][..], &[0; 16], &[16]].concat()),
        // 2^29 groups, whose value count wraps to zero.
        create_indices(&[1, 0x81, 0x80, 0x80, 0x80, 0x04, 0]),
    ];
    check_chunks(create_indices(&[1, 16, 1, 0, 0]), corrupt_chunks).await
}

#[tokio::test]
async fn a_dictionary_must_fit_its_key_type() -> TestResult {
    let data_type = DataType::Dictionary(Box::new(DataType::Int8), Box::new(DataType::Utf8));
    let create_indices = |entry_count, bit_width: u8| {
        let values = [&[bit_width, 3], &vec![0; bit_width.into()][..]].concat();
        let page = create_v1_page(RLE_DICTIONARY, ALL_VALID, &values);
        create_chunk(&data_type, [create_dictionary_page(entry_count), page])
    };
    check_chunks(
        create_indices(127, 8),
        [create_indices(128, 8), create_indices(127, 9)],
    )
    .await
}

#[tokio::test]
async fn deltas_must_fit_the_physical_type() -> TestResult {
    let create_deltas = |value_count: &[u8], first_value: &[u8], min_delta: &[u8], bit_width| {
        let values = [
            DELTA_HEADER,
            value_count,
            first_value,
            min_delta,
            &[bit_width, 0, 0, 0],
            &[0; 132],
        ];
        create_chunk(
            &DataType::Int32,
            [create_v1_page(
                DELTA_BINARY_PACKED,
                ALL_VALID,
                &values.concat(),
            )],
        )
    };
    let corrupt_chunks = [
        create_deltas(&[8], ABOVE_I32_MAX, &[2], 32),
        create_deltas(&[8], &[2], ABOVE_I32_MAX, 32),
        create_deltas(&[8], &[2], &[2], 33),
        create_deltas(&[&[0x80; 9][..], &[1]].concat(), &[2], &[2], 32),
    ];
    check_chunks(create_deltas(&[8], &[2], &[2], 32), corrupt_chunks).await
}

#[tokio::test]
async fn an_empty_data_page_is_checked() -> TestResult {
    let page = create_v1_page(PLAIN, ALL_VALID, &[0; 32]);
    let page_without_levels = Page::DataPage {
        buf: Vec::new().into(),
        num_values: 0,
        encoding: PLAIN,
        def_level_encoding: RLE,
        rep_level_encoding: RLE,
        statistics: None,
    };
    let corrupt_chunk = create_chunk(&DataType::Int32, [page_without_levels, page.clone()]);
    check_chunks(create_chunk(&DataType::Int32, [page]), [corrupt_chunk]).await
}

#[tokio::test]
async fn strings_must_be_utf8() -> TestResult {
    let create_strings = |string: [u8; 3]| {
        let values = [&[3, 0, 0, 0][..], &string, &[0; 28]].concat();
        create_chunk(&DataType::Utf8, [create_v1_page(PLAIN, ALL_VALID, &values)])
    };
    // Truncated, overlong, a surrogate, and a lone continuation byte.
    let invalid_strings = [
        [b'a', 0xe2, 0x82],
        [0xe0, 0x80, 0x80],
        [0xed, 0xa0, 0x80],
        [0x80, b'a', b'a'],
    ];
    check_chunks(
        create_strings([0xe2, 0x82, 0xac]),
        invalid_strings.map(create_strings),
    )
    .await
}

#[tokio::test]
async fn every_field_of_a_header_is_checked() -> TestResult {
    let v1_chunk = create_chunk(
        &DataType::Int32,
        [create_v1_page(PLAIN, ALL_VALID, &[0; 32])],
    );
    let last_v1_fields: &[u8] = &[0x15, 6, 0x15, 6, 0, 0];
    let v1_replacements: [(_, &[u8]); 4] = [
        // repetition_level_encoding is missing, is unknown, and is followed by a dictionary header
        // that has no fields.
        (last_v1_fields, &[0x15, 6, 0, 0]),
        (last_v1_fields, &[0x15, 6, 0x15, 2, 0, 0]),
        (last_v1_fields, &[0x15, 6, 0x15, 6, 0, 0x2c, 0, 0]),
        // repetition_level_encoding has the wire type of a boolean.
        (last_v1_fields, &[0x15, 6, 0x11, 0, 0]),
    ];
    check_replacements(v1_chunk, &v1_replacements).await?;

    let v2_chunk = create_chunk(
        &DataType::Int32,
        [create_v2_page(PLAIN, 0, ALL_VALID, &[0; 32])],
    );
    let v2_counts: &[u8] = &[0x15, 16, 0x15, 0, 0x15, 16];
    let v2_replacements: [(&[u8], &[u8]); 4] = [
        // num_nulls is negative, and num_rows is negative.
        (v2_counts, &[0x15, 16, 0x15, 1, 0x15, 16]),
        (v2_counts, &[0x15, 16, 0x15, 0, 0x15, 1]),
        // is_compressed has the wire type of an integer.
        (&[0x12, 0, 0], &[0x15, 0, 0, 0]),
        // uncompressed_page_size is less than the size of the levels.
        (&[0x15, 6, 0x15, 68], &[0x15, 6, 0x15, 2]),
    ];
    check_replacements(v2_chunk, &v2_replacements).await
}

#[tokio::test]
async fn snappy_streams_are_checked() -> TestResult {
    let mut chunk = create_chunk(&DataType::Boolean, []);
    chunk.row_count = 16;
    chunk.schema = Arc::new(Schema::new(vec![Field::new("v", DataType::Boolean, false)]));
    // A PLAIN page of 16 booleans, which decompresses to two bytes.
    let encode_file = |stream: &[u8]| {
        let sizes = [0x15, 0, 0x15, 4, 0x15, 2 * stream.len() as u8];
        let v1_header = [0x2c, 0x15, 32, 0x15, 0, 0x15, 6, 0x15, 6, 0, 0];
        chunk.encode_file_from(
            [&sizes, &v1_header[..], stream].concat(),
            Compression::SNAPPY,
        )
    };
    let corrupt_files = vec![
        // The uncompressed length has six bytes.
        encode_file(&[0x82, 0x80, 0x80, 0x80, 0x80, 0, 4, 1, 2])?,
        // The second literal is truncated.
        encode_file(&[2, 0, 1, 0])?,
    ];
    check_files(encode_file(&[2, 0, 1, 0, 2])?, corrupt_files).await
}
