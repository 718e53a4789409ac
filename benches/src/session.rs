//! A baseline or plugin session, and timed query execution in it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::physical_plan::collect;
use datafusion::prelude::SessionContext;
use datafusion_cuda::internal::Gpu;
use datafusion_cuda::{GpuExt, GpuOptions, GpuReport, open_gpu, warm_ups_done};
use tokio::runtime::Runtime;

use crate::Result;
use crate::data::{PreparedDataset, Storage};
use crate::options::{Options, Source};
use crate::result_digest::{ResultDigest, ResultOrder};
use crate::statistics::to_milliseconds;

pub struct Session<'a> {
    runtime: &'a Runtime,
    context: SessionContext,
    timeout: Duration,
}

/// The times and GPU metrics of one execution.
pub struct Timing {
    /// From the SQL string to the last batch.
    pub total_ms: f64,
    /// From the SQL string to the physical plan.
    pub plan_ms: f64,
    pub report: GpuReport,
}

/// The result of one execution.
pub struct QueryOutput {
    pub batches: Vec<RecordBatch>,
    schema: SchemaRef,
    order: ResultOrder,
}

impl QueryOutput {
    pub fn compute_digest(&self) -> Result<ResultDigest> {
        ResultDigest::new(&self.schema, &self.batches, &self.order)
    }
}

impl<'a> Session<'a> {
    pub fn new_baseline(runtime: &'a Runtime, options: &Options) -> Result<Self> {
        let session = Self::new(runtime, options, SessionContext::new());
        for (key, value) in &options.set {
            if key.starts_with("datafusion.") {
                session.set_option(key, value)?;
            }
        }
        Ok(session)
    }

    pub fn new_plugin(runtime: &'a Runtime, options: &Options, source: Source) -> Result<Self> {
        let session = Self::new(runtime, options, SessionContext::new().with_gpu());
        for (key, value) in options.get_plugin_settings(source) {
            session.set_option(key, value)?;
        }
        Ok(session)
    }

    fn new(runtime: &'a Runtime, options: &Options, context: SessionContext) -> Self {
        Self {
            runtime,
            context,
            timeout: options.get_timeout(),
        }
    }

    fn set_option(&self, key: &str, value: &str) -> Result<()> {
        let state = self.context.state_ref();
        state.write().config_mut().options_mut().set(key, value)?;
        Ok(())
    }

    pub fn with_tables(self, data: &PreparedDataset, storage: Storage) -> Result<Self> {
        self.runtime
            .block_on(data.register_tables(&self.context, storage))?;
        Ok(self)
    }

    pub fn open_gpu(&self) -> Result<Arc<Gpu>> {
        Ok(open_gpu(self.context.state().config_options())?)
    }

    /// Returns the device, if it is already initialized.
    pub fn get_initialized_gpu(&self) -> Option<Arc<Gpu>> {
        let config = self.context.copied_config();
        let options = config.options().extensions.get::<GpuOptions>()?;
        Gpu::get_if_open(&options.device)?.ok()
    }

    /// Waits for the loading and compiling that `auto` does in the background.
    pub fn wait_for_warm_ups(&self) -> Result<()> {
        self.run_on_worker(warm_ups_done())
    }

    pub fn execute_sql(&self, sql: &str) -> Result<(Timing, QueryOutput)> {
        let (context, sql) = (self.context.clone(), sql.to_owned());
        self.run_on_worker(async move {
            let start = Instant::now();
            let frame = context.sql(&sql).await?;
            let plan = frame.create_physical_plan().await?;
            let plan_ms = to_milliseconds(start.elapsed());
            let batches = collect(Arc::clone(&plan), context.task_ctx()).await?;
            let timing = Timing {
                total_ms: to_milliseconds(start.elapsed()),
                plan_ms,
                report: GpuReport::of(&plan),
            };
            let output = QueryOutput {
                batches,
                schema: plan.schema(),
                order: ResultOrder::try_from_plan(frame.logical_plan())?,
            };
            Ok((timing, output))
        })?
    }

    /// Runs `future` on a runtime worker thread, as a server would. A panic or timeout becomes an
    /// error.
    fn run_on_worker<T: Send + 'static>(
        &self,
        future: impl Future<Output = T> + Send + 'static,
    ) -> Result<T> {
        let mut task = self.runtime.spawn(future);
        let result = self
            .runtime
            .block_on(async { tokio::time::timeout(self.timeout, &mut task).await });
        task.abort();
        Ok(result.map_err(|_| format!("timed out after {:?}", self.timeout))??)
    }
}
