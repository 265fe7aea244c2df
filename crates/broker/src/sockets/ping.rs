//! `ping`, on a host that has no ICMP sockets for ordinary users.
//!
//! No process of a session has `CAP_NET_RAW`. Root gets a raw ICMP socket from us, which can only send echo
//! requests, each to an address that is judged: it cannot be connected, and the filter keeps it from
//! writing its own IP header.

use rustix::io::{Errno, Result};
use rustix::net::{AddressFamily, SocketFlags, SocketType, ipproto, socket_with, sockopt};
use rustix::thread::CapabilitySet;

use super::{Socket, SocketBroker};
use crate::call::Reply;
use crate::caller::Act;
use crate::credentials::with_capabilities;
use crate::interfaces::record::Subject;

const ECHO_REQUEST: u8 = 8;
const ECHO_REQUEST_V6: u8 = 128;

impl Socket {
    pub(super) fn is_raw_ip(&self) -> Result<bool> {
        let is_ip = [AddressFamily::INET, AddressFamily::INET6].contains(&self.family);
        Ok(is_ip && sockopt::socket_type(&self.file)? == SocketType::RAW)
    }
}

impl SocketBroker<'_> {
    /// `socket`, for a blocked family or for raw ICMP.
    pub(crate) fn make_socket(&self, family: i32, kind: i32) -> Result<Reply> {
        let is_blocked = self.session.blocklist.families.iter().any(|it| it.0.0 == family.cast_unsigned());
        let (family, protocol) = match family {
            libc::AF_INET if !is_blocked => (AddressFamily::INET, ipproto::ICMP),
            libc::AF_INET6 if !is_blocked => (AddressFamily::INET6, ipproto::ICMPV6),
            _ => return Err(self.processes.blocked_family(family.cast_unsigned())),
        };
        let mut flags = SocketFlags::CLOEXEC;
        flags.set(SocketFlags::NONBLOCK, kind & libc::SOCK_NONBLOCK != 0);
        let make = || socket_with(family, SocketType::RAW, flags, Some(protocol));
        match (self.file_user() == 0).then(|| with_capabilities(CapabilitySet::NET_RAW, make)) {
            None | Some(Err(Errno::PERM)) => Err(self.refuse(
                Act::new(Subject::Syscall, "socket", b"raw ICMP"),
                "no-capabilities",
                "A program in a session gains no capability. \
                 `ping` needs none where the sysctl net.ipv4.ping_group_range includes the user's group.",
            )),
            Some(made) => {
                Ok(Reply::Descriptor { file: made?, close_on_exec: kind & libc::SOCK_CLOEXEC != 0 })
            }
        }
    }

    /// For what is about to be sent through a raw socket. With no `packet`, for connecting one.
    pub(super) fn require_echo_request(&self, socket: &Socket, packet: &[u8]) -> Result<()> {
        let echo = if socket.family == AddressFamily::INET { ECHO_REQUEST } else { ECHO_REQUEST_V6 };
        if packet.first() == Some(&echo) {
            return Ok(());
        }
        Err(self.refuse(
            Act::new(Subject::Syscall, "send", b"raw ICMP"),
            "no-capabilities",
            "A session's raw socket can only send echo requests, each with its address, as `ping` does.",
        ))
    }
}
