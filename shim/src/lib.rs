//! The client that stands in for a command: it hands its own descriptors, environment and terminal
//! to the daemon, passes signals on, and ends as the command ended.
//!
//! The shim is this library with a small `main`, and the `agentsh` CLI uses it too. It has no
//! standard library, whose start-up would change what a shell inherits.
#![cfg_attr(not(test), no_std)]

extern crate alloc;

mod arch;
mod attach;
mod caller;
pub mod grpc;
pub mod locate;
pub mod settings;
pub mod sys;
mod terminal;
pub mod wire;

pub use attach::{Ending, Lost, ServerKind, TerminalHook, attach};
pub use caller::Inherited;

/// Tells our shim from a real shell, for the installer. The shim prints it for `--agentsh-shim`.
pub const MARKER: &str = "agentsh shell shim, protocol 1";

/// The name that `agentsh admin` gives its process, by which the shim knows the shells below it.
pub const ADMIN_NAME: &core::ffi::CStr = c"agentsh-admin";

/// Whether this process is under a session's seccomp filter, which alone answers this call so.
pub fn inside_session() -> bool {
    const PROBE_OPTION: usize = u32::from_be_bytes(*b"AGSH") as usize;
    const EISNAM: i32 = 120;
    sys::prctl(PROBE_OPTION) == Err(sys::Errno(EISNAM))
}
