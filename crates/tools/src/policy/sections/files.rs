//! `file_rules` and `unix_socket_rules`.

use agentsh_base::text::lossy;
use agentsh_policy::files::{Actor, Ops};
use agentsh_policy::sockets::{SocketName, SocketOps};
use agentsh_policy::{Context, Policy, Rule, paths};

use super::{Section, distinct};
use crate::policy::Opened;
use crate::policy::examples::{self, NameShape, Path, overlaps};
use crate::policy::outline::YamlNode;
use crate::policy::text::abbreviate;

pub fn patterns(text: &str, rule: &YamlNode, context: &Context<'_>) -> Vec<Path> {
    let refuses = rule
        .word("decision")
        .and_then(|word| word.parse().ok())
        .is_some_and(agentsh_policy::Decision::refuses);
    paths::compile(text, refuses, context).unwrap_or_default().iter().map(examples::path).collect()
}

pub fn shared_paths(one: &Path, other: &Path) -> Vec<Vec<u8>> {
    overlaps(one, other).iter().flat_map(|both| examples::of_path(both)).collect()
}

pub struct FileSection<'a> {
    context: &'a Context<'a>,
    /// What the translation of an SDK's policy adds to `except`.
    added_holes: Vec<String>,
}

/// An operation, and the program that makes it and its grant, if a rule singles one out. The flag says
/// that it is a change which rules with `changes` match.
#[derive(PartialEq)]
pub struct SampleOp(pub Ops, pub Option<Vec<u8>>, pub Option<String>, pub bool);

impl Actor for SampleOp {
    fn program(&self) -> Option<&[u8]> {
        Some(self.1.as_deref().unwrap_or(b"/any/program"))
    }

    fn grant(&self) -> Option<&str> {
        self.2.as_deref()
    }

    fn is_unjudged(&self) -> bool {
        self.3
    }
}

impl<'a> FileSection<'a> {
    pub fn new(context: &'a Context<'a>, policies: &[&Opened<'_>]) -> Self {
        let notes = policies.iter().flat_map(|opened| &opened.files).filter(|file| file.built_in);
        let listed =
            notes.filter_map(|file| file.root.get("metadata")).flat_map(|it| it.words("installed_packages"));
        Self { context, added_holes: listed.map(|(_, text)| text.to_owned()).collect() }
    }

    pub fn touch(op: Ops) -> SampleOp {
        SampleOp(op, None, None, false)
    }
}

impl Section for FileSection<'_> {
    type Shape = Path;
    type Subject = Vec<u8>;
    type Manner = SampleOp;

    fn title(&self) -> &'static str {
        "file_rules"
    }

    fn entries<'n>(&self, rule: &'n YamlNode) -> Vec<(&'n YamlNode, Vec<Path>)> {
        rule.words("paths").map(|(node, text)| (node, patterns(text, rule, self.context))).collect()
    }

    fn holes(&self, rule: &YamlNode) -> Vec<Path> {
        let added =
            self.added_holes.iter().map(String::as_str).filter(|_| rule.word("decision") == Some("deny"));
        let written = rule.words("except").map(|(_, text)| text);
        written.chain(added).flat_map(|text| patterns(text, rule, self.context)).collect()
    }

    fn manners(&self, rule: &YamlNode) -> Vec<SampleOp> {
        let listed: Ops = rule.words("operations").filter_map(|(_, word)| word.parse::<Ops>().ok()).collect();
        let ops =
            distinct([Ops::OPEN, Ops::MODIFY, Ops::MKFILE, Ops::UNLINK].into_iter().chain(Ops::all().iter()));
        let named = rule.words("programs").flat_map(|(_, text)| patterns(text, rule, self.context));
        let programs =
            distinct(named.flat_map(|pattern| examples::of_path(&pattern)).map(Some).chain([None]));
        let wanted = ops.into_iter().filter(|&op| listed.is_empty() || listed.contains(op));
        let grant = &rule.words("granted_to").next().map(|(_, name)| name.to_ascii_lowercase());
        let kinds: &[bool] = match (rule.get("changes"), rule.get("decision")) {
            (Some(_), _) => &[true],
            (None, Some(_)) => &[false],
            // It stands for all rules.
            (None, None) => &[false, true],
        };
        let touches =
            |(op, kind)| programs.iter().map(move |it| SampleOp(op, it.clone(), grant.clone(), kind));
        let pairs = kinds.iter().flat_map(|&kind| wanted.clone().map(move |op| (op, kind)));
        pairs.filter(|&(op, kind)| !kind || op == Ops::MODIFY).flat_map(touches).collect()
    }

    fn instances(&self, shape: &Path) -> Vec<Vec<u8>> {
        examples::of_path(shape)
    }

    fn shared(&self, one: &Path, other: &Path) -> Vec<Vec<u8>> {
        shared_paths(one, other)
    }

    fn matching<'p>(&self, policy: &'p Policy, path: &Vec<u8>, touch: &SampleOp) -> Vec<&'p Rule> {
        policy.files.matching(path, touch.0, touch)
    }

    fn decide<'p>(&self, policy: &'p Policy, path: &Vec<u8>, touch: &SampleOp) -> Option<&'p Rule> {
        Some(policy.files.decide(path, touch.0, touch))
    }

    fn show(&self, path: &Vec<u8>, SampleOp(op, program, _, is_some): &SampleOp) -> String {
        let by = program.as_ref().map(|program| format!(" (by {})", lossy(program))).unwrap_or_default();
        let some = if *is_some { " (some changes)" } else { "" };
        format!("{} {}{by}{some}", op.name(), abbreviate(path, self.context))
    }
}

pub struct Sockets<'a>(pub &'a Context<'a>);

pub enum Address {
    Path(Path),
    Abstract(NameShape),
}

/// An abstract name has an `@` before it.
fn socket_name(name: &[u8]) -> SocketName<'_> {
    name.strip_prefix(b"@").map_or(SocketName::Path(name), SocketName::Abstract)
}

impl Section for Sockets<'_> {
    type Shape = Address;
    type Subject = Vec<u8>;
    type Manner = SocketOps;

    fn title(&self) -> &'static str {
        "unix_socket_rules"
    }

    fn entries<'n>(&self, rule: &'n YamlNode) -> Vec<(&'n YamlNode, Vec<Address>)> {
        let shapes = |text: &str| {
            let names = text
                .strip_prefix('@')
                .or((text == "**").then_some("*"))
                .into_iter()
                .flat_map(examples::names);
            patterns(text, rule, self.0)
                .into_iter()
                .map(Address::Path)
                .chain(names.map(Address::Abstract))
                .collect()
        };
        rule.words("paths").map(|(node, text)| (node, shapes(text))).collect()
    }

    fn manners(&self, _: &YamlNode) -> Vec<SocketOps> {
        SocketOps::all().iter().collect()
    }

    fn instances(&self, shape: &Address) -> Vec<Vec<u8>> {
        match shape {
            Address::Path(path) => examples::of_path(path),
            Address::Abstract(name) => {
                examples::of_name(name).iter().map(|name| [b"@", &name[..]].concat()).collect()
            }
        }
    }

    fn shared(&self, one: &Address, other: &Address) -> Vec<Vec<u8>> {
        match (one, other) {
            (Address::Path(one), Address::Path(other)) => shared_paths(one, other),
            (Address::Abstract(one), Address::Abstract(other)) => overlaps(one, other)
                .into_iter()
                .flat_map(|both| self.instances(&Address::Abstract(both)))
                .collect(),
            _ => Vec::new(),
        }
    }

    fn matching<'p>(&self, policy: &'p Policy, name: &Vec<u8>, op: &SocketOps) -> Vec<&'p Rule> {
        policy.sockets.matching(socket_name(name), *op).collect()
    }

    fn decide<'p>(&self, policy: &'p Policy, name: &Vec<u8>, op: &SocketOps) -> Option<&'p Rule> {
        let is_own = op.intersects(SocketOps::BIND | SocketOps::LISTEN);
        Some(policy.sockets.decide(socket_name(name), *op, is_own))
    }

    fn show(&self, name: &Vec<u8>, op: &SocketOps) -> String {
        format!("{} {}", op.name(), abbreviate(name, self.0))
    }
}
