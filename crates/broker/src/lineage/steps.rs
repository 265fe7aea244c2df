//! The steps of a long command: an agent's tool calls, or the jobs of an interactive shell.
//!
//! A step is a [`Command`] of its own within another. A process belongs to it by descent from the process
//! that began it, or, once it is an orphan, by its process group.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use agentsh_quarantine::Label;
use agentsh_sys::procfs::Stat;
use agentsh_sys::{Pid, signals};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use rustix::io::Errno;

use crate::interfaces::record::Observer;
use crate::lineage::Command;

/// The first process of a step, as it is about to start its program.
pub struct StepStart<'a> {
    /// Empty for a job that changes a file before it starts a program.
    pub argv: &'a [Vec<u8>],
    /// A pidfd, where the host has them.
    pub process: Option<OwnedFd>,
    /// Where a tool call's errors go, unless that is where the agent's own go.
    pub stderr: Option<OwnedFd>,
    /// The root folder, as the session sees it.
    pub root: Option<OwnedFd>,
}

/// Keeps the record of a command's steps. Its calls are made while a process waits.
pub trait Steps: Send + Sync {
    /// The observer is dropped when the step has no process left.
    fn begin(&self, start: StepStart<'_>) -> (Arc<dyn Observer>, Arc<Label>);
    /// The step for what the agent or the shell changes by itself. It lasts until another begins.
    /// The overlay's threads call this, so it must use no descriptor.
    fn own(&self) -> Arc<Label>;
}

/// The steps that may still have a process, by the id of their first process or of their group.
#[derive(Default)]
pub struct LiveSteps {
    steps: Mutex<FxHashMap<Pid, Arc<Command>>>,
    /// Beginning a step may need the overlay, which looks steps up meanwhile, so this is a lock of its own.
    beginning: Mutex<()>,
}

impl LiveSteps {
    /// Also forgets the steps whose processes are gone, long before their ids can be used again.
    pub fn get_or_begin(&self, id: Pid, begin: impl FnOnce() -> Command) -> Arc<Command> {
        let exists = |id: Pid| signals::send(id, 0) != Err(Errno::SRCH);
        let _turn = self.beginning.lock();
        self.steps.lock().retain(|&id, _| exists(id) || exists(-id));
        let step = self.of_group(id).unwrap_or_else(|| Arc::new(begin()));
        self.steps.lock().insert(id, Arc::clone(&step));
        step
    }

    pub fn of_group(&self, group: Pid) -> Option<Arc<Command>> {
        self.steps.lock().get(&group).cloned()
    }

    pub fn of_chain(&self, chain: &[(Pid, Stat)]) -> Option<Arc<Command>> {
        let steps = self.steps.lock();
        chain.iter().find_map(|(pid, stat)| steps.get(pid).or_else(|| steps.get(&stat.group))).cloned()
    }
}
