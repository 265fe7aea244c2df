//! The kernel's interfaces: each raw system call that no safe crate offers, wrapped once, and `/proc`.
//!
//! This crate decides nothing. It trusts the kernel, but not what a process can put in `/proc` or in its own
//! memory. Each `unsafe` block gives the fact that makes it sound. Start at [`seccomp`].

pub mod arch;
pub mod fanotify;
pub mod files;
pub mod ids;
pub mod landlock;
pub mod memory;
pub mod process;
pub mod procfs;
pub mod ptrace;
pub mod seccomp;
pub mod signals;
pub mod sockets;
pub mod tcp_table;

use std::os::fd::OwnedFd;

use rustix::io::{Errno, Result};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

pub type Pid = libc::pid_t;

/// Turns the C convention for failure into a `Result`.
fn check(status: impl TryInto<i64>) -> Result<i64> {
    match status.try_into() {
        Ok(status) if status != -1 => Ok(status),
        _ => Err(errno(&std::io::Error::last_os_error())),
    }
}

/// Lets the runtime wait on a descriptor.
pub fn watch(file: OwnedFd, interest: Interest) -> std::io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: an `OwnedFd` is open, and is the same descriptor, for as long as it lives.
    Ok(unsafe { AsyncFd::register_with_interest(file, interest) }?)
}

pub fn random() -> Result<u64> {
    let mut word = 0_u64;
    // SAFETY: the kernel writes at most these eight bytes.
    check(unsafe { libc::getrandom((&raw mut word).cast(), size_of_val(&word), 0) }).map(|_| word)
}

pub fn errno(error: &std::io::Error) -> Errno {
    Errno::from_io_error(error).unwrap_or(Errno::IO)
}
