//! Answers the policy's questions about whose a file is. It owns no descriptor, so any thread may ask.

use std::borrow::Cow;
use std::hash::BuildHasher;
use std::path::Path;
use std::sync::OnceLock;
use std::sync::mpsc::{Sender, SyncSender, sync_channel};

use agentsh_policy::files::{Inode, Owner, Ownership};
use parking_lot::Mutex;
use rustc_hash::{FxBuildHasher, FxHashMap};
use rustix::fs::FileType;
use rustix::io::{Errno, Result};

use crate::git;
use crate::log::{LogEntry, LogOffset, OwnerLog};
use crate::look::{ContentStamp, FileState, Id};

/// Under review, the workspace's new and changed files lie in a folder of their own.
#[derive(Debug)]
pub struct HeldChanges {
    pub workspace: Vec<u8>,
    pub folder: Vec<u8>,
}

/// For the thread that watches the files that are being written.
pub enum WatchRequest {
    /// There is something to watch.
    Wake,
    Settle(SyncSender<()>),
    Stop,
}

#[derive(Debug)]
pub struct Ledger {
    log: OwnerLog,
    held: Option<HeldChanges>,
    known: Mutex<KnownFiles>,
    /// The files that this session has open for writing, or had a moment ago.
    pub(crate) unsettled: Mutex<FxHashMap<Id, Owner>>,
    pub(crate) watcher: OnceLock<Sender<WatchRequest>>,
}

#[derive(Debug, Default)]
struct KnownFiles {
    /// Each with the hash of its path.
    files: FxHashMap<Id, (Owner, ContentStamp, u64)>,
    cursor: LogOffset,
}

impl KnownFiles {
    fn add(files: &mut FxHashMap<Id, (Owner, ContentStamp, u64)>, entry: &LogEntry) {
        files.insert(entry.id, (entry.owner, entry.stamp, FxBuildHasher.hash_one(entry.path.as_slice())));
    }
}

impl Ledger {
    /// Nothing is read until a rule asks.
    pub fn new(state: &Path, held: Option<HeldChanges>) -> Self {
        let (known, unsettled, watcher) = Default::default();
        Self { log: OwnerLog::in_state(state), held, known, unsettled, watcher }
    }

    /// Blocks until each file that the session has finished writing is on record.
    pub fn settle(&self) {
        let (done, answer) = sync_channel(1);
        let is_needed = !self.unsettled.lock().is_empty();
        if is_needed
            && self.watcher.get().is_some_and(|watcher| watcher.send(WatchRequest::Settle(done)).is_ok())
        {
            let _ = answer.recv();
        }
    }

    /// Where the file is that the session sees at `path`.
    pub(crate) fn real<'p>(&self, path: &'p [u8]) -> Cow<'p, [u8]> {
        let copy = self.held.as_ref().and_then(|held| {
            let rest = agentsh_base::path::within(path, &held.workspace).filter(|rest| !rest.is_empty())?;
            Some([&held.folder, rest].concat())
                .filter(|copy| !matches!(FileState::at(copy), Err(Errno::NOENT)))
        });
        copy.map_or(Cow::Borrowed(path), Cow::Owned)
    }

    pub(crate) fn look(&self, path: &[u8]) -> Result<FileState> {
        FileState::at(&self.real(path))
    }

    pub(crate) fn record(&self, entry: &LogEntry) {
        if self.log.append(entry).is_err() {
            // It then lasts as long as the session.
            KnownFiles::add(&mut self.known.lock().files, entry);
        }
    }

    /// Whether the file has ever been a session's.
    pub(crate) fn has_known(&self, id: Id) -> bool {
        self.unsettled.lock().contains_key(&id) || self.last_entry(id).is_some()
    }

    fn last_entry(&self, id: Id) -> Option<(Owner, ContentStamp, u64)> {
        let KnownFiles { files, cursor } = &mut *self.known.lock();
        let _ = self.log.read(cursor, |entry| KnownFiles::add(files, &entry));
        files.get(&id).copied()
    }

    /// Whose the file was when it was last recorded, and whether it still looks as it did then.
    pub(crate) fn on_record(&self, look: &FileState, path: &[u8]) -> Option<(Owner, bool)> {
        if let Some(&owner) = self.unsettled.lock().get(&look.id) {
            return Some((owner, true));
        }
        let (owner, stamp, place) = self.last_entry(look.id).filter(|known| known.0 != Owner::User)?;
        // With no time of birth or of change, only its place tells it from the next to get its number.
        let is_distinct = look.id.born != 0
            || look.file_type == FileType::RegularFile
            || place == FxBuildHasher.hash_one(&*self.real(path));
        Some((owner, is_distinct && stamp == look.stamp))
    }
}

impl Ownership for Ledger {
    fn owner(&self, path: &[u8], pinned: Option<Inode>) -> Owner {
        let mut found = self.look(path);
        if found.is_ok_and(|look| self.unsettled.lock().contains_key(&look.id)) {
            self.settle();
            found = self.look(path);
        }
        match found {
            Err(Errno::NOENT) if pinned.is_none() => Owner::Nobody,
            Ok(look) if pinned.is_none_or(|inode| inode == look.inode) => match self.on_record(&look, path) {
                Some((owner, true)) => owner,
                _ => Owner::User,
            },
            _ => Owner::User,
        }
    }

    fn index_with(&self, path: &[u8], pinned: Option<Inode>) -> Option<Vec<u8>> {
        git::index_with(path, pinned, &|path| self.real(path).into_owned())
    }

    fn content(&self, path: &[u8], pinned: Option<Inode>, limit: u64) -> Option<Vec<u8>> {
        git::read(&self.real(path), limit, pinned)
    }

    fn is_folder(&self, path: &[u8], pinned: Option<Inode>) -> bool {
        self.look(path)
            .is_ok_and(|look| look.file_type.is_dir() && pinned.is_none_or(|inode| inode == look.inode))
    }
}
