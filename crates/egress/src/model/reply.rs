//! Passes a model's reply on as it comes, and restores the markers in its tool calls.
//!
//! An event whose text ends in what may be the beginning of a marker waits, with those behind it, until
//! that is known. The value then goes into that event. So no event is added, dropped or moved, and a reply
//! without markers passes byte for byte.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::io;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use hyper::HeaderMap;

use super::CallLog;
use super::events::{self, Channel, Delta, Payload};
use super::frames::Frames;
use super::json::{self, Edit, Json, JsonNode};
use super::restore::{Syntax, Unmasked, Unmasker};
use crate::agent::Agent;
use crate::proxy::body::BodyFilter;

pub struct ModelReply {
    agent: Arc<Agent>,
    entry: CallLog,
    frames: Frames,
    queue: VecDeque<SseEvent>,
    /// How many events have left the queue, and how many bytes are in it.
    passed: usize,
    queued: usize,
    /// How much of the unfinished frame has gone out already, and whether a marker keeps more from going.
    early: usize,
    has_marker: bool,
    announced: HashMap<Channel, Payload>,
    open: BTreeMap<Channel, OpenChannel>,
    restored: BTreeSet<String>,
}

struct SseEvent {
    bytes: Vec<u8>,
    sent: usize,
    edits: Vec<Edit>,
    /// How many of its fragments are not settled.
    waiting: usize,
}

struct OpenChannel {
    restorer: Unmasker,
    /// The fragments that are not settled: each one's event, and its place in that.
    fragments: Vec<(usize, Range<usize>)>,
}

impl ModelReply {
    pub fn new(entry: CallLog) -> Self {
        Self {
            agent: Arc::clone(&entry.agent),
            entry,
            frames: Frames::default(),
            queue: VecDeque::new(),
            passed: 0,
            queued: 0,
            early: 0,
            has_marker: false,
            announced: HashMap::new(),
            open: BTreeMap::new(),
            restored: BTreeSet::new(),
        }
    }

    fn take(&mut self, frame: Vec<u8>) {
        let number = self.passed + self.queue.len();
        let sent = std::mem::take(&mut self.early);
        self.queue.push_back(SseEvent { bytes: Vec::new(), sent, edits: Vec::new(), waiting: 0 });
        let payload = self.frames.payload(&frame);
        let mut is_last = payload.trim_ascii() == b"[DONE]";
        if let Ok(json) = Json::parse(&payload) {
            for piece in events::read(json.root(), &mut self.entry.call.usage) {
                match piece {
                    Delta::Begin(channel, content) => drop(self.announced.insert(channel, content)),
                    Delta::Fragment(channel, content, node) => self.fragment(number, channel, content, node),
                    Delta::Whole(channel, content, node) => {
                        let edit = self.syntax(channel, content).and_then(|syntax| self.whole(syntax, node));
                        self.queue[number - self.passed].edits.extend(edit);
                    }
                    Delta::End(index) => self.end(|channel| channel.0 == index),
                    Delta::Last => is_last = true,
                }
            }
        }
        self.queued += frame.len();
        self.queue[number - self.passed].bytes = frame;
        self.entry.call.restored = self.restored.len() as u64;
        if is_last {
            self.close();
        }
    }

    /// `None` for what keeps its markers.
    fn syntax(&self, channel: Option<Channel>, content: Payload) -> Option<Syntax> {
        match channel.and_then(|channel| self.announced.get(&channel)).unwrap_or(&content) {
            Payload::Call(syntax) => Some(*syntax),
            Payload::Prose => self.agent.config.restores_text.then_some(Syntax::Text),
            Payload::Remote => None,
        }
    }

    fn whole(&mut self, syntax: Syntax, node: JsonNode<'_>) -> Option<Edit> {
        let mut restorer = Unmasker::new(syntax);
        let is_source = node.is_object() && syntax == Syntax::Json;
        restorer.push(&if is_source { String::from_utf8_lossy(node.raw()) } else { node.text() });
        match restorer.settle(&self.agent, true, &mut self.restored)? {
            Unmasked::Changed(text) => Some(if is_source { (node.span(), text) } else { node.set(&text) }),
            Unmasked::Unchanged => None,
        }
    }

    fn fragment(&mut self, number: usize, channel: Channel, content: Payload, node: JsonNode<'_>) {
        let Some(syntax) = self.syntax(Some(channel), content).filter(|_| node.is_string()) else { return };
        let open = self
            .open
            .entry(channel)
            .or_insert_with(|| OpenChannel { restorer: Unmasker::new(syntax), fragments: Vec::new() });
        open.restorer.push(&node.text());
        open.fragments.push((number, node.inside()));
        self.queue[number - self.passed].waiting += 1;
        self.settle(channel, false);
    }

    fn settle(&mut self, channel: Channel, is_last: bool) {
        let Some(open) = self.open.get_mut(&channel) else { return };
        let Some(mut settled) = open.restorer.settle(&self.agent, is_last, &mut self.restored) else {
            return;
        };
        for (number, place) in open.fragments.drain(..) {
            let event = &mut self.queue[number - self.passed];
            event.waiting -= 1;
            if let Unmasked::Changed(text) = &mut settled {
                event.edits.push((place, json::escape(&std::mem::take(text))));
            }
        }
    }

    fn end(&mut self, is_meant: impl Fn(&Channel) -> bool) {
        for channel in self.open.keys().copied().filter(is_meant).collect::<Vec<_>>() {
            self.settle(channel, true);
            self.open.remove(&channel);
        }
    }

    /// The call is logged before the client has the last event, since it may exit at once.
    fn close(&mut self) {
        self.end(|_| true);
        self.entry.call.restored = self.restored.len() as u64;
        self.entry.write();
    }

    fn release(&mut self, output: &mut Vec<u8>) {
        while let Some(event) = self.queue.pop_front_if(|event| event.waiting == 0) {
            (self.passed, self.queued) = (self.passed + 1, self.queued - event.bytes.len());
            output.extend_from_slice(
                json::apply(&event.bytes, event.edits).get(event.sent..).unwrap_or_default(),
            );
        }
    }
}

impl BodyFilter for ModelReply {
    fn push(&mut self, input: &mut Bytes, output: &mut Vec<u8>) -> io::Result<()> {
        self.frames.push(&std::mem::take(input));
        while let Some(frame) = self.frames.next() {
            self.take(frame);
        }
        self.release(output);
        // Nothing changes before the string that has the first marker.
        if !self.has_marker && self.queue.is_empty() {
            let more = self.frames.beginning().get(self.early..).unwrap_or_default();
            let may_hide_one = memchr::memmem::find(more, b"\\u").is_some();
            self.has_marker = may_hide_one || !self.agent.config.secrets.markers_in(more).is_empty();
            if !self.has_marker {
                output.extend_from_slice(more);
                self.early += more.len();
            }
        }
        self.frames.check_length(self.queued)
    }

    fn finish(&mut self, output: &mut Vec<u8>, _: Option<&mut HeaderMap>) -> io::Result<()> {
        if let Some(frame) = self.frames.rest() {
            self.take(frame);
        }
        self.close();
        self.release(output);
        Ok(())
    }
}
