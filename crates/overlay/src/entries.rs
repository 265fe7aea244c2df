//! Requests that look a name up, or add, remove or move one.

use std::os::fd::{AsFd, BorrowedFd};

use agentsh_base::files::thread_pin_path;
use agentsh_policy::files::Ops;
use agentsh_quarantine::DirEntryRef;
use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, RenameFlags, Stat};
use rustix::io::{Errno, Result};

use crate::freshness::{Cached, TTL};
use crate::nodes::{Known, Name};
use crate::rules::Judge;
use crate::tree::{file_type, is_trash};
use crate::workspace::Workspace;

impl Workspace {
    pub fn introduce(&self, name: Name, stat: Stat) -> Known {
        self.shared.freshness.note(Cached::Entry(name.clone()));
        self.shared.nodes.lock().attach(Some(name), stat, true)
    }

    /// The id 0 says that there is no such name, which the kernel may remember.
    pub fn look_up(&self, name: Name) -> Result<Known> {
        let _layout = self.shared.layout.read();
        match self.tree.stat(&self.path_in(name.parent, &name.name)?) {
            Ok(stat) => Ok(self.introduce(name, stat)),
            Err(Errno::NOENT) if self.shared.nodes.lock().is_watched(name.parent) => Err(Errno::NOENT),
            Err(Errno::NOENT) => {
                self.shared.freshness.note(Cached::Entry(name));
                Ok(Known { id: 0, generation: 0, stat: self.root, ttl: TTL })
            }
            // A folder on the way has been replaced outside.
            Err(Errno::LOOP | Errno::NOTDIR) => Err(Errno::STALE),
            Err(errno) => Err(errno),
        }
    }

    /// The path for a new name, once the rules have allowed `op` there.
    pub fn vacancy(&self, judge: &Judge<'_>, name: &Name, op: Ops) -> Result<Vec<u8>> {
        let path = self.path_in(name.parent, &name.name)?;
        judge.check(&path, op)?;
        if is_trash(&name.name) {
            return Err(Errno::ACCESS);
        }
        self.tree.require_vacant(&path).map(|()| path)
    }

    /// Makes a folder, a symlink or a special file, by calling `make` with its folder and name.
    pub fn make(
        &self,
        judge: &Judge<'_>,
        (name, op): (Name, Ops),
        make: impl FnOnce(BorrowedFd<'_>, &[u8]) -> Result<()>,
    ) -> Result<Known> {
        let _layout = self.shared.layout.read();
        let path = self.vacancy(judge, &name, op)?;
        let folder = self.tree.folder_to_change(&path)?;
        make(folder.as_fd(), &name.name)?;
        let stat = fs::statat(&folder, &*name.name, AtFlags::SYMLINK_NOFOLLOW)?;
        let stat = judge.give(folder.as_fd(), &name.name, stat)?;
        judge.made(&path, &stat);
        Ok(self.introduce(name, stat))
    }

    pub fn make_node(&self, judge: &Judge<'_>, name: Name, mode: u32) -> Result<Known> {
        let (file_type, op) = match FileType::from_raw_mode(mode) {
            file_type @ FileType::RegularFile => (file_type, Ops::MKFILE),
            file_type @ (FileType::Fifo | FileType::Socket) => (file_type, Ops::MKNOD),
            _ => return Err(Errno::PERM),
        };
        let mode = Mode::from_raw_mode(mode);
        self.make(judge, (name, op), |folder, name| fs::mknodat(folder, name, file_type, mode, 0))
    }

    pub fn link(&self, judge: &Judge<'_>, id: u64, name: Name) -> Result<Known> {
        let _layout = self.shared.layout.read();
        let path = self.vacancy(judge, &name, Ops::LINK)?;
        let old = self.reach(id, OFlags::PATH)?;
        judge.check_link(old.path.as_deref(), &path, &old.stat)?;
        // It may be in the trash, but a deleted file gets no new name.
        if self.shared.nodes.lock().remains(id).is_some() {
            return Err(Errno::NOENT);
        }
        let old = if self.tree.holds_changes() { self.reach_to_change(id, OFlags::PATH)? } else { old };
        let folder = self.tree.folder_to_change(&path)?;
        fs::linkat(fs::CWD, thread_pin_path(&old.file), &folder, &*name.name, AtFlags::SYMLINK_FOLLOW)?;
        let stat = fs::fstat(&old.file)?;
        judge.linked(old.path.as_deref(), &path, &stat);
        Ok(self.introduce(name, stat))
    }

    pub fn remove(&self, judge: &Judge<'_>, name: &Name, op: Ops) -> Result<()> {
        let _layout = self.shared.layout.read();
        let path = self.path_in(name.parent, &name.name)?;
        judge.check(&path, op)?;
        let folder = self.tree.folder_to_change(&path)?;
        let stat = self.tree.stat(&path)?;
        let flags = match (op, file_type(&stat)) {
            (Ops::RMDIR, FileType::Directory) => AtFlags::REMOVEDIR,
            (Ops::RMDIR, _) => return Err(Errno::NOTDIR),
            (_, FileType::Directory) => return Err(Errno::ISDIR),
            _ => AtFlags::empty(),
        };
        self.require_empty(&path, &stat)?;
        self.tree.hide(&path)?;
        let kept = judge.keep((&path, &stat), op, |batch, path| {
            batch.delete(DirEntryRef { folder: folder.as_fd(), name: &name.name, path, stat: &stat })
        })?;
        if !kept && !self.tree.is_original(&path) {
            fs::unlinkat(&folder, &*name.name, flags)?;
        }
        self.shared.nodes.lock().unname(name, &stat);
        Ok(())
    }

    /// While changes are held, the real file system sees only part of a folder.
    fn require_empty(&self, path: &[u8], stat: &Stat) -> Result<()> {
        let is_merged = self.tree.holds_changes() && file_type(stat) == FileType::Directory;
        if is_merged && !self.tree.list(path)?.is_empty() { Err(Errno::NOTEMPTY) } else { Ok(()) }
    }

    pub fn rename(&self, judge: &Judge<'_>, old: Name, new: Name, flags: RenameFlags) -> Result<()> {
        if !(RenameFlags::NOREPLACE | RenameFlags::EXCHANGE).contains(flags) {
            return Err(Errno::INVAL);
        }
        let _layout = self.shared.layout.write();
        let (from, to) = (self.path_in(old.parent, &old.name)?, self.path_in(new.parent, &new.name)?);
        let (moved, displaced) = (self.tree.stat(&from)?, self.tree.stat(&to).ok());
        judge.check_rename(&from, &to, &moved, displaced.is_some())?;
        let swapped = displaced.filter(|_| flags.contains(RenameFlags::EXCHANGE));
        match &displaced {
            _ if is_trash(&new.name) => return Err(Errno::ACCESS),
            Some(_) if flags.contains(RenameFlags::NOREPLACE) => return Err(Errno::EXIST),
            Some(other) if swapped.is_some() => judge.check_rename(&to, &from, other, true)?,
            Some(other) => self.require_empty(&to, other)?,
            None => {}
        }
        let (source, destination) = (self.tree.folder_to_change(&from)?, self.tree.folder_to_change(&to)?);
        // Both ends show as before, whether or not the rename then works.
        self.tree.detach(&from)?;
        displaced.iter().try_for_each(|_| self.tree.detach(&to))?;

        let rename = || fs::renameat_with(&source, &*old.name, &destination, &*new.name, flags);
        let kept = displaced.filter(|_| swapped.is_none()).map_or(Ok(false), |stat| {
            judge.keep((&to, &stat), Ops::RENAME, |batch, path| {
                batch.replace(
                    DirEntryRef { folder: destination.as_fd(), name: &new.name, path, stat: &stat },
                    rename,
                )
            })
        })?;
        if !kept {
            rename()?;
        }
        judge.renamed((&from, &moved), (&to, displaced.as_ref()), swapped.is_some());
        let mut nodes = self.shared.nodes.lock();
        let (first, second) = (nodes.unname(&old, &moved), displaced.and_then(|it| nodes.unname(&new, &it)));
        first.into_iter().for_each(|id| nodes.name(id, new.clone(), &moved));
        second.zip(swapped).into_iter().for_each(|(id, stat)| nodes.name(id, old.clone(), &stat));
        // The kernel carries each entry's lease over to its new name.
        [old, new].into_iter().for_each(|name| self.shared.freshness.note(Cached::Entry(name)));
        Ok(())
    }
}
