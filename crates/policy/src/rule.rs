//! What all kinds of rule share: a name, a decision and a place in a file.

use std::borrow::Cow;
use std::fmt::Display;

use crate::approval::Approval;
use crate::keywords;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Decision {
    Allow,
    Deny,
    Audit,
    Approve,
    Redirect,
    SoftDelete,
    Absorb,
}

const DECISIONS: [(&str, Decision); 7] = [
    ("allow", Decision::Allow),
    ("deny", Decision::Deny),
    ("audit", Decision::Audit),
    ("approve", Decision::Approve),
    ("redirect", Decision::Redirect),
    ("soft_delete", Decision::SoftDelete),
    ("absorb", Decision::Absorb),
];

impl Decision {
    pub fn as_str(self) -> &'static str {
        DECISIONS.iter().find(|&&(_, decision)| decision == self).map_or("deny", |&(name, _)| name)
    }

    /// The operation goes ahead as it was asked.
    pub fn permits(self) -> bool {
        matches!(self, Self::Allow | Self::Audit | Self::SoftDelete)
    }

    /// The operation fails. So it does with `approve`, until someone grants it.
    pub fn refuses(self) -> bool {
        matches!(self, Self::Deny | Self::Approve)
    }
}

keywords!(Decision, "decision", DECISIONS);

/// Where a rule was written.
#[derive(Debug, Clone, PartialEq, Eq, derive_more::Display)]
#[display("{file}{}", line.map(|line| format!(":{line}")).unwrap_or_default())]
pub struct Origin {
    pub file: String,
    pub line: Option<u64>,
    /// It came with the program, so its author is not the user.
    pub built_in: bool,
}

#[derive(Debug, Clone)]
pub struct Rule {
    pub name: String,
    pub decision: Decision,
    pub message: String,
    pub origin: Origin,
    /// In a [rehearsal](crate::rehearsal), the decision to record while `audit` is the one in force.
    pub waived: Option<Decision>,
    pub approval: Approval,
    /// Position in its section; the lower rank wins.
    pub(crate) rank: usize,
}

impl Rule {
    /// A rule that no policy file holds, such as one of our own protections.
    pub fn built_in(name: &str, decision: Decision, message: &str) -> Self {
        let origin = Origin { file: "built-in".to_owned(), line: None, built_in: true };
        let (name, message) = (name.to_owned(), message.to_owned());
        Self { name, decision, message, origin, waived: None, approval: Approval::default(), rank: 0 }
    }

    /// The rule that decides what no other rule of `policy_file` matches.
    pub(crate) fn fallback(subject: &str, decision: Decision, policy_file: &str) -> Self {
        let message = if decision.refuses() { "No rule in the policy allows this." } else { "" };
        let rule = Self::built_in(&format!("default-{}-{subject}", decision.as_str()), decision, message);
        Self { origin: Origin { file: policy_file.to_owned(), ..rule.origin }, rank: usize::MAX, ..rule }
    }

    pub fn is_default(&self) -> bool {
        self.rank == usize::MAX
    }

    pub fn permits(&self) -> bool {
        self.decision.permits() || self.is_granted()
    }

    pub fn refuses(&self) -> bool {
        self.decision.refuses() && !self.is_granted()
    }

    /// It refuses, or would outside a rehearsal.
    pub fn objects(&self) -> bool {
        self.waived.map_or(self.refuses(), Decision::refuses)
    }

    /// Of two verdicts that both had to pass, the one to act on: a refusal, else a question, else an audit.
    pub fn and<'a>(&'a self, other: &'a Rule) -> &'a Rule {
        let weight = |rule: &Rule| match rule.decision {
            _ if rule.asks() => 2,
            _ if rule.refuses() => 4,
            _ if !rule.permits() => 3,
            decision => u8::from(matches!(decision, Decision::Audit | Decision::Approve)),
        };
        if weight(other) > weight(self) { other } else { self }
    }

    /// A file rule as it applies to an operation that cannot be sent elsewhere: a redirect refuses.
    pub fn unredirected(&self) -> Cow<'_, Self> {
        if self.decision == Decision::Redirect {
            return Cow::Owned(
                self.refusing("This path is redirected, and this operation cannot be.".to_owned()),
            );
        }
        Cow::Borrowed(self)
    }

    /// A `soft_delete` rule, as the reason why a file stays when the trash cannot take it.
    pub fn failed_to_keep(&self, cause: &dyn Display) -> Self {
        self.refusing(format!("The file could not be put in the trash, so it stays: {cause}."))
    }

    fn refusing(&self, message: String) -> Self {
        Self { decision: Decision::Deny, message, ..self.clone() }
    }

    /// This verdict, unless `other` is a refusal by a rule that stands earlier.
    pub fn unless_preceded_by<'a>(&'a self, other: &'a Rule) -> &'a Rule {
        let precedes = (other.refuses() || (other.objects() && self.permits())) && other.rank < self.rank;
        if precedes { other.and(self) } else { self }
    }
}

/// Something about a policy or a host that its user should know.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Notice {
    pub text: String,
    /// A protection was asked for and is not in force.
    pub degrades: bool,
    /// It concerns a preset, and leaves the session stricter than written, never laxer.
    pub routine: bool,
}

impl Notice {
    pub fn warning(text: impl Into<String>) -> Self {
        Self { text: text.into(), degrades: false, routine: false }
    }

    pub fn gap(text: impl Into<String>) -> Self {
        Self { text: text.into(), degrades: true, routine: false }
    }

    pub(crate) fn about(rule: &Rule, text: impl Display) -> Self {
        let text = format!("{}: rule {}: {text}", rule.origin, crate::message::abridged(&rule.name, 256));
        Self { text, degrades: false, routine: rule.origin.built_in }
    }
}
