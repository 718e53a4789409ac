//! Reads one version of a file. A read that would return bytes of another version fails.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::ops::Range;
use std::sync::{Arc, OnceLock, Weak};

use bytes::Bytes;
use datafusion::common::runtime::SpawnedTask;
use datafusion::common::{exec_datafusion_err, exec_err};
use datafusion::error::{DataFusionError, Result};
use datafusion::object_store::path::Path;
use datafusion::object_store::{
    GetOptions, GetResult, GetResultPayload, OBJECT_STORE_COALESCE_DEFAULT, ObjectMeta,
    ObjectStore, coalesce_ranges,
};
use datafusion_cuda_kernels::CacheKey;

use super::file_version::{FileVersion, LocalVersion};
use super::store_identity::StoreIdentity;

/// The range that is requested when only the file's version or descriptor is needed.
const FIRST_BYTE: Range<u64> = 0..1;

pub(super) struct VersionedFile {
    store: Arc<dyn ObjectStore>,
    version: FileVersion,
    pub meta: ObjectMeta,
    /// Identifies the file across sessions and stores, regardless of its version.
    pub location_key: CacheKey,
    /// Identifies this version of the file.
    pub version_key: CacheKey,
    /// Whether data that is read from now on may be cached under `version_key`.
    pub is_cacheable: bool,
    /// See [`StoreIdentity::instance`].
    pub store_instance: Option<Weak<dyn ObjectStore>>,
}

impl VersionedFile {
    /// Gets the current version with one request, which also proves that `store` may read the
    /// file. It is a GET, since a HEAD can succeed without permission to read or decrypt the bytes.
    ///
    /// `store_identity` is shared by the files of `store`, and is not needed for local ones.
    pub async fn open(
        store: &Arc<dyn ObjectStore>,
        store_identity: &OnceLock<StoreIdentity>,
        path: &Path,
    ) -> Result<Self> {
        let response = get_range(&**store, path, FIRST_BYTE).await?;
        let version = FileVersion::try_from_response(&response)?;
        // A `PrefixStore` reports the path in its inner store.
        let meta = ObjectMeta {
            location: path.clone(),
            ..response.meta.clone()
        };
        let (location_key, store_instance) = match &response.payload {
            GetResultPayload::File(_, local_path) => (
                CacheKey::from_description(local_path.as_os_str().as_encoded_bytes()),
                None,
            ),
            GetResultPayload::Stream(_) => {
                // Consuming the body lets the HTTP client reuse its connection.
                response.bytes().await?;
                let identity = store_identity.get_or_init(|| StoreIdentity::from_store(store));
                let key = identity.key.derive_key(path.as_ref().as_bytes());
                (key, identity.instance.clone())
            }
        };
        Ok(Self {
            store: store.clone(),
            version_key: location_key.derive_key(format!("{version:?}").as_bytes()),
            is_cacheable: version.is_cacheable(),
            version,
            meta,
            location_key,
            store_instance,
        })
    }

    async fn get_verified_range(&self, range: Range<u64>) -> Result<GetResult> {
        let response = get_range(&*self.store, &self.meta.location, range).await?;
        if FileVersion::try_from_response(&response)? != self.version {
            return Err(create_version_error(&self.meta.location));
        }
        Ok(response)
    }

    /// Downloads `ranges` of a remote file, or opens a local file without reading it.
    pub async fn fetch_ranges(&self, ranges: Vec<Range<u64>>) -> Result<FetchedRanges> {
        let (path, size) = (&self.meta.location, self.meta.size);
        let is_invalid = |range: &&Range<u64>| range.start > range.end || range.end > size;
        if let Some(range) = ranges.iter().find(is_invalid) {
            return exec_err!("byte range {range:?} is outside {path}, which has {size} bytes");
        }
        let FileVersion::Local(version) = self.version else {
            let download =
                |range| async move { Ok(self.get_verified_range(range).await?.bytes().await?) };
            let buffers: Result<_> =
                coalesce_ranges(&ranges, download, OBJECT_STORE_COALESCE_DEFAULT).await;
            return Ok(FetchedRanges::Remote(buffers?));
        };
        match self.get_verified_range(FIRST_BYTE).await?.payload {
            GetResultPayload::File(file, _) => Ok(FetchedRanges::Local {
                file,
                path: path.clone(),
                version,
                ranges,
            }),
            GetResultPayload::Stream(_) => Err(create_version_error(path)),
        }
    }

    pub async fn read_ranges(&self, ranges: Vec<Range<u64>>) -> Result<Vec<Bytes>> {
        let fetched = match self.fetch_ranges(ranges.clone()).await? {
            FetchedRanges::Remote(buffers) => return Ok(buffers),
            local => local,
        };
        let read_range = move |(index, range): (usize, Range<u64>)| {
            let mut buffer = vec![0; (range.end - range.start) as usize];
            fetched.read_into(index, 0, &mut buffer)?;
            Ok(Bytes::from(buffer))
        };
        SpawnedTask::spawn_blocking(|| ranges.into_iter().enumerate().map(read_range).collect())
            .await
            .map_err(|error| DataFusionError::ExecutionJoin(Box::new(error)))?
    }

    pub async fn read_range(&self, range: Range<u64>) -> Result<Bytes> {
        Ok(self.read_ranges(vec![range]).await?.swap_remove(0))
    }
}

pub(super) enum FetchedRanges {
    /// Read on demand, so that the bytes can go straight into pinned memory.
    Local {
        file: File,
        path: Path,
        version: LocalVersion,
        ranges: Vec<Range<u64>>,
    },
    Remote(Vec<Bytes>),
}

impl FetchedRanges {
    /// Fills `buffer` from `offset` bytes into the range at `range_index`. It may block.
    pub fn read_into(&self, range_index: usize, offset: usize, buffer: &mut [u8]) -> Result<()> {
        match self {
            Self::Local {
                file,
                path,
                version,
                ranges,
            } => {
                let mut reader = file;
                reader.seek(SeekFrom::Start(ranges[range_index].start + offset as u64))?;
                reader.read_exact(buffer)?;
                // A write updates ctime before the contents, so checking after the read suffices.
                if LocalVersion::try_from_file(file)? != *version {
                    return Err(create_version_error(path));
                }
            }
            Self::Remote(buffers) => {
                let mut reader = buffers[range_index].get(offset..).unwrap_or_default();
                reader.read_exact(buffer)?;
            }
        }
        Ok(())
    }
}

async fn get_range(store: &dyn ObjectStore, path: &Path, range: Range<u64>) -> Result<GetResult> {
    let options = GetOptions::new().with_range(Some(range));
    Ok(store.get_opts(path, options).await?)
}

fn create_version_error(path: &Path) -> DataFusionError {
    exec_datafusion_err!("the version of {path} changed while it was being read")
}
