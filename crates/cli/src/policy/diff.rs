//! `policy diff`.

use agentsh_tools::policy::diff::{DiffSide, Differences, RuleChange, compare};
use anyhow::Result;
use clap::Args;

use super::{SessionArgs, open, print_json};

#[derive(Args)]
pub struct DiffArgs {
    /// The policy as it was: a name, or a file
    old: String,
    /// The policy as it is
    new: String,
    /// Exit with 1 if they differ
    #[arg(long)]
    exit_code: bool,
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    setting: SessionArgs,
}

fn print_text(Differences { changes, settings, complete }: &Differences) -> Result<()> {
    let side = |DiffSide { decision, rule, source }: &DiffSide| format!("{decision} by {rule} [{source}]");
    for group in changes.chunk_by(|one, other| one.effect == other.effect) {
        let (title, sign) = match group[0].effect {
            "allowed" => ("Now allowed", '+'),
            "denied" => ("Now denied", '-'),
            _ => ("Decided otherwise", '~'),
        };
        crate::print(title)?;
        for RuleChange { before, after, examples, .. } in group {
            out_line!("  {}, was {}", side(after), side(before))?;
            examples.iter().try_for_each(|example| out_line!("    {sign} {example}"))?;
        }
    }
    if !settings.is_empty() {
        out!("Written differently: {}", settings.join(", "))?;
    }
    if !complete {
        crate::say("warning: these policies have too many rules to try them all; there may be more");
    } else if changes.is_empty() && settings.is_empty() {
        crate::print("no difference found")?;
    }
    Ok(())
}

pub fn diff(args: &DiffArgs) -> Result<i32> {
    let (config, workspace) = (args.setting.config()?, &args.setting.workspace);
    let found = open(&config, &args.old, workspace, |old| {
        open(&config, &args.new, workspace, |new| Ok(compare(old, new)))
    })?;
    if args.json { print_json(&found) } else { print_text(&found) }?;
    let are_alike = found.complete && found.changes.is_empty() && found.settings.is_empty();
    Ok(i32::from(args.exit_code && !are_alike))
}
