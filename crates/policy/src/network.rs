//! Network rules, by address and port. Rules by name load, and match no connection.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::RangeInclusive;
use std::str::FromStr;

use ipnet::{IpNet, Ipv4Net};

use crate::document;
use crate::glob::Wildcard;
use crate::load::Compiler;
use crate::rule::{Decision, Notice, Rule};
use crate::yaml::{LoadError, keyword};

#[derive(Debug, Clone, Copy)]
pub(crate) struct Cidr(IpNet);

impl FromStr for Cidr {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parsed = text.trim().parse().or_else(|_| text.trim().parse::<IpAddr>().map(IpNet::from));
        let net = parsed.map_err(|_| format!("`{text}` is not an address or a range such as 10.0.0.0/8"))?;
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
pub(crate) struct Ports(RangeInclusive<u16>);

impl FromStr for Ports {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (low, high) = text.split_once('-').unwrap_or((text, text));
        match (low.trim().parse(), high.trim().parse()) {
            (Ok(low), Ok(high)) if low <= high => Ok(Self(low..=high)),
            _ => Err(format!("`{text}` is not a port from 0 to 65535, or a range such as 8000-8999")),
        }
    }
}

#[derive(Debug, Clone)]
pub(crate) struct DomainPattern(Vec<Wildcard>);

impl FromStr for DomainPattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let name = text.trim().trim_end_matches('.').to_ascii_lowercase();
        if name.is_empty() || name.contains(['/', ' ']) {
            return Err(format!("`{text}` is not a host name; leave out the scheme and the path"));
        }
        Wildcard::parse_all(&name).map(Self)
    }
}

/// A package ecosystem, standing for the hosts that its client uses.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Registry;

impl FromStr for Registry {
    type Err = String;

    fn from_str(word: &str) -> Result<Self, String> {
        keyword(
            "registry",
            word,
            &["npm", "pypi", "cargo", "go", "maven", "rubygems", "apt"].map(|name| (name, Self)),
        )
    }
}

#[derive(Debug)]
struct NetworkRule {
    rule: Rule,
    /// It selects by a name, which a bare address does not have.
    by_name: bool,
    cidrs: Option<Vec<Cidr>>,
    ports: Option<Vec<Ports>>,
}

#[derive(Debug)]
pub struct NetworkRules {
    rules: Vec<NetworkRule>,
    pub default: Rule,
}

/// The address that a packet really goes to.
pub fn destination(address: IpAddr) -> IpAddr {
    match address.to_canonical() {
        IpAddr::V4(Ipv4Addr::UNSPECIFIED) => Ipv4Addr::LOCALHOST.into(),
        IpAddr::V6(Ipv6Addr::UNSPECIFIED) => Ipv6Addr::LOCALHOST.into(),
        other => other,
    }
}

impl NetworkRules {
    pub fn decide(&self, peer: SocketAddr) -> &Rule {
        let address = destination(peer.ip());
        let matches = |rule: &&NetworkRule| {
            !rule.by_name
                && rule.cidrs.as_ref().is_none_or(|cidrs| cidrs.iter().any(|cidr| cidr.0.contains(&address)))
                && rule
                    .ports
                    .as_ref()
                    .is_none_or(|ports| ports.iter().any(|range| range.0.contains(&peer.port())))
        };
        self.rules.iter().find(matches).map_or(&self.default, |found| &found.rule)
    }

    pub(crate) fn compile(compiler: &mut Compiler<'_>) -> Result<Self, LoadError> {
        let rules =
            compiler.section(("network_rules", &[]), |document| &document.network_rules, compile_rule)?;
        let decision = compiler.default(|defaults| defaults.network).unwrap_or(Decision::Deny);
        Ok(Self { rules, default: Rule::fallback("network", decision, compiler.file) })
    }
}

fn compile_rule(
    compiler: &mut Compiler<'_>,
    written: &document::NetworkRule,
    rule: Rule,
) -> Result<NetworkRule, String> {
    let domains = compiler.selector(&rule, "domains", &written.domains);
    let registries = compiler.selector(&rule, "registries", &written.registries);
    let every_name = domains.iter().flatten().flat_map(|domain| &domain.0).any(Wildcard::matches_everything);
    let by_name = !every_name && (domains.is_some() || registries.is_some());
    if by_name {
        let effect = if rule.refuses() { "refuses" } else { "grants" };
        let notice =
            Notice::about(&rule, format!("this build judges addresses, not names, so it {effect} nothing"));
        compiler.notices.push(Notice { degrades: rule.refuses(), ..notice });
    }
    Ok(NetworkRule {
        by_name,
        cidrs: compiler.selector(&rule, "cidrs", &written.cidrs),
        ports: compiler.selector(&rule, "ports", &written.ports),
        rule,
    })
}
