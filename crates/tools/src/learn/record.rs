//! The distinct things that one session did. It grows with their number, and not with the events'.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};

use agentsh_audit::{Event, EventKind};
use agentsh_base::text::printable;
use agentsh_policy::files::Ops;
use agentsh_policy::network::destination;

use crate::report::target;

pub const MAX_ENTRIES: usize = 1_000_000;
/// A program with more ways to be called than this is not told apart by them.
const MAX_CALLS: usize = 64;

#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Use {
    pub ops: Ops,
    /// The session gave it this name.
    pub made: bool,
    /// The last that happened was that it lost this name.
    pub gone: bool,
    pub is_folder: bool,
    /// A program asked whether it could make files in it.
    pub asked: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Contact {
    pub name: Option<String>,
    pub address: Option<IpAddr>,
    pub port: u16,
    /// A datagram socket was only pointed at it, as resolvers do to rank addresses.
    pub is_probe: bool,
}

#[derive(Debug, Default)]
pub struct Activity {
    pub(crate) session: String,
    pub workspace: String,
    pub(crate) home: String,
    /// Every use of a file was recorded, as only `policy learn` has it.
    pub is_complete: bool,
    pub(crate) first_command: String,
    pub(crate) commands: usize,
    pub(crate) files: BTreeMap<String, Use>,
    /// For each program file, the names it was called by, each with a first argument.
    pub(crate) programs: BTreeMap<String, BTreeSet<(String, Option<String>)>>,
    pub(crate) peers: BTreeSet<Contact>,
    pub(crate) lookups: BTreeSet<String>,
    pub(crate) sockets: BTreeSet<String>,
    /// One line for each.
    pub refused: BTreeSet<String>,
    pub(crate) overflowed: bool,
}

impl Activity {
    pub fn has_programs(&self) -> bool {
        !self.programs.is_empty()
    }

    pub fn add(&mut self, event: &Event) {
        let sizes = [self.files.len(), self.programs.len(), self.peers.len(), self.lookups.len()];
        self.overflowed |=
            sizes.iter().sum::<usize>() + self.sockets.len() + self.refused.len() > MAX_ENTRIES;
        let rule = event.policy.as_ref().map_or("", |verdict| &verdict.rule);
        match event.kind {
            _ if self.overflowed => {}
            _ if event.is_refusal() && event.is_probe() => {}
            _ if event.is_refusal() => {
                self.refused.insert(format!(
                    "{} {} (rule={})",
                    printable(&event.operation),
                    target(event),
                    printable(rule)
                ));
            }
            EventKind::SessionCreated => {
                self.session.clone_from(&event.session_id);
                (self.workspace, self.home) =
                    (event.field("workspace").to_owned(), event.field("home").to_owned());
                self.is_complete = event.field("rehearsal") == "learn";
            }
            EventKind::CommandStarted => {
                if self.commands == 0 {
                    self.first_command = target(event);
                }
                self.commands += 1;
            }
            EventKind::Execve => self.add_program(event),
            EventKind::NetConnect | EventKind::NetHttpRequest => self.add_peer(event),
            EventKind::DnsQuery if rule != "allow-known-address" => {
                self.lookups.insert(event.domain.clone());
            }
            EventKind::UnixSocketOp if matches!(event.operation.as_str(), "connect" | "sendto") => {
                self.sockets.insert(event.path.clone());
            }
            // Of an ordinary session's files, only what its policy did not allow is news.
            _ if is_about_a_file(&event.kind.to_string()) && (self.is_complete || event.is_waived()) => {
                self.add_file(event)
            }
            _ => {}
        }
    }

    fn add_program(&mut self, event: &Event) {
        let calls = self.programs.entry(event.path.clone()).or_default();
        let name = event.argv.first().cloned().unwrap_or_default();
        let (name, first) = match calls.len() {
            ..MAX_CALLS => (name, event.argv.get(1).cloned()),
            // The program's own file name, with any arguments, covers every further call.
            _ if calls.iter().any(|(known, _)| *known == name) => (name, None),
            _ => (String::new(), None),
        };
        calls.insert((name, first));
    }

    fn add_peer(&mut self, event: &Event) {
        let address = event.remote.parse::<SocketAddr>().ok().map(|peer| destination(peer.ip()));
        let name = Some(event.domain.clone()).filter(|name| !name.is_empty());
        let port = event.remote.rsplit_once(':').and_then(|(_, port)| port.parse().ok());
        if let Some(port) = port.filter(|_| name.is_some() || address.is_some()) {
            self.peers.insert(Contact { name, address, port, is_probe: event.is_probe() });
        }
    }

    fn used(&mut self, path: &str) -> &mut Use {
        self.files.entry(path.to_owned()).or_default()
    }

    fn add_file(&mut self, event: &Event) {
        let op = Ops::all().iter().find(|op| op.name() == event.operation);
        let Some(op) = op.filter(|_| event.path.starts_with('/')) else { return };
        if let Some((from, to)) = event.paths() {
            // A link would let the file be written under its new name, so that is what it needs.
            let source = self.used(from);
            source.ops |= if op == Ops::LINK { Ops::MODIFY } else { op };
            source.gone = op == Ops::RENAME;
            let (is_folder, symlink) = (source.is_folder, source.ops & Ops::SYMLINK);
            let new = self.used(to);
            *new = Use { ops: new.ops | op | symlink, made: true, gone: false, is_folder, ..*new };
            return;
        }
        let is_own = [&self.workspace, &self.home].iter().any(|folder| event.path.starts_with(*folder));
        match op {
            Ops::MKFILE if event.is_probe() => self.used(&event.path).asked = true,
            // To have asked is no reason to be let write to the system.
            Ops::MODIFY if event.is_probe() && !is_own => {}
            _ => {
                let used = self.used(&event.path);
                used.ops |= op;
                used.made |= Ops::CREATE.contains(op);
                used.gone = Ops::DELETE.contains(op) || (used.gone && !Ops::CREATE.contains(op));
                used.is_folder |= matches!(op, Ops::LIST | Ops::MKDIR | Ops::RMDIR);
            }
        }
    }
}

fn is_about_a_file(kind: &str) -> bool {
    ["file_", "dir_", "symlink_"].iter().any(|start| kind.starts_with(start))
}
