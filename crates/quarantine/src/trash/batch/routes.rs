//! Which of a batch's parts takes a file.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use agentsh_base::path::split;
use rustix::fs::{self, CWD};
use rustix::io::Errno;

use super::{Batch, BatchState, DirEntryRef, KEEP};
use crate::error::StepContext;
use crate::node::{self, inode};
use crate::trash::journal::Writer;
use crate::trash::store::{self, FolderId, MountId, Store};
use crate::tree::resolve;
use crate::{Error, Result, places};

const FOLDERS_REMEMBERED: usize = 50_000;

impl Batch {
    /// The part for a target. If its folder was opened in another mount namespace, from which no
    /// rename reaches a trash, the same folder as we see it comes too.
    pub(super) fn route(&self, target: DirEntryRef<'_>) -> Result<(Arc<Writer>, Option<OwnedFd>)> {
        let folder = FolderId::of(target.folder).step(KEEP, target.path)?;
        {
            let mut state = self.state.lock();
            if state.folder_times.len() < FOLDERS_REMEMBERED {
                state.folder_times.entry(folder.inode).or_insert(folder.times);
            }
            if let Some(writer) = state.routes.get(&folder.mount).filter(|writer| !writer.is_lost()) {
                return Ok((writer.clone(), None));
            }
        }
        let ours = resolve(CWD, split(target.path).0).and_then(|ours| Ok((FolderId::of(&ours)?, ours)));
        let Some((seen, ours)) = ours.ok().filter(|(seen, _)| seen.inode == folder.inode) else {
            return Ok((self.home_writer()?, None));
        };
        let writer = self.writer_on(seen.mount, target.path)?;
        if seen.mount == folder.mount {
            return Ok((writer, None));
        }
        // The other namespace's mounts still have their say.
        if fs::fstatvfs(target.folder).is_ok_and(|mount| mount.f_flag.contains(fs::StatVfsMountFlags::RDONLY))
        {
            return Err(Error::Call(Errno::ROFS));
        }
        let is_same = node::lstat(&ours, target.name).is_ok_and(|stat| inode(&stat) == inode(target.stat));
        Ok((writer, is_same.then_some(ours)))
    }

    pub(super) fn writer_for(&self, path: &[u8]) -> Result<Arc<Writer>> {
        match resolve(CWD, split(path).0).and_then(FolderId::of) {
            Ok(folder) => self.writer_on(folder.mount, path),
            Err(_) => self.home_writer(),
        }
    }

    pub(super) fn home_writer(&self) -> Result<Arc<Writer>> {
        self.writer(&mut self.state.lock(), &self.trash.home())
    }

    fn writer_on(&self, mount: MountId, path: &[u8]) -> Result<Arc<Writer>> {
        let mut state = self.state.lock();
        if let Some(writer) = state.routes.get(&mount).filter(|writer| !writer.is_lost()) {
            return Ok(writer.clone());
        }
        let home = FolderId::of(places::make_own(&self.trash.settings.home)?).step(KEEP, path)?;
        // A folder of ours in /tmp would be in every program's way, and might be kept in memory.
        let holds_workspace = || {
            let workspace = resolve(CWD, &self.header.workspace).and_then(FolderId::of);
            workspace.is_ok_and(|workspace| workspace.mount == mount)
        };
        let needs_own = home.mount != mount && (!self.is_in_temporary_folder(path) || holds_workspace());
        let away = needs_own.then(|| store::candidates(split(path).0, mount, &self.header.workspace));
        let away = away.into_iter().flatten().find_map(|store| {
            self.writer(&mut state, &store).inspect_err(|_| store.remove_if_empty(&self.trash)).ok()
        });
        let writer = away.map_or_else(|| self.writer(&mut state, &self.trash.home()), Ok)?;
        state.routes.insert(mount, writer.clone());
        Ok(writer)
    }

    fn writer(&self, state: &mut BatchState, store: &Store) -> Result<Arc<Writer>> {
        state.writers.retain(|writer| !writer.is_lost());
        if let Some(writer) = state.writers.iter().find(|writer| writer.store == *store) {
            return Ok(writer.clone());
        }
        let writer = Arc::new(Writer::open(&self.trash, store, &self.id, &self.header)?);
        self.trash.note_growth(0);
        state.writers.push(writer.clone());
        Ok(writer)
    }
}
