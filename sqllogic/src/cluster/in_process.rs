//! Workers that run inside this process, through the Rust API, without a GPU.

use std::net::Ipv4Addr;

use datafusion::execution::SessionStateBuilder;
use datafusion_cuda::GpuOptions;
use datafusion_cuda::distributed::datafusion_distributed::Worker;
use datafusion_cuda::distributed::{ConnectionOptions, Url, WorkerServer, worker_session};
use tokio::net::TcpListener;
use tokio::task::JoinSet;

use super::fixture::{Dataset, Sessions};
use super::loopback::create_coordinator;
use crate::harness::TestResult;

/// Its servers stop when it is dropped.
#[derive(Default)]
pub struct InProcessCluster {
    pub urls: Vec<Url>,
    servers: JoinSet<datafusion::error::Result<()>>,
}

impl InProcessCluster {
    /// Serves `server` on a free loopback port. `scheme` is `http` or `https`.
    pub async fn add_server(&mut self, scheme: &str, server: WorkerServer) -> TestResult {
        self.add_server_on(Ipv4Addr::LOCALHOST, scheme, server)
            .await
    }

    /// As [`Self::add_server`], but binds `address`, which must include loopback.
    pub async fn add_server_on(
        &mut self,
        address: Ipv4Addr,
        scheme: &str,
        server: WorkerServer,
    ) -> TestResult {
        let listener = TcpListener::bind((address, 0)).await?;
        let port = listener.local_addr()?.port();
        self.urls
            .push(format!("{scheme}://127.0.0.1:{port}").parse()?);
        self.servers.spawn(server.serve(listener));
        Ok(())
    }

    pub async fn create_sessions(
        &self,
        dataset: &Dataset,
        options: ConnectionOptions,
    ) -> TestResult<Sessions> {
        let baseline = dataset.create_baseline().await?;
        let coordinator = create_coordinator(baseline.state(), self.urls.clone(), options)?;
        let sessions = Sessions {
            baseline,
            coordinator,
        };
        sessions.set_option("gpu.mode", "off")?;
        Ok(sessions)
    }
}

/// A worker whose sessions pass through `customize`.
pub fn create_worker(
    customize: impl Fn(SessionStateBuilder) -> SessionStateBuilder + Send + Sync + 'static,
) -> Worker {
    Worker::from_session_builder(move |query| {
        let builder = worker_session(query, &GpuOptions::default());
        std::future::ready(builder.map(|builder| customize(builder).build()))
    })
}
