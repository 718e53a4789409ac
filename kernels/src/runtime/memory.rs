//! Reference-counted device buffers, and the accounting of their memory.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::device::{Address, Device};
use crate::error::{Error, Result};

/// Allocates buffers on one device, and counts the bytes that the process holds there.
pub(crate) struct DeviceAllocator {
    device: Arc<dyn Device>,
    used_bytes: AtomicUsize,
}

impl DeviceAllocator {
    pub fn new(device: Arc<dyn Device>) -> Arc<Self> {
        Arc::new(Self {
            device,
            used_bytes: AtomicUsize::new(0),
        })
    }

    pub fn get_used_bytes(&self) -> usize {
        self.used_bytes.load(Relaxed)
    }

    /// Allocates `byte_count` uninitialized bytes, unless the used bytes would exceed `limit`.
    pub fn allocate_buffer(self: &Arc<Self>, byte_count: usize, limit: usize) -> Result<Buffer> {
        // SAFETY: `Device::allocate` returns a new allocation of `byte_count` bytes.
        unsafe { self.create_buffer(byte_count, limit, || self.device.allocate(byte_count)) }
    }

    /// Copies `pinned_bytes` to a new buffer, unless the used bytes would exceed `limit`.
    pub fn upload_buffer(self: &Arc<Self>, pinned_bytes: &[u8], limit: usize) -> Result<Buffer> {
        let byte_count = pinned_bytes.len();
        // SAFETY: `Device::upload` returns a new allocation of the size of its input.
        unsafe { self.create_buffer(byte_count, limit, || self.device.upload(pinned_bytes)) }
    }

    /// # Safety
    /// `allocate_memory` must return a new allocation of `byte_count` bytes on this device.
    unsafe fn create_buffer(
        self: &Arc<Self>,
        byte_count: usize,
        limit: usize,
        allocate_memory: impl FnOnce() -> Result<Address>,
    ) -> Result<Buffer> {
        self.used_bytes
            .fetch_update(Relaxed, Relaxed, |used_bytes| {
                (used_bytes.checked_add(byte_count)).filter(|total_bytes| *total_bytes <= limit)
            })
            .map_err(|_| Error::OutOfMemory { byte_count })?;
        let address = allocate_memory().inspect_err(|_| {
            self.used_bytes.fetch_sub(byte_count, Relaxed);
        })?;
        Ok(Buffer(Some(Arc::new(Allocation {
            allocator: self.clone(),
            address,
            byte_count,
        }))))
    }
}

struct Allocation {
    allocator: Arc<DeviceAllocator>,
    address: Address,
    byte_count: usize,
}

impl Drop for Allocation {
    fn drop(&mut self) {
        let allocator = &self.allocator;
        // SAFETY: this is the allocation's only owner, and the queue runs earlier kernels first.
        unsafe { allocator.device.free(self.address, self.byte_count) };
        allocator.used_bytes.fetch_sub(self.byte_count, Relaxed);
    }
}

/// A reference-counted device allocation. The default is empty, with a null address. A buffer may
/// be dropped as soon as the kernels that use it are launched.
#[derive(Clone, Default)]
pub(crate) struct Buffer(Option<Arc<Allocation>>);

impl Buffer {
    pub fn address(&self) -> Address {
        self.0.as_ref().map_or(0, |allocation| allocation.address)
    }

    pub fn byte_count(&self) -> usize {
        (self.0.as_ref()).map_or(0, |allocation| allocation.byte_count)
    }

    /// Whether a clone exists, so that dropping this buffer would not free its memory.
    pub fn is_shared(&self) -> bool {
        self.0
            .as_ref()
            .is_some_and(|allocation| Arc::strong_count(allocation) > 1)
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} bytes at {:#x}", self.byte_count(), self.address())
    }
}
