//! Policies that watch rather than refuse.
//!
//! A waived rule keeps its place and its patterns, and decides `audit`. It thus also hides the rules
//! behind it, so whatever it lets through is put to the secret denials once more.

use std::borrow::Cow;

pub use crate::glob::{Wildcard, expand_braces};
use crate::{Context, Decision, LoadError, Policy, Rule, SdkReading, Source};

const LEARNING: &str = "built-in:learning";

/// Nothing in a config, a policy or a request to the daemon can choose one of these.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Rehearsal {
    /// What the session's policy refuses goes ahead, and is recorded.
    Audit,
    /// In place of the session's policy, the guards that the presets share. All else is recorded.
    Learn,
}

impl Rehearsal {
    pub fn name(self) -> &'static str {
        ["audit", "learn"][self as usize]
    }

    /// What takes the place of [`Policy::compile_as`].
    pub fn compiler(self) -> fn(Source, &Context<'_>, SdkReading) -> Result<Policy, LoadError> {
        match self {
            Self::Audit => audit,
            Self::Learn => |_, context, _| learn(context),
        }
    }
}

/// The learning policy as it is written, and a test for the rules that the session's user chose.
fn guards(context: &Context<'_>) -> Result<(Policy, impl Fn(&Rule) -> bool + use<>), LoadError> {
    let text = Cow::Borrowed(include_bytes!("learning.yml").as_slice());
    let policy = Policy::compile(Source { label: LEARNING.to_owned(), text, built_in: true }, context)?;
    let labels = policy.sources.iter().map(|source| source.label.clone());
    let mut fixed: Vec<String> = labels.take_while(|label| label != LEARNING).collect();
    fixed.push(Rule::built_in("", Decision::Deny, "").origin.file);
    Ok((policy, move |rule: &Rule| !fixed.contains(&rule.origin.file)))
}

fn waive(rule: &mut Rule) {
    if rule.refuses() {
        (rule.waived, rule.decision) = (Some(rule.decision), Decision::Audit);
    }
}

fn audit(source: Source, context: &Context<'_>, reading: SdkReading) -> Result<Policy, LoadError> {
    let mut policy = Policy::compile_as(source, context, reading)?;
    let (guards, is_users) = guards(context)?;
    // MCP rules may stand in the config too, and those are the operator's.
    let labels: Vec<String> = policy.sources.iter().map(|source| source.label.clone()).collect();
    let is_written = |rule: &&mut Rule| labels.contains(&rule.origin.file);
    let mcp = policy.mcp.rules_mut().filter(is_written);
    let rules = policy.files.rules_mut().chain(policy.commands.rules_mut()).chain(policy.network.rules_mut());
    rules.chain(policy.git.rules_mut()).chain(mcp).filter(|rule| is_users(rule)).for_each(waive);
    waive(&mut policy.network.internal);
    policy.files.stand_on(guards.files, &context.workspace);
    policy.network.stand_on(guards.network, LEARNING);
    Ok(policy)
}

fn learn(context: &Context<'_>) -> Result<Policy, LoadError> {
    let (mut policy, is_users) = guards(context)?;
    for rule in policy.files.rules_mut().chain(policy.network.rules_mut()).filter(|rule| is_users(rule)) {
        if rule.is_default() {
            (rule.name, rule.message) = ("learning".to_owned(), String::new());
        }
        if rule.is_default() || rule.decision == Decision::Allow {
            (rule.waived, rule.decision) = (Some(Decision::Audit), Decision::Audit);
        }
    }
    Ok(policy)
}
