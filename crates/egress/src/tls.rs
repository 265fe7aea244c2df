//! Both ends of TLS that is opened: a session's own certificate authority towards its clients, and
//! the machine's roots towards servers.

use std::io;
use std::path::PathBuf;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use agentsh_policy::network::Host;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose,
};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer, ServerName};
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio::io::{AsyncRead, ReadBuf};
use tokio_rustls::{TlsAcceptor, TlsConnector};

use crate::proxy::Duplex;

/// Each names a file of certificates that some client trusts.
pub const TRUST_VARIABLES: [&str; 9] = [
    "SSL_CERT_FILE",
    "CURL_CA_BUNDLE",
    "GIT_SSL_CAINFO",
    "NODE_EXTRA_CA_CERTS",
    "REQUESTS_CA_BUNDLE",
    "PIP_CERT",
    "CARGO_HTTP_CAINFO",
    "AWS_CA_BUNDLE",
    "DENO_CERT",
];
/// Codex reads this in place of `SSL_CERT_FILE`, if it is set.
pub const CODEX_TRUST_VARIABLE: &str = "CODEX_CA_CERTIFICATE";
/// Where Debian, Red Hat, SUSE and Alpine keep the system's roots.
const SYSTEM_BUNDLES: [&str; 4] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
];
const HTTP_2: &[u8] = b"h2";
const HTTP_1: &[u8] = b"http/1.1";

fn provider() -> Arc<CryptoProvider> {
    #[allow(deprecated, reason = "ring has no post-quantum key exchange; the alternative is a large C build")]
    Arc::new(rustls::crypto::ring::default_provider())
}

fn pem(certificate: &[u8]) -> String {
    let encoded = STANDARD.encode(certificate);
    let lines: Vec<_> = encoded.as_bytes().chunks(64).map(String::from_utf8_lossy).collect();
    format!("-----BEGIN CERTIFICATE-----\n{}\n-----END CERTIFICATE-----\n", lines.join("\n"))
}

/// The certificates in a PEM file, without any key that lies among them.
pub fn certificates_in(text: &[u8]) -> String {
    CertificateDer::pem_slice_iter(text).flatten().map(|certificate| pem(&certificate)).collect()
}

/// Those certificates in DER.
pub fn decode_certificates(text: &[u8]) -> Vec<Vec<u8>> {
    CertificateDer::pem_slice_iter(text).flatten().map(|certificate| certificate.to_vec()).collect()
}

pub struct Roots {
    /// In PEM.
    pub bundle: String,
    store: RootCertStore,
    pub(crate) verifier: Verifier,
}

impl Roots {
    /// The system's, and those that the daemon's environment gives to any client.
    pub(crate) fn of_this_machine() -> Self {
        let mut roots = rustls_native_certs::load_native_certs().certs;
        let mut files: Vec<PathBuf> =
            TRUST_VARIABLES.iter().filter_map(std::env::var_os).map(Into::into).collect();
        files.dedup();
        roots.extend(
            files.iter().filter_map(|file| CertificateDer::pem_file_iter(file).ok()).flatten().flatten(),
        );
        roots.sort_by(|a, b| a.as_ref().cmp(b.as_ref()));
        roots.dedup();
        let bundle = roots.iter().map(|root| pem(root)).collect();
        let mut store = RootCertStore::empty();
        store.add_parsable_certificates(roots);
        Self { bundle, verifier: Verifier::new(store.clone()), store }
    }

    /// One that also trusts these certificates, and the system's even if `SSL_CERT_FILE` has taken their
    /// place, as agents do.
    pub(crate) fn verifier_with(&self, certificates: &str) -> Verifier {
        let mut store = self.store.clone();
        store.add_parsable_certificates(CertificateDer::pem_slice_iter(certificates.as_bytes()).flatten());
        if ["SSL_CERT_FILE", "SSL_CERT_DIR"].iter().any(|name| std::env::var_os(name).is_some()) {
            let system = SYSTEM_BUNDLES.iter().find_map(|file| CertificateDer::pem_file_iter(file).ok());
            store.add_parsable_certificates(system.into_iter().flatten().flatten());
        }
        Verifier::new(store)
    }
}

/// Our side of TLS to a server.
pub(crate) struct Verifier(Result<Arc<ClientConfig>, rustls::Error>);

impl Verifier {
    fn new(store: RootCertStore) -> Self {
        let builder = ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions();
        Self(builder.map(|it| Arc::new(it.with_root_certificates(store).with_no_client_auth())))
    }

    /// Also returns whether HTTP/2 was agreed.
    pub(crate) async fn connect(
        &self,
        host: &Host,
        server: impl Duplex,
        offers_http2: bool,
    ) -> io::Result<(Box<dyn Duplex>, bool)> {
        let name = match host {
            Host::Name(name) => ServerName::try_from(name.clone()).map_err(io::Error::other)?,
            Host::Address(address) => (*address).into(),
        };
        let protocols = offers_http2.then_some(HTTP_2).into_iter().chain([HTTP_1]).map(<[u8]>::to_vec);
        let connector = TlsConnector::from(self.0.clone().map_err(io::Error::other)?);
        let stream = connector.with_alpn(protocols.collect()).connect(name, server).await?;
        let is_http2 = stream.get_ref().1.alpn_protocol() == Some(HTTP_2);
        Ok((lenient(stream), is_http2))
    }
}

/// Its key is only ever in this process's memory.
pub struct SessionCa {
    issuer: Issuer<'static, KeyPair>,
    /// In PEM.
    pub certificate: String,
}

impl SessionCa {
    pub(crate) fn new() -> io::Result<Self> {
        let key = KeyPair::generate().map_err(io::Error::other)?;
        let mut params = CertificateParams::default();
        // Clients find an issuer by its name, and a bundle may come to hold two of ours.
        let mark = STANDARD.encode(&key.public_key_raw()[1..10]);
        params.distinguished_name.push(DnType::CommonName, format!("agentsh session {mark}"));
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        let certificate = pem(params.self_signed(&key).map_err(io::Error::other)?.der());
        Ok(Self { issuer: Issuer::new(params, key), certificate })
    }

    /// Also returns whether HTTP/2 was agreed.
    pub(crate) async fn accept(
        &self,
        host: &Host,
        client: impl Duplex,
    ) -> io::Result<(Box<dyn Duplex>, bool)> {
        let config = self.posing_as(host).map_err(io::Error::other)?;
        let stream = TlsAcceptor::from(Arc::new(config)).accept(client).await?;
        let is_http2 = stream.get_ref().1.alpn_protocol() == Some(HTTP_2);
        Ok((lenient(stream), is_http2))
    }

    fn posing_as(&self, host: &Host) -> Result<ServerConfig, Box<dyn std::error::Error + Send + Sync>> {
        let key = KeyPair::generate()?;
        let mut params = CertificateParams::new([host.to_string().trim_matches(['[', ']']).to_owned()])?;
        params.distinguished_name.push(DnType::CommonName, "inspected by agentsh");
        params.use_authority_key_identifier_extension = true;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        let chain = vec![params.signed_by(&key, &self.issuer)?.into()];
        let mut config = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(chain, PrivatePkcs8KeyDer::from(key.serialize_der()).into())?;
        config.alpn_protocols = vec![HTTP_2.to_vec(), HTTP_1.to_vec(), b"http/1.0".to_vec()];
        // This configuration serves one connection, so there is nothing to resume.
        config.send_tls13_tickets = 0;
        Ok(config)
    }
}

/// Many peers close without saying so in TLS, and clients accept that. HTTP's own framing still
/// shows a message that was cut.
fn lenient(stream: impl Duplex) -> Box<dyn Duplex> {
    struct EofTolerant<R>(R);
    impl<R: AsyncRead + Unpin> AsyncRead for EofTolerant<R> {
        fn poll_read(
            mut self: Pin<&mut Self>,
            cx: &mut Context<'_>,
            buffer: &mut ReadBuf<'_>,
        ) -> Poll<io::Result<()>> {
            match Pin::new(&mut self.0).poll_read(cx, buffer) {
                Poll::Ready(Err(error)) if error.kind() == io::ErrorKind::UnexpectedEof => {
                    Poll::Ready(Ok(()))
                }
                other => other,
            }
        }
    }
    let (reader, writer) = tokio::io::split(stream);
    Box::new(tokio::io::join(EofTolerant(reader), writer))
}
