//! `package_rules`: what to do about each fact that is known of a package.

mod facts;
mod licences;
mod selector;
#[cfg(test)]
mod tests;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use self::facts::FactKind;
pub use self::facts::{Advisory, Ecosystem, Fact, Severity};
use self::selector::{Fit, Selector};
use crate::environment::NamePattern;
use crate::keywords;
use crate::load::{BASELINE, Compiler};
use crate::rule::{Decision, Notice, Rule};
use crate::yaml::{Flag, Ignored, Span, Spanned, Word, Words};

/// The one argument that makes our own binary work out what an install would bring.
pub const RESOLVER_ARGUMENT: &str = "--resolve-packages";

/// Mildest first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Action {
    Allow,
    Warn,
    Approve,
    Block,
}

const ACTIONS: [(&str, Action); 5] = [
    ("allow", Action::Allow),
    ("warn", Action::Warn),
    ("approve", Action::Approve),
    ("block", Action::Block),
    ("deny", Action::Block),
];

impl Action {
    pub fn as_str(self) -> &'static str {
        ACTIONS[self as usize].0
    }

    pub fn decision(self) -> Decision {
        [Decision::Allow, Decision::Audit, Decision::Approve, Decision::Deny][self as usize]
    }
}

keywords!(Action, "action", ACTIONS);

/// Globs over package names.
#[derive(Debug, Clone, Default, Deserialize, JsonSchema)]
pub struct NamePatterns(Words<NamePattern>);

impl NamePatterns {
    pub fn matches(&self, name: &str) -> bool {
        self.0.values().any(|pattern| pattern.matches(name.as_bytes()))
    }
}

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(extend("patternProperties" = { "^message$": {} }))]
pub(crate) struct PackageRule {
    name: Option<Spanned<String>>,
    #[serde(rename = "description")]
    _description: Option<Ignored>,
    #[serde(rename = "match")]
    selector: Option<Selector>,
    action: Spanned<Word<Action>>,
    #[serde(alias = "message")]
    reason: Option<String>,
    enabled: Option<Word<Flag>>,
    /// How long `approve` waits.
    timeout: Option<Word<Span>>,
}

#[derive(Debug, Clone, Copy)]
pub struct PackageRef<'a> {
    pub ecosystem: Ecosystem,
    pub name: &'a str,
    pub version: Option<&'a str>,
}

#[derive(Debug)]
pub struct PackageVerdict {
    pub action: Action,
    pub rule: Rule,
    selector: Selector,
}

#[derive(Debug)]
pub struct PackageRules {
    /// The written ones, then [`CLOSING`].
    rules: Vec<PackageVerdict>,
    /// With nobody to ask, `approve` warns. So it is in the SDKs' policies.
    pub approval_is_optional: bool,
}

/// For what no written rule decides.
const CLOSING: [(&str, FactKind, Option<Severity>, Action); 4] = [
    ("default-block-malware", FactKind::Malware, None, Action::Block),
    ("default-block-typosquats", FactKind::Typosquat, None, Action::Block),
    ("default-block-critical", FactKind::Vulnerability, Some(Severity::Critical), Action::Block),
    ("default-warn-high", FactKind::Vulnerability, Some(Severity::High), Action::Warn),
];

impl PackageRules {
    pub(crate) fn compile(compiler: &mut Compiler<'_>) -> Self {
        let approval_is_optional = compiler.layers.iter().any(|it| it.source.label == BASELINE);
        let mut rules = Vec::new();
        for layer in compiler.layers {
            let section = layer.document.package_rules.iter().flat_map(|section| &section.value.0);
            for (index, written) in section.enumerate().filter(|(_, it)| it.enabled.is_none_or(|it| it.0.0)) {
                let (action, name) = (written.action.value.0, written.name.as_ref());
                let line = name.map_or(written.action.line, |name| name.line);
                let name = name.map_or_else(|| format!("package_rules[{index}]"), |name| name.value.clone());
                let message = written.reason.as_deref().unwrap_or_default().trim();
                let mut rule = Rule::built_in(&name, action.decision(), message);
                (rule.origin, rule.approval.timeout) = (layer.origin(line), written.timeout.map(|it| it.0.0));
                if action == Action::Approve && !approval_is_optional {
                    compiler.notices.push(Notice::no_approver(&rule));
                }
                let selector = written.selector.clone().unwrap_or_default();
                for cause in selector.unknown_reasons() {
                    compiler.notices.push(Notice { degrades: true, ..Notice::about(&rule, cause) });
                }
                rules.push(PackageVerdict { action, rule, selector });
            }
        }
        Self::closed(rules, approval_is_optional)
    }

    fn closed(mut rules: Vec<PackageVerdict>, approval_is_optional: bool) -> Self {
        rules.extend(CLOSING.map(|(name, kind, severity, action)| PackageVerdict {
            action,
            rule: Rule::built_in(name, action.decision(), ""),
            selector: Selector::of(kind, severity),
        }));
        Self { rules, approval_is_optional }
    }

    pub fn written(&self) -> &[PackageVerdict] {
        &self.rules[..self.rules.len() - CLOSING.len()]
    }

    /// The first rule that matches. One that is for a lower severity counts unless a later one is stricter.
    pub fn decide(&self, subject: PackageRef<'_>, fact: &Fact) -> Option<&PackageVerdict> {
        let mut strictest: Option<&PackageVerdict> = None;
        for verdict in &self.rules {
            let fit = verdict.selector.fit(subject, fact, verdict.action == Action::Allow);
            if fit != Fit::No && strictest.is_none_or(|earlier| earlier.action < verdict.action) {
                strictest = Some(verdict);
            }
            if fit == Fit::Exact {
                break;
            }
        }
        strictest
    }

    /// The first rule that could object to a fact of this sort, which is only worth learning if there is one.
    pub fn asking_for(&self, fact: &Fact) -> Option<&Rule> {
        let asks = |it: &&PackageVerdict| it.action != Action::Allow && it.selector.may_object_to(fact);
        self.rules.iter().find(asks).map(|it| &it.rule)
    }
}
