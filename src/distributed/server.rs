//! The gRPC server of a worker, which authenticates every request.

use std::convert::Infallible;
use std::sync::{Arc, Weak};
use std::time::Duration;

use datafusion::common::config_datafusion_err;
use datafusion::error::{DataFusionError, Result};
use datafusion_distributed::Worker;
use futures::future::select;
use tokio::net::TcpListener;
use tonic::Status;
use tonic::body::Body;
use tonic::codegen::http::{Request, Response};
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Identity, Server, ServerTlsConfig};
use tower::{ServiceExt, service_fn};

use super::connection::{
    CONNECT_TIMEOUT, ConnectionPool, KEEPALIVE_INTERVAL, MAX_KEEPALIVE_PROBES, get_root_cause,
};
use super::handshake::Authenticator;
use super::options::ConnectionOptions;
use super::query_end::QueryEnd;
use super::task_refresh::{DEFAULT_REFRESH_INTERVAL, parse_task_header, refresh_task};
use super::token::Token;

/// The state that a stage's session takes from the authenticated request that sets its plan.
#[derive(Clone)]
pub(super) struct RequestContext {
    pub connections: ConnectionPool,
    pub query_end: QueryEnd,
}

tokio::task_local! {
    pub(super) static REQUEST_CONTEXT: RequestContext;
}

/// Serves `worker` on `listener` with the default [`ConnectionOptions`] and without TLS, until the
/// future is dropped. Every request must be authenticated with the cluster's token.
///
/// # Errors
/// If the token cannot be loaded, or the server fails.
pub async fn serve(worker: Worker, listener: TcpListener) -> Result<()> {
    let server = WorkerServer::try_new(worker, ConnectionOptions::default())?;
    server.serve(listener).await
}

/// As [`serve`], with a token or TLS set by the caller.
pub struct WorkerServer {
    server: Server,
    token: Token,
    uses_tls: bool,
    handler: RequestHandler,
}

impl WorkerServer {
    /// A server that requires the token of `options`, and connects to other workers with `options`.
    ///
    /// # Errors
    /// If `options` has no token and the default one cannot be loaded.
    pub fn try_new(worker: Worker, mut options: ConnectionOptions) -> Result<Self> {
        let token = options.load_token()?;
        let handler = RequestHandler {
            worker,
            connections: ConnectionPool::new(options),
            refresh_interval: DEFAULT_REFRESH_INTERVAL,
        };
        let server = Server::builder();
        Ok(Self {
            server,
            token,
            uses_tls: false,
            handler,
        })
    }

    /// Accepts only TLS connections, and presents this certificate chain.
    ///
    /// # Errors
    /// If the certificate chain or its private key is not valid PEM, or they do not match.
    pub fn with_tls(
        mut self,
        certificate_pem: impl AsRef<[u8]>,
        key_pem: impl AsRef<[u8]>,
    ) -> Result<Self> {
        let identity = Identity::from_pem(certificate_pem, key_pem);
        let config = (ServerTlsConfig::new().identity(identity)).timeout(CONNECT_TIMEOUT);
        self.server = self.server.tls_config(config).map_err(|error| {
            config_datafusion_err!("invalid TLS certificate or key: {}", get_root_cause(&error))
        })?;
        self.uses_tls = true;
        Ok(self)
    }

    /// For tests: the interval at which the expiry timers of running tasks are reset.
    #[doc(hidden)]
    #[must_use]
    pub fn with_task_refresh_interval(mut self, interval: Duration) -> Self {
        self.handler.refresh_interval = interval;
        self
    }

    /// Serves connections from `listener` until the future is dropped.
    ///
    /// # Errors
    /// If the server fails.
    pub async fn serve(self, listener: TcpListener) -> Result<()> {
        let authenticator =
            Authenticator::try_new(self.token, listener.local_addr()?, self.uses_tls)?;
        // Connections outlive this future, but the identity must not outlive `listener`.
        let authenticator = Arc::new(authenticator);
        let weak_authenticator = Arc::downgrade(&authenticator);
        let incoming = TcpIncoming::from(listener)
            .with_nodelay(Some(true))
            .with_keepalive(KEEPALIVE_INTERVAL)
            .with_keepalive_interval(KEEPALIVE_INTERVAL)
            .with_keepalive_retries(MAX_KEEPALIVE_PROBES);
        let Self {
            server, handler, ..
        } = self;
        let service = service_fn(move |request| {
            handler
                .clone()
                .handle_request(weak_authenticator.clone(), request)
        });
        let result = server.serve_with_incoming(service, incoming).await;
        result.map_err(|error| DataFusionError::External(error.into()))
    }
}

#[derive(Clone)]
struct RequestHandler {
    worker: Worker,
    connections: ConnectionPool,
    refresh_interval: Duration,
}

impl RequestHandler {
    async fn handle_request(
        self,
        authenticator: Weak<Authenticator>,
        mut request: Request<Body>,
    ) -> Result<Response<Body>, Infallible> {
        // Before routing, and before any of the body is read.
        let interception = match authenticator.upgrade() {
            Some(authenticator) => authenticator.intercept_request(request.headers_mut()),
            None => Some(Status::unavailable("the worker has stopped").into_http()),
        };
        if let Some(response) = interception {
            return Ok(response);
        }
        let task = parse_task_header(request.headers());
        let (request, query_end) = QueryEnd::watch_request(request);
        let context = RequestContext {
            connections: self.connections,
            query_end: query_end.clone(),
        };
        let service = self.worker.clone().into_worker_server();
        let response = REQUEST_CONTEXT
            .scope(context, service.oneshot(request))
            .await;
        // Only after the plan is set, since an earlier refresh would be stored as the task's plan.
        if let Some(task) = task {
            let refresh = refresh_task(self.worker, task, self.refresh_interval);
            tokio::spawn(async move {
                select(Box::pin(query_end.wait_for_signal()), Box::pin(refresh)).await;
            });
        }
        response
    }
}
