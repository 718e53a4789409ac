//! The [`Device`] implementation for NVIDIA GPUs, on the CUDA driver API.

mod api;
mod context;
mod driver;
mod memory;
mod module;
mod write_queue;

use std::ptr::{self, NonNull};
use std::sync::Arc;

use api::DeviceAttribute;
use context::{Context, WaitMode};
use driver::Driver;
use memory::Allocator;
use write_queue::WriteQueue;

use super::{Address, Device, DeviceInfo, Kernel, Nvrtc};
use crate::error::{Error, Result};

/// Volta, the first architecture with independent thread scheduling within a warp.
pub(super) const MIN_ARCHITECTURE: u32 = 70;

/// CUDA 13 supports only Turing and newer.
const CUDA_13_MIN_ARCHITECTURE: u32 = 75;

/// A [`Device`] on a GPU's primary context. No method changes the calling thread's current context,
/// and dropping the device and its kernels releases the primary context.
///
/// `DATAFUSION_CUDA_NO_POOL=1` disables the memory pool, which hides buffer overruns from
/// `compute-sanitizer`.
pub struct Cuda {
    info: DeviceInfo,
    architecture: u32,
    nvrtc: Nvrtc,
    write_queue: WriteQueue,
    allocator: Allocator,
    context: Arc<Context>,
}

impl Cuda {
    /// Returns the number of GPUs that are visible to the driver.
    pub fn count_devices() -> Result<usize> {
        Driver::get_or_load()?.count_devices()
    }

    /// Opens GPU `ordinal`. Returns [`Error::Unavailable`] only for a failure that a retry cannot
    /// fix.
    pub fn open(ordinal: usize) -> Result<Self> {
        let driver = Driver::get_or_load()?;
        let device = driver.get_device(ordinal)?;
        let name = device.get_name()?;
        let architecture = device.get_attribute(DeviceAttribute::ComputeCapabilityMajor)? * 10
            + device.get_attribute(DeviceAttribute::ComputeCapabilityMinor)?;
        if architecture < MIN_ARCHITECTURE {
            return Err(Error::Unavailable(format!(
                "GPU {ordinal} ({name}) is sm_{architecture}, but sm_{MIN_ARCHITECTURE} or newer is required"
            )));
        }
        let (driver_major, driver_minor) = driver.version;
        let max_nvrtc_major = match architecture {
            CUDA_13_MIN_ARCHITECTURE.. => driver_major,
            _ => 12,
        };
        // Load NVRTC first, because creating the context costs time and device memory.
        let nvrtc = Nvrtc::load(Some(max_nvrtc_major))?;
        let (nvrtc_major, nvrtc_minor) = nvrtc.version();
        let context = Arc::new(Context::new(device)?);
        Ok(Self {
            info: DeviceInfo {
                id: ordinal.to_string(),
                name,
                architecture: format!("sm_{architecture}"),
                multiprocessor_count: device.get_attribute(DeviceAttribute::MultiprocessorCount)?
                    as usize,
                total_memory: device.get_total_memory()?,
                is_integrated: device.get_attribute(DeviceAttribute::Integrated)? != 0,
                driver_version: format!("{driver_major}.{driver_minor}"),
                compiler_version: format!("{nvrtc_major}.{nvrtc_minor}"),
            },
            architecture,
            nvrtc,
            write_queue: WriteQueue::new(Arc::clone(&context)),
            allocator: Allocator::new(Arc::clone(&context), device)?,
            context,
        })
    }
}

impl Device for Cuda {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn get_free_memory(&self) -> Result<usize> {
        self.allocator.get_free_memory()
    }

    fn is_lost(&self) -> bool {
        self.context.is_lost()
    }

    fn allocate(&self, byte_count: usize) -> Result<Address> {
        self.allocator.allocate(byte_count, self.context.queue())
    }

    unsafe fn free(&self, address: Address, _byte_count: usize) {
        // SAFETY: the caller no longer uses the allocation, and `upload` waits for its copy.
        unsafe { self.allocator.free(address, self.context.queue()) }
    }

    fn trim_pool(&self) {
        context::log_failure("trim the pool", self.allocator.trim_pool());
    }

    unsafe fn fill_zeros(&self, address: Address, byte_count: usize) -> Result<()> {
        if byte_count == 0 {
            return Ok(());
        }
        let queue = self.context.queue();
        // SAFETY: the caller guarantees the range.
        self.context
            .call_driver(|api| unsafe { (api.cuMemsetD8Async)(address, 0, byte_count, queue) })
    }

    unsafe fn write(&self, address: Address, bytes: &[u8]) -> Result<()> {
        if bytes.is_empty() {
            return Ok(());
        }
        // SAFETY: the caller guarantees the range.
        unsafe { self.write_queue.enqueue_write(address, bytes.to_vec()) }
    }

    fn allocate_pinned(&self, byte_count: usize) -> Result<NonNull<u8>> {
        let mut memory = ptr::null_mut();
        // SAFETY: the driver only writes the pointer.
        self.context.call_allocator(byte_count, |api| unsafe {
            (api.cuMemHostAlloc)(&mut memory, byte_count.max(1), api::MEMHOSTALLOC_PORTABLE)
        })?;
        let memory = NonNull::new(memory.cast::<u8>()).ok_or(Error::OutOfMemory { byte_count })?;
        // SAFETY: the memory is new and `byte_count` long. The driver does not promise to zero it.
        unsafe { memory.write_bytes(0, byte_count) };
        Ok(memory)
    }

    unsafe fn free_pinned(&self, memory: NonNull<u8>, _byte_count: usize) {
        // SAFETY: the caller owns the memory, and no copy outlives the call that enqueued it.
        let result = self
            .context
            .call_driver(|api| unsafe { (api.cuMemFreeHost)(memory.as_ptr().cast()) });
        context::log_failure("free pinned memory", result);
    }

    fn upload(&self, pinned: &[u8]) -> Result<Address> {
        let stream = self.context.select_upload_stream();
        let address = self.allocator.allocate(pinned.len(), stream)?;
        // SAFETY: the allocation is as long as the slice, which is borrowed until the wait ends.
        let copy_result = self.context.call_driver(|api| unsafe {
            (api.cuMemcpyHtoDAsync_v2)(address, pinned.as_ptr(), pinned.len(), stream)
        });
        copy_result
            .and_then(|()| self.context.wait_for_stream(stream, WaitMode::Sleep))
            // SAFETY: only this stream has used the allocation.
            .inspect_err(|_| unsafe { self.allocator.free(address, stream) })?;
        Ok(address)
    }

    unsafe fn download(&self, ranges: &mut [(Address, &mut [u8])]) -> Result<()> {
        let queue = self.context.queue();
        let mut ranges = ranges.iter_mut().filter(|(_, target)| !target.is_empty());
        let enqueue_result = ranges.try_for_each(|(address, target)| {
            // SAFETY: the caller guarantees the range, and `target` is borrowed until the wait
            // ends.
            self.context.call_driver(|api| unsafe {
                (api.cuMemcpyDtoHAsync_v2)(target.as_mut_ptr(), *address, target.len(), queue)
            })
        });
        // Wait even after a failure, because the copies enqueued before it still write to their
        // targets.
        let wait_result = self.write_queue.synchronize_queue(WaitMode::Spin);
        enqueue_result.and(wait_result)
    }

    fn get_compiler_identity(&self) -> String {
        format!("{} {}", self.nvrtc.get_identity(), self.info.architecture)
    }

    fn compile_source(&self, source: &str) -> Result<Vec<u8>> {
        self.nvrtc.compile_source(source, self.architecture)
    }

    fn load_kernels(&self, image: &[u8], names: &[&str]) -> Result<Vec<Arc<dyn Kernel>>> {
        module::load_kernels(&self.context, image, names, self.info.multiprocessor_count)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn open_fails_for_missing_device() {
        assert!(matches!(Cuda::open(usize::MAX), Err(Error::Unavailable(_))));
    }
}
