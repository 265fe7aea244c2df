//! One event, as a line of a table.

use std::time::SystemTime;

use agentsh_audit::Event;
use agentsh_base::text::printable;
use serde::Serialize;

use crate::report::words::target;

#[derive(
    Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, serde_with::SerializeDisplay, derive_more::Display,
)]
#[display(rename_all = "lowercase")]
pub enum Outcome {
    Denied,
    /// It went ahead under `run --audit`.
    #[display("would deny")]
    WouldDeny,
    Quarantined,
    Redirected,
    Allowed,
    /// It is no decision.
    Noted,
}

impl Outcome {
    pub fn of(event: &Event) -> Self {
        match event.policy.as_ref().map(|verdict| verdict.effective_decision.as_str()) {
            _ if event.is_waived() => Self::WouldDeny,
            None => Self::Noted,
            Some("deny") => Self::Denied,
            Some("soft_delete") => Self::Quarantined,
            Some("allow") => Self::Allowed,
            Some(_) => Self::Redirected,
        }
    }
}

#[derive(Debug, Serialize)]
pub struct Row {
    /// Since the session began.
    pub at_ms: u64,
    #[serde(rename = "type")]
    pub kind: String,
    pub outcome: Outcome,
    pub target: String,
    /// More than 1 if repeats were folded into it.
    #[serde(skip_serializing_if = "is_once")]
    pub times: usize,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub rule: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub program: String,
    /// Its command's place in the timeline, from 0.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub command: Option<usize>,
}

impl Row {
    pub(crate) fn new(event: &Event, clock: Clock, command: Option<usize>) -> Self {
        Self {
            at_ms: clock.at(event),
            kind: printable(&event.kind.to_string()),
            outcome: Outcome::of(event),
            target: target(event),
            times: times(event),
            rule: rule_of(event),
            program: printable(&event.filename),
            command,
        }
    }
}

fn is_once(times: &usize) -> bool {
    *times == 1
}

pub(crate) fn times(event: &Event) -> usize {
    event.times() as usize
}

pub(crate) fn rule_of(event: &Event) -> String {
    event.policy.as_ref().map(|verdict| printable(&verdict.rule)).unwrap_or_default()
}

pub(crate) fn number(event: &Event, field: &str) -> Option<u64> {
    event.fields.get(field)?.as_u64()
}

/// Tells the time from a session's first event.
#[derive(Clone, Copy)]
pub(crate) struct Clock(Option<SystemTime>);

impl Clock {
    pub fn starting_at(first: Option<&Event>) -> Self {
        Self(first.and_then(|event| humantime::parse_rfc3339(&event.timestamp).ok()))
    }

    pub fn at(self, event: &Event) -> u64 {
        let since = || Self::starting_at(Some(event)).0?.duration_since(self.0?).ok();
        since().map_or(0, |span| span.as_millis() as u64)
    }
}
