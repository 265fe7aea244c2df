//! The unix socket, and connections on which descriptors can ride.

use std::fs::File;
use std::io::{self, IoSlice};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use agentsh_supervisor::launch::channel::{MAX_DESCRIPTORS, receive_some};
use agentsh_supervisor::{Identity, peer_groups};
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::service::TowerToHyperService;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf};

use crate::engine::{Engine, Peer};
use crate::proto::sessions_server::SessionsServer;
use crate::service::Service;
use crate::{Error, places};

/// Above the kernel's limit on arguments and environment together.
const MAX_REQUEST_BYTES: usize = 16 << 20;
const MAX_CALLS_PER_CONNECTION: u32 = 256;

pub(crate) fn lock_path(socket: &Path) -> PathBuf {
    socket.with_added_extension("lock")
}

/// The daemon's socket. Dropping it removes the file.
pub struct Listener {
    socket: tokio::net::UnixListener,
    path: PathBuf,
    /// Held for the daemon's life, so that of several that start at once only one stays.
    _lock: File,
}

impl Listener {
    /// Makes the folder for a socket, and returns the socket's resolved path.
    pub fn place(path: &Path) -> Result<PathBuf, Error> {
        let failed = || Error::io::<io::Error>(format!("listen at {path:?}"));
        let is_root = rustix::process::geteuid().is_root();
        let path = std::path::absolute(path).map_err(failed())?;
        let (folder, name) = path
            .parent()
            .zip(path.file_name())
            .ok_or_else(|| failed()(io::ErrorKind::InvalidFilename.into()))?;
        places::make_own_dir(folder, if is_root { 0o755 } else { 0o700 })?;
        Ok(folder.canonicalize().map_err(failed())?.join(name))
    }

    pub fn bind(path: PathBuf) -> Result<Self, Error> {
        let failed = || Error::io::<io::Error>(format!("listen at {path:?}"));
        let is_root = rustix::process::geteuid().is_root();
        let mut options = File::options();
        options.write(true).create(true).truncate(false).mode(0o600).custom_flags(libc::O_NOFOLLOW);
        let lock = options.open(lock_path(&path)).map_err(failed())?;
        lock.try_lock().map_err(|_| Error::AlreadyServing(path.clone()))?;
        if path.symlink_metadata().is_ok_and(|stale| stale.file_type().is_socket()) {
            std::fs::remove_file(&path).map_err(failed())?;
        }
        // Root serves every user, each as themselves. The mode is right from the first instant.
        let umask = rustix::process::umask(if is_root { 0o111 } else { 0o177 }.into());
        let socket = tokio::net::UnixListener::bind(&path);
        rustix::process::umask(umask);
        Ok(Self { socket: socket.map_err(failed())?, path, _lock: lock })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub async fn serve(&self, engine: &Arc<Engine>) -> ! {
        loop {
            match self.socket.accept().await.and_then(|(stream, _)| identify(stream)) {
                Ok((stream, user)) => {
                    drop(tokio::spawn(serve_stream(Arc::clone(engine), stream, Peer::User(user))))
                }
                // Most likely we are out of descriptors, and trying again at once would spin.
                Err(_) => tokio::time::sleep(Duration::from_millis(20)).await,
            }
        }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(&self.path);
    }
}

fn identify(stream: tokio::net::UnixStream) -> io::Result<(tokio::net::UnixStream, Identity)> {
    let peer = stream.peer_cred()?;
    // Only a broker could have made this one, for a session that found some other way here.
    if peer.pid() == Some(std::process::id().cast_signed()) {
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    let groups = peer_groups(stream.as_fd())?;
    Ok((stream, Identity { uid: peer.uid(), gid: peer.gid(), groups }))
}

/// Serves one end of a socket pair until it closes.
pub async fn serve_connection(engine: Arc<Engine>, stream: UnixStream, peer: Peer) {
    if let Ok(stream) = stream.set_nonblocking(true).and_then(|()| tokio::net::UnixStream::from_std(stream)) {
        serve_stream(engine, stream, peer).await;
    }
}

async fn serve_stream(engine: Arc<Engine>, stream: tokio::net::UnixStream, peer: Peer) {
    let files = Arc::default();
    let service = SessionsServer::new(Service { engine, peer, files: Arc::clone(&files) })
        .max_decoding_message_size(MAX_REQUEST_BYTES);
    let mut http = hyper::server::conn::http2::Builder::new(TokioExecutor::new());
    http.max_concurrent_streams(MAX_CALLS_PER_CONNECTION).auto_date_header(false);
    // A client that hangs up or talks nonsense ends its own connection, and nothing else.
    let _ = http
        .serve_connection(TokioIo::new(Connection { stream, files }), TowerToHyperService::new(service))
        .await;
}

struct Connection {
    stream: tokio::net::UnixStream,
    files: Arc<Mutex<Vec<OwnedFd>>>,
}

impl AsyncRead for Connection {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        loop {
            ready!(self.stream.poll_read_ready(context))?;
            let mut files = self.files.lock();
            match self.stream.try_io(Interest::READABLE, || {
                receive_some(&self.stream, buffer.initialize_unfilled(), &mut files)
            }) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                _ if files.len() > MAX_DESCRIPTORS => {
                    return Poll::Ready(Err(io::Error::other("too many descriptors")));
                }
                outcome => return Poll::Ready(outcome.map(|count| buffer.advance(count))),
            }
        }
    }
}

impl AsyncWrite for Connection {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(context, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write_vectored(context, parts)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
