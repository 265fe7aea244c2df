//! A stand-in for a project, in which a client may write its lock file and leave the real one alone.
//!
//! It has the project's place in a tree of its own, so that relative paths and settings in the folders
//! above still work. What a client rewrites is copied, what it would fill is left out, and all else is a link.

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};

use super::context::ResolveCtx;
use crate::ResolveError;
use crate::commands::is_in;
use crate::locks::{read_bytes, read_text};

const REWRITTEN: &str = "package.json package-lock.json npm-shrinkwrap.json pnpm-lock.yaml pnpm-workspace.yaml yarn.lock \
                         bun.lock bun.lockb pyproject.toml uv.lock poetry.lock pylock.toml Cargo.toml Cargo.lock";
const LEFT_OUT: &str =
    "node_modules .venv .pnp.js .pnp.cjs .pnp.loader.mjs install-state.gz unplugged yarn-error.log";
const SETTINGS: &str = ".npmrc .yarnrc .yarnrc.yml bunfig.toml .cargo uv.toml rust-toolchain rust-toolchain.toml .tool-versions \
                        .python-version .node-version .nvmrc";
/// How far above a project its neighbours are linked unless its manifest reaches further, and how many of them.
const LEVELS_ABOVE: usize = 2;
const MAX_NEIGHBOURS: usize = 500;
const MAX_ENTRIES: usize = 20_000;
const MAX_FOLDERS: usize = 500_000;
const MAX_MEMBER_DEPTH: usize = 6;

pub struct Shadow {
    root: PathBuf,
    project: PathBuf,
    /// It has the project's settings, and none of its dependencies.
    is_blank: bool,
    levels_above: usize,
    opened: BTreeSet<PathBuf>,
}

impl Shadow {
    pub fn of(cx: &mut ResolveCtx<'_>, project: &Path) -> Result<Self, ResolveError> {
        Self::new(cx.scratch("project")?, project, false)
    }

    pub fn blank(cx: &mut ResolveCtx<'_>, project: &Path) -> Result<Self, ResolveError> {
        Self::new(cx.scratch("blank")?, project, true)
    }

    fn new(root: PathBuf, project: &Path, is_blank: bool) -> Result<Self, ResolveError> {
        let manifests = ["package.json", "pyproject.toml", "Cargo.toml"]
            .map(|it| read_text(&project.join(it)).unwrap_or_default());
        let reaches = |levels: &usize| manifests.iter().any(|text| text.contains(&"../".repeat(*levels)));
        let levels_above =
            (LEVELS_ABOVE..project.components().count()).rfind(reaches).unwrap_or(LEVELS_ABOVE);
        let mut shadow =
            Self { root, project: project.to_owned(), is_blank, levels_above, opened: BTreeSet::new() };
        shadow.open(project).map(|()| shadow)
    }

    pub fn place(&self, real: &Path) -> PathBuf {
        self.root.join(real.strip_prefix("/").unwrap_or(real))
    }

    /// Makes this folder, and those above it, folders of the shadow's own.
    pub fn open(&mut self, folder: &Path) -> Result<(), ResolveError> {
        for folder in folder.ancestors().collect::<Vec<_>>().into_iter().rev() {
            if self.opened.insert(folder.to_owned()) {
                self.fill(folder).map_err(ResolveError::io("copy", folder))?;
            }
        }
        Ok(())
    }

    fn fill(&self, folder: &Path) -> io::Result<()> {
        let place = self.place(folder);
        if place.is_symlink() {
            std::fs::remove_file(&place)?;
        }
        std::fs::create_dir_all(&place)?;
        let listed = |limit| {
            let entries = folder.read_dir().into_iter().flatten().flatten();
            entries.filter_map(|entry| entry.file_name().into_string().ok()).take(limit)
        };
        let mut names: BTreeSet<String> = BTreeSet::new();
        if folder.starts_with(&self.project) {
            names.extend(listed(MAX_ENTRIES));
        } else if self.project.ancestors().take(1 + self.levels_above).any(|above| above == folder) {
            names.extend(
                listed(MAX_NEIGHBOURS).filter(|name| !name.starts_with('.') && !is_in(REWRITTEN, name)),
            );
        }
        let usual =
            SETTINGS.split(' ').chain(REWRITTEN.split(' ').filter(|_| folder.starts_with(&self.project)));
        names.extend(usual.filter(|name| folder.join(name).exists()).map(str::to_owned));
        for name in names.iter().filter(|name| !is_in(LEFT_OUT, name)) {
            if !is_in(REWRITTEN, name) {
                // A policy may forbid a name, and the client will say if it needs that file.
                let _ = std::os::unix::fs::symlink(folder.join(name), place.join(name));
            } else if !self.is_blank {
                let text = read_bytes(&folder.join(name))
                    .map_err(|cause| io::Error::other(format!("{name}: {cause}")))?;
                std::fs::write(place.join(name), text)?;
            }
        }
        Ok(())
    }

    /// Opens each folder that may be a member of the project's workspace.
    pub fn open_members(&mut self, cx: &mut ResolveCtx<'_>, manifest: &str) -> Result<(), ResolveError> {
        members(cx, &self.project.clone(), manifest)?.iter().try_for_each(|folder| self.open(folder))
    }
}

/// Each folder of the project that has a `manifest`.
pub fn members(
    cx: &mut ResolveCtx<'_>,
    project: &Path,
    manifest: &str,
) -> Result<Vec<PathBuf>, ResolveError> {
    let (mut waiting, mut seen, mut found) = (vec![(project.to_owned(), 0)], 0, Vec::new());
    while let Some((folder, depth)) = waiting.pop() {
        seen += 1;
        if seen > MAX_FOLDERS {
            return Err(ResolveError::TooManyFolders { project: project.to_owned(), limit: MAX_FOLDERS });
        }
        for entry in folder.read_dir().into_iter().flatten().flatten() {
            let name = entry.file_name();
            let is_apart = name.as_encoded_bytes().starts_with(b".")
                || name == "node_modules"
                || name == "site-packages";
            if name == manifest && cx.consult(&entry.path()) {
                found.push(folder.clone());
            } else if !is_apart
                && depth < MAX_MEMBER_DEPTH
                && entry.file_type().is_ok_and(|kind| kind.is_dir())
            {
                waiting.push((entry.path(), depth + 1));
            }
        }
    }
    Ok(found)
}
