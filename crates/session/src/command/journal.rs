//! What happened in one command, for its caller: refusals to tell it of, and its events.

use std::collections::HashMap;
use std::sync::Arc;

use agentsh_audit::Event;
use agentsh_base::text::lossy;
use agentsh_broker::{Asking, LivePolicy, Observer, Record, Subject};
use agentsh_policy::agents::{TELEMETRY_RULE, UPDATES_RULE};
use agentsh_policy::files::{FileTarget, Ops};
use agentsh_policy::{Consent, Decision};
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::probes::is_harmless;
use super::{Denial, EventCounts, explanation};
use crate::approvals::Approvals;
use crate::events::Recorder;

const MAX_DENIALS: usize = 100;
const MAX_EVENTS: usize = 1000;
/// A search that meets one rule a thousand times must leave room for the other rules.
const DENIALS_PER_RULE: usize = 20;
const LINES: usize = 8;
const LINES_PER_RULE: usize = 3;
const PRIVILEGE_TOOLS: [&str; 4] = ["sudo", "su", "doas", "pkexec"];
const MAX_TARGET_CHARS: usize = 300;

pub struct Journal {
    pub recorder: Recorder,
    approvals: Arc<Approvals>,
    policy: LivePolicy,
    /// Signalled at each new refusal.
    pub refused: Notify,
    keeps_events: bool,
    entries: Mutex<Entries>,
    /// For a step: the command whose caller hears of it.
    within: Option<Arc<Journal>>,
}

#[derive(Default)]
pub struct Entries {
    /// Distinct, and not yet handed out. The latest is last.
    pub denials: Vec<Denial>,
    /// Refusals of files and names that a program only tried, of which the caller hears if it then complains.
    pub probes: Vec<Denial>,
    /// What is added to the message, by rule, and by operation and top folder.
    advice: HashMap<(String, String), String>,
    pub events: Vec<String>,
    pub counts: EventCounts,
    /// A program that was allowed, and cannot do what it is for.
    pub powerless: Option<&'static str>,
    /// Whole lines about its steps.
    pub notes: String,
}

impl Journal {
    pub fn new(
        recorder: Recorder,
        approvals: Arc<Approvals>,
        policy: LivePolicy,
        keeps_events: bool,
    ) -> Self {
        let (refused, entries, within) = Default::default();
        Self { recorder, approvals, policy, refused, keeps_events, entries, within }
    }

    pub fn for_step(self: &Arc<Self>, number: u32, is_reported: bool) -> Self {
        let recorder = self.recorder.for_step(number);
        let journal = Self::new(recorder, Arc::clone(&self.approvals), Arc::clone(&self.policy), false);
        Self { within: is_reported.then(|| Arc::clone(self)), ..journal }
    }

    /// Keeps a step's lines for the command's caller.
    pub fn pass_on(&self, lines: &str) {
        self.within.iter().for_each(|command| command.entries.lock().notes += lines);
    }

    pub fn take_denials(&self) -> Vec<Denial> {
        std::mem::take(&mut self.entries.lock().denials)
    }

    pub fn has_denials(&self) -> bool {
        !self.entries.lock().denials.is_empty()
    }

    pub fn take(&self) -> Entries {
        std::mem::take(&mut self.entries.lock())
    }

    /// Returns the refusal, if it is one to tell of.
    pub fn enter(&self, record: &Record<'_>, token: Option<&str>) -> Option<Denial> {
        if record.rule.asks() {
            let rule =
                &if self.has_approver() { record.rule.unaskable() } else { record.rule.without_approver() };
            return self.enter(&Record { rule, ..*record }, token);
        }
        let event = self.recorder.describe(record, token);
        let is_quiet =
            record.rule.name == TELEMETRY_RULE || (record.rule.name == UPDATES_RULE && self.within.is_none());
        let record = &Record { probe: record.probe || is_quiet, ..*record };
        let denial = self.within.as_deref().unwrap_or(self).tally(record, &event);
        self.recorder.record_described(event);
        denial
    }

    fn tally(&self, record: &Record<'_>, event: &Event) -> Option<Denial> {
        let Entries { denials, events, counts, powerless, probes, advice, .. } = &mut *self.entries.lock();
        let count = match record.subject {
            _ if record.rule.refuses() => &mut counts.blocked,
            Subject::File => &mut counts.file,
            Subject::Network | Subject::Dns => &mut counts.network,
            _ => &mut counts.other,
        };
        *count += 1;
        if self.keeps_events && *count <= MAX_EVENTS as u64 {
            events.extend(serde_json::to_string(event));
        }
        if record.subject == Subject::Command && record.rule.permits() {
            let is_named = |name: &&str| {
                record.target.strip_suffix(name.as_bytes()).is_some_and(|folder| folder.ends_with(b"/"))
            };
            *powerless = powerless.or(PRIVILEGE_TOOLS.into_iter().find(is_named));
        }
        if !record.rule.refuses() || record.rule.name == TELEMETRY_RULE {
            return None;
        }
        let is_quiet = record.probe || is_harmless(record);
        let may_matter = record.subject == Subject::File || (record.subject == Subject::Dns && !record.probe);
        if is_quiet && !may_matter {
            return None;
        }
        let target = match (record.domain, lossy(&record.shown())) {
            (Some(name), address) if address.is_empty() => name.to_owned(),
            (Some(name), address) if !address.starts_with(name) => format!("{name} at {address}"),
            (_, target) => target,
        };
        let area = target.strip_prefix('/').and_then(|path| path.split('/').next()).unwrap_or_default();
        let advice = advice
            .entry((record.rule.name.clone(), format!("{} {area}", record.operation)))
            .or_insert_with(|| {
                let policy = Arc::clone(&self.policy.read());
                explanation::way_forward(record, &policy, &event.session_id).unwrap_or_default()
            });
        let denial = Denial {
            operation: record.operation.to_owned(),
            target: self.recorder.redactor().redact_str(&target).into_owned(),
            rule: record.rule.name.clone(),
            message: record.rule.message.clone() + advice,
            source: record.rule.origin.to_string(),
            approval: record.rule.decision == Decision::Approve,
            approval_timed_out: record.rule.approval.answer == Some(Consent::TimedOut),
        };
        if is_quiet {
            add_latest(probes, denial);
            return None;
        }
        if !denials.contains(&denial) {
            self.refused.notify_one();
        }
        add_latest(denials, denial.clone());
        Some(denial)
    }
}

/// Makes `denial` the latest, in place of an equal one, or if there is no room, of the one that was latest.
fn add_latest(denials: &mut Vec<Denial>, denial: Denial) {
    denials.retain(|old| *old != denial);
    let of_rule = denials.iter().filter(|it| it.rule == denial.rule).count();
    let replaced =
        denials.iter().rposition(|it| it.rule == denial.rule).filter(|_| of_rule >= DENIALS_PER_RULE);
    if let Some(index) = replaced.or((denials.len() >= MAX_DENIALS).then(|| denials.len() - 1)) {
        denials.remove(index);
    }
    denials.push(denial);
}

impl Observer for Journal {
    fn record(&self, record: Record<'_>) {
        self.enter(&record, None);
    }

    fn changed(&self, op: Ops, target: FileTarget<'_>) {
        self.recorder.changed(op, target);
    }

    fn kept(&self, record: Record<'_>, token: &str) {
        self.enter(&record, Some(token));
    }

    fn has_approver(&self) -> bool {
        self.approvals.has_approver()
    }

    fn ask(&self, record: Record<'_>) -> Asking {
        self.approvals.ask(&self.recorder, &record)
    }
}

/// The start of a name that a session chose, safe to show on a terminal.
pub fn printable(text: &str) -> String {
    match text.char_indices().nth(MAX_TARGET_CHARS) {
        Some((end, _)) => agentsh_base::text::printable(&text[..end]) + "...",
        None => agentsh_base::text::printable(text),
    }
}

/// The lines that tell an agent it was policy, and what to do instead. The last denial most often
/// explains a failure, so it always has the last line.
pub fn note(denials: &[Denial], session_id: &str) -> String {
    let Some((last, earlier)) = denials.split_last() else { return String::new() };
    let mut shown: Vec<&Denial> = Vec::new();
    for denial in earlier {
        let of_rule = shown.iter().chain([&last]).filter(|it| it.rule == denial.rule).count();
        if shown.len() + 1 < LINES && of_rule < LINES_PER_RULE {
            shown.push(denial);
        }
    }
    shown.push(last);
    let mut lines = String::new();
    if shown.len() < denials.len() {
        lines += &format!(
            "agentsh: some refusals are left out; see `agentsh events query --session {session_id} --decision deny`\n"
        );
    }
    for (index, Denial { operation, target, rule, message, source, .. }) in shown.iter().enumerate() {
        lines += &format!("agentsh: denied {operation} {} (rule={rule}) [{source}]", printable(target));
        if !message.is_empty() && !shown[index + 1..].iter().any(|it| it.message == *message) {
            lines += &format!(": {}", message.split_whitespace().collect::<Vec<_>>().join(" "));
        }
        lines.push('\n');
    }
    lines
}
