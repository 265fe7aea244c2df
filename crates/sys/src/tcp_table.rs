//! The TCP sockets of this network namespace, as `/proc` lists them.

use std::net::{IpAddr, SocketAddr};

use rustix::io::{Errno, Result};

pub const ESTABLISHED: u8 = 1;
pub const SYN_SENT: u8 = 2;
pub const FIN_WAIT1: u8 = 4;
pub const FIN_WAIT2: u8 = 5;
pub const LISTEN: u8 = 10;

pub struct TcpRow {
    pub local: SocketAddr,
    pub remote: SocketAddr,
    pub state: u8,
    pub uid: u32,
    pub inode: u64,
}

fn address(field: &str) -> Option<SocketAddr> {
    let (ip, port) = field.split_once(':')?;
    let word = |at: usize| u32::from_str_radix(ip.get(at..at + 8)?, 16).ok().map(u32::to_ne_bytes);
    let ip = match ip.len() {
        8 => IpAddr::from(word(0)?),
        _ => IpAddr::from(*[word(0)?, word(8)?, word(16)?, word(24)?].concat().first_chunk::<16>()?),
    };
    Some(SocketAddr::new(ip.to_canonical(), u16::from_str_radix(port, 16).ok()?))
}

fn row(line: &str) -> Option<TcpRow> {
    let fields: Vec<&str> = line.split_ascii_whitespace().take(10).collect();
    let [_, local, remote, state, _, _, _, uid, _, inode] = fields[..] else { return None };
    let (local, remote, state) = (address(local)?, address(remote)?, u8::from_str_radix(state, 16).ok()?);
    Some(TcpRow { local, remote, state, uid: uid.parse().ok()?, inode: inode.parse().ok()? })
}

pub fn read() -> Result<Vec<TcpRow>> {
    let table = |name| crate::procfs::read_at(rustix::fs::CWD, name);
    // A kernel may have no IPv6.
    let ipv6 =
        table("/proc/net/tcp6").or_else(|it| if it == Errno::NOENT { Ok(Vec::new()) } else { Err(it) })?;
    Ok(String::from_utf8_lossy(&[table("/proc/net/tcp")?, ipv6].concat()).lines().filter_map(row).collect())
}
