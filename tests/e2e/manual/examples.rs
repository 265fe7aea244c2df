//! The policies, configs and other YAML files that the reference shows.

use super::Page;
use crate::harness::{Machine, quote};

const CONFIG_KEYS: [&str; 6] = ["policies:", "server:", "audit:", "threat_feeds:", "package_checks:", "dlp:"];

fn has_key(example: &str, key: &str) -> bool {
    example.lines().any(|line| line.starts_with(key))
}

#[test]
fn every_policy_and_config_in_the_reference_loads() {
    let machine = Machine::new();
    machine
        .root("cd /etc/agentsh; openssl rand -hex 32 > audit.key; : > watched.txt; : > keys.yml; mkdir keys agents")
        .ok();
    let mut count = 0;
    let pages = Page::all_in("docs/reference");
    for (_, example) in pages.iter().flat_map(Page::blocks).filter(|(language, _)| *language == "yaml") {
        let (file, head, check) = match example {
            _ if example.starts_with("# keys.yml") => (
                "keys.yml",
                "",
                "chmod 600 keys.yml; echo 'auth: {api_key: {keys_file: keys.yml}}' > keyed.yml
                agentsh server --config keyed.yml --detach",
            ),
            _ if has_key(example, "programs:") => ("agents/mine.yml", "", "agentsh policy show --agent mine"),
            _ if has_key(example, "npm:") => ("registries.yml", "", "agentsh registries npm pypi"),
            _ if CONFIG_KEYS.iter().any(|key| has_key(example, key)) => {
                ("example.yml", "", "cd /workspace; agentsh run --config /etc/agentsh/example.yml -- true")
            }
            _ => (
                "example.yml",
                "version: 1\nname: example\n",
                "SSH_AUTH_SOCK=/tmp/agent agentsh policy check ./example.yml",
            ),
        };
        let text = quote(&format!("{head}{example}"));
        let swap = format!("cd /etc/agentsh; cp registries.yml /tmp; printf %s {text} > {file}");
        machine.root(&format!("{swap}; ({check}) && cp /tmp/registries.yml .")).ok();
        count += 1;
    }
    assert!(count > 15, "{count}");
}
