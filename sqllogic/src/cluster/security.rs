//! Checks of the token and of TLS.

use std::convert::identity;
use std::fs;
use std::net::Ipv4Addr;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use datafusion::physical_plan::displayable;
use datafusion_cuda::distributed::datafusion_distributed::grpc::DefaultChannelResolver;
use datafusion_cuda::distributed::datafusion_distributed::{ChannelResolver, GetWorkerInfoRequest};
use datafusion_cuda::distributed::{ConnectionOptions, TOKEN_VARIABLE, WorkerServer};

use super::fixture::Dataset;
use super::forwarder::Forwarder;
use super::in_process::{InProcessCluster, create_worker};
use super::loopback::generate_token;
use super::process::WorkerProcess;
use crate::harness::{TestResult, ensure};

/// Has a shuffle, so that workers connect to each other.
const SHUFFLE_QUERY: &str = "SELECT o_custkey, count(*) FROM orders GROUP BY 1";

pub async fn workers_require_the_token(dataset: Arc<Dataset>) -> TestResult {
    let (token, other_token) = (generate_token(), generate_token());
    let options = ConnectionOptions::default().with_token(&token)?;
    let mut cluster = InProcessCluster::default();
    for _ in 0..2 {
        let server = WorkerServer::try_new(create_worker(identity), options.clone())?;
        cluster.add_server("http", server).await?;
    }
    let sessions = cluster.create_sessions(&dataset, options.clone()).await?;
    sessions.verify_placement(SHUFFLE_QUERY, true).await?;

    // `datafusion-distributed`'s default client sends no credential.
    let resolver = DefaultChannelResolver::default();
    let mut client = resolver.get_worker_client_for_url(&cluster.urls[0]).await?;
    let error = client.get_worker_info(GetWorkerInfoRequest {}).await.err();
    let error = error
        .ok_or("a request without a credential succeeded")?
        .to_string();
    ensure!(error.contains("has no credential"), "the error is: {error}");

    let other_options = ConnectionOptions::default().with_token(&other_token)?;
    let other_sessions = cluster.create_sessions(&dataset, other_options).await?;
    let error = other_sessions
        .expect_error(SHUFFLE_QUERY, "has the wrong cluster token")
        .await?;

    let frame = sessions.coordinator.sql(SHUFFLE_QUERY).await?;
    let plan = frame.create_physical_plan().await?;
    let state = sessions.coordinator.state();
    let (formatted_plan, settings) = (
        displayable(&*plan).indent(true),
        state.config_options().entries(),
    );
    let output = format!(
        "{error} {options:?} {formatted_plan} {settings:?} {:?}",
        state.query_planner()
    );
    ensure!(
        !output.contains(&token) && !output.contains(&other_token),
        "a token was printed"
    );
    Ok(())
}

/// A listener at a listed address forwards the handshake to a loopback worker with the right token.
pub async fn credentials_are_not_sent_to_another_listener(dataset: Arc<Dataset>) -> TestResult {
    let options = ConnectionOptions::default().with_token(&generate_token())?;
    let has_received_plan = Arc::new(AtomicBool::new(false));
    let flag = Arc::clone(&has_received_plan);
    let recording_worker = create_worker(move |builder| {
        flag.store(true, Relaxed);
        builder
    });
    let mut cluster = InProcessCluster::default();
    for worker in [recording_worker, create_worker(identity)] {
        cluster
            .add_server("http", WorkerServer::try_new(worker, options.clone())?)
            .await?;
    }
    let worker_url = cluster.urls[0].clone();
    let _forwarder = Forwarder::insert_before(&mut cluster.urls[0]).await?;
    let sessions = cluster.create_sessions(&dataset, options.clone()).await?;
    let expected = format!(
        "forwards to a worker whose endpoint is {}",
        worker_url.authority()
    );
    sessions.expect_error(SHUFFLE_QUERY, &expected).await?;
    ensure!(
        !has_received_plan.load(Relaxed),
        "an authenticated request passed through the listener"
    );

    // A host name for the worker's own address is accepted.
    cluster.urls[0] = worker_url;
    cluster.urls[0].set_host(Some("localhost"))?;
    let sessions = cluster.create_sessions(&dataset, options).await?;
    sessions.verify_placement(SHUFFLE_QUERY, true).await?;
    ensure!(
        has_received_plan.load(Relaxed),
        "the worker received no plan"
    );
    Ok(())
}

pub async fn wildcard_workers_run_behind_port_forwarding(dataset: Arc<Dataset>) -> TestResult {
    let options = ConnectionOptions::default().with_token(&generate_token())?;
    let mut cluster = InProcessCluster::default();
    for _ in 0..2 {
        let server = WorkerServer::try_new(create_worker(identity), options.clone())?;
        cluster
            .add_server_on(Ipv4Addr::UNSPECIFIED, "http", server)
            .await?;
    }
    let _forwarder = Forwarder::insert_before(&mut cluster.urls[0]).await?;
    let sessions = cluster.create_sessions(&dataset, options).await?;
    sessions.verify_placement(SHUFFLE_QUERY, true).await
}

pub async fn tls_verifies_the_workers(dataset: Arc<Dataset>) -> TestResult {
    let generate_certificate = || rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]);
    let (trusted, untrusted) = (generate_certificate()?, generate_certificate()?);
    let plaintext_options = ConnectionOptions::default().with_token(&generate_token())?;
    let options = plaintext_options.clone().with_tls_ca(trusted.cert.pem());
    let mut cluster = InProcessCluster::default();
    for _ in 0..2 {
        let server = WorkerServer::try_new(create_worker(identity), options.clone())?
            .with_tls(trusted.cert.pem(), trusted.signing_key.serialize_pem())?;
        cluster.add_server("https", server).await?;
    }
    // With TLS, a loopback worker may also be behind a forwarded port.
    let _forwarder = Forwarder::insert_before(&mut cluster.urls[0]).await?;
    let sessions = cluster.create_sessions(&dataset, options.clone()).await?;
    sessions.verify_placement(SHUFFLE_QUERY, true).await?;

    let untrusted_options = plaintext_options.clone().with_tls_ca(untrusted.cert.pem());
    let sessions = cluster.create_sessions(&dataset, untrusted_options).await?;
    sessions
        .expect_error(SHUFFLE_QUERY, "invalid peer certificate")
        .await?;

    for url in &mut cluster.urls {
        url.set_scheme("http")
            .map_err(|()| "cannot set the scheme")?;
    }
    for (options, expected) in [
        (options, "is not https"),
        (plaintext_options, "no response from"),
    ] {
        let sessions = cluster.create_sessions(&dataset, options).await?;
        sessions.expect_error(SHUFFLE_QUERY, expected).await?;
    }
    Ok(())
}

pub async fn shell_uses_tls(dataset: Arc<Dataset>) -> TestResult {
    let certified_key = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()])?;
    let (directory, token) = (dataset.directory.path(), generate_token());
    fs::write(directory.join("worker.pem"), certified_key.cert.pem())?;
    fs::write(
        directory.join("worker.key"),
        certified_key.signing_key.serialize_pem(),
    )?;
    let create_command = |arguments: &str| {
        let mut command = Command::new(&dataset.shell);
        command.args(arguments.split(' ')).current_dir(directory);
        command
            .env(TOKEN_VARIABLE, &token)
            .env("CUDA_VISIBLE_DEVICES", "-1");
        command
    };
    let start_worker = || {
        WorkerProcess::spawn_command(&mut create_command(
            "worker --listen 127.0.0.1:0 --tls-certificate worker.pem --tls-key worker.key \
            --tls-ca worker.pem",
        ))
    };
    let workers = [start_worker()?, start_worker()?];
    let arguments = format!(
        "-q --format csv --workers {},{} --set datafusion.execution.target_partitions=2 \
        --set distributed.file_scan_config_bytes_per_partition=1 \
        --set datafusion.optimizer.repartition_file_min_size=1",
        workers[0].address, workers[1].address
    );
    let sql = "EXPLAIN ANALYZE SELECT o_custkey, count(*) FROM 'orders.parquet' GROUP BY 1";
    let mut command = create_command(&arguments);
    let output = command.args(["-c", sql]).output()?;
    ensure!(
        !output.status.success(),
        "a worker accepted a plaintext connection"
    );
    let output = command.args(["--tls-ca", "worker.pem"]).output()?;
    let has_shuffle = String::from_utf8_lossy(&output.stdout).contains("NetworkShuffleExec");
    ensure!(
        output.status.success() && has_shuffle,
        "the shell returned {output:?}"
    );
    Ok(())
}
