//! Reads column chunks directly into pinned buffers, uploads them, and records their page offsets.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use super::header::StoredHeader;
use super::thrift::read_varint;
use super::{ColumnFormat, Encoding, PageHeader, PageType, ParquetType, create_corrupt_page_error};
use crate::error::{Error, Result};
use crate::runtime::{Buffer, ExecutionContext, PinnedBuffer};

/// The number of bytes past the end of a page that kernels may read.
const PAGE_PADDING: usize = 64;
/// If the pinned buffer has fewer bytes available, it is uploaded before more is read into it.
const MIN_READ_CAPACITY: usize = 1 << 20;
/// An upper bound on the ratio of output to input bytes of a Snappy element.
const MAX_SNAPPY_EXPANSION: usize = 22;
/// The maximum size of the length varint at the start of a Snappy stream.
const MAX_SNAPPY_LENGTH_BYTES: usize = 5;

/// A page on the device.
#[derive(Debug)]
pub(super) struct Page {
    pub page_type: PageType,
    pub encoding: Encoding,
    pub value_count: usize,
    /// The maximum number of non-NULL values, according to the header.
    pub max_valid_count: usize,
    /// The index of the column chunk's buffer that `levels` and `data` refer to.
    pub buffer_index: usize,
    pub levels: Range<usize>,
    pub data: Range<usize>,
    /// The decompressed size, if `data` holds Snappy elements.
    pub decompressed_size: Option<usize>,
}

impl Page {
    pub fn get_data_size(&self) -> usize {
        self.decompressed_size.unwrap_or(self.data.len())
    }

    /// Validates and strips the length prefix of the page's Snappy stream, which must equal
    /// `expected_size`.
    fn strip_snappy_prefix(&mut self, buffer: &[u8], expected_size: usize) -> Option<()> {
        let mut elements = &buffer[self.data.clone()];
        if read_varint(&mut elements)? != expected_size as u64
            || self.data.len() - elements.len() > MAX_SNAPPY_LENGTH_BYTES
            || expected_size > elements.len() * MAX_SNAPPY_EXPANSION
        {
            return None;
        }
        // Bit-packed values rarely compress, and a stream of a single literal can be read in place.
        match get_single_literal_length(elements) == Some(expected_size) {
            true => self.data.start = self.data.end - expected_size,
            false => {
                self.data.start = self.data.end - elements.len();
                self.decompressed_size = Some(expected_size);
            }
        }
        Some(())
    }
}

/// Returns the literal's length if `elements` is exactly one literal.
fn get_single_literal_length(elements: &[u8]) -> Option<usize> {
    let (tag, remaining) = elements.split_first().filter(|(tag, _)| *tag & 3 == 0)?;
    let length_code = usize::from(tag >> 2);
    let (length_bytes, literal) = remaining.split_at_checked(length_code.saturating_sub(59))?;
    let big_endian_bytes = length_bytes.iter().rev().map(|byte| usize::from(*byte));
    let length = big_endian_bytes
        .reduce(|high, low| high << 8 | low)
        .unwrap_or(length_code)
        + 1;
    (length == literal.len()).then_some(length)
}

/// The pages of one column chunk, on the device.
#[derive(Debug)]
pub struct ColumnChunkPages {
    pub(super) format: ColumnFormat,
    pub(super) row_count: usize,
    /// Only the first page can be a dictionary page.
    pub(super) pages: Vec<Page>,
    pub(super) buffers: Vec<Buffer>,
}

impl ColumnChunkPages {
    fn can_decode_page(&self, page: &Page) -> bool {
        let ColumnFormat {
            parquet_type: value_type,
            is_optional,
            max_dictionary_entries,
        } = self.format;
        let is_dictionary = |page: &Page| page.page_type == PageType::Dictionary;
        match (page.page_type, page.encoding) {
            (PageType::Dictionary, Encoding::Plain | Encoding::Dictionary) => {
                self.pages.is_empty()
                    && value_type != ParquetType::Boolean
                    && page.value_count <= page.get_data_size() / value_type.get_min_value_size()
                    && page.value_count <= max_dictionary_entries as usize
            }
            (PageType::Dictionary, _) => false,
            // The parquet crate validates an empty data page, and may end the column chunk there.
            _ if page.value_count == 0 => false,
            (
                PageType::V1 {
                    definition_level_encoding: encoding,
                },
                _,
            ) if is_optional && encoding != Some(Encoding::Rle) => false,
            (_, Encoding::Plain) => true,
            (_, Encoding::Dictionary) => self.pages.first().is_some_and(is_dictionary),
            (_, Encoding::Rle) => value_type == ParquetType::Boolean,
            (_, Encoding::DeltaBinaryPacked) => matches!(value_type, ParquetType::Integer { .. }),
        }
    }

    fn has_all_rows(&self) -> bool {
        let data_pages = (self.pages.iter()).filter(|page| page.page_type != PageType::Dictionary);
        data_pages.map(|page| page.value_count).sum::<usize>() == self.row_count
    }
}

/// Uploads column chunks to the device. Small chunks are batched into one copy.
pub struct PageUploader<'a> {
    context: &'a ExecutionContext,
    pinned_buffer: PinnedBuffer<'a>,
    used_byte_count: usize,
    chunks: Vec<ColumnChunkPages>,
    /// The index of the first chunk that may have pages in `pinned_buffer`.
    first_pending_chunk: usize,
}

impl<'a> PageUploader<'a> {
    /// Blocks until a pinned buffer is available. A thread must hold only one uploader at a time.
    pub fn new(context: &'a ExecutionContext) -> Result<Self> {
        Ok(Self {
            context,
            pinned_buffer: context.gpu.bulk_pool.acquire_buffer()?,
            used_byte_count: 0,
            chunks: Vec::new(),
            first_pending_chunk: 0,
        })
    }

    /// Starts a column chunk of `row_count` rows.
    pub fn begin_column_chunk(&mut self, format: ColumnFormat, row_count: usize) -> Result<()> {
        if !format.parquet_type.has_valid_width() {
            return Err(Error::Unsupported(format!(
                "the GPU Parquet decoder does not support the value width of {format:?}"
            )));
        }
        self.chunks.push(ColumnChunkPages {
            format,
            row_count,
            pages: Vec::new(),
            buffers: Vec::new(),
        });
        Ok(())
    }

    /// Adds the pages of the current chunk as stored in the file: `chunk_size` bytes, uncompressed
    /// or Snappy-compressed. `read_at` fills a buffer from an offset within the chunk.
    pub fn add_stored_chunk(
        &mut self,
        chunk_size: usize,
        is_snappy: bool,
        read_at: impl Fn(usize, &mut [u8]) -> Result<()>,
    ) -> Result<()> {
        let (mut offset, mut required_capacity) = (0, MIN_READ_CAPACITY);
        while offset < chunk_size {
            let remaining = chunk_size - offset;
            let length = self
                .reserve_capacity(required_capacity.min(remaining))?
                .min(remaining);
            let (start, end) = (self.used_byte_count, self.used_byte_count + length);
            read_at(offset, &mut self.pinned_buffer[start..end])?;
            // A page that extends past this read is read again at the start of the next.
            while self.used_byte_count < end {
                let Some(header) =
                    StoredHeader::parse_header(&self.pinned_buffer[self.used_byte_count..end])
                else {
                    required_capacity = MIN_READ_CAPACITY.max(2 * (end - self.used_byte_count));
                    break;
                };
                let body_start = self.used_byte_count + header.header_size;
                if header.compressed_size > end - body_start {
                    required_capacity =
                        MIN_READ_CAPACITY.max(header.header_size + header.compressed_size);
                    break;
                }
                let uncompressed_size =
                    (is_snappy && header.is_compressed).then_some(header.uncompressed_size);
                self.record_page(
                    header.page,
                    body_start..body_start + header.compressed_size,
                    uncompressed_size,
                )?;
            }
            if length == remaining && self.used_byte_count < end {
                return Err(create_corrupt_page_error());
            }
            offset += self.used_byte_count - start;
        }
        Ok(())
    }

    /// Adds a page that is not compressed.
    pub fn add_page(&mut self, header: PageHeader, bytes: &[u8]) -> Result<()> {
        if i32::try_from(bytes.len()).is_err() {
            return Err(create_corrupt_page_error());
        }
        self.reserve_capacity(bytes.len())?;
        let body = self.used_byte_count..self.used_byte_count + bytes.len();
        self.pinned_buffer[body.clone()].copy_from_slice(bytes);
        self.record_page(header, body, None)
    }

    /// Uploads the remaining pages and returns the chunks in the order in which they were begun.
    pub fn finish(mut self) -> Result<Vec<ColumnChunkPages>> {
        self.flush_buffer()?;
        let is_complete = self.chunks.iter().all(ColumnChunkPages::has_all_rows);
        is_complete
            .then_some(self.chunks)
            .ok_or_else(create_corrupt_page_error)
    }

    /// Records the page whose body is at `body` in `pinned_buffer`, and advances `used_byte_count`
    /// past it.
    fn record_page(
        &mut self,
        header: PageHeader,
        body: Range<usize>,
        uncompressed_size: Option<usize>,
    ) -> Result<()> {
        self.used_byte_count = body.end;
        let chunk = self
            .chunks
            .last_mut()
            .ok_or_else(create_corrupt_page_error)?;
        let (repetition_size, null_count) = match header.page_type {
            PageType::V2 {
                repetition_byte_count: size,
                null_count,
                ..
            } => (size, null_count),
            _ => (0, 0),
        };
        let levels_size = header.page_type.count_level_bytes();
        let size = uncompressed_size.unwrap_or(body.len());
        if levels_size > body.len().min(size) {
            return Err(create_corrupt_page_error());
        }
        let mut page = Page {
            page_type: header.page_type,
            encoding: header.encoding.ok_or_else(create_corrupt_page_error)?,
            value_count: header.value_count,
            max_valid_count: header
                .value_count
                .checked_sub(null_count)
                .ok_or_else(create_corrupt_page_error)?,
            buffer_index: chunk.buffers.len(),
            levels: body.start + repetition_size..body.start + levels_size,
            data: body.start + levels_size..body.end,
            decompressed_size: None,
        };
        match uncompressed_size.map(|size| size - levels_size) {
            Some(0) => page.data.end = page.data.start,
            Some(size) => page
                .strip_snappy_prefix(&self.pinned_buffer, size)
                .ok_or_else(create_corrupt_page_error)?,
            None => {}
        }
        if !chunk.can_decode_page(&page) {
            return Err(create_corrupt_page_error());
        }
        chunk.pages.push(page);
        Ok(())
    }

    /// Ensures that at least `byte_count` bytes are available, and returns the available count.
    fn reserve_capacity(&mut self, byte_count: usize) -> Result<usize> {
        if self.used_byte_count + byte_count + PAGE_PADDING > self.pinned_buffer.len() {
            self.flush_buffer()?;
            self.pinned_buffer
                .ensure_capacity(byte_count + PAGE_PADDING)?;
        }
        Ok(self.pinned_buffer.len() - PAGE_PADDING - self.used_byte_count)
    }

    fn flush_buffer(&mut self) -> Result<()> {
        let buffer = (self.context).upload_pinned(
            &self.pinned_buffer[..(self.used_byte_count + PAGE_PADDING).next_multiple_of(16)],
        )?;
        for chunk in &mut self.chunks[self.first_pending_chunk..] {
            chunk.buffers.push(buffer.clone());
        }
        self.context
            .stats
            .input_bytes
            .fetch_add(self.used_byte_count, Relaxed);
        (self.used_byte_count, self.first_pending_chunk) = (0, self.chunks.len().saturating_sub(1));
        Ok(())
    }
}
