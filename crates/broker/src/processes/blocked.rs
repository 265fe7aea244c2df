//! Calls that are refused whatever their arguments. They come here only so that we can say why.

use agentsh_sys as sys;
use rustix::io::Errno;

use super::ProcessBroker;
use crate::blocklist::{BlockAction, Family, Syscall};
use crate::caller::Act;
use crate::interfaces::record::Subject;

impl ProcessBroker<'_> {
    pub(crate) fn blocked_call(&self, number: i64) -> Errno {
        let name = Syscall(number).name();
        let (rule, message) = if self.session.blocks(number) {
            ("blocked-syscalls", "The daemon's config (sandbox.seccomp.syscalls) blocks this system call.")
        } else {
            ("self-protection", "A session cannot use namespaces, mounts or file handles.")
        };
        let errno = self.refuse(Act::new(Subject::Syscall, "syscall", name.as_bytes()), rule, message);
        self.punish(self.session.blocklist.on_block);
        errno
    }

    pub(crate) fn blocked_family(&self, number: u32) -> Errno {
        let errno = self.refuse(
            Act::new(Subject::SocketFamily, "socket", Family(number).name().as_bytes()),
            "blocked-socket-families",
            "The daemon's config (sandbox.seccomp.blocked_socket_families) blocks this kind of socket.",
        );
        let listed = self.session.blocklist.families.iter().find(|(family, _)| family.0 == number);
        self.punish(listed.map_or(BlockAction::Fail, |&(_, action)| action));
        errno
    }

    /// Such a program could not even exit, so it is ended.
    pub(crate) fn foreign_call(&self) -> Errno {
        let act = Act::new(Subject::Syscall, "syscall", b"through the 32-bit interface");
        let errno = self.refuse(act, "foreign-abi", "Only 64-bit programs can be supervised.");
        self.punish(BlockAction::Kill);
        errno
    }

    pub(crate) fn punish(&self, action: BlockAction) {
        if action == BlockAction::Kill && self.call.is_waiting() {
            let _ = sys::signals::send(self.call.thread(), libc::SIGKILL);
        }
    }
}
