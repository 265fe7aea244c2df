//! Who is behind a request that reaches the overlay. It owns no descriptor.

use std::cell::OnceCell;
use std::sync::Arc;

use agentsh_policy::Rule;
use agentsh_policy::files::{Actor, FileTarget, Ops};
use agentsh_quarantine::Label;
use agentsh_sys::{Pid, procfs};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use crate::interfaces::record::{Observer, Record, Subject};
use crate::lineage::grants::Grant;
use crate::lineage::{Command, Lineage};

/// The processes of one session.
pub struct Callers {
    pub(crate) lineage: Arc<Lineage>,
    /// For each broker thread that has a call in hand, the thread that made it.
    acting: Mutex<FxHashMap<Pid, Pid>>,
    /// These two are for processes that cannot be traced to a command.
    pub(crate) observer: Arc<dyn Observer>,
    label: Arc<Label>,
}

impl Callers {
    pub fn new(observer: Arc<dyn Observer>, label: Label) -> Arc<Self> {
        Arc::new(Self { lineage: Arc::default(), acting: Mutex::default(), observer, label: Arc::new(label) })
    }

    /// Runs `work`, during which this thread's requests count as those of `caller`.
    pub(crate) fn act_for<T>(&self, caller: Pid, work: impl FnOnce() -> T) -> T {
        thread_local! {
            static OWN: Pid = rustix::thread::gettid().as_raw_pid();
        }
        let own = OWN.with(Pid::clone);
        self.acting.lock().insert(own, caller);
        let outcome = work();
        self.acting.lock().remove(&own);
        outcome
    }

    /// Each process and its keeper, on a host where orphans do not stay below that. Empty elsewhere.
    pub fn roll(&self) -> Vec<(Pid, Pid)> {
        self.lineage.roll()
    }

    pub fn identify(&self, thread: Pid) -> Process<'_> {
        let caller = self.acting.lock().get(&thread).copied();
        Process {
            is_brokered: caller.is_some(),
            is_in_overlay: true,
            ..self.process(caller.unwrap_or(thread))
        }
    }

    pub(crate) fn process(&self, thread: Pid) -> Process<'_> {
        let (program, command, grant) = Default::default();
        Process { callers: self, thread, is_brokered: false, is_in_overlay: false, program, command, grant }
    }
}

/// Each fact is looked up at most once, and only if it is needed.
pub struct Process<'a> {
    callers: &'a Callers,
    thread: Pid,
    /// A broker made the request for it.
    pub is_brokered: bool,
    /// The overlay's threads cannot begin a step, which takes descriptors.
    is_in_overlay: bool,
    program: OnceCell<Option<Vec<u8>>>,
    command: OnceCell<Option<Arc<Command>>>,
    grant: OnceCell<Option<Grant>>,
}

impl Process<'_> {
    fn pid(&self) -> Pid {
        procfs::process_of(self.thread).unwrap_or(self.thread)
    }

    fn command(&self) -> Option<&Command> {
        let lineage = &self.callers.lineage;
        let traced = || {
            let mut ancestry = lineage.trace(self.pid())?;
            // A job's redirections come before its exec.
            if !self.is_in_overlay {
                ancestry.enter_job(&[]);
            }
            Some(ancestry.command)
        };
        self.command.get_or_init(|| lineage.evident_command(self.thread).or_else(traced)).as_deref()
    }

    /// Under which name what it destroys is kept.
    pub fn label(&self) -> Arc<Label> {
        self.command().map_or_else(|| Arc::clone(&self.callers.label), Command::label)
    }

    pub(crate) fn changed(&self, op: Ops, target: FileTarget<'_>) {
        self.command().inspect(|command| command.spec.observer.changed(op, target));
    }

    /// `token` names what went to the trash.
    pub fn report(&self, operation: &str, target: FileTarget<'_>, rule: &Rule, token: Option<&str>) {
        let observer = self.command().map_or(&self.callers.observer, |command| &command.spec.observer);
        let (pid, program) = (Some(self.pid()), self.program().unwrap_or_default());
        let record = Record { pid, program, ..Record::new(Subject::File, operation, target, rule) };
        match token {
            Some(token) => observer.kept(record, token),
            None => observer.record(record),
        }
    }
}

impl Actor for Process<'_> {
    fn program(&self) -> Option<&[u8]> {
        let is_itself = |_: &Vec<u8>| !self.callers.lineage.traced.may_control(self.thread);
        self.program.get_or_init(|| procfs::program(self.thread).filter(is_itself)).as_deref()
    }

    fn grant(&self) -> Option<&str> {
        self.grant
            .get_or_init(|| self.callers.lineage.grants.of_thread(self.thread))
            .as_ref()
            .map(|it| it.name)
    }
}
