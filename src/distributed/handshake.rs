//! Mutual authentication of a client and a worker. The token is a MAC key, and is never sent.
//!
//! 1. The client sends a random challenge.
//! 2. The worker returns its [`WorkerIdentity`], and a MAC of that identity and the challenge.
//! 3. The client verifies the MAC, and that the identity's endpoint is the one that it dialed, which
//!    detects a listener that relays the challenge to another worker.
//! 4. The client opens a new connection, and sends a credential, the MAC of the identity, with each
//!    request on it.
//!
//! A worker holds its port for as long as its identity is valid. A connection opened after step 2
//! therefore reaches either that worker, or a listener to which the credential is useless. This
//! does not hold for an earlier connection, which can outlive the listener that accepted it.

use std::net::SocketAddr;

use datafusion::common::{config_datafusion_err, exec_err};
use datafusion::error::Result;
use subtle::ConstantTimeEq;
use tonic::Status;
use tonic::body::Body;
use tonic::codegen::http::{HeaderMap, HeaderValue, Request, Response, Uri};
use tonic::transport::Channel;
use tower::ServiceExt;
use url::Url;

use super::token::{Token, generate_random_hex};

const HANDSHAKE_PATH: &str = "/datafusion_cuda/handshake";
const CHALLENGE_HEADER: &str = "x-datafusion-cuda-challenge";
const IDENTITY_HEADER: &str = "x-datafusion-cuda-identity";
const PROOF_HEADER: &str = "x-datafusion-cuda-proof";
/// Not `authorization`, which an application may use for its own session builder.
const CREDENTIAL_HEADER: &str = "x-datafusion-cuda-credential";

/// The endpoint of a worker that accepts only TLS, whose certificate identifies its host.
const TLS_ENDPOINT: &str = "tls";
/// The endpoint of a plaintext worker that listens beyond loopback. It may be behind NAT, which is
/// indistinguishable from a relay, so its address is not verified.
const ANY_ENDPOINT: &str = "any";

/// `NONCE ENDPOINT`. The nonce is random for each listener. The endpoint is [`TLS_ENDPOINT`],
/// [`ANY_ENDPOINT`], or the loopback socket address of a plaintext worker.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct WorkerIdentity(HeaderValue);

impl WorkerIdentity {
    /// Performs steps 1 and 2 on `channel`, and verifies the worker's MAC.
    pub async fn fetch_from_worker(channel: Channel, token: &Token) -> Result<Self, Status> {
        let challenge = create_header_value(generate_random_hex()?);
        let mut request = Request::new(Body::empty());
        *request.uri_mut() = Uri::from_static(HANDSHAKE_PATH);
        (request.headers_mut()).insert(CHALLENGE_HEADER, challenge.clone());
        let response = channel.oneshot(request).await;
        let response = response.map_err(|error| Status::from_error(error.into()))?;
        let headers = response.headers();
        let Some((identity, proof)) = headers.get(IDENTITY_HEADER).zip(headers.get(PROOF_HEADER))
        else {
            return Err(Status::unauthenticated(
                "it is not a worker of this version of datafusion-cuda",
            ));
        };
        let identity = Self(identity.clone());
        if !is_same_mac(proof, &identity.compute_proof(token, &challenge)) {
            return Err(Status::unauthenticated("it has the wrong cluster token"));
        }
        Ok(identity)
    }

    /// Verifies that this is the identity of the worker at `url`, and returns the URL to which its
    /// credential may be sent. For a loopback worker that URL has an IP address, since a host name
    /// can also resolve to an address on which another process listens.
    pub async fn resolve_url(&self, url: &Url) -> Result<Url> {
        let identity = self.0.to_str().unwrap_or_default();
        let (_, endpoint) = identity.split_once(' ').unwrap_or_default();
        if url.scheme() == "https" || endpoint == ANY_ENDPOINT {
            return Ok(url.clone());
        }
        let host = url.host_str().unwrap_or_default();
        let port = url.port_or_known_default().unwrap_or_default();
        let addresses = tokio::net::lookup_host(format!("{host}:{port}")).await;
        let mut addresses =
            addresses.map_err(|error| config_datafusion_err!("cannot resolve {url}: {error}"))?;
        if !addresses.any(|address| address.to_string() == endpoint) {
            return exec_err!(
                "{url} forwards to a worker whose endpoint is {endpoint}. List the worker's own \
                address, or use TLS"
            );
        }
        Url::parse(&format!("http://{endpoint}"))
            .map_err(|error| config_datafusion_err!("invalid worker address {endpoint}: {error}"))
    }

    /// Adds the credential for this worker to `headers`.
    pub fn insert_credential(&self, token: &Token, headers: &mut HeaderMap) {
        headers.insert(CREDENTIAL_HEADER, self.compute_credential(token));
    }

    fn compute_credential(&self, token: &Token) -> HeaderValue {
        compute_mac(token, &[b"client", self.0.as_bytes()])
    }

    fn compute_proof(&self, token: &Token, challenge: &HeaderValue) -> HeaderValue {
        compute_mac(token, &[b"worker", self.0.as_bytes(), challenge.as_bytes()])
    }
}

/// The worker's side of the protocol.
pub(super) struct Authenticator {
    token: Token,
    identity: WorkerIdentity,
}

impl Authenticator {
    /// Generates the identity of a listener that is already bound to `address`.
    pub fn try_new(token: Token, address: SocketAddr, uses_tls: bool) -> Result<Self> {
        let endpoint = if uses_tls {
            TLS_ENDPOINT.to_owned()
        } else if address.ip().is_loopback() {
            address.to_string()
        } else {
            ANY_ENDPOINT.to_owned()
        };
        let nonce = generate_random_hex()?;
        let identity = WorkerIdentity(create_header_value(format!("{nonce} {endpoint}")));
        Ok(Self { token, identity })
    }

    /// Returns the response to a handshake, or to a request without a valid credential. Returns
    /// `None` for an authenticated request, and removes its credential from `headers`.
    pub fn intercept_request(&self, headers: &mut HeaderMap) -> Option<Response<Body>> {
        if let Some(challenge) = headers.get(CHALLENGE_HEADER) {
            let proof = self.identity.compute_proof(&self.token, challenge);
            let mut response = Response::new(Body::empty());
            (response.headers_mut()).insert(IDENTITY_HEADER, self.identity.0.clone());
            response.headers_mut().insert(PROOF_HEADER, proof);
            return Some(response);
        }
        let expected = self.identity.compute_credential(&self.token);
        let message = match headers.remove(CREDENTIAL_HEADER) {
            Some(actual) if is_same_mac(&actual, &expected) => return None,
            Some(_) => "the request's credential is not for this worker process",
            None => "the request has no credential",
        };
        Some(Status::unauthenticated(message).into_http())
    }
}

/// A header value cannot contain a newline, so the encoding of `fields` is unambiguous.
fn compute_mac(token: &Token, fields: &[&[u8]]) -> HeaderValue {
    let mut mac = create_header_value(token.compute_mac(&fields.join(&b'\n')));
    mac.set_sensitive(true);
    mac
}

/// Compares in constant time.
fn is_same_mac(actual: &HeaderValue, expected: &HeaderValue) -> bool {
    actual.as_bytes().ct_eq(expected.as_bytes()).into()
}

fn create_header_value(value: String) -> HeaderValue {
    HeaderValue::try_from(value).expect("hexadecimal digits and socket addresses are ASCII")
}
