//! The TCP listeners, and the connections that sessions get in place of them.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use agentsh_broker::PortMarker;
use agentsh_session::Peer;
use tokio::net::{TcpListener, TcpSocket, TcpStream};

use super::{RETRY, serve_stream};
use crate::access::owner::{self, FarEnd, canonical};
use crate::access::{Keys, PeerOrigin, TcpSource};
use crate::server::Server;

const BACKLOG: u32 = 1024;
/// For a handshake on loopback.
const HANDSHAKE_WAIT: Duration = Duration::from_secs(10);

pub struct Port {
    listener: TcpListener,
    /// Connections that began before the port was marked as ours, and so may be a session's.
    early: Vec<SocketAddr>,
    pub address: SocketAddr,
    _marker: PortMarker,
}

impl Port {
    pub fn open(address: SocketAddr) -> io::Result<Self> {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        let address = socket.local_addr()?;
        let marker = PortMarker::raise(address.port())?;
        let early = owner::dialling(address.port())?;
        Ok(Self { listener: socket.listen(BACKLOG)?, early, address, _marker: marker })
    }

    pub async fn serve(self, server: Arc<Server>, keys: Option<Arc<Keys>>) {
        loop {
            let Ok((stream, theirs)) = self.listener.accept().await else {
                tokio::time::sleep(RETRY).await;
                continue;
            };
            if self.early.contains(&canonical(theirs)) {
                continue;
            }
            // At once, while the caller's socket is still there to be asked about.
            let Ok((stream, Ok(source))) = tokio::task::spawn_blocking(move || {
                let source = identify(&stream, theirs);
                (stream, source)
            })
            .await
            else {
                continue;
            };
            let origin = PeerOrigin::Tcp { source, keys: keys.clone() };
            if let Some(slot) = server.take_slot(&origin, Some(theirs.ip())) {
                tokio::spawn(serve_stream(Arc::clone(&server), stream, origin, slot, Arc::default(), None));
            }
        }
    }
}

fn identify(stream: &TcpStream, theirs: SocketAddr) -> io::Result<TcpSource> {
    stream.set_nodelay(true)?;
    let ours = stream.local_addr()?;
    let far_end = owner::far_end(theirs, ours)?;
    // What a caller sent before a reset can still be read, and its port may be someone else's by now.
    stream.peer_addr()?;
    Ok(match far_end {
        FarEnd::OwnedBy(uid) => TcpSource::Local(agentsh_session::identity(uid)),
        FarEnd::NotHere if !theirs.ip().to_canonical().is_loopback() && theirs.ip() != ours.ip() => {
            TcpSource::Remote
        }
        FarEnd::NotHere | FarEnd::Closed => TcpSource::Unknown,
    })
}

/// Serves the connection that a broker has made from `client` for `peer`, and no other.
pub fn serve_stand_in(server: Arc<Server>, listener: std::net::TcpListener, client: SocketAddr, peer: Peer) {
    let origin = PeerOrigin::Known(peer);
    let Some(slot) = server.take_slot(&origin, None) else { return };
    let accept = async move {
        listener.set_nonblocking(true)?;
        let listener = TcpListener::from_std(listener)?;
        loop {
            let (stream, theirs) = listener.accept().await?;
            if canonical(theirs) == canonical(client) {
                return stream.set_nodelay(true).map(|()| stream);
            }
        }
    };
    tokio::spawn(async move {
        if let Ok(Ok(stream)) = tokio::time::timeout(HANDSHAKE_WAIT, accept).await {
            serve_stream(server, stream, origin, slot, Arc::default(), None).await;
        }
    });
}
