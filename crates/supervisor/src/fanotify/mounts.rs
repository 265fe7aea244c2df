//! The mounts of a session that has fanotify. Each is a private copy, and is marked before the session
//! can reach it. So nothing spreads in from outside, and we copy in what is mounted there later.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use agentsh_base::files::{inode, pin_path};
use agentsh_base::mounts::{self, MountLine};
use agentsh_base::path::{is_within, within};
use agentsh_sys as sys;
use agentsh_sys::Pid;
use agentsh_sys::fanotify::{Group, seal_mount};
use agentsh_sys::procfs::{self, Fields};
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, ResolveFlags, StatxAttributes, StatxFlags};
use rustix::io::{Errno, Result};
use rustix::mount::{self, MoveMountFlags, OpenTreeFlags, UnmountFlags};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

pub const TABLE: &str = "/proc/self/mountinfo";

pub fn read_table(mut file: &File) -> io::Result<Vec<MountLine>> {
    let mut text = Vec::with_capacity(8 << 10);
    file.rewind().and_then(|()| file.read_to_end(&mut text))?;
    mounts::lines(&text).collect::<Option<_>>().ok_or_else(|| io::ErrorKind::InvalidData.into())
}

/// Procfs takes no mark, and an automount would never arrive in a private copy. On the others, a
/// look-up can have the kernel add a mount, which would have no mark.
fn can_be_copied(entry: &MountLine) -> bool {
    let adds_mounts = matches!(&entry.kind[..], b"nfs" | b"nfs4" | b"cifs" | b"smb3" | b"afs" | b"virtiofs");
    is_within(&entry.point, b"/proc") || (takes_a_mark(entry) && !adds_mounts)
}

/// Landlock keeps the session's own opens out of `/proc` and `/dev`, except for `/dev/shm`.
fn guard(entry: &MountLine, mount: BorrowedFd<'_>, group: &Group) -> Result<()> {
    seal_mount(mount, is_within(&entry.point, b"/dev") && !is_within(&entry.point, b"/dev/shm"))?;
    if takes_a_mark(entry) { group.mark_mount(mount) } else { Ok(()) }
}

fn takes_a_mark(entry: &MountLine) -> bool {
    !matches!(&entry.kind[..], b"proc" | b"autofs")
}

/// A mount that lies over the root is reached by `/..`, and `/dev` must be able to keep its devices.
pub fn can_be_marked(table: &[MountLine]) -> bool {
    let count = |point: &[u8]| table.iter().filter(|entry| entry.point == point).count();
    count(b"/") == 1 && count(b"/dev") > 0 && table.iter().all(can_be_copied)
}

fn open_in(root: BorrowedFd<'_>, path: &[u8], flags: OFlags) -> Result<OwnedFd> {
    let relative = path.get(1..).filter(|rest| !rest.is_empty()).unwrap_or(b".");
    fs::openat2(
        root,
        relative,
        flags | OFlags::NOFOLLOW | OFlags::CLOEXEC,
        Mode::empty(),
        ResolveFlags::NO_SYMLINKS,
    )
}

/// What a path leads to.
struct PathTarget {
    pin: OwnedFd,
    mount: u64,
    inode: (u32, u32, u64),
    is_mount: bool,
}

fn find(root: BorrowedFd<'_>, path: &[u8]) -> Result<PathTarget> {
    let pin = open_in(root, path, OFlags::PATH)?;
    let it = fs::statx(
        &pin,
        "",
        AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC,
        StatxFlags::INO | StatxFlags::MNT_ID,
    )?;
    let is_mount = it.stx_attributes.contains(StatxAttributes::MOUNT_ROOT);
    Ok(PathTarget {
        pin,
        mount: it.stx_mnt_id,
        inode: (it.stx_dev_major, it.stx_dev_minor, it.stx_ino),
        is_mount,
    })
}

/// Marks the mounts of this process's own new namespace, but for those in `overlays`, which judge for
/// themselves. Returns the places of those that others hide.
pub fn mark_all(
    root: BorrowedFd<'_>,
    table: &File,
    group: &Group,
    overlays: &[&[u8]],
) -> io::Result<Vec<Vec<u8>>> {
    let (entries, mut hidden) = (read_table(table)?, Vec::new());
    let is_covered = |entry: &&MountLine| overlays.iter().any(|overlay| is_within(&entry.point, overlay));
    hidden.extend(overlays.iter().map(|overlay| overlay.to_vec()));
    for entry in entries.iter().filter(|entry| !is_covered(entry)) {
        match find(root, &entry.point) {
            Ok(found) if found.mount == entry.id => guard(entry, found.pin.as_fd(), group)?,
            Ok(_) | Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => hidden.push(entry.point.clone()),
            Err(cause) => return Err(cause.into()),
        }
    }
    // One that was moved meanwhile would pass for hidden.
    let is_whole = can_be_marked(&entries) && (hidden.is_empty() || read_table(table)? == entries);
    is_whole.then_some(hidden).ok_or_else(|| io::Error::other("they changed meanwhile"))
}

/// What a launcher that has marked its mounts hands over.
pub struct Marked {
    pub mirror: Mirror,
    /// The daemon's mount table, to wait on.
    pub wakes: OwnedFd,
}

pub struct Mirror {
    pub root: OwnedFd,
    pub namespace: OwnedFd,
    /// The daemon's table and the session's, open since before the one was copied from the other.
    pub tables: Mutex<[File; 2]>,
    /// How often the daemon's table has changed.
    pub changes: AtomicU64,
    /// These have no mark, and must never be uncovered.
    pub hidden: Vec<Vec<u8>>,
    pub alias: Option<Vec<u8>>,
    /// The workspace, if the overlay is over it.
    pub overlay: Option<Vec<u8>>,
}

impl Mirror {
    /// Gives the session the mounts that the daemon has now. One that cannot be marked is left out.
    pub fn catch_up(&self, group: &Group) {
        let tables = self.tables.lock();
        // The kernel reports each change once to each open table.
        if poll(&mut [PollFd::new(&tables[0], PollFlags::PRI)], Some(&Timespec::default())) == Ok(0) {
            return;
        }
        self.changes.fetch_add(1, SeqCst);
        let (Ok(ours), Ok(theirs), Ok(root)) =
            (read_table(&tables[0]), read_table(&tables[1]), File::open("/"))
        else {
            return;
        };
        let is_aliased = |point: &[u8]| self.alias.as_ref().is_some_and(|alias| is_within(point, alias));
        let would_displace = |point: &[u8]| {
            self.overlay.iter().any(|overlay| within(point, overlay).or(within(overlay, point)).is_some())
        };
        // In this order a mount comes before those on it.
        let points: BTreeSet<&[u8]> = ours.iter().chain(&theirs).map(|entry| &entry.point[..]).collect();
        for point in
            points.into_iter().filter(|&point| point != b"/" && !is_aliased(point) && !would_displace(point))
        {
            let _ = self.copy(point, find(root.as_fd(), point).ok(), &ours, group);
        }
    }

    fn copy(
        &self,
        point: &[u8],
        wanted: Option<PathTarget>,
        ours: &[MountLine],
        group: &Group,
    ) -> Result<()> {
        let look = |it: &PathTarget| (it.inode, it.is_mount);
        let may_uncover = !self.hidden.iter().any(|hidden| is_within(hidden, point));
        let place = loop {
            match find(self.root.as_fd(), point)? {
                found if wanted.as_ref().map(look) == Some(look(&found)) => return Ok(()),
                found if found.is_mount && may_uncover => {
                    self.inside(|| {
                        mount::unmount(&point[1..], UnmountFlags::DETACH | UnmountFlags::NOFOLLOW)
                    })?;
                }
                found => break found,
            }
        };
        let wanted = wanted.filter(|it| it.is_mount || it.inode != place.inode).ok_or(Errno::NOENT)?;
        let source = ours.iter().find(|it| it.id == wanted.mount).ok_or(Errno::NOENT)?;
        let entry = MountLine { point: point.to_vec(), ..source.clone() };
        if !can_be_copied(&entry) {
            return Err(Errno::NOTSUP);
        }
        let flags =
            OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC | OpenTreeFlags::AT_EMPTY_PATH;
        let copy = mount::open_tree(&wanted.pin, "", flags)?;
        guard(&entry, copy.as_fd(), group)?;
        let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
        self.inside(|| mount::move_mount(&copy, "", &place.pin, "", flags))
    }

    /// Runs `work` on a thread in the session's namespace, with its root as the working folder.
    fn inside(&self, work: impl FnOnce() -> Result<()> + Send) -> Result<()> {
        let enter = || {
            sys::process::unshare_directories()?;
            move_into_link_name_space(self.namespace.as_fd(), Some(LinkNameSpaceType::Mount))?;
            rustix::process::fchdir(&self.root).and_then(|()| work())
        };
        sys::process::on_own_thread(enter).map_err(|cause| sys::errno(&cause))?
    }

    /// If `file` is a folder, the same one on a marked mount or in the overlay.
    pub fn find_folder(&self, file: BorrowedFd<'_>) -> Result<Option<OwnedFd>> {
        let stat = fs::fstat(file)?;
        if !FileType::from_raw_mode(stat.st_mode).is_dir() {
            return Ok(None);
        }
        let path = fs::readlink(pin_path(&file), Vec::new())?;
        let flags = (fs::fcntl_getfl(file)? & OFlags::PATH) | OFlags::DIRECTORY;
        let found = open_in(self.root.as_fd(), path.as_bytes(), flags)?;
        let is_same = fs::fstat(&found).is_ok_and(|it| inode(&it) == inode(&stat));
        let is_overlaid = self.overlay.iter().any(|overlay| is_within(path.as_bytes(), overlay));
        (is_same || is_overlaid).then_some(Some(found)).ok_or(Errno::NOENT)
    }
}

/// Kills the confined processes in a mount namespace, which none of them can leave.
pub fn kill_members(namespace: BorrowedFd<'_>) {
    let Ok(own) = fs::fstat(namespace) else { return };
    for pid in procfs::numbered_entries("/proc") {
        let is_member = |handle: &OwnedFd, pid: Pid| {
            fs::statat(handle, "ns/mnt", AtFlags::empty()).is_ok_and(|it| it.st_ino == own.st_ino)
                && Fields::status(pid).and_then(|status| status.get("NoNewPrivs", 10)) == Ok(1)
                && pid != std::process::id().cast_signed()
        };
        if let Some(handle) = procfs::open(pid).ok().filter(|handle| is_member(handle, pid)) {
            procfs::signal(pid, &handle, libc::SIGKILL);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    fn table(lines: &[(&str, &str)]) -> Vec<MountLine> {
        let mut file = File::from(fs::memfd_create("table", fs::MemfdFlags::CLOEXEC).unwrap());
        for (point, kind) in lines {
            writeln!(file, "7 1 0:1 / {point} rw shared:1 master:2 - {kind} source rw").unwrap();
        }
        read_table(&file).unwrap()
    }

    #[test]
    fn a_table_can_be_marked_unless_a_mount_would_escape() {
        let usual =
            [("/", "ext4"), ("/dev", "tmpfs"), ("/proc", "proc"), ("/proc/sys/fs/binfmt_misc", "autofs")];
        assert!(can_be_marked(&table(&usual)));
        for odd in [
            ("/", "tmpfs"),
            ("/srv/proc", "proc"),
            ("/process", "proc"),
            ("/net", "autofs"),
            ("/home", "nfs4"),
        ] {
            assert!(!can_be_marked(&table(&[&usual[..], &[odd]].concat())), "{odd:?}");
        }
        assert_eq!(table(&[(r"/a\040b\134", "ext4")])[0].point, br"/a b\");
    }
}
