//! Generates a small single-column file for each layout that the device decodes.

use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use datafusion::arrow::array::{
    ArrayRef, BooleanArray, Decimal128Array, Float64Array, RecordBatch, StringArray, UInt32Array,
};
use datafusion::arrow::compute::{cast, take};
use datafusion::arrow::datatypes::DataType;
use datafusion::parquet::arrow::ArrowWriter;
use datafusion::parquet::basic::{Compression, Encoding};
use datafusion::parquet::file::properties::{WriterProperties, WriterVersion};
use rand::Rng;
use rand::rngs::StdRng;
use rand::seq::SliceRandom;

use crate::harness::TestResult;

/// The parameters of a generated file.
#[derive(Debug, Clone)]
pub struct FileLayout {
    data_type: DataType,
    encoding: Encoding,
    version: WriterVersion,
    codec: Compression,
    /// The seed of the rows, the nullability, the page size and the corruptions.
    pub seed: u64,
}

/// Returns each type with each of its encodings.
fn list_column_formats() -> Vec<(DataType, Encoding)> {
    use DataType::*;
    use Encoding::{DELTA_BINARY_PACKED, PLAIN, RLE, RLE_DICTIONARY};
    let create_dictionary_type = |key_type| Dictionary(Box::new(key_type), Box::new(Utf8));
    let integer_types = vec![Int8, Int32, UInt32, Int64, UInt64, Decimal128(7, 2)];
    let other_types = vec![
        Float32,
        Float64,
        Decimal128(22, 2),
        Decimal128(38, 0),
        Utf8,
        create_dictionary_type(Int8),
        create_dictionary_type(Int32),
    ];
    let groups: [(_, &[_]); 3] = [
        (vec![Boolean], &[PLAIN, RLE]),
        (integer_types, &[PLAIN, RLE_DICTIONARY, DELTA_BINARY_PACKED]),
        (other_types, &[PLAIN, RLE_DICTIONARY]),
    ];
    let mut formats = Vec::new();
    for (data_types, encodings) in groups {
        for data_type in data_types {
            formats.extend(
                encodings
                    .iter()
                    .map(|encoding| (data_type.clone(), *encoding)),
            );
        }
    }
    formats
}

impl FileLayout {
    /// Returns every layout, ordered so that the types and encodings repeat as late as possible.
    pub fn list_all(rng: &mut StdRng) -> Vec<Self> {
        let codecs = [
            Compression::UNCOMPRESSED,
            Compression::SNAPPY,
            Compression::ZSTD(Default::default()),
            Compression::GZIP(Default::default()),
            Compression::BROTLI(Default::default()),
            Compression::LZ4_RAW,
        ];
        let mut storage_formats = [WriterVersion::PARQUET_1_0, WriterVersion::PARQUET_2_0]
            .map(|version| codecs.map(|codec| (version, codec)))
            .concat();
        let mut ranked_layouts = Vec::new();
        for (data_type, encoding) in list_column_formats() {
            storage_formats.shuffle(rng);
            for (rank, (version, codec)) in storage_formats.iter().copied().enumerate() {
                let (data_type, seed) = (data_type.clone(), rng.random());
                ranked_layouts.push((
                    rank,
                    Self {
                        data_type,
                        encoding,
                        version,
                        codec,
                        seed,
                    },
                ));
            }
        }
        ranked_layouts.sort_by_key(|(rank, _)| *rank);
        ranked_layouts
            .into_iter()
            .map(|(_, layout)| layout)
            .collect()
    }

    /// Writes one or two row groups of a few pages each to `path`.
    pub fn write_file(&self, path: &Path, rng: &mut StdRng) -> TestResult {
        let is_nullable = rng.random_ratio(3, 4);
        let page_row_count = [9, 40, 150][rng.random_range(0..3)];
        let row_count = page_row_count * 3 + rng.random_range(1..page_row_count);
        let indices = generate_indices(row_count, page_row_count, is_nullable, rng);
        let values = take(&generate_values(&self.data_type, rng)?, &indices, None)?;
        let column = cast(&values, &self.data_type)?;
        let batch = RecordBatch::try_from_iter_with_nullable([("v", column, is_nullable)])?;

        let mut properties = WriterProperties::builder()
            .set_writer_version(self.version)
            .set_compression(self.codec)
            .set_write_page_header_statistics(rng.random_ratio(1, 4))
            .set_write_batch_size(page_row_count)
            .set_data_page_row_count_limit(page_row_count)
            .set_max_row_group_row_count(Some(page_row_count * rng.random_range(3..=4)));
        properties = match self.encoding {
            Encoding::RLE_DICTIONARY => properties.set_encoding(Encoding::PLAIN),
            encoding => properties
                .set_dictionary_enabled(false)
                .set_encoding(encoding),
        };
        let mut writer = ArrowWriter::try_new(
            File::create(path)?,
            batch.schema(),
            Some(properties.build()),
        )?;
        writer.write(&batch)?;
        writer.close()?;
        Ok(())
    }
}

/// The number of values that the rows of a file are drawn from. `Int8` keys can index them all.
const VALUE_COUNT: u32 = 24;

/// Returns runs of repeated indices, of random indices and of NULLs. Some runs fill a whole page.
fn generate_indices(
    row_count: usize,
    page_row_count: usize,
    is_nullable: bool,
    rng: &mut StdRng,
) -> UInt32Array {
    // Two distinct values, so that the optimizer cannot replace the column with a constant.
    let mut indices = vec![Some(0), Some(1)];
    while indices.len() < row_count {
        let run_length = [3, 12, 2 * page_row_count][rng.random_range(0..3)];
        let (repeated_index, run_type) = (rng.random_range(0..VALUE_COUNT), rng.random_range(0..5));
        indices.extend((0..run_length).map(|_| match run_type {
            0 => Some(repeated_index),
            1 if is_nullable => None,
            2 if is_nullable && rng.random() => None,
            _ => Some(rng.random_range(0..VALUE_COUNT)),
        }));
    }
    indices.into_iter().take(row_count).collect()
}

/// Returns [`VALUE_COUNT`] values that can be cast to `data_type`. The first two are distinct.
fn generate_values(data_type: &DataType, rng: &mut StdRng) -> TestResult<ArrayRef> {
    let indices = 0..VALUE_COUNT;
    Ok(match data_type {
        DataType::Boolean => Arc::new(BooleanArray::from_iter(
            indices.map(|index| Some(index % 2 == 0)),
        )),
        DataType::Float32 | DataType::Float64 => Arc::new(Float64Array::from_iter_values(
            indices.map(|_| rng.random_range(-1e6..1e6)),
        )),
        DataType::Utf8 | DataType::Dictionary(..) => {
            let mut generate_string = |index| match index {
                0 => String::new(),
                1 => "long ".repeat(30),
                _ => ["a", "é", "€", "😀"][rng.random_range(0..4)].repeat(rng.random_range(1..6)),
            };
            Arc::new(StringArray::from_iter_values(
                indices.map(&mut generate_string),
            ))
        }
        _ => {
            let (max_bit_width, scale) = match data_type {
                DataType::Decimal128(precision, scale) => (*precision as usize * 3, *scale),
                _ => (data_type.primitive_width().unwrap_or(1) * 8, 0),
            };
            let bit_width = if rng.random() { max_bit_width } else { 6 };
            let min_value = match data_type.is_unsigned_integer() {
                true => 0,
                false => -1i128 << (bit_width - 1),
            };
            let offsets = indices.map(|index| match index {
                0 => 0,
                1 => (1 << bit_width) - 1,
                _ => rng.random_range(0..1i128 << bit_width),
            });
            let values =
                Decimal128Array::from_iter_values(offsets.map(|offset| min_value + offset));
            Arc::new(values.with_precision_and_scale(38, scale)?)
        }
    })
}
