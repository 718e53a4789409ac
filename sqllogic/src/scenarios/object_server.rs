//! A loopback HTTP server that serves objects to the HTTP, S3 and GCS stores.

use std::io::{self, BufRead, BufReader, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::thread;

use object_store::aws::AmazonS3Builder;
use object_store::gcp::{GcpCredential, GoogleCloudStorageBuilder};
use object_store::http::HttpBuilder;
use object_store::{ClientOptions, ObjectStore, StaticCredentialProvider};

use super::parquet_fixtures::{FIXED_HTTP_DATE, FIXED_RFC3339_DATE, encode_numbers_up_to};
use crate::harness::TestResult;

#[derive(Clone)]
pub struct Object {
    pub contents: Vec<u8>,
    /// Response headers, each as `Name: value`.
    pub headers: Vec<String>,
}

impl Object {
    /// `encode_numbers_up_to(max)`, with the strong ETag `etag` and the fixed Last-Modified.
    pub fn from_numbers(max: i64, etag: &str) -> TestResult<Self> {
        Ok(Self {
            contents: encode_numbers_up_to(max)?,
            headers: vec![
                format!("ETag: \"{etag}\""),
                format!("Last-Modified: {FIXED_HTTP_DATE}"),
            ],
        })
    }
}

pub struct ObjectServer {
    address: SocketAddr,
    get_count: Arc<AtomicUsize>,
    is_stopped: Arc<AtomicBool>,
}

impl ObjectServer {
    /// `find_object` receives the request line and headers. `None` results in status 403.
    pub fn start(
        find_object: impl Fn(&str) -> Option<Object> + Send + 'static,
    ) -> TestResult<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        let server = Self {
            address: listener.local_addr()?,
            get_count: Arc::default(),
            is_stopped: Arc::default(),
        };
        let (get_count, is_stopped) = (server.get_count.clone(), server.is_stopped.clone());
        thread::spawn(move || {
            let connections = listener.incoming().take_while(|_| !is_stopped.load(SeqCst));
            for connection in connections.flatten() {
                // A client may close the connection early, when its query is cancelled.
                let _ = read_request(&connection).and_then(|request| {
                    get_count.fetch_add(request.starts_with("GET ").into(), SeqCst);
                    (&connection).write_all(&create_response(&request, find_object(&request)))
                });
            }
        });
        Ok(server)
    }

    pub fn get_url(&self) -> String {
        format!("http://{}", self.address)
    }

    /// The number of GET requests since the last call.
    pub fn take_get_count(&self) -> usize {
        self.get_count.swap(0, SeqCst)
    }

    pub fn create_http_store(&self, options: ClientOptions) -> TestResult<Arc<dyn ObjectStore>> {
        let builder = HttpBuilder::new()
            .with_url(self.get_url())
            .with_client_options(options.with_allow_http(true));
        Ok(Arc::new(builder.build()?))
    }

    pub fn create_s3_store(&self, bucket: &str, key_id: &str) -> TestResult<Arc<dyn ObjectStore>> {
        let builder = AmazonS3Builder::new()
            .with_endpoint(self.get_url())
            .with_allow_http(true)
            .with_region("test-region")
            .with_bucket_name(bucket)
            .with_access_key_id(key_id)
            .with_secret_access_key("test-secret");
        Ok(Arc::new(builder.build()?))
    }

    pub fn create_gcs_store(&self, bucket: &str, token: &str) -> TestResult<Arc<dyn ObjectStore>> {
        let credential = GcpCredential {
            bearer: token.into(),
        };
        let builder = GoogleCloudStorageBuilder::new()
            .with_base_url(&self.get_url())
            .with_client_options(ClientOptions::new().with_allow_http(true))
            .with_bucket_name(bucket)
            .with_credentials(Arc::new(StaticCredentialProvider::new(credential)));
        Ok(Arc::new(builder.build()?))
    }
}

impl Drop for ObjectServer {
    fn drop(&mut self) {
        self.is_stopped.store(true, SeqCst);
        // The connection unblocks the listener.
        let _ = TcpStream::connect(self.address);
    }
}

fn read_request(connection: &TcpStream) -> io::Result<String> {
    let lines = BufReader::new(connection).lines();
    let lines = lines.take_while(|line| !line.as_ref().is_ok_and(String::is_empty));
    Ok(lines.collect::<io::Result<Vec<_>>>()?.join("\n"))
}

/// The first and last byte position of the `Range` header.
fn parse_range(request: &str) -> Option<(usize, usize)> {
    let mut lines = request.lines();
    let range = lines.find_map(|line| line.strip_prefix("range: bytes="))?;
    let (first, last) = range.split_once('-')?;
    Some((first.parse().ok()?, last.parse().ok()?))
}

/// The `prefix` parameter of a ListObjectsV2 request.
fn parse_list_prefix(request: &str) -> Option<String> {
    let mut parameters = request.split([' ', '?', '&']);
    let prefix = parameters.find_map(|parameter| parameter.strip_prefix("prefix="))?;
    Some(prefix.replace("%2F", "/"))
}

/// Lists `object` as `numbers.parquet`, with the fixed modification time.
fn create_listing(prefix: &str, object: &Object) -> Vec<u8> {
    let byte_count = object.contents.len();
    let listing = format!(
        "<ListBucketResult><Contents><Key>{prefix}numbers.parquet</Key><Size>{byte_count}</Size>\
        <LastModified>{FIXED_RFC3339_DATE}</LastModified></Contents></ListBucketResult>"
    );
    listing.into_bytes()
}

fn create_response(request: &str, object: Option<Object>) -> Vec<u8> {
    let (status, mut headers, body) = match (object, parse_range(request)) {
        (None, _) => ("403 Forbidden", Vec::new(), Vec::new()),
        (Some(object), None) => match parse_list_prefix(request) {
            Some(prefix) => ("200 OK", Vec::new(), create_listing(&prefix, &object)),
            None => ("200 OK", object.headers, object.contents),
        },
        (Some(mut object), Some((first, last))) => {
            let byte_count = object.contents.len();
            let content_range = format!("Content-Range: bytes {first}-{last}/{byte_count}");
            object.headers.push(content_range);
            let body = object.contents[first..=last].to_vec();
            ("206 Partial Content", object.headers, body)
        }
    };
    headers.push(format!("Content-Length: {}", body.len()));
    let headers = headers.join("\r\n");
    let head = format!("HTTP/1.1 {status}\r\nConnection: close\r\n{headers}\r\n\r\n");
    if request.starts_with("HEAD ") {
        return head.into_bytes();
    }
    [head.into_bytes(), body].concat()
}
