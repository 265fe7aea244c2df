//! `agentsh checkpoint`.

use std::io::IsTerminal;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use agentsh_api::proto;
use agentsh_audit::Event;
use agentsh_base::text::printable_name;
use agentsh_quarantine::{Checkpoint, Checkpoints, Progress};
use agentsh_session::default_workspace;
use agentsh_shell_shim::inside_session;
use anyhow::{Context, Result, bail};
use indicatif::{DecimalBytes, ProgressBar, ProgressFinish, ProgressStyle};
use serde_json::{Value, json};

use super::owner::{OwnerArgs, OwnerStores};
use super::{age, count, diff, plain, print_lines, real_folder, refuse, shown};
use crate::args::DaemonArgs;
use crate::{print, print_json};

/// A job that is over sooner shows no progress bar.
const QUIET_FOR: Duration = Duration::from_millis(200);

#[derive(clap::Subcommand)]
pub enum CheckpointAction {
    /// Save the workspace as it is, ignored files too
    Create {
        #[command(flatten)]
        place: WorkspaceArgs,
        /// A note to know it by
        #[arg(long, default_value = "manual")]
        reason: String,
        #[arg(long)]
        json: bool,
    },
    /// Show the workspace's checkpoints, oldest first
    List {
        #[command(flatten)]
        place: WorkspaceArgs,
        /// Those of all workspaces
        #[arg(long, conflicts_with_all = ["workspace", "session"])]
        all: bool,
        #[arg(long)]
        json: bool,
    },
    /// Describe a checkpoint, and list what has changed since
    Show {
        /// An id, or `latest`
        id: String,
        #[command(flatten)]
        place: WorkspaceArgs,
        /// Print a diff from the checkpoint to the workspace instead
        #[arg(long, conflicts_with = "json")]
        diff: bool,
        #[arg(long)]
        json: bool,
    },
    /// Make the workspace match a checkpoint. `agentsh undo` takes that back
    Rollback {
        /// An id, or `latest`
        id: String,
        #[command(flatten)]
        place: WorkspaceArgs,
        /// Say what would change, and change nothing
        #[arg(long)]
        dry_run: bool,
    },
    /// Remove checkpoints for good
    #[command(group = clap::ArgGroup::new("limit").required(true).multiple(true))]
    Purge {
        #[command(flatten)]
        place: WorkspaceArgs,
        /// Only those older than this, such as 7d
        #[arg(long, group = "limit", value_name = "AGE", value_parser = humantime::parse_duration)]
        older_than: Option<Duration>,
        /// Spare this many of the newest
        #[arg(long, group = "limit", value_name = "N")]
        keep: Option<usize>,
        /// In all workspaces
        #[arg(long, conflicts_with_all = ["workspace", "session"])]
        all: bool,
    },
}

#[derive(clap::Args)]
pub struct WorkspaceArgs {
    /// [default: the nearest folder at or above this one that has checkpoints, else the project's root]
    #[arg(long, value_name = "DIR")]
    workspace: Option<PathBuf>,
    /// Use this session's workspace
    #[arg(long, value_name = "ID")]
    session: Option<String>,
    /// Where checkpoints are kept [default: `checkpoints` in the state folder]
    #[arg(long, value_name = "DIR")]
    storage_dir: Option<PathBuf>,
    #[command(flatten)]
    owner: OwnerArgs,
}

struct OpenStore {
    owner: OwnerStores,
    store: Checkpoints,
    all: Vec<Checkpoint>,
    workspace: PathBuf,
    /// The user has said which workspace.
    is_named: bool,
}

impl WorkspaceArgs {
    fn open(&self, daemon: &DaemonArgs) -> Result<OpenStore> {
        // The daemon is asked first, as the user who called.
        let of_session = self
            .session
            .clone()
            .filter(|_| self.workspace.is_none())
            .map(|id| daemon.call(async |mut client| client.get_session(proto::SessionRef { id }).await));
        let owner = self.owner.enter()?;
        let storage = self.storage_dir.as_deref().map_or(Ok(Checkpoints::storage_in(&owner.state)), plain)?;
        let store = Checkpoints::new(&storage, &[&owner.state, &owner.trash.settings().home]);
        let all = store.list()?;
        let workspace = match of_session {
            Some(Ok(session)) => real_folder(Some(session.workspace.as_ref()))?,
            // Checkpoints outlive their session.
            Some(Err(error)) => {
                let earlier =
                    all.iter().rfind(|checkpoint| Some(&checkpoint.session) == self.session.as_ref());
                earlier.ok_or(error).context("cannot find the session's workspace")?.workspace.clone()
            }
            None if self.workspace.is_some() => real_folder(self.workspace.as_deref())?,
            None => {
                let here = real_folder(None)?;
                let above = all
                    .iter()
                    .map(|checkpoint| &checkpoint.workspace)
                    .filter(|above| here.starts_with(above));
                above.max().cloned().map_or_else(|| real_folder(Some(&default_workspace())), Ok)?
            }
        };
        Ok(OpenStore {
            owner,
            store,
            all,
            workspace,
            is_named: self.workspace.is_some() || self.session.is_some(),
        })
    }
}

impl OpenStore {
    fn find(&self, id: &str) -> Result<&Checkpoint> {
        let is_latest = |checkpoint: &Checkpoint| id == "latest" && checkpoint.workspace == self.workspace;
        match self.all.iter().rfind(|checkpoint| checkpoint.id == id || is_latest(checkpoint)) {
            Some(found) if self.is_named && found.workspace != self.workspace => {
                bail!("checkpoint {id} is of {}, not of {}", shown(&found.workspace), shown(&self.workspace))
            }
            Some(found) => Ok(found),
            None if id == "latest" => Err(self
                .owner
                .explain(&self.workspace, format_args!("{} has no checkpoints", shown(&self.workspace)))),
            None => Err(self.owner.explain(&self.workspace, format_args!("there is no checkpoint {id:?}"))),
        }
    }
}

fn with_bar<T>(what: &'static str, job: impl FnOnce(Progress<'_>) -> T) -> T {
    let (began, is_terminal, mut bar) = (Instant::now(), std::io::stderr().is_terminal(), None);
    job(&mut |done, total| {
        if is_terminal && began.elapsed() > QUIET_FOR {
            let start = || {
                let style = ProgressStyle::with_template("{msg} {wide_bar} {pos}/{len}");
                let bar = ProgressBar::new(total).with_message(what).with_finish(ProgressFinish::AndClear);
                bar.with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()))
            };
            bar.get_or_insert_with(start).set_position(done);
        }
    })
}

fn describe(checkpoint: &Checkpoint) -> Value {
    json!({
        "id": checkpoint.id,
        "workspace": checkpoint.workspace.to_string_lossy(),
        "session_id": checkpoint.session,
        "reason": checkpoint.reason,
        "created_at": Event::time(checkpoint.created),
        "files": checkpoint.files,
        "bytes": checkpoint.bytes,
        "new_bytes": checkpoint.new_bytes,
    })
}

fn line(checkpoint: &Checkpoint) -> String {
    let Checkpoint { id, workspace, reason, created, files, bytes, .. } = checkpoint;
    let (files, reason) = (count(*files, "file", "files"), printable_name(reason.as_bytes()));
    format!("{id}\t{}\t{files}\t{}\t{}\t{reason}", shown(workspace), DecimalBytes(*bytes), age(*created))
}

pub fn checkpoint(daemon: &DaemonArgs, action: CheckpointAction) -> Result<i32> {
    if inside_session() {
        return refuse("checkpoint");
    }
    match action {
        CheckpointAction::Create { place, reason, json } => create(&place, daemon, &reason, json),
        CheckpointAction::List { place, all, json } => {
            let mut opened = place.open(daemon)?;
            opened.all.retain(|checkpoint| all || checkpoint.workspace == opened.workspace);
            match &opened.all[..] {
                listed if json => print_json(&listed.iter().map(describe).collect::<Vec<_>>()),
                [] => print("no checkpoints"),
                listed => print_lines(listed.iter().map(line)),
            }
        }
        CheckpointAction::Show { id, place, diff, json } => show(&place.open(daemon)?, &id, diff, json),
        CheckpointAction::Rollback { id, place, dry_run } => rollback(&place.open(daemon)?, &id, dry_run),
        CheckpointAction::Purge { place, older_than, keep, all } => {
            let OpenStore { store, workspace, .. } = place.open(daemon)?;
            let selected = |checkpoint: &Checkpoint| all || checkpoint.workspace == workspace;
            let (gone, freed) = store.purge(selected, older_than.unwrap_or_default(), keep.unwrap_or(0))?;
            out!("purged {}, {}", count(gone.len(), "checkpoint", "checkpoints"), DecimalBytes(freed))
        }
    }
    .map(|()| 0)
}

fn create(place: &WorkspaceArgs, daemon: &DaemonArgs, reason: &str, json: bool) -> Result<()> {
    let OpenStore { store, workspace, is_named, .. } = place.open(daemon)?;
    // The checkpoints of a folder above the project do not make that folder the workspace.
    let root = real_folder(Some(&default_workspace()));
    let workspace = if is_named {
        workspace
    } else {
        root.map(|root| if workspace.starts_with(&root) { workspace } else { root })?
    };
    let session = place.session.as_deref().unwrap_or_default();
    let (checkpoint, unreadable) =
        with_bar("saving", |progress| store.create(&workspace, session, reason, progress))?;
    for path in unreadable {
        say!("cannot read {}: it is not saved, and a rollback leaves it alone", printable_name(&path));
    }
    if json {
        return print_json(&describe(&checkpoint));
    }
    let Checkpoint { id, files, bytes, new_bytes, .. } = checkpoint;
    let (files, bytes, new) = (count(files, "file", "files"), DecimalBytes(bytes), DecimalBytes(new_bytes));
    out!("Checkpoint {id} created: {files}, {bytes} ({new} new) in {}", shown(&workspace))
}

fn show(opened: &OpenStore, id: &str, diff: bool, json: bool) -> Result<()> {
    let checkpoint = opened.find(id)?;
    if json {
        return print_json(&describe(checkpoint));
    }
    let comparison = with_bar("comparing", |progress| opened.store.compare(checkpoint, progress))?;
    if diff {
        return diff::show(&comparison.changes, |change| comparison.contents(change));
    }
    out!("{}\n{} since", line(checkpoint), count(comparison.changes.len(), "change", "changes"))?;
    diff::list(&comparison.changes)
}

fn rollback(opened: &OpenStore, id: &str, dry_run: bool) -> Result<()> {
    let checkpoint = opened.find(id)?;
    let comparison = with_bar("comparing", |progress| opened.store.compare(checkpoint, progress))?;
    if dry_run {
        return print_lines(comparison.changes.iter().map(|change| {
            format!("{}\t{}", if change.before.is_some() { "restore" } else { "remove" }, diff::name(change))
        }));
    }
    with_bar("rolling back", |progress| comparison.rollback(&opened.owner.trash, progress))?;
    let (workspace, id) = (shown(&checkpoint.workspace), &checkpoint.id);
    match comparison.changes.len() {
        0 => out!("{workspace} already matches checkpoint {id}"),
        changes => {
            let changes = count(changes, "change", "changes");
            out!("rolled {workspace} back to {id}: {changes}; `agentsh undo` reverses this")
        }
    }
}
