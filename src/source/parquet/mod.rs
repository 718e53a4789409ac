//! Parquet files, decoded on the device: streamed, or as resident columns.
//!
//! DataFusion caches listings, so each file's version is requested from the store on every
//! execution. A file that differs from the plan's metadata is left to the plan's own scan.

mod byte_range;
mod checksum;
mod decode_path;
mod file_version;
mod footer;
mod host_scan;
mod load;
mod prune;
mod read_scheduler;
mod reader_factory;
mod row_group_reader;
mod sound_predicate;
mod store_identity;
mod versioned_file;

use std::fmt::{self, Write};
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use datafusion::datasource::listing::PartitionedFile;
use datafusion::datasource::physical_plan::{FileScanConfig, FileSource, ParquetSource};
use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::object_store::ObjectStore;
use datafusion::object_store::path::Path;
use datafusion::parquet::file::metadata::RowGroupMetaData;
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_plan::ExecutionPlanProperties;
use datafusion_cuda_kernels::{CacheKey, ColumnOrigin};
use futures::{StreamExt, TryStreamExt, stream};

use byte_range::{FileByteRanges, collect_file_byte_ranges};
use decode_path::{DecodePath, has_supported_encodings};
use footer::Footer;
pub(super) use read_scheduler::ReadScheduler;
pub(super) use row_group_reader::RowGroupReader;
use versioned_file::VersionedFile;

use super::cached::BlockStorage;
use super::table_registry::{FileOwners, TableRegistry};
use crate::plan_util::PlanRef;
use crate::plan_util::snapshot::RowBlock;
use crate::plan_util::{create_unprojected_source, get_parquet_scan};
use crate::runtime::GpuRuntime;

/// The maximum number of concurrent requests to the object store.
const MAX_CONCURRENT_REQUESTS: usize = 32;

/// Whether `source` reads its files from the object store, as DataFusion's readers do. A reader
/// factory's type can be identified only by the prefix of its `Debug` output.
fn reads_from_store(source: &ParquetSource) -> bool {
    struct TypeNameWriter(String);
    impl Write for TypeNameWriter {
        fn write_str(&mut self, name: &str) -> fmt::Result {
            self.0 = name.into();
            Err(fmt::Error)
        }
    }
    source.parquet_file_reader_factory().is_none_or(|factory| {
        let mut name = TypeNameWriter(String::new());
        let _ = write!(name, "{factory:?}");
        [
            "DefaultParquetFileReaderFactory",
            "CachedParquetFileReaderFactory",
        ]
        .contains(&&*name.0)
    })
}

struct ScanFile {
    partitioned_file: PartitionedFile,
    byte_ranges: FileByteRanges,
    versioned_file: Arc<VersionedFile>,
    footer: Arc<Footer>,
    /// The decode path of each of the scan's columns.
    decode_paths: Vec<DecodePath>,
}

/// A non-empty row group.
struct RowGroup {
    file_index: usize,
    /// The row group's index within that file.
    index: usize,
    row_count: usize,
}

/// The current versions of a scan's files.
pub(super) struct ParquetFiles {
    config: FileScanConfig,
    source: ParquetSource,
    store: Arc<dyn ObjectStore>,
    table_registry: Arc<TableRegistry>,
    files: Vec<ScanFile>,
    /// The table schema index of each of the scan's columns.
    columns: Vec<usize>,
    row_groups: Vec<RowGroup>,
    /// The size of each entry of `row_groups`.
    row_group_sizes: Vec<RowBlock>,
    /// A digest of every file's version, byte ranges and partition values.
    version: CacheKey,
    /// For each of the scan's columns, a digest of how it is derived from the files.
    column_keys: Vec<CacheKey>,
}

impl ParquetFiles {
    /// Returns `None` if reading whole row groups could produce different rows than `node` does.
    pub async fn open(node: &PlanRef, task_context: &TaskContext) -> Result<Option<Self>> {
        let Some((config, source)) = get_parquet_scan(node) else {
            return Ok(None);
        };
        let options = &source.table_parquet_options().global;
        let filters_rows = source.filter().is_some()
            && (options.pushdown_filters
                || task_context
                    .session_config()
                    .options()
                    .execution
                    .parquet
                    .pushdown_filters);
        let columns = source
            .projection()
            .into_iter()
            .flat_map(|outputs| outputs.iter())
            .map(|output| Some(output.expr.downcast_ref::<Column>()?.index()));
        let (Some(columns), Some(mut files), false, None) = (
            columns.collect::<Option<Vec<_>>>(),
            collect_file_byte_ranges(config),
            filters_rows,
            &config.expr_adapter_factory,
        ) else {
            return Ok(None);
        };
        // A custom reader may return different bytes than the store contains.
        if !reads_from_store(source) {
            return Ok(None);
        }
        let stored_column_count =
            config.file_schema().fields().len() + config.table_partition_cols().len();
        let is_virtual = |column: &usize| *column >= stored_column_count;
        if columns.iter().any(is_virtual) || files.is_empty() || node.fetch().is_some() {
            return Ok(None);
        }
        if node.output_partitioning().partition_count() > 1 {
            files.sort_by(|(a, _), (b, _)| a.path().cmp(b.path()));
        }

        let store = task_context
            .runtime_env()
            .object_store(&config.object_store_url)?;
        let store_identity = OnceLock::new();
        let requests: Vec<_> = files
            .iter()
            .map(|(file, _)| VersionedFile::open(&store, &store_identity, file.path()))
            .collect();
        let versioned_files: Vec<_> = stream::iter(requests)
            .buffered(MAX_CONCURRENT_REQUESTS)
            .try_collect()
            .await?;
        let mut version = CacheKey::from_description(b"parquet");
        for ((file, byte_ranges), versioned_file) in files.iter().zip(&versioned_files) {
            let (listed, current) = (&file.object_meta, &versioned_file.meta);
            if (listed.size, listed.last_modified) != (current.size, current.last_modified) {
                return Ok(None);
            }
            let selection = format!("{byte_ranges:?} {:?}", file.partition_values);
            version =
                version.combine_with(&versioned_file.version_key.derive_key(selection.as_bytes()));
        }

        let runtime = GpuRuntime::from_config(task_context.session_config().options());
        let footers = files.iter().zip(&versioned_files);
        let footers = footers.map(|((file, _), versioned_file)| {
            let size_hint = file.metadata_size_hint.or(options.metadata_size_hint);
            Footer::load(&runtime, versioned_file, size_hint)
        });
        let footers: Vec<_> = stream::iter(footers.collect::<Vec<_>>())
            .buffered(MAX_CONCURRENT_REQUESTS)
            .try_collect()
            .await?;

        let mut parquet_files = Self {
            config: config.clone(),
            source: source.clone(),
            store,
            table_registry: runtime.get_state(),
            files: Vec::new(),
            column_keys: compute_column_keys(source, &columns),
            columns,
            row_groups: Vec::new(),
            row_group_sizes: Vec::new(),
            version,
        };
        let files = files.into_iter().zip(versioned_files).zip(footers);
        for (((partitioned_file, byte_ranges), versioned_file), footer) in files {
            parquet_files.add_file(partitioned_file, byte_ranges, versioned_file, footer);
        }
        Ok(Some(parquet_files))
    }

    fn add_file(
        &mut self,
        partitioned_file: PartitionedFile,
        byte_ranges: FileByteRanges,
        versioned_file: VersionedFile,
        footer: Arc<Footer>,
    ) {
        let (file_index, fields) = (self.files.len(), self.config.file_schema().fields());
        for (index, row_group) in footer.metadata.row_groups().iter().enumerate() {
            let sizes = [row_group.num_rows(), row_group.total_byte_size()];
            let [row_count, byte_count] = sizes.map(|size| size.clamp(0, 1 << 40) as usize);
            if row_count > 0 && byte_ranges.contains_row_group(row_group) {
                let byte_count = byte_count.max(row_count * row_group.num_columns());
                self.row_groups.push(RowGroup {
                    file_index,
                    index,
                    row_count,
                });
                self.row_group_sizes.push(RowBlock {
                    row_count,
                    byte_count,
                });
            }
        }
        let select_decode_path = |column: &usize| match fields.get(*column) {
            Some(field) => DecodePath::from_field(field, &footer),
            None => (partitioned_file
                .partition_values
                .get(column - fields.len())
                .cloned())
            .map_or(DecodePath::Host, DecodePath::from_constant),
        };
        let decode_paths = self.columns.iter().map(select_decode_path).collect();
        self.files.push(ScanFile {
            partitioned_file,
            byte_ranges,
            versioned_file: Arc::new(versioned_file),
            footer,
            decode_paths,
        });
    }

    fn get_row_group_metadata(&self, row_group: &RowGroup) -> &RowGroupMetaData {
        self.files[row_group.file_index]
            .footer
            .metadata
            .row_group(row_group.index)
    }

    fn get_decode_path(&self, row_group: &RowGroup, column: usize) -> &DecodePath {
        match &self.files[row_group.file_index].decode_paths[column] {
            DecodePath::Device(leaf, _)
                if !has_supported_encodings(
                    self.get_row_group_metadata(row_group).column(*leaf),
                ) =>
            {
                &DecodePath::Host
            }
            decode_path => decode_path,
        }
    }

    pub fn count_rows(&self) -> usize {
        self.row_groups
            .iter()
            .map(|row_group| row_group.row_count)
            .sum()
    }

    /// Returns the path of the file that contains the row group at `row_group_index`.
    pub fn get_row_group_path(&self, row_group_index: usize) -> &Path {
        self.files[self.row_groups[row_group_index].file_index]
            .partitioned_file
            .path()
    }

    /// The name that `gpu_cache()` shows. It omits the user name and password of the store's URL.
    fn format_source_name(&self) -> String {
        let url = self.config.object_store_url.as_str();
        let (scheme, authority) = url.split_once("://").unwrap_or((url, ""));
        let host = authority.rsplit('@').next().unwrap_or_default();
        let name = format!("{scheme}://{host}{}", self.files[0].partitioned_file.path());
        match self.files.len() {
            1 => name,
            file_count => format!("{name} and {} more", file_count - 1),
        }
    }
}

/// A digest for each of `columns`, which index the table schema of `source`. It does not depend on
/// the table's other columns, so tables with different schemas share resident columns.
fn compute_column_keys(source: &ParquetSource, columns: &[usize]) -> Vec<CacheKey> {
    let options = &source.table_parquet_options().global;
    let options_key = CacheKey::from_description(format!("{options:?}").as_bytes());
    let schema = source.table_schema();
    let compute_key = |column: &usize| {
        let field = schema.table_schema().field(*column);
        let partition_column_index = column.checked_sub(schema.file_schema().fields().len());
        let description = (
            field.name(),
            field.data_type(),
            field.is_nullable(),
            partition_column_index,
        );
        options_key.derive_key(format!("{description:?}").as_bytes())
    };
    columns.iter().map(compute_key).collect()
}

impl BlockStorage for ParquetFiles {
    fn create_remainder_plan(&self, _: &PlanRef, first_row_group: usize) -> Result<PlanRef> {
        Ok(self.create_host_scan(first_row_group))
    }

    fn get_block_sizes(&self) -> &[RowBlock] {
        &self.row_group_sizes
    }

    fn compute_column_key(&self, column: usize) -> CacheKey {
        self.version.combine_with(&self.column_keys[column])
    }

    fn prunes_nan(&self) -> bool {
        self.find_nan_pruning_predicate().is_some()
    }

    fn is_cacheable(&self) -> bool {
        self.files
            .iter()
            .all(|file| file.versioned_file.is_cacheable)
    }

    fn describe_origin(&self, column: usize) -> ColumnOrigin {
        let first_file = &self.files[0];
        let partitions: Vec<_> = self
            .files
            .iter()
            .flat_map(|file| &file.partitioned_file.partition_values)
            .collect();
        // Different byte ranges of the same files are separate lineages, not versions.
        let partial_byte_ranges = self.files.iter().map(|file| &file.byte_ranges);
        let partial_byte_ranges: Vec<_> = partial_byte_ranges
            .filter(|byte_ranges| !byte_ranges.is_whole_file())
            .collect();
        let selection = format!("{partitions:?} {partial_byte_ranges:?}");
        let store_instance =
            (self.files.iter()).find_map(|file| file.versioned_file.store_instance.clone());
        let owners = FileOwners::find(
            &self.table_registry,
            &self.config.object_store_url,
            first_file.partitioned_file.path(),
        );
        let schema = self.source.table_schema().table_schema();
        ColumnOrigin {
            source: self.format_source_name(),
            column: schema.field(self.columns[column]).name().clone(),
            lineage: (first_file.versioned_file.location_key)
                .derive_key(selection.as_bytes())
                .combine_with(&self.column_keys[column]),
            version: self.version,
            is_alive: Box::new(move || {
                (store_instance.as_ref()).is_none_or(|store| store.strong_count() > 0)
                    && !owners.are_all_dropped()
            }),
        }
    }

    fn read_column(
        &self,
        row_groups: Range<usize>,
        column: usize,
        task_context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        self.create_column_scan(row_groups, column)?
            .execute(0, task_context)
    }
}
