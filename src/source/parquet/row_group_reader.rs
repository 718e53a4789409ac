//! Batches row groups into chunks, and prefetches the next chunks while the device processes the
//! current one.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use datafusion::common::runtime::SpawnedTask;
use datafusion::execution::object_store::ObjectStoreUrl;
use datafusion_cuda_kernels::parquet::{ChunkAssembler, prepare_decoders};
use datafusion_cuda_kernels::{Column, DeviceBatch, Error, Result};

use super::ParquetFiles;
use super::decode_path::DecodePath;
use super::load::{LoadedRowGroups, RowGroupLoader};
use crate::plan_util::errors::convert_join_error;
use crate::source::batch_upload::HostBatches;
use crate::source::scan_context::ScanContext;

/// The maximum compressed size of a chunk. Larger chunks amortize overhead, but decoding the last
/// chunk overlaps with no upload.
const MAX_COMPRESSED_BYTES: usize = 384 << 20;
/// A scan with fewer compressed bytes loads too quickly for prefetching to matter.
const MIN_PREFETCH_BYTES: usize = 4 << 20;
const MAX_CHUNK_ROWS: usize = 1 << 28;
/// The number of chunks that are loaded ahead of the current one.
const PREFETCH_DEPTH: usize = 2;

/// The size of a set of column chunks.
#[derive(Default, Clone, Copy)]
struct ChunkSize {
    row_count: usize,
    compressed_bytes: usize,
    /// The estimated peak device memory during decoding.
    peak_bytes: usize,
}

impl ParquetFiles {
    fn estimate_size(&self, row_group_index: usize, columns: &[usize]) -> ChunkSize {
        const BYTES_PER_VALUE: usize = 8;
        let row_group = &self.row_groups[row_group_index];
        let (metadata, row_count) = (self.get_row_group_metadata(row_group), row_group.row_count);
        let (mut compressed_bytes, mut peak_bytes) =
            (0, row_count * columns.len() * BYTES_PER_VALUE);
        for column in columns {
            let sizes = match self.get_decode_path(row_group, *column) {
                DecodePath::Constant(_) => continue,
                DecodePath::Device(leaf_index, _) => {
                    let chunk = metadata.column(*leaf_index);
                    [chunk.compressed_size(), chunk.uncompressed_size()]
                }
                DecodePath::Host => {
                    [metadata.total_byte_size() / metadata.num_columns().max(1) as i64; 2]
                }
            };
            let [compressed, uncompressed] =
                sizes.map(|byte_count| byte_count.clamp(0, 1 << 40) as usize);
            compressed_bytes += compressed;
            peak_bytes += compressed + 2 * uncompressed;
        }
        ChunkSize {
            row_count,
            compressed_bytes,
            peak_bytes,
        }
    }

    /// Whether the device would decode any of `columns`, and each row group fits within
    /// `memory_limit`.
    pub fn supports_device_decoding(&self, columns: &[usize], memory_limit: usize) -> bool {
        let is_device_decoded = |row_group| {
            let mut decode_paths = columns
                .iter()
                .map(|column| self.get_decode_path(row_group, *column));
            decode_paths.any(|decode_path| !matches!(decode_path, DecodePath::Host))
        };
        let fits_in_memory =
            |index| self.estimate_size(index, columns).peak_bytes <= memory_limit / 4;
        (columns.is_empty() || self.row_groups.iter().any(is_device_decoded))
            && (0..self.row_groups.len()).all(fits_in_memory)
    }

    /// Loads `column` of `row_groups` in the encoding of a resident column.
    pub fn load_column(
        self: &Arc<Self>,
        scan_context: &ScanContext,
        row_groups: Range<usize>,
        column: usize,
    ) -> Result<Column> {
        let mut row_group_reader = RowGroupReader {
            assembler: ChunkAssembler::with_narrow_packing(),
            is_pruning_enabled: false,
            ..RowGroupReader::new(scan_context, self, row_groups, vec![column], false)
        };
        let mut column_chunks = Vec::new();
        while let Some(chunk) = row_group_reader.next_chunk(scan_context)? {
            column_chunks.extend(chunk.columns);
        }
        Column::encode_chunks(&scan_context.uploader.context, column_chunks)
    }
}

/// Reads selected columns of a range of row groups, and decodes them on the device.
pub(in crate::source) struct RowGroupReader {
    loader: RowGroupLoader,
    columns: Vec<usize>,
    assembler: ChunkAssembler,
    is_pruning_enabled: bool,
    /// The predicate generation with which `pending_row_groups` was last pruned.
    pruned_generation: Option<u64>,
    pending_row_groups: VecDeque<usize>,
    in_flight_loads: VecDeque<(Vec<usize>, SpawnedTask<Result<LoadedRowGroups>>)>,
    max_compressed_bytes: usize,
    /// The row groups before this index have been returned or pruned.
    next_row_group: usize,
    end_row_group: usize,
    /// Retained so that the memory reservations of pass-through columns stay alive.
    pass_through_batches: Vec<HostBatches>,
}

impl RowGroupReader {
    /// With `start_small`, the first chunk is minimal for low latency, and later chunks grow.
    pub fn new(
        scan_context: &ScanContext,
        files: &Arc<ParquetFiles>,
        row_groups: Range<usize>,
        columns: Vec<usize>,
        start_small: bool,
    ) -> Self {
        prepare_decoders(&scan_context.uploader.context);
        Self {
            loader: RowGroupLoader {
                files: files.clone(),
                uploader: scan_context.uploader.clone(),
                task_context: scan_context.task_context.clone(),
            },
            columns,
            assembler: ChunkAssembler::with_uniform_packing(),
            is_pruning_enabled: true,
            pruned_generation: None,
            next_row_group: row_groups.start,
            end_row_group: row_groups.end,
            pending_row_groups: row_groups.collect(),
            in_flight_loads: VecDeque::new(),
            max_compressed_bytes: if start_small { 1 } else { MAX_COMPRESSED_BYTES },
            pass_through_batches: Vec::new(),
        }
    }

    pub fn files(&self) -> &Arc<ParquetFiles> {
        &self.loader.files
    }

    /// The index of the first row group after the chunks returned so far.
    pub fn next_row_group(&self) -> usize {
        self.next_row_group
    }

    /// Releases the pass-through batches of earlier chunks. No row may reference them any more.
    pub fn release_pass_through_batches(&mut self) {
        self.pass_through_batches.clear();
    }

    /// Prunes again if a dynamic filter has changed, and cancels loads that are mostly pruned or
    /// incomplete.
    fn prune_pending_row_groups(&mut self) {
        let files = &self.loader.files;
        let generation = Some(files.get_predicate_generation());
        if !self.is_pruning_enabled || self.pruned_generation == generation {
            return;
        }
        self.pruned_generation = generation;
        // Re-evaluates every remaining row group, since the previous filter may be from an earlier
        // execution.
        self.pending_row_groups = files
            .prune_row_groups((self.next_row_group..self.end_row_group).collect())
            .into();
        let mut retained_load_count = 0;
        for (row_groups, _) in &self.in_flight_loads {
            let required_count = self
                .pending_row_groups
                .partition_point(|index| Some(index) <= row_groups.last());
            let is_loading = |index| row_groups.binary_search(index).is_ok();
            if 2 * required_count <= row_groups.len()
                || !self
                    .pending_row_groups
                    .range(..required_count)
                    .all(is_loading)
            {
                break;
            }
            self.pending_row_groups.drain(..required_count);
            retained_load_count += 1;
        }
        self.in_flight_loads.truncate(retained_load_count);
    }

    /// Dequeues the row groups of the next chunk.
    fn take_chunk_row_groups(&mut self) -> Vec<usize> {
        let (files, settings) = (&self.loader.files, self.loader.uploader.context.settings());
        let max_rows = settings
            .chunk_rows
            .unwrap_or(usize::MAX)
            .min(MAX_CHUNK_ROWS);
        let (mut row_groups, mut total) = (Vec::new(), ChunkSize::default());
        while let Some(index) = self.pending_row_groups.front() {
            let size = files.estimate_size(*index, &self.columns);
            let exceeds_limit = total.row_count + size.row_count > max_rows
                || total.compressed_bytes + size.compressed_bytes > self.max_compressed_bytes
                || total.peak_bytes + size.peak_bytes > settings.memory_limit / 16;
            if exceeds_limit && !row_groups.is_empty() {
                break;
            }
            row_groups.extend(self.pending_row_groups.pop_front());
            total.row_count += size.row_count;
            total.compressed_bytes += size.compressed_bytes;
            total.peak_bytes += size.peak_bytes;
        }
        self.max_compressed_bytes =
            (4 * total.compressed_bytes).clamp(self.max_compressed_bytes, MAX_COMPRESSED_BYTES);
        row_groups
    }

    /// Whether to prefetch before a join's dynamic filter can prune the scan. An unnecessary read
    /// of a local file costs little, but a remote store may charge for each byte.
    pub fn should_prefetch(&self) -> bool {
        let files = &self.loader.files;
        let get_compressed_bytes =
            |index: &usize| files.estimate_size(*index, &self.columns).compressed_bytes;
        files.get_predicate_generation() == 0
            || files.config.object_store_url == ObjectStoreUrl::local_filesystem()
                && self
                    .pending_row_groups
                    .iter()
                    .map(get_compressed_bytes)
                    .sum::<usize>()
                    >= MIN_PREFETCH_BYTES
    }

    /// Starts loading the next chunks.
    pub fn prefetch_chunks(&mut self) {
        self.prune_pending_row_groups();
        self.spawn_loads();
    }

    fn spawn_loads(&mut self) {
        while self.in_flight_loads.len() < PREFETCH_DEPTH && !self.pending_row_groups.is_empty() {
            let row_groups = self.take_chunk_row_groups();
            let ticket = self.loader.uploader.read_scheduler.issue_ticket();
            let load_task = self.loader.clone().load_row_groups(
                ticket,
                row_groups.clone(),
                self.columns.clone(),
            );
            self.in_flight_loads
                .push_back((row_groups, SpawnedTask::spawn(load_task)));
        }
    }

    /// A corrupt-page error contains the row group's index. Must not be called again after an
    /// error.
    pub fn next_chunk(&mut self, scan_context: &ScanContext) -> Result<Option<DeviceBatch>> {
        self.prefetch_chunks();
        let Some((row_groups, load_task)) = self.in_flight_loads.pop_front() else {
            return Ok(None);
        };
        let resolve_row_group_index = |error| match error {
            Error::CorruptPage {
                row_group_index: position,
            } => Error::CorruptPage {
                row_group_index: row_groups[position],
            },
            other => other,
        };
        let loaded = scan_context
            .waiter
            .block_on(load_task)?
            .map_err(convert_join_error)?
            .map_err(resolve_row_group_index)?;
        self.spawn_loads();
        let (context, files) = (&scan_context.uploader.context, &self.loader.files);
        let columns = self
            .assembler
            .assemble_columns(context, &loaded.column_chunks)
            .map_err(resolve_row_group_index)?;
        for (pass_through, batches) in loaded.pass_through {
            scan_context
                .pass_through
                .borrow_mut()
                .merge_from(&pass_through);
            self.pass_through_batches.push(batches);
        }
        self.next_row_group = row_groups[row_groups.len() - 1] + 1;
        let row_count = row_groups
            .iter()
            .map(|index| files.row_groups[*index].row_count)
            .sum();
        Ok(Some(DeviceBatch { row_count, columns }))
    }
}
