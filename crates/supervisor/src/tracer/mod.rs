//! The ptrace backend.
//!
//! Only the thread that attached may touch a tracee, so one thread a session, the tracer, sees every
//! stop. It judges quick calls itself, since waking another thread costs more than such a call does.
//! The rest go to workers, which send it tasks. A watchdog ends any wait that the tracer gets into
//! while it judges, and that call then goes to a worker too.

mod answer;
pub(crate) mod bpf;
mod events;
mod fd_passing;
mod held;
mod restart;
mod stopped;
mod stops;
mod workers;

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU64};

use agentsh_broker as broker;
use agentsh_broker::Supervised;
use agentsh_sys as sys;
use agentsh_sys::ptrace;
use parking_lot::Mutex;
use rustix::io::Errno;

use self::stops::Tracer;
use self::workers::Workers;
use crate::launch::Confined;
use crate::watchdog::Watchdog;

type TracerTask = Box<dyn FnOnce(&mut Tracer) + Send>;

struct Shared {
    session: Arc<Supervised>,
    tasks: Mutex<Vec<TracerTask>>,
    workers: Workers,
    tracer: AtomicI32,
    /// The tracer is waiting for a stop, or about to.
    is_idle: AtomicBool,
    /// Counts up as the tracer starts and ends judging a call, so it is odd in between.
    progress: AtomicU64,
    /// Some call that a worker has needs looking after.
    wants_ticks: AtomicBool,
    stopping: AtomicBool,
    has_ended: AtomicBool,
    watchdog: Watchdog,
}

/// Traces a launcher and all that it starts. When that ends, for whatever reason, they are killed.
pub struct Backend(Arc<Shared>);

impl Backend {
    pub fn start(launcher: Confined, filter: Vec<u8>, session: Arc<Supervised>) -> std::io::Result<Self> {
        let shared = Arc::new(Shared {
            session,
            tasks: Mutex::default(),
            workers: Workers::default(),
            tracer: AtomicI32::default(),
            is_idle: AtomicBool::default(),
            progress: AtomicU64::default(),
            wants_ticks: AtomicBool::default(),
            stopping: AtomicBool::default(),
            has_ended: AtomicBool::default(),
            watchdog: Watchdog::default(),
        });
        let (ready, started) = std::sync::mpsc::sync_channel(1);
        let backend = Self(Arc::clone(&shared));
        std::thread::Builder::new().name("tracer".to_owned()).spawn(move || {
            let attached = shared.attach(&launcher);
            let is_attached = attached.is_ok();
            let _ = ready.send(attached);
            if is_attached {
                Tracer::new(Arc::clone(&shared), filter, launcher).run();
                shared.session.lineage.strike(None);
            }
            shared.has_ended.store(true, SeqCst);
            shared.workers.dismiss();
            shared.watchdog.wake();
        })?;
        started.recv().map_err(std::io::Error::other)??;
        Ok(backend)
    }
}

impl Drop for Backend {
    fn drop(&mut self) {
        self.0.stopping.store(true, SeqCst);
        self.0.watchdog.wake();
    }
}

impl Shared {
    /// Makes the calling thread the tracer. Workers descend from it, and inherit its identity and mask.
    fn attach(self: &Arc<Self>, launcher: &Confined) -> std::io::Result<()> {
        sys::signals::accept_wakes();
        self.tracer.store(rustix::thread::gettid().as_raw_pid(), SeqCst);
        self.session.owner.supervise_as()?;
        broker::prepare_thread();
        let options = libc::PTRACE_O_TRACESYSGOOD
            | libc::PTRACE_O_TRACECLONE
            | libc::PTRACE_O_TRACEFORK
            | libc::PTRACE_O_TRACEVFORK
            | if launcher.is_filtered { libc::PTRACE_O_TRACESECCOMP } else { 0 };
        let seize = || ptrace::seize(launcher.pid, options);
        match seize() {
            Err(Errno::PERM) => self.session.owner.as_real_user(seize),
            outcome => outcome,
        }?;
        if !launcher.is_filtered {
            // Only from a stop can it be told to stop at every call.
            ptrace::interrupt(launcher.pid)?;
        }
        let shared = Arc::clone(self);
        let watchdog =
            std::thread::Builder::new().name("watchdog".to_owned()).spawn(move || shared.watch())?;
        self.watchdog.thread.get_or_init(|| watchdog.thread().clone());
        Ok(())
    }

    /// A wake that comes just before the tracer waits is lost, and the watchdog repeats it.
    fn send(&self, task: TracerTask) {
        self.tasks.lock().push(task);
        if self.is_idle.load(SeqCst) {
            sys::signals::wake(self.tracer.load(SeqCst));
        }
        self.watchdog.wake();
    }

    fn watch(&self) {
        let mut seen = 0;
        while !self.has_ended.load(SeqCst) {
            self.watchdog.round(|| {
                let progress = self.progress.load(SeqCst);
                let moved = std::mem::replace(&mut seen, progress) != progress;
                let has_chores = self.wants_ticks.load(SeqCst)
                    || self.stopping.load(SeqCst)
                    || !self.tasks.lock().is_empty();
                let is_judging = progress % 2 == 1;
                if if is_judging { !moved } else { has_chores } {
                    sys::signals::wake(self.tracer.load(SeqCst));
                }
                moved || is_judging || has_chores || self.has_ended.load(SeqCst)
            });
        }
    }
}
