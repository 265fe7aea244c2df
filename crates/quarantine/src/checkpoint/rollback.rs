//! Comparing a workspace with a checkpoint, and making it match.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;

use agentsh_base::path::{above, as_bytes, join};
use agentsh_base::text::printable_name;
use rustix::fs::{self, FlockOperation, Mode, OFlags, Stat};
use rustix::io::Errno;

use super::objects::{Objects, digest};
use super::{Checkpoint, Checkpoints, Progress, SavedContent, SavedFile, can_list};
use crate::change::{self, Change, Side};
use crate::error::StepContext;
use crate::node::{self, Meta, NodeKind, Snapshot};
use crate::trash::{BatchOrigin, Editor};
use crate::tree::Tree;
use crate::{Error, Label, Result, Trash, places};

/// A checkpoint beside its workspace. No purge runs while this lives.
pub struct Comparison {
    /// From the checkpoint (`before`) to the workspace (`after`).
    pub changes: Vec<Change>,
    checkpoint: Checkpoint,
    saved: BTreeMap<Vec<u8>, SavedFile>,
    /// For each further name of a file, its first.
    links: HashMap<Vec<u8>, Vec<u8>>,
    objects: Objects,
    _lock: OwnedFd,
}

impl Checkpoints {
    pub fn compare(&self, checkpoint: &Checkpoint, progress: Progress<'_>) -> Result<Comparison> {
        let (storage, objects) = self.lock(FlockOperation::LockShared)?;
        let (root, tree) = (as_bytes(&checkpoint.workspace), Tree::whole()?);
        let (mut saved, mut found) = (self.manifest(&storage, checkpoint)?, self.survey(&tree, root)?);
        let unreadable = saved.extract_if(.., |_, saved| saved.content == SavedContent::Unreadable);
        let mut left_alone: HashSet<_> = unreadable.map(|(path, _)| path).collect();
        let is_closed =
            |(path, stat): &(&Vec<u8>, &Stat)| node::is_folder(stat) && !can_list(&tree, &join(root, path));
        left_alone.extend(found.iter().filter(is_closed).map(|(path, _)| path.clone()));
        let is_wanted = |path: &[u8]| !above(path).chain([path]).any(|path| left_alone.contains(path));
        found.retain(|path, _| is_wanted(path));
        saved.retain(|path, _| is_wanted(path));

        let (mut changes, mut links, mut first_names) = (BTreeMap::new(), HashMap::new(), HashMap::new());
        let change = |path: &Vec<u8>, before: Option<Snapshot>, after: Option<&Stat>| {
            let (before, after) = (before.map(Side::from), after.map(|stat| Snapshot::of(stat).into()));
            (path.clone(), Change { path: path.clone(), before, after, conflicts: false })
        };
        for ((path, entry), done) in saved.iter().zip(1..) {
            let (now, absolute) = (found.get(path), join(root, path));
            let first: &SavedFile = first_names.entry(entry.inode).or_insert(entry);
            let is_same = match now {
                Some(stat) if entry.is_untouched(stat, checkpoint.header.created) => true,
                Some(stat) => matches(&tree, &absolute, stat, entry).step("read", &absolute)?,
                None => false,
            };
            let is_link =
                first.path != *path && entry.meta.kind != NodeKind::Folder && first.content == entry.content;
            let has_parted = is_link && found.get(&first.path).map(node::inode) != now.map(node::inode);
            links.extend(is_link.then(|| (path.clone(), first.path.clone())));
            changes.extend((!is_same || has_parted).then(|| change(path, Some(entry.meta.look()), now)));
            progress(done, saved.len() as u64);
        }
        let added = found.iter().filter(|(path, _)| !saved.contains_key(*path));
        changes.extend(added.map(|(path, stat)| change(path, None, Some(stat))));
        let (changes, checkpoint) = (changes.into_values().collect(), checkpoint.clone());
        Ok(Comparison { changes, checkpoint, saved, links, objects, _lock: storage })
    }
}

/// Times do not count, nor does an owner that this user could not set.
fn matches(tree: &Tree, path: &[u8], stat: &Stat, saved: &SavedFile) -> rustix::io::Result<bool> {
    let is_owner_same = (stat.st_uid, stat.st_gid) == (saved.meta.uid, saved.meta.gid);
    if Side::from(Snapshot::of(stat)) != saved.meta.look().into()
        || (!is_owner_same && rustix::process::geteuid().is_root())
    {
        return Ok(false);
    }
    let node = tree.hold(path)?;
    let is_content_same = match &saved.content {
        SavedContent::Sha256(hash) => match node::reopen(&node, OFlags::RDONLY) {
            Err(Errno::ACCESS) => false,
            file => digest(&file?)?.0 == *hash,
        },
        SavedContent::Target(target) => node::link_target(&node)? == *target,
        SavedContent::Device(device) => stat.st_rdev == *device,
        SavedContent::None | SavedContent::Unreadable => true,
    };
    Ok(is_content_same && Meta::read(node, stat).xattrs == saved.meta.xattrs)
}

impl Comparison {
    /// The bytes of a file or the target of a symlink, before and after.
    pub fn contents(&self, change: &Change) -> Result<[Vec<u8>; 2]> {
        let path = join(as_bytes(&self.checkpoint.workspace), &change.path);
        let before = match self.saved.get(&change.path).map(|saved| &saved.content) {
            Some(SavedContent::Sha256(hash)) => self.objects.get(hash).and_then(change::read_all),
            Some(SavedContent::Target(target)) => Ok(target.clone()),
            _ => Ok(Vec::new()),
        };
        let after = match change.after {
            Some(_) => Tree::whole()?.hold(&path).and_then(change::content),
            None => Ok(Vec::new()),
        };
        Ok([before.step("read the saved copy of", &path)?, after.step("read", &path)?])
    }

    /// Makes the workspace match the checkpoint, as one batch that `undo` reverses. It checks the
    /// contents that it needs before it changes anything.
    pub fn rollback(&self, trash: &Arc<Trash>, progress: Progress<'_>) -> Result<()> {
        let Checkpoint { id, session, workspace, .. } = &self.checkpoint;
        let needed: Vec<_> = self.changes.iter().filter_map(|change| self.saved.get(&change.path)).collect();
        let (mut done, total) = (0, (needed.len() + self.changes.len()) as u64);
        let mut step = || {
            done += 1;
            progress(done, total);
        };
        for saved in &needed {
            if let SavedContent::Sha256(hash) = &saved.content
                && !self.objects.get(hash).and_then(|file| digest(&file)).is_ok_and(|found| found.0 == *hash)
            {
                let path = printable_name(&saved.path);
                return Err(Error::Invalid(format!(
                    "nothing was changed: checkpoint {id} has a damaged copy of {path}"
                )));
            }
            step();
        }

        let _lock = trash.lock()?;
        let summary = format!("agentsh checkpoint rollback {id}");
        let label =
            Label { session: session.clone(), summary, workspace: workspace.clone(), ..Label::default() };
        let mut editor = Editor::new(trash, BatchOrigin::Edit, label)?;
        let absolute = |path: &[u8]| join(as_bytes(workspace), path);
        for change in self.changes.iter().rev().filter(|change| change.before.is_none()) {
            editor.remove_alone(&absolute(&change.path))?;
            step();
        }
        for saved in needed {
            let (path, meta) = (absolute(&saved.path), &saved.meta);
            let first = self.links.get(&saved.path);
            if meta.kind == NodeKind::Folder {
                editor.folder(&path, meta)?;
            } else if !first.map_or(Ok(false), |first| editor.link(&path, meta, &absolute(first)))? {
                editor.put(&path, meta, |folder, name| self.make(saved, folder, name))?;
            }
            step();
        }
        editor.finish()?;

        // Build tools go by times, so what was only touched goes back too, if this user may do that.
        let tree = Tree::whole()?;
        for saved in self.saved.values() {
            let Ok(node) = tree.hold(&absolute(&saved.path)) else { continue };
            if fs::fstat(&node).is_ok_and(|stat| Meta::of(&stat).modified != saved.meta.modified) {
                let _ = saved.meta.apply_times(node);
            }
        }
        Ok(())
    }

    fn make(&self, saved: &SavedFile, folder: BorrowedFd<'_>, name: &[u8]) -> rustix::io::Result<()> {
        let special =
            |device| fs::mknodat(folder, name, saved.meta.kind.file_type(), Mode::RUSR | Mode::WUSR, device);
        match &saved.content {
            SavedContent::Sha256(hash) => node::copy_content(
                &self.objects.get(hash)?,
                &places::create(folder, name, OFlags::EXCL)?.into(),
            ),
            SavedContent::Target(target) => fs::symlinkat(target, folder, name),
            SavedContent::Device(device) => special(*device),
            SavedContent::None | SavedContent::Unreadable => special(0),
        }
    }
}
