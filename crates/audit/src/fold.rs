//! Folds the repeats of a decision into one event, so that a loop which is refused a million times
//! costs the log a few lines.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::time::{Duration, Instant};

use crate::event::Event;

/// So many of each are stored as they are, with their own process and time.
const UNFOLDED: u32 = 10;
/// How many different decisions are followed at once.
const MAX_FOLLOWED: usize = 8192;
/// How long a repeat may wait for others.
pub const FOLD_DELAY: Duration = Duration::from_secs(1);

/// The repeats of one decision that are not yet stored.
struct Repeats {
    owner: u32,
    first: String,
    last: Event,
    count: u64,
}

#[derive(Default)]
pub struct Deduplicator {
    /// Keyed, so that a session cannot make one decision pass for another.
    hasher: RandomState,
    seen: HashMap<u64, u32>,
    waiting: HashMap<u64, Repeats>,
    since: Option<Instant>,
}

impl Deduplicator {
    /// All that an event says, but for its id, time and process. Every program that starts stays an
    /// event of its own, since others name it as their parent.
    fn key(&self, owner: u32, event: &Event) -> Option<u64> {
        let is_start = !event.argv.is_empty() && !event.is_refusal();
        let verdict = event.policy.as_ref().filter(|_| !is_start)?;
        let Event {
            kind,
            session_id,
            command_id,
            filename,
            argv,
            operation,
            path,
            domain,
            remote,
            fields,
            ..
        } = event;
        let (place, target) = ((owner, session_id, command_id), (operation, path, domain, remote));
        Some(self.hasher.hash_one((place, kind, filename, argv, target, fields, verdict)))
    }

    /// Gives the event back unless it is folded.
    pub fn offer(&mut self, owner: u32, event: Event) -> Option<Event> {
        let Some(key) = self.key(owner, &event) else { return Some(event) };
        if let Some(repeats) = self.waiting.get_mut(&key) {
            (repeats.last, repeats.count) = (event, repeats.count + 1);
            return None;
        }
        if self.seen.len() >= MAX_FOLLOWED {
            self.seen.clear();
        }
        let seen = self.seen.entry(key).or_default();
        if *seen < UNFOLDED || self.waiting.len() >= MAX_FOLLOWED {
            *seen = seen.saturating_add(1);
            return Some(event);
        }
        self.waiting.insert(key, Repeats { owner, first: event.timestamp.clone(), last: event, count: 1 });
        self.since.get_or_insert_with(Instant::now);
        None
    }

    /// When the repeats that wait should be stored.
    pub fn due(&self) -> Option<Instant> {
        self.since.map(|since| since + FOLD_DELAY)
    }

    /// One event for each decision that was repeated: the last, with how many it stands for.
    pub fn take(&mut self, wanted: impl Fn(&Event) -> bool) -> Vec<(u32, Event)> {
        let fold = |Repeats { owner, first, last, count }| match count {
            1 => (owner, last),
            _ => (owner, Event::with(last, "repeats", count).with("first_timestamp", first)),
        };
        let taken = self.waiting.extract_if(|_, repeats| wanted(&repeats.last));
        let mut events: Vec<_> = taken.map(|(_, repeats)| fold(repeats)).collect();
        events.sort_by(|a, b| a.1.timestamp.cmp(&b.1.timestamp));
        self.since = self.since.filter(|_| !self.waiting.is_empty());
        events
    }
}
