//! What the brokers tell the rest of the daemon.

use std::pin::Pin;

use agentsh_policy::Rule;
use agentsh_policy::files::Ops;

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

/// Resolves to the rule as it was answered. Dropping it withdraws the question.
pub type Asking = Pin<Box<dyn Future<Output = Rule> + Send>>;

pub trait Observer: Send + Sync {
    /// Called while the process waits, so it must not block.
    fn record(&self, record: Record<'_>);

    /// A call has changed `target`, which is as a [`Record`] would have it.
    fn changed(&self, _op: Ops, _target: &[u8]) {}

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
