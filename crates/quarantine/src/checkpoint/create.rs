//! Saving a workspace. The manifest appears last, so a kill leaves only contents that a purge clears.

use std::io::Write;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use agentsh_base::path::{as_bytes, join};
use rustix::fs::{self, FlockOperation, OFlags, Stat};
use rustix::io::Errno;

use super::objects::Objects;
use super::{Checkpoint, Checkpoints, Manifest, Progress, SavedContent, SavedFile, VERSION, can_list};
use crate::error::{StepContext, errno, optional};
use crate::node::{self, Meta, NodeKind, Time};
use crate::tree::Tree;
use crate::{Result, lines, places};

const STAGED: &[u8] = b"manifest.part";

impl Checkpoints {
    /// `workspace` is absolute, and free of symlinks. Also returns the paths that it could not read.
    pub fn create(
        &self,
        workspace: &Path,
        session: &str,
        reason: &str,
        progress: Progress<'_>,
    ) -> Result<(Checkpoint, Vec<Vec<u8>>)> {
        let workspace: PathBuf = workspace.components().collect();
        let (root, tree) = (as_bytes(&workspace), Tree::whole()?);
        tree.folder(root).step("open", root)?;
        let (storage, objects) = self.lock(FlockOperation::LockExclusive)?;
        let last = self.list()?.into_iter().rfind(|checkpoint| checkpoint.workspace == workspace);
        let known = last.as_ref().and_then(|last| self.manifest(&storage, last).ok()).unwrap_or_default();
        let since = last.map(|last| last.header.created).unwrap_or_default();
        let mut header = Manifest {
            version: VERSION,
            workspace: root.to_vec(),
            session: session.to_owned(),
            reason: reason.to_owned(),
            created: Time::now(),
            entries: 0,
            files: 0,
            bytes: 0,
            new_bytes: 0,
        };
        let found = self.survey(&tree, root)?;
        let (mut entries, total) = (Vec::new(), found.len() as u64);
        for ((path, stat), done) in found.into_iter().zip(1..) {
            let is_stored = |saved: &SavedFile| matches!(&saved.content, SavedContent::Sha256(hash) if objects.has(hash, saved.meta.size));
            match known.get(&path).filter(|saved| saved.is_untouched(&stat, since) && is_stored(saved)) {
                Some(saved) => entries.push(saved.clone()),
                None => {
                    let absolute = join(root, &path);
                    let saved = save(&tree, &objects, &absolute, path, &stat, &mut header.new_bytes);
                    entries.extend(optional(saved).step("save", &absolute)?);
                }
            }
            progress(done, total);
        }
        let (unreadable, readable): (Vec<_>, Vec<_>) =
            entries.iter().partition(|saved| saved.content == SavedContent::Unreadable);
        header.entries = entries.len();
        header.files = readable.iter().filter(|saved| saved.meta.kind != NodeKind::Folder).count() as u64;
        header.bytes = readable.iter().map(|saved| saved.meta.size).sum();
        let checkpoint = Checkpoint::new(places::new_id(), header);
        places::staging(&storage, STAGED, || write(&storage, &checkpoint, &entries))
            .step("write to", as_bytes(&self.storage))?;
        Ok((checkpoint, unreadable.into_iter().map(|saved| saved.path.clone()).collect()))
    }
}

fn save(
    tree: &Tree,
    objects: &Objects,
    absolute: &[u8],
    path: Vec<u8>,
    surveyed: &Stat,
    new_bytes: &mut u64,
) -> rustix::io::Result<SavedFile> {
    let node = tree.hold(absolute)?;
    // A folder may have been opened up since the survey, and anything else may have been replaced.
    let stat = if node::is_folder(surveyed) { *surveyed } else { fs::fstat(&node)? };
    let mut meta = Meta::read(&node, &stat);
    let content = match meta.kind {
        NodeKind::File => match node::reopen(&node, OFlags::RDONLY) {
            Err(Errno::ACCESS) => SavedContent::Unreadable,
            file => {
                let (hash, size, is_new) = objects.add(&file?)?;
                meta.size = size;
                *new_bytes += if is_new { size } else { 0 };
                SavedContent::Sha256(hash)
            }
        },
        NodeKind::Folder if !can_list(tree, absolute) => SavedContent::Unreadable,
        NodeKind::Symlink => SavedContent::Target(node::link_target(&node)?),
        NodeKind::CharDevice | NodeKind::BlockDevice => SavedContent::Device(stat.st_rdev),
        NodeKind::Folder | NodeKind::Fifo | NodeKind::Socket => SavedContent::None,
    };
    Ok(SavedFile { path, meta, content, inode: node::inode(&stat), changed: Time::changed(&stat) })
}

fn write(storage: &OwnedFd, checkpoint: &Checkpoint, entries: &[SavedFile]) -> rustix::io::Result<()> {
    let mut file = std::fs::File::from(places::create(storage, STAGED, OFlags::TRUNC)?);
    file.write_all(&lines::encode(&[&checkpoint.header])?).map_err(errno)?;
    for some in entries.chunks(1000) {
        file.write_all(&lines::encode(some)?).map_err(errno)?;
    }
    // One flush for all the contents is far quicker than one for each.
    fs::syncfs(&file)?;
    fs::renameat(storage, STAGED, storage, checkpoint.file())?;
    fs::fsync(storage)
}
