//! One file, link or folder: what it looks like, and how to copy it.
//!
//! A node is held by an `O_PATH` descriptor and reached through `/proc/self/fd`, so that a name
//! which is swapped for a symlink meanwhile leads nowhere.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use agentsh_base::files::thread_pin_path;
use rustix::fs::{self, AtFlags, CWD, FileType, Gid, Mode, OFlags, Stat, Timespec, Uid, XattrFlags};
use rustix::io::{Errno, Result};
use serde::{Deserialize, Serialize};

use crate::error::errno;
use crate::lines::escaped;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum NodeKind {
    File,
    Folder,
    Symlink,
    Fifo,
    Socket,
    CharDevice,
    BlockDevice,
}

impl NodeKind {
    pub(crate) fn of(stat: &Stat) -> Self {
        match FileType::from_raw_mode(stat.st_mode) {
            FileType::Directory => Self::Folder,
            FileType::Symlink => Self::Symlink,
            FileType::Fifo => Self::Fifo,
            FileType::Socket => Self::Socket,
            FileType::CharacterDevice => Self::CharDevice,
            FileType::BlockDevice => Self::BlockDevice,
            FileType::RegularFile | FileType::Unknown => Self::File,
        }
    }

    pub fn file_type(self) -> FileType {
        match self {
            Self::File => FileType::RegularFile,
            Self::Folder => FileType::Directory,
            Self::Symlink => FileType::Symlink,
            Self::Fifo => FileType::Fifo,
            Self::Socket => FileType::Socket,
            Self::CharDevice => FileType::CharacterDevice,
            Self::BlockDevice => FileType::BlockDevice,
        }
    }
}

pub(crate) fn is_folder(stat: &Stat) -> bool {
    NodeKind::of(stat) == NodeKind::Folder
}

pub(crate) use agentsh_base::files::inode;

/// Device and inode number.
pub(crate) type Inode = (u64, u64);

/// Seconds and nanoseconds since 1970.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct Time(pub i64, pub u32);

impl Time {
    pub fn now() -> Self {
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        Self(now.as_secs() as i64, now.subsec_nanos())
    }

    pub fn changed(stat: &Stat) -> Self {
        Self(stat.st_ctime, stat.st_ctime_nsec as u32)
    }

    pub fn age(self) -> Duration {
        SystemTime::from(self).elapsed().unwrap_or_default()
    }

    fn spec(self) -> Timespec {
        Timespec { tv_sec: self.0, tv_nsec: self.1.into() }
    }
}

impl From<Time> for SystemTime {
    fn from(Time(seconds, nanos): Time) -> Self {
        agentsh_base::files::time(seconds, nanos.into())
    }
}

impl From<fs::StatxTimestamp> for Time {
    fn from(time: fs::StatxTimestamp) -> Self {
        Self(time.tv_sec, time.tv_nsec)
    }
}

/// Enough to tell that a file has changed. It leaves out the inode and its change time, so that a
/// file which has been to the trash and back still looks the same.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Snapshot {
    pub kind: NodeKind,
    pub mode: u32,
    pub size: u64,
    pub modified: Time,
}

impl Snapshot {
    pub fn of(stat: &Stat) -> Self {
        Meta::of(stat).look()
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Xattr(#[serde(with = "escaped")] Vec<u8>, #[serde(with = "escaped")] Vec<u8>);

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Meta {
    pub kind: NodeKind,
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    pub size: u64,
    pub accessed: Time,
    pub modified: Time,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub xattrs: Vec<Xattr>,
}

impl Meta {
    /// All but the extended attributes.
    pub fn of(stat: &Stat) -> Self {
        Self {
            kind: NodeKind::of(stat),
            mode: stat.st_mode & 0o7777,
            uid: stat.st_uid,
            gid: stat.st_gid,
            size: if is_folder(stat) { 0 } else { stat.st_size as u64 },
            accessed: Time(stat.st_atime, stat.st_atime_nsec as u32),
            modified: Time(stat.st_mtime, stat.st_mtime_nsec as u32),
            xattrs: Vec::new(),
        }
    }

    pub fn read(node: impl AsFd, stat: &Stat) -> Self {
        Self { xattrs: xattrs(node), ..Self::of(stat) }
    }

    pub fn look(&self) -> Snapshot {
        let modified = if self.kind == NodeKind::Folder { Time::default() } else { self.modified };
        Snapshot { kind: self.kind, mode: self.mode, size: self.size, modified }
    }

    /// An owner or attribute that this user or filesystem cannot set is left out, as `cp -a` does.
    pub fn apply(&self, node: impl AsFd) -> Result<()> {
        let found = fs::fstat(&node)?;
        if NodeKind::of(&found) != self.kind {
            return Err(Errno::STALE);
        }
        let chown = |uid, gid| fs::chownat(&node, "", uid, gid, AtFlags::EMPTY_PATH).is_ok();
        let mut mode = self.mode;
        // A set-id bit must not come to stand for someone else.
        if found.st_gid != self.gid && !chown(None, Some(Gid::from_raw(self.gid))) {
            mode &= !0o2000;
        }
        if found.st_uid != self.uid && !chown(Some(Uid::from_raw(self.uid)), None) {
            mode &= !0o4000;
        }
        // A new node inherits its folder's default ACL, which the original may not have had.
        for Xattr(name, _) in xattrs(&node) {
            if !name.starts_with(b"security.") && !self.xattrs.iter().any(|kept| kept.0 == name) {
                let _ = fs::removexattr(thread_pin_path(&node), name);
            }
        }
        if !self.xattrs.is_empty() && self.kind != NodeKind::Symlink && found.st_mode & 0o200 == 0 {
            chmod(&node, found.st_mode & 0o777 | 0o200)?;
        }
        for Xattr(name, value) in &self.xattrs {
            match fs::setxattr(thread_pin_path(&node), name, value, XattrFlags::empty()) {
                Ok(()) | Err(Errno::NOTSUP | Errno::PERM | Errno::ACCESS | Errno::INVAL) => {}
                Err(cause) => return Err(cause),
            }
        }
        if self.kind != NodeKind::Symlink {
            chmod(&node, mode)?;
        }
        self.apply_times(node)
    }

    pub fn apply_times(&self, node: impl AsFd) -> Result<()> {
        let times =
            fs::Timestamps { last_access: self.accessed.spec(), last_modification: self.modified.spec() };
        fs::utimensat(CWD, thread_pin_path(&node), &times, AtFlags::empty())
    }
}

pub(crate) fn hold(folder: impl AsFd, name: &[u8]) -> Result<OwnedFd> {
    let name = if name.is_empty() { b"." } else { name };
    fs::openat(folder, name, OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())
}

pub(crate) fn lstat(folder: impl AsFd, name: &[u8]) -> Result<Stat> {
    fs::statat(folder, name, AtFlags::SYMLINK_NOFOLLOW | AtFlags::EMPTY_PATH)
}

pub(crate) fn chmod(node: impl AsFd, mode: u32) -> Result<()> {
    fs::chmod(thread_pin_path(&node), Mode::from_raw_mode(mode))
}

/// Those that this user may read.
fn xattrs(node: impl AsFd) -> Vec<Xattr> {
    fn fetch(call: impl Fn(&mut [u8]) -> Result<usize>) -> Option<Vec<u8>> {
        // Linux allows no value, and no list of names, over 64 KiB.
        [256, 1 << 16].into_iter().find_map(|room| {
            let mut buffer = vec![0; room];
            let length = call(&mut buffer).ok()?;
            buffer.truncate(length);
            Some(buffer)
        })
    }
    let path = thread_pin_path(&node);
    let names = fetch(|buffer| fs::listxattr(&path, buffer)).unwrap_or_default();
    let mut names: Vec<_> = names.split(|&byte| byte == 0).filter(|name| !name.is_empty()).collect();
    names.sort_unstable();
    let read = |name: &[u8]| Some(Xattr(name.to_vec(), fetch(|buffer| fs::getxattr(&path, name, buffer))?));
    names.into_iter().filter_map(read).collect()
}

/// Opens a regular file. Its owner gets in whatever its mode.
pub(crate) fn reopen(node: impl AsFd, flags: OFlags) -> Result<File> {
    let stat = fs::fstat(&node)?;
    if NodeKind::of(&stat) != NodeKind::File {
        return Err(Errno::STALE);
    }
    let open = || fs::open(thread_pin_path(&node), flags | OFlags::CLOEXEC | OFlags::NONBLOCK, Mode::empty());
    match open() {
        Err(Errno::ACCESS) if chmod(&node, stat.st_mode & 0o7777 | 0o600).is_ok() => {
            let opened = open();
            chmod(&node, stat.st_mode & 0o7777).and(opened)
        }
        opened => opened,
    }
    .map(File::from)
}

pub(crate) fn link_target(node: impl AsFd) -> Result<Vec<u8>> {
    Ok(fs::readlinkat(node, "", Vec::new())?.into_bytes())
}

/// Fills an empty file. It shares blocks where the filesystem can, and keeps holes.
pub(crate) fn copy_content(mut from: &File, mut to: &File) -> Result<()> {
    if fs::ioctl_ficlone(to, from).is_ok() {
        return Ok(());
    }
    let size = fs::fstat(from)?.st_size as u64;
    let mut at = 0;
    while at < size {
        let (start, end) = match fs::seek(from, fs::SeekFrom::Data(at)) {
            Ok(start) => (start, fs::seek(from, fs::SeekFrom::Hole(start)).unwrap_or(size).max(start + 1)),
            Err(Errno::NXIO) => break,
            Err(_) => (at, size),
        };
        from.seek(SeekFrom::Start(start)).and_then(|_| to.seek(SeekFrom::Start(start))).map_err(errno)?;
        std::io::copy(&mut from.take(end - start), &mut to).map_err(errno)?;
        at = end;
    }
    fs::ftruncate(to, size)
}

/// Makes a private copy of anything but a folder, with none of its metadata.
pub(crate) fn copy(node: impl AsFd, folder: impl AsFd, name: &[u8]) -> Result<()> {
    let stat = fs::fstat(&node)?;
    match NodeKind::of(&stat) {
        NodeKind::File => {
            let from = reopen(node, OFlags::RDONLY)?;
            copy_content(&from, &crate::places::create(folder, name, OFlags::EXCL)?.into())
        }
        NodeKind::Folder => Err(Errno::ISDIR),
        NodeKind::Symlink => fs::symlinkat(link_target(node)?, folder, name),
        kind => fs::mknodat(folder, name, kind.file_type(), Mode::RUSR | Mode::WUSR, stat.st_rdev),
    }
}

/// Whether two nodes of one kind and size hold the same.
pub(crate) fn same_content(first: impl AsFd, second: impl AsFd) -> Result<bool> {
    const CHUNK: u64 = 1 << 16;
    let stat = fs::fstat(&first)?;
    match NodeKind::of(&stat) {
        NodeKind::File => {}
        NodeKind::Symlink => return Ok(link_target(first)? == link_target(second)?),
        _ => return Ok(stat.st_rdev == fs::fstat(second)?.st_rdev),
    }
    let files = [reopen(first, OFlags::RDONLY)?, reopen(second, OFlags::RDONLY)?];
    let mut chunks = [(); 2].map(|()| Vec::with_capacity(CHUNK as usize));
    loop {
        for (file, chunk) in files.iter().zip(&mut chunks) {
            chunk.clear();
            file.take(CHUNK).read_to_end(chunk).map_err(errno)?;
        }
        if chunks[0] != chunks[1] || chunks[0].is_empty() {
            return Ok(chunks[0] == chunks[1]);
        }
    }
}

/// A rename that replaces nothing, also on a filesystem that has no flag for that.
pub(crate) fn rename_new(from: impl AsFd, name: &[u8], to: impl AsFd, new_name: &[u8]) -> Result<()> {
    match fs::renameat_with(&from, name, &to, new_name, fs::RenameFlags::NOREPLACE) {
        // gVisor's overlay takes the mark of a deleted file for a file.
        Err(Errno::INVAL | Errno::NOSYS | Errno::EXIST) => match lstat(&to, new_name) {
            Ok(_) => Err(Errno::EXIST),
            Err(Errno::NOENT) => fs::renameat(from, name, to, new_name),
            Err(cause) => Err(cause),
        },
        outcome => outcome,
    }
}
