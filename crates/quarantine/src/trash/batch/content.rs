//! Changes to a file that keeps its name. No write is ever seen, so what it would destroy is kept
//! when the file is opened for it, once in a step.

use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::FileExt;
use std::time::Instant;

use ring::digest::{Context, SHA256};
use rustix::fs::{self, OFlags, Stat};
use rustix::io::Errno;

use super::scratch::LIFETIME;
use super::{Batch, DirEntryRef, KEEP, cost, is_born_by};
use crate::error::{StepContext, errno};
use crate::node::{self, Meta, NodeKind, Snapshot, inode, is_folder};
use crate::trash::bookkeeping::{is_in_cache, is_in_repository};
use crate::trash::journal::{Kept, Writer};
use crate::trash::room::Room;
use crate::trash::{Loss, Token, Unrecoverable};
use crate::{Error, Result, places};

/// Up to these sizes an append is taken for any write, since its descriptor could be turned to one.
const SMALL: u64 = 256 << 10;
const SMALL_IF_MAPPABLE: u64 = 16 << 20;
/// The part of the quota that a copy may take when it is not yet known that anything will be lost.
const QUOTA_SHARE: u64 = 5;
const FILES_REMEMBERED: usize = 200_000;
const SAMPLES: u64 = 16;
const SAMPLE_SIZE: u64 = 4096;

/// What a command is about to be able to do to a file.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Intent {
    Attributes,
    Append,
    AppendAndRead,
    Write,
    Truncate,
}

impl Intent {
    /// That of an `open`, if it can change the file.
    pub fn of(flags: OFlags) -> Option<Self> {
        match flags & OFlags::ACCMODE {
            _ if flags.contains(OFlags::TRUNC) => Some(Self::Truncate),
            OFlags::RDONLY => None,
            _ if !flags.contains(OFlags::APPEND) => Some(Self::Write),
            OFlags::WRONLY => Some(Self::Append),
            _ => Some(Self::AppendAndRead),
        }
    }
}

/// How much of a file is on record. Each holds those before it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Coverage {
    Attributes,
    Length,
    Content,
}

/// What is on record of one file.
pub(super) struct Saved {
    level: Coverage,
    at: Instant,
    /// That of its copy, until a truncation has shown that something is lost.
    token: Option<Token>,
}

/// A hash of pieces from all over the first `length` bytes of a file.
pub(in crate::trash) fn sample(node: impl AsFd, length: u64) -> rustix::io::Result<String> {
    if length == 0 {
        return Ok(String::new());
    }
    let (file, mut hash) = (node::reopen(node, OFlags::RDONLY)?, Context::new(&SHA256));
    let mut piece = vec![0; length.min(SAMPLE_SIZE) as usize];
    let span = u128::from(length - piece.len() as u64);
    for index in 0..SAMPLES {
        let at = span * u128::from(index) / u128::from(SAMPLES - 1);
        file.read_exact_at(&mut piece, at as u64).map_err(errno)?;
        hash.update(&piece);
    }
    Ok(agentsh_base::digest::hex(&hash.finish().as_ref()[..16]))
}

impl Batch {
    /// Keeps what `access` could destroy. `file` may be `O_PATH`. There is a token only for a
    /// truncation, since an open may well change nothing.
    pub fn before(
        &self,
        access: Intent,
        file: BorrowedFd<'_>,
        path: &[u8],
        stat: &Stat,
    ) -> Result<Option<Token>> {
        let (itself, size) = (DirEntryRef { folder: file, name: b"", path, stat }, stat.st_size as u64);
        if stat.st_nlink == 0 || (access != Intent::Attributes && NodeKind::of(stat) != NodeKind::File) {
            return Ok(None);
        }
        let born_by = {
            let mut state = self.state.lock();
            state.touch(self.hash(path));
            state.scratch.find_inode(stat, Instant::now())
        };
        if born_by.is_some_and(|born_by| is_born_by(itself, born_by)) || self.is_routine(access, path, stat) {
            return Ok(None);
        }
        let level = match access {
            Intent::Attributes => Coverage::Attributes,
            Intent::Append if size > SMALL => Coverage::Length,
            Intent::AppendAndRead if size > SMALL_IF_MAPPABLE => Coverage::Length,
            _ => Coverage::Content,
        };
        let mut saved = self.saved.lock();
        // In a step that goes on for long, the user may have edited the file meanwhile.
        let is_enough =
            |known: &&mut Saved| known.level >= level && (size > SMALL || known.at.elapsed() < LIFETIME);
        if let Some(known) = saved.get_mut(&inode(stat)).filter(is_enough) {
            let writers = self.state.lock().writers.clone();
            if writers.iter().filter(|writer| writer.was_disturbed()).count() > 0 {
                saved.clear();
            } else if access != Intent::Truncate || !self.retract_miss(stat) {
                return Ok(known.token.take_if(|_| access == Intent::Truncate));
            }
        }
        let noted = |loss, sample| Kept {
            meta: Meta::read(file, stat),
            cost: 0,
            sample,
            ..self.describe(itself, loss)
        };
        // No content is at stake in the first two, so a trash that is out of order does not stop them.
        let mut token = match level {
            Coverage::Attributes => self.note(noted(Loss::Attributes, String::new())).ok().and(None),
            _ if level == Coverage::Length || size == 0 => {
                self.note(noted(Loss::Appended, sample(file, size).unwrap_or_default())).ok().and(None)
            }
            _ => self.copy_content(access, itself)?,
        };
        if saved.len() >= FILES_REMEMBERED {
            saved.clear();
        }
        let told = token.take_if(|_| access == Intent::Truncate);
        saved.insert(inode(stat), Saved { level, at: Instant::now(), token });
        Ok(told)
    }

    /// A file that was too large to copy on the chance of a write is worth it for a truncation, if
    /// it is still as it was.
    fn retract_miss(&self, stat: &Stat) -> bool {
        let is_it = |kept: &mut Kept| {
            kept.inode == inode(stat) && kept.loss == Loss::Written && kept.meta.look() == Snapshot::of(stat)
        };
        let Some(missed) = self.state.lock().missed.extract_if(.., is_it).next() else { return false };
        let writers = self.state.lock().writers.clone();
        writers.iter().for_each(|writer| writer.retract(missed.number));
        true
    }

    /// What tools do to their own files all day, and no undo would take back.
    fn is_routine(&self, access: Intent, path: &[u8], stat: &Stat) -> bool {
        let is_alone = stat.st_nlink == 1 || is_folder(stat);
        match access {
            Intent::Truncate => false,
            Intent::Attributes if is_in_repository(path) => !is_folder(stat),
            _ => is_alone && is_in_cache(path, &self.header.workspace),
        }
    }

    fn copy_content(&self, access: Intent, itself: DirEntryRef<'_>) -> Result<Option<Token>> {
        let loss = if access == Intent::Truncate { Loss::Truncated } else { Loss::Written };
        let (size, device) = (cost(itself.stat), itself.stat.st_dev);
        let is_truncation = access == Intent::Truncate;
        let is_too_large =
            self.is_command() && !is_truncation && size > self.trash.settings.quota / QUOTA_SHARE;
        // `: > big.log` is how people free a disk.
        let is_short = is_truncation && self.shortage(itself, false).is_some();
        let copy = || {
            let writer = self.writer_for(itself.path)?;
            let room = Room::of(&writer.folder);
            let fits = if is_short { size <= room.trifle() } else { room.can_take(size) };
            if (fits && !is_too_large) || !self.is_command() {
                return self.keep_copy(&writer, itself.folder, itself, loss, || Ok(()));
            }
            if !is_short && let Ok(token) = self.keep_clone(&writer, itself, loss) {
                return Ok(token);
            }
            Err(Errno::NOSPC).step(KEEP, itself.path)
        };
        let outcome = match copy() {
            Err(Error::Io { cause: Errno::NOSPC, .. }) if self.is_command() && !is_too_large => {
                match self.home_elsewhere(device).filter(|home| Room::of(&home.folder).can_take(size)) {
                    Some(home) => self.keep_copy(&home, itself.folder, itself, loss, || Ok(())),
                    None => Err(Errno::NOSPC).step(KEEP, itself.path),
                }
            }
            outcome => outcome,
        };
        // A trash that is too small for a disk with room on it is the operator's to mend.
        let is_set_up_badly = || {
            let trash = self.writer_for(itself.path).ok().and_then(|writer| fs::fstat(&writer.folder).ok());
            is_truncation && !is_short && trash.is_none_or(|trash| trash.st_dev != device)
        };
        let is_temporary = self.is_in_temporary_folder(itself.path);
        let why = match outcome {
            Err(error) if !self.is_command() => return Err(error),
            Err(Error::Io { cause: Errno::NOSPC | Errno::DQUOT, .. })
                if is_temporary || !is_set_up_badly() =>
            {
                if Room::of(itself.folder).is_full() {
                    Unrecoverable::DiskFull
                } else {
                    Unrecoverable::TooLarge
                }
            }
            Err(Error::Io { cause: Errno::ACCESS, .. })
                if (is_temporary || !is_truncation)
                    && node::reopen(itself.folder, OFlags::RDONLY).is_err() =>
            {
                Unrecoverable::Unreadable
            }
            outcome => return outcome.map(Some),
        };
        self.miss(Kept { meta: Meta::read(itself.folder, itself.stat), ..self.describe(itself, loss) }, why);
        Ok(None)
    }

    /// Keeps it only if the filesystem can share its blocks.
    fn keep_clone(&self, writer: &Writer, itself: DirEntryRef<'_>, loss: Loss) -> Result<Token> {
        let meta = Meta::read(itself.folder, itself.stat);
        self.keep(writer, Kept { meta, copied: true, ..self.describe(itself, loss) }, |name| {
            let partial = [name, b".part"].concat();
            let clone = || {
                let from = node::reopen(itself.folder, OFlags::RDONLY)?;
                fs::ioctl_ficlone(places::create(&writer.folder, &partial, OFlags::EXCL)?, from)?;
                fs::renameat(&writer.folder, &partial, &writer.folder, name)
            };
            places::staging(&writer.folder, &partial, clone).step(KEEP, itself.path)
        })
    }
}
