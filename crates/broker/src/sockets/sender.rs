//! Who a peer with `SO_PASSCRED` is told has sent a message. Chromium learns its children's ids that way.
//!
//! The kernel names the process that makes the call. So the caller makes it where that is safe, and
//! otherwise we name the caller, which takes `CAP_SYS_ADMIN`.

use std::os::fd::AsFd;
use std::os::unix::net::UnixDatagram;
use std::sync::LazyLock;
use std::sync::atomic::Ordering::SeqCst;

use agentsh_sys::procfs;
use rustix::io::Result;
use rustix::net::{
    AddressFamily, SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketType, UCred, sockopt,
};
use rustix::thread::CapabilitySet;

use super::{Socket, SocketBroker};
use crate::call::Reply;
use crate::credentials::with_capabilities;

const NAMING_OTHERS: CapabilitySet =
    CapabilitySet::SYS_ADMIN.union(CapabilitySet::SETUID).union(CapabilitySet::SETGID);

/// Tried with the id of a broker's thread, which is not that of its process.
static CAN_NAME_OTHERS: LazyLock<bool> = LazyLock::new(|| {
    let Ok((sender, _receiver)) = UnixDatagram::pair() else { return false };
    let mut space = [std::mem::MaybeUninit::uninit(); rustix::cmsg_space!(ScmCredentials(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    let (uid, gid) = (rustix::process::getuid(), rustix::process::getgid());
    control.push(SendAncillaryMessage::ScmCredentials(UCred { pid: rustix::thread::gettid(), uid, gid }));
    let send = || rustix::net::sendmsg(sender.as_fd(), &[], &mut control, SendFlags::DONTWAIT);
    with_capabilities(NAMING_OTHERS, send).is_ok()
});

impl Socket {
    /// Whether the kernel takes no address from a message that is sent through it.
    fn has_one_peer(&self) -> bool {
        self.family == AddressFamily::UNIX
            && matches!(sockopt::socket_type(&self.file), Ok(SocketType::STREAM | SocketType::SEQPACKET))
    }

    /// Runs `send`, whose control data has [`Caller::sender_credentials`] if this is a unix socket.
    pub(super) fn naming_the_sender<T>(&self, send: impl FnOnce() -> Result<T>) -> Result<T> {
        if self.family == AddressFamily::UNIX { with_capabilities(NAMING_OTHERS, send) } else { send() }
    }
}

impl SocketBroker<'_> {
    /// `clone`, for a new process that shares the caller's descriptors.
    pub(crate) fn share_descriptors(&self) -> Result<Reply> {
        self.session.shares_descriptors.store(true, SeqCst);
        Ok(Reply::Continue)
    }

    /// Whether a send through `number`, which was just seen to be `socket`, has nothing to judge and can continue.
    /// Nobody else may be able to put another socket there, so we look again once that is sure.
    pub(super) fn may_send_itself(&self, number: i32, socket: &Socket) -> bool {
        self.session.wiring.has_listener()
            && socket.has_one_peer()
            && procfs::is_sole_thread(self.call.thread())
            && !self.session.shares_descriptors.load(SeqCst)
            && self.socket(number).is_ok_and(|socket| socket.has_one_peer())
    }

    /// A `struct ucred`.
    pub(super) fn sender_credentials(&self) -> Result<[u32; 3]> {
        let pid = if *CAN_NAME_OTHERS { self.process()?.cast_unsigned() } else { std::process::id() };
        let (user, group) = self.real_ids();
        Ok([pid, user, group])
    }
}
