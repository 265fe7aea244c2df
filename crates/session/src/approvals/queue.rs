//! The questions of all sessions, as those who answer them see them.

use std::os::fd::OwnedFd;
use std::sync::OnceLock;
use std::time::{Duration, SystemTime};

use agentsh_audit::{Event, EventKind};
use agentsh_base::text::printable_name;
use agentsh_broker::Record;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::sync::oneshot;

use super::ApprovalKey;
use crate::events::Recorder;

/// Its text is redacted, and safe to print.
#[derive(Clone)]
pub struct Pending {
    pub id: String,
    pub kind: &'static str,
    pub operation: String,
    pub target: String,
    pub rule: String,
    pub source: String,
    pub message: String,
    pub program: String,
    pub owner: u32,
    /// An operator's rule holds it, so its owner may only say no.
    pub is_operators: bool,
    subject_key: ApprovalKey,
    pid: Option<i32>,
    session_id: String,
    command_id: String,
    created_at: String,
    expires_at: String,
}

impl Pending {
    pub(super) fn new(
        recorder: &Recorder,
        (subject_key, record): (&ApprovalKey, &Record<'_>),
        owner: u32,
        timeout: Duration,
    ) -> Self {
        let (redactor, asked) = (recorder.redactor(), recorder.event(EventKind::ApprovalRequested));
        let shown = |text: &str| redactor.redact_str(text).into_owned();
        let message = record.rule.message.split_whitespace().collect::<Vec<_>>().join(" ");
        let now = SystemTime::now();
        Self {
            id: format!("approval-{}", asked.id),
            kind: subject_key.kind,
            operation: subject_key.operation.clone(),
            target: shown(&subject_key.target),
            rule: printable_name(subject_key.rule.as_bytes()),
            source: printable_name(subject_key.source.as_bytes()),
            message: shown(&printable_name(message.as_bytes())),
            program: shown(&printable_name(record.program)),
            owner,
            is_operators: false,
            subject_key: subject_key.clone(),
            pid: record.pid,
            session_id: asked.session_id,
            command_id: asked.command_id,
            created_at: Event::time(now),
            expires_at: Event::time(now.checked_add(timeout).unwrap_or(now)),
        }
    }

    pub fn to_json(&self) -> Value {
        json!({
            "id": self.id,
            "created_at": self.created_at,
            "expires_at": self.expires_at,
            "session_id": self.session_id,
            "command_id": self.command_id,
            "kind": self.kind,
            "target": self.target,
            "rule": self.rule,
            "message": self.message,
            "fields": { "operation": self.operation, "program": self.program, "pid": self.pid, "source": self.source, "needs_operator": self.is_operators },
        })
    }

    fn asks_the_same(&self, other: &Self) -> bool {
        self.session_id == other.session_id && self.subject_key == other.subject_key
    }
}

#[derive(Debug, Clone, Default)]
pub struct ApprovalReply {
    pub allow: bool,
    /// The session is not to ask the same again.
    pub for_session: bool,
    pub reason: String,
    /// Who answered, for the log.
    pub by: String,
}

#[derive(Default)]
pub struct ApprovalQueue {
    /// Oldest first.
    questions: Mutex<Vec<(Pending, oneshot::Sender<ApprovalReply>)>>,
    wake_fd: OnceLock<OwnedFd>,
}

impl ApprovalQueue {
    /// Says that someone will answer the questions of sessions started from now on. `wake_fd`, an
    /// `eventfd`, is rung whenever one comes or goes.
    pub fn attend(&self, wake_fd: OwnedFd) {
        let _ = self.wake_fd.set(wake_fd);
    }

    pub(crate) fn is_attended(&self) -> bool {
        self.wake_fd.get().is_some()
    }

    fn ring(&self) {
        let _ = self.wake_fd.get().map(|wake_fd| rustix::io::write(wake_fd, &1_u64.to_ne_bytes()));
    }

    pub(super) fn post(&self, pending: Pending) -> oneshot::Receiver<ApprovalReply> {
        let (resolve, resolved) = oneshot::channel();
        self.questions.lock().push((pending, resolve));
        self.ring();
        resolved
    }

    pub(super) fn remove(&self, id: &str) {
        self.questions.lock().retain(|(pending, _)| pending.id != id);
        self.ring();
    }

    pub fn pending(&self) -> Vec<Pending> {
        self.questions.lock().iter().map(|(pending, _)| pending.clone()).collect()
    }

    /// False if the question is no longer waiting.
    pub fn resolve(&self, question: &Pending, resolution: &ApprovalReply) -> bool {
        let mut questions = self.questions.lock();
        if !questions.iter().any(|(pending, _)| pending.id == question.id) {
            return false;
        }
        let is_answered =
            |it: &Pending| it.id == question.id || (resolution.for_session && it.asks_the_same(question));
        for (_, resolve) in questions.extract_if(.., |(pending, _)| is_answered(pending)) {
            let _ = resolve.send(resolution.clone());
        }
        true
    }
}
