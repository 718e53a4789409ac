//! The interface between the kernel crate and a device that runs its kernels.
//!
//! A device has one work queue for the whole process. Every method is ordered on that queue unless
//! documented otherwise, so memory may be freed as soon as the last kernel that uses it is
//! launched.

mod cuda;
#[cfg(feature = "emulator")]
mod emulator;
mod nvrtc;

use std::error::Error as _;
use std::ptr::NonNull;
use std::sync::Arc;

pub use cuda::Cuda;
#[cfg(feature = "emulator")]
pub use emulator::{Emulator, FaultInjector};
pub use nvrtc::Nvrtc;
pub use nvrtc::add_python_site;

use crate::error::Result;

/// An address in device memory.
pub type Address = u64;

/// The number of threads per block, for every kernel.
pub const BLOCK_THREADS: usize = 256;

/// The maximum number of 64-bit words in a kernel's argument struct.
pub const MAX_ARGUMENTS: usize = 480;

/// The device properties that `gpu_devices()` reports.
#[derive(Debug, Clone)]
pub struct DeviceInfo {
    /// The ordinal, or `emulator`.
    pub id: String,
    /// The product name.
    pub name: String,
    /// The architecture that kernels are compiled for, such as `sm_90`.
    pub architecture: String,
    /// The number of streaming multiprocessors.
    pub multiprocessor_count: usize,
    /// Device memory, in bytes.
    pub total_memory: usize,
    /// Whether the device's memory is the host's RAM, as on DGX Spark and Jetson.
    pub is_integrated: bool,
    /// The newest CUDA version that the driver supports.
    pub driver_version: String,
    /// The version of the kernel compiler.
    pub compiler_version: String,
}

/// Returns the dynamic loader's own message for `error`.
fn describe_load_error(error: libloading::Error) -> String {
    error.source().unwrap_or(&error).to_string()
}

/// A kernel that is loaded and ready to launch.
pub trait Kernel: Send + Sync {
    /// The number of blocks that can be resident on the whole device at once.
    fn resident_block_count(&self) -> usize;

    /// Enqueues a launch of `block_count` blocks of [`BLOCK_THREADS`] threads.
    ///
    /// # Safety
    /// `arguments` must have as many words as the kernel declares, and every address that the
    /// kernel dereferences must be in a live allocation of the size that the kernel assumes.
    unsafe fn launch(&self, block_count: usize, arguments: &[u64]) -> Result<()>;
}

/// Memory allocation, data transfer and kernel compilation. All methods are thread-safe.
pub trait Device: Send + Sync {
    /// Returns the device's properties.
    fn info(&self) -> &DeviceInfo;

    /// Returns the number of bytes available for allocation, including this process's pooled
    /// memory.
    fn get_free_memory(&self) -> Result<usize>;

    /// Returns whether the context is lost, after which every call fails.
    fn is_lost(&self) -> bool;

    /// Allocates `byte_count` uninitialized bytes, aligned to at least 16. `byte_count` must be a
    /// nonzero multiple of 16.
    fn allocate(&self, byte_count: usize) -> Result<Address>;

    /// Frees an allocation.
    ///
    /// # Safety
    /// `address` and `byte_count` must describe a live allocation that is not used afterwards.
    unsafe fn free(&self, address: Address, byte_count: usize);

    /// Waits for the queued work, then releases pooled memory to the system.
    fn trim_pool(&self) {}

    /// Enqueues a fill of the `byte_count` bytes at `address` with zeros.
    ///
    /// # Safety
    /// The range must lie in a live allocation.
    unsafe fn fill_zeros(&self, address: Address, byte_count: usize) -> Result<()>;

    /// Enqueues a copy of `bytes`, which need not be pinned, to `address`. The caller may modify or
    /// free `bytes` as soon as this returns, so an asynchronous implementation must own its source.
    ///
    /// # Safety
    /// The range must lie in a live allocation.
    unsafe fn write(&self, address: Address, bytes: &[u8]) -> Result<()>;

    /// Allocates page-locked host memory, zeroed and aligned to 64 bytes at least.
    fn allocate_pinned(&self, byte_count: usize) -> Result<NonNull<u8>>;

    /// Frees page-locked host memory.
    ///
    /// # Safety
    /// `memory` and `byte_count` must describe a live pinned allocation.
    unsafe fn free_pinned(&self, memory: NonNull<u8>, byte_count: usize);

    /// Copies `pinned`, whose length is a nonzero multiple of 16, into a new allocation of that
    /// size. Runs concurrently with the queue, and blocks until the copy completes.
    fn upload(&self, pinned: &[u8]) -> Result<Address>;

    /// Copies device ranges to pinned memory, and waits for them and all earlier work.
    ///
    /// # Safety
    /// Each range must lie in a live allocation.
    unsafe fn download(&self, ranges: &mut [(Address, &mut [u8])]) -> Result<()>;

    /// Returns a string that identifies all inputs to compilation other than the source.
    fn get_compiler_identity(&self) -> String;

    /// Compiles self-contained CUDA C++ to an image that can be loaded.
    fn compile_source(&self, source: &str) -> Result<Vec<u8>>;

    /// Loads the named `extern "C"` kernels of an image, each taking one struct of 64-bit words.
    fn load_kernels(&self, image: &[u8], names: &[&str]) -> Result<Vec<Arc<dyn Kernel>>>;
}
