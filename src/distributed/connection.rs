//! `datafusion-distributed`'s gRPC client, with authentication, TLS, and errors that name the worker.

use std::collections::HashMap;
use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use datafusion::arrow::array::RecordBatch;
use datafusion::common::{config_datafusion_err, exec_datafusion_err};
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::TaskContext;
use datafusion::physical_plan::metrics::{ExecutionPlanMetricsSet, MetricsSet};
use datafusion_distributed::grpc::{BoxCloneSyncChannel, create_worker_client};
use datafusion_distributed::{
    ChannelResolver, CoordinatorToWorkerMsg, ExecuteTaskRequest, GetWorkerInfoRequest,
    GetWorkerInfoResponse, MaybeEncoded, SetPlanRequest, TaskMetrics, WorkerChannel,
    WorkerToCoordinatorMsg,
};
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use parking_lot::Mutex;
use tonic::body::Body;
use tonic::codegen::http::{HeaderMap, Request};
use tonic::transport::{Channel, Endpoint};
use tonic::{Code, Status};
use tower::ServiceExt;
use url::Url;

use super::handshake::WorkerIdentity;
use super::options::ConnectionOptions;
use super::token::TOKEN_VARIABLE;
use super::{settings, task_refresh};
use crate::plan_util::nodes;

/// A machine that loses power closes no connection, so only keepalive probes detect it. These
/// are TCP probes, since a busy process would delay HTTP/2 pings.
pub(super) const KEEPALIVE_INTERVAL: Option<Duration> = Some(Duration::from_secs(5));
pub(super) const MAX_KEEPALIVE_PROBES: Option<u32> = Some(5);
pub(super) const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);

/// One connection to each worker. The next query reopens one that has failed.
#[derive(Debug, Clone, Default)]
pub(super) struct ConnectionPool(Arc<Mutex<PoolState>>);

#[derive(Debug, Default)]
struct PoolState {
    options: ConnectionOptions,
    /// Each channel was created after the handshake that returned its identity.
    channels: HashMap<Url, (WorkerIdentity, Channel)>,
}

impl ConnectionPool {
    pub fn new(options: ConnectionOptions) -> Self {
        let channels = HashMap::new();
        Self(Arc::new(Mutex::new(PoolState { options, channels })))
    }

    /// Authenticates the worker at `url`, and returns a client that sends its credential.
    pub async fn create_client(&self, url: &Url) -> Result<Box<dyn WorkerChannel>> {
        let (token, channel) = {
            let mut state = self.0.lock();
            let channel = match state.channels.get(url) {
                Some((_, channel)) => channel.clone(),
                None => create_channel(url, &state.options)?,
            };
            (state.options.load_token()?, channel)
        };
        let handshake = async {
            let identity = WorkerIdentity::fetch_from_worker(channel, &token).await;
            let identity = identity.map_err(|status| create_worker_error(url, &status))?;
            Ok::<_, DataFusionError>((identity.resolve_url(url).await?, identity))
        };
        let handshake = handshake.await;
        let mut state = self.0.lock();
        let cached = state.channels.remove(url);
        let (resolved_url, identity) = handshake?;
        let channel = match cached {
            Some((cached_identity, channel)) if cached_identity == identity => channel,
            _ => create_channel(&resolved_url, &state.options)?,
        };
        (state.channels).insert(url.clone(), (identity.clone(), channel.clone()));
        let channel = channel.map_request(move |mut request: Request<Body>| {
            identity.insert_credential(&token, request.headers_mut());
            request
        });
        Ok(create_worker_client(BoxCloneSyncChannel::new(channel)))
    }
}

fn create_channel(url: &Url, options: &ConnectionOptions) -> Result<Channel> {
    let describe_error = |error: tonic::transport::Error| {
        config_datafusion_err!("cannot connect to {url}: {}", get_root_cause(&error))
    };
    let mut endpoint = Endpoint::from_shared(url.to_string()).map_err(describe_error)?;
    if let Some(config) = options.get_tls_config(url)? {
        let config = config.timeout(CONNECT_TIMEOUT);
        endpoint = endpoint.tls_config(config).map_err(describe_error)?;
    }
    Ok(endpoint
        .connect_timeout(CONNECT_TIMEOUT)
        .tcp_keepalive(KEEPALIVE_INTERVAL)
        .tcp_keepalive_interval(KEEPALIVE_INTERVAL)
        .tcp_keepalive_retries(MAX_KEEPALIVE_PROBES)
        .connect_lazy())
}

pub(super) fn get_root_cause<'a>(error: &'a (dyn Error + 'static)) -> &'a (dyn Error + 'static) {
    let causes = std::iter::successors(Some(error), |cause| (*cause).source());
    causes.last().unwrap_or(error)
}

/// The gRPC status in `error`, if the transport or authentication failed, rather than the query.
pub(super) fn get_transport_status(error: &DataFusionError) -> Option<&Status> {
    match error {
        DataFusionError::External(error) => error.downcast_ref(),
        _ => None,
    }
}

fn create_worker_error(url: &Url, status: &Status) -> DataFusionError {
    if status.code() == Code::Unauthenticated {
        return exec_datafusion_err!(
            "authentication with the worker at {url} failed: {}. Every process needs the same \
            version, and the same value of {TOKEN_VARIABLE}",
            status.message()
        );
    }
    let cause = get_root_cause(status);
    exec_datafusion_err!("no response from the worker at {url}: {cause}")
}

#[async_trait]
impl ChannelResolver for ConnectionPool {
    async fn get_worker_client_for_url(&self, url: &Url) -> Result<Box<dyn WorkerChannel>> {
        Ok(Box::new(Connection {
            client: self.create_client(url).await?,
            url: url.clone(),
        }))
    }
}

struct Connection {
    client: Box<dyn WorkerChannel>,
    url: Url,
}

impl Connection {
    /// Names the worker in a transport or authentication error. A query's own errors are unchanged.
    fn add_worker_address(&self) -> impl Fn(DataFusionError) -> DataFusionError + use<> {
        let url = self.url.clone();
        move |error| match get_transport_status(&error) {
            Some(status) => create_worker_error(&url, status),
            None => error,
        }
    }
}

/// Appends empty metrics to `messages` if it contains none. A task that was never executed sends
/// none, as when a join's other side is empty, and `EXPLAIN ANALYZE` would wait indefinitely.
fn append_missing_metrics(
    messages: BoxStream<'static, Result<WorkerToCoordinatorMsg>>,
    node_count: usize,
) -> BoxStream<'static, Result<WorkerToCoordinatorMsg>> {
    let empty_metrics = WorkerToCoordinatorMsg::TaskMetrics(TaskMetrics {
        pre_order_plan_metrics: vec![MetricsSet::new(); node_count],
        task_metrics: MetricsSet::new(),
    });
    let read_next_message =
        async |(mut messages, mut empty_metrics): (BoxStream<'static, _>, Option<_>)| {
            let message = messages
                .next()
                .await
                .or_else(|| empty_metrics.take().map(Ok))?;
            if matches!(message, Ok(WorkerToCoordinatorMsg::TaskMetrics(_))) {
                empty_metrics = None;
            }
            Some((message, (messages, empty_metrics)))
        };
    stream::unfold(
        (messages.fuse().boxed(), Some(empty_metrics)),
        read_next_message,
    )
    .boxed()
}

#[async_trait]
impl WorkerChannel for Connection {
    async fn coordinator_channel(
        &mut self,
        mut headers: HeaderMap,
        request: SetPlanRequest,
        messages: BoxStream<'static, CoordinatorToWorkerMsg>,
        metrics: ExecutionPlanMetricsSet,
        context: &Arc<TaskContext>,
    ) -> Result<BoxStream<'static, Result<WorkerToCoordinatorMsg>>> {
        settings::insert_settings_header(context.session_config().options(), &mut headers)?;
        task_refresh::insert_task_header(&request, &mut headers)?;
        let node_count = match &request.plan {
            MaybeEncoded::Decoded(plan) => nodes(plan).count(),
            MaybeEncoded::Encoded(_) => 0,
        };
        let replies = (self.client)
            .coordinator_channel(headers, request, messages, metrics, context)
            .await;
        let replies = replies
            .map_err(self.add_worker_address())?
            .map_err(self.add_worker_address());
        Ok(append_missing_metrics(replies.boxed(), node_count))
    }

    async fn execute_task(
        &mut self,
        headers: HeaderMap,
        request: ExecuteTaskRequest,
        metrics: ExecutionPlanMetricsSet,
        context: &Arc<TaskContext>,
    ) -> Result<Vec<BoxStream<'static, Result<RecordBatch>>>> {
        let partitions = (self.client)
            .execute_task(headers, request, metrics, context)
            .await;
        let partitions = partitions.map_err(self.add_worker_address())?.into_iter();
        Ok(partitions
            .map(|batches| batches.map_err(self.add_worker_address()).boxed())
            .collect())
    }

    async fn get_worker_info(
        &mut self,
        request: GetWorkerInfoRequest,
    ) -> Result<GetWorkerInfoResponse> {
        let info = self.client.get_worker_info(request).await;
        info.map_err(self.add_worker_address())
    }
}
