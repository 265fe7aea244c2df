//! Which command a process belongs to, and how deep in it the process stands.
//!
//! `fork` is not trapped. Each command has a keeper that adopts its orphans, so the way up from
//! any of its processes ends at that keeper. gVisor lets no keeper do that, and there the tracer keeps a roll.

pub(crate) mod callers;
pub(crate) mod grants;
pub(crate) mod steps;
pub(crate) mod traced;

use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock};

use agentsh_policy::agents::Programs;
use agentsh_policy::environment::Variables;
use agentsh_quarantine::Label;
use agentsh_sys::Pid;
use agentsh_sys::procfs::{self, Stat};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use rustix::fs::{Mode, OFlags};

use crate::interfaces::record::Observer;
use crate::lineage::grants::Grants;
use crate::lineage::steps::{LiveSteps, StepStart, Steps};

/// Bounds the walk. No honest tree is this deep.
const MAX_GENERATIONS: usize = 4096;

/// What the brokers need to know about a command.
pub struct CommandSpec {
    pub observer: Arc<dyn Observer>,
    /// Under which name what it destroys is kept.
    pub label: Arc<Label>,
    /// The variables that the policy took out of its environment.
    pub hidden: Variables,
    /// The session itself asked for it, so it does not count as a direct command.
    pub nested: bool,
    pub agent: Option<AgentSpec>,
    /// With an agent, each tool call is a step. Without, each job of a shell with job control is.
    pub steps: Option<Arc<dyn Steps>>,
}

pub type IsKey = Box<dyn Fn(&[u8]) -> bool + Send + Sync>;

/// The coding agent that a command runs.
pub struct AgentSpec {
    pub programs: Programs,
    /// The command's first program, such as `npx` or a shell, only starts the agent.
    pub has_starter: bool,
    /// Whether an entry of an environment is a real key, which the agent has from a file of its own.
    pub is_key: IsKey,
}

impl CommandSpec {
    pub fn new(observer: Arc<dyn Observer>, label: Arc<Label>) -> Self {
        Self { observer, label, hidden: Vec::new(), nested: false, agent: None, steps: None }
    }
}

/// A command, or one step of a command.
pub struct Command {
    pub spec: CommandSpec,
    pub agent_has_started: AtomicBool,
    /// The first process has become another program since the agent started.
    pub starter_is_gone: AtomicBool,
    first_process: OnceLock<(Pid, u64)>,
    live_steps: LiveSteps,
    is_step: bool,
}

impl Command {
    fn new(spec: CommandSpec) -> Self {
        Self {
            spec,
            agent_has_started: AtomicBool::new(false),
            starter_is_gone: AtomicBool::new(false),
            first_process: OnceLock::new(),
            live_steps: LiveSteps::default(),
            is_step: false,
        }
    }

    /// Whether it is a step, or has steps.
    pub fn is_part_of_steps(&self) -> bool {
        self.is_step || self.spec.steps.is_some()
    }

    pub fn is_first(&self, pid: Pid, started: u64) -> bool {
        *self.first_process.get_or_init(|| (pid, started)) == (pid, started)
    }

    /// Under which name what its processes destroy is kept.
    pub fn label(&self) -> Arc<Label> {
        self.spec.steps.as_ref().map_or_else(|| Arc::clone(&self.spec.label), |steps| steps.own())
    }
}

/// A process and those above it, nearest first, up to but not including its keeper.
pub struct Ancestry {
    pub command: Arc<Command>,
    pub chain: Vec<(Pid, Stat)>,
    /// The command in which this process has just begun a step.
    pub left: Option<Arc<Command>>,
}

impl Ancestry {
    fn new(command: &Arc<Command>, chain: Vec<(Pid, Stat)>) -> Self {
        let step = command.spec.steps.as_ref().and_then(|_| command.live_steps.of_chain(&chain));
        Self { command: step.unwrap_or_else(|| Arc::clone(command)), chain, left: None }
    }

    /// Makes this process the first of a step that goes by `id`.
    pub fn enter_step(&mut self, id: Pid, argv: &[Vec<u8>], stderr: Option<OwnedFd>) {
        let Some(steps) = &self.command.spec.steps else { return };
        let step = self.command.live_steps.get_or_begin(id, || {
            let process = rustix::process::Pid::from_raw(self.chain[0].0)
                .and_then(|pid| rustix::process::pidfd_open(pid, rustix::process::PidfdFlags::empty()).ok());
            let flags = OFlags::PATH | OFlags::CLOEXEC;
            let root = rustix::fs::open(format!("/proc/{}/root", self.chain[0].0), flags, Mode::empty()).ok();
            let (observer, label) = steps.begin(StepStart { argv, process, stderr, root });
            let hidden = self.command.spec.hidden.clone();
            let spec = CommandSpec { hidden, nested: true, ..CommandSpec::new(observer, label) };
            Command { is_step: true, ..Command::new(spec) }
        });
        self.left = Some(std::mem::replace(&mut self.command, step));
    }

    /// The same, if a shell has put this process in a group apart from its own.
    pub fn enter_job(&mut self, argv: &[Vec<u8>]) {
        if let [(_, own), .., (_, shell)] = self.chain.as_slice()
            && own.group != shell.group
            && self.command.spec.agent.is_none()
        {
            self.enter_step(own.group, argv, None);
        }
    }
}

#[derive(Default)]
pub struct Lineage {
    pub grants: Grants,
    pub traced: crate::lineage::traced::Traced,
    keepers: Mutex<FxHashMap<Pid, Arc<Command>>>,
    depths: Mutex<ExecDepths>,
    /// For each living process: its keeper, when it started, and whether a SIGCONT is on its way to it.
    /// Empty unless a tracer keeps it.
    roll: Mutex<FxHashMap<Pid, (Pid, u64, bool)>>,
    outgoing: tokio::sync::Notify,
}

/// For each process that has called exec: when it started, and the depth of what it runs next.
#[derive(Default)]
struct ExecDepths {
    by_process: FxHashMap<Pid, (u64, u32)>,
    sweep_at: usize,
}

impl Lineage {
    pub fn add(&self, keeper: Pid, spec: CommandSpec) {
        self.keepers.lock().insert(keeper, Arc::new(Command::new(spec)));
    }

    pub fn remove(&self, keeper: Pid) {
        self.keepers.lock().remove(&keeper);
    }

    pub fn keepers(&self) -> Vec<Pid> {
        self.keepers.lock().keys().copied().collect()
    }

    /// The command or step of a thread, where that is plain without a walk up its ancestry.
    pub fn evident_command(&self, thread: Pid) -> Option<Arc<Command>> {
        let keepers = self.keepers.lock();
        let sole = keepers.values().next().filter(|_| keepers.len() == 1)?;
        if sole.spec.steps.is_none() {
            return Some(Arc::clone(sole));
        }
        let group = rustix::process::getpgid(Some(rustix::process::Pid::from_raw(thread)?)).ok()?;
        sole.live_steps.of_group(group.as_raw_pid())
    }

    /// `None` for a process outside the session, and for our own helpers.
    pub fn trace(&self, pid: Pid) -> Option<Ancestry> {
        let mut chain = vec![(pid, Stat::of(pid).ok()?)];
        for _ in 0..MAX_GENERATIONS {
            let (_, Stat { parent, started, .. }) = *chain.last()?;
            if let Some(command) = self.keepers.lock().get(&parent) {
                return Some(Ancestry::new(command, chain));
            }
            if let Some(keeper) = self.keeper_of_orphan(chain.last()?.0, parent) {
                return Some(Ancestry::new(self.keepers.lock().get(&keeper)?, chain));
            }
            if parent <= 1 {
                return None;
            }
            match Stat::of(parent) {
                Ok(stat) if stat.started <= started => chain.push((parent, stat)),
                // The parent has just ended, and its child has a new one by now.
                _ => {
                    let now = Stat::of(pid).ok()?;
                    if chain.len() == 1 && now.parent == parent {
                        return None;
                    }
                    chain = vec![(pid, now)];
                }
            }
        }
        None
    }

    fn keeper_of_orphan(&self, pid: Pid, parent: Pid) -> Option<Pid> {
        let roll = self.roll.lock();
        roll.get(&pid).filter(|_| !roll.contains_key(&parent)).map(|entry| entry.0)
    }

    pub fn roll(&self) -> Vec<(Pid, Pid)> {
        self.roll.lock().iter().map(|(&pid, entry)| (pid, entry.0)).collect()
    }

    pub fn is_enrolled(&self, pid: Pid) -> bool {
        self.roll.lock().contains_key(&pid)
    }

    /// Puts a new process on the roll. False if its parent belongs to no command.
    pub fn enrol(&self, pid: Pid, stat: &Stat) -> bool {
        let own = self.keepers.lock().contains_key(&stat.parent).then_some(stat.parent);
        let mut roll = self.roll.lock();
        let keeper = own.or_else(|| roll.get(&stat.parent).map(|entry| entry.0));
        keeper.map(|keeper| roll.insert(pid, (keeper, stat.started, false))).is_some()
    }

    /// Notes whether a SIGCONT is on its way to a process on the roll, and returns whether one was.
    pub fn set_continuing(&self, pid: Pid, is_continuing: bool) -> bool {
        self.roll.lock().get_mut(&pid).is_some_and(|entry| std::mem::replace(&mut entry.2, is_continuing))
    }

    /// Takes a process off the roll, or with `None`, all.
    pub fn strike(&self, pid: Option<Pid>) {
        let mut roll = self.roll.lock();
        match pid {
            Some(pid) if roll.remove(&pid).is_none() => return,
            Some(_) => {}
            None => roll.clear(),
        }
        self.outgoing.notify_waiters();
    }

    fn enrolled(&self, keeper: Pid) -> Vec<(Pid, u64)> {
        self.roll
            .lock()
            .iter()
            .filter(|(_, entry)| entry.0 == keeper)
            .map(|(&pid, entry)| (pid, entry.1))
            .collect()
    }

    /// Every process of a command, each with a handle that is known to be that very process.
    pub fn processes(&self, keeper: Pid) -> impl Iterator<Item = (Pid, Stat, OwnedFd)> {
        let enrolled = self.enrolled(keeper);
        let below = enrolled.is_empty().then(|| procfs::descendants(keeper)).into_iter().flatten();
        below.chain(enrolled.into_iter().filter_map(|(pid, started)| procfs::hold(pid, started)))
    }

    /// Resolves once none of a command's processes is on the roll.
    pub async fn deserted(&self, keeper: Pid) {
        loop {
            let outgoing = self.outgoing.notified();
            if self.enrolled(keeper).is_empty() {
                return;
            }
            outgoing.await;
        }
    }

    /// The depth of a program that this process starts.
    pub fn next_depth(&self, ancestry: &Ancestry) -> u32 {
        let depths = self.depths.lock();
        let recorded = ancestry.chain.iter().find_map(|(pid, stat)| {
            depths
                .by_process
                .get(pid)
                .filter(|(started, _)| *started == stat.started)
                .map(|&(_, depth)| depth)
        });
        // An orphan's forebears are gone, but it is not the command itself.
        let (command, (pid, stat)) = (&ancestry.command, &ancestry.chain[0]);
        recorded.unwrap_or_else(|| u32::from(!command.is_first(*pid, stat.started) || command.spec.nested))
    }

    pub fn set_next_depth(&self, pid: Pid, started: u64, depth: u32) {
        let mut depths = self.depths.lock();
        depths.by_process.insert(pid, (started, depth));
        if depths.by_process.len() > depths.sweep_at {
            let exists = |pid: Pid| agentsh_sys::signals::send(pid, 0) != Err(rustix::io::Errno::SRCH);
            depths.by_process.retain(|&pid, _| exists(pid));
            depths.sweep_at = 256 + 2 * depths.by_process.len();
        }
    }
}
