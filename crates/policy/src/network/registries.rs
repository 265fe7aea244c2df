//! The hosts that `registries:` in a network rule stands for. `agentsh-packages` finds them.

use std::net::{IpAddr, Ipv6Addr};
use std::str::FromStr;
use std::sync::Arc;

pub const ECOSYSTEMS: [&str; 10] =
    ["npm", "pypi", "cargo", "go", "maven", "rubygems", "apt", "conda", "gradle", "toolchains"];

/// It is asked only when a verdict hangs on the answer.
pub trait RegistryHosts {
    /// The ports on which the client of `ecosystem` uses `host`, a name or a bare address.
    fn ports(&self, ecosystem: &'static str, host: &str) -> Vec<u16>;
}

pub struct NoRegistries;

impl RegistryHosts for NoRegistries {
    fn ports(&self, _: &'static str, _: &str) -> Vec<u16> {
        Vec::new()
    }
}

/// This machine's registries, as far as they are on record. Asking runs no package client.
pub trait RegistryRecord: Send + Sync {
    /// It may read a file.
    fn recorded(&self, ecosystem: &str) -> Arc<[Endpoint]>;

    /// The same, if that takes no more than a `stat`.
    fn known(&self, ecosystem: &str) -> Option<Arc<[Endpoint]>>;
}

/// A host and a port: all that is kept of a registry's URL.
#[derive(Debug, Clone, PartialEq, Eq, Hash, derive_more::Display)]
#[display("{}:{port}", if host.contains(':') { format!("[{host}]") } else { host.clone() })]
pub struct Endpoint {
    /// A name in lower case, or an address without brackets.
    pub host: String,
    pub port: u16,
}

impl Endpoint {
    /// Nothing for what is not on the network, such as a path or a `file:` URL.
    pub fn from_url(url: &str) -> Option<Self> {
        let (scheme, rest) = url.trim().split_once("://")?;
        // Clients put their own words in front, as in `sparse+https`.
        let port = match scheme.rsplit('+').next()?.to_ascii_lowercase().as_str() {
            "https" => 443,
            "http" => 80,
            "ssh" => 22,
            "git" => 9418,
            _ => return None,
        };
        let authority = rest.split(['/', '?', '#']).next()?;
        Self::from_authority(authority.rsplit('@').next()?, port)
    }

    fn from_authority(text: &str, default_port: u16) -> Option<Self> {
        let (host, port) = match text.rsplit_once(':').filter(|_| !text.ends_with(']')) {
            Some((host, port)) => (host, port.parse().ok().filter(|&port| port != 0)?),
            None => (text, default_port),
        };
        if let Some(address) = host.strip_prefix('[') {
            let address: Ipv6Addr = address.strip_suffix(']')?.parse().ok()?;
            return Some(Self { host: address.to_string(), port });
        }
        let host = idna::domain_to_ascii(host.trim_end_matches('.')).ok()?;
        let is_label = |label: &str| {
            !label.is_empty()
                && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
        };
        host.split('.').all(is_label).then_some(Self { host, port })
    }

    /// The distinct ones, in order. Maven blocks a repository by mirroring it at 0.0.0.0.
    pub fn from_urls(urls: &[String]) -> Vec<Self> {
        let mut endpoints = Vec::new();
        for endpoint in urls.iter().filter_map(|url| Self::from_url(url)) {
            let nowhere = endpoint.host.parse::<IpAddr>().is_ok_and(|address| address.is_unspecified());
            if !nowhere && !endpoints.contains(&endpoint) {
                endpoints.push(endpoint);
            }
        }
        endpoints
    }

    /// The ports on which any of `all` is at `host`.
    pub fn ports_at(all: &[Self], host: &str) -> Vec<u16> {
        all.iter().filter(|it| it.host == host).map(|it| it.port).collect()
    }
}

impl FromStr for Endpoint {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parsed =
            if text.contains("://") { Self::from_url(text) } else { Self::from_authority(text.trim(), 443) };
        // The message leaves the text out, because a URL may hold a password.
        parsed.ok_or("this is not a host, a host:port or a URL; wildcards belong in a rule's `domains`")
    }
}
