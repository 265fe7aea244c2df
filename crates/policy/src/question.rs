//! One operation to ask about, and what the layers that enforce a policy answer.

use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;

use crate::files::Ops;
use crate::git::RefChange;
use crate::mcp::ToolName;
use crate::network::{Authority, Host, Request};
use crate::{Decision, LoadError, Policy, Rule, ValueError};

/// Addresses that are kept for documentation, and count as public. One stands for a name's address.
pub const STAND_INS: [Ipv4Addr; 3] =
    [Ipv4Addr::new(203, 0, 113, 77), Ipv4Addr::new(198, 51, 100, 77), Ipv4Addr::new(192, 0, 2, 77)];

#[derive(Debug, Clone)]
pub enum Question {
    File {
        op: Ops,
        path: Vec<u8>,
        /// Reading a folder is listing it, writing a missing file is making it, and so on.
        as_found: bool,
        program: Option<Vec<u8>>,
    },
    Exec {
        /// A name to find in `PATH`, or a path.
        program: Vec<u8>,
        argv: Vec<Vec<u8>>,
        depth: u32,
    },
    Connect {
        host: Host,
        port: u16,
        /// What the name resolves to, if not to some public address.
        address: Option<IpAddr>,
        /// A method and a path.
        request: Option<(String, String)>,
    },
    Push(RefChange),
    Call(ToolName),
}

/// Which part of agentsh takes a decision.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Enforcer {
    Files,
    Commands,
    Sockets,
    Resolver,
    Proxy,
    ModelGateway,
}

#[derive(Debug, Clone)]
pub struct Ruling {
    pub operation: &'static str,
    /// As it was judged: with symlinks followed, and wrappers taken off.
    pub target: String,
    pub rule: Rule,
    pub layer: Enforcer,
}

#[derive(Debug, Clone)]
pub struct Answer {
    pub verdict: Ruling,
    /// What happened on the way, and what was assumed.
    pub notes: Vec<String>,
    /// For a command: each program that it involves, as it was named and where that leads.
    pub programs: Vec<(Vec<u8>, Vec<u8>)>,
    /// The command or the host that a redirect puts in its place.
    pub redirect: Option<String>,
}

impl Answer {
    pub fn new(verdict: Ruling, notes: Vec<String>) -> Self {
        Self { verdict, notes, programs: Vec::new(), redirect: None }
    }
}

/// Why a question has no answer.
#[derive(Debug, thiserror::Error)]
pub enum OracleError {
    #[error("cannot tell where {path:?} leads: {cause}")]
    Path { path: String, cause: std::io::Error },
    #[error("{program:?} cannot start: {cause}")]
    Program { program: String, cause: std::io::Error },
    #[error("the command leads through more than {0} wrappers and redirects")]
    TooManyLaunches(usize),
    #[error("the proxy gave no verdict")]
    NoVerdict,
    #[error(transparent)]
    Registries(#[from] LoadError),
    #[error(transparent)]
    Setup(#[from] std::io::Error),
}

/// Puts a question to the code that enforces a policy.
pub type Oracle<'a> = &'a dyn Fn(&Arc<Policy>, &Question) -> Result<Answer, OracleError>;

impl Ruling {
    /// `allow` is met by any decision that lets the operation go ahead as it was asked.
    pub fn meets(&self, expected: Decision) -> bool {
        self.rule.decision == expected || (expected == Decision::Allow && self.rule.permits())
    }
}

/// The one operation that a word stands for in a question, where in a rule it may stand for several.
pub fn file_op(word: &str) -> Option<Ops> {
    Ops::all().iter().find(|op| op.name().eq_ignore_ascii_case(word))
}

impl Question {
    pub fn exec(argv: Vec<Vec<u8>>, depth: u32) -> Result<Self, ValueError> {
        let program = argv.first().filter(|name| !name.is_empty()).ok_or("no command was given")?.clone();
        Ok(Self::Exec { program, argv, depth })
    }

    /// `target` is `HOST:PORT`.
    pub fn connect(target: &str, address: Option<IpAddr>) -> Result<Self, ValueError> {
        match target.parse()? {
            Authority { host, port: Some(port) } => Ok(Self::Connect { host, port, address, request: None }),
            Authority { port: None, .. } => {
                Err(ValueError::unusable("", target, "needs a port, as in example.com:443"))
            }
        }
    }

    pub fn request(method: &str, url: &str, address: Option<IpAddr>) -> Result<Self, ValueError> {
        let (scheme, rest) = url.split_once("://").unwrap_or_default();
        let usual_port = match scheme.to_ascii_lowercase().as_str() {
            "http" => 80,
            "https" => 443,
            _ => return Err(ValueError::malformed(url, "an http or https URL")),
        };
        if method.is_empty() || !method.bytes().all(|byte| byte.is_ascii_alphabetic() || byte == b'-') {
            return Err(ValueError::malformed(method, "an HTTP method such as GET"));
        }
        let rest = rest.split(['?', '#']).next().unwrap_or_default();
        let (authority, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
        let Authority { host, port } = authority.parse()?;
        let request = Some((method.to_ascii_uppercase(), Request::normalize(path)));
        Ok(Self::Connect { host, port: port.unwrap_or(usual_port), address, request })
    }
}
