//! The project around a folder, and the git folders that belong to it. Paths here are free of symlinks.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use agentsh_base::path::path;
use agentsh_policy::files::git_config;

use crate::policies::read_text;

const MANIFESTS: [&str; 4] = ["go.mod", "package.json", "Cargo.toml", "pyproject.toml"];
const SYSTEM_FOLDERS: [&str; 9] =
    ["/etc", "/home", "/opt", "/root", "/srv", "/usr", "/usr/local", "/var", "/var/lib"];
/// The folders of a home folder in which many programs keep their files.
pub const CONTAINERS: [&str; 5] = [".cache", ".config", ".local", ".local/share", ".local/state"];

/// Whether it holds more than one project's files, even if somebody keeps it in git.
pub fn is_shared(folder: &Path, home: &Path) -> bool {
    home.starts_with(folder)
        || folder.parent() == Some(Path::new("/home"))
        || SYSTEM_FOLDERS.iter().any(|known| folder == Path::new(known))
        || folder.strip_prefix(home).is_ok_and(|rest| CONTAINERS.iter().any(|known| rest == Path::new(known)))
        || folder.metadata().is_ok_and(|it| it.permissions().mode() & libc::S_ISVTX != 0)
}

fn nearest_with<'a>(names: &[&str], start: &'a Path, home: &Path) -> Option<&'a Path> {
    let mut folders = start.ancestors().take_while(|folder| !is_shared(folder, home));
    folders.find(|folder| names.iter().any(|name| folder.join(name).exists()))
}

/// The top of the repository or worktree around `start`.
pub fn repository<'a>(start: &'a Path, home: &Path) -> Option<&'a Path> {
    nearest_with(&[".git"], start, home)
}

/// The repository around `start`, else the nearest folder with a manifest, else `start` itself.
pub fn root<'a>(start: &'a Path, home: &Path) -> &'a Path {
    repository(start, home).or_else(|| nearest_with(&MANIFESTS, start, home)).unwrap_or(start)
}

/// What `${PROJECT_ROOT}` means, which may be one package of a larger repository.
pub fn nearest_package(workspace: &Path) -> &Path {
    let is_package =
        |folder: &&Path| MANIFESTS.iter().chain(&[".git"]).any(|name| folder.join(name).exists());
    workspace.ancestors().find(is_package).unwrap_or(workspace)
}

/// The home folder of this process.
pub fn own_home() -> PathBuf {
    let home = crate::places::own_home().unwrap_or_else(|| "/nonexistent".into());
    home.canonicalize().unwrap_or(home)
}

/// The workspace of a user who names none.
pub fn default_workspace() -> PathBuf {
    std::env::current_dir().map_or_else(|_| ".".into(), |here| root(&here, &own_home()).to_owned())
}

/// Where the git folder is, if `top` is a linked worktree or a submodule.
///
/// A session can write a `.git` file, so the folder that it names counts only if that names `top` in return.
pub fn outer_git_folder(top: &Path, home: &Path) -> Option<PathBuf> {
    let follow = |folder: &Path, name, prefix| named_in(folder, name, prefix)?.canonicalize().ok();
    let own = follow(top, ".git", "gitdir: ")?;
    let of_worktree = || {
        let list = own.parent().filter(|list| list.ends_with("worktrees"))?;
        list.parent().filter(|_| follow(&own, "gitdir", "") == Some(top.join(".git")))
    };
    let of_submodule = || {
        let entries = git_config::entries(&read_text(&own.join("config")).ok()?).ok()?;
        let named = entries.into_iter().rfind(|entry| entry.key == b"core.worktree")?.value?;
        (own.join(path(&named)).canonicalize().ok()? == top).then_some(own.as_path())
    };
    let is_git_folder = |folder: &&Path| folder.join("HEAD").is_file() && folder.join("objects").is_dir();
    let found = of_worktree().or_else(of_submodule).filter(is_git_folder);
    found.filter(|folder| !is_shared(folder, home)).map(Path::to_owned)
}

/// The folder in which the user keeps projects side by side, if `top` is a repository in one.
pub fn folder_of_projects<'a>(top: &'a Path, home: &Path) -> Option<&'a Path> {
    let is_plain = |folder: &&Path| folder.strip_prefix(home).is_ok_and(|rest| !is_hidden(rest));
    let parent = top.parent().filter(is_plain).filter(|_| home.parent().is_some())?;
    (top.join(".git").exists() && repository(parent, home).is_none()).then_some(parent)
}

pub fn is_hidden(folder: &Path) -> bool {
    folder.iter().any(|name| name.as_encoded_bytes().starts_with(b"."))
}

/// The path that one of git's files holds after `prefix`.
pub fn named_in(folder: &Path, name: &str, prefix: &str) -> Option<PathBuf> {
    let text = read_text(&folder.join(name)).ok()?;
    Some(folder.join(path(text.strip_prefix(prefix.as_bytes())?.trim_ascii_end())))
}
