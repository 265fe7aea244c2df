//! Who is at the other end of the unix socket.

use std::io;
use std::os::fd::AsFd;
use std::sync::LazyLock;
use std::time::Duration;

use agentsh_broker::Identity;
use agentsh_sys::sockets::{next_sender, peer_credentials_are_real, peer_groups};
use rustix::net::sockopt::set_socket_passcred;
use tokio::io::Interest;
use tokio::net::UnixStream;

const FIRST_BYTES_WAIT: Duration = Duration::from_secs(10);

pub async fn identify(stream: &UnixStream) -> io::Result<Identity> {
    static KERNEL_KNOWS: LazyLock<bool> = LazyLock::new(peer_credentials_are_real);
    let (pid, user) = if *KERNEL_KNOWS {
        let peer = stream.peer_cred()?;
        (peer.pid(), Identity { uid: peer.uid(), gid: peer.gid(), groups: peer_groups(stream.as_fd())? })
    } else {
        tokio::time::timeout(FIRST_BYTES_WAIT, first_sender(stream)).await??
    };
    // Only a broker could have made this one, for a session that found some other way here.
    if pid == Some(std::process::id().cast_signed()) {
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    Ok(user)
}

/// gVisor knows who sent a message, if either end had `SO_PASSCRED` by then. Our own clients do.
async fn first_sender(stream: &UnixStream) -> io::Result<(Option<i32>, Identity)> {
    set_socket_passcred(stream, true)?;
    let sender = stream.async_io(Interest::READABLE, || Ok(next_sender(stream.as_fd())?)).await?;
    let sender = sender.ok_or(io::ErrorKind::PermissionDenied)?;
    set_socket_passcred(stream, false)?;
    // The process may have gone by now, so its groups are those of its account.
    Ok((Some(sender.pid), Identity { gid: sender.gid, ..agentsh_session::identity(sender.uid) }))
}
