//! One audit event, in the JSON shape that the API and `agentsh events` print.

use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::EventKind;

/// The rule behind an event.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct Verdict {
    /// What the rule says.
    pub decision: String,
    /// What was done: `approve` with no approver ends as `deny`.
    pub effective_decision: String,
    pub rule: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub message: String,
    /// The policy file and line.
    pub source: String,
}

#[serde_with::skip_serializing_none]
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Event {
    pub id: String,
    /// RFC 3339 in UTC, always with microseconds, so that text order is time order.
    pub timestamp: String,
    #[serde(rename = "type")]
    pub kind: EventKind,
    pub session_id: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub command_id: String,
    pub pid: Option<i32>,
    /// For a program: the nearest process above it that has started one.
    pub parent_pid: Option<i32>,
    pub depth: Option<u32>,
    /// The program that was started, or that made the call.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub filename: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub argv: Vec<String>,
    /// `argv` is cut short here. It was judged in full.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub truncated: bool,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub operation: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub path: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub domain: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub remote: String,
    #[serde(skip_serializing_if = "Map::is_empty")]
    pub fields: Map<String, Value>,
    pub policy: Option<Verdict>,
}

impl Event {
    pub fn new(kind: impl Into<EventKind>, session_id: &str) -> Self {
        Self {
            id: uuid::Uuid::new_v4().to_string(),
            timestamp: Self::time(SystemTime::now()),
            kind: kind.into(),
            session_id: session_id.to_owned(),
            ..Self::default()
        }
    }

    /// `time` as events spell it.
    pub fn time(time: SystemTime) -> String {
        // The last second that four digits of year can spell.
        let last = SystemTime::UNIX_EPOCH + Duration::from_secs(253_402_300_799);
        humantime::format_rfc3339_micros(time.clamp(SystemTime::UNIX_EPOCH, last)).to_string()
    }

    /// A null is left out.
    pub fn with(mut self, field: &str, value: impl Into<Value>) -> Self {
        self.fields.extend(
            Some(value.into()).filter(|value| !value.is_null()).map(|value| (field.to_owned(), value)),
        );
        self
    }

    /// The text of one of `fields`, or nothing.
    pub fn field(&self, name: &str) -> &str {
        self.fields.get(name).and_then(Value::as_str).unwrap_or_default()
    }

    /// For a rename, a link or a redirect. `path` shows both names to a reader.
    pub fn with_paths(self, from: &str, to: &str) -> Self {
        Self { path: format!("{from} -> {to}"), ..self.with("from", from).with("to", to) }
    }

    /// The two names of a rename or a link. The first release stored them only in `path`.
    pub fn paths(&self) -> Option<(&str, &str)> {
        let in_path = || self.path.find(" -> /").map(|at| (&self.path[..at], &self.path[at + 4..]));
        let in_fields = Some((self.field("from"), self.field("to"))).filter(|(from, _)| !from.is_empty());
        matches!(self.kind, EventKind::FileRename | EventKind::FileLink)
            .then(|| in_fields.or_else(in_path))?
    }

    /// How often it happened: more than once if repeats were folded into it.
    pub fn times(&self) -> u64 {
        self.fields.get("repeats").and_then(Value::as_u64).unwrap_or(1)
    }

    pub fn is_refusal(&self) -> bool {
        self.policy.as_ref().is_some_and(|verdict| verdict.effective_decision == "deny")
    }

    /// It went ahead only because of `run --audit`.
    pub fn is_waived(&self) -> bool {
        self.fields.contains_key("waived")
    }

    /// The program was only finding out what works.
    pub fn is_probe(&self) -> bool {
        self.fields.contains_key("probe")
    }
}
