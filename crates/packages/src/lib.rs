//! Checks packages before they install.
//!
//! [`Install`] tells from a command line that something would be installed. [`resolve`] works out what, in a
//! process of the session, since it reads the session's files and runs its clients. The daemon's [`Checker`]
//! then gathers facts about those packages and applies the policy's rules. It trusts the config, and no lock
//! file or service. Start at `commands/mod.rs`.
#![forbid(unsafe_code)]

mod archive;
mod checker;
mod commands;
mod config;
mod error;
pub mod locks;
mod package;
mod providers;
pub mod registries;
mod report;
pub mod resolve;
mod settings;
pub mod typosquats;

pub use checker::{Checker, Depth};
pub use commands::Install;
pub use config::{CheckScope, ChecksConfig};
pub use error::{LockError, ProviderError, ResolveError};
pub use package::{Package, Supply};
pub use report::{CheckReport, Finding, Objection, Unchecked};
pub use settings::ClientSettings;
