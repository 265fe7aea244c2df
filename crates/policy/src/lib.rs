//! Policies: parsed from YAML, compiled once per session, then asked for verdicts.
//!
//! This crate does no I/O. What it needs to know about the machine comes through [`Platform`]. A policy file is
//! not trusted to be small or well formed. Start at `load.rs`, then `files/mod.rs`.
#![forbid(unsafe_code)]

pub mod agents;
mod allowance;
mod approval;
pub mod clients;
pub mod commands;
mod document;
pub mod environment;
mod error;
pub mod expectations;
pub mod explain;
mod expression;
pub mod files;
pub mod git;
pub mod glob;
mod imagined;
pub mod launches;
mod limits;
mod load;
pub mod mcp;
mod message;
pub mod network;
pub mod packages;
pub mod paths;
pub mod presets;
pub mod question;
pub mod rehearsal;
mod rule;
pub mod schema;
mod sdk;
mod secret_names;
pub mod signals;
pub mod sockets;
pub mod stand_in;
mod tree;
pub mod wrappers;
pub mod yaml;

use std::time::Duration;

pub use approval::{Approval, Consent};
pub use error::{LoadError, ValueError, correction};
pub use imagined::Plain;
pub use limits::Limits;
pub use load::{Context, Platform, Protected, SdkReading, Source, check_syntax};
pub use rule::{Decision, Notice, Origin, Rule};

/// Everything one session may and may not do.
#[derive(Debug)]
pub struct Policy {
    pub name: String,
    /// It decides the connections of the process that holds this grant.
    pub grant: Option<&'static str>,
    pub files: files::FileRules,
    pub commands: commands::CommandRules,
    pub network: network::NetworkRules,
    pub git: git::GitRules,
    pub mcp: mcp::McpRules,
    /// Admits a connection to one of the session's own loopback listeners that no network rule matches.
    pub own_listeners: Option<Rule>,
    /// The package registries that an SDK's preset names. No threat feed applies to them.
    pub preset_registries: Vec<String>,
    pub sockets: sockets::SocketRules,
    pub signals: signals::SignalRules,
    pub environment: environment::EnvPolicy,
    pub packages: packages::PackageRules,
    pub command_timeout: Option<Duration>,
    pub limits: Limits,
    /// Setuid programs are to work for an owner who may become root without a password.
    pub sudo: bool,
    /// What the user should hear when a session starts.
    pub notices: Vec<Notice>,
    /// The files that it was compiled from, in the order they apply.
    sources: Vec<Source>,
    /// The index in `sources` of the session's own. Those before it are the operator's.
    own: usize,
}
