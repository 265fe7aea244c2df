//! The brokers, which decide a session's exec, file, socket and signal calls.
//!
//! A back end in `supervisor` holds a system call and hands it to [`decide`] as a [`Call`]. A broker judges it,
//! and carries it out itself where letting it continue would let the caller change what was judged. Every error
//! is a refusal: a call goes ahead only through an explicit [`Reply`].
//!
//! Nothing that a supervised process says or points to is trusted. Start at `dispatch.rs`, which maps each
//! system call to one of the four brokers.
#![forbid(unsafe_code)]

/// Declares a broker, which lasts for one call. It has the methods of that call's `Caller`, and a field for
/// each other broker that it relies on.
macro_rules! broker_type {
    ($name:ident { $($field:ident: $other:ident),* }) => {
        pub(crate) struct $name<'a> {
            caller: &'a Caller<'a>,
            $($field: $other<'a>,)*
        }

        impl<'a> $name<'a> {
            pub(crate) fn new(caller: &'a Caller<'a>) -> Self {
                Self { caller, $($field: $other::new(caller),)* }
            }
        }

        impl<'a> std::ops::Deref for $name<'a> {
            type Target = Caller<'a>;

            fn deref(&self) -> &Caller<'a> {
                self.caller
            }
        }
    };
}

mod allow_cache;
mod blocklist;
mod broker;
mod call;
mod caller;
mod credentials;
mod dispatch;
mod dry_run;
mod exec;
mod files;
mod identity;
mod interfaces;
mod lineage;
mod processes;
mod sockets;
mod syscalls;
mod view;
mod wiring;

pub use allow_cache::{HOLDER_NAME, Kept, Marks};
pub use blocklist::{BlockAction, Blocklist, Family, Syscall, always_blocked};
pub use broker::{BrokerSpec, LivePolicy, Supervised, confirm_exec, decide, forget_process};
pub use call::{Call, Replacement, Reply};
pub use dry_run::{DryRun, ExecVerdict, FileVerdict};
pub use exec::search::{DEFAULT_PATH, find_program, is_executable};
pub use files::{judge_passed, prepare_thread};
pub use identity::{Identity, can_inspect_all, root_can_change_user};
pub use interfaces::api::{Api, PortMarker, SESSION_API_NAME};
pub use interfaces::egress::{DialFuture, Egress, Outgoing, Routing, Sender};
pub use interfaces::overlay::{Mount, OverlayControl};
pub use interfaces::record::{Asking, Observer, Record, Subject};
pub use interfaces::secrets::KnownSecrets;
pub use interfaces::vetting::{Candidate, Vetted, Vetter};
pub use lineage::callers::{Callers, Process};
pub use lineage::steps::{StepStart, Steps};
pub use lineage::{AgentSpec, CommandSpec, Lineage};
pub use processes::signals::SPILLING;
pub use syscalls::{ABSENT, ID_CHANGES, SCHEDULING};
pub use view::{View, ViewPaths};
pub use wiring::{Interception, Wiring, takes_descriptors};
