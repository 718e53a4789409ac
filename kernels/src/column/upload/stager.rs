//! Packs slices of Arrow arrays into a pinned buffer, and uploads it whenever it is full.

use std::sync::atomic::Ordering::Relaxed;

use arrow::array::{Array as ArrowArray, ArrayRef, AsArray};
use arrow::buffer::{BooleanBuffer, NullBuffer};
use arrow::compute::take;
use arrow::datatypes::{ArrowNativeType, DataType};
use bytemuck::{Pod, cast_slice_mut};

use super::estimate_upload_bytes;
use super::strings::{FIXED_COPY_BYTES, copy_strings};
use crate::column::{Array, Column, Layout};
use crate::error::{Error, Result};
use crate::runtime::{Buffer, ExecutionContext, PINNED_BUFFER_BYTES, PinnedBuffer};
use crate::types::{PhysicalType, ValueRange, get_physical_type};

/// A slice of this many rows stays in the CPU cache between measuring its range and copying it.
const SLICE_ROWS: usize = 16 << 10;

/// Uploads the arrays of each of `columns`, and returns the slices of each column.
pub(super) fn upload_columns<'a>(
    context: &ExecutionContext,
    columns: impl IntoIterator<Item = impl IntoIterator<Item = &'a ArrayRef>>,
) -> Result<Vec<Vec<Column>>> {
    let mut stager = Stager {
        context,
        pinned: context.gpu.bulk_pool.acquire_buffer()?,
        used_bytes: 0,
        slices: Vec::new(),
        uploaded_slice_count: 0,
        input_bytes: 0,
        last_dictionary: None,
    };
    let mut slice_counts = Vec::new();
    for arrays in columns {
        let first_slice_index = stager.slices.len();
        for array in arrays {
            for start in (0..array.len()).step_by(SLICE_ROWS) {
                stager.add_slice(&array.slice(start, SLICE_ROWS.min(array.len() - start)))?;
            }
        }
        slice_counts.push(stager.slices.len() - first_slice_index);
    }
    stager.flush_buffer()?;
    context
        .stats
        .input_bytes
        .fetch_add(stager.input_bytes, Relaxed);
    let mut slices = stager.slices.into_iter();
    Ok(slice_counts
        .into_iter()
        .map(|slice_count| slices.by_ref().take(slice_count).collect())
        .collect())
}

struct Stager<'a> {
    context: &'a ExecutionContext,
    pinned: PinnedBuffer<'a>,
    used_bytes: usize,
    /// The arrays of a slice have an empty buffer until the slice is uploaded.
    slices: Vec<Column>,
    uploaded_slice_count: usize,
    input_bytes: usize,
    /// The last dictionary, and the index of a slice that holds it. Consecutive batches often
    /// share a dictionary.
    last_dictionary: Option<(ArrayRef, usize)>,
}

impl Stager<'_> {
    /// Uploads the pinned buffer, and assigns the device buffer to the pending slices.
    fn flush_buffer(&mut self) -> Result<()> {
        if self.used_bytes == 0 {
            return Ok(());
        }
        let buffer = self
            .context
            .upload_pinned(&self.pinned[..self.used_bytes])?;
        for slice in &mut self.slices[self.uploaded_slice_count..] {
            let arrays = [&mut slice.values]
                .into_iter()
                .chain(&mut slice.validity)
                .chain(&mut slice.dictionary);
            for array in arrays.filter(|array| array.buffer.byte_count() == 0) {
                array.buffer = buffer.clone();
                if let Layout::String { data, .. } = &mut array.layout {
                    *data = buffer.clone();
                }
            }
        }
        (self.used_bytes, self.uploaded_slice_count) = (0, self.slices.len());
        Ok(())
    }

    /// Ensures capacity for a slice of `row_count` rows with `value_bytes` bytes of values.
    fn reserve_capacity(&mut self, row_count: usize, value_bytes: usize) -> Result<()> {
        let required_bytes = value_bytes + row_count / 8 + FIXED_COPY_BYTES + 128;
        if self.used_bytes + required_bytes > self.pinned.len() {
            self.flush_buffer()?;
        }
        self.pinned.ensure_capacity(required_bytes)
    }

    /// Allocates `byte_count` bytes in the pinned buffer. Returns their offset and the bytes.
    fn allocate_bytes(&mut self, byte_count: usize) -> (usize, &mut [u8]) {
        let offset = self.used_bytes;
        self.used_bytes += byte_count.max(1).next_multiple_of(16);
        (offset, &mut self.pinned[offset..offset + byte_count])
    }

    fn add_slice(&mut self, array: &ArrayRef) -> Result<()> {
        let nulls = array.logical_nulls().filter(|nulls| nulls.null_count() > 0);
        let (row_count, data_type) = (array.len(), array.data_type());
        let (physical_type, range) = get_physical_type(data_type).ok_or_else(|| {
            Error::Unsupported(format!(
                "the type {data_type} cannot be uploaded to the GPU"
            ))
        })?;
        let mut dictionary = None;
        let values = if let Some(encoded) = array.as_any_dictionary_opt() {
            let entries = encoded.values();
            let existing_index = (self.last_dictionary.as_ref())
                .filter(|(last_entries, _)| last_entries.to_data().ptr_eq(&entries.to_data()))
                .map(|(_, slice_index)| *slice_index);
            let entry_bytes = get_max_string_bytes(entries);
            if existing_index.is_none()
                && (entries.is_empty()
                    || entries.len() > row_count
                    || entry_bytes > PINNED_BUFFER_BYTES / 2)
            {
                // This fails if the decoded strings overflow the offset type.
                let decoded = take(entries, encoded.keys(), None).map_err(|error| {
                    Error::Unsupported(format!("cannot decode a {data_type} array: {error}"))
                })?;
                return self.add_slice(&decoded);
            }
            let new_entry_bytes = if existing_index.is_some() {
                0
            } else {
                entry_bytes
            };
            self.reserve_capacity(row_count, row_count * 8 + new_entry_bytes)?;
            dictionary = match existing_index {
                Some(slice_index) => self.slices[slice_index].dictionary.clone(),
                None => Some(self.stage_strings(entries)?),
            };
            self.last_dictionary = Some((entries.clone(), self.slices.len()));
            // Only a NULL row can have a negative key, so all keys can be read as unsigned.
            self.stage_integers(encoded.keys(), false, nulls.as_ref())
        } else if physical_type == PhysicalType::String {
            let byte_count = get_max_string_bytes(array);
            if byte_count > PINNED_BUFFER_BYTES / 2 && row_count > 1 {
                let middle = row_count / 2;
                self.add_slice(&array.slice(0, middle))?;
                return self.add_slice(&array.slice(middle, row_count - middle));
            }
            self.reserve_capacity(row_count, byte_count)?;
            self.stage_strings(array)?
        } else if physical_type == PhysicalType::Bool {
            self.reserve_capacity(row_count, row_count / 8)?;
            self.stage_bitmap(array.as_boolean().values())
        } else {
            self.reserve_capacity(row_count, estimate_upload_bytes(array))?;
            match physical_type {
                PhysicalType::Int => self.stage_integers(array, range.lo < 0, nulls.as_ref()),
                PhysicalType::F32 => self.stage_floats(array, physical_type, f32::is_nan),
                _ => self.stage_floats(array, physical_type, f64::is_nan),
            }
        };
        let validity = nulls.map(|nulls| self.stage_bitmap(nulls.inner()));
        self.slices.push(Column {
            values,
            validity,
            dictionary,
        });
        Ok(())
    }

    /// Copies whole bytes. Concatenation on the device masks the undefined bits at both ends.
    fn stage_bitmap(&mut self, bits: &BooleanBuffer) -> Array {
        let bytes = &bits.values()[bits.offset() / 8..(bits.offset() + bits.len()).div_ceil(8)];
        self.input_bytes += bytes.len();
        let (byte_offset, output) = self.allocate_bytes(bytes.len());
        output.copy_from_slice(bytes);
        Array {
            byte_offset,
            layout: Layout::Bits {
                bit_offset: bits.offset() % 8,
            },
            ..Array::new_bitmap(Buffer::default(), bits.len())
        }
    }

    fn stage_floats<T: ArrowNativeType + Pod>(
        &mut self,
        array: &dyn ArrowArray,
        physical_type: PhysicalType,
        is_nan: impl Fn(T) -> bool,
    ) -> Array {
        let (data, row_count, width) = (array.to_data(), array.len(), size_of::<T>());
        let values = &data.buffer::<T>(0)[..row_count];
        self.input_bytes += size_of_val(values);
        let (byte_offset, output) = self.allocate_bytes(size_of_val(values));
        cast_slice_mut(output).copy_from_slice(values);
        let has_nan = values
            .iter()
            .fold(false, |has_nan, value| has_nan | is_nan(*value));
        Array {
            byte_offset,
            ..Array::new_fixed_width(
                Buffer::default(),
                row_count,
                width,
                physical_type,
                ValueRange::ANY,
                0,
            )
        }
        .with_nan(has_nan)
    }

    fn stage_integers(
        &mut self,
        array: &dyn ArrowArray,
        is_signed: bool,
        nulls: Option<&NullBuffer>,
    ) -> Array {
        match (array.data_type().primitive_width(), is_signed) {
            (Some(1), true) => self.stage_typed_integers::<i8>(array, nulls),
            (Some(2), true) => self.stage_typed_integers::<i16>(array, nulls),
            (Some(4), true) => self.stage_typed_integers::<i32>(array, nulls),
            (Some(8), true) => self.stage_typed_integers::<i64>(array, nulls),
            (Some(1), false) => self.stage_typed_integers::<u8>(array, nulls),
            (Some(2), false) => self.stage_typed_integers::<u16>(array, nulls),
            (Some(4), false) => self.stage_typed_integers::<u32>(array, nulls),
            (Some(8), false) => self.stage_typed_integers::<u64>(array, nulls),
            _ => self.stage_typed_integers::<i128>(array, nulls),
        }
    }

    fn stage_typed_integers<T: ArrowNativeType + Ord + Into<i128>>(
        &mut self,
        array: &dyn ArrowArray,
        nulls: Option<&NullBuffer>,
    ) -> Array {
        let (data, row_count) = (array.to_data(), array.len());
        let values = &data.buffer::<T>(0)[..row_count];
        self.input_bytes += size_of_val(values);
        let range = match nulls {
            Some(nulls) => measure_range(nulls.valid_indices().map(|row| values[row])),
            None => measure_range(values.iter().copied()),
        };
        let range = range.unwrap_or(ValueRange::from_value(0));
        let (width, base) = (range.get_byte_width(), range.lo);
        let (byte_offset, output) = self.allocate_bytes(row_count * width);
        match width {
            1 => narrow_values(values, base, output, |value| value as u8),
            2 => narrow_values(values, base, output, |value| value as u16),
            4 => narrow_values(values, base, output, |value| value as u32),
            8 => narrow_values(values, base, output, |value| value as u64),
            _ => narrow_values(values, base, output, |value| value),
        }
        Array {
            byte_offset,
            ..Array::new_fixed_width(
                Buffer::default(),
                row_count,
                width,
                PhysicalType::Int,
                range,
                base,
            )
        }
    }

    fn stage_strings(&mut self, array: &dyn ArrowArray) -> Result<Array> {
        let row_count = array.len();
        let offset_bytes = (row_count + 1) * 4;
        let (byte_offset, _) = self.allocate_bytes(offset_bytes);
        let (allocated, output) = self.pinned.split_at_mut(self.used_bytes);
        if output.len() > u32::MAX as usize {
            return Err(Error::Unsupported(
                "a string of 4 GiB or more cannot be uploaded to the GPU".into(),
            ));
        }
        let offsets = cast_slice_mut::<_, u32>(&mut allocated[byte_offset..][..offset_bytes]);
        copy_strings(array, offsets, output);
        let data_length = offsets[row_count] as usize;
        let lengths = offsets.windows(2).map(|bounds| bounds[1] - bounds[0]);
        let max_length = lengths.max().unwrap_or(0);
        let input_bytes_per_row = match array.data_type() {
            DataType::Utf8View => 16,
            _ => 4,
        };
        self.input_bytes += data_length + row_count * input_bytes_per_row;
        let (data_offset, _) = self.allocate_bytes(data_length);
        let layout = Layout::String {
            width: 4,
            data: Buffer::default(),
            data_offset,
            data_length,
            is_distinct: false,
        };
        Ok(Array {
            physical_type: PhysicalType::String,
            row_count,
            range: ValueRange::new(0, max_length.into()),
            buffer: Buffer::default(),
            byte_offset,
            layout,
        })
    }
}

/// Returns the range of `values`, or `None` if there are none.
fn measure_range<T: Copy + Ord + Into<i128>>(
    mut values: impl Iterator<Item = T>,
) -> Option<ValueRange> {
    let first = values.next()?;
    let (min, max) = values.fold((first, first), |(min, max), value| {
        (min.min(value), max.max(value))
    });
    Some(ValueRange::new(min.into(), max.into()))
}

/// Writes `truncate_value(value - base)` to `output` for each of `values`.
fn narrow_values<T: Copy + Into<i128>, N: Pod>(
    values: &[T],
    base: i128,
    output: &mut [u8],
    truncate_value: impl Fn(i128) -> N,
) {
    for (narrowed, value) in cast_slice_mut(output).iter_mut().zip(values) {
        *narrowed = truncate_value((*value).into().wrapping_sub(base));
    }
}

/// Returns an upper bound of the bytes that a string array occupies in the pinned buffer.
fn get_max_string_bytes(array: &dyn ArrowArray) -> usize {
    match array.as_string_view_opt() {
        Some(views) => views.lengths().map(|length| length as usize + 4).sum(),
        None => estimate_upload_bytes(array),
    }
}
