//! Opens that the filter passed and fanotify asks about, and the broker's own on the marked mounts.

use std::os::fd::{BorrowedFd, OwnedFd};

use agentsh_base::path::is_within;
use agentsh_policy::files::{Kind, Ops};
use agentsh_sys::Pid;
use rustix::fs::{self, Mode, OFlags, ResolveFlags};
use rustix::io::{Errno, Result};

use super::FileBroker;
use super::resolve::{Node, Place, Position};
use crate::broker::Supervised;
use crate::call::NoCall;
use crate::caller::{Act, Caller};
use crate::exec::ExecBroker;
use crate::interfaces::record::Subject;

/// Judges the open of `pin` by `process`, as a trapped one would be.
pub fn judge_passed(session: &Supervised, process: Pid, pin: Result<OwnedFd>) -> Result<()> {
    session.drafts.settle();
    let call = NoCall(process, Some(libc::SYS_openat));
    let caller = Caller::new(session, &call);
    let (exec, caller) = (ExecBroker::new(&caller), FileBroker::new(&caller));
    if pin.as_ref().is_ok_and(|pin| exec.is_loading(pin)) {
        return Ok(());
    }
    exec.confirm_new_image()?;
    let place = pin.and_then(|pin| caller.arrive(pin, Place::default())).map_err(|cause| {
        let message = format!("The file's path could not be learnt: {cause}.");
        caller.refuse(Act::new(Subject::File, Ops::OPEN.name(), b"a file"), "cannot-inspect", &message)
    })?;
    caller.judge_open(&place, place.node.as_ref().ok_or(Errno::NOENT)?, OFlags::RDONLY)
}

impl FileBroker<'_> {
    /// `openat2` with no symlinks, for a file that has been judged. Where it can, it goes by the daemon's
    /// own mounts, which spares an event. So a folder that it opens must not be handed over.
    pub(super) fn open_unmarked(
        &self,
        start: &Position,
        (whole, relative): (&[u8], &[u8]),
        flags: OFlags,
        mode: Mode,
    ) -> Result<OwnedFd> {
        let open = |folder: BorrowedFd<'_>, path: &[u8], flags, mode| {
            fs::openat2(folder, path, flags, mode, ResolveFlags::NO_SYMLINKS)
        };
        let is_in_place = |folder: &OwnedFd| {
            let both = fs::fstat(folder).ok().zip(fs::stat(self.session.unalias(start.path.clone())).ok());
            both.is_some_and(|(theirs, ours)| (theirs.st_dev, theirs.st_ino) == (ours.st_dev, ours.st_ino))
        };
        // The way into the workspace may lead through the overlay or the alias.
        let differs = |workspace: &Vec<u8>| {
            let starts_in = || is_within(&self.session.unalias(start.path.clone()), workspace);
            is_within(whole, workspace) && (self.session.mount.is_some() || !starts_in())
        };
        let names = self.session.names().filter(|_| self.session.has_own_workspace());
        match (&self.session.kept, &start.folder) {
            (Some(_), _) if names.is_some_and(|names| differs(&names.path)) => {}
            (Some(_), None) => return open(fs::CWD, &[b"/", relative].concat(), flags, mode),
            (Some(_), Some(folder)) if is_in_place(folder) => {
                let path = [&self.session.unalias(start.path.clone()), &b"/"[..], relative].concat();
                return open(fs::CWD, &path, flags, mode);
            }
            _ => {}
        }
        open(self.or_root(&start.folder), relative, flags, mode)
    }

    /// A pin of the same regular file on the daemon's own mounts, through which an open raises no event.
    pub(super) fn unmarked(&self, place: &Place, node: &Node) -> Option<OwnedFd> {
        let is_marked = self.session.kept.is_some() && self.mount_of(node).is_none() && !place.through_proc;
        let open = || {
            let flags = OFlags::PATH | OFlags::CLOEXEC;
            fs::openat2(fs::CWD, place.path.as_slice(), flags, Mode::empty(), ResolveFlags::NO_SYMLINKS).ok()
        };
        let pin =
            (is_marked && node.file_type().is_file() && !is_within(&place.path, "/proc")).then(open)??;
        fs::fstat(&pin).is_ok_and(|it| node.is(&it)).then_some(pin)
    }

    /// After a rename, the kernel may still allow what has moved, or what is in it, by its old name.
    pub(super) fn forget_allows(&self, old: &Place, new: &Place, is_exchange: bool) -> Result<()> {
        let is_harmless = || {
            !is_exchange
                && old.node.as_ref().is_none_or(|node| node.kind() != Kind::Directory)
                && self.session.policy.files.open_to_all(&new.path, Ops::OPEN) == Ops::OPEN
        };
        self.session.kept.as_ref().filter(|_| !is_harmless()).map_or(Ok(()), |kept| kept.forget())
    }
}
