//! The steps of a workspace, each with what it has done.

use std::path::{Path, PathBuf};
use std::time::SystemTime;

use agentsh_base::path::{self, beneath};
use agentsh_base::text::printable_name;

use super::journal::Part;
use super::plan::UndoPlan;
use super::step::Step;
use super::{BatchOrigin, Filter, Missed, Trash};
use crate::Result;
use crate::tree::Tree;

const MISSED_SHOWN: usize = 20;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Renaming {
    pub from: Vec<u8>,
    pub to: Vec<u8>,
}

/// What one step has done on balance, and no undo has taken back. Bookkeeping is left out.
#[derive(Debug, Clone)]
pub struct StepChanges {
    pub session: String,
    pub command: String,
    pub summary: String,
    pub workspace: PathBuf,
    pub at: SystemTime,
    pub is_running: bool,
    /// A new folder with many things in it stands for them.
    pub created: Vec<Vec<u8>>,
    pub changed: Vec<Vec<u8>>,
    pub deleted: Vec<Vec<u8>>,
    pub renamed: Vec<Renaming>,
    /// Those of the changed and deleted files that the trash does not have.
    pub missed: Vec<Missed>,
    /// It made a commit, or moved a branch or `HEAD`.
    pub has_moved_history: bool,
    pub can_undo: bool,
}

/// What people see and type of a step's id: `1a2b3c4d.7` for `cmd-1a2b3c4d-….7`.
pub fn short_id(command: &str) -> String {
    let Some((head, rest)) = command.strip_prefix("cmd-").and_then(|id| id.split_once('-')) else {
        return command.to_owned();
    };
    format!("{head}{}", rest.find('.').map_or("", |dot| &rest[dot..]))
}

impl StepChanges {
    pub(super) fn of(step: &Step) -> Self {
        let header = step.header();
        Self {
            session: header.session.clone(),
            command: header.command.clone(),
            summary: header.summary.clone(),
            workspace: path::owned(&header.workspace),
            at: step.latest.into(),
            is_running: step.is_open,
            created: Vec::new(),
            changed: Vec::new(),
            deleted: Vec::new(),
            renamed: Vec::new(),
            missed: Vec::new(),
            has_moved_history: false,
            can_undo: false,
        }
    }

    pub(super) fn reaches_into(&self, folder: &[u8]) -> bool {
        let renamed = self.renamed.iter().flat_map(|it| [&it.from, &it.to]);
        let mut paths = self.created.iter().chain(&self.changed).chain(&self.deleted).chain(renamed);
        paths.any(|path| beneath(path, folder).is_some())
    }

    fn id(&self) -> String {
        printable_name(short_id(&self.command).as_bytes())
    }
}

/// Why an undo has done nothing, and what to ask for instead.
pub(crate) fn describe_refusal(last: &StepChanges, earlier: Option<&StepChanges>) -> String {
    let mut text =
        format!("nothing was undone. In step {} (`{}`):", last.id(), printable_name(last.summary.as_bytes()));
    for Missed { path, why } in last.missed.iter().take(MISSED_SHOWN) {
        text += &format!("\n  {} cannot be brought back: {why}", printable_name(path));
    }
    if last.missed.len() > MISSED_SHOWN {
        text += &format!("\n  nor can {} more", last.missed.len() - MISSED_SHOWN);
    }
    if last.has_moved_history {
        text += "\n  git's history changed, and undo never moves that back";
    }
    if let Some(first) = last.created.first() {
        let more = if last.created.len() > 1 { " and more were" } else { " was" };
        text +=
            &format!("\n  {}{more} created, which only --remove-created takes away", printable_name(first));
    }
    if last.can_undo {
        text += "\n  what was lost is older than another step's loss";
    }
    if let Some(earlier) = earlier {
        let summary = printable_name(earlier.summary.as_bytes());
        text += &format!(
            "\nThe last step that can be undone is `{summary}`: run `agentsh undo {}`.",
            earlier.id()
        );
    }
    text
}

impl Trash {
    /// Calls `visit` with the plan of each step that changed something in the workspace which holds
    /// `folder`, for as long as the step could be later than the time that `visit` last returned.
    pub(super) fn each_step(
        &self,
        folder: &Path,
        tree: &Tree,
        mut visit: impl FnMut(UndoPlan) -> Option<crate::node::Time>,
    ) -> Result<()> {
        self.discover(folder);
        let around = |parts: &[Part]| {
            let holding =
                parts[0].header.folders().filter(|top| beneath(path::as_bytes(folder), top).is_some());
            holding.max_by_key(|top| top.len()).map(<[u8]>::to_vec)
        };
        let mut steps = self.steps(&Filter::default())?;
        steps.retain(|(_, parts)| around(parts).is_some());
        let nearest =
            steps.iter().filter_map(|(_, parts)| around(parts)).max_by_key(Vec::len).unwrap_or_default();
        let mut floor = None;
        for (bound, parts) in
            steps.into_iter().filter(|(_, parts)| parts[0].header.origin != BatchOrigin::Displaced)
        {
            if floor.is_some_and(|floor| bound < floor) {
                break;
            }
            let plan = UndoPlan::of(Step::read(parts)?, tree);
            // A command in a workspace further up, or one that this folder was added to, counts only if it
            // reached into this one.
            let is_here = plan.step.header().workspace == nearest || plan.changes.reaches_into(&nearest);
            if is_here && plan.changed_at.is_some() {
                floor = visit(plan);
            }
        }
        Ok(())
    }

    /// The steps of the workspace that holds `folder`, oldest first.
    pub fn changes(&self, folder: &Path) -> Result<Vec<StepChanges>> {
        let mut all = Vec::new();
        self.each_step(folder, &Tree::whole()?, |plan| {
            all.push(plan.changes);
            None
        })?;
        all.sort_by_key(|changes| changes.at);
        Ok(all)
    }
}
