//! One step: the records of all the batches that carry its command id.

use std::collections::{BTreeMap, HashMap};
use std::os::fd::OwnedFd;
use std::sync::Arc;

use super::journal::{Added, BatchHeader, BatchOrigin, JOURNAL, Kept, Left, Moved, Part, Phase, payload};
use super::{Filter, Loss, Trash};
use crate::Result;
use crate::node::{self, Meta, NodeKind, Time};

/// A loss on record, and the part that has it.
#[derive(Clone)]
pub(super) struct Item {
    pub part: Arc<Part>,
    pub kept: Kept,
    /// It has all that a restore needs. After a kill, a payload may have gone home already.
    pub is_held: bool,
    /// Its file's times were all that changed.
    pub is_same: bool,
}

impl Item {
    pub fn held(part: &Arc<Part>, kept: &Kept) -> Self {
        Self { part: part.clone(), kept: kept.clone(), is_held: true, is_same: false }
    }

    pub fn payload(&self) -> Option<OwnedFd> {
        node::hold(self.part.open().ok()?, &payload(self.kept.number)).ok()
    }

    /// A deleted file is kept as it is, so its other names and open descriptors still reach it.
    pub fn has_changed_since(&self) -> bool {
        let is_original = !self.kept.copied && self.kept.meta.kind == NodeKind::File;
        let now = is_original.then(|| self.payload()).flatten().and_then(|node| rustix::fs::fstat(node).ok());
        now.map(|stat| Meta::of(&stat))
            .is_some_and(|now| (now.size, now.modified) != (self.kept.meta.size, self.kept.meta.modified))
    }
}

pub(super) enum StepEvent {
    Lost(Item),
    Added(Added),
    Moved(Moved),
}

impl StepEvent {
    fn stamp(&self) -> (u64, Time) {
        match self {
            Self::Lost(Item { kept, .. }) => (kept.number, kept.at),
            Self::Added(added) => (added.number, added.at),
            Self::Moved(moved) => (moved.number, moved.at),
        }
    }
}

/// What no undo has dealt with yet. With an overlay a step has two batches, for different paths.
pub(super) struct Step {
    pub parts: Vec<Arc<Part>>,
    /// In the order in which they happened, batch by batch.
    pub events: Vec<StepEvent>,
    pub left: HashMap<Vec<u8>, Left>,
    /// The highest number in each batch.
    pub last_numbers: HashMap<String, u64>,
    pub latest: Time,
    pub phase: Option<Phase>,
    /// Its command still has a process.
    pub is_open: bool,
}

impl Step {
    /// There is at least one part.
    pub fn read(parts: Vec<Part>) -> Result<Self> {
        let parts: Vec<_> = parts.into_iter().map(Arc::new).collect();
        let (mut left, mut phase) = (HashMap::<Vec<u8>, Left>::new(), None);
        let mut batches = BTreeMap::<&str, (Vec<(StepEvent, bool)>, u64)>::new();
        for part in &parts {
            let contents = part.read()?;
            let (events, undone) = batches.entry(&part.id).or_default();
            let kept = contents.kept.iter().map(|kept| (kept, contents.holds(kept)));
            for (kept, is_held) in
                kept.chain(contents.noted.iter().map(|noted| (noted, noted.missed.is_none())))
            {
                let is_same = contents.same.contains(&kept.number);
                let mut item = Item { is_held, is_same, ..Item::held(part, kept) };
                let again = contents.again.get(&kept.number);
                if let Some(path) = again {
                    item.kept.path.clone_from(path);
                    item.kept.loss = if kept.loss == Loss::Deleted { Loss::Replaced } else { kept.loss };
                }
                events.push((StepEvent::Lost(item), again.is_some()));
            }
            events.extend(contents.added.into_iter().map(|added| (StepEvent::Added(added), false)));
            events.extend(contents.moved.into_iter().map(|moved| (StepEvent::Moved(moved), false)));
            (*undone, phase) = (contents.undone.max(*undone), phase.max(contents.phase));
            for (path, found) in contents.left {
                if left.get(&path).is_none_or(|known| known.at <= found.at) {
                    left.insert(path, found);
                }
            }
        }
        let (mut events, mut last_numbers) = (Vec::new(), HashMap::new());
        for (id, (mut own, undone)) in batches {
            own.sort_by_key(|(event, _)| event.stamp().0);
            last_numbers.insert(id.to_owned(), own.last().map_or(0, |(event, _)| event.stamp().0));
            let is_pending = |(event, is_again): &(StepEvent, bool)| *is_again || event.stamp().0 > undone;
            events.extend(own.into_iter().filter(is_pending).map(|(event, _)| event));
        }
        let latest = events.iter().map(|event| event.stamp().1).max().unwrap_or_default();
        let is_open = parts.iter().any(|part| part.is_open());
        Ok(Self { parts, events, left, last_numbers, latest, phase, is_open })
    }

    pub fn header(&self) -> &BatchHeader {
        &self.parts[0].header
    }

    pub fn is_command(&self) -> bool {
        self.header().origin == BatchOrigin::Command
    }
}

impl Trash {
    /// The parts of each step, newest first, with a time that none of its records is later than.
    pub(super) fn steps(&self, filter: &Filter) -> Result<Vec<(Time, Vec<Part>)>> {
        let mut steps = HashMap::<String, (Time, Vec<Part>)>::new();
        for part in self.select(filter)? {
            let Some(folder) = part.try_open()? else { continue };
            let Ok(journal) = node::lstat(folder, JOURNAL) else { continue };
            let (bound, parts) = steps.entry(part.header.command.clone()).or_default();
            // A filesystem's clock is coarser than ours.
            *bound = Time(journal.st_mtime.max(journal.st_ctime).saturating_add(3), 0).max(*bound);
            parts.push(part);
        }
        let mut steps: Vec<_> = steps.into_values().collect();
        steps.sort_by_key(|(bound, _)| std::cmp::Reverse(*bound));
        Ok(steps)
    }
}
