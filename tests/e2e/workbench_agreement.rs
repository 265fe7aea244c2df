//! `policy explain` and the API's `policy/test` against the real kernel. `fixtures/agreement.py` makes
//! random policies.

use crate::egress::go_online;
use crate::harness::{Entry, Mode, Setup, User, quote};

/// How many policies each mode meets. `AGREEMENT_POLICIES` asks for a longer search.
const POLICIES: u32 = 8;

fn agree(mode: Mode, user: User, first_seed: u32) {
    let count = std::env::var("AGREEMENT_POLICIES").map_or(POLICIES, |count| count.parse().unwrap());
    let way = Setup::default().way_in(Entry::Native, user, mode);
    go_online(&way);
    let ran = way.outside(&format!("python3 -B /opt/test/agreement.py {} {first_seed} {count}", mode.name()));
    assert!(ran.code == 0, "{}", ran.stderr);
    let seen = ran.json();
    println!("{seen}");
    // Agreement is worth little unless both answers came up.
    for kind in ["file", "exec", "connect"] {
        for answer in ["allowed", "denied"] {
            assert!(seen[format!("{kind} {answer}")].as_u64() >= Some(3), "{seen}");
        }
    }
    assert!(seen["soft"].as_u64() >= Some(1), "{seen}");
}

#[test]
fn explain_agrees_with_the_brokers_and_landlock() {
    agree(Mode::Landlock, User::Dev, 1000);
}

#[test]
fn explain_agrees_with_the_fuse_workspace() {
    agree(Mode::Full, User::Root, 2000);
}

#[test]
fn explain_agrees_with_the_tracer() {
    agree(Mode::Ptrace, User::Dev, 3000);
}

#[test]
fn the_api_and_explain_and_a_session_give_the_same_answers() {
    let policy = "extends: agent-default
command_rules:
  - {name: no-two-words, commands: [touch], args_patterns: ['^a b$'], decision: deny}
  - {name: no-uname, commands: [uname], decision: deny}
file_rules: [{name: no-notes, paths: [/workspace/notes], decision: deny}]";
    let files =
        "echo x > notes; echo y > open; ln -s notes link; printf '#!/bin/uname\\n' > script; chmod +x script";
    for user in [User::Root, User::Dev] {
        let way = Setup { policy, files, ..Setup::default() }.way(Entry::Exec, user);
        let session = way.outside("cut -d' ' -f2 /tmp/created").stdout.trim().to_owned();
        for (operation, target, refusal) in [
            ("exec", "touch 'a b'", Some("no-two-words")),
            ("exec", "touch a 'b c'", None),
            ("exec", "env A=1 timeout 5 uname", Some("no-uname")),
            ("exec", "env A=1 timeout 5 id", None),
            ("exec", "./script", Some("no-uname")),
            ("read", "link", Some("no-notes")),
            ("read", "open", None),
        ] {
            let (asked, tried) = match operation {
                "exec" => ("exec".to_owned(), target.to_owned()),
                _ => (format!("file_{operation}"), format!("cat {target}")),
            };
            let body = serde_json::json!({ "session_id": session, "operation": asked, "path": target });
            let api = way
                .outside(&format!(
                    "curl -sS 127.0.0.1:18080/api/v1/policy/test --json {}",
                    quote(&body.to_string())
                ))
                .json();
            let explained = way
                .outside(&format!(
                    "agentsh policy explain --json --policy /opt/test/policy.yml {operation} {target}"
                ))
                .json();
            assert_eq!(api["rule"], explained["rule"], "{target}: {api}");
            assert_eq!(
                (api["decision"] == "deny", explained["allowed"] == false),
                (refusal.is_some(), refusal.is_some())
            );
            match refusal {
                Some(rule) => {
                    assert_eq!(api["rule"], rule);
                    way.refuses(&tried, rule);
                }
                None => _ = way.inside(&tried).ok(),
            }
        }
    }
}
