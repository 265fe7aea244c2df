//! `agentsh undo`.

use std::path::PathBuf;

use agentsh_base::text::printable_name;
use agentsh_quarantine::{Error, Missed, NodeKind, Renaming, Undo, Undone, short_id};
use agentsh_shell_shim::inside_session;
use anyhow::Result;

use super::owner::OwnerArgs;
use super::{age, count, print_lines, real_folder, refuse, relative, shown};
use crate::say;

const NAMED: usize = 5;

#[derive(clap::Args)]
pub struct UndoArgs {
    /// A step from `agentsh changes` [default: the last one that changed something]
    step: Option<String>,
    /// The workspace, or a folder in it [default: the current folder]
    #[arg(long, value_name = "DIR")]
    workspace: Option<PathBuf>,
    /// The same as STEP. `trash list --json` and the audit log have the ids too
    #[arg(long, value_name = "ID", conflicts_with = "step")]
    command: Option<String>,
    /// Say what would come back, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Move newer work that is in the way to the trash
    #[arg(long)]
    force: bool,
    /// Also move what the step created to the trash
    #[arg(long)]
    remove_created: bool,
    #[command(flatten)]
    owner: OwnerArgs,
}

pub fn undo(args: UndoArgs) -> Result<i32> {
    if inside_session() {
        return refuse("undo");
    }
    let UndoArgs { step, workspace, command, dry_run, force, remove_created, owner } = args;
    let (workspace, owner) = (real_folder(workspace.as_deref())?, owner.enter()?);
    let undo =
        Undo { workspace: workspace.clone(), command: step.or(command), dry_run, force, remove_created };
    let undone = match owner.trash.undo(undo) {
        Err(missing @ Error::NotFound(_)) => return Err(owner.explain(&workspace, missing)),
        outcome => outcome?,
    };
    let (step, summary) =
        (printable_name(short_id(&undone.command).as_bytes()), printable_name(undone.summary.as_bytes()));
    let verb = if dry_run { "would undo" } else { "undid" };
    out!("{verb} `{summary}` (step {step}, {})", age(undone.at))?;
    let is_held_up = dry_run && !force && !undone.conflicts.is_empty();
    if dry_run {
        preview(&undone)?;
    } else {
        report(&undone, &step)?;
    }
    for Missed { path, why } in &undone.missed {
        say!("cannot bring back {} as it was: {why}", printable_name(path));
    }
    if is_held_up {
        say("newer work is in the way; with --force, it goes to the trash");
    }
    if let Some(hint) = owner.hint(&workspace).filter(|_| !dry_run) {
        say(hint);
    }
    Ok((is_held_up || !undone.missed.is_empty()).into())
}

fn report(undone: &Undone, step: &str) -> Result<()> {
    let some = |paths: &[Vec<u8>]| {
        let named: Vec<_> = paths.iter().take(NAMED).map(|path| relative(path, &undone.workspace)).collect();
        let more = (paths.len() > NAMED).then(|| format!(" and {} more", paths.len() - NAMED));
        named.join(", ") + &more.unwrap_or_default()
    };
    let folders = undone.restored.iter().filter(|entry| entry.kind == NodeKind::Folder).count();
    let (files, folders) =
        (count(undone.restored.len() - folders, "file", "files"), count(folders, "folder", "folders"));
    let mut lines = Vec::new();
    if !undone.restored.is_empty() || (undone.renamed.is_empty() && undone.removed.is_empty()) {
        lines.push(format!("restored {files} and {folders} in {}", shown(&undone.workspace)));
    }
    if !undone.renamed.is_empty() {
        lines.push(format!("reversed {}", count(undone.renamed.len(), "rename", "renames")));
    }
    if let Some((entries, command)) = &undone.displaced {
        let entries = count(*entries, "entry", "entries");
        lines.push(format!("moved {entries} to the trash: agentsh trash list --command {command}"));
    }
    if !undone.changed_first.is_empty() {
        let names = some(&undone.changed_first);
        lines.push(format!("changed before the delete, and back as deleted: {names}; `agentsh undo {step}` takes back that change too"));
    }
    if !undone.staying.is_empty() {
        lines.push(format!("created by the step, and left: {}", some(&undone.staying)));
    }
    if undone.leaves_history {
        lines.push("the step's commits and branches stay as they are".to_owned());
    }
    print_lines(lines)
}

fn preview(undone: &Undone) -> Result<()> {
    let name = |path: &[u8]| relative(path, &undone.workspace);
    print_lines(undone.restored.iter().map(|entry| format!("restore\t{}", name(&entry.path))))?;
    print_lines(
        undone.renamed.iter().map(|Renaming { from, to }| format!("rename\t{}\t{}", name(to), name(from))),
    )?;
    let rest = [("remove", &undone.removed), ("leave", &undone.staying), ("conflict", &undone.conflicts)];
    rest.iter()
        .try_for_each(|(verb, paths)| print_lines(paths.iter().map(|path| format!("{verb}\t{}", name(path)))))
}
