//! The thread that writes events in batches, so that recording one never waits for the disk.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use crate::event::Event;
use crate::store::{Error, Store};

/// Beyond this many unwritten events, new ones are counted instead of kept.
const BACKLOG: usize = 65_536;
/// How long an event may wait for others to share its transaction.
const BATCH_DELAY: Duration = Duration::from_millis(50);

type Done = Box<dyn FnOnce(Result<(), String>) + Send>;

#[derive(Default)]
struct Queue {
    events: Vec<(u32, Event)>,
    lost: u64,
    flushes: Vec<Done>,
    closed: bool,
}

#[derive(Default)]
struct Shared {
    queue: Mutex<Queue>,
    changed: Condvar,
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, Queue> {
        self.queue.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The writing end of the audit log.
pub struct Log {
    shared: Arc<Shared>,
    path: PathBuf,
}

impl Log {
    /// `keeper` is the user who gets to see the log's own events, such as a record of loss.
    pub fn open(path: &Path, keeper: u32) -> Result<Self, Error> {
        let store = Store::open(path)?;
        let shared = Arc::<Shared>::default();
        let for_thread = Arc::clone(&shared);
        std::thread::Builder::new()
            .name("audit".to_owned())
            .spawn(move || write_batches(store, &for_thread, keeper))
            .map_err(|cause| Error::Create { path: path.to_owned(), cause })?;
        Ok(Self { shared, path: path.to_owned() })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn record(&self, owner: u32, event: Event) {
        let mut queue = self.shared.lock();
        if queue.events.len() >= BACKLOG {
            queue.lost += 1;
            return;
        }
        queue.events.push((owner, event));
        if queue.events.len() == 1 {
            self.shared.changed.notify_one();
        }
    }

    /// Calls `done` once everything recorded so far is in the database, or has failed to get there.
    pub fn flush(&self, done: impl FnOnce(Result<(), String>) + Send + 'static) {
        self.shared.lock().flushes.push(Box::new(done));
        self.shared.changed.notify_one();
    }
}

impl Drop for Log {
    fn drop(&mut self) {
        self.shared.lock().closed = true;
        self.shared.changed.notify_one();
    }
}

fn write_batches(mut store: Store, shared: &Shared, keeper: u32) {
    let unhurried = |queue: &mut Queue| queue.flushes.is_empty() && !queue.closed;
    loop {
        let idle =
            shared.changed.wait_while(shared.lock(), |queue| queue.events.is_empty() && unhurried(queue));
        let waited = shared.changed.wait_timeout_while(
            idle.unwrap_or_else(PoisonError::into_inner),
            BATCH_DELAY,
            unhurried,
        );
        let Queue { mut events, lost, flushes, closed } =
            std::mem::take(&mut *waited.unwrap_or_else(PoisonError::into_inner).0);
        let recorded = events.len() as u64;
        if lost > 0 {
            events.push((keeper, Event::new("audit_events_lost", "").with("count", lost)));
        }
        let outcome =
            if events.is_empty() { Ok(()) } else { store.append(&events).map_err(|cause| cause.to_string()) };
        if outcome.is_err() {
            shared.lock().lost += lost + recorded;
        }
        flushes.into_iter().for_each(|done| done(outcome.clone()));
        if closed {
            return;
        }
    }
}
