//! Rights that belong to one process, and not to what it starts.
//!
//! A grant has a name, which file rules list in `granted_to`. It is given or taken away when a process
//! calls exec, and is looked up by process id, so it does not matter which back end asks.

use agentsh_sys::Pid;
use agentsh_sys::procfs::{self, Stat};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

/// How many forks that have started no program may stand between a process and a holder.
const MAX_FORKS: usize = 64;

#[derive(Clone, Copy)]
pub struct Grant {
    pub name: &'static str,
    /// Its holder is an agent's launcher, and may start the agent itself.
    pub passes_on: bool,
}

/// By process id, each with the time at which its holder started.
#[derive(Default)]
pub struct Grants(Mutex<FxHashMap<Pid, (u64, Grant)>>);

impl Grants {
    pub fn give(&self, pid: Pid, started: u64, grant: Grant) {
        let mut holders = self.0.lock();
        holders.retain(|&pid, _| agentsh_sys::signals::send(pid, 0) != Err(rustix::io::Errno::SRCH));
        holders.insert(pid, (started, grant));
    }

    pub fn is_empty(&self) -> bool {
        self.0.lock().is_empty()
    }

    pub fn revoke(&self, pid: Pid) {
        self.0.lock().remove(&pid);
    }

    pub fn held_by(&self, pid: Pid, started: u64) -> Option<Grant> {
        self.0.lock().get(&pid).filter(|held| held.0 == started).map(|held| held.1)
    }

    /// The grant of this thread's process. In a session without grants it makes no system call.
    pub fn of_thread(&self, thread: Pid) -> Option<Grant> {
        if self.0.lock().is_empty() {
            return None;
        }
        let pid = procfs::process_of(thread).ok()?;
        let (started, grant) = *self.0.lock().get(&pid)?;
        (Stat::of(pid).ok()?.started == started).then_some(grant)
    }

    /// A process that has used the network may be acting on a model's words, so it is no launcher.
    pub fn stop_passing_on(&self, pid: Pid) {
        if let Some((_, grant)) = self.0.lock().get_mut(&pid) {
            grant.passes_on = false;
        }
    }

    /// The holder whose secrets this thread has in its memory and descriptors: its own process, or the
    /// one that it is still a copy of.
    pub fn holder_behind(&self, thread: Pid) -> Option<Pid> {
        if self.0.lock().is_empty() {
            return None;
        }
        let mut pid = procfs::process_of(thread).ok()?;
        for _ in 0..MAX_FORKS {
            let stat = Stat::of(pid).ok()?;
            if self.held_by(pid, stat.started).is_some() {
                return Some(pid);
            }
            pid = stat.is_mere_fork.then_some(stat.parent)?;
        }
        None
    }
}
