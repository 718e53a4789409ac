//! Physical types, and the mapping from Arrow types to them.

use arrow::datatypes::DataType;

use super::ValueRange;

/// The representation of a value in a kernel.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PhysicalType {
    /// A boolean.
    Bool,
    /// An integer of up to 128 bits.
    Int,
    /// A 32-bit float.
    F32,
    /// A 64-bit float.
    F64,
    /// A UTF-8 string.
    String,
}

/// Returns the physical type and value range of `data_type`, or `None` if kernels cannot read it.
pub fn get_physical_type(data_type: &DataType) -> Option<(PhysicalType, ValueRange)> {
    let bit_count = data_type.primitive_width().unwrap_or(0) as u32 * 8;
    Some(match data_type {
        DataType::Boolean => (PhysicalType::Bool, ValueRange::new(0, 1)),
        DataType::Float32 => (PhysicalType::F32, ValueRange::ANY),
        DataType::Float64 => (PhysicalType::F64, ValueRange::ANY),
        DataType::Utf8 | DataType::LargeUtf8 | DataType::Utf8View => (PhysicalType::String, ValueRange::from_unsigned_bits(32)),
        DataType::Dictionary(_, values) if values.is_string() => return get_physical_type(values),
        DataType::UInt8 | DataType::UInt16 | DataType::UInt32 | DataType::UInt64 => (PhysicalType::Int, ValueRange::from_unsigned_bits(bit_count)),
        DataType::Int8
        | DataType::Int16
        | DataType::Int32
        | DataType::Int64
        | DataType::Date32
        | DataType::Date64
        | DataType::Time32(_)
        | DataType::Time64(_)
        | DataType::Timestamp(..)
        | DataType::Duration(_)
        // The result of decimal arithmetic can have more digits than its declared precision.
        | DataType::Decimal128(..) => (PhysicalType::Int, ValueRange::from_signed_bits(bit_count)),
        _ => return None,
    })
}
