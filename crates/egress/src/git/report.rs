//! A refusal in the form of a server's `report-status`, which git prints beside each ref.

use agentsh_policy::Rule;
use hyper::Response;

use super::commands::{MAX_LINE, RefUpdates};
use crate::proxy::body::{self, Body};

const FLUSH: &[u8] = b"0000";
const MAX_REASON_CHARS: usize = 600;

fn write_line(output: &mut Vec<u8>, parts: &[&[u8]]) {
    let mut line = parts.concat();
    line.truncate(MAX_LINE - 4);
    output.extend_from_slice(format!("{:04x}", line.len() + 4).as_bytes());
    output.extend(line);
}

fn reason(rule: &Rule, operation: &str) -> String {
    if !rule.refuses() || rule.asks() {
        return "agentsh: another ref of this push was refused".to_owned();
    }
    let text = format!("agentsh: {operation} is denied by rule {}. {}", rule.name, rule.message);
    let words: Vec<&str> = text.split_whitespace().collect();
    words.join(" ").chars().filter(|it| !agentsh_base::text::is_active(*it)).take(MAX_REASON_CHARS).collect()
}

/// `None` if the client has not asked for a report, and so would take any reply for success.
pub fn rejection(commands: &RefUpdates, verdicts: &[Rule]) -> Option<Response<Body>> {
    if !commands.has("report-status") && !commands.has("report-status-v2") {
        return None;
    }
    let mut report = Vec::new();
    write_line(&mut report, &[b"unpack ok\n"]);
    for (command, rule) in commands.list.iter().zip(verdicts) {
        let reason = reason(rule, command.operation.name());
        write_line(&mut report, &[b"ng ", &command.name, b" ", reason.as_bytes(), b"\n"]);
    }
    report.extend_from_slice(FLUSH);
    if commands.has("side-band-64k") {
        let plain = std::mem::take(&mut report);
        plain.chunks(MAX_LINE - 5).for_each(|chunk| write_line(&mut report, &[b"\x01", chunk]));
        report.extend_from_slice(FLUSH);
    }
    Some(body::reply(hyper::StatusCode::OK, "application/x-git-receive-pack-result", report))
}
