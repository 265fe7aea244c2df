//! The quick way with a new file. Unpacking one is a create and then its times, owner and mode, so
//! all of those are judged at once, and the file is known by its inode for a moment.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use agentsh_policy::files::Ops;
use rustix::fs::{self, Mode, OFlags};
use rustix::io::{Errno, Result};

use super::guards::has_telling_name;
use super::open::{OURS, reads};
use super::resolve::{Node, Position};
use super::{FileBroker, SetAttr};

/// Bounds how long a move made outside the session can go unnoticed.
const LIFETIME: Duration = Duration::from_millis(5);
const FINISHING: Ops = Ops::TIMES.union(Ops::CHOWN).union(Ops::CHMOD);

/// The file that the session made last. Whatever removes, moves or links a name forgets it.
pub struct JustCreated {
    inode: (u64, u64),
    until: Instant,
    /// What it was when the file was judged.
    name_changes: u64,
    allowed: Ops,
}

impl FileBroker<'_> {
    /// Makes a file that the policy plainly allows, with no symlink on the way. `None` leaves the call
    /// to the long way, with nothing done.
    pub(super) fn create_plainly(
        &self,
        folder: i32,
        path: &[u8],
        (flags, mode): (OFlags, Mode),
    ) -> Result<Option<OwnedFd>> {
        let session = self.session;
        if session.has_redirects || flags.contains(OFlags::DIRECTORY) {
            return Ok(None);
        }
        let _layout = session.layout.read();
        let name_changes = session.name_changes.load(SeqCst);
        let start = self.start(folder, path)?;
        let Some((whole, relative)) = self.plain_path(&start, path) else { return Ok(None) };
        let needed = Ops::MKFILE | if reads(flags) { Ops::OPEN } else { Ops::empty() };
        let allowed = session.policy.files.open_to_all(&whole, needed | FINISHING);
        if !allowed.contains(needed) || has_telling_name(&whole) || self.may_be_beneath_review(&start) {
            return Ok(None);
        }
        let flags = flags | OURS | OFlags::EXCL;
        let file = match self.with_umask(|| self.open_unmarked(&start, (&whole, relative), flags, mode)) {
            Err(Errno::INTR) => return Err(Errno::INTR),
            Err(_) => return Ok(None),
            Ok(file) => self.node(file)?,
        };
        self.made_at(&whole, || Ok(file.stat));
        self.change.get_or_init(|| (Ops::MKFILE, whole, None));
        let (inode, until) = ((file.stat.st_dev, file.stat.st_ino), Instant::now() + LIFETIME);
        *session.just_created.lock() = Some(JustCreated { inode, until, name_changes, allowed });
        Ok(Some(file.pin))
    }

    /// A folder that came from outside the session is the real one, which review must not change.
    fn may_be_beneath_review(&self, start: &Position) -> bool {
        let Some(mount) = self.session.mount.as_ref().filter(|mount| mount.holds_changes) else {
            return false;
        };
        start
            .folder
            .as_ref()
            .is_some_and(|folder| !fs::fstat(folder.as_fd()).is_ok_and(|it| mount.holds(&it)))
    }

    /// The file behind this descriptor, if it is the one just created and `change` was allowed with it.
    pub(super) fn just_created(&self, number: i32, change: SetAttr) -> Option<Node> {
        let is_good = |it: &&JustCreated| {
            it.allowed.contains(change.op())
                && it.name_changes == self.session.name_changes.load(SeqCst)
                && Instant::now() < it.until
        };
        // Only a quick look at the descriptor is worth it.
        let known = self.session.just_created.lock().as_ref().filter(is_good).map(|it| it.inode);
        let inode = known.filter(|_| self.session.takes_descriptors)?;
        let node = self.node(self.descriptor_of(self.call.thread(), number).ok()?).ok()?;
        // It may have been deleted, and its number reused, while we looked.
        let is_same =
            self.session.just_created.lock().as_ref().filter(is_good).is_some_and(|it| it.inode == inode);
        (is_same && (node.stat.st_dev, node.stat.st_ino) == inode).then_some(node)
    }
}
