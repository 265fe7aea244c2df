//! The JSON that `exec --output json` prints. Optional fields that are empty or zero are left out.

use std::time::SystemTime;

use agentsh_audit::Event;
use agentsh_server::proto::{Exit, Outcome};
use serde_json::{Map, Value, json};

use crate::args::EventDetail;
use crate::exec::Request;

const SUMMARY_BLOCKED: usize = 25;

/// `captured` is the start of stdout and of stderr.
pub fn build(request: &Request, exit: &Exit, captured: &[Vec<u8>; 2], detail: EventDetail) -> Value {
    let mut envelope = json!({
        "command_id": exit.command_id,
        "session_id": exit.session_id,
        "timestamp": Event::time(SystemTime::now()),
        "request": request,
        "result": result(exit, captured),
        "events": events(exit, detail),
        "guidance": guidance(exit),
    });
    envelope["resources"] =
        pruned(json!({ "cpu_user_ms": exit.cpu_user_ms, "cpu_system_ms": exit.cpu_system_ms, "memory_peak_kb": exit.memory_peak_kb })).into();
    envelope
}

fn pruned(object: Value) -> Map<String, Value> {
    let Value::Object(mut fields) = object else { return Map::new() };
    fields.retain(|_, value| ![Value::Null, json!(false), json!(0), json!("")].contains(value));
    fields
}

fn result(exit: &Exit, [stdout, stderr]: &[Vec<u8>; 2]) -> Map<String, Value> {
    // The note goes where an agent is sure to look.
    let mut told = String::from_utf8_lossy(stderr).into_owned();
    let ours = [exit.note.as_str(), &exit.error].concat();
    if !ours.is_empty() && !told.is_empty() && !told.ends_with('\n') {
        told.push('\n');
    }
    let mut result = pruned(json!({
        "stdout": String::from_utf8_lossy(stdout),
        "stderr": told + &ours,
        "stdout_truncated": exit.stdout_total_bytes > stdout.len() as u64,
        "stderr_truncated": exit.stderr_total_bytes > stderr.len() as u64,
        "stdout_total_bytes": exit.stdout_total_bytes,
        "stderr_total_bytes": exit.stderr_total_bytes,
        "error": error(exit),
    }));
    result.insert("exit_code".to_owned(), exit.code.into());
    result.insert("duration_ms".to_owned(), exit.duration_ms.into());
    result
}

fn error(exit: &Exit) -> Option<Value> {
    match (exit.outcome(), exit.denials.first()) {
        (Outcome::Finished, _) => None,
        (Outcome::Denied, Some(denial)) => Some(json!({
            "code": if denial.approval { "E_APPROVAL_DENIED" } else { "E_POLICY_DENIED" },
            "message": "command denied by policy",
            "policy_rule": denial.rule,
            "context": pruned(json!({ "command": denial.target, "reason": denial.message, "policy_file": denial.source })),
        })),
        _ => Some(
            json!({ "code": "E_COMMAND_FAILED", "message": exit.error.trim_start_matches("agentsh: ").trim_end() }),
        ),
    }
}

fn events(exit: &Exit, detail: EventDetail) -> Map<String, Value> {
    let counts = exit.counts.unwrap_or_default();
    let all: Vec<Event> = exit.events.iter().filter_map(|text| serde_json::from_str(text).ok()).collect();
    let group = |event: &Event| match event.kind.split('_').next() {
        _ if event.policy.as_ref().is_some_and(|verdict| verdict.effective_decision == "deny") => {
            "blocked_operations"
        }
        Some("file" | "dir" | "symlink") => "file_operations",
        Some("net" | "dns" | "connect") => "network_operations",
        _ => "other",
    };
    let mut events = Map::new();
    for (name, count) in [
        ("file_operations", counts.file),
        ("network_operations", counts.network),
        ("blocked_operations", counts.blocked),
        ("other", counts.other),
    ] {
        let room = match (detail, name) {
            (EventDetail::All, _) | (EventDetail::Blocked, "blocked_operations") => usize::MAX,
            (EventDetail::Summary, "blocked_operations") => SUMMARY_BLOCKED,
            _ => 0,
        };
        let kept: Vec<&Event> = all.iter().filter(|event| group(event) == name).take(room).collect();
        if room > 0 && (kept.len() as u64) < count {
            events.insert("truncated".to_owned(), true.into());
        }
        if name != "other" || !kept.is_empty() {
            events.insert(name.to_owned(), json!(kept));
        }
        events.insert(format!("{name}_count"), count.into());
    }
    events
}

fn guidance(exit: &Exit) -> Map<String, Value> {
    pruned(match exit.denials.first().filter(|_| exit.code != 0) {
        Some(denial) => json!({
            "status": "blocked",
            "blocked": true,
            "reason": if denial.message.is_empty() { "denied by policy" } else { &denial.message },
            "policy_rule": denial.rule,
            "blocked_operation": denial.operation,
            "blocked_target": denial.target,
        }),
        None => {
            json!({ "status": if exit.code == 0 { "ok" } else { "failed" }, "retryable": exit.outcome() == Outcome::TimedOut })
        }
    })
}
