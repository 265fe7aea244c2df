//! What the log lacks of a session, from the records that it keeps of its own losses.

use std::collections::BTreeSet;

use agentsh_audit::{Event, EventKind};
use agentsh_base::text::{plural, printable};

use crate::report::row::number;

/// Takes the records of loss out of one session's events, and says what they mean.
pub fn take(events: &mut Vec<Event>) -> Vec<String> {
    let trims: Vec<Event> =
        events.extract_if(.., |event| event.kind == EventKind::AuditStoreTrimmed).collect();
    let losses: Vec<Event> =
        events.extract_if(.., |event| event.kind == EventKind::AuditEventsLost).collect();
    let sum =
        |records: &[Event], field| records.iter().filter_map(|it| number(it, field)).sum::<u64>() as usize;
    let mut gaps = Vec::new();
    let is_start =
        |event: &Event| event.kind == EventKind::SessionCreated && !event.fields.contains_key("resumed");
    if !events.is_empty() && !events.iter().any(is_start) {
        gaps.push("the start of the session has been trimmed from the log".to_owned());
    }
    if !trims.is_empty() {
        let refused = trims.iter().filter(|it| number(it, "refusals") > Some(0));
        let rules: BTreeSet<_> =
            refused.map(|it| printable(it.field("rule"))).filter(|it| !it.is_empty()).collect();
        let rules = Vec::from_iter(rules).join(", ");
        gaps.push(format!(
            "the log has trimmed at least {} of this session, with {}{}; no figure here counts them",
            plural(sum(&trims, "count"), "event"),
            plural(sum(&trims, "refusals"), "refusal"),
            if rules.is_empty() { rules } else { format!(" ({rules})") },
        ));
    }
    if !losses.is_empty() {
        let count = plural(sum(&losses, "count"), "event");
        gaps.push(format!(
            "{count} of this session came faster than the log could store them, and were lost"
        ));
    }
    gaps
}
