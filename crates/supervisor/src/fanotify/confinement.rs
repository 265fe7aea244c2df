//! The Landlock layer that keeps `/proc` and `/dev` to the broker, since their files raise no events.
//!
//! Landlock only grants, so the layer names every other entry of `/`, and a process is in it for good.
//! So the launcher stays outside, and a copy of it enters the layer and forks the keepers. When `/` has a
//! new entry, later commands get a new copy. Those of one copy share a layer, and can look at each other.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::{SystemTime, UNIX_EPOCH};

use agentsh_base::path::is_within;
use agentsh_broker::Supervised;
use agentsh_policy::Decision;
use agentsh_policy::files::{Cover, Ops};
use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, StatxFlags};

use crate::launch::{LaunchRequest, channel};

const PIN: OFlags = OFlags::PATH.union(OFlags::NOFOLLOW).union(OFlags::CLOEXEC);

/// A device's two numbers, and an inode's.
type Inode = (u32, u32, u64);

/// When `/` and `/dev` were last changed, and how often the mounts have been.
type InodeTimes = ([(i64, u32); 2], u64);

pub struct Confiner {
    /// What the newest layer grants. Landlock holds on to these, so their numbers are not used again.
    granted: Vec<Inode>,
    /// How `/` was when its entries were last looked at, unless that was just after a change.
    seen: Option<InodeTimes>,
    launcher: Option<UnixStream>,
    /// `/proc/sys`, if no rule is about it. Procfs keeps an inode only while it is held.
    settings: Option<OwnedFd>,
    cgroups: Vec<OwnedFd>,
}

/// That of a regular file or a folder.
fn inode(root: BorrowedFd<'_>, name: &[u8]) -> Option<Inode> {
    let flags = AtFlags::SYMLINK_NOFOLLOW | AtFlags::NO_AUTOMOUNT | AtFlags::STATX_DONT_SYNC;
    let found = fs::statx(root, name, flags, StatxFlags::TYPE | StatxFlags::INO).ok()?;
    matches!(FileType::from_raw_mode(found.stx_mode.into()), FileType::RegularFile | FileType::Directory)
        .then_some((found.stx_dev_major, found.stx_dev_minor, found.stx_ino))
}

/// `None` if either is so new that another change could have the same time.
fn look(root: BorrowedFd<'_>, mount_changes: u64) -> Option<InodeTimes> {
    let now = SystemTime::now().duration_since(UNIX_EPOCH).ok()?.as_secs().cast_signed();
    let changed = |name: &str| {
        let time = fs::statx(root, name, AtFlags::empty(), StatxFlags::CTIME).ok()?.stx_ctime;
        (now.abs_diff(time.tv_sec) > 2).then_some((time.tv_sec, time.tv_nsec))
    };
    Some(([changed(".")?, changed("dev")?], mount_changes))
}

impl Confiner {
    pub fn new(session: &Supervised, cgroups: Vec<OwnedFd>) -> Self {
        let rules = &session.first_policy().files;
        let is_named = rules
            .reaches()
            .any(|it| it.rule.refuses() && it.ops.contains(Ops::OPEN) && is_within(&it.root, b"/proc/sys"));
        // The presets' patterns with a wildcard, such as `/proc/*/environ`, match nothing there.
        let is_open = !is_named
            && rules.claims(b"/proc/sys").iter().all(|it| {
                it.rule.decision == Decision::Allow
                    || !it.ops.contains(Ops::OPEN)
                    || (it.rule.origin.built_in && it.cover != Cover::Whole)
            });
        let settings = is_open.then(|| fs::open("/proc/sys", PIN, Mode::empty()).ok()).flatten();
        Self { granted: Vec::new(), seen: None, launcher: None, settings, cgroups }
    }

    /// Has `launcher` start a new copy if there is more to grant, and says whether there was.
    pub fn renew(
        &mut self,
        root: BorrowedFd<'_>,
        mount_changes: u64,
        launcher: &UnixStream,
    ) -> io::Result<bool> {
        let look = look(root, mount_changes);
        if look.is_some() && look == self.seen {
            return Ok(false);
        }
        self.grant(root, launcher).inspect(|_| self.seen = look)
    }

    fn grant(&mut self, root: BorrowedFd<'_>, launcher: &UnixStream) -> io::Result<bool> {
        // By their inodes, since any of them may be mounted under another name too.
        let withheld = [&b"."[..], b"proc", b"dev"].map(|name| inode(root, name));
        let listed = std::fs::read_dir("/")?.flatten().map(|entry| entry.file_name().into_encoded_bytes());
        let trees: Vec<(Inode, Vec<u8>)> = (listed.chain([b"dev/shm".to_vec()]))
            .filter_map(|name| Some((inode(root, &name)?, name)))
            .filter(|(inode, _)| !withheld.contains(&Some(*inode)))
            .collect();
        if trees.iter().all(|(inode, _)| self.granted.contains(inode)) {
            return Ok(false);
        }
        let pins: Vec<OwnedFd> = trees
            .iter()
            .filter_map(|(_, name)| fs::openat(root, name.as_slice(), PIN, Mode::empty()).ok())
            .collect();
        let layer = agentsh_landlock::reads_beneath(pins.iter().chain(&self.settings).map(AsFd::as_fd));
        let (layer, (ours, theirs)) = (layer.map_err(io::Error::other)?, UnixStream::pair()?);
        ours.set_write_timeout(launcher.write_timeout()?)?;
        let files = [theirs.as_fd(), layer.as_fd()].into_iter().chain(self.cgroups.iter().map(AsFd::as_fd));
        channel::send(launcher, &LaunchRequest::Launcher, &files.collect::<Vec<_>>())?;
        (self.granted, self.launcher) = (trees.into_iter().map(|(inode, _)| inode).collect(), Some(ours));
        Ok(true)
    }

    pub fn order_keeper(&self, socket: BorrowedFd<'_>) -> io::Result<()> {
        channel::send(
            self.launcher.as_ref().ok_or(io::ErrorKind::NotConnected)?,
            &LaunchRequest::Keeper,
            &[socket],
        )
    }
}
