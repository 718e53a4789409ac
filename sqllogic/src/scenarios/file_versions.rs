//! Data from a file is cached only under a version that changes whenever the file's bytes do.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use datafusion::object_store::chunked::ChunkedStore;
use datafusion::object_store::local::LocalFileSystem;
use datafusion::object_store::prefix::PrefixStore;
use datafusion::object_store::{ClientOptions, ObjectStore};
use datafusion::parquet::file::properties::EnabledStatistics;
use tempfile::tempdir;

use super::fixture::Fixture;
use super::mock_store::MockStore;
use super::object_server::{Object, ObjectServer};
use super::parquet_fixtures::{
    FIXED_HTTP_DATE, FIXED_UNIX_SECONDS, MAX_EVEN_NUMBER, assert_max_number,
    create_session_with_store, create_table, encode_numbers_up_to, encode_numbers_with,
    register_store, wait_until_files_are_cacheable, write_with_fixed_mtime,
};
use crate::harness::{TestResult, ensure};

/// The device decodes the first table's column. The second needs a cast, so the host decodes it.
const DEVICE_AND_HOST_TABLES: [&str; 2] = ["numbers(x BIGINT)", "numbers(x INT)"];

fn replace_by_rename(path: &Path, contents: &[u8]) -> TestResult {
    let temporary_path = path.with_extension("tmp");
    write_with_fixed_mtime(&temporary_path, contents)?;
    Ok(fs::rename(temporary_path, path)?)
}

fn retarget_symlink(path: &Path, target: &Path) -> TestResult {
    let temporary_path = path.with_extension("tmp");
    symlink(target, &temporary_path)?;
    Ok(fs::rename(temporary_path, path)?)
}

fn replace_by_symlink(path: &Path, contents: &[u8]) -> TestResult {
    let target = tempfile::NamedTempFile::new_in(path.parent().ok_or("path has no parent")?)?;
    let (_, target) = target.keep()?;
    write_with_fixed_mtime(&target, contents)?;
    retarget_symlink(path, &target)
}

fn create_local_store(directory: &Path) -> TestResult<Arc<dyn ObjectStore>> {
    Ok(Arc::new(LocalFileSystem::new_with_prefix(directory)?))
}

pub async fn local_file_replaced_with_equal_size_and_mtime(fixture: &Fixture) -> TestResult {
    let directory = tempdir()?;
    let path = directory.path().join("numbers.parquet");
    write_with_fixed_mtime(&path, &encode_numbers_up_to(2000)?)?;
    create_table(fixture, "numbers", &path).await?;
    let prefix = directory.path().to_string_lossy();
    let wrapper = Arc::new(PrefixStore::new(LocalFileSystem::new(), &*prefix));
    let sessions = [
        fixture.clone_with_new_session()?,
        create_session_with_store(fixture, create_local_store(directory.path())?).await?,
        create_session_with_store(fixture, wrapper).await?,
    ];
    let replacements = [
        write_with_fixed_mtime,
        replace_by_rename,
        replace_by_symlink,
        replace_by_symlink,
        // This call overwrites the symlink's target.
        write_with_fixed_mtime,
    ];
    for (replace_file, max) in replacements.into_iter().zip((3000..).step_by(1000)) {
        for session in &sessions {
            session.wait_until_resident(MAX_EVEN_NUMBER).await?;
        }
        replace_file(&path, &encode_numbers_up_to(max)?)?;
        for session in &sessions {
            assert_max_number(session, max).await?;
        }
    }
    Ok(())
}

/// DataFusion's caches keep the old footer and statistics, by which no row matches.
pub async fn footer_replaced_with_equal_size_and_mtime(fixture: &Fixture) -> TestResult {
    const SQL: &str = "SELECT max(x) FROM numbers WHERE x > 1500";
    for table in DEVICE_AND_HOST_TABLES {
        let (directory, session) = (tempdir()?, fixture.create_isolated_session()?);
        let path = directory.path().join("numbers.parquet");
        let old_contents = encode_numbers_with(0..1001, EnabledStatistics::Page)?;
        let new_contents = encode_numbers_with(2000..3001, EnabledStatistics::Page)?;
        ensure!(old_contents.len() == new_contents.len(), "the sizes differ");
        write_with_fixed_mtime(&path, &old_contents)?;
        create_table(&session, table, &path).await?;
        session.wait_until_resident(MAX_EVEN_NUMBER).await?;
        write_with_fixed_mtime(&path, &new_contents)?;
        wait_until_files_are_cacheable(fixture).await?;
        for cache in ["false", "true", "true"] {
            session.set_option("gpu.cache", cache).await?;
            session.assert_gpu_result(SQL, &["3000"]).await?;
        }
    }
    Ok(())
}

/// On a file system with a coarse clock, a second write could leave this ctime unchanged.
pub async fn file_with_recent_ctime_is_not_cached(fixture: &Fixture) -> TestResult {
    /// A version that was checked within this time of the write is certainly too recent.
    const MAX_CHECK_DELAY: Duration = Duration::from_millis(50);
    const MAX_ATTEMPT_COUNT: usize = 200;
    let directory = tempdir()?;
    let path = directory.path().join("numbers.parquet");
    let contents = encode_numbers_up_to(2000)?;
    write_with_fixed_mtime(&path, &contents)?;
    let read_times = Arc::new(Mutex::new(Vec::new()));
    let store = MockStore::wrap(create_local_store(directory.path())?, {
        let read_times = read_times.clone();
        move || {
            let mut read_times = read_times.lock().expect("the mutex is not poisoned");
            read_times.push(Instant::now());
            if read_times.len() == 1 {
                write_with_fixed_mtime(&path, &contents).expect("the file is writable");
            }
            Ok(())
        }
    });
    let session = create_session_with_store(fixture, store).await?;
    session.wait_until_resident(MAX_EVEN_NUMBER).await?;
    for _ in 0..MAX_ATTEMPT_COUNT {
        read_times
            .lock()
            .expect("the mutex is not poisoned")
            .clear();
        let resident_bytes = assert_max_number(&session, 2000).await?.resident_bytes;
        // The first read gets the version. The second, of the footer, follows the check of its age.
        let read_times = read_times.lock().expect("the mutex is not poisoned");
        if read_times[1] - read_times[0] < MAX_CHECK_DELAY {
            ensure!(resident_bytes == 0, "{resident_bytes} bytes were cached");
            return Ok(());
        }
    }
    Err(format!("no version was checked within {MAX_CHECK_DELAY:?} of a write").into())
}

/// Selects between two versions of a file by the number of reads.
struct VersionSwitch(AtomicUsize);

impl VersionSwitch {
    fn new() -> Arc<Self> {
        Arc::new(Self(AtomicUsize::new(usize::MAX)))
    }

    fn set_original_read_count(&self, read_count: usize) {
        self.0.store(read_count, SeqCst);
    }

    /// Counts a read, and returns whether it gets the replacement.
    fn is_read_replaced(&self) -> bool {
        let decrement = |read_count: usize| read_count.checked_sub(1);
        self.0.fetch_update(SeqCst, SeqCst, decrement).is_err()
    }
}

/// A file is replaced after its version was read, and is restored after the query. Its old version
/// is then current again, so nothing from the replacement may have been cached under it.
pub async fn file_replaced_during_load_and_restored(fixture: &Fixture) -> TestResult {
    for table in DEVICE_AND_HOST_TABLES {
        let (directory, switch) = (tempdir()?, VersionSwitch::new());
        let [path, original, replacement] =
            ["numbers.parquet", "original", "replacement"].map(|name| directory.path().join(name));
        write_with_fixed_mtime(&original, &encode_numbers_up_to(2000)?)?;
        write_with_fixed_mtime(&replacement, &encode_numbers_up_to(4000)?)?;
        retarget_symlink(&path, &original)?;
        wait_until_files_are_cacheable(fixture).await?;
        let local_store = MockStore::wrap(create_local_store(directory.path())?, {
            let switch = switch.clone();
            move || {
                let is_replaced = switch.is_read_replaced();
                let target = if is_replaced { &replacement } else { &original };
                retarget_symlink(&path, target).expect("the directory is writable");
                Ok(())
            }
        });
        let objects = [
            Object::from_numbers(2000, "original")?,
            Object::from_numbers(4000, "replacement")?,
        ];
        let server = ObjectServer::start({
            let switch = switch.clone();
            move |request| {
                let is_replaced = request.starts_with("GET ") && switch.is_read_replaced();
                Some(objects[usize::from(is_replaced)].clone())
            }
        })?;
        for store in [local_store, server.create_http_store(ClientOptions::new())?] {
            let session = fixture.create_isolated_session()?;
            register_store(&session, "test://store", store)?;
            create_table(&session, table, "test://store/numbers.parquet").await?;
            // This caches the footer, so that the next query's second read is of the pages.
            session.set_option("gpu.cache", "false").await?;
            assert_max_number(&session, 2000).await?;
            session.set_option("gpu.cache", "true").await?;
            switch.set_original_read_count(1);
            assert_max_number(&session, 4000).await?;
            switch.set_original_read_count(usize::MAX);
            let report = assert_max_number(&session, 2000).await?;
            ensure!(report.resident_bytes > 0, "{table} was not cached");
        }
    }
    Ok(())
}

/// The wrapper hides the open file, and forwards an ETag of inode, mtime and size.
pub async fn local_file_behind_a_streaming_wrapper_is_not_cached(fixture: &Fixture) -> TestResult {
    let directory = tempdir()?;
    let path = directory.path().join("numbers.parquet");
    write_with_fixed_mtime(&path, &encode_numbers_up_to(2000)?)?;
    let store = ChunkedStore::new(create_local_store(directory.path())?, 1 << 16);
    let session = create_session_with_store(fixture, Arc::new(store)).await?;
    assert_max_number(&session, 2000).await?;
    write_with_fixed_mtime(&path, &encode_numbers_up_to(4000)?)?;
    assert_max_number(&session, 4000).await.map(drop)
}

/// Replaces an S3 object of fixed size and checks the result before and after. `{max}` in a header
/// is replaced by a value that differs between the two.
async fn replace_remote_object(
    fixture: &Fixture,
    headers: &[&str],
    is_cacheable: bool,
) -> TestResult {
    let create_object = |max: i64| -> TestResult<Object> {
        let substitute_max = |header: &&str| header.replace("{max}", &max.to_string());
        Ok(Object {
            contents: encode_numbers_up_to(max)?,
            headers: headers.iter().map(substitute_max).collect(),
        })
    };
    let object = Arc::new(Mutex::new(create_object(2000)?));
    let server = ObjectServer::start({
        let object = object.clone();
        move |_| Some(object.lock().ok()?.clone())
    })?;
    let session =
        create_session_with_store(fixture, server.create_s3_store("bucket", "key")?).await?;
    for max in [2000, 4000] {
        *object.lock().expect("the mutex is not poisoned") = create_object(max)?;
        let report = assert_max_number(&session, max).await;
        let report = report.map_err(|error| format!("headers {headers:?}: {error}"))?;
        ensure!(
            (report.resident_bytes > 0) == is_cacheable,
            "headers {headers:?}: resident_bytes = {}",
            report.resident_bytes
        );
    }
    Ok(())
}

pub async fn remote_file_without_a_version_is_not_cached(fixture: &Fixture) -> TestResult {
    let last_modified = format!("Last-Modified: {FIXED_HTTP_DATE}");
    let nginx_etag = format!("ETag: \"{FIXED_UNIX_SECONDS:x}-2054\"");
    let apache_etag = format!("ETag: \"2054-{:x}\"", FIXED_UNIX_SECONDS * 1_000_000 + 7);
    for headers in [
        &[][..],
        &[&*last_modified],
        &[&last_modified, "ETag: W/\"weak\""],
        &[&last_modified, "ETag: \"\""],
        &[&last_modified, &nginx_etag],
        &[&last_modified, &apache_etag],
        &[&last_modified, "x-amz-version-id: null"],
    ] {
        replace_remote_object(fixture, headers, false).await?;
    }
    Ok(())
}

pub async fn remote_file_is_cached_by_etag_or_version_id(fixture: &Fixture) -> TestResult {
    let last_modified = format!("Last-Modified: {FIXED_HTTP_DATE}");
    for headers in [
        &["ETag: \"{max}\""][..],
        &[
            &last_modified,
            "ETag: \"9e107d9d372bb6826bd81d3542a4{max}\"",
        ],
        &[&last_modified, "x-amz-version-id: v{max}"],
    ] {
        replace_remote_object(fixture, headers, true).await?;
    }
    Ok(())
}
