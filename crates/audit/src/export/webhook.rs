//! The `watchtower` webhook: a JSON array of events in each POST.

use super::http::SinkProtocol;
use crate::StoredEvent;

pub struct Webhook;

impl SinkProtocol for Webhook {
    const NAME: &'static str = "watchtower";

    fn encode(&self, events: &[StoredEvent]) -> Vec<u8> {
        let events: Vec<&str> = events.iter().map(|stored| stored.json.as_str()).collect();
        format!("[{}]", events.join(",")).into_bytes()
    }
}
