//! Cancellable blocking on futures, for a GPU subplan's driver thread.

use std::pin::pin;

use datafusion::common::runtime::SpawnedTask;
use datafusion_cuda_kernels::{self as kernels, Error};
use futures::future::{Either, select};
use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;

use crate::plan_util::errors::convert_join_error;

/// Blocks a thread on a future until it completes or the query is cancelled.
#[derive(Clone)]
pub(crate) struct Waiter {
    runtime: Handle,
    cancellation: CancellationToken,
}

impl Waiter {
    pub fn new(runtime: Handle, cancellation: CancellationToken) -> Self {
        Self {
            runtime,
            cancellation,
        }
    }

    pub fn block_on<T>(&self, future: impl Future<Output = T>) -> kernels::Result<T> {
        match self
            .runtime
            .block_on(select(pin!(self.cancellation.cancelled()), pin!(future)))
        {
            Either::Left(_) => Err(Error::Interrupted),
            Either::Right((value, _)) => Ok(value),
        }
    }

    /// Maps `items` on the runtime's blocking threads, preserving order. A single item is mapped on
    /// the calling thread.
    pub fn map_in_parallel<T: Send + 'static, R: Send + 'static>(
        &self,
        items: Vec<T>,
        map_item: impl Fn(T) -> kernels::Result<R> + Clone + Send + 'static,
    ) -> kernels::Result<Vec<R>> {
        if items.len() <= 1 {
            return items.into_iter().map(map_item).collect();
        }
        let spawn_task = |item| {
            let map_item = map_item.clone();
            SpawnedTask::spawn_blocking(move || map_item(item))
                .map(|join_result| join_result.map_err(convert_join_error)?)
        };
        let results = stream::iter(items)
            .map(spawn_task)
            .buffered(crate::runtime::get_core_count());
        self.block_on(results.try_collect())?
    }

    /// Calls `callback` if the query is cancelled before the returned task is dropped.
    pub fn spawn_cancellation_callback(
        &self,
        callback: impl FnOnce() + Send + 'static,
    ) -> SpawnedTask<()> {
        let cancellation = self.cancellation.clone();
        SpawnedTask::spawn(async move {
            cancellation.cancelled().await;
            callback();
        })
    }
}
