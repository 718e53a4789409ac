//! An open device, and the resources that the process holds for it.

mod activity;
mod registry;

use std::fmt;
use std::str::FromStr;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};
use std::thread;
use std::time::Duration;

pub(crate) use activity::ActivityGuard;
use activity::ActivityTracker;
use registry::DeviceRegistry;

use super::cache::{CacheEntry, CacheKey, ResidentCache};
use super::compiler::{Compiler, create_default_cache_directory};
use super::memory::DeviceAllocator;
use super::pinned::{PINNED_BUFFER_BYTES, PinnedBufferPool};
use crate::device::{Cuda, Device, DeviceInfo};
#[cfg(feature = "emulator")]
use crate::device::{Emulator, FaultInjector};
use crate::error::{Error, Result};

/// How often a background thread frees the resident columns of dropped tables.
const SWEEP_INTERVAL: Duration = Duration::from_millis(500);

/// The idle time after which pooled device memory is released to other processes.
const IDLE_TRIM_DELAY: Duration = Duration::from_secs(30);

/// The time after which a failure to create a CUDA context is retried.
const OPEN_RETRY_DELAY: Duration = Duration::from_secs(10);

/// The identifier of a device.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum DeviceId {
    /// A CUDA device.
    Ordinal(usize),
    /// The test device. Each name identifies a separate instance. The default name is empty.
    Emulator(String),
}

impl FromStr for DeviceId {
    type Err = String;

    fn from_str(input: &str) -> Result<Self, String> {
        match input.split_once(':').unwrap_or((input, "")) {
            ("emulator", name) => Ok(Self::Emulator(name.into())),
            _ => input
                .parse()
                .map(Self::Ordinal)
                .map_err(|_| "a device ordinal such as 0, or emulator".into()),
        }
    }
}

impl fmt::Display for DeviceId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Ordinal(ordinal) => write!(f, "{ordinal}"),
            Self::Emulator(name) if name.is_empty() => write!(f, "emulator"),
            Self::Emulator(name) => write!(f, "emulator:{name}"),
        }
    }
}

/// The properties of a device, and its free memory at the time of [`Gpu::describe_device`].
#[derive(Debug, Clone)]
pub struct DeviceStatus {
    /// The device's properties.
    pub info: DeviceInfo,
    /// The free device memory in bytes, if the driver reported it.
    pub free_memory: Option<usize>,
}

impl DeviceStatus {
    fn from_device(device: &dyn Device) -> Self {
        Self {
            info: device.info().clone(),
            free_memory: device.get_free_memory().ok(),
        }
    }
}

static REGISTRY: LazyLock<DeviceRegistry<Arc<Gpu>>> =
    LazyLock::new(|| DeviceRegistry::new(OPEN_RETRY_DELAY));

/// A device, with its resident columns, compiled kernels and pinned memory. A process has one per
/// device, shared by all sessions.
pub struct Gpu {
    pub(crate) device: Arc<dyn Device>,
    pub(crate) compiler: Compiler,
    pub(crate) memory: Arc<DeviceAllocator>,
    pub(super) cache: ResidentCache,
    pub(crate) bulk_pool: PinnedBufferPool,
    /// Separate from the bulk pool, so that a small read never waits for uploads.
    pub(super) small_pool: PinnedBufferPool,
    initial_free_memory: usize,
    kernel_cache_generation: AtomicUsize,
    pub(super) activity: ActivityTracker,
    #[cfg(feature = "emulator")]
    faults: Option<Arc<FaultInjector>>,
}

impl Gpu {
    /// Returns the device `id`. The first call initializes it, which takes a few hundred
    /// milliseconds. After a transient failure, such as a busy GPU, a call 10 seconds later retries.
    pub fn open(id: &DeviceId) -> Result<Arc<Self>> {
        Self::check_not_lost(REGISTRY.get_or_open(id, || Self::initialize_device(id)))
    }

    /// Returns the result of [`Gpu::open_scans`] if it is available without blocking.
    pub fn get_if_open(id: &DeviceId) -> Option<Result<Arc<Self>>> {
        REGISTRY.get_cached_result(id).map(Self::check_not_lost)
    }

    /// Returns the status of the device `id`, or the error that [`Gpu::open_scans`] would return. If the
    /// process has not opened that GPU, its context exists only during this call.
    pub fn describe_device(id: &DeviceId) -> Result<DeviceStatus> {
        match (id, REGISTRY.get_cached_result(id)) {
            (DeviceId::Ordinal(ordinal), None) => {
                Ok(DeviceStatus::from_device(&Cuda::open(*ordinal)?))
            }
            _ => Ok(DeviceStatus::from_device(&*Self::open(id)?.device)),
        }
    }

    /// Returns the number of CUDA devices that the driver reports.
    pub fn get_device_count() -> Result<usize> {
        Cuda::count_devices()
    }

    fn check_not_lost(result: Result<Arc<Self>>) -> Result<Arc<Self>> {
        match result {
            Ok(gpu) if gpu.device.is_lost() => Err(Error::Unavailable(
                "the CUDA context was lost; restart the process to use the GPU again".into(),
            )),
            other => other,
        }
    }

    fn initialize_device(id: &DeviceId) -> Result<Arc<Self>> {
        let gpu = Arc::new(match id {
            DeviceId::Ordinal(ordinal) => Self::new(Arc::new(Cuda::open(*ordinal)?))?,
            #[cfg(feature = "emulator")]
            DeviceId::Emulator(_) => {
                let emulator = Emulator::new()?;
                let faults = Some(emulator.fault_injector());
                Self {
                    faults,
                    ..Self::new(Arc::new(emulator))?
                }
            }
            #[cfg(not(feature = "emulator"))]
            DeviceId::Emulator(_) => {
                return Err(Error::Unavailable(
                    "the emulator is a test device; build with the cargo feature `emulator` to use it".into(),
                ));
            }
        });
        let sweeper_gpu = gpu.clone();
        let sweeper = thread::Builder::new()
            .name("gpu-sweeper".into())
            .spawn(move || sweeper_gpu.run_sweeper());
        sweeper.map_err(|error| Error::from_io("cannot start the thread gpu-sweeper", error))?;
        Ok(gpu)
    }

    fn run_sweeper(&self) {
        loop {
            thread::sleep(SWEEP_INTERVAL);
            self.remove_stale_columns();
            if self.activity.advance_idle_time(SWEEP_INTERVAL) == IDLE_TRIM_DELAY {
                self.device.trim_pool();
            }
        }
    }

    fn new(device: Arc<dyn Device>) -> Result<Self> {
        let core_count = thread::available_parallelism().map_or(1, usize::from);
        Ok(Self {
            compiler: Compiler::new(device.clone(), create_default_cache_directory()),
            memory: DeviceAllocator::new(device.clone()),
            cache: ResidentCache::default(),
            bulk_pool: PinnedBufferPool::new(
                device.clone(),
                PINNED_BUFFER_BYTES,
                (2 * core_count).min(64),
            ),
            small_pool: PinnedBufferPool::new(device.clone(), 64 << 10, 256),
            initial_free_memory: device.get_free_memory()?,
            kernel_cache_generation: AtomicUsize::new(0),
            activity: ActivityTracker::default(),
            device,
            #[cfg(feature = "emulator")]
            faults: None,
        })
    }

    /// Returns the properties of the device.
    pub fn info(&self) -> &DeviceInfo {
        self.device.info()
    }

    /// Returns the free device memory, in bytes, at the time the device was opened.
    pub fn initial_free_memory(&self) -> usize {
        self.initial_free_memory
    }

    /// Returns the current free device memory, in bytes.
    pub fn get_free_memory(&self) -> Result<usize> {
        self.device.get_free_memory()
    }

    /// Returns the device memory, in bytes, held by resident columns and running queries.
    pub fn get_used_memory(&self) -> usize {
        self.remove_stale_columns();
        self.memory.get_used_bytes()
    }

    /// Whether the column for `key` is resident.
    pub fn is_resident(&self, key: &CacheKey) -> bool {
        self.cache.contains_key(key)
    }

    /// Describes the resident columns.
    pub fn list_resident_columns(&self) -> Vec<CacheEntry> {
        self.remove_stale_columns();
        self.cache.list_entries()
    }

    /// Frees the resident columns whose source was dropped.
    fn remove_stale_columns(&self) {
        if self.cache.remove_where(|origin| !(origin.is_alive)()) {
            self.device.trim_pool();
        }
    }

    /// Frees all resident columns, and releases pooled memory to other processes.
    pub fn clear_cache(&self) {
        self.cache.remove_where(|_| true);
        self.device.trim_pool();
    }

    /// Unloads all kernels and ignores the disk cache, so that later queries recompile them.
    pub fn clear_kernel_cache(&self) {
        self.compiler.clear_cache();
        self.kernel_cache_generation.fetch_add(1, Relaxed);
    }

    /// Returns how often the kernel cache was cleared. Each time invalidates earlier timings.
    pub fn kernel_cache_generation(&self) -> usize {
        self.kernel_cache_generation.load(Relaxed)
    }

    /// Returns the median compile time of recent generated kernels, or `None` before the first.
    pub fn get_median_compile_time(&self) -> Option<Duration> {
        self.compiler.get_median_compile_time()
    }

    pub(crate) fn is_emulated(&self) -> bool {
        #[cfg(feature = "emulator")]
        if self.faults.is_some() {
            return true;
        }
        false
    }

    /// Returns the fault injection controls, or `None` if the device is not an emulator.
    #[cfg(feature = "emulator")]
    pub fn faults(&self) -> Option<&FaultInjector> {
        self.faults.as_deref()
    }
}

impl fmt::Debug for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.info().fmt(f)
    }
}
