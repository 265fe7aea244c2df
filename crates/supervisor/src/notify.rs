//! The seccomp-notify backend: the threads that take a session's calls to the brokers.
//!
//! One worker, the leader, receives and answers calls, since waking several costs more than a call
//! does. When it blocks, another takes over: at once if the broker said so, else when the watchdog
//! notices. While calls queue up, as in a parallel build, more workers lead. The watchdog also ends a blocked operation whose caller has a signal to handle.

use std::os::fd::{AsFd, BorrowedFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU64};

use agentsh_broker as broker;
use agentsh_broker::{Call, Replacement, Reply, Supervised};
use agentsh_sys as sys;
use agentsh_sys::memory::Memory;
use agentsh_sys::procfs::{self, Fields, Stat};
use agentsh_sys::seccomp::NotifyFd;
use agentsh_sys::{Pid, arch};
use parking_lot::{Condvar, Mutex};
use rustix::io::{Errno, Result};

use crate::affinity::CpuAffinity;
use crate::relaunch::{self};
use crate::unanswered::{Reads, Unanswered};
use crate::watchdog::Watchdog;

/// Looking for a blocked caller's signals costs a read of `/proc`, so it is done less often.
const TICKS_PER_SIGNAL_CHECK: u64 = 4;
/// Beyond this many blocked operations, further calls wait for one to end.
const MAX_WORKERS: usize = 1024;
const SIBLINGS_ASKED: usize = 4;
const SPARE_WORKERS: usize = 2;
/// Something else may have come to a worker's CPU meanwhile.
const TICKS_PER_CPU: u64 = 4;
/// After this many calls in a row with another waiting, one more worker leads.
const QUEUED_RUN: u32 = 16;
/// The kernel wakes every leader for each call.
const MAX_LEADERS: usize = 8;
/// One leader fewer is wanted after this long with no such run.
const TICKS_PER_LEADER: u64 = 25;
const WORKER_STACK: usize = 512 << 10;
/// The kernel's own "interrupted": it restarts the call or fails it, as the handler's flags say.
const ERESTARTSYS: i32 = 512;

#[derive(Default)]
struct Worker {
    thread: AtomicI32,
    leading: AtomicBool,
    /// Counts up on taking a call and on answering it, so it is odd while one is in hand.
    progress: AtomicU64,
    /// What `progress` was at the watchdog's last tick.
    seen: AtomicU64,
    /// The call in hand.
    id: AtomicU64,
    caller: AtomicI32,
    /// Which call to give up, by its `progress`, and with what error.
    interrupt: Mutex<(u64, i32)>,
    affinity: CpuAffinity,
}

#[derive(Default)]
struct PoolState {
    workers: Vec<Arc<Worker>>,
    leaders: usize,
    /// How many are wanted beyond the first.
    extra_leaders: usize,
    /// Calls have queued up since the watchdog last asked.
    has_queued: bool,
    idle: usize,
}

struct WorkerPool {
    listener: NotifyFd,
    session: Arc<Supervised>,
    unanswered: Option<Unanswered>,
    state: Mutex<PoolState>,
    vacancy: Condvar,
    stopping: AtomicBool,
    watchdog: Watchdog,
}

/// Serves the listener until dropped. After that every trapped call fails.
pub struct Backend(Arc<WorkerPool>);

impl Backend {
    /// `is_shielded` says that no signal takes a caller out of a call that we have received.
    pub fn start(listener: NotifyFd, is_shielded: bool, session: Arc<Supervised>) -> std::io::Result<Self> {
        let pool = Arc::new(WorkerPool {
            listener,
            session,
            unanswered: (!is_shielded).then(Unanswered::default),
            state: Mutex::default(),
            vacancy: Condvar::new(),
            stopping: AtomicBool::new(false),
            watchdog: Watchdog::default(),
        });
        let (ready, started) = std::sync::mpsc::sync_channel(1);
        let backend = Self(Arc::clone(&pool));
        std::thread::Builder::new().name("watchdog".to_owned()).spawn(move || {
            // Workers descend from this thread, and inherit its identity and signal mask.
            sys::signals::accept_wakes();
            pool.watchdog.thread.get_or_init(std::thread::current);
            let outcome = pool
                .session
                .owner
                .supervise_as()
                .map_err(Into::into)
                .and_then(|()| pool.spawn_worker(&mut pool.state.lock()));
            let _ = ready.send(outcome);
            pool.watch();
        })?;
        started.recv().map_err(std::io::Error::other)??;
        Ok(backend)
    }

    /// True once no process is left under the filter.
    pub fn is_deserted(&self) -> bool {
        self.0.listener.is_deserted()
    }
}

impl Drop for Backend {
    fn drop(&mut self) {
        self.0.stopping.store(true, SeqCst);
        self.0.watchdog.wake();
    }
}

impl WorkerPool {
    fn spawn_worker(self: &Arc<Self>, state: &mut PoolState) -> std::io::Result<()> {
        let (pool, worker) = (Arc::clone(self), Arc::<Worker>::default());
        let listed = Arc::clone(&worker);
        std::thread::Builder::new()
            .name("broker".to_owned())
            .stack_size(WORKER_STACK)
            .spawn(move || pool.work(&worker))?;
        state.workers.push(listed);
        state.idle += 1;
        Ok(())
    }

    fn work(self: &Arc<Self>, worker: &Arc<Worker>) {
        worker.thread.store(rustix::thread::gettid().as_raw_pid(), SeqCst);
        broker::prepare_thread();
        let mut state = self.state.lock();
        while !self.stopping.load(SeqCst) {
            if state.leaders <= state.extra_leaders {
                (state.leaders, state.idle) = (state.leaders + 1, state.idle - 1);
                worker.leading.store(true, SeqCst);
                drop(state);
                self.lead(worker);
                state = self.state.lock();
                state.idle += 1;
            } else if state.idle > SPARE_WORKERS {
                break;
            } else {
                self.vacancy.wait(&mut state);
            }
        }
        state.idle -= 1;
        state.workers.retain(|other| !Arc::ptr_eq(other, worker));
    }

    fn lead(self: &Arc<Self>, worker: &Worker) {
        let mut queued = 0;
        while worker.leading.load(SeqCst) && !self.stopping.load(SeqCst) {
            match self.listener.receive() {
                Ok(notification) => {
                    // A run of calls from one thread has no queue, and is spared the look.
                    let takes_turns = worker.caller.load(SeqCst) != notification.pid.cast_signed();
                    queued = if takes_turns && self.listener.has_backlog() { queued + 1 } else { 0 };
                    if queued == QUEUED_RUN {
                        queued = 0;
                        self.add_leader(worker);
                    }
                    let memory = Memory::of(notification.pid.cast_signed());
                    self.serve(&Trapped {
                        pool: self,
                        worker,
                        notification,
                        memory,
                        reads: Reads::default(),
                    });
                }
                Err(Errno::INTR) => {}
                Err(Errno::NOENT) if !self.listener.is_deserted() => {}
                Err(_) => {
                    self.stopping.store(true, SeqCst);
                    self.watchdog.wake();
                }
            }
        }
    }

    fn serve(&self, call: &Trapped<'_>) {
        let (worker, id) = (call.worker, call.notification.id);
        worker.id.store(id, SeqCst);
        worker.caller.store(call.thread(), SeqCst);
        let turn = worker.progress.fetch_add(1, SeqCst) + 1;
        self.watchdog.wake();
        let decide = || loop {
            match broker::decide(&self.session, call) {
                Err(Errno::INTR) => match *worker.interrupt.lock() {
                    (interrupted, error) if interrupted == turn => break Err(error),
                    // The wake was meant for an earlier call.
                    _ => continue,
                },
                outcome => break outcome.map_err(Errno::raw_os_error),
            }
        };
        let _turn = self.unanswered.as_ref().map(|it| it.turn(call.thread()));
        let outcome = self.unanswered.as_ref().and_then(|it| it.take(call)).unwrap_or_else(decide);
        worker.affinity.note(
            call.thread(),
            matches!(outcome, Ok(Reply::Descriptor { .. })),
            self.session.overlay(),
        );
        let is_delivered = match &outcome {
            Ok(Reply::Continue) => self.listener.let_continue(id),
            Ok(Reply::Value(value)) => self.listener.answer(id, *value, 0),
            Ok(Reply::Answered) => true,
            Ok(Reply::Descriptor { file, close_on_exec }) => self
                .listener
                .answer_with(id, file.as_fd(), *close_on_exec)
                .map_or_else(|error| self.listener.answer(id, 0, error.raw_os_error()), |()| true),
            Err(error) => self.listener.answer(id, 0, *error),
        };
        if let (false, Some(unanswered)) = (is_delivered, &self.unanswered) {
            unanswered.keep(call, &call.reads, outcome);
        }
        worker.progress.fetch_add(1, SeqCst);
    }

    /// Has another worker receive calls in place of `worker`.
    fn relieve(self: &Arc<Self>, worker: &Worker, state: &mut PoolState) {
        if worker.leading.swap(false, SeqCst) {
            state.leaders -= 1;
            self.fill_vacancy(state);
        }
    }

    fn fill_vacancy(self: &Arc<Self>, state: &mut PoolState) {
        if state.idle > 0 {
            self.vacancy.notify_one();
        } else if state.workers.len() < MAX_WORKERS {
            // Failing that, the first worker to finish leads again.
            let _ = self.spawn_worker(state);
        }
    }

    fn add_leader(self: &Arc<Self>, worker: &Worker) {
        let mut state = self.state.lock();
        // A new worker would inherit the one CPU.
        worker.affinity.leave(0, self.session.overlay());
        let cpus = rustix::thread::sched_getaffinity(None).map_or(1, |cpus| cpus.count() as usize);
        state.has_queued = true;
        if state.extra_leaders + 1 < cpus.min(MAX_LEADERS) {
            state.extra_leaders += 1;
            self.fill_vacancy(&mut state);
        }
    }

    /// Unless calls have queued up since the last time. One that is waiting for a call still takes that.
    fn drop_leader(state: &mut PoolState) {
        if std::mem::take(&mut state.has_queued) || state.extra_leaders == 0 {
            return;
        }
        state.extra_leaders -= 1;
        if state.leaders > state.extra_leaders + 1
            && state.workers.iter().any(|worker| worker.leading.swap(false, SeqCst))
        {
            state.leaders -= 1;
        }
    }

    fn watch(self: &Arc<Self>) {
        for tick in 0_u64.. {
            let stopping = self.stopping.load(SeqCst);
            let mut state = self.state.lock();
            if stopping {
                self.vacancy.notify_all();
                if state.workers.is_empty() {
                    return;
                }
            }
            self.watchdog.round(|| {
                if tick % TICKS_PER_LEADER == 0 {
                    Self::drop_leader(&mut state);
                }
                let mut active = stopping || state.extra_leaders > 0;
                let mut stuck = Vec::new();
                for worker in state.workers.clone() {
                    let progress = worker.progress.load(SeqCst);
                    let moved = worker.seen.swap(progress, SeqCst) != progress;
                    active |= moved || progress % 2 == 1;
                    if !moved || tick % TICKS_PER_CPU == 0 {
                        worker.affinity.leave(worker.thread.load(SeqCst), self.session.overlay());
                    }
                    if stopping {
                        worker.give_up(progress, libc::ENOSYS);
                    } else if !moved && progress % 2 == 1 {
                        self.relieve(&worker, &mut state);
                        stuck.push((worker, progress));
                    }
                }
                drop(state);
                for (worker, turn) in stuck.into_iter().filter(|_| tick % TICKS_PER_SIGNAL_CHECK == 0) {
                    if let Some(error) = self.reason_to_give_up(&worker) {
                        worker.give_up(turn, error);
                    }
                }
                active || self.stopping.load(SeqCst)
            });
        }
    }

    fn reason_to_give_up(&self, worker: &Worker) -> Option<i32> {
        let caller = worker.caller.load(SeqCst);
        if !self.listener.is_waiting(worker.id.load(SeqCst)) {
            return Some(libc::EINTR);
        }
        let status = Fields::status(caller).ok()?;
        let deliverable = |key: &str| Some(status.get(key, 16).ok()? & !status.get("SigBlk", 16).ok()?);
        if deliverable("SigPnd")? != 0 {
            return Some(ERESTARTSYS);
        }
        let process = status.pid("Tgid").ok()?;
        let mut others = procfs::numbered_entries(&format!("/proc/{process}/task"));
        others.retain(|&thread| thread != caller);
        // Another thread has taken a stop signal, and the process is not stopped until this one is too.
        let is_stopped = |thread: &Pid| Stat::of(*thread).is_ok_and(|it| it.is_stopped());
        if others.iter().take(SIBLINGS_ASKED).any(is_stopped) {
            return Some(ERESTARTSYS);
        }
        // Only a thread that really has a signal may be told to restart; any other would see that
        // code as its error. One for the whole process goes to its first thread by preference.
        let shared = deliverable("ShdPnd").filter(|&signals| signals != 0)?;
        let blocked_by =
            |thread: Pid| Fields::status(thread).and_then(|other| other.get("SigBlk", 16)).unwrap_or(0);
        let ours_alone = others.into_iter().fold(shared, |signals, thread| signals & blocked_by(thread));
        if ours_alone != 0 { Some(ERESTARTSYS) } else { (process == caller).then_some(libc::EINTR) }
    }
}

impl Worker {
    fn give_up(&self, turn: u64, error: i32) {
        *self.interrupt.lock() = (turn, error);
        sys::signals::wake(self.thread.load(SeqCst));
    }
}

struct Trapped<'a> {
    pool: &'a Arc<WorkerPool>,
    worker: &'a Worker,
    notification: libc::seccomp_notif,
    memory: Memory,
    reads: Reads,
}

impl Call for Trapped<'_> {
    fn thread(&self) -> Pid {
        self.notification.pid.cast_signed()
    }

    fn number(&self) -> Option<i64> {
        arch::native_number(self.notification.data.arch, self.notification.data.nr.into())
    }

    fn arguments(&self) -> [u64; 6] {
        self.notification.data.args
    }

    fn read(&self, address: u64, buffer: &mut [u8]) -> Result<usize> {
        let count = self.memory.read(address, buffer)?;
        if self.pool.unanswered.is_some() {
            self.reads.note(self, address, &buffer[..count]);
        }
        Ok(count)
    }

    fn write(&self, address: u64, bytes: &[u8]) -> Result<usize> {
        if self.is_waiting() { self.memory.write(address, bytes) } else { Err(Errno::SRCH) }
    }

    fn is_waiting(&self) -> bool {
        self.pool.listener.is_waiting(self.notification.id)
    }

    fn will_block(&self) -> Result<()> {
        let mut state = self.pool.state.lock();
        // A new worker would inherit the one CPU. The lock keeps the watchdog from being half way through this.
        self.worker.affinity.leave(0, self.pool.session.overlay());
        self.pool.relieve(self.worker, &mut state);
        Ok(())
    }

    fn replace_descriptor(&self, number: RawFd, file: BorrowedFd<'_>, close_on_exec: bool) -> Result<()> {
        self.pool.listener.replace(self.notification.id, file, number, close_on_exec)
    }

    fn relaunch(&self, replacement: &Replacement) -> Result<bool> {
        relaunch::relaunch(self.thread(), replacement, || {
            self.pool.listener.let_continue(self.notification.id);
        })
    }
}
