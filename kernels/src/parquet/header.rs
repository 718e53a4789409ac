//! Parses page headers. The parquet crate parses them only while it decompresses their pages.

use super::thrift::{FieldValue, read_struct};

// The values of Parquet's `PageType`.
const DATA_PAGE: i32 = 0;
const DICTIONARY_PAGE: i32 = 2;
const DATA_PAGE_V2: i32 = 3;

/// The encodings that the device decodes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[expect(missing_docs, reason = "the names are Parquet's")]
pub enum Encoding {
    Plain,
    Dictionary,
    Rle,
    DeltaBinaryPacked,
}

impl Encoding {
    /// Returns the encoding with this Thrift enum value, or `None` if the device cannot decode it.
    pub fn from_thrift_value(thrift_value: i64) -> Option<Self> {
        match thrift_value {
            0 => Some(Self::Plain),
            2 | 8 => Some(Self::Dictionary),
            3 => Some(Self::Rle),
            5 => Some(Self::DeltaBinaryPacked),
            _ => None,
        }
    }
}

/// The type of a page, with the header fields that are specific to it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PageType {
    /// A dictionary page.
    Dictionary,
    /// A version 1 data page, whose definition levels are compressed together with its values.
    V1 {
        /// The encoding of the definition levels; `None` if the device cannot decode it.
        definition_level_encoding: Option<Encoding>,
    },
    /// A version 2 data page, whose levels precede the values and are never compressed.
    V2 {
        /// The size of the repetition levels, which are unused in a column that is not nested.
        repetition_byte_count: usize,
        /// The size of the definition levels.
        definition_byte_count: usize,
        /// The number of NULLs that the header declares.
        null_count: usize,
    },
}

impl PageType {
    /// Returns the size of the uncompressed levels at the start of the page.
    pub(super) fn count_level_bytes(self) -> usize {
        match self {
            Self::V2 {
                repetition_byte_count: repetition_size,
                definition_byte_count: definition_size,
                ..
            } => repetition_size.saturating_add(definition_size),
            Self::V1 { .. } | Self::Dictionary => 0,
        }
    }
}

/// The page header fields that decoding needs.
#[derive(Debug, Clone, Copy)]
pub struct PageHeader {
    /// The page type.
    pub page_type: PageType,
    /// The encoding of the values; `None` if the device cannot decode it.
    pub encoding: Option<Encoding>,
    /// The number of rows, or of dictionary entries.
    pub value_count: usize,
}

/// A page header as it is stored in a file.
pub(super) struct StoredHeader {
    pub page: PageHeader,
    pub header_size: usize,
    pub compressed_size: usize,
    pub uncompressed_size: usize,
    pub is_compressed: bool,
}

impl StoredHeader {
    /// Returns `None` unless `bytes` start with a complete header that the parquet crate accepts.
    pub fn parse_header(bytes: &[u8]) -> Option<Self> {
        let (mut page_type, mut uncompressed_size, mut compressed_size) = (None, None, None);
        let (mut page, mut is_compressed, mut remaining) = (None, true, bytes);
        read_struct(&mut remaining, &mut |id, value| {
            match (id, page_type) {
                (1, _) => page_type = Some(value.read_i32()?),
                (2, _) => uncompressed_size = Some(value.read_size()?),
                (3, _) => compressed_size = Some(value.read_size()?),
                (4, _) => _ = value.read_i32()?,
                (5, Some(DATA_PAGE)) => page = Some(read_v1_header(value)?),
                (7, Some(DICTIONARY_PAGE)) => page = Some(read_dictionary_header(value)?),
                (8, Some(DATA_PAGE_V2)) => page = Some(read_v2_header(value, &mut is_compressed)?),
                (5..=8, _) => return None,
                _ => value.skip_value()?,
            }
            Some(())
        })?;
        let header = Self {
            page: page?,
            header_size: bytes.len() - remaining.len(),
            compressed_size: compressed_size?,
            uncompressed_size: uncompressed_size?,
            is_compressed,
        };
        (header.page.page_type.count_level_bytes() <= header.uncompressed_size).then_some(header)
    }
}

/// The outer `None` is for an undefined enum value, and the inner one for an encoding that
/// the device does not decode.
fn read_encoding(value: FieldValue) -> Option<Option<Encoding>> {
    let thrift_value = value.read_i32()?;
    matches!(thrift_value, 0 | 2..=9).then(|| Encoding::from_thrift_value(thrift_value.into()))
}

/// Reads a `DataPageHeader`.
fn read_v1_header(value: FieldValue) -> Option<PageHeader> {
    let (mut value_count, mut encoding) = (None, None);
    let (mut definition_encoding, mut repetition_encoding) = (None, None);
    value.read_struct(&mut |id, value| {
        match id {
            1 => value_count = Some(value.read_size()?),
            2 => encoding = Some(read_encoding(value)?),
            3 => definition_encoding = Some(read_encoding(value)?),
            4 => repetition_encoding = Some(read_encoding(value)?),
            _ => value.skip_value()?,
        }
        Some(())
    })?;
    let level_encoding = repetition_encoding.and(definition_encoding)?;
    Some(PageHeader {
        page_type: PageType::V1 {
            definition_level_encoding: level_encoding,
        },
        encoding: encoding?,
        value_count: value_count?,
    })
}

/// Reads a `DictionaryPageHeader`.
fn read_dictionary_header(value: FieldValue) -> Option<PageHeader> {
    let (mut value_count, mut encoding) = (None, None);
    value.read_struct(&mut |id, value| {
        match id {
            1 => value_count = Some(value.read_size()?),
            2 => encoding = Some(read_encoding(value)?),
            3 => _ = value.read_bool()?,
            _ => value.skip_value()?,
        }
        Some(())
    })?;
    Some(PageHeader {
        page_type: PageType::Dictionary,
        encoding: encoding?,
        value_count: value_count?,
    })
}

/// Reads a `DataPageHeaderV2`, and sets `is_compressed` if it has that field.
fn read_v2_header(value: FieldValue, is_compressed: &mut bool) -> Option<PageHeader> {
    let (mut value_count, mut null_count, mut row_count) = (None, None, None);
    let (mut encoding, mut definition_size, mut repetition_size) = (None, None, None);
    value.read_struct(&mut |id, value| {
        match id {
            1 => value_count = Some(value.read_size()?),
            2 => null_count = Some(value.read_size()?),
            3 => row_count = Some(value.read_size()?),
            4 => encoding = Some(read_encoding(value)?),
            5 => definition_size = Some(value.read_size()?),
            6 => repetition_size = Some(value.read_size()?),
            7 => *is_compressed = value.read_bool()?,
            _ => value.skip_value()?,
        }
        Some(())
    })?;
    Some(PageHeader {
        page_type: PageType::V2 {
            repetition_byte_count: repetition_size?,
            definition_byte_count: definition_size?,
            null_count: null_count?,
        },
        encoding: encoding?,
        value_count: row_count.and(value_count)?,
    })
}
