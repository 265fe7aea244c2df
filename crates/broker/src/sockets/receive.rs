//! Replies from the session's resolver.
//!
//! musl and c-ares drop a reply whose source is not the nameserver that they asked, and without
//! root we cannot send from that address. So on a socket that has asked, we receive for the caller
//! and report the source that it expects. Every other receive continues, as it grants nothing.

use std::collections::VecDeque;
use std::net::SocketAddr;

use rustix::fs::{OFlags, Stat, fcntl_getfl};
use rustix::io::{Errno, Result};
use rustix::net::RecvFlags;

use super::internet::encode;
use super::{Socket, SocketBroker};
use crate::call::Reply;

const MAX_REMEMBERED: usize = 1024;
const MAX_DATAGRAM: u64 = 65_535;

#[derive(Clone, Copy)]
struct DnsQuestion {
    /// The socket's inode number.
    socket: u64,
    resolver: SocketAddr,
    nameserver: SocketAddr,
}

/// The sockets that have sent to the resolver, oldest first.
#[derive(Default)]
pub struct Resolving(VecDeque<DnsQuestion>);

impl Resolving {
    pub(super) fn note(
        &mut self,
        socket: &Socket,
        resolver: SocketAddr,
        nameserver: SocketAddr,
    ) -> Result<()> {
        let socket = rustix::fs::fstat(&socket.file)?.st_ino;
        self.0.retain(|question| question.socket != socket);
        super::remember(&mut self.0, MAX_REMEMBERED, DnsQuestion { socket, resolver, nameserver });
        Ok(())
    }
}

/// Where in the caller a source address goes, and where its length is.
#[derive(Clone, Copy)]
struct SourceSlot {
    address: u64,
    length: u64,
}

impl SocketBroker<'_> {
    fn asker(&self, number: i32, flags: i32) -> Option<(Socket, DnsQuestion)> {
        if flags & libc::MSG_ERRQUEUE != 0 || self.session.sockets.resolving.lock().0.is_empty() {
            return None;
        }
        let question_of = |stat: &Stat| {
            self.session
                .sockets
                .resolving
                .lock()
                .0
                .iter()
                .rfind(|question| question.socket == stat.st_ino)
                .copied()
        };
        let file = self.descriptor_if(number, |stat| question_of(stat).is_some())?;
        let question = question_of(&rustix::fs::fstat(&file).ok()?)?;
        Some((Socket { family: rustix::net::sockopt::socket_domain(&file).ok()?, file }, question))
    }

    pub(crate) fn receive_from(
        &self,
        number: i32,
        buffer: (u64, u64),
        flags: i32,
        source: (u64, u64),
    ) -> Result<Reply> {
        let Some(asker) = self.asker(number, flags) else { return Ok(Reply::Continue) };
        let (length, _) =
            self.receive(asker, &[buffer], flags, SourceSlot { address: source.0, length: source.1 })?;
        Ok(Reply::Value(length))
    }

    pub(crate) fn receive_message(&self, number: i32, header: u64, flags: i32) -> Result<Reply> {
        let Some(asker) = self.asker(number, flags) else { return Ok(Reply::Continue) };
        let [address, _, parts, part_count] = self.words(header)?;
        if address == 0 {
            return Ok(Reply::Continue);
        }
        let field = |offset: usize| header.wrapping_add(offset as u64);
        let source = SourceSlot { address, length: field(std::mem::offset_of!(libc::msghdr, msg_namelen)) };
        let (length, is_cut) = self.receive(asker, &self.parts(parts, part_count)?, flags, source)?;
        self.call.write(field(std::mem::offset_of!(libc::msghdr, msg_controllen)), &0_u64.to_ne_bytes())?;
        let flags = if is_cut { libc::MSG_TRUNC } else { 0 };
        self.call.write(field(std::mem::offset_of!(libc::msghdr, msg_flags)), &flags.to_ne_bytes())?;
        Ok(Reply::Value(length))
    }

    /// Returns the call's result, and whether the datagram was longer than `parts`.
    fn receive(
        &self,
        (socket, question): (Socket, DnsQuestion),
        parts: &[(u64, u64)],
        flags: i32,
        slot: SourceSlot,
    ) -> Result<(i64, bool)> {
        let room = parts.iter().fold(0_u64, |sum, &(_, length)| sum.saturating_add(length)).min(MAX_DATAGRAM);
        let source_room = u32::from_ne_bytes(self.bytes(slot.length, 4)?.as_chunks().0[0]) as usize;
        let mut data = vec![0; room as usize];
        let asked = RecvFlags::from_bits_retain(flags.cast_unsigned());
        let mut receive =
            |more| rustix::net::recvfrom(&socket.file, &mut data[..], asked | RecvFlags::TRUNC | more);
        let (kept, whole, source) = match receive(RecvFlags::DONTWAIT) {
            Err(Errno::AGAIN)
                if !asked.contains(RecvFlags::DONTWAIT)
                    && !fcntl_getfl(&socket.file)?.contains(OFlags::NONBLOCK) =>
            {
                self.call.will_block().and_then(|()| receive(RecvFlags::empty()))
            }
            outcome => outcome,
        }?;

        let mut rest = &data[..kept];
        for &(address, length) in parts {
            let (part, later) = rest.split_at(rest.len().min(length as usize));
            self.call.write(address, part)?;
            rest = later;
        }
        let source = source.and_then(|source| SocketAddr::try_from(source).ok()).map(|source| {
            let is_resolver = SocketAddr::new(source.ip().to_canonical(), source.port()) == question.resolver;
            encode(if is_resolver { question.nameserver } else { source }, socket.family)
        });
        let source = source.unwrap_or_default();
        self.call.write(slot.address, &source[..source.len().min(source_room)])?;
        self.call.write(slot.length, &(source.len() as u32).to_ne_bytes())?;
        Ok((if asked.contains(RecvFlags::TRUNC) { whole } else { kept } as i64, whole > kept))
    }
}
