//! Files on disk, and our descriptors for them.

use std::io::{self, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

/// After a crash, `file` holds the old content or the new.
pub fn replace(file: &Path, content: &[u8], mode: u32) -> io::Result<()> {
    let mut draft = tempfile::NamedTempFile::new_in(file.parent().unwrap_or(file))?;
    draft.write_all(content)?;
    draft.as_file().set_permissions(PermissionsExt::from_mode(mode))?;
    draft.as_file().sync_all()?;
    // It is closed first, since a program that is open for writing cannot start.
    Ok(draft.into_temp_path().persist(file)?)
}

/// Where our binary is, also after an upgrade has put another file there.
pub fn own_program() -> io::Result<Vec<u8>> {
    let own = crate::path::bytes(&std::env::current_exe()?);
    Ok(own.strip_suffix(b" (deleted)").unwrap_or(&own).to_vec())
}

/// The device and inode number, which tell a file from every other.
pub fn inode(stat: &rustix::fs::Stat) -> (u64, u64) {
    (stat.st_dev, stat.st_ino)
}

/// A path to the very file behind a descriptor, for calls that take none. It holds while that is open.
pub fn pin_path(file: &impl AsFd) -> String {
    format!("/proc/self/fd/{}", file.as_fd().as_raw_fd())
}

/// As [`pin_path`], for a thread that may have a table of descriptors of its own.
pub fn thread_pin_path(file: &impl AsFd) -> String {
    format!("/proc/thread-self/fd/{}", file.as_fd().as_raw_fd())
}

/// One of a file's times, which may lie before 1970.
pub fn time(seconds: i64, nanoseconds: u64) -> SystemTime {
    let whole = Duration::from_secs(seconds.unsigned_abs());
    let at = if seconds < 0 { UNIX_EPOCH.checked_sub(whole) } else { UNIX_EPOCH.checked_add(whole) };
    at.and_then(|at| at.checked_add(Duration::from_nanos(nanoseconds))).unwrap_or(UNIX_EPOCH)
}
