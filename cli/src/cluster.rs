//! `--workers` and the `worker` subcommand.

use std::fs;
use std::path::{Path, PathBuf};

use datafusion::config::ConfigOptions;
use datafusion::prelude::SessionContext;
use datafusion_cuda::distributed::{ClusterExt, ConnectionOptions, Url, WorkerServer, worker};
use datafusion_cuda::{DeviceId, GpuOptions, MemoryLimit};
use tokio::net::TcpListener;

use crate::{Result, session};

#[derive(Debug, clap::Args)]
pub struct ClusterArguments {
    /// Distributes queries over these workers, separated by commas. With https://, uses TLS
    #[arg(long, value_name = "HOST:PORT", value_delimiter = ',', value_parser = parse_address)]
    workers: Vec<WorkerAddress>,

    /// Connects to the workers with TLS, and verifies them against this PEM file
    #[arg(long, value_name = "FILE", requires = "workers")]
    tls_ca: Option<PathBuf>,

    #[command(subcommand)]
    pub subcommand: Option<Subcommand>,
}

impl ClusterArguments {
    /// Makes `context` the coordinator of the workers, if any are listed.
    pub fn create_coordinator(&self, context: SessionContext) -> Result<SessionContext> {
        if self.workers.is_empty() {
            return Ok(context);
        }
        let default_scheme = if self.tls_ca.is_some() {
            "https"
        } else {
            "http"
        };
        let urls = (self.workers.iter()).map(|address| address.to_url(default_scheme));
        let options = read_connection_options(self.tls_ca.as_deref())?;
        Ok(context.with_gpu_workers_and_options(urls.collect::<Result<_>>()?, options))
    }
}

#[derive(Debug, Clone)]
struct WorkerAddress {
    scheme: Option<String>,
    host_and_port: String,
}

impl WorkerAddress {
    fn to_url(&self, default_scheme: &str) -> Result<Url> {
        let scheme = self.scheme.as_deref().unwrap_or(default_scheme);
        Ok(Url::parse(&format!("{scheme}://{}", self.host_and_port))?)
    }
}

fn parse_address(argument: &str) -> std::result::Result<WorkerAddress, &'static str> {
    let argument = argument.trim().trim_end_matches('/');
    let (scheme, host_and_port) = match argument.split_once("://") {
        Some((scheme, rest)) => (Some(scheme.to_owned()), rest.to_owned()),
        None => (None, argument.to_owned()),
    };
    let has_port = (argument.rsplit_once(':')).is_some_and(|(_, port)| port.parse::<u16>().is_ok());
    let address = WorkerAddress {
        scheme,
        host_and_port,
    };
    let is_valid = (address.to_url("http"))
        .is_ok_and(|url| has_port && url.path() == "/" && matches!(url.scheme(), "http" | "https"));
    (is_valid.then_some(address)).ok_or("expected HOST:PORT, such as 127.0.0.1:50051")
}

fn read_file(path: &Path) -> Result<Vec<u8>> {
    Ok(fs::read(path).map_err(|error| format!("cannot read {}: {error}", path.display()))?)
}

fn read_connection_options(tls_ca: Option<&Path>) -> Result<ConnectionOptions> {
    let options = ConnectionOptions::default();
    Ok(match tls_ca {
        Some(path) => options.with_tls_ca(read_file(path)?),
        None => options,
    })
}

#[derive(Debug, clap::Subcommand)]
pub enum Subcommand {
    /// Runs stages of queries for shells that list it in --workers
    ///
    /// Every client must have the cluster's token: the value of DATAFUSION_CUDA_CLUSTER_TOKEN, or
    /// else that of a generated file, which all processes of one user on one machine share.
    Worker {
        /// The address to listen on. Port 0 selects a free port
        #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:50051")]
        listen: String,

        /// The ordinal of the GPU to use
        #[arg(long, env = "DATAFUSION_GPU_DEVICE", default_value_t = GpuOptions::default().device)]
        device: DeviceId,

        /// The maximum device memory: auto, a percentage of the free memory, or a size
        #[arg(long, env = "DATAFUSION_GPU_MEMORY_LIMIT", default_value_t = GpuOptions::default().memory_limit)]
        memory_limit: MemoryLimit,

        /// Accepts only TLS, and presents the certificate chain in this PEM file
        #[arg(long, value_name = "FILE", requires = "tls_key")]
        tls_certificate: Option<PathBuf>,

        /// The PEM file with the private key of --tls-certificate
        #[arg(long, value_name = "FILE", requires = "tls_certificate")]
        tls_key: Option<PathBuf>,

        /// Verifies other workers against this PEM file, instead of the system's authorities
        #[arg(long, value_name = "FILE", requires = "tls_certificate")]
        tls_ca: Option<PathBuf>,
    },
}

impl Subcommand {
    pub async fn run_worker(&self) -> Result<()> {
        let Self::Worker {
            listen,
            device,
            memory_limit,
            tls_certificate,
            tls_key,
            tls_ca,
        } = self;
        let listener = TcpListener::bind(listen).await;
        let listener = listener.map_err(|error| format!("cannot listen on {listen}: {error}"))?;
        let address = listener.local_addr()?;

        let mut gpu_options = GpuOptions::default();
        (gpu_options.device, gpu_options.memory_limit) = (device.clone(), *memory_limit);
        let connection_options = read_connection_options(tls_ca.as_deref())?;
        let mut server = WorkerServer::try_new(worker(gpu_options.clone()), connection_options)?;
        if let (Some(certificate), Some(key)) = (tls_certificate, tls_key) {
            server = server.with_tls(read_file(certificate)?, read_file(key)?)?;
        } else if !address.ip().is_loopback() {
            eprintln!(
                "Warning: without --tls-certificate, connections to {address} are unencrypted, and can be intercepted or relayed."
            );
        }

        let mut options = ConfigOptions::new();
        options.extensions.insert(gpu_options);
        // In one write, so that a process that waits for the address may stop reading after it.
        let banner = format!(
            "Listening on {address}\n{}\n",
            session::describe_device(&options)
        );
        print!("{banner}");
        Ok(server.serve(listener).await?)
    }
}
