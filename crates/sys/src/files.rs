//! Calls on open files.

use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

use rustix::fs::Mode;
use rustix::io::Result;

use super::check;

/// Fills the start of `buffer` with `linux_dirent64` records, and returns their length.
pub fn read_entries(folder: BorrowedFd<'_>, buffer: &mut [u8]) -> Result<usize> {
    // SAFETY: the kernel writes at most this many bytes.
    let length =
        unsafe { libc::syscall(libc::SYS_getdents64, folder.as_raw_fd(), buffer.as_mut_ptr(), buffer.len()) };
    check(length).map(|length| length as usize)
}

/// `fchmod` that takes an `O_PATH` descriptor too, from Linux 6.6 on.
pub fn set_mode(file: BorrowedFd<'_>, mode: Mode) -> Result<()> {
    let (number, mode) = (file.as_raw_fd(), mode.as_raw_mode());
    // SAFETY: the kernel reads only the empty string.
    check(unsafe { libc::syscall(libc::SYS_fchmodat2, number, c"".as_ptr(), mode, libc::AT_EMPTY_PATH) })
        .map(drop)
}

/// Closes the file behind `descriptor`, which stands for `other` from then on.
pub fn replace(descriptor: BorrowedFd<'_>, other: BorrowedFd<'_>) -> Result<()> {
    // SAFETY: no memory is passed, and the number stays open for its owner.
    check(unsafe { libc::dup3(other.as_raw_fd(), descriptor.as_raw_fd(), libc::O_CLOEXEC) }).map(drop)
}

/// Gives this thread a descriptor table that has only the standard three and copies of `kept`.
///
/// # Safety
/// `kept` must be distinct, and open until this returns. From then on the thread must use no descriptor
/// from before, and hand none of its own to another thread.
pub unsafe fn isolate<const N: usize>(kept: [RawFd; N]) -> Result<[OwnedFd; N]> {
    let close = |first: RawFd, last: RawFd| {
        // SAFETY: the call leaves the shared table before it closes anything.
        check(unsafe { libc::syscall(libc::SYS_close_range, first, last, libc::CLOSE_RANGE_UNSHARE) })
    };
    let (mut falling, mut last) = (kept, RawFd::MAX);
    falling.sort_unstable_by(|first, second| second.cmp(first));
    for number in falling.into_iter().filter(|&number| number > 2).chain([2]) {
        if number < last {
            close(number + 1, last)?;
        }
        last = number - 1;
    }
    // SAFETY: they are open in the new table, where nothing else owns them.
    Ok(kept.map(|number| unsafe { OwnedFd::from_raw_fd(number) }))
}

/// `F_OFD_SETLK` or `F_OFD_GETLK`.
pub fn lock_range(file: BorrowedFd<'_>, command: libc::c_int, lock: &mut libc::flock) -> Result<()> {
    assert!(matches!(command, libc::F_OFD_SETLK | libc::F_OFD_GETLK));
    // SAFETY: for these two the kernel reads, and may write, one `flock`.
    check(unsafe { libc::fcntl(file.as_raw_fd(), command, std::ptr::from_mut(lock)) }).map(drop)
}
