//! The server's own TLS. Its files are read again when they change, so a renewal needs no restart.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::SystemTime;

use anyhow::{Context, Result};
use parking_lot::Mutex;
use tls_listener::rustls::TlsAcceptor;
use tls_listener::rustls::rustls::crypto::aws_lc_rs::default_provider;
use tls_listener::rustls::rustls::pki_types::pem::PemObject;
use tls_listener::rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tls_listener::rustls::rustls::server::{ClientHello, ResolvesServerCert, ServerConfig};
use tls_listener::rustls::rustls::sign::CertifiedKey;

use crate::settings::Tls;

type Stamps = [Option<SystemTime>; 2];

#[derive(Debug)]
pub struct Renewing {
    /// The certificate's and the key's.
    files: [PathBuf; 2],
    read: Mutex<(Stamps, Arc<CertifiedKey>)>,
}

fn stamps(files: &[PathBuf; 2]) -> Stamps {
    files.each_ref().map(|file| file.metadata().ok()?.modified().ok())
}

fn read([certificate, key]: &[PathBuf; 2]) -> Result<Arc<CertifiedKey>> {
    let chain = CertificateDer::pem_file_iter(certificate).and_then(Iterator::collect);
    let chain =
        chain.with_context(|| format!("cannot read the PEM file {} (`web.tls.certificate`)", certificate.display()))?;
    let key = PrivateKeyDer::from_pem_file(key)
        .with_context(|| format!("cannot read the PEM file {} (`web.tls.key`)", key.display()))?;
    Ok(CertifiedKey::from_der(chain, key, &default_provider())
        .context("`web.tls.key` is not the key of `web.tls.certificate`")?
        .into())
}

impl ResolvesServerCert for Renewing {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        Some(self.current())
    }
}

impl Renewing {
    pub fn read(tls: &Tls) -> Result<Arc<Renewing>> {
        let files = [tls.certificate.clone(), tls.key.clone()];
        Ok(Arc::new(Renewing { read: Mutex::new((stamps(&files), read(&files)?)), files }))
    }

    pub fn current(&self) -> Arc<CertifiedKey> {
        let (now, (then, key)) = (stamps(&self.files), &mut *self.read.lock());
        if std::mem::replace(then, now) != now {
            match read(&self.files) {
                Ok(renewed) => *key = renewed,
                Err(error) => tracing::warn!("keeping the certificate that was read before: {error:#}"),
            }
        }
        key.clone()
    }

    pub fn acceptor(self: Arc<Self>) -> Result<TlsAcceptor> {
        let config =
            ServerConfig::builder_with_provider(default_provider().into()).with_safe_default_protocol_versions()?;
        Ok(Arc::new(config.with_no_client_auth().with_cert_resolver(self)).into())
    }
}
