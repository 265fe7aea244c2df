//! Network rules: by name, address and port. Names come in as [`normalize`] leaves them.

mod ports;
mod redirects;
mod registries;
mod requests;
mod secrets;
mod selectors;
mod services;
pub(crate) mod written;

use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::sync::Arc;

pub use ports::PortRule;
pub use redirects::{ConnectRedirect, DnsRedirect, RedirectTarget};
pub(crate) use redirects::{Expression, OnFailure, TlsMode, Visibility};
pub use registries::{ECOSYSTEMS, Endpoint, NoRegistries, RegistryHosts, RegistryRecord};
pub use requests::{Request, Traffic, percent_decode};
pub use secrets::{Credential, Injection, Placeholder, SecretSource};
pub use selectors::{Authority, Host, Registry, destination, is_internal, normalize};
pub(crate) use selectors::{Cidr, DomainPattern, Ports};
pub use services::{Service, ServiceUrl};

use self::requests::RequestFilter;
use crate::document::Written;
use crate::glob::{GlobToken, Wildcard};
use crate::load::Compiler;
use crate::rule::{Decision, Rule};
use crate::{LoadError, ValueError};

const EVERY_PORT: RangeInclusive<u16> = 1..=u16::MAX;

/// One connection, as far as it is known.
#[derive(Debug, Clone, Copy)]
pub struct Query<'a> {
    pub name: Option<&'a str>,
    pub address: Option<IpAddr>,
    pub port: u16,
    /// The operator tied this name to this address, in the hosts file or in a redirect.
    pub vouched: bool,
}

#[derive(Debug, Clone, Copy)]
pub struct NetVerdict<'a> {
    pub rule: &'a Rule,
    /// Set when the rule's decision is `redirect`.
    pub redirect_to: Option<&'a Authority>,
    /// The rule singles the name out, rather than covering every name.
    pub by_name: bool,
    /// The verdict holds only for requests that can be read, so TLS has to be opened.
    pub inspect: bool,
    /// Requests are scanned for secrets.
    pub scan: bool,
}

impl<'a> NetVerdict<'a> {
    fn plain(rule: &'a Rule) -> Self {
        Self { rule, redirect_to: None, by_name: false, inspect: false, scan: true }
    }
}

#[derive(Debug)]
struct NetRedirect {
    to: Authority,
    /// Stands in for the rule where nothing can be redirected, as for a datagram.
    refusal: Rule,
}

#[derive(Debug)]
struct NetworkRule {
    rule: Rule,
    /// `None` also for a lone `*`, which covers bare addresses too.
    domains: Option<Vec<Wildcard>>,
    registries: Option<Vec<Registry>>,
    cidrs: Option<Vec<Cidr>>,
    ports: Option<Vec<Ports>>,
    redirect: Option<NetRedirect>,
    /// `Some` for `inspect: true`.
    requests: Option<RequestFilter>,
    scan: bool,
    /// It was not written, but admits the host of an `http_services` entry.
    is_service: bool,
}

impl NetworkRule {
    fn by_name(&self) -> bool {
        self.domains.is_some() || self.registries.is_some()
    }

    fn verdict(&self) -> NetVerdict<'_> {
        let redirect_to = self.redirect.as_ref().map(|redirect| &redirect.to);
        let inspect = self.requests.is_some();
        NetVerdict { rule: &self.rule, redirect_to, by_name: self.by_name(), inspect, scan: self.scan }
    }

    fn without_redirect(&self) -> &Rule {
        self.redirect.as_ref().map_or(&self.rule, |redirect| &redirect.refusal)
    }

    fn covers_traffic(&self, traffic: Traffic<'_>) -> bool {
        self.requests.as_ref().is_none_or(|filter| filter.covers(traffic, self.rule.objects()))
    }

    fn covers_name(&self, name: Option<&str>) -> bool {
        self.domains.as_ref().is_none_or(|domains| {
            name.is_some_and(|name| domains.iter().any(|domain| domain.matches(name.as_bytes())))
        })
    }

    fn covers_port(&self, port: u16) -> bool {
        self.ports.as_ref().is_none_or(|ports| ports.iter().any(|range| range.0.contains(&port)))
    }

    fn covers(&self, address: Option<IpAddr>, port: u16) -> bool {
        self.covers_port(port)
            && self.cidrs.as_ref().is_none_or(|cidrs| {
                address
                    .map(destination)
                    .is_some_and(|address| cidrs.iter().any(|cidr| cidr.0.contains(&address)))
            })
    }

    fn lists_registry(&self, query: &Query<'_>, hosts: &dyn RegistryHosts) -> bool {
        let Some(registries) = &self.registries else { return false };
        let literal = || query.address.map(|address| destination(address).to_string());
        query.name.map(str::to_owned).or_else(literal).is_some_and(|host| {
            registries.iter().any(|registry| hosts.ports(registry.0, &host).contains(&query.port))
        })
    }

    fn matches(&self, query: &Query<'_>, hosts: &dyn RegistryHosts) -> bool {
        self.covers(query.address, query.port)
            && self.covers_name(query.name)
            && (self.registries.is_none() || self.lists_registry(query, hosts))
    }

    /// Offers `found` the ports on which this rule covers `name`, until it returns true.
    fn any_ports(
        &self,
        name: &str,
        hosts: &dyn RegistryHosts,
        mut found: impl FnMut(RangeInclusive<u16>) -> bool,
    ) -> bool {
        match (&self.registries, &self.ports) {
            (Some(registries), _) => registries
                .iter()
                .flat_map(|registry| hosts.ports(registry.0, name))
                .any(|port| self.covers_port(port) && found(port..=port)),
            (None, Some(ports)) => ports.iter().any(|range| found(range.0.clone())),
            (None, None) => found(EVERY_PORT),
        }
    }
}

/// Whether some port of `range` lies outside all of `closed`.
fn has_open_port(range: &RangeInclusive<u16>, closed: &[RangeInclusive<u16>]) -> bool {
    // The lowest open port is the range's first, or comes straight after a closed range.
    let mut candidates = closed.iter().filter_map(|it| it.end().checked_add(1)).chain([*range.start()]);
    candidates.any(|port| range.contains(&port) && !closed.iter().any(|it| it.contains(&port)))
}

#[derive(Debug)]
pub struct NetworkRules {
    rules: Vec<NetworkRule>,
    dns_redirects: Vec<DnsRedirect>,
    connect_redirects: Vec<ConnectRedirect>,
    services: Vec<Arc<Service>>,
    pub(crate) internal: Rule,
    /// Refuses what a rule wants to inspect and is not HTTP.
    pub opaque: Rule,
    pub default: Rule,
}

impl NetworkRules {
    /// The verdict on a bare address, for a caller that can neither redirect nor inspect: both refuse.
    pub fn decide(&self, peer: SocketAddr) -> &Rule {
        self.by_address(peer).map_or(&self.default, |found| {
            if found.requests.is_some() { &self.opaque } else { found.without_redirect() }
        })
    }

    /// The verdict on a connection. Without an address, rules with `cidrs` do not match.
    pub fn judge(&self, query: &Query<'_>, hosts: &dyn RegistryHosts) -> NetVerdict<'_> {
        self.judge_traffic(query, Traffic::Unread, hosts, &[])
    }

    /// The verdict on what a connection carries, once a person has lifted each of `granted`.
    pub fn judge_traffic<'a>(
        &'a self,
        query: &Query<'_>,
        traffic: Traffic<'_>,
        hosts: &dyn RegistryHosts,
        granted: &'a [Rule],
    ) -> NetVerdict<'a> {
        let verdict = self.first_match(query, traffic, hosts);
        let verdict = NetVerdict { rule: verdict.rule.given(granted), ..verdict };
        if verdict.inspect && matches!(traffic, Traffic::Opaque) && !verdict.rule.refuses() {
            return NetVerdict { inspect: true, ..NetVerdict::plain(&self.opaque) };
        }
        let is_named = verdict.by_name || (verdict.rule.is_granted() && query.name.is_some());
        let unchecked = verdict.rule.permits() && is_named;
        // A rule with `cidrs` of its own allows the address as well as the name.
        let names_address =
            || self.rules.iter().any(|it| it.rule.rank == verdict.rule.rank && it.cidrs.is_some());
        let refusal = (unchecked && !names_address()).then(|| self.internal_refusal(query, hosts));
        match refusal.flatten() {
            Some(rule) if rule.refuses() => NetVerdict::plain(rule),
            waived => NetVerdict { rule: waived.unwrap_or(verdict.rule), ..verdict },
        }
    }

    /// Every rule that covers this traffic, whether or not an earlier one wins.
    pub fn matching(&self, query: &Query<'_>, traffic: Traffic<'_>, hosts: &dyn RegistryHosts) -> Vec<&Rule> {
        let covering = self.rules.iter().filter(|it| it.matches(query, hosts) && it.covers_traffic(traffic));
        covering.map(|it| &it.rule).collect()
    }

    /// The verdict on where a redirect leads. The rule that admitted the original covers it too,
    /// unless an earlier one refuses it.
    pub fn judge_redirected<'a>(
        &'a self,
        admitted_by: &'a Rule,
        query: &Query<'_>,
        hosts: &dyn RegistryHosts,
    ) -> &'a Rule {
        let rule = admitted_by.unless_preceded_by(self.first_match(query, Traffic::Unread, hosts).rule);
        // Requests are judged under the original's name, where an earlier rule about the target's
        // would not see them.
        let mut earlier = self.rules.iter().take_while(|it| it.rule.rank < admitted_by.rank);
        if !rule.refuses() && earlier.any(|it| it.requests.is_some() && it.matches(query, hosts)) {
            return &self.opaque;
        }
        if rule.refuses() { rule } else { self.internal_refusal(query, hosts).unwrap_or(rule) }
    }

    /// Whether `name` may be looked up: the first rule that allows some port of it, else a refusal.
    ///
    /// A rule with only `cidrs` admits no name. It would admit all of them, since any name might
    /// resolve into its range, and a look-up alone carries data out.
    pub fn judge_lookup(&self, name: &str, hosts: &dyn RegistryHosts) -> NetVerdict<'_> {
        let mut closed = Vec::new();
        for rule in self.rules.iter().filter(|rule| rule.covers_name(Some(name))) {
            let refuses = rule.rule.objects();
            if !rule.covers_traffic(Traffic::Unread) || rule.cidrs.is_some() && (refuses || !rule.by_name()) {
                continue;
            }
            let settled = rule.any_ports(name, hosts, |ports| {
                if refuses {
                    closed.push(ports);
                    !has_open_port(&EVERY_PORT, &closed)
                } else {
                    has_open_port(&ports, &closed)
                }
            });
            if settled {
                return rule.verdict();
            }
        }
        NetVerdict::plain(&self.default)
    }

    /// Whether a connection to `name` might be put to a person.
    pub fn may_ask_about(&self, name: &str, hosts: &dyn RegistryHosts) -> bool {
        let mut asking = self.rules.iter().filter(|it| it.rule.asks() && it.covers_name(Some(name)));
        self.default.asks() || asking.any(|it| it.cidrs.is_none() && it.any_ports(name, hosts, |_| true))
    }

    /// Whether a connection to `peer` could fare differently from [`Self::decide`] once its name is known.
    pub fn depends_on_name(&self, peer: SocketAddr) -> bool {
        let bare = self.decide(peer);
        let rank = self.by_address(peer).map_or(usize::MAX, |found| found.rule.rank);
        let earlier = self.rules.iter().take_while(|rule| rule.rule.rank < rank);
        let mut named = earlier.filter(|rule| rule.by_name() && rule.covers(Some(peer.ip()), peer.port()));
        named.any(|rule| {
            rule.rule.decision != bare.decision || rule.rule.waived.is_some() || rule.requests.is_some()
        }) || (bare.permits() && !self.connect_redirects.is_empty())
            || self.services.iter().any(|service| service.upstream.port == peer.port())
    }

    pub fn services(&self) -> &[Arc<Service>] {
        &self.services
    }

    /// The services that live at this host and port.
    pub fn services_at(&self, host: &Host, port: u16) -> impl Iterator<Item = &Arc<Service>> + Clone {
        self.services.iter().filter(move |service| service.lives_at(host, port))
    }

    /// The service that has a say on `traffic` to this host and port, and its verdict.
    pub fn judge_service(
        &self,
        host: &Host,
        port: u16,
        traffic: Traffic<'_>,
    ) -> Option<(&Arc<Service>, &Rule)> {
        let mut here = self.services_at(host, port);
        let service = here.clone().find(|service| service.takes(traffic)).or_else(|| here.next())?;
        Some((service, service.judge(traffic).unwrap_or(&self.opaque)))
    }

    /// Whether the session's clients have to trust a certificate authority of ours.
    pub fn opens_tls(&self) -> bool {
        self.rules.iter().any(|rule| rule.requests.is_some() && !rule.is_service)
            || self.services.iter().any(|service| service.allow_direct && service.upstream.secure)
            || self.connect_redirects.iter().any(|redirect| redirect.sni.is_some())
    }

    /// The ecosystems that `registries:` selectors name.
    pub fn ecosystems(&self) -> Vec<&'static str> {
        let named =
            self.rules.iter().flat_map(|rule| rule.registries.iter().flatten()).map(|registry| registry.0);
        named.collect::<std::collections::BTreeSet<_>>().into_iter().collect()
    }

    /// What the rules allow, in words for a message: the registries, then names, then addresses.
    pub fn destinations(&self) -> Vec<String> {
        let allowing = || self.rules.iter().enumerate().filter(|(_, it)| it.rule.permits());
        let spelt = |name: &Wildcard| -> String {
            let letter =
                |token: &GlobToken| if let GlobToken::Byte(byte) = token { char::from(*byte) } else { '*' };
            name.tokens().iter().map(letter).collect()
        };
        let mut all = Vec::new();
        all.extend(
            allowing().any(|(_, it)| it.registries.is_some()).then(|| "the package registries".to_owned()),
        );
        for (index, rule) in allowing() {
            let refused =
                || self.rules[..index].iter().filter(|it| it.rule.refuses() && it.requests.is_none());
            let is_open = |name: &&Wildcard| {
                !refused()
                    .flat_map(|it| it.domains.iter().flatten())
                    .any(|other| other.matches(&name.example()))
            };
            all.extend(rule.domains.iter().flatten().filter(is_open).map(spelt));
        }
        all.extend(allowing().flat_map(|(_, it)| it.cidrs.iter().flatten()).map(|range| range.0.to_string()));
        all
    }

    pub fn dns_redirect(&self, name: &str) -> Option<&DnsRedirect> {
        self.dns_redirects_of(name).next()
    }

    /// Every redirect that covers `name`, in order.
    pub fn dns_redirects_of(&self, name: &str) -> impl Iterator<Item = &DnsRedirect> {
        self.dns_redirects.iter().filter(move |redirect| redirect.pattern.is_match(name))
    }

    pub fn connect_redirects(&self) -> &[ConnectRedirect] {
        &self.connect_redirects
    }

    pub fn connect_redirect(&self, host: &Host, port: u16) -> Option<&ConnectRedirect> {
        self.connect_redirects_of(host, port).next()
    }

    /// Every redirect that covers this destination, in order.
    pub fn connect_redirects_of(&self, host: &Host, port: u16) -> impl Iterator<Item = &ConnectRedirect> {
        self.connect_redirects.iter().filter(move |it| it.pattern.is_match(&format!("{host}:{port}")))
    }

    pub(crate) fn rules_mut(&mut self) -> impl Iterator<Item = &mut Rule> {
        self.rules.iter_mut().map(|it| &mut it.rule).chain([&mut self.default])
    }

    /// Puts the first rule that `floor` has from `file` ahead of every rule that is waived.
    pub(crate) fn stand_on(&mut self, floor: Self, file: &str) {
        let first = self.rules.iter().position(|it| it.rule.waived.is_some());
        let at = first.or(self.default.waived.map(|_| self.rules.len()));
        if let Some((at, rule)) = at.zip(floor.rules.into_iter().find(|it| it.rule.origin.file == file)) {
            self.rules.insert(at, rule);
            rank(&mut self.rules);
        }
    }

    fn by_address(&self, peer: SocketAddr) -> Option<&NetworkRule> {
        self.rules.iter().find(|rule| !rule.by_name() && rule.covers(Some(peer.ip()), peer.port()))
    }

    fn first_match(
        &self,
        query: &Query<'_>,
        traffic: Traffic<'_>,
        hosts: &dyn RegistryHosts,
    ) -> NetVerdict<'_> {
        // A rule that is passed over for its methods or paths still needs to see each request.
        let mut inspect = false;
        let found = self.rules.iter().filter(|rule| rule.matches(query, hosts)).find(|rule| {
            inspect |= rule.requests.is_some();
            rule.covers_traffic(traffic)
        });
        let verdict = found.map_or(NetVerdict::plain(&self.default), NetworkRule::verdict);
        NetVerdict { inspect, ..verdict }
    }

    /// Whoever runs a name's DNS chooses its address, so the name alone opens nothing internal.
    fn internal_refusal(&self, query: &Query<'_>, hosts: &dyn RegistryHosts) -> Option<&Rule> {
        let address = query.address.filter(|&address| is_internal(address) && !query.vouched)?;
        let found = self.rules.iter().find(|rule| {
            !rule.by_name() && rule.covers(Some(address), query.port) && rule.covers_traffic(Traffic::Unread)
        });
        let bare = found.map_or(&self.default, NetworkRule::without_redirect);
        if (bare.permits() && !bare.objects())
            || self.rules.iter().any(|rule| rule.lists_registry(query, hosts))
        {
            return None;
        }
        Some(if bare.is_default() { &self.internal } else { bare })
    }

    pub(crate) fn compile(compiler: &mut Compiler<'_>) -> Result<Self, LoadError> {
        let section = ("network_rules", [Decision::Redirect].as_slice());
        let rules = compiler.section(section, |document| &document.network_rules, compile_rule)?;
        let decision = compiler.default(|defaults| defaults.network).unwrap_or(Decision::Deny);
        let services = services::compile(compiler)?;
        let compiled = Self {
            rules: with_services(compiler, rules, &services),
            services: services.into_iter().flatten().collect(),
            opaque: Rule::built_in(
                "cannot-inspect",
                Decision::Deny,
                "The policy inspects requests to this destination, so only HTTP/1 and HTTPS can go there.",
            ),
            dns_redirects: redirects::compile_dns(compiler),
            connect_redirects: redirects::compile_connect(compiler)?,
            internal: Rule::built_in(
                "deny-internal-address",
                Decision::Deny,
                "The name resolves to a loopback, link-local or private address. Allow it with a `cidrs` rule.",
            ),
            default: Rule::fallback("network", decision, compiler.file),
        };
        compiled.services.iter().try_for_each(|service| service.check_against(&compiled))?;
        Ok(compiled)
    }
}

/// Puts a rule that admits each layer's services ahead of that layer's own rules. The operator's
/// refusals then still come first, and a closing `deny` does not.
fn with_services(
    compiler: &Compiler<'_>,
    written: Vec<NetworkRule>,
    services: &[Vec<Arc<Service>>],
) -> Vec<NetworkRule> {
    let (mut written, mut rules) = (written.into_iter(), Vec::new());
    for (layer, services) in compiler.layers.iter().zip(services) {
        for service in services {
            rules.extend(service.hosts().map(|host| {
                let (domains, cidrs) = match host {
                    Host::Name(name) => (Some(Wildcard::parse_all(name).unwrap_or_default()), None),
                    Host::Address(address) => (None, Some(vec![Cidr((*address).into())])),
                };
                NetworkRule {
                    rule: service.admission.clone(),
                    domains,
                    registries: None,
                    cidrs,
                    ports: Some(vec![Ports(service.upstream.port..=service.upstream.port)]),
                    redirect: None,
                    requests: Some(RequestFilter::default()),
                    scan: true,
                    is_service: true,
                }
            }));
        }
        let enabled = layer.document.network_rules.0.iter().filter(|rule| rule.header().enabled);
        rules.extend(written.by_ref().take(enabled.count()));
    }
    rank(&mut rules);
    rules
}

fn rank(rules: &mut [NetworkRule]) {
    for (rule, rank) in rules.iter_mut().zip(1..) {
        rule.rule.rank = rank;
        rule.redirect.iter_mut().for_each(|redirect| redirect.refusal.rank = rank);
    }
}

fn compile_rule(
    compiler: &mut Compiler<'_>,
    written: &written::NetworkRule,
    rule: Rule,
) -> Result<NetworkRule, ValueError> {
    let redirect = match (rule.decision, &written.redirect_to) {
        (Decision::Redirect, Some(to)) => {
            Some(NetRedirect { to: to.0.clone(), refusal: Rule { decision: Decision::Deny, ..rule.clone() } })
        }
        (Decision::Redirect, None) => return Err("`redirect` needs `redirect_to: host[:port]`".into()),
        (_, Some(_)) => return Err("`redirect_to` needs `decision: redirect`".into()),
        (_, None) => None,
    };
    let domains = compiler
        .selector(&rule, "domains", &written.domains)
        .map(|patterns| patterns.into_iter().flat_map(|pattern| pattern.0).collect::<Vec<_>>());
    let inspect = written.inspect.0.0;
    if !inspect && (written.methods.is_some() || written.paths.is_some()) {
        return Err("`methods` and `paths` need `inspect: true`, or they would not hold for HTTPS".into());
    }
    let grant = written.granted_to.map(|grantee| grantee.0.0);
    if grant.is_some_and(|name| name != crate::agents::GRANT) {
        return Err("a network rule can be `granted_to` the `agent` only".into());
    }
    let ports = compiler.selector(&rule, "ports", &written.ports);
    Ok(NetworkRule {
        requests: inspect.then(|| RequestFilter::compile(compiler, &rule, &written.methods, &written.paths)),
        scan: written.scan.is_none_or(|flag| flag.0.0),
        is_service: false,
        domains: domains.filter(|domains| !domains.iter().any(Wildcard::matches_everything)),
        registries: compiler.selector(&rule, "registries", &written.registries),
        cidrs: compiler.selector(&rule, "cidrs", &written.cidrs),
        // The agent has a policy of its own. In everybody else's, its rules match nothing.
        ports: if grant.is_none() || grant == compiler.context.host.grant() {
            ports
        } else {
            Some(Vec::new())
        },
        redirect,
        rule,
    })
}
