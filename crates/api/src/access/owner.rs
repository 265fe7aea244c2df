//! The socket at the far end of a TCP connection, if it is on this machine.

use std::io;
use std::net::{IpAddr, SocketAddr};

use agentsh_sys::tcp_table::{self, ESTABLISHED, FIN_WAIT1, FIN_WAIT2, LISTEN, SYN_SENT};
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink};

const SOCK_DIAG_BY_FAMILY: u16 = 20;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum FarEnd {
    OwnedBy(u32),
    /// The kernel shows a socket that has been closed as root's.
    Closed,
    NotHere,
}

impl FarEnd {
    fn new(state: u8, uid: u32, inode: u64) -> Self {
        match state {
            ESTABLISHED | FIN_WAIT1 | FIN_WAIT2 if inode != 0 => Self::OwnedBy(uid),
            // A look-up that finds no connection falls back to whatever listens on that port.
            LISTEN => Self::NotHere,
            _ => Self::Closed,
        }
    }
}

pub fn canonical(address: SocketAddr) -> SocketAddr {
    SocketAddr::new(address.ip().to_canonical(), address.port())
}

/// The socket at `theirs` that is connected to `ours`.
pub fn far_end(theirs: SocketAddr, ours: SocketAddr) -> io::Result<FarEnd> {
    let (theirs, ours) = (canonical(theirs), canonical(ours));
    // The table is slow to read, but it has sockets that are bound to a device, and needs no module.
    match ask_kernel(theirs, ours) {
        Some(FarEnd::NotHere) | None => search_table(theirs, ours),
        Some(found) => Ok(found),
    }
}

fn ask_kernel(theirs: SocketAddr, ours: SocketAddr) -> Option<FarEnd> {
    const LENGTH: u32 = 72;
    let padded = |address: SocketAddr| match address.ip() {
        IpAddr::V4(ip) => [&ip.octets()[..], &[0; 12]].concat(),
        IpAddr::V6(ip) => ip.octets().to_vec(),
    };
    let family = if theirs.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 };
    // An `nlmsghdr`, then an `inet_diag_req_v2`: in any state, on no device, with any cookie.
    let request = [
        &LENGTH.to_ne_bytes()[..],
        &SOCK_DIAG_BY_FAMILY.to_ne_bytes(),
        &(libc::NLM_F_REQUEST as u16).to_ne_bytes(),
        &[0; 8],
        &[family as u8, libc::IPPROTO_TCP as u8, 0, 0],
        &[0xff; 4],
        &theirs.port().to_be_bytes(),
        &ours.port().to_be_bytes(),
        &padded(theirs),
        &padded(ours),
        &[0; 4],
        &[0xff; 8],
    ]
    .concat();
    let protocol = Some(netlink::SOCK_DIAG);
    let socket =
        rustix::net::socket_with(AddressFamily::NETLINK, SocketType::DGRAM, SocketFlags::CLOEXEC, protocol)
            .ok()?;
    // Once it is connected, nobody but the kernel can send to it.
    rustix::net::connect(&socket, &netlink::SocketAddrNetlink::new(0, 0)).ok()?;
    rustix::net::send(&socket, &request, SendFlags::empty()).ok()?;
    let mut reply = [0; 512];
    let (length, _) = rustix::net::recv(&socket, &mut reply, RecvFlags::DONTWAIT).ok()?;
    // An `nlmsghdr`, then an `inet_diag_msg`.
    let message = reply[..length].get(16..88).filter(|_| reply[4..6] == SOCK_DIAG_BY_FAMILY.to_ne_bytes())?;
    let words = message.as_chunks().0;
    Some(FarEnd::new(message[1], u32::from_ne_bytes(words[16]), u32::from_ne_bytes(words[17]).into()))
}

fn search_table(theirs: SocketAddr, ours: SocketAddr) -> io::Result<FarEnd> {
    let row = tcp_table::read()?.into_iter().find(|row| (row.local, row.remote) == (theirs, ours));
    Ok(row.map_or(FarEnd::NotHere, |row| FarEnd::new(row.state, row.uid, row.inode)))
}

/// The sockets of this machine that are in the middle of connecting to `port`.
pub fn dialling(port: u16) -> io::Result<Vec<SocketAddr>> {
    let rows =
        tcp_table::read()?.into_iter().filter(|row| row.state == SYN_SENT && row.remote.port() == port);
    Ok(rows.map(|row| row.local).collect())
}

#[cfg(test)]
mod tests {
    use std::net::{Shutdown, TcpListener, TcpStream};

    use super::*;

    #[test]
    fn both_ways_of_asking_find_the_owner_until_the_socket_is_closed() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let ours = listener.local_addr().unwrap();
        let client = TcpStream::connect(ours).unwrap();
        let (_accepted, theirs) = listener.accept().unwrap();
        let answers = || [ask_kernel(theirs, ours).unwrap(), search_table(theirs, ours).unwrap()];
        let owned = [FarEnd::OwnedBy(rustix::process::geteuid().as_raw()); 2];
        assert_eq!(answers(), owned);
        client.shutdown(Shutdown::Write).unwrap();
        assert_eq!(answers(), owned);
        drop(client);
        assert_eq!(answers(), [FarEnd::Closed; 2]);
        assert_eq!(far_end(ours, ([127, 0, 0, 1], 1).into()).unwrap(), FarEnd::NotHere);
    }
}
