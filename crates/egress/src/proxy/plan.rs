//! Judges a destination, and lists the ways to it that the policy allows. Only those are dialled.

use std::io;
use std::net::{IpAddr, SocketAddr};

use agentsh_policy::network::{Authority, Host, NetworkRules, Query};
use agentsh_policy::{Decision, Rule};
use tokio::time::timeout;

use super::dial::Hop;
use crate::dns::OPTIONAL_LOOKUP_TIME;
use crate::listeners::Caller;
use crate::session::Session;
use crate::witness::{Decided, Kind};

/// What a client reaches for.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Target {
    /// The name that it claims, or the address if it claims none.
    pub host: Host,
    pub port: u16,
    /// The address that it dialled.
    pub dialled: Option<IpAddr>,
}

impl Target {
    /// The same destination, under the name that a ClientHello or a request gives.
    pub fn claiming(&self, name: Option<String>) -> Self {
        Self { host: name.map_or_else(|| self.host.clone(), Host::Name), ..self.clone() }
    }

    fn name(&self) -> Option<&str> {
        if let Host::Name(name) = &self.host { Some(name) } else { None }
    }

    fn query(&self, address: Option<IpAddr>, vouched: bool) -> Query<'_> {
        Query { name: self.name(), address, port: self.port, vouched }
    }
}

/// What is to be sent, which settles how a company proxy is used.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Cargo {
    Request,
    /// A request that may turn into a stream.
    Upgrade,
    Tunnel,
    /// Company proxies seldom carry protocols such as SSH, so these go directly if they can.
    Other,
}

pub enum Failure {
    Refused(Box<Rule>),
    Unreachable(io::Error),
}

pub struct Way {
    pub hop: Hop,
    pub address: Option<IpAddr>,
    port: u16,
    rule: Rule,
    redirect: Option<Rule>,
}

impl Way {
    pub fn is_redirected(&self) -> bool {
        self.redirect.is_some()
    }
}

/// A verdict that has not been reported yet.
pub struct Plan {
    target: Target,
    kind: Kind,
    /// Best first.
    pub ways: Vec<Way>,
    /// Why there is no way, if there is none. If it does not refuse, the name has no address.
    rule: Rule,
    address: Option<IpAddr>,
}

impl Plan {
    pub async fn make(session: &Session, target: &Target, cargo: Cargo) -> Self {
        let policy = (session.rules)();
        let planner = Planner { session, network: &policy.network, cargo };
        let Host::Address(address) = target.host else { return planner.plan(target).await };
        // With no name claimed, the session's own look-ups say which was meant.
        let mut refused = None;
        for name in session.names_of(address) {
            let plan = planner.plan(&Target { dialled: Some(address), ..target.claiming(Some(name)) }).await;
            if !plan.rule.refuses() {
                return plan;
            }
            refused.get_or_insert(plan);
        }
        let bare = planner.plan(target).await;
        // What the default would let through stays refused when all its names are.
        refused.filter(|_| bare.rule.refuses() || bare.rule.is_default()).unwrap_or(bare)
    }

    /// Reports that the client goes by `way`, or tried to.
    pub fn record(&self, caller: &Caller, way: &Way) {
        let (name, port) = (self.target.name(), Some(self.target.port));
        let address = if way.is_redirected() { self.target.dialled } else { way.address };
        caller.witness.record(Decided { kind: self.kind, name, address, port, rule: &way.rule });
        if let Some(rule) = &way.redirect {
            let (address, port) = (way.address, Some(way.port));
            caller.witness.record(Decided { kind: Kind::ConnectRedirect, name, address, port, rule });
        }
    }

    /// Reports that there is no way.
    pub fn fail(&self, caller: &Caller) -> Failure {
        let (name, port) = (self.target.name(), Some(self.target.port));
        caller.witness.record(Decided {
            kind: self.kind,
            name,
            address: self.address,
            port,
            rule: &self.rule,
        });
        if self.rule.refuses() {
            return Failure::Refused(Box::new(self.rule.clone()));
        }
        Failure::Unreachable(io::Error::new(io::ErrorKind::NotFound, "the name does not resolve"))
    }
}

struct Planner<'a> {
    session: &'a Session,
    network: &'a NetworkRules,
    cargo: Cargo,
}

/// Where a name leads, and whether the operator said so.
struct Addresses {
    list: Vec<IpAddr>,
    vouched: bool,
}

impl Planner<'_> {
    async fn plan(&self, target: &Target) -> Plan {
        let listed = match target.name() {
            Some(name) => self.session.listed(name).await,
            None => None,
        };
        let mut plan = match &listed {
            Some(rule) if rule.refuses() => self.empty(target, rule, target.dialled),
            _ => self.by_rules(target).await,
        };
        if let Some(listed) = listed {
            plan.ways.iter_mut().for_each(|way| way.rule = way.rule.and(&listed).clone());
        }
        plan
    }

    fn empty(&self, target: &Target, rule: &Rule, address: Option<IpAddr>) -> Plan {
        let is_request = matches!(self.cargo, Cargo::Request | Cargo::Upgrade);
        let kind = if is_request { Kind::HttpRequest } else { Kind::Connect };
        Plan { target: target.clone(), kind, ways: Vec::new(), rule: rule.clone(), address }
    }

    async fn by_rules(&self, target: &Target) -> Plan {
        let (session, network) = (self.session, self.network);
        let Addresses { list, vouched } = self.addresses(target).await;
        let mut verdicts = Vec::new();
        for address in or_unresolved(list) {
            verdicts.push((
                address,
                session.ask(|hosts| network.judge(&target.query(address, vouched), hosts)).await,
            ));
        }
        let &(address, verdict) = verdicts.iter().find(|(_, it)| !it.rule.refuses()).unwrap_or(&verdicts[0]);
        let mut plan = self.empty(target, verdict.rule, address.or(target.dialled));
        if verdict.rule.refuses() {
            return plan;
        }
        let redirect = match verdict.redirect_to {
            Some(to) => Some((to, verdict.rule, false)),
            None => network
                .connect_redirect(&target.host, target.port)
                .map(|it| (&it.to, &it.rule, it.retry_original)),
        };
        if let Some((to, rule, retry_original)) = redirect {
            self.add_redirected(&mut plan, verdict.rule, to).await;
            plan.ways.iter_mut().for_each(|way| way.redirect = Some(rule.clone()));
            if !retry_original {
                return plan;
            }
        }
        for (address, verdict) in verdicts.into_iter().filter(|(_, it)| it.rule.permits()) {
            self.add(&mut plan, target, address, verdict.rule);
        }
        plan
    }

    async fn add_redirected(&self, plan: &mut Plan, admitted_by: &Rule, to: &Authority) {
        let target =
            Target { host: to.host.clone(), port: to.port.unwrap_or(plan.target.port), dialled: None };
        let Addresses { list, vouched } = match self.fixed(&target) {
            Some(fixed) => Addresses { vouched: true, ..fixed },
            None => self.lookup(&target).await,
        };
        for address in or_unresolved(list) {
            let query = target.query(address, vouched);
            let rule =
                self.session.ask(|hosts| self.network.judge_redirected(admitted_by, &query, hosts)).await;
            self.add(plan, &target, address, rule);
        }
    }

    fn add(&self, plan: &mut Plan, target: &Target, address: Option<IpAddr>, rule: &Rule) {
        let (egress, port) = (&self.session.egress, target.port);
        let peer = address.map(|address| SocketAddr::new(address, port));
        let own = peer
            .filter(|&peer| egress.is_own_listener(peer))
            .map(|_| Rule::built_in("protect-agentsh", Decision::Deny, "This port belongs to agentsh."));
        let rule = own.as_ref().unwrap_or(rule);
        if rule.refuses() {
            (plan.rule, plan.address) = (rule.clone(), address);
            return;
        }
        let direct = address.is_some_and(|it| {
            self.cargo == Cargo::Other || egress.upstream.exempts(&Host::Address(it), port)
        });
        let proxy =
            egress.upstream.proxy_for(&target.host, port, self.cargo == Cargo::Request).filter(|_| !direct);
        let authority = || format!("{}:{port}", target.host);
        let hop = match (proxy.cloned(), peer) {
            (Some(proxy), _) if self.cargo == Cargo::Request => Hop::Forward(proxy, authority()),
            (Some(proxy), _) => Hop::Tunnel(proxy, authority()),
            (None, Some(peer)) => Hop::Direct(peer),
            (None, None) => return,
        };
        if !plan.ways.iter().any(|way| way.hop == hop) {
            plan.ways.push(Way { hop, address, port, rule: rule.clone(), redirect: None });
        }
    }

    /// The addresses to judge. A claimed name never borrows an address that is not its own, unless
    /// that address is open anyway.
    async fn addresses(&self, target: &Target) -> Addresses {
        let name = target.name().unwrap_or_default();
        let dialled = target.dialled.filter(|&it| !self.session.answers.lock().is_placeholder(it));
        let fixed = self.fixed(target);
        if let Some(dialled) = dialled {
            let (known, vouched) = match &fixed {
                Some(fixed) => (fixed.list.clone(), fixed.vouched),
                None => (self.session.answers.lock().addresses(name).to_vec(), false),
            };
            if known.contains(&dialled) {
                // The client's `connect` has succeeded, so it falls to us to try the others.
                let others = known.into_iter().filter(|&other| other != dialled);
                return Addresses { list: [dialled].into_iter().chain(others).collect(), vouched };
            }
            if self.network.decide(SocketAddr::new(dialled, target.port)).permits() {
                return Addresses { list: vec![dialled], vouched: false };
            }
        }
        if let Some(fixed) = fixed {
            return fixed;
        }
        if self.session.ask(|hosts| self.network.judge_lookup(name, hosts)).await.rule.refuses() {
            return Addresses { list: Vec::new(), vouched: false };
        }
        self.lookup(target).await
    }

    /// The addresses that take no look-up.
    fn fixed(&self, target: &Target) -> Option<Addresses> {
        let list = match &target.host {
            Host::Address(address) => return Some(Addresses { list: vec![*address], vouched: false }),
            Host::Name(name) => match self.network.dns_redirect(name) {
                Some(redirect) => vec![redirect.address],
                None => self.session.egress.resolver.hosts().addresses(name).to_vec(),
            },
        };
        (!list.is_empty()).then_some(Addresses { list, vouched: true })
    }

    async fn lookup(&self, target: &Target) -> Addresses {
        let egress = &self.session.egress;
        let lookup = egress.resolver.lookup(target.name().unwrap_or_default());
        let list = match egress.upstream.proxy_for(&target.host, target.port, self.cargo == Cargo::Request) {
            Some(_) => timeout(OPTIONAL_LOOKUP_TIME, lookup).await.unwrap_or_default(),
            None => lookup.await,
        };
        Addresses { list, vouched: false }
    }
}

/// A name with no address is still judged, since a redirect or a company proxy may carry it.
fn or_unresolved(list: Vec<IpAddr>) -> Vec<Option<IpAddr>> {
    if list.is_empty() { vec![None] } else { list.into_iter().map(Some).collect() }
}
