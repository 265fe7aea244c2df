//! What a step has done on balance, and what it takes to reverse that.

use std::collections::{BTreeMap, HashSet};

use agentsh_base::path;

use super::bookkeeping::{Bookkeeping, Class, is_setting, is_temporary};
use super::changes::{Renaming, StepChanges};
use super::replay::{Fate, PathState, Replay};
use super::restore::{self, drop_shadowed};
use super::step::{Item, Step};
use super::{Loss, Missed};
use crate::node::{NodeKind, Time};
use crate::tree::{Finder, Tree};

/// Its keys are names, in the sense of [`Replay`].
pub(super) struct UndoPlan {
    pub step: Step,
    pub replay: Replay,
    /// What comes back from the trash.
    pub bring: restore::RestorePlan,
    /// What is renamed back, from which path.
    pub moves: BTreeMap<Vec<u8>, Vec<u8>>,
    /// The changes that are then taken back, oldest first.
    pub versions: BTreeMap<Vec<u8>, Vec<Item>>,
    /// What a file was like before the step changed and then deleted it. It waits for the next undo.
    pub earlier: BTreeMap<Vec<u8>, Vec<Item>>,
    /// What the step has added and no restore displaces, with its path.
    pub created: BTreeMap<Vec<u8>, Vec<u8>>,
    /// What is restored along with the rest, but is left as it is if it has changed since.
    pub optional: HashSet<Vec<u8>>,
    pub changes: StepChanges,
    /// When the step last did something that a person would miss, and that can be taken back.
    pub lost_at: Option<Time>,
    /// When it last did anything but bookkeeping.
    pub changed_at: Option<Time>,
}

/// What is to be done about one name.
#[derive(Default)]
struct UndoAction<'a> {
    bring: Option<&'a Item>,
    versions: &'a [Item],
    earlier: Vec<Item>,
    is_optional: bool,
}

struct UndoPlanner<'a> {
    step: &'a Step,
    replay: &'a Replay,
    bookkeeping: Bookkeeping<'a>,
    finder: Finder,
    has_moved_history: bool,
    has_repacked: bool,
}

impl Fate {
    fn items(&self) -> impl Iterator<Item = &Item> {
        self.versions.iter().chain(&self.body).chain(&self.successor)
    }

    fn last_deleted(&self) -> Option<&Item> {
        self.successor.as_ref().or(self.body.as_ref().filter(|body| body.kept.loss == Loss::Deleted))
    }
}

impl<'a> UndoPlanner<'a> {
    fn new(step: &'a Step, replay: &'a Replay, tree: &'a Tree) -> Self {
        let deleted =
            replay.fates.iter().filter_map(|(name, fate)| Some((&name[..], &fate.last_deleted()?.kept)));
        let bookkeeping = Bookkeeping::new(tree, &step.header().workspace, deleted);
        let has_repacked = replay.slots.iter().any(|(path, (slot, _))| {
            matches!(slot, PathState::Created(_)) && path::split(path).0.ends_with(b"/objects/pack")
        });
        Self { step, replay, bookkeeping, finder: Finder::default(), has_moved_history: false, has_repacked }
    }

    fn class<'p>(&mut self, name: &'p [u8]) -> Class<'p> {
        if self.step.is_command() { self.bookkeeping.class(name) } else { Class::Work }
    }

    /// Whether the step has left something at a path.
    fn is_filled(&mut self, path: &[u8]) -> bool {
        let slot = self.replay.slots.get(path);
        let left = self.step.left.get(path).filter(|left| slot.is_none_or(|(_, at)| left.at >= *at));
        let may_be = self.step.is_open && slot.is_some_and(|(slot, _)| !matches!(slot, PathState::Vacant));
        left.is_some_and(|left| left.look.is_some()) || (may_be && self.finder.stat(path).is_some())
    }

    fn is_vacant(&mut self, name: &[u8]) -> bool {
        self.replay.in_the_way(name).is_none_or(|path| !self.is_filled(&path))
    }

    fn is_unchanged(&mut self, name: &[u8], fate: &Fate) -> bool {
        // Once a step has closed, its journal says so.
        fate.versions.iter().all(|version| version.is_same)
            || (self.step.is_open && self.replay.unchanged(name, fate, &mut self.finder).is_some())
    }

    fn remedy(&mut self, name: &[u8], fate: &'a Fate) -> UndoAction<'a> {
        let is_unchanged = self.is_unchanged(name, fate);
        let as_found =
            UndoAction { bring: fate.body.as_ref(), versions: &fate.versions, ..UndoAction::default() };
        let last = fate.last_deleted().filter(|_| self.step.is_command() && self.is_vacant(name));
        let (Some(last), Some(body)) = (last, &fate.body) else {
            return match last {
                Some(_) => UndoAction { bring: last, ..UndoAction::default() },
                None => UndoAction { is_optional: fate.body.is_none() && is_unchanged, ..as_found },
            };
        };
        // A deleted file comes back as it was when it was deleted.
        let was_rewritten = !is_unchanged && fate.versions.iter().any(|it| it.kept.loss != Loss::Attributes);
        let is_like_body =
            last.kept.meta.kind == body.kept.meta.kind && body.kept.meta.kind != NodeKind::Folder;
        if !(was_rewritten || fate.successor.is_some())
            || !is_like_body
            || last.kept.missed.is_some()
            || last.has_changed_since()
        {
            return as_found;
        }
        let earlier = fate.versions.iter().chain(fate.successor.as_ref().and(Some(body))).cloned().collect();
        UndoAction { bring: Some(last), earlier, ..UndoAction::default() }
    }

    /// History never moves back, so in a repository's own folder only what has been deleted returns.
    fn remedy_in_repository(
        &mut self,
        name: &[u8],
        fate: &'a Fate,
        (top, rest): (&[u8], &[u8]),
    ) -> UndoAction<'a> {
        let deleted =
            fate.body.as_ref().filter(|it| it.kept.loss == Loss::Deleted).or(fate.successor.as_ref());
        if deleted.is_some() && self.bookkeeping.is_destroyed(name) {
            return UndoAction { bring: deleted, ..UndoAction::default() };
        }
        if let Some(item) = deleted
            && self.bookkeeping.is_missed(top, rest, self.has_repacked)
            && self.is_vacant(name)
        {
            let is_optional = item.kept.meta.kind == NodeKind::Folder || rest.starts_with(b"logs/");
            return UndoAction { bring: deleted, is_optional, ..UndoAction::default() };
        }
        // Git replaces its settings whole, so one that was written in place is a person's doing.
        if is_setting(rest) && !fate.versions.is_empty() {
            return self.remedy(name, fate);
        }
        // After `git rm`, the index goes back with the files.
        let bring = fate.body.as_ref().filter(|_| rest == b"index" && !self.has_moved_history);
        UndoAction { bring, is_optional: true, ..UndoAction::default() }
    }

    /// When the step last made a commit, moved a branch or the like.
    fn history_moved_at(&mut self) -> Option<Time> {
        let replaced = self.replay.fates.iter().filter_map(|(name, fate)| {
            Some((name, fate.body.as_ref().filter(|body| body.kept.loss == Loss::Replaced)?.kept.at))
        });
        let created = self.replay.slots.iter().filter(|(_, (slot, _))| matches!(slot, PathState::Created(_)));
        let all = replaced.chain(created.map(|(path, (_, at))| (path, *at)));
        let is_command = self.step.is_command();
        all.filter(|(name, _)| is_command && self.bookkeeping.moves_history(name)).map(|(_, at)| at).max()
    }
}

impl UndoPlan {
    pub fn of(step: Step, tree: &Tree) -> Self {
        let replay = Replay::of(&step);
        let mut planner = UndoPlanner::new(&step, &replay, tree);
        let (mut lost_at, mut changed_at) = (None, planner.history_moved_at());
        planner.has_moved_history = changed_at.is_some();
        let mut changes = StepChanges { has_moved_history: changed_at.is_some(), ..StepChanges::of(&step) };
        let (mut bring, mut versions, mut earlier) =
            (restore::RestorePlan::new(), BTreeMap::new(), BTreeMap::new());
        let mut optional = HashSet::new();

        for (name, fate) in &replay.fates {
            let class = planner.class(name);
            let remedy = match class {
                Class::History(top, rest) => planner.remedy_in_repository(name, fate, (top, rest)),
                _ => planner.remedy(name, fate),
            };
            // The first version with content makes the later ones needless.
            let needed = remedy.versions.iter().position(|version| version.kept.loss.is_overwrite());
            let needed = &remedy.versions[..needed.map_or(remedy.versions.len(), |last| last + 1)];
            let why = remedy.bring.into_iter().chain(needed).find_map(|item| item.kept.missed);
            let needed = if why.is_some() && !needed.last().is_some_and(is_content) { &[] } else { needed };
            let body = remedy.bring.filter(|item| item.kept.missed.is_none());
            let is_optional =
                remedy.is_optional || class == Class::Cache || fate.items().all(|item| item.kept.temporary);
            bring.extend(body.map(|body| (name.clone(), body.clone())));
            versions.extend((!needed.is_empty()).then(|| (name.clone(), needed.to_vec())));
            if is_optional {
                optional.insert(name.clone());
                continue;
            }
            if remedy.bring.is_none() && remedy.versions.is_empty() {
                continue;
            }
            earlier.extend((!remedy.earlier.is_empty()).then(|| (name.clone(), remedy.earlier)));
            let at = fate.items().map(|item| item.kept.at).max();
            changed_at = changed_at.max(at);
            lost_at = lost_at.max(at.filter(|_| body.is_some() || !needed.is_empty()));
            let is_folder = remedy.bring.is_some_and(|item| item.kept.meta.kind == NodeKind::Folder);
            changes.missed.extend(why.filter(|_| !is_folder).map(|why| Missed { path: name.clone(), why }));
            let is_deleted =
                remedy.bring.is_some() && fate.last_deleted().is_some() && planner.is_vacant(name);
            (if is_deleted { &mut changes.deleted } else { &mut changes.changed }).push(name.clone());
        }
        drop_shadowed(&mut bring);

        let mut moves = BTreeMap::new();
        for (name, path) in &replay.moved {
            match (planner.class(name), planner.class(path)) {
                (Class::History(..), Class::History(..)) => continue,
                (Class::Cache, Class::Cache) => drop(optional.insert(name.clone())),
                _ => {
                    let at = replay.slots.get(path).map(|(_, at)| *at);
                    (lost_at, changed_at) = (lost_at.max(at), changed_at.max(at));
                    changes
                        .renamed
                        .extend((name != path).then(|| Renaming { from: name.clone(), to: path.clone() }));
                }
            }
            moves.insert(name.clone(), path.clone());
        }

        let mut created = BTreeMap::new();
        for (path, (_, at)) in
            replay.slots.iter().filter(|(_, (slot, _))| matches!(slot, PathState::Created(_)))
        {
            let name = if step.is_command() { replay.name_of_new(path) } else { Some(path.clone()) };
            let has_body = |name: &Vec<u8>| replay.fates.get(name).is_some_and(|fate| fate.body.is_some());
            if name.as_ref().is_some_and(has_body) {
                continue;
            }
            if !step.is_command() {
                lost_at = lost_at.max(Some(*at));
            } else if planner.class(path) != Class::Work
                || is_temporary(path, &step.header().workspace)
                || !planner.is_filled(path)
                || planner.bookkeeping.is_tagged(path)
            {
                continue;
            }
            changed_at = changed_at.max(Some(*at));
            changes.created.push(path.clone());
            created.extend(name.map(|name| (name, path.clone())));
        }
        (changes.at, changes.can_undo) = (changed_at.unwrap_or(step.latest).into(), lost_at.is_some());
        drop(planner);
        Self {
            step,
            replay,
            bring,
            moves,
            versions,
            earlier,
            created,
            optional,
            changes,
            lost_at,
            changed_at,
        }
    }
}

fn is_content(version: &Item) -> bool {
    version.kept.loss.is_overwrite() && version.kept.missed.is_none()
}
