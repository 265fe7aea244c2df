//! Waits that end only because their thread is traced.
//!
//! The kernel drops a signal that a process ignores, but wakes a tracee for it. Most calls then restart
//! unnoticed. A few, such as `epoll_wait`, would fail with EINTR.

#[cfg_attr(target_arch = "aarch64", path = "aarch64.rs")]
#[cfg_attr(target_arch = "x86_64", path = "x86_64.rs")]
mod interruptions;

use std::time::{Duration, Instant};

use agentsh_sys::{Pid, arch, ptrace};
use rustc_hash::FxHashMap;
use rustix::io::Result;

use self::interruptions::Interruptions;

#[derive(Default)]
pub struct Restarts {
    /// For each thread, the arguments of the timed wait that was last restarted, and when that first happened.
    timed: FxHashMap<Pid, ([u64; 6], Instant)>,
    interruptions: Interruptions,
}

impl Restarts {
    /// For a thread at the start of one of [`arch::NOTED_WAITS`].
    pub fn note(&mut self, thread: Pid) -> Result<()> {
        ptrace::registers(thread).map(|registers| self.interruptions.note(thread, &registers))
    }

    pub fn forget(&mut self, thread: Pid) {
        self.timed.remove(&thread);
        self.interruptions.forget(thread);
    }

    /// For a thread that is about to get a signal. Its call still fails if a handler runs.
    pub fn arrange(&mut self, thread: Pid, signal: i32) -> Result<()> {
        let registers = ptrace::registers(thread)?;
        let Some((number, arguments)) = self.interruptions.call(thread, &registers, signal)? else {
            return Ok(());
        };
        match (number, arguments[3] as i32) {
            (libc::SYS_close, _) => Ok(()),
            (arch::EPOLL_WAIT | libc::SYS_epoll_pwait, timeout @ 1..)
                if self.has_timed_out(thread, arguments, Duration::from_millis(timeout as u64)) =>
            {
                ptrace::set_registers(thread, &arch::with_result(registers, 0))
            }
            _ => self.interruptions.restart(thread, registers, arguments),
        }
    }

    /// A restarted wait counts from the start again, so a stream of signals would keep it from ever ending.
    fn has_timed_out(&mut self, thread: Pid, arguments: [u64; 6], timeout: Duration) -> bool {
        let is_same =
            |&(earlier, since): &([u64; 6], Instant)| earlier == arguments && since.elapsed() < 2 * timeout;
        let (_, since) = self.timed.remove(&thread).filter(is_same).unwrap_or((arguments, Instant::now()));
        let has_timed_out = since.elapsed() >= timeout;
        if !has_timed_out {
            self.timed.insert(thread, (arguments, since));
        }
        has_timed_out
    }
}
