//! Runs warm-up tasks on low-priority threads, and counts those that have not finished.

use std::sync::{Arc, OnceLock};
use std::thread;

use tokio::runtime::Handle;
use tokio::sync::{Mutex, watch};

use super::thread_pool::{ThreadPool, WARM_UP_STACK_BYTE_COUNT};

#[derive(Default)]
pub(crate) struct WarmUpQueue {
    pool: OnceLock<ThreadPool>,
    /// The number of queued and running tasks.
    pending_count: watch::Sender<usize>,
    /// Held by the running exclusive task.
    exclusive_lock: Mutex<()>,
}

/// Counts one task in `pending_count` until it is dropped.
struct PendingTask(Arc<WarmUpQueue>);

impl PendingTask {
    fn new(queue: &Arc<WarmUpQueue>) -> Self {
        queue.pending_count.send_modify(|count| *count += 1);
        Self(queue.clone())
    }
}

impl Drop for PendingTask {
    fn drop(&mut self) {
        self.0.pending_count.send_modify(|count| *count -= 1);
    }
}

impl WarmUpQueue {
    fn get_or_start_pool(&self) -> Option<&Handle> {
        self.pool.get_or_init(ThreadPool::for_warm_ups).get_handle()
    }

    /// Runs `task` concurrently with any other task.
    pub fn spawn_blocking(self: &Arc<Self>, task: impl FnOnce() + Send + 'static) {
        let pending_task = PendingTask::new(self);
        let run_task = move || {
            pending_task.0.get_or_start_pool();
            task();
            drop(pending_task);
        };
        // Starting the pool takes longer than a small query may wait, so the first task does it.
        match self.pool.get().and_then(ThreadPool::get_handle) {
            Some(pool) => drop(pool.spawn_blocking(run_task)),
            None => {
                let builder = thread::Builder::new().stack_size(WARM_UP_STACK_BYTE_COUNT);
                drop(builder.spawn(run_task));
            }
        }
    }

    /// Runs `task` while no other exclusive task runs, so that it can be timed. Drops `task` if the
    /// pool failed to start.
    pub fn spawn_exclusive(self: &Arc<Self>, task: impl Future<Output = ()> + Send + 'static) {
        let Some(pool) = self.get_or_start_pool() else {
            return;
        };
        let pending_task = PendingTask::new(self);
        pool.spawn(async move {
            let guard = pending_task.0.exclusive_lock.lock().await;
            task.await;
            drop(guard);
            drop(pending_task);
        });
    }

    pub(super) async fn wait_until_empty(&self) {
        // The channel cannot close while `self` holds its sender.
        let _ = (self.pending_count.subscribe().wait_for(|count| *count == 0)).await;
    }
}
