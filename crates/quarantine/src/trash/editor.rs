//! Changing a workspace on the user's behalf, with all that is displaced going to the trash.
//!
//! Restore, undo, rollback and apply all work through this. Paths are absolute.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use agentsh_base::path::{above, split};
use rustix::fs::{self, AtFlags, Stat};
use rustix::io::Errno;

use super::{Batch, BatchOrigin, DirEntryRef, Label, Loss, Trash};
use crate::error::{StepContext, optional};
use crate::node::{self, Meta, NodeKind, Snapshot, Time, is_folder};
use crate::tree::Tree;
use crate::{Error, Result, TRASH_PREFIX, places};

pub(crate) struct Editor {
    pub tree: Tree,
    pub(super) batch: Batch,
    /// Folders get their modes and times last, since filling them needs the one and spoils the other.
    folders: BTreeMap<Vec<u8>, Meta>,
    home: OwnedFd,
    /// What the `STAGING` file says.
    staging_in: Vec<u8>,
}

/// In the home trash. It names the folder in which a kill may have left half a file.
const STAGING: &[u8] = b"staging";

pub(super) fn staging_name() -> Vec<u8> {
    format!("{TRASH_PREFIX}.new-{}", rustix::process::geteuid().as_raw()).into()
}

impl Editor {
    /// The caller holds the trash's lock.
    pub fn new(trash: &Arc<Trash>, origin: BatchOrigin, label: Label) -> Result<Self> {
        let (tree, home) = (Tree::whole()?, places::make_own(&trash.settings.home)?);
        if let Ok(folder) = places::read(&home, STAGING) {
            let _ = tree
                .writable(&folder)
                .and_then(|folder| fs::unlinkat(folder, staging_name(), AtFlags::empty()));
        }
        let batch = trash.batch_from(origin, label);
        Ok(Self { tree, batch, folders: BTreeMap::new(), home, staging_in: Vec::new() })
    }

    fn remove_one(&self, path: &[u8], stat: &Stat, loss: Loss) -> Result<()> {
        let (folder, name) = split(path);
        let folder = self.tree.writable(folder).step("remove", path)?;
        match self.batch.remove(DirEntryRef { folder: folder.as_fd(), name, path, stat }, loss) {
            Err(Error::Call(cause)) => return Err(cause).step("remove", path),
            outcome => outcome?,
        };
        self.tree.forget(path);
        Ok(())
    }

    /// Moves a path and all beneath it to the trash. Says whether anything was there.
    pub fn remove(&self, path: &[u8], loss: Loss) -> Result<bool> {
        let Some(stat) = self.tree.stat(path)? else { return Ok(false) };
        if is_folder(&stat) {
            for (inner, stat) in self.tree.walk(path, |_, _| true)?.iter().rev() {
                self.remove_one(inner, stat, Loss::Deleted)?;
            }
        }
        self.remove_one(path, &stat, loss).map(|()| true)
    }

    /// Like `remove`, but a folder that still holds something stays.
    pub fn remove_alone(&self, path: &[u8]) -> Result<bool> {
        let Some(stat) = self.tree.stat(path)? else { return Ok(false) };
        match self.remove_one(path, &stat, Loss::Deleted) {
            Err(Error::Io { cause: Errno::NOTEMPTY | Errno::BUSY, .. }) if is_folder(&stat) => Ok(false),
            outcome => outcome.map(|()| true),
        }
    }

    /// Makes `path` a folder like `meta`. One that is there keeps its content.
    pub fn folder(&mut self, path: &[u8], meta: &Meta) -> Result<()> {
        let (parent, name) = split(path);
        match self.tree.stat(path)? {
            Some(stat) if is_folder(&stat) => {
                if (Snapshot::of(&stat), stat.st_uid, stat.st_gid) != (meta.look(), meta.uid, meta.gid) {
                    let folder = self.tree.folder(parent).step("open", parent)?;
                    self.batch.before_change(DirEntryRef {
                        folder: folder.as_fd(),
                        name,
                        path,
                        stat: &stat,
                    })?;
                }
            }
            _ => {
                let parent = self.parent_of(path, meta)?;
                let is_new = !self.remove(path, Loss::Replaced)?;
                self.batch.note_edit(path, meta.look(), is_new)?;
                places::make_folder(parent, name).step("create", path)?;
            }
        }
        self.folders.insert(path.to_vec(), meta.clone());
        Ok(())
    }

    /// The folder that `path` goes in. Missing ones are made, for the owner in `like`.
    pub fn parent_of(&mut self, path: &[u8], like: &Meta) -> Result<OwnedFd> {
        let parent = split(path).0;
        if let Some(folder) = optional(self.tree.writable(parent)).step("open", parent)? {
            return Ok(folder);
        }
        let now = Time::now();
        let plain = Meta {
            kind: NodeKind::Folder,
            mode: 0o755,
            size: 0,
            accessed: now,
            modified: now,
            xattrs: Vec::new(),
            ..*like
        };
        for folder in above(path) {
            if !self.tree.stat(folder)?.is_some_and(|stat| is_folder(&stat)) {
                self.folder(folder, &plain)?;
            }
        }
        self.tree.writable(parent).step("open", parent)
    }

    /// Has `make` create a node under another name, and moves it to `path` once it is whole.
    pub fn put(
        &mut self,
        path: &[u8],
        meta: &Meta,
        make: impl FnOnce(BorrowedFd<'_>, &[u8]) -> rustix::io::Result<()>,
    ) -> Result<()> {
        let (folder, staged) = (self.parent_of(path, meta)?, staging_name());
        if self.staging_in != split(path).0 {
            self.staging_in = split(path).0.to_vec();
            let _ = places::ensure(&self.home, STAGING, &self.staging_in);
        }
        let _ = fs::unlinkat(&folder, &staged, AtFlags::empty());
        places::staging(&folder, &staged, || {
            let stat = make(folder.as_fd(), &staged)
                .and_then(|()| meta.apply(node::hold(&folder, &staged)?))
                .and_then(|()| node::lstat(&folder, &staged))
                .step("write", path)?;
            let is_new = !self.remove(path, Loss::Replaced)?;
            self.batch.note_edit(path, Snapshot::of(&stat), is_new)?;
            node::rename_new(&folder, &staged, &folder, split(path).1).step("write", path)
        })
    }

    /// Makes `path` another name of `first`. Says whether the filesystem would.
    pub fn link(&mut self, path: &[u8], meta: &Meta, first: &[u8]) -> Result<bool> {
        let (from, name) = split(first);
        let from = self.tree.folder(from).step("open", from)?;
        match self.put(path, meta, |folder, staged| fs::linkat(&from, name, folder, staged, AtFlags::empty()))
        {
            Err(Error::Io { cause: Errno::XDEV | Errno::PERM | Errno::MLINK | Errno::NOTSUP, .. }) => {
                Ok(false)
            }
            outcome => outcome.map(|()| true),
        }
    }

    /// Renames `from`, if it is there. What is at `to` goes to the trash.
    pub fn rename(&mut self, from: &[u8], to: &[u8]) -> Result<()> {
        let Some(stat) = self.tree.stat(from)? else { return Ok(()) };
        let destination = self.parent_of(to, &Meta::of(&stat))?;
        self.remove(to, Loss::Replaced)?;
        // A folder that gets another parent has its `..` written.
        let itself = if is_folder(&stat) { self.tree.writable(from).map(drop) } else { Ok(()) };
        itself
            .and_then(|()| self.tree.writable(split(from).0))
            .and_then(|source| node::rename_new(source, split(from).1, destination, split(to).1))
            .step("rename", from)?;
        self.tree.moved(from, to);
        Ok(())
    }

    /// Returns the id under which `undo` knows the edit, and how many entries it displaced.
    pub fn finish(self) -> Result<(String, u64)> {
        for (path, meta) in self.folders.iter().rev() {
            match self.tree.hold(path).and_then(|folder| meta.apply(folder)) {
                // Another user's folder, in which this one may write, or one that was removed after all.
                Ok(()) | Err(Errno::PERM | Errno::NOENT) => self.tree.forget(path),
                Err(cause) => return Err(cause).step("set the mode of", path),
            }
        }
        let _ = fs::unlinkat(&self.home, STAGING, AtFlags::empty());
        Ok((self.batch.command().to_owned(), self.batch.finish().kept))
    }
}
