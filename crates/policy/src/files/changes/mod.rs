//! `changes`: rules that match only some changes to a file, and leave the others to later rules.
//!
//! [`FileRules::decide`] passes over them. Whoever makes a change asks for its [`Guard`]s as well, and
//! shows them the file's name, and its content before and after.

mod git_commands;
pub mod git_config;
mod husky;
mod keys;
mod startup;

use std::sync::Arc;

use self::keys::Keys;
pub(crate) use self::keys::WrittenKeys;
use super::{Actor, FileRules, Ops, Sight};
use crate::load::Context;
use crate::paths::{GIT_CONFIGS, PATH_FOLDERS};
use crate::rule::{Decision, Rule};
use crate::yaml::{Either, Word};
use crate::{ValueError, keywords};

/// Whatever can give a name another content.
pub(super) const CHANGING: Ops = Ops::MODIFY
    .union(Ops::TRUNCATE)
    .union(Ops::RENAME)
    .union(Ops::UNLINK)
    .union(Ops::CREATE.difference(Ops::MKDIR));

/// A larger file is not judged by its content, and so not changed.
pub const MAX_JUDGED_BYTES: usize = 32 << 20;

/// What a guard may ask about files other than the one that changes.
pub trait FileAccess {
    /// The start of a regular file.
    fn read(&self, path: &[u8], limit: usize) -> Option<Vec<u8>>;
    fn exists(&self, path: &[u8]) -> bool;
    fn is_program(&self, path: &[u8]) -> bool;
    fn link_target(&self, path: &[u8]) -> Option<Vec<u8>>;
}

/// The kinds of change that have a name.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum NamedChange {
    GitCommands,
    GitHooks,
    GitLinks,
    PythonImports,
    Shadowing,
    Programs,
}

keywords!(
    NamedChange,
    "kind of change",
    [
        ("git_commands", Self::GitCommands),
        ("git_hooks", Self::GitHooks),
        ("git_links", Self::GitLinks),
        ("python_imports", Self::PythonImports),
        ("shadowing", Self::Shadowing),
        ("programs", Self::Programs),
    ]
);

#[derive(Debug)]
pub(super) enum Changes {
    /// Any change of the content.
    Any,
    Keys(Keys),
    /// With the user's own configs.
    GitCommands(Vec<Vec<u8>>),
    GitHooks,
    GitLinks {
        workspace: Vec<u8>,
    },
    PythonImports,
    Shadowing {
        folders: Vec<Vec<u8>>,
        workspace: Vec<u8>,
    },
    Programs,
}

impl Changes {
    pub fn compile(
        written: &Either<Word<NamedChange>, WrittenKeys>,
        rule: &Rule,
        context: &Context<'_>,
    ) -> Result<Arc<Self>, ValueError> {
        if !matches!(rule.decision, Decision::Deny | Decision::Approve | Decision::Audit) {
            return Err("`changes` needs the decision `deny`, `approve` or `audit`".into());
        }
        let workspace = context.workspace.clone();
        Ok(Arc::new(match written {
            Either::Long(keys) => Self::Keys(Keys::compile(keys)?),
            Either::Short(Word(NamedChange::GitCommands)) => {
                Self::GitCommands(context.host.list(GIT_CONFIGS))
            }
            Either::Short(Word(NamedChange::GitHooks)) => Self::GitHooks,
            Either::Short(Word(NamedChange::GitLinks)) => Self::GitLinks { workspace },
            Either::Short(Word(NamedChange::PythonImports)) => Self::PythonImports,
            Either::Short(Word(NamedChange::Shadowing)) => {
                Self::Shadowing { folders: context.host.list(PATH_FOLDERS), workspace }
            }
            Either::Short(Word(NamedChange::Programs)) => Self::Programs,
        }))
    }
}

/// A rule with `changes`, as it applies to one file.
#[derive(Debug, Clone)]
pub struct Guard {
    pub rule: Rule,
    pub path: Vec<u8>,
    changes: Arc<Changes>,
}

impl Guard {
    /// Has `rule`, which refuses all writing, refuse only what makes a difference.
    pub fn against_any_change(rule: &Rule, path: &[u8]) -> Self {
        Self { rule: rule.clone(), path: path.to_vec(), changes: Arc::new(Changes::Any) }
    }

    pub fn reads_content(&self) -> bool {
        !matches!(*self.changes, Changes::Shadowing { .. } | Changes::Programs)
    }

    /// Whether the same content can mean something else once a folder above it has moved.
    pub fn depends_on_place(&self) -> bool {
        matches!(*self.changes, Changes::GitLinks { .. }) && self.path.ends_with(b"/commondir")
    }

    /// Whether removing the file can be a change that it matches.
    pub fn minds_removal(&self) -> bool {
        matches!(*self.changes, Changes::Keys(_) | Changes::Shadowing { .. } | Changes::Programs)
    }

    /// The rule, if it matches whatever the file is to hold.
    pub fn by_name(&self, around: &dyn FileAccess) -> Option<Rule> {
        let found = match &*self.changes {
            Changes::GitHooks => startup::is_closed_hook(&self.path, around).then(String::new),
            Changes::Shadowing { folders, workspace } => {
                startup::shadowed(&self.path, folders, workspace, around)
            }
            Changes::Programs => startup::is_program(&self.path, around).then(String::new),
            _ => None,
        };
        found.map(|finding| self.saying(&finding))
    }

    /// The rule, if it matches this change. A file that is not there counts as empty.
    pub fn by_content(&self, old: &[u8], new: &[u8], around: &dyn FileAccess) -> Option<Rule> {
        let found = match &*self.changes {
            _ if old == new => None,
            Changes::Any => Some(String::new()),
            Changes::Keys(keys) => keys.first_change(old, new),
            Changes::GitCommands(users) => git_commands::first_new(&self.path, (old, new), users, around),
            Changes::GitHooks => (!startup::is_harmless_hook(&self.path, new)).then(String::new),
            Changes::GitLinks { workspace } => startup::foreign_git_link(&self.path, new, workspace),
            Changes::PythonImports => startup::new_import(old, new),
            Changes::Shadowing { .. } | Changes::Programs => None,
        };
        found.map(|finding| self.saying(&finding))
    }

    /// The rule, with what was found ahead of its message.
    pub fn saying(&self, finding: &str) -> Rule {
        Rule { message: format!("{finding} {}", self.rule.message).trim().to_owned(), ..self.rule.clone() }
    }
}

/// A session's own text, fit to be quoted in a message.
fn quoted(text: &[u8]) -> String {
    let text: String = String::from_utf8_lossy(text).chars().take(120).collect();
    format!("`{}`", text.replace(char::is_control, "?"))
}

/// A process whose changes nobody looks into. To it, a rule with `changes` matches them all.
pub struct Unjudged<'a>(pub &'a dyn Actor);

impl Actor for Unjudged<'_> {
    fn program(&self) -> Option<&[u8]> {
        self.0.program()
    }

    fn grant(&self) -> Option<&str> {
        self.0.grant()
    }

    fn is_favoured(&self) -> bool {
        self.0.is_favoured()
    }

    fn is_unjudged(&self) -> bool {
        true
    }
}

impl FileRules {
    /// Whether a rule with `changes` names this path.
    pub fn is_guarded(&self, path: &[u8]) -> bool {
        self.index.matches(path).any(
            |&found| matches!(found, super::PatternRef::Rule(index) if self.rules[index].changes.is_some()),
        )
    }

    /// The rules with `changes` that stand ahead of the one that decides `op` on `path`.
    pub fn guards(&self, path: &[u8], op: Ops, actor: &dyn Actor, sight: Sight<'_>) -> Vec<Guard> {
        let matches = self.matches(path);
        let mut guards = Vec::new();
        for found in matches.iter().filter_map(|&found| self.named_by(found, &matches)) {
            if let Some(changes) = found.changes.as_ref()
                && found.binds(&Unjudged(actor))
                && self.concerns(found, path, sight)
            {
                let (rule, changes) = (found.rule.clone(), Arc::clone(changes));
                guards.push(Guard { rule, path: path.to_vec(), changes });
            }
        }
        if !guards.is_empty() {
            let deciding = self.decide_on(path, op, actor, sight).rank;
            guards.retain(|guard| guard.rule.rank < deciding);
        }
        guards
    }
}
