//! Keeps a worker's tasks from expiring while their query runs.
//!
//! `datafusion-distributed` evicts a task after ten minutes without a request. A consumer requests a
//! task only when it first polls it, which for the probe side of a join is after the build side has
//! finished. Setting a task's plan a second time resets that timer, and is otherwise rejected.

use std::time::Duration;

use datafusion::common::{exec_err, internal_datafusion_err};
use datafusion::error::Result;
use datafusion_distributed::{MaybeEncoded, SetPlanRequest, TaskKey, Worker};
use futures::{StreamExt, stream};
use tonic::codegen::http::{HeaderMap, HeaderValue};
use url::Url;

pub(super) const DEFAULT_REFRESH_INTERVAL: Duration = Duration::from_secs(60);

/// The task whose plan a request sets. The server cannot read it from the encoded body.
const TASK_HEADER: &str = "x-datafusion-cuda-task";
const REFRESH_HEADER: &str = "x-datafusion-cuda-refresh";

/// A task, and the address under which the coordinator knows its worker.
pub(super) struct TaskAddress {
    key: TaskKey,
    worker_url: Url,
}

pub(super) fn insert_task_header(request: &SetPlanRequest, headers: &mut HeaderMap) -> Result<()> {
    let (key, url) = (request.task_key, &request.target_worker_url);
    let encoded = format!(
        "{} {} {} {url}",
        key.query_id, key.stage_id, key.task_number
    );
    let value =
        HeaderValue::try_from(encoded).map_err(|error| internal_datafusion_err!("{error}"))?;
    headers.insert(TASK_HEADER, value);
    Ok(())
}

pub(super) fn parse_task_header(headers: &HeaderMap) -> Option<TaskAddress> {
    let mut fields = headers.get(TASK_HEADER)?.to_str().ok()?.split(' ');
    let key = TaskKey {
        query_id: fields.next()?.parse().ok()?,
        stage_id: fields.next()?.parse().ok()?,
        task_number: fields.next()?.parse().ok()?,
    };
    let worker_url = fields.next()?.parse().ok()?;
    Some(TaskAddress { key, worker_url })
}

/// Resets the expiry timer of `task` once every `interval`, until the future is dropped.
pub(super) async fn refresh_task(worker: Worker, task: TaskAddress, interval: Duration) {
    let mut headers = HeaderMap::new();
    headers.insert(REFRESH_HEADER, HeaderValue::from_static("true"));
    loop {
        tokio::time::sleep(interval).await;
        let request = SetPlanRequest {
            task_key: task.key,
            task_count: 1,
            plan: MaybeEncoded::Encoded(Vec::new()),
            work_unit_feed_declarations: Vec::new(),
            target_worker_url: task.worker_url.clone(),
            query_start_time_ns: 0,
        };
        let messages = stream::empty().boxed();
        // Always an error: the task already has a plan.
        let _ = (worker.coordinator_channel(headers.clone(), request, messages)).await;
    }
}

/// Fails for a refresh, so that no session is built for it. The error is discarded, unless
/// the task has expired already, in which case its consumers receive it.
pub(super) fn reject_refresh(headers: &HeaderMap) -> Result<()> {
    if headers.contains_key(REFRESH_HEADER) {
        return exec_err!("a task expired while its worker was suspended for ten minutes or more");
    }
    Ok(())
}
