//! Tools for whoever writes a policy. Only the command line uses them.
//!
//! Nothing here decides anything. This crate thinks up examples, and the compiled policy judges them.
//! It does no I/O: the machine comes in as a [`Context`], and the brokers as an [`agentsh_policy::question::Oracle`].

pub mod check;
pub mod diagnostic;
pub mod diff;
mod examples;
pub mod expectations;
pub mod import;
mod outline;
pub mod remedy;
mod risks;
pub mod scaffold;
mod sections;
mod shadows;
pub mod text;

use std::sync::Arc;

use agentsh_policy::{Context, LoadError, Policy, SdkReading, Source};

use crate::policy::outline::Outline;

/// A compiled policy, beside the files that it came from.
pub struct Opened<'a> {
    pub policy: Arc<Policy>,
    pub context: &'a Context<'a>,
    pub reading: SdkReading,
    /// In the order of [`Policy::sources`].
    files: Vec<Outline>,
}

impl<'a> Opened<'a> {
    pub fn new(source: Source, context: &'a Context<'a>, reading: SdkReading) -> Result<Self, LoadError> {
        let policy = Policy::compile_as(source, context, reading)?;
        let files = policy.sources().iter().map(Outline::of).collect::<Result<_, _>>()?;
        Ok(Self { policy: Arc::new(policy), context, reading, files })
    }

    fn file(&self, label: &str) -> Option<&Outline> {
        self.files.iter().find(|file| file.label == label)
    }

    /// The session's own file, then those that it extends.
    fn own_files(&self) -> impl Iterator<Item = &Outline> {
        self.files.iter().skip_while(|file| file.label != self.policy.source().label)
    }
}
