//! A second look at programs that the command rules allow, such as those that install packages.

use std::sync::Arc;

use agentsh_policy::Rule;

use crate::interfaces::record::Observer;

/// A program that is about to start. Its process is held.
#[derive(Clone)]
pub struct Candidate {
    pub pid: i32,
    /// Its process and those above it, nearest first, each with the time at which it started.
    pub ancestry: Vec<(i32, u64)>,
    /// The resolved file. For a script, the script.
    pub program: Vec<u8>,
    pub argv: Vec<Vec<u8>>,
    pub environment: Vec<Vec<u8>>,
    pub directory: Vec<u8>,
    /// The id of the command that it belongs to, and who hears of that command's events.
    pub command: String,
    pub observer: Arc<dyn Observer>,
}

#[derive(Debug, Clone, Default)]
pub struct Vetted {
    pub refusal: Option<Rule>,
    /// Lines for the program's own stderr, where they come before its output.
    pub warnings: String,
}

pub trait Vetter: Send + Sync {
    /// Asked of every program, so it must be quick.
    fn concerns(&self, program: &[u8], argv: &[Vec<u8>]) -> bool;

    /// It may block for minutes, and should give up once `is_wanted` is false. The thread has the file
    /// access of the session's owner, and so would any thread that it started.
    fn vet(&self, candidate: Candidate, is_wanted: &dyn Fn() -> bool) -> Vetted;
}
