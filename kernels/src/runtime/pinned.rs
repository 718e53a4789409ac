//! Pools of page-locked host buffers, which stage all bulk transfers over PCIe.
//!
//! Pinning memory is 20 times slower than a transfer, so buffers are allocated on demand and reused.

use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::Arc;

use parking_lot::{Condvar, Mutex};

use crate::device::Device;
use crate::error::Result;

/// The size of a buffer in the bulk pool. A copy of this size reaches the full PCIe bandwidth.
pub(crate) const PINNED_BUFFER_BYTES: usize = 4 << 20;

struct PinnedAllocation {
    device: Arc<dyn Device>,
    pointer: NonNull<u8>,
    byte_count: usize,
}

// SAFETY: the memory is owned, and any thread may use and free it.
unsafe impl Send for PinnedAllocation {}

impl Drop for PinnedAllocation {
    fn drop(&mut self) {
        // SAFETY: this device allocated the memory, and every copy from or to it has completed.
        unsafe { self.device.free_pinned(self.pointer, self.byte_count) };
    }
}

#[derive(Default)]
struct PoolState {
    idle_allocations: Vec<PinnedAllocation>,
    acquired_count: usize,
}

/// A bounded pool of pinned buffers of `buffer_bytes` bytes each.
pub(crate) struct PinnedBufferPool {
    device: Arc<dyn Device>,
    buffer_bytes: usize,
    max_acquired_count: usize,
    state: Mutex<PoolState>,
    buffer_released: Condvar,
}

impl PinnedBufferPool {
    pub fn new(device: Arc<dyn Device>, buffer_bytes: usize, max_acquired_count: usize) -> Self {
        Self {
            device,
            buffer_bytes,
            max_acquired_count,
            state: Mutex::default(),
            buffer_released: Condvar::new(),
        }
    }

    pub fn buffer_bytes(&self) -> usize {
        self.buffer_bytes
    }

    /// Blocks until a buffer is available. To avoid deadlock, a thread may hold only one at a time.
    pub fn acquire_buffer(&self) -> Result<PinnedBuffer<'_>> {
        let mut state = self.state.lock();
        self.buffer_released.wait_while(&mut state, |state| {
            state.acquired_count == self.max_acquired_count
        });
        state.acquired_count += 1;
        let mut buffer = PinnedBuffer {
            pool: self,
            allocation: state.idle_allocations.pop(),
        };
        drop(state);
        buffer.ensure_capacity(self.buffer_bytes)?;
        Ok(buffer)
    }
}

/// A buffer acquired from a [`PinnedBufferPool`], aligned for any integer type.
pub(crate) struct PinnedBuffer<'a> {
    pool: &'a PinnedBufferPool,
    allocation: Option<PinnedAllocation>,
}

impl PinnedBuffer<'_> {
    /// Reallocates the buffer, discarding its contents, if it has fewer than `byte_count` bytes.
    pub fn ensure_capacity(&mut self, byte_count: usize) -> Result<()> {
        if self.len() < byte_count {
            let device = self.pool.device.clone();
            let byte_count = byte_count.next_multiple_of(4096);
            self.allocation = Some(PinnedAllocation {
                pointer: device.allocate_pinned(byte_count)?,
                device,
                byte_count,
            });
        }
        Ok(())
    }

    fn as_raw_slice(&self) -> NonNull<[u8]> {
        let (pointer, length) = match &self.allocation {
            Some(allocation) => (allocation.pointer, allocation.byte_count),
            None => (NonNull::dangling(), 0),
        };
        NonNull::slice_from_raw_parts(pointer, length)
    }
}

impl Deref for PinnedBuffer<'_> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the buffer owns these bytes, and they were zeroed when allocated.
        unsafe { self.as_raw_slice().as_ref() }
    }
}

impl DerefMut for PinnedBuffer<'_> {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `deref`, and the buffer is borrowed exclusively.
        unsafe { self.as_raw_slice().as_mut() }
    }
}

impl Drop for PinnedBuffer<'_> {
    fn drop(&mut self) {
        let reusable_allocation = (self.allocation.take())
            .filter(|allocation| allocation.byte_count == self.pool.buffer_bytes);
        let mut state = self.pool.state.lock();
        state.idle_allocations.extend(reusable_allocation);
        state.acquired_count -= 1;
        self.pool.buffer_released.notify_one();
    }
}
