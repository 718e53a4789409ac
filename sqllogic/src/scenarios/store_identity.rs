//! Sessions share the resident columns of a file if and only if their stores refer to the same file.

use std::fs;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion_cli::object_storage::instrumented::InstrumentedObjectStoreRegistry;
use object_store::limit::LimitStore;
use object_store::local::LocalFileSystem;
use object_store::memory::InMemory;
use object_store::prefix::PrefixStore;
use object_store::{ClientOptions, HeaderMap, HeaderValue, ObjectStore, ObjectStoreExt};
use tempfile::tempdir;

use super::fixture::Fixture;
use super::mock_store::MockStore;
use super::object_server::{Object, ObjectServer};
use super::parquet_fixtures::{
    MAX_EVEN_NUMBER, assert_max_number, create_session_with_store, create_table,
    encode_numbers_up_to, get_table_location, list_cache_values, register_store,
    wait_until_files_are_cacheable, write_with_fixed_mtime,
};
use crate::harness::{TestResult, ensure};

type Store = Arc<dyn ObjectStore>;

async fn assert_max_number_is_resident(fixture: &Fixture, expected: i64) -> TestResult {
    let report = assert_max_number(fixture, expected).await?;
    ensure!(
        report.resident_bytes > 0 && report.upload_bytes == 0,
        "the column was not already resident: {report:?}"
    );
    Ok(())
}

/// Serves numbers up to `max`, under an ETag that is the same on all such servers.
fn start_server(max: i64) -> TestResult<ObjectServer> {
    let object = Object::from_numbers(max, "1")?;
    ObjectServer::start(move |_| Some(object.clone()))
}

/// The shell registers a new store, in a new wrapper, for each `COPY` and `CREATE EXTERNAL TABLE`.
pub async fn equivalent_stores_share_columns(fixture: &Fixture) -> TestResult {
    let (directory, server) = (tempdir()?, start_server(2000)?);
    let path = directory.path().join("numbers.parquet");
    fs::write(path, encode_numbers_up_to(2000)?)?;
    let create_stores = |credential: &str| -> TestResult<[Store; 5]> {
        let prefixed = PrefixStore::new(server.create_s3_store("bucket", credential)?, "prefix");
        Ok([
            Arc::new(LocalFileSystem::new_with_prefix(directory.path())?),
            server.create_http_store(ClientOptions::new())?,
            server.create_s3_store("bucket", credential)?,
            server.create_gcs_store("bucket", credential)?,
            Arc::new(LimitStore::new(prefixed, 4)),
        ])
    };
    let stores = create_stores("first")?.into_iter();
    let stores = stores
        .zip(create_stores("second")?)
        .zip(create_stores("third")?);
    for ((first, second), third) in stores {
        let registry = Arc::new(InstrumentedObjectStoreRegistry::new());
        let runtime = RuntimeEnvBuilder::new().with_object_store_registry(registry);
        let shell = fixture.create_isolated_session()?.with_runtime(runtime)?;
        let location = get_table_location(&first);
        register_store(&shell, "test://store", first)?;
        create_table(&shell, "numbers", location).await?;
        shell.wait_until_resident(MAX_EVEN_NUMBER).await?;
        register_store(&shell, "test://store", second)?;
        assert_max_number_is_resident(&shell, 2000).await?;
        let other_session = create_session_with_store(fixture, third).await?;
        assert_max_number_is_resident(&other_session, 2000).await?;
    }
    Ok(())
}

pub async fn resident_query_sends_one_request_per_file(fixture: &Fixture) -> TestResult {
    let server = start_server(2000)?;
    let session =
        create_session_with_store(fixture, server.create_s3_store("bucket", "key")?).await?;
    assert_max_number(&session, 2000).await?;
    server.take_get_count();
    assert_max_number_is_resident(&session, 2000).await?;
    let get_count = server.take_get_count();
    ensure!(get_count == 1, "the query sent {get_count} GET requests");
    Ok(())
}

/// The stores contain numbers up to 2000 and 4000, with equal URL, path, size, mtime and ETag.
async fn assert_stores_are_distinct(
    fixture: &Fixture,
    name: &str,
    stores: [Store; 2],
) -> TestResult {
    let check = async {
        let mut sessions = Vec::new();
        for (store, max) in stores.into_iter().zip([2000, 4000]) {
            let session = create_session_with_store(fixture, store).await?;
            assert_max_number(&session, max).await?;
            sessions.push((session, max));
        }
        // Neither is treated as a newer version of the other, which would evict it.
        for (session, max) in &sessions {
            assert_max_number_is_resident(session, *max).await?;
        }
        TestResult::Ok(())
    };
    Ok(check.await.map_err(|error| format!("{name}: {error}"))?)
}

async fn create_memory_store(max: i64) -> TestResult<Store> {
    let (store, contents) = (InMemory::new(), encode_numbers_up_to(max)?);
    store
        .put(&"numbers.parquet".into(), contents.into())
        .await?;
    Ok(MockStore::wrap(Arc::new(store), || Ok(())))
}

pub async fn different_stores_under_one_url(fixture: &Fixture) -> TestResult {
    let directories = [tempdir()?, tempdir()?];
    for (directory, max) in directories.iter().zip([2000, 4000]) {
        let path = directory.path().join("numbers.parquet");
        write_with_fixed_mtime(&path, &encode_numbers_up_to(max)?)?;
    }
    wait_until_files_are_cacheable(fixture).await?;
    let servers = [start_server(2000)?, start_server(4000)?];
    let objects = [
        Object::from_numbers(2000, "1")?,
        Object::from_numbers(4000, "1")?,
    ];
    let router = ObjectServer::start(move |request| {
        Some(objects[usize::from(request.contains("tenant1"))].clone())
    })?;
    let create_with_header = |tenant: &str, is_sensitive: bool| {
        let mut value = HeaderValue::from_str(tenant)?;
        value.set_sensitive(is_sensitive);
        let mut headers = HeaderMap::new();
        headers.insert("x-tenant", value);
        router.create_http_store(ClientOptions::new().with_default_headers(headers))
    };
    let create_stores = |index: usize| -> TestResult<[(&str, Store); 9]> {
        let (server, tenant) = (&servers[index], format!("tenant{index}"));
        let local = LocalFileSystem::new_with_prefix(directories[index].path())?;
        let prefixed = PrefixStore::new(router.create_s3_store("bucket", "key")?, &*tenant);
        Ok([
            ("local prefix", Arc::new(local)),
            ("HTTP host", server.create_http_store(ClientOptions::new())?),
            ("HTTP header", create_with_header(&tenant, false)?),
            ("sensitive HTTP header", create_with_header(&tenant, true)?),
            ("S3 endpoint", server.create_s3_store("bucket", "key")?),
            ("S3 bucket", router.create_s3_store(&tenant, "key")?),
            ("S3 prefix", Arc::new(prefixed)),
            ("GCS endpoint", server.create_gcs_store("bucket", "token")?),
            ("GCS bucket", router.create_gcs_store(&tenant, "token")?),
        ])
    };
    let pairs = create_stores(0)?.into_iter().zip(create_stores(1)?);
    for ((name, first), (_, second)) in pairs {
        assert_stores_are_distinct(fixture, name, [first, second]).await?;
    }
    let stores = [
        create_memory_store(2000).await?,
        create_memory_store(4000).await?,
    ];
    assert_stores_are_distinct(fixture, "in memory", stores).await
}

/// Each store is freed before the next is allocated, so the allocator may reuse its address.
pub async fn store_replaced_at_the_same_address(fixture: &Fixture) -> TestResult {
    let session = create_session_with_store(fixture, create_memory_store(2000).await?).await?;
    for max in (2000..2024).step_by(2) {
        register_store(&session, "test://store", Arc::new(InMemory::new()))?;
        register_store(&session, "test://store", create_memory_store(max).await?)?;
        assert_max_number(&session, max).await?;
        assert_max_number_is_resident(&session, max).await?;
    }
    Ok(())
}

/// Access to the bytes is revoked, while requests for metadata still succeed.
pub async fn resident_columns_require_read_access(fixture: &Fixture) -> TestResult {
    let (directory, is_revoked) = (tempdir()?, Arc::new(AtomicBool::new(false)));
    let object = Object::from_numbers(2000, "1")?;
    write_with_fixed_mtime(&directory.path().join("numbers.parquet"), &object.contents)?;
    let server = ObjectServer::start({
        let is_revoked = is_revoked.clone();
        move |request| {
            let is_guest_read = request.starts_with("GET ") && request.contains("guest");
            (!(is_guest_read && is_revoked.load(SeqCst))).then(|| object.clone())
        }
    })?;
    let local_store: Store = Arc::new(LocalFileSystem::new_with_prefix(directory.path())?);
    let revocable_store = MockStore::wrap(local_store.clone(), {
        let is_revoked = is_revoked.clone();
        move || match is_revoked.load(SeqCst) {
            true => Err(object_store::Error::PermissionDenied {
                path: "numbers.parquet".into(),
                source: "Forbidden".into(),
            }),
            false => Ok(()),
        }
    });
    for (owner_store, guest_store) in [
        (local_store, revocable_store),
        (
            server.create_s3_store("bucket", "owner")?,
            server.create_s3_store("bucket", "guest")?,
        ),
    ] {
        is_revoked.store(false, SeqCst);
        let owner = create_session_with_store(fixture, owner_store).await?;
        let guest = create_session_with_store(fixture, guest_store).await?;
        owner.wait_until_resident(MAX_EVEN_NUMBER).await?;
        assert_max_number_is_resident(&guest, 2000).await?;
        is_revoked.store(true, SeqCst);
        let error = guest.expect_error(MAX_EVEN_NUMBER).await?;
        ensure!(error.contains("Forbidden"), "unexpected error: {error}");
        assert_max_number_is_resident(&owner, 2000).await?;
    }
    Ok(())
}

pub async fn gpu_cache_omits_url_credentials(fixture: &Fixture) -> TestResult {
    let server = start_server(2000)?;
    let store = server.create_http_store(ClientOptions::new())?;
    register_store(fixture, "test://store", store)?;
    create_table(
        fixture,
        "numbers",
        "test://user:secret@store/numbers.parquet",
    )
    .await?;
    assert_max_number(fixture, 2000).await?;
    let sources = list_cache_values(fixture, "source").await?;
    ensure!(
        sources == ["test://store/numbers.parquet"],
        "sources: {sources:?}"
    );
    Ok(())
}

pub async fn last_drop_table_frees_shared_columns(fixture: &Fixture) -> TestResult {
    let directory = tempdir()?;
    let path = directory.path().join("numbers.parquet");
    fs::write(&path, encode_numbers_up_to(2000)?)?;
    let second_session = fixture.create_isolated_session()?;
    create_table(fixture, "numbers", &path).await?;
    fixture.wait_until_resident(MAX_EVEN_NUMBER).await?;
    create_table(&second_session, "numbers", &path).await?;
    assert_max_number_is_resident(&second_session, 2000).await?;
    for (session, expected) in [(fixture, &["x"][..]), (&second_session, &[])] {
        session.execute_sql("DROP TABLE numbers").await?;
        let columns = list_cache_values(fixture, "column").await?;
        ensure!(
            columns == expected,
            "expected {expected:?} to be resident, got {columns:?}"
        );
    }
    Ok(())
}
