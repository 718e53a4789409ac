//! A soak test: concurrent clients run queries on several sessions, interleaved with inserts.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use tokio::task::JoinSet;

use super::fixture::{Fixture, WORKLOAD};
use crate::harness::{Harness, TestReport, TestResult, ensure};
use crate::result_set::{ResultSet, Row, describe_difference, diff_row_counts};

const CLIENT_COUNT: usize = 32;
const SESSION_COUNT: usize = 4;

/// The arguments of `soak`.
#[derive(Debug, clap::Args)]
pub struct Soak {
    /// The duration of the run with 32 clients; a single client first runs for a tenth of it
    #[arg(long, default_value_t = 120)]
    seconds: u64,
}

impl Soak {
    pub async fn run_soak_test(&self, harness: &Harness, test_report: &TestReport) {
        let duration = Duration::from_secs(self.seconds);
        let check = check_throughput_and_memory(harness.device.clone(), duration);
        let outcome = harness
            .with_extended_timeout(duration * 2)
            .spawn_with_timeout(check)
            .await;
        test_report.record_outcome("soak", outcome);
    }
}

async fn check_throughput_and_memory(device: String, duration: Duration) -> TestResult {
    let fixture = Fixture::new(&device).await?;
    // Compiles all kernels, so that the single-client throughput excludes compilation.
    run_clients(&fixture, SESSION_COUNT, Duration::ZERO).await?;
    let single_client_throughput = run_clients(&fixture, 1, duration / 10)
        .await?
        .queries_per_second;
    let Measurements {
        queries_per_second,
        memory_samples,
    } = run_clients(&fixture, CLIENT_COUNT, duration).await?;
    println!(
        "queries per second: {single_client_throughput:.1} with one client, {queries_per_second:.1} with {CLIENT_COUNT}"
    );
    println!("peak MiB in each tenth of the run:");
    let intervals = memory_samples.chunks(memory_samples.len().div_ceil(10).max(1));
    let find_peak = |samples: &[[usize; 2]], field_index: usize| {
        samples.iter().map(|sample| sample[field_index]).max()
    };
    for (field_index, name) in ["device", "host"].into_iter().enumerate() {
        let peaks: Vec<_> = intervals
            .clone()
            .filter_map(|samples| find_peak(samples, field_index))
            .map(|peak_bytes| peak_bytes >> 20)
            .collect();
        println!("{name:>8} {peaks:?}");
        // Pools grow at startup, so the second half is compared with the first, within a tolerance.
        let (early_peaks, late_peaks) = peaks.split_at(peaks.len() / 2);
        if let (Some(early_peak), Some(late_peak)) =
            (early_peaks.iter().max(), late_peaks.iter().max())
        {
            ensure!(
                *late_peak <= early_peak + early_peak / 4 + 32,
                "{name} memory grew from {early_peak} to {late_peak} MiB"
            );
        }
    }
    let is_throughput_higher = queries_per_second >= single_client_throughput;
    ensure!(
        is_throughput_higher,
        "{CLIENT_COUNT} clients have a lower throughput than one client"
    );
    fixture.check_postconditions(true).await
}

/// Checks results and leaks for two seconds, with no assertion on throughput.
pub async fn concurrent_clients_match_baseline(fixture: &Fixture) -> TestResult {
    run_clients(fixture, CLIENT_COUNT, Duration::from_secs(2))
        .await
        .map(drop)
}

struct Measurements {
    queries_per_second: f64,
    /// Samples of the bytes allocated on the device and on the host.
    memory_samples: Vec<[usize; 2]>,
}

/// A session with a private table, to which each insert adds two rows that sum to zero.
struct Session {
    fixture: Fixture,
    table_name: String,
    started_insert_count: AtomicUsize,
    finished_insert_count: AtomicUsize,
}

impl Session {
    async fn new(fixture: &Fixture, index: usize) -> TestResult<Self> {
        let (fixture, table_name) = (fixture.clone_with_new_session()?, format!("inserts{index}"));
        fixture
            .set_option("gpu.cache", ["true", "false"][index % 2])
            .await?;
        let create = format!("CREATE OR REPLACE TABLE {table_name}(x BIGINT) AS VALUES (1), (-1)");
        fixture.execute_sql(&create).await?;
        Ok(Self {
            fixture,
            table_name,
            started_insert_count: AtomicUsize::new(1),
            finished_insert_count: AtomicUsize::new(1),
        })
    }

    async fn insert_rows(&self) -> TestResult {
        let value = self.started_insert_count.fetch_add(1, SeqCst) % 100 + 1;
        let insert = format!(
            "INSERT INTO {} VALUES ({value}), (-{value})",
            self.table_name
        );
        self.fixture.execute_sql(&insert).await?;
        self.finished_insert_count.fetch_add(1, SeqCst);
        Ok(())
    }

    async fn run_query(&self, sql: &str) -> TestResult<ResultSet> {
        let result_set = ResultSet::from_sql(&self.fixture.gpu_session, sql).await?;
        ensure!(
            result_set.get_gpu_report().is_fully_on_gpu(),
            "{sql} ran on the CPU"
        );
        Ok(result_set)
    }

    /// Runs each query once. The private table must contain every insert that preceded its query.
    async fn run_round(&self, expected: &[Vec<Row>]) -> TestResult {
        for (sql, expected) in WORKLOAD.into_iter().zip(expected) {
            let rows = self.run_query(sql).await?.rows;
            let is_equal = diff_row_counts(expected, &rows).is_empty();
            ensure!(is_equal, "{sql}\n{}", describe_difference(expected, &rows));
        }
        let min_insert_count = self.finished_insert_count.load(SeqCst);
        let sql = format!(
            "SELECT sum(x), count(*) FROM {} WHERE x <> 0",
            self.table_name
        );
        let actual = self.run_query(&sql).await?.format_lines();
        let max_insert_count = self.started_insert_count.load(SeqCst);
        ensure!(
            (min_insert_count..=max_insert_count)
                .any(|insert_count| actual == [format!("0 {}", insert_count * 2)]),
            "{sql} returned {actual:?} after {min_insert_count} to {max_insert_count} inserts"
        );
        Ok(())
    }
}

async fn run_clients(
    fixture: &Fixture,
    client_count: usize,
    duration: Duration,
) -> TestResult<Measurements> {
    let mut expected = Vec::new();
    for sql in WORKLOAD {
        expected.push(ResultSet::from_sql(&fixture.baseline, sql).await?.rows);
    }
    let expected = Arc::new(expected);
    let mut sessions = Vec::new();
    for index in 0..SESSION_COUNT {
        sessions.push(Arc::new(Session::new(fixture, index).await?));
    }
    let start = Instant::now();
    let mut client_tasks = JoinSet::<TestResult<usize>>::new();
    for client in 0..client_count {
        let (sessions, expected) = (sessions.clone(), Arc::clone(&expected));
        client_tasks.spawn(async move {
            let mut round_count = 0;
            while round_count == 0 || start.elapsed() < duration {
                sessions[(client + round_count) % SESSION_COUNT]
                    .run_round(&expected)
                    .await?;
                round_count += 1;
            }
            Ok(round_count * (WORKLOAD.len() + 1))
        });
    }
    let (mut query_count, mut memory_samples) = (0, Vec::new());
    let mut ticks = tokio::time::interval(Duration::from_millis(100));
    ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    loop {
        tokio::select! {
            finished = client_tasks.join_next() => match finished {
                Some(client) => query_count += client??,
                None => break,
            },
            _ = ticks.tick() => {
                memory_samples.push([fixture.gpu.get_used_memory(), get_resident_set_bytes()]);
                sessions[memory_samples.len() % SESSION_COUNT].insert_rows().await?;
            }
        }
    }
    let queries_per_second = query_count as f64 / start.elapsed().as_secs_f64();
    Ok(Measurements {
        queries_per_second,
        memory_samples,
    })
}

/// Returns the resident set size of the process in bytes, or zero if it is unavailable.
fn get_resident_set_bytes() -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:"));
    let kibibytes = line.and_then(|line| line.split_whitespace().next()?.parse::<usize>().ok());
    kibibytes.unwrap_or(0) << 10
}
