//! Opens the connections that a [`Plan`] allows.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use agentsh_policy::network::Host;
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketFlags, SocketType, sockopt};
use tokio::net::{TcpStream, UnixStream};
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::Duplex;
use super::plan::{Attempt, DialError, Plan};
use super::upstream::Proxy;
use super::wire::Wire;
use crate::listeners::Flow;
use crate::session::NetSession;

/// The head start of each address over the next, as in RFC 8305.
const STAGGER: Duration = Duration::from_millis(250);
pub const CONNECT_TIME: Duration = Duration::from_secs(30);

#[derive(Clone, PartialEq, Eq)]
pub enum Hop {
    Direct(SocketAddr),
    /// Through the company proxy, by CONNECT to this authority.
    Tunnel(Proxy, String),
    /// To the company proxy, which takes plain requests for this authority.
    Forward(Proxy, String),
    /// The path of a unix socket.
    Socket(String),
}

pub struct ServerStream {
    pub stream: Box<dyn Duplex>,
    pub hop: Hop,
    /// TLS is not to pass over it as it is.
    pub rewrites_sni: bool,
}

impl Plan {
    pub fn way_by(&self, hop: &Hop) -> Option<&Attempt> {
        self.ways.iter().find(|way| way.hop == *hop)
    }

    /// Connects and reports the decision. A `spare` link is used if this plan allows it too.
    pub async fn open(&self, caller: &Flow, spare: Option<ServerStream>) -> Result<ServerStream, DialError> {
        let link = match spare.filter(|link| self.way_by(&link.hop).is_some()) {
            Some(link) => Ok(link),
            None => self.dial(&caller.session).await,
        };
        self.report(caller, link)
    }

    pub fn report(&self, caller: &Flow, link: io::Result<ServerStream>) -> Result<ServerStream, DialError> {
        let Some(first) = self.ways.first() else { return Err(self.fail(caller)) };
        self.record(caller, link.as_ref().ok().and_then(|link| self.way_by(&link.hop)).unwrap_or(first));
        link.map_err(DialError::Unreachable)
    }

    /// Connects without reporting. A redirect's fallback is tried only once the redirect has failed.
    pub async fn dial(&self, session: &Arc<NetSession>) -> io::Result<ServerStream> {
        let mut outcome = Err(io::ErrorKind::PermissionDenied.into());
        for ways in self.ways.chunk_by(|a, b| a.is_redirected() == b.is_redirected()) {
            let hops = Vec::from_iter(ways.iter().map(|way| way.hop.clone()));
            outcome = match resume(session, &hops).await {
                Some(opened) => opened,
                None => race(hops.into_iter().map(|hop| follow(Arc::clone(session), hop)).collect()).await,
            };
            if let Ok(link) = &mut outcome {
                link.rewrites_sni = ways.iter().any(|way| way.sni.is_some());
                break;
            }
        }
        outcome
    }
}

/// The first attempt to succeed. Each starts when the one before fails or has had its head start.
async fn race<T: Send + 'static>(
    attempts: Vec<impl Future<Output = io::Result<T>> + Send + 'static>,
) -> io::Result<T> {
    let mut failure = io::Error::new(io::ErrorKind::NotFound, "the name does not resolve");
    let mut waiting = attempts.into_iter();
    if waiting.len() == 1
        && let Some(only) = waiting.next()
    {
        return timeout(CONNECT_TIME, only).await?;
    }
    let mut running = JoinSet::new();
    loop {
        if let Some(attempt) = waiting.next() {
            running.spawn(attempt);
        }
        let patience = if waiting.len() == 0 { CONNECT_TIME } else { STAGGER };
        match timeout(patience, running.join_next()).await {
            Ok(Some(Ok(Ok(success)))) => return Ok(success),
            Ok(Some(Ok(Err(error)))) => failure = error,
            Ok(Some(Err(_))) | Ok(None) => return Err(failure),
            Err(elapsed) if waiting.len() == 0 => return Err(elapsed.into()),
            Err(_) => {}
        }
    }
}

/// Connects by the first of `hops` to answer, and leaves alone what has been dialled early.
pub async fn open_first(session: &Arc<NetSession>, hops: &[Hop]) -> io::Result<ServerStream> {
    race(hops.iter().map(|hop| open(Arc::clone(session), hop.clone())).collect()).await
}

/// The connection that was dialled early by these hops, if there is one.
async fn resume(session: &NetSession, hops: &[Hop]) -> Option<io::Result<ServerStream>> {
    Some(session.early.take(hops).await?.and_then(|link| require_foreign(session, link)))
}

async fn follow(session: Arc<NetSession>, hop: Hop) -> io::Result<ServerStream> {
    match resume(&session, std::slice::from_ref(&hop)).await {
        Some(opened) => opened,
        None => open(session, hop).await,
    }
}

/// A client can stall between the plan and the connection, until a daemon has taken the port.
fn require_foreign(session: &NetSession, link: ServerStream) -> io::Result<ServerStream> {
    match link.hop {
        Hop::Direct(peer) if session.egress.is_own_listener(peer) => {
            Err(io::ErrorKind::PermissionDenied.into())
        }
        _ => Ok(link),
    }
}

async fn open(session: Arc<NetSession>, hop: Hop) -> io::Result<ServerStream> {
    let stream: Box<dyn Duplex> = match &hop {
        Hop::Direct(peer) => Box::new(Wire::to_server(connect(*peer).await?)),
        Hop::Forward(proxy, _) => Box::new(Box::pin(reach(&session, proxy)).await?),
        Hop::Tunnel(proxy, authority) => {
            let mut stream = Box::pin(reach(&session, proxy)).await?;
            proxy.tunnel(&mut stream, authority).await?;
            Box::new(stream)
        }
        Hop::Socket(path) => {
            let (open, path) = (session.open_socket.get().cloned(), path.clone());
            let open = open.ok_or(io::ErrorKind::PermissionDenied)?;
            let stream = tokio::task::spawn_blocking(move || open(&path)).await??;
            stream.set_nonblocking(true)?;
            let stream = UnixStream::from_std(stream)?;
            // Our API would take this connection for the session's owner, and not for the session.
            if stream.peer_cred()?.pid() == Some(std::process::id().cast_signed()) {
                return Err(io::Error::other("this socket belongs to agentsh"));
            }
            Box::new(stream)
        }
    };
    require_foreign(&session, ServerStream { stream, hop, rewrites_sni: false })
}

async fn reach(session: &NetSession, proxy: &Proxy) -> io::Result<TcpStream> {
    let egress = &session.egress;
    let addresses = match &proxy.host {
        Host::Address(address) => vec![*address],
        Host::Name(name) => egress.resolver.lookup(name).await,
    };
    let peers = addresses.into_iter().map(|address| SocketAddr::new(address, proxy.port));
    race(peers.filter(|&peer| !egress.is_own_listener(peer)).map(connect).collect()).await
}

/// A server on this machine has answered by the time the call returns. Seeing that saves a timer
/// and a round of the event loop, which `TcpStream::connect` always takes.
pub async fn connect(peer: SocketAddr) -> io::Result<TcpStream> {
    let family = if peer.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let socket = rustix::net::socket_with(
        family,
        SocketType::STREAM,
        SocketFlags::NONBLOCK | SocketFlags::CLOEXEC,
        None,
    )?;
    sockopt::set_tcp_nodelay(&socket, true)?;
    match rustix::net::connect(&socket, &peer) {
        Ok(()) | Err(Errno::INPROGRESS) => {}
        Err(cause) => return Err(cause.into()),
    }
    let stream = TcpStream::from_std(socket.into())?;
    if stream.peer_addr().is_err() {
        stream.writable().await?;
        stream.take_error()?.map_or(Ok(()), Err)?;
    }
    Ok(stream)
}
