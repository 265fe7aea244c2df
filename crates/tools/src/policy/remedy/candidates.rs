//! Rules that might allow a refused operation, the narrowest first.

use agentsh_base::path::basename;
use agentsh_base::text::lossy;
use agentsh_policy::files::Ops;
use agentsh_policy::signals::signal_name;
use serde::Serialize;

use super::refusal::Refused;
use crate::policy::Opened;
use crate::policy::sections::distinct;
use crate::policy::text::{abbreviate, list, literal, scalar};
use agentsh_policy::question::Oracle;

const MAX_NAME_CHARS: usize = 32;

#[derive(Debug, Clone, Serialize)]
pub struct Addition {
    pub section: &'static str,
    /// One line of YAML.
    pub rule: String,
}

fn addition(section: &'static str, about: &str, selectors: &str, decision: &str) -> Addition {
    let name = lossy(basename(about.as_bytes())).to_ascii_lowercase();
    let words: Vec<&str> =
        name.split(|it: char| !it.is_ascii_alphanumeric()).filter(|it| !it.is_empty()).collect();
    let name: String = ["allow"]
        .into_iter()
        .chain(words)
        .collect::<Vec<_>>()
        .join("-")
        .chars()
        .take(MAX_NAME_CHARS)
        .collect();
    Addition { section, rule: format!("{{name: {name}, {selectors}, decision: {decision}}}") }
}

/// The pattern for one path, in the words that hold on another machine too.
fn pattern(path: &str, opened: &Opened<'_>) -> String {
    let short = abbreviate(path.as_bytes(), opened.context);
    let is_mistakable =
        short == path && path.starts_with("/workspace") && opened.context.workspace != b"/workspace";
    if is_mistakable { literal(path).replacen("/w", "/[w]", 1) } else { literal(&short) }
}

fn on_files(paths: &[&str], operations: &[&str], decision: &str, opened: &Opened<'_>) -> Addition {
    let selectors = format!(
        "paths: {}, operations: {}",
        list(paths.iter().map(|it| pattern(it, opened))),
        list(operations)
    );
    addition("file_rules", paths[0], &selectors, decision)
}

fn on_commands(refused: &Refused, opened: &Opened<'_>, oracle: Oracle<'_>) -> Option<Vec<Vec<Addition>>> {
    let Refused::Exec { path, argv, depth } = refused else { return None };
    let programs = oracle(&opened.policy, &refused.question(&opened.policy, oracle)?).ok()?.programs;
    // Blanks part the words of an entry.
    let entry = |path: &[u8]| pattern(&lossy(path), opened).replace(char::is_whitespace, "?");
    let named = |(typed, resolved): &(Vec<u8>, Vec<u8>)| {
        let other = (basename(typed) != basename(resolved)).then(|| entry(basename(typed)));
        [entry(resolved)].into_iter().chain(other)
    };
    let entries = [
        vec![entry(path.as_bytes())],
        programs.iter().take(1).flat_map(named).collect(),
        distinct(programs.iter().flat_map(named)),
        distinct(programs.iter().flat_map(|(typed, resolved)| [entry(resolved), entry(basename(typed))])),
    ];
    // If the program itself may run, it was the arguments that were refused.
    let bare =
        Refused::Exec { path: path.clone(), argv: argv.iter().take(1).cloned().collect(), depth: *depth };
    let arguments = match bare.verdict(&opened.policy, oracle) {
        Some(rule) if !rule.refuses() => {
            let exact = format!("^{}$", regex_syntax::escape(&argv.get(1..).unwrap_or_default().join(" ")));
            format!(", args_patterns: {}", list([exact.replace(r"\-", "-")]))
        }
        _ => String::new(),
    };
    let files: Vec<String> = programs.iter().map(|(_, resolved)| lossy(resolved)).collect();
    let reading = on_files(&files.iter().map(String::as_str).collect::<Vec<_>>(), &["read"], "allow", opened);
    // The first `allow` in a section can make it a list of all that may run, and `audit` does not.
    let rules = distinct(entries).into_iter().flat_map(|entries| {
        let selectors = format!("commands: {}{arguments}", list(entries));
        ["allow", "audit"].map(|decision| addition("command_rules", path, &selectors, decision))
    });
    let rules: Vec<Addition> = rules.collect();
    let with_reading = rules.iter().map(|rule| vec![rule.clone(), reading.clone()]);
    Some(
        rules
            .iter()
            .map(|rule| vec![rule.clone()])
            .chain([vec![reading.clone()]])
            .chain(with_reading)
            .collect(),
    )
}

pub fn of(refused: &Refused, opened: &Opened<'_>, oracle: Oracle<'_>) -> Vec<Vec<Addition>> {
    let network = |about: &str, selectors: String| addition("network_rules", about, &selectors, "allow");
    let singles = match refused {
        Refused::Exec { .. } => return on_commands(refused, opened, oracle).unwrap_or_default(),
        Refused::File { op, path, .. } => {
            // A delete that can be taken back is the smaller grant.
            let decision = if Ops::DELETE.contains(*op) { "soft_delete" } else { "allow" };
            vec![on_files(&[path], &[op.name()], decision, opened)]
        }
        Refused::Move { op, from, to, .. } => {
            let sets: [&[&str]; 4] = [
                &[op.name()],
                &[op.name(), "delete"],
                &["write", "create", "delete"],
                &["read", "write", "create", "delete"],
            ];
            sets.map(|operations| on_files(&[from, to], operations, "allow", opened)).into()
        }
        Refused::Lookup(name) => vec![network(name, format!("domains: {}", list([literal(name)])))],
        Refused::Connect { name, address, port } => {
            let named = name.as_ref().map(|name| format!("domains: {}, ", list([literal(name)])));
            let placed = address.map(|address| format!("cidrs: {}, ", list([address.to_string()])));
            let both = named.clone().zip(placed.clone()).map(|(named, placed)| named + &placed);
            let about = name.clone().or(address.map(|it| it.to_string())).unwrap_or_default();
            [named, both, placed]
                .into_iter()
                .flatten()
                .map(|it| network(&about, format!("{it}ports: [{port}]")))
                .collect()
        }
        Refused::Push(change) => {
            let selectors = format!(
                "repos: {}, refs: {}, operations: [{}]",
                list([literal(&change.repo.to_string())]),
                list([literal(&change.name)]),
                change.operation.name()
            );
            vec![addition("git_rules", &change.name, &selectors, "allow")]
        }
        Refused::Socket(op, name) => {
            let selectors = format!("paths: {}, operations: [{}]", list([pattern(name, opened)]), op.name());
            vec![addition("unix_socket_rules", name, &selectors, "allow")]
        }
        Refused::Signal(signal, target) => {
            let (name, signal) = (lossy(&target.name), signal_name(*signal).replace("signal ", ""));
            let selectors = format!(
                "signals: [{signal}], target: {{type: process, pattern: {}}}",
                scalar(&literal(&name))
            );
            vec![addition("signal_rules", &name, &selectors, "allow")]
        }
    };
    singles.into_iter().map(|single| vec![single]).collect()
}
