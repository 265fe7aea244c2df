//! The events that wait for the disk. When it cannot keep up, the session that floods it loses its
//! own events, and not those of the others.

use std::collections::HashMap;

use crate::EventKind;
use crate::event::Event;

/// Beyond this many unwritten events, only the quiet sessions' are kept.
const CROWDED: usize = 65_536;
/// Beyond this many, none is.
const FULL: usize = CROWDED + CROWDED / 2;
/// A session with fewer than this waiting is quiet.
const QUIET: usize = 4096;

struct BacklogShare {
    owner: u32,
    waiting: usize,
    lost: u64,
}

#[derive(Default)]
pub struct Backlog {
    events: Vec<(u32, Event)>,
    by_session: HashMap<String, BacklogShare>,
}

impl Backlog {
    pub fn is_empty(&self) -> bool {
        self.events.is_empty()
    }

    pub fn push(&mut self, owner: u32, event: Event) {
        if !self.by_session.contains_key(&event.session_id) {
            self.by_session.insert(event.session_id.clone(), BacklogShare { owner, waiting: 0, lost: 0 });
        }
        let Some(share) = self.by_session.get_mut(&event.session_id) else { return };
        // A command's start and end are no decisions, and a report cannot do without them.
        let limit = if share.waiting < QUIET || event.policy.is_none() { FULL } else { CROWDED };
        if self.events.len() < limit {
            share.waiting += 1;
            self.events.push((owner, event));
        } else {
            share.lost += event.times();
        }
    }

    /// The events, and then a record for each session that has lost some.
    pub fn into_events(self) -> Vec<(u32, Event)> {
        let losses =
            self.by_session.into_iter().filter(|(_, share)| share.lost > 0).map(|(session, share)| {
                (share.owner, Event::new(EventKind::AuditEventsLost, &session).with("count", share.lost))
            });
        let mut events = self.events;
        events.extend(losses);
        events
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Verdict;

    #[test]
    fn a_flood_loses_only_its_own_decisions_and_they_are_counted() {
        let decision = |session: &str| Event {
            session_id: session.to_owned(),
            policy: Some(Verdict::default()),
            ..Event::default()
        };
        let mut backlog = Backlog::default();
        (0..FULL).for_each(|_| backlog.push(1, decision("flood")));
        backlog.push(2, decision("quiet"));
        backlog.push(1, Event::new("command_finished", "flood"));
        let events = backlog.into_events();
        let [(_, quiet), (_, finished), (1, loss)] = &events[CROWDED..] else { panic!("{}", events.len()) };
        assert_eq!(
            [&quiet.session_id, &finished.kind.to_string(), &loss.session_id],
            ["quiet", "command_finished", "flood"]
        );
        assert_eq!(loss.fields["count"], FULL - CROWDED);
    }
}
