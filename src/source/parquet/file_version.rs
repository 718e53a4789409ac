//! The version of a file, and whether it is guaranteed to change whenever the file's bytes do.

use std::fs::File;
use std::io;
use std::time::{Duration, SystemTime};

use datafusion::object_store::{GetResult, GetResultPayload, ObjectMeta};

/// Upper bounds on the resolution of a timestamp with and without a fractional second.
const FINE_CLOCK_RESOLUTION: Duration = Duration::from_millis(100);
const COARSE_CLOCK_RESOLUTION: Duration = Duration::from_secs(2);

#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) enum FileVersion {
    /// The store returned an open file, directly or through any wrappers.
    Local(LocalVersion),
    /// The store returned a byte stream, so only its `ObjectMeta` is available.
    Remote(ObjectMeta),
}

impl FileVersion {
    pub fn try_from_response(response: &GetResult) -> io::Result<Self> {
        Ok(match &response.payload {
            GetResultPayload::File(file, _) => Self::Local(LocalVersion::try_from_file(file)?),
            GetResultPayload::Stream(_) => Self::Remote(response.meta.clone()),
        })
    }

    /// Whether every write from now on changes the version. Call it before reading the bytes.
    pub fn is_cacheable(&self) -> bool {
        match self {
            Self::Local(version) => version
                .inode
                .is_some_and(|inode| is_older_than_clock_resolution(inode.ctime)),
            Self::Remote(meta) => {
                (has_version_id(meta) || has_strong_etag(meta))
                    && is_older_than_clock_resolution(meta.last_modified.into())
            }
        }
    }
}

/// The `fstat` result of an open file.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct LocalVersion {
    size: u64,
    mtime: SystemTime,
    /// `None` on a platform without ctime.
    inode: Option<InodeStatus>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
struct InodeStatus {
    device: u64,
    number: u64,
    /// Unlike mtime, user space cannot set it.
    ctime: SystemTime,
}

impl LocalVersion {
    pub fn try_from_file(file: &File) -> io::Result<Self> {
        let metadata = file.metadata()?;
        Ok(Self {
            size: metadata.len(),
            mtime: metadata.modified()?,
            inode: get_inode_status(&metadata),
        })
    }
}

#[cfg(unix)]
fn get_inode_status(metadata: &std::fs::Metadata) -> Option<InodeStatus> {
    use std::os::unix::fs::MetadataExt;
    let since_epoch = Duration::new(
        metadata.ctime().try_into().ok()?,
        metadata.ctime_nsec().try_into().ok()?,
    );
    Some(InodeStatus {
        device: metadata.dev(),
        number: metadata.ino(),
        ctime: SystemTime::UNIX_EPOCH.checked_add(since_epoch)?,
    })
}

#[cfg(not(unix))]
fn get_inode_status(_: &std::fs::Metadata) -> Option<InodeStatus> {
    None
}

/// Two writes within one clock tick get the same `timestamp`. The age of a `timestamp` in the
/// future is unknown.
fn is_older_than_clock_resolution(timestamp: SystemTime) -> bool {
    let resolution = match timestamp.duration_since(SystemTime::UNIX_EPOCH) {
        Ok(since_epoch) if since_epoch.subsec_nanos() > 0 => FINE_CLOCK_RESOLUTION,
        _ => COARSE_CLOCK_RESOLUTION,
    };
    timestamp.elapsed().is_ok_and(|age| age >= resolution)
}

/// S3 reports the version `null` for every object written while versioning is suspended.
fn has_version_id(meta: &ObjectMeta) -> bool {
    !matches!(meta.version.as_deref(), None | Some("" | "null"))
}

fn has_strong_etag(meta: &ObjectMeta) -> bool {
    meta.e_tag.as_deref().is_some_and(|etag| {
        !etag.starts_with("W/")
            && !etag.trim_matches('"').is_empty()
            && !contains_timestamp(etag, meta.last_modified.timestamp().max(0))
    })
}

/// Whether a field of `etag` encodes the modification time `unix_seconds`. `LocalFileSystem`, nginx
/// and Apache build ETags from mtime and size, both of which `cp -p` preserves.
fn contains_timestamp(etag: &str, unix_seconds: i64) -> bool {
    const RADIXES: [u32; 3] = [10, 16, 36];
    const UNITS_PER_SECOND: [i64; 4] = [1, 1_000, 1_000_000, 1_000_000_000];
    let is_timestamp = |value: i64| match unix_seconds {
        // A response without Last-Modified also reports 0, which any small counter would match.
        0 => value == 0,
        _ => (UNITS_PER_SECOND.iter()).any(|units| value / units == unix_seconds),
    };
    etag.split(|character: char| !character.is_ascii_alphanumeric())
        .flat_map(|field| RADIXES.map(|radix| i64::from_str_radix(field, radix)))
        .flatten()
        .any(is_timestamp)
}
