//! `approve` rules: the questions that wait for a person, and what a session has been told for good.

mod queue;

use std::collections::HashMap;
use std::os::unix::fs::MetadataExt;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use agentsh_audit::EventKind;
use agentsh_base::text::printable_name;
use agentsh_broker::{Asking, Record, Subject};
use agentsh_policy::{Consent, Policy};
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::{oneshot, watch};

pub use self::queue::{ApprovalQueue, ApprovalReply, Pending};
use crate::events::Recorder;
use crate::session::DaemonContext;

/// Beyond these, a session's questions are refused unasked.
const MAX_PENDING: usize = 64;
const MAX_QUESTION_BYTES: usize = 16 << 10;
/// A signal makes a waiting call start again. Within this time it finds its question, or its answer, still there.
const LINGER: Duration = Duration::from_millis(250);

/// What is asked, apart from who asks. An answer for the session holds for each that is the same.
#[derive(Clone, PartialEq, Eq, Hash)]
struct ApprovalKey {
    kind: &'static str,
    operation: String,
    /// Not redacted.
    target: String,
    rule: String,
    source: String,
}

impl ApprovalKey {
    fn of(record: &Record<'_>) -> Self {
        let kind = match record.subject {
            Subject::Command if record.operation == "install" => "package",
            Subject::Command => "command",
            Subject::File => "file",
            Subject::UnixSocket => "unix_socket",
            _ => "network",
        };
        let target = match record.invocation {
            Some((argv, _)) => command_line(record.target, argv),
            None => printable_name(&record.shown()),
        };
        let (rule, source) = (record.rule.name.clone(), record.rule.origin.to_string());
        Self { kind, operation: record.operation.to_owned(), target, rule, source }
    }
}

/// One file can be many programs, as busybox is, so the name that it is called by counts too.
fn command_line(program: &[u8], argv: &[Vec<u8>]) -> String {
    let last_name = |path: &[u8]| quoted(agentsh_base::path::basename(path));
    let called = argv.first().map(|it| last_name(it)).filter(|name| *name != last_name(program));
    let words = argv.iter().skip(1).map(|word| quoted(word));
    let line = std::iter::once(quoted(program)).chain(words).collect::<Vec<_>>().join(" ");
    called.map_or(line.clone(), |name| format!("{name}, which is {line}"))
}

/// So that it is plain where one argument ends.
fn quoted(word: &[u8]) -> String {
    let word = printable_name(word);
    if word.is_empty() || word.contains([' ', '"']) {
        format!("\"{}\"", word.replace('"', "\\\""))
    } else {
        word
    }
}

/// An answer, and the sentence that tells the agent of it.
type Answered = (Consent, String);

/// The process that waits, what for, and which of its like questions this is.
type WaitKey = (Option<i32>, ApprovalKey, usize);

#[derive(Default)]
struct WaitState {
    told: Option<Answered>,
    /// How often its call has come back to it.
    returns: u64,
}

#[derive(Default)]
struct ApprovalState {
    waiting: HashMap<WaitKey, watch::Sender<WaitState>>,
    settled: HashMap<ApprovalKey, Answered>,
}

impl ApprovalState {
    /// Removes this question if it has been answered.
    fn close(&mut self, key: &WaitKey) {
        if self.waiting.get(key).is_some_and(|question| question.borrow().told.is_some()) {
            self.waiting.remove(key);
        }
    }
}

/// Those of `system_dir` that another user has written, and the presets that come with them. Root is
/// the operator, also in a session of its own.
fn operators_policies(policy: &Policy, owner: u32) -> Vec<String> {
    let system = || policy.sources().iter().take_while(|source| !std::ptr::eq(*source, policy.source()));
    let is_owners =
        |file: &str| owner == 0 || std::fs::metadata(file).is_ok_and(|found| found.uid() == owner);
    let has_operator = system().any(|source| !source.built_in && !is_owners(&source.label));
    system().filter(|source| has_operator && !is_owners(&source.label)).map(|it| it.label.clone()).collect()
}

/// One session's way to its approver.
pub(crate) struct Approvals {
    /// `None` if there is no approver.
    queue: Option<Arc<ApprovalQueue>>,
    owner: u32,
    /// The policies whose rules are not the owner's to approve.
    operators: OnceLock<Vec<String>>,
    /// This is the owner's own process, so nobody else could answer.
    is_alone: bool,
    timeout: Duration,
    runtime: Handle,
    ledger: Mutex<ApprovalState>,
}

impl Approvals {
    pub fn new(around: &DaemonContext<'_>, owner: u32) -> Arc<Self> {
        Arc::new(Self {
            queue: around.has_approver().then(|| Arc::clone(around.approval_queue)),
            owner,
            operators: OnceLock::new(),
            is_alone: rustix::process::geteuid().as_raw() == owner,
            timeout: around.config.approvals.timeout,
            runtime: Handle::current(),
            ledger: Mutex::default(),
        })
    }

    /// For the policy that the session has started with.
    pub fn reserve_for_operators(&self, policy: &Policy) {
        self.operators.get_or_init(|| operators_policies(policy, self.owner));
    }

    pub fn has_approver(&self) -> bool {
        self.queue.is_some()
    }

    /// Resolves to `record`'s rule as it was answered. `recorder` is that of the command that asks.
    pub fn ask(self: &Arc<Self>, recorder: &Recorder, record: &Record<'_>) -> Asking {
        let rule = record.rule.clone();
        let Some(queue) = &self.queue else {
            return Box::pin(std::future::ready(rule.without_approver()));
        };
        let at_once =
            |answer, why: &str| -> Asking { Box::pin(std::future::ready(rule.answered(answer, why))) };
        let is_operators = self.operators.get().is_some_and(|files| files.contains(&rule.origin.file));
        if is_operators && self.is_alone {
            let why = "It needs an operator's approval, which only a session of root's daemon can ask for.";
            return at_once(Consent::Unasked, why);
        }
        let mut key = (record.pid, ApprovalKey::of(record), 0);
        let mut ledger = self.ledger.lock();
        if let Some((answer, why)) = ledger.settled.get(&key.1) {
            return at_once(*answer, why);
        }
        // An answer is for one operation, so only a question that its asker has left can be taken over.
        while ledger.waiting.get(&key).is_some_and(|other| !other.is_closed()) {
            key.2 += 1;
        }
        let mut answers = match ledger.waiting.get(&key) {
            Some(waiting) => {
                waiting.send_modify(|it| it.returns += 1);
                waiting.subscribe()
            }
            None if key.1.target.len() > MAX_QUESTION_BYTES => {
                return at_once(Consent::Unasked, "It needs approval, and is too long to put to anyone.");
            }
            None if ledger.waiting.len() == MAX_PENDING => {
                return at_once(Consent::Unasked, "It needs approval, and too many questions are waiting.");
            }
            None => {
                let (waiting, answers) = watch::channel(WaitState::default());
                ledger.waiting.insert(key.clone(), waiting.clone());
                let timeout = rule.approval.timeout.unwrap_or(self.timeout);
                let mut pending = Pending::new(recorder, (&key.1, record), self.owner, timeout);
                pending.is_operators = is_operators;
                let resolved = queue.post(pending.clone());
                let open =
                    OpenApproval { pending, key: key.clone(), waiting, timeout, recorder: recorder.clone() };
                self.runtime.spawn(open.hold(Arc::clone(self), resolved));
                answers
            }
        };
        let approvals = Arc::clone(self);
        Box::pin(async move {
            let told = answers.wait_for(|it| it.told.is_some()).await.ok().and_then(|it| it.told.clone());
            approvals.ledger.lock().close(&key);
            told.map_or_else(|| rule.without_approver(), |(answer, why)| rule.answered(answer, &why))
        })
    }
}

/// One question, from when it is posted until it is settled.
struct OpenApproval {
    pending: Pending,
    key: WaitKey,
    waiting: watch::Sender<WaitState>,
    timeout: Duration,
    recorder: Recorder,
}

impl OpenApproval {
    async fn hold(self, approvals: Arc<Approvals>, mut resolved: oneshot::Receiver<ApprovalReply>) {
        let Self { pending, key, waiting, timeout, recorder } = self;
        let event = |kind| {
            let event =
                recorder.event(kind).with("approval_id", pending.id.as_str()).with("kind", pending.kind);
            event.with("target", pending.target.as_str()).with("rule", pending.rule.as_str())
        };
        recorder.record(event(EventKind::ApprovalRequested));
        let abandoned = async {
            loop {
                waiting.closed().await;
                let returns = waiting.borrow().returns;
                tokio::time::sleep(LINGER).await;
                if waiting.is_closed() && waiting.borrow().returns == returns {
                    break;
                }
            }
        };
        let (resolution, unanswered) = tokio::select! {
            resolution = &mut resolved => (resolution.ok(), "withdrawn"),
            () = tokio::time::sleep(timeout) => (None, "timed_out"),
            () = abandoned => (None, "withdrawn"),
        };
        approvals.queue.iter().for_each(|queue| queue.remove(&pending.id));
        // One that was given at the last moment has been acknowledged, and so must count.
        let resolution = resolution.or_else(|| resolved.try_recv().ok());
        let told = match &resolution {
            Some(ApprovalReply { allow: true, .. }) => (Consent::Granted, "It was approved.".to_owned()),
            Some(ApprovalReply { reason, .. }) if reason.is_empty() => {
                (Consent::Denied, "The approver said no.".to_owned())
            }
            Some(ApprovalReply { reason, .. }) => {
                (Consent::Denied, format!("The approver said no ({reason})."))
            }
            None => {
                let waited = humantime::format_duration(timeout);
                (Consent::TimedOut, format!("It needs approval, and nobody answered within {waited}."))
            }
        };
        let ended = event(EventKind::ApprovalResolved);
        recorder.record(match &resolution {
            Some(ApprovalReply { allow, for_session, reason, by }) => ended
                .with("outcome", if *allow { "approved" } else { "denied" })
                .with("scope", if *for_session { "session" } else { "once" })
                .with("reason", reason.as_str())
                .with("by", by.as_str()),
            None => ended.with("outcome", unanswered),
        });
        {
            let mut ledger = approvals.ledger.lock();
            if resolution.is_none() && unanswered == "withdrawn" {
                ledger.waiting.remove(&key);
            }
            if resolution.is_some_and(|it| it.for_session) {
                let alike = ledger.waiting.iter().filter(|(other, _)| other.1 == key.1);
                alike.for_each(|(_, other)| other.send_modify(|it| it.told = Some(told.clone())));
                ledger.settled.insert(key.1.clone(), told.clone());
            }
            waiting.send_modify(|it| it.told = Some(told));
        }
        // Its call may be starting again just now. One that takes the answer removes it sooner.
        tokio::time::sleep(LINGER).await;
        let mut ledger = approvals.ledger.lock();
        if ledger.waiting.get(&key).is_some_and(|listed| listed.same_channel(&waiting)) {
            ledger.close(&key);
        }
    }
}
