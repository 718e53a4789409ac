//! The options, task isolation and test report that all subcommands share.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::num::NonZeroUsize;
use std::panic::AssertUnwindSafe;
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use datafusion::common::exec_err;
use futures::{FutureExt, StreamExt, stream};

/// The outcome of a check. The error describes the failure.
pub type TestResult<T = ()> = Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// Returns the formatted message as an error unless `$condition` is true.
macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err(format!($($message)+).into());
        }
    };
}
pub(crate) use ensure;

/// The device, concurrency and timeout of a test run.
#[derive(Debug, Clone, clap::Parser)]
pub struct Harness {
    /// The value of gpu.device: an ordinal, or `emulator`
    #[arg(
        long,
        global = true,
        env = "DATAFUSION_CUDA_TEST_DEVICE",
        default_value = "emulator"
    )]
    pub device: String,
    /// The number of concurrent checks [default: the number of cores]
    #[arg(long, global = true)]
    jobs: Option<NonZeroUsize>,
    /// The timeout of one file, record or scenario, in seconds
    #[arg(long, global = true, default_value_t = 300)]
    timeout: u64,
}

impl Harness {
    pub fn get_job_count(&self) -> usize {
        let get_core_count = || std::thread::available_parallelism().ok();
        self.jobs
            .or_else(get_core_count)
            .map_or(1, NonZeroUsize::get)
    }

    pub fn is_emulated(&self) -> bool {
        self.device.starts_with("emulator")
    }

    /// Returns a copy whose timeout is longer by `duration`.
    pub fn with_extended_timeout(&self, duration: Duration) -> Self {
        Self {
            timeout: self.timeout + duration.as_secs(),
            ..self.clone()
        }
    }

    /// Returns a copy with `--jobs 1`.
    pub fn with_one_job(&self) -> Self {
        Self {
            jobs: Some(NonZeroUsize::MIN),
            ..self.clone()
        }
    }

    /// Spawns `check` as a task, so that a panic or a timeout fails only that check.
    pub fn spawn_with_timeout<T, F>(
        &self,
        check: F,
    ) -> impl Future<Output = TestResult<T>> + use<T, F>
    where
        T: Send + 'static,
        F: Future<Output = TestResult<T>> + Send + 'static,
    {
        let timeout_seconds = self.timeout;
        let task = tokio::spawn(Box::pin(check));
        let abort_handle = task.abort_handle();
        let timed_task = tokio::time::timeout(Duration::from_secs(timeout_seconds), task);
        async move {
            let Ok(join_result) = timed_task.await else {
                abort_handle.abort();
                return Err(format!("timed out after {timeout_seconds} s (--timeout)").into());
            };
            join_result?
        }
    }

    /// Starts the futures of `tasks` in order, at most `--jobs` at a time, and awaits them all.
    pub async fn run_concurrently(&self, tasks: impl IntoIterator<Item: Future<Output = ()>>) {
        let tasks = stream::iter(tasks);
        tasks
            .for_each_concurrent(self.get_job_count(), |task| task)
            .await;
    }
}

/// The outcomes, named counters and fallback reasons of a test run.
#[derive(Debug, Default)]
pub struct TestReport(Mutex<Counts>);

#[derive(Debug, Default)]
struct Counts {
    passed_count: usize,
    failed_count: usize,
    counters: BTreeMap<String, usize>,
    fallback_reasons: BTreeMap<String, usize>,
}

impl TestReport {
    fn lock_counts(&self) -> MutexGuard<'_, Counts> {
        self.0
            .lock()
            .expect("the test report's mutex is not poisoned")
    }

    /// Records the `outcome` of the check `name`, and prints a failure immediately.
    pub fn record_outcome<T>(&self, name: impl Display, outcome: TestResult<T>) {
        match outcome {
            Ok(_) => self.record_pass(),
            Err(error) => self.record_failure(name, error),
        }
    }

    /// Records checks whose failures have already been printed.
    pub fn record_counts(&self, passed_count: usize, failed_count: usize) {
        let mut counts = self.lock_counts();
        counts.passed_count += passed_count;
        counts.failed_count += failed_count;
    }

    pub fn record_pass(&self) {
        self.lock_counts().passed_count += 1;
    }

    pub fn record_failure(&self, name: impl Display, error: impl Display) {
        self.lock_counts().failed_count += 1;
        println!("FAILED {name}\n{error}\n");
    }

    /// Adds one to the counter `counter_name`.
    pub fn increment_counter(&self, counter_name: impl Into<String>) {
        self.add_to_counter(counter_name, 1);
    }

    /// Adds `amount` to the counter `counter_name`.
    pub fn add_to_counter(&self, counter_name: impl Into<String>, amount: usize) {
        *self
            .lock_counts()
            .counters
            .entry(counter_name.into())
            .or_default() += amount;
    }

    pub fn get_failure_count(&self) -> usize {
        self.lock_counts().failed_count
    }

    pub fn get_counter(&self, counter_name: &str) -> usize {
        self.lock_counts()
            .counters
            .get(counter_name)
            .copied()
            .unwrap_or(0)
    }

    pub fn record_fallback_reasons(&self, reasons: impl IntoIterator<Item = String>) {
        for reason in reasons {
            *self
                .lock_counts()
                .fallback_reasons
                .entry(reason)
                .or_default() += 1;
        }
    }

    /// Prints the summary. Returns whether at least one check passed and none failed.
    pub fn print_summary(&self) -> bool {
        const MAX_REASON_COUNT: usize = 60;
        let counts = self.lock_counts();
        let mut fallback_reasons: Vec<_> = counts.fallback_reasons.iter().collect();
        fallback_reasons.sort_by_key(|(_, count)| std::cmp::Reverse(**count));
        if !fallback_reasons.is_empty() {
            println!("Fallback reasons ({} distinct):", fallback_reasons.len());
        }
        for (reason, count) in fallback_reasons.iter().take(MAX_REASON_COUNT) {
            println!("{count:>8}  {reason}");
        }
        println!("Summary:");
        for (counter_name, count) in &counts.counters {
            println!("{count:>8}  {counter_name}");
        }
        println!(
            "{} passed, {} failed",
            counts.passed_count, counts.failed_count
        );
        counts.passed_count > 0 && counts.failed_count == 0
    }
}

/// Truncates `text` to `max_char_count` characters, and appends its original length if it did.
pub fn truncate_string(text: &str, max_char_count: usize) -> String {
    match text.char_indices().nth(max_char_count) {
        Some((end, _)) => format!("{}... ({} bytes)", &text[..end], text.len()),
        None => text.to_string(),
    }
}

const PANIC_MESSAGE: &str = "the baseline panicked";

/// Converts a panic in `future` to an error. For the baseline, whose panics are not plugin bugs.
pub async fn catch_panic<T>(
    future: impl Future<Output = datafusion::error::Result<T>>,
) -> datafusion::error::Result<T> {
    let outcome = AssertUnwindSafe(future).catch_unwind().await;
    outcome.unwrap_or_else(|_| exec_err!("{PANIC_MESSAGE}"))
}

/// Whether `error` is a caught panic of the baseline. A runtime fallback would panic too.
pub fn is_caught_panic(error: &datafusion::error::DataFusionError) -> bool {
    error.to_string().contains(PANIC_MESSAGE)
}
