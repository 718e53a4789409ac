//! The state machine that selects how one source is read, and tracks its remaining rows.

use std::cell::OnceCell;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use datafusion::error::Result;
use datafusion::execution::TaskContext;
use datafusion::physical_plan::execution_plan::reset_plan_states;
use datafusion_cuda_kernels::{self as kernels, DeviceBatch, Error};

use super::cached::{BlockStorage, CachedSource};
use super::parquet::{ParquetFiles, RowGroupReader};
use super::stream_source::{ReplayPolicy, StreamSource};
use super::{ScanContext, Waiter, estimate_row_count};
use crate::plan_util::is_parquet_scan;
use crate::plan_util::{PlanRef, is_replayable};

#[derive(Default)]
enum ScanState {
    #[default]
    Unread,
    Cached(CachedSource),
    DeviceDecoded(DeviceDecodedScan),
    Streamed(StreamSource),
}

/// Parquet files whose pages are streamed to the device.
struct DeviceDecodedScan {
    row_group_reader: RowGroupReader,
    replay_policy: ReplayPolicy,
    /// The index of the first row group of the current chunk.
    current_row_group: usize,
}

/// One source of a GPU subplan, and its read position.
///
/// If one read path fails, the next continues with the remaining rows: resident columns, then
/// Parquet pages, then the plan's own stream.
pub(crate) struct SourceScan {
    plan: PlanRef,
    /// Whether the subplan only filters and projects this source.
    pub(super) is_row_wise: bool,
    estimated_row_count: OnceCell<usize>,
    state: ScanState,
    /// The path of a file with a corrupt page. DataFusion's errors do not include the path.
    corrupt_file_path: Option<String>,
}

/// Whether another read path might succeed after `error`. With assertions enabled, a panic must
/// fail the query instead.
fn is_recoverable(error: &Error, scan_context: &ScanContext) -> bool {
    match error {
        Error::OutOfMemory { .. }
        | Error::Unsupported(_)
        | Error::CorruptPage { .. }
        | Error::Io { .. } => true,
        Error::Panic { .. } if !scan_context.uploader.context.should_assert_ranges() => {
            log::warn!("internal error in a scan: {error}");
            true
        }
        _ => false,
    }
}

pub(super) async fn should_use_page_pruning(files: Option<&ParquetFiles>) -> bool {
    let Some(files) = files else { return false };
    files.is_page_index_selective().await.unwrap_or(false)
}

impl SourceScan {
    pub fn new(plan: PlanRef, is_row_wise: bool) -> Self {
        Self {
            plan,
            is_row_wise,
            estimated_row_count: OnceCell::new(),
            state: ScanState::Unread,
            corrupt_file_path: None,
        }
    }

    /// Returns a plan for the rows that a runtime fallback must process, or `None` if they cannot
    /// be replayed.
    pub fn into_remainder_plan(mut self) -> Result<Option<PlanRef>> {
        if let (Some(path), ScanState::Streamed(stream_source)) =
            (&self.corrupt_file_path, &mut self.state)
            && let Some(error) = stream_source.take_error()
        {
            return Err(error.context(format!("cannot read the Parquet file {path}")));
        }
        match self.state {
            ScanState::DeviceDecoded(device_scan)
                if device_scan.replay_policy == ReplayPolicy::CurrentChunk =>
            {
                Ok(Some(
                    device_scan
                        .row_group_reader
                        .files()
                        .create_host_scan(device_scan.current_row_group),
                ))
            }
            ScanState::Cached(cached_source) if self.is_row_wise => {
                cached_source.create_remainder_plan(self.plan).map(Some)
            }
            ScanState::Unread | ScanState::Cached(_) | ScanState::DeviceDecoded(_) => {
                Ok(Some(self.plan))
            }
            ScanState::Streamed(stream_source)
                if stream_source.replay_policy != ReplayPolicy::Nothing =>
            {
                Ok(Some(stream_source.into_replay(&self.plan)))
            }
            ScanState::Streamed(_) if is_replayable(&self.plan) => {
                reset_plan_states(self.plan).map(Some)
            }
            ScanState::Streamed(mut stream_source) => {
                stream_source.take_error().map_or(Ok(None), Err)
            }
        }
    }

    pub fn estimate_row_count(&self) -> usize {
        *self
            .estimated_row_count
            .get_or_init(|| estimate_row_count(&self.plan))
    }

    /// Whether statistics prune most of the scan's rows.
    pub fn is_point_lookup(&self, task_context: &TaskContext, waiter: &Waiter) -> bool {
        let files = waiter.block_on(ParquetFiles::open(&self.plan, task_context));
        matches!(files, Ok(Ok(Some(files))) if files.is_mostly_pruned())
    }

    /// Returns the replay policy of the current state.
    pub(super) fn get_current_replay_policy(&self) -> ReplayPolicy {
        match &self.state {
            ScanState::Streamed(stream_source) => stream_source.replay_policy,
            ScanState::DeviceDecoded(device_scan) => device_scan.replay_policy,
            ScanState::Cached(_) if self.is_row_wise => ReplayPolicy::CurrentChunk,
            _ => ReplayPolicy::Nothing,
        }
    }

    /// Returns the replay policy for a stream that starts at the first row.
    fn select_replay_policy(&self) -> ReplayPolicy {
        match self.is_row_wise {
            true => ReplayPolicy::CurrentChunk,
            false if is_replayable(&self.plan) => ReplayPolicy::Nothing,
            false => ReplayPolicy::Everything,
        }
    }

    /// Returns the replay policy for a stream that starts at `first_row_group`. Earlier segments
    /// were not retained.
    fn select_replay_policy_from(&self, first_row_group: usize) -> ReplayPolicy {
        if first_row_group == 0 || self.is_row_wise {
            self.select_replay_policy()
        } else {
            ReplayPolicy::Nothing
        }
    }

    pub(super) async fn open_parquet_files(
        &self,
        scan_context: &ScanContext,
    ) -> Option<Arc<ParquetFiles>> {
        // Errors are ignored here, since the scan itself will report them.
        let files = ParquetFiles::open(&self.plan, &scan_context.task_context).await;
        files.ok().flatten().map(Arc::new)
    }

    fn select_initial_state(&self, scan_context: &ScanContext) -> kernels::Result<ScanState> {
        scan_context
            .uploader
            .dictionaries
            .record_memory_table(&self.plan);
        let files = scan_context
            .waiter
            .block_on(self.open_parquet_files(scan_context))?;
        let cached_source = (scan_context.use_cache)
            .then(|| CachedSource::try_open(scan_context, &self.plan, files.clone()));
        Ok(match cached_source.flatten() {
            Some(cached_source) if cached_source.is_loaded => ScanState::Cached(cached_source),
            _ if scan_context
                .waiter
                .block_on(should_use_page_pruning(files.as_deref()))? =>
            {
                let scan =
                    files.map_or_else(|| self.plan.clone(), |files| files.create_host_scan(0));
                self.start_stream_source(scan_context, &scan, self.select_replay_policy())
            }
            Some(cached_source) => ScanState::Cached(cached_source),
            None => self.start_streaming(scan_context, files, 0),
        })
    }

    /// Starts uploading this scan while the device processes earlier ones.
    pub(super) fn start_prefetch(&mut self, scan_context: &ScanContext, files: Arc<ParquetFiles>) {
        if files.supports_device_decoding(
            &self.list_column_indices(),
            scan_context.uploader.context.settings().memory_limit,
        ) {
            self.state = self.start_streaming(scan_context, Some(files), 0);
        }
        if let ScanState::DeviceDecoded(device_scan) = &mut self.state
            && device_scan.row_group_reader.should_prefetch()
        {
            device_scan.row_group_reader.prefetch_chunks();
        }
    }

    fn list_column_indices(&self) -> Vec<usize> {
        (0..self.plan.schema().fields().len()).collect()
    }

    /// Streams the rows starting at `first_row_group`, or all rows if `files` is `None`.
    fn start_streaming(
        &self,
        scan_context: &ScanContext,
        files: Option<Arc<ParquetFiles>>,
        first_row_group: usize,
    ) -> ScanState {
        let replay_policy = self.select_replay_policy_from(first_row_group);
        let Some(files) = files else {
            return self.start_stream_source(scan_context, &self.plan, replay_policy);
        };
        let columns = self.list_column_indices();
        if !files.supports_device_decoding(
            &columns,
            scan_context.uploader.context.settings().memory_limit,
        ) {
            return self.start_stream_source(
                scan_context,
                &files.create_host_scan(first_row_group),
                replay_policy,
            );
        }
        let row_groups = first_row_group..files.get_block_sizes().len();
        ScanState::DeviceDecoded(DeviceDecodedScan {
            row_group_reader: RowGroupReader::new(
                scan_context,
                &files,
                row_groups,
                columns,
                self.should_start_small(scan_context),
            ),
            replay_policy,
            current_row_group: first_row_group,
        })
    }

    fn start_stream_source(
        &self,
        scan_context: &ScanContext,
        plan: &PlanRef,
        replay_policy: ReplayPolicy,
    ) -> ScanState {
        if is_parquet_scan(plan) {
            let column_count = plan.schema().fields().len();
            scan_context
                .uploader
                .counters
                .host_decoded_column_count
                .fetch_add(column_count, Relaxed);
        }
        ScanState::Streamed(StreamSource::start_reading(
            scan_context,
            plan,
            replay_policy,
            self.should_start_small(scan_context),
        ))
    }

    fn should_start_small(&self, scan_context: &ScanContext) -> bool {
        self.is_row_wise || scan_context.may_stop_early
    }

    pub(super) fn next_chunk(
        &mut self,
        scan_context: &ScanContext,
    ) -> kernels::Result<Option<DeviceBatch>> {
        loop {
            self.state = match &mut self.state {
                ScanState::Unread => self.select_initial_state(scan_context)?,
                ScanState::Cached(cached_source) => {
                    match cached_source.next_segment(scan_context) {
                        Err(error)
                            if is_recoverable(&error, scan_context)
                                && (cached_source.current_block == 0
                                    || cached_source.files.is_some()) =>
                        {
                            let (files, first_row_group) =
                                (cached_source.files.clone(), cached_source.current_block);
                            match files {
                                Some(files)
                                    if scan_context
                                        .waiter
                                        .block_on(should_use_page_pruning(Some(&files)))? =>
                                {
                                    self.start_stream_source(
                                        scan_context,
                                        &files.create_host_scan(first_row_group),
                                        self.select_replay_policy_from(first_row_group),
                                    )
                                }
                                files => self.start_streaming(scan_context, files, first_row_group),
                            }
                        }
                        segment => return segment,
                    }
                }
                ScanState::DeviceDecoded(device_scan) => {
                    device_scan.current_row_group = device_scan.row_group_reader.next_row_group();
                    if device_scan.replay_policy == ReplayPolicy::CurrentChunk {
                        device_scan.row_group_reader.release_pass_through_batches();
                        scan_context.pass_through.take();
                    }
                    let error = match device_scan.row_group_reader.next_chunk(scan_context) {
                        Err(error) if is_recoverable(&error, scan_context) => error,
                        chunk => return chunk,
                    };
                    log::info!(
                        "falling back to host decoding for the rest of a Parquet scan: {error}"
                    );
                    let (files, replay_policy) = (
                        device_scan.row_group_reader.files(),
                        device_scan.replay_policy,
                    );
                    if let Error::CorruptPage { row_group_index } = error {
                        self.corrupt_file_path =
                            Some(files.get_row_group_path(row_group_index).to_string());
                    }
                    let remainder_plan = files.create_host_scan(device_scan.current_row_group);
                    self.start_stream_source(scan_context, &remainder_plan, replay_policy)
                }
                ScanState::Streamed(stream_source) => {
                    return stream_source.next_chunk(scan_context);
                }
            };
        }
    }
}
