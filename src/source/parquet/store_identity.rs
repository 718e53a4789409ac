//! Identifies the namespace in which an object store's paths and ETags are unique.
//!
//! `ObjectStore` has no accessor for its endpoint and cannot be downcast, so the endpoint is parsed
//! from the `Debug` output of the `object_store` crate's own types. That output can contain
//! credentials: it is never stored or logged, and only a digest of selected fields is kept.

use std::fmt::{self, Write};
use std::sync::{Arc, LazyLock, Weak};

use datafusion::object_store::ObjectStore;
use datafusion_cuda_kernels::CacheKey;
use regex::Regex;

/// Formatting stops here, since an in-memory store prints all of its contents.
const MAX_DEBUG_BYTES: usize = 16 << 10;

/// The client option after `default_headers` and `proxy_url`. Output that lacks it is truncated.
const END_MARKER: &str = " proxy_ca_certificate: ";

/// A string literal in `Debug` output.
const STRING: &str = r#""(?:[^"\\]|\\.)*""#;

/// An HTTP, S3, GCS or Azure store with the default HTTP client, inside any number of wrappers
/// that return their inner store's bytes unchanged.
static SUPPORTED_STORE: LazyLock<Regex> = LazyLock::new(|| {
    compile_pattern(&format!(
        r"^(?:(?:InstrumentedObjectStore|LimitStore)\s\{{\sinner:\s
            |PrefixStore\s\{{\sprefix:\sPath\s\{{\sraw:\s{STRING}\s\}},\sinner:\s)*
        (?:HttpStore\s\{{.*\surl:\sUrl\s
            |AmazonS3\s\{{.*\sbucket_endpoint:\s
            |GoogleCloudStorage\s\{{.*\sbase_url:\s.*\sbucket_name:\s
            |MicrosoftAzure\s\{{.*\scontainer:\s.*\sservice:\sUrl\s)
        .*\sclient:\sHttpClient\(Client\s\{{"
    ))
});

/// The fields that determine which object a path refers to. Headers and proxies can route requests.
static ROUTING_FIELD: LazyLock<Regex> = LazyLock::new(|| {
    compile_pattern(&format!(
        r#"\s(?:(?:raw|bucket_endpoint|base_url|bucket_name|account|container):\s{STRING}
            |(?:url|service):\sUrl\s\{{(?:[^"\}}]|{STRING})*\}}
            |(?:default_headers|proxy_url):\sSome\((?:[^"\)]|{STRING})*\))"#
    ))
});

fn compile_pattern(pattern: &str) -> Regex {
    Regex::new(&format!("(?x){pattern}")).expect("the pattern is a valid constant")
}

#[derive(Clone)]
pub(super) struct StoreIdentity {
    pub key: CacheKey,
    /// Present if `key` is derived from the store's address. Whatever is cached under `key` must
    /// hold this reference, which prevents the address from being reused.
    pub instance: Option<Weak<dyn ObjectStore>>,
}

impl StoreIdentity {
    /// Equal for stores with the same endpoint. A store of unknown type equals only itself.
    pub fn from_store(store: &Arc<dyn ObjectStore>) -> Self {
        match compute_endpoint_key(&**store) {
            Some(key) => Self {
                key,
                instance: None,
            },
            None => Self {
                key: CacheKey::from_description(
                    format!("instance {:p}", Arc::as_ptr(store)).as_bytes(),
                ),
                instance: Some(Arc::downgrade(store)),
            },
        }
    }
}

fn compute_endpoint_key(store: &dyn ObjectStore) -> Option<CacheKey> {
    let mut output = BoundedString(String::new());
    // A wrapper's request log may overflow the limit, but it follows the fields that are parsed.
    let _ = write!(output, "{store:?}");
    let output = output.0;
    if !SUPPORTED_STORE.is_match(&output) || !output.contains(END_MARKER) {
        return None;
    }
    let fields: String = (ROUTING_FIELD.find_iter(&output))
        .map(|field| field.as_str())
        .collect();
    // A header value that is marked as sensitive is not printed, so it cannot be compared.
    (!fields.contains(": Sensitive")).then(|| CacheKey::from_description(fields.as_bytes()))
}

/// Fails a write that would exceed `MAX_DEBUG_BYTES`.
struct BoundedString(String);

impl Write for BoundedString {
    fn write_str(&mut self, string: &str) -> fmt::Result {
        if self.0.len() + string.len() > MAX_DEBUG_BYTES {
            return Err(fmt::Error);
        }
        self.0.push_str(string);
        Ok(())
    }
}
