//! The execution context of a query: its limits, statistics, cancellation flag and kernel launches.

mod memory;

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::compiler::KernelOrigin;
use super::gpu::ActivityGuard;
use super::{Buffer, Gpu, Program};
use crate::device::BLOCK_THREADS;
use crate::error::{Error, Result};
use crate::types::assert_layout;

/// The number of zero bytes after an array's last value. Covers the widest vector load, which
/// reads eight rows, and the loads past the end of a string.
pub(crate) const PADDING_BYTES: usize = 128;

/// The value of `DATAFUSION_CUDA_ASSERT_RANGES`, if it is set.
static ASSERT_RANGES: LazyLock<Option<bool>> =
    LazyLock::new(|| std::env::var_os("DATAFUSION_CUDA_ASSERT_RANGES").map(|value| value != "0"));

/// The limits and options of an execution context.
#[derive(Debug, Clone)]
pub struct ExecutionSettings {
    /// The maximum device memory, in bytes, that the process may hold after an allocation.
    pub memory_limit: usize,
    /// The maximum row count of a chunk, or `None` to choose it automatically.
    pub chunk_rows: Option<usize>,
    /// The maximum time to wait for one kernel to compile.
    pub compile_timeout: Duration,
    /// Whether to synchronize around each launch, so that `kernel_time` is accurate.
    pub profile: bool,
}

/// The counters of an execution context.
#[derive(Debug, Default)]
pub struct ExecutionStats {
    /// The number of kernel launches.
    pub kernels_launched: AtomicUsize,
    /// The number of programs that were in neither the memory cache nor the disk cache.
    pub kernels_compiled: AtomicUsize,
    /// The bytes copied from the host to the device.
    pub upload_bytes: AtomicUsize,
    /// The size of the uploaded data before narrowing: in Arrow's layout, or as Parquet pages.
    pub input_bytes: AtomicUsize,
    /// The bytes copied from the device to the host.
    pub download_bytes: AtomicUsize,
    /// The size of the resident columns that were scanned.
    pub resident_bytes: AtomicUsize,
    /// The time spent waiting for programs to compile and load, in nanoseconds.
    pub compile_time: AtomicU64,
    /// The time spent in kernel launches, in nanoseconds.
    pub kernel_time: AtomicU64,
}

fn add_elapsed_time(total_nanoseconds: &AtomicU64, start: Instant) {
    total_nanoseconds.fetch_add(start.elapsed().as_nanos() as u64, Relaxed);
}

/// Reserves a number of bytes of host memory. Dropping the returned guard releases them.
pub type ReserveHostMemory = Box<dyn Fn(usize) -> Result<Box<dyn Send + Sync>> + Send + Sync>;

/// The argument of a fixed kernel. Mirrors `Args` in `arguments.cuh`.
#[derive(Default)]
#[repr(C)]
struct FixedArguments {
    words: [u64; 8],
}

assert_layout!(FixedArguments, size = 64, { words: 0 });

/// One query's handle to a device. One thread launches its kernels; any thread may upload and
/// download.
pub struct ExecutionContext {
    pub(crate) gpu: Arc<Gpu>,
    pub(crate) settings: ExecutionSettings,
    pub(crate) stats: Arc<ExecutionStats>,
    /// The resident cache's logical clock when the context was created.
    pub(super) cache_clock_at_start: u64,
    pub(crate) reserve_host_memory: ReserveHostMemory,
    /// The device copy of each constant, by its contents.
    constants: Mutex<HashMap<Box<[u8]>, Buffer>>,
    is_cancelled: AtomicBool,
    is_non_blocking: AtomicBool,
    _activity_guard: ActivityGuard,
}

impl ExecutionContext {
    /// Creates a context on `gpu` that accumulates its counters in `stats`.
    pub fn new(gpu: Arc<Gpu>, mut settings: ExecutionSettings, stats: Arc<ExecutionStats>) -> Self {
        settings.profile |= log::log_enabled!(log::Level::Debug);
        Self {
            cache_clock_at_start: gpu.cache.get_clock(),
            _activity_guard: gpu.activity.register_context(),
            gpu,
            settings,
            stats,
            reserve_host_memory: Box::new(|_| Ok(Box::new(()))),
            constants: Mutex::default(),
            is_cancelled: AtomicBool::new(false),
            is_non_blocking: AtomicBool::new(false),
        }
    }

    /// Accounts the rows that operators spill to the host through `reserve_memory`.
    #[must_use]
    pub fn with_host_budget(self, reserve_memory: ReserveHostMemory) -> Self {
        Self {
            reserve_host_memory: reserve_memory,
            ..self
        }
    }

    /// Returns the device of this context.
    pub fn gpu(&self) -> &Gpu {
        &self.gpu
    }

    /// Returns the settings of this context.
    pub fn settings(&self) -> &ExecutionSettings {
        &self.settings
    }

    /// Whether kernels check every value against its inferred range and nullability. The default
    /// is true on the emulator only.
    pub fn should_assert_ranges(&self) -> bool {
        ASSERT_RANGES.unwrap_or_else(|| self.gpu.is_emulated())
    }

    /// While `is_non_blocking` is true, the launch of a kernel that is not loaded fails with
    /// [`Error::Compile`] instead of waiting. The compilation continues in the background.
    pub fn set_non_blocking(&self, is_non_blocking: bool) {
        self.is_non_blocking.store(is_non_blocking, Relaxed);
    }

    /// Makes all later launches fail with [`Error::Interrupted`].
    pub fn cancel(&self) {
        self.is_cancelled.store(true, Relaxed);
    }

    /// Returns [`Error::Interrupted`] if [`Self::cancel`] was called.
    pub fn check_cancelled(&self) -> Result<()> {
        if self.is_cancelled.load(Relaxed) {
            return Err(Error::Interrupted);
        }
        Ok(())
    }

    /// Queues the kernel `kernel_name` of `program`. The grid has enough blocks for `thread_count`
    /// threads, up to the device's resident block count, so kernels use grid-stride loops.
    ///
    /// # Safety
    /// `arguments` must satisfy the contract of [`crate::device::Kernel::launch_kernel`].
    pub(crate) unsafe fn launch_kernel(
        &self,
        program: &Program,
        kernel_name: &str,
        thread_count: usize,
        arguments: &[u64],
    ) -> Result<()> {
        self.check_cancelled()?;
        let start = Instant::now();
        let timeout = if self.is_non_blocking.load(Relaxed) {
            Duration::ZERO
        } else {
            self.settings.compile_timeout
        };
        let (kernels, origin) = self.gpu.compiler.get_kernels(program, timeout)?;
        if origin != KernelOrigin::Memory {
            log::trace!("{}", program.body);
            add_elapsed_time(&self.stats.compile_time, start);
            self.stats
                .kernels_compiled
                .fetch_add((origin == KernelOrigin::Compiled).into(), Relaxed);
        }
        let kernel = &kernels[program.find_kernel_index(kernel_name)?];

        self.synchronize_if_profiling()?;
        let start = Instant::now();
        let block_count = thread_count
            .div_ceil(BLOCK_THREADS)
            .clamp(1, kernel.resident_block_count());
        // SAFETY: the caller guarantees that `arguments` is valid for the kernel.
        unsafe { kernel.launch(block_count, arguments)? };
        self.synchronize_if_profiling()?;
        add_elapsed_time(&self.stats.kernel_time, start);
        self.stats.kernels_launched.fetch_add(1, Relaxed);
        log::debug!(
            "{kernel_name}: {:?} for {thread_count} threads in {block_count} blocks",
            start.elapsed()
        );
        Ok(())
    }

    /// Queues a kernel that takes the `Args` of `arguments.cuh`, padding `arguments` with zeros.
    ///
    /// # Safety
    /// `arguments` must be the words that the kernel's comment lists. Each address must point to
    /// a live buffer of the size that the kernel accesses.
    pub(crate) unsafe fn launch_fixed_kernel(
        &self,
        program: &Program,
        kernel_name: &str,
        thread_count: usize,
        arguments: &[u64],
    ) -> Result<()> {
        let mut padded = FixedArguments::default();
        padded.words[..arguments.len()].copy_from_slice(arguments);
        // SAFETY: `padded` has the layout of `Args`, and the caller guarantees its contents.
        unsafe { self.launch_kernel(program, kernel_name, thread_count, &padded.words) }
    }

    fn synchronize_if_profiling(&self) -> Result<()> {
        if !self.settings.profile {
            return Ok(());
        }
        // SAFETY: a download of no ranges accesses no memory, and only waits for the queue.
        unsafe { self.gpu.device.download(&mut []) }
    }
}
