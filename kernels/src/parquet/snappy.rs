//! Decompresses a batch of Snappy pages on the device.

use bytemuck::{Pod, Zeroable, cast_slice};

use super::{SNAPPY_PROGRAM, WARP_THREADS};
use crate::device::{Address, BLOCK_THREADS};
use crate::error::Result;
use crate::runtime::{Buffer, ExecutionContext};
use crate::types::assert_layout;

const FRAGMENT_BYTES: usize = 1 << 16;

/// Mirrors `SnappyStream` in `parquet_snappy.cuh`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct SnappyStream {
    input: Address,
    output: Address,
    input_size: u32,
    output_size: u32,
    first_fragment: u32,
    row_group_index: u32,
    is_unsplittable: u64,
}

assert_layout!(SnappyStream, size = 40, {
    input: 0, output: 8, input_size: 16, output_size: 20, first_fragment: 24, row_group_index: 28,
    is_unsplittable: 32,
});

/// The output buffer for decompressed pages, and the streams to decompress into it.
pub(super) struct SnappyDecompressor {
    output: Buffer,
    used_byte_count: usize,
    streams: Vec<SnappyStream>,
    /// The stream index of each fragment.
    stream_indices: Vec<u32>,
}

impl SnappyDecompressor {
    /// Allocates the output for pages whose decompressed sizes are `sizes`.
    pub fn new(context: &ExecutionContext, sizes: impl Iterator<Item = usize>) -> Result<Self> {
        Ok(Self {
            output: context.allocate_padded(sizes.map(Self::get_padded_size).sum())?,
            used_byte_count: 0,
            streams: Vec::new(),
            stream_indices: Vec::new(),
        })
    }

    fn get_padded_size(size: usize) -> usize {
        size.next_multiple_of(32)
    }

    /// Adds the next page, and returns the address of its decompressed bytes.
    ///
    /// # Safety
    /// `input` must be the address of `input_size` bytes in a padded buffer that lives until
    /// [`Self::decompress_pages`] returns, and `output_size` must be the next of the sizes passed
    /// to [`Self::new`].
    pub unsafe fn add_page(
        &mut self,
        input: Address,
        input_size: usize,
        output_size: usize,
        row_group_index: usize,
    ) -> Address {
        let (output, stream_index) = (
            self.output.address() + self.used_byte_count as u64,
            self.streams.len(),
        );
        self.used_byte_count += Self::get_padded_size(output_size);
        self.streams.push(SnappyStream {
            input,
            output,
            input_size: input_size as u32,
            output_size: output_size as u32,
            first_fragment: self.stream_indices.len() as u32,
            row_group_index: row_group_index as u32,
            is_unsplittable: 0,
        });
        let fragment_count = self.stream_indices.len() + output_size.div_ceil(FRAGMENT_BYTES);
        self.stream_indices
            .resize(fragment_count, stream_index as u32);
        output
    }

    /// Decompresses all pages and returns the output buffer. For a corrupt page, writes its row
    /// group index plus one to `error_address`.
    ///
    /// # Safety
    /// `error_address` must be the address of a 64-bit word in a live buffer.
    pub unsafe fn decompress_pages(
        self,
        context: &ExecutionContext,
        error_address: Address,
    ) -> Result<Buffer> {
        let (stream_count, fragment_count) = (self.streams.len(), self.stream_indices.len());
        if stream_count == 0 {
            return Ok(self.output);
        }
        let streams = context.copy_to_device(cast_slice(&self.streams))?;
        let stream_indices = context.copy_to_device(cast_slice(&self.stream_indices))?;
        let (fragment_offsets, task_counter) = (
            context.allocate_zeroed(fragment_count * 4)?,
            context.allocate_zeroed(4)?,
        );
        if fragment_count > stream_count {
            let arguments = [
                streams.address(),
                stream_count as u64,
                fragment_offsets.address(),
            ];
            // SAFETY: `streams` has `stream_count` entries, valid by the contract of `add_page`,
            // and `fragment_offsets` has one entry per fragment.
            unsafe {
                context.launch_fixed_kernel(
                    &SNAPPY_PROGRAM,
                    "find_fragment_offsets",
                    stream_count * BLOCK_THREADS,
                    &arguments,
                )?
            };
        }
        let arguments = [
            streams.address(),
            stream_indices.address(),
            fragment_count as u64,
            fragment_offsets.address(),
            task_counter.address(),
        ];
        // SAFETY: the streams are valid by the contract of `add_page`, and `stream_indices` and
        // `fragment_offsets` have one entry per fragment.
        unsafe {
            context.launch_fixed_kernel(
                &SNAPPY_PROGRAM,
                "decompress_fragments",
                fragment_count * WARP_THREADS,
                &arguments,
            )?
        };
        let arguments = [streams.address(), stream_count as u64, error_address];
        // SAFETY: the streams are valid by the contract of `add_page`, and `error_address` by that
        // of `decompress_pages`.
        unsafe {
            context.launch_fixed_kernel(
                &SNAPPY_PROGRAM,
                "decompress_unsplittable_streams",
                stream_count * WARP_THREADS,
                &arguments,
            )?
        };
        Ok(self.output)
    }
}
