//! Decodes runs of column chunks into columns. All runs are decoded in the same launches, because
//! one page occupies only one warp.

use std::cmp::Reverse;

use bytemuck::{Pod, Zeroable, cast_slice, pod_read_unaligned};

use super::snappy::SnappyDecompressor;
use super::strings::StringRefs;
use super::tags::{EncodingTag, LevelLayoutTag, ValueTypeTag};
use super::{ColumnChunkPages, DECODE_PROGRAM, Encoding, PageType, ParquetType, WARP_THREADS};
use crate::column::{Array, Column, Packing, check_row_count};
use crate::device::Address;
use crate::error::{Error, Result};
use crate::runtime::{Buffer, ExecutionContext};
use crate::types::{PhysicalType, ValueRange, assert_layout};

// The next three structs mirror those in `parquet_pages.cuh`.

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct PageTask {
    data: Address,
    levels: Address,
    dictionary: Address,
    data_size: u32,
    levels_size: u32,
    row_count: u32,
    first_row: u32,
    entry_count: u32,
    first_entry: u32,
    encoding: u32,
    level_layout: u32,
    column_index: u32,
    row_group_index: u32,
    max_valid_count: u32,
    max_index_width: u32,
}

assert_layout!(PageTask, size = 72, {
    data: 0, levels: 8, dictionary: 16, data_size: 24, levels_size: 28, row_count: 32,
    first_row: 36, entry_count: 40, first_entry: 44, encoding: 48, level_layout: 52,
    column_index: 56, row_group_index: 60, max_valid_count: 64, max_index_width: 68,
});

impl PageTask {
    /// Splits a dictionary page of `width`-byte values into slices, because one warp takes
    /// milliseconds to scan a large page.
    fn split_into_slices(self, width: usize) -> impl Iterator<Item = Self> {
        const VALUES_PER_SLICE: u32 = 8 << 10;
        (0..self.row_count)
            .step_by(VALUES_PER_SLICE as usize)
            .map(move |first_value| {
                let row_count = VALUES_PER_SLICE.min(self.row_count - first_value);
                Self {
                    data: self.data + u64::from(first_value) * width as u64,
                    data_size: row_count * width as u32,
                    row_count,
                    ..self
                }
            })
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct DecodeTarget {
    values: Address,
    lengths: Address,
    validity: Address,
    entry_addresses: Address,
    entry_lengths: Address,
    entry_codes: Address,
    base: [u64; 2],
    value_type: u32,
    stored_width: u32,
    width: u32,
    padding: u32,
}

assert_layout!(DecodeTarget, size = 80, {
    values: 0, lengths: 8, validity: 16, entry_addresses: 24, entry_lengths: 32, entry_codes: 40,
    base: 48, value_type: 64, stored_width: 68, width: 72, padding: 76,
});

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct ColumnStatistics {
    inverted_minimum: u64,
    maximum: u64,
    has_nulls: u32,
    has_nan: u32,
    exceeds_64_bits: u32,
    max_string_length: u32,
}

assert_layout!(ColumnStatistics, size = 32, {
    inverted_minimum: 0, maximum: 8, has_nulls: 16, has_nan: 20, exceeds_64_bits: 24,
    max_string_length: 28,
});

impl ColumnStatistics {
    fn get_value_range(&self, is_signed: bool) -> ValueRange {
        let decode_key = |key: u64| i128::from(key) - (i128::from(is_signed) << 63);
        match (!self.inverted_minimum, self.maximum) {
            _ if self.exceeds_64_bits != 0 => ValueRange::ANY,
            (minimum, maximum) if minimum > maximum => ValueRange::from_value(0),
            (minimum, maximum) => ValueRange::new(decode_key(minimum), decode_key(maximum)),
        }
    }
}

/// The layout of a column's earlier chunks. Later chunks conform to it, so that they reuse kernels.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct ColumnLayout {
    pub width: usize,
    pub has_nulls: bool,
}

/// Consecutive chunks of one column, with one physical type.
pub(super) struct ChunkRun<'a> {
    /// The row group index of the first chunk, for error reports.
    pub first_row_group_index: usize,
    pub chunks: Vec<&'a ColumnChunkPages>,
    pub layout: ColumnLayout,
}

/// The output buffers of a run.
enum ValueBuffers {
    Unallocated,
    FixedWidth(Array),
    Strings(StringRefs),
    DictionaryCodes {
        codes: Array,
        dictionary: Array,
        entry_codes: Buffer,
    },
}

struct ColumnDecoder<'a> {
    run: &'a ChunkRun<'a>,
    parquet_type: ParquetType,
    row_count: usize,
    /// The entries of all dictionary pages of a string column.
    dictionary_entries: StringRefs,
    keeps_dictionary: bool,
    validity: Buffer,
    values: ValueBuffers,
}

impl<'a> ColumnDecoder<'a> {
    fn new(context: &ExecutionContext, run: &'a ChunkRun<'a>) -> Result<Self> {
        let parquet_type = run.chunks[0].format.parquet_type;
        let iterate_pages = || run.chunks.iter().flat_map(|chunk| &chunk.pages);
        let dictionaries = iterate_pages().filter(|page| page.page_type == PageType::Dictionary);
        let entry_count = match parquet_type {
            ParquetType::String => dictionaries.map(|page| page.value_count).sum(),
            _ => 0,
        };
        let row_count = run.chunks.iter().map(|chunk| chunk.row_count).sum();
        check_row_count(entry_count.max(row_count))?;
        let is_optional = run.chunks.iter().any(|chunk| chunk.format.is_optional);
        Ok(Self {
            run,
            parquet_type,
            row_count,
            dictionary_entries: match entry_count {
                0 => StringRefs::default(),
                _ => StringRefs::allocate(context, entry_count)?,
            },
            keeps_dictionary: entry_count > 0
                && iterate_pages().all(|page| {
                    page.page_type == PageType::Dictionary || page.encoding == Encoding::Dictionary
                }),
            validity: match is_optional {
                true => context.allocate_zeroed(row_count.div_ceil(8))?,
                false => Buffer::default(),
            },
            values: ValueBuffers::Unallocated,
        })
    }

    fn append_page_tasks(
        &self,
        column_index: usize,
        decompressor: &mut SnappyDecompressor,
        tasks: &mut Vec<PageTask>,
    ) {
        let (mut first_row, mut first_entry) = (0, 0);
        for (row_group_index, chunk) in (self.run.first_row_group_index..).zip(&self.run.chunks) {
            let (mut dictionary, mut entry_count) = (0, 0);
            for page in &chunk.pages {
                let buffer = chunk.buffers[page.buffer_index].address();
                let stored_address = buffer + page.data.start as u64;
                let data = (page.decompressed_size).map_or(stored_address, |size| {
                    // SAFETY: the run holds the page's buffer until decoding ends, and the
                    // decompressor was created from the sizes of these pages, in this order.
                    unsafe {
                        decompressor.add_page(
                            stored_address,
                            page.data.len(),
                            size,
                            row_group_index,
                        )
                    }
                });
                let (row_count, is_dictionary) = (
                    page.value_count as u32,
                    page.page_type == PageType::Dictionary,
                );
                let task = PageTask {
                    data,
                    levels: buffer + page.levels.start as u64,
                    dictionary,
                    data_size: page.get_data_size() as u32,
                    levels_size: page.levels.len() as u32,
                    row_count,
                    first_row,
                    entry_count,
                    first_entry,
                    encoding: EncodingTag::from_page(page.page_type, page.encoding) as u32,
                    level_layout: LevelLayoutTag::from_page(
                        page.page_type,
                        chunk.format.is_optional,
                    ) as u32,
                    column_index: column_index as u32,
                    row_group_index: row_group_index as u32,
                    max_valid_count: page.max_valid_count as u32,
                    max_index_width: chunk.format.get_max_index_width(),
                };
                if is_dictionary && self.parquet_type != ParquetType::String {
                    tasks.extend(task.split_into_slices(self.parquet_type.get_min_value_size()));
                } else {
                    tasks.push(task);
                }
                match is_dictionary {
                    true => (dictionary, entry_count) = (data, row_count),
                    false => first_row += row_count,
                }
            }
            first_entry = first_entry.wrapping_add(entry_count);
        }
    }

    fn build_target(&self) -> DecodeTarget {
        let mut target = DecodeTarget {
            validity: self.validity.address(),
            entry_addresses: self.dictionary_entries.addresses.address(),
            entry_lengths: self.dictionary_entries.lengths.address(),
            value_type: ValueTypeTag::from_parquet_type(self.parquet_type, self.keeps_dictionary)
                as u32,
            stored_width: self.parquet_type.get_min_value_size() as u32,
            ..DecodeTarget::zeroed()
        };
        let array = match &self.values {
            ValueBuffers::Unallocated => return target,
            ValueBuffers::Strings(strings) => {
                (target.values, target.lengths) =
                    (strings.addresses.address(), strings.lengths.address());
                return target;
            }
            ValueBuffers::FixedWidth(array) => array,
            ValueBuffers::DictionaryCodes {
                codes, entry_codes, ..
            } => {
                target.entry_codes = entry_codes.address();
                codes
            }
        };
        let (width, base) = array.get_width_and_base();
        DecodeTarget {
            values: array.address(),
            width: width as u32,
            base: [base as u64, (base >> 64) as u64],
            ..target
        }
    }

    /// Allocates the output buffers at the width that `statistics` permits.
    fn allocate_values(
        &mut self,
        context: &ExecutionContext,
        statistics: &ColumnStatistics,
        packing: Packing,
    ) -> Result<()> {
        let row_count = self.row_count;
        let allocate_array = |kind: PhysicalType, range: ValueRange| {
            let width = packing.choose_width(kind, range).max(self.run.layout.width);
            let base = Packing::choose_base(kind, range);
            let buffer = context.allocate_padded(row_count * width)?;
            Ok::<_, Error>(Array::new_fixed_width(
                buffer, row_count, width, kind, range, base,
            ))
        };
        self.values = match self.parquet_type {
            ParquetType::Boolean => ValueBuffers::FixedWidth(Array::new_bitmap(
                context.allocate_zeroed(row_count.div_ceil(8))?,
                row_count,
            )),
            ParquetType::Integer { range, .. } => {
                let actual_range = statistics.get_value_range(range.lo < 0);
                if !range.contains_range(actual_range) {
                    let row_group_index = self.run.first_row_group_index;
                    return Err(Error::CorruptPage { row_group_index });
                }
                ValueBuffers::FixedWidth(allocate_array(PhysicalType::Int, actual_range)?)
            }
            ParquetType::Decimal { .. } => ValueBuffers::FixedWidth(allocate_array(
                PhysicalType::Int,
                statistics.get_value_range(true),
            )?),
            ParquetType::Float { .. } => ValueBuffers::FixedWidth(
                allocate_array(self.parquet_type.to_physical_type(), ValueRange::ANY)?
                    .with_nan(statistics.has_nan != 0),
            ),
            ParquetType::String if self.keeps_dictionary => {
                let (distinct, entry_codes) =
                    self.dictionary_entries.deduplicate_strings(context)?;
                ValueBuffers::DictionaryCodes {
                    codes: allocate_array(
                        PhysicalType::Int,
                        ValueRange::from_index_count(distinct.string_count),
                    )?,
                    dictionary: distinct
                        .gather_array(context, statistics.max_string_length)?
                        .with_distinct_values(),
                    entry_codes,
                }
            }
            ParquetType::String => ValueBuffers::Strings(StringRefs::allocate(context, row_count)?),
        };
        Ok(())
    }

    fn into_column(
        self,
        context: &ExecutionContext,
        statistics: &ColumnStatistics,
    ) -> Result<Column> {
        let (values, dictionary) = match self.values {
            ValueBuffers::Unallocated => {
                unreachable!("`allocate_values` runs before `into_column`")
            }
            ValueBuffers::FixedWidth(array) => (array, None),
            ValueBuffers::Strings(strings) => (
                strings.gather_array(context, statistics.max_string_length)?,
                None,
            ),
            ValueBuffers::DictionaryCodes {
                codes, dictionary, ..
            } => (codes, Some(dictionary)),
        };
        let needs_validity = statistics.has_nulls != 0
            || self.run.layout.has_nulls && self.validity.byte_count() > 0;
        Ok(Column {
            values,
            validity: needs_validity.then(|| Array::new_bitmap(self.validity, self.row_count)),
            dictionary,
        })
    }
}

/// Returns one column for each run. `runs` must not be empty, and each run must have rows.
pub(super) fn decode_runs(
    context: &ExecutionContext,
    runs: &[ChunkRun],
    packing: Packing,
) -> Result<Vec<Column>> {
    let decoders = runs.iter().map(|run| ColumnDecoder::new(context, run));
    let mut decoders = decoders.collect::<Result<Vec<_>>>()?;
    let chunks = runs.iter().flat_map(|run| &run.chunks);
    let pages = chunks.flat_map(|chunk| &chunk.pages);
    let mut decompressor =
        SnappyDecompressor::new(context, pages.filter_map(|page| page.decompressed_size))?;
    let mut tasks = Vec::new();
    for (column_index, decoder) in decoders.iter().enumerate() {
        decoder.append_page_tasks(column_index, &mut decompressor, &mut tasks);
    }

    // The report holds the statistics of each run, then the error word.
    let statistics_size = runs.len() * size_of::<ColumnStatistics>();
    let report = context.allocate_zeroed(statistics_size + 8)?;
    let error_address = report.address() + statistics_size as u64;
    // SAFETY: `error_address` is the address of the last word of `report`.
    let _decompressed = unsafe { decompressor.decompress_pages(context, error_address)? };

    // Schedule the largest pages first, so that the tail of the launch is short.
    tasks.sort_by_key(|task| Reverse(task.data_size.checked_ilog2()));
    let task_buffer = context.copy_to_device(cast_slice(&tasks))?;
    let run_pass = |kernel_name: &str, decoders: &[ColumnDecoder]| {
        let targets: Vec<_> = decoders.iter().map(ColumnDecoder::build_target).collect();
        let (targets, task_counter) = (
            context.copy_to_device(cast_slice(&targets))?,
            context.allocate_zeroed(4)?,
        );
        let arguments = [
            task_buffer.address(),
            tasks.len() as u64,
            targets.address(),
            report.address(),
            error_address,
            task_counter.address(),
        ];
        // SAFETY: the tasks address pages held by `runs` or `_decompressed`, the targets address
        // buffers sized for their rows, and `report` has an entry per run and the word at
        // `error_address`.
        unsafe {
            context.launch_fixed_kernel(
                &DECODE_PROGRAM,
                kernel_name,
                tasks.len() * WARP_THREADS,
                &arguments,
            )?
        };
        let report = context.read_ranges(&[(&report, 0, statistics_size + 8)])?;
        let (statistics, error_word) = report[0].split_at(statistics_size);
        match pod_read_unaligned::<u64>(error_word).checked_sub(1) {
            Some(row_group_index) => Err(Error::CorruptPage {
                row_group_index: row_group_index as usize,
            }),
            None => Ok(cast_slice::<u8, ColumnStatistics>(statistics).to_vec()),
        }
    };

    let value_statistics = run_pass("collect_page_statistics", &decoders)?;
    for (decoder, statistics) in decoders.iter_mut().zip(&value_statistics) {
        decoder.allocate_values(context, statistics, packing)?;
    }
    let decode_statistics = run_pass("decode_pages", &decoders)?;
    let results = decoders.into_iter().zip(&decode_statistics);
    results
        .map(|(decoder, statistics)| decoder.into_column(context, statistics))
        .collect()
}
