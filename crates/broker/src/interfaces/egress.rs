//! The session's resolver and proxy, as the socket broker needs to know them.

use std::net::SocketAddr;
use std::sync::Arc;

use crate::interfaces::record::Observer;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Routing {
    /// The address settles it.
    Direct,
    /// It hangs on a name, so it goes where [`Egress::divert`] says.
    Divert,
    /// It is another session's resolver or proxy.
    Forbidden,
}

/// A socket that is about to reach for `peer`.
pub struct Outgoing {
    pub peer: SocketAddr,
    pub is_datagram: bool,
    pub source_port: u16,
    pub ipv6_only: bool,
    pub sender: Arc<Sender>,
}

/// The process behind a socket, and who hears of the decisions about it.
pub struct Sender {
    pub observer: Arc<dyn Observer>,
    pub pid: i32,
    pub program: Vec<u8>,
    /// The grant that this process holds, and that what it starts does not.
    pub grant: Option<Arc<str>>,
}

/// Resolves to the reason why a server cannot be reached, or to nothing when the client may go on.
pub type DialFuture = std::pin::Pin<Box<dyn Future<Output = Option<std::io::Error>> + Send>>;

/// No call may block.
pub trait Egress: Send + Sync {
    fn route(&self, peer: SocketAddr, is_datagram: bool) -> Routing;
    /// Whether a diverted TCP `connect` should wait for [`Self::dial`]. `blocks` is the socket's mode.
    fn dials_first(&self, _peer: SocketAddr, _blocks: bool) -> bool {
        false
    }
    fn dial(&self, _departure: &Outgoing, _blocks: bool) -> DialFuture {
        Box::pin(std::future::ready(None))
    }
    /// Returns the loopback address to use in place of the peer.
    fn divert(&self, outgoing: Outgoing) -> std::io::Result<SocketAddr>;
}
