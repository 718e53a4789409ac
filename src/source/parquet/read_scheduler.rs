//! Limits a GPU subplan's concurrent reads, and starts them in the order that the device consumes
//! them.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};

pub(in crate::source) struct ReadScheduler {
    permits: Arc<Semaphore>,
    /// Closed when the most recently issued ticket is dropped.
    last_ticket: Mutex<Option<oneshot::Receiver<()>>>,
}

impl Default for ReadScheduler {
    fn default() -> Self {
        Self {
            // More permits than cores, since each read sleeps during its PCIe transfer.
            permits: Arc::new(Semaphore::new(
                crate::runtime::get_core_count() + crate::runtime::get_core_count().div_ceil(4),
            )),
            last_ticket: Mutex::default(),
        }
    }
}

impl ReadScheduler {
    pub(super) fn issue_ticket(&self) -> ReadTicket {
        let (sender, receiver) = oneshot::channel();
        ReadTicket {
            permits: self.permits.clone(),
            previous_ticket: self.last_ticket.lock().replace(receiver),
            _drop_signal: sender,
        }
    }
}

/// A position in the FIFO read queue. Later tickets cannot acquire a permit until this one is
/// dropped.
pub(super) struct ReadTicket {
    permits: Arc<Semaphore>,
    previous_ticket: Option<oneshot::Receiver<()>>,
    _drop_signal: oneshot::Sender<()>,
}

impl ReadTicket {
    /// Waits until the previous ticket is dropped, then acquires a read permit.
    pub async fn acquire_permit(&mut self) -> Option<OwnedSemaphorePermit> {
        if let Some(previous_ticket) = self.previous_ticket.take() {
            let _ = previous_ticket.await;
        }
        self.permits.clone().acquire_owned().await.ok()
    }
}
