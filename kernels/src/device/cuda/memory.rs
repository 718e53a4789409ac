//! Allocates device memory, from a stream-ordered pool if the device supports one.

use std::sync::Arc;
use std::{env, ptr};

use super::api::{DeviceAttribute, PoolAttribute, PoolHandle, PoolProperties, StreamHandle};
use super::context::{Context, WaitMode, log_failure};
use super::driver::PhysicalDevice;
use crate::device::Address;
use crate::error::{Error, Result};

pub(super) struct Allocator {
    context: Arc<Context>,
    /// A private pool, so that its attributes affect no other library in the process.
    pool: Option<PoolHandle>,
}

// SAFETY: a pool may be used from any thread.
unsafe impl Send for Allocator {}
// SAFETY: a pool may be used from several threads concurrently.
unsafe impl Sync for Allocator {}

impl Allocator {
    pub(super) fn new(context: Arc<Context>, device: PhysicalDevice) -> Result<Self> {
        let mut allocator = Self {
            context,
            pool: None,
        };
        let is_disabled = env::var_os("DATAFUSION_CUDA_NO_POOL").is_some_and(|value| value == "1");
        if !is_disabled && device.get_attribute(DeviceAttribute::MemoryPoolsSupported)? != 0 {
            allocator.create_pool(device)?;
        }
        Ok(allocator)
    }

    fn create_pool(&mut self, device: PhysicalDevice) -> Result<()> {
        let properties = PoolProperties::from_ordinal(device.ordinal);
        let mut pool = ptr::null_mut();
        let context = &self.context;
        // SAFETY: the driver reads `properties` and writes `pool`.
        context.call_driver(|api| unsafe { (api.cuMemPoolCreate)(&mut pool, &properties) })?;
        self.pool = Some(pool);
        // By default, every synchronization releases the pool's free memory to the system.
        let mut threshold = u64::MAX;
        // SAFETY: the driver only reads `threshold`.
        self.context.call_driver(|api| unsafe {
            (api.cuMemPoolSetAttribute)(pool, PoolAttribute::ReleaseThreshold, &mut threshold)
        })
    }

    /// Allocates memory that work queued on `stream` from now on may use.
    pub(super) fn allocate(&self, byte_count: usize, stream: StreamHandle) -> Result<Address> {
        match self.try_allocate(byte_count, stream) {
            Err(Error::OutOfMemory { .. }) => {
                self.trim_pool()?;
                self.try_allocate(byte_count, stream)
            }
            result => result,
        }
    }

    fn try_allocate(&self, byte_count: usize, stream: StreamHandle) -> Result<Address> {
        let mut address = 0;
        // SAFETY: this context owns `pool` and `stream`, and the driver only writes `address`.
        self.context.call_allocator(byte_count, |api| unsafe {
            match self.pool {
                Some(pool) => (api.cuMemAllocFromPoolAsync)(&mut address, byte_count, pool, stream),
                None => (api.cuMemAlloc_v2)(&mut address, byte_count),
            }
        })?;
        Ok(address)
    }

    /// # Safety
    /// The allocation must be live, and used only by the work already enqueued on `stream`.
    pub(super) unsafe fn free(&self, address: Address, stream: StreamHandle) {
        let context = &self.context;
        // SAFETY: in both cases the memory is freed only after the work on `stream` completes.
        let result = unsafe {
            match self.pool {
                Some(_) => context.call_driver(|api| (api.cuMemFreeAsync)(address, stream)),
                None => context
                    .wait_for_stream(stream, WaitMode::Spin)
                    .and_then(|()| context.call_driver(|api| (api.cuMemFree_v2)(address))),
            }
        };
        log_failure("free device memory", result);
    }

    /// Releases the pool's free memory to the system.
    pub(super) fn trim_pool(&self) -> Result<()> {
        let Some(pool) = self.pool else {
            return Ok(());
        };
        // The driver releases only memory whose stream-ordered free the host has synchronized with.
        self.context.wait_for_all_streams()?;
        // SAFETY: this allocator owns `pool`.
        self.context
            .call_driver(|api| unsafe { (api.cuMemPoolTrimTo)(pool, 0) })
    }

    /// The device's free bytes, including those that the pool has reserved and not allocated.
    pub(super) fn get_free_memory(&self) -> Result<usize> {
        let (mut free_bytes, mut total_bytes) = (0, 0);
        // SAFETY: the driver only writes `free_bytes` and `total_bytes`.
        self.context.call_driver(|api| unsafe {
            (api.cuMemGetInfo_v2)(&mut free_bytes, &mut total_bytes)
        })?;
        let reserved_bytes = self.get_pool_attribute(PoolAttribute::ReservedMemoryCurrent)?;
        let used_bytes = self.get_pool_attribute(PoolAttribute::UsedMemoryCurrent)?;
        Ok(free_bytes + reserved_bytes.saturating_sub(used_bytes))
    }

    /// Returns zero if there is no pool.
    fn get_pool_attribute(&self, attribute: PoolAttribute) -> Result<usize> {
        let mut value = 0;
        if let Some(pool) = self.pool {
            // SAFETY: this allocator owns `pool`, and the driver only writes `value`.
            self.context.call_driver(|api| unsafe {
                (api.cuMemPoolGetAttribute)(pool, attribute, &mut value)
            })?;
        }
        Ok(value as usize)
    }
}

impl Drop for Allocator {
    fn drop(&mut self) {
        if let Some(pool) = self.pool {
            // SAFETY: this allocator owns `pool`. The driver keeps it until its last allocation is
            // freed.
            let result = self
                .context
                .call_driver(|api| unsafe { (api.cuMemPoolDestroy)(pool) });
            log_failure("destroy the pool", result);
        }
    }
}
