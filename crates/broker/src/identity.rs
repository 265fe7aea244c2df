//! Whose rights a session has, and how a process or a thread of ours takes them on.

use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;
use std::process::Command;
use std::sync::LazyLock;

use agentsh_sys as sys;
use rustix::io::{Errno, Result};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, UCred};
use rustix::process::{Gid, Uid};
use rustix::thread::{self, CapabilitySet, CapabilitySets};
use serde::{Deserialize, Serialize};

const FILE_WORK: CapabilitySet = CapabilitySet::CHOWN
    .union(CapabilitySet::DAC_OVERRIDE)
    .union(CapabilitySet::FOWNER)
    .union(CapabilitySet::FSETID);
/// To become another user, and to signal those who have.
const USER_CHANGES: CapabilitySet =
    CapabilitySet::SETUID.union(CapabilitySet::SETGID).union(CapabilitySet::KILL);
/// To bind a port below 1024, and for PAM, which fails if root cannot write to the kernel's audit log.
const SERVICES: CapabilitySet = CapabilitySet::NET_BIND_SERVICE.union(CapabilitySet::AUDIT_WRITE);

/// All that root keeps in a session. The brokers can read the calls of a process that has changed its user
/// only with `CAP_SYS_PTRACE`.
pub(crate) fn root_capabilities() -> CapabilitySet {
    static KEPT: LazyLock<CapabilitySet> = LazyLock::new(|| {
        let ours = thread::capabilities(None).map_or(CapabilitySet::empty(), |sets| sets.permitted);
        let can_follow =
            rustix::process::getuid().is_root() && ours.contains(USER_CHANGES | CapabilitySet::SYS_PTRACE);
        ours & (FILE_WORK | SERVICES | if can_follow { USER_CHANGES } else { CapabilitySet::empty() })
    });
    *KEPT
}

/// Whether the daemon can look into a process whatever its user, and although it is not dumpable.
pub fn can_inspect_all() -> bool {
    thread::capabilities(None).is_ok_and(|sets| sets.permitted.contains(CapabilitySet::SYS_PTRACE))
}

pub fn root_can_change_user() -> bool {
    root_capabilities().contains(USER_CHANGES)
}

fn keep_only(kept: CapabilitySet) -> Result<()> {
    thread::set_capabilities(
        None,
        CapabilitySets { effective: kept, permitted: kept, inheritable: CapabilitySet::empty() },
    )
}

/// Takes all but `kept` out of what an exec can grant.
fn bound_capabilities(kept: CapabilitySet) -> Result<()> {
    for number in 0..u64::BITS {
        let capability = CapabilitySet::from_bits_retain(1 << number);
        match (!kept.contains(capability)).then(|| thread::remove_capability_from_bounding_set(capability)) {
            // The kernel knows no such number.
            Some(Err(Errno::INVAL)) => break,
            outcome => outcome.transpose()?,
        };
    }
    Ok(())
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
}

impl Identity {
    pub fn current() -> Result<Self> {
        Ok(Self {
            uid: rustix::process::geteuid().as_raw(),
            gid: rustix::process::getegid().as_raw(),
            groups: rustix::process::getgroups()?.into_iter().map(Gid::as_raw).collect(),
        })
    }

    /// Makes a single-threaded process this user for good.
    pub fn assume(&self) -> Result<()> {
        let kept = self.capabilities();
        // Under `no_new_privs` no exec grants any. But one whose file names a capability outside this set
        // fails, as that of `ping` would.
        let _ = bound_capabilities(root_capabilities() | CapabilitySet::NET_RAW);
        self.switch(true)?;
        keep_only(kept)?;
        thread::set_no_new_privs(true)
    }

    /// As [`Self::assume`], but a setuid program will make it root, with what root keeps in a session.
    /// Landlock and seccomp then ask for `CAP_SYS_ADMIN`, which it has until [`Self::finish_assuming`].
    pub fn assume_with_setuid(&self) -> Result<()> {
        bound_capabilities(root_capabilities())?;
        thread::set_keep_capabilities(true)?;
        self.switch(true)?;
        thread::set_keep_capabilities(false)?;
        keep_only(CapabilitySet::SYS_ADMIN)
    }

    pub fn finish_assuming(&self) -> Result<()> {
        keep_only(CapabilitySet::empty())
    }

    /// A program to run as this user, outside any session. The daemon must be root.
    pub fn command(&self, program: &str) -> Command {
        let (mut command, groups) = (Command::new(program), self.groups.iter().copied().map(Gid::from_raw));
        sys::ids::start_as(
            &mut command,
            (Uid::from_raw(self.uid), Gid::from_raw(self.gid)),
            groups.collect(),
        );
        command
    }

    /// Gives the calling thread this user's rights over files, so that it lends none of root's.
    ///
    /// The real id stays the daemon's, or the user could signal the thread and so the daemon.
    pub fn act_as(&self) -> Result<()> {
        self.switch(false)?;
        self.set_effective(CapabilitySet::empty())
    }

    /// As [`Self::act_as`], keeping the right to look into the session's processes.
    pub fn supervise_as(&self) -> Result<()> {
        self.switch(false)?;
        self.set_effective(CapabilitySet::SYS_PTRACE)
    }

    /// As [`Self::supervise_as`], keeping the right to register files for FUSE passthrough.
    pub fn serve_files_as(&self) -> Result<()> {
        self.switch(false)?;
        self.set_effective(CapabilitySet::SYS_PTRACE | CapabilitySet::SYS_ADMIN)
    }

    /// Runs `work` on a supervising thread as the user alone could.
    pub(crate) fn without_inspection<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let sets = thread::capabilities(None)?;
        let effective = sets.effective - CapabilitySet::SYS_PTRACE;
        thread::set_capabilities(None, CapabilitySets { effective, ..sets })?;
        let outcome = work();
        thread::set_capabilities(None, sets).and(outcome)
    }

    /// Runs `work` on a supervising thread with this user as its real one, which is what `ptrace` goes by
    /// for a root that lacks `CAP_SYS_PTRACE`.
    pub fn as_real_user<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let set = |uid: Uid, gid: Gid| {
            thread::set_thread_res_gid(gid, None, None)
                .and_then(|()| thread::set_thread_res_uid(uid, None, None))
        };
        let own = (rustix::process::getuid(), rustix::process::getgid());
        let outcome = set(Uid::from_raw(self.uid), Gid::from_raw(self.gid)).and_then(|()| work());
        set(own.0, own.1).and(outcome)
    }

    /// One write by a thread that acts as this user. A plain one would tell the reader of a socket
    /// that the bytes come from our real user.
    pub fn write(&self, file: BorrowedFd<'_>, bytes: &[u8]) -> Result<usize> {
        if rustix::process::getuid().as_raw() != self.uid {
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmCredentials(1))];
            let mut control = SendAncillaryBuffer::new(&mut space);
            let sender = UCred {
                pid: rustix::process::getpid(),
                uid: Uid::from_raw(self.uid),
                gid: Gid::from_raw(self.gid),
            };
            control.push(SendAncillaryMessage::ScmCredentials(sender));
            match rustix::net::sendmsg(file, &[IoSlice::new(bytes)], &mut control, SendFlags::NOSIGNAL) {
                Err(Errno::NOTSOCK) => {}
                sent => return sent,
            }
        }
        rustix::io::write(file, bytes)
    }

    fn set_effective(&self, extra: CapabilitySet) -> Result<()> {
        let sets = thread::capabilities(None)?;
        thread::set_capabilities(
            None,
            CapabilitySets { effective: (self.capabilities() | extra) & sets.permitted, ..sets },
        )
    }

    pub(crate) fn capabilities(&self) -> CapabilitySet {
        if self.uid == 0 { root_capabilities() } else { CapabilitySet::empty() }
    }

    fn switch(&self, for_good: bool) -> Result<()> {
        let current = Self::current()?;
        // A daemon without root serves only its own user, in the groups that it was started with.
        if current.uid == self.uid && (current.uid != 0 || current == *self) {
            return Ok(());
        }
        let (uid, gid) = (Uid::from_raw(self.uid), Gid::from_raw(self.gid));
        thread::set_thread_groups(&self.groups.iter().copied().map(Gid::from_raw).collect::<Vec<_>>())?;
        thread::set_thread_res_gid(for_good.then_some(gid), gid, for_good.then_some(gid))?;
        thread::set_thread_res_uid(for_good.then_some(uid), uid, for_good.then_some(uid))
    }
}
