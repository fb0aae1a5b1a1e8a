//! What an operator sets. A reload can change all of it.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};
use tokio_rustls::rustls::{ServerConfig, crypto};

use crate::access::Access;
use crate::cors::CorsOrigin;

#[derive(Clone, Debug, Default)]
pub struct Settings {
    pub access: Access,
    pub limits: Limits,
    pub tls: Option<Tls>,
}

#[derive(Clone, Debug)]
pub struct Tls(pub(crate) Arc<ServerConfig>);

impl Tls {
    pub fn load(certificates: &Path, key: &Path) -> Result<Self> {
        let chain = CertificateDer::pem_file_iter(certificates).and_then(Iterator::collect);
        let chain = chain.with_context(|| {
            format!(
                "can't read PEM certificates from {}",
                certificates.display()
            )
        })?;
        let secret = PrivateKeyDer::from_pem_file(key)
            .with_context(|| format!("can't read an unencrypted PEM key from {}", key.display()))?;
        let mut config =
            ServerConfig::builder_with_provider(crypto::aws_lc_rs::default_provider().into())
                .with_safe_default_protocol_versions()?
                .with_no_client_auth()
                .with_single_cert(chain, secret)
                .with_context(|| {
                    format!(
                        "can't use {} with {}",
                        certificates.display(),
                        key.display()
                    )
                })?;
        config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
        Ok(Self(config.into()))
    }
}

/// Bounds on who may connect, and on what a client can make the server hold or wait for.
#[derive(Clone, Debug)]
pub struct Limits {
    /// The origins whose pages may call the API.
    pub cors_origins: Vec<CorsOrigin>,
    /// On each address.
    pub connections: usize,
    /// For a request's headers, from the connection or the last response.
    pub header_timeout: Duration,
    pub body_timeout: Duration,
    /// A stream whose client takes nothing for this long is dropped.
    pub reader_timeout: Duration,
    /// How long open requests get once the server is asked to stop.
    pub drain: Duration,
    /// For all tenants' stored responses. With 0, none is stored.
    pub response_store_bytes: usize,
    pub response_retention: Duration,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            cors_origins: Vec::new(),
            connections: 8192,
            // Past the 60 s for which load balancers keep an idle connection.
            header_timeout: Duration::from_secs(75),
            body_timeout: Duration::from_secs(60),
            reader_timeout: Duration::from_secs(60),
            // Within the 30 s that Kubernetes allows by default.
            drain: Duration::from_secs(25),
            response_store_bytes: 256 << 20,
            response_retention: Duration::from_secs(3600),
        }
    }
}
