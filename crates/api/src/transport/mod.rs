//! The daemon's listeners. Each of them speaks all of the API: REST, and both gRPC services.

mod peer;
mod slots;
mod tcp;
mod unix;

use std::convert::Infallible;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use agentsh_session::{Engine, Error};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto;
use tokio::io::{AsyncRead, AsyncWrite};

pub use self::slots::{Slot, Slots};
pub use self::tcp::serve_stand_in;
pub use self::unix::{PassedFds, SocketLock, serve_connection};
use crate::access::{Keys, PeerOrigin};
use crate::server::{self, ApiConnection, Server};

const MAX_CALLS_PER_CONNECTION: u32 = 256;
const MAX_HEAD_BYTES: usize = 64 << 10;
/// When `accept` fails we are most likely out of descriptors, and trying again at once would spin.
const RETRY: Duration = Duration::from_millis(20);

/// Dropping it removes the socket's file.
pub struct Listener {
    socket: unix::ApiSocket,
    ports: Vec<tcp::Port>,
    keys: Option<Arc<Keys>>,
    /// Why it does without the default port, if it does.
    pub shortfall: Option<Error>,
}

impl Listener {
    /// Whoever finds the socket may rely on it, so all else that can fail comes first.
    pub fn bind(claim: SocketLock, engine: &Engine) -> Result<Self, Error> {
        let config = &engine.config.api;
        let addresses = config.addresses()?;
        let keys = config.keys_file.as_ref().map(|file| Keys::load(file, config.key_header.clone()));
        let (keys, mut ports, mut shortfall) = (keys.transpose()?.map(Arc::new), Vec::new(), None);
        for address in addresses {
            match tcp::Port::open(address.at).map_err(Error::io(format!("listen at {}", address.at))) {
                Ok(port) => ports.push(port),
                Err(error) if address.is_required => return Err(error),
                Err(error) => shortfall = Some(error),
            }
        }
        ports.iter().for_each(|port| engine.shield(port.address));
        Ok(Self { socket: unix::ApiSocket::bind(claim, config.socket_mode)?, ports, keys, shortfall })
    }

    pub fn path(&self) -> &Path {
        self.socket.path()
    }

    pub fn addresses(&self) -> impl Iterator<Item = SocketAddr> {
        self.ports.iter().map(|port| port.address)
    }

    pub async fn serve(self, server: &Arc<Server>) -> ! {
        let mut tasks = tokio::task::JoinSet::new();
        for port in self.ports {
            tasks.spawn(port.serve(Arc::clone(server), self.keys.clone()));
        }
        tokio::spawn(agentsh_session::Cgroups::clear_stale());
        self.socket.serve(server).await
    }
}

async fn serve_stream(
    server: Arc<Server>,
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    origin: PeerOrigin,
    slot: Slot,
    files: PassedFds,
    pid: Option<u32>,
) {
    let patience = server.engine.config.api.read_timeout;
    let connection =
        Arc::new(ApiConnection { server, origin, files, pid, has_caller: false.into(), _slot: slot });
    let service = hyper::service::service_fn(|request| {
        let connection = Arc::clone(&connection);
        async move { Ok::<_, Infallible>(server::answer(connection, request).await) }
    });
    let mut http = auto::Builder::new(TokioExecutor::new());
    http.http1().timer(TokioTimer::new()).header_read_timeout(patience).max_buf_size(MAX_HEAD_BYTES);
    http.http2().max_concurrent_streams(MAX_CALLS_PER_CONNECTION).auto_date_header(false);
    let stays_anonymous = async {
        tokio::time::sleep(patience).await;
        if connection.has_caller.load(Ordering::Relaxed) {
            std::future::pending::<()>().await;
        }
    };
    // A client that hangs up or talks nonsense ends its own connection, and nothing else.
    tokio::select! {
        biased;
        _ = http.serve_connection_with_upgrades(TokioIo::new(stream), service) => {}
        () = stays_anonymous => {}
    }
}
