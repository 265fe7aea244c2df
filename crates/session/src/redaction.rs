//! Keeps secrets out of audit events.

use std::borrow::Cow;

use agentsh_audit::{Event, EventKind};
use agentsh_base::text::lossy;
use agentsh_dlp::Redactor;
use serde_json::Value;

/// How much of a command line an event keeps.
const MAX_ARGV_BYTES: usize = 16 << 10;

fn mask(redactor: &Redactor, text: &mut String) {
    if let Cow::Owned(masked) = redactor.redact_str(text) {
        *text = masked;
    }
}

/// Masks all that a session can have put in an event, but its arguments.
pub fn scrub(redactor: &Redactor, event: &mut Event) {
    // The target of an approval may be a command line.
    if let (true, Some(Value::String(line))) = (
        matches!(event.kind, EventKind::ApprovalRequested | EventKind::ApprovalResolved),
        event.fields.get_mut("target"),
    ) {
        *line = lossy(&redactor.redact_argv(&[std::mem::take(line).into_bytes()], MAX_ARGV_BYTES).concat());
    }
    let fields = event
        .fields
        .values_mut()
        .filter_map(|value| if let Value::String(text) = value { Some(text) } else { None });
    let texts = [&mut event.path, &mut event.filename, &mut event.domain, &mut event.remote]
        .into_iter()
        .chain(fields);
    texts.filter(|text| !text.is_empty()).for_each(|text| mask(redactor, text));
}

/// The start of `argv` with its secrets masked, and whether that is less than all of it.
pub fn abridge(redactor: &Redactor, argv: &[Vec<u8>]) -> (Vec<String>, bool) {
    let (words, mut kept, mut room) =
        (redactor.redact_argv(argv, MAX_ARGV_BYTES), Vec::new(), MAX_ARGV_BYTES);
    for word in &words {
        kept.push(lossy(&word[..word.len().min(room)]));
        let Some(left) = room.checked_sub(word.len() + 1) else { return (kept, true) };
        room = left;
    }
    (kept, words.len() < argv.len())
}
