//! The output of recent commands, for a caller whose reply was cut short. It is kept in memory only.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};

use agentsh_session::command::CommandResult;
use agentsh_session::{Error, Session};
use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::arguments::Arguments;

pub const MAX_STREAM_BYTES: u64 = 16 << 20;
const MAX_TOTAL_BYTES: usize = 64 << 20;
const MAX_COMMANDS: usize = 1000;
const DEFAULT_PAGE: usize = 64 << 10;
const MAX_PAGE: usize = 4 << 20;

struct OutputEntry {
    session: Weak<Session>,
    command_id: String,
    streams: [Vec<u8>; 2],
    totals: [u64; 2],
}

/// Oldest first.
#[derive(Default)]
pub struct KeptOutput(Mutex<VecDeque<OutputEntry>>);

/// How much of `bytes` is left without a character that is cut short at its end.
pub fn whole_characters(bytes: &[u8]) -> usize {
    let tail = bytes.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
    let is_cut = str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
    bytes.len() - if is_cut { tail.len() } else { 0 }
}

impl KeptOutput {
    pub fn keep(&self, session: &Arc<Session>, exit: &CommandResult, mut streams: [Vec<u8>; 2]) {
        let (command_id, totals) =
            (exit.command_id.clone(), [exit.stdout_total_bytes, exit.stderr_total_bytes]);
        streams.iter_mut().for_each(Vec::shrink_to_fit);
        let mut kept = self.0.lock();
        kept.push_back(OutputEntry { session: Arc::downgrade(session), command_id, streams, totals });
        let size = |it: &OutputEntry| it.streams[0].len() + it.streams[1].len();
        let mut total: usize = kept.iter().map(size).sum();
        while total > MAX_TOTAL_BYTES || kept.len() > MAX_COMMANDS {
            total -= kept.pop_front().as_ref().map_or(total, size);
        }
    }

    pub fn forget(&self, session: &Session) {
        self.0.lock().retain(|it| !std::ptr::eq(it.session.as_ptr(), session));
    }

    pub fn page(&self, session: &Session, arguments: &Arguments) -> Result<Value, Error> {
        let (command_id, stream) =
            (arguments.required("command_id")?, arguments.text("stream")?.unwrap_or("stdout"));
        let index = ["stdout", "stderr"].iter().position(|name| *name == stream);
        let index = index.ok_or_else(|| Error::Invalid("`stream` must be stdout or stderr".to_owned()))?;
        let offset: usize = arguments.number("offset")?.unwrap_or(0);
        let limit =
            arguments.number("limit")?.filter(|&limit| limit > 0).unwrap_or(DEFAULT_PAGE).min(MAX_PAGE);

        let kept = self.0.lock();
        let found =
            kept.iter().find(|it| std::ptr::eq(it.session.as_ptr(), session) && it.command_id == command_id);
        let found = found.ok_or_else(|| Error::NotFound(format!("no output is kept for {command_id}")))?;
        let all = &found.streams[index];
        let rest = all.get(offset..).unwrap_or_default();
        let mut data = &rest[..rest.len().min(limit)];
        if data.len() < rest.len() && whole_characters(data) > 0 {
            data = &data[..whole_characters(data)];
        }
        let mut page = json!({
            "command_id": command_id,
            "stream": stream,
            "offset": offset,
            "limit": limit,
            "next_offset": offset + data.len(),
            "total_bytes": found.totals[index],
            "truncated": found.totals[index] > all.len() as u64,
            "data": String::from_utf8_lossy(data),
            "has_more": data.len() < rest.len(),
        });
        if str::from_utf8(data).is_err() {
            page["data_base64"] = base64::Engine::encode(&base64::prelude::BASE64_STANDARD, data).into();
        }
        Ok(page)
    }
}
