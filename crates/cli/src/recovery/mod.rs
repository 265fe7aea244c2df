//! `agentsh trash`, `undo`, `changes`, `checkpoint` and `review`. They work on one user's own data, with that
//! user's rights and no daemon.

mod changes;
mod checkpoint;
mod diff;
mod owner;
mod review;
mod trash;
mod undo;

use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};
use std::time::{Duration, SystemTime};

use agentsh_base::text::printable_name;
use anyhow::{Context, Result};

pub use self::changes::{ChangesArgs, changes};
pub use self::checkpoint::{CheckpointAction, checkpoint};
pub use self::review::{ReviewAction, review};
pub use self::trash::{TrashAction, trash};
pub use self::undo::{UndoArgs, undo};

const REFUSED: i32 = 126;

fn refuse(command: &str) -> Result<i32> {
    say!(
        "A session cannot run `agentsh {command}`. It can list and restore its own trash. (rule=self-protection)"
    );
    Ok(REFUSED)
}

/// The shell may be sitting in a folder that a command has deleted.
fn current_folder() -> Result<PathBuf> {
    let remembered = || std::env::var_os("PWD").map(PathBuf::from).filter(|folder| folder.is_absolute());
    std::env::current_dir()
        .or_else(|error| remembered().map(|folder| resolve_existing(&folder)).ok_or(error))
        .context("cannot find the current folder")
}

/// An absolute path without `.` or `..`. No symlink is followed.
fn plain(path: &Path) -> Result<PathBuf> {
    let mut plain = if path.is_absolute() { PathBuf::new() } else { current_folder()? };
    for component in path.components() {
        match component {
            Component::ParentDir => drop(plain.pop()),
            Component::CurDir => {}
            name => plain.push(name),
        }
    }
    Ok(plain)
}

/// Resolves as much of an absolute path as still exists.
fn resolve_existing(path: &Path) -> PathBuf {
    let resolve = |above: &Path| {
        Some(
            above
                .canonicalize()
                .ok()?
                .components()
                .chain(path.strip_prefix(above).ok()?.components())
                .collect(),
        )
    };
    path.ancestors().find_map(resolve).unwrap_or_else(|| path.to_owned())
}

/// The real path of a folder that the user has named, or of the current one.
fn real_folder(named: Option<&Path>) -> Result<PathBuf> {
    let Some(named) = named else { return current_folder() };
    named.canonicalize().or_else(|_| Ok(resolve_existing(&plain(named)?)))
}

fn shown(path: &Path) -> String {
    printable_name(path.as_os_str().as_bytes())
}

/// A path from the workspace, if it is in it.
fn relative(path: &[u8], workspace: &Path) -> String {
    let path = Path::new(std::ffi::OsStr::from_bytes(path));
    shown(path.strip_prefix(workspace).ok().filter(|rest| !rest.as_os_str().is_empty()).unwrap_or(path))
}

/// Such as `3m ago`.
fn age(time: SystemTime) -> String {
    let seconds = time.elapsed().unwrap_or(Duration::ZERO).as_secs();
    let (length, unit) = [(86_400, 'd'), (3600, 'h'), (60, 'm')]
        .into_iter()
        .find(|&(length, _)| seconds >= length)
        .unwrap_or((1, 's'));
    format!("{}{unit} ago", seconds / length)
}

fn count(number: impl TryInto<u64>, one: &str, many: &str) -> String {
    let number = number.try_into().unwrap_or(u64::MAX);
    format!("{number} {}", if number == 1 { one } else { many })
}

/// Prints many lines with few writes.
fn print_lines(lines: impl IntoIterator<Item = String>) -> Result<()> {
    use std::io::Write;
    let mut out = std::io::BufWriter::new(std::io::stdout().lock());
    lines.into_iter().try_for_each(|line| writeln!(out, "{line}"))?;
    Ok(out.flush()?)
}
