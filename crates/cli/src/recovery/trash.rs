//! `agentsh trash`.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use agentsh_api::proto;
use agentsh_audit::Event;
use agentsh_base::size::parse_size;
use agentsh_base::text::printable_name;
use agentsh_quarantine::{Entry, Filter, NodeKind, Purge, Restore, Token};
use agentsh_shell_shim::inside_session;
use anyhow::{Context, Result};
use indicatif::DecimalBytes;
use serde_json::{Value, json};

use super::owner::{OwnerArgs, OwnerStores};
use super::{REFUSED, age, count, current_folder, plain, print_lines, real_folder, refuse, shown};
use crate::args::DaemonArgs;
use crate::{print, print_json, say};

#[derive(clap::Subcommand)]
pub enum TrashAction {
    /// Show what is in the trash, oldest first
    List {
        #[command(flatten)]
        filter: FilterArgs,
        #[arg(long)]
        json: bool,
        #[command(flatten)]
        owner: OwnerArgs,
    },
    /// Bring back one entry. A folder brings what the same command deleted beneath it
    Restore {
        /// A token from `trash list`, or a path, for its newest entry
        #[arg(value_name = "TOKEN|PATH")]
        entry: PathBuf,
        /// Put it here instead
        #[arg(long, value_name = "PATH")]
        dest: Option<PathBuf>,
        /// Move what is in the way to the trash
        #[arg(long)]
        force: bool,
        #[command(flatten)]
        owner: OwnerArgs,
    },
    /// Remove entries for good. With no flags, those that are past the TTL or the quota
    Purge {
        /// Remove what is older than this, such as 2d
        #[arg(long, value_parser = humantime::parse_duration)]
        ttl: Option<Duration>,
        /// Remove the oldest, until the rest fit in this, such as 500MB
        #[arg(long, value_parser = parse_size)]
        quota: Option<u64>,
        /// Empty the trash
        #[arg(long, conflicts_with_all = ["ttl", "quota"])]
        all: bool,
        #[command(flatten)]
        filter: FilterArgs,
        #[command(flatten)]
        owner: OwnerArgs,
    },
}

#[derive(clap::Args)]
pub struct FilterArgs {
    /// Only this session's
    #[arg(long, value_name = "ID")]
    session: Option<String>,
    /// Only this command's
    #[arg(long, value_name = "ID")]
    command: Option<String>,
    /// Only this workspace's
    #[arg(long, value_name = "DIR")]
    workspace: Option<PathBuf>,
}

impl FilterArgs {
    fn is_set(&self) -> bool {
        self.session.is_some() || self.command.is_some() || self.workspace.is_some()
    }

    fn parse(self) -> Result<Filter> {
        let workspace = self.workspace.map(|folder| real_folder(Some(&folder))).transpose()?;
        Ok(Filter { session: self.session, command: self.command, workspace })
    }
}

pub fn trash(daemon: &DaemonArgs, action: TrashAction) -> Result<i32> {
    if inside_session() {
        return through_daemon(daemon, action);
    }
    let here = current_folder().unwrap_or_else(|_| "/".into());
    let enter = |owner: OwnerArgs| owner.enter().inspect(|owner| drop(owner.trash.discover(&here)));
    match action {
        TrashAction::List { filter, json, owner } => {
            let owner = enter(owner)?;
            let entries = owner.trash.list(filter.parse()?)?;
            if json {
                print_json(&entries.iter().map(describe).collect::<Vec<_>>())?;
            } else {
                list(entries.iter().map(|entry| line(&entry.token, &entry.path, entry.size, entry.kept_at)))?;
            }
            if let Some(hint) = entries.is_empty().then(|| owner.hint(&here)).flatten() {
                say(hint);
            }
        }
        TrashAction::Restore { entry, dest, force, owner } => {
            let owner = enter(owner)?;
            let entry = find(&owner, &entry, &here)?;
            let dest = dest.map(|dest| destination(&dest, &entry)).transpose()?;
            let path = dest.as_deref().map_or_else(|| printable_name(&entry.path), shown);
            owner.trash.restore(&entry, Restore { dest, force })?;
            out!("restored to {path}")?;
        }
        TrashAction::Purge { ttl, quota, all, filter, owner } => {
            let trash = enter(owner)?.trash;
            let is_bare = !all && !filter.is_set() && ttl.is_none() && quota.is_none();
            let gone = if is_bare {
                trash.sweep()?
            } else {
                trash.purge(Purge { filter: filter.parse()?, ttl, quota })?
            };
            let entries = count(gone.iter().map(|gone| gone.entries).sum::<u64>(), "entry", "entries");
            out!("purged {entries}, {}", DecimalBytes(gone.iter().map(|gone| gone.bytes).sum()))?;
            if is_bare && !trash.list(Filter::default())?.is_empty() {
                say("the rest is within the TTL and the quota; --all empties the trash");
            }
        }
    }
    Ok(0)
}

fn line(token: &impl std::fmt::Display, path: &[u8], size: u64, kept_at: SystemTime) -> String {
    format!("{token}\t{}\t{size} bytes\t{}", printable_name(path), age(kept_at))
}

fn list(lines: impl ExactSizeIterator<Item = String>) -> Result<()> {
    if lines.len() == 0 { print("trash empty") } else { print_lines(lines) }
}

fn describe(entry: &Entry) -> Value {
    json!({
        "token": entry.token.to_string(),
        "original_path": String::from_utf8_lossy(&entry.path),
        "kind": entry.kind,
        "loss": entry.loss,
        "size": entry.size,
        "mode": entry.mode,
        "uid": entry.uid,
        "gid": entry.gid,
        "mtime": Event::time(entry.modified),
        "created": Event::time(entry.kept_at),
        "session": entry.session,
        "command": entry.command,
        "workspace": entry.workspace.to_string_lossy(),
    })
}

fn as_token(name: &Path) -> Option<&str> {
    name.to_str().filter(|name| name.parse::<Token>().is_ok())
}

fn find(owner: &OwnerStores, name: &Path, here: &Path) -> Result<Entry> {
    if let Some(token) = as_token(name) {
        return owner.trash.entry(token).map_err(|error| owner.explain(here, error));
    }
    // Entries have real paths, and the user may know the workspace by a symlink.
    let path = plain(name)?;
    let real =
        path.parent().zip(path.file_name()).map(|(folder, name)| super::resolve_existing(folder).join(name));
    let spellings: Vec<_> = [path].into_iter().chain(real).collect();
    spellings.iter().for_each(|path| drop(owner.trash.discover(path)));
    let entries = owner.trash.list(Filter::default())?;
    let newest = |path: &PathBuf| entries.iter().rfind(|entry| entry.path == path.as_os_str().as_bytes());
    let found = spellings.iter().find_map(newest).cloned();
    found.ok_or_else(|| owner.explain(here, format_args!("{} is not in the trash", shown(&spellings[0]))))
}

/// Like `mv`, it puts a file into a folder that is named.
fn destination(dest: &Path, entry: &Entry) -> Result<PathBuf> {
    let dest = plain(dest)?;
    let is_folder = dest.symlink_metadata().is_ok_and(|found| found.is_dir());
    Ok(match Path::new(std::ffi::OsStr::from_bytes(&entry.path)).file_name() {
        Some(name) if is_folder && entry.kind != NodeKind::Folder => dest.join(name),
        _ => dest,
    })
}

/// A session cannot see the trash. Its daemon shows it its own entries, and checks each restore.
fn through_daemon(daemon: &DaemonArgs, action: TrashAction) -> Result<i32> {
    let own = || {
        let reply = daemon.call(async |mut client| client.list_trash(proto::Empty {}).await);
        reply.map(|list| list.entries)
    };
    let is_own = |owner: &OwnerArgs| owner.user.is_none() && owner.trash_path.is_none();
    match action {
        TrashAction::List { filter: FilterArgs { session: None, workspace: None, command }, json, owner }
            if is_own(&owner) =>
        {
            let mut entries = own()?;
            entries.retain(|entry| command.as_ref().is_none_or(|command| *command == entry.command_id));
            if json {
                let describe = |entry: &proto::TrashEntry| {
                    json!({
                        "token": entry.token,
                        "original_path": String::from_utf8_lossy(&entry.path),
                        "size": entry.size,
                        "created": entry.kept_at,
                        "command": entry.command_id,
                    })
                };
                print_json(&entries.iter().map(describe).collect::<Vec<_>>())?;
            } else {
                list(entries.iter().map(|entry| {
                    let kept_at =
                        humantime::parse_rfc3339_weak(&entry.kept_at).unwrap_or_else(|_| SystemTime::now());
                    line(&entry.token, &entry.path, entry.size, kept_at)
                }))?;
            }
            Ok(0)
        }
        TrashAction::Restore { entry, dest: None, force, owner } if is_own(&owner) => {
            let token = match as_token(&entry) {
                Some(token) => token.to_owned(),
                None => {
                    let path = plain(&entry)?;
                    let newest = own()?.into_iter().rfind(|entry| entry.path == path.as_os_str().as_bytes());
                    newest.with_context(|| format!("{} is not in this session's trash", shown(&path)))?.token
                }
            };
            let request = proto::RestoreRequest { token: token.clone(), force };
            match daemon.call(async |mut client| client.restore_trash(request).await) {
                Ok(proto::TrashList { entries }) => {
                    let named = entries.iter().find(|entry| entry.token == token).or(entries.first());
                    print_lines(named.map(|entry| format!("restored to {}", printable_name(&entry.path))))
                        .map(|()| 0)
                }
                Err(refusal) if refusal.to_string().contains("(rule=") => {
                    say(refusal);
                    Ok(REFUSED)
                }
                Err(error) => Err(error),
            }
        }
        TrashAction::List { .. } => {
            refuse("trash list` with `--session`, `--workspace`, `--user` or `--trash-path")
        }
        TrashAction::Restore { .. } => refuse("trash restore` with `--dest`, `--user` or `--trash-path"),
        TrashAction::Purge { .. } => refuse("trash purge"),
    }
}
