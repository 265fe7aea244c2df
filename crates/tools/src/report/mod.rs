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

pub use digest::{ActionRow, Denials, FileRow, HostRow, Redaction, TargetRow, TrashRow, denials};
pub use outline::Verbosity;
pub use row::{Outcome, Row};
use serde::Serialize;
pub use timeline::{CommandRow, ProcessRow, StepRow, parent_of};
pub use usage::UsageRow;
pub use words::target;

pub const FORMAT_VERSION: u32 = 1;

#[derive(Debug, Serialize)]
pub struct Report {
    pub format_version: u32,
    pub session: SessionRow,
    pub summary: Totals,
    /// What the report lacks, and why.
    pub warnings: Vec<String>,
    pub commands: Vec<CommandRow>,
    pub denials: Vec<Denials>,
    pub hosts: Vec<HostRow>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub actions: Vec<ActionRow>,
    pub changed: Vec<FileRow>,
    pub quarantined: Vec<TrashRow>,
    pub redactions: Vec<Redaction>,
    pub events: Vec<Row>,
}

#[derive(Debug, Default, Serialize)]
pub struct SessionRow {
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
pub struct Totals {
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
    pub usage: UsageRow,
}

impl Report {
    pub fn text(&self, level: Verbosity) -> String {
        plain::text(&outline::of(self, level))
    }

    pub fn markdown(&self, level: Verbosity) -> String {
        plain::markdown(&outline::of(self, level))
    }

    pub fn html(&self) -> serde_json::Result<String> {
        page::render(self)
    }
}
