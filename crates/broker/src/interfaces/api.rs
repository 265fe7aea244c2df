//! The daemon's API, as the socket broker needs to know it.

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{self, UnixDatagram, UnixStream};
use std::sync::OnceLock;

/// The abstract socket at which a process finds its own session's API.
pub const SESSION_API_NAME: &[u8] = b"agentsh-session";

/// The daemon's API, as a session may use it.
///
/// A connection that a broker makes carries the daemon's own process id, or over TCP the user's
/// id, so brokers never dial a daemon. They hand their own the far end of a new connection instead.
pub trait Api: Send + Sync {
    /// Whether this resolved path is where the daemon listens.
    fn listens_at(&self, path: &[u8]) -> bool;
    /// Serves `connection` with only what a session may ask of itself.
    fn serve(&self, connection: UnixStream);
    /// The same for the one connection from `client` that `listener` is about to get.
    /// By default the connection is reset.
    fn serve_tcp(&self, _listener: TcpListener, _client: SocketAddr) {}
}

/// Tells every broker that a TCP port is an agentsh API, whichever daemon or user it works for.
///
/// It is an abstract socket, because those are seen by exactly the processes that share the port's
/// network namespace, need no privilege, and go when their holder does.
pub struct PortMarker {
    _socket: UnixDatagram,
}

impl PortMarker {
    pub(crate) const PREFIX: &str = "agentsh-api:";

    fn address(port: u16) -> io::Result<net::SocketAddr> {
        net::SocketAddr::from_abstract_name(format!("{}{port}", Self::PREFIX))
    }

    /// It must stand from before the port is listened on, until after.
    pub fn raise(port: u16) -> io::Result<Self> {
        let socket = UnixDatagram::bind_addr(&Self::address(port)?)?;
        // gVisor refuses this, and there a few datagrams can pile up unread.
        let _ = socket.shutdown(std::net::Shutdown::Read);
        Ok(Self { _socket: socket })
    }

    pub(crate) fn stands_at(port: u16) -> io::Result<bool> {
        // Every TCP connect asks, and a socket costs more to make than to connect again.
        static PROBE: OnceLock<UnixDatagram> = OnceLock::new();
        let probe = match PROBE.get() {
            Some(probe) => probe,
            None => UnixDatagram::unbound().map(|made| PROBE.get_or_init(|| made))?,
        };
        match probe.connect_addr(&Self::address(port)?) {
            Err(cause) if cause.kind() == io::ErrorKind::ConnectionRefused => Ok(false),
            outcome => outcome.map(|()| true),
        }
    }
}
