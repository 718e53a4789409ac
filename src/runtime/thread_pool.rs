//! The Tokio runtimes that the plugin owns.

use tokio::runtime::{Builder, Handle, Runtime};

use super::get_core_count;

/// The stack size of a main thread, on which the plan to warm up may have been created.
pub(super) const WARM_UP_STACK_BYTE_COUNT: usize = 8 << 20;

/// A Tokio runtime that can be dropped on any thread. It is empty if it failed to start.
pub(super) struct ThreadPool(Option<Runtime>);

impl ThreadPool {
    /// Creates the pool that runs GPU subplans. On the session's own blocking pool, many concurrent
    /// subplans would leave no thread for the uploads that they wait for.
    pub fn for_drivers() -> Self {
        Self::from_builder(
            Builder::new_current_thread()
                .max_blocking_threads(1 << 16)
                .thread_name("gpu-driver")
                .thread_stack_size(16 << 20),
        )
    }

    /// Creates the low-priority pool that runs warm-ups.
    pub fn for_warm_ups() -> Self {
        Self::from_builder(
            Builder::new_multi_thread()
                .worker_threads(get_core_count())
                .thread_name("gpu-warm-up")
                .thread_stack_size(WARM_UP_STACK_BYTE_COUNT)
                .on_thread_start(lower_thread_priority)
                .enable_all(),
        )
    }

    fn from_builder(builder: &mut Builder) -> Self {
        Self(builder.build().ok())
    }

    pub fn get_handle(&self) -> Option<&Handle> {
        self.0.as_ref().map(Runtime::handle)
    }
}

impl Drop for ThreadPool {
    fn drop(&mut self) {
        // Dropping a `Runtime` joins its threads, which panics in an asynchronous context.
        if let Some(runtime) = self.0.take() {
            runtime.shutdown_background();
        }
    }
}

fn lower_thread_priority() {
    #[cfg(target_os = "linux")]
    // SAFETY: `nice` takes no pointers. On Linux it affects only the calling thread.
    unsafe {
        libc::nice(19);
    }
}
