//! The time limit and the progress lines of a long run.

use std::time::{Duration, Instant};

use crate::harness::{Harness, TestReport};

const PROGRESS_INTERVAL: Duration = Duration::from_secs(10);

/// Runs `tasks` in parallel, and starts none after `time_limit` seconds. Prints the current value
/// of each of `counter_names` periodically.
pub async fn run_with_progress(
    harness: &Harness,
    test_report: &TestReport,
    time_limit: Option<u64>,
    counter_names: &[&str],
    tasks: impl Iterator<Item: Future<Output = ()>>,
) {
    let start = Instant::now();
    let tasks =
        tasks.take_while(|_| time_limit.is_none_or(|limit| start.elapsed().as_secs() < limit));
    let print_progress = || {
        let counts = counter_names
            .iter()
            .map(|name| format!("{} {name}, ", test_report.get_counter(name)));
        let (seconds, counts) = (start.elapsed().as_secs(), counts.collect::<String>());
        println!(
            "[{seconds} s] {counts}{} failed",
            test_report.get_failure_count()
        );
    };
    let print_periodically = async {
        loop {
            tokio::time::sleep(PROGRESS_INTERVAL).await;
            print_progress();
        }
    };
    tokio::select! {
        () = harness.run_concurrently(tasks) => print_progress(),
        () = print_periodically => {}
    }
}
