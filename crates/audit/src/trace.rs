//! W3C trace context, which ties events to a caller's trace.

use agentsh_base::digest::hex;

#[derive(Default)]
pub struct TraceContext {
    pub(crate) trace_id: Vec<u8>,
    pub(crate) span_id: Vec<u8>,
    pub(crate) flags: u8,
}

impl TraceContext {
    /// `None` unless it is a valid `traceparent`.
    pub fn parse(traceparent: &str) -> Option<Self> {
        let mut parts = traceparent
            .trim()
            .split('-')
            .map(|part| data_encoding::HEXLOWER_PERMISSIVE.decode(part.as_bytes()));
        let mut next = |length| parts.next()?.ok().filter(|bytes| bytes.len() == length);
        let (version, trace_id, span_id, flags) = (next(1)?[0], next(16)?, next(8)?, next(1)?[0]);
        let are_set = [&trace_id, &span_id].iter().all(|id| id.iter().any(|&byte| byte != 0));
        // Only later versions may have more parts.
        let is_valid = are_set && version != 0xff && (version > 0 || parts.next().is_none());
        is_valid.then_some(Self { trace_id, span_id, flags })
    }

    /// As version 00 has it.
    pub fn spell(&self) -> String {
        format!("00-{}-{}-{:02x}", hex(&self.trace_id), hex(&self.span_id), self.flags)
    }
}
