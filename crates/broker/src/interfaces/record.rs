//! What the brokers tell the rest of the daemon.

use std::pin::Pin;

use agentsh_policy::Rule;
use agentsh_policy::files::{FileTarget, Ops};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Subject {
    File,
    Command,
    Network,
    Dns,
    UnixSocket,
    Signal,
    Syscall,
    SocketFamily,
}

/// A program that started, a network decision, or another decision other than a plain allow.
#[derive(Debug, Clone, Copy)]
pub struct Record<'a> {
    pub subject: Subject,
    pub operation: &'a str,
    pub target: &'a [u8],
    /// The second path of a rename, a link or a redirect.
    pub to: Option<&'a [u8]>,
    /// The host name that a network decision went by.
    pub domain: Option<&'a str>,
    pub rule: &'a Rule,
    /// `None` for a command that was judged without being started.
    pub pid: Option<i32>,
    /// The program that made the call.
    pub program: &'a [u8],
    /// For a command: its arguments, and its depth below the caller of agentsh.
    pub invocation: Option<(&'a [Vec<u8>], u32)>,
    /// For a command: the nearest process above it that has started a program.
    pub starter: Option<i32>,
    /// The program was only finding out what works, and has another way.
    pub probe: bool,
}

impl<'a> Record<'a> {
    /// It names no process yet.
    pub fn new(
        subject: Subject,
        operation: &'a str,
        target: impl Into<FileTarget<'a>>,
        rule: &'a Rule,
    ) -> Self {
        let FileTarget { path: target, to } = target.into();
        let (domain, pid, program, invocation, starter, probe) = Default::default();
        Self { subject, operation, target, to, rule, domain, pid, program, invocation, starter, probe }
    }

    pub fn shown(&self) -> Vec<u8> {
        FileTarget { path: self.target, to: self.to }.shown()
    }

    /// For a command that was judged without being started.
    pub fn of_command(program: &'a [u8], argv: &'a [Vec<u8>], rule: &'a Rule) -> Self {
        Self { program, invocation: Some((argv, 0)), ..Self::new(Subject::Command, "exec", program, rule) }
    }
}

/// Resolves to the rule as it was answered. Dropping it withdraws the question.
pub type Asking = Pin<Box<dyn Future<Output = Rule> + Send>>;

pub trait Observer: Send + Sync {
    /// Called while the process waits, so it must not block.
    fn record(&self, record: Record<'_>);

    /// A call has changed `target`.
    fn changed(&self, _op: Ops, _target: FileTarget<'_>) {}

    /// As `record`, for a file whose content has gone to the trash under this token.
    fn kept(&self, record: Record<'_>, _token: &str) {
        self.record(record);
    }

    fn has_approver(&self) -> bool {
        false
    }

    /// Puts the operation of an `approve` rule to a person. The future needs no runtime.
    fn ask(&self, record: Record<'_>) -> Asking {
        Box::pin(std::future::ready(record.rule.without_approver()))
    }
}
