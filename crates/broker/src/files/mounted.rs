//! Files in the overlay. Sockets, FIFOs and watches belong to an inode, and the mount's inodes are
//! its own. So these go to the real file, where the world outside the session meets them.

use std::os::fd::OwnedFd;

use agentsh_base::path::is_within;
use agentsh_policy::files::Ops;
use rustix::fs::inotify::{self, WatchFlags};
use rustix::io::{Errno, Result};

use super::resolve::{Node, Place};
use super::{At, FileBroker, pin_path};
use crate::call::Reply;
use crate::interfaces::overlay::Mount;

impl FileBroker<'_> {
    pub(crate) fn mount_of(&self, node: &Node) -> Option<&Mount> {
        self.session.mount.as_ref().filter(|mount| mount.holds(&node.stat))
    }

    /// The real file, if this one is in the overlay and changes are not held.
    pub(crate) fn behind(&self, node: &Node) -> Option<OwnedFd> {
        self.mount_of(node)?.overlay.behind(node.stat.st_ino)
    }

    /// The kernel says this of a mount point only to those in its namespace, and we are not. With
    /// fanotify the same goes for the entries of `/`, since nothing could be run from a new one.
    pub(super) fn require_unmounted(&self, place: &Place) -> Result<()> {
        let session = self.session;
        let holds_workspace = session.has_own_workspace()
            && session.names().is_some_and(|names| is_within(&names.path, &place.path));
        let is_top = session.kept.is_some()
            && place.node.is_some()
            && !place.path.iter().skip(1).any(|&byte| byte == b'/');
        if holds_workspace || is_top { Err(Errno::BUSY) } else { Ok(()) }
    }

    /// `inotify_add_watch`. A watch shows no content, so there is no rule for it, and no race to lose.
    pub(crate) fn watch(&self, number: i32, path: u64, mask: u32) -> Result<Reply> {
        let mask = WatchFlags::from_bits_retain(mask);
        let flags = if mask.contains(WatchFlags::DONT_FOLLOW) { libc::AT_SYMLINK_NOFOLLOW } else { 0 };
        let at = At::new(libc::AT_FDCWD, path, flags);
        let (_, node) = self.existing(at, &self.path_of(at)?, Ops::empty())?;
        let (Some(mount), Some(real), Ok(instance)) =
            (self.mount_of(&node), self.behind(&node), self.descriptor_of(self.call.thread(), number))
        else {
            return Ok(Reply::Continue);
        };
        mount.overlay.watch(node.stat.st_ino);
        let watch = inotify::add_watch(instance, pin_path(&real), mask - WatchFlags::DONT_FOLLOW)?;
        Ok(Reply::Value(watch.into()))
    }
}
