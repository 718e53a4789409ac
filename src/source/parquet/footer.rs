//! Parquet footers and page indexes, cached by file version.
//!
//! DataFusion's metadata cache is not used. It validates an entry by size and mtime only, and it
//! stores page indexes with the footers, so the footers of one large table evict each other.

use std::ops::Range;
use std::sync::{Arc, Weak};

use bytes::Bytes;
use datafusion::arrow::datatypes::Schema;
use datafusion::error::Result;
use datafusion::object_store::ObjectStore;
use datafusion::parquet::arrow::async_reader::MetadataFetch;
use datafusion::parquet::arrow::parquet_to_arrow_schema;
use datafusion::parquet::errors::ParquetError;
use datafusion::parquet::file::metadata::{
    PageIndexPolicy, ParquetMetaData, ParquetMetaDataReader,
};
use datafusion::parquet::schema::types::SchemaDescriptor;
use datafusion_cuda_kernels::CacheKey;
use futures::TryFutureExt;
use futures::future::BoxFuture;
use lru::LruCache;
use parking_lot::Mutex;

use super::versioned_file::VersionedFile;
use crate::runtime::GpuRuntime;

const MAX_FOOTER_CACHE_BYTE_COUNT: usize = 256 << 20;
const MAX_PAGE_INDEX_CACHE_BYTE_COUNT: usize = 64 << 20;

type FooterCache = Mutex<MetadataCache<Footer, MAX_FOOTER_CACHE_BYTE_COUNT>>;
type PageIndexCache = Mutex<MetadataCache<ParquetMetaData, MAX_PAGE_INDEX_CACHE_BYTE_COUNT>>;

struct MetadataEntry<T> {
    value: Arc<T>,
    byte_count: usize,
    /// [`VersionedFile::store_instance`] of the file that `value` was read from.
    _store_instance: Option<Weak<dyn ObjectStore>>,
}

/// One value per file version. Above `MAX_BYTE_COUNT` it evicts the least recently used values, but
/// never the newest.
struct MetadataCache<T, const MAX_BYTE_COUNT: usize> {
    entries: LruCache<CacheKey, MetadataEntry<T>>,
    byte_count: usize,
}

impl<T, const MAX_BYTE_COUNT: usize> Default for MetadataCache<T, MAX_BYTE_COUNT> {
    fn default() -> Self {
        Self {
            entries: LruCache::unbounded(),
            byte_count: 0,
        }
    }
}

impl<T, const MAX_BYTE_COUNT: usize> MetadataCache<T, MAX_BYTE_COUNT> {
    fn get(&mut self, file: &VersionedFile) -> Option<Arc<T>> {
        Some(self.entries.get(&file.version_key)?.value.clone())
    }

    /// Does nothing unless `file` is cacheable.
    fn insert(&mut self, file: &VersionedFile, value: Arc<T>, byte_count: usize) {
        if !file.is_cacheable {
            return;
        }
        if let Some(replaced) = self.entries.pop(&file.version_key) {
            self.byte_count -= replaced.byte_count;
        }
        self.byte_count += byte_count;
        while self.byte_count > MAX_BYTE_COUNT
            && let Some((_, evicted)) = self.entries.pop_lru()
        {
            self.byte_count -= evicted.byte_count;
        }
        let entry = MetadataEntry {
            value,
            byte_count,
            _store_instance: file.store_instance.clone(),
        };
        self.entries.put(file.version_key, entry);
    }
}

pub(super) struct Footer {
    pub metadata: Arc<ParquetMetaData>,
    /// The types that the parquet crate reads the file's columns as.
    pub schema: Schema,
    /// The argument and result of the last call of `load_row_group_page_index`.
    last_indexed_row_group: Mutex<Option<(usize, Arc<ParquetMetaData>)>>,
    page_index_cache: Arc<PageIndexCache>,
}

impl Footer {
    pub async fn load(
        runtime: &GpuRuntime,
        file: &VersionedFile,
        size_hint: Option<usize>,
    ) -> Result<Arc<Self>> {
        let cache = runtime.get_state::<FooterCache>();
        if let Some(footer) = cache.lock().get(file) {
            return Ok(footer);
        }
        let metadata = ParquetMetaDataReader::new()
            .with_prefetch_hint(size_hint)
            .with_page_index_policy(PageIndexPolicy::Skip)
            .load_and_finish(file, file.meta.size)
            .await?;
        let file_metadata = metadata.file_metadata();
        let schema = parquet_to_arrow_schema(
            file_metadata.schema_descr(),
            file_metadata.key_value_metadata(),
        )?;
        let byte_count = metadata.memory_size() + schema.fields().size();
        let footer = Arc::new(Self {
            metadata: Arc::new(metadata),
            schema,
            last_indexed_row_group: Mutex::default(),
            page_index_cache: runtime.get_state(),
        });
        cache.lock().insert(file, footer.clone(), byte_count);
        Ok(footer)
    }

    /// The metadata of `file` with the page index of every row group.
    pub async fn load_page_index(&self, file: &VersionedFile) -> Result<Arc<ParquetMetaData>> {
        if let Some(metadata) = self.page_index_cache.lock().get(file) {
            return Ok(metadata);
        }
        let metadata = add_page_index(ParquetMetaData::clone(&self.metadata), file).await?;
        let byte_count = metadata.memory_size();
        self.page_index_cache
            .lock()
            .insert(file, metadata.clone(), byte_count);
        Ok(metadata)
    }

    /// Metadata that contains only the row group at `row_group_index`, with its page index.
    pub async fn load_row_group_page_index(
        &self,
        file: &VersionedFile,
        row_group_index: usize,
    ) -> Result<Arc<ParquetMetaData>> {
        let cached = self.last_indexed_row_group.lock().clone();
        if let Some((_, metadata)) = cached.filter(|(index, _)| *index == row_group_index) {
            return Ok(metadata);
        }
        let metadata = ParquetMetaData::new(
            self.metadata.file_metadata().clone(),
            vec![self.metadata.row_group(row_group_index).clone()],
        );
        let metadata = add_page_index(metadata, file).await?;
        *self.last_indexed_row_group.lock() = Some((row_group_index, metadata.clone()));
        Ok(metadata)
    }

    pub fn get_parquet_schema(&self) -> &SchemaDescriptor {
        self.metadata.file_metadata().schema_descr()
    }
}

async fn add_page_index(
    metadata: ParquetMetaData,
    file: &VersionedFile,
) -> Result<Arc<ParquetMetaData>> {
    let mut reader = ParquetMetaDataReader::new_with_metadata(metadata)
        .with_page_index_policy(PageIndexPolicy::Optional);
    reader.load_page_index(file).await?;
    Ok(Arc::new(reader.finish()?))
}

impl MetadataFetch for &VersionedFile {
    fn fetch(&mut self, range: Range<u64>) -> BoxFuture<'_, Result<Bytes, ParquetError>> {
        let bytes = self.read_range(range);
        Box::pin(bytes.map_err(|error| ParquetError::External(error.into())))
    }
}
