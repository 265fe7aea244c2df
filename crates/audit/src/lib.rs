//! The audit log: events in an embedded SQLite database, written off the path of any system call.
//!
//! Events come from the daemon, but a session chose the names in them, so each is bounded and stays data. Start
//! at [`Event`], then `store.rs`. The sinks and the signed log are in `export`.
#![forbid(unsafe_code)]

mod backlog;
mod changes;
mod corruption;
mod event;
pub mod export;
mod files;
mod fold;
mod kind;
mod noise;
mod retention;
mod store;
mod tally;
mod trace;
mod writer;

pub use changes::{ChangeKind, ChangeLog, Changed};
pub use corruption::OnCorruption;
pub use event::{Event, Verdict};
pub use kind::EventKind;
pub use retention::Retention;
pub use store::{Error, EventFilter, EventStore, FORMAT_VERSION, StoredEvent};
pub use trace::TraceContext;
pub use writer::Log;
