//! Signal masks, dispositions and delivery. A set is a word in which bit `n - 1` is signal `n`.

use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

use rustix::io::Result;

use super::{Pid, check};

/// Wakes one of our own threads out of a blocking call. Nothing else sends it: its default is to
/// be ignored, and we own no socket that takes urgent data.
const WAKE: libc::c_int = libc::SIGURG;

pub const fn bit(signal: libc::c_int) -> u64 {
    1 << (signal - 1)
}

/// Sets the calling thread's mask, and returns the old one.
pub fn set_mask(blocked: u64) -> u64 {
    let mut old = 0_u64;
    // SAFETY: the kernel reads and writes one word each, as the last argument says.
    unsafe {
        libc::syscall(libc::SYS_rt_sigprocmask, libc::SIG_SETMASK, &raw const blocked, &raw mut old, 8_usize)
    };
    old
}

/// Of the signals in `chosen`, ignores those in `ignored`, and gives the others their default.
pub fn set_dispositions(chosen: u64, ignored: u64) {
    for signal in (1..=64).filter(|&signal| chosen & bit(signal) != 0) {
        // The kernel's `sigaction`: handler, flags, restorer, mask.
        let action = [if ignored & bit(signal) == 0 { libc::SIG_DFL } else { libc::SIG_IGN }, 0, 0, 0];
        // SAFETY: the kernel reads those four words, and neither value is a function to call.
        unsafe { libc::syscall(libc::SYS_rt_sigaction, signal, &raw const action, 0_usize, 8_usize) };
    }
}

/// Lets [`wake`] interrupt the calling thread and those it starts, and keeps other signals off them.
pub fn accept_wakes() {
    extern "C" fn nothing(_: libc::c_int) {}
    // SAFETY: all zeroes is a valid `sigaction`, and the handler does nothing. With no SA_RESTART
    // the interrupted call fails with EINTR.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        action.sa_sigaction = nothing as *const () as usize;
        libc::sigaction(WAKE, &action, std::ptr::null_mut());
    }
    set_mask(!bit(WAKE));
}

pub fn wake(thread: Pid) {
    let _ = send_to_thread(std::process::id().cast_signed(), thread, WAKE);
}

/// Blocks every signal for the calling thread while it lives.
pub struct SignalBlock(u64);

impl SignalBlock {
    pub fn raise() -> Self {
        Self(set_mask(u64::MAX))
    }
}

impl Drop for SignalBlock {
    fn drop(&mut self) {
        set_mask(self.0);
    }
}

/// A descriptor that is readable while a child's change of state is pending. SIGCHLD must be blocked.
pub fn child_events() -> Result<OwnedFd> {
    let set = bit(libc::SIGCHLD);
    let flags = libc::SFD_CLOEXEC | libc::SFD_NONBLOCK;
    // SAFETY: the kernel reads one word.
    let descriptor =
        check(unsafe { libc::syscall(libc::SYS_signalfd4, -1, &raw const set, 8_usize, flags) })?;
    // SAFETY: the kernel has just made this descriptor, and nothing else knows it.
    Ok(unsafe { OwnedFd::from_raw_fd(descriptor as RawFd) })
}

/// `kill(2)`, for any signal number.
pub fn send(target: Pid, signal: libc::c_int) -> Result<()> {
    // SAFETY: no memory is passed.
    check(unsafe { libc::kill(target, signal) }).map(drop)
}

pub fn send_to_thread(process: Pid, thread: Pid, signal: libc::c_int) -> Result<()> {
    // SAFETY: no memory is passed.
    check(unsafe { libc::syscall(libc::SYS_tgkill, process, thread, signal) }).map(drop)
}

pub fn send_by_handle(process: BorrowedFd<'_>, signal: libc::c_int) -> Result<()> {
    // SAFETY: the only pointer, to signal information, is null.
    check(unsafe { libc::syscall(libc::SYS_pidfd_send_signal, process.as_raw_fd(), signal, 0_usize, 0) })
        .map(drop)
}

/// Whether this thread's id is also its process's.
pub fn is_first_thread(thread: Pid) -> bool {
    // SAFETY: no memory is passed, and signal 0 is not sent.
    check(unsafe { libc::syscall(libc::SYS_tgkill, thread, thread, 0) }).is_ok()
}
