//! The pages that come from the code. `make docs` writes them.

use std::collections::BTreeSet;
use std::path::Path;
use std::process::Command;

use serde_json::Value;

use super::{PROJECT, Page};
use crate::packaging::output;

/// Many commands take these, so they are described once.
const COMMON: [&str; 5] = ["--server", "--client-timeout", "--config", "--help", "--version"];

fn agentsh(arguments: &[&str]) -> String {
    output(Command::new(env!("CARGO_BIN_EXE_agentsh")).args(arguments).env_clear())
}

#[track_caller]
fn hold(page: &str, text: &str) {
    if std::env::var_os("UPDATE_DOCS").is_some() {
        std::fs::write(Path::new(PROJECT).join(page), text).unwrap();
    }
    assert!(Page::read(page).text == text, "{page} is out of date; run `make docs`");
}

/// The entries under the headings of a help text, each as its heading, its name and its description.
fn entries(help: &str) -> Vec<(&str, String, String)> {
    let (mut heading, mut entries) = ("", Vec::<(&str, String, String)>::new());
    for line in help.lines().filter(|line| !line.trim().is_empty()) {
        if !line.starts_with(' ') {
            heading = line;
        } else if line.starts_with("        ") {
            entries.last_mut().into_iter().for_each(|entry| entry.2 += &format!(" {}", line.trim()));
        } else {
            let (name, text) = line.trim().split_once("  ").unwrap_or((line.trim(), ""));
            entries.push((heading, name.to_owned(), text.to_owned()));
        }
    }
    entries
}

/// `seen` holds the flags that have been described, which are from then on only named.
fn describe(command: &[&str], seen: &mut BTreeSet<String>, page: &mut String) {
    let help = agentsh(&[command, &["-h"]].concat());
    let entries = entries(&help);
    let mut children = entries.iter().filter(|it| it.0 == "Commands:" && it.1 != "help").peekable();
    if children.peek().is_some() {
        return children.for_each(|(_, name, _)| describe(&[command, &[name.as_str()]].concat(), seen, page));
    }
    let usage = help.lines().find_map(|line| line.strip_prefix("Usage: agentsh ")).unwrap();
    *page += &format!("\n## `{}`\n\n{}.\n", usage.replace(" [OPTIONS]", ""), help.lines().next().unwrap());
    let (mut list, mut named) = (String::new(), Vec::new());
    for (heading, name, text) in
        entries.iter().filter(|it| !it.1.split(' ').any(|word| COMMON.contains(&word)))
    {
        if !text.trim().is_empty() && seen.insert(format!("{name} {}", text.trim())) {
            list += &format!("- `{name}`: {}\n", text.trim().replace("=]", "]"));
        } else if name.starts_with('-') || *heading == "Operations:" {
            named.push(format!("`{}`", name.split(' ').find(|word| word.starts_with("--")).unwrap_or(name)));
        }
    }
    list.extend((!named.is_empty()).then(|| format!("- {}\n", named.join(", "))));
    page.extend((!list.is_empty()).then(|| format!("\n{list}")));
}

#[test]
fn commands_are_those_of_the_help_text() {
    let mut page = "# Commands\n\n`make docs` writes this page from `agentsh --help`. A flag that means the same in several \
        commands is described at the first.\nEvery command takes `--server unix:///PATH` for the daemon's socket, and \
        `--client-timeout` for how long to wait for it (30 s).\nThose that read the [config](config.md) take `--config FILE`.\n"
        .to_owned();
    describe(&[], &mut BTreeSet::new(), &mut page);
    hold("docs/reference/commands.md", &page);
}

/// The keys that a value of `schema` may have, or that each entry of it may have if it is a list.
fn keys<'a>(schema: &'a Value, root: &'a Value) -> Vec<(&'a String, &'a Value)> {
    if let Some(reference) = schema["$ref"].as_str() {
        return keys(root.pointer(&reference[1..]).unwrap(), root);
    }
    let choices = ["anyOf", "oneOf", "allOf"].into_iter().flat_map(|it| schema[it].as_array()).flatten();
    let inner = ["items", "then", "else"].into_iter().filter_map(|it| schema.get(it));
    let mut found: Vec<_> = schema["properties"].as_object().into_iter().flatten().collect();
    found.extend(choices.chain(inner).flat_map(|it| keys(it, root)));
    found.sort_by_key(|it| it.0);
    found.dedup_by_key(|it| it.0);
    found
}

fn list_keys(path: &str, schema: &Value, root: &Value, page: &mut String) {
    let found = keys(schema, root);
    let (plain, nested): (Vec<_>, Vec<_>) = found.iter().partition(|it| keys(it.1, root).is_empty());
    if !plain.is_empty() {
        let names: Vec<String> = plain.iter().map(|(name, _)| format!("`{name}`")).collect();
        *page += &format!(
            "- **{}:** {}\n",
            if path.is_empty() { "Top level" } else { &path[1..] },
            names.join(", ")
        );
    }
    nested.iter().for_each(|(name, inner)| list_keys(&format!("{path}.{name}"), inner, root, page));
}

#[test]
fn keys_and_routes_are_those_of_the_schemas() {
    let mut page = "# Keys and routes\n\n`make docs` writes this page from `agentsh policy schema`, which also has each key's \
        type, and from\n[`openapi.json`](../../proto/openapi.json). Some keys are [only accepted](config.md#keys-of-other-agentsh-daemons) \
        from files for other daemons.\n"
        .to_owned();
    for (title, kind) in [("Policy", "policy"), ("Config", "config")] {
        let schema: Value = serde_json::from_str(&agentsh(&["policy", "schema", kind])).unwrap();
        page += &format!("\n## {title} keys\n\n");
        list_keys("", &schema, &schema, &mut page);
    }
    page += "\n## REST routes\n\n";
    let api: Value = serde_json::from_str(&Page::read("proto/openapi.json").text).unwrap();
    for (path, methods) in api["paths"].as_object().unwrap() {
        for (method, route) in methods.as_object().unwrap() {
            let line = |summary| format!("- `{} {path}`: {summary}\n", method.to_uppercase());
            page.extend(route["summary"].as_str().map(line));
        }
    }
    hold("docs/reference/keys.md", &page);
}

#[test]
fn every_type_of_event_is_described() {
    let (page, source) =
        (Page::read("docs/reference/events.md").text, Page::read("crates/audit/src/kind.rs").text);
    let variants = source.split_once("enum EventKind {").unwrap().1.split_once("///").unwrap().0;
    let described: Vec<String> = page.split('`').map(|word| word.replace('_', "")).collect();
    let names: Vec<&str> = variants.split(',').map(str::trim).filter(|name| !name.is_empty()).collect();
    names.iter().for_each(|name| assert!(described.contains(&name.to_lowercase()), "{name}"));
    assert!(names.len() > 60, "{names:?}");
}
