//! Selects how each column of a row group is decoded.

use std::ops::Range;

use datafusion::arrow::datatypes::{DataType, Field};
use datafusion::common::ScalarValue;
use datafusion::parquet::arrow::parquet_column;
use datafusion::parquet::basic::{Encoding, Type};
use datafusion::parquet::file::metadata::ColumnChunkMetaData;
use datafusion::parquet::schema::types::ColumnDescriptor;
use datafusion_cuda_kernels::get_physical_type;
use datafusion_cuda_kernels::parquet::{self as pages, ColumnFormat, ParquetType};
use datafusion_cuda_kernels::types::PhysicalType;

use super::footer::Footer;

#[derive(Debug, Clone)]
pub(super) enum DecodePath {
    /// The pages of this leaf column are decoded on the device.
    Device(usize, ColumnFormat),
    /// A partition column, or one that the file lacks.
    Constant(ScalarValue),
    /// DataFusion's reader decodes the column, and casts it to the table's type.
    Host,
}

impl DecodePath {
    /// Selects the path for the table column `field` in the file described by `footer`.
    pub fn from_field(field: &Field, footer: &Footer) -> Self {
        let table_type = field.data_type();
        if footer.schema.index_of(field.name()).is_err() && field.is_nullable() {
            return ScalarValue::try_new_null(table_type).map_or(Self::Host, Self::from_constant);
        }
        let try_device_path = || {
            let (index, file_field) =
                parquet_column(footer.get_parquet_schema(), &footer.schema, field.name())?;
            let leaf = footer.get_parquet_schema().column(index);
            let format = ColumnFormat {
                parquet_type: get_parquet_physical_type(&leaf, file_field.data_type(), table_type)?,
                is_optional: leaf.max_def_level() > 0,
                max_dictionary_entries: get_max_dictionary_entries(file_field.data_type()),
            };
            let is_flat = leaf.max_rep_level() == 0 && leaf.max_def_level() <= 1;
            (is_flat && (field.is_nullable() || !format.is_optional))
                .then_some(Self::Device(index, format))
        };
        try_device_path().unwrap_or(Self::Host)
    }

    pub fn from_constant(value: ScalarValue) -> Self {
        get_physical_type(&value.data_type()).map_or(Self::Host, |_| Self::Constant(value))
    }
}

/// Returns `None` unless the values of `leaf` need no cast from `file_type` to `table_type`.
fn get_parquet_physical_type(
    leaf: &ColumnDescriptor,
    file_type: &DataType,
    table_type: &DataType,
) -> Option<ParquetType> {
    let (physical_type, range) = get_physical_type(table_type)?;
    if physical_type == PhysicalType::String {
        let is_string = get_physical_type(file_type)
            .is_some_and(|(physical_type, _)| physical_type == PhysicalType::String)
            || file_type.is_binary() && table_type.is_string();
        return (is_string && leaf.physical_type() == Type::BYTE_ARRAY)
            .then_some(ParquetType::String);
    }
    let is_decimal = table_type.is_decimal();
    let create_integer = |byte_width| ParquetType::Integer {
        width: byte_width,
        range,
    };
    Some(
        match (
            leaf.physical_type(),
            physical_type,
            table_type.primitive_width(),
        ) {
            _ if file_type != table_type => return None,
            (Type::BOOLEAN, PhysicalType::Bool, _) => ParquetType::Boolean,
            (Type::FLOAT, PhysicalType::F32, _) => ParquetType::Float { width: 4 },
            (Type::DOUBLE, PhysicalType::F64, _) => ParquetType::Float { width: 8 },
            (Type::INT32, PhysicalType::Int, Some(byte_width)) if byte_width <= 4 || is_decimal => {
                create_integer(4)
            }
            (Type::INT64, PhysicalType::Int, Some(8..)) => create_integer(8),
            (Type::FIXED_LEN_BYTE_ARRAY, ..)
                if is_decimal && (1..=16).contains(&leaf.type_length()) =>
            {
                let byte_width = leaf.type_length() as usize;
                ParquetType::Decimal { width: byte_width }
            }
            _ => return None,
        },
    )
}

/// The maximum entry count that DataFusion's reader accepts in a dictionary page of `data_type`.
fn get_max_dictionary_entries(data_type: &DataType) -> u32 {
    let key_range = match data_type {
        DataType::Dictionary(key_type, _) => get_physical_type(key_type),
        _ => None,
    };
    key_range.map_or(u32::MAX, |(_, range)| {
        range.hi.try_into().unwrap_or(u32::MAX)
    })
}

pub(super) fn convert_encoding(encoding: Encoding) -> Option<pages::Encoding> {
    pages::Encoding::from_thrift_value(encoding as i64)
}

/// Whether the device decodes all the encodings that the footer lists for a column chunk.
pub(super) fn has_supported_encodings(chunk: &ColumnChunkMetaData) -> bool {
    // Old writers list BIT_PACKED for levels that the column does not have.
    #[expect(deprecated)]
    let is_unused = |encoding| encoding == Encoding::BIT_PACKED;
    (chunk.encodings()).all(|encoding| convert_encoding(encoding).is_some() || is_unused(encoding))
}

/// Returns the byte range of `chunk`, or `None` unless it is non-empty and within `file_size`.
pub(super) fn get_chunk_byte_range(
    chunk: &ColumnChunkMetaData,
    file_size: u64,
) -> Option<Range<u64>> {
    let start = chunk
        .dictionary_page_offset()
        .unwrap_or(chunk.data_page_offset());
    let start = u64::try_from(start).ok()?;
    let end = start + u64::try_from(chunk.compressed_size()).ok()?;
    (start < end && end <= file_size).then_some(start..end)
}
