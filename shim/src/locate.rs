//! Where the daemon listens.

use alloc::string::ToString;
use alloc::vec;
use alloc::vec::Vec;

use crate::sys::{
    Errno, Fd, {self},
};

pub const SYSTEM_SOCKET: &str = "/run/agentsh/agentsh.sock";

/// Where this user's own daemon listens by default. `runtime_folder` is `XDG_RUNTIME_DIR`.
pub fn own_socket(runtime_folder: Option<&[u8]>) -> Vec<u8> {
    match (sys::user_id(), runtime_folder) {
        (0, _) => SYSTEM_SOCKET.into(),
        (_, Some(folder @ [b'/', ..])) => [folder, b"/agentsh/agentsh.sock"].concat(),
        (user, _) => [b"/tmp/agentsh-", user.to_string().as_bytes(), b"/agentsh.sock"].concat(),
    }
}

/// The sockets to try, in order, for a `--server` address. `None` if it names another machine.
///
/// An HTTP address on loopback is what other clients call this machine's daemon.
pub fn candidates(server: Option<&[u8]>, runtime_folder: Option<&[u8]>) -> Option<Vec<Vec<u8>>> {
    let server = server.unwrap_or_default();
    if let Some(path) = server.strip_prefix(b"unix://") {
        return Some(vec![path.to_vec()]);
    }
    let host = server.strip_prefix(b"http://").unwrap_or(server);
    let is_local =
        |name: &&[u8]| host.strip_prefix(*name).is_some_and(|rest| matches!(rest, [] | [b':' | b'/', ..]));
    let mut sockets = vec![SYSTEM_SOCKET.into(), own_socket(runtime_folder)];
    sockets.dedup();
    [&b""[..], b"127.0.0.1", b"localhost", b"[::1]"].iter().any(is_local).then_some(sockets)
}

/// Connects to the first of `sockets` that answers. The error is the first one's.
pub fn connect(sockets: &[Vec<u8>]) -> Result<Fd, Errno> {
    let mut failure = None;
    for path in sockets {
        let outcome = sys::connect(path).and_then(|socket| {
            if is_trusted(socket) {
                return Ok(socket);
            }
            sys::close(socket);
            Err(sys::EACCES)
        });
        match outcome {
            Ok(socket) => return Ok(socket),
            Err(errno) => failure = failure.or(Some(errno)),
        }
    }
    Err(failure.unwrap_or(sys::ENOENT))
}

/// Whether the daemon is root's or our own. A client sends its environment and its files, and
/// anyone can listen in `/tmp`.
///
/// gVisor tells each end that its peer is itself. There the daemon must learn who we are from what we send.
pub fn is_trusted(socket: Fd) -> bool {
    match sys::peer(socket) {
        Ok((process, _)) if process == sys::process_id() => sys::pass_credentials(socket).is_ok(),
        peer => peer.is_ok_and(|(_, user)| user == 0 || user == sys::user_id()),
    }
}

/// Whether this failure to connect means that no daemon is there.
pub fn is_down(errno: Errno) -> bool {
    errno == sys::ENOENT || errno == sys::ECONNREFUSED
}
