//! The types of device code, and the signatures of device functions.

use crate::types::{PhysicalType, ValueRange};

/// The type of a register, or of a device function's parameter or result.
///
/// Signed integers and floats are ordered by width, so the maximum of two is their common type.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum DeviceType {
    Void,
    Bool,
    I32,
    U32,
    I64,
    U64,
    I128,
    U128,
    F32,
    F64,
    String,
    CaseTable,
    /// A capture automaton with up to 4 registers.
    SmallCaptureTable,
    /// A capture automaton with up to 12 registers.
    LargeCaptureTable,
}

impl DeviceType {
    /// The type that holds every value of `physical_type` in `range`.
    pub fn from_physical_type(physical_type: PhysicalType, range: ValueRange) -> Self {
        match physical_type {
            PhysicalType::Bool => Self::Bool,
            PhysicalType::Int => Self::from_range(range),
            PhysicalType::F32 => Self::F32,
            PhysicalType::F64 => Self::F64,
            PhysicalType::String => Self::String,
        }
    }

    /// The narrowest signed type that holds `range`.
    pub fn from_range(range: ValueRange) -> Self {
        if ValueRange::I32.contains_range(range) {
            Self::I32
        } else if ValueRange::I64.contains_range(range) {
            Self::I64
        } else {
            Self::I128
        }
    }

    /// The narrowest unsigned type of at least `byte_count` bytes.
    pub fn from_byte_count(byte_count: usize) -> Self {
        match byte_count {
            ..=4 => Self::U32,
            5..=8 => Self::U64,
            _ => Self::U128,
        }
    }

    /// The unsigned type of the same width, if this is a signed integer.
    pub fn to_unsigned(self) -> Self {
        match self {
            Self::I32 => Self::U32,
            Self::I64 => Self::U64,
            Self::I128 => Self::U128,
            other => other,
        }
    }

    /// Whether a value of this type can be read as `target`. Integers wrap, as in C++.
    pub fn converts_to(self, target: Self) -> bool {
        let is_numeric = |data_type| (Self::Bool..=Self::F64).contains(&data_type);
        self == target || is_numeric(self) && is_numeric(target)
    }
}

/// A parameter's or a result's type.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum SignatureType {
    Exact(DeviceType),
    /// The function's type parameter, which is the same type wherever it occurs.
    Generic,
}

impl SignatureType {
    pub fn resolve_type(self, type_argument: DeviceType) -> DeviceType {
        match self {
            Self::Exact(data_type) => data_type,
            Self::Generic => type_argument,
        }
    }
}

/// The signature of a device function. One that builds a string also takes the builder, first.
#[derive(Debug)]
pub(crate) struct Signature {
    /// The types that the type parameter may be. Only `Void` for a function without one.
    pub type_arguments: &'static [DeviceType],
    pub parameters: &'static [SignatureType],
    pub result: SignatureType,
}
