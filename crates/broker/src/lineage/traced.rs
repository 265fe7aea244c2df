//! The processes that another in the session has looked into.
//!
//! A tracer has all that its tracee has. So a process is either trusted with more than the session's own
//! rights (a grant, hidden variables, a file rule that names its program) or open to tracers, and never
//! both. Whichever comes first lasts for the life of the process, and holds for its forks.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use agentsh_sys as sys;
use agentsh_sys::Pid;
use agentsh_sys::procfs::{self, Stat};
use parking_lot::{Mutex, MutexGuard};
use rustc_hash::{FxHashMap, FxHashSet};
use rustix::io::Errno;

/// How many forks that have started no program are followed.
const MAX_FORKS: usize = 64;

#[derive(Default)]
pub struct Traced {
    has_begun: AtomicBool,
    records: Mutex<Records>,
}

/// Processes by id, each with the time at which it started.
#[derive(Default)]
pub struct Records {
    open: FxHashMap<Pid, u64>,
    trusted: FxHashMap<Pid, u64>,
    /// What trusted processes have run. An orphaned fork of one is known by nothing else.
    trusted_programs: FxHashSet<Vec<u8>>,
}

/// A process, and those of which it is still a copy.
pub struct Forks {
    pub members: Vec<(Pid, u64)>,
    pub program: Option<Vec<u8>>,
    /// The last of `members` is the one that started `program`.
    is_complete: bool,
}

impl Forks {
    pub fn of(thread: Pid) -> Option<Self> {
        let (mut pid, program) = (procfs::process_of(thread).ok()?, procfs::program(thread));
        let (mut members, mut is_complete) = (Vec::new(), false);
        while !is_complete
            && members.len() < MAX_FORKS
            && (members.is_empty() || procfs::program(pid) == program)
            && let Ok(stat) = Stat::of(pid)
        {
            members.push((pid, stat.started));
            (pid, is_complete) = (stat.parent, !stat.is_mere_fork);
        }
        (!members.is_empty()).then_some(Self { members, program, is_complete })
    }

    fn is_among(&self, processes: &FxHashMap<Pid, u64>) -> bool {
        self.members.iter().any(|(pid, started)| processes.get(pid) == Some(started))
    }
}

fn add(processes: &mut FxHashMap<Pid, u64>, (pid, started): (Pid, u64)) {
    if processes.insert(pid, started).is_none() && processes.len().is_multiple_of(256) {
        processes.retain(|&pid, _| sys::signals::send(pid, 0) != Err(Errno::SRCH));
    }
}

impl Records {
    pub fn is_open(&self, forks: &Forks) -> bool {
        forks.is_among(&self.open)
    }

    /// As [`Self::is_open`], for one that is on record itself. It is quicker.
    pub fn has_opened(&self, pid: Pid) -> bool {
        self.open.get(&pid).is_some_and(|&started| Stat::of(pid).is_ok_and(|it| it.started == started))
    }

    pub fn may_be_open(&self, forks: &Forks) -> bool {
        !forks.is_complete || forks.is_among(&self.open)
    }

    pub fn may_be_trusted(&self, forks: &Forks) -> bool {
        forks.is_among(&self.trusted)
            || !forks.is_complete
                && forks.program.as_ref().is_some_and(|it| self.trusted_programs.contains(it))
    }

    pub fn open(&mut self, process: (Pid, u64)) {
        add(&mut self.open, process);
    }

    pub fn trust(&mut self, process: (Pid, u64), program: &[u8]) {
        add(&mut self.trusted, process);
        self.trusted_programs.insert(program.to_vec());
    }
}

impl Traced {
    /// Held from the look at a process until it is on record, one way or the other.
    pub fn records(&self) -> MutexGuard<'_, Records> {
        self.records.lock()
    }

    /// Must come before the first look at a process that is to be opened.
    pub fn begin(&self) {
        self.has_begun.store(true, SeqCst);
    }

    pub fn has_begun(&self) -> bool {
        self.has_begun.load(SeqCst)
    }

    /// Whether a tracer may be behind what `thread` does. Until one has been seen, it makes no system call.
    pub fn may_control(&self, thread: Pid) -> bool {
        self.has_begun() && Forks::of(thread).is_none_or(|forks| self.records().may_be_open(&forks))
    }
}
