//! The helper processes of a session. All are this same program, started as [`HELPER_ARGUMENT`].
//!
//! ```text
//! daemon
//! └─ warden        outside the sandbox; ends everything below it when the daemon goes
//!    └─ launcher   confined once, for the whole session; forks keepers
//!       └─ keeper  one a command; starts it, adopts its orphans and reports how it ended
//!          └─ the command
//! ```
//!
//! With fanotify, the launcher also forks a holder, and a copy of itself forks the keepers.

pub mod channel;
mod confine;
mod keeper;
mod launcher;
mod messages;
mod mount;
mod warden;

pub(crate) use messages::{
    Confined, Confinement, Failure, Instruction, LaunchRequest, LauncherReport, Mounted,
};
pub use messages::{Exit, KeeperEvent, MountPlan, OverlayPlan, Spawn, TerminalSpec};
pub use warden::main as helper_main;

/// The first argument with which the daemon starts its own binary as a warden.
pub const HELPER_ARGUMENT: &str = "__session";
