//! Unix-socket rules.

use crate::glob::Wildcard;
use crate::load::Compiler;
use crate::rule::{Decision, Rule};
use crate::tree::PathTree;
use crate::{LoadError, ValueError, document, keywords, paths};

bitflags::bitflags! {
    #[derive(Debug, Clone, Copy, PartialEq, Eq)]
    pub struct SocketOps: u8 {
        const CONNECT = 1;
        const BIND = 2;
        const LISTEN = 4;
        const SENDTO = 8;
    }
}

const WORDS: [(&str, SocketOps); 5] = [
    ("connect", SocketOps::CONNECT),
    ("bind", SocketOps::BIND),
    ("listen", SocketOps::LISTEN),
    ("sendto", SocketOps::SENDTO),
    ("*", SocketOps::all()),
];

impl SocketOps {
    pub fn name(self) -> &'static str {
        WORDS.iter().find(|&&(_, ops)| ops == self).map_or("connect", |&(word, _)| word)
    }
}

keywords!(SocketOps, "socket operation", WORDS);

#[derive(Debug, Clone, Copy)]
pub enum SocketName<'a> {
    /// A resolved path.
    Path(&'a [u8]),
    /// An abstract name, without its leading NUL.
    Abstract(&'a [u8]),
}

#[derive(Debug)]
struct SocketRule {
    rule: Rule,
    ops: SocketOps,
    paths: PathTree<()>,
    names: Vec<Wildcard>,
}

#[derive(Debug)]
pub struct SocketRules {
    rules: Vec<SocketRule>,
    within: Rule,
    beyond: Rule,
}

impl SocketRules {
    /// `in_session` says that the session itself bound, or is binding, the socket.
    pub fn decide(&self, name: SocketName<'_>, op: SocketOps, in_session: bool) -> &Rule {
        self.matching(name, op).next().unwrap_or(if in_session { &self.within } else { &self.beyond })
    }

    /// Every rule that covers `op` on this socket, in order.
    pub fn matching(&self, name: SocketName<'_>, op: SocketOps) -> impl Iterator<Item = &Rule> {
        // A datagram reaches a socket as well after `connect` as by `sendto`.
        let reaching = SocketOps::CONNECT | SocketOps::SENDTO;
        let matches = move |rule: &&SocketRule| {
            let selected = if rule.rule.refuses() && op == SocketOps::SENDTO { reaching } else { op };
            rule.ops.intersects(selected)
                && match name {
                    SocketName::Path(path) => rule.paths.contains(path),
                    SocketName::Abstract(name) => rule.names.iter().any(|wildcard| wildcard.matches(name)),
                }
        };
        self.rules.iter().filter(matches).map(|found| &found.rule)
    }

    pub fn each(&self) -> impl Iterator<Item = &Rule> {
        self.rules.iter().map(|it| &it.rule)
    }

    pub fn mentions(&self, op: SocketOps) -> bool {
        self.rules.iter().any(|rule| rule.ops.intersects(op))
    }

    pub(crate) fn compile(compiler: &mut Compiler<'_>) -> Result<Self, LoadError> {
        Ok(Self {
            rules: compiler.section(
                ("unix_socket_rules", &[]),
                |document| &document.unix_socket_rules,
                compile_rule,
            )?,
            within: Rule::fallback("unix", Decision::Allow, compiler.file),
            beyond: Rule::fallback("unix", Decision::Deny, compiler.file),
        })
    }
}

fn compile_rule(
    compiler: &mut Compiler<'_>,
    written: &document::SocketRule,
    rule: Rule,
) -> Result<SocketRule, ValueError> {
    let ops = compiler.selector(&rule, "operations", &written.operations);
    let (mut patterns, mut names) = (Vec::new(), Vec::new());
    for text in written.paths.values() {
        match text.strip_prefix('@') {
            Some(name) => names.extend(Wildcard::parse_all(name)?),
            None => patterns.extend(paths::compile(text, rule.refuses(), compiler.context)?),
        }
        if text == "**" {
            names.extend(Wildcard::parse_all("*")?);
        }
    }
    let ops = ops.map_or(SocketOps::all(), |listed| listed.into_iter().collect());
    Ok(SocketRule { rule, ops, paths: patterns.into_iter().collect(), names })
}
