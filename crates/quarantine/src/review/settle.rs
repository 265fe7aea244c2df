//! Looking at held changes, and applying or discarding them.

use std::collections::{BTreeMap, HashMap};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use agentsh_base::path::{self, above, as_bytes, join};
use rustix::fs::{self, AtFlags, Stat};

use super::{LOG, ReviewHeader, ReviewLog, UPPER, VERSION, folder_in};
use crate::change::{self, Change};
use crate::error::{StepContext, optional};
use crate::node::{self, Meta, NodeKind, Snapshot, inode, is_folder};
use crate::trash::{BatchOrigin, Editor};
use crate::tree::{self, Tree, is_ours};
use crate::{Error, Label, Result, Trash, lines, places};

/// One session's held changes.
#[derive(Debug, Clone)]
pub struct Review {
    pub session: String,
    pub workspace: PathBuf,
    pub created: SystemTime,
    pub(super) folder: PathBuf,
}

impl Review {
    /// Oldest first.
    pub fn list(state: &Path) -> Result<Vec<Self>> {
        let Some(all) = places::open_own(&folder_in(state))? else { return Ok(Vec::new()) };
        let mut reviews = Vec::new();
        for name in tree::list(all).step("list", as_bytes(&folder_in(state)))? {
            reviews.extend(places::as_id(&name).map(|id| Self::open(state, id)).transpose()?.flatten());
        }
        reviews.sort_by_key(|review| review.created);
        Ok(reviews)
    }

    pub(super) fn open(state: &Path, id: &str) -> Result<Option<Self>> {
        let folder = folder_in(state).join(id);
        let Some(opened) = places::open_own(&folder)? else { return Ok(None) };
        let text =
            optional(places::read_first(opened, LOG)).step("read", as_bytes(&folder))?.unwrap_or_default();
        Ok(lines::header(&text, VERSION, as_bytes(&folder))?.map(|header: ReviewHeader| Self {
            session: header.session,
            workspace: path::owned(&header.workspace),
            created: header.created.into(),
            folder,
        }))
    }

    fn opened(&self) -> Result<OwnedFd> {
        places::open_own(&self.folder)?.ok_or_else(|| {
            Error::NotFound(format!("the changes of session {} are already settled", self.session))
        })
    }

    pub fn is_running(&self) -> bool {
        self.opened()
            .is_ok_and(|folder| fs::flock(folder, fs::FlockOperation::NonBlockingLockShared).is_err())
    }

    fn lock(&self) -> Result<OwnedFd> {
        Some(self.opened()?).filter(|folder| places::try_lock(folder)).ok_or_else(|| {
            Error::Invalid(format!(
                "session {} is still running; end it before you settle its changes",
                self.session
            ))
        })
    }

    fn trees(&self) -> Result<(Tree, Tree)> {
        let upper = tree::descend(self.opened()?, UPPER).step("open", as_bytes(&self.folder))?;
        Ok((Tree::at(as_bytes(&self.workspace))?, Tree::new(upper)))
    }

    /// What an apply would do to the workspace as it is now. A folder comes before what is in it.
    pub fn changes(&self) -> Result<Vec<Change>> {
        let mut log = ReviewLog::default();
        let text = places::read(self.opened()?, LOG).step("read", as_bytes(&self.folder))?;
        lines::parse(&text).for_each(|record| log.add(record));
        let (lower, upper) = self.trees()?;
        let mut held = upper.walk(b"", |path, _| !is_ours(path))?;
        held.extend(upper.stat(b"")?.map(|stat| (Vec::new(), stat)));

        let mut changes = BTreeMap::new();
        let mut note = |path: &[u8], before: Option<&Stat>, after: Option<&Stat>| {
            let (before, after) = (before.map(Snapshot::of), after.map(Snapshot::of));
            let conflicts = before != log.seen.get(path).copied() && (before.is_some() || !log.hides(path));
            let (before, after) = (before.map(Into::into), after.map(Into::into));
            changes.insert(path.to_vec(), Change { path: path.to_vec(), before, after, conflicts });
        };
        let mut gone: Vec<&[u8]> = log.hidden.iter().map(Vec::as_slice).collect();
        gone.retain(|path| !log.hides(path::split(path).0));
        let mut needed = std::collections::HashSet::new();
        for (path, stat) in held.iter().rev() {
            let (found, look) = (lower.stat(path)?, Snapshot::of(stat));
            let is_as_seen = log.seen.get(path) == Some(&look) && !log.hides(path);
            let is_change = match found.as_ref().map(Snapshot::of) {
                Some(now) if now.kind == NodeKind::Folder && look.kind == NodeKind::Folder => {
                    now.mode != look.mode && !is_as_seen
                }
                Some(now) if change::Side::from(now) == look.into() && is_same(&lower, &upper, path)? => {
                    false
                }
                // Opened for writing but never written, while the workspace moved on.
                now if is_as_seen && now != Some(look) => needed.contains(&path[..]),
                _ => true,
            };
            if is_change {
                note(path, found.as_ref(), Some(stat));
                needed.extend(above(path));
                if found.as_ref().is_some_and(is_folder) && !is_folder(stat) {
                    gone.push(path);
                }
            }
        }
        for top in gone {
            let mut found = lower.walk(top, |path, _| !is_ours(path))?;
            found.extend(lower.stat(top)?.map(|stat| (top.to_vec(), stat)));
            for (path, stat) in found.iter().filter(|(path, _)| !held.contains_key(*path)) {
                note(path, Some(stat), None);
            }
        }
        Ok(changes.into_values().collect())
    }

    /// The bytes of a file or the target of a symlink, before and after.
    pub fn contents(&self, change: &Change) -> Result<[Vec<u8>; 2]> {
        let (lower, upper) = self.trees()?;
        let read = |tree: &Tree, side: Option<change::Side>| match side {
            Some(_) => tree.hold(&change.path).and_then(change::content).step("read", &change.path),
            None => Ok(Vec::new()),
        };
        Ok([read(&lower, change.before)?, read(&upper, change.after)?])
    }

    /// Makes the changes, as one batch that `undo` reverses. If it is cut short, they are still held.
    pub fn apply(&self, trash: &Arc<Trash>, force: bool) -> Result<Vec<Change>> {
        let (folder, _lock) = (self.lock()?, trash.lock()?);
        let changes = self.changes()?;
        let conflicts: Vec<_> = changes.iter().filter(|it| it.conflicts).map(|it| it.path.clone()).collect();
        if !conflicts.is_empty() && !force {
            return Err(Error::Conflict(conflicts));
        }
        let label = Label {
            session: self.session.clone(),
            command: String::new(),
            summary: format!("agentsh review apply --session {}", self.session),
            workspace: self.workspace.clone(),
            ..Label::default()
        };
        let (mut editor, (_, upper)) = (Editor::new(trash, BatchOrigin::Edit, label)?, self.trees()?);
        let absolute = |change: &Change| join(as_bytes(&self.workspace), &change.path);
        for change in changes.iter().rev().filter(|change| change.after.is_none()) {
            editor.remove_alone(&absolute(change))?;
        }
        let mut placed = HashMap::<_, Vec<u8>>::new();
        for change in changes.iter().filter(|change| change.after.is_some()) {
            let (path, node) = (absolute(change), upper.hold(&change.path).step("read", &change.path)?);
            let Some(stat) = upper.stat(&change.path)? else { continue };
            let mut meta = Meta::read(&node, &stat);
            // The copy of another user's file is ours only because we could not give it away.
            if let Some(found) = editor.tree.stat(&path)?.filter(|_| !rustix::process::geteuid().is_root()) {
                meta.uid = found.st_uid;
            }
            if is_folder(&stat) {
                editor.folder(&path, &meta)?;
            } else if !placed
                .get(&inode(&stat))
                .map_or(Ok(false), |first| editor.link(&path, &meta, first))?
            {
                editor.put(&path, &meta, |folder, name| node::copy(&node, folder, name))?;
                placed.extend((stat.st_nlink > 1).then_some((inode(&stat), path)));
            }
        }
        editor.finish()?;
        drop(upper);
        // The held copies are about to go.
        places::open_folder(
            tree::resolve(fs::CWD, as_bytes(&self.workspace)).step("open", as_bytes(&self.workspace))?,
            b".",
        )
        .and_then(fs::syncfs)
        .step("write", as_bytes(&self.workspace))?;
        self.erase(&folder).map(|()| changes)
    }

    pub fn discard(&self) -> Result<()> {
        self.erase(&self.lock()?)
    }

    /// The log goes first: half an upper tree must never be applied.
    fn erase(&self, folder: &OwnedFd) -> Result<()> {
        let path = as_bytes(&self.folder);
        fs::unlinkat(folder, LOG, AtFlags::empty()).step("remove", path)?;
        Tree::new(tree::descend(folder, b"..").step("remove", path)?).erase(path::split(path).1)
    }
}

fn is_same(lower: &Tree, upper: &Tree, path: &[u8]) -> Result<bool> {
    lower.hold(path).and_then(|before| node::same_content(before, upper.hold(path)?)).step("read", path)
}
