//! The session server. It is the one crate that wires the layers together, and it runs either as
//! the daemon or embedded in `agentsh run`.
#![forbid(unsafe_code)]

mod access;
pub mod agent;
mod api;
pub mod approvals;
mod autorun;
mod command;
pub mod config;
pub mod detect;
mod engine;
pub mod envelope;
mod error;
mod events;
mod heap;
mod home;
mod limits;
mod mode;
mod network;
mod packages;
pub mod places;
mod policies;
mod project;
mod redaction;
mod service;
mod session;
mod signing;
mod transport;
pub mod workspace;

pub use access::Peer;
pub use api::{TRANSFER_ARGUMENT, from_struct, parse_time, to_struct, transfer_main};
pub use command::{Screen, hold_screen};
pub use engine::Engine;
pub use error::Error;
pub use events::read_events;
pub use home::consult_ledger;
pub use policies::read_text;
pub use project::default_workspace;
pub use transport::{Claim, Listener, serve_connection};

/// The types and stubs of `proto/agentsh/v1`.
#[allow(clippy::large_enum_variant)]
pub mod proto {
    tonic::include_proto!("agentsh.v1");
}
