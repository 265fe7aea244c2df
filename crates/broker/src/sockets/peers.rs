//! `getpeername`, on a socket that we have sent to the session's proxy or resolver in place of its peer.

use std::collections::VecDeque;
use std::net::SocketAddr;

use rustix::fs::{Stat, fstat};
use rustix::io::{Errno, Result};
use rustix::net::{getpeername, sockopt};

use super::internet::encode;
use super::{Socket, SocketBroker};
use crate::call::Reply;

const MAX_REMEMBERED: usize = 4096;

#[derive(Clone, Copy)]
struct Diverted {
    /// The socket's inode number.
    socket: u64,
    listener: SocketAddr,
    peer: SocketAddr,
}

/// Oldest first.
#[derive(Default)]
pub struct Peers(VecDeque<Diverted>);

impl Peers {
    pub(super) fn note(&mut self, socket: &Socket, listener: SocketAddr, peer: SocketAddr) -> Result<()> {
        super::remember(
            &mut self.0,
            MAX_REMEMBERED,
            Diverted { socket: fstat(&socket.file)?.st_ino, listener, peer },
        );
        Ok(())
    }
}

impl SocketBroker<'_> {
    pub(crate) fn peer_name(&self, number: i32, address: u64, length: u64) -> Result<Reply> {
        let Some(peer) = self.meant_peer(number) else { return Ok(Reply::Continue) };
        let room = i32::from_ne_bytes(self.bytes(length, 4)?.as_chunks().0[0]);
        let room = usize::try_from(room).map_err(|_| Errno::INVAL)?;
        self.call.write(address, &peer[..peer.len().min(room)])?;
        self.call.write(length, &(peer.len() as u32).to_ne_bytes())?;
        Ok(Reply::DONE)
    }

    fn meant_peer(&self, number: i32) -> Option<Vec<u8>> {
        let peers = &self.session.sockets.peers;
        if peers.lock().0.is_empty() {
            return None;
        }
        let find = |stat: &Stat| peers.lock().0.iter().rfind(|it| it.socket == stat.st_ino).copied();
        let file = self.descriptor_if(number, |stat| find(stat).is_some())?;
        let (known, now) =
            (find(&fstat(&file).ok()?)?, SocketAddr::try_from(getpeername(&file).ok()??).ok()?);
        let family = sockopt::socket_domain(&file).ok()?;
        (SocketAddr::new(now.ip().to_canonical(), now.port()) == known.listener)
            .then(|| encode(known.peer, family))
    }
}
