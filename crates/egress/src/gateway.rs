//! A session's way out, as the socket broker sees it. Nothing here blocks.

use std::collections::HashMap;
use std::io;
use std::net::SocketAddr;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Weak};

use agentsh_policy::Policy;
use agentsh_policy::network::{Host, NetworkRules, Query, destination, is_internal};
use parking_lot::Mutex;
use tokio::sync::{oneshot, watch};

use crate::agent::Agent;
use crate::credentials::HeldSecret;
use crate::egress::Egress;
use crate::listeners::{self, Flow, ListenerKind};
use crate::observer::FlowObserver;
use crate::proxy::early;
use crate::proxy::scan::Scanner;
use crate::session::NetSession;
use crate::tls::SessionCa;

const DNS_PORT: u16 = 53;

/// The session's policy as it is now.
pub type PolicySource = Arc<dyn Fn() -> Arc<Policy> + Send + Sync>;

/// Connects to the unix socket at a path, on the session's behalf. It may block briefly.
pub(crate) type OpenSocket = Arc<dyn Fn(&str) -> io::Result<UnixStream> + Send + Sync>;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Transport {
    Tcp,
    Udp,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Route {
    /// The address settles it: the broker applies `NetworkRules::decide` and dials directly.
    Judged,
    /// DNS, or a connection whose fate hangs on a name: it goes where [`Gateway::divert`] says.
    Divert,
    /// A listener of this gateway. It too needs [`Gateway::divert`], or it is not served.
    Ours,
    /// A listener of another session.
    Forbidden,
}

/// Dropping it closes its listeners and every connection through them.
pub struct Gateway {
    pub(crate) session: Arc<NetSession>,
    /// By service, and by whether it is on `::1`.
    listeners: Mutex<HashMap<(ListenerKind, bool), SocketAddr>>,
    /// By grant.
    agents: Mutex<Vec<(Arc<str>, Weak<Agent>)>>,
    _alive: watch::Sender<()>,
}

impl Gateway {
    pub(crate) fn new(egress: Arc<Egress>, rules: PolicySource, scanner: Option<Scanner>) -> Self {
        let (alive, watcher) = watch::channel(());
        Self {
            session: Arc::new(NetSession::new(egress, rules, scanner, watcher)),
            listeners: Mutex::default(),
            agents: Mutex::default(),
            _alive: alive,
        }
    }

    pub fn route(&self, peer: SocketAddr, transport: Transport) -> Route {
        let peer = SocketAddr::new(destination(peer.ip()), peer.port());
        match self.session.egress.owner(peer, transport) {
            Some(owner) if owner == self.session.id => Route::Ours,
            Some(_) => Route::Forbidden,
            None if peer.port() == DNS_PORT => Route::Divert,
            None if transport == Transport::Tcp && self.anyone_needs_proxy(peer) => Route::Divert,
            None => Route::Judged,
        }
    }

    /// Announces that the socket bound to `source_port` is about to reach for `peer`, and returns the
    /// address to use instead: on `::1` for an `ipv6_only` socket, else on `127.0.0.1`.
    pub fn divert(
        &self,
        source_port: u16,
        peer: SocketAddr,
        transport: Transport,
        ipv6_only: bool,
        observer: Arc<dyn FlowObserver>,
    ) -> io::Result<SocketAddr> {
        let peer = SocketAddr::new(destination(peer.ip()), peer.port());
        let own = self.listeners.lock().iter().find_map(|(&(service, _), &address)| {
            (address == peer && service.transport() == transport).then_some(service)
        });
        let service = match (own, transport, peer.port()) {
            // A program may dial again what `getpeername` told it, but where that led is not known.
            (Some(ListenerKind::Transparent), ..) => return Err(io::ErrorKind::ConnectionRefused.into()),
            (Some(service), ..) => service,
            (None, Transport::Udp, DNS_PORT) => ListenerKind::DnsUdp,
            (None, Transport::Udp, _) => return Err(io::ErrorKind::InvalidInput.into()),
            (None, Transport::Tcp, DNS_PORT) => ListenerKind::DnsTcp,
            (None, Transport::Tcp, _) => ListenerKind::Transparent,
        };
        let listener = self.listener(service, ipv6_only)?;
        self.session.arrivals.expect(listener, transport, source_port, peer, observer);
        Ok(listener)
    }

    /// Whether a TCP `connect` to `peer` that is diverted should wait for [`Self::dial`].
    pub fn dials_first(&self, peer: SocketAddr, blocks: bool) -> bool {
        let (session, peer) = (&self.session, SocketAddr::new(destination(peer.ip()), peer.port()));
        peer.port() != DNS_PORT
            && session.egress.owner(peer, Transport::Tcp).is_none()
            && (blocks || !session.early.has_just_answered(peer))
    }

    /// Opens the connection that the socket bound to `source_port` is about to need. The answer is why the
    /// server cannot be reached. With none, it can be, or that is not known yet.
    pub fn dial(
        &self,
        (source_port, peer): (u16, SocketAddr),
        blocks: bool,
        observer: Arc<dyn FlowObserver>,
    ) -> impl Future<Output = Option<io::Error>> + Send + use<> {
        let (peer, session) =
            (SocketAddr::new(destination(peer.ip()), peer.port()), Arc::clone(&self.session));
        let (caller, (failure, answer)) =
            (Flow { session: Arc::clone(&session), observer }, oneshot::channel());
        let dial = move || session.spawn(early::dial(caller, (source_port, peer), blocks, failure));
        // Without a runtime, `divert` fails too.
        let _ = self.session.egress.submit(dial);
        async move { answer.await.ok() }
    }

    /// The HTTP and CONNECT proxy, for `HTTP_PROXY` and its kin.
    pub fn proxy_address(&self) -> io::Result<SocketAddr> {
        self.listener(ListenerKind::Explicit, false)
    }

    /// The session's certificate authority, which the first call makes. Until then, TLS that a rule
    /// wants to inspect is refused.
    pub fn authority(&self) -> io::Result<&SessionCa> {
        if let Some(authority) = self.session.authority.get() {
            return Ok(authority);
        }
        let made = SessionCa::new()?;
        Ok(self.session.authority.get_or_init(|| made))
    }

    /// Says, once, how `redirect_to_unix` connects. The proxy would do so with the daemon's rights.
    pub fn open_sockets_with(&self, open: impl Fn(&str) -> io::Result<UnixStream> + Send + Sync + 'static) {
        self.session.open_socket.get_or_init(|| Arc::new(open));
    }

    /// Replaces the secrets of the policy's services. A service that has none here is not served.
    pub fn hold(&self, credentials: Vec<Arc<HeldSecret>>) {
        *self.session.credentials.lock() = credentials;
    }

    /// Serves `agent` for as long as it lives. A socket is the agent's if its [`FlowObserver`] says so.
    pub fn attach(&self, grant: Arc<str>, agent: &Arc<Agent>) {
        let mut agents = self.agents.lock();
        agents.retain(|(_, agent)| agent.strong_count() > 0);
        agents.push((grant, Arc::downgrade(agent)));
    }

    pub fn agent(&self, grant: &str) -> Option<Arc<Agent>> {
        self.agents.lock().iter().filter(|(own, _)| **own == *grant).find_map(|(_, agent)| agent.upgrade())
    }

    fn listener(&self, service: ListenerKind, ipv6: bool) -> io::Result<SocketAddr> {
        let mut listeners = self.listeners.lock();
        if let Some(&address) = listeners.get(&(service, ipv6)) {
            return Ok(address);
        }
        let address = listeners::start(&self.session, service, ipv6)?;
        listeners.insert((service, ipv6), address);
        Ok(address)
    }

    /// The broker knows only the session's policy. What an agent's rules would treat otherwise comes
    /// to the proxy whoever sends it, and is judged there by its sender's rules.
    fn anyone_needs_proxy(&self, peer: SocketAddr) -> bool {
        let policy = (self.session.rules)();
        let concerns = |agent: Arc<Agent>| {
            let own = (agent.config.rules)();
            let names = self.session.names_of(peer.ip()).into_iter().map(Host::Name);
            let mut hosts = names.chain([Host::Address(peer.ip())]);
            hosts.any(|host| agent.endpoints_at(&host, peer.port()).next().is_some())
                || own.network.decide(peer).decision != policy.network.decide(peer).decision
                || self.needs_proxy(&own, peer)
        };
        let agents = || self.agents.lock().iter().filter_map(|(_, it)| it.upgrade()).collect::<Vec<_>>();
        self.needs_proxy(&policy, peer) || agents().into_iter().any(concerns)
    }

    fn needs_proxy(&self, policy: &Policy, peer: SocketAddr) -> bool {
        let (session, network, address) = (&self.session, &policy.network, peer.ip());
        if session.answers.lock().is_placeholder(address) {
            return true;
        }
        let bare = network.decide(peer);
        let permitted = bare.permits();
        let names = session.names_of(address);
        if permitted && !policy.git.is_empty() {
            // A git host may be at an address that the session has not learned from its name.
            let mut hosts = names.iter().cloned().map(Host::Name).chain([Host::Address(address)]);
            if !address.is_loopback() || hosts.any(|host| policy.git.covers(&host)) {
                return true;
            }
        }
        if address.is_loopback() {
            // Dev servers are dialled directly, unless a rule sends the connection elsewhere.
            return self.is_steered(network, peer, &names, permitted && !bare.objects());
        }
        if permitted {
            let egress = &session.egress;
            // A database or a container that is allowed by its address is left undisturbed.
            let is_scanned = session.scanner.is_some() && !is_internal(address);
            return is_scanned
                || bare.objects()
                || network.depends_on_name(peer)
                || egress.feeds.is_some()
                || egress.upstream.is_set();
        }
        (!names.is_empty() && network.depends_on_name(peer)) || self.is_steered(network, peer, &names, false)
    }

    /// Whether a redirect applies to `peer`, or it is refused as an address and open as a registry
    /// or under one of its `names`.
    fn is_steered(
        &self,
        network: &NetworkRules,
        peer: SocketAddr,
        names: &[String],
        permitted: bool,
    ) -> bool {
        let (address, port) = (peer.ip(), peer.port());
        names.iter().map(|name| Some(name.as_str())).chain([None]).any(|name| {
            let hosts = self.session.known_hosts();
            let verdict = network.judge(&Query { name, address: Some(address), port, vouched: true }, &hosts);
            if verdict.rule.objects() {
                // The registries file has changed, and may now name a mirror at this address.
                return !permitted && hosts.missing.get().is_some() && is_internal(address);
            }
            let host = name.map_or(Host::Address(address), |name| Host::Name(name.to_owned()));
            !permitted
                || verdict.inspect
                || verdict.redirect_to.is_some()
                || network.connect_redirect(&host, port).is_some()
                || network.services_at(&host, port).next().is_some()
        })
    }
}
