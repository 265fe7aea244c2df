//! `policy test`.

use agentsh_tools::policy::expectations::{self, TestOutcome};
use anyhow::{Result, bail};
use clap::Args;
use serde_json::{Value, json};

use super::{SessionArgs, open, oracle, print_json};

#[derive(Args)]
pub struct TestArgs {
    /// A policy's name, or its file
    #[arg(value_name = "NAME|FILE")]
    policy: String,
    /// List the tests that pass too
    #[arg(long, short)]
    verbose: bool,
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    setting: SessionArgs,
}

fn described(outcome: &TestOutcome) -> Value {
    let (case, rule) = (&outcome.case, &outcome.answer.verdict.rule);
    json!({
        "passed": outcome.passed(),
        "name": case.name,
        "source": case.origin.to_string(),
        "inherited": case.inherited,
        "operation": case.operation,
        "expected": { "decision": case.expected.as_str(), "rule": case.expected_rule },
        "got": { "decision": rule.decision.as_str(), "rule": rule.name, "source": rule.origin.to_string() },
    })
}

fn print_outcome(outcome: &TestOutcome) -> Result<()> {
    let (case, rule) = (&outcome.case, &outcome.answer.verdict.rule);
    let name = case.name.as_ref().map(|name| format!(" ({name})")).unwrap_or_default();
    out_line!(
        "{} {}: {}{name}",
        if outcome.passed() { "ok  " } else { "FAIL" },
        case.origin,
        case.operation
    )?;
    if outcome.passed() {
        return Ok(());
    }
    let by = case.expected_rule.as_ref().map(|name| format!(" by {name}")).unwrap_or_default();
    out_line!(
        "     expected {}{by}, got {} by {} [{}]",
        case.expected.as_str(),
        rule.decision.as_str(),
        rule.name,
        rule.origin
    )?;
    let inherited = "a policy that this one extends promises it; if you mean it, add a test of your own for this operation";
    let notes = outcome.answer.notes.iter().map(String::as_str).chain(case.inherited.then_some(inherited));
    notes.into_iter().try_for_each(|note| out_line!("     note: {note}"))
}

pub fn test(args: &TestArgs) -> Result<i32> {
    let config = args.setting.config()?;
    let outcomes = open(&config, &args.policy, &args.setting.workspace, |opened| {
        Ok(expectations::run(opened, &oracle(&config))?)
    })?;
    if outcomes.is_empty() {
        bail!("{} has no `tests`, and extends no policy that has", args.policy);
    }
    let failed = outcomes.iter().filter(|outcome| !outcome.passed()).count();
    let passed = outcomes.len() - failed;
    if args.json {
        print_json(
            &json!({ "passed": passed, "failed": failed, "tests": outcomes.iter().map(described).collect::<Vec<_>>() }),
        )?;
    } else {
        outcomes.iter().filter(|outcome| args.verbose || !outcome.passed()).try_for_each(print_outcome)?;
        out!("{passed} passed, {failed} failed")?;
    }
    Ok(i32::from(failed > 0))
}
