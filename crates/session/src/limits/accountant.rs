//! Keeps a session's limits where no cgroup does, by looking at its processes many times a second.
//!
//! Resource limits would not do. `RLIMIT_NPROC` counts all of a user's processes and none of root's,
//! and `RLIMIT_AS` stops runtimes that only reserve addresses.
//!
//! gVisor loses a SIGCONT that comes while a tracer is being told of the SIGSTOP, so it is repeated.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use rustix::process::{Pid, Signal, kill_process_group};

use super::Controller;
use super::census::{Census, ProcessUsage, SECONDS_PER_TICK};

const TICK: Duration = Duration::from_millis(20);
/// Where looking is slow, it is done less often, so that it takes about a twentieth of a core.
const REST_FACTOR: u32 = 20;
const LONGEST_REST: Duration = Duration::from_millis(200);
/// Seconds of its share that a session may save up.
const BURST: f64 = 0.1;
/// A process that is stuck in the kernel must not keep us from the other limits.
const KILL_DEADLINE: Duration = Duration::from_secs(2);

#[derive(Default)]
struct UsageShared {
    state: Mutex<UsageState>,
    changed: Condvar,
}

#[derive(Default)]
struct UsageState {
    commands: usize,
    is_over: bool,
}

/// Dropping it ends its thread.
pub struct Accountant(Arc<UsageShared>);

/// The accountant sleeps while there is none.
pub struct ActiveCommand(Arc<UsageShared>);

impl Accountant {
    /// `report` hears of a limit before any process is killed for it.
    pub fn start(
        census: Census,
        limits: &[(Controller, u64)],
        report: impl Fn(Controller, u64) + Send + 'static,
    ) -> std::io::Result<Self> {
        let limit = |wanted| limits.iter().find(|&&(it, _)| it == wanted).map(|&(_, value)| value);
        let mut totals = UsageTotals {
            census,
            memory_mb: limit(Controller::Memory),
            processes: limit(Controller::Pids),
            throttle: limit(Controller::Cpu).map(Throttle::new),
            report: Box::new(report),
            doomed: None,
            stopped: HashSet::new(),
        };
        let shared = Arc::<UsageShared>::default();
        let accountant = Self(Arc::clone(&shared));
        std::thread::Builder::new().name("accountant".to_owned()).spawn(move || {
            // One slow look says only that the machine was busy.
            let mut looks = [Duration::ZERO; 3];
            while shared.wait((looks[0].min(looks[1]).min(looks[2]) * REST_FACTOR).clamp(TICK, LONGEST_REST))
            {
                looks = [looks[1], looks[2], totals.balance()];
            }
        })?;
        Ok(accountant)
    }

    pub fn attend(&self) -> ActiveCommand {
        let mut state = self.0.state.lock();
        state.commands += 1;
        self.0.changed.notify_one();
        ActiveCommand(Arc::clone(&self.0))
    }
}

impl UsageShared {
    /// Returns false once the session is over.
    fn wait(&self, rest: Duration) -> bool {
        let mut state = self.state.lock();
        self.changed.wait_while(&mut state, |it| it.commands == 0 && !it.is_over);
        self.changed.wait_while_for(&mut state, |it| !it.is_over, rest);
        !state.is_over
    }
}

impl Drop for Accountant {
    fn drop(&mut self) {
        self.0.state.lock().is_over = true;
        self.0.changed.notify_one();
    }
}

impl Drop for ActiveCommand {
    fn drop(&mut self) {
        self.0.state.lock().commands -= 1;
    }
}

struct UsageTotals {
    census: Census,
    memory_mb: Option<u64>,
    processes: Option<u64>,
    throttle: Option<Throttle>,
    report: Box<dyn Fn(Controller, u64) + Send>,
    /// Killed for memory, and perhaps still giving it back.
    doomed: Option<i32>,
    /// The process groups of commands that had too many processes, until they are empty.
    stopped: HashSet<Pid>,
}

impl UsageTotals {
    /// Returns how long looking took.
    fn balance(&mut self) -> Duration {
        let began = Instant::now();
        let all = self.census.take();
        let members: Vec<&ProcessUsage> = all.iter().filter(|it| it.keeper.is_some()).collect();
        self.hold_memory(&members);
        let took = began.elapsed();
        self.stopped.retain(|group| all.iter().any(|it| it.group == group.as_raw_pid()));
        self.hold_processes(&members);
        // The keeper, or a process that the census missed, would hold the command's pipes for good.
        self.stopped.iter().for_each(|&group| _ = kill_process_group(group, Signal::CONT));
        if let Some(throttle) = &mut self.throttle {
            throttle.apply(all.iter().map(|it| it.ticks).sum(), &members);
        }
        took
    }

    /// Kills the largest process, as the kernel would.
    fn hold_memory(&mut self, members: &[&ProcessUsage]) {
        let Some(limit) = self.memory_mb else { return };
        let is_within = |bytes: u64| bytes <= limit.saturating_mul(1 << 20);
        self.doomed = self.doomed.filter(|&pid| members.iter().any(|it| it.pid == pid));
        if is_within(members.iter().map(|it| it.resident_bytes()).sum()) {
            return;
        }
        let by_id: HashMap<i32, &ProcessUsage> = members.iter().map(|&it| (it.pid, it)).collect();
        let counts = |it: &&&ProcessUsage| {
            self.doomed != Some(it.pid)
                && !by_id.get(&it.parent).is_some_and(|parent| it.borrows_from(parent))
        };
        let sizes: Vec<_> = members.iter().filter(counts).map(|it| (it.own_bytes(), it)).collect();
        let is_over = !is_within(sizes.iter().map(|(bytes, _)| bytes).sum());
        if let Some((_, largest)) = sizes.iter().max_by_key(|(bytes, _)| bytes).filter(|_| is_over) {
            (self.report)(Controller::Memory, limit);
            largest.signal(Signal::KILL);
            self.doomed = Some(largest.pid);
        }
    }

    /// A fork cannot be refused after the fact, so the command that has the most is ended.
    fn hold_processes(&mut self, members: &[&ProcessUsage]) {
        let total: u64 = members.iter().map(|it| it.threads).sum();
        let Some(limit) = self.processes.filter(|&limit| total > limit) else { return };
        let mut by_command = HashMap::<Option<i32>, u64>::new();
        members.iter().for_each(|it| *by_command.entry(it.keeper).or_default() += it.threads);
        let Some((Some(keeper), _)) = by_command.into_iter().max_by_key(|&(_, count)| count) else { return };
        (self.report)(Controller::Pids, limit);

        let deadline = Instant::now() + KILL_DEADLINE;
        let mut left: Vec<ProcessUsage> = members.iter().map(|&it| it.clone()).collect();
        loop {
            left.retain(|it| it.keeper == Some(keeper) && (it.state != b'Z' || it.threads > 1));
            // No fork slips past a signal to a group. The keeper leads their session, so no stranger
            // is in one, but it may be itself.
            for group in left.iter().filter_map(|it| Pid::from_raw(it.group)).collect::<HashSet<_>>() {
                let _ = kill_process_group(group, Signal::STOP);
                self.stopped.insert(group);
            }
            left.iter().for_each(|it| it.signal(Signal::KILL));
            if left.is_empty() || Instant::now() > deadline {
                break;
            }
            std::thread::sleep(Duration::from_millis(1));
            left = self.census.take();
        }
    }
}

/// Stops a session's processes until they have earned the CPU time that they have used.
struct Throttle {
    /// In cores, as is `most`.
    share: f64,
    most: f64,
    last: (Instant, u64),
    /// CPU seconds.
    debt: f64,
    /// Each with whether it has been told to go on.
    held: Vec<(ProcessUsage, bool)>,
}

impl Throttle {
    fn new(percent: u64) -> Self {
        let most = std::thread::available_parallelism().map_or(1, usize::from) as f64;
        Self { share: percent as f64 / 100.0, most, last: (Instant::now(), 0), debt: 0.0, held: Vec::new() }
    }

    fn apply(&mut self, ticks: u64, members: &[&ProcessUsage]) {
        let (then, before) = std::mem::replace(&mut self.last, (Instant::now(), ticks));
        let (elapsed, tick) = (then.elapsed().as_secs_f64(), SECONDS_PER_TICK);
        // A process that is reaped while we look is missed once, and all its time then comes back.
        let used = (ticks.saturating_sub(before) as f64 * tick).min((elapsed + tick) * self.most);
        self.debt = (self.debt + used - elapsed * self.share).max(-BURST * self.share);
        if self.debt > 0.0 && self.share < self.most {
            // Parents stop first and go on last, so that a shell does not see its job stopped.
            for &process in members.iter().filter(|it| !b"TtZ".contains(&it.state)) {
                process.signal(Signal::STOP);
                self.held.retain(|(it, _)| it.pid != process.pid);
                self.held.push((process.clone(), false));
            }
        } else {
            let is_traced_stop = |pid| members.iter().any(|it| it.pid == pid && it.state == b't');
            self.held
                .retain_mut(|(it, was_told)| !std::mem::replace(was_told, true) || is_traced_stop(it.pid));
            self.held.iter().rev().for_each(|(it, _)| it.signal(Signal::CONT));
        }
    }
}
