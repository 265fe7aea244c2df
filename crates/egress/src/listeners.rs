//! A gateway's loopback listeners. Any local user can reach them, so they serve only the sockets
//! that the broker has announced.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use agentsh_policy::Policy;
use agentsh_policy::network::Host;
use parking_lot::Mutex;
use tokio::net::{TcpListener, UdpSocket};
use tokio::sync::Semaphore;

use crate::agent::Agent;
use crate::gateway::Transport;
use crate::observer::FlowObserver;
use crate::recent::Recent;
use crate::session::NetSession;
use crate::{dns, proxy};

/// For each listener. Further connections wait in the backlog.
const MAX_CONNECTIONS: usize = 2048;
const MAX_QUERIES: usize = 512;
const BACKLOG: i32 = 4096;
/// How long an announced connection may take to be accepted.
const ARRIVAL_TIME: Duration = Duration::from_secs(60);
/// Running out of descriptors fails every call until some close.
const RETRY_PAUSE: Duration = Duration::from_millis(50);

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum ListenerKind {
    DnsUdp,
    DnsTcp,
    Transparent,
    Explicit,
}

impl ListenerKind {
    pub fn transport(self) -> Transport {
        if self == Self::DnsUdp { Transport::Udp } else { Transport::Tcp }
    }
}

/// One socket of the session.
#[derive(Clone)]
pub struct Flow {
    pub session: Arc<NetSession>,
    pub observer: Arc<dyn FlowObserver>,
}

impl Flow {
    /// The rules for this socket, as they are now.
    pub fn policy(&self) -> Arc<Policy> {
        self.observer.agent().map_or(&self.session.rules, |agent| &agent.config.rules)()
    }

    /// The agent, if this socket is its own and one of its model APIs is at this host and port.
    pub fn agent_at(&self, host: &Host, port: u16) -> Option<&Arc<Agent>> {
        self.observer.agent().filter(|agent| agent.endpoints_at(host, port).next().is_some())
    }
}

struct ExpectedFlow {
    peer: SocketAddr,
    observer: Arc<dyn FlowObserver>,
    announced: Instant,
}

/// The announced sockets, by listener and source port.
#[derive(Default)]
pub struct ExpectedFlows(Mutex<Recent<(SocketAddr, Transport, u16), ExpectedFlow>>);

impl ExpectedFlows {
    pub fn expect(
        &self,
        listener: SocketAddr,
        transport: Transport,
        source_port: u16,
        peer: SocketAddr,
        observer: Arc<dyn FlowObserver>,
    ) {
        let arrival = ExpectedFlow { peer, observer, announced: Instant::now() };
        self.0.lock().insert((listener, transport, source_port), arrival);
    }

    fn connection(&self, listener: SocketAddr, source_port: u16) -> Option<ExpectedFlow> {
        let arrival = self.0.lock().remove(&(listener, Transport::Tcp, source_port))?;
        (arrival.announced.elapsed() < ARRIVAL_TIME).then_some(arrival)
    }

    /// A connected socket is announced once and then sends unseen, so its entry stays.
    fn datagram(&self, listener: SocketAddr, source_port: u16) -> Option<Arc<dyn FlowObserver>> {
        Some(Arc::clone(&self.0.lock().get(&(listener, Transport::Udp, source_port))?.observer))
    }
}

/// Marks an address as this session's for as long as its listener is open.
struct AddressGuard {
    session: Arc<NetSession>,
    address: SocketAddr,
    service: ListenerKind,
}

impl AddressGuard {
    fn new(session: &Arc<NetSession>, address: SocketAddr, service: ListenerKind) -> Self {
        session.egress.listeners.lock().insert((address, service.transport()), session.id);
        Self { session: Arc::clone(session), address, service }
    }
}

impl Drop for AddressGuard {
    fn drop(&mut self) {
        let key = (self.address, self.service.transport());
        let mut listeners = self.session.egress.listeners.lock();
        // The port may already have passed to another session.
        if listeners.get(&key) == Some(&self.session.id) {
            listeners.remove(&key);
        }
    }
}

/// Binds at once, so that clients queue in the kernel while the runtime starts.
pub fn start(session: &Arc<NetSession>, service: ListenerKind, ipv6: bool) -> io::Result<SocketAddr> {
    let loopback: IpAddr = if ipv6 { Ipv6Addr::LOCALHOST.into() } else { Ipv4Addr::LOCALHOST.into() };
    let owner = Arc::clone(session);
    if service == ListenerKind::DnsUdp {
        let socket = std::net::UdpSocket::bind((loopback, 0))?;
        socket.set_nonblocking(true)?;
        let address = socket.local_addr()?;
        let claim = AddressGuard::new(session, address, service);
        session.egress.submit(move || owner.spawn(receive(socket, claim)))?;
        return Ok(address);
    }
    let listener = std::net::TcpListener::bind((loopback, 0))?;
    rustix::net::listen(&listener, BACKLOG)?;
    listener.set_nonblocking(true)?;
    // Each accepted socket inherits this.
    rustix::net::sockopt::set_tcp_nodelay(&listener, true)?;
    let address = listener.local_addr()?;
    let claim = AddressGuard::new(session, address, service);
    session.egress.submit(move || owner.spawn(accept(listener, claim)))?;
    Ok(address)
}

async fn accept(listener: std::net::TcpListener, claim: AddressGuard) -> io::Result<()> {
    let listener = TcpListener::from_std(listener)?;
    let (session, service) = (&claim.session, claim.service);
    let slots = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    while let Ok(slot) = Arc::clone(&slots).acquire_owned().await {
        let Ok((stream, source)) = listener.accept().await else {
            tokio::time::sleep(RETRY_PAUSE).await;
            continue;
        };
        let Some(arrival) = session.arrivals.connection(claim.address, source.port()) else { continue };
        let caller = Flow { session: Arc::clone(session), observer: arrival.observer };
        session.spawn(async move {
            let _slot = slot;
            match service {
                ListenerKind::Transparent => {
                    let served = proxy::serve(&caller, stream, Some(arrival.peer)).await;
                    caller.session.early.forget(source.port());
                    served
                }
                ListenerKind::Explicit => proxy::serve(&caller, stream, None).await,
                ListenerKind::DnsTcp | ListenerKind::DnsUdp => dns::serve_stream(&caller, stream).await,
            }
        });
    }
    Ok(())
}

async fn receive(socket: std::net::UdpSocket, claim: AddressGuard) -> io::Result<()> {
    let socket = Arc::new(UdpSocket::from_std(socket)?);
    let session = &claim.session;
    let slots = Arc::new(Semaphore::new(MAX_QUERIES));
    let mut buffer = vec![0; dns::MAX_DATAGRAM];
    while let Ok(slot) = Arc::clone(&slots).acquire_owned().await {
        let Ok((length, source)) = socket.recv_from(&mut buffer).await else {
            tokio::time::sleep(RETRY_PAUSE).await;
            continue;
        };
        let Some(observer) = session.arrivals.datagram(claim.address, source.port()) else { continue };
        let caller = Flow { session: Arc::clone(session), observer };
        let (socket, request) = (Arc::clone(&socket), buffer[..length].to_vec());
        session.spawn(async move {
            let _slot = slot;
            let reply = dns::reply(&caller, &request, Transport::Udp).await?;
            socket.send_to(&reply, source).await.ok()
        });
    }
    Ok(())
}
