//! Telling what tools rewrite as they go, such as `.git/index`, from what a person would miss.

use std::collections::{HashMap, HashSet};

use agentsh_base::path::{above, beneath, components, join, split};

use super::Loss;
use super::journal::Kept;
use crate::node::NodeKind;
use crate::tree::Tree;

/// Caches that do not mark themselves with a `CACHEDIR.TAG`, or not always.
const CACHES: &[&str] = &[
    "__pycache__",
    ".pytest_cache",
    ".mypy_cache",
    ".ruff_cache",
    ".hypothesis",
    ".cache",
    ".vite",
    ".vite-temp",
    ".turbo",
    ".parcel-cache",
    ".next",
    ".gradle",
    ".nyc_output",
];
const CACHE_FILES: &[&str] = &[".coverage", ".eslintcache", "tsconfig.tsbuildinfo"];
const REPOSITORIES: &[&str] = &[".git", ".hg", ".jj", ".svn"];
const TEMPORARY_FOLDERS: [&[u8]; 2] = [b"/tmp", b"/var/tmp"];

fn is_among(path: &[u8], names: &[&str]) -> bool {
    names.iter().any(|name| name.as_bytes() == split(path).1)
}

/// The folders above `path`, but for the workspace and those above it, which may be called anything.
fn folders<'a>(path: &'a [u8], workspace: &'a [u8]) -> impl Iterator<Item = &'a [u8]> {
    above(path).filter(move |folder| beneath(workspace, folder).is_none())
}

pub(super) fn is_temporary(path: &[u8], workspace: &[u8]) -> bool {
    beneath(path, workspace).is_none() && TEMPORARY_FOLDERS.iter().any(|top| beneath(path, top).is_some())
}

/// By its path alone.
pub(super) fn is_in_cache(path: &[u8], workspace: &[u8]) -> bool {
    is_among(path, CACHE_FILES) || folders(path, workspace).chain([path]).any(|it| is_among(it, CACHES))
}

/// The `.git` folder that holds `path`, and the way from there.
fn in_git(path: &[u8]) -> Option<(&[u8], &[u8])> {
    let folder = above(path).find(|folder| folder.ends_with(b"/.git"))?;
    Some((folder, beneath(path, folder)?))
}

pub(super) fn is_in_repository(path: &[u8]) -> bool {
    in_git(path).is_some()
}

fn is_unfinished(rest: &[u8]) -> bool {
    rest.ends_with(b".lock")
        || components(rest).any(|name| name.starts_with(b"tmp_") || name.starts_with(b".tmp"))
}

/// The `.git` folder, if this is one of its objects or packs.
pub(super) fn repository_of_object(path: &[u8]) -> Option<&[u8]> {
    let (folder, rest) = in_git(path)?;
    (rest.starts_with(b"objects/") && !is_unfinished(rest)).then_some(folder)
}

/// Whether nothing would ever be said of a new file here.
pub(super) fn is_passing(path: &[u8], workspace: &[u8]) -> bool {
    match in_git(path) {
        Some((_, rest)) => is_unfinished(rest) || !(is_branch(rest) || rest.starts_with(b"objects/pack/")),
        None => is_in_cache(path, workspace),
    }
}

/// The way within a repository, or within one of its submodules' or worktrees' own folders.
fn is_branch(rest: &[u8]) -> bool {
    let has = |part: &[u8]| [b"/", rest].concat().windows(part.len()).any(|it| it == part);
    let is_head = split(rest).1 == b"HEAD" && !has(b"/refs/");
    !has(b"/logs/") && (is_head || has(b"/refs/heads/") || has(b"/refs/tags/") || has(b"/reftable/"))
}

/// What a path is to an undo.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Class<'p> {
    Work,
    /// A tool makes it again.
    Cache,
    /// In a repository's own folder, with the way from there.
    History(&'p [u8], &'p [u8]),
}

pub(super) struct Bookkeeping<'a> {
    tree: &'a Tree,
    workspace: &'a [u8],
    /// The repositories' folders that the command deleted, or left unusable.
    destroyed: HashSet<&'a [u8]>,
    tagged: HashMap<Vec<u8>, bool>,
    packed: HashMap<Vec<u8>, Vec<u8>>,
}

/// The repository, submodule or worktree that cannot do without this.
fn depends_on<'p>(name: &'p [u8], kept: &Kept) -> Option<&'p [u8]> {
    let (folder, last) = split(name);
    let is_inner = |rest: &[u8]| {
        (rest.starts_with(b"modules/") || rest.starts_with(b"worktrees/"))
            && !components(rest).any(|name| name == b"logs" || name == b"refs")
    };
    let is_git = folder.ends_with(b".git") || in_git(folder).is_some_and(|(_, rest)| is_inner(rest));
    match (last, kept.meta.kind) {
        _ if kept.loss != Loss::Deleted => None,
        (b"HEAD", _) | (b"objects" | b"refs", NodeKind::Folder) if is_git => Some(folder),
        (_, NodeKind::Folder) if is_among(name, REPOSITORIES) => Some(name),
        _ => None,
    }
}

impl<'a> Bookkeeping<'a> {
    pub fn new(
        tree: &'a Tree,
        workspace: &'a [u8],
        losses: impl Iterator<Item = (&'a [u8], &'a Kept)>,
    ) -> Self {
        let destroyed = losses.filter_map(|(name, kept)| depends_on(name, kept)).collect();
        Self { tree, workspace, destroyed, tagged: HashMap::new(), packed: HashMap::new() }
    }

    pub fn class<'p>(&mut self, path: &'p [u8]) -> Class<'p> {
        let workspace = self.workspace;
        for folder in above(path).filter(|folder| beneath(workspace, folder).is_none()) {
            let is_bare = || self.destroyed.contains(folder) || self.has(folder, b"objects");
            if is_among(folder, REPOSITORIES) || (folder.ends_with(b".git") && is_bare()) {
                return Class::History(folder, beneath(path, folder).unwrap_or_default());
            }
            if is_among(folder, CACHES) || self.is_tagged(folder) {
                return Class::Cache;
            }
        }
        if is_among(path, CACHE_FILES) || is_among(path, CACHES) { Class::Cache } else { Class::Work }
    }

    pub fn is_destroyed(&self, path: &[u8]) -> bool {
        above(path).chain([path]).any(|folder| self.destroyed.contains(folder))
    }

    pub fn covers(&mut self, path: &[u8]) -> bool {
        match self.class(path) {
            Class::History(..) => !self.is_destroyed(path),
            class => class == Class::Cache,
        }
    }

    /// Bookkeeping that a tool can make again. A branch is not, since it may hold new commits.
    pub fn is_derived(&mut self, path: &[u8]) -> bool {
        matches!(self.class(path), Class::Cache | Class::History(_, b"index"))
    }

    /// Whether a change here is a commit, a checkout or the like.
    pub fn moves_history(&mut self, path: &[u8]) -> bool {
        matches!(self.class(path), Class::History(_, rest) if is_branch(rest) && !is_unfinished(rest))
    }

    /// Whether a repository lacks something once this is deleted. Git deletes much in the course of
    /// its work that would do harm if it came back, such as `MERGE_HEAD`, or a ref that it has packed.
    pub fn is_missed(&mut self, repository: &[u8], rest: &[u8], has_repacked: bool) -> bool {
        match components(rest).collect::<Vec<_>>()[..] {
            _ if is_unfinished(rest) => false,
            [b"objects", b"info", ..] | [b"logs", b"refs", b"remotes" | b"stash", ..] => false,
            [b"objects", ..] => !has_repacked,
            [b"refs", b"heads" | b"tags" | b"notes", ..] => !self.is_packed(repository, rest),
            [b"index" | b"packed-refs" | b"description" | b"logs" | b"branches" | b"lfs", ..] => true,
            _ => is_setting(rest),
        }
    }

    fn is_packed(&mut self, repository: &[u8], name: &[u8]) -> bool {
        let read = || self.tree.hold(&join(repository, b"packed-refs")).and_then(crate::change::content);
        let packed = self.packed.entry(repository.to_vec()).or_insert_with(|| read().unwrap_or_default());
        crate::lines::split(packed).any(|line| line.strip_suffix(name).is_some_and(|id| id.ends_with(b" ")))
    }

    fn has(&self, folder: &[u8], name: &[u8]) -> bool {
        matches!(self.tree.stat(&join(folder, name)), Ok(Some(_)))
    }

    /// A build folder that was deleted whole has lost its tag, and so counts as a loss.
    pub fn is_tagged(&mut self, folder: &[u8]) -> bool {
        if let Some(&known) = self.tagged.get(folder) {
            return known;
        }
        let is_tagged = self.has(folder, b"CACHEDIR.TAG") && !self.has(folder, b"pyvenv.cfg");
        *self.tagged.entry(folder.to_vec()).or_insert(is_tagged)
    }
}

/// What a person writes in a repository's folder.
pub(super) fn is_setting(rest: &[u8]) -> bool {
    rest == b"config" || (rest != b"info/refs" && matches!(components(rest).next(), Some(b"hooks" | b"info")))
}
