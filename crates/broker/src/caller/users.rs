//! Callers that change their user, their groups or their capabilities.

use agentsh_sys::Pid;
use rustix::io::{Errno, Result};
use rustix::thread::CapabilitySet;

use crate::call::Reply;
use crate::caller::Caller;
use crate::credentials::{Assumed, Credentials, as_session};

impl Caller<'_> {
    /// Runs `serve`, which is to answer the call `number`, with the caller's credentials.
    pub(crate) fn as_itself(&self, number: i64, serve: impl FnOnce() -> Result<Reply>) -> Result<Reply> {
        // The kernel makes these itself. Judging one may begin a step, or a package check.
        let continues = matches!(number, libc::SYS_execve | libc::SYS_execveat);
        self.session
            .users
            .acting_for(self.call.thread(), || if continues { as_session(serve) } else { serve() })
    }

    /// One of [`crate::syscalls::ID_CHANGES`], which the kernel judges.
    pub(crate) fn change_ids(&self, number: i64, ids: [u32; 3]) -> Result<Reply> {
        let owner = &self.session.owner;
        let (count, own) = match number {
            libc::SYS_setuid | libc::SYS_setfsuid => (1, owner.uid),
            libc::SYS_setreuid => (2, owner.uid),
            libc::SYS_setresuid => (3, owner.uid),
            libc::SYS_setgid | libc::SYS_setfsgid => (1, owner.gid),
            libc::SYS_setregid => (2, owner.gid),
            libc::SYS_setresgid => (3, owner.gid),
            _ => (0, 0),
        };
        // `make` and others set the ids that they have already, for each process that they start.
        if count == 0 || ids[..count].iter().any(|&id| id != own && id != u32::MAX) {
            self.session.users.expect_change();
        }
        Ok(Reply::Continue)
    }

    /// Its real user and group.
    pub(crate) fn real_ids(&self) -> (u32, u32) {
        let owner = || (self.session.owner.uid, rustix::process::getegid().as_raw());
        Assumed::current().map_or_else(owner, |it| (it.caller.user.real, it.caller.group.real))
    }

    /// The user that files go by.
    pub(crate) fn file_user(&self) -> u32 {
        Assumed::current().map_or(self.session.owner.uid, |it| it.caller.user.filesystem)
    }

    /// The kernel's own check, for a signal that we might send. It would go by our real user, who is root.
    pub(crate) fn may_signal(&self, target: Pid, signal: i32) -> Result<()> {
        if !self.session.users.may_differ() || signal == libc::SIGCONT {
            return Ok(());
        }
        let (own, other) = (Credentials::of(self.call.thread())?, Credentials::of(target)?.user);
        let is_same =
            [own.user.real, own.user.effective].iter().any(|id| [other.real, other.saved].contains(id));
        if is_same || own.capabilities.contains(CapabilitySet::KILL) { Ok(()) } else { Err(Errno::PERM) }
    }

    /// Runs `open`, which looks into the folder at `path`. A process that has changed its user can still
    /// look into its own `/proc/PID/fd`, which is root's by then.
    pub(crate) fn opening_in<T>(&self, path: &[u8], open: impl Fn() -> Result<T>) -> Result<T> {
        let is_own = || {
            path == b"/proc/self/fd"
                || self.process().is_ok_and(|own| path == format!("/proc/{own}/fd").as_bytes())
        };
        match open() {
            Err(Errno::ACCESS) if is_own() => as_session(open),
            outcome => outcome,
        }
    }
}
