//! The stops and deaths of the calling thread's tracees.

use std::collections::VecDeque;

use agentsh_sys::{Pid, ptrace};
use rustix::io::{Errno, Result};

/// The kernel reports the newest tracee first, so every so often all are fetched, or two busy ones
/// could starve the rest.
const FETCH_ALL_EVERY: u32 = 16;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Stop {
    Ended,
    /// The filter has trapped a call.
    Filter,
    /// A call starts or ends.
    Call,
    Exec,
    /// Job control has stopped its process.
    Job,
    /// This signal is about to be delivered.
    Signal(i32),
    /// It has made a new thread or process.
    Birth,
    /// It is new, or was interrupted.
    Other,
}

impl Stop {
    fn of(status: i32) -> Self {
        const CALL: i32 = libc::SIGTRAP | 0x80;
        match (status >> 16, libc::WSTOPSIG(status)) {
            _ if !libc::WIFSTOPPED(status) => Self::Ended,
            (0, CALL) => Self::Call,
            (0, signal) => Self::Signal(signal),
            (libc::PTRACE_EVENT_SECCOMP, _) => Self::Filter,
            (libc::PTRACE_EVENT_EXEC, _) => Self::Exec,
            (libc::PTRACE_EVENT_STOP, signal) if signal != libc::SIGTRAP => Self::Job,
            (libc::PTRACE_EVENT_STOP, _) => Self::Other,
            _ => Self::Birth,
        }
    }
}

#[derive(Default)]
pub struct Events {
    fetched: VecDeque<(Pid, Stop)>,
    count: u32,
}

fn fetch(waits: bool) -> Result<(Pid, Stop)> {
    ptrace::next_change(waits).map(|(thread, status)| (thread, Stop::of(status)))
}

impl Events {
    /// Fails with EINTR when woken, and with ECHILD once no tracee is left.
    pub fn next(&mut self) -> Result<(Pid, Stop)> {
        self.count = self.count.wrapping_add(1);
        if self.fetched.is_empty() && self.count.is_multiple_of(FETCH_ALL_EVERY) {
            self.fetched.extend(std::iter::from_fn(|| fetch(false).ok()));
        }
        self.fetched.pop_front().map_or_else(|| fetch(true), Ok)
    }

    /// Keeps the others for later. Waiting for one thread alone could hang, since a process's first is
    /// not reported dead until we have heard of all the rest.
    pub fn first(&mut self, wanted: impl Fn(Pid, Stop) -> bool) -> Result<(Pid, Stop)> {
        let known = self.fetched.iter().position(|&(thread, stop)| wanted(thread, stop));
        if let Some(event) = known.and_then(|index| self.fetched.remove(index)) {
            return Ok(event);
        }
        loop {
            match fetch(true) {
                Ok((thread, stop)) if wanted(thread, stop) => return Ok((thread, stop)),
                Ok(other) => self.fetched.push_back(other),
                Err(Errno::INTR) => {}
                Err(_) => return Err(Errno::SRCH),
            }
        }
    }

    pub fn put_back(&mut self, thread: Pid, stop: Stop) {
        self.fetched.push_front((thread, stop));
    }

    /// Drops what was fetched about a thread whose id now names another.
    pub fn forget(&mut self, thread: Pid) {
        self.fetched.retain(|&(other, _)| other != thread);
    }
}
