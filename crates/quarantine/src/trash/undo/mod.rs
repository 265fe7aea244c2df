//! Taking back a whole step.
//!
//! The journal changes only at the end, so after a kill the same plan is made again, less the
//! payloads that have gone home. Renames are reversed by way of hidden names, which settles any
//! cycle among them, and the journal says how far that has come.

mod check;

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::SystemTime;

use agentsh_base::path::{above, as_bytes, join};
use agentsh_base::text::printable_name;

use self::check::Conflicts;
use super::bookkeeping::Bookkeeping;
use super::journal::{Again, JournalLine, Left, Part, Phase};
use super::plan::UndoPlan;
use super::restore::{Restorer, settle};
use super::step::{Item, Step};
use super::{BatchOrigin, Entry, Filter, Label, Loss, Missed, Renaming, Trash, short_id};
use crate::node::{NodeKind, Snapshot, Time};
use crate::tree::{Finder, Tree};
use crate::{Error, Result, TRASH_PREFIX};

#[derive(Debug, Clone, Default)]
pub struct Undo {
    /// A workspace, or a folder in one. Absolute, and free of symlinks.
    pub workspace: PathBuf,
    /// This step, wherever it ran, in place of the last one.
    pub command: Option<String>,
    pub dry_run: bool,
    pub force: bool,
    /// Also move what the step has created to the trash.
    pub remove_created: bool,
}

/// What an undo did, or would do.
#[derive(Debug, Clone)]
pub struct Undone {
    pub command: String,
    pub summary: String,
    pub workspace: PathBuf,
    pub at: SystemTime,
    pub restored: Vec<Entry>,
    /// The step's renames that are reversed.
    pub renamed: Vec<Renaming>,
    /// What the step had added, and is taken away, or stays.
    pub removed: Vec<Vec<u8>>,
    pub staying: Vec<Vec<u8>>,
    /// Files that the step changed before it deleted them. The next undo takes back the change.
    pub changed_first: Vec<Vec<u8>>,
    pub missed: Vec<Missed>,
    /// The step's commits, branches and `HEAD` stay as they are.
    pub leaves_history: bool,
    /// Paths with newer work. Only a dry run or a forced one gets this far with any.
    pub conflicts: Vec<Vec<u8>>,
    /// How many entries it moved to the trash, and under which command id.
    pub displaced: Option<(u64, String)>,
}

/// The paths of the newer work that is in the way, and the names of what the step created and stays.
type ReadyUndo = (BTreeSet<Vec<u8>>, Vec<Vec<u8>>);

impl UndoPlan {
    /// When the step last did something that this undo would take back.
    fn undoable_at(&self, undo: &Undo) -> Option<Time> {
        if undo.remove_created && !self.created.is_empty() { self.changed_at } else { self.lost_at }
    }

    fn forget(&mut self, name: &[u8]) {
        self.bring.remove(name);
        self.moves.remove(name);
        self.versions.remove(name);
    }

    /// Settles what is to be done.
    fn prepare(&mut self, undo: &Undo, tree: &Tree) -> Result<ReadyUndo> {
        let removes = undo.remove_created || !self.step.is_command();
        if undo.remove_created {
            self.bring.retain(|name, _| self.replay.fates.get(name).is_some_and(|fate| fate.body.is_some()));
        }
        let (created, mut staying) = (std::mem::take(&mut self.created), Vec::new());
        for (name, path) in &created {
            let is_inner = self.step.is_command() && above(name).any(|folder| created.contains_key(folder));
            let is_carried = self.moves.iter().any(|(old, new)| {
                agentsh_base::path::beneath(path, new).is_some() && self.is_guarded(old, new)
            });
            match (is_inner, removes || is_carried) {
                (true, _) => {}
                (false, true) => drop(self.created.insert(name.clone(), path.clone())),
                (false, false) => staying.push(name.clone()),
            }
        }
        // In the middle of an undo the tree is neither as the step found it nor as it left it.
        if self.step.phase.is_some() {
            return Ok((BTreeSet::new(), staying));
        }
        let mut conflicts: Conflicts = self.check(tree)?;
        self.check_created(tree, &mut conflicts)?;
        // An index or a cache that a tool has rewritten since stays as it is, and holds nothing up.
        if !undo.force && self.lost_at.is_some() {
            let is_file =
                |name| self.bring.get(name).is_none_or(|item: &Item| item.kept.meta.kind != NodeKind::Folder);
            let stale = conflicts.keys().filter(|name| self.optional.contains(*name) && is_file(*name));
            for name in stale.cloned().collect::<Vec<_>>() {
                conflicts.remove(&name);
                self.forget(&name);
            }
        }
        // After a rollback they have to go back with the rest, or they would describe other files.
        if self.step.header().origin == BatchOrigin::Edit {
            let mut bookkeeping = Bookkeeping::new(tree, &self.step.header().workspace, std::iter::empty());
            conflicts.retain(|name, _| !bookkeeping.is_derived(name));
        }
        Ok((conflicts.into_values().collect(), staying))
    }

    fn restored(&self) -> Vec<Entry> {
        let is_told =
            |name: &Vec<u8>, item: &Item| item.kept.loss.is_removal() || !self.optional.contains(name);
        let changed = self.versions.iter().filter(|(name, _)| !self.bring.contains_key(*name));
        let all = self.bring.iter().chain(changed.map(|(name, versions)| (name, &versions[0])));
        let mut entries: Vec<_> = all
            .filter(|(name, item)| item.is_held && is_told(name, item))
            .map(|(name, item)| Entry { path: name.clone(), ..Entry::new(&item.part, &item.kept) })
            .collect();
        entries.sort_by(|first, second| first.path.cmp(&second.path));
        entries
    }

    /// Where a renamed file waits: in the nearest folder that the step has left in its place.
    fn waiting_place(&self, index: usize, path: &[u8]) -> Vec<u8> {
        let untouched = above(path).take_while(|folder| !self.replay.slots.contains_key(*folder)).last();
        let name = format!("{TRASH_PREFIX}.moved-{}-{index}", self.step.parts[0].id);
        join(untouched.unwrap_or(b"/"), name.as_bytes())
    }

    /// Returns what it has removed.
    fn carry_out(&self, restorer: &mut Restorer) -> Result<Vec<Vec<u8>>> {
        let mut removed = Vec::new();
        for name in self.created.keys().rev().filter(|_| !self.step.is_command()) {
            removed.extend(restorer.editor.remove_alone(name)?.then(|| name.clone()));
        }
        let numbered =
            self.replay.moved.iter().enumerate().filter(|(_, (name, _))| self.moves.contains_key(*name));
        let mut moves: Vec<_> =
            numbered.map(|(index, (name, path))| (path, self.waiting_place(index, path), name)).collect();
        moves.sort_unstable();
        if !moves.is_empty() && self.step.phase != Some(Phase::Attaching) {
            self.step.parts[0].append(&[JournalLine::Undoing(Phase::Detaching)])?;
            for (path, waiting, _) in moves.iter().rev() {
                if restorer.editor.tree.stat(waiting)?.is_none() {
                    restorer.editor.rename(path, waiting)?;
                }
            }
            self.step.parts[0].append(&[JournalLine::Undoing(Phase::Attaching)])?;
        }
        // A folder comes before what is in it.
        let held = self.bring.iter().filter(|(_, item)| item.is_held).map(|(name, item)| (name, Ok(item)));
        let mut returning: Vec<_> =
            held.chain(moves.iter().map(|(_, waiting, name)| (*name, Err(waiting)))).collect();
        returning.sort_by_key(|(name, _)| *name);
        for (name, source) in returning {
            match source {
                Ok(item) => restorer.bring(name, item)?,
                Err(waiting) => restorer.editor.rename(waiting, name)?,
            }
        }
        // The names of one file may each have a version of it.
        let versions = self.versions.iter().flat_map(|(name, all)| all.iter().map(move |item| (name, item)));
        let mut versions: Vec<_> = versions.filter(|(_, item)| item.is_held).collect();
        versions.sort_by_key(|(_, item)| std::cmp::Reverse(item.kept.number));
        versions.into_iter().try_for_each(|(name, item)| restorer.revert(name, item))?;
        for name in self.created.keys().rev().filter(|_| self.step.is_command()) {
            removed.extend(restorer.editor.remove(name, Loss::Deleted)?.then(|| name.clone()));
        }
        removed.reverse();
        Ok(removed)
    }

    /// What a part's journal is told once the step is undone.
    fn closing_records(&self, part: &Arc<Part>) -> Vec<JournalLine> {
        let mut records =
            Vec::from_iter(self.step.last_numbers.get(&part.id).copied().map(JournalLine::Undone));
        let mut finder = Finder::default();
        for (name, items) in &self.earlier {
            for item in items.iter().filter(|item| Arc::ptr_eq(&item.part, part)) {
                let (path, look) = (part.spelled(name), finder.stat(name).map(|stat| Snapshot::of(&stat)));
                records.push(JournalLine::Again(Again { number: item.kept.number, path: path.clone() }));
                records.extend(
                    look.map(|look| JournalLine::Left(Left { path, at: Time::now(), look: Some(look) })),
                );
            }
        }
        records
    }
}

impl Trash {
    fn named_step(&self, command: &str, undo: &Undo, tree: &Tree) -> Result<UndoPlan> {
        let mut steps = self.steps(&Filter { command: Some(command.to_owned()), ..Filter::default() })?;
        if steps.len() > 1 {
            let problem = "names more than one step; `agentsh changes --json` has their whole ids";
            return Err(Error::Invalid(format!("{} {problem}", printable_name(command.as_bytes()))));
        }
        let plan =
            steps.pop().map(|(_, parts)| Step::read(parts)).transpose()?.map(|step| UndoPlan::of(step, tree));
        match plan {
            Some(plan) if plan.undoable_at(undo).is_some() => Ok(plan),
            Some(plan) if plan.changed_at.is_some() => {
                Err(Error::NothingKept { last: Box::new(plan.changes), earlier: None })
            }
            // Bookkeeping alone is restored for whoever asks for it by name.
            Some(plan) if !plan.optional.is_empty() && !plan.restored().is_empty() => Ok(plan),
            _ => Err(Error::NotFound(format!(
                "the trash holds nothing to undo for {}",
                printable_name(command.as_bytes())
            ))),
        }
    }

    /// The last step that changed something, provided that it is also the last that can be undone.
    fn last_step(&self, undo: &Undo, tree: &Tree) -> Result<UndoPlan> {
        let (mut last, mut undoable) = (None::<(Option<Time>, super::StepChanges)>, None::<UndoPlan>);
        self.each_step(&undo.workspace, tree, |plan| {
            if plan.changed_at > last.as_ref().and_then(|(at, _)| *at) {
                last = Some((plan.changed_at, plan.changes.clone()));
            }
            if plan.undoable_at(undo) > undoable.as_ref().and_then(|best| best.undoable_at(undo)) {
                undoable = Some(plan);
            }
            undoable.as_ref().and_then(|best| best.undoable_at(undo))
        })?;
        match (last, undoable) {
            (Some((_, last)), Some(plan)) if plan.changes.command == last.command => Ok(plan),
            (Some((_, last)), earlier) => Err(Error::NothingKept {
                last: Box::new(last),
                earlier: earlier.map(|plan| Box::new(plan.changes)),
            }),
            _ => Err(Error::NotFound(format!(
                "there is nothing to undo in {}",
                printable_name(as_bytes(&undo.workspace))
            ))),
        }
    }

    /// Brings back all that a step deleted, replaced, overwrote or renamed. If newer work is in the
    /// way and the undo is not forced, it changes nothing.
    pub fn undo(self: &Arc<Self>, undo: Undo) -> Result<Undone> {
        self.discover(&undo.workspace);
        let _lock = if undo.dry_run || self.stores()?.is_empty() { None } else { Some(self.lock()?) };
        let tree = Tree::whole()?;
        let mut plan = match &undo.command {
            Some(command) => self.named_step(command, &undo, &tree),
            None => self.last_step(&undo, &tree),
        }?;
        let (conflicts, staying) = plan.prepare(&undo, &tree)?;
        drop(tree);

        let (changes, is_reversed) = (&plan.changes, |it: &&Renaming| plan.moves.contains_key(&it.from));
        let mut undone = Undone {
            command: changes.command.clone(),
            summary: changes.summary.clone(),
            workspace: changes.workspace.clone(),
            at: changes.at,
            restored: plan.restored(),
            renamed: changes.renamed.iter().filter(is_reversed).cloned().collect(),
            removed: plan.created.keys().cloned().collect(),
            staying,
            changed_first: plan.earlier.keys().cloned().collect(),
            missed: changes.missed.clone(),
            leaves_history: changes.has_moved_history,
            conflicts: conflicts.into_iter().collect(),
            displaced: None,
        };
        if undo.dry_run {
            return Ok(undone);
        }
        if !undone.conflicts.is_empty() && !undo.force {
            return Err(Error::Conflict(undone.conflicts));
        }
        let summary = format!("agentsh undo {}", short_id(&undone.command));
        let label = Label { summary, workspace: undone.workspace.clone(), ..Label::default() };
        let mut restorer = Restorer::new(self, label)?;
        undone.removed = plan.carry_out(&mut restorer)?;
        let (command, entries) = restorer.editor.finish()?;
        undone.displaced = (entries > 0).then_some((entries, command));
        let restored: Vec<_> = plan.bring.values().chain(plan.versions.values().flatten()).collect();
        settle(self, &plan.step.parts, &restored, |part| plan.closing_records(part))?;
        Ok(undone)
    }
}
