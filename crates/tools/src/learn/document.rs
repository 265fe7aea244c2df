//! Puts the policy together.

use agentsh_base::text::{plural, printable};

use crate::learn::paths::{PathGrant, PathGrants, Paths, WORKSPACE, braced};
use crate::learn::record::Activity;
use crate::learn::yaml::{YamlRule, comment, scalar, section};
use crate::learn::{Error, HostFacts, LearnOptions, commands, names, network};

const MAX_COMMAND_CHARS: usize = 160;
const MAX_REFUSALS: usize = 1000;

fn origin(record: &Activity) -> String {
    let mut command: String = record.first_command.chars().take(MAX_COMMAND_CHARS).collect();
    command.extend((command.len() < record.first_command.len()).then_some('…'));
    let source = match record.commands {
        1 if record.is_complete => format!("Learned from one run of: {command}"),
        count => format!("Generated from {} of {}.", plural(count, "command"), printable(&record.session)),
    };
    let caveat = if record.is_complete {
        "It allows what that run did, good or bad. Read it before you rely on it."
    } else {
        "The programs and hosts are that session's. The file rules are the default policy's: an ordinary \
         session does not log the files that it may use. `agentsh policy learn` narrows those too."
    };
    comment("", &source) + &comment("", caveat)
}

fn file_rules(grants: &PathGrants) -> Vec<YamlRule> {
    let mut rules = Vec::new();
    let writes = |wanted: fn(&PathGrant) -> bool| braced(grants.writes.iter().filter(|grant| wanted(grant)));
    let changed = writes(PathGrant::is_in_workspace);
    if !changed.is_empty() {
        let rule =
            YamlRule::named("soft-delete-workspace").because("What is deleted here goes to the trash.");
        rules.push(rule.list("paths", &changed).word("decision", "soft_delete"));
    }
    let granted = [
        ("allow-changes", writes(|grant| !grant.is_device()), [].as_slice()),
        ("allow-devices", writes(PathGrant::is_device), &["read", "write"]),
        ("allow-reads", braced(grants.reads.iter()), &["read"]),
    ];
    for (name, patterns, operations) in granted.into_iter().filter(|(_, patterns, _)| !patterns.is_empty()) {
        let rule = YamlRule::named(name);
        let has_wildcards =
            name == "allow-changes" && patterns.iter().any(|it| it.replace("**", "").contains(['*', '?']));
        let rule = if has_wildcards {
            rule.because("Wildcards stand for names that differ from run to run.")
        } else {
            rule
        };
        rules.push(rule.list("paths", patterns).list("operations", operations).allow());
    }
    rules
}

fn socket_rules(record: &Activity, paths: &Paths<'_>) -> Vec<YamlRule> {
    let spell =
        |name: &String| if name.starts_with('/') { paths.exactly(name).text() } else { names::escape(name) };
    let rule = YamlRule::named("allow-sockets").list("paths", record.sockets.iter().map(spell));
    Vec::from_iter(
        (!record.sockets.is_empty()).then(|| rule.list("operations", ["connect", "sendto"]).allow()),
    )
}

fn refusals(record: &Activity) -> String {
    let mut text = format!("\n{}", comment("", "Refused in that session, and so not allowed here:"));
    text.extend(record.refused.iter().take(MAX_REFUSALS).map(|line| format!("#   {line}\n")));
    let left = record.refused.len().saturating_sub(MAX_REFUSALS);
    text.extend((left > 0).then(|| format!("#   and {left} more\n")));
    text
}

/// The text of a policy that allows what `record` holds.
pub fn write(record: &Activity, facts: &HostFacts<'_>, options: &LearnOptions) -> Result<String, Error> {
    if record.overflowed {
        return Err(Error::TooLarge);
    }
    if record.workspace.is_empty() {
        return Err(Error::NoStart);
    }
    let paths = Paths::new(record, facts.temporary.as_deref());
    let mut grants = paths.grants(options.threshold);
    let mut extends = Vec::new();
    // That part grants the whole workspace, and keeps the files that steer an agent as they are.
    if !record.is_complete || grants.writes.contains(&PathGrant::tree(&[WORKSPACE.to_owned()])) {
        extends.push("parts/workspace");
        grants.writes.retain(|grant| !grant.is_in_workspace());
        grants.reads.retain(|grant| !grant.is_in_workspace());
    }
    let defaults = if record.is_complete {
        "{file: deny, network: deny, command: deny}"
    } else {
        extends.extend(["parts/scratch", "parts/toolchains"]);
        "{network: deny, command: deny}"
    };
    let name = scalar(&printable(&options.name));
    let parts = [
        origin(record),
        format!(
            "version: 1\nname: {name}\nguarded_by: parts/guards  # credentials and other secrets stay refused\n"
        ),
        if extends.is_empty() { String::new() } else { format!("extends: [{}]\n", extends.join(", ")) },
        format!("defaults: {defaults}\n"),
        section("file_rules", file_rules(&grants)),
        section("network_rules", network::rules(record, facts)),
        section("unix_socket_rules", socket_rules(record, &paths)),
        section("command_rules", commands::rules(record, &paths, facts, options.arg_patterns)),
        if options.include_blocked && !record.refused.is_empty() { refusals(record) } else { String::new() },
    ];
    Ok(parts.concat())
}
