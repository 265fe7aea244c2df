//! What a session may reach: its resolver, its proxy, threat feeds and the package registries.
//!
//! The daemon has one [`Egress`] and each session a [`Gateway`]. The socket broker asks the gateway
//! how to [route](Gateway::route) every address, and sends what hangs on a name to its listeners.
//! Nothing that arrives there is trusted.
#![deny(unsafe_code)]

mod agent;
mod credentials;
mod dns;
mod egress;
pub mod feeds;
mod foresight;
mod gateway;
pub mod git;
mod listeners;
mod model;
mod proxy;
mod recent;
mod session;
pub mod tls;
mod witness;

pub use agent::{Agent, AgentConfig, Endpoint, Key, ModelCall, Usage};
pub use credentials::{Held, UnfitSecret};
pub use egress::{Egress, EgressConfig};
pub use foresight::Foreseen;
pub use gateway::{Gateway, Route, Rules, Transport};
pub use model::mcp::pins::{Pin, PinError, PinStore, Pins};
pub use proxy::scan::Scanner;
pub use proxy::upstream::{Upstream, UpstreamError};
pub use witness::{Action, Decided, Kind, Witness};
