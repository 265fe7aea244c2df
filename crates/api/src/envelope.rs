//! The JSON of a command's request and result, and of a session, as REST and the command line have
//! it. Optional fields that are empty or zero are left out.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use agentsh_audit::Event;
use agentsh_policy::keywords;
use agentsh_session::command::{CommandOutcome, CommandRequest, CommandResult};
use agentsh_session::{Error, SessionInfo};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

/// How much of each stream the API's JSON holds. The rest is paged.
pub const MAX_OUTPUT_BYTES: u64 = 1 << 20;
const SUMMARY_BLOCKED: usize = 25;

/// Which of a command's events its result holds.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum EventDetail {
    All,
    Summary,
    Blocked,
    None,
}

keywords!(
    EventDetail,
    "choice of events",
    [("all", Self::All), ("summary", Self::Summary), ("blocked", Self::Blocked), ("none", Self::None),]
);

/// A command as it is asked for, and as the reply repeats it.
#[serde_with::skip_serializing_none]
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ExecRequest {
    pub command: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub args: Vec<String>,
    pub argv0: Option<String>,
    pub timeout: Option<String>,
    pub working_dir: Option<String>,
    #[serde(skip_serializing)]
    pub env: BTreeMap<String, String>,
    #[serde(skip_serializing)]
    pub stdin: Option<String>,
    #[serde(skip_serializing)]
    pub include_events: Option<String>,
}

/// A time limit as `Start` has it.
pub fn milliseconds(limit: Duration) -> u64 {
    u64::try_from(limit.as_micros().div_ceil(1000)).unwrap_or(u64::MAX)
}

impl ExecRequest {
    pub fn detail(&self) -> Result<Option<EventDetail>, Error> {
        given(&self.include_events).map(str::parse).transpose().map_err(Error::Value)
    }

    /// The command, as yet without a session or a caller.
    pub fn start(&self) -> Result<CommandRequest, Error> {
        if self.command.is_empty() {
            return Err(Error::Invalid("no command was given".to_owned()));
        }
        let timeout = given(&self.timeout).map(humantime::parse_duration).transpose();
        let timeout = timeout
            .map_err(|cause| Error::Invalid(format!("the request's timeout is not a duration: {cause}")))?;
        let name = given(&self.argv0).unwrap_or(&self.command);
        Ok(CommandRequest {
            program: given(&self.argv0).map(|_| self.command.clone().into_bytes()).unwrap_or_default(),
            argv: [name].into_iter().chain(self.args.iter().map(String::as_str)).map(Into::into).collect(),
            working_dir: self.working_dir.clone().unwrap_or_default().into_bytes(),
            environment: agentsh_policy::environment::check_names(&self.env)?,
            timeout_ms: timeout.map_or(0, milliseconds),
            stdin: self.stdin.clone().unwrap_or_default().into_bytes(),
            ..Default::default()
        })
    }
}

fn given(field: &Option<String>) -> Option<&str> {
    field.as_deref().filter(|text| !text.is_empty())
}

pub fn session(session: &SessionInfo) -> Value {
    let mut described = json!({
        "id": session.id,
        "session_id": session.id,
        "state": session.state,
        "created_at": session.created_at,
        "workspace": session.workspace,
        "added_folders": session.added_folders,
        "policy": session.policy,
        "cwd": session.cwd,
        "project_root": session.project_root,
        "owner": session.owner,
        "mode": session.mode,
        "layers": session.layers,
        "notices": session.notices.iter().map(|notice| &notice.text).collect::<Vec<_>>(),
        "commands": session.commands,
        "selected": session.selected,
    });
    if !session.proxy_url.is_empty() {
        described["proxy_url"] = session.proxy_url.clone().into();
    }
    described
}

/// `captured` is the start of stdout and of stderr.
pub fn build(
    request: &ExecRequest,
    exit: &CommandResult,
    captured: &[Vec<u8>; 2],
    detail: EventDetail,
) -> Value {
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

fn result(exit: &CommandResult, [stdout, stderr]: &[Vec<u8>; 2]) -> Map<String, Value> {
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
    if exit.stdout_total_bytes > stdout.len() as u64 && stdout.len() as u64 <= MAX_OUTPUT_BYTES {
        let next =
            format!("agentsh output {} {} --offset {}", exit.session_id, exit.command_id, stdout.len());
        let page = json!({ "current_offset": 0, "current_limit": stdout.len(), "has_more": true, "next_command": next });
        result.insert("pagination".to_owned(), page);
    }
    result.insert("exit_code".to_owned(), exit.code.into());
    result.insert("duration_ms".to_owned(), exit.duration_ms.into());
    result
}

fn error(exit: &CommandResult) -> Option<Value> {
    match (exit.outcome, exit.denials.last()) {
        (CommandOutcome::Finished, _) => None,
        (CommandOutcome::Denied, Some(denial)) => Some(json!({
            "code": match (denial.approval_timed_out, denial.approval) {
                (true, _) => "E_APPROVAL_TIMEOUT",
                (false, true) => "E_APPROVAL_DENIED",
                (false, false) => "E_POLICY_DENIED",
            },
            "message": "command denied by policy",
            "policy_rule": denial.rule,
            "context": pruned(json!({ "command": denial.target, "reason": denial.message, "policy_file": denial.source })),
        })),
        _ => Some(json!({ "code": "E_COMMAND_FAILED", "message": exit.cause() })),
    }
}

fn events(exit: &CommandResult, detail: EventDetail) -> Map<String, Value> {
    let counts = exit.counts.unwrap_or_default();
    let all: Vec<Event> = exit.events.iter().filter_map(|text| serde_json::from_str(text).ok()).collect();
    let group = |event: &Event| match event.kind.to_string().split('_').next() {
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

fn guidance(exit: &CommandResult) -> Map<String, Value> {
    pruned(match exit.denials.last().filter(|_| exit.code != 0) {
        Some(denial) => json!({
            "status": "blocked",
            "blocked": true,
            "reason": if denial.message.is_empty() { "denied by policy" } else { &denial.message },
            "policy_rule": denial.rule,
            "blocked_operation": denial.operation,
            "blocked_target": denial.target,
        }),
        None => {
            json!({ "status": if exit.code == 0 { "ok" } else { "failed" }, "retryable": exit.outcome == CommandOutcome::TimedOut })
        }
    })
}
