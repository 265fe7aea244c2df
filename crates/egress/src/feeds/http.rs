//! The client for the daemon's own downloads.

use std::sync::Arc;
use std::time::Duration;

use ureq::Agent;
use ureq::tls::{Certificate, RootCerts, TlsConfig};

/// Trusts the system's certificates and follows the daemon's proxy variables.
/// `deadline` covers a whole request, body included.
pub fn client(deadline: Duration) -> Agent {
    let roots = rustls_native_certs::load_native_certs().certs;
    let roots = roots.iter().map(|root| Certificate::from_der(root).to_owned()).collect();
    #[allow(deprecated, reason = "ring has no post-quantum key exchange, which public lists do not need")]
    let provider = rustls::crypto::ring::default_provider();
    let tls = TlsConfig::builder()
        .root_certs(RootCerts::Specific(Arc::new(roots)))
        .unversioned_rustls_crypto_provider(Arc::new(provider))
        .build();
    Agent::config_builder()
        .tls_config(tls)
        .timeout_global(Some(deadline))
        .user_agent(concat!("agentsh/", env!("CARGO_PKG_VERSION")))
        .build()
        .into()
}
