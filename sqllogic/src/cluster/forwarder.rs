//! A loopback listener that forwards TCP connections to a worker, as NAT or a proxy does.

use datafusion_cuda::distributed::Url;
use tokio::io::copy_bidirectional;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;

use crate::harness::TestResult;

/// Closes its listener and its connections when it is dropped.
pub struct Forwarder {
    _task: JoinSet<()>,
}

impl Forwarder {
    /// Forwards a free port to the port of `url`, and changes `url` to the new port.
    pub async fn insert_before(url: &mut Url) -> TestResult<Self> {
        let worker_port = url.port().ok_or("the worker's URL has no port")?;
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        (url.set_port(Some(listener.local_addr()?.port()))).map_err(|()| "cannot set the port")?;
        let mut task = JoinSet::new();
        task.spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((mut client, _)) = listener.accept().await {
                connections.spawn(async move {
                    let mut worker = TcpStream::connect(("127.0.0.1", worker_port)).await?;
                    copy_bidirectional(&mut client, &mut worker).await
                });
            }
        });
        Ok(Self { _task: task })
    }
}
