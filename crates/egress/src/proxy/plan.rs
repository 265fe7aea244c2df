//! Judges a destination, and lists the ways to it that the policy allows. Only those are dialled.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use agentsh_policy::network::{
    Authority, Host, NetworkRules, Query, RedirectTarget, Request, Service, Traffic,
};
use agentsh_policy::{Decision, Rule};
use tokio::time::timeout;

use super::dial::Hop;
use crate::dns::OPTIONAL_LOOKUP_TIME;
use crate::git;
use crate::listeners::Flow;
use crate::observer::{Decided, NetKind};
use crate::session::NetSession;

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
    pub fn at(peer: SocketAddr) -> Self {
        Self { host: Host::Address(peer.ip()), port: peer.port(), dialled: Some(peer.ip()) }
    }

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
#[derive(Debug, Clone, Copy)]
pub enum Carrying<'a> {
    Request(&'a Request<'a>),
    /// A request that goes over TLS, or that may turn into a stream.
    TunnelledRequest(&'a Request<'a>),
    Tunnel,
    /// Company proxies seldom carry protocols such as SSH, so these go directly if they can.
    Other,
}

impl<'a> Carrying<'a> {
    fn is_plain_request(self) -> bool {
        matches!(self, Self::Request(_))
    }

    fn traffic(self) -> Traffic<'a> {
        match self {
            Self::Request(request) | Self::TunnelledRequest(request) => Traffic::Request(request),
            Self::Tunnel => Traffic::Unread,
            Self::Other => Traffic::Opaque,
        }
    }
}

pub enum DialError {
    Refused(Box<Rule>),
    Unreachable(io::Error),
}

impl DialError {
    pub fn other(cause: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        Self::Unreachable(io::Error::other(cause))
    }
}

pub struct Attempt {
    pub hop: Hop,
    pub address: Option<IpAddr>,
    port: u16,
    rule: Rule,
    redirect: Option<Rule>,
    /// The name to ask for over TLS, if it is not the target's.
    pub sni: Option<Host>,
}

impl Attempt {
    pub fn is_redirected(&self) -> bool {
        self.redirect.is_some()
    }
}

/// A verdict that has not been reported yet.
pub struct Plan {
    pub target: Target,
    kind: NetKind,
    /// Best first.
    pub ways: Vec<Attempt>,
    /// Why there is no way, if there is none. If it does not refuse, the name has no address.
    rule: Rule,
    address: Option<IpAddr>,
    /// Only requests that have been judged one by one may take these ways.
    pub inspect: bool,
    pub scan: bool,
    pub service: Option<Arc<Service>>,
    /// The host under whose name `git_rules` judge the pushes that go these ways.
    pub git_host: Option<Host>,
}

impl Plan {
    /// Waits for a person, if a rule asks for one.
    pub async fn make(caller: &Flow, target: &Target, carrying: Carrying<'_>) -> Self {
        let mut granted: Vec<Rule> = Vec::new();
        loop {
            let mut plan = Self::given(caller, target, carrying, &granted).await;
            if !plan.rule.asks() || granted.iter().any(|it| it.is(&plan.rule)) {
                Box::pin(git::hosts::cover(&mut plan, caller, target, carrying)).await;
                return plan;
            }
            let request = match carrying.traffic() {
                Traffic::Request(it) if plan.inspect => Some(format!("{} {}", it.methods.join("/"), it.path)),
                _ => None,
            };
            plan.rule = caller.observer.ask(plan.decided(&plan.rule), request.as_deref()).await;
            if !plan.rule.is_granted() {
                return plan;
            }
            granted.push(plan.rule);
        }
    }

    pub async fn given(caller: &Flow, target: &Target, carrying: Carrying<'_>, granted: &[Rule]) -> Self {
        let (session, policy) = (&*caller.session, caller.policy());
        let planner = Planner { caller, session, network: &policy.network, carrying, granted };
        let Host::Address(address) = target.host else { return planner.plan(target).await };
        // A request to a model's API must not lose the gateway under another name of its address.
        if planner.is_endpoint(target) {
            return planner.plan(target).await;
        }
        // With no name claimed, the session's own look-ups say which was meant.
        let (mut refused, mut names) = (None, session.names_of(address));
        names.sort_by_key(|name| !planner.is_endpoint(&target.claiming(Some(name.clone()))));
        for name in names {
            let plan = planner.plan(&Target { dialled: Some(address), ..target.claiming(Some(name)) }).await;
            if !plan.rule.refuses() {
                return plan;
            }
            if refused.as_ref().is_none_or(|first: &Self| plan.inspect && !first.inspect) {
                refused = Some(plan);
            }
        }
        let bare = planner.plan(target).await;
        // What the default would let through stays refused when all its names are, and leaving the
        // name out is no way around inspection.
        refused.filter(|it| it.inspect || bare.rule.refuses() || bare.rule.is_default()).unwrap_or(bare)
    }

    /// Lets a verdict from beyond the network rules have the last word.
    pub fn overrule(&mut self, rule: Rule) {
        if rule.refuses() {
            (self.ways, self.inspect, self.rule) = (Vec::new(), false, rule);
        } else {
            self.ways.iter_mut().for_each(|way| way.rule = rule.clone());
        }
    }

    /// Whether it is refused with nobody to ask, and no request to look at.
    pub fn is_final_refusal(&self) -> bool {
        self.rule.refuses() && !self.rule.asks() && !self.inspect
    }

    /// Whether TLS has to be opened, and the requests in it sent on anew.
    pub fn opens_tls(&self) -> bool {
        !self.rule.refuses() && (self.inspect || self.ways.iter().any(|way| way.sni.is_some()))
    }

    /// Reports a verdict on the request that this plan is for, from beyond the network rules.
    pub fn note(&self, caller: &Flow, rule: &Rule) {
        caller.observer.record(self.decided(rule));
    }

    fn decided<'a>(&'a self, rule: &'a Rule) -> Decided<'a> {
        let (name, port) = (self.target.name(), Some(self.target.port));
        Decided { kind: self.kind, name, address: self.address, port, rule }
    }

    pub fn refuse(&self, caller: &Flow, rule: Rule) -> DialError {
        self.note(caller, &rule);
        DialError::Refused(Box::new(rule))
    }

    /// Reports that the client goes by `way`, or tried to.
    pub fn record(&self, caller: &Flow, way: &Attempt) {
        let (name, port) = (self.target.name(), Some(self.target.port));
        let address = if way.is_redirected() { self.target.dialled } else { way.address };
        caller.observer.record(Decided { kind: self.kind, name, address, port, rule: &way.rule });
        if let Some(rule) = &way.redirect {
            let (address, port) = (way.address, Some(way.port));
            caller.observer.record(Decided { kind: NetKind::ConnectRedirect, name, address, port, rule });
        }
    }

    /// Reports that there is no way.
    pub fn fail(&self, caller: &Flow) -> DialError {
        self.note(caller, &self.rule);
        if self.rule.refuses() {
            return DialError::Refused(Box::new(self.rule.clone()));
        }
        DialError::Unreachable(io::Error::new(io::ErrorKind::NotFound, "the name does not resolve"))
    }
}

struct Planner<'a> {
    caller: &'a Flow,
    session: &'a NetSession,
    network: &'a NetworkRules,
    carrying: Carrying<'a>,
    /// The `approve` rules that a person has lifted for this target.
    granted: &'a [Rule],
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

    fn is_endpoint(&self, target: &Target) -> bool {
        self.caller.agent_at(&target.host, target.port).is_some()
    }

    fn empty(&self, target: &Target, rule: &Rule, address: Option<IpAddr>) -> Plan {
        let is_request = matches!(self.carrying.traffic(), Traffic::Request(_));
        let kind = if is_request { NetKind::HttpRequest } else { NetKind::Connect };
        Plan {
            target: target.clone(),
            kind,
            ways: Vec::new(),
            rule: rule.clone(),
            address,
            inspect: false,
            scan: true,
            service: None,
            git_host: None,
        }
    }

    async fn by_rules(&self, target: &Target) -> Plan {
        let (session, network) = (self.session, self.network);
        let Addresses { list, vouched } = self.addresses(target).await;
        // The user named this host, so it may be at a private address.
        let is_endpoint = self.is_endpoint(target);
        let vouched = vouched || is_endpoint;
        let (traffic, mut verdicts) = (self.carrying.traffic(), Vec::new());
        for address in or_unresolved(list) {
            let query = target.query(address, vouched);
            let verdict =
                session.ask(|hosts| network.judge_traffic(&query, traffic, hosts, self.granted)).await;
            verdicts.push((address, verdict));
        }
        let &(address, verdict) = verdicts.iter().find(|(_, it)| !it.rule.refuses()).unwrap_or(&verdicts[0]);
        let mut plan = self.empty(target, verdict.rule, address.or(target.dialled));
        // Any of the addresses may be the one that answers.
        plan.inspect = verdicts.iter().any(|(_, it)| it.inspect);
        plan.scan = verdicts.iter().any(|(_, it)| it.scan);
        let service = network.judge_service(&target.host, target.port, traffic);
        let service = service.map(|(service, rule)| (service, rule.given(self.granted)));
        if let Some((service, rule)) = service {
            (plan.inspect, plan.service) = (true, Some(Arc::clone(service)));
            if rule.refuses() && (!verdict.rule.refuses() || std::ptr::eq(verdict.rule, &network.opaque)) {
                plan.rule = rule.clone();
            } else if verdict.redirect_to.is_some() {
                plan.rule = verdict.rule.clone();
                plan.rule.decision = Decision::Deny;
                plan.rule.message = "The host of a service cannot be redirected.".to_owned();
            }
        }
        if is_endpoint && !plan.rule.refuses() {
            plan.inspect = true;
            if matches!(traffic, Traffic::Opaque) {
                plan.rule = network.opaque.clone();
            }
        }
        if plan.rule.refuses() {
            return plan;
        }
        let redirect = match verdict.redirect_to {
            Some(to) => Some((RedirectTarget::Host(to.clone()), verdict.rule, None, false)),
            None => network
                .connect_redirect(&target.host, target.port)
                .map(|it| (it.to.clone(), &it.rule, it.sni.as_ref(), it.retry_original)),
        };
        if let Some((to, rule, sni, retry_original)) = redirect {
            match to {
                RedirectTarget::Host(to) => Box::pin(self.add_redirected(&mut plan, verdict.rule, &to)).await,
                RedirectTarget::Socket(path) => plan.ways.push(Attempt {
                    hop: Hop::Socket(path),
                    address: None,
                    port: target.port,
                    rule: verdict.rule.clone(),
                    redirect: None,
                    sni: None,
                }),
            }
            plan.ways.iter_mut().for_each(|way| (way.redirect, way.sni) = (Some(rule.clone()), sni.cloned()));
            if !retry_original {
                return plan;
            }
        }
        for (address, verdict) in verdicts.into_iter().filter(|(_, it)| it.rule.permits()) {
            let rule = service.map_or(verdict.rule, |(_, route)| route.and(verdict.rule));
            self.add(&mut plan, target, address, rule);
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
            .map(|_| Rule::built_in("self-protection", Decision::Deny, "This port belongs to agentsh."));
        let rule = own.as_ref().unwrap_or(rule);
        if rule.refuses() {
            (plan.rule, plan.address) = (rule.clone(), address);
            return;
        }
        let direct = address.is_some_and(|it| {
            matches!(self.carrying, Carrying::Other) || egress.upstream.exempts(&Host::Address(it), port)
        });
        let proxy = egress
            .upstream
            .proxy_for(&target.host, port, self.carrying.is_plain_request())
            .filter(|_| !direct);
        let authority = || format!("{}:{port}", target.host);
        let hop = match (proxy.cloned(), peer) {
            (Some(proxy), _) if self.carrying.is_plain_request() => Hop::Forward(proxy, authority()),
            (Some(proxy), _) => Hop::Tunnel(proxy, authority()),
            (None, Some(peer)) => Hop::Direct(peer),
            (None, None) => return,
        };
        if !plan.ways.iter().any(|way| way.hop == hop) {
            plan.ways.push(Attempt { hop, address, port, rule: rule.clone(), redirect: None, sni: None });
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
            // A service's secret goes to the service, wherever the client would have it go.
            if self.network.services_at(&target.host, target.port).next().is_none()
                && !self.is_endpoint(target)
                && self.network.decide(SocketAddr::new(dialled, target.port)).permits()
            {
                return Addresses { list: vec![dialled], vouched: false };
            }
        }
        if let Some(fixed) = fixed {
            return fixed;
        }
        let lookup = self.session.ask(|hosts| self.network.judge_lookup(name, hosts)).await;
        if lookup.rule.refuses() && self.granted.is_empty() {
            return Addresses { list: Vec::new(), vouched: false };
        }
        Box::pin(self.lookup(target)).await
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
        let list =
            match egress.upstream.proxy_for(&target.host, target.port, self.carrying.is_plain_request()) {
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
