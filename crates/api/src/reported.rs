//! Takes the events of a user's `agentsh run` into the daemon's log, and so to the company's sinks.

use std::time::SystemTime;

use agentsh_audit::Event;
use agentsh_audit::export::REPORTED_BY;
use agentsh_session::{Error, Peer};
use serde::Deserialize;

use crate::access::PeerOrigin;
use crate::arguments::Arguments;
use crate::server::ApiCall;

#[derive(Deserialize)]
struct EventBatch {
    events: Vec<Event>,
}

impl ApiCall {
    /// The user can say anything, so each event is stored as theirs and marked as their word.
    pub async fn take_report(&self, arguments: Arguments) -> Result<(), Error> {
        let uid = self.peer.user()?.uid;
        if !matches!(self.connection.origin, PeerOrigin::Known(Peer::User(_))) {
            return Err(Error::Refused("events are taken only on the daemon's socket".to_owned()));
        }
        let (EventBatch { events }, now) = (arguments.parse()?, SystemTime::now());
        for mut event in events {
            // A date in the future would keep the log from being trimmed by age.
            let time = humantime::parse_rfc3339(&event.timestamp).map_or(now, |time| time.min(now));
            event.timestamp = Event::time(time);
            if self.engine.is_anothers(uid, &event.session_id) {
                event.session_id += &format!("-of-{uid}");
            }
            self.engine.log().record(uid, event.with(REPORTED_BY, uid));
        }
        self.engine.flush().await
    }
}
