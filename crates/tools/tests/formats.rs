//! What no short real session shows: used process ids, deep trees and awkward text.
#![allow(clippy::unwrap_used)]

use agentsh_audit::{Event, Verdict};
use agentsh_tools::report::{Report, Verbosity};

fn started(pid: i32, parent_pid: Option<i32>, word: &str) -> Event {
    let (command_id, argv) = ("cmd".to_owned(), vec![word.to_owned()]);
    Event { command_id, argv, pid: Some(pid), parent_pid, ..Event::new("execve", "s") }
}

#[test]
fn a_process_id_that_is_used_again_starts_a_new_branch() {
    let events = [
        started(1, None, "make"),
        started(2, Some(1), "sh"),
        started(3, Some(2), "cc"),
        started(4, Some(1), "other"),
        started(2, Some(1), "replaces-sh"),
        started(3, Some(4), "same-id"),
    ];
    let report = Report::new(&events, None, Vec::new());
    let tree: Vec<_> = report.commands[0].processes.iter().map(|it| (it.level, it.line.as_str())).collect();
    assert_eq!(tree, [(0, "make"), (1, "sh"), (2, "cc"), (2, "replaces-sh"), (1, "other"), (2, "same-id")]);
}

#[test]
fn a_very_deep_tree_gives_a_short_summary() {
    let events: Vec<Event> = (1..20_000).map(|pid| started(pid, Some(pid - 1), "again")).collect();
    let report = Report::new(&events, None, Vec::new());
    assert!(report.text(Verbosity::Summary).lines().count() < 40);
    assert!(report.text(Verbosity::Detailed).lines().all(|line| line.len() < 120));
}

#[test]
fn markdown_cannot_be_broken_out_of() {
    let markdown =
        Report::new(&[started(1, None, "``` a\\|b <i>")], None, Vec::new()).markdown(Verbosity::Detailed);
    assert!(
        markdown.contains("````text\n") && markdown.contains(r"| ```` '``` a\\u{7c}b <i>' ```` |"),
        "{markdown}"
    );
}

#[test]
fn steps_stand_under_their_command_with_their_refusals_files_hosts_and_tokens() {
    let event = |kind: &str, id: &str| Event { command_id: id.to_owned(), ..Event::new(kind, "s") };
    let step = |number: u32, kind: &str, line: &str| {
        let started = event("command_started", &format!("cmd.{number}")).with("command", line);
        started.with("step", number).with("kind", kind)
    };
    let call = |input: u64| event("model_call", "cmd").with("input_tokens", input).with("output_tokens", 5);
    let verdict = |decision: &str| {
        Some(Verdict {
            effective_decision: decision.to_owned(),
            rule: "mine".to_owned(),
            ..Verdict::default()
        })
    };
    let events = [
        event("command_started", "cmd").with("command", "agent"),
        call(1200),
        step(1, "helper", "git status"),
        step(2, "tool", "cat .env; rm old"),
        Event {
            path: "/w/.env".into(),
            operation: "read".into(),
            policy: verdict("deny"),
            ..event("file_open", "cmd.2")
        }
        .with("repeats", 3),
        Event { domain: "a.test".into(), policy: verdict("allow"), ..event("net_connect", "cmd.2") },
        event("files_changed", "cmd.2")
            .with("files", serde_json::json!([{"path": "/w/old", "change": "deleted"}])),
        call(u64::MAX),
    ];
    let report = Report::new(&events, None, Vec::new());
    let summary = &report.summary;
    assert_eq!([summary.commands, summary.steps, summary.denied, report.commands[0].denied], [1, 1, 3, 3]);
    assert_eq!([summary.usage.input_tokens, summary.usage.output_tokens], [u64::MAX, 10]);
    for text in [report.text(Verbosity::Summary), report.markdown(Verbosity::Summary)] {
        let expected = [
            "· 1 model call: 1,200 tokens in, 5 out",
            "step 2 (tool)  cat .env; rm old  [no end recorded, 3 denied]",
            "denied read /w/.env (rule=mine)",
            "deleted /w/old",
            "reached a.test",
            "· 1 model call: 18,446",
            "and 1 step that changed nothing",
        ];
        let lines: Vec<&str> = text.lines().skip_while(|line| !line.contains(expected[0])).take(7).collect();
        assert!(
            lines.len() == 7 && lines.iter().zip(expected).all(|(line, part)| line.contains(part)),
            "{text}"
        );
    }

    let filtered = Report::new(&events, Some(&Event::is_refusal), Vec::new());
    assert_eq!((filtered.commands[0].line.as_str(), filtered.commands[0].steps.len()), ("agent", 1));
}
