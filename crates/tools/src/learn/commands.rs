//! Command rules for the programs that were started.

use std::collections::{BTreeMap, BTreeSet};

use agentsh_base::text::is_in;

use crate::learn::HostFacts;
use crate::learn::names::escape;
use crate::learn::paths::{AccessKind, Paths};
use crate::learn::record::Activity;
use crate::learn::yaml::YamlRule;

/// Tools whose first argument chooses what they do.
const WITH_SUBCOMMANDS: &str = "apt apt-get aws bundle cargo docker gcloud gem gh git go helm kubectl make npm \
    pip pip3 pnpm podman poetry rustup terraform uv yarn";

fn base(path: &str) -> &str {
    // The shim's host keeps each real shell as NAME.real, and rules go on calling it NAME.
    let name = path.rsplit('/').next().unwrap_or(path);
    name.strip_suffix(".real").unwrap_or(name)
}

/// `python3.11` and `gcc-12` are replaced at the next upgrade.
fn unversioned(name: &str) -> String {
    let stem = name.trim_end_matches(|it: char| it.is_ascii_digit());
    let is_versioned = stem.len() < name.len() && stem.len() > 1 && stem.ends_with(['.', '-']);
    escape(if is_versioned { stem } else { name }) + if is_versioned { "[0-9]*" } else { "" }
}

/// The name that it was called by, if that is sure to lead to it. A caller may say anything there.
pub fn typed<'a>(facts: &HostFacts<'_>, program: &'a str, called: &'a str) -> &'a str {
    if base(called) != base(program) && (facts.locate)(called).as_deref() == Some(program) {
        called
    } else {
        program
    }
}

pub fn rules(
    record: &Activity,
    paths: &Paths<'_>,
    facts: &HostFacts<'_>,
    by_subcommand: bool,
) -> Vec<YamlRule> {
    let mut entries = BTreeMap::<String, BTreeSet<Option<&str>>>::new();
    for (program, calls) in &record.programs {
        // What the session builds gets a new name with each build, so it goes by where it is.
        let grant = paths.grant(program, AccessKind::Write);
        let is_built = grant.is_in_workspace() || record.files.get(program).is_some_and(|used| used.made);
        for (called, first) in calls {
            let entry =
                if is_built { grant.text() } else { unversioned(base(typed(facts, program, called))) };
            // A blank would start the arguments.
            let entry = entry
                .chars()
                .map(|it| if it.is_whitespace() { "?".repeat(it.len_utf8()) } else { it.into() });
            entries.entry(entry.collect()).or_default().insert(first.as_deref());
        }
    }

    let (mut rules, mut plain) = (Vec::new(), Vec::new());
    for (entry, firsts) in entries {
        let is_word =
            |word: &&str| !word.is_empty() && word.chars().all(|it| it.is_ascii_alphanumeric() || it == '-');
        let words: Option<Vec<&str>> = firsts.into_iter().map(|first| first.filter(is_word)).collect();
        match words.filter(|_| by_subcommand && is_in(WITH_SUBCOMMANDS, &entry)) {
            Some(words) => {
                let rule = YamlRule::named(&format!("allow-{entry}")).list("commands", [entry]);
                rules.push(rule.list("args_patterns", [format!("^({})( |$)", words.join("|"))]).allow());
            }
            None => plain.push(entry),
        }
    }
    if !plain.is_empty() {
        plain.sort_by_key(|entry| entry.contains('/'));
        rules.insert(0, YamlRule::named("allow-programs").list("commands", plain).allow());
    }
    rules
}
