//! The socket broker. Both the address and the descriptor could change under a call that
//! continued, so we take the caller's socket and make the call ourselves.

mod api_port;
mod internet;
mod listening;
mod peers;
mod ping;
mod receive;
mod send;
mod sender;
mod unix;

use std::os::fd::{AsFd, OwnedFd};

use agentsh_policy::sockets::SocketOps;
use agentsh_sys as sys;
use parking_lot::Mutex;
use rustix::fs::{self, OFlags};
use rustix::io::{Errno, Result};
use rustix::net::{AddressFamily, netlink, sockopt};

use crate::blocklist::Family;
use crate::call::Reply;
use crate::caller::{Act, Caller};
use crate::files::FileBroker;
use crate::interfaces::record::Subject;
use crate::processes::ProcessBroker;

/// What the socket broker remembers of a session between calls.
#[derive(Default)]
pub struct KnownSockets {
    bound: Mutex<unix::Bound>,
    listening: Mutex<listening::Listening>,
    resolving: Mutex<receive::Resolving>,
    peers: Mutex<peers::Peers>,
    pub last_sender: Mutex<Option<internet::LastSender>>,
}

const MAX_ADDRESS: usize = size_of::<libc::sockaddr_storage>();
const DNS_PORT: u16 = 53;
const DNS_PORT_IS_OURS: &str = "A session cannot stand in for the machine's name server. Use another port.";

broker_type!(SocketBroker { files: FileBroker, processes: ProcessBroker });

struct Socket {
    file: OwnedFd,
    family: AddressFamily,
}

/// Where an allowed call goes.
enum Destination {
    /// `_pin` keeps alive the descriptor that a unix address may name.
    Address {
        address: Vec<u8>,
        _pin: Option<OwnedFd>,
    },
    OurApi,
    /// In place of a daemon's TCP port.
    StandIn(std::net::TcpListener),
}

impl Destination {
    fn as_given(address: Vec<u8>) -> Self {
        Self::Address { address, _pin: None }
    }
}

fn family_of(address: &[u8]) -> Result<i32> {
    address.first_chunk().map(|&bytes| u16::from_ne_bytes(bytes).into()).ok_or(Errno::INVAL)
}

/// Without capabilities, that holds for every kind of netlink socket but one.
fn reaches_only_the_kernel(socket: &Socket) -> bool {
    sockopt::socket_protocol(&socket.file).is_ok_and(|protocol| protocol != Some(netlink::USERSOCK))
}

impl SocketBroker<'_> {
    fn socket(&self, number: i32) -> Result<Socket> {
        let file = self.descriptor(number)?;
        Ok(Socket { family: sockopt::socket_domain(&file)?, file })
    }

    fn address(&self, address: u64, length: i32) -> Result<Vec<u8>> {
        self.bytes(
            address,
            usize::try_from(length).ok().filter(|&length| length <= MAX_ADDRESS).ok_or(Errno::INVAL)?,
        )
    }

    fn destination(&self, socket: &Socket, address: Vec<u8>, op: SocketOps) -> Result<Destination> {
        let family = match family_of(&address)? {
            // This dissolves a connection. In a send, IPv4 takes it for its own family.
            libc::AF_UNSPEC if op == SocketOps::CONNECT => return Ok(Destination::as_given(address)),
            libc::AF_UNSPEC => socket.family.as_raw().into(),
            family => family,
        };
        if socket.family != AddressFamily::UNIX
            && let Some(listener) = api_port::stand_in(socket, &address, family)?
        {
            return Ok(Destination::StandIn(listener));
        }
        match socket.family {
            AddressFamily::UNIX => return self.unix_destination(address, op),
            AddressFamily::NETLINK if reaches_only_the_kernel(socket) => {}
            AddressFamily::INET | AddressFamily::INET6 => {
                return self.internet_destination(socket, address, family, op).map(Destination::as_given);
            }
            // As SMC does, it would reach a host that no rule has been asked about.
            _ if matches!(family, libc::AF_INET | libc::AF_INET6) => return Err(Errno::AFNOSUPPORT),
            other => self.enforce(
                Act::new(Subject::Network, op.name(), Family(other.as_raw().into()).name().as_bytes()),
                &self.live().network.default,
            )?,
        }
        Ok(Destination::as_given(address))
    }

    pub(crate) fn connect(&self, number: i32, address: u64, length: i32) -> Result<Reply> {
        let socket = self.socket(number)?;
        if socket.is_raw_ip()? {
            self.require_echo_request(&socket, &[])?;
        }
        let blocks = !fs::fcntl_getfl(&socket.file)?.contains(OFlags::NONBLOCK);
        let destination = self.destination(&socket, self.address(address, length)?, SocketOps::CONNECT)?;
        // Nothing is logged for a caller that has gone, so nothing is done for it.
        self.verify()?;
        match destination {
            Destination::OurApi => self.connect_to_api(number, blocks)?,
            Destination::StandIn(listener) => self.connect_to_stand_in(&socket, listener)?,
            Destination::Address { address, _pin } => {
                if blocks && socket.family != AddressFamily::UNIX && !internet::is_loopback(&address) {
                    self.call.will_block()?;
                }
                let outcome = sys::sockets::connect(socket.file.as_fd(), &address);
                api_port::confirm(&socket, &address).and(outcome)?;
            }
        }
        Ok(Reply::DONE)
    }

    pub(crate) fn bind(&self, number: i32, address: u64, length: i32) -> Result<Reply> {
        let (socket, address) = (self.socket(number)?, self.address(address, length)?);
        self.verify()?;
        match socket.family {
            AddressFamily::UNIX => self.bind_unix(&socket, &address)?,
            // It could answer the daemon's own look-ups, and so point an allowed name anywhere.
            AddressFamily::INET | AddressFamily::INET6
                if address.get(2..4) == Some(&DNS_PORT.to_be_bytes()[..]) && self.file_user() == 0 =>
            {
                let act = Act::new(Subject::Network, SocketOps::BIND.name(), b"port 53");
                return Err(self.refuse(act, "self-protection", DNS_PORT_IS_OURS));
            }
            _ => sys::sockets::bind(socket.file.as_fd(), &address)?,
        }
        Ok(Reply::DONE)
    }

    pub(crate) fn listen(&self, number: i32, backlog: i32) -> Result<Reply> {
        let socket = self.socket(number)?;
        if socket.family == AddressFamily::UNIX {
            self.judge_listen(&socket)?;
        } else {
            self.session.sockets.listening.lock().add(&socket)?;
        }
        rustix::net::listen(&socket.file, backlog).map(|()| Reply::DONE)
    }
}

/// Adds `item`, in place of the oldest if there are `most` already.
fn remember<T>(items: &mut std::collections::VecDeque<T>, most: usize, item: T) {
    items.drain(..(items.len() + 1).saturating_sub(most));
    items.push_back(item);
}
