//! Stops a worker's stages when their query ends early.
//!
//! `datafusion-distributed` runs a stage under a shuffle until it has rows to send, which for an
//! aggregate is after its whole input. The coordinator keeps the request that set the stage's
//! plan open for as long as the query runs, so the end of that request is the signal to stop.

use std::task::{Poll, ready};

use datafusion::arrow::array::RecordBatch;
use datafusion::common::exec_err;
use datafusion::error::Result;
use datafusion::prelude::SessionConfig;
use futures::stream::{self, BoxStream};
use futures::{FutureExt, StreamExt};
use http_body_util::BodyExt;
use tokio::sync::watch;
use tonic::body::Body;
use tonic::codegen::http::Request;

/// Signalled when a request's body is dropped.
#[derive(Clone)]
pub(super) struct QueryEnd(watch::Receiver<()>);

impl QueryEnd {
    pub fn watch_request(request: Request<Body>) -> (Request<Body>, Self) {
        let (sender, receiver) = watch::channel(());
        let hold_sender = move |frame| {
            let _ = &sender;
            frame
        };
        let request = request.map(|body| Body::new(body.map_frame(hold_sender)));
        (request, Self(receiver))
    }

    pub async fn wait_for_signal(mut self) {
        // Nothing is ever sent, so this returns an error when the sender is dropped.
        let _ = self.0.changed().await;
    }
}

/// Ends `batches` with an error when the [`QueryEnd`] in `config`, if any, is signalled.
pub(super) fn stop_at_query_end(
    batches: BoxStream<'static, Result<RecordBatch>>,
    config: &SessionConfig,
) -> BoxStream<'static, Result<RecordBatch>> {
    let Some(query_end) = config.get_extension::<QueryEnd>() else {
        return batches;
    };
    let mut batches = batches.take_until(QueryEnd::clone(&query_end).wait_for_signal().boxed());
    stream::poll_fn(move |context| {
        let next = ready!(batches.poll_next_unpin(context));
        Poll::Ready(next.or_else(|| {
            let has_ended = batches.take_result().is_some();
            has_ended.then(|| exec_err!("the coordinator has ended the query"))
        }))
    })
    .boxed()
}
