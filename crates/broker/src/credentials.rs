//! The credentials of a process that is no longer the session's owner, and how a broker's thread takes
//! them on for one call.
//!
//! Each thread has credentials of its own, and only it can change them. So those of a thread that waits
//! for our answer stay as we read them.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use agentsh_sys as sys;
use agentsh_sys::{Pid, procfs};
use rustix::io::{Errno, Result};
use rustix::process::{Gid, Uid};
use rustix::thread::{self, CapabilitySet, CapabilitySets};

use crate::identity::{Identity, root_capabilities};

thread_local! {
    /// Set while this thread acts for a caller with credentials of its own.
    static ASSUMED: RefCell<Option<Rc<Assumed>>> = const { RefCell::new(None) };
    /// A new thread has the credentials that its parent had just then.
    static IS_RESET: Cell<bool> = const { Cell::new(false) };
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Ids {
    pub real: u32,
    pub effective: u32,
    pub saved: u32,
    pub filesystem: u32,
}

impl Ids {
    fn all(id: u32) -> Self {
        Self { real: id, effective: id, saved: id, filesystem: id }
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Credentials {
    pub user: Ids,
    pub group: Ids,
    /// In order.
    groups: Vec<u32>,
    /// The effective ones.
    pub capabilities: CapabilitySet,
}

impl Credentials {
    pub fn of(thread: Pid) -> Result<Self> {
        Self::parse(&procfs::Fields::status(thread)?).ok_or(Errno::SRCH)
    }

    fn parse(status: &procfs::Fields) -> Option<Self> {
        let numbers = |key: &str| status.words(key)?.map(|it| it.parse().ok()).collect::<Option<Vec<u32>>>();
        let ids = |key: &str| {
            let [real, effective, saved, filesystem] = numbers(key)?.try_into().ok()?;
            Some(Ids { real, effective, saved, filesystem })
        };
        let mut groups = numbers("Groups")?;
        groups.sort_unstable();
        let capabilities = CapabilitySet::from_bits_retain(status.get("CapEff", 16).ok()?);
        Some(Self { user: ids("Uid")?, group: ids("Gid")?, groups, capabilities })
    }

    /// Gives them to the calling thread, with the right to look into the session's processes. Its real
    /// and saved ids stay root's, so that it can change back, and no user can signal it.
    fn assume(&self) -> Result<()> {
        let sets = thread::capabilities(None)?;
        let set_effective = |wanted: CapabilitySet| {
            thread::set_capabilities(None, CapabilitySets { effective: wanted & sets.permitted, ..sets })
        };
        set_effective(CapabilitySet::SETUID | CapabilitySet::SETGID)?;
        thread::set_thread_groups(&self.groups.iter().copied().map(Gid::from_raw).collect::<Vec<_>>())?;
        // Naming the real id makes the kernel reset the file system's id even if nothing else changes.
        thread::set_thread_res_gid(rustix::process::getgid(), Gid::from_raw(self.group.effective), None)?;
        thread::set_thread_res_uid(rustix::process::getuid(), Uid::from_raw(self.user.effective), None)?;
        if (self.user.filesystem, self.group.filesystem) != (self.user.effective, self.group.effective) {
            set_effective(CapabilitySet::SETUID | CapabilitySet::SETGID)?;
            sys::ids::set_filesystem_ids(self.user.filesystem, self.group.filesystem)?;
        }
        set_effective(self.capabilities & root_capabilities() | CapabilitySet::SYS_PTRACE)
    }

    /// For credentials that this thread has had before. If even that fails, the thread may be left with
    /// all of root's rights, and ending the daemon ends its sessions.
    fn resume(&self) {
        if self.assume().is_err() {
            std::process::abort();
        }
    }
}

/// The two sets of credentials between which a thread changes during one call.
pub struct Assumed {
    pub caller: Credentials,
    /// For our own records and the trash, which belong to the owner, and for the caller's files in `/proc`.
    session: Credentials,
}

impl Assumed {
    pub fn current() -> Option<Rc<Self>> {
        ASSUMED.with_borrow(Clone::clone)
    }

    /// Within [`as_session`], runs `work` as the caller again.
    pub fn as_caller<T>(&self, work: impl FnOnce() -> T) -> T {
        self.caller.resume();
        let outcome = work();
        self.session.resume();
        outcome
    }
}

/// Runs `work`, which is the daemon's business and not the caller's, as the session's owner.
pub fn as_session<T>(work: impl FnOnce() -> T) -> T {
    let Some(assumed) = ASSUMED.take() else { return work() };
    assumed.session.resume();
    let outcome = work();
    assumed.caller.resume();
    ASSUMED.set(Some(assumed));
    outcome
}

/// Runs `work` with as many of `extra` as the daemon has.
pub fn with_capabilities<T>(extra: CapabilitySet, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let sets = thread::capabilities(None)?;
    let effective = sets.effective | (extra & sets.permitted);
    if effective == sets.effective {
        return work();
    }
    thread::set_capabilities(None, CapabilitySets { effective, ..sets })?;
    let outcome = work();
    if thread::set_capabilities(None, sets).is_err() {
        // As in `resume`.
        std::process::abort();
    }
    outcome
}

/// Whether a session's processes may differ from its owner. Until one does, no call pays for a look.
pub struct Users {
    owner: Credentials,
    may_differ: AtomicBool,
}

impl Users {
    /// With `has_setuid`, any exec may change them.
    pub fn new(owner: &Identity, has_setuid: bool) -> Self {
        let mut groups = owner.groups.clone();
        groups.sort_unstable();
        let (user, group) = (Ids::all(owner.uid), Ids::all(owner.gid));
        let owner = Credentials { user, group, groups, capabilities: owner.capabilities() };
        Self { owner, may_differ: AtomicBool::new(has_setuid) }
    }

    pub fn may_differ(&self) -> bool {
        self.may_differ.load(SeqCst)
    }

    /// Must come before the change.
    pub fn expect_change(&self) {
        self.may_differ.store(true, SeqCst);
    }

    /// Makes sure that the calling thread acts as the owner.
    pub fn reset_thread(&self) {
        if self.may_differ() && !IS_RESET.replace(true) {
            self.owner.resume();
        }
    }

    /// Runs `work` with the credentials of `thread`.
    pub fn acting_for<T>(&self, thread: Pid, work: impl FnOnce() -> Result<T>) -> Result<T> {
        if !self.may_differ() {
            return work();
        }
        let caller = Credentials::of(thread)?;
        if caller == self.owner {
            return work();
        }
        let session = Credentials { capabilities: root_capabilities(), ..self.owner.clone() };
        let outcome = caller.assume().and_then(|()| {
            ASSUMED.set(Some(Rc::new(Assumed { caller, session })));
            work()
        });
        ASSUMED.set(None);
        self.owner.resume();
        outcome
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_status_gives_each_id_and_a_name_cannot_pass_for_one() {
        let status =
            b"Name:\tUid: 0 0 0 0\nUid:\t1\t2\t3\t4\nGid:\t5\t5\t5\t5\nGroups:\t9 7 \nCapEff:\t0020\n";
        let found = Credentials::parse(&procfs::Fields(status.to_vec())).unwrap();
        assert_eq!(found.user, Ids { real: 1, effective: 2, saved: 3, filesystem: 4 });
        assert_eq!((found.groups, found.capabilities), (vec![7, 9], CapabilitySet::KILL));
    }
}
