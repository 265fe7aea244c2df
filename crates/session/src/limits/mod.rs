//! A session's limits: memory, processes and CPU by cgroups or else by counting, and which were hit.

mod accountant;
mod census;
mod cgroups;
mod hierarchy;
mod output;

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use agentsh_audit::EventKind;
use agentsh_policy::{Limits, Notice};
use parking_lot::Mutex;
use serde_json::Value;

pub use self::accountant::{Accountant, ActiveCommand};
pub use self::census::Census;
pub use self::cgroups::{Cgroups, Controller};
pub use self::output::Allowance;
use crate::Error;
use crate::events::Recorder;

pub struct Limiter {
    pub values: Limits,
    cgroups: Cgroups,
    /// Those that no cgroup holds.
    counted: Vec<(Controller, u64)>,
    accountant: Option<Accountant>,
    hits: Arc<Hits>,
}

/// A point in a session's history of limits reached.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Mark(u64);

/// The latest hit of each limit, oldest first.
#[derive(Default)]
struct Hits(Mutex<Vec<(Mark, &'static str, Value)>>);

impl Hits {
    fn add(&self, recorder: &Recorder, key: &'static str, value: Value) {
        record(recorder, key, value.clone());
        let mut hits = self.0.lock();
        let next = Mark(hits.last().map_or(1, |(Mark(last), ..)| last + 1));
        hits.retain(|&(_, known, _)| known != key);
        hits.push((next, key, value));
    }
}

pub fn record(recorder: &Recorder, key: &str, value: impl Into<Value>) {
    recorder.record(recorder.event(EventKind::LimitReached).with("limit", key).with("value", value.into()));
}

pub fn spell(limit: Duration) -> String {
    humantime::format_duration(limit).to_string()
}

impl Limiter {
    pub fn new(values: Limits, uses_cgroups: bool, notices: &mut Vec<Notice>) -> Self {
        let (mut cgroups, mut counted) = (Cgroups::default(), Vec::new());
        let wanted = [
            (Controller::Memory, values.memory_mb),
            (Controller::Pids, values.processes),
            (Controller::Cpu, values.cpu_percent),
        ];
        for (controller, value) in wanted.into_iter().filter_map(|(it, value)| Some((it, value?))) {
            let off = || Err(std::io::Error::other("sandbox.cgroups.enabled is false"));
            let Err(cause) = (if uses_cgroups { cgroups.add(controller, value) } else { off() }) else {
                continue;
            };
            let (key, lack) = (controller.key(), format!("there is no {} cgroup", controller.name()));
            notices.push(if census::is_possible() {
                counted.push((controller, value));
                let text = format!("{key} is kept by counting, and can be overshot briefly: {lack}: {cause}");
                Notice { routine: true, ..Notice::warning(text) }
            } else {
                Notice::gap(format!(
                    "{key} is not applied: /proc does not show processes, and {lack}: {cause}"
                ))
            });
        }
        Self { values, cgroups, counted, accountant: None, hits: Arc::default() }
    }

    /// The files to which the launcher writes `0` to come under the limits.
    pub fn entry_files(&self) -> Result<Vec<OwnedFd>, Error> {
        self.cgroups.entry_files().map_err(Error::io("open the session's cgroups"))
    }

    /// Starts counting the processes that `census` finds, if any limit needs that.
    pub fn watch(&mut self, census: Census, recorder: &Recorder) -> Result<(), Error> {
        if !self.counted.is_empty() {
            let (hits, recorder) = (Arc::clone(&self.hits), recorder.clone());
            let report = move |it: Controller, value: u64| hits.add(&recorder, it.key(), value.into());
            let started = Accountant::start(census, &self.counted, report);
            self.accountant = Some(started.map_err(Error::io("watch the session's limits"))?);
        }
        Ok(())
    }

    /// The names under which a session reports how its limits are kept.
    pub fn layers(&self) -> impl Iterator<Item = &'static str> {
        let layers = [(!self.cgroups.is_empty(), "cgroups"), (!self.counted.is_empty(), "accounting")];
        layers.into_iter().filter_map(|(is_on, name)| is_on.then_some(name))
    }

    /// To be held for as long as a command has a process.
    pub fn attend(&self) -> Option<ActiveCommand> {
        self.accountant.as_ref().map(Accountant::attend)
    }

    /// A SIGSTOP may be ours, and no business of the caller's.
    pub fn pauses(&self) -> bool {
        self.counted.iter().any(|&(controller, _)| controller == Controller::Cpu)
    }

    pub fn mark(&self) -> Mark {
        self.hits.0.lock().last().map_or(Mark::default(), |&(mark, ..)| mark)
    }

    /// Notes that a limit of the whole session was reached.
    pub fn hit(&self, recorder: &Recorder, key: &'static str, value: impl Into<Value>) {
        self.hits.add(recorder, key, value.into());
    }

    fn ask_cgroups(&self, recorder: &Recorder) {
        self.cgroups.newly_hit().into_iter().for_each(|(key, value)| self.hit(recorder, key, value));
    }

    /// A line for each limit that has been reached after `mark`.
    pub fn reached_since(&self, mark: Mark, recorder: &Recorder) -> String {
        self.ask_cgroups(recorder);
        let mut lines = String::new();
        for (_, key, value) in self.hits.0.lock().iter().filter(|(at, ..)| *at > mark) {
            let value = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
            lines += &format!("agentsh: the session reached its limit {key}: {value}\n");
        }
        lines
    }

    /// For a session whose processes are gone.
    pub fn close(&self, recorder: &Recorder) {
        self.ask_cgroups(recorder);
        self.cgroups.remove();
    }
}
