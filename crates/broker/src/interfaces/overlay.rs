//! The workspace overlay, as the file broker needs to know it.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use agentsh_base::path::is_within;
use rustix::fs::Stat;

/// Files are named by the inode numbers that they have in the mount.
pub trait OverlayControl: Send + Sync {
    /// An `O_PATH` descriptor of the real file, if acting on that is the same as acting on this.
    fn behind(&self, inode: u64) -> Option<OwnedFd>;
    /// The real file's mode, owner or times have been changed.
    fn changed(&self, inode: u64);
    /// The real file is being watched.
    fn watch(&self, inode: u64);
    /// Makes all changes to real files show.
    fn refresh(&self);
    /// Has requests served on this CPU, or with `None` on any.
    fn serve_on(&self, cpu: Option<usize>);
}

/// The overlay, as it is mounted in a session's namespace.
pub struct Mount {
    /// That of the overlay's root.
    pub stat: Stat,
    /// Where the overlay is, which is over the real folder.
    pub path: Vec<u8>,
    /// Changes are held for review, so none may reach the real folder.
    pub holds_changes: bool,
    pub overlay: Arc<dyn OverlayControl>,
}

impl Mount {
    pub(crate) fn covers(&self, path: &[u8]) -> bool {
        is_within(path, &self.path)
    }

    pub(crate) fn holds(&self, stat: &Stat) -> bool {
        stat.st_dev == self.stat.st_dev
    }
}
