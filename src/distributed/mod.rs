//! Queries over several GPUs and machines, on [`datafusion_distributed`].
//!
//! ```no_run
//! use datafusion::prelude::SessionContext;
//! use datafusion_cuda::GpuOptions;
//! use datafusion_cuda::distributed::{ClusterExt, serve, worker};
//!
//! # async fn example() -> Result<(), Box<dyn std::error::Error>> {
//! // In one process for each GPU:
//! let listener = tokio::net::TcpListener::bind("127.0.0.1:50051").await?;
//! serve(worker(GpuOptions::default()), listener).await?;
//!
//! // In the process that runs the queries:
//! let ctx = SessionContext::new().with_gpu_workers(vec!["http://127.0.0.1:50051".parse()?]);
//! # Ok(())
//! # }
//! ```
//!
//! The coordinator divides a CPU plan into stages, and each worker runs the supported operators of
//! its stages on its own GPU. All processes authenticate with the token of [`ConnectionOptions`].

mod broadcast_buffer;
mod connection;
mod coordinator;
mod file_splitting;
mod handshake;
mod nullability;
mod options;
mod probe;
mod query_end;
mod server;
mod settings;
mod splitting;
mod stage;
mod stage_check;
mod task_refresh;
mod token;
mod worker;

pub use coordinator::ClusterExt;
pub use datafusion_distributed;
pub use options::ConnectionOptions;
pub use server::{WorkerServer, serve};
pub use token::TOKEN_VARIABLE;
pub use url::Url;
pub use worker::{worker, worker_session};
