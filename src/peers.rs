//! How the servers of one database reach each other. They know each other's addresses, certificates
//! and key from that database.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use reqwest::header::HeaderMap;
use reqwest::{Client, Method, RequestBuilder};
use tls_listener::rustls::rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use tls_listener::rustls::rustls::crypto::{self, WebPkiSupportedAlgorithms, aws_lc_rs};
use tls_listener::rustls::rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use tls_listener::rustls::rustls::{CertificateError, ClientConfig, DigitallySignedStruct, Error, SignatureScheme};
use tokio::sync::watch;

use crate::ids::ServerId;
use crate::store::{Roll, Server};

/// The key, and the server that the request is meant for.
pub const PASS: &str = "benchyard-server";

pub type Rolls = watch::Receiver<Arc<Roll>>;

pub struct Peers {
    pub me: ServerId,
    pub rolls: Rolls,
    http: Client,
}

/// Takes the certificates that servers have put into the database, whatever names they are for.
#[derive(Debug)]
struct Published(Rolls, WebPkiSupportedAlgorithms);

impl ServerCertVerifier for Published {
    fn verify_server_cert(
        &self,
        shown: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let known = self.0.borrow().servers.iter().any(|server| server.certificate.as_deref() == Some(shown));
        known.then(ServerCertVerified::assertion).ok_or(CertificateError::UnknownIssuer.into())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        crypto::verify_tls12_signature(message, certificate, signed, &self.1)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        crypto::verify_tls13_signature(message, certificate, signed, &self.1)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.1.supported_schemes()
    }
}

impl Peers {
    pub fn new(me: ServerId, rolls: Rolls) -> Result<Arc<Peers>> {
        let crypto = Arc::new(aws_lc_rs::default_provider());
        let published = Arc::new(Published(rolls.clone(), crypto.signature_verification_algorithms));
        let tls = ClientConfig::builder_with_provider(crypto).with_safe_default_protocol_versions()?;
        let http = Client::builder()
            .tls_backend_preconfigured(
                tls.dangerous().with_custom_certificate_verifier(published).with_no_client_auth(),
            )
            .no_proxy()
            .redirect(reqwest::redirect::Policy::none())
            .connect_timeout(Duration::from_secs(3));
        Ok(Arc::new(Peers { me, rolls, http: http.build()? }))
    }

    pub fn roll(&self) -> Arc<Roll> {
        self.rolls.borrow().clone()
    }

    /// Returns once a later term has begun.
    pub fn end_of(&self, epoch: u64) -> impl Future<Output = ()> + use<> {
        let mut rolls = self.rolls.clone();
        // If nobody looks any more, the server is stopping.
        async move { _ = rolls.wait_for(|roll| roll.lead.epoch > epoch).await }
    }

    fn pass(&self, server: ServerId) -> String {
        format!("{} {server}", self.rolls.borrow().lead.key)
    }

    pub fn request(&self, to: &Server, method: Method, path: &str) -> RequestBuilder {
        self.http.request(method, format!("{}{path}", to.url.trim_end_matches('/'))).header(PASS, self.pass(to.id))
    }

    /// Whether a request comes from another of our servers, and is meant for this one.
    pub fn sent(&self, headers: &HeaderMap) -> bool {
        let is_ours =
            |pass: &[u8]| ::aws_lc_rs::constant_time::verify_slices_are_equal(pass, self.pass(self.me).as_bytes());
        headers.get(PASS).is_some_and(|pass| is_ours(pass.as_bytes()).is_ok())
    }
}
