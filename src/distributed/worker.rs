//! The session in which a worker runs a stage.

use std::sync::Arc;

use datafusion::common::exec_datafusion_err;
use datafusion::error::Result;
use datafusion::execution::SessionStateBuilder;
use datafusion::execution::cache::cache_manager::{CacheManager, CacheManagerConfig};
use datafusion_distributed::{DistributedExt, Worker, WorkerQueryContext};

use super::probe::ProbeCodec;
use super::server::REQUEST_CONTEXT;
use super::stage::StageCodec;
use super::{settings, task_refresh};
use crate::options::GpuOptions;

/// A worker with the `device` and `memory_limit` of `gpu_options`. All other settings are sent
/// with each query. If the device is not usable, the worker runs its stages on the CPU.
pub fn worker(gpu_options: GpuOptions) -> Worker {
    Worker::from_session_builder(move |query| {
        std::future::ready(worker_session(query, &gpu_options).map(SessionStateBuilder::build))
    })
}

/// The session that a [`worker`] runs a stage in. To add functions or codecs of your own to it,
/// call this from [`Worker::from_session_builder`], on the task that calls the session builder.
///
/// # Errors
/// If the query has a setting that this version does not define, or its request was not
/// authenticated by [`serve`](super::serve) or a [`WorkerServer`](super::WorkerServer).
pub fn worker_session(
    query: WorkerQueryContext,
    gpu_options: &GpuOptions,
) -> Result<SessionStateBuilder> {
    let WorkerQueryContext {
        mut builder,
        headers,
    } = query;
    task_refresh::reject_refresh(&headers)?;
    let config = builder.config().get_or_insert_default();
    let context = REQUEST_CONTEXT.try_with(Clone::clone).map_err(|_| {
        exec_datafusion_err!(
            "the request is not authenticated: run the worker with serve or WorkerServer"
        )
    })?;
    config.set_extension(Arc::new(context.query_end));
    let options = config.options_mut();
    options.extensions.insert(gpu_options.clone());
    settings::apply_settings_header(&headers, options)?;

    // DataFusion validates a cached Parquet footer by size and modification time only, and a worker
    // outlives the sessions that use it. So each task has its own caches.
    if let Some(runtime) = builder.runtime_env() {
        Arc::make_mut(runtime).cache_manager =
            CacheManager::try_new(&CacheManagerConfig::default())?;
    }
    Ok(builder
        .with_distributed_user_codec(StageCodec)
        .with_distributed_user_codec(ProbeCodec)
        .with_distributed_channel_resolver(context.connections))
}
