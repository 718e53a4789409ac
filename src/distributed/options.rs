//! How a process authenticates and encrypts its connections.

use datafusion::common::config_err;
use datafusion::error::Result;
use tonic::transport::{Certificate, ClientTlsConfig};
use url::Url;

use super::token::Token;

/// The token and the trusted certificates of a coordinator or a worker.
///
/// By default the token is that of the environment variable `DATAFUSION_CUDA_CLUSTER_TOKEN`, or
/// else of a generated file that only the user can read, and `https` workers are verified against
/// the system's certificate authorities.
#[derive(Debug, Clone, Default)]
pub struct ConnectionOptions {
    token: Option<Token>,
    ca_certificate: Option<Certificate>,
}

impl ConnectionOptions {
    /// Uses `token`, instead of the environment variable and the file.
    ///
    /// # Errors
    /// Unless `token` is at least 16 printable ASCII characters, without spaces.
    pub fn with_token(mut self, token: &str) -> Result<Self> {
        self.token = Some(Token::try_from_bytes(token.as_bytes(), "with_token")?);
        Ok(self)
    }

    /// Verifies workers against the certificates in `pem` only, and rejects `http` addresses.
    #[must_use]
    pub fn with_tls_ca(mut self, pem: impl AsRef<[u8]>) -> Self {
        self.ca_certificate = Some(Certificate::from_pem(pem));
        self
    }

    /// The token. The default one is loaded on the first call, and cached.
    pub(super) fn load_token(&mut self) -> Result<Token> {
        let token = self.token.clone().map_or_else(Token::load_default, Ok)?;
        Ok(self.token.insert(token).clone())
    }

    /// `None` if the connection to `url` is not encrypted.
    pub(super) fn get_tls_config(&self, url: &Url) -> Result<Option<ClientTlsConfig>> {
        // An IPv6 address has brackets in a URL, but not in a certificate.
        let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
        let config = ClientTlsConfig::new().domain_name(host);
        match (url.scheme(), &self.ca_certificate) {
            ("https", Some(certificate)) => Ok(Some(config.ca_certificate(certificate.clone()))),
            ("https", None) => Ok(Some(config.with_native_roots())),
            (_, Some(_)) => {
                config_err!("a TLS CA is set, but the worker address {url} is not https")
            }
            (_, None) => Ok(None),
        }
    }
}
