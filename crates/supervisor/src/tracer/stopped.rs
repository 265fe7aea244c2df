//! A thread that is stopped in a system call, and the calls of ours that it makes in that one's place.

use agentsh_sys::memory::Memory;
use agentsh_sys::procfs::Fields;
use agentsh_sys::signals::{self, bit};
use agentsh_sys::{Pid, arch, ptrace};
use rustix::io::{Errno, Result};

use super::events::{Events, Stop};

/// The kernel's own errors for "interrupted". It restarts the call if the handler's flags say so,
/// always, or if no handler runs.
pub const ERESTARTSYS: i64 = 512;
pub const ERESTARTNOINTR: i64 = 513;
pub const ERESTARTNOHAND: i64 = 514;

const IGNORED_BY_DEFAULT: u64 =
    bit(libc::SIGCHLD) | bit(libc::SIGURG) | bit(libc::SIGWINCH) | bit(libc::SIGCONT);

/// What is known of how this host stops a thread.
#[derive(Default)]
pub struct Stops {
    pub events: Events,
    /// The kernel runs the filter, and so stops only at the calls that it traps.
    pub is_filtered: bool,
    /// The filter's stop comes before the call's first, as in gVisor, and not after it. `None` until tried.
    pub is_filter_first: Option<bool>,
}

impl Stops {
    pub fn resume(&self, thread: Pid, signal: i32) -> Result<()> {
        ptrace::resume(thread, !self.is_filtered, signal)
    }

    /// gVisor wakes no thread for a signal that comes while it is stopped in a call, not even afterwards.
    fn overlooks_signals(&self) -> bool {
        self.is_filter_first == Some(true)
    }

    /// Resumes a thread whose call will not block, and has it look for signals afterwards.
    pub fn release(&self, thread: Pid) -> Result<()> {
        if self.overlooks_signals() {
            ptrace::interrupt(thread)?;
        }
        self.resume(thread, 0)
    }

    /// As `release`, for a call that an interrupt would have restart for ever. Unblocking a signal makes
    /// the thread look only if one is there.
    pub fn release_to_block(&self, thread: Pid) -> Result<()> {
        if self.overlooks_signals() {
            let own = ptrace::signal_mask(thread)?;
            ptrace::set_signal_mask(thread, u64::MAX)?;
            ptrace::set_signal_mask(thread, own)?;
        }
        self.resume(thread, 0)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum StopPoint {
    /// Before the call, with the stop at its start yet to come.
    Filtered,
    Entered,
    /// It runs, and its next stop is the call's end.
    Running,
    Ended,
}

pub struct Stopped {
    pub thread: Pid,
    /// As they were when it made its call.
    saved: libc::user_regs_struct,
    stage: StopPoint,
    /// Its own signal mask, while it has ours.
    mask: Option<u64>,
    /// Its process was stopped while it worked for us.
    missed_job_stop: bool,
}

impl Stopped {
    pub fn new(thread: Pid, saved: libc::user_regs_struct, stops: &Stops) -> Self {
        let stage =
            if stops.is_filter_first == Some(true) { StopPoint::Filtered } else { StopPoint::Entered };
        Self { thread, saved, stage, mask: None, missed_job_stop: false }
    }

    pub fn call(&self) -> (i64, [u64; 6]) {
        arch::call_of(&self.saved)
    }

    /// Whether its own call can still run as it stands.
    pub fn is_untouched(&self) -> bool {
        matches!(self.stage, StopPoint::Filtered | StopPoint::Entered)
    }

    /// Finds out the order of this host's stops. For the first thread of a process.
    pub fn try_order(&mut self, stops: &mut Stops) -> Result<()> {
        let is_filter_first = self.make(stops, libc::SYS_getpid, &[]) != Ok(self.thread as u64);
        stops.is_filter_first = Some(is_filter_first);
        if is_filter_first {
            self.step(stops)?;
        }
        Ok(())
    }

    /// Has it make a call that does not block.
    pub fn make(&mut self, stops: &mut Stops, number: i64, arguments: &[u64]) -> Result<u64> {
        self.start(stops, number, arguments)?;
        self.finish(stops)
    }

    /// Sets a call going. [`Self::outcome`] must follow its next [`Stop::Call`].
    pub fn start(&mut self, stops: &mut Stops, number: i64, arguments: &[u64]) -> Result<()> {
        self.enter(stops, number, arguments)?;
        self.stage = StopPoint::Running;
        ptrace::resume(self.thread, true, 0)
    }

    pub fn outcome(&mut self) -> Result<u64> {
        self.stage = StopPoint::Ended;
        match arch::result(&ptrace::registers(self.thread)?) {
            failed @ -4095..0 => Err(Errno::from_raw_os_error(-failed as i32)),
            value => Ok(value.cast_unsigned()),
        }
    }

    fn finish(&mut self, stops: &mut Stops) -> Result<u64> {
        while self.next_stop(stops)? == Stop::Filter {
            ptrace::resume(self.thread, true, 0)?;
        }
        self.outcome()
    }

    /// Leaves it at the start of this call.
    fn enter(&mut self, stops: &mut Stops, number: i64, arguments: &[u64]) -> Result<()> {
        self.unpark(stops)?;
        let mut all = [0; 6];
        all[..arguments.len()].copy_from_slice(arguments);
        let first = self.call().1[0];
        if arch::KEEPS_FIRST_ARGUMENT
            && self.is_untouched()
            && arguments.first().is_some_and(|&it| it != first)
        {
            // Its own call has to end, so that ours can be entered afresh.
            self.make(stops, libc::SYS_getpid, &[])?;
        }
        if self.stage == StopPoint::Ended {
            // It goes back to its own instruction with no signal to distract it. Should that have been
            // overwritten, whichever call it makes next becomes ours.
            self.set_mask(|_| u64::MAX)?;
            ptrace::set_registers(self.thread, &arch::rewound(self.saved, number, all))?;
            self.stage =
                if self.step(stops)? == Stop::Filter { StopPoint::Filtered } else { StopPoint::Entered };
            if ptrace::entry(self.thread)
                .is_ok_and(|entry| entry.is_some_and(|it| it.architecture != arch::AUDIT_ARCH))
            {
                return Err(self.kill());
            }
        }
        ptrace::set_call(self.thread, &arch::with_call(self.saved, number, all), number)?;
        self.pass_filter(stops)
    }

    /// After this, its next stop in a call is that call's end.
    pub fn pass_filter(&mut self, stops: &mut Stops) -> Result<()> {
        if self.stage == StopPoint::Filtered {
            self.step(stops)?;
            self.stage = StopPoint::Entered;
        }
        Ok(())
    }

    fn step(&mut self, stops: &mut Stops) -> Result<Stop> {
        ptrace::resume(self.thread, true, 0)?;
        self.next_stop(stops)
    }

    /// Waits for a [`Stop::Filter`] or a [`Stop::Call`].
    fn next_stop(&mut self, stops: &mut Stops) -> Result<Stop> {
        loop {
            match stops.events.first(|thread, _| thread == self.thread)?.1 {
                stop @ (Stop::Filter | Stop::Call) => return Ok(stop),
                stop @ (Stop::Ended | Stop::Exec) => {
                    stops.events.put_back(self.thread, stop);
                    return Err(Errno::SRCH);
                }
                Stop::Job => self.missed_job_stop = true,
                // Delivered now, it is a stop that a later SIGCONT can cancel.
                Stop::Signal(libc::SIGSTOP) => {
                    ptrace::resume(self.thread, true, libc::SIGSTOP)?;
                    continue;
                }
                // No mask keeps a fault away, and its state is not one that a handler should see.
                Stop::Signal(_) => return Err(self.kill()),
                Stop::Birth | Stop::Other => {}
            }
            ptrace::resume(self.thread, true, 0)?;
        }
    }

    pub fn write(&mut self, stops: &mut Stops, address: u64, bytes: &[u8]) -> Result<usize> {
        match Memory::of(self.thread).write(address, bytes) {
            Err(Errno::NOSYS) => {
                self.unpark(stops)?;
                ptrace::write(self.thread, address, bytes).map(|()| bytes.len()).map_err(|_| Errno::FAULT)
            }
            outcome => outcome,
        }
    }

    pub fn kill(&self) -> Errno {
        let _ = signals::send(self.thread, libc::SIGKILL);
        Errno::SRCH
    }

    fn set_mask(&mut self, from_own: impl FnOnce(u64) -> u64) -> Result<()> {
        let own = self.mask.map_or_else(|| ptrace::signal_mask(self.thread), Ok)?;
        self.mask = Some(own);
        ptrace::set_signal_mask(self.thread, from_own(own))
    }

    /// Has it sleep where a signal can wake it, as it would in the call that a worker is making for it.
    pub fn park(&mut self, stops: &mut Stops) -> Result<()> {
        // A tracee is woken even by the signals that it ignores.
        let ignored = Fields::status(self.thread).and_then(|status| {
            Ok(status.get("SigIgn", 16)? | (IGNORED_BY_DEFAULT & !status.get("SigCgt", 16)?))
        });
        self.enter(stops, libc::SYS_ppoll, &[])?;
        self.set_mask(|own| own | ignored.unwrap_or(0))?;
        self.stage = StopPoint::Running;
        ptrace::resume(self.thread, true, 0)
    }

    fn unpark(&mut self, stops: &mut Stops) -> Result<()> {
        if self.stage == StopPoint::Running {
            ptrace::interrupt(self.thread)?;
            if self.finish(stops) == Err(Errno::SRCH) {
                return Err(Errno::SRCH);
            }
        }
        Ok(())
    }

    /// Brings it back to its own call, to be resumed without being trapped again.
    pub fn restore(&mut self, stops: &mut Stops) -> Result<()> {
        if !self.is_untouched() {
            let (number, arguments) = self.call();
            self.enter(stops, number, &arguments)?;
            if stops.is_filter_first == Some(false) {
                self.step(stops)?;
            }
        }
        self.catch_up()
    }

    /// Ends its call with this result, and lets it run.
    pub fn answer(mut self, stops: &mut Stops, result: i64) -> Result<()> {
        self.unpark(stops)?;
        let restarts = (-ERESTARTNOHAND..=-ERESTARTSYS).contains(&result);
        // Without the filter's stop, the host's own filters have yet to see the call, and may object to a
        // number that skips it.
        if self.is_untouched() && (restarts || !stops.is_filtered) {
            let _ = self.make(stops, libc::SYS_getpid, &[]);
        } else if restarts && arch::KEEPS_FIRST_ARGUMENT {
            let first = self.call().1[0];
            let _ = self.make(stops, libc::SYS_getpid, &[first]);
        }
        if self.is_untouched() {
            let skipped = arch::with_call(self.saved, -1, self.call().1);
            ptrace::set_call(self.thread, &arch::with_result(skipped, result), -1)?;
        } else {
            ptrace::set_registers(self.thread, &arch::with_result(self.saved, result))?;
        }
        // The kernel looks at such a result only on its way to a signal, which another thread may have taken.
        self.missed_job_stop |= restarts;
        self.catch_up()?;
        stops.release(self.thread)
    }

    /// Gives it back its mask, and the stops that it has missed.
    fn catch_up(&mut self) -> Result<()> {
        if let Some(own) = self.mask.take() {
            ptrace::set_signal_mask(self.thread, own)?;
        }
        if std::mem::take(&mut self.missed_job_stop) {
            ptrace::interrupt(self.thread)?;
        }
        Ok(())
    }
}
