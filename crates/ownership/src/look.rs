//! What tells one file from another, and one state of it from the next.

use std::os::fd::AsFd;

use agentsh_policy::files::Inode;
use rustix::fs::{self, AtFlags, FileType, StatxFlags, StatxTimestamp};
use rustix::io::Result;

/// An inode number is used again, and a device's number can change at a reboot. So a file is known by
/// its number and its time of birth, and by its device only on a file system that keeps no such time.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Id {
    pub number: u64,
    pub born: i64,
    pub device: u64,
}

/// The time of the last change of content, and the size. A rename, a link and a stay in the trash leave
/// both alone. A session can set them only on a file that is still its own, or that has been disowned.
pub type ContentStamp = (i64, u64);

#[derive(Debug, Clone, Copy)]
pub struct FileState {
    pub id: Id,
    pub stamp: ContentStamp,
    /// When anything about it last changed, which no program can set.
    pub changed: i64,
    pub inode: Inode,
    pub file_type: FileType,
}

fn nanoseconds(time: StatxTimestamp) -> i64 {
    time.tv_sec.wrapping_mul(1_000_000_000).wrapping_add(time.tv_nsec.into())
}

impl FileState {
    pub fn at(path: &[u8]) -> Result<Self> {
        Self::take(fs::CWD, path, AtFlags::SYMLINK_NOFOLLOW)
    }

    pub fn of(file: impl AsFd) -> Result<Self> {
        Self::take(file, b"", AtFlags::EMPTY_PATH)
    }

    fn take(folder: impl AsFd, path: &[u8], flags: AtFlags) -> Result<Self> {
        let found = fs::statx(folder, path, flags, StatxFlags::BASIC_STATS | StatxFlags::BTIME)?;
        let (device, number) = (fs::makedev(found.stx_dev_major, found.stx_dev_minor), found.stx_ino);
        let has_birth = StatxFlags::from_bits_retain(found.stx_mask).contains(StatxFlags::BTIME);
        let id = match if has_birth { nanoseconds(found.stx_btime) } else { 0 } {
            0 => Id { number, born: 0, device },
            born => Id { number, born, device: 0 },
        };
        let file_type = FileType::from_raw_mode(found.stx_mode.into());
        let stamp = match file_type {
            FileType::RegularFile => (nanoseconds(found.stx_mtime), found.stx_size),
            // What is in a folder has owners of its own.
            _ => (0, 0),
        };
        Ok(Self { id, stamp, changed: nanoseconds(found.stx_ctime), inode: (device, number), file_type })
    }
}
