//! The state that outlives a query: thread pools, the placement history and host-side caches.

mod thread_pool;
mod warm_up_queue;

use std::any::{Any, TypeId};
use std::collections::HashMap;
use std::fmt;
use std::sync::{Arc, LazyLock, OnceLock};

use datafusion::common::config_err;
use datafusion::config::{ConfigEntry, ConfigExtension, ConfigOptions, ExtensionOptions};
use datafusion::error::Result;
use parking_lot::Mutex;
use tokio::runtime::Handle;

use thread_pool::ThreadPool;
use warm_up_queue::WarmUpQueue;

/// The state that the queries of one or more sessions share: the timings that `gpu.mode = 'auto'`
/// has measured, the background threads, snapshots of memory tables, and Parquet metadata.
///
/// Sessions use [`GpuRuntime::shared`] unless they are given another runtime:
///
/// ```
/// use std::sync::Arc;
///
/// use datafusion::prelude::SessionContext;
/// use datafusion_cuda::{GpuExt, GpuRuntime};
///
/// let ctx = SessionContext::new().with_gpu_runtime(Arc::new(GpuRuntime::new()));
/// ```
///
/// Device memory, resident columns and compiled kernels belong to the device, so all runtimes of a
/// process share them.
#[derive(Default)]
pub struct GpuRuntime {
    driver_pool: OnceLock<ThreadPool>,
    pub(crate) warm_ups: Arc<WarmUpQueue>,
    /// The state of the higher layers, one value per type.
    layer_states: Mutex<HashMap<TypeId, Arc<dyn Any + Send + Sync>>>,
}

impl GpuRuntime {
    /// Creates a runtime with no history and empty caches. Its threads start on first use.
    #[must_use]
    pub fn new() -> Self {
        Self::default()
    }

    /// Returns the process-wide default runtime.
    pub fn shared() -> Arc<Self> {
        static SHARED_RUNTIME: LazyLock<Arc<GpuRuntime>> = LazyLock::new(Arc::default);
        SHARED_RUNTIME.clone()
    }

    /// Returns the runtime that is attached to `config`, or else [`GpuRuntime::shared`].
    pub fn from_config(config: &ConfigOptions) -> Arc<Self> {
        let extension = config.extensions.get::<RuntimeExtension>();
        extension.map_or_else(Self::shared, |extension| extension.0.clone())
    }

    /// Makes every plan that is optimized or executed with `config` use this runtime.
    pub fn attach_to(self: Arc<Self>, config: &mut ConfigOptions) {
        config.extensions.insert(RuntimeExtension(self));
    }

    /// Waits until this runtime has no queued or running warm-up. See [`warm_ups_done`].
    pub async fn wait_for_warm_ups(&self) {
        self.warm_ups.wait_until_empty().await;
    }

    /// Returns this runtime's instance of `T`, which is created on first use.
    pub(crate) fn get_state<T: Default + Send + Sync + 'static>(&self) -> Arc<T> {
        let mut states = self.layer_states.lock();
        let state = (states.entry(TypeId::of::<T>())).or_insert_with(|| Arc::new(T::default()));
        (state.clone().downcast()).expect("each state is stored under its own TypeId")
    }

    /// Returns the pool whose blocking threads run GPU subplans, or `None` if it failed to start.
    pub(crate) fn get_driver_pool(&self) -> Option<&Handle> {
        (self.driver_pool.get_or_init(ThreadPool::for_drivers)).get_handle()
    }
}

impl fmt::Debug for GpuRuntime {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.debug_struct("GpuRuntime").finish_non_exhaustive()
    }
}

/// Stores a runtime in `ConfigOptions`, the only part of a session that an optimizer rule receives.
/// It has no settings.
#[derive(Debug, Clone)]
struct RuntimeExtension(Arc<GpuRuntime>);

impl ConfigExtension for RuntimeExtension {
    const PREFIX: &'static str = "gpu_runtime";
}

impl ExtensionOptions for RuntimeExtension {
    fn as_any(&self) -> &dyn Any {
        self
    }

    fn as_any_mut(&mut self) -> &mut dyn Any {
        self
    }

    fn cloned(&self) -> Box<dyn ExtensionOptions> {
        Box::new(self.clone())
    }

    fn set(&mut self, key: &str, _: &str) -> Result<()> {
        config_err!("there is no setting {}.{key}", Self::PREFIX)
    }

    fn entries(&self) -> Vec<ConfigEntry> {
        Vec::new()
    }
}

/// Waits until `gpu.mode = 'auto'` has compiled, loaded and timed the repeated queries of all
/// sessions that use [`GpuRuntime::shared`]. Their next executions then run on the GPU if that is
/// faster. Call it before timing a query.
pub async fn warm_ups_done() {
    GpuRuntime::shared().wait_for_warm_ups().await;
}

/// Returns the number of CPU cores that the process may use.
pub(crate) fn get_core_count() -> usize {
    static CORE_COUNT: LazyLock<usize> =
        LazyLock::new(|| std::thread::available_parallelism().map_or(1, usize::from));
    *CORE_COUNT
}
