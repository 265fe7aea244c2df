//! Takes decisions and questions about a diverted socket to the command that it belongs to.

use std::net::SocketAddr;
use std::sync::Arc;

use agentsh_broker::{Asking, Record, Sender, Subject};
use agentsh_egress::{Agent, AppAction, Decided, FlowObserver, NetKind};
use agentsh_policy::Rule;
use parking_lot::Mutex;

pub struct FlowRecorder {
    sender: Arc<Sender>,
    agent: Option<Arc<Agent>>,
    /// The hosts that a person has opened to this one connection, each with the rule that asked.
    opened: Arc<Mutex<Vec<(String, Rule)>>>,
}

fn is_own_name(name: &str) -> bool {
    let own =
        std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default().trim().to_ascii_lowercase();
    name.strip_prefix(&own).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
}

fn target(&Decided { name, address, port, .. }: &Decided<'_>) -> String {
    match (address, port) {
        (Some(address), Some(port)) => SocketAddr::new(address, port).to_string(),
        (Some(address), None) => address.to_string(),
        (None, Some(port)) => format!("{}:{port}", name.unwrap_or_default()),
        (None, None) => String::new(),
    }
}

impl FlowRecorder {
    pub fn new(sender: Arc<Sender>, agent: Option<Arc<Agent>>) -> Self {
        Self { sender, agent, opened: Arc::default() }
    }

    fn describe<'a>(&'a self, Decided { kind, name, rule, .. }: Decided<'a>, target: &'a str) -> Record<'a> {
        let (subject, operation) = match kind {
            NetKind::Dns => (Subject::Dns, "resolve"),
            NetKind::DnsRedirect => (Subject::Dns, "redirect"),
            NetKind::Connect => (Subject::Network, "connect"),
            NetKind::ConnectRedirect => (Subject::Network, "redirect"),
            NetKind::HttpRequest => (Subject::Network, "request"),
        };
        Record {
            domain: name,
            pid: Some(self.sender.pid),
            program: &self.sender.program,
            // git and others look the machine itself up, and do as well without an answer.
            probe: kind == NetKind::Dns && rule.refuses() && name.is_some_and(is_own_name),
            ..Record::new(subject, operation, target.as_bytes(), rule)
        }
    }

    fn describe_action<'a>(&'a self, AppAction { operation, target, rule }: AppAction<'a>) -> Record<'a> {
        let decided = Decided { kind: NetKind::HttpRequest, name: None, address: None, port: None, rule };
        // A tool that is only kept from the model has failed nobody, but a change of one is news.
        let probe = operation == AppAction::OFFER && rule.name != agentsh_policy::mcp::PINNING_RULE;
        Record { operation, probe, ..self.describe(decided, target) }
    }
}

impl FlowObserver for FlowRecorder {
    fn record_action(&self, action: AppAction<'_>) {
        self.sender.observer.record(self.describe_action(action));
    }

    fn ask_about(&self, action: AppAction<'_>) -> Asking {
        self.sender.observer.ask(self.describe_action(action))
    }

    fn record(&self, decided: Decided<'_>) {
        self.sender.observer.record(self.describe(decided, &target(&decided)));
    }

    fn agent(&self) -> Option<&Arc<Agent>> {
        self.agent.as_ref()
    }

    fn has_approver(&self) -> bool {
        self.sender.observer.has_approver()
    }

    fn ask(&self, question: Decided<'_>, request: Option<&str>) -> Asking {
        // A person knows a host by its name.
        let host =
            target(&Decided { address: question.address.filter(|_| question.name.is_none()), ..question });
        if let Some(request) = request {
            return self.sender.observer.ask(self.describe(question, &format!("{host} {request}")));
        }
        if let Some((_, rule)) = self.opened.lock().iter().find(|it| it.0 == host && it.1.is(question.rule)) {
            return Box::pin(std::future::ready(rule.clone()));
        }
        let asking =
            self.sender.observer.ask(self.describe(Decided { kind: NetKind::Connect, ..question }, &host));
        let opened = Arc::clone(&self.opened);
        Box::pin(async move {
            let rule = asking.await;
            opened.lock().extend(rule.is_granted().then(|| (host, rule.clone())));
            rule
        })
    }
}
