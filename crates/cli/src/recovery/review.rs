//! `agentsh review`.

use std::path::PathBuf;

use agentsh_audit::Event;
use agentsh_base::text::printable_name;
use agentsh_quarantine::Review;
use agentsh_shell_shim::inside_session;
use anyhow::{Result, bail};
use serde_json::json;

use super::owner::{OwnerArgs, OwnerStores};
use super::{age, count, diff, print_lines, real_folder, refuse, shown};
use crate::{print, print_json};

#[derive(clap::Subcommand)]
pub enum ReviewAction {
    /// Show the sessions that hold changes
    List {
        #[command(flatten)]
        which: ReviewArgs,
        #[arg(long)]
        json: bool,
    },
    /// Show what `apply` would do to the workspace
    Diff {
        #[command(flatten)]
        which: ReviewArgs,
        /// Show only the paths, and what happens to each
        #[arg(long)]
        name_status: bool,
    },
    /// Make the changes in the workspace. `agentsh undo` takes them back
    Apply {
        #[command(flatten)]
        which: ReviewArgs,
        /// Also where the workspace has changed since. What is there goes to the trash
        #[arg(long)]
        force: bool,
    },
    /// Throw the changes away
    Discard {
        #[command(flatten)]
        which: ReviewArgs,
    },
}

#[derive(clap::Args)]
pub struct ReviewArgs {
    /// The workspace, or a folder in it [default: the current folder; for `list`, all]
    #[arg(long, value_name = "DIR")]
    workspace: Option<PathBuf>,
    /// The session, wherever it ran. Needed if several hold changes to the workspace
    #[arg(long, value_name = "ID")]
    session: Option<String>,
    #[command(flatten)]
    owner: OwnerArgs,
}

impl ReviewArgs {
    fn all(&self, or_here: bool) -> Result<(OwnerStores, Vec<Review>)> {
        let is_placed = self.workspace.is_some() || (or_here && self.session.is_none());
        let folder = is_placed.then(|| real_folder(self.workspace.as_deref())).transpose()?;
        let owner = self.owner.enter()?;
        let mut reviews = Review::list(&owner.state)?;
        reviews.retain(|review| self.session.as_ref().is_none_or(|session| *session == review.session));
        if let Some(folder) = folder {
            let holding =
                reviews.iter().map(|review| &review.workspace).filter(|above| folder.starts_with(above));
            let nearest = holding.max().cloned();
            reviews.retain(|review| Some(&review.workspace) == nearest.as_ref());
        }
        Ok((owner, reviews))
    }

    fn one(&self) -> Result<(OwnerStores, Review)> {
        let (owner, mut reviews) = self.all(true)?;
        // A session that was killed leaves its folder, even with nothing in it.
        let is_empty = |review: &Review| review.changes().is_ok_and(|changes| changes.is_empty());
        if reviews.len() > 1 && !reviews.iter().all(is_empty) {
            reviews.retain(|review| !is_empty(review));
        }
        // A session's id can be used again, and then its runs are settled in order.
        if self.session.is_none() && reviews.iter().any(|review| review.session != reviews[0].session) {
            let lines: Vec<_> = reviews.iter().map(line).collect();
            bail!("several sessions hold changes here; choose one with --session:\n{}", lines.join("\n"));
        }
        if reviews.is_empty() {
            let folder = real_folder(self.workspace.as_deref())?;
            let place = self.session.as_ref().map_or_else(|| shown(&folder), |id| format!("session {id}"));
            return Err(owner.explain(&folder, format_args!("no changes are held for {place}")));
        }
        Ok((owner, reviews.swap_remove(0)))
    }
}

fn line(review: &Review) -> String {
    let changes =
        review.changes().map_or("unreadable".to_owned(), |changes| count(changes.len(), "change", "changes"));
    let state = if review.is_running() { "running" } else { "ended" };
    let session = printable_name(review.session.as_bytes());
    format!("{session}\t{}\t{changes}\t{state}\t{}", shown(&review.workspace), age(review.created))
}

pub fn review(action: ReviewAction) -> Result<i32> {
    if inside_session() {
        return refuse("review");
    }
    match action {
        ReviewAction::List { which, json: true } => {
            let describe = |review: &Review| {
                json!({
                    "session": review.session,
                    "workspace": review.workspace.to_string_lossy(),
                    "created_at": Event::time(review.created),
                    "running": review.is_running(),
                    "changes": review.changes().ok().map(|changes| changes.len()),
                })
            };
            print_json(&which.all(false)?.1.iter().map(describe).collect::<Vec<_>>())?;
        }
        ReviewAction::List { which, json: false } => match &which.all(false)?.1[..] {
            [] => print("no changes are held")?,
            reviews => print_lines(reviews.iter().map(line))?,
        },
        ReviewAction::Diff { which, name_status } => {
            let (_, review) = which.one()?;
            let changes = review.changes()?;
            if name_status {
                diff::list(&changes)?;
            } else {
                diff::show(&changes, |change| review.contents(change))?;
            }
            for change in changes.iter().filter(|change| change.conflicts) {
                say!("{} has changed in the workspace too", diff::name(change));
            }
        }
        ReviewAction::Apply { which, force } => {
            let (owner, review) = which.one()?;
            let changes = count(review.apply(&owner.trash, force)?.len(), "change", "changes");
            out!("applied {changes} to {}", shown(&review.workspace))?;
        }
        ReviewAction::Discard { which } => {
            let (_, review) = which.one()?;
            review.discard()?;
            out!("discarded the changes of session {}", printable_name(review.session.as_bytes()))?;
        }
    }
    Ok(0)
}
