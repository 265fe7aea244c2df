//! Another process's memory.

use rustix::io::Result;

use super::{Pid, check};

/// Reads up to the first unmapped page.
pub fn read(pid: Pid, address: u64, buffer: &mut [u8]) -> Result<usize> {
    let local = libc::iovec { iov_base: buffer.as_mut_ptr().cast(), iov_len: buffer.len() };
    let remote = libc::iovec { iov_base: address as *mut _, iov_len: buffer.len() };
    // SAFETY: the kernel writes only within `buffer`; `remote` is never used as a pointer here.
    check(unsafe { libc::process_vm_readv(pid, &local, 1, &remote, 1, 0) }).map(|count| count as usize)
}

pub fn write(pid: Pid, address: u64, bytes: &[u8]) -> Result<usize> {
    let local = libc::iovec { iov_base: bytes.as_ptr().cast_mut().cast(), iov_len: bytes.len() };
    let remote = libc::iovec { iov_base: address as *mut _, iov_len: bytes.len() };
    // SAFETY: the kernel only reads `bytes`, and what it writes belongs to the other process.
    check(unsafe { libc::process_vm_writev(pid, &local, 1, &remote, 1, 0) }).map(|count| count as usize)
}
