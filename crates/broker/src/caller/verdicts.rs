//! Turns a rule into the result of a call, and into an entry in the log.

use std::sync::Arc;

use agentsh_policy::files::FileTarget;
use agentsh_policy::{Decision, Rule};
use rustix::io::{Errno, Result};

use super::Caller;
use crate::interfaces::record::{Observer, Record, Subject};

/// What a verdict is about.
#[derive(Clone, Copy)]
pub(crate) struct Act<'a> {
    pub subject: Subject,
    pub operation: &'a str,
    pub target: FileTarget<'a>,
    pub probe: bool,
}

impl<'a> Act<'a> {
    pub(crate) fn new(subject: Subject, operation: &'a str, target: impl Into<FileTarget<'a>>) -> Self {
        Self { subject, operation, target: target.into(), probe: false }
    }
}

impl Caller<'_> {
    /// Records `rule` unless it is a plain allow of something other than a connection, and fails unless it permits.
    pub(crate) fn enforce(&self, act: Act<'_>, rule: &Rule) -> Result<()> {
        if rule.asks() {
            return self.enforce(act, &self.answer(act, rule, None).ok_or(Errno::ACCESS)?);
        }
        if rule.decision != Decision::Allow || (act.subject == Subject::Network && act.operation == "connect")
        {
            self.record(act, rule, None);
        }
        match act.subject {
            _ if rule.permits() => Ok(()),
            Subject::Signal | Subject::Syscall => Err(Errno::PERM),
            Subject::SocketFamily => Err(Errno::AFNOSUPPORT),
            _ => Err(Errno::ACCESS),
        }
    }

    /// Refuses by a rule of our own.
    pub(crate) fn refuse(&self, act: Act<'_>, name: &str, message: &str) -> Errno {
        self.enforce(act, &Rule::built_in(name, Decision::Deny, message)).err().unwrap_or(Errno::ACCESS)
    }

    pub(crate) fn observer(&self) -> &Arc<dyn Observer> {
        self.ancestry().map_or(&self.session.callers.observer, |ancestry| &ancestry.command.spec.observer)
    }

    pub(crate) fn record(&self, act: Act<'_>, rule: &Rule, invocation: Option<(&[Vec<u8>], u32)>) {
        let record = self.describe(act, rule, invocation);
        // Had the caller died, its id and so all of that could be some other process's.
        if self.call.is_waiting() {
            crate::credentials::as_session(|| self.observer().record(record));
        }
    }

    pub(crate) fn describe<'r>(
        &'r self,
        Act { subject, operation, target, probe }: Act<'r>,
        rule: &'r Rule,
        invocation: Option<(&'r [Vec<u8>], u32)>,
    ) -> Record<'r> {
        let pid = Some(self.process().unwrap_or(self.call.thread()));
        let program = if invocation.is_some() { target.path } else { self.program().unwrap_or_default() };
        let above = invocation.and_then(|_| self.ancestry()).map_or(&[][..], |ancestry| &ancestry.chain[1..]);
        let starter = above.iter().find(|(_, stat)| !stat.is_mere_fork).map(|&(pid, _)| pid);
        Record { pid, program, invocation, starter, probe, ..Record::new(subject, operation, target, rule) }
    }
}
