//! Keeps the record of which files are the session's own, and says which file a verdict is about.

use std::os::fd::{AsFd, OwnedFd};

use agentsh_ownership::{ChangeGuard, Tracker};
use agentsh_policy::files::{Inode, Sight};
use rustix::fs;

use super::FileBroker;
use super::resolve::{Node, Place};

impl FileBroker<'_> {
    /// The record is the owner's, so what a process makes as another user is not the session's own.
    pub(crate) fn tracker(&self) -> Option<&Tracker> {
        self.session.tracker.get().filter(|_| crate::credentials::Assumed::current().is_none())
    }

    /// The real inode of a file. `None` under review, and for a file that has lost its name in the overlay.
    pub(super) fn real_inode(&self, node: &Node) -> Option<Inode> {
        let stat =
            if self.mount_of(node).is_some() { fs::fstat(self.behind(node)?).ok()? } else { node.stat };
        Some((stat.st_dev, stat.st_ino))
    }

    /// Another thread may put a file of the session's own in the place of the user's that we have pinned.
    pub(super) fn sight(&self, path: &[u8], node: Option<&Node>) -> Sight<'static> {
        let Some(node) = node else { return Sight::Named };
        match self.mount_of(node) {
            // Under review the overlay itself finds the file by its name.
            Some(mount) if mount.holds_changes || !self.session.policy.files.hangs_on_owner(path) => {
                Sight::Named
            }
            _ => self.real_inode(node).map_or(Sight::Blind, Sight::Pinned),
        }
    }

    /// To be held while the content, length or times of the file at `place` are changed.
    pub(super) fn changing(&self, place: &Place) -> Option<ChangeGuard<'_>> {
        self.tracker().filter(|_| !place.is_anonymous && !place.is_deleted)?.changing(&place.path)
    }

    /// The session is about to get `file`, which it can write.
    pub(super) fn hand_over(&self, change: Option<ChangeGuard<'_>>, place: &Place, file: &OwnedFd) {
        if let Some(change) = change {
            change.lasts_for(file.as_fd(), self.folder_of(place));
        }
    }

    pub(crate) fn owns_new(&self, place: &Place, is_folder: bool) {
        self.tracker().inspect(|tracker| tracker.made(&place.path, is_folder));
    }
}
