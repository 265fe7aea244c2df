//! The two Landlock calls that the `landlock` crate does not offer by themselves.

use std::os::fd::{AsRawFd, BorrowedFd};

use rustix::io::Result;

use super::check;

/// The ABI version that the kernel claims, or 0.
pub fn version() -> u32 {
    const QUERY_VERSION: libc::c_uint = 1;
    // SAFETY: with this flag the kernel requires a null pointer and touches no memory.
    let version =
        unsafe { libc::syscall(libc::SYS_landlock_create_ruleset, 0_usize, 0_usize, QUERY_VERSION) };
    u32::try_from(version).unwrap_or(0)
}

pub fn restrict_self(ruleset: BorrowedFd<'_>) -> Result<()> {
    // SAFETY: no memory is passed.
    check(unsafe { libc::syscall(libc::SYS_landlock_restrict_self, ruleset.as_raw_fd(), 0) }).map(drop)
}
