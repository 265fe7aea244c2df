//! Whole states of a workspace, saved on request. Each is a manifest, and they share their contents.

mod create;
mod objects;
mod rollback;

use std::collections::{BTreeMap, HashSet};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use agentsh_base::path::{self, as_bytes, beneath};
use rustix::fs::{self, AtFlags, FlockOperation, Stat};
use serde::{Deserialize, Serialize};

use self::objects::Objects;
pub use self::rollback::Comparison;
use crate::error::{StepContext, optional};
use crate::lines::{self, escaped};
use crate::node::{self, Inode, Meta, NodeKind, Time};
use crate::tree::{self, Tree};
use crate::{Error, Result, places};

const VERSION: u32 = 1;
const SUFFIX: &str = ".manifest";
/// How far a filesystem's times may lag the clock.
const TIME_SLACK: i64 = 2;

/// Told how many steps of how many are done.
pub type Progress<'a> = &'a mut dyn FnMut(u64, u64);

#[derive(Debug, Clone, Serialize, Deserialize)]
struct Manifest {
    version: u32,
    #[serde(with = "escaped")]
    workspace: Vec<u8>,
    session: String,
    reason: String,
    created: Time,
    entries: usize,
    files: u64,
    bytes: u64,
    new_bytes: u64,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum SavedContent {
    Sha256(String),
    Target(#[serde(with = "escaped")] Vec<u8>),
    Device(u64),
    None,
    /// This user could not read it. A rollback leaves it, and all beneath it, alone.
    Unreadable,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
struct SavedFile {
    #[serde(with = "escaped")]
    path: Vec<u8>,
    meta: Meta,
    content: SavedContent,
    inode: Inode,
    changed: Time,
}

impl SavedFile {
    /// Whether `stat` alone shows that nothing has touched it since a checkpoint begun at `created`.
    fn is_untouched(&self, stat: &Stat, created: Time) -> bool {
        self.inode == node::inode(stat)
            && self.changed == Time::changed(stat)
            && self.changed.0 + TIME_SLACK < created.0
            && self.meta.look() == node::Snapshot::of(stat)
    }
}

#[derive(Debug, Clone)]
pub struct Checkpoint {
    pub id: String,
    pub workspace: PathBuf,
    pub session: String,
    pub reason: String,
    pub created: SystemTime,
    /// All but folders.
    pub files: u64,
    pub bytes: u64,
    /// What no earlier checkpoint had stored.
    pub new_bytes: u64,
    header: Manifest,
}

impl Checkpoint {
    fn new(id: String, header: Manifest) -> Self {
        Self {
            id,
            workspace: path::owned(&header.workspace),
            session: header.session.clone(),
            reason: header.reason.clone(),
            created: header.created.into(),
            files: header.files,
            bytes: header.bytes,
            new_bytes: header.new_bytes,
            header,
        }
    }

    fn file(&self) -> Vec<u8> {
        format!("{}{SUFFIX}", self.id).into()
    }
}

/// One user's checkpoints, of all workspaces.
pub struct Checkpoints {
    storage: PathBuf,
    left_out: Vec<PathBuf>,
}

impl Checkpoints {
    /// Should a workspace hold `storage` or any of `left_out`, they are neither saved nor rolled back.
    pub fn new(storage: &Path, left_out: &[&Path]) -> Self {
        let left_out = left_out.iter().chain([&storage]).map(|folder| folder.to_path_buf()).collect();
        Self { storage: storage.to_owned(), left_out }
    }

    /// The usual `storage`, for the user with this [`state_dir`](crate::state_dir).
    pub fn storage_in(state: &Path) -> PathBuf {
        state.join("checkpoints")
    }

    fn lock(&self, how: FlockOperation) -> Result<(OwnedFd, Objects)> {
        let storage = places::make_own(&self.storage)?;
        let objects = places::lock(&storage, how).and_then(|()| Objects::open(&storage));
        Ok((storage, objects.step("open", as_bytes(&self.storage))?))
    }

    /// Oldest first.
    pub fn list(&self) -> Result<Vec<Checkpoint>> {
        let Some(storage) = places::open_own(&self.storage)? else { return Ok(Vec::new()) };
        let mut checkpoints = Vec::new();
        for name in tree::list(&storage).step("list", as_bytes(&self.storage))? {
            let Some(id) = name.strip_suffix(SUFFIX.as_bytes()).and_then(places::as_id) else { continue };
            let path = path::join(as_bytes(&self.storage), &name);
            let Some(text) = optional(places::read_first(&storage, &name)).step("read", &path)? else {
                continue;
            };
            let header = lines::header(&text, VERSION, &path)?;
            let header = header.ok_or_else(|| damaged(&path))?;
            checkpoints.push(Checkpoint::new(id.to_owned(), header));
        }
        checkpoints.sort_by_key(|checkpoint| checkpoint.created);
        Ok(checkpoints)
    }

    /// A manifest that has lost a line must not have a rollback remove that line's file.
    fn manifest(&self, storage: &OwnedFd, checkpoint: &Checkpoint) -> Result<BTreeMap<Vec<u8>, SavedFile>> {
        let path = path::join(as_bytes(&self.storage), &checkpoint.file());
        let text = places::read(storage, &checkpoint.file()).step("read", &path)?;
        let entries: BTreeMap<_, _> = lines::parse::<SavedFile>(&text)
            .filter(|saved| path::is_plain(&saved.path) && !saved.path.starts_with(b"/"))
            .map(|saved| (saved.path.clone(), saved))
            .collect();
        if entries.len() != checkpoint.header.entries {
            return Err(damaged(&path));
        }
        Ok(entries)
    }

    /// The workspace as it is, by relative path. The root's is empty.
    fn survey(&self, tree: &Tree, workspace: &[u8]) -> Result<BTreeMap<Vec<u8>, Stat>> {
        let left_out: Vec<_> = self.left_out.iter().filter_map(|folder| fs::stat(folder).ok()).collect();
        let mut unlisted = Vec::new();
        let mut found = tree.walk(workspace, |path, stat| {
            let is_ours =
                tree::is_ours(path) || left_out.iter().any(|ours| node::inode(ours) == node::inode(stat));
            // A socket means nothing without the process that listens on it.
            if is_ours || NodeKind::of(stat) == NodeKind::Socket {
                return false;
            }
            let is_open = !node::is_folder(stat) || can_list(tree, path);
            unlisted.extend((!is_open).then(|| (path.to_vec(), *stat)));
            is_open
        })?;
        found.extend(unlisted);
        found.extend(tree.stat(workspace)?.map(|stat| (workspace.to_vec(), stat)));
        Ok(found
            .into_iter()
            .filter_map(|(path, stat)| Some((beneath(&path, workspace)?.to_vec(), stat)))
            .collect())
    }

    /// Of those that are `selected`, removes the ones that are older than `older_than` and are not
    /// among the `keep` newest of their workspace. Returns them, and the bytes that it has freed.
    pub fn purge(
        &self,
        selected: impl Fn(&Checkpoint) -> bool,
        older_than: Duration,
        keep: usize,
    ) -> Result<(Vec<Checkpoint>, u64)> {
        let (storage, objects) = self.lock(FlockOperation::LockExclusive)?;
        let mut newer = BTreeMap::<PathBuf, usize>::new();
        let (gone, staying): (Vec<_>, Vec<_>) = self.list()?.into_iter().rev().partition(|checkpoint| {
            selected(checkpoint) && {
                let count = newer.entry(checkpoint.workspace.clone()).or_default();
                *count += 1;
                *count > keep && checkpoint.header.created.age() >= older_than
            }
        });
        let mut used = HashSet::new();
        for checkpoint in &staying {
            used.extend(self.manifest(&storage, checkpoint)?.into_values().filter_map(|saved| {
                match saved.content {
                    SavedContent::Sha256(hash) => Some(hash),
                    _ => None,
                }
            }));
        }
        let remove = || {
            gone.iter()
                .try_for_each(|checkpoint| fs::unlinkat(&storage, checkpoint.file(), AtFlags::empty()))?;
            fs::fsync(&storage)?;
            objects.retain(&used)
        };
        let freed = remove().step("purge", as_bytes(&self.storage))?;
        Ok((gone, freed))
    }
}

fn damaged(path: &[u8]) -> Error {
    Error::Invalid(format!("{} is damaged", agentsh_base::text::printable_name(path)))
}

fn can_list(tree: &Tree, folder: &[u8]) -> bool {
    tree.folder(folder).and_then(|folder| places::open_folder(folder, b".")).err()
        != Some(rustix::io::Errno::ACCESS)
}
