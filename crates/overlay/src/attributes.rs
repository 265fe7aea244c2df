//! A file's length, mode, owner, times and extended attributes.

use std::ffi::OsStr;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use agentsh_base::files::thread_pin_path;
use agentsh_policy::files::Ops;
use agentsh_quarantine::Intent;
use rustix::fs::{self, Access, AtFlags, FallocateFlags, Gid, Mode, OFlags, Stat, StatVfs, Timestamps, Uid};
use rustix::io::{Errno, Result};

use crate::freshness::Cached;
use crate::nodes::ROOT;
use crate::rules::Judge;
use crate::workspace::Workspace;

pub struct AttrChanges {
    pub mode: Option<u32>,
    pub owner: (Option<u32>, Option<u32>),
    pub length: Option<u64>,
    pub times: Option<Timestamps>,
    /// The open file through which the length is changed.
    pub handle: Option<u64>,
}

impl Workspace {
    pub fn attributes(&self, id: u64) -> Result<(Stat, Duration)> {
        let _layout = self.shared.layout.read();
        self.current_attributes(id)
    }

    fn current_attributes(&self, id: u64) -> Result<(Stat, Duration)> {
        self.shared.freshness.note(Cached::Attributes(id));
        let (ttl, remains) = {
            let mut nodes = self.shared.nodes.lock();
            (nodes.lease(id), nodes.remains(id))
        };
        let mut stat = match (self.files.any_on(id).filter(|open| !open.is_original()), remains) {
            (Some(open), _) => fs::fstat(open.file())?,
            (None, Some(remains)) if self.files.any_on(id).is_none() => remains,
            (None, _) => self.reach(id, OFlags::PATH)?.stat,
        };
        // Its link in the trash does not count.
        if remains.is_some() {
            stat.st_nlink = 0;
        }
        Ok((stat, ttl))
    }

    /// The node's real file, once the rules have allowed `op` on it.
    fn pin_to_change(&self, judge: &Judge<'_>, id: u64, op: Ops) -> Result<OwnedFd> {
        let reached = self.reach(id, OFlags::PATH)?;
        judge.check_reached(reached.path.as_deref(), op)?;
        if op != Ops::TRUNCATE {
            judge.before(Intent::Attributes, reached.file.as_fd(), reached.path.as_deref(), &reached.stat)?;
        }
        Ok(if self.tree.holds_changes() { self.reach_to_change(id, OFlags::PATH)? } else { reached }.file)
    }

    pub fn change(&self, judge: &Judge<'_>, id: u64, changes: AttrChanges) -> Result<(Stat, Duration)> {
        let _layout = self.shared.layout.read();
        if let (user, group) = changes.owner
            && (user.is_some() || group.is_some())
        {
            let (user, group) = (user.map(Uid::from_raw), group.map(Gid::from_raw));
            fs::chownat(self.pin_to_change(judge, id, Ops::CHOWN)?, "", user, group, AtFlags::EMPTY_PATH)?;
        }
        if let Some(mode) = changes.mode {
            fs::chmod(
                thread_pin_path(&self.pin_to_change(judge, id, Ops::CHMOD)?),
                Mode::from_raw_mode(mode),
            )?;
        }
        if let Some(length) = changes.length {
            self.truncate(judge, id, changes.handle, length)?;
        // A truncation comes with the time, which the real file system has just set.
        } else if let Some(times) = changes.times {
            let file = self.pin_to_change(judge, id, Ops::TIMES)?;
            fs::utimensat(fs::CWD, thread_pin_path(&file), &times, AtFlags::empty())?;
        }
        self.current_attributes(id)
    }

    fn truncate(&self, judge: &Judge<'_>, id: u64, handle: Option<u64>, length: u64) -> Result<()> {
        let writer = handle.and_then(|handle| self.files.get(handle).ok());
        let (file, path) = match writer.filter(|handle| handle.access != OFlags::RDONLY) {
            // Whoever may write a file could as well overwrite it.
            Some(handle) => (handle.file(), self.shared.nodes.lock().path(id).ok()),
            None => {
                self.pin_to_change(judge, id, Ops::TRUNCATE)?;
                let reached = self.reach(id, OFlags::WRONLY | OFlags::NONBLOCK)?;
                (reached.file.into(), reached.path)
            }
        };
        let stat = fs::fstat(&file)?;
        let access = if length < stat.st_size.cast_unsigned() { Intent::Truncate } else { Intent::Append };
        judge.before(access, file.as_fd(), path.as_deref(), &stat)?;
        fs::ftruncate(&file, length)
    }

    /// A descriptor for appends can punch holes too.
    pub fn allocate(
        &self,
        judge: &Judge<'_>,
        handle: u64,
        mode: FallocateFlags,
        range: (u64, u64),
    ) -> Result<()> {
        let handle = self.files.get(handle)?;
        let file = handle.file();
        if !(mode - FallocateFlags::KEEP_SIZE).is_empty() {
            let path = self.shared.nodes.lock().path(handle.node).ok();
            judge.before(Intent::Write, file.as_fd(), path.as_deref(), &fs::fstat(&file)?)?;
        }
        fs::fallocate(file, mode, range.0, range.1)
    }

    /// Calls `work` with a path to the node's real file.
    pub fn inspect<T>(&self, id: u64, work: impl FnOnce(String) -> Result<T>) -> Result<T> {
        if let Some(open) = self.files.any_on(id).filter(|open| !open.is_original()) {
            return work(thread_pin_path(&*open.file()));
        }
        let _layout = self.shared.layout.read();
        work(thread_pin_path(&self.reach(id, OFlags::PATH)?.file))
    }

    /// The kernel asks for one before the first write to each file.
    pub fn attribute(&self, id: u64, name: &OsStr, value: &mut [u8]) -> Result<usize> {
        match self.files.any_on(id).filter(|open| !open.is_original()) {
            Some(open) => fs::fgetxattr(open.file(), name, value),
            None => self.inspect(id, |path| fs::getxattr(path, name, value)),
        }
    }

    /// Calls `work` with a path to the node's real file, to change an extended attribute.
    pub fn annotate(
        &self,
        judge: &Judge<'_>,
        id: u64,
        work: impl FnOnce(String) -> Result<()>,
    ) -> Result<()> {
        let _layout = self.shared.layout.read();
        work(thread_pin_path(&self.pin_to_change(judge, id, Ops::CHMOD)?))
    }

    /// These threads' `CAP_SYS_ADMIN` would show names that the session cannot see.
    pub fn attribute_names(&self, id: u64) -> Result<Vec<u8>> {
        const MAX_LIST: usize = 64 << 10;
        let mut all = Vec::with_capacity(MAX_LIST);
        self.inspect(id, |path| fs::listxattr(path, rustix::buffer::spare_capacity(&mut all)))?;
        let names = all.split_inclusive(|&byte| byte == 0).filter(|name| !name.starts_with(b"trusted."));
        Ok(names.flatten().copied().collect())
    }

    pub fn access(&self, id: u64, access: Access) -> Result<()> {
        match self.inspect(id, |path| fs::accessat(fs::CWD, path, access, AtFlags::EACCESS)) {
            Err(Errno::STALE) if self.shared.nodes.lock().remains(id).is_some() => Ok(()),
            outcome => outcome,
        }
    }

    pub fn link_target(&self, id: u64) -> Result<Vec<u8>> {
        let _layout = self.shared.layout.read();
        Ok(fs::readlinkat(self.reach(id, OFlags::PATH)?.file, "", Vec::new())?.into())
    }

    pub fn space(&self) -> Result<StatVfs> {
        fs::fstatvfs(self.reach(ROOT, OFlags::PATH)?.file)
    }
}
