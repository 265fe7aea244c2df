//! A refusal from the audit log, as an operation that can be put to a policy again.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use agentsh_audit::{Event, EventKind};
use agentsh_policy::files::{Kind, Move, Ops};
use agentsh_policy::git::RefChange;
use agentsh_policy::network::{Host, NoRegistries};
use agentsh_policy::signals::{Recipient, signal_name};
use agentsh_policy::sockets::{SocketName, SocketOps};
use agentsh_policy::{Policy, Rule};

use crate::policy::sections::SampleOp;
use agentsh_policy::question::{Oracle, Question, file_op};

pub enum Refused {
    File { op: Ops, path: String, program: String },
    Move { op: Ops, from: String, to: String, program: String },
    Exec { path: String, argv: Vec<String>, depth: u32 },
    Lookup(String),
    Connect { name: Option<String>, address: Option<IpAddr>, port: u16 },
    Push(RefChange),
    Socket(SocketOps, String),
    Signal(i32, Recipient),
}

impl Refused {
    /// `None` if it is of a kind that no plain rule allows.
    pub fn of(event: &Event) -> Option<Self> {
        let (path, program) = (event.path.clone(), event.filename.clone());
        Some(match event.kind {
            EventKind::Execve => {
                Self::Exec { path, argv: event.argv.clone(), depth: event.depth.unwrap_or(0) }
            }
            EventKind::DnsQuery => Self::Lookup(event.domain.clone()),
            EventKind::NetConnect | EventKind::NetHttpRequest => Self::Connect {
                name: Some(event.domain.clone()).filter(|name| !name.is_empty()),
                address: event.remote.parse::<SocketAddr>().ok().map(|peer| peer.ip()),
                port: event.remote.rsplit_once(':')?.1.parse().ok()?,
            },
            EventKind::GitPush => Self::Push(event.field("target").parse().ok()?),
            EventKind::UnixSocketOp => Self::Socket(event.operation.parse().ok()?, path),
            EventKind::SignalBlocked => {
                let (signal, rest) = event.fields.get("target")?.as_str()?.split_once(" to ")?;
                let (pid, name) = rest.strip_suffix(')')?.split_once(" (")?;
                let target = Recipient {
                    pid: pid.parse().ok()?,
                    name: name.into(),
                    same_user: true,
                    ..Recipient::default()
                };
                Self::Signal((1..=64).find(|&number| signal_name(number) == signal)?, target)
            }
            _ => match (file_op(&event.operation).filter(|_| path.starts_with('/'))?, event.paths()) {
                (op @ (Ops::RENAME | Ops::LINK), Some((from, to))) => {
                    Self::Move { op, from: from.to_owned(), to: to.to_owned(), program }
                }
                (op, _) => Self::File { op, path, program },
            },
        })
    }

    /// For a command, the question that names the program as its caller did, if that still leads to it.
    pub fn question(&self, policy: &Arc<Policy>, oracle: Oracle<'_>) -> Option<Question> {
        match self {
            Self::File { op, path, program } => Some(Question::File {
                op: *op,
                path: path.clone().into(),
                as_found: false,
                program: Some(program.clone().into()),
            }),
            Self::Exec { path, argv, depth } => {
                let words: Vec<Vec<u8>> = argv.iter().map(|word| word.clone().into()).collect();
                let leads_there = |question: &Question| {
                    oracle(policy, question)
                        .is_ok_and(|it| it.programs.first().is_some_and(|it| it.1 == path.as_bytes()))
                };
                let as_typed = Question::exec(words.clone(), *depth).ok().filter(leads_there);
                let argv = if words.is_empty() { vec![Vec::new()] } else { words };
                as_typed.or(Some(Question::Exec { program: path.clone().into(), argv, depth: *depth }))
            }
            Self::Connect { name, address, port } => {
                let host = name.clone().map(Host::Name).or(address.map(Host::Address))?;
                Some(Question::Connect { host, port: *port, address: *address, request: None })
            }
            _ => None,
        }
    }

    /// What `policy` would say now.
    pub fn verdict(&self, policy: &Arc<Policy>, oracle: Oracle<'_>) -> Option<Rule> {
        let rule = match self {
            Self::File { op: Ops::SYMLINK, path, program } => policy
                .files
                .symlink(path.as_bytes(), &SampleOp(Ops::SYMLINK, Some(program.clone().into()), None, false)),
            Self::Move { op, from, to, program } => {
                let object = Move { from: from.as_bytes(), to: to.as_bytes(), kind: Kind::File };
                let actor = SampleOp(*op, Some(program.clone().into()), None, false);
                match *op {
                    Ops::LINK => policy.files.link(object, &actor),
                    // The log does not say whether it would have replaced a file.
                    _ => policy
                        .files
                        .rename(object, false, &actor)
                        .and(policy.files.rename(object, true, &actor)),
                }
            }
            Self::Push(change) => policy.git.decide(change),
            Self::Lookup(name) => policy.network.judge_lookup(name, &NoRegistries).rule,
            Self::Socket(op, name) => {
                let path = SocketName::Path(name.as_bytes());
                let name = name.strip_prefix('@').map_or(path, |name| SocketName::Abstract(name.as_bytes()));
                policy.sockets.decide(name, *op, op.intersects(SocketOps::BIND | SocketOps::LISTEN))
            }
            Self::Signal(signal, target) => &policy.signals.decide(*signal, target).rule,
            _ => return Some(oracle(policy, &self.question(policy, oracle)?).ok()?.verdict.rule),
        };
        Some(rule.clone())
    }
}
