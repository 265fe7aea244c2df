//! Deletes, and renames over a file.

use std::io::Write;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use agentsh_base::path::{beneath, split};
use rustix::fs::{self, AtFlags, CWD, OFlags};
use rustix::io::Errno;

use super::{Batch, DirEntryRef, KEEP, cost, is_born_by};
use crate::error::{StepContext, errno};
use crate::node::{self, NodeKind, is_folder};
use crate::trash::bookkeeping::{is_in_cache, repository_of_object};
use crate::trash::journal::{Kept, Writer};
use crate::trash::room::Room;
use crate::trash::{Loss, Token, Unrecoverable};
use crate::tree::resolve;
use crate::{Error, Result, change, places};

/// How much of its own a command may delete, and still get back with a folder of the user's.
const DROPPED_FILES: usize = 2000;
const DROPPED_BYTES: u64 = 16 << 20;
const LARGEST_DROPPED: u64 = 1 << 20;
/// Asking for the free space is a round trip on a network filesystem.
const SPACE_IS_FRESH: Duration = Duration::from_millis(50);

/// The scratch that the command has deleted since it last made something, each with its content.
/// If the folder around it goes next, this was part of an `rm -rf`, and is kept after all.
#[derive(Default)]
pub(super) struct Dropped {
    pub files: Vec<(Kept, Vec<u8>)>,
    count: usize,
    bytes: u64,
}

#[derive(Default)]
pub(super) struct Space {
    /// The device that was last found to have room, and when.
    checked: Option<(u64, Instant)>,
    /// The device that the command has found full, until it has freed enough there.
    short: Option<u64>,
    /// What it has kept there all the same.
    spared: u64,
}

impl Batch {
    /// `unlink` or `rmdir`, whichever fits. It gives no token for what it does not keep.
    pub fn delete(&self, target: DirEntryRef<'_>) -> Result<Option<Token>> {
        self.remove(target, Loss::Deleted)
    }

    pub(in crate::trash) fn remove(&self, target: DirEntryRef<'_>, loss: Loss) -> Result<Option<Token>> {
        let flags = if is_folder(target.stat) { AtFlags::REMOVEDIR } else { AtFlags::empty() };
        let unlink = || fs::unlinkat(target.folder, target.name, flags);
        let (path, is_scratch) = (self.hash(target.path), self.is_scratch(target));
        // After `sed -i f`, the user's name is on a file of the command's own.
        let is_successor = is_scratch && self.state.lock().lost_names.contains_key(&path);
        if is_scratch && !is_successor && !self.is_new_history(target) {
            let dropped = self.remember(target);
            self.drop_scratch(target, unlink)?;
            self.state.lock().dropped.files.extend(dropped);
            return Ok(None);
        }
        if is_folder(target.stat) {
            self.keep_dropped(target.path);
        }
        let keep = || match self.shortage(target, false) {
            None => self.move_away(target, loss, unlink),
            Some(room) => self.keep_on_full_disk(target, loss, room, unlink),
        };
        let Some((writer, token)) = self.or_for_good(keep(), (target, loss), unlink)? else {
            return Ok(None);
        };
        let mut state = self.state.lock();
        if is_scratch {
            state.scratch.remove(target.path, target.stat);
            state.made_folders.remove(target.path);
        }
        if is_successor
            && let Some(Some((writer, earlier))) = state.lost_names.insert(path, Some((writer, token.number)))
        {
            writer.retract(earlier);
        }
        Ok(Some(token))
    }

    fn move_away(
        &self,
        target: DirEntryRef<'_>,
        loss: Loss,
        unlink: impl FnOnce() -> rustix::io::Result<()>,
    ) -> Result<(Arc<Writer>, Token)> {
        let (writer, reopened) = self.route(target)?;
        if is_folder(target.stat) {
            return self.keep_folder(&writer, target, loss, unlink).map(|token| (writer, token));
        }
        let folder = reopened.as_ref().map_or(target.folder, AsFd::as_fd);
        let moved = self.keep(&writer, self.describe(target, loss), |name| {
            fs::renameat(folder, target.name, &writer.folder, name).map_err(|cause| match cause {
                Errno::NOENT | Errno::ACCESS | Errno::PERM | Errno::BUSY | Errno::ROFS
                    if !writer.is_lost() =>
                {
                    Error::Call(cause)
                }
                cause => Error::Io { step: KEEP, path: target.path.to_vec(), cause },
            })?;
            // `unlink` would have refused a folder that took the file's place.
            if node::lstat(&writer.folder, name).is_ok_and(|stat| is_folder(&stat)) {
                node::rename_new(&writer.folder, name, folder, target.name).step(KEEP, target.path)?;
                return Err(Error::Call(Errno::ISDIR));
            }
            Ok(())
        });
        match moved {
            Err(Error::Io { cause: Errno::XDEV, .. }) => self.copy_away(&writer, target, loss, unlink),
            moved => moved,
        }
        .map(|token| (writer, token))
    }

    fn copy_away(
        &self,
        writer: &Writer,
        target: DirEntryRef<'_>,
        loss: Loss,
        call: impl FnOnce() -> rustix::io::Result<()>,
    ) -> Result<Token> {
        if is_folder(target.stat) {
            return self.keep_folder(writer, target, loss, call);
        }
        if !Room::of(&writer.folder).can_take(cost(target.stat)) {
            return Err(Errno::NOSPC).step(KEEP, target.path);
        }
        let node = node::hold(target.folder, target.name).map_err(Error::Call)?;
        self.keep_copy(writer, node.as_fd(), target, loss, call)
    }

    /// Keeps what `rename` is about to replace, and keeps nothing if it fails.
    pub fn replace(
        &self,
        target: DirEntryRef<'_>,
        rename: impl Fn() -> rustix::io::Result<()>,
    ) -> Result<Option<Token>> {
        if self.is_scratch(target) {
            return self.drop_scratch(target, rename).map(|()| None);
        }
        let keep = || {
            let (writer, reopened) = self.route(target)?;
            if is_folder(target.stat) {
                return self.keep_folder(&writer, target, Loss::Replaced, &rename);
            }
            let folder = reopened.as_ref().map_or(target.folder, AsFd::as_fd);
            let linked = self.keep(&writer, self.describe(target, Loss::Replaced), |name| {
                fs::linkat(folder, target.name, &writer.folder, name, AtFlags::empty())
                    .step(KEEP, target.path)?;
                rename().map_err(Error::Call)
            });
            match linked {
                // Another mount, another user's file, or a filesystem without hard links.
                Err(Error::Io { .. }) => self.copy_away(&writer, target, Loss::Replaced, &rename),
                linked => linked,
            }
        };
        self.or_for_good(keep(), (target, Loss::Replaced), &rename)
    }

    /// Where to refuse would leave a command no way on, makes the call that could not be kept.
    fn or_for_good<T>(
        &self,
        outcome: Result<T>,
        (target, loss): (DirEntryRef<'_>, Loss),
        call: impl FnOnce() -> rustix::io::Result<()>,
    ) -> Result<Option<T>> {
        let is_temporary = || self.is_command() && self.is_in_temporary_folder(target.path);
        let why = match outcome {
            Err(Error::Io { cause: Errno::DQUOT, .. }) if self.is_command() => Unrecoverable::DiskFull,
            Err(Error::Io { cause: Errno::NOSPC, .. }) if self.shortage(target, true).is_some() => {
                Unrecoverable::DiskFull
            }
            Err(Error::Io { cause: Errno::NOSPC, .. }) if is_temporary() => Unrecoverable::TooLarge,
            Err(Error::Io { cause: Errno::ACCESS, .. }) if is_temporary() => Unrecoverable::Unreadable,
            outcome => return outcome.map(Some),
        };
        let kept = self.describe(target, loss);
        call().map_err(Error::Call)?;
        if !is_folder(target.stat) {
            self.miss(kept, why);
        }
        Ok(None)
    }

    /// The room on the target's disk, if a delete there has to free some. Older entries go first.
    pub(super) fn shortage(&self, target: DirEntryRef<'_>, is_suspected: bool) -> Option<Room> {
        let device = target.stat.st_dev;
        let was_short = {
            let space = &self.state.lock().space;
            let is_fresh =
                space.checked.is_some_and(|(it, at)| it == device && at.elapsed() < SPACE_IS_FRESH);
            if !self.is_command() || (is_fresh && !is_suspected && cost(target.stat) < LARGEST_DROPPED) {
                return None;
            }
            space.short == Some(device)
        };
        let mut room = Room::of(target.folder);
        let is_short = was_short || room.is_full();
        if is_short && !was_short {
            let evictions = self.trash.make_room(target.folder).unwrap_or_default();
            self.state.lock().summary.evictions.extend(evictions);
            room = Room::of(target.folder);
        }
        let is_short = is_short && !room.is_ample();
        let space = &mut self.state.lock().space;
        (space.short, space.checked) =
            (is_short.then_some(device), (!is_short).then(|| (device, Instant::now())));
        is_short.then_some(room)
    }

    /// The home trash takes it if that is on another disk. Otherwise only a few small files stay.
    fn keep_on_full_disk(
        &self,
        target: DirEntryRef<'_>,
        loss: Loss,
        room: Room,
        unlink: impl Fn() -> rustix::io::Result<()>,
    ) -> Result<(Arc<Writer>, Token)> {
        if let Some(home) = self.home_elsewhere(target.stat.st_dev) {
            return self.copy_away(&home, target, loss, unlink).map(|token| (home, token));
        }
        let blocks = if target.stat.st_nlink == 1 { target.stat.st_blocks as u64 * 512 } else { 0 };
        {
            let spared = &mut self.state.lock().space.spared;
            if *spared + blocks > room.trifle() {
                return Err(Errno::NOSPC).step(KEEP, target.path);
            }
            *spared += blocks;
        }
        self.move_away(target, loss, unlink)
    }

    pub(super) fn home_elsewhere(&self, device: u64) -> Option<Arc<Writer>> {
        let home = places::make_own(&self.trash.settings.home).ok()?;
        (fs::fstat(home).ok()?.st_dev != device).then(|| self.home_writer().ok())?
    }

    fn is_scratch(&self, target: DirEntryRef<'_>) -> bool {
        let found = {
            let mut state = self.state.lock();
            state.touch(self.hash(target.path));
            state.scratch.find(target.path, target.stat, Instant::now())
        };
        found.is_some_and(|born_by| is_born_by(target, born_by))
    }

    /// A commit's objects, in a repository that the command did not make. If the repository is
    /// deleted, its branches come back as they were then, and need them.
    fn is_new_history(&self, target: DirEntryRef<'_>) -> bool {
        let repository =
            repository_of_object(target.path).and_then(|path| fs::fstat(resolve(CWD, path).ok()?).ok());
        repository.is_some_and(|stat| self.state.lock().scratch.find_inode(&stat, Instant::now()).is_none())
    }

    fn drop_scratch(
        &self,
        target: DirEntryRef<'_>,
        call: impl FnOnce() -> rustix::io::Result<()>,
    ) -> Result<()> {
        // Forget it first: once it is gone, another thread may make a file with the same inode.
        self.state.lock().scratch.remove(target.path, target.stat);
        if let Err(cause) = call() {
            self.state.lock().scratch.add(target.path, target.stat, Instant::now());
            return Err(Error::Call(cause));
        }
        self.state.lock().made_folders.remove(target.path);
        self.trash.strays.forget(target.stat);
        Ok(())
    }

    fn remember(&self, target: DirEntryRef<'_>) -> Option<(Kept, Vec<u8>)> {
        let (size, name) = (target.stat.st_size as u64, split(target.path).1);
        let is_wanted =
            matches!(NodeKind::of(target.stat), NodeKind::File | NodeKind::Symlink | NodeKind::Folder)
                && size <= LARGEST_DROPPED
                && !name.ends_with(b".lock")
                && !self.is_in_temporary_folder(target.path)
                && !is_in_cache(target.path, &self.header.workspace);
        {
            let dropped = &mut self.state.lock().dropped;
            if !is_wanted || dropped.count >= DROPPED_FILES || dropped.bytes >= DROPPED_BYTES {
                return None;
            }
            (dropped.count, dropped.bytes) = (dropped.count + 1, dropped.bytes + size);
        }
        let content = read_small(target.folder, target.name, NodeKind::of(target.stat)).ok()?;
        Some((Kept { copied: true, ..self.describe(target, Loss::Deleted) }, content))
    }

    /// Keeps what was dropped beneath a folder that was there before the command.
    fn keep_dropped(&self, folder: &[u8]) {
        let is_inside = |(kept, _): &mut (Kept, Vec<u8>)| beneath(&kept.path, folder).is_some();
        let inside: Vec<_> = self.state.lock().dropped.files.extract_if(.., is_inside).collect();
        let Some(Ok(writer)) = (!inside.is_empty()).then(|| self.writer_for(folder)) else { return };
        for (kept, content) in inside {
            let (kind, path) = (kept.meta.kind, kept.path.clone());
            let write = |name: &[u8]| match kind {
                NodeKind::File => places::create(&writer.folder, name, OFlags::EXCL)
                    .and_then(|file| std::fs::File::from(file).write_all(&content).map_err(errno)),
                NodeKind::Symlink => fs::symlinkat(&content[..], &writer.folder, name),
                _ => Ok(()),
            };
            let whole = |name: &[u8]| {
                let partial = [name, b".part"].concat();
                let placed = || fs::renameat(&writer.folder, &partial, &writer.folder, name);
                write(&partial)
                    .and_then(|()| if kind == NodeKind::Folder { Ok(()) } else { placed() })
                    .step(KEEP, &path)
            };
            let _ = self.keep(&writer, kept, whole);
        }
    }
}

fn read_small(folder: BorrowedFd<'_>, name: &[u8], kind: NodeKind) -> rustix::io::Result<Vec<u8>> {
    if kind == NodeKind::Folder { Ok(Vec::new()) } else { change::content(node::hold(folder, name)?) }
}
