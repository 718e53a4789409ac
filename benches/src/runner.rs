//! Schedules the baseline, warm-up and timed runs of each query.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::arrow::array::AsArray;
use datafusion_cuda::internal::Gpu;
use tokio::runtime::Runtime;

use crate::data::{PreparedDataset, Storage};
use crate::external::DuckDb;
use crate::options::{Mode, Options, Source};
use crate::record::Record;
use crate::result_digest::ResultDigest;
use crate::session::{Session, Timing};
use crate::statistics::{find_median, measure_median_ms, to_milliseconds};
use crate::suite::{Query, Suite};
use crate::{Result, progress};

/// Measures queries over one data set at one scale.
pub struct BenchmarkRunner<'a> {
    pub runtime: &'a Runtime,
    pub options: &'a Options,
    /// Also `None` during a cold pass, which must initialize the device itself.
    pub gpu: Option<Arc<Gpu>>,
    pub data: &'a PreparedDataset,
    /// The baseline time and result, keyed by storage and SQL string. Sources with the same storage
    /// reuse them.
    baselines: HashMap<(Storage, String), Result<(f64, ResultDigest)>>,
    duckdb: HashMap<Storage, Option<DuckDb>>,
}

/// The sessions that are compared over one source.
pub struct SessionSet<'a> {
    source: Source,
    storage: Storage,
    /// Computes the baseline times and results, without the plugin.
    baseline: Session<'a>,
    /// A second baseline session, interleaved with `plugin` so that their caches are equally warm.
    interleaved_baseline: Session<'a>,
    plugin: Session<'a>,
}

impl SessionSet<'_> {
    /// Executes `sql` in the plugin's session only.
    pub fn execute_in_plugin(&self, sql: &str) -> Result<()> {
        self.plugin.execute_sql(sql).map(drop)
    }

    /// Ends a pass, and releases device memory for the next pass or another process.
    pub fn free_gpu(self) {
        if let Err(error) = self.plugin.wait_for_warm_ups() {
            eprintln!("Continuing with warm-ups still in progress: {error}");
        }
        if let Some(gpu) = self.plugin.get_initialized_gpu() {
            gpu.clear_cache();
        }
    }
}

impl<'a> BenchmarkRunner<'a> {
    pub fn new(
        runtime: &'a Runtime,
        options: &'a Options,
        gpu: Option<Arc<Gpu>>,
        data: &'a PreparedDataset,
    ) -> Self {
        Self {
            runtime,
            options,
            gpu,
            data,
            baselines: HashMap::new(),
            duckdb: HashMap::new(),
        }
    }

    pub fn create_sessions(&self, source: Source, storage: Storage) -> Result<SessionSet<'a>> {
        let create_baseline_session =
            || Session::new_baseline(self.runtime, self.options)?.with_tables(self.data, storage);
        let plugin = Session::new_plugin(self.runtime, self.options, source)?;
        Ok(SessionSet {
            source,
            storage,
            baseline: create_baseline_session()?,
            interleaved_baseline: create_baseline_session()?,
            plugin: plugin.with_tables(self.data, storage)?,
        })
    }

    /// Runs `query` in the baseline session and DuckDB, and caches the times for `measure_query`.
    pub fn measure_baselines(&mut self, sessions: &SessionSet, query: &Query) {
        self.get_or_measure_baseline(sessions, query);
        self.time_duckdb(sessions.storage, query);
    }

    /// Measures `query`. A failure is stored in the record, with the measurements that preceded it.
    pub fn measure_query(&mut self, sessions: &SessionSet, suite: &Suite, query: &Query) -> Record {
        let mut record = Record {
            suite: suite.name.clone(),
            query: query.name.clone(),
            scale: self.data.scale,
            source: sessions.source,
            storage: sessions.storage,
            text_bytes: self.data.get_text_bytes(),
            ..Record::default()
        };
        if let Err(error) = self.populate_record(&mut record, sessions, query) {
            record.error = Some(error.to_string());
        }
        record.duckdb_ms = self.time_duckdb(sessions.storage, query);
        record
    }

    fn time_duckdb(&mut self, storage: Storage, query: &Query) -> Option<f64> {
        if !self.options.duckdb {
            return None;
        }
        let duckdb = self.duckdb.entry(storage).or_insert_with(|| {
            let print_error =
                |error| progress::suspend_bars(|| eprintln!("Skipping DuckDB: {error}"));
            DuckDb::spawn(self.options, self.data, storage)
                .map_err(print_error)
                .ok()
        });
        duckdb.as_mut()?.time_query(query)
    }

    /// Whether baseline runs alternate with the plugin's runs.
    fn should_interleave(&self, sessions: &SessionSet) -> bool {
        self.options.mode == Mode::Auto && !self.options.gpu_only && sessions.source != Source::Cold
    }

    fn get_or_measure_baseline(
        &mut self,
        sessions: &SessionSet,
        query: &Query,
    ) -> Option<&Result<(f64, ResultDigest)>> {
        if self.options.gpu_only {
            return None;
        }
        let run_count = match self.should_interleave(sessions) {
            true => 1,
            false => self.options.get_cpu_run_count(self.data),
        };
        let entry = self.baselines.entry((sessions.storage, query.sql.clone()));
        Some(entry.or_insert_with(|| measure_baseline(&sessions.baseline, query, run_count)))
    }

    fn populate_record(
        &mut self,
        record: &mut Record,
        sessions: &SessionSet,
        query: &Query,
    ) -> Result<()> {
        let (options, gpu) = (self.options, self.gpu.clone());
        let interleaved_baseline = self
            .should_interleave(sessions)
            .then_some(&sessions.interleaved_baseline);
        let baseline = (self
            .get_or_measure_baseline(sessions, query)
            .map(Result::as_ref)
            .transpose())
        .map_err(|error| format!("baseline: {error}"))?;
        record.cpu_ms = baseline.map(|&(cpu_ms, _)| cpu_ms);
        let mut trial = QueryTrial {
            plugin: &sessions.plugin,
            interleaved_baseline,
            query,
            expected: baseline.map(|(_, digest)| digest),
            record,
        };
        if sessions.source == Source::Cold {
            return trial.execute_timed_runs(1);
        }
        if let Some(gpu) = gpu.filter(|_| !options.no_first) {
            sessions.plugin.wait_for_warm_ups()?;
            gpu.clear_cache();
            gpu.clear_kernel_cache();
        }
        trial.execute_warm_up_runs(options)?;
        trial.execute_timed_runs(options.runs.get())?;
        if options.explain || (sessions.source == Source::Resident && trial.record.used_gpu) {
            trial.run_explain_analyze(options.explain)?;
        }
        Ok(())
    }
}

fn measure_baseline(
    baseline: &Session,
    query: &Query,
    run_count: usize,
) -> Result<(f64, ResultDigest)> {
    let mut digest = None;
    let ms = measure_median_ms(run_count, || {
        let (timing, output) = baseline.execute_sql(&query.sql)?;
        if digest.is_none() {
            digest = Some(output.compute_digest()?);
        }
        Ok(timing.total_ms)
    })?;
    Ok((ms, digest.ok_or("the run count is 0")?))
}

/// The plugin's runs of one query.
struct QueryTrial<'a> {
    plugin: &'a Session<'a>,
    /// Alternates with `plugin`, so that system noise affects both equally.
    interleaved_baseline: Option<&'a Session<'a>>,
    query: &'a Query,
    expected: Option<&'a ResultDigest>,
    record: &'a mut Record,
}

impl QueryTrial<'_> {
    /// Executes the initial runs that compile kernels and load columns.
    fn execute_warm_up_runs(&mut self, options: &Options) -> Result<()> {
        let first_run_times = (
            self.run_interleaved_baseline()?,
            Some(self.run_plugin()?.total_ms),
        );
        if !options.no_first {
            (self.record.cpu_first_ms, self.record.gpu_first_ms) = first_run_times;
        }
        if options.mode == Mode::Auto {
            // The baseline runs first, or it would compete for CPU with the warm-up that this run
            // starts.
            self.record.cpu_second_ms = self.run_interleaved_baseline()?;
            self.record.gpu_second_ms = Some(self.run_plugin()?.total_ms);
            self.plugin.wait_for_warm_ups()?;
            self.run_plugin()?;
            self.plugin.wait_for_warm_ups()?;
        }
        Ok(())
    }

    fn execute_timed_runs(&mut self, run_count: usize) -> Result<()> {
        let (mut baseline_times, mut timings) = (Vec::new(), Vec::new());
        for _ in 0..run_count {
            baseline_times.extend(self.run_interleaved_baseline()?);
            timings.push(self.run_plugin()?);
        }
        let record = &mut *self.record;
        record.cpu_ms = find_median(baseline_times, |&ms| ms).or(record.cpu_ms);
        record.on_gpu = timings.iter().all(|timing| timing.report.is_fully_on_gpu());
        let timing = find_median(timings, |timing| timing.total_ms).ok_or("the run count is 0")?;
        record.gpu_ms = Some(timing.total_ms);
        record.plan_ms = Some(timing.plan_ms);
        record.used_gpu = !timing.report.gpu_operators.is_empty();
        record.upload_bytes = timing.report.upload_bytes;
        record.input_bytes = timing.report.input_bytes;
        record.host_decoded_columns = timing.report.host_decoded_columns;
        record.upload_ms = Some(to_milliseconds(timing.report.upload_time));
        Ok(())
    }

    /// Kernel times are exact only under EXPLAIN ANALYZE, which synchronizes after each launch.
    fn run_explain_analyze(&mut self, keep_plan: bool) -> Result<()> {
        let (timing, output) = self
            .plugin
            .execute_sql(&format!("EXPLAIN ANALYZE {}", self.query.sql))?;
        self.record.kernel_ms = Some(to_milliseconds(timing.report.kernel_time));
        self.record.resident_bytes = timing.report.resident_bytes;
        if keep_plan {
            let plans = output
                .batches
                .iter()
                .filter_map(|batch| batch.column(1).as_string_opt::<i32>());
            self.record.plan = Some(plans.flatten().flatten().collect());
        }
        Ok(())
    }

    fn run_interleaved_baseline(&self) -> Result<Option<f64>> {
        let execution = self
            .interleaved_baseline
            .map(|interleaved_baseline| interleaved_baseline.execute_sql(&self.query.sql))
            .transpose()?;
        Ok(execution.map(|(timing, _)| timing.total_ms))
    }

    /// Checks the result of every run, since a race condition may not reproduce.
    fn run_plugin(&mut self) -> Result<Timing> {
        let (timing, output) = self.plugin.execute_sql(&self.query.sql)?;
        self.record.row_count = Some(output.batches.iter().map(|batch| batch.num_rows()).sum());
        if let Some(expected) = self.expected {
            self.record
                .record_comparison(expected.check_matches(&output.compute_digest()?));
        }
        if let Some(reference_result) = &self.query.reference_result {
            self.record
                .record_comparison(reference_result.check_matches(&output.batches));
        }
        Ok(timing)
    }
}
