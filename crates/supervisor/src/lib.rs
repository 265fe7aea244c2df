//! Starts a session's processes, and intercepts their system calls.
//!
//! [`Sandbox`] is the daemon's handle, and the place to start reading. Behind it stand the helper processes of
//! [`launch`], the seccomp filter, and the notify, ptrace and fanotify back ends. They decide nothing: each
//! hands its calls to the `broker` crate. Nothing that a supervised process says or points to is trusted.

mod affinity;
mod announced;
mod fanotify;
mod filter;
pub mod launch;
mod notify;
mod relaunch;
mod sandbox;
mod tracer;
mod unanswered;
mod watchdog;

pub use fanotify::suits_fanotify;
pub use filter::past_the_shim;
pub use sandbox::{Error, Helpers, Recipients, Running, Sandbox, SandboxSpec};
