//! `policy list` and `policy show`. Scripts read them, so they print JSON unless asked for text.

use agentsh_policy::explain::{Explanation, ShownRule};
use agentsh_policy::{Policy, presets, yaml};
use agentsh_session::agent;
use anyhow::Result;
use clap::Args;
use serde_json::{Value, json};

use super::{Lookup, SessionArgs, print_json};

#[derive(Args)]
struct Style {
    /// Print text for people
    #[arg(long, conflicts_with = "json")]
    text: bool,
    /// Print JSON, as by default
    #[arg(long)]
    json: bool,
}

#[derive(Args)]
pub struct ListArgs {
    #[command(flatten)]
    lookup: Lookup,
    #[command(flatten)]
    style: Style,
}

#[derive(Args)]
pub struct ShowArgs {
    /// A policy's name, or its file [default: the one that a session gets]
    #[arg(value_name = "NAME|FILE")]
    policy: Option<String>,
    #[command(flatten)]
    setting: SessionArgs,
    #[command(flatten)]
    style: Style,
}

pub fn list(args: &ListArgs) -> Result<()> {
    let config = args.lookup.config()?;
    let own = config.policy_names()?;
    let unshadowed: Vec<&str> =
        presets::NAMES.into_iter().filter(|preset| !own.iter().any(|name| name == preset)).collect();
    let folder = config.policy_dirs.iter().find(|folder| folder.is_dir()).or(config.policy_dirs.first());
    let folder = folder.map(|folder| folder.to_string_lossy());
    if !args.style.text {
        let names: Vec<&str> = own.iter().map(String::as_str).chain(unshadowed.iter().copied()).collect();
        return print_json(
            &json!({ "dir": folder, "policies": names, "presets": unshadowed, "agents": agent::names()? }),
        );
    }
    own.iter().try_for_each(|name| out_line!("{name:<18} in {}", folder.as_deref().unwrap_or_default()))?;
    for (name, text) in presets::all().filter(|(name, _)| !own.iter().any(|own| own == name)) {
        let document: Value = yaml::parse(name, text.as_bytes())?;
        out_line!("{name:<18} {}", plain(&document["description"]))?;
    }
    out_line!("{:<18} {}", "for --agent:", agent::names()?.join(", "))
}

pub fn show(args: &ShowArgs) -> Result<()> {
    let name = super::named(args.policy.as_deref().unwrap_or_default())?;
    let shown =
        args.setting.config()?.with_policy(&name, &args.setting.workspace, vec![], Policy::explain)??;
    if args.style.text { print_text(&shown) } else { print_json(&shown) }
}

fn plain(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Array(items) => items.iter().map(plain).collect::<Vec<_>>().join("  "),
        other => other.to_string(),
    }
}

fn print_rule(ShownRule { name, origin, translation, decision, keys, .. }: &ShownRule) -> Result<()> {
    out_line!("  {decision:<11} {name}  [{origin}]")?;
    let selectors = keys.iter().filter(|(key, _)| !matches!(key.as_str(), "message" | "description"));
    let lines = selectors
        .map(|(key, value)| (key.as_str(), plain(value)))
        .chain(translation.map(|it| ("translated", it.to_owned())));
    lines.into_iter().try_for_each(|(key, value)| out_line!("{:14}{key}: {value}", ""))
}

fn print_text(shown: &Explanation) -> Result<()> {
    out_line!("{}, from {}", shown.name, shown.sources.join(", "))?;
    let default = |key: &str| plain(&shown.defaults[key]);
    let beyond = || "allow within the session, deny beyond it".to_owned();
    let sections = [
        (
            "file_rules",
            &shown.file_rules,
            format!("{} reads, {} changes", default("file_read"), default("file_change")),
        ),
        ("command_rules", &shown.command_rules, default("command")),
        ("network_rules", &shown.network_rules, default("network")),
        ("git_rules", &shown.git_rules, "allow".to_owned()),
        ("unix_socket_rules", &shown.unix_socket_rules, beyond()),
        ("signal_rules", &shown.signal_rules, beyond()),
    ];
    for (title, rules, otherwise) in sections.into_iter().filter(|it| it.0 != "git_rules" || !it.1.is_empty())
    {
        out!("\n{title}")?;
        rules.iter().try_for_each(print_rule)?;
        out_line!("  otherwise   {otherwise}")?;
    }
    for (key, written) in &shown.settings {
        out!("\n{key}")?;
        for each in written.as_array().into_iter().flatten() {
            out_line!("  [{}] {}", plain(&each["origin"]), each["value"])?;
        }
    }
    Ok(())
}
