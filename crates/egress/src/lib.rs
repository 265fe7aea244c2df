//! What a session may reach: its resolver, its proxy and the threat feeds.
//!
//! The daemon has one [`Egress`] and each session a [`Gateway`]. The socket broker asks the gateway how to
//! [route](Gateway::route) every address, and sends what hangs on a name to its listeners. Nothing that arrives
//! there is trusted. Start at `gateway.rs`, then `proxy/plan.rs`.
#![deny(unsafe_code)]

mod agent;
mod credentials;
mod dns;
mod dry_run;
mod egress;
pub mod feeds;
mod gateway;
pub mod git;
mod listeners;
mod model;
mod observer;
mod proxy;
mod recent;
mod session;
pub mod tls;

pub use agent::{Agent, AgentConfig, ModelCall, ModelKey, ModelUrl, Usage};
pub use credentials::{HeldSecret, UnfitSecret};
pub use dry_run::DryVerdict;
pub use egress::{Egress, EgressConfig};
pub use gateway::{Gateway, PolicySource, Route, Transport};
pub use model::mcp::pins::{Pin, PinError, PinStore, Pins};
pub use observer::{AppAction, Decided, FlowObserver, NetKind};
pub use proxy::scan::Scanner;
pub use proxy::upstream::{Upstream, UpstreamError};
