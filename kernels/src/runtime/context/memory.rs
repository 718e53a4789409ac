//! The allocations and copies of an execution context.

use std::sync::atomic::Ordering::Relaxed;

use arrow::buffer::MutableBuffer;

use super::{ExecutionContext, PADDING_BYTES};
use crate::device::Address;
use crate::error::{Error, Result};
use crate::runtime::Buffer;

impl ExecutionContext {
    /// Returns the bytes that an operator may use: three quarters of what the memory limit leaves
    /// after evicting idle resident columns. The remainder is for the chunks in flight.
    pub(crate) fn get_available_bytes(&self) -> usize {
        let used_bytes = self.gpu.memory.get_used_bytes();
        let required_bytes = used_bytes.saturating_sub(self.gpu.cache.get_evictable_bytes());
        self.settings.memory_limit.saturating_sub(required_bytes) / 4 * 3
    }

    /// Calls `try_allocate` with the memory limit, and evicts resident columns until its
    /// allocation of `byte_count` bytes succeeds. Running queries have priority over the cache.
    fn allocate_with_eviction(
        &self,
        byte_count: usize,
        try_allocate: impl Fn(usize) -> Result<Buffer>,
    ) -> Result<Buffer> {
        let limit = self.settings.memory_limit;
        loop {
            match try_allocate(limit) {
                Err(Error::OutOfMemory { .. })
                    if byte_count <= limit && self.gpu.cache.evict_entry() => {}
                result => return result,
            }
        }
    }

    /// Allocates at least `byte_count` uninitialized bytes.
    pub(crate) fn allocate_uninitialized(&self, byte_count: usize) -> Result<Buffer> {
        let byte_count = byte_count.max(1).next_multiple_of(16);
        self.allocate_with_eviction(byte_count, |limit| {
            self.gpu.memory.allocate_buffer(byte_count, limit)
        })
    }

    /// Allocates `byte_count` uninitialized bytes followed by zero padding.
    pub(crate) fn allocate_padded(&self, byte_count: usize) -> Result<Buffer> {
        self.allocate_zeroed_from(byte_count, byte_count + PADDING_BYTES)
    }

    /// Allocates `byte_count` zero bytes followed by zero padding.
    pub(crate) fn allocate_zeroed(&self, byte_count: usize) -> Result<Buffer> {
        self.allocate_zeroed_from(0, byte_count + PADDING_BYTES)
    }

    fn allocate_zeroed_from(&self, offset: usize, byte_count: usize) -> Result<Buffer> {
        let buffer = self.allocate_uninitialized(byte_count)?;
        let (address, length) = (
            buffer.address() + offset as u64,
            buffer.byte_count() - offset,
        );
        // SAFETY: the range starts inside the new allocation and ends at its end.
        unsafe { self.gpu.device.fill_zeros(address, length)? };
        Ok(buffer)
    }

    /// Copies `bytes` to a new buffer. For small inputs, which need not be pinned.
    pub(crate) fn copy_to_device(&self, bytes: &[u8]) -> Result<Buffer> {
        let buffer = self.allocate_uninitialized(bytes.len())?;
        // SAFETY: the allocation is new, and has at least `bytes.len()` bytes.
        unsafe { self.gpu.device.write(buffer.address(), bytes)? };
        Ok(buffer)
    }

    /// Returns the address of a padded device copy of `bytes`, which lives as long as the context.
    pub(crate) fn intern_constant(&self, bytes: &[u8]) -> Result<Address> {
        let mut constants = self.constants.lock();
        if let Some(buffer) = constants.get(bytes) {
            return Ok(buffer.address());
        }
        let buffer = self.copy_to_device(&[bytes, &[0; PADDING_BYTES]].concat())?;
        Ok(constants.entry(bytes.into()).or_insert(buffer).address())
    }

    /// Copies `pinned_bytes`, whose length is a nonzero multiple of 16, to a new buffer.
    pub(crate) fn upload_pinned(&self, pinned_bytes: &[u8]) -> Result<Buffer> {
        let byte_count = pinned_bytes.len();
        self.stats.upload_bytes.fetch_add(byte_count, Relaxed);
        self.allocate_with_eviction(byte_count, |limit| {
            self.gpu.memory.upload_buffer(pinned_bytes, limit)
        })
    }

    /// Copies each `(buffer, offset, byte_count)` of `ranges` to the host, after all queued kernels
    /// have finished.
    pub(crate) fn read_ranges(
        &self,
        ranges: &[(&Buffer, usize, usize)],
    ) -> Result<Vec<MutableBuffer>> {
        let total_bytes: usize = ranges.iter().map(|(.., byte_count)| byte_count).sum();
        self.stats.download_bytes.fetch_add(total_bytes, Relaxed);
        let pool = if total_bytes <= self.gpu.small_pool.buffer_bytes() {
            &self.gpu.small_pool
        } else {
            &self.gpu.bulk_pool
        };
        let mut pinned = pool.acquire_buffer()?;
        let mut outputs: Vec<_> = ranges
            .iter()
            .map(|(.., byte_count)| MutableBuffer::with_capacity(*byte_count))
            .collect();
        // Each iteration downloads as many of the remaining bytes as fit the pinned buffer.
        loop {
            let mut unused_bytes = &mut pinned[..];
            let (mut copies, mut destinations) = (Vec::new(), Vec::new());
            for ((buffer, offset, byte_count), output) in ranges.iter().zip(&mut outputs) {
                assert!(
                    offset + byte_count <= buffer.byte_count(),
                    "a read of {byte_count} bytes at offset {offset} exceeds {buffer:?}"
                );
                let length = unused_bytes.len().min(byte_count - output.len());
                let staging = unused_bytes.split_off_mut(..length);
                if let Some(staging) = staging.filter(|staging| !staging.is_empty()) {
                    copies.push((buffer.address() + (offset + output.len()) as u64, staging));
                    destinations.push(output);
                }
            }
            if copies.is_empty() {
                return Ok(outputs);
            }
            // SAFETY: each range was checked against its buffer.
            unsafe { self.gpu.device.download(&mut copies)? };
            for ((_, staging), output) in copies.iter().zip(destinations) {
                output.extend_from_slice(staging);
            }
        }
    }

    /// Returns the 64-bit word at `index` of `buffer`.
    pub(crate) fn read_word(&self, buffer: &Buffer, index: usize) -> Result<u64> {
        Ok(self.read_ranges(&[(buffer, index * 8, 8)])?[0].typed_data::<u64>()[0])
    }
}
