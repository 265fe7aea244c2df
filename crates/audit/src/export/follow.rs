//! The thread that feeds one sink from the store.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use serde::{Deserialize, Serialize};

use super::Error;
use super::provenance::Trailer;
use crate::files::{FileLock, folder_of, make_folder};
use crate::{Event, EventKind, EventStore, StoredEvent};

/// Other processes write the store too, so it is polled. The pause also gathers events into batches.
const POLL: Duration = Duration::from_millis(250);
const MAX_BACKOFF: Duration = Duration::from_secs(30);
/// A process that holds a sink for longer than this is left to deliver our events as well.
const TURN_WAIT: Duration = Duration::from_millis(100);
const BATCH: u32 = 512;
const TRIMMED_FIRST: &str = "the store was trimmed before they were delivered";

/// The last event that a sink has dealt with.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Cursor {
    pub sequence: i64,
    /// Tells when the store's numbers have come to mean other events. Empty just after a gap.
    pub id: String,
    pub timestamp: String,
}

impl Cursor {
    pub fn at(sequence: i64, event: &[u8]) -> Self {
        let Event { id, timestamp, .. } = serde_json::from_slice(event).unwrap_or_default();
        Self { sequence, id, timestamp }
    }

    pub fn of(stored: &StoredEvent) -> Self {
        Self::at(stored.sequence, stored.json.as_bytes())
    }
}

/// What became of the first `count` events of a batch.
#[derive(Default)]
pub struct Delivered {
    /// Zero if the sink has asked for a pause.
    pub count: usize,
    /// How many of them the receiver refused for good, and why.
    pub refused: Option<(u64, String)>,
}

/// Each round is `resume`, `deliver` and `commit`, under the lock. Another process may have had a
/// turn in between, so `resume` trusts only what is on disk.
pub trait Sink: Send {
    fn name(&self) -> &'static str;
    fn lock_path(&self) -> &Path;
    /// `None` for a sink that is new. `notes` takes events about anything amiss.
    fn resume(&mut self, store: &EventStore, notes: &mut Vec<Event>) -> Result<Option<Cursor>, Error>;
    fn deliver(&mut self, events: &[StoredEvent]) -> Result<Delivered, Error>;
    fn commit(&mut self, cursor: &Cursor) -> Result<(), Error>;
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct SinkMetrics {
    /// `file`, `watchtower` or `otlp`.
    pub name: &'static str,
    /// Events that this process delivered.
    pub sent: u64,
    /// Attempts that failed.
    pub failed: u64,
    /// Events that the receiver refused, or that were trimmed before their turn.
    pub dropped: u64,
    /// Events that are waiting.
    pub lag: u64,
    /// Why the last attempt failed, if it did.
    pub error: Option<String>,
}

pub struct SinkProgress {
    metrics: SinkMetrics,
    position: i64,
}

impl SinkProgress {
    pub fn metrics(&self, newest: Option<i64>) -> SinkMetrics {
        let lag = newest.and_then(|newest| u64::try_from(newest - self.position).ok());
        SinkMetrics { lag: lag.unwrap_or(0), ..self.metrics.clone() }
    }
}

#[derive(Default)]
pub struct Control {
    state: Mutex<ExportState>,
    changed: Condvar,
}

#[derive(Default)]
struct ExportState {
    running: usize,
    deadline: Option<Instant>,
}

impl Control {
    pub fn stop(&self, patience: Duration) {
        let mut state = self.state.lock();
        state.deadline.get_or_insert(Instant::now() + patience);
        self.changed.notify_all();
        self.changed.wait_while_for(&mut state, |state| state.running > 0, patience);
    }

    /// Waits for `span` or for the stop, whose deadline it returns.
    fn pause(&self, span: Duration) -> Option<Instant> {
        let mut state = self.state.lock();
        self.changed.wait_while_for(&mut state, |state| state.deadline.is_none(), span);
        state.deadline
    }
}

pub struct Follower {
    sink: Box<dyn Sink>,
    store: EventStore,
    keeper: u32,
    stamp: Trailer,
    progress: Arc<Mutex<SinkProgress>>,
    /// The newest event when there was last nothing to do.
    caught_up: Option<i64>,
}

impl Follower {
    pub(super) fn new(sink: Box<dyn Sink>, store: EventStore, keeper: u32, stamp: Trailer) -> Self {
        let metrics = SinkMetrics { name: sink.name(), ..SinkMetrics::default() };
        let progress = Arc::new(Mutex::new(SinkProgress { metrics, position: 0 }));
        Self { sink, store, keeper, stamp, progress, caught_up: None }
    }

    pub fn spawn(mut self, control: &Arc<Control>) -> std::io::Result<Arc<Mutex<SinkProgress>>> {
        let (progress, for_thread) = (Arc::clone(&self.progress), Arc::clone(control));
        let mut state = control.state.lock();
        std::thread::Builder::new().name(format!("audit-{}", self.sink.name())).spawn(move || {
            self.follow(&for_thread);
            drop(self);
            for_thread.state.lock().running -= 1;
            for_thread.changed.notify_all();
        })?;
        state.running += 1;
        Ok(progress)
    }

    fn follow(&mut self, control: &Control) {
        let (mut pause, mut backoff) = (Duration::ZERO, POLL);
        loop {
            let deadline = control.pause(pause);
            if deadline.is_some_and(|deadline| Instant::now() >= deadline) {
                return;
            }
            pause = match self.round() {
                Ok(more) => {
                    backoff = POLL;
                    if more { Duration::ZERO } else { POLL }
                }
                Err(cause) => {
                    self.note_failure(&cause);
                    backoff = MAX_BACKOFF.min(backoff * 2);
                    // A fleet that lost its collector at one moment must not return at one moment.
                    backoff.mul_f64(0.5 + fastrand::f64() / 2.0)
                }
            };
            if deadline.is_some() && !pause.is_zero() {
                return;
            }
        }
    }

    /// Delivers one batch, and says whether to go on at once.
    pub fn round(&mut self) -> Result<bool, Error> {
        let file = self.store.file;
        self.store.follow_replacement()?;
        self.caught_up = self.caught_up.filter(|_| file == self.store.file);
        let newest = self.store.newest()?;
        if self.caught_up == Some(newest) {
            return Ok(false);
        }
        let path = self.sink.lock_path();
        make_folder(folder_of(path)).map_err(Error::io("create", folder_of(path)))?;
        let Some(_turn) = FileLock::at(path, TURN_WAIT).map_err(Error::io("lock", path))? else {
            return Ok(false);
        };
        let cursor = self.resume()?;
        self.progress.lock().position = cursor.sequence;
        let mut batch = self.store.after(cursor.sequence, BATCH)?;
        batch.iter_mut().for_each(|stored| self.stamp.apply(stored));
        let Some(first) = batch.first() else {
            self.caught_up = Some(newest);
            self.progress.lock().metrics.error = None;
            return Ok(false);
        };
        if let Ok(missed @ 1..) = u64::try_from(first.sequence - cursor.sequence - 1) {
            let gap = gap(TRIMMED_FIRST).with("count", missed);
            self.record(
                gap.with("since", cursor.timestamp.as_str()).with("until", Cursor::of(first).timestamp),
            )?;
            self.sink.commit(&Cursor { sequence: first.sequence - 1, id: String::new(), ..cursor })?;
            self.progress.lock().metrics.dropped += missed;
            return Ok(true);
        }
        let Delivered { count, refused } = self.sink.deliver(&batch)?;
        let done @ [.., last] = &batch[..count] else { return Ok(false) };
        let (last, dropped) = (Cursor::of(last), refused.as_ref().map_or(0, |(count, _)| *count));
        // A receiver that refuses everything would refuse each record of that too, without end.
        let span = |gap: Event| {
            gap.with("since", Cursor::of(first).timestamp).with("until", last.timestamp.as_str())
        };
        if let Some((count, why)) = refused.filter(|_| !done.iter().all(is_about_a_sink)) {
            self.record(span(gap(&why).with("count", count)))?;
        }
        // Noise is trimmed from between other events.
        let missed = (last.sequence - cursor.sequence).cast_unsigned() - count as u64;
        if missed > 0 {
            self.record(span(gap(TRIMMED_FIRST).with("count", missed)))?;
        }
        self.sink.commit(&last)?;
        let mut progress = self.progress.lock();
        progress.position = last.sequence;
        progress.metrics.sent += count as u64 - dropped;
        progress.metrics.dropped += dropped + missed;
        progress.metrics.error = None;
        if last.sequence < newest || dropped + missed > 0 {
            return Ok(true);
        }
        self.caught_up = Some(last.sequence);
        Ok(false)
    }

    fn resume(&mut self) -> Result<Cursor, Error> {
        let mut notes = Vec::new();
        let cursor = self.sink.resume(&self.store, &mut notes)?;
        notes.into_iter().try_for_each(|note| self.record(note))?;
        let timestamp = match cursor {
            Some(cursor) if self.still_holds(&cursor)? => return Ok(cursor),
            Some(Cursor { timestamp, .. }) => {
                let gap = gap("the store was replaced, or lost its newest events");
                self.record(gap.with("since", timestamp.as_str()))?;
                timestamp
            }
            None => String::new(),
        };
        let sequence = match self.store.first_later_than(&timestamp)? {
            Some(next) => next - 1,
            None if timestamp.is_empty() => 0,
            // The clock has gone back. Sending twice is better than not at all.
            None => self.store.after(0, 1)?.first().map_or(0, |oldest| oldest.sequence - 1),
        };
        let cursor = Cursor { sequence, id: String::new(), timestamp };
        self.sink.commit(&cursor).map(|()| cursor)
    }

    fn still_holds(&self, cursor: &Cursor) -> Result<bool, Error> {
        let events = self.store.after(cursor.sequence - 1, 1)?;
        let Some(found) = events.first() else { return Ok(cursor.sequence == 0) };
        Ok(found.sequence > cursor.sequence || cursor.id.is_empty() || Cursor::of(found).id == cursor.id)
    }

    /// Straight into the store, so that a gap is on record before the cursor moves past it.
    fn record(&mut self, event: Event) -> Result<(), Error> {
        Ok(self.store.append(&[(self.keeper, event.with("sink", self.sink.name()))])?)
    }

    fn note_failure(&mut self, cause: &Error) {
        let mut progress = self.progress.lock();
        progress.metrics.failed += 1;
        let is_news = progress.metrics.error.replace(cause.to_string()).is_none();
        drop(progress);
        if is_news {
            // The store may be what is failing. The counters have it either way.
            let _ = self.record(Event::new(EventKind::AuditSinkFailed, "").with("reason", cause.to_string()));
        }
    }
}

fn gap(reason: &str) -> Event {
    Event::new(EventKind::AuditSinkGap, "").with("reason", reason)
}

fn is_about_a_sink(stored: &StoredEvent) -> bool {
    serde_json::from_str(&stored.json)
        .is_ok_and(|event: Event| matches!(event.kind, EventKind::AuditSinkFailed | EventKind::AuditSinkGap))
}
