//! `agentsh changes`.

use std::collections::HashSet;
use std::path::PathBuf;

use agentsh_audit::Event;
use agentsh_base::text::printable_name;
use agentsh_quarantine::{Missed, Renaming, StepChanges, short_id};
use agentsh_shell_shim::inside_session;
use anyhow::Result;
use serde_json::{Value, json};

use super::owner::OwnerArgs;
use super::{age, print_lines, real_folder, refuse, relative, shown};
use crate::{print, print_json, say};

/// The lines that a step gets in a list of many.
const LINES: usize = 10;

#[derive(clap::Args)]
pub struct ChangesArgs {
    /// Only this step, with every path
    step: Option<String>,
    /// The workspace, or a folder in it [default: the current folder]
    #[arg(long, value_name = "DIR")]
    workspace: Option<PathBuf>,
    /// Only this session's steps
    #[arg(long, value_name = "ID")]
    session: Option<String>,
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    owner: OwnerArgs,
}

pub fn changes(ChangesArgs { step, workspace, session, json, owner }: ChangesArgs) -> Result<i32> {
    if inside_session() {
        return refuse("changes");
    }
    let (workspace, owner) = (real_folder(workspace.as_deref())?, owner.enter()?);
    let mut steps = owner.trash.changes(&workspace)?;
    steps.retain(|it| session.as_ref().is_none_or(|session| *session == it.session));
    if let Some(step) = &step {
        steps.retain(|it| *step == it.command || *step == short_id(&it.command));
        if steps.is_empty() {
            let missing = format!(
                "no changes of step {} are on record in {}",
                printable_name(step.as_bytes()),
                shown(&workspace)
            );
            return Err(owner.explain(&workspace, missing));
        }
    }
    if json {
        print_json(&steps.iter().map(describe).collect::<Vec<_>>())?;
    } else if steps.is_empty() {
        print("no changes")?;
    } else {
        print_lines(steps.iter().flat_map(|it| lines(it, step.is_some())))?;
    }
    if let Some(hint) = steps.is_empty().then(|| owner.hint(&workspace)).flatten() {
        say(hint);
    }
    Ok(0)
}

/// Those of `paths` that are not in another of them, each with how many are in it.
fn outermost(paths: &[Vec<u8>]) -> Vec<(&[u8], usize)> {
    let all: HashSet<_> = paths.iter().map(Vec::as_slice).collect();
    let mut found = std::collections::BTreeMap::new();
    for path in paths {
        let top = agentsh_base::path::above(path).find(|it| all.contains(it));
        *found.entry(top.unwrap_or(path)).or_default() += usize::from(top.is_some());
    }
    found.into_iter().collect()
}

fn lines(step: &StepChanges, in_full: bool) -> Vec<String> {
    let (id, name) =
        (printable_name(short_id(&step.command).as_bytes()), |path: &[u8]| relative(path, &step.workspace));
    let when = if step.is_running { "running".to_owned() } else { age(step.at) };
    let mut lines = vec![format!("{id}  {when}  {}", printable_name(step.summary.as_bytes()))];
    lines.extend(step.has_moved_history.then(|| "  git      a commit, or a branch or HEAD moved".to_owned()));
    lines.extend(step.missed.iter().map(|Missed { path, why }| format!("  not kept {}: {why}", name(path))));
    let list = |verb: &str, paths: &[Vec<u8>], folds: bool| -> Vec<String> {
        let paths = if folds { outermost(paths) } else { paths.iter().map(|path| (&path[..], 0)).collect() };
        let line = |(path, inner)| format!("  {verb}  {}{}", name(path), if inner > 0 { "/" } else { "" });
        paths.into_iter().map(line).collect()
    };
    lines.extend(list("deleted", &step.deleted, !in_full));
    lines.extend(list("changed", &step.changed, false));
    lines.extend(
        step.renamed.iter().map(|Renaming { from, to }| format!("  renamed  {} -> {}", name(from), name(to))),
    );
    lines.extend(list("created", &step.created, !in_full));
    if !in_full && lines.len() > LINES + 2 {
        let more = lines.drain(LINES + 1..).count();
        lines.push(format!("  and {more} more: agentsh changes {id}"));
    }
    lines
}

fn describe(step: &StepChanges) -> Value {
    let text = |path: &Vec<u8>| String::from_utf8_lossy(path).into_owned();
    let list = |paths: &[Vec<u8>]| paths.iter().map(text).collect::<Vec<_>>();
    let renamed = step.renamed.iter().map(|it| json!({ "from": text(&it.from), "to": text(&it.to) }));
    let missed = step.missed.iter().map(|it| json!({ "path": text(&it.path), "reason": it.why }));
    json!({
        "step": short_id(&step.command),
        "command": step.command,
        "session": step.session,
        "summary": step.summary,
        "workspace": step.workspace.to_string_lossy(),
        "time": Event::time(step.at),
        "running": step.is_running,
        "created": list(&step.created),
        "changed": list(&step.changed),
        "deleted": list(&step.deleted),
        "renamed": renamed.collect::<Vec<_>>(),
        "not_kept": missed.collect::<Vec<_>>(),
        "git_history": step.has_moved_history,
        "can_undo": step.can_undo,
    })
}
