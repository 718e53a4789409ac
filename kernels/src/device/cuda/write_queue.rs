//! Asynchronous copies from pageable host memory.
//!
//! The driver may read the source of such a copy at any time until the copy completes, and does so
//! on systems where the GPU accesses pageable memory directly.

use std::mem;
use std::sync::Arc;

use parking_lot::Mutex;

use super::context::{Context, WaitMode, log_failure};
use crate::device::Address;
use crate::error::Result;

/// Bounds the retained host memory when nothing else synchronizes the queue.
const MAX_PENDING_BYTES: usize = 32 << 20;

/// The sources of copies that are queued and not known to be complete.
#[derive(Default)]
struct PendingSources {
    buffers: Vec<Vec<u8>>,
    byte_count: usize,
}

/// Queues copies on a context's queue, and owns their sources until it is next synchronized.
pub(super) struct WriteQueue {
    context: Arc<Context>,
    pending: Mutex<PendingSources>,
}

impl WriteQueue {
    pub(super) fn new(context: Arc<Context>) -> Self {
        let pending = Mutex::default();
        Self { context, pending }
    }

    /// Queues a copy of `source` to `address`.
    ///
    /// # Safety
    /// The `source.len()` bytes at `address` must lie in a live allocation.
    pub(super) unsafe fn enqueue_write(&self, address: Address, source: Vec<u8>) -> Result<()> {
        let queue = self.context.queue();
        // SAFETY: the caller guarantees the target, and `pending` keeps the source allocated.
        let result = self.context.call_driver(|api| unsafe {
            (api.cuMemcpyHtoDAsync_v2)(address, source.as_ptr(), source.len(), queue)
        });
        // Added after the copy is queued, so that a thread that takes it also waits for the copy.
        let mut pending = self.pending.lock();
        pending.byte_count += source.len();
        pending.buffers.push(source);
        let is_over_limit = pending.byte_count > MAX_PENDING_BYTES;
        drop(pending);
        if is_over_limit {
            self.synchronize_queue(WaitMode::Sleep)?;
        }
        result
    }

    /// Waits for the work that is on the queue now, and frees the sources of its copies.
    pub(super) fn synchronize_queue(&self, wait_mode: WaitMode) -> Result<()> {
        let sources = mem::take(&mut *self.pending.lock());
        let result = self
            .context
            .wait_for_stream(self.context.queue(), wait_mode);
        if result.is_err() && !self.context.is_lost() {
            // The copies may still run.
            mem::forget(sources);
        }
        result
    }
}

impl Drop for WriteQueue {
    fn drop(&mut self) {
        if !self.pending.get_mut().buffers.is_empty() {
            log_failure(
                "complete queued copies",
                self.synchronize_queue(WaitMode::Sleep),
            );
        }
    }
}
