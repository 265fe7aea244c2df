//! `openat2`: an open whose flags are in memory, with limits on how its path is resolved.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use agentsh_base::path::within;
use agentsh_policy::Decision;
use agentsh_policy::files::Ops;
use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, ResolveFlags, StatxFlags};
use rustix::io::{Errno, Result};

use super::resolve::{Last, Place, Position};
use super::{At, FileBroker, pin_name};
use crate::call::Reply;

/// The size of `struct open_how`, and the most that the kernel reads of a later version.
const HOW_BYTES: u64 = 24;
const MAX_HOW_BYTES: u64 = 4096;
const SCOPED: ResolveFlags = ResolveFlags::BENEATH.union(ResolveFlags::IN_ROOT);

/// The limits on one walk. The default has none.
pub struct WalkLimits {
    flags: ResolveFlags,
    /// The folder that a scoped walk stays in.
    root: Option<(OwnedFd, Vec<u8>)>,
    /// The mount that it may not leave.
    mount: Option<u64>,
}

fn mount_id(file: BorrowedFd<'_>) -> Result<u64> {
    let found = fs::statx(file, "", AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC, StatxFlags::MNT_ID)?;
    let is_known = found.stx_mask & StatxFlags::MNT_ID.bits() != 0;
    Ok(if is_known { found.stx_mnt_id } else { fs::makedev(found.stx_dev_major, found.stx_dev_minor) })
}

impl WalkLimits {
    pub const NONE: Self = Self { flags: ResolveFlags::empty(), root: None, mount: None };
    pub(super) fn is_empty(&self) -> bool {
        self.flags.is_empty()
    }

    /// The name to look up in place of `name`, from the folder at `here`.
    pub(super) fn step(&self, here: &[u8], name: Vec<u8>) -> Result<Vec<u8>> {
        match &self.root {
            Some((_, root)) if name == b".." && here == root => {
                self.flags.contains(ResolveFlags::IN_ROOT).then(|| b".".to_vec()).ok_or(Errno::XDEV)
            }
            _ => Ok(name),
        }
    }

    /// For each file on the way.
    pub(super) fn pass(&self, file: BorrowedFd<'_>, path: &[u8]) -> Result<()> {
        // A folder has been moved out meanwhile, and the kernel too would have the caller try again.
        if self.root.as_ref().is_some_and(|(_, root)| root != b"/" && within(path, root).is_none()) {
            return Err(Errno::AGAIN);
        }
        match self.mount {
            Some(mount) if mount_id(file)? != mount => Err(Errno::XDEV),
            _ => Ok(()),
        }
    }

    /// For each symlink. A magic one leads to an open file, and not to a path.
    pub(super) fn follow(&self, is_magic: bool) -> Result<()> {
        if self.flags.contains(ResolveFlags::NO_SYMLINKS)
            || is_magic && self.flags.contains(ResolveFlags::NO_MAGICLINKS)
        {
            return Err(Errno::LOOP);
        }
        if is_magic && self.flags.intersects(SCOPED | ResolveFlags::NO_XDEV) {
            Err(Errno::XDEV)
        } else {
            Ok(())
        }
    }

    /// Where an absolute path starts, unless that is the session's root.
    pub(super) fn top(&self) -> Result<Option<Position>> {
        let Some((folder, path)) = &self.root else { return Ok(None) };
        if !self.flags.contains(ResolveFlags::IN_ROOT) {
            return Err(Errno::XDEV);
        }
        Ok(Some(Position { folder: Some(rustix::io::fcntl_dupfd_cloexec(folder, 0)?), path: path.clone() }))
    }
}

impl FileBroker<'_> {
    pub(crate) fn open_how(&self, at: At, how: u64, size: u64) -> Result<Reply> {
        match size {
            ..HOW_BYTES => return Err(Errno::INVAL),
            HOW_BYTES..=MAX_HOW_BYTES => {}
            _ => return Err(Errno::TOOBIG),
        }
        let [flags, mode, resolve] = self.words(how)?;
        if self.bytes(how.wrapping_add(HOW_BYTES), (size - HOW_BYTES) as usize)?.iter().any(|&byte| byte != 0)
        {
            return Err(Errno::TOOBIG);
        }
        let low = |word: u64| u32::try_from(word).map_err(|_| Errno::INVAL);
        let (flags, mode) = (OFlags::from_bits_retain(low(flags)?), Mode::from_bits_retain(low(mode)?));
        let resolve = ResolveFlags::from_bits(resolve).ok_or(Errno::INVAL)?;
        // The kernel checks the flags before it looks at the path, and an empty one leads nowhere.
        if fs::openat2(fs::CWD, "", flags, mode, resolve).is_err_and(|errno| errno == Errno::INVAL) {
            return Err(Errno::INVAL);
        }
        // Whoever asks for this is ready to ask again without.
        if resolve.contains(ResolveFlags::CACHED) {
            return Err(Errno::AGAIN);
        }
        if !resolve.is_empty() {
            self.limits.get_or_init(|| resolve);
        }
        if flags.contains(OFlags::PATH) {
            return self.open_for_path(at, flags);
        }
        self.open(at, flags.bits().cast_signed(), mode.bits().cast_signed())
    }

    /// The kernel cannot hand over an `O_PATH` descriptor for us, and this call cannot continue, since its
    /// flags could change. One for reading does all that it would. Where the caller may have none, it is told
    /// to use `openat`.
    fn open_for_path(&self, at: At, flags: OFlags) -> Result<Reply> {
        let _layout = self.session.layout.read();
        let last = if flags.contains(OFlags::NOFOLLOW) { Last::NoFollow } else { Last::Follow };
        let place = self.resolve_own(at.folder, &self.path_of(at)?, last)?;
        let node = place.node.as_ref().ok_or(Errno::NOENT)?;
        let op = match node.file_type() {
            FileType::Directory => Ops::LIST,
            _ if flags.contains(OFlags::DIRECTORY) => return Err(Errno::NOTDIR),
            FileType::RegularFile if !self.is_in_procfs(&node.pin, &node.stat)? => Ops::OPEN,
            _ => return Err(Errno::NOSYS),
        };
        let decision = self.verdict(&place, op).decision;
        if place.is_anonymous
            || place.is_deleted
            || !matches!(decision, Decision::Allow | Decision::SoftDelete)
        {
            return Err(Errno::NOSYS);
        }
        let reading = OFlags::RDONLY | OFlags::CLOEXEC;
        match fs::openat(&self.session.pinned, pin_name(&node.pin), reading, Mode::empty()) {
            Err(Errno::ACCESS) => Err(Errno::NOSYS),
            opened => Ok(Reply::Descriptor { file: opened?, close_on_exec: flags.contains(OFlags::CLOEXEC) }),
        }
    }

    /// Resolves the call's own path, within any limits that the call has set.
    pub(super) fn resolve_own(&self, folder: i32, path: &[u8], last: Last) -> Result<Place> {
        let Some(&flags) = self.limits.get() else { return self.resolve(folder, path, last) };
        let is_scoped = flags.intersects(SCOPED);
        if flags.contains(ResolveFlags::BENEATH) && path.starts_with(b"/") {
            return Err(Errno::XDEV);
        }
        let start = self.start(folder, if is_scoped && !path.is_empty() { b"." } else { path })?;
        let first = self.or_root(&start.folder);
        let root = is_scoped.then(|| rustix::io::fcntl_dupfd_cloexec(first, 0)).transpose()?;
        let mount = flags.contains(ResolveFlags::NO_XDEV).then(|| mount_id(first.as_fd())).transpose()?;
        let limits = WalkLimits { flags, root: root.map(|root| (root, start.path.clone())), mount };
        self.walk_within(&limits, start, path, last)
    }
}
