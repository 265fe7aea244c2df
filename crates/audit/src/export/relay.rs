//! Hands a user's events to the company's daemon, which alone may write its log and read its tokens.

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use ureq::http::StatusCode;

use super::http::SinkProtocol;
use super::settings::SinkEndpoint;
use crate::{Event, StoredEvent};

/// The field in which the daemon notes whose word it has for an event.
pub const REPORTED_BY: &str = "reported_by";
const URL: &str = "http://localhost/api/v1/events";
const MAX_REPLY_BYTES: u64 = 4096;

pub struct Relay;

pub fn endpoint(socket: &Path) -> SinkEndpoint {
    SinkEndpoint { url: URL.parse().ok(), socket: Some(socket.to_owned()), ..SinkEndpoint::default() }
}

/// ureq has no unix sockets. The daemon's answer is in its status alone.
pub fn post(socket: &Path, path: &str, body: &[u8], timeout: Duration) -> io::Result<StatusCode> {
    let mut stream = UnixStream::connect(socket)?;
    stream.set_read_timeout(Some(timeout)).and(stream.set_write_timeout(Some(timeout)))?;
    let head = format!(
        "POST {path} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\nContent-Type: application/json\r\nContent-Length: {}\r\n\r\n",
        body.len()
    );
    stream.write_all(&[head.as_bytes(), body].concat())?;
    let mut reply = Vec::new();
    stream.take(MAX_REPLY_BYTES).read_to_end(&mut reply)?;
    let status = reply.split(|&byte| byte == b' ').nth(1).unwrap_or_default();
    StatusCode::from_bytes(status).map_err(io::Error::other)
}

impl SinkProtocol for Relay {
    const NAME: &'static str = "daemon";

    /// What was reported once is not reported again, in case the daemon shares this store.
    fn encode(&self, events: &[StoredEvent]) -> Vec<u8> {
        let parsed = events.iter().filter_map(|stored| serde_json::from_str::<Event>(&stored.json).ok());
        let events: Vec<Event> = parsed.filter(|event| !event.fields.contains_key(REPORTED_BY)).collect();
        serde_json::json!({ "events": events }).to_string().into_bytes()
    }
}
