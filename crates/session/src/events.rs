//! Turns what the brokers report into audit events, and reads events back.

use std::path::Path;
use std::sync::Arc;

use agentsh_audit::{
    ChangeKind, ChangeLog, Event, EventFilter, EventKind, EventStore, Log, StoredEvent, Verdict,
};
use agentsh_base::text::lossy;
use agentsh_broker::{Observer, Record, Subject};
use agentsh_dlp::{Redactor, Secrets};
use agentsh_egress::AppAction;
use agentsh_policy::files::{FileTarget, Ops};
use agentsh_policy::{Decision, Rule};
use parking_lot::Mutex;

use crate::Error;
use crate::redaction::{abridge, scrub};

const DEFAULT_LIMIT: u32 = 200;
const MAX_LIMIT: u32 = 10_000;

pub fn verdict(rule: &Rule) -> Verdict {
    let effective = match rule.decision {
        _ if rule.refuses() => Decision::Deny,
        decision if rule.permits() && decision != Decision::SoftDelete => Decision::Allow,
        decision => decision,
    };
    Verdict {
        decision: rule.waived.unwrap_or(rule.decision).as_str().to_owned(),
        effective_decision: effective.as_str().to_owned(),
        rule: rule.name.clone(),
        message: rule.message.clone(),
        source: rule.origin.to_string(),
    }
}

/// Writes the events of one session, or of one command in it.
#[derive(Clone)]
pub struct Recorder {
    log: Arc<Log>,
    owner: u32,
    session_id: String,
    secrets: Arc<Secrets>,
    pub command_id: String,
    /// The W3C `traceparent` that its events belong to, if any.
    trace: Arc<Mutex<Option<String>>>,
    changes: Arc<Mutex<ChangeLog>>,
}

impl Recorder {
    pub fn new(log: Arc<Log>, owner: u32, session_id: &str, secrets: Arc<Secrets>) -> Self {
        let (command_id, trace, changes) = Default::default();
        Self { log, owner, secrets, session_id: session_id.to_owned(), command_id, trace, changes }
    }

    /// The command keeps the trace that its session has now, unless it brings its own.
    pub fn for_new_command(&self, traceparent: &str) -> Self {
        let own = Some(traceparent.to_owned()).filter(|own| !own.is_empty());
        let trace = Arc::new(Mutex::new(own.or_else(|| self.trace.lock().clone())));
        let command_id = format!("cmd-{}", uuid::Uuid::new_v4());
        Self { command_id, trace, changes: Arc::default(), ..self.clone() }
    }

    pub fn for_step(&self, number: u32) -> Self {
        Self { command_id: format!("{}.{number}", self.command_id), changes: Arc::default(), ..self.clone() }
    }

    pub fn set_trace(&self, traceparent: String) {
        *self.trace.lock() = Some(traceparent);
    }

    pub fn event(&self, kind: EventKind) -> Event {
        let event = Event { command_id: self.command_id.clone(), ..Event::new(kind, &self.session_id) };
        self.trace.lock().iter().fold(event, |event, trace| event.with("traceparent", trace.as_str()))
    }

    /// With all the values that are known to be secret by now.
    pub fn redactor(&self) -> Arc<Redactor> {
        self.secrets.current()
    }

    pub fn record(&self, mut event: Event) {
        scrub(&self.redactor(), &mut event);
        self.record_described(event);
    }

    /// For an event from [`Self::describe`], which has no secret left.
    pub fn record_described(&self, event: Event) {
        self.log.record(self.owner, event);
    }

    /// Records `event` with a command's words, and returns those as a line without secrets.
    pub fn record_command(&self, event: Event, argv: &[Vec<u8>]) -> String {
        let (mut words, truncated) = abridge(&self.redactor(), argv);
        let (line, arguments) = (words.join(" "), words.split_off(words.len().min(1)));
        self.record(Event { truncated, ..event.with("command", words.concat()).with("args", arguments) });
        line
    }

    /// Logs the files that were changed since this was last called, if any were.
    pub fn record_changes(&self) {
        let mut files = self.changes.lock().take();
        if files.is_empty() {
            return;
        }
        let redactor = self.redactor();
        files.iter_mut().for_each(|file| file.path = redactor.redact_str(&file.path).into_owned());
        self.record(self.event(EventKind::FilesChanged).with("files", serde_json::json!(files)));
    }

    /// `token` names what went to the trash.
    pub fn describe(&self, record: &Record<'_>, token: Option<&str>) -> Event {
        let (target, redactor) = (lossy(record.target), self.redactor());
        let mut event = match record.subject {
            Subject::File if token.is_some() => {
                Event { path: target, ..self.event(EventKind::FileSoftDeleted) }
            }
            Subject::File => Event { path: target, ..self.event(file_event(record.operation)) },
            Subject::Command if record.rule.decision == Decision::Redirect => {
                Event { path: target, ..self.event(EventKind::CommandRedirected) }
            }
            Subject::Command => Event { path: target, ..self.event(EventKind::Execve) },
            Subject::Network if record.operation == AppAction::PUSH => {
                let event = self.event(EventKind::GitPush).with("target", target.as_str());
                let fields = ["repo", "ref", "change"].into_iter().zip(target.split(' '));
                fields.fold(event, |event, (name, word)| event.with(name, word))
            }
            Subject::Network if [AppAction::OFFER, AppAction::CALL].contains(&record.operation) => {
                let (server, tool) = target.split_once('/').unwrap_or_default();
                let kind = if record.operation == AppAction::CALL {
                    EventKind::McpCall
                } else {
                    EventKind::McpOffer
                };
                self.event(kind).with("target", target.as_str()).with("server", server).with("tool", tool)
            }
            Subject::Network | Subject::Dns => {
                let kind = match (record.subject, record.operation) {
                    (Subject::Dns, "redirect") => EventKind::DnsRedirect,
                    (Subject::Dns, _) => EventKind::DnsQuery,
                    (_, "redirect") => EventKind::ConnectRedirect,
                    (_, "request") => EventKind::NetHttpRequest,
                    _ => EventKind::NetConnect,
                };
                Event {
                    remote: target,
                    domain: record.domain.unwrap_or_default().to_owned(),
                    ..self.event(kind)
                }
            }
            Subject::UnixSocket => Event { path: target, ..self.event(EventKind::UnixSocketOp) },
            Subject::Signal => self.event(signal_event(record.rule)).with("target", target),
            Subject::Syscall => self.event(EventKind::SeccompBlocked).with("target", target),
            Subject::SocketFamily => self.event(EventKind::SeccompSocketFamilyBlocked).with("target", target),
        };
        if let Some(to) = record.to {
            event = event.with_paths(&lossy(record.target), &lossy(to));
        }
        if let Some((argv, depth)) = record.invocation {
            ((event.argv, event.truncated), event.depth) = (abridge(&redactor, argv), Some(depth));
            event.parent_pid = record.starter.filter(|_| depth > 0);
        }
        let is_waived = record.rule.objects() && record.rule.permits();
        event = event.with("probe", record.probe.then_some(true)).with("waived", is_waived.then_some(true));
        (event.pid, event.filename) = (record.pid, lossy(record.program));
        (event.operation, event.policy) = (record.operation.to_owned(), Some(verdict(record.rule)));
        scrub(&redactor, &mut event);
        token.into_iter().fold(event, |event, token| event.with("trash_token", token))
    }
}

fn file_event(operation: &str) -> EventKind {
    match operation {
        "read" => EventKind::FileOpen,
        "list" => EventKind::DirList,
        "mkdir" => EventKind::DirCreate,
        "rmdir" => EventKind::DirDelete,
        "symlink" => EventKind::SymlinkCreate,
        "redirect" => EventKind::FileRedirected,
        other => format!("file_{other}").as_str().into(),
    }
}

fn signal_event(rule: &Rule) -> EventKind {
    match rule.decision {
        Decision::Redirect => EventKind::SignalRedirected,
        Decision::Absorb => EventKind::SignalAbsorbed,
        _ if rule.permits() => EventKind::SignalSent,
        _ => EventKind::SignalBlocked,
    }
}

impl Observer for Recorder {
    fn record(&self, record: Record<'_>) {
        self.record_described(self.describe(&record, None));
    }

    fn changed(&self, op: Ops, FileTarget { path: target, to }: FileTarget<'_>) {
        let mut changes = self.changes.lock();
        match to {
            Some(to) => changes.moved(target, to),
            // A file from O_TMPFILE is no change until it is linked.
            None if target.ends_with(b"/#unnamed") => {}
            None if Ops::CREATE.contains(op) => changes.note(target, ChangeKind::Created),
            None if Ops::DELETE.contains(op) => changes.note(target, ChangeKind::Deleted),
            None => changes.note(target, ChangeKind::Modified),
        }
    }

    fn kept(&self, record: Record<'_>, token: &str) {
        self.record_described(self.describe(&record, Some(token)));
    }
}

/// Reads the log at `file` directly.
pub fn read_events(file: &Path, query: EventFilter) -> Result<Vec<StoredEvent>, Error> {
    let limit = if query.limit == 0 { DEFAULT_LIMIT } else { query.limit.min(MAX_LIMIT) };
    Ok(EventStore::open(file)?.query(&EventFilter { limit, ..query })?)
}

/// What a flush has said, if it has said anything.
pub fn flushed(outcome: Option<Result<(), Arc<agentsh_audit::Error>>>) -> Result<(), Error> {
    let outcome = outcome.ok_or_else(|| std::io::Error::other("the log is closed"));
    outcome.and_then(|it| it.map_err(std::io::Error::other)).map_err(Error::io("write audit events"))
}
