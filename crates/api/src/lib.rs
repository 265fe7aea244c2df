//! The daemon's API: REST, a typed gRPC service, and REST's calls as untyped gRPC.
//!
//! It trusts no caller. It learns who is calling from the kernel or from an API key, turns the request
//! into the types of `agentsh-session`, and leaves the work to that crate's `Engine`.
//! Start reading at `server`, which every request passes.
#![forbid(unsafe_code)]

mod access;
mod approvals;
mod arguments;
mod calls;
mod convert;
pub mod envelope;
mod exec;
mod files;
mod grpc;
mod health;
mod metrics;
mod output;
mod policy_test;
mod pty;
mod reported;
mod rest;
mod server;
mod time;
mod trace;
mod transport;
mod untyped;

pub use files::{TRANSFER_ARGUMENT, transfer_main};
pub use server::Server;
pub use time::parse_time;
pub use transport::{Listener, SocketLock, serve_connection};
pub use untyped::{from_struct, to_struct};

/// The types and stubs of `proto/agentsh/v1`.
#[allow(clippy::large_enum_variant)]
pub mod proto {
    tonic::include_proto!("agentsh.v1");
}
