//! The interface between a GPU subplan's driver thread and its sources.

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;

use datafusion::execution::TaskContext;
use datafusion::execution::memory_pool::MemoryConsumer;
use datafusion_cuda_kernels::{self as kernels, DeviceBatch, Error, ExecutionContext, Source};
use futures::future::join_all;

use super::batch_upload::Uploader;
use super::parquet::ReadScheduler;
use super::scan_state::should_use_page_pruning;
use super::source_dictionaries::SourceDictionaries;
use super::{PassThroughColumns, ReplayPolicy, SourceDictionary, SourceScan, Waiter};
use crate::metrics::OperatorMetrics;

const MAX_PASS_THROUGH_BYTES: usize = 1 << 30;

/// State shared by all sources of one execution.
pub(crate) struct ScanContext {
    pub(super) uploader: Arc<Uploader>,
    pub(super) task_context: Arc<TaskContext>,
    pub waiter: Waiter,
    pub(super) pass_through: RefCell<PassThroughColumns>,
    pub(super) use_cache: bool,
    pub(super) may_stop_early: bool,
}

impl ScanContext {
    pub fn new(
        context: Arc<ExecutionContext>,
        task_context: Arc<TaskContext>,
        waiter: Waiter,
        counters: Arc<OperatorMetrics>,
        use_cache: bool,
        may_stop_early: bool,
        rejects_null_entries: bool,
    ) -> Self {
        let reservation = MemoryConsumer::new("GpuUpload").register(task_context.memory_pool());
        let uploader = Arc::new(Uploader {
            context,
            counters,
            reservation,
            next_pass_through_id: AtomicU32::new(0),
            rejects_null_entries,
            read_scheduler: ReadScheduler::default(),
            dictionaries: SourceDictionaries::default(),
        });
        Self {
            uploader,
            task_context,
            waiter,
            pass_through: RefCell::default(),
            use_cache,
            may_stop_early,
        }
    }

    /// Returns the pass-through columns that the rows read so far may reference.
    pub fn get_pass_through_columns(&self) -> PassThroughColumns {
        self.pass_through.borrow().clone()
    }

    /// The narrow dictionaries of the input read so far.
    pub fn get_source_dictionaries(&self) -> Vec<SourceDictionary> {
        self.uploader.dictionaries.to_vec()
    }

    pub fn open_scans<'a>(
        &'a self,
        scans: &'a mut [SourceScan],
    ) -> kernels::Result<Vec<OpenScan<'a>>> {
        if !self.use_cache && !self.may_stop_early {
            let find_device_decoded_files = async |scan: &SourceScan| {
                let files = scan.open_parquet_files(self).await;
                if should_use_page_pruning(files.as_deref()).await {
                    None
                } else {
                    files
                }
            };
            let files = self
                .waiter
                .block_on(join_all(scans.iter().map(find_device_decoded_files)))?;
            let parquet_scans = scans.iter_mut().zip(files);
            let mut parquet_scans: Vec<_> = parquet_scans
                .filter_map(|(scan, files)| Some((scan, files?)))
                .collect();
            // Small tables are usually the build sides of joins, so they are needed first.
            parquet_scans.sort_by_cached_key(|(_, files)| files.count_rows());
            for (scan, files) in parquet_scans {
                scan.start_prefetch(self, files);
            }
        }
        let open_scan = |scan| OpenScan {
            scan_context: self,
            scan: RefCell::new(scan),
        };
        Ok(scans.iter_mut().map(open_scan).collect())
    }
}

pub(crate) struct OpenScan<'a> {
    scan_context: &'a ScanContext,
    scan: RefCell<&'a mut SourceScan>,
}

impl OpenScan<'_> {
    pub fn get_replay_policy(&self) -> ReplayPolicy {
        self.scan.borrow().get_current_replay_policy()
    }
}

impl Source for OpenScan<'_> {
    fn estimate_row_count(&self) -> usize {
        self.scan.borrow().estimate_row_count()
    }

    fn read_next_chunk(&self) -> kernels::Result<Option<DeviceBatch>> {
        let mut scan = self.scan.borrow_mut();
        // Unless the subplan only filters and projects, pass-through columns are retained until it
        // ends.
        if !scan.is_row_wise
            && self.scan_context.pass_through.borrow().byte_count > MAX_PASS_THROUGH_BYTES
        {
            return Err(Error::Unsupported(format!(
                "pass-through columns, which stay on the host, exceed the limit of {} GiB",
                MAX_PASS_THROUGH_BYTES >> 30
            )));
        }
        scan.next_chunk(self.scan_context)
    }
}
