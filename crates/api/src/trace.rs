//! W3C trace context.

use agentsh_session::Error;

use crate::arguments::Arguments;

/// `text` as version 00 spells it, if it is a valid `traceparent`.
pub fn normalize(text: &str) -> Option<String> {
    let text = text.trim().to_ascii_lowercase();
    let parts: Vec<&str> = text.split('-').collect();
    let [version, trace, span, flags, ref more @ ..] = parts[..] else { return None };
    let is_hex =
        |(part, length): (&str, usize)| part.len() == length && part.bytes().all(|it| it.is_ascii_hexdigit());
    let is_valid = [(version, 2), (trace, 32), (span, 16), (flags, 2)].into_iter().all(is_hex)
        && [trace, span].iter().all(|id| id.bytes().any(|digit| digit != b'0'))
        && version != "ff"
        && (more.is_empty() || version != "00");
    is_valid.then(|| format!("00-{trace}-{span}-{flags}"))
}

/// From `{traceparent}`, or from `{trace_id, span_id, trace_flags}`.
pub fn from_arguments(arguments: &Arguments) -> Result<String, Error> {
    let given = match arguments.text("traceparent")? {
        Some(whole) => whole.to_owned(),
        None => {
            let made_up = format!("{:016x}", uuid::Uuid::new_v4().as_u64_pair().1);
            let span = arguments.text("span_id")?.unwrap_or(&made_up);
            format!(
                "00-{}-{span}-{}",
                arguments.required("trace_id")?,
                arguments.text("trace_flags")?.unwrap_or("01")
            )
        }
    };
    normalize(&given).ok_or_else(|| {
        Error::Invalid(
            "a trace id is 32 hex digits, a span id 16 and the flags 2, and no id is all zeros".to_owned(),
        )
    })
}
