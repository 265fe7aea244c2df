//! IP destinations: judged here by address, or sent on to the session's resolver and proxy.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::OwnedFd;
use std::sync::Arc;

use agentsh_policy::files::Actor;
use agentsh_policy::network::destination;
use agentsh_policy::sockets::SocketOps;
use agentsh_sys as sys;
use agentsh_sys::{Pid, procfs};
use rustix::io::{Errno, Result};
use rustix::net::{AddressFamily, SocketType, ipproto, sockopt};

use super::{Socket, SocketBroker, family_of};
use crate::caller::Act;
use crate::interfaces::egress::{Outgoing, Routing, Sender};
use crate::interfaces::record::Subject;

/// The thread that was last diverted. Any exec in the session forgets it.
pub struct LastSender {
    thread: Pid,
    handle: OwnedFd,
    sender: Arc<Sender>,
}

fn internet_address(address: &[u8], family: i32) -> Result<SocketAddr> {
    let ip = match family {
        libc::AF_INET => {
            address.get(4..).and_then(<[u8]>::first_chunk).map(|&bytes| Ipv4Addr::from_octets(bytes).into())
        }
        libc::AF_INET6 => {
            address.get(8..).and_then(<[u8]>::first_chunk).map(|&bytes| Ipv6Addr::from_octets(bytes).into())
        }
        _ => return Err(Errno::AFNOSUPPORT),
    };
    let ip: std::net::IpAddr = ip.ok_or(Errno::INVAL)?;
    Ok(SocketAddr::new(ip.to_canonical(), u16::from_be_bytes([address[2], address[3]])))
}

pub(super) fn is_loopback(address: &[u8]) -> bool {
    family_of(address)
        .and_then(|family| internet_address(address, family))
        .is_ok_and(|peer| peer.ip().is_loopback())
}

/// `address` as a socket of this family spells it.
pub(super) fn encode(address: SocketAddr, family: AddressFamily) -> Vec<u8> {
    let (head, port) = (family.as_raw().to_ne_bytes(), address.port().to_be_bytes());
    let mapped = match address.ip() {
        IpAddr::V4(ip) if family == AddressFamily::INET => {
            return [&head[..], &port, &ip.octets(), &[0; 8]].concat();
        }
        IpAddr::V4(ip) => ip.to_ipv6_mapped(),
        IpAddr::V6(ip) => ip,
    };
    [&head[..], &port, &[0; 4], &mapped.octets(), &[0; 4]].concat()
}

fn local_address(socket: &Socket) -> Result<SocketAddr> {
    SocketAddr::try_from(rustix::net::getsockname(&socket.file)?)
}

impl SocketBroker<'_> {
    /// The address to use for an allowed call.
    pub(super) fn internet_destination(
        &self,
        socket: &Socket,
        address: Vec<u8>,
        family: i32,
        op: SocketOps,
    ) -> Result<Vec<u8>> {
        let peer = self.real_peer(socket, internet_address(&address, family)?)?;
        let (egress, shown) = (&self.session.egress, peer.to_string());
        let act = Act::new(Subject::Network, op.name(), shown.as_bytes());
        let is_datagram = sockopt::socket_type(&socket.file)? != SocketType::STREAM;
        let is_served = sockopt::socket_protocol(&socket.file)?
            .is_some_and(|it| [ipproto::TCP, ipproto::UDP, ipproto::MPTCP].contains(&it));
        if !is_datagram && self.grant().is_some() {
            self.session.lineage.grants.stop_passing_on(self.process()?);
        }
        match egress.route(peer, is_datagram) {
            Routing::Forbidden => {
                Err(self.refuse(act, "self-protection", "This port is another session's way out."))
            }
            Routing::Divert if is_served => self.divert(socket, peer, is_datagram),
            Routing::Divert => Err(self.refuse(
                act,
                "cannot-inspect",
                "This destination is judged by name, which works only for TCP and UDP.",
            )),
            Routing::Direct => {
                // To rank the addresses of a name, resolvers connect a datagram socket to each,
                // at some port, and send nothing.
                let by_name = || {
                    [peer.port(), 443]
                        .iter()
                        .any(|&port| egress.route(SocketAddr::new(peer.ip(), port), false) == Routing::Divert)
                };
                let probe = is_datagram && op == SocketOps::CONNECT && by_name();
                let policy = self.live();
                let verdict = policy.network.decide(peer);
                let own = policy.own_listeners.as_ref().filter(|_| {
                    verdict.is_default()
                        && verdict.objects()
                        && is_served
                        && !is_datagram
                        && destination(peer.ip()).is_loopback()
                        && self.session.sockets.listening.lock().has_port(peer.port())
                });
                self.enforce(Act { probe, ..act }, own.unwrap_or(verdict)).map(|()| address)
            }
        }
    }

    fn divert(&self, socket: &Socket, peer: SocketAddr, is_datagram: bool) -> Result<Vec<u8>> {
        let is_ipv6 = socket.family == AddressFamily::INET6;
        // Its port is how the listener will know it.
        if local_address(socket)?.port() == 0 {
            let any: IpAddr =
                if is_ipv6 { Ipv6Addr::UNSPECIFIED.into() } else { Ipv4Addr::UNSPECIFIED.into() };
            rustix::net::bind(&socket.file, &SocketAddr::new(any, 0))?;
        }
        let local = local_address(socket)?;
        let is_bound_to_ipv6 = local.ip().to_canonical().is_ipv6() && !local.ip().is_unspecified();
        let outgoing = Outgoing {
            peer,
            is_datagram,
            source_port: local.port(),
            ipv6_only: is_ipv6 && (is_bound_to_ipv6 || sockopt::ipv6_v6only(&socket.file)?),
            sender: self.sender()?,
        };
        if !is_datagram {
            self.reach_server(socket, &outgoing)?;
        }
        let diverted = crate::credentials::as_session(|| self.session.egress.divert(outgoing));
        let listener = diverted.map_err(|cause| match cause.kind() {
            std::io::ErrorKind::ConnectionRefused => Errno::CONNREFUSED,
            _ => sys::errno(&cause),
        })?;
        if is_datagram {
            self.session.sockets.resolving.lock().note(socket, listener, peer)?;
        }
        self.session.sockets.peers.lock().note(socket, listener, peer)?;
        Ok(encode(listener, socket.family))
    }

    /// Fails as a direct `connect` would, if the proxy finds in time that the server cannot be reached.
    fn reach_server(&self, socket: &Socket, outgoing: &Outgoing) -> Result<()> {
        let egress = &self.session.egress;
        let blocks = !rustix::fs::fcntl_getfl(&socket.file)?.contains(rustix::fs::OFlags::NONBLOCK);
        // Some programs call `connect` again to learn how the first call has gone.
        if !egress.dials_first(outgoing.peer, blocks) || rustix::net::getpeername(&socket.file).is_ok() {
            return Ok(());
        }
        self.call.will_block()?;
        // A signal ends the wait but not the call, since the caller would take the connection to be under way.
        match crate::caller::approval::wait(egress.dial(outgoing, blocks)) {
            Ok(Some(cause)) => Err(Errno::from_io_error(&cause).unwrap_or(Errno::TIMEDOUT)),
            Ok(None) | Err(_) => Ok(()),
        }
    }

    /// Finding this out takes longer than the rest of a connect, and a client makes many in a row.
    fn sender(&self) -> Result<Arc<Sender>> {
        let thread = self.call.thread();
        let is_current = |known: &&LastSender| known.thread == thread && procfs::is_alive(&known.handle);
        if let Some(known) = self.session.sockets.last_sender.lock().as_ref().filter(is_current) {
            return Ok(Arc::clone(&known.sender));
        }
        let handle = procfs::open(thread)?;
        let program = self.program().unwrap_or_default().to_vec();
        let sender = Arc::new(Sender {
            observer: Arc::clone(self.observer()),
            pid: self.process()?,
            program,
            grant: self.grant().map(Arc::from),
        });
        *self.session.sockets.last_sender.lock() =
            Some(LastSender { thread, handle, sender: Arc::clone(&sender) });
        Ok(sender)
    }

    /// To a socket that is bound to an address, "any address" means that one.
    fn real_peer(&self, socket: &Socket, peer: SocketAddr) -> Result<SocketAddr> {
        if !peer.ip().is_unspecified() {
            return Ok(peer);
        }
        let own = local_address(socket)?;
        Ok(SocketAddr::new(
            if own.ip().to_canonical().is_unspecified() { peer.ip() } else { own.ip() },
            peer.port(),
        ))
    }
}
