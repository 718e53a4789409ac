//! Mirrors of the enums in `parquet_pages.cuh`, with the variants in the same order.

use super::{Encoding, PageType, ParquetType};

/// Mirrors `Encoding`.
#[repr(u32)]
pub(super) enum EncodingTag {
    DictionaryPage,
    Plain,
    DictionaryIndices,
    Rle,
    Delta,
}

impl EncodingTag {
    pub fn from_page(page_type: PageType, encoding: Encoding) -> Self {
        match encoding {
            _ if page_type == PageType::Dictionary => Self::DictionaryPage,
            Encoding::Plain => Self::Plain,
            Encoding::Dictionary => Self::DictionaryIndices,
            Encoding::Rle => Self::Rle,
            Encoding::DeltaBinaryPacked => Self::Delta,
        }
    }
}

/// Mirrors `LevelLayout`.
#[repr(u32)]
pub(super) enum LevelLayoutTag {
    None,
    Prefixed,
    Separate,
}

impl LevelLayoutTag {
    pub fn from_page(page_type: PageType, is_optional: bool) -> Self {
        match page_type {
            PageType::V1 { .. } if is_optional => Self::Prefixed,
            PageType::V2 { .. } if is_optional => Self::Separate,
            _ => Self::None,
        }
    }
}

/// Mirrors `ValueType`.
#[repr(u32)]
pub(super) enum ValueTypeTag {
    Boolean,
    Signed,
    Unsigned,
    Float,
    Decimal,
    String,
    DictionaryCodes,
}

impl ValueTypeTag {
    pub fn from_parquet_type(parquet_type: ParquetType, keeps_dictionary: bool) -> Self {
        match parquet_type {
            ParquetType::Boolean => Self::Boolean,
            ParquetType::Integer { range, .. } if range.lo < 0 => Self::Signed,
            ParquetType::Integer { .. } => Self::Unsigned,
            ParquetType::Float { .. } => Self::Float,
            ParquetType::Decimal { .. } => Self::Decimal,
            ParquetType::String if keeps_dictionary => Self::DictionaryCodes,
            ParquetType::String => Self::String,
        }
    }
}
