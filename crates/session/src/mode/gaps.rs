//! What a session without brokers is told at its start: every rule that does not hold as written.

use std::fmt::Display;

use agentsh_landlock::{Shortfall, Version};
use agentsh_policy::{Decision, Notice, Policy, Rule};

use super::Mode;

const MAX_PLACES: usize = 3;

/// `misses` says why no stronger mode was had, and is empty if none was tried.
pub fn headline(mode: Mode, misses: &str) -> Option<Notice> {
    let why = if misses.is_empty() { String::new() } else { format!(": {misses}") };
    match mode {
        Mode::Ptrace if !misses.is_empty() => {
            let text = format!("this session runs in `ptrace` mode, which enforces every rule{why}");
            Some(Notice { routine: true, ..Notice::warning(text) })
        }
        Mode::LandlockOnly => Some(Notice::gap(format!(
            "this session runs in `landlock-only` mode, where the kernel's refusals name no rule and are not logged{why}"
        ))),
        Mode::Minimal => Some(Notice::gap(format!(
            "this session runs in `minimal` mode, which is no sandbox: a command, once started, can do all that its user can{why}"
        ))),
        _ => None,
    }
}

fn naming(what: &str, names: impl IntoIterator<Item = impl Display>) -> Option<String> {
    let mut distinct: Vec<String> = Vec::new();
    for name in names.into_iter().map(|name| name.to_string()) {
        if !distinct.contains(&name) {
            distinct.push(name);
        }
    }
    (!distinct.is_empty()).then(|| format!("{what}: {}", distinct.join(", ")))
}

/// Those that do more than let things be.
fn restrictive<'a>(rules: impl Iterator<Item = &'a Rule>) -> impl Iterator<Item = &'a str> {
    rules.filter(|rule| rule.decision != Decision::Allow).map(|rule| rule.name.as_str())
}

fn of_commands(policy: &Policy, checks_packages: bool) -> Option<String> {
    let rules = policy.commands.each().filter(|&(rule, filters)| filters || rule.decision != Decision::Allow);
    let sections = [(policy.environment.has_env_rules(), "env_rules"), (checks_packages, "package_rules")];
    let sections = sections.into_iter().filter_map(|(applies, name)| applies.then_some(name));
    let names = rules.map(|(rule, _)| rule.name.as_str()).chain(sections);
    naming("rules that hold for a command, but not for the programs that it starts", names)
}

/// Those that only the proxy can apply.
fn of_channels(policy: &Policy) -> Option<String> {
    naming("git rules that are not enforced", restrictive(policy.git.each()))
}

pub fn of_minimal(policy: &Policy, checks_packages: bool) -> Vec<Notice> {
    let files = policy.files.reaches().map(|reach| reach.rule);
    let defaults = agentsh_policy::files::Ops::all().iter().map(|op| policy.files.default_for(op));
    let lines = [
        of_commands(policy, checks_packages),
        of_channels(policy),
        naming("file rules that are not enforced", restrictive(files.chain(defaults))),
        naming(
            "network rules that are not enforced",
            restrictive(policy.network.by_port().map(|it| it.rule)),
        ),
        naming(
            "socket rules that are not enforced",
            restrictive(policy.sockets.each()).chain(["default-deny-unix"]),
        ),
        naming(
            "signal rules that are not enforced",
            restrictive(policy.signals.each()).chain(["default-deny-signals"]),
        ),
        Some("no system call or socket family is blocked".to_owned()),
    ];
    lines.into_iter().flatten().map(Notice::gap).collect()
}

pub fn of_landlock_only(
    policy: &Policy,
    checks_packages: bool,
    version: Version,
    shortfall: &Shortfall,
) -> Vec<Notice> {
    let files = shortfall.files.iter().map(|(name, places)| {
        let shown: Vec<_> = places.iter().take(MAX_PLACES).map(|place| place.to_string_lossy()).collect();
        match places.len() {
            0 => name.clone(),
            1..=MAX_PLACES => format!("{name} (in {})", shown.join(" and ")),
            _ => format!("{name} (in {} and more)", shown.join(" and ")),
        }
    });
    let network = match version.governs_tcp() {
        true => {
            "network rules that hold only as far as ports tell, since a port that is open to one host is open to all"
        }
        false => "network rules that are not enforced",
    };
    let sockets = restrictive(policy.sockets.each());
    let sockets = sockets.chain((!version.governs_named_sockets()).then_some("default-deny-unix"));
    let signals =
        restrictive(policy.signals.each()).chain((!version.has_scopes()).then_some("default-deny-signals"));
    let ungoverned = [
        (true, "changing modes, owners and times"),
        (true, "listing a folder inside a readable one"),
        (!version.governs_truncation(), "truncating files"),
        (!version.governs_udp(), "UDP"),
        (!version.governs_named_sockets(), "asking an agentsh daemon for a laxer session"),
    ];
    let ungoverned = ungoverned.into_iter().filter_map(|(applies, what)| applies.then_some(what));
    let gaps = [
        of_commands(policy, checks_packages),
        naming("file rules that are not enforced, or not everywhere", files),
        naming(network, &shortfall.network),
        of_channels(policy),
        naming("socket rules that are not enforced", sockets),
        naming("signal rules that are not enforced", signals),
        naming("no rule governs", ungoverned),
    ];

    let beyond = policy.sockets.each().filter(|_| version.has_scopes());
    let beyond =
        beyond.chain(policy.signals.each().filter(|_| version.has_scopes())).chain(&policy.own_listeners);
    let narrowed =
        shortfall.narrowed.iter().chain(beyond.filter(|rule| rule.permits()).map(|rule| &rule.name));
    let stricter = [
        naming(
            "there is no trash, so files that these rules would keep cannot be deleted, renamed or truncated (an `allow` rule ahead of them deletes for good)",
            &shortfall.unkept,
        ),
        naming("rules that may allow less than they say", narrowed),
        (!version.lets_files_move()).then(|| "files cannot be moved or linked between folders".to_owned()),
    ];
    gaps.into_iter()
        .flatten()
        .map(Notice::gap)
        .chain(stricter.into_iter().flatten().map(Notice::warning))
        .collect()
}
