//! Open files. Where it can, the kernel reads and writes the real file itself, and we hear only of
//! the open and the close.

use std::io::IoSlice;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use agentsh_base::path::join;
use agentsh_policy::files::Ops;
use agentsh_quarantine::Intent;
use agentsh_sys as sys;
use fuser::{BackingId, FopenFlags};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use rustix::fs::{self, Mode, OFlags, Stat};
use rustix::io::{Errno, ReadWriteFlags, Result};
use smallvec::SmallVec;

use crate::nodes::{Known, Name};
use crate::rules::Judge;
use crate::workspace::Workspace;

pub struct Handle {
    pub id: u64,
    pub node: u64,
    pub access: OFlags,
    file: Mutex<Arc<OwnedFd>>,
    /// Changes are held, and this is the real file and not its copy.
    is_original: AtomicBool,
    pub has_whole_lock: AtomicBool,
}

impl Handle {
    pub fn file(&self) -> Arc<OwnedFd> {
        Arc::clone(&self.file.lock())
    }

    pub fn is_original(&self) -> bool {
        self.is_original.load(Relaxed)
    }

    /// Sparing a request at each close. A handle that can be mapped and locked as a database is
    /// gets one.
    pub fn flags(&self) -> FopenFlags {
        if self.access == OFlags::RDWR { FopenFlags::empty() } else { FopenFlags::FOPEN_NOFLUSH }
    }

    pub fn read(&self, offset: u64, size: u32) -> Result<Vec<u8>> {
        let (file, mut data) = (self.file(), Vec::with_capacity(size as usize));
        while data.len() < size as usize {
            let at = offset + data.len() as u64;
            if rustix::io::pread(&file, rustix::buffer::spare_capacity(&mut data), at)? == 0 {
                break;
            }
        }
        data.truncate(size as usize);
        Ok(data)
    }

    /// An append goes to the real end, which a writer outside may have moved.
    pub fn write(&self, offset: u64, data: &[u8], appends: bool) -> Result<u32> {
        let flags = if appends { ReadWriteFlags::APPEND } else { ReadWriteFlags::empty() };
        Ok(rustix::io::pwritev2(self.file(), &[IoSlice::new(data)], offset, flags)? as u32)
    }
}

/// The kernel wants all of an inode's open files to pass through to the same file, or none of them.
struct OnNode {
    handles: SmallVec<[Arc<Handle>; 1]>,
    backing: Option<Arc<BackingId>>,
}

#[derive(Default)]
pub struct OpenFiles {
    counter: AtomicU64,
    by_id: Mutex<FxHashMap<u64, Arc<Handle>>>,
    by_node: Mutex<FxHashMap<u64, OnNode>>,
}

impl OpenFiles {
    pub fn get(&self, id: u64) -> Result<Arc<Handle>> {
        self.by_id.lock().get(&id).cloned().ok_or(Errno::BADF)
    }

    pub fn any_on(&self, node: u64) -> Option<Arc<Handle>> {
        self.by_node.lock().get(&node)?.handles.last().cloned()
    }

    /// Has those who read a node's real file go on with its copy.
    pub fn move_to_copy(&self, node: u64, open: impl Fn() -> Result<OwnedFd>) -> Result<()> {
        let handles = self.by_node.lock().get(&node).map(|open| open.handles.clone()).unwrap_or_default();
        for handle in handles.iter().filter(|handle| handle.is_original()) {
            *handle.file.lock() = Arc::new(open()?);
            handle.is_original.store(false, Relaxed);
        }
        Ok(())
    }
}

pub struct OpenedFile {
    pub handle: Arc<Handle>,
    pub backing: Option<Arc<BackingId>>,
}

/// Registers a real file with the kernel.
pub type Register<'a> = &'a dyn Fn(BorrowedFd<'_>) -> std::io::Result<BackingId>;

/// `NONBLOCK` is in case a FIFO has taken the file's place.
fn real_flags(flags: OFlags) -> OFlags {
    (flags & (OFlags::ACCMODE | OFlags::SYNC | OFlags::NOATIME)) | OFlags::NONBLOCK | OFlags::NOCTTY
}

fn needs(flags: OFlags) -> impl Iterator<Item = Ops> {
    let (reads, writes) = (flags & OFlags::ACCMODE != OFlags::WRONLY, flags.intersects(OFlags::ACCMODE));
    reads.then_some(Ops::OPEN).into_iter().chain(writes.then_some(Ops::MODIFY))
}

impl Workspace {
    fn admit(
        &self,
        node: u64,
        file: OwnedFd,
        flags: OFlags,
        is_original: bool,
        register: Register<'_>,
    ) -> OpenedFile {
        let (id, file) = (self.files.counter.fetch_add(1, Relaxed), Arc::new(file));
        let handle = Arc::new(Handle {
            id,
            node,
            access: flags & OFlags::ACCMODE,
            file: Mutex::new(Arc::clone(&file)),
            is_original: AtomicBool::new(is_original),
            has_whole_lock: AtomicBool::new(false),
        });
        self.shared.nodes.lock().set_open(node, true);
        self.files.by_id.lock().insert(id, Arc::clone(&handle));
        let mut by_node = self.files.by_node.lock();
        let open = by_node.entry(node).or_insert_with(|| {
            let backing = self.passthrough.load(Relaxed).then(|| register(file.as_fd()));
            if let Some(Err(error)) = &backing
                && error.raw_os_error() == Some(libc::EPERM)
            {
                self.passthrough.store(false, Relaxed);
            }
            OnNode { handles: SmallVec::new(), backing: backing.and_then(|it| it.ok()).map(Arc::new) }
        });
        open.handles.push(Arc::clone(&handle));
        OpenedFile { handle, backing: open.backing.clone() }
    }

    pub fn open(
        &self,
        judge: &Judge<'_>,
        id: u64,
        flags: OFlags,
        register: Register<'_>,
    ) -> Result<OpenedFile> {
        let _layout = self.shared.layout.read();
        let check = |path: Option<&[u8]>| needs(flags).try_for_each(|op| judge.check_reached(path, op));
        let reached = if flags.intersects(OFlags::ACCMODE) && self.tree.holds_changes() {
            check(self.reach(id, OFlags::PATH)?.path.as_deref())?;
            self.reach_to_change(id, real_flags(flags))?
        } else {
            let reached = self.reach(id, real_flags(flags))?;
            check(reached.path.as_deref()).map(|()| reached)?
        };
        if let Some(access) = Intent::of(flags) {
            judge.before(access, reached.file.as_fd(), reached.path.as_deref(), &reached.stat)?;
        }
        // The copy may have been made only since we opened it.
        let opened = (reached.stat.st_dev, reached.stat.st_ino);
        let is_opened = |stat: Result<Stat>| stat.is_ok_and(|stat| (stat.st_dev, stat.st_ino) == opened);
        let is_copy = || match &reached.path {
            Some(path) => !self.tree.is_original(path) && is_opened(self.tree.stat(path)),
            None => {
                self.files.any_on(id).is_some_and(|it| !it.is_original() && is_opened(fs::fstat(it.file())))
            }
        };
        let is_original = self.tree.holds_changes() && !is_copy();
        Ok(self.admit(id, reached.file, flags, is_original, register))
    }

    /// With no name in `name`, the file is one from `O_TMPFILE`.
    pub fn create(
        &self,
        judge: &Judge<'_>,
        name: Name,
        (flags, mode, umask): (OFlags, u32, u32),
        register: Register<'_>,
    ) -> Result<(Known, OpenedFile)> {
        let _layout = self.shared.layout.read();
        let is_named = !name.name.is_empty();
        let (path, last, how) = if is_named {
            (self.vacancy(judge, &name, Ops::MKFILE)?, &*name.name, OFlags::CREATE | OFlags::EXCL)
        } else {
            let path = join(&self.shared.nodes.lock().path(name.parent)?, b"#unnamed");
            judge.check(&path, Ops::MKFILE)?;
            (path, &b"."[..], OFlags::TMPFILE | (flags & OFlags::EXCL))
        };
        if is_named && flags & OFlags::ACCMODE != OFlags::WRONLY {
            judge.check(&path, Ops::OPEN)?;
        }
        sys::process::set_umask(umask)?;
        let how = how | real_flags(flags) | OFlags::CLOEXEC;
        let file = match fs::openat(self.tree.folder_to_change(&path)?, last, how, Mode::from_raw_mode(mode))
        {
            // It was made outside since the kernel looked, and the kernel will now look again.
            Err(Errno::EXIST) if !flags.contains(OFlags::EXCL) => Err(Errno::STALE),
            outcome => outcome,
        }?;
        let stat = judge.give(std::os::fd::AsFd::as_fd(&file), b"", fs::fstat(&file)?)?;
        judge.made(&path, &stat);
        // Its mode, owner and times are about to be set, which is quicker while none is cached.
        let known = self.shared.nodes.lock().attach(is_named.then_some(name), stat, false);
        let opened = self.admit(known.id, file, flags, false, register);
        Ok((known, opened))
    }

    pub fn release(&self, id: u64) {
        let Some(handle) = self.files.by_id.lock().remove(&id) else { return };
        self.locks.release(&handle);
        self.shared.nodes.lock().set_open(handle.node, false);
        let mut by_node = self.files.by_node.lock();
        let is_last = by_node.get_mut(&handle.node).is_some_and(|open| {
            open.handles.retain(|other| other.id != id);
            open.handles.is_empty()
        });
        // Closing the real file can take long, so it happens outside the lock.
        let last = is_last.then(|| by_node.remove(&handle.node));
        drop(by_node);
        drop(last);
    }
}
