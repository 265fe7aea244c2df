//! Following a step's records through its renames.
//!
//! A record has the path of its moment. Here a *name* is a path in the tree as the step found it,
//! which is where an undo puts things, and a *path* is one in the tree as the step left it.

use std::collections::BTreeMap;

use agentsh_base::path::{above, beneath, join, split, subtree};

use super::Loss;
use super::batch::sample;
use super::journal::{Added, Moved};
use super::step::{Item, Step, StepEvent};
use crate::node::{self, Meta, NodeKind, Time};
use crate::tree::Finder;

/// What has become of the file that had a name.
#[derive(Default)]
pub(super) struct Fate {
    /// The file itself, if it was deleted or replaced.
    pub body: Option<Item>,
    /// What it was like before each kind of change, oldest first.
    pub versions: Vec<Item>,
    /// The last file that the step put under the name and then deleted.
    pub successor: Option<Item>,
}

/// What the step has left at a path, and so at all beneath it that has no slot of its own.
#[derive(Clone)]
pub(super) enum PathState {
    /// The file that had this name.
    Moved(Vec<u8>),
    /// Something new, or a new link to the file that had this name.
    Created(Option<Vec<u8>>),
    Vacant,
}

#[derive(Default)]
pub(super) struct Replay {
    pub fates: BTreeMap<Vec<u8>, Fate>,
    /// By path, each with when it came to be.
    pub slots: BTreeMap<Vec<u8>, (PathState, Time)>,
    /// The path of each name that was renamed, and is still there.
    pub moved: BTreeMap<Vec<u8>, Vec<u8>>,
}

/// A path and the folders above it, nearest first.
fn upwards(path: &[u8]) -> impl Iterator<Item = &[u8]> {
    [path].into_iter().chain(above(path).rev())
}

type Subtree = (PathState, Vec<(Vec<u8>, (PathState, Time))>);

impl Replay {
    pub fn of(step: &Step) -> Self {
        let mut replay = Self::default();
        for event in &step.events {
            match event {
                StepEvent::Lost(item) if item.kept.loss.is_removal() => {
                    replay.remove(item, step.is_command())
                }
                StepEvent::Lost(item) => replay.change(item),
                StepEvent::Added(added) => replay.add(added),
                StepEvent::Moved(moved) => replay.rename(moved),
            }
        }
        replay
    }

    /// The name that the file at `path` had, unless it is new.
    fn origin(&self, path: &[u8]) -> Option<Vec<u8>> {
        match upwards(path).find_map(|top| Some((top, &self.slots.get(top)?.0))) {
            None => Some(path.to_vec()),
            Some((top, PathState::Moved(name))) => Some(join(name, beneath(path, top)?)),
            Some(_) => None,
        }
    }

    fn origin_or_link(&self, path: &[u8]) -> Option<Vec<u8>> {
        match self.slots.get(path) {
            Some((PathState::Created(link), _)) => link.clone(),
            _ => self.origin(path),
        }
    }

    /// Where a new file at `path` is once the renames are reversed. `None` if it, or a new folder
    /// around it, has to give way.
    pub fn name_of_new(&self, path: &[u8]) -> Option<Vec<u8>> {
        let mut name = b"/".to_vec();
        for folder in above(path) {
            if let Some((PathState::Moved(origin), _)) = self.slots.get(folder) {
                name.clone_from(origin);
                continue;
            }
            name = join(&name, split(folder).1);
            let body = self.fates.get(&name).and_then(|fate| fate.body.as_ref());
            if self.moved.contains_key(&name)
                || body.is_some_and(|body| body.kept.meta.kind != NodeKind::Folder)
            {
                return None;
            }
        }
        Some(join(&name, split(path).1)).filter(|name| !self.moved.contains_key(name))
    }

    /// Where the file that had `name` is, if it is still there.
    pub fn path_of(&self, name: &[u8]) -> Vec<u8> {
        let moved = upwards(name).find_map(|top| Some(join(self.moved.get(top)?, beneath(name, top)?)));
        moved.unwrap_or_else(|| name.to_vec())
    }

    /// The path of whatever would be in the way of a file that returns to `name`. `None` if that
    /// is something which will itself be renamed back.
    pub fn in_the_way(&self, name: &[u8]) -> Option<Vec<u8>> {
        let descend = |at: Option<Vec<u8>>, next: &[u8]| {
            let path = join(&at?, split(next).1);
            (!matches!(self.slots.get(&path), Some((PathState::Moved(_), _)))).then_some(path)
        };
        let enter = |at, folder: &[u8]| self.moved.get(folder).cloned().or_else(|| descend(at, folder));
        descend(above(name).fold(Some(b"/".to_vec()), enter), name)
    }

    /// The paths at which it matters what the step has left.
    pub fn paths(&self) -> Vec<Vec<u8>> {
        let changed = self.fates.iter().filter_map(|(name, fate)| match fate.body {
            Some(_) => self.in_the_way(name),
            None => Some(self.path_of(name)),
        });
        let vacated = self.moved.keys().filter_map(|name| self.in_the_way(name));
        let mut paths: Vec<_> = self.slots.keys().cloned().chain(changed).chain(vacated).collect();
        paths.sort_unstable();
        paths.dedup();
        paths
    }

    fn add(&mut self, Added { path, at, link, .. }: &Added) {
        let link = (!link.is_empty()).then(|| self.origin_or_link(link)).flatten();
        self.put(path, (PathState::Created(link), Vec::new()), *at);
    }

    fn remove(&mut self, item: &Item, is_command: bool) {
        let path = &item.kept.path;
        let origin = self.origin(path);
        // A folder that is put on record by an edit may well stay.
        let stays = item.kept.meta.kind == NodeKind::Folder && !self.slots.contains_key(path);
        if !stays && (is_command || origin.is_some()) {
            self.take(path, false, item.kept.at);
        }
        match origin {
            Some(name) if self.fates.get(&name).is_none_or(|fate| fate.body.is_none()) => {
                self.fates.entry(name).or_default().body = Some(item.clone());
            }
            // Under a renamed folder, other rules than those of its name let the step make it.
            _ if is_command
                && item.kept.loss == Loss::Deleted
                && self.name_of_new(path).as_ref() == Some(path) =>
            {
                self.fates.entry(path.clone()).or_default().successor = Some(item.clone());
            }
            _ => {}
        }
    }

    fn change(&mut self, item: &Item) {
        let path = &item.kept.path;
        // A new file has versions only if it had grown too old to pass for scratch.
        let is_free =
            |name: &Vec<u8>| name == path && self.fates.get(name).is_none_or(|it| it.body.is_none());
        if let Some(name) = self.origin_or_link(path).or_else(|| self.name_of_new(path).filter(is_free)) {
            self.fates.entry(name).or_default().versions.push(item.clone());
        }
    }

    fn rename(&mut self, Moved { from, to, at, own, other_own, .. }: &Moved) {
        let moved = self.take(from, *own, *at);
        if let Some(other_own) = other_own {
            let other = self.take(to, *other_own, *at);
            self.put(from, other, *at);
        }
        self.put(to, moved, *at);
    }

    /// Empties a path, and returns what was there, with the slots beneath it by their relative paths.
    fn take(&mut self, path: &[u8], is_new: bool, at: Time) -> Subtree {
        let top = match (self.origin(path), self.slots.get(path)) {
            (_, Some((created @ PathState::Created(_), _))) => created.clone(),
            (Some(name), _) if !is_new => PathState::Moved(name),
            _ => PathState::Created(None),
        };
        let inner = self.clear(path);
        self.slots.insert(path.to_vec(), (PathState::Vacant, at));
        (top, inner)
    }

    fn clear(&mut self, top: &[u8]) -> Vec<(Vec<u8>, (PathState, Time))> {
        let inner: Vec<_> = self.slots.extract_if(subtree(top), |_, _| true).collect();
        for (slot, _) in self.slots.remove(top).iter().chain(inner.iter().map(|(_, slot)| slot)) {
            if let PathState::Moved(name) = slot {
                self.moved.remove(name);
            }
        }
        inner.into_iter().map(|(path, slot)| (path[top.len() + 1..].to_vec(), slot)).collect()
    }

    fn put(&mut self, path: &[u8], (top, inner): Subtree, at: Time) {
        self.clear(path);
        let is_home = matches!(&top, PathState::Moved(name) if self.origin(path).as_ref() == Some(name));
        let inner = inner.into_iter().map(|(rest, slot)| (join(path, &rest), slot));
        for (path, slot) in (!is_home).then(|| (path.to_vec(), (top, at))).into_iter().chain(inner) {
            if let PathState::Moved(name) = &slot.0 {
                self.moved.insert(name.clone(), path.clone());
            }
            self.slots.insert(path, slot);
        }
    }

    /// How the file looks now, if it has versions and differs from none of them but in its times.
    pub fn unchanged(&self, name: &[u8], fate: &Fate, finder: &mut Finder) -> Option<Meta> {
        fate.versions.first()?;
        let node = match &fate.body {
            Some(body) => body.payload()?,
            None => finder.hold(&self.path_of(name))?,
        };
        let now = match fate.body.as_ref().filter(|body| body.kept.copied) {
            Some(body) => body.kept.meta.clone(),
            None => Meta::read(&node, &rustix::fs::fstat(&node).ok()?),
        };
        let is_same = |version: &Item| {
            let Item { kept, .. } = version;
            Meta { accessed: now.accessed, modified: now.modified, ..kept.meta.clone() } == now
                && match kept.loss {
                    Loss::Attributes => true,
                    _ if kept.missed.is_some() => kept.meta.modified == now.modified,
                    Loss::Appended => sample(&node, now.size).unwrap_or_default() == kept.sample,
                    _ => version.payload().is_some_and(|old| node::same_content(old, &node) == Ok(true)),
                }
        };
        fate.versions.iter().all(is_same).then_some(now)
    }
}
