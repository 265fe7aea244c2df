//! TCP connections to a daemon's API. One that was really made would pass for the user's own, so
//! none is: whichever daemon it was meant for, it ends at this session's own view of the API.

use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, UdpSocket};
use std::os::fd::AsFd;

use agentsh_policy::network::destination;
use agentsh_sys as sys;
use rustix::io::{Errno, Result};
use rustix::net::{AddressFamily, SocketType, sockopt};

use super::{Socket, SocketBroker, internet};
use crate::interfaces::api::PortMarker;

fn peer(address: &[u8], family: i32) -> Option<SocketAddr> {
    let ip: IpAddr = match family {
        libc::AF_INET => Ipv4Addr::from_octets(*address.get(4..)?.first_chunk()?).into(),
        libc::AF_INET6 => Ipv6Addr::from_octets(*address.get(8..)?.first_chunk()?).into(),
        _ => return None,
    };
    Some(SocketAddr::new(destination(ip), u16::from_be_bytes([address[2], address[3]])))
}

/// If `address` is an API's port on this machine, a listener to go to instead.
pub(super) fn stand_in(socket: &Socket, address: &[u8], family: i32) -> Result<Option<TcpListener>> {
    let Some(peer) = peer(address, family) else { return Ok(None) };
    if sockopt::socket_type(&socket.file)? != SocketType::STREAM
        || !PortMarker::stands_at(peer.port()).map_err(|cause| sys::errno(&cause))?
    {
        return Ok(None);
    }
    // Only this machine's own addresses can be bound.
    if UdpSocket::bind((peer.ip(), 0)).is_err_and(|cause| cause.kind() == ErrorKind::AddrNotAvailable) {
        return Ok(None);
    }
    let loopback: IpAddr =
        if peer.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() };
    TcpListener::bind((loopback, 0)).map(Some).map_err(|cause| sys::errno(&cause))
}

/// Takes back a connection to a daemon that has started since its port was looked at.
pub(super) fn confirm(socket: &Socket, address: &[u8]) -> Result<()> {
    if matches!(stand_in(socket, address, super::family_of(address)?), Ok(None)) {
        return Ok(());
    }
    let _ = rustix::net::connect_unspec(&socket.file);
    Err(Errno::CONNREFUSED)
}

impl SocketBroker<'_> {
    pub(super) fn connect_to_stand_in(&self, socket: &Socket, listener: TcpListener) -> Result<()> {
        let address = listener.local_addr().map_err(|cause| sys::errno(&cause))?;
        if address.is_ipv6() && socket.family != AddressFamily::INET6 {
            return Err(Errno::AFNOSUPPORT);
        }
        // The caller can make its own handshake take long, with a socket filter.
        self.call.will_block()?;
        let outcome = sys::sockets::connect(socket.file.as_fd(), &internet::encode(address, socket.family));
        if matches!(outcome, Ok(()) | Err(Errno::INPROGRESS | Errno::INTR)) {
            let client = SocketAddr::try_from(rustix::net::getsockname(&socket.file)?)?;
            self.session.api.serve_tcp(listener, client);
        }
        outcome
    }
}
