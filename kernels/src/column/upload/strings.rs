//! Copies Arrow's string layouts to contiguous bytes with 32-bit offsets.

use arrow::array::{
    Array as ArrowArray, AsArray, GenericStringArray, OffsetSizeTrait, StringViewArray,
};
use arrow::datatypes::DataType;

/// A string of at most this length is copied as this many bytes, which is faster than a copy of
/// variable length.
pub(super) const FIXED_COPY_BYTES: usize = 48;

/// The maximum length of a string that a view stores inline.
const MAX_INLINE_LENGTH: usize = 12;

/// Returns the bytes that the rows of `array` reference.
pub(super) fn get_string_data<O: OffsetSizeTrait>(array: &GenericStringArray<O>) -> &[u8] {
    let offsets = array.value_offsets();
    &array.value_data()[offsets[0].as_usize()..offsets[array.len()].as_usize()]
}

/// Copies the strings of `array` to `output`, and writes one more offset than rows to `offsets`.
/// `output` must have [`FIXED_COPY_BYTES`] bytes of spare capacity.
pub(super) fn copy_strings(array: &dyn ArrowArray, offsets: &mut [u32], output: &mut [u8]) {
    match array.data_type() {
        DataType::Utf8 => copy_contiguous_strings(array.as_string::<i32>(), offsets, output),
        DataType::LargeUtf8 => copy_contiguous_strings(array.as_string::<i64>(), offsets, output),
        _ => copy_string_views(array.as_string_view(), offsets, output),
    }
}

fn copy_contiguous_strings<O: OffsetSizeTrait>(
    array: &GenericStringArray<O>,
    offsets: &mut [u32],
    output: &mut [u8],
) {
    let (data, first_offset) = (get_string_data(array), array.value_offsets()[0]);
    output[..data.len()].copy_from_slice(data);
    for (offset, input_offset) in offsets.iter_mut().zip(array.value_offsets()) {
        *offset = (*input_offset - first_offset).as_usize() as u32;
    }
}

fn copy_string_views(array: &StringViewArray, offsets: &mut [u32], output: &mut [u8]) {
    let buffers: Vec<&[u8]> = array
        .data_buffers()
        .iter()
        .map(|buffer| buffer.as_slice())
        .collect();
    let nulls = array.nulls();
    let mut end = 0;
    offsets[0] = 0;
    for (row, (view, offset)) in array.views().iter().zip(&mut offsets[1..]).enumerate() {
        let length = if nulls.is_some_and(|nulls| nulls.is_null(row)) {
            0
        } else {
            *view as u32 as usize
        };
        if length <= MAX_INLINE_LENGTH {
            output[end..end + 16].copy_from_slice(&(*view >> 32).to_le_bytes());
        } else {
            let source = &buffers[(*view >> 64) as u32 as usize][(*view >> 96) as usize..];
            match source.first_chunk::<FIXED_COPY_BYTES>() {
                Some(prefix) if length <= FIXED_COPY_BYTES => {
                    output[end..end + FIXED_COPY_BYTES].copy_from_slice(prefix)
                }
                _ => output[end..end + length].copy_from_slice(&source[..length]),
            }
        }
        end += length;
        *offset = end as u32;
    }
}
