//! The HTTP client for our own requests. It follows the proxy variables of this process.

use std::sync::Arc;
use std::time::Duration;

use ureq::Agent;
use ureq::config::ConfigBuilder;
use ureq::tls::{Certificate, RootCerts, TlsConfig};
use ureq::typestate::AgentScope;

pub type TrustRoots = Vec<Certificate<'static>>;

pub fn roots(certificates: &[impl AsRef<[u8]>]) -> TrustRoots {
    certificates.iter().map(|root| Certificate::from_der(root.as_ref()).to_owned()).collect()
}

pub fn system_roots() -> TrustRoots {
    roots(&rustls_native_certs::load_native_certs().certs)
}

/// The settings of a client that trusts `roots`, or with `None`, any server at all.
pub fn settings(roots: Option<TrustRoots>) -> ConfigBuilder<AgentScope> {
    #[allow(deprecated, reason = "ring has no post-quantum key exchange, and is the provider that we build")]
    let provider = rustls::crypto::ring::default_provider();
    let tls = TlsConfig::builder()
        .disable_verification(roots.is_none())
        .root_certs(RootCerts::Specific(Arc::new(roots.unwrap_or_default())))
        .unversioned_rustls_crypto_provider(Arc::new(provider));
    Agent::config_builder().tls_config(tls.build()).user_agent(concat!("agentsh/", env!("CARGO_PKG_VERSION")))
}

/// A client that trusts the system's certificates. `deadline` covers a whole request, body included.
pub fn client(deadline: Duration) -> Agent {
    settings(Some(system_roots())).timeout_global(Some(deadline)).build().into()
}
