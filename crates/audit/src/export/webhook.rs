//! The `watchtower` webhook: a JSON array of events in each POST.

use ureq::http::StatusCode;

use super::http::{SinkProtocol, SinkReply};
use crate::StoredEvent;

pub struct Webhook;

impl SinkProtocol for Webhook {
    const NAME: &'static str = "watchtower";

    fn content_type(&self) -> &'static str {
        "application/json"
    }

    fn encode(&self, events: &[StoredEvent]) -> Vec<u8> {
        let events: Vec<&str> = events.iter().map(|stored| stored.json.as_str()).collect();
        format!("[{}]", events.join(",")).into_bytes()
    }

    /// No status of an unknown server is taken as leave to drop events.
    fn judge(&self, status: StatusCode, _: &[u8], _: u64) -> SinkReply {
        if status.is_success() { SinkReply::Taken } else { SinkReply::Retry }
    }
}
