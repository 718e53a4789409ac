//! The disk cache of compiled images, shared between processes.
//!
//! A file is an image followed by a checksum. Its name is a hash of the source and the compiler
//! identity.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::SystemTime;
use std::{cmp, env};

use blake3::{Hash, Hasher, OUT_LEN};

/// The suffix of every cache file, including partially written ones. No other file is deleted.
const FILE_SUFFIX: &str = ".gpu-kernel";

/// Creates and returns `DATAFUSION_CUDA_CACHE_DIR` if it is set, or else `datafusion-cuda` in the
/// user's cache directory. Returns `None` if the directory cannot be created.
pub fn create_default_cache_directory() -> Option<PathBuf> {
    let directory = match env::var_os("DATAFUSION_CUDA_CACHE_DIR") {
        Some(directory) if !directory.is_empty() => directory.into(),
        _ => dirs::cache_dir()?.join("datafusion-cuda"),
    };
    create_private_directory(&directory)
        .ok()
        .map(|()| directory)
}

/// Creates `directory` with access for its owner only, because its files are executed as code.
fn create_private_directory(directory: &Path) -> io::Result<()> {
    let mut builder = DirBuilder::new();
    #[cfg(unix)]
    std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
    builder.recursive(true).create(directory)
}

pub(super) struct DiskCache {
    directory: PathBuf,
    compiler_hash: Hash,
    max_bytes: u64,
    written_bytes: AtomicU64,
}

impl DiskCache {
    pub(super) fn new(directory: PathBuf, compiler_identity: &str, max_bytes: u64) -> Self {
        Self {
            directory,
            compiler_hash: blake3::hash(compiler_identity.as_bytes()),
            max_bytes,
            written_bytes: AtomicU64::new(0),
        }
    }

    /// Returns the image of `source`, unless its file is missing or corrupt.
    pub(super) fn read_image(&self, source: &str) -> Option<Vec<u8>> {
        let (key, path) = self.get_key_and_path(source);
        let file = File::open(path).ok()?;
        let mut image = Vec::new();
        (&file).take(self.max_bytes).read_to_end(&mut image).ok()?;
        let stored_checksum = image.split_off(image.len().checked_sub(OUT_LEN)?);
        // Pruning orders files by this time. Ignoring a failure keeps a read-only cache usable.
        file.set_modified(SystemTime::now()).ok();
        (compute_checksum(&key, &image) == stored_checksum[..]).then_some(image)
    }

    pub(super) fn write_image(&self, source: &str, image: &[u8]) -> io::Result<()> {
        let (key, path) = self.get_key_and_path(source);
        create_private_directory(&self.directory)?;
        let mut file = tempfile::Builder::new()
            .suffix(FILE_SUFFIX)
            .tempfile_in(&self.directory)?;
        file.write_all(image)?;
        file.write_all(compute_checksum(&key, image).as_bytes())?;
        file.persist(path)?;

        // Listing the directory is slow, so prune on the first write and then every `max_bytes / 16`.
        let interval = self.max_bytes.div_ceil(16);
        let previous_bytes = self.written_bytes.fetch_add(image.len() as u64, Relaxed);
        if previous_bytes.next_multiple_of(interval) < previous_bytes + image.len() as u64 {
            self.prune_files()?;
        }
        Ok(())
    }

    fn get_key_and_path(&self, source: &str) -> (Hash, PathBuf) {
        let key = compute_checksum(&self.compiler_hash, source.as_bytes());
        (key, self.directory.join(format!("{key}{FILE_SUFFIX}")))
    }

    /// Deletes the least recently last_used files until the total size is at most `max_bytes`.
    fn prune_files(&self) -> io::Result<()> {
        let mut files: Vec<_> = fs::read_dir(&self.directory)?
            .flatten()
            .filter(|entry| entry.file_name().to_string_lossy().ends_with(FILE_SUFFIX))
            .filter_map(|entry| {
                let metadata = entry.metadata().ok()?;
                Some((metadata.modified().ok()?, metadata.len(), entry.path()))
            })
            .collect();
        files.sort_unstable_by_key(|(last_used, ..)| cmp::Reverse(*last_used));
        let mut total_bytes = 0;
        for (_, byte_count, path) in files {
            total_bytes += byte_count;
            if total_bytes > self.max_bytes {
                // Another process may have deleted the file already.
                fs::remove_file(path).ok();
            }
        }
        Ok(())
    }
}

/// Includes `key` in the checksum, so that a valid file under the wrong name is rejected.
fn compute_checksum(key: &Hash, bytes: &[u8]) -> Hash {
    Hasher::new_keyed(key.as_bytes()).update(bytes).finalize()
}
