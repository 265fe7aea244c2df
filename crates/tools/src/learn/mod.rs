//! Writes a small policy that allows what a session did. No I/O.
//!
//! The session chose every name in its events, so each is escaped before it goes into a pattern, and
//! made inert before it goes into a comment.

mod check;
mod commands;
mod document;
mod names;
mod network;
mod paths;
mod record;
mod yaml;

pub use check::unmet;
pub use document::write;
pub use record::{Activity, MAX_ENTRIES};

/// What the learner needs to know about the machine.
pub struct HostFacts<'a> {
    /// The session's `TMPDIR`, if it had one.
    pub temporary: Option<String>,
    pub registries: Vec<RegistryHost>,
    /// The file that a command name or an absolute path leads to.
    pub locate: &'a dyn Fn(&str) -> Option<String>,
}

/// A host that `registries:` stands for.
pub struct RegistryHost {
    pub ecosystem: &'static str,
    pub host: String,
    pub port: u16,
}

pub struct LearnOptions {
    pub name: String,
    /// A folder is granted whole once this many of its entries would be listed.
    pub threshold: usize,
    /// List all that was refused, in a comment.
    pub include_blocked: bool,
    /// Allow tools such as git only with the subcommands that were seen.
    pub arg_patterns: bool,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "the session used more than {MAX_ENTRIES} different paths, programs and hosts; learn from a smaller job"
    )]
    TooLarge,
    #[error("the log no longer holds the start of the session, and so not its workspace")]
    NoStart,
}
