//! Downloads columns as Arrow arrays. They are transferred in their storage width, and widened on
//! the host.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::builder::make_view;
use arrow::array::{
    ArrayData, ArrayRef, BooleanArray, GenericStringArray, OffsetSizeTrait, StringViewArray,
    make_array,
};
use arrow::buffer::{BooleanBuffer, Buffer as HostBuffer, NullBuffer, OffsetBuffer};
use arrow::datatypes::{ArrowNativeType, DataType};

use super::{Array, DeviceBatch, Layout};
use crate::error::{Error, Result};
use crate::runtime::{Buffer, ExecutionContext, PINNED_BUFFER_BYTES};

/// Downloaded rows in the device's layout. Converting them to Arrow does not use the device.
pub struct HostBatch {
    /// The number of rows.
    pub row_count: usize,
    /// The index of the first row's bit in the first byte of each bitmap.
    bit_offset: usize,
    columns: Vec<HostColumn>,
}

struct HostColumn {
    validity: Option<HostBuffer>,
    values: HostBuffer,
    layout: HostLayout,
}

enum HostLayout {
    Bits,
    Fixed { width: usize, base: i128 },
    String { width: usize, data: HostBuffer },
}

impl DeviceBatch {
    /// Splits the rows into ranges that each approximately fill a pinned buffer.
    pub fn split_download_ranges(&self, context: &ExecutionContext) -> Result<Vec<Range<usize>>> {
        let rows_per_range = (PINNED_BUFFER_BYTES * self.row_count / self.get_byte_count().max(1))
            .clamp(1, 256 << 10);
        let mut pending_ranges: Vec<_> = (0..self.row_count)
            .step_by(rows_per_range)
            .rev()
            .map(|start| start..self.row_count.min(start + rows_per_range))
            .collect();
        let mut ranges = Vec::new();
        while let Some(row_range) = pending_ranges.pop() {
            if row_range.len() > 1 && self.exceeds_i32_offsets(context, &row_range)? {
                let middle = row_range.start.midpoint(row_range.end);
                pending_ranges.extend([middle..row_range.end, row_range.start..middle]);
            } else {
                ranges.push(row_range);
            }
        }
        Ok(ranges)
    }

    /// Whether the strings of a column in `row_range` overflow Arrow's 32-bit offsets.
    fn exceeds_i32_offsets(
        &self,
        context: &ExecutionContext,
        row_range: &Range<usize>,
    ) -> Result<bool> {
        const MAX_BYTES: usize = i32::MAX as usize;
        let arrays = self.columns.iter().map(|column| &column.values);
        for array in arrays.filter(|array| {
            array.get_data_length() > MAX_BYTES
                && array.range.hi as usize * row_range.len() > MAX_BYTES
        }) {
            let offsets = context
                .read_ranges(&[get_value_range(array, row_range)])?
                .swap_remove(0)
                .into();
            if get_data_range(array, &offsets)
                .is_some_and(|(.., byte_count)| byte_count > MAX_BYTES)
            {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Downloads `row_range` as arrays of `data_types`, none of which is a dictionary.
    pub fn download_arrays(
        &self,
        context: &ExecutionContext,
        row_range: Range<usize>,
        data_types: &[DataType],
    ) -> Result<Vec<ArrayRef>> {
        self.copy_to_host(context, row_range)?.to_arrays(data_types)
    }

    /// Downloads `row_range` without converting it to Arrow.
    pub fn copy_to_host(
        &self,
        context: &ExecutionContext,
        row_range: Range<usize>,
    ) -> Result<HostBatch> {
        let iter_arrays = || {
            self.columns
                .iter()
                .flat_map(|column| column.validity.iter().chain([&column.values]))
        };
        let stored_values = context.read_ranges(
            &iter_arrays()
                .map(|array| get_value_range(array, &row_range))
                .collect::<Vec<_>>(),
        )?;
        let stored_values: Vec<_> = stored_values.into_iter().map(HostBuffer::from).collect();
        let data_ranges: Vec<_> = iter_arrays()
            .zip(&stored_values)
            .filter_map(|(array, offsets)| get_data_range(array, offsets))
            .collect();
        let string_data = if data_ranges.is_empty() {
            Vec::new()
        } else {
            context.read_ranges(&data_ranges)?
        };

        let (mut stored_values, mut string_data) = (
            stored_values.into_iter(),
            string_data.into_iter().map(HostBuffer::from),
        );
        let columns = self.columns.iter().map(|column| HostColumn {
            validity: column.validity.as_ref().and_then(|_| stored_values.next()),
            values: stored_values.next().unwrap_or_default(),
            layout: match column.values.layout {
                Layout::Bits { .. } => HostLayout::Bits,
                Layout::Fixed { width, base, .. } => HostLayout::Fixed { width, base },
                Layout::String { width, .. } => HostLayout::String {
                    width,
                    data: string_data.next().unwrap_or_default(),
                },
            },
        });
        Ok(HostBatch {
            row_count: row_range.len(),
            bit_offset: row_range.start % 8,
            columns: columns.collect(),
        })
    }
}

impl HostBatch {
    /// Widens the columns to `data_types`, none of which is a dictionary.
    pub fn to_arrays(&self, data_types: &[DataType]) -> Result<Vec<ArrayRef>> {
        let data_types = data_types.iter().enumerate();
        data_types
            .map(|(index, data_type)| self.to_array(index, data_type))
            .collect()
    }

    /// Widens the column at `column_index` to `data_type`, which is not a dictionary.
    pub fn to_array(&self, column_index: usize, data_type: &DataType) -> Result<ArrayRef> {
        let to_bitmap =
            |bytes: &HostBuffer| BooleanBuffer::new(bytes.clone(), self.bit_offset, self.row_count);
        let column = &self.columns[column_index];
        let nulls = column
            .validity
            .as_ref()
            .map(|bitmap| NullBuffer::new(to_bitmap(bitmap)));
        let nulls = nulls.filter(|nulls| nulls.null_count() > 0);
        let values = &column.values;
        Ok(match column.layout {
            HostLayout::Bits => Arc::new(BooleanArray::new(to_bitmap(values), nulls)),
            HostLayout::Fixed { width, base } => {
                let values = widen_values(
                    values,
                    width,
                    base,
                    data_type.primitive_width().unwrap_or(width),
                );
                let data = ArrayData::builder(data_type.clone())
                    .len(self.row_count)
                    .add_buffer(values)
                    .nulls(nulls);
                make_array(data.build().map_err(|error| {
                    Error::Internal(format!(
                        "column {column_index} is not a valid {data_type} array: {error}"
                    ))
                })?)
            }
            HostLayout::String { width, ref data } => {
                let offsets =
                    widen_values(values, width, -(read_offset(values, width, 0) as i128), 8);
                build_string_array(offsets.typed_data(), data.clone(), nulls, data_type)
            }
        })
    }
}

/// Returns the `(buffer, offset, byte_count)` of the values or string offsets in `row_range`.
fn get_value_range<'a>(array: &'a Array, row_range: &Range<usize>) -> (&'a Buffer, usize, usize) {
    let (start, end) = match array.layout {
        Layout::Bits { .. } => (row_range.start / 8, row_range.end.div_ceil(8)),
        Layout::Fixed { width, .. } => (row_range.start * width, row_range.end * width),
        Layout::String { width, .. } => (row_range.start * width, (row_range.end + 1) * width),
    };
    (&array.buffer, start, end - start)
}

fn read_offset(offsets: &HostBuffer, width: usize, index: usize) -> usize {
    if width == 4 {
        offsets.typed_data::<u32>()[index] as usize
    } else {
        offsets.typed_data::<u64>()[index] as usize
    }
}

/// Returns the `(buffer, offset, byte_count)` of the strings between the downloaded `offsets`, or
/// `None` if `array` is not a string array.
fn get_data_range<'a>(
    array: &'a Array,
    offsets: &HostBuffer,
) -> Option<(&'a Buffer, usize, usize)> {
    let Layout::String { width, data, .. } = &array.layout else {
        return None;
    };
    let [start, end] =
        [0, offsets.len() / width - 1].map(|index| read_offset(offsets, *width, index));
    Some((data, start, end - start))
}

/// Adds `base` to unsigned values of `width` bytes, giving values of `output_width` bytes.
fn widen_values(
    stored_values: &HostBuffer,
    width: usize,
    base: i128,
    output_width: usize,
) -> HostBuffer {
    fn convert_values<S: ArrowNativeType + Into<i128>>(
        stored_values: &HostBuffer,
        base: i128,
        output_width: usize,
    ) -> HostBuffer {
        let values = stored_values
            .typed_data::<S>()
            .iter()
            .map(|value| base.wrapping_add((*value).into()));
        match output_width {
            1 => HostBuffer::from_vec(values.map(|value| value as u8).collect()),
            2 => HostBuffer::from_vec(values.map(|value| value as u16).collect()),
            4 => HostBuffer::from_vec(values.map(|value| value as u32).collect()),
            8 => HostBuffer::from_vec(values.map(|value| value as u64).collect()),
            _ => HostBuffer::from_vec(values.collect()),
        }
    }
    match width {
        _ if width == output_width && base == 0 => stored_values.clone(),
        1 => convert_values::<u8>(stored_values, base, output_width),
        2 => convert_values::<u16>(stored_values, base, output_width),
        4 => convert_values::<u32>(stored_values, base, output_width),
        8 => convert_values::<u64>(stored_values, base, output_width),
        _ => convert_values::<i128>(stored_values, base, output_width),
    }
}

/// `offsets` ascend from zero to the length of `data`. Kernels split strings only at character
/// boundaries, so `data` is valid UTF-8 between any two offsets.
fn build_string_array(
    offsets: &[u64],
    data: HostBuffer,
    nulls: Option<NullBuffer>,
    data_type: &DataType,
) -> ArrayRef {
    fn build_contiguous_array<O: OffsetSizeTrait>(
        offsets: &[u64],
        data: HostBuffer,
        nulls: Option<NullBuffer>,
    ) -> ArrayRef {
        let offsets = OffsetBuffer::new(
            offsets
                .iter()
                .map(|offset| O::usize_as(*offset as usize))
                .collect(),
        );
        // SAFETY: the offsets are in bounds and delimit valid UTF-8, as `build_string_array` states.
        Arc::new(unsafe { GenericStringArray::new_unchecked(offsets, data, nulls) })
    }
    match data_type {
        DataType::Utf8 => build_contiguous_array::<i32>(offsets, data, nulls),
        DataType::LargeUtf8 => build_contiguous_array::<i64>(offsets, data, nulls),
        _ => {
            let create_view = |bounds: &[u64]| {
                make_view(
                    &data[bounds[0] as usize..bounds[1] as usize],
                    0,
                    bounds[0] as u32,
                )
            };
            let views = offsets.windows(2).map(create_view).collect();
            // SAFETY: each view was created from its range of `data`, which is valid UTF-8.
            Arc::new(unsafe { StringViewArray::new_unchecked(views, vec![data], nulls) })
        }
    }
}
