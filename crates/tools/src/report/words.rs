//! A session's text, made safe to show.

use agentsh_audit::{Event, EventKind};
use agentsh_base::text::printable;

fn command_line(words: impl IntoIterator<Item: AsRef<[u8]>>) -> String {
    printable(&agentsh_base::text::command_line(words))
}

/// What an event is about.
pub fn target(event: &Event) -> String {
    let cut = if event.truncated { " …" } else { "" };
    if event.kind == EventKind::CommandStarted {
        let arguments = event.fields.get("args").and_then(|it| it.as_array()).into_iter().flatten();
        let words = [event.field("command")].into_iter().chain(arguments.filter_map(|it| it.as_str()));
        // A tool call's script, or the title of a step that is no command, is one word.
        return match words.collect::<Vec<_>>()[..] {
            [only] if event.fields.contains_key("step") => printable(only),
            ref words => command_line(words.iter().copied()),
        } + cut;
    }
    if crate::report::usage::is_model_call(event) {
        let usage = crate::report::UsageRow::of([event]);
        return printable(&format!("{} at {}, {}", event.field("model"), event.domain, usage.describe()));
    }
    if !event.argv.is_empty() {
        return command_line(event.argv.iter().map(String::as_str)) + cut;
    }
    let port = event
        .remote
        .rsplit_once(':')
        .filter(|_| !matches!(event.kind, EventKind::DnsQuery | EventKind::DnsRedirect));
    match [event.domain.as_str(), &event.remote, &event.path, event.field("target")] {
        ["", "", "", ""] => {
            let describe = |(name, value): (&String, &serde_json::Value)| match value {
                serde_json::Value::String(text) => format!("{name}={text}"),
                serde_json::Value::Array(items) if name == "files" => format!("{name}={}", items.len()),
                other => format!("{name}={other}"),
            };
            printable(&event.fields.iter().map(describe).collect::<Vec<_>>().join(" "))
        }
        ["", "", "", other] | ["", "", other, _] | ["", other, ..] => printable(other),
        [name, ..] => printable(&port.map_or(name.to_owned(), |(_, port)| format!("{name}:{port}"))),
    }
}

pub fn duration(ms: u64) -> String {
    match ms {
        ..1000 => format!("{ms} ms"),
        1000..60_000 => format!("{:.1} s", ms as f64 / 1000.0),
        60_000..3_600_000 => format!("{} min {} s", ms / 60_000, ms / 1000 % 60),
        _ => format!("{} h {} min", ms / 3_600_000, ms / 60_000 % 60),
    }
}

/// "1,234,567".
pub fn grouped(number: u64) -> String {
    match number {
        ..1000 => number.to_string(),
        _ => format!("{},{:03}", grouped(number / 1000), number % 1000),
    }
}
