//! The words of a network rule, and the one spelling in which names and addresses are judged.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ops::RangeInclusive;
use std::str::FromStr;

use ipnet::{IpNet, Ipv4Net};

use crate::glob::Wildcard;
use crate::{ValueError, keywords};

#[derive(Debug, Clone, Copy)]
pub(crate) struct Cidr(pub IpNet);

crate::scalars!(Cidr, Ports, DomainPattern, Authority);

impl FromStr for Cidr {
    type Err = ValueError;

    fn from_str(text: &str) -> Result<Self, ValueError> {
        let parsed = text.trim().parse().or_else(|_| text.trim().parse::<IpAddr>().map(IpNet::from));
        let net =
            parsed.map_err(|_| ValueError::malformed(text, "an address or a range such as 10.0.0.0/8"))?;
        // Addresses are judged in their IPv4 form, so a mapped range has to be one too.
        let unmapped = match (net.addr().to_canonical(), net) {
            (IpAddr::V4(address), IpNet::V6(v6)) => {
                v6.prefix_len().checked_sub(96).and_then(|length| Ipv4Net::new(address, length).ok())
            }
            _ => None,
        };
        Ok(Self(unmapped.map_or(net, IpNet::V4)))
    }
}

#[derive(Debug, Clone)]
pub(crate) struct Ports(pub RangeInclusive<u16>);

impl FromStr for Ports {
    type Err = ValueError;

    fn from_str(text: &str) -> Result<Self, ValueError> {
        let (low, high) = text.split_once('-').unwrap_or((text, text));
        match (low.trim().parse(), high.trim().parse()) {
            (Ok(low), Ok(high)) if low <= high => Ok(Self(low..=high)),
            _ => Err(ValueError::malformed(text, "a port from 0 to 65535, or a range such as 8000-8999")),
        }
    }
}

#[derive(Debug, Clone)]
pub(crate) struct DomainPattern(pub Vec<Wildcard>);

impl FromStr for DomainPattern {
    type Err = ValueError;

    fn from_str(text: &str) -> Result<Self, ValueError> {
        let name = text.trim().trim_end_matches('.').to_ascii_lowercase();
        if name.is_empty() || name.contains(['/', ' ']) {
            return Err(ValueError::malformed(text, "a host name; leave out the scheme and the path"));
        }
        Wildcard::parse_all(&name).map(Self)
    }
}

/// A package ecosystem, standing for the hosts that its client uses.
#[derive(Debug, Clone, Copy)]
pub struct Registry(pub &'static str);

keywords!(Registry, "registry", super::ECOSYSTEMS.map(|name| (name, name)), Self);

/// The address that a packet really goes to.
pub fn destination(address: IpAddr) -> IpAddr {
    match address.to_canonical() {
        IpAddr::V4(Ipv4Addr::UNSPECIFIED) => Ipv4Addr::LOCALHOST.into(),
        IpAddr::V6(Ipv6Addr::UNSPECIFIED) => Ipv6Addr::LOCALHOST.into(),
        other => other,
    }
}

/// Loopback, link-local or private: somewhere that a stranger's DNS record should not lead.
pub fn is_internal(address: IpAddr) -> bool {
    match destination(address) {
        IpAddr::V4(v4) => {
            let this_network_or_shared = matches!(v4.octets(), [0, ..] | [100, 64..=127, ..]);
            v4.is_loopback() || v4.is_private() || v4.is_link_local() || this_network_or_shared
        }
        IpAddr::V6(v6) => match v6.segments() {
            // A NAT64 gateway passes these on to the IPv4 address inside.
            [0x64, 0xff9b, 0, 0, 0, 0, ..] => is_internal(Ipv4Addr::from_bits(v6.to_bits() as u32).into()),
            _ => v6.is_loopback() || v6.is_unique_local() || v6.is_unicast_link_local(),
        },
    }
}

/// A host name in lower case and without its trailing dot, or `None` if `text` is not one.
pub fn normalize(text: &str) -> Option<String> {
    let name = text.strip_suffix('.').unwrap_or(text).to_ascii_lowercase();
    let is_label = |label: &str| {
        (1..=63).contains(&label.len())
            && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'_'))
    };
    // Other resolvers read `2130706433` and `0x7f.1` as addresses, which would dodge the address rules.
    let last = name.rsplit('.').next()?;
    let numeric = match last.strip_prefix("0x") {
        Some(digits) => digits.bytes().all(|byte| byte.is_ascii_hexdigit()),
        None => last.bytes().all(|byte| byte.is_ascii_digit()),
    };
    (name.len() <= 253 && !numeric && name.split('.').all(is_label)).then_some(name)
}

/// It is shown as it stands in a URL.
#[derive(Debug, Clone, PartialEq, Eq, derive_more::Display)]
pub enum Host {
    Name(String),
    #[display("{}", if _0.is_ipv6() { format!("[{_0}]") } else { _0.to_string() })]
    Address(IpAddr),
}

impl Host {
    /// Reads a name or an address, with or without brackets.
    pub fn parse(text: &str) -> Option<Self> {
        let bare = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(text);
        bare.parse().ok().map(destination).map(Self::Address).or_else(|| normalize(text).map(Self::Name))
    }
}

/// `host` or `host:port`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Authority {
    pub host: Host,
    pub port: Option<u16>,
}

impl FromStr for Authority {
    type Err = ValueError;

    fn from_str(text: &str) -> Result<Self, ValueError> {
        let text = text.trim();
        let with_port = || {
            let (host, port) = text.rsplit_once(':')?;
            Some(Self { host: Host::parse(host)?, port: Some(port.parse().ok().filter(|&port| port > 0)?) })
        };
        let parsed = Host::parse(text).map(|host| Self { host, port: None }).or_else(with_port);
        parsed
            .ok_or_else(|| ValueError::malformed(text, "a host, or a host and port such as mirror.test:8443"))
    }
}
