//! The lifecycle of sessions, and the one place where their layers are wired together.
//!
//! The daemon and `agentsh run` both make an [`Engine`]. It knows no wire format: `agentsh-api` tells it
//! who is calling, and it trusts that, the config and the operator's policies. It trusts nothing
//! that a session does. Start reading at `Session::start`, and then at `command::run`.
#![forbid(unsafe_code)]

pub mod agent;
pub mod approvals;
mod autorun;
pub mod command;
pub mod config;
pub mod detect;
mod engine;
mod error;
mod events;
mod heap;
mod home;
mod limits;
mod messages;
mod mode;
mod network;
pub mod oracle;
mod packages;
mod peer;
pub mod places;
mod policies;
mod project;
mod redaction;
mod session;
mod signing;
pub mod workspace;

pub use engine::{Engine, Frontend, blocking};
pub use error::Error;
pub use events::{read_events, verdict};
pub use home::consult_ledger;
pub use limits::Cgroups;
pub use messages::{Reloaded, SessionInfo, SessionRequest};
pub use peer::{Peer, Role, identity};
pub use policies::read_text;
pub use project::default_workspace;
pub use session::Session;
