//! The file broker. It resolves each path itself, judges where it leads, and then acts on the very
//! file that it judged.
//!
//! A file's existence is no secret, so an error that the call would have had anyway comes before
//! any refusal, and programs that probe for optional files see what they always see.

mod attributes;
mod drafts;
mod entries;
mod guards;
mod just_created;
mod mounted;
mod naming;
mod open;
mod openat2;
mod ownership;
mod passed;
mod redirect;
mod resolve;
mod special;
mod stand_in;
mod trash;

use std::cell::Cell;
use std::os::fd::{AsRawFd, OwnedFd};

use agentsh_policy::files::{FileTarget, Ops, Sight};
use agentsh_policy::{Decision, Rule};
use agentsh_sys as sys;
use parking_lot::Mutex;
use rustix::fs::Mode;
use rustix::io::{Errno, Result};

pub use self::attributes::{SetAttr, TimeFormat};
pub use self::drafts::Drafts;
pub(crate) use self::guards::OwnerView;
pub use self::just_created::JustCreated;
pub use self::passed::judge_passed;
pub use self::resolve::{Last, Node, Place, lexical};
use crate::caller::{Act, Caller};
use crate::interfaces::record::Subject;
use crate::processes::ProcessBroker;
pub(crate) use agentsh_base::files::pin_path;

thread_local! {
    static OWN_DIRECTORIES: Cell<bool> = const { Cell::new(false) };
}

/// Readies a thread to make files with a caller's umask.
pub fn prepare_thread() {
    OWN_DIRECTORIES.set(sys::process::unshare_directories().is_ok());
}

/// Whether this thread can change its working directory without moving the daemon's.
pub fn has_own_directories() -> bool {
    OWN_DIRECTORIES.get()
}

broker_type!(FileBroker { processes: ProcessBroker });

/// How a call names a file.
#[derive(Debug, Clone, Copy)]
pub struct At {
    pub folder: i32,
    /// The address of the path. With none, the file is `folder` itself.
    path: Option<u64>,
    pub flags: i32,
}

impl At {
    pub fn new(folder: i32, path: u64, flags: i32) -> Self {
        Self { folder, path: Some(path), flags }
    }

    pub fn descriptor(number: i32) -> Self {
        Self { folder: number, path: None, flags: libc::AT_EMPTY_PATH }
    }
}

/// The name under which [`crate::Supervised::pinned`] lists this descriptor.
fn pin_name(file: &OwnedFd) -> String {
    file.as_raw_fd().to_string()
}

impl FileBroker<'_> {
    pub(crate) fn path_of(&self, at: At) -> Result<Vec<u8>> {
        at.path.map_or(Ok(Vec::new()), |address| self.path(address))
    }

    /// Finds the existing file that a call with the usual `AT_` flags means by `path`, after any
    /// redirect of `ops`.
    pub(crate) fn existing(&self, at: At, path: &[u8], ops: Ops) -> Result<(Place, Node)> {
        if at.flags & !(libc::AT_SYMLINK_NOFOLLOW | libc::AT_EMPTY_PATH) != 0 {
            return Err(Errno::INVAL);
        }
        let mut place = match path {
            [] if at.path.is_none() && at.folder < 0 => return Err(Errno::BADF),
            [] if at.flags & libc::AT_EMPTY_PATH != 0 => self.resolve_descriptor(at.folder)?,
            _ => self.resolve_for(
                ops,
                (at.folder, path),
                if at.flags & libc::AT_SYMLINK_NOFOLLOW == 0 { Last::Follow } else { Last::NoFollow },
            )?,
        };
        let node = place.node.take().ok_or(Errno::NOENT)?;
        Ok((place, node))
    }

    /// The verdict on `op`. A rule that names a symlink on the way covers its target too.
    pub(crate) fn verdict(&self, place: &Place, op: Ops) -> &Rule {
        self.verdict_on(place, op, self.sight(&place.path, place.node.as_ref()))
    }

    fn verdict_on(&self, place: &Place, op: Ops, sight: Sight<'_>) -> &Rule {
        let files = &self.session.policy.files;
        let own = files.decide_on(&place.path, op, self.caller, sight);
        place
            .links
            .iter()
            .fold(own, |verdict, link| verdict.unless_preceded_by(files.decide(link, op, self.caller)))
    }

    pub(crate) fn judge(&self, place: &Place, op: Ops) -> Result<()> {
        if place.is_anonymous {
            return Ok(());
        }
        if place.is_beneath_review && !Ops::READ.contains(op) {
            return Err(Errno::ROFS);
        }
        let rule = self.verdict(place, op);
        if op == Ops::MODIFY && rule.is_default() && self.processes.is_for_debuggers(place) {
            return Ok(());
        }
        self.enforce_on_file(op, &place.path, rule)
    }

    fn enforce_on_file<'t>(&self, op: Ops, target: impl Into<FileTarget<'t>>, rule: &Rule) -> Result<()> {
        let target @ FileTarget { path, to } = target.into();
        if !Ops::READ.contains(op) && !path.starts_with(b"/dev/") && !path.starts_with(b"/proc/") {
            self.change.get_or_init(|| (op, path.to_vec(), to.map(<[u8]>::to_vec)));
        }
        // It is recorded if the trash takes something.
        if rule.decision == Decision::SoftDelete {
            return Ok(());
        }
        self.enforce(Act::new(Subject::File, op.name(), target), &rule.unredirected())
    }

    /// Runs `make` with the caller's umask, and leaves the rest, default ACLs too, to the kernel.
    pub(crate) fn with_umask<T>(&self, make: impl FnOnce() -> Result<T>) -> Result<T> {
        static SHARED_UMASK: Mutex<()> = Mutex::new(());
        let umask = Mode::from_raw_mode(self.umask()?);
        self.verify()?;
        let _turn = (!has_own_directories()).then(|| SHARED_UMASK.lock());
        let ours = rustix::process::umask(umask);
        let made = make();
        rustix::process::umask(ours);
        made
    }
}
