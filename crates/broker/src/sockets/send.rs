//! Sends that carry an address, or might.

use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use agentsh_policy::sockets::SocketOps;
use agentsh_sys as sys;
use rustix::io::{Errno, Result};
use rustix::net::{AddressFamily, SocketType, sockopt};

use super::{Destination, MAX_ADDRESS, Socket, SocketBroker};
use crate::call::Reply;
use crate::caller::MAX_PARTS;

/// How much of a stream we copy at a time.
const STREAM_CHUNK: usize = 256 << 10;
const MAX_DATAGRAM: usize = 8 << 20;
const MAX_CONTROL: u64 = 128 << 10;
const CONTROL_HEADER: usize = size_of::<libc::cmsghdr>();

/// One message, with its data still in the caller as (address, length) parts.
struct Message {
    address: Vec<u8>,
    parts: Vec<(u64, u64)>,
    control: Vec<u8>,
}

impl SocketBroker<'_> {
    pub(crate) fn send_to(
        &self,
        number: i32,
        data: (u64, u64),
        flags: i32,
        address: (u64, i32),
    ) -> Result<Reply> {
        let socket = self.socket(number)?;
        let message =
            Message { address: self.address(address.0, address.1)?, parts: vec![data], control: Vec::new() };
        self.send(&socket, message, flags).map(|sent| Reply::Value(sent as i64))
    }

    pub(crate) fn send_message(&self, number: i32, header: u64, flags: i32) -> Result<Reply> {
        let socket = self.socket(number)?;
        if self.may_send_itself(number, &socket) {
            return Ok(Reply::Continue);
        }
        self.send(&socket, self.message(header)?, flags).map(|sent| Reply::Value(sent as i64))
    }

    pub(crate) fn send_messages(&self, number: i32, headers: u64, count: u32, flags: i32) -> Result<Reply> {
        let socket = self.socket(number)?;
        if self.may_send_itself(number, &socket) {
            return Ok(Reply::Continue);
        }
        let mut done = 0;
        while done < u64::from(count).min(MAX_PARTS) {
            let header = headers.wrapping_add(done * size_of::<libc::mmsghdr>() as u64);
            let outcome = self.message(header).and_then(|message| {
                let length = message.length();
                let sent = self.send(&socket, message, flags)?;
                self.call.write(
                    header.wrapping_add(size_of::<libc::msghdr>() as u64),
                    &(sent as u32).to_ne_bytes(),
                )?;
                Ok(sent == length)
            });
            match outcome {
                Err(errno) if done == 0 => return Err(errno),
                Err(_) => break,
                Ok(true) => done += 1,
                Ok(false) => return Ok(Reply::Value(done.cast_signed() + 1)),
            }
        }
        Ok(Reply::Value(done.cast_signed()))
    }

    fn message(&self, header: u64) -> Result<Message> {
        let [address, address_length, parts, part_count, control, control_length] = self.words(header)?;
        if control_length > MAX_CONTROL {
            return Err(Errno::NOBUFS);
        }
        let address_length = if address == 0 { 0 } else { (address_length as i32).min(MAX_ADDRESS as i32) };
        Ok(Message {
            address: self.address(address, address_length)?,
            parts: self.parts(parts, part_count)?,
            control: self.bytes(control, control_length as usize)?,
        })
    }

    fn send(&self, socket: &Socket, mut message: Message, flags: i32) -> Result<usize> {
        let destination = match std::mem::take(&mut message.address) {
            address if address.is_empty() => Destination::as_given(address),
            address => self.destination(socket, address, SocketOps::SENDTO)?,
        };
        let Destination::Address { address, _pin } = destination else { return Err(Errno::PROTOTYPE) };
        let (control, _files) = self.translate_control(socket, &message.control)?;
        let kind = sockopt::socket_type(&socket.file)?;
        let (is_stream, is_raw) =
            (kind == SocketType::STREAM, kind == SocketType::RAW && socket.is_raw_ip()?);
        let length = message.length();
        if !is_stream && length > MAX_DATAGRAM {
            return Err(Errno::MSGSIZE);
        }

        let chunk = if is_stream { STREAM_CHUNK } else { MAX_DATAGRAM };
        let mut sent = 0;
        loop {
            // The address, the descriptors and a fast open belong to the first bytes alone.
            let rest;
            let (address, control, flags) = match sent {
                0 => (address.as_slice(), control.as_slice(), flags),
                _ => {
                    rest = self.translate_control(socket, &[])?.0;
                    (&[][..], rest.as_slice(), flags & !libc::MSG_FASTOPEN)
                }
            };
            let wanted = chunk.min(length - sent);
            let data = self.gather(&message.parts, sent, wanted);
            match data.and_then(|data| {
                if is_raw {
                    self.require_echo_request(socket, &data)?;
                }
                let flags = flags | libc::MSG_NOSIGNAL;
                socket.naming_the_sender(|| {
                    sys::sockets::send(socket.file.as_fd(), address, &data, control, flags)
                })
            }) {
                Ok(count) if count == wanted && sent + count < length => sent += count,
                Ok(count) => return Ok(sent + count),
                Err(_) if sent > 0 => return Ok(sent),
                Err(errno) => {
                    if errno == Errno::PIPE && is_stream && flags & libc::MSG_NOSIGNAL == 0 {
                        sys::signals::send_to_thread(self.process()?, self.call.thread(), libc::SIGPIPE)?;
                    }
                    return Err(errno);
                }
            }
        }
    }

    fn gather(&self, parts: &[(u64, u64)], skip: usize, wanted: usize) -> Result<Vec<u8>> {
        let (mut data, mut skip) = (Vec::new(), skip as u64);
        for &(start, length) in parts {
            let skipped = skip.min(length);
            skip -= skipped;
            let taken = (length - skipped).min((wanted - data.len()) as u64);
            data.extend(self.bytes(start.wrapping_add(skipped), taken as usize)?);
        }
        // By now its id may name another program, whose memory is not ours to send.
        self.verify().map(|()| data)
    }

    /// Rewrites control data for our own process: descriptors become our copies of them, and
    /// credentials the caller's. Left alone, those would be the daemon's real user.
    fn translate_control(&self, socket: &Socket, given: &[u8]) -> Result<(Vec<u8>, Vec<OwnedFd>)> {
        let (mut control, mut files) = (Vec::new(), Vec::new());
        if socket.family != AddressFamily::UNIX {
            return require_no_route(given).map(|()| (given.to_vec(), files));
        }
        let mut append = |kind: i32, data: &[u8]| {
            control.extend((CONTROL_HEADER + data.len()).to_ne_bytes());
            control.extend(
                [libc::SOL_SOCKET, kind].into_iter().flat_map(i32::to_ne_bytes).chain(data.iter().copied()),
            );
            control.resize(control.len().next_multiple_of(8), 0);
        };
        for (level, kind, data) in control_messages(given)? {
            match (level, kind) {
                (libc::SOL_SOCKET, libc::SCM_RIGHTS) => {
                    let first = files.len();
                    for &number in data.as_chunks().0 {
                        files.push(self.descriptor(i32::from_ne_bytes(number))?);
                        if files.len() > agentsh_sys::sockets::MAX_DESCRIPTORS {
                            return Err(Errno::INVAL);
                        }
                    }
                    append(
                        kind,
                        &files[first..]
                            .iter()
                            .flat_map(|file: &OwnedFd| file.as_raw_fd().to_ne_bytes())
                            .collect::<Vec<_>>(),
                    );
                }
                (libc::SOL_SOCKET, libc::SCM_CREDENTIALS) => {}
                (libc::SOL_SOCKET, _) => return Err(Errno::INVAL),
                _ => {}
            }
        }
        let credentials = self.sender_credentials()?;
        append(libc::SCM_CREDENTIALS, credentials.map(u32::to_ne_bytes).as_flattened());
        Ok((control, files))
    }
}

/// The level, kind and data of each.
fn control_messages(mut given: &[u8]) -> Result<Vec<(i32, i32, &[u8])>> {
    let mut messages = Vec::new();
    while let Some((header, _)) = given.split_first_chunk::<CONTROL_HEADER>() {
        let length = u64::from_ne_bytes(header.as_chunks().0[0]) as usize;
        let [level, kind] = [2, 3].map(|index| i32::from_ne_bytes(header.as_chunks().0[index]));
        messages.push((level, kind, given.get(CONTROL_HEADER..length).ok_or(Errno::INVAL)?));
        given = given.get(length.next_multiple_of(8)..).unwrap_or_default();
    }
    Ok(messages)
}

/// A source route, or a further SCTP address, would send a packet to some other host than was judged.
fn require_no_route(control: &[u8]) -> Result<()> {
    let routes = |&(level, kind, _): &(i32, i32, &[u8])| {
        matches!(
            (level, kind),
            (libc::IPPROTO_IP, libc::IP_RETOPTS)
                | (libc::IPPROTO_IPV6, libc::IPV6_RTHDR | libc::IPV6_2292RTHDR)
                | (libc::IPPROTO_SCTP, _)
        )
    };
    if control_messages(control)?.iter().any(routes) { Err(Errno::PERM) } else { Ok(()) }
}

impl Message {
    /// As in the kernel, one call moves at most 2 GiB.
    fn length(&self) -> usize {
        self.parts.iter().fold(0_u64, |sum, &(_, length)| sum.saturating_add(length)).min(i32::MAX as u64)
            as usize
    }
}
