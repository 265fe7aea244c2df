//! `network_rules`.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use agentsh_base::text::lossy;
use agentsh_policy::glob::{GlobToken, expand_braces};
use agentsh_policy::network::{Host, Query, RegistryHosts, Request, Traffic, destination, normalize};
use agentsh_policy::question::STAND_INS;
use agentsh_policy::{Policy, Rule};
use ipnet::IpNet;

use super::{Section, distinct};
use crate::policy::examples::{self, NameShape, Path, overlaps};
use crate::policy::outline::YamlNode;

const STAND_IN_V6: Ipv6Addr = Ipv6Addr::new(0x2001, 0xdb8, 0x77, 0, 0, 0, 0, 0x77);
const LANDMARKS: [&str; 4] = ["127.0.0.1", "10.0.0.1", "169.254.169.254", "::1"];

/// After an ecosystem's name, it stands for that ecosystem's hosts, whichever they are.
const REGISTRY: &str = ".registry.invalid";
const USUAL_PORTS: [u16; 3] = [443, 80, 8443];

pub struct NetSection {
    stand_ins: [IpAddr; 2],
    /// The addresses on either side of each range's ends.
    edges: Vec<IpAddr>,
    ports: Vec<u16>,
    /// Empty if no rule looks at requests.
    requests: Vec<(String, String)>,
}

pub struct HostPattern {
    name: Option<NameShape>,
    range: Option<IpNet>,
}

pub struct SampleHost {
    pub name: Option<String>,
    pub address: IpAddr,
}

#[derive(PartialEq)]
pub struct SampleTraffic {
    pub port: u16,
    /// A method and a path.
    pub request: Option<(String, String)>,
}

struct AnyRegistry;

impl RegistryHosts for AnyRegistry {
    fn ports(&self, ecosystem: &'static str, host: &str) -> Vec<u16> {
        if host.strip_suffix(REGISTRY) == Some(ecosystem) { USUAL_PORTS.into() } else { Vec::new() }
    }
}

fn range(text: &str) -> Option<IpNet> {
    text.trim().parse().ok().or_else(|| text.trim().parse::<IpAddr>().ok().map(IpNet::from))
}

fn offset(address: IpAddr, by: i8) -> IpAddr {
    match address {
        IpAddr::V4(v4) => Ipv4Addr::from_bits(v4.to_bits().wrapping_add_signed(by.into())).into(),
        IpAddr::V6(v6) => Ipv6Addr::from_bits(v6.to_bits().wrapping_add_signed(by.into())).into(),
    }
}

pub fn request_paths(text: &str) -> Vec<Path> {
    let step = |name: &str| if name == "**" { None } else { examples::names(name).pop() };
    let steps = |path: &String| match path.as_str() {
        "*" => vec![None],
        _ => path.split('/').filter(|name| !name.is_empty()).map(step).collect(),
    };
    expand_braces(text).unwrap_or_default().iter().map(steps).collect()
}

/// Those that these rules name, and one that they do not.
pub fn methods(rules: &[&YamlNode]) -> Vec<String> {
    let listed =
        rules.iter().flat_map(|rule| rule.words("methods")).map(|(_, word)| word.to_ascii_uppercase());
    distinct(
        ["GET".to_owned()].into_iter().chain(listed.filter(|word| word != "*")).chain(["PURGE".to_owned()]),
    )
}

impl NetSection {
    pub fn new(rules: &[&YamlNode]) -> Self {
        let words = |key| rules.iter().flat_map(move |rule| rule.words(key)).map(|(_, text)| text);
        let ranges: Vec<IpNet> = words("cidrs").filter_map(range).collect();
        let is_unnamed = |address: &Ipv4Addr| {
            !ranges.iter().any(|it| it.prefix_len() >= 8 && it.contains(&IpAddr::V4(*address)))
        };
        let ends =
            words("ports").flat_map(|text| text.split('-')).filter_map(|end| end.trim().parse::<u16>().ok());
        let around = ends.flat_map(|port| [port, port.saturating_sub(1), port.saturating_add(1)]);

        let mut paths: Vec<Path> = distinct(words("paths").flat_map(request_paths));
        let both = paths.iter().flat_map(|one| paths.iter().flat_map(|other| overlaps(one, other)));
        paths = distinct(paths.iter().cloned().chain(both.take(1024)).chain([vec![None]]));
        let paths = distinct(paths.iter().flat_map(|path| examples::of_path(path)));
        let inspects = words("methods").chain(words("paths")).next().is_some();
        let methods = if inspects { methods(rules) } else { Vec::new() };
        Self {
            stand_ins: [
                STAND_INS.into_iter().find(is_unnamed).unwrap_or(STAND_INS[0]).into(),
                STAND_IN_V6.into(),
            ],
            edges: distinct(
                ranges.iter().flat_map(|it| [offset(it.network(), -1), offset(it.broadcast(), 1)]),
            ),
            ports: distinct(USUAL_PORTS.into_iter().chain(around).filter(|&port| port > 0)),
            requests: methods
                .iter()
                .flat_map(|method| paths.iter().map(|path| (method.clone(), lossy(path))))
                .collect(),
        }
    }

    fn addresses(&self, range: Option<IpNet>) -> Vec<IpAddr> {
        let own = range.into_iter().flat_map(|it| [offset(it.network(), 1), it.network(), it.broadcast()]);
        let known = self.stand_ins.into_iter().chain(LANDMARKS.iter().filter_map(|text| text.parse().ok()));
        let all = known.chain(own).chain(self.edges.iter().copied());
        all.filter(|&address| destination(address) == address && range.is_none_or(|it| it.contains(&address)))
            .collect()
    }

    /// A name gets an address in the range only if one rule ties the two together.
    fn destinations(
        &self,
        name: Option<&NameShape>,
        range: Option<IpNet>,
        are_tied: bool,
    ) -> Vec<SampleHost> {
        let bare = || self.addresses(range).into_iter().map(|address| SampleHost { name: None, address });
        let public = self.stand_ins.into_iter().filter(|address| range.is_none_or(|it| it.contains(address)));
        let addresses = if are_tied { self.addresses(range) } else { public.collect() };
        let names = match name {
            Some(name) => examples::of_name(name).iter().filter_map(|name| normalize(&lossy(name))).collect(),
            None => vec!["example.com".to_owned(), "some.long-name".to_owned()],
        };
        let named = names.iter().flat_map(|name| {
            addresses.iter().map(|&address| SampleHost { name: Some(name.clone()), address })
        });
        if name.is_some() {
            named.collect()
        } else if range.is_some() {
            bare().collect()
        } else {
            named.chain(bare()).collect()
        }
    }

    fn ask<T>(to: &SampleHost, passage: &SampleTraffic, ask: impl FnOnce(&Query<'_>, Traffic<'_>) -> T) -> T {
        let query =
            Query { name: to.name.as_deref(), address: Some(to.address), port: passage.port, vouched: false };
        match &passage.request {
            Some((method, path)) => {
                ask(&query, Traffic::Request(&Request { methods: vec![method], path, service: None }))
            }
            None => ask(&query, Traffic::Unread),
        }
    }
}

impl HostPattern {
    fn ties(&self) -> bool {
        self.name.is_some() && self.range.is_some()
    }
}

impl Section for NetSection {
    type Shape = HostPattern;
    type Subject = SampleHost;
    type Manner = SampleTraffic;

    fn title(&self) -> &'static str {
        "network_rules"
    }

    fn entries<'n>(&self, rule: &'n YamlNode) -> Vec<(&'n YamlNode, Vec<HostPattern>)> {
        let ranges: Vec<(&YamlNode, Option<IpNet>)> =
            rule.words("cidrs").map(|(node, text)| (node, range(text))).collect();
        let ranges = if ranges.is_empty() { vec![(rule, None)] } else { ranges };
        let domains =
            rule.words("domains").map(|(node, text)| (node, text.trim().trim_end_matches('.').to_owned()));
        let registries =
            rule.words("registries").map(|(node, word)| (node, format!("{}{REGISTRY}", word.trim())));
        let shapes = |text: String| match range(&text) {
            // An SDK's policy may list an address among the domains.
            address @ Some(_) => vec![HostPattern { name: None, range: address }],
            None => {
                let names = examples::names(&text.to_ascii_lowercase()).into_iter();
                let names = names
                    .map(|name| Some(name).filter(|name| name.iter().any(|it| *it != GlobToken::AnyRun)));
                names
                    .flat_map(|name| {
                        ranges.iter().map(move |&(_, range)| HostPattern { name: name.clone(), range })
                    })
                    .collect()
            }
        };
        let named: Vec<_> = domains.chain(registries).map(|(node, text)| (node, shapes(text))).collect();
        if named.is_empty() {
            return ranges
                .iter()
                .map(|&(node, range)| (node, vec![HostPattern { name: None, range }]))
                .collect();
        }
        named
    }

    fn manners(&self, _: &YamlNode) -> Vec<SampleTraffic> {
        let requests =
            || self.requests.iter().cloned().map(Some).chain(self.requests.is_empty().then_some(None));
        self.ports
            .iter()
            .flat_map(|&port| requests().map(move |request| SampleTraffic { port, request }))
            .collect()
    }

    fn instances(&self, reach: &HostPattern) -> Vec<SampleHost> {
        self.destinations(reach.name.as_ref(), reach.range, reach.ties())
    }

    fn shared(&self, one: &HostPattern, other: &HostPattern) -> Vec<SampleHost> {
        let range = match (one.range, other.range) {
            (Some(wide), Some(narrow)) | (Some(narrow), Some(wide)) if wide.contains(&narrow) => Some(narrow),
            (Some(_), Some(_)) => return Vec::new(),
            (one, other) => one.or(other),
        };
        let names = match (&one.name, &other.name) {
            (Some(one), Some(other)) => overlaps(one, other).into_iter().map(Some).collect(),
            (one, other) => vec![one.as_ref().or(other.as_ref()).cloned()],
        };
        names
            .iter()
            .flat_map(|name| self.destinations(name.as_ref(), range, one.ties() || other.ties()))
            .collect()
    }

    fn matching<'p>(&self, policy: &'p Policy, to: &SampleHost, passage: &SampleTraffic) -> Vec<&'p Rule> {
        Self::ask(to, passage, |query, traffic| policy.network.matching(query, traffic, &AnyRegistry))
    }

    fn decide<'p>(&self, policy: &'p Policy, to: &SampleHost, passage: &SampleTraffic) -> Option<&'p Rule> {
        let host = to.name.clone().map_or(Host::Address(to.address), Host::Name);
        let is_served = policy.network.services_at(&host, passage.port).next().is_some();
        let rule = Self::ask(to, passage, |query, traffic| {
            policy.network.judge_traffic(query, traffic, &AnyRegistry, &[]).rule
        });
        Some(rule).filter(|rule| rule.refuses() || !is_served)
    }

    fn show(&self, to: &SampleHost, SampleTraffic { port, request }: &SampleTraffic) -> String {
        let host = match &to.name {
            Some(name) => name
                .strip_suffix(REGISTRY)
                .map_or(name.clone(), |ecosystem| format!("({ecosystem} registry)")),
            None => Host::Address(to.address).to_string(),
        };
        let is_usual = to.name.is_none() || to.address == self.stand_ins[0];
        let at = if is_usual { String::new() } else { format!(" (at {})", to.address) };
        match request {
            Some((method, path)) => format!("request {method} https://{host}:{port}{path}{at}"),
            None => format!("connect {host}:{port}{at}"),
        }
    }
}
