//! A host and a port: all that is kept of a registry's URL.

use std::fmt::{self, Display};
use std::net::{IpAddr, Ipv6Addr};
use std::str::FromStr;

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Endpoint {
    /// A name in lower case, or an address without brackets.
    pub host: String,
    pub port: u16,
}

impl Endpoint {
    /// Nothing for what is not on the network, such as a path or a `file:` URL.
    pub(super) fn from_url(url: &str) -> Option<Self> {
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
}

/// The distinct endpoints, in order. Maven blocks a repository by mirroring it at 0.0.0.0.
pub(super) fn from_urls(urls: &[String]) -> Vec<Endpoint> {
    let mut endpoints = Vec::new();
    for endpoint in urls.iter().filter_map(|url| Endpoint::from_url(url)) {
        let nowhere = endpoint.host.parse::<IpAddr>().is_ok_and(|address| address.is_unspecified());
        if !nowhere && !endpoints.contains(&endpoint) {
            endpoints.push(endpoint);
        }
    }
    endpoints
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

impl Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port } = self;
        if host.contains(':') { write!(f, "[{host}]:{port}") } else { write!(f, "{host}:{port}") }
    }
}
