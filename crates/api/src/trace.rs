//! W3C trace context.

use agentsh_session::Error;

use crate::arguments::Arguments;

/// `text` as version 00 spells it, if it is a valid `traceparent`.
pub fn normalize(text: &str) -> Option<String> {
    agentsh_audit::TraceContext::parse(text).map(|context| context.spell())
}

/// From `{traceparent}`, or from `{trace_id, span_id, trace_flags}`.
pub fn from_arguments(arguments: &Arguments) -> Result<String, Error> {
    let given = match arguments.text("traceparent")? {
        Some(whole) => whole.to_owned(),
        None => {
            let made_up = format!("{:016x}", uuid::Uuid::new_v4().as_u64_pair().1);
            let span = arguments.text("span_id")?.unwrap_or(&made_up);
            let (trace, flags) = (arguments.required("trace_id")?, arguments.text("trace_flags")?);
            format!("00-{trace}-{span}-{}", flags.unwrap_or("01"))
        }
    };
    normalize(&given).ok_or_else(|| {
        Error::Invalid(
            "a trace id is 32 hex digits, a span id 16 and the flags 2, and no id is all zeros".to_owned(),
        )
    })
}
