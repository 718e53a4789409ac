//! Arrays of values in device memory, without validity.

use crate::device::Address;
use crate::runtime::Buffer;
use crate::types::{PhysicalType, ValueRange};

/// An array of values in device memory.
///
/// Generated kernels read only arrays that begin at offset zero of a padded buffer, or that are a
/// field of its records. Newly uploaded arrays do not, and must be concatenated first.
#[derive(Debug, Clone)]
pub(crate) struct Array {
    pub physical_type: PhysicalType,
    pub row_count: usize,
    /// The range of the values, or of the strings' lengths. It is measured or inferred, and never
    /// taken from metadata.
    pub range: ValueRange,
    pub buffer: Buffer,
    /// The offset of the first value in `buffer`, in bytes.
    pub byte_offset: usize,
    pub layout: Layout,
}

/// The storage format of an [`Array`].
#[derive(Debug, Clone)]
pub(crate) enum Layout {
    /// One bit per row, beginning at bit `bit_offset` of the first byte.
    Bits { bit_offset: usize },
    /// Values of `width` bytes, `stride` bytes apart: the bits of floats, or integers as their
    /// unsigned, wrapping distance from `base`.
    Fixed {
        width: usize,
        stride: usize,
        base: i128,
        has_nan: bool,
    },
    /// One more offset than rows, of `width` bytes each, ascending from zero to `data_length`.
    /// They index the UTF-8 bytes that begin at `data_offset` of `data`.
    String {
        width: usize,
        data: Buffer,
        data_offset: usize,
        data_length: usize,
        is_distinct: bool,
    },
}

/// The policy for the storage width of integers.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Packing {
    /// The minimum width for their range.
    Narrow,
    /// At least four bytes, so that chunks with different ranges share kernels.
    Uniform,
}

impl Packing {
    /// Returns the number of bytes per stored value.
    pub fn choose_width(self, physical_type: PhysicalType, range: ValueRange) -> usize {
        match (physical_type, self) {
            (PhysicalType::F32, _) => 4,
            (PhysicalType::F64, _) => 8,
            (_, Self::Narrow) => range.get_byte_width(),
            (_, Self::Uniform) => range.get_byte_width().max(4),
        }
    }

    /// Returns the value that is subtracted before storing. Floats are stored as their bits.
    pub fn choose_base(physical_type: PhysicalType, range: ValueRange) -> i128 {
        if physical_type == PhysicalType::Int {
            range.lo
        } else {
            0
        }
    }
}

impl Array {
    pub fn new_bitmap(buffer: Buffer, row_count: usize) -> Self {
        Self {
            physical_type: PhysicalType::Bool,
            row_count,
            range: ValueRange::new(0, 1),
            buffer,
            byte_offset: 0,
            layout: Layout::Bits { bit_offset: 0 },
        }
    }

    pub fn new_fixed_width(
        buffer: Buffer,
        row_count: usize,
        width: usize,
        physical_type: PhysicalType,
        range: ValueRange,
        base: i128,
    ) -> Self {
        Self {
            physical_type,
            row_count,
            range,
            buffer,
            byte_offset: 0,
            layout: Layout::Fixed {
                width,
                stride: width,
                base,
                has_nan: false,
            },
        }
    }

    pub fn new_unsigned(buffer: Buffer, row_count: usize, width: usize, range: ValueRange) -> Self {
        Self::new_fixed_width(buffer, row_count, width, PhysicalType::Int, range, 0)
    }

    pub fn new_string(
        offsets: Buffer,
        data: Buffer,
        row_count: usize,
        data_length: usize,
        max_length: i128,
    ) -> Self {
        let layout = Layout::String {
            width: Self::choose_offset_width(data_length),
            data,
            data_offset: 0,
            data_length,
            is_distinct: false,
        };
        Self {
            physical_type: PhysicalType::String,
            row_count,
            range: ValueRange::new(0, max_length),
            buffer: offsets,
            byte_offset: 0,
            layout,
        }
    }

    /// Returns the bytes per offset of a string array with `data_length` bytes of data.
    pub fn choose_offset_width(data_length: usize) -> usize {
        if u32::try_from(data_length).is_ok() {
            4
        } else {
            8
        }
    }

    /// Makes a fixed-width array the field at `field_offset` of records of `record_size` bytes.
    pub fn with_record_layout(mut self, field_offset: usize, record_size: usize) -> Self {
        if let Layout::Fixed { stride, .. } = &mut self.layout {
            (self.byte_offset, *stride) = (field_offset, record_size);
        }
        self
    }

    /// Records whether a float array contains a NaN.
    pub fn with_nan(mut self, contains_nan: bool) -> Self {
        if let Layout::Fixed { has_nan, .. } = &mut self.layout {
            *has_nan = contains_nan;
        }
        self
    }

    /// Records that a string array has no duplicates, so that equal strings have equal indices.
    pub fn with_distinct_values(mut self) -> Self {
        if let Layout::String { is_distinct, .. } = &mut self.layout {
            *is_distinct = true;
        }
        self
    }

    pub fn is_distinct(&self) -> bool {
        matches!(
            self.layout,
            Layout::String {
                is_distinct: true,
                ..
            }
        )
    }

    /// Returns the bit offset of a bitmap, or zero for another layout.
    pub(super) fn get_bit_offset(&self) -> usize {
        match self.layout {
            Layout::Bits { bit_offset } => bit_offset,
            _ => 0,
        }
    }

    /// Returns the width and base of a fixed-width array, or zeros for another layout.
    pub fn get_width_and_base(&self) -> (usize, i128) {
        match self.layout {
            Layout::Fixed { width, base, .. } => (width, base),
            _ => (0, 0),
        }
    }

    /// Returns the total length of the strings in bytes, or zero for another layout.
    pub fn get_data_length(&self) -> usize {
        match self.layout {
            Layout::String { data_length, .. } => data_length,
            _ => 0,
        }
    }

    pub fn address(&self) -> Address {
        self.buffer.address() + self.byte_offset as u64
    }

    /// Returns the device memory used, in bytes.
    pub fn get_byte_count(&self) -> usize {
        self.buffer.byte_count() + self.get_data_length()
    }
}
