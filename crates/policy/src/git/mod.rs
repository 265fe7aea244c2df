//! `git_rules`: which refs of which repositories a push may change, and how.

mod selectors;

use std::str::FromStr;

use self::selectors::{RefPattern, RepoPattern};
pub use self::selectors::{Repo, is_ref_name, split_repo_pattern};
use crate::document::{Header, Written, rule};
use crate::load::Compiler;
use crate::network::Host;
use crate::rule::{Decision, Notice, Rule};
use crate::yaml::{Flag, Ignored, Restriction, Span, Spanned, Word, Words};
use crate::{LoadError, ValueError, keywords};

/// The name of the rule that refuses a protocol in which pushes cannot be read.
pub const TRANSPORT_RULE: &str = "git-needs-https";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RefOp {
    Create,
    /// A fast-forward.
    Update,
    Force,
    Delete,
}

impl RefOp {
    pub const ALL: [Self; 4] = [Self::Create, Self::Update, Self::Force, Self::Delete];

    pub fn name(self) -> &'static str {
        ["create", "update", "force", "delete"][self as usize]
    }
}

keywords!(RefOp, "operation", Self::ALL.map(|it| (it.name(), it)));

/// What a push does to one ref. It is written as `REPO REF OPERATION`, in tests and in the log.
#[derive(Debug, Clone, derive_more::Display)]
#[display("{repo} {name} {}", operation.name())]
pub struct RefChange {
    pub repo: Repo,
    pub name: String,
    pub operation: RefOp,
}

impl FromStr for RefChange {
    type Err = ValueError;

    fn from_str(text: &str) -> Result<Self, ValueError> {
        let (repo, name, operation) = match text.split_ascii_whitespace().collect::<Vec<_>>()[..] {
            [repo, name] => (repo, name, RefOp::Update),
            [repo, name, operation] => (repo, name, operation.parse()?),
            _ => return Err("a push is a repository, a ref, and create, update, force or delete".into()),
        };
        if !is_ref_name(name.as_bytes()) {
            return Err(ValueError::malformed(name, "the full name of a ref, such as refs/heads/main"));
        }
        Ok(Self { repo: repo.parse()?, name: name.to_owned(), operation })
    }
}

rule!(WrittenRule {
    repos: Restriction<Words<RepoPattern>>,
    refs: Restriction<Words<RefPattern>>,
    operations: Restriction<Words<RefOp>>,
});

#[derive(Debug)]
struct GitRule {
    rule: Rule,
    repos: Option<Vec<RepoPattern>>,
    refs: Option<Vec<RefPattern>>,
    operations: Option<Vec<RefOp>>,
}

impl GitRule {
    fn covers(&self, host: &Host) -> bool {
        self.repos.as_ref().is_none_or(|repos| repos.iter().any(|it| it.covers(host)))
    }

    fn matches(&self, RefChange { repo, name, operation }: &RefChange) -> bool {
        let refuses = self.rule.objects();
        self.operations.as_ref().is_none_or(|listed| listed.contains(operation))
            && self.refs.as_ref().is_none_or(|refs| refs.iter().any(|it| it.matches(name, refuses)))
            && self.repos.as_ref().is_none_or(|repos| repos.iter().any(|it| it.matches(repo, refuses)))
    }
}

#[derive(Debug)]
pub struct GitRules {
    rules: Vec<GitRule>,
    default: Rule,
}

impl GitRules {
    pub fn is_empty(&self) -> bool {
        self.rules.is_empty()
    }

    /// Whether some rule is about a repository on `host`, so that what goes there has to be read.
    pub fn covers(&self, host: &Host) -> bool {
        self.rules.iter().any(|rule| rule.covers(host))
    }

    /// The hosts that the rules name without a wildcard.
    pub fn named_hosts(&self) -> Vec<Host> {
        let mut hosts = Vec::new();
        for host in self.rules.iter().flat_map(|it| it.repos.iter().flatten()).flat_map(RepoPattern::hosts) {
            if !hosts.contains(&host) {
                hosts.push(host);
            }
        }
        hosts
    }

    /// Every rule that covers `change`, in order.
    pub fn matching(&self, change: &RefChange) -> Vec<&Rule> {
        self.rules.iter().filter(|it| it.matches(change)).map(|it| &it.rule).collect()
    }

    pub fn decide(&self, change: &RefChange) -> &Rule {
        self.rules.iter().find(|it| it.matches(change)).map_or(&self.default, |it| &it.rule)
    }

    /// The verdict on SSH, or on another way to push to `host` that the proxy cannot read.
    pub fn other_transport(&self, host: &Host) -> Rule {
        let message = format!(
            "Pushes to this host are judged by git_rules, so git has to reach it over HTTPS: git remote set-url origin https://{host}/OWNER/REPO.git"
        );
        self.unreadable(host, TRANSPORT_RULE, &message)
    }

    /// Refuses what cannot be judged, unless a rehearsal has waived every refusal for `host`.
    pub fn unreadable(&self, host: &Host, name: &str, message: &str) -> Rule {
        let covering = || self.rules.iter().filter(|it| it.covers(host)).map(|it| &it.rule);
        let mut rule = Rule::built_in(name, Decision::Deny, message);
        if covering().any(|it| it.waived.is_some()) && !covering().any(Rule::refuses) {
            (rule.waived, rule.decision) = (Some(Decision::Deny), Decision::Audit);
        }
        rule
    }

    pub fn each(&self) -> impl Iterator<Item = &Rule> {
        self.rules.iter().map(|it| &it.rule)
    }

    pub(crate) fn rules_mut(&mut self) -> impl Iterator<Item = &mut Rule> {
        self.rules.iter_mut().map(|it| &mut it.rule)
    }

    pub(crate) fn compile(compiler: &mut Compiler<'_>) -> Result<Self, LoadError> {
        let compile = |compiler: &mut Compiler<'_>, written: &WrittenRule, rule: Rule| {
            Ok(GitRule {
                repos: compiler.selector(&rule, "repos", &written.repos),
                refs: compiler.selector(&rule, "refs", &written.refs),
                operations: compiler.selector(&rule, "operations", &written.operations),
                rule,
            })
        };
        let rules = compiler.section(("git_rules", &[]), |document| &document.git_rules, compile)?;
        if let Some(last) =
            rules.last().filter(|_| rules.iter().all(|it| it.rule.decision == Decision::Allow))
        {
            let text = "a push that no rule matches is allowed, so these git_rules refuse none; end them with a `deny`";
            compiler.notices.push(Notice::about(&last.rule, text));
        }
        Ok(Self { rules, default: Rule::fallback("git", Decision::Allow, compiler.file) })
    }
}
