//! What a session did, from its audit events. No I/O.
//!
//! A session chooses its file names, arguments and host names, so no event is trusted. Every text
//! passes through [`agentsh_base::text::printable`] on its way into a [`Report`], and each format quotes it for itself.

mod digest;
pub mod gaps;
mod outline;
mod page;
mod plain;
mod row;
mod timeline;
mod usage;
mod words;

pub use digest::{Action, Denials, File, Host, Kept, Redaction, Target, denials};
pub use outline::Level;
pub use row::{Outcome, Row};
use serde::Serialize;
pub use timeline::{Command, Process, Step, parent_of};
pub use usage::Usage;
pub use words::target;

pub const FORMAT_VERSION: u32 = 1;

#[derive(Debug, Serialize)]
pub struct Report {
    pub format_version: u32,
    pub session: Session,
    pub summary: Summary,
    /// What the report lacks, and why.
    pub warnings: Vec<String>,
    pub commands: Vec<Command>,
    pub denials: Vec<Denials>,
    pub hosts: Vec<Host>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub actions: Vec<Action>,
    pub changed: Vec<File>,
    pub quarantined: Vec<Kept>,
    pub redactions: Vec<Redaction>,
    pub events: Vec<Row>,
}

#[derive(Debug, Default, Serialize)]
pub struct Session {
    pub id: String,
    pub policy: String,
    pub mode: String,
    pub workspace: String,
    /// `audit`, `learn`, or empty for a session whose policy was enforced.
    pub rehearsal: String,
    pub started: String,
    /// Up to its last event.
    pub duration_ms: u64,
    pub ended: bool,
}

#[derive(Debug, Serialize)]
pub struct Summary {
    pub commands: usize,
    pub steps: usize,
    pub failed: usize,
    pub programs: usize,
    pub denied: usize,
    pub would_deny: usize,
    pub hosts: usize,
    pub changed: u64,
    pub quarantined: usize,
    pub redacted: u64,
    pub events: usize,
    pub usage: Usage,
}

impl Report {
    pub fn text(&self, level: Level) -> String {
        plain::text(&outline::of(self, level))
    }

    pub fn markdown(&self, level: Level) -> String {
        plain::markdown(&outline::of(self, level))
    }

    pub fn html(&self) -> serde_json::Result<String> {
        page::render(self)
    }
}
