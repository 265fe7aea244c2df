//! `agentsh why`. All that an event holds was chosen by the session, so none of it is printed raw.

use std::path::Path;

use agentsh_api::proto::EventQuery;
use agentsh_audit::{Event, EventKind};
use agentsh_base::text::{command_line, printable_name};
use agentsh_session::config::Config;
use agentsh_shell_shim::inside_session;
use agentsh_tools::policy::Opened;
use agentsh_tools::policy::remedy::{self, Placed, Remedy};
use agentsh_tools::policy::text::scalar;
use anyhow::{Context, Result};
use clap::Args;
use serde_json::json;

use crate::args::{DaemonArgs, SourceArgs};
use crate::events::newest;
use crate::policy::{named, oracle, print_json, print_line};

/// How far back to look for refusals that differ.
const SEARCHED: u32 = 2000;
const MAX_SHOWN_CHARS: usize = 300;

#[derive(Args)]
pub struct WhyArgs {
    /// [default: the one that was last refused something]
    #[arg(long, value_name = "ID")]
    session: Option<String>,
    /// How many different refusals to explain
    #[arg(long, short = 'n', default_value = "5")]
    limit: usize,
    /// The policy to amend [default: the session's]
    #[arg(long, value_name = "NAME|FILE")]
    policy: Option<String>,
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    source: SourceArgs,
}

fn target(event: &Event) -> String {
    let arguments = event.argv.iter().skip(1).map(|word| word.clone().into_bytes());
    match (event.domain.as_str(), event.remote.as_str()) {
        _ if !event.argv.is_empty() => command_line([event.path.clone().into()].into_iter().chain(arguments)),
        ("", "") => event.fields.get("target").and_then(|it| it.as_str()).unwrap_or(&event.path).to_owned(),
        (name, "") => name.to_owned(),
        (name, place) if place.starts_with(name) => place.to_owned(),
        (name, place) => format!("{name} at {place}"),
    }
}

/// The latest different refusals of one session, oldest first, each with how often it came.
fn refusals(daemon: &DaemonArgs, args: &WhyArgs) -> Result<Vec<(Event, usize)>> {
    let query = EventQuery {
        session_id: args.session.clone(),
        decision: Some("deny".to_owned()),
        limit: SEARCHED,
        ..EventQuery::default()
    };
    let mut found: Vec<(Event, usize)> = Vec::new();
    // Python tries to cache each module that it compiles, and does as well without.
    let is_bytecode = |event: &Event| {
        event.path.contains("/__pycache__")
            && event.policy.as_ref().is_some_and(|it| it.rule.starts_with("default-"))
    };
    for event in newest(daemon, &args.source, &query)?.into_iter().filter(|event| !is_bytecode(event)) {
        let identity = |it: &Event| (it.session_id.clone(), it.operation.clone(), target(it));
        if let Some((_, times)) = found.iter_mut().find(|(known, _)| identity(known) == identity(&event)) {
            *times += 1;
        } else if found.len() < args.limit
            && found.first().is_none_or(|(first, _)| first.session_id == event.session_id)
        {
            found.push((event, 1));
        }
    }
    found.reverse();
    Ok(found)
}

fn remedies(daemon: &DaemonArgs, args: &WhyArgs, refusals: &[(Event, usize)]) -> Result<Vec<Remedy>> {
    let Some((first, _)) = refusals.first() else { return Ok(Vec::new()) };
    let query = EventQuery {
        session_id: Some(first.session_id.clone()),
        types: vec!["session_created".to_owned()],
        limit: 1,
        ..EventQuery::default()
    };
    let created = newest(daemon, &args.source, &query)?
        .into_iter()
        .find(|event| event.kind == EventKind::SessionCreated);
    let field = |key: &str| created.as_ref()?.fields.get(key)?.as_str();
    let own = field("policy_file").map(|file| file.strip_prefix("preset:").unwrap_or(file));
    let policy = args
        .policy
        .as_deref()
        .or(own)
        .context("the session's policy is not known here; name it with --policy")?;
    // A session may not read the daemon's config, and trying would only add a refusal.
    let file = args.source.config.clone().or_else(|| (!inside_session()).then(Config::discover).flatten());
    let config = Config::under_company(file.as_deref())?;
    let added = created.as_ref().and_then(|it| it.fields.get("added_folders")?.as_array());
    let added = added.into_iter().flatten().filter_map(|folder| Some(folder.as_str()?.into())).collect();
    let workspace = Path::new(field("workspace").unwrap_or("."));
    config.with_policy(&named(policy)?, workspace, added, |source, context, reading| {
        let opened = Opened::new(source, context, reading)?;
        Ok(refusals.iter().map(|(event, _)| remedy::find(event, &opened, &oracle(&config))).collect())
    })?
}

fn print_remedy(remedy: &Remedy) -> Result<()> {
    if let Some(reason) = remedy.reason {
        return out_line!("  no rule to add: {reason}");
    }
    remedy.warning.iter().try_for_each(|warning| out_line!("  WARNING: {warning}"))?;
    if let Some(preset) = &remedy.extends {
        print_line("  to allow it, run with --policy FILE, where FILE holds:")?;
        ["version: 1", "name: my-policy", &format!("extends: {}", scalar(preset))]
            .iter()
            .try_for_each(|line| out_line!("    {line}"))?;
    }
    for Placed { addition, above_line } in &remedy.add {
        match (&remedy.file, above_line) {
            (Some(file), Some(line)) => {
                out_line!("  to allow it, put this first in {}, above {file}:{line}", addition.section)?
            }
            (Some(file), None) => out_line!("  to allow it, add this to {file}")?,
            (None, _) => {}
        }
        above_line.is_none().then(|| out_line!("    {}:", addition.section)).transpose()?;
        out_line!("      - {}", addition.rule)?;
    }
    Ok(())
}

pub fn explain(daemon: &DaemonArgs, args: WhyArgs) -> Result<()> {
    let refusals = refusals(daemon, &args)?;
    let remedies = remedies(daemon, &args, &refusals).unwrap_or_else(|cause| {
        say!("warning: {}", printable_name(format!("{cause:#}").as_bytes()));
        let unknown = || Remedy::none("the session's policy could not be read, so none could be tried");
        refusals.iter().map(|(event, _)| remedy::is_protection(event).unwrap_or_else(unknown)).collect()
    });
    let explained = refusals.iter().zip(&remedies);
    if args.json {
        let described = explained.map(|((event, times), remedy)| {
            json!({ "operation": event.operation, "target": target(event), "times": times, "event": event, "remedy": remedy })
        });
        return print_json(&described.collect::<Vec<_>>());
    }
    if refusals.is_empty() {
        return crate::print("the audit log holds no refusal");
    }
    for (index, ((event, times), remedy)) in explained.enumerate() {
        let verdict = event.policy.clone().unwrap_or_default();
        let mut shown = printable_name(target(event).as_bytes());
        if let Some((cut, _)) = shown.char_indices().nth(MAX_SHOWN_CHARS) {
            shown.replace_range(cut.., "...");
        }
        (index > 0).then(|| crate::print("")).transpose()?;
        let times = if *times > 1 { format!(" ({times} times)") } else { String::new() };
        out_line!("denied {} {shown}{times}", event.operation)?;
        let message =
            if verdict.message.is_empty() { String::new() } else { format!(": {}", verdict.message) };
        out_line!("  by {} [{}]{message}", verdict.rule, verdict.source)?;
        print_remedy(remedy)?;
    }
    Ok(())
}
