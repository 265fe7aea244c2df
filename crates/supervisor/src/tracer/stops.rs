//! The tracer's loop: what becomes of each stop.

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Instant;

use agentsh_broker as broker;
use agentsh_sys::procfs::{Fields, Stat};
use agentsh_sys::ptrace::{self, SyscallEntry};
use agentsh_sys::{Pid, arch, signals};
use rustc_hash::FxHashMap;
use rustix::io::{Errno, Result};

use super::Shared;
use super::answer::Reopening;
use super::bpf::{self, BpfAction};
use super::events::Stop;
use super::fd_passing::FdPassing;
use super::held::{CallJob, CallVerdict, HeldCall, TraceeAccess, TracerState};
use super::restart::Restarts;
use super::stopped::{ERESTARTNOHAND, ERESTARTNOINTR, ERESTARTSYS, Stopped, Stops};
use crate::launch::Confined;
use crate::watchdog::TICK;

pub const WAIT_FOR_A_PEER: [i64; 6] = [
    libc::SYS_connect,
    libc::SYS_sendto,
    libc::SYS_sendmsg,
    libc::SYS_sendmmsg,
    libc::SYS_recvfrom,
    libc::SYS_recvmsg,
];

/// A thread whose call a worker has.
struct Waiting {
    stopped: Stopped,
    job: Arc<CallJob>,
    /// From when it should be parked, if ever.
    park_at: Option<Instant>,
}

pub struct Tracer {
    pub(super) shared: Arc<Shared>,
    pub(super) tools: TracerState,
    filter: Vec<u8>,
    launcher: Confined,
    waiting: FxHashMap<Pid, Waiting>,
    pub(super) reopening: FxHashMap<Pid, Reopening>,
    /// Every job that has not been concluded, whether or not its thread lives.
    jobs: Vec<Arc<CallJob>>,
    next_tick: Instant,
    restarts: Restarts,
    /// Some process has shared its descriptors with another.
    pub(super) shares_descriptors: bool,
}

/// Those that keep every other call from finding files until they are done.
fn locks_layout(number: i64) -> bool {
    arch::RENAMES.contains(&number) || number == libc::SYS_bind
}

/// Those that may wait for a peer or copy a file to the trash, and cannot be begun twice.
fn may_take_long(entry: &SyscallEntry) -> bool {
    const SLOW: [i64; 7] = [
        libc::SYS_connect,
        libc::SYS_sendto,
        libc::SYS_sendmsg,
        libc::SYS_sendmmsg,
        libc::SYS_unlinkat,
        libc::SYS_truncate,
        libc::SYS_ftruncate,
    ];
    match arch::open_flags(entry.number) {
        Some(index) => entry.arguments[index] & libc::O_TRUNC as u64 != 0,
        None => {
            locks_layout(entry.number)
                || SLOW.iter().chain(arch::OLD_DESTRUCTIVE).any(|&it| it == entry.number)
        }
    }
}

impl Tracer {
    pub fn new(shared: Arc<Shared>, filter: Vec<u8>, launcher: Confined) -> Self {
        let stops = Stops { is_filtered: launcher.is_filtered, ..Stops::default() };
        Self {
            shared,
            tools: TracerState { stops, fd_passing: FdPassing::default(), last_umask: 0o022 },
            filter,
            launcher,
            waiting: FxHashMap::default(),
            reopening: FxHashMap::default(),
            jobs: Vec::new(),
            next_tick: Instant::now(),
            restarts: Restarts::default(),
            shares_descriptors: false,
        }
    }

    pub fn run(mut self) {
        let shared = Arc::clone(&self.shared);
        let mut is_deserted = false;
        loop {
            let tasks = std::mem::take(&mut *shared.tasks.lock());
            tasks.into_iter().for_each(|task| task(&mut self));
            if is_deserted || shared.stopping.load(SeqCst) {
                if self.jobs.is_empty() {
                    return;
                }
                self.jobs.iter().for_each(|job| job.is_gone.store(true, SeqCst));
            }
            self.look_after_jobs();
            shared.is_idle.store(true, SeqCst);
            let event = if shared.tasks.lock().is_empty() {
                self.tools.stops.events.next()
            } else {
                Err(Errno::INTR)
            };
            shared.is_idle.store(false, SeqCst);
            match event {
                Ok((thread, stop)) => settle(thread, self.handle(thread, stop)),
                Err(Errno::INTR) => {}
                Err(_) if std::mem::replace(&mut is_deserted, true) => std::thread::sleep(TICK),
                Err(_) => {}
            }
        }
    }

    fn handle(&mut self, thread: Pid, stop: Stop) -> Result<()> {
        match stop {
            Stop::Ended => {
                self.forget(thread);
                broker::forget_process(&self.shared.session, thread);
                self.shared.session.lineage.strike(Some(thread));
                return Ok(());
            }
            Stop::Exec => return self.after_exec(thread, None),
            // gVisor lets a stop go ahead although a SIGCONT came while we were being told of it.
            Stop::Job if self.shared.session.lineage.set_continuing(thread, false) => {
                return ptrace::listen(thread).and_then(|()| signals::send(thread, libc::SIGCONT));
            }
            Stop::Job => return ptrace::listen(thread),
            Stop::Signal(signal) => {
                if let Some(Ok(status)) = (signal == libc::SIGCONT).then(|| Fields::status(thread)) {
                    self.shared.session.lineage.set_continuing(status.pid("Tgid")?, false);
                }
                // A 32-bit thread has no registers that we know, and is ended at its first call.
                let _ = self.restarts.arrange(thread, signal);
                return self.tools.stops.resume(thread, signal);
            }
            Stop::Birth | Stop::Other => {
                if !self.launcher.has_subreapers {
                    // Either may be heard of first.
                    self.enrol(if stop == Stop::Birth { ptrace::other_thread(thread)? } else { thread });
                }
                let stops = &self.tools.stops;
                return if stop == Stop::Birth { stops.release(thread) } else { stops.resume(thread, 0) };
            }
            Stop::Filter | Stop::Call => {}
        }
        if let Some(waiting) = self.waiting.get_mut(&thread) {
            return waiting.woke(stop);
        }
        match self.reopening.remove(&thread) {
            Some(reopening) => self.after_reopening(reopening),
            None => self.at_call(thread, stop),
        }
    }

    /// Notes whose a new process is, while its parent is still there to tell by.
    fn enrol(&self, thread: Pid) {
        let (lineage, launcher) = (&self.shared.session.lineage, self.launcher.pid);
        if thread != launcher
            && !lineage.is_enrolled(thread)
            && signals::is_first_thread(thread)
            && let Ok(stat) = Stat::of(thread)
            && !(stat.is_zombie() || stat.parent == launcher || lineage.enrol(thread, &stat))
        {
            // Its parent was killed at its birth, and it would answer to no timeout.
            let _ = signals::send(thread, libc::SIGKILL);
        }
    }

    pub(super) fn forget(&mut self, thread: Pid) {
        if let Some(Waiting { job, .. }) = self.waiting.remove(&thread) {
            job.is_gone.store(true, SeqCst);
        }
        self.reopening.remove(&thread);
        self.restarts.forget(thread);
        self.tools.fd_passing.forget(thread);
    }

    fn at_call(&mut self, thread: Pid, stop: Stop) -> Result<()> {
        let stops = &mut self.tools.stops;
        let told = ptrace::entry(thread);
        let entry = match told {
            Ok(Some(entry)) if (stop == Stop::Filter) == stops.is_filtered => entry,
            // gVisor cannot say, and has no other architecture's calls.
            Err(Errno::IO) if stop == Stop::Filter => {
                let (number, arguments) = arch::call_of(&ptrace::registers(thread)?);
                SyscallEntry { architecture: arch::AUDIT_ARCH, number, arguments }
            }
            Ok(_) => return stops.resume(thread, 0),
            Err(errno) => return Err(errno),
        };
        let action = bpf::run(&self.filter, &entry);
        if action == BpfAction::Allow && !stops.is_filtered {
            return stops.resume(thread, 0);
        }
        if arch::native_number(entry.architecture, entry.number).is_none() {
            // The broker says why.
            let _ = HeldCall::new(thread, entry, TraceeAccess::None).judge(&self.shared.session);
            return Err(Errno::NOEXEC);
        }
        let is_wait = arch::NOTED_WAITS.contains(&entry.number) && !self.shared.session.blocks(entry.number);
        if is_wait && action == BpfAction::Judge {
            return self.restarts.note(thread).and_then(|()| stops.release_to_block(thread));
        }
        let mut stopped = Stopped::new(thread, ptrace::registers(thread)?, stops);
        if stops.is_filtered && stops.is_filter_first.is_none() {
            // This is the launcher's trial. Linux before 5.3 has 32-bit calls and cannot tell them apart.
            stopped.try_order(stops)?;
            if told.is_err() && stops.is_filter_first == Some(false) {
                return stopped.answer(stops, (-libc::ENOSYS).into());
            }
        }
        match action {
            // A filter of the program's own asks for a tracer of its own.
            BpfAction::Allow => stopped.answer(stops, (-libc::ENOSYS).into()),
            BpfAction::Fail(error) => stopped.answer(stops, (-error).into()),
            BpfAction::Judge => self.judge(stopped, entry),
        }
    }

    fn judge(&mut self, mut stopped: Stopped, entry: SyscallEntry) -> Result<()> {
        let (shared, thread) = (&self.shared, stopped.thread);
        if entry.number == libc::SYS_clone
            && entry.arguments[0] & libc::CLONE_NEWUSER as u64 == 0
            && !shared.session.blocks(entry.number)
        {
            self.shares_descriptors = true;
            return self.tools.stops.resume(thread, 0);
        }
        // The tracer must never wait for a lock whose holder may be waiting for a task.
        if !may_take_long(&entry) && !self.jobs.iter().any(|job| locks_layout(job.entry.number)) {
            shared.progress.fetch_add(1, SeqCst);
            shared.watchdog.wake();
            let access = TraceeAccess::Tracer(RefCell::new((&mut self.tools, &mut stopped)));
            let verdict = HeldCall::new(thread, entry, access).judge(&shared.session);
            shared.progress.fetch_add(1, SeqCst);
            if !matches!(verdict.0, Err(Errno::INTR)) {
                return self.answer(stopped, verdict);
            }
        }
        let job = Arc::new(CallJob::new(thread, entry));
        if let Err(errno) = shared.delegate(Arc::clone(&job)) {
            return self.answer(stopped, (Err(errno), None));
        }
        self.jobs.push(Arc::clone(&job));
        self.waiting.insert(thread, Waiting { stopped, job, park_at: Some(Instant::now() + TICK) });
        Ok(())
    }

    /// Parks the threads that have waited for a while, and wakes the workers that should give up.
    fn look_after_jobs(&mut self) {
        if !self.jobs.is_empty() && self.next_tick <= Instant::now() {
            let now = Instant::now();
            self.next_tick = now + TICK / 2;
            for (&thread, waiting) in &mut self.waiting {
                if waiting.park_at.take_if(|at| *at <= now).is_some() {
                    settle(thread, waiting.stopped.park(&mut self.tools.stops));
                }
            }
            self.jobs.iter().filter(|job| job.should_give_up()).for_each(|job| wake(job));
        }
        let wants_ticks = self.waiting.values().any(|waiting| waiting.park_at.is_some())
            || self.jobs.iter().any(|job| job.should_give_up());
        self.shared.wants_ticks.store(wants_ticks, SeqCst);
        if wants_ticks {
            self.shared.watchdog.wake();
        }
    }

    /// A worker's task.
    pub(super) fn work_on<T>(
        &mut self,
        job: &Arc<CallJob>,
        work: impl FnOnce(&mut TracerState, &mut Stopped) -> Result<T>,
    ) -> Result<T> {
        let waiting =
            self.waiting.get_mut(&job.thread).filter(|it| Arc::ptr_eq(&it.job, job)).ok_or(Errno::SRCH)?;
        waiting.park_at = Some(Instant::now() + TICK);
        work(&mut self.tools, &mut waiting.stopped)
    }

    /// A worker's last task.
    pub(super) fn conclude(&mut self, job: &Arc<CallJob>, verdict: CallVerdict) {
        self.jobs.retain(|other| !Arc::ptr_eq(other, job));
        let Some(Waiting { stopped, .. }) =
            (!job.is_gone.load(SeqCst)).then(|| self.waiting.remove(&job.thread)).flatten()
        else {
            return;
        };
        let gave_up = job.is_interrupted.load(SeqCst) && matches!(verdict.0, Err(Errno::INTR | Errno::SRCH));
        let outcome = if gave_up {
            let number = job.entry.number;
            // Only these can fail with EINTR of their own accord.
            let waits = arch::open_flags(number).is_some() || WAIT_FOR_A_PEER.contains(&number);
            stopped.answer(&mut self.tools.stops, if waits { -ERESTARTSYS } else { -ERESTARTNOINTR })
        } else {
            self.answer(stopped, verdict)
        };
        settle(job.thread, outcome);
    }
}

impl Waiting {
    /// Its thread was parked, and has stopped again.
    fn woke(&mut self, stop: Stop) -> Result<()> {
        if stop == Stop::Filter {
            return ptrace::resume(self.stopped.thread, true, 0);
        }
        let error = self.stopped.outcome().err().map(Errno::raw_os_error);
        if error == Some(ERESTARTNOHAND as i32) || error == Some(libc::EINTR) {
            self.job.is_interrupted.store(true, SeqCst);
            wake(&self.job);
        }
        Ok(())
    }
}

fn wake(job: &CallJob) {
    if let worker @ 1.. = job.worker.load(SeqCst) {
        signals::wake(worker);
    }
}

/// Whatever goes wrong with a thread, other than its death, ends its process.
fn settle(thread: Pid, outcome: Result<()>) {
    if outcome.is_err_and(|errno| errno != Errno::SRCH) {
        let _ = signals::send(thread, libc::SIGKILL);
    }
}
