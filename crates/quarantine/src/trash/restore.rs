//! Bringing entries back.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;
use std::sync::Arc;

use agentsh_base::path::{self, above, as_bytes, beneath, join, split};
use agentsh_base::text::printable_name;
use rustix::fs::{self, AtFlags, OFlags};
use rustix::io::Errno;

use super::journal::{JournalLine, Part, payload};
use super::step::Item;
use super::{BatchOrigin, Editor, Entry, Intent, Label, Loss, Trash, not_in_trash};
use crate::error::StepContext;
use crate::node::{self, Inode, Meta, NodeKind, Time, inode, is_folder};
use crate::tree::Tree;
use crate::{Error, Result};

#[derive(Debug, Clone, Default)]
pub struct Restore {
    /// The absolute path that it gets in place of its own.
    pub dest: Option<PathBuf>,
    /// Move what is in the way to the trash. A folder with something in it is never moved.
    pub force: bool,
}

/// What goes where. A folder sorts before what is in it.
pub(super) type RestorePlan = BTreeMap<Vec<u8>, Item>;

/// Drops what would have to go beneath something that comes back as a file.
pub(super) fn drop_shadowed(plan: &mut RestorePlan) {
    let is_file = |path: &[u8]| plan.get(path).is_some_and(|item| item.kept.meta.kind != NodeKind::Folder);
    let shadowed: Vec<_> = plan.keys().filter(|path| above(path).any(is_file)).cloned().collect();
    for path in shadowed {
        plan.remove(&path);
    }
}

/// The file or symlink that stands where a folder above `path` should be.
pub(super) fn obstacle<'a>(tree: &Tree, path: &'a [u8]) -> Result<Option<&'a [u8]>> {
    if !matches!(tree.folder(split(path).0), Err(Errno::NOTDIR | Errno::LOOP)) {
        return Ok(None);
    }
    for folder in above(path) {
        if tree.stat(folder)?.is_some_and(|stat| !is_folder(&stat)) {
            return Ok(Some(folder));
        }
    }
    Ok(None)
}

/// Puts payloads in place, over whatever is there.
pub(super) struct Restorer {
    pub editor: Editor,
    /// Where each copied file has gone, so that its other names become links to it.
    placed: HashMap<(Inode, Time, u64), Vec<u8>>,
}

impl Restorer {
    pub fn new(trash: &Arc<Trash>, label: Label) -> Result<Self> {
        Ok(Self { editor: Editor::new(trash, BatchOrigin::Displaced, label)?, placed: HashMap::new() })
    }

    pub fn bring(&mut self, path: &[u8], item: &Item) -> Result<()> {
        let Item { part, kept, .. } = item;
        if kept.meta.kind == NodeKind::Folder {
            return self.editor.folder(path, &kept.meta);
        }
        let (store, name) = (part.open()?, payload(kept.number));
        let source = node::hold(&store, &name).step("restore", path)?;
        let stat = fs::fstat(&source).step("restore", path)?;
        let meta = if kept.copied { kept.meta.clone() } else { Meta::read(&source, &stat) };
        let identity = (kept.inode, meta.modified, meta.size);
        let is_placed = match self.placed.get(&identity) {
            Some(first) if kept.copied && kept.loss.is_removal() => self.editor.link(path, &meta, first)?,
            _ => self.write_in_place(path, item, &source)?,
        };
        if kept.loss.is_removal() {
            self.placed.entry(identity).or_insert_with(|| path.to_vec());
        }
        if !is_placed {
            let folder = self.editor.parent_of(path, &meta)?;
            let mount = |folder| super::store::FolderId::of(folder).map(|folder| folder.mount).ok();
            if mount(&store) == mount(&folder) {
                if kept.copied {
                    meta.apply(&source).step("restore", path)?;
                }
                self.editor.remove(path, Loss::Replaced)?;
                match node::rename_new(&store, &name, &folder, split(path).1) {
                    Err(Errno::XDEV) => {}
                    outcome => return outcome.step("restore", path),
                }
            }
            self.editor.put(path, &meta, |folder, staged| {
                node::copy(&source, folder, staged)?;
                // The only other copy is about to go.
                if meta.kind == NodeKind::File {
                    fs::fsync(crate::places::open(folder, staged)?)
                } else {
                    Ok(())
                }
            })?;
        }
        fs::unlinkat(&store, &name, AtFlags::empty()).step("restore", path)
    }

    /// An overwritten file that has other names, or another owner, must keep its inode.
    fn write_in_place(&self, path: &[u8], Item { part, kept, .. }: &Item, source: &OwnedFd) -> Result<bool> {
        let user = rustix::process::geteuid();
        let must_stay = |stat: &fs::Stat| {
            // If it came back by way of a copy, it is the same file under another number.
            let is_placed = || self.placed.keys().any(|(old, ..)| *old == kept.inode);
            kept.loss.is_overwrite()
                && NodeKind::of(stat) == NodeKind::File
                && (stat.st_nlink > 1 || (stat.st_uid != user.as_raw() && !user.is_root()))
                && (inode(stat) == kept.inode || is_placed())
        };
        let Ok(node) = self.editor.tree.hold(path) else { return Ok(false) };
        let Some(stat) = fs::fstat(&node).ok().filter(must_stay) else { return Ok(false) };
        self.editor.batch.before(Intent::Truncate, node.as_fd(), path, &stat)?;
        part.mark_writing(path)?;
        let write = || {
            let from = node::reopen(source, OFlags::RDONLY)?;
            let to = node::reopen(&node, OFlags::WRONLY | OFlags::TRUNC)?;
            node::copy_content(&from, &to)?;
            fs::fsync(to)?;
            apply_if_allowed(&kept.meta, &node)
        };
        write().step("restore", path).map(|()| true)
    }

    /// Takes back one change to the file that is at `path`.
    pub fn revert(&mut self, path: &[u8], item: &Item) -> Result<()> {
        let Item { part, kept, .. } = item;
        if kept.loss.is_overwrite() {
            return self.bring(path, item);
        }
        let Some(stat) = self.editor.tree.stat(path)?.filter(|stat| NodeKind::of(stat) == kept.meta.kind)
        else {
            return Ok(());
        };
        if is_folder(&stat) {
            return self.editor.folder(path, &kept.meta);
        }
        let (node, now) = (self.editor.tree.hold(path).step("restore", path)?, Meta::of(&stat));
        if kept.loss == Loss::Appended && now.size > kept.meta.size {
            self.editor.batch.before(Intent::Truncate, node.as_fd(), path, &stat)?;
            part.mark_writing(path)?;
            let cut =
                node::reopen(&node, OFlags::WRONLY).and_then(|file| fs::ftruncate(file, kept.meta.size));
            cut.step("restore", path)?;
        } else if now.size != kept.meta.size {
            // Newer content must not look old to a build.
            let meta = Meta { modified: now.modified, ..kept.meta.clone() };
            return apply_if_allowed(&meta, &node).step("restore", path);
        }
        apply_if_allowed(&kept.meta, &node).step("restore", path)
    }
}

/// Another user's file may be writable, but its mode and times are not ours to set.
fn apply_if_allowed(meta: &Meta, node: &OwnedFd) -> rustix::io::Result<()> {
    meta.apply(node).or_else(|cause| if cause == Errno::PERM { Ok(()) } else { Err(cause) })
}

/// Takes restored entries off the record, adds `more` to it, and removes the parts that are then empty.
pub(super) fn settle(
    trash: &Trash,
    parts: &[Arc<Part>],
    restored: &[&Item],
    more: impl Fn(&Arc<Part>) -> Vec<JournalLine>,
) -> Result<()> {
    for part in parts {
        let own = restored.iter().filter(|item| Arc::ptr_eq(&item.part, part));
        let own: HashSet<_> = own.map(|item| item.kept.number).collect();
        let records = more(part).into_iter().chain(own.iter().copied().map(JournalLine::Gone));
        if let Err(error) = part.append(&records.collect::<Vec<_>>()) {
            // On a full disk, a part that has given back everything can still go.
            if !part.read()?.present().all(|kept| own.contains(&kept.number)) {
                return Err(error);
            }
            part.discard(trash)?;
        }
    }
    parts.iter().try_for_each(|part| part.tidy(trash))
}

struct ReadyRestore {
    parts: Vec<Arc<Part>>,
    /// Missing folders above it. They stay in the trash, so that their tokens bring back the rest.
    parents: RestorePlan,
    plan: RestorePlan,
}

impl ReadyRestore {
    fn entries(&self) -> Vec<Entry> {
        let all = self.parents.iter().chain(&self.plan);
        all.map(|(path, item)| Entry { path: path.clone(), ..Entry::new(&item.part, &item.kept) }).collect()
    }
}

fn items(parts: &[Arc<Part>]) -> Result<Vec<Item>> {
    let mut items = Vec::new();
    for part in parts {
        items.extend(part.read()?.present().map(|kept| Item::held(part, kept)));
    }
    items.sort_by_key(|item| (item.kept.at, item.kept.number));
    Ok(items)
}

impl Trash {
    fn prepare(&self, entry: &Entry, dest: &[u8], tree: &Tree) -> Result<ReadyRestore> {
        let parts: Vec<_> = self.parts(Some(&entry.token.batch))?.into_iter().map(Arc::new).collect();
        let own = items(&parts)?;
        let mut plan = RestorePlan::new();
        for item in &own {
            let is_inside = entry.kind == NodeKind::Folder && item.kept.number < entry.token.number;
            if let Some(rest) = beneath(&item.kept.path, &entry.path)
                && (is_inside || item.kept.number == entry.token.number)
            {
                plan.insert(join(dest, rest), item.clone());
            }
        }
        if plan.get(dest).is_none_or(|item| item.kept.number != entry.token.number) {
            return Err(not_in_trash(&entry.token.to_string()));
        }
        drop_shadowed(&mut plan);
        let mut missing = Vec::new();
        for folder in above(dest).rev() {
            if tree.stat(folder)?.is_some() {
                break;
            }
            missing.push(folder);
        }
        let folders = |items: Vec<Item>| -> RestorePlan {
            let is_wanted = |item: &Item| {
                item.kept.meta.kind == NodeKind::Folder && missing.contains(&&item.kept.path[..])
            };
            items.into_iter().filter(is_wanted).map(|item| (item.kept.path.clone(), item)).collect()
        };
        let mut parents = folders(own);
        if parents.len() < missing.len() {
            let others = self
                .parts(None)?
                .into_iter()
                .filter(|part| part.header.workspace == as_bytes(&entry.workspace));
            let others = folders(items(&others.map(Arc::new).collect::<Vec<_>>())?);
            parents = others.into_iter().chain(parents).collect();
        }
        Ok(ReadyRestore { parts, parents, plan })
    }

    /// All that [`restore`](Self::restore) would bring back: the kept folders above the entry that
    /// are missing, the entry, and for a folder, what the same command deleted beneath it.
    pub fn plan_restore(&self, entry: &Entry) -> Result<Vec<Entry>> {
        Ok(self.prepare(entry, &entry.path, &Tree::whole()?)?.entries())
    }

    /// Returns what it has brought back, with the paths that they now have.
    pub fn restore(self: &Arc<Self>, entry: &Entry, Restore { dest, force }: Restore) -> Result<Vec<Entry>> {
        let dest = dest.map(|dest| dest.components().collect::<PathBuf>());
        let dest = dest.as_deref().map_or(&entry.path[..], as_bytes);
        if !dest.starts_with(b"/") || dest == b"/" || !path::is_plain(dest) {
            return Err(Error::Invalid(format!("cannot restore to {}", printable_name(dest))));
        }
        let _lock = self.lock()?;
        let label = Label {
            session: entry.session.clone(),
            command: String::new(),
            summary: format!("agentsh trash restore {}", entry.token),
            workspace: entry.workspace.clone(),
            ..Label::default()
        };
        let mut restorer = Restorer::new(self, label)?;
        let tree = &restorer.editor.tree;
        let prepared = self.prepare(entry, dest, tree)?;
        let refuse = |path, why| Error::Invalid(format!("cannot restore to {}: {why}", printable_name(path)));
        if let Some(obstacle) = obstacle(tree, dest)? {
            return Err(refuse(
                dest,
                format!("{} is a symlink or a file, not a folder", printable_name(obstacle)),
            ));
        }
        let mut conflicts = Vec::new();
        for (path, item) in &prepared.plan {
            match tree.stat(path)? {
                None => {}
                Some(stat) if is_folder(&stat) && item.kept.meta.kind == NodeKind::Folder => {}
                Some(stat) if is_folder(&stat) && !tree.children(path).step("list", path)?.is_empty() => {
                    return Err(refuse(path, "it is now a folder that is not empty".to_owned()));
                }
                Some(_) => conflicts.push(path.clone()),
            }
        }
        if !conflicts.is_empty() && !force {
            return Err(Error::Conflict(conflicts));
        }
        for (path, item) in prepared.parents.iter().chain(&prepared.plan) {
            restorer.bring(path, item)?;
        }
        restorer.editor.finish()?;
        settle(self, &prepared.parts, &prepared.plan.values().collect::<Vec<_>>(), |_| Vec::new())?;
        Ok(prepared.entries())
    }
}
