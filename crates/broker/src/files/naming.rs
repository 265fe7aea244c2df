//! The path of a file that is known only by a descriptor.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use agentsh_base::files::inode;
use agentsh_base::path::join;
use rustix::fs::{self, AtFlags, Dir, Mode, OFlags, Stat};
use rustix::io::{Errno, Result};

use super::pin_name;

/// Bounds the climb from a folder whose path is too long for the kernel to spell.
const MAX_CLIMB: usize = 4096;

pub struct FileName {
    pub path: Vec<u8>,
    /// The file has been deleted from there.
    pub is_former: bool,
}

fn same(first: &Stat, second: &Stat) -> bool {
    inode(first) == inode(second)
}

/// `None` for a pipe, a socket or a memory file. `root` is the session's, and `pinned` our `/proc/self/fd`.
pub fn name_of(root: BorrowedFd<'_>, pinned: BorrowedFd<'_>, file: &OwnedFd) -> Result<Option<FileName>> {
    let mut path: Vec<u8> = match fs::readlinkat(pinned, pin_name(file), Vec::new()) {
        Err(Errno::NAMETOOLONG) => {
            return climb(pinned, file).map(|path| Some(FileName { path, is_former: false }));
        }
        spelt => spelt?.into(),
    };
    let mut is_former = false;
    // A file may also really be called that.
    if let Some(former) = path.strip_suffix(b" (deleted)") {
        let own = fs::fstat(file)?;
        let is_own = |named: Result<Stat>| named.is_ok_and(|named| same(&named, &own));
        let in_session = || fs::statat(root, &path[1..], AtFlags::SYMLINK_NOFOLLOW);
        if !is_own(fs::lstat(path.as_slice())) && !is_own(in_session()) {
            if former.starts_with(b"/memfd:") {
                return Ok(None);
            }
            is_former = true;
            path.truncate(former.len());
        }
    }
    Ok(path.starts_with(b"/").then_some(FileName { path, is_former }))
}

/// Looks each folder up in its parent, until one is near enough to the root.
fn climb(pinned: BorrowedFd<'_>, start: &OwnedFd) -> Result<Vec<u8>> {
    let (mut names, mut folder) = (Vec::new(), None::<OwnedFd>);
    for _ in 0..MAX_CLIMB {
        let child = folder.as_ref().unwrap_or(start).as_fd();
        let own = fs::fstat(child)?;
        let parent = fs::openat(child, "..", OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())
            .map_err(|_| Errno::NAMETOOLONG)?;
        let is_child = |name: &Vec<u8>| {
            fs::statat(&parent, name.as_slice(), AtFlags::SYMLINK_NOFOLLOW)
                .is_ok_and(|stat| same(&stat, &own))
        };
        let mut entries =
            Dir::read_from(&parent)?.map_while(Result::ok).map(|entry| entry.file_name().to_bytes().to_vec());
        names.push(entries.find(is_child).ok_or(Errno::NOENT)?);
        match fs::readlinkat(pinned, pin_name(&parent), Vec::new()) {
            Err(Errno::NAMETOOLONG) => folder = Some(parent),
            spelt => return Ok(names.iter().rfold(spelt?.into(), |path: Vec<u8>, name| join(&path, name))),
        }
    }
    Err(Errno::NAMETOOLONG)
}
