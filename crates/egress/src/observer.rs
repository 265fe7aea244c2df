//! How decisions leave this crate.

use std::net::IpAddr;
use std::pin::Pin;
use std::sync::Arc;

use agentsh_policy::Rule;

use crate::agent::Agent;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum NetKind {
    Dns,
    DnsRedirect,
    Connect,
    ConnectRedirect,
    HttpRequest,
}

/// One decision. A [`NetKind::ConnectRedirect`] has the name asked for, and the address and port dialled.
#[derive(Debug, Clone, Copy)]
pub struct Decided<'a> {
    pub kind: NetKind,
    pub name: Option<&'a str>,
    pub address: Option<IpAddr>,
    pub port: Option<u16>,
    pub rule: &'a Rule,
}

/// A decision about what is done over a connection that is itself allowed.
#[derive(Debug, Clone, Copy)]
pub struct AppAction<'a> {
    pub operation: &'static str,
    /// As `policy explain` takes it after the operation.
    pub target: &'a str,
    pub rule: &'a Rule,
}

impl<'a> AppAction<'a> {
    pub const PUSH: &'static str = "push";
    /// Of an MCP tool, to the model.
    pub const OFFER: &'static str = "offer";
    pub const CALL: &'static str = "call";

    pub(crate) fn push(target: &'a str, rule: &'a Rule) -> Self {
        Self { operation: Self::PUSH, target, rule }
    }
}

/// Hears every decision about one socket, before its client can see the outcome.
pub trait FlowObserver: Send + Sync {
    /// Runs on a thread that carries other connections, so it must not block for long.
    fn record(&self, decision: Decided<'_>);

    fn record_action(&self, _action: AppAction<'_>) {}

    /// Has an `approve` rule answered, for one action.
    fn ask_about(&self, action: AppAction<'_>) -> Pin<Box<dyn Future<Output = Rule> + Send>> {
        Box::pin(std::future::ready(action.rule.without_approver()))
    }

    /// The agent whose own process made the socket. That of a tool call has none.
    fn agent(&self) -> Option<&Arc<Agent>> {
        None
    }

    fn has_approver(&self) -> bool {
        false
    }

    /// Has an `approve` rule answered: for one `request` (its method and path), or for the connection.
    fn ask(
        &self,
        question: Decided<'_>,
        _request: Option<&str>,
    ) -> Pin<Box<dyn Future<Output = Rule> + Send>> {
        Box::pin(std::future::ready(question.rule.without_approver()))
    }
}
