//! The end of a command: what it left, and what was kept for nothing.

use std::sync::Arc;

use agentsh_base::path::beneath;
use rustix::fs::{self, AtFlags};

use super::{Batch, Summary};
use crate::Result;
use crate::node::{Snapshot, Time};
use crate::trash::Missed;
use crate::trash::journal::{BatchHeader, JournalLine, Left, Part, Writer, payload};
use crate::trash::replay::Replay;
use crate::trash::step::Step;
use crate::tree::Finder;

impl Batch {
    /// Notes what the command has left at the paths that it changed, for `undo` to know it by.
    ///
    /// A later call looks only at paths that were touched again. What has changed at the others
    /// may be someone else's work.
    pub fn finish(&self) -> Summary {
        self.conclude(false)
    }

    /// As `finish`, for a command that has no process left, and so no open file. It also lets go
    /// of the copies of files that were opened for writing and not changed.
    pub fn close(&self) -> Summary {
        self.conclude(true)
    }

    fn conclude(&self, is_over: bool) -> Summary {
        let (writers, is_touched, missed) = {
            let mut state = self.state.lock();
            (state.writers.clone(), std::mem::take(&mut state.is_touched), std::mem::take(&mut state.missed))
        };
        let may_shrink = is_over && (!self.saved.lock().is_empty() || self.state.lock().summary.kept == 0);
        if !writers.is_empty() && (is_touched || may_shrink) {
            // Without these records, `undo` asks for --force.
            let _ = self.note_results(&writers, may_shrink);
        }
        self.report();
        let mut finder = Finder::default();
        let (lost, intact) = missed.into_iter().partition::<Vec<_>, _>(|kept| {
            kept.loss.is_removal()
                || finder.stat(&kept.path).is_none_or(|now| Snapshot::of(&now) != kept.meta.look())
        });
        let mut state = self.state.lock();
        state.missed.extend(intact);
        let missed = lost.into_iter().filter_map(|kept| Some(Missed { why: kept.missed?, path: kept.path }));
        let evictions = std::mem::take(&mut state.summary.evictions);
        Summary { missed: missed.collect(), evictions, ..state.summary.clone() }
    }

    fn report(&self) {
        let cost = std::mem::take(&mut self.state.lock().unreported);
        if cost > 0 {
            self.trash.note_growth(cost);
        }
    }

    fn part(&self, writer: &Writer) -> Part {
        let header = BatchHeader { base: writer.store.base().to_vec(), ..self.header.clone() };
        Part { store: writer.store.clone(), id: self.id.clone(), header }
    }

    fn note_results(&self, writers: &[Arc<Writer>], drops_unchanged: bool) -> Result<()> {
        let step = Step::read(writers.iter().map(|writer| self.part(writer)).collect())?;
        let replay = Replay::of(&step);
        let mut paths = replay.paths();
        {
            let settled = &mut self.state.lock().settled;
            paths.retain(|path| settled.insert(self.hash(path)));
        }
        let (mut finder, mut records) =
            (Finder::default(), Vec::from_iter(writers.iter().map(|_| Vec::new())));
        let nearest = |path: &[u8]| {
            let holding =
                writers.iter().enumerate().filter(|(_, it)| beneath(path, it.store.base()).is_some());
            holding.max_by_key(|(_, writer)| writer.store.base().len()).map(|(index, _)| index)
        };
        for path in paths {
            if let Some((stat, index)) = finder.stat(&path).zip(nearest(&path)) {
                records[index].push(JournalLine::Left(Left {
                    path,
                    at: Time::now(),
                    look: Some(Snapshot::of(&stat)),
                }));
            }
        }
        writers.iter().zip(records).try_for_each(|(writer, records)| writer.append(&records))?;
        // All that it made was temporary.
        let is_gone = |path: &Vec<u8>| finder.stat(path).is_none();
        if drops_unchanged && replay.fates.is_empty() && replay.slots.keys().all(is_gone) {
            let last = step.last_numbers.get(&self.id).copied().unwrap_or_default();
            return writers.iter().try_for_each(|writer| writer.append(&[JournalLine::Undone(last)]));
        }
        for (name, fate) in replay.fates.iter().filter(|_| drops_unchanged) {
            let Some(now) = replay.unchanged(name, fate, &mut finder) else { continue };
            for version in &fate.versions {
                let Some(writer) = writers.iter().find(|writer| writer.store == version.part.store) else {
                    continue;
                };
                let (number, has_times) = (version.kept.number, version.kept.meta.modified == now.modified);
                writer.append(&[if has_times {
                    JournalLine::Gone(number)
                } else {
                    JournalLine::Same(number)
                }])?;
                let _ = fs::unlinkat(&writer.folder, payload(number), AtFlags::empty());
            }
        }
        Ok(())
    }
}

impl Drop for Batch {
    /// A command that changed nothing after all leaves no folder behind.
    fn drop(&mut self) {
        let state = std::mem::take(self.state.get_mut());
        let parts: Vec<_> = state.writers.iter().map(|writer| self.part(writer)).collect();
        let is_small = state.last_number <= 100 || state.summary.kept == 0;
        drop(state);
        for part in parts.iter().filter(|_| is_small) {
            let _ = part.tidy(&self.trash);
        }
    }
}
