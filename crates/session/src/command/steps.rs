//! The steps of a long command. Each tool call of an agent, each run of its own edits, and each job of an
//! interactive shell has an id of its own in the log and the trash.
//!
//! The overlay's threads have a descriptor table of their own. What they call here, [`Steps::own`] and the
//! drop of a step, must therefore only touch memory.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use agentsh_audit::{Event, EventKind};
use agentsh_broker::{Asking, Identity, Observer, Record, StepStart, Steps, Subject};
use agentsh_policy::files::{FileTarget, Ops};
use agentsh_quarantine::Label;
use agentsh_sys::watch;
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use tokio::io::Interest;
use tokio::runtime::Handle;
use tokio::sync::Notify;
use tokio::task::JoinSet;

use super::Denial;
use super::agent::LiveAgent;
use super::journal::{self, Journal};
use crate::session::Session;

/// A tool call is told of no more refusals than this.
const MAX_TOLD: usize = 8;
/// How long a step waits for the trash to close the one before it.
const CLOSE_WAIT: Duration = Duration::from_secs(2);

pub struct StepLog {
    command: Arc<Journal>,
    label: Arc<Label>,
    agent: Option<Arc<LiveAgent>>,
    session: Weak<Session>,
    owner: Identity,
    state: Mutex<StepState>,
}

#[derive(Default)]
struct StepState {
    /// `None` once the command has ended.
    runtime: Option<Handle>,
    count: u32,
    own: Option<Arc<LiveStep>>,
    /// Those that may still have a process, which they do for as long as their observer exists.
    live: Vec<(Weak<StepObserver>, Arc<LiveStep>)>,
    tasks: JoinSet<()>,
}

struct LiveStep {
    journal: Journal,
    label: Arc<Label>,
    kind: &'static str,
    number: u32,
    began: Instant,
    /// Where its refusals are written, until its first process ends.
    stderr: Mutex<Option<OwnedFd>>,
    told: Mutex<Vec<Denial>>,
    deserted: Notify,
}

struct StepObserver {
    step: Arc<LiveStep>,
    agent: Option<Arc<LiveAgent>>,
    owner: Identity,
}

impl StepLog {
    pub fn new(
        session: &Arc<Session>,
        command: Arc<Journal>,
        label: Arc<Label>,
        agent: Option<Arc<LiveAgent>>,
    ) -> Self {
        let state = Mutex::new(StepState { runtime: Some(Handle::current()), ..StepState::default() });
        Self { command, label, agent, session: Arc::downgrade(session), owner: session.owner.clone(), state }
    }

    fn open(
        &self,
        state: &mut StepState,
        kind: &'static str,
        argv: &[Vec<u8>],
        stderr: Option<OwnedFd>,
    ) -> Arc<LiveStep> {
        state.count += 1;
        // What an agent runs for itself is not the user's to hear of.
        let journal = self.command.for_step(state.count, kind != "helper");
        let event = self.event(&journal, (state.count, kind), EventKind::CommandStarted);
        let (summary, command) =
            (journal.recorder.record_command(event, argv), journal.recorder.command_id.clone());
        Arc::new(LiveStep {
            journal,
            label: Arc::new(Label { command, summary, ..(*self.label).clone() }),
            kind,
            number: state.count,
            began: Instant::now(),
            stderr: Mutex::new(stderr),
            told: Mutex::default(),
            deserted: Notify::new(),
        })
    }

    fn event(&self, journal: &Journal, (number, role): (u32, &str), kind: EventKind) -> Event {
        let event = journal.recorder.event(kind).with("parent_command", self.label.command.as_str());
        event.with("step", number).with("kind", role)
    }

    fn own_step(&self) -> Arc<LiveStep> {
        let state = &mut *self.state.lock();
        let (kind, title) = match &self.agent {
            Some(agent) => ("agent", format!("{}'s own edits", agent.run.profile.name)),
            None => ("job", "the shell's own redirections".to_owned()),
        };
        let step = state.own.take().unwrap_or_else(|| self.open(state, kind, &[title.into_bytes()], None));
        Arc::clone(state.own.insert(step))
    }

    /// Has a task end `step` when `process` does, and close it for good when it is deserted.
    fn follow(
        &self,
        state: &mut StepState,
        step: Arc<LiveStep>,
        process: Option<OwnedFd>,
        ended: impl FnOnce() + Send + 'static,
    ) {
        let (Some(runtime), Some(session)) = (&state.runtime, self.session.upgrade()) else { return };
        let finished = self.event(&step.journal, (step.number, step.kind), EventKind::CommandFinished);
        let agent = self.agent.clone();
        let task = async move {
            let (recorder, deserted) = (&step.journal.recorder, step.deserted.notified());
            let process = process.and_then(|process| watch(process, Interest::READABLE).ok());
            tokio::pin!(deserted);
            let is_deserted = tokio::select! {
                Some(Ok(_)) = async { Some(process.as_ref()?.readable().await) } => false,
                () = &mut deserted => true,
            };
            // The agent waits for the end of this output.
            drop((step.stderr.lock().take(), process));
            recorder.record_changes();
            let notes = session.finish_batch(&recorder.command_id, is_deserted).await;
            step.journal.pass_on(&notes);
            agent.iter().for_each(|agent| agent.tell_model(&notes));
            let now = Event { fields: finished.fields, ..recorder.event(EventKind::CommandFinished) };
            recorder.record(now.with("duration_ms", step.began.elapsed().as_millis() as u64));
            ended();
            if !is_deserted {
                deserted.await;
                recorder.record_changes();
                session.finish_batch(&recorder.command_id, true).await;
            }
        };
        state.tasks.spawn_on(task, runtime);
        while state.tasks.try_join_next().is_some() {}
    }

    /// Ends the step of the agent's own edits. The result hears when the trash has closed it.
    fn end_own(&self, root: Option<&OwnedFd>) -> std::sync::mpsc::Receiver<()> {
        if let Some((agent, root)) = self.agent.as_ref().zip(root) {
            agent.erase_copies_of_login(root, self);
        }
        let (ended, hears) = std::sync::mpsc::channel();
        let state = &mut *self.state.lock();
        if let Some(own) = state.own.take() {
            own.deserted.notify_one();
            self.follow(state, own, None, move || drop(ended));
        }
        hears
    }

    /// For when the command's first process has ended.
    pub fn end(&self) {
        self.end_own(std::fs::File::open("/").ok().map(OwnedFd::from).as_ref());
    }

    /// For when its last process has. Returns once every step is closed.
    pub async fn close(&self) {
        self.end();
        let StepState { live, mut tasks, .. } = std::mem::take(&mut *self.state.lock());
        live.iter().for_each(|(_, step)| step.deserted.notify_one());
        while tasks.join_next().await.is_some() {}
    }

    /// The journal for what the agent's or the shell's own process does to a file.
    fn with_journal(&self, is_step: bool, work: impl FnOnce(&Journal)) {
        if is_step { work(&self.own_step().journal) } else { work(&self.command) }
    }

    fn is_in_workspace(&self, target: &[u8]) -> bool {
        agentsh_base::path::path(target).starts_with(&self.label.workspace)
    }
}

impl Steps for StepLog {
    fn begin(
        &self,
        StepStart { argv, process, stderr, root }: StepStart<'_>,
    ) -> (Arc<dyn Observer>, Arc<Label>) {
        let _ = self.end_own(root.as_ref()).recv_timeout(CLOSE_WAIT);
        let (kind, argv) = match self.agent.as_ref().map(|agent| agent.run.tool_call(argv)) {
            Some(Some(command)) => ("tool", command),
            Some(None) => ("helper", argv.to_vec()),
            None if argv.is_empty() => ("job", vec![b"a job with a redirection".to_vec()]),
            None => ("job", argv.to_vec()),
        };
        let state = &mut *self.state.lock();
        let deserted = state.live.extract_if(.., |(observer, _)| observer.strong_count() == 0);
        deserted.for_each(|(_, step)| step.deserted.notify_one());
        // Without a handle on the process we could not tell when to let go of its stderr.
        let step = self.open(state, kind, &argv, stderr.filter(|_| process.is_some()));
        let observer = Arc::new(StepObserver {
            step: Arc::clone(&step),
            agent: self.agent.clone(),
            owner: self.owner.clone(),
        });
        state.live.push((Arc::downgrade(&observer), Arc::clone(&step)));
        let label = Arc::clone(&step.label);
        self.follow(state, step, process, || ());
        (observer, label)
    }

    fn own(&self) -> Arc<Label> {
        Arc::clone(&self.own_step().label)
    }
}

/// What happens outside every step: in the agent's or the shell's own process.
impl Observer for StepLog {
    fn record(&self, record: Record<'_>) {
        let is_edit = record.subject == Subject::File && !record.probe && self.is_in_workspace(record.target);
        self.with_journal(is_edit && self.agent.is_some(), |journal| {
            let denial = journal.enter(&record, None);
            if let Some((agent, denial)) = self.agent.as_ref().zip(denial) {
                agent.tell_model(&journal::note(&[denial], &self.label.session));
            }
        });
    }

    fn changed(&self, op: Ops, target: FileTarget<'_>) {
        self.agent.iter().for_each(|agent| agent.has_changed(op, target));
        self.with_journal(self.is_in_workspace(target.path), |journal| journal.changed(op, target));
    }

    fn kept(&self, record: Record<'_>, token: &str) {
        self.own_step().journal.kept(record, token);
    }

    fn has_approver(&self) -> bool {
        self.command.has_approver()
    }

    fn ask(&self, record: Record<'_>) -> Asking {
        self.command.ask(record)
    }
}

impl StepObserver {
    /// Puts the refusal where the model will read it. A full pipe must not hold up the broker.
    fn tell(&self, denial: Denial, agent: &LiveAgent) {
        let mut told = self.step.told.lock();
        if told.len() == MAX_TOLD || told.contains(&denial) {
            return;
        }
        let line = journal::note(std::slice::from_ref(&denial), &self.step.label.session);
        told.push(denial);
        let write = |stderr: &OwnedFd| {
            poll(&mut [PollFd::new(stderr, PollFlags::OUT)], Some(&Timespec::default())) == Ok(1)
                && self.owner.write(stderr.as_fd(), line.as_bytes()).is_ok()
        };
        // What looks like a helper may be a tool call in a form that the profile does not know.
        if !self.step.stderr.lock().as_ref().is_some_and(write) && self.step.kind == "tool" {
            agent.tell_model(&line);
        }
    }
}

impl Observer for StepObserver {
    fn record(&self, record: Record<'_>) {
        let denial = self.step.journal.enter(&record, None);
        self.agent.iter().zip(denial).for_each(|(agent, denial)| self.tell(denial, agent));
    }

    fn changed(&self, op: Ops, target: FileTarget<'_>) {
        self.step.journal.changed(op, target);
    }

    fn kept(&self, record: Record<'_>, token: &str) {
        self.step.journal.kept(record, token);
    }

    fn has_approver(&self) -> bool {
        self.step.journal.has_approver()
    }

    fn ask(&self, record: Record<'_>) -> Asking {
        self.step.journal.ask(record)
    }
}
