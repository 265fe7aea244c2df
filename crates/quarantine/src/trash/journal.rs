//! A batch's part in one store: a folder with a journal, and a numbered payload for each entry that
//! is not a folder. The record is written first, so a payload is never without one.

use std::collections::{HashMap, HashSet};
use std::os::fd::OwnedFd;

use agentsh_base::path::{self, beneath, join};
use parking_lot::Mutex;
use rustix::fs::{self, AtFlags, FlockOperation, OFlags};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use super::store::Store;
use super::{Loss, Trash, Unrecoverable};
use crate::error::{StepContext, optional};
use crate::lines::{self, escaped};
use crate::node::{Inode, Meta, NodeKind, Snapshot, Time};
use crate::{Error, Result, places, tree};

pub(super) const VERSION: u32 = 2;
pub(super) const JOURNAL: &[u8] = b"journal";
/// How often a writer starts over, when another process removes an empty folder from under it.
const ATTEMPTS: usize = 20;

/// Who made a batch.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum BatchOrigin {
    Command,
    /// A rollback, or a review that was applied.
    Edit,
    /// What an undo or a restore moved out of its way.
    Displaced,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct BatchHeader {
    pub version: u32,
    pub origin: BatchOrigin,
    pub session: String,
    pub command: String,
    pub summary: String,
    #[serde(with = "escaped")]
    pub workspace: Vec<u8>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub added_folders: Vec<AddedFolder>,
    /// Where the store's base was, for a volume that has since been mounted elsewhere.
    #[serde(with = "escaped")]
    pub base: Vec<u8>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct AddedFolder(#[serde(with = "escaped")] pub Vec<u8>);

impl BatchHeader {
    /// The workspace, and the folders that were added to it.
    pub fn folders(&self) -> impl Iterator<Item = &[u8]> {
        [&self.workspace[..]].into_iter().chain(self.added_folders.iter().map(|added| &added.0[..]))
    }

    pub fn is_named(&self, id: &str) -> bool {
        id == self.command || id == super::short_id(&self.command)
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct Kept {
    pub number: u64,
    #[serde(with = "escaped")]
    pub path: Vec<u8>,
    pub at: Time,
    pub loss: Loss,
    pub meta: Meta,
    pub inode: Inode,
    /// What it counts for in the quota: its size, less its holes.
    pub cost: u64,
    /// The payload holds only the content. Otherwise it is the original inode.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub copied: bool,
    /// Why content that was lost has no payload.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub missed: Option<Unrecoverable>,
    /// It was in a temporary folder, where an earlier step of the session had made it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub temporary: bool,
    /// For an append: a hash of pieces of what the file held.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub sample: String,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct Added {
    pub number: u64,
    #[serde(with = "escaped")]
    pub path: Vec<u8>,
    pub at: Time,
    /// The file to which it is a hard link, unless the command made that too.
    #[serde(with = "escaped", default, skip_serializing_if = "Vec::is_empty")]
    pub link: Vec<u8>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct Moved {
    pub number: u64,
    #[serde(with = "escaped")]
    pub from: Vec<u8>,
    #[serde(with = "escaped")]
    pub to: Vec<u8>,
    pub at: Time,
    /// The command made what it moved.
    pub own: bool,
    /// For an exchange: whether the command made what was at `to`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub other_own: Option<bool>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct Again {
    pub number: u64,
    #[serde(with = "escaped")]
    pub path: Vec<u8>,
}

/// How far an undo has come with reversing renames.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Phase {
    Detaching,
    Attaching,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct Left {
    #[serde(with = "escaped")]
    pub path: Vec<u8>,
    pub at: Time,
    /// `None` while an undo is writing to the file in place.
    pub look: Option<Snapshot>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum JournalLine {
    Kept(Kept),
    /// A change that needs no payload to be taken back, or that could not be given one.
    Noted(Kept),
    /// Something was put where nothing was.
    Added(Added),
    Moved(Moved),
    /// Nothing but its times has changed since this entry was made, so it has no payload.
    Same(u64),
    /// The trash has let go of this entry to make room.
    Evicted(u64),
    /// The last undo has left this earlier version of a path for the next.
    Again(Again),
    Undoing(Phase),
    /// What the batch's command left at a path.
    Left(Left),
    /// This entry was restored or purged, or could not be kept after all.
    Gone(u64),
    /// An undo has dealt with all up to this number.
    Undone(u64),
}

pub(super) fn payload(number: u64) -> Vec<u8> {
    number.to_string().into()
}

/// A part that a batch is adding to. Its shared lock keeps the folder from being removed.
pub(super) struct Writer {
    pub store: Store,
    pub folder: OwnedFd,
    pub journal: OwnedFd,
    /// How long the journal would be if nobody else wrote to it.
    length: Mutex<u64>,
}

impl Writer {
    pub fn open(trash: &Trash, store: &Store, id: &str, header: &BatchHeader) -> Result<Self> {
        let attempt = || {
            let opened = store.enter(trash)?;
            let start = || {
                places::make_folder(&opened, id.as_bytes())?;
                let folder = places::open_folder(&opened, id.as_bytes())?;
                places::lock(&folder, FlockOperation::LockShared)?;
                let journal = places::create(&folder, JOURNAL, OFlags::APPEND)?;
                if fs::fstat(&journal)?.st_size == 0 {
                    lines::append(&journal, &[BatchHeader { base: store.base().to_vec(), ..header.clone() }])
                        .or_else(|cause| fs::ftruncate(&journal, 0).and(Err(cause)))?;
                }
                let length = Mutex::new(fs::fstat(&journal)?.st_size as u64);
                Ok(Self { store: store.clone(), folder, journal, length })
            };
            start().step("write to", store.path())
        };
        let is_settled =
            |outcome: &Result<Self>| !matches!(outcome, Err(Error::Io { cause: Errno::NOENT, .. }));
        std::iter::repeat_with(attempt).take(ATTEMPTS).find(is_settled).unwrap_or_else(attempt)
    }

    pub fn append(&self, records: &[JournalLine]) -> Result<()> {
        let mut length = self.length.lock();
        *length += lines::append(&self.journal, records).step("write to", self.store.path())?;
        Ok(())
    }

    /// Whether an undo, a restore or a purge has been at it since this was last asked.
    pub fn was_disturbed(&self) -> bool {
        let mut length = self.length.lock();
        let Ok(stat) = fs::fstat(&self.journal) else { return true };
        std::mem::replace(&mut *length, stat.st_size as u64) != stat.st_size as u64 || stat.st_nlink == 0
    }

    /// Takes an entry out again.
    pub fn retract(&self, number: u64) {
        let _ = fs::unlinkat(&self.folder, payload(number), AtFlags::empty());
        let _ = self.append(&[JournalLine::Gone(number)]);
    }

    /// Someone has removed the trash by hand.
    pub fn is_lost(&self) -> bool {
        fs::fstat(&self.journal).is_ok_and(|stat| stat.st_nlink == 0)
    }
}

#[derive(Debug, Clone)]
pub(super) struct Part {
    pub store: Store,
    pub id: String,
    pub header: BatchHeader,
}

/// What a journal says, without what is gone.
#[derive(Default)]
pub(super) struct Contents {
    pub kept: Vec<Kept>,
    pub noted: Vec<Kept>,
    pub added: Vec<Added>,
    pub moved: Vec<Moved>,
    pub same: HashSet<u64>,
    pub again: HashMap<u64, Vec<u8>>,
    pub phase: Option<Phase>,
    pub left: HashMap<Vec<u8>, Left>,
    pub undone: u64,
    payloads: HashSet<Vec<u8>>,
}

impl Contents {
    pub fn holds(&self, kept: &Kept) -> bool {
        kept.meta.kind == NodeKind::Folder || self.payloads.contains(&payload(kept.number))
    }

    pub fn present(&self) -> impl Iterator<Item = &Kept> {
        self.kept.iter().filter(|kept| self.holds(kept))
    }

    /// The number and time of each record without a payload that no undo has dealt with.
    pub fn remarks(&self) -> impl Iterator<Item = (u64, Time)> {
        let noted = self.noted.iter().map(|it| (it.number, it.at));
        let added = self.added.iter().map(|it| (it.number, it.at));
        let all = noted.chain(added).chain(self.moved.iter().map(|it| (it.number, it.at)));
        all.filter(|(number, _)| *number > self.undone || self.again.contains_key(number))
    }

    pub fn is_spent(&self) -> bool {
        self.present().next().is_none() && self.remarks().next().is_none()
    }
}

impl Part {
    pub fn find(store: &Store, opened: &OwnedFd, id: &str) -> Result<Option<Self>> {
        let path = join(store.path(), id.as_bytes());
        let text =
            tree::descend(opened, id.as_bytes()).and_then(|folder| places::read_first(folder, JOURNAL));
        let text = optional(text).step("read", &path)?.unwrap_or_default();
        Ok(lines::header(&text, VERSION, &path)?.map(|header| {
            let mut part = Self { store: store.clone(), id: id.to_owned(), header };
            if let Some(workspace) = part.rebase(&part.header.workspace) {
                part.header.workspace = workspace;
            }
            part
        }))
    }

    pub fn path(&self) -> Vec<u8> {
        join(self.store.path(), self.id.as_bytes())
    }

    /// A trash that came with a volume or an archive can name nothing outside its own folder.
    fn rebase(&self, path: &[u8]) -> Option<Vec<u8>> {
        beneath(path, &self.header.base)
            .filter(|rest| path::is_plain(rest))
            .map(|rest| join(self.store.base(), rest))
    }

    pub fn try_open(&self) -> Result<Option<OwnedFd>> {
        let Some(store) = self.store.open()? else { return Ok(None) };
        optional(places::open_folder(store, self.id.as_bytes())).step("open", &self.path())
    }

    pub fn open(&self) -> Result<OwnedFd> {
        self.try_open()?.ok_or(Errno::NOENT).step("open", &self.path())
    }

    pub fn read(&self) -> Result<Contents> {
        let Some(folder) = self.try_open()? else { return Ok(Contents::default()) };
        let read = optional(places::read(&folder, JOURNAL).and_then(|text| Ok((text, tree::list(&folder)?))));
        let (text, names) = read.step("read", &self.path())?.unwrap_or_default();
        let mut contents = Contents { payloads: names.into_iter().collect(), ..Contents::default() };
        let (mut gone, mut evicted) = (HashSet::new(), HashSet::new());
        for record in lines::parse(&text) {
            match record {
                JournalLine::Kept(kept) => {
                    contents.kept.extend(self.rebase(&kept.path).map(|path| Kept { path, ..kept }));
                }
                JournalLine::Added(added) => {
                    let link = self.rebase(&added.link).unwrap_or_default();
                    contents.added.extend(self.rebase(&added.path).map(|path| Added { path, link, ..added }));
                }
                JournalLine::Noted(noted) => {
                    contents.noted.extend(self.rebase(&noted.path).map(|path| Kept { path, ..noted }));
                }
                JournalLine::Moved(moved) => {
                    let ends = self.rebase(&moved.from).zip(self.rebase(&moved.to));
                    contents.moved.extend(ends.map(|(from, to)| Moved { from, to, ..moved }));
                }
                JournalLine::Same(number) => drop(contents.same.insert(number)),
                JournalLine::Evicted(number) => drop(evicted.insert(number)),
                JournalLine::Again(Again { number, path }) => {
                    contents.again.extend(self.rebase(&path).map(|path| (number, path)));
                }
                JournalLine::Undoing(phase) => contents.phase = Some(phase),
                JournalLine::Left(left) => {
                    contents.left.extend(self.rebase(&left.path).map(|path| (path, left)))
                }
                JournalLine::Gone(number) => drop(gone.insert(number)),
                JournalLine::Undone(number) => {
                    (contents.undone, contents.phase) = (contents.undone.max(number), None);
                    contents.again.clear();
                }
            }
        }
        let is_emptied =
            |kept: &mut Kept| evicted.contains(&kept.number) || contents.same.contains(&kept.number);
        contents.noted.extend(contents.kept.extract_if(.., is_emptied));
        for noted in &mut contents.noted {
            if contents.same.contains(&noted.number) {
                (noted.loss, noted.missed) = (Loss::Attributes, None);
            } else if evicted.contains(&noted.number) {
                noted.missed = Some(Unrecoverable::Evicted);
            }
        }
        contents.kept.retain(|kept| !gone.contains(&kept.number));
        contents.noted.retain(|noted| !gone.contains(&noted.number));
        Ok(contents)
    }

    pub fn append(&self, records: &[JournalLine]) -> Result<()> {
        places::create(self.open()?, JOURNAL, OFlags::APPEND)
            .and_then(|journal| lines::append(journal, records).map(drop))
            .step("write to", &self.path())
    }

    /// A path as this part's journal spells it.
    pub fn spelled(&self, path: &[u8]) -> Vec<u8> {
        beneath(path, self.store.base()).map_or(path.to_vec(), |rest| join(&self.header.base, rest))
    }

    /// Whether its command still has a process.
    pub fn is_open(&self) -> bool {
        self.try_open().is_ok_and(|folder| folder.is_some_and(|folder| !places::try_lock(folder)))
    }

    /// Says that an undo is about to write to `path` in place.
    pub fn mark_writing(&self, path: &[u8]) -> Result<()> {
        self.append(&[JournalLine::Left(Left { path: self.spelled(path), at: Time::now(), look: None })])
    }

    /// Removes all that is in it. This needs no free space, unless its command is still running.
    pub fn discard(&self, trash: &Trash) -> Result<()> {
        let Some(folder) = self.try_open()? else { return Ok(()) };
        if places::try_lock(&folder) {
            return erase(trash, &self.store, &self.id, &folder);
        }
        let contents = self.read()?;
        let mut records =
            Vec::from_iter(contents.remarks().map(|(number, _)| number).max().map(JournalLine::Undone));
        for kept in contents.present() {
            optional(fs::unlinkat(&folder, payload(kept.number), AtFlags::empty()))
                .step("empty", &self.path())?;
            records.push(JournalLine::Gone(kept.number));
        }
        self.append(&records)
    }

    /// Lets go of the entries that cost at least this much. Their records stay, so that an undo can
    /// name them. Returns them.
    pub fn shed(&self, least: u64) -> Result<Vec<Kept>> {
        let Some(folder) = self.try_open()? else { return Ok(Vec::new()) };
        let shed: Vec<_> = self.read()?.present().filter(|kept| kept.cost >= least).cloned().collect();
        // On a full disk the records fit only once the payloads have gone.
        for kept in &shed {
            optional(fs::unlinkat(&folder, payload(kept.number), AtFlags::empty()))
                .step("empty", &self.path())?;
        }
        self.append(&shed.iter().map(|kept| JournalLine::Evicted(kept.number)).collect::<Vec<_>>())?;
        Ok(shed)
    }

    /// Removes it if it holds nothing, and its command has ended.
    pub fn tidy(&self, trash: &Trash) -> Result<()> {
        match self.try_open()? {
            Some(folder) if places::try_lock(&folder) && self.read()?.is_spent() => {
                erase(trash, &self.store, &self.id, &folder)
            }
            _ => Ok(()),
        }
    }
}

/// The caller has locked `folder`. The journal goes last, so that a kill leaves no stray payload.
pub(super) fn erase(trash: &Trash, store: &Store, id: &str, folder: &OwnedFd) -> Result<()> {
    let path = join(store.path(), id.as_bytes());
    let mut names = optional(tree::list(folder)).step("list", &path)?.unwrap_or_default();
    names.sort_by_key(|name| name == JOURNAL);
    for name in names {
        match fs::unlinkat(folder, &name, AtFlags::empty()) {
            Err(Errno::ISDIR) => {
                tree::Tree::new(tree::descend(folder, b".").step("empty", &path)?).erase(&name)?
            }
            outcome => drop(optional(outcome).step("empty", &path)?),
        }
    }
    if let Some(opened) = store.open()? {
        optional(fs::unlinkat(opened, id, AtFlags::REMOVEDIR)).step("remove", &path)?;
    }
    store.remove_if_empty(trash);
    Ok(())
}
