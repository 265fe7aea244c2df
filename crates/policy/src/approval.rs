//! `approve`: a refusal that a person can lift for one operation.
//!
//! Such a rule refuses like any other until it is answered. Wherever two verdicts are joined, a
//! denial outweighs it, so that a grant never lifts more than its own rule.

use std::time::Duration;

use crate::rule::{Decision, Notice, Rule};

const NO_APPROVER: &str = "there is no approver, so `approve` denies";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Consent {
    Granted,
    Denied,
    TimedOut,
    /// Nobody could be asked.
    Unasked,
}

#[derive(Debug, Clone, Copy, Default)]
pub struct Approval {
    /// How long to wait, if the rule says.
    pub timeout: Option<Duration>,
    /// Only on the copy of a rule that stands for one operation.
    pub answer: Option<Consent>,
}

impl Rule {
    /// A person has yet to say whether the operation goes ahead.
    pub fn asks(&self) -> bool {
        self.decision == Decision::Approve && self.approval.answer.is_none()
    }

    pub fn is_granted(&self) -> bool {
        self.approval.answer == Some(Consent::Granted)
    }

    /// Whether both are copies of one rule.
    pub fn is(&self, other: &Self) -> bool {
        self.rank == other.rank && self.name == other.name && self.origin == other.origin
    }

    /// Its copy among `answered`, if there is one.
    pub fn given<'a>(&'a self, answered: &'a [Self]) -> &'a Self {
        answered.iter().find(|it| self.asks() && it.is(self)).unwrap_or(self)
    }

    /// This rule as it ended for one operation. `why` is a sentence that goes before its message.
    pub fn answered(&self, answer: Consent, why: &str) -> Self {
        let message = format!("{why} {}", self.message).trim().to_owned();
        Self { message, approval: Approval { answer: Some(answer), ..self.approval }, ..self.clone() }
    }

    pub fn without_approver(&self) -> Self {
        self.answered(Consent::Unasked, "It needs approval, and there is no approver.")
    }

    pub fn unaskable(&self) -> Self {
        self.answered(Consent::Unasked, "It needs approval, which cannot be asked for this operation.")
    }
}

impl Notice {
    pub(crate) fn no_approver(rule: &Rule) -> Self {
        Self::about(rule, NO_APPROVER)
    }

    /// It does not hold for a session that has an approver.
    pub fn presumes_no_approver(&self) -> bool {
        self.text.ends_with(NO_APPROVER)
    }
}
