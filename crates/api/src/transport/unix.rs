//! The unix socket, and connections on which descriptors can ride.

use std::fs::File;
use std::io::{self};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use agentsh_session::places::{self, lock_path};
use agentsh_session::{Error, Peer};
use agentsh_supervisor::launch::channel::receive_some;
use agentsh_sys::sockets::MAX_DESCRIPTORS;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, Interest, ReadBuf};

use super::RETRY;
use crate::access::PeerOrigin;
use crate::server::Server;

/// The descriptors that have come in on a connection, for the next command to take.
pub type PassedFds = Arc<Mutex<Vec<OwnedFd>>>;

/// The right to listen at a path. Of several daemons that start at once, only one gets it.
pub struct SocketLock {
    path: PathBuf,
    _lock: File,
}

impl SocketLock {
    pub fn take(path: &Path) -> Result<Self, Error> {
        let failed = || Error::io::<io::Error>(format!("listen at {path:?}"));
        let is_root = rustix::process::geteuid().is_root();
        let path = std::path::absolute(path).map_err(failed())?;
        let (folder, name) = path
            .parent()
            .zip(path.file_name())
            .ok_or_else(|| failed()(io::ErrorKind::InvalidFilename.into()))?;
        places::make_own_dir(folder, if is_root { 0o755 } else { 0o700 })?;
        let path = folder.canonicalize().map_err(failed())?.join(name);
        let mut options = File::options();
        options.write(true).create(true).truncate(false).mode(0o600).custom_flags(libc::O_NOFOLLOW);
        let lock = options.open(lock_path(&path)).map_err(failed())?;
        lock.try_lock().map_err(|_| Error::AlreadyServing(path.clone()))?;
        Ok(Self { path, _lock: lock })
    }

    /// Resolved.
    pub fn path(&self) -> &Path {
        &self.path
    }
}

/// Dropping it removes the file.
pub struct ApiSocket {
    listener: tokio::net::UnixListener,
    claim: SocketLock,
}

impl ApiSocket {
    pub fn bind(claim: SocketLock, mode: u32) -> Result<Self, Error> {
        let path = claim.path();
        let failed = || Error::io::<io::Error>(format!("listen at {path:?}"));
        if path.symlink_metadata().is_ok_and(|stale| stale.file_type().is_socket()) {
            std::fs::remove_file(path).map_err(failed())?;
        }
        // Root serves every user, each as themselves. The mode is right from the first instant.
        let is_root = rustix::process::geteuid().is_root();
        let umask = rustix::process::umask((if is_root { 0o111 } else { 0o177 } | !mode & 0o777).into());
        let listener = tokio::net::UnixListener::bind(path);
        rustix::process::umask(umask);
        Ok(Self { listener: listener.map_err(failed())?, claim })
    }

    pub fn path(&self) -> &Path {
        self.claim.path()
    }

    pub async fn serve(&self, server: &Arc<Server>) -> ! {
        loop {
            match self.listener.accept().await {
                Ok((stream, _)) => {
                    let server = Arc::clone(server);
                    tokio::spawn(async move {
                        if let Ok(user) = super::peer::identify(&stream).await {
                            serve_stream(server, stream, Peer::User(user)).await;
                        }
                    });
                }
                Err(_) => tokio::time::sleep(RETRY).await,
            }
        }
    }
}

impl Drop for ApiSocket {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(self.path());
    }
}

/// Serves one end of a socket pair until it closes.
pub async fn serve_connection(server: Arc<Server>, stream: UnixStream, peer: Peer) {
    if let Ok(stream) = stream.set_nonblocking(true).and_then(|()| tokio::net::UnixStream::from_std(stream)) {
        serve_stream(server, stream, peer).await;
    }
}

async fn serve_stream(server: Arc<Server>, stream: tokio::net::UnixStream, peer: Peer) {
    let (origin, files) = (PeerOrigin::Known(peer), PassedFds::default());
    if let Some(slot) = server.take_slot(&origin, None) {
        // gVisor names us as every peer, which is true only of `agentsh run`.
        let pid = stream.peer_cred().ok().and_then(|peer| peer.pid()).map(i32::cast_unsigned);
        let pid = pid.filter(|&pid| pid != std::process::id() || !server.engine.is_daemon());
        let (reader, writer) = stream.into_split();
        let stream = tokio::io::join(FdReader { reader, files: Arc::clone(&files) }, writer);
        super::serve_stream(server, stream, origin, slot, files, pid).await;
    }
}

struct FdReader {
    reader: tokio::net::unix::OwnedReadHalf,
    files: PassedFds,
}

impl AsyncRead for FdReader {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let stream = self.reader.as_ref();
        loop {
            ready!(stream.poll_read_ready(context))?;
            let mut files = self.files.lock();
            let receive = || receive_some(stream, buffer.initialize_unfilled(), &mut files);
            match stream.try_io(Interest::READABLE, receive) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                _ if files.len() > MAX_DESCRIPTORS => {
                    return Poll::Ready(Err(io::Error::other("too many descriptors")));
                }
                outcome => return Poll::Ready(outcome.map(|count| buffer.advance(count))),
            }
        }
    }
}
