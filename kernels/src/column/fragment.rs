//! Concatenates ranges of device buffers, converting their width and base on the way.

use std::marker::PhantomData;

use bytemuck::{Pod, Zeroable, cast_slice};

use super::Array;
use super::primitives::launch_primitive;
use crate::device::{Address, BLOCK_THREADS};
use crate::error::Result;
use crate::runtime::{Buffer, ExecutionContext};
use crate::types::assert_layout;

/// The maximum number of values that one block of `concat_values` copies.
const MAX_FRAGMENT_ROWS: u64 = 16 << 10;

/// The `format` of a fragment whose values are their own indices.
const SEQUENCE_FORMAT: u64 = 255;

/// Mirrors `Fragment` in `primitives.cuh`, which documents the fields.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct FragmentDescriptor {
    address: Address,
    output_start: u64,
    row_count: u64,
    format: u64,
    addend: [u64; 2],
}

assert_layout!(FragmentDescriptor, size = 48, {
    address: 0, output_start: 8, row_count: 16, format: 24, addend: 32,
});

impl FragmentDescriptor {
    fn new(address: Address, row_count: usize, format: u64, addend: i128) -> Self {
        Self {
            address,
            output_start: 0,
            row_count: row_count as u64,
            format,
            addend: [addend as u64, (addend >> 64) as u64],
        }
    }

    /// Splits a fragment of values into fragments of at most [`MAX_FRAGMENT_ROWS`] rows.
    fn split_by_block(self) -> impl Iterator<Item = Self> {
        (0..self.row_count)
            .step_by(MAX_FRAGMENT_ROWS as usize)
            .map(move |first_row| {
                let row_count = MAX_FRAGMENT_ROWS.min(self.row_count - first_row);
                match self.format {
                    SEQUENCE_FORMAT => Self {
                        row_count,
                        addend: [self.addend[0] + first_row, 0],
                        ..self
                    },
                    width => Self {
                        row_count,
                        address: self.address + first_row * width,
                        ..self
                    },
                }
            })
    }
}

/// Returns the address of byte `offset` of `buffer`. Panics unless `byte_count` bytes follow it.
fn get_checked_address(buffer: &Buffer, offset: usize, byte_count: usize) -> Address {
    assert!(
        byte_count == 0 || offset + byte_count <= buffer.byte_count(),
        "a fragment of {byte_count} bytes at offset {offset} exceeds {buffer:?}"
    );
    buffer.address() + offset as u64
}

/// An input of [`concat_values`]. It borrows the buffer that it reads.
pub(super) struct ValueFragment<'a>(FragmentDescriptor, PhantomData<&'a Buffer>);

impl<'a> ValueFragment<'a> {
    /// Reads `row_count` unsigned values of `width` bytes from byte `offset` of `buffer`, and adds
    /// `addend` to each.
    pub fn from_buffer(
        buffer: &'a Buffer,
        offset: usize,
        row_count: usize,
        width: usize,
        addend: i128,
    ) -> Self {
        let address = get_checked_address(buffer, offset, row_count * width);
        let descriptor = FragmentDescriptor::new(address, row_count, width as u64, addend);
        Self(descriptor, PhantomData)
    }

    /// Yields `row_count` zeros.
    pub fn from_zeros(row_count: usize) -> Self {
        Self(FragmentDescriptor::new(0, row_count, 0, 0), PhantomData)
    }

    /// Yields `row_count` consecutive integers, beginning with `start`.
    pub fn from_sequence(start: i128, row_count: usize) -> Self {
        let descriptor = FragmentDescriptor::new(0, row_count, SEQUENCE_FORMAT, start);
        Self(descriptor, PhantomData)
    }
}

/// An input of [`concat_bits`]. It borrows the buffer that it reads.
pub(super) struct BitFragment<'a>(FragmentDescriptor, PhantomData<&'a Buffer>);

impl<'a> BitFragment<'a> {
    /// Reads the bits of `bitmap`.
    pub fn from_bitmap(bitmap: &'a Array) -> Self {
        let (row_count, bit_offset) = (bitmap.row_count, bitmap.get_bit_offset());
        let byte_count = (bit_offset + row_count).div_ceil(8);
        let address = get_checked_address(&bitmap.buffer, bitmap.byte_offset, byte_count);
        let descriptor = FragmentDescriptor::new(address, row_count, bit_offset as u64, 0);
        Self(descriptor, PhantomData)
    }

    /// Yields `row_count` set bits.
    pub fn from_ones(row_count: usize) -> Self {
        Self(FragmentDescriptor::new(0, row_count, 0, 0), PhantomData)
    }
}

/// The device copy of the non-empty fragments of one concatenation.
struct FragmentList {
    buffer: Buffer,
    fragment_count: usize,
    row_count: usize,
}

impl FragmentList {
    /// Assigns consecutive output ranges to `descriptors`, and copies them to the device.
    fn try_new(
        context: &ExecutionContext,
        descriptors: impl Iterator<Item = FragmentDescriptor>,
    ) -> Result<Self> {
        let mut descriptors: Vec<_> = descriptors
            .filter(|descriptor| descriptor.row_count > 0)
            .collect();
        let mut row_count = 0;
        for descriptor in &mut descriptors {
            descriptor.output_start = row_count;
            row_count += descriptor.row_count;
        }
        Ok(Self {
            buffer: context.copy_to_device(cast_slice(&descriptors))?,
            fragment_count: descriptors.len(),
            row_count: row_count as usize,
        })
    }
}

/// Concatenates `fragments` into a padded buffer with `width` bytes per value.
pub(super) fn concat_values<'a>(
    context: &ExecutionContext,
    fragments: impl IntoIterator<Item = ValueFragment<'a>>,
    width: usize,
) -> Result<Buffer> {
    let descriptors = (fragments.into_iter()).flat_map(|fragment| fragment.0.split_by_block());
    let list = FragmentList::try_new(context, descriptors)?;
    let output = context.allocate_padded(list.row_count * width)?;
    let arguments = [
        list.buffer.address(),
        list.fragment_count as u64,
        output.address(),
        width as u64,
    ];
    let thread_count = list.fragment_count * BLOCK_THREADS;
    // SAFETY: each fragment lies in a buffer borrowed for `'a`, and `output` fits all their rows.
    unsafe { launch_primitive(context, "concat_values", thread_count, &arguments)? };
    Ok(output)
}

/// Concatenates `fragments` into a bitmap whose bits after the last row are zero.
pub(super) fn concat_bits<'a>(
    context: &ExecutionContext,
    fragments: impl IntoIterator<Item = BitFragment<'a>>,
) -> Result<Array> {
    let list = FragmentList::try_new(context, fragments.into_iter().map(|fragment| fragment.0))?;
    let word_count = list.row_count / 32 + 1;
    let output = context.allocate_uninitialized(word_count * 4)?;
    let arguments = [
        list.buffer.address(),
        list.fragment_count as u64,
        output.address(),
        word_count as u64,
    ];
    // SAFETY: each fragment lies in a buffer borrowed for `'a`, and `output` has `word_count` words.
    unsafe { launch_primitive(context, "concat_bits", word_count, &arguments)? };
    Ok(Array::new_bitmap(output, list.row_count))
}
