//! Holding a plan against the tree as it is now.

use std::collections::{BTreeMap, BTreeSet};

use agentsh_base::path::{self, above, beneath, components};
use rustix::fs::Stat;

use crate::Result;
use crate::node::{NodeKind, Snapshot, Time, is_folder};
use crate::trash::batch::sample;
use crate::trash::editor::staging_name;
use crate::trash::plan::UndoPlan;
use crate::trash::replay::PathState;
use crate::trash::restore::obstacle;
use crate::trash::step::Item;
use crate::trash::{Loss, Missed, Unrecoverable};
use crate::tree::Tree;

/// For how long after its last record a step that is still open is taken to have gone on writing.
const STILL_WRITING: i64 = 60;

/// The path of each piece of newer work, by the name whose return it holds up.
pub(super) type Conflicts = BTreeMap<Vec<u8>, Vec<u8>>;

impl UndoPlan {
    /// Whether what is at `path` is the step's own result. It looks into a folder if `deeply`.
    fn has_left(&self, tree: &Tree, path: &[u8], stat: &Stat, deeply: bool) -> Result<bool> {
        let (step, look) = (&self.step, Snapshot::of(stat));
        let left = step.left.get(path);
        // What an open step has left is on record only as of the last time that it stopped.
        let is_unsettled = step.is_open
            && left.is_none_or(|left| left.at < step.latest)
            && !matches!(self.replay.slots.get(path), Some((PathState::Vacant, _)));
        let until = match left {
            _ if is_unsettled => Time(step.latest.0.saturating_add(STILL_WRITING), 0),
            Some(left) => left.at,
            None => return Ok(false),
        };
        let is_recorded = left.is_some_and(|left| match left.look {
            Some(left) if deeply && is_folder(stat) => left.kind == NodeKind::Folder,
            left => left.is_none_or(|left| left == look),
        });
        if !is_recorded && (!is_unsettled || Time::changed(stat) > until) {
            return Ok(false);
        }
        let is_old = |(inner, stat): (&Vec<u8>, &Stat)| {
            let look = Snapshot::of(stat);
            look.modified <= until || step.left.get(inner).is_some_and(|left| left.look == Some(look))
        };
        // A killed edit may have left half a file, which is nobody's work.
        let staged = staging_name();
        let walk = || tree.walk(path, |inner, _| path::split(inner).1 != staged);
        Ok(!deeply || !is_folder(stat) || walk()?.iter().all(is_old))
    }

    /// Rules guard hidden folders such as `.git` by their names. What a step has put in one while it
    /// had another name must not come to lie there.
    pub(super) fn is_guarded(&self, name: &[u8], path: &[u8]) -> bool {
        let within = beneath(name, &self.step.header().workspace).unwrap_or(name);
        name != path && components(within).any(|name| name.starts_with(b"."))
    }

    /// Drops what cannot be done after all, and returns the newer work that is in the way of the rest.
    pub(super) fn check(&mut self, tree: &Tree) -> Result<Conflicts> {
        let (mut conflicts, mut hopeless) = (Conflicts::new(), BTreeMap::new());
        let mut vacate = |name: &Vec<u8>, is_back: &dyn Fn(&Stat) -> bool| {
            let Some(path) = self.replay.in_the_way(name) else { return Ok(()) };
            let returns = |folder: &[u8]| self.bring.contains_key(folder) || self.moves.contains_key(folder);
            let conflict = match tree.stat(&path)? {
                None if above(name).any(returns) => None,
                None => obstacle(tree, &path)?.map(<[u8]>::to_vec),
                Some(stat) if is_back(&stat) || self.has_left(tree, &path, &stat, true)? => None,
                Some(_) => Some(path),
            };
            conflicts.extend(conflict.map(|path| (name.clone(), path)));
            Ok::<_, crate::Error>(())
        };
        for (name, Item { kept, .. }) in self.bring.iter().filter(|(_, item)| item.is_held) {
            let merges = |stat: &Stat| is_folder(stat) && kept.meta.kind == NodeKind::Folder;
            vacate(name, &|stat| Snapshot::of(stat) == kept.meta.look() || merges(stat))?;
        }
        self.moves.keys().try_for_each(|name| vacate(name, &|_| false))?;
        for (name, versions) in self.versions.iter().filter(|(name, _)| !self.bring.contains_key(*name)) {
            let (path, last) = (self.replay.path_of(name), &versions[versions.len() - 1]);
            match tree.stat(&path)? {
                None if last.kept.loss.is_overwrite() => {
                    conflicts.extend(obstacle(tree, &path)?.map(|path| (name.clone(), path.to_vec())));
                }
                None => drop(hopeless.insert(name.clone(), Unrecoverable::Vanished)),
                Some(stat) if versions.iter().any(|it| it.kept.meta.look() == Snapshot::of(&stat)) => {}
                Some(stat) if self.has_left(tree, &path, &stat, false)? => {}
                Some(_) => drop(conflicts.insert(name.clone(), path)),
            }
        }
        for name in self.versions.keys().filter(|name| !self.has_prefix(tree, name)) {
            hopeless.entry(name.clone()).or_insert(Unrecoverable::Rewritten);
        }
        for (name, path) in &self.moves {
            match tree.stat(path)? {
                None => drop(hopeless.insert(name.clone(), Unrecoverable::Vanished)),
                Some(stat) if is_folder(&stat) && !self.is_guarded(name, path) => {}
                Some(stat) if self.has_left(tree, path, &stat, true)? => {}
                Some(_) => drop(conflicts.insert(name.clone(), path.clone())),
            }
        }
        for (name, why) in hopeless {
            self.versions.remove(&name);
            if why == Unrecoverable::Vanished {
                self.moves.remove(&name);
                conflicts.remove(&name);
            }
            self.changes
                .missed
                .extend((!self.optional.contains(&name)).then_some(Missed { path: name, why }));
        }
        let reverted: BTreeSet<_> = self.versions.values().flatten().map(|it| it.kept.inode).collect();
        for (name, item) in self.bring.iter().filter(|(name, _)| !self.optional.contains(*name)) {
            if !reverted.contains(&item.kept.inode) && item.has_changed_since() {
                self.changes.missed.push(Missed { path: name.clone(), why: Unrecoverable::ChangedSince });
            }
        }
        Ok(conflicts)
    }

    /// Adds the conflicts of taking away what the step has created.
    pub(super) fn check_created(&mut self, tree: &Tree, conflicts: &mut Conflicts) -> Result<()> {
        for (name, path) in std::mem::take(&mut self.created) {
            let Some(stat) = tree.stat(&path)? else { continue };
            // An edit removes only folders that it has emptied.
            let is_safe = is_folder(&stat) && !self.step.is_command();
            if !is_safe && !self.has_left(tree, &path, &stat, true)? {
                conflicts.insert(name.clone(), path.clone());
            }
            self.created.insert(name, path);
        }
        Ok(())
    }

    /// Whether a file that was opened for an append still begins with what it held then.
    fn has_prefix(&self, tree: &Tree, name: &[u8]) -> bool {
        let mut versions = self.versions.get(name).into_iter().flatten();
        let Some(Item { kept, .. }) = versions.find(|it| it.kept.loss == Loss::Appended) else { return true };
        if kept.meta.size == 0 {
            return true;
        }
        let is_later_copy = |it: &&Item| it.kept.inode == kept.inode && it.kept.loss.is_overwrite();
        let source = self.versions.values().flatten().find(is_later_copy).or(self.bring.get(name));
        let node = source.and_then(Item::payload).or_else(|| tree.hold(&self.replay.path_of(name)).ok());
        node.is_some_and(|node| sample(node, kept.meta.size).is_ok_and(|now| now == kept.sample))
    }
}
