//! Keeping what one command deletes, replaces or overwrites. This is the hot path.
//!
//! The name in a [`DirEntryRef`] may be swapped at any moment by the session that it belongs to.

mod content;
mod finish;
mod names;
mod removal;
mod routes;
mod scratch;

use std::collections::{BTreeSet, HashMap, HashSet};
use std::hash::{BuildHasher, RandomState};
use std::os::fd::BorrowedFd;
use std::path::PathBuf;
use std::sync::Arc;

use agentsh_base::path::as_bytes;
use parking_lot::Mutex;
use rustix::fs::{self, AtFlags, OFlags, Stat, StatxFlags};
use rustix::io::Errno;

pub use self::content::Intent;
pub(super) use self::content::sample;
pub use self::names::Renamed;
use self::scratch::Scratch;
use super::journal::{Added, BatchHeader, BatchOrigin, JournalLine, Kept, Left, VERSION, Writer, payload};
use super::store::MountId;
use super::{Eviction, Loss, Missed, Token, Trash, Unrecoverable};
use crate::error::StepContext;
use crate::node::{self, Inode, Meta, NodeKind, Snapshot, Time, inode};
use crate::{Error, Result, places};

const KEEP: &str = "keep in the trash";
const LONGEST_SUMMARY: usize = 1000;

#[derive(Debug, Clone, Default)]
pub struct Label {
    pub session: String,
    pub command: String,
    /// The command line, for a person to read.
    pub summary: String,
    /// Absolute, and free of symlinks.
    pub workspace: PathBuf,
    /// The session's other folders, from which its steps are found too.
    pub added_folders: Vec<PathBuf>,
}

#[derive(Clone, Copy)]
pub struct DirEntryRef<'a> {
    /// It may be `O_PATH`.
    pub folder: BorrowedFd<'a>,
    pub name: &'a [u8],
    /// Absolute, and free of symlinks.
    pub path: &'a [u8],
    /// Of the entry itself, not of what a symlink leads to.
    pub stat: &'a Stat,
}

/// How a batch stands.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Summary {
    /// All that it has kept so far.
    pub kept: u64,
    pub bytes: u64,
    /// What that counts for in the quota.
    pub cost: u64,
    /// What it could not keep, and what it evicted to make room. Each is told once.
    pub missed: Vec<Missed>,
    pub evictions: Vec<Eviction>,
}

/// One command's share of the trash.
pub struct Batch {
    trash: Arc<Trash>,
    id: String,
    header: BatchHeader,
    /// Paths are remembered by their hashes.
    hasher: RandomState,
    state: Mutex<BatchState>,
    /// How much of each file is on record, and since when. It is held during a copy, so that no
    /// other thread of the command starts to write meanwhile.
    saved: Mutex<HashMap<Inode, content::Saved>>,
}

#[derive(Default)]
struct BatchState {
    scratch: Scratch,
    writers: Vec<Arc<Writer>>,
    routes: HashMap<MountId, Arc<Writer>>,
    /// The times that folders had before the command first deleted something in them.
    folder_times: HashMap<Inode, (Time, Time)>,
    /// The paths that `finish` has looked at, and that the command has not touched since.
    settled: HashSet<u64>,
    is_touched: bool,
    /// The names whose files it has kept, each with the entry of the last one that it made there.
    lost_names: HashMap<u64, Option<(Arc<Writer>, u64)>>,
    /// The folders that it made, and how many things in them it has put on record.
    made_folders: BTreeSet<Vec<u8>>,
    listed: usize,
    has_moved: bool,
    dropped: removal::Dropped,
    space: removal::Space,
    /// The records of what it could not keep, until `finish` tells of them.
    missed: Vec<Kept>,
    last_number: u64,
    summary: Summary,
    /// Bytes that the ledger has not been told of.
    unreported: u64,
}

impl BatchState {
    fn touch(&mut self, path: u64) {
        self.is_touched = true;
        self.settled.remove(&path);
    }
}

impl Trash {
    pub fn batch(self: &Arc<Self>, label: Label) -> Batch {
        self.batch_from(BatchOrigin::Command, label)
    }

    pub(super) fn batch_from(self: &Arc<Self>, origin: BatchOrigin, label: Label) -> Batch {
        let Label { session, mut command, mut summary, workspace, added_folders } = label;
        let id = places::new_id();
        if command.is_empty() {
            command = format!("cmd-{id}");
        }
        summary.truncate(summary.floor_char_boundary(LONGEST_SUMMARY));
        let workspace = as_bytes(&workspace.components().collect::<PathBuf>()).to_vec();
        let added_folders =
            added_folders.iter().map(|it| super::journal::AddedFolder(as_bytes(it).to_vec())).collect();
        let header = BatchHeader {
            version: VERSION,
            origin,
            session,
            command,
            summary,
            workspace,
            added_folders,
            base: Vec::new(),
        };
        Batch {
            trash: self.clone(),
            id,
            header,
            hasher: RandomState::new(),
            state: Mutex::default(),
            saved: Mutex::default(),
        }
    }
}

/// Whether this inode is the one that was made by `born_by`. If that one was deleted from outside,
/// its number may now be that of someone else's file.
fn is_born_by(DirEntryRef { folder, name, .. }: DirEntryRef<'_>, born_by: Time) -> bool {
    match fs::statx(folder, name, AtFlags::SYMLINK_NOFOLLOW | AtFlags::EMPTY_PATH, StatxFlags::BTIME) {
        Ok(found) if found.stx_mask & StatxFlags::BTIME.bits() != 0 => Time::from(found.stx_btime) <= born_by,
        _ => true,
    }
}

/// The room that a file's content takes, which leaves out its holes.
fn cost(stat: &Stat) -> u64 {
    Meta::of(stat).size.min(stat.st_blocks as u64 * 512)
}

impl Batch {
    pub(super) fn command(&self) -> &str {
        &self.header.command
    }

    /// Says what an edit is about to put at `path`, and whether nothing was there.
    pub(super) fn note_edit(&self, path: &[u8], look: Snapshot, is_new: bool) -> Result<()> {
        if self.header.origin != BatchOrigin::Edit {
            return Ok(());
        }
        let (path, at) = (path.to_vec(), Time::now());
        let writer = self.writer_for(&path)?;
        let added = || Added { number: self.next_number(), path: path.clone(), at, link: Vec::new() };
        let added = is_new.then(added).map(JournalLine::Added);
        let left = JournalLine::Left(Left { path, at, look: Some(look) });
        writer.append(&added.into_iter().chain([left]).collect::<Vec<_>>())
    }

    /// Keeps the mode, owner and times of a folder that stays.
    pub(super) fn before_change(&self, target: DirEntryRef<'_>) -> Result<()> {
        self.keep_folder(&self.route(target)?.0, target, Loss::Replaced, || Ok(())).map(drop)
    }

    /// What the user asks for by hand is kept whole or not done. A session's command goes on.
    fn is_command(&self) -> bool {
        self.header.origin == BatchOrigin::Command
    }

    fn hash(&self, path: &[u8]) -> u64 {
        self.hasher.hash_one(path)
    }

    fn is_in_temporary_folder(&self, path: &[u8]) -> bool {
        super::bookkeeping::is_temporary(path, &self.header.workspace)
    }

    fn next_number(&self) -> u64 {
        let mut state = self.state.lock();
        state.last_number += 1;
        state.last_number
    }

    fn describe(&self, target @ DirEntryRef { path, stat, .. }: DirEntryRef<'_>, loss: Loss) -> Kept {
        let born_by = self.is_in_temporary_folder(path).then(|| self.trash.strays.made_by(path, stat));
        Kept {
            number: self.next_number(),
            path: path.to_vec(),
            at: Time::now(),
            loss,
            meta: Meta::of(stat),
            inode: inode(stat),
            cost: cost(stat),
            copied: false,
            missed: None,
            temporary: born_by.flatten().is_some_and(|born_by| is_born_by(target, born_by)),
            sample: String::new(),
        }
    }

    /// Writes the record, then has `act` make the payload of that name and do the deed.
    fn keep(&self, writer: &Writer, kept: Kept, act: impl FnOnce(&[u8]) -> Result<()>) -> Result<Token> {
        let (number, size, cost, loss) = (kept.number, kept.meta.size, kept.cost, kept.loss);
        let path = self.hash(&kept.path);
        writer.append(&[JournalLine::Kept(kept)])?;
        if let Err(error) = act(&payload(number)) {
            // A folder that could not be moved back stays on record.
            if fs::unlinkat(&writer.folder, payload(number), AtFlags::empty()) != Err(Errno::ISDIR) {
                let _ = writer.append(&[JournalLine::Gone(number)]);
            }
            return Err(error);
        }
        let mut state = self.state.lock();
        state.touch(path);
        if loss.is_removal() {
            state.lost_names.entry(path).or_default();
        }
        state.summary.kept += 1;
        state.summary.bytes = state.summary.bytes.saturating_add(size);
        state.summary.cost += cost;
        state.unreported += cost;
        Ok(Token { batch: self.id.clone(), number })
    }

    /// Puts a change on record that has no payload.
    fn note(&self, noted: Kept) -> Result<()> {
        self.state.lock().touch(self.hash(&noted.path));
        let (writer, records) = (self.writer_for(&noted.path), [JournalLine::Noted(noted)]);
        writer.and_then(|writer| writer.append(&records)).or_else(|_| self.home_writer()?.append(&records))
    }

    /// Puts on record, if there is room for that much, that something is lost for good.
    fn miss(&self, kept: Kept, why: Unrecoverable) {
        let missed = Kept { missed: Some(why), cost: 0, ..kept };
        let _ = self.note(missed.clone());
        self.state.lock().missed.push(missed);
    }

    fn keep_folder(
        &self,
        writer: &Writer,
        target: DirEntryRef<'_>,
        loss: Loss,
        call: impl FnOnce() -> rustix::io::Result<()>,
    ) -> Result<Token> {
        let mut meta = Meta::read(node::hold(target.folder, target.name).map_err(Error::Call)?, target.stat);
        if let Some(&times) = self.state.lock().folder_times.get(&inode(target.stat)) {
            (meta.accessed, meta.modified) = times;
        }
        let token =
            self.keep(writer, Kept { meta, ..self.describe(target, loss) }, |_| call().map_err(Error::Call))?;
        self.state.lock().folder_times.remove(&inode(target.stat));
        Ok(token)
    }

    fn keep_copy(
        &self,
        writer: &Writer,
        node: BorrowedFd<'_>,
        target: DirEntryRef<'_>,
        loss: Loss,
        call: impl FnOnce() -> rustix::io::Result<()>,
    ) -> Result<Token> {
        let kept = Kept { meta: Meta::read(node, target.stat), copied: true, ..self.describe(target, loss) };
        // Across filesystems, nothing else makes the copy reach the disk before the delete does.
        let must_sync = loss.is_removal() && !self.is_in_temporary_folder(target.path);
        let is_file = kept.meta.kind == NodeKind::File;
        self.keep(writer, kept, |name| {
            let partial = [name, b".part"].concat();
            let copy = || {
                node::copy(node, &writer.folder, &partial)?;
                if must_sync && is_file {
                    fs::fsync(node::reopen(node::hold(&writer.folder, &partial)?, OFlags::RDONLY)?)?;
                }
                fs::renameat(&writer.folder, &partial, &writer.folder, name)?;
                if must_sync { fs::fdatasync(&writer.journal).and(fs::fsync(&writer.folder)) } else { Ok(()) }
            };
            places::staging(&writer.folder, &partial, copy).step(KEEP, target.path)?;
            call().map_err(Error::Call)
        })
    }
}
