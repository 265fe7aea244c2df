//! The thread that writes events in batches, so that recording one never waits for the disk.

use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::EventKind;
use crate::backlog::Backlog;
use crate::corruption::{self, OnCorruption};
use crate::event::Event;
use crate::fold::Deduplicator;
use crate::store::{Error, EventStore};
use crate::tally::Tally;

/// How long an event may wait for others to share its transaction.
const BATCH_DELAY: Duration = Duration::from_millis(50);
/// How often a loss that could not be recorded is tried again.
const RETRY: Duration = Duration::from_secs(1);

type Tap = Box<dyn Fn(&Event) -> bool + Send + Sync>;
type Done = Box<dyn FnOnce(Result<(), Arc<Error>>) + Send>;

#[derive(Default)]
struct Queue {
    events: Backlog,
    folder: Deduplicator,
    flushes: Vec<Done>,
    closed: bool,
}

impl Queue {
    fn unfold(&mut self, wanted: impl Fn(&Event) -> bool) {
        self.folder.take(wanted).into_iter().for_each(|(owner, event)| self.events.push(owner, event));
    }

    fn is_hurried(&self) -> bool {
        !self.flushes.is_empty() || self.closed
    }
}

#[derive(Default)]
struct WriterShared {
    queue: Mutex<Queue>,
    changed: Condvar,
}

/// The writing end of the audit log.
pub struct Log {
    shared: Arc<WriterShared>,
    path: PathBuf,
    pub(crate) keeper: u32,
    tap: OnceLock<Tap>,
}

impl Log {
    /// `keeper` is the user who gets to see the log's own events, such as a record of loss.
    pub fn open(path: &Path, keeper: u32, how: OnCorruption) -> Result<Self, Error> {
        let found = corruption::file_id(path);
        let store = EventStore::open(path)
            .and_then(|store| store.newest().map(|_| store))
            .or_else(|error| corruption::recover(error, found, how, keeper))?;
        let shared = Arc::<WriterShared>::default();
        let for_thread = Arc::clone(&shared);
        std::thread::Builder::new()
            .name("audit".to_owned())
            .spawn(move || write_batches(store, &for_thread, keeper, how))
            .map_err(|cause| Error::Create { path: path.to_owned(), cause })?;
        Ok(Self { shared, path: path.to_owned(), keeper, tap: OnceLock::new() })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Shows `tap` each event from now on, however far behind the disk is. Only those for which it
    /// returns true are stored. A log takes one tap.
    pub fn tap(&self, tap: impl Fn(&Event) -> bool + Send + Sync + 'static) {
        self.tap.get_or_init(|| Box::new(tap));
    }

    pub fn record(&self, owner: u32, event: Event) {
        if self.tap.get().is_some_and(|tap| !tap(&event)) {
            return;
        }
        let mut queue = self.shared.queue.lock();
        let before = (queue.events.is_empty(), queue.folder.due());
        match event.kind {
            EventKind::CommandFinished => queue.unfold(|repeat| repeat.command_id == event.command_id),
            EventKind::SessionDestroyed => queue.unfold(|repeat| repeat.session_id == event.session_id),
            _ => {}
        }
        if let Some(event) = queue.folder.offer(owner, event) {
            queue.events.push(owner, event);
        }
        if before != (queue.events.is_empty(), queue.folder.due()) {
            self.shared.changed.notify_one();
        }
    }

    /// Calls `done` once everything recorded so far is in the database, or has failed to get there.
    pub fn flush(&self, done: impl FnOnce(Result<(), Arc<Error>>) + Send + 'static) {
        self.shared.queue.lock().flushes.push(Box::new(done));
        self.shared.changed.notify_one();
    }
}

impl Drop for Log {
    fn drop(&mut self) {
        self.shared.queue.lock().closed = true;
        self.shared.changed.notify_one();
    }
}

/// Waits until there is something to write, or until `retry`.
fn await_work(shared: &WriterShared, retry: Option<Instant>) -> MutexGuard<'_, Queue> {
    let mut queue = shared.queue.lock();
    while queue.events.is_empty() && !queue.is_hurried() {
        let deadline = retry.into_iter().chain(queue.folder.due()).min();
        match deadline {
            None => shared.changed.wait(&mut queue),
            Some(deadline) if shared.changed.wait_until(&mut queue, deadline).timed_out() => break,
            Some(_) => {}
        }
    }
    queue
}

fn write_batches(mut store: EventStore, shared: &WriterShared, keeper: u32, how: OnCorruption) {
    // What could be neither stored nor added to the tally.
    let (mut lost, mut retry) = (0, None);
    loop {
        let mut queue = await_work(shared, retry);
        shared.changed.wait_while_for(&mut queue, |it| !it.is_hurried(), BATCH_DELAY);
        if queue.is_hurried() || queue.folder.due().is_some_and(|due| due <= Instant::now()) {
            queue.unfold(|_| true);
        }
        let (events, flushes) = (std::mem::take(&mut queue.events), std::mem::take(&mut queue.flushes));
        let closed = queue.closed;
        drop(queue);

        let events = events.into_events();
        let unwritten = lost + events.iter().map(|(_, event)| stands_for(event)).sum::<u64>();
        let outcome = write(&mut store, events, lost, keeper, how).map_err(Arc::new);
        lost = if outcome.is_err() && Tally::add(&store.path, unwritten).is_err() { unwritten } else { 0 };
        retry = outcome.is_err().then(|| Instant::now() + RETRY);
        flushes.into_iter().for_each(|done| done(outcome.clone()));
        if closed {
            return;
        }
    }
}

/// How many events are lost with this one.
fn stands_for(event: &Event) -> u64 {
    let lost = event.fields.get("count").filter(|_| event.kind == EventKind::AuditEventsLost);
    lost.and_then(|count| count.as_u64()).unwrap_or_else(|| event.times())
}

fn write(
    store: &mut EventStore,
    mut events: Vec<(u32, Event)>,
    lost: u64,
    keeper: u32,
    how: OnCorruption,
) -> Result<(), Error> {
    let mut tally = Tally::claim(&store.path);
    let lost = lost + tally.as_ref().map_or(0, |tally| tally.count);
    if lost > 0 {
        events.push((keeper, Event::new(EventKind::AuditEventsLost, "").with("count", lost)));
    }
    if events.is_empty() {
        return Ok(());
    }
    if let Err(error) = store.follow_replacement().and_then(|()| store.append(&events)) {
        // Recovery takes the tally's lock. Its count is then recorded twice.
        tally = None;
        *store = corruption::recover(error, store.file, how, keeper)?;
        store.append(&events)?;
    }
    if let Some(tally) = tally {
        tally.clear();
    }
    // Before any flush is answered, because a `run` exits then. What fails here is tried at the next
    // write, but a store that cannot be trimmed for corruption would grow without end.
    if let Err(error) = store.trim(keeper)
        && let Ok(new) = corruption::recover(error, store.file, how, keeper)
    {
        *store = new;
    }
    Ok(())
}
