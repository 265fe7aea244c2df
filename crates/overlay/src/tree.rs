//! The files behind the mount: the real folder and, in review, the changes that lie over it.
//!
//! Paths are relative to the workspace, and the empty one is its root. None is ever followed through
//! a symlink: the kernel does that itself, in the session's own view.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use agentsh_base::files::thread_pin_path;
use agentsh_base::path::{join, split};
use agentsh_quarantine::{Held, TRASH_PREFIX};
use rustc_hash::FxHashSet;
use rustix::fs::{self, FileType, Mode, OFlags, RawDir, ResolveFlags, Stat};
use rustix::io::{Errno, Result};

const PATH_MAX: usize = 4096;
const FOLDER: OFlags = OFlags::PATH.union(OFlags::DIRECTORY);

pub struct MergedTree {
    real: OwnedFd,
    held: Option<Held>,
}

pub struct Listed {
    pub name: Box<[u8]>,
    pub file_type: FileType,
    pub inode: u64,
}

pub fn is_trash(name: &[u8]) -> bool {
    name.starts_with(TRASH_PREFIX.as_bytes())
}

pub fn file_type(stat: &Stat) -> FileType {
    FileType::from_raw_mode(stat.st_mode)
}

pub fn beneath(root: BorrowedFd<'_>, path: &[u8], flags: OFlags) -> Result<OwnedFd> {
    if path.len() >= PATH_MAX {
        let near = split(&path[..PATH_MAX - 1]).0;
        if near.is_empty() {
            return Err(Errno::NAMETOOLONG);
        }
        return beneath(beneath(root, near, FOLDER)?.as_fd(), &path[near.len() + 1..], flags);
    }
    let path = if path.is_empty() { b"." } else { path };
    let flags = flags | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    fs::openat2(root, path, flags, Mode::empty(), ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS)
}

pub fn reopen(file: impl AsFd, flags: OFlags) -> Result<OwnedFd> {
    fs::open(thread_pin_path(&file), flags | OFlags::CLOEXEC, Mode::empty())
}

fn read_folder(folder: &OwnedFd, mut visit: impl FnMut(Listed)) -> Result<()> {
    let mut buffer = Vec::with_capacity(32 << 10);
    let mut entries = RawDir::new(folder, buffer.spare_capacity_mut());
    while let Some(entry) = entries.next().transpose()? {
        let name = entry.file_name().to_bytes();
        if name != b"." && name != b".." && !is_trash(name) {
            visit(Listed { name: name.into(), file_type: entry.file_type(), inode: entry.ino() });
        }
    }
    Ok(())
}

impl MergedTree {
    pub fn new(folder: &Path, held: Option<Held>) -> Result<Self> {
        Ok(Self { real: fs::open(folder, FOLDER | OFlags::CLOEXEC, Mode::empty())?, held })
    }

    pub fn holds_changes(&self) -> bool {
        self.held.is_some()
    }

    /// Whether, while changes are held, this is still the real folder's own file.
    pub fn is_original(&self, path: &[u8]) -> bool {
        self.held.as_ref().is_some_and(|held| beneath(held.upper(), path, OFlags::PATH).is_err())
    }

    pub fn open(&self, path: &[u8], flags: OFlags) -> Result<OwnedFd> {
        if let Some(held) = &self.held {
            match beneath(held.upper(), path, flags) {
                Err(Errno::NOENT) if held.is_hidden(path) => return Err(Errno::NOENT),
                Err(Errno::NOENT) if flags.intersects(OFlags::ACCMODE) => return Err(Errno::NOENT),
                Err(Errno::NOENT) => {}
                found => return found,
            }
        }
        beneath(self.real.as_fd(), path, flags)
    }

    pub fn stat(&self, path: &[u8]) -> Result<Stat> {
        if is_trash(split(path).1) {
            return Err(Errno::NOENT);
        }
        fs::fstat(self.open(path, OFlags::PATH)?)
    }

    /// Makes what is at `path` safe to change.
    pub fn prepare(&self, path: &[u8]) -> Result<()> {
        self.held.as_ref().map_or(Ok(()), |held| held.copy_up(path).map_err(Errno::from))
    }

    /// The folder in which to add or remove the last name of `path`.
    pub fn folder_to_change(&self, path: &[u8]) -> Result<OwnedFd> {
        let folder = split(path).0;
        self.prepare(folder)?;
        self.open(folder, FOLDER)
    }

    /// Fails if a held change could not make `path`, because the real folder has it.
    pub fn require_vacant(&self, path: &[u8]) -> Result<()> {
        if self.holds_changes() && self.stat(path).is_ok() { Err(Errno::EXIST) } else { Ok(()) }
    }

    /// Makes all that shows at and beneath `path` the held changes' own, to be moved.
    pub fn detach(&self, path: &[u8]) -> Result<()> {
        let Some(held) = &self.held else { return Ok(()) };
        held.copy_up_tree(path).map_err(Errno::from)?;
        self.hide(path)
    }

    /// Takes the real folder's own entry out of sight.
    pub fn hide(&self, path: &[u8]) -> Result<()> {
        self.held.as_ref().map_or(Ok(()), |held| held.hide(path).map_err(Errno::from))
    }

    pub fn list(&self, path: &[u8]) -> Result<Vec<Listed>> {
        let (flags, mut listed) = (OFlags::RDONLY | OFlags::DIRECTORY, Vec::new());
        read_folder(&self.open(path, flags)?, |entry| listed.push(entry))?;
        let Some(held) = &self.held else { return Ok(listed) };
        let mut changed = FxHashSet::default();
        if !self.is_original(path) {
            changed.extend(listed.iter().map(|entry| entry.name.clone()));
            if let (false, Ok(real)) = (held.is_hidden(path), beneath(self.real.as_fd(), path, flags)) {
                read_folder(&real, |entry| listed.extend((!changed.contains(&entry.name)).then_some(entry)))?;
            }
        }
        listed.retain(|entry| changed.contains(&entry.name) || !held.is_hidden(&join(path, &entry.name)));
        Ok(listed)
    }
}
