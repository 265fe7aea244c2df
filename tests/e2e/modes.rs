//! The same allowed and refused cases in every mode and on every kind of host, held against the table
//! in `docs/reference/modes.md`. The cases are in `fixtures/modes.py`.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::harness::{Host, Machine, Mode, Ran, User};

const DOC: &str = include_str!("../../docs/reference/modes.md");
/// The daemon's user and the session's: root alone, a root daemon for another user, and no root at all.
const PAIRS: &str = "0:0 0:4242 4242:4242";

/// What the table promises in `mode`. A mode with no column has it all. A cell such as `ABI 4` holds from that Landlock on.
fn promised(mode: Mode, abi: u64) -> BTreeMap<String, bool> {
    let lines = DOC.lines().skip_while(|line| !line.starts_with("| Protection |"));
    let mut rows = lines
        .take_while(|line| !line.is_empty())
        .map(|line| line.split('|').map(str::trim).collect::<Vec<_>>());
    let column = rows.next().unwrap().iter().position(|title| title.trim_matches('`') == mode.name());
    assert_eq!(column.is_none(), matches!(mode, Mode::Full | Mode::Landlock | Mode::Ptrace));
    let holds = |cell: &str| match cell {
        "yes" => true,
        "no" => false,
        _ => abi >= cell.strip_prefix("ABI ").unwrap().parse().unwrap(),
    };
    rows.skip(1).map(|cells| (cells[1].to_owned(), column.is_none_or(|at| holds(cells[at])))).collect()
}

#[track_caller]
fn check(report: &Value, mode: Mode, abi: u64) {
    assert_eq!(report["mode"], mode.name(), "{report:#}");
    let cases = report["held"].as_object().unwrap();
    let seen: BTreeMap<_, _> = cases.iter().map(|(name, case)| (name.clone(), case[1] == true)).collect();
    assert_eq!(seen, promised(mode, abi), "{report:#}");

    let notices = report["notices"].to_string();
    for (name, case) in cases.iter().filter(|(_, case)| case[1] == false) {
        let is_named = case[0].as_str().unwrap().split('|').any(|words| notices.contains(words));
        assert!(is_named, "the session did not own up to lacking {name:?}: {report:#}");
    }
    let has = |layer: &str| report["layers"].as_array().unwrap().contains(&layer.into());
    assert_eq!(has("landlock"), abi > 0 && mode != Mode::Minimal, "{report:#}");
    assert_eq!((has("fuse"), has("ptrace")), (mode == Mode::Full, mode == Mode::Ptrace), "{report:#}");
}

/// Runs the cases for each of [`PAIRS`], and returns what `detect` told root.
#[track_caller]
fn conform(run: impl Fn(&str) -> Ran, asked: &str, expected: [Mode; 3]) -> Value {
    let detected = run("agentsh detect --output json");
    assert_eq!(detected.ok().stderr, "");
    let detected = detected.json();
    let ran = run(&format!("/usr/bin/python3 -BS /opt/test/modes.py {asked} {PAIRS}"));
    assert_eq!(ran.ok().stdout.lines().count(), expected.len(), "{ran:#?}");
    for (line, mode) in ran.stdout.lines().zip(expected) {
        check(
            &serde_json::from_str(line).unwrap(),
            mode,
            detected["capabilities"]["landlock_abi"].as_u64().unwrap(),
        );
    }
    detected
}

/// `detect` says that the host can do `mode`. With nothing asked for, sessions get that, less the overlay.
#[track_caller]
fn host_gets(host: Host, mode: Mode) -> Value {
    println!("-- {host:?}");
    let default = if mode == Mode::Full { Mode::Landlock } else { mode };
    let machine = Machine::on(host);
    let detected = conform(|script| machine.root(script), "auto", [default; 3]);
    assert_eq!(detected["security_mode"], mode.name(), "{detected:#}");
    let foretold = machine.sh(User::Dev, "agentsh detect --output json");
    assert_eq!(
        (foretold.ok().stderr.as_str(), &foretold.json()["security_mode"]),
        ("", &detected["security_mode"])
    );
    detected
}

#[test]
fn each_mode_that_is_asked_for_keeps_the_table() {
    for mode in [Mode::Full, Mode::Landlock, Mode::Ptrace, Mode::LandlockOnly, Mode::Minimal] {
        println!("-- {mode:?}");
        conform(|script| Machine::new().root(script), mode.name(), [mode; 3]);
    }
}

#[test]
fn default_docker_has_every_rule_with_no_added_capability() {
    let detected = host_gets(Host::DOCKER, Mode::Landlock);
    assert_eq!(detected["summary"]["unavailable"], serde_json::json!(["fuse", "cgroups"]), "{detected:#}");
}

#[test]
fn an_old_kernel_and_one_without_landlock_have_every_rule() {
    for host in [Host::LINUX_5_10, Host::NO_LANDLOCK] {
        assert_eq!(host_gets(host, Mode::Full)["capabilities"]["landlock"], false);
    }
}

#[test]
fn ptrace_takes_over_from_a_listener_that_is_taken_or_blocked() {
    // The first of these also has the oldest Landlock.
    for host in [Host("after-landlock-1"), Host::LISTENER_BLOCKED] {
        assert_eq!(host_gets(host, Mode::Ptrace)["capabilities"]["seccomp_user_notify"], false);
    }
}

#[test]
fn without_a_listener_or_ptrace_each_landlock_does_what_it_can() {
    for host in [Host::NO_INTERCEPTION, Host("after-landlock-1,ptrace"), Host("after-landlock-6,ptrace")] {
        host_gets(host, Mode::LandlockOnly);
    }
}

#[test]
fn a_host_with_nothing_gets_minimal_mode() {
    host_gets(Host::BARE, Mode::Minimal);
}

#[test]
fn gvisor_has_every_rule() {
    let detected = conform(|script| Machine::new().gvisor(script), "auto", [Mode::Ptrace; 3]);
    assert_eq!(detected["security_mode"], "ptrace", "{detected:#}");
}
