//! File locks, taken on the real file so that they hold against other sessions and the outside.
//!
//! All our threads are one process to the kernel, so each owner of record locks gets an open file
//! of its own, and holds them as locks of that file.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use agentsh_sys as sys;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use rustix::fs::{self, FlockOperation, OFlags};
use rustix::io::{Errno, Result};
use rustix::process::{Pid, PidfdFlags, pidfd_open};

use crate::files::Handle;
use crate::tree::reopen;
use crate::workspace::Workspace;

const MAX_WAITERS: usize = 1024;
/// A blocking call could not be interrupted, so a waiter tries again and again.
const LONGEST_PAUSE: Duration = Duration::from_millis(16);
/// The kernel reports a last close some time after it, so even a call that does not wait tries a
/// few times.
const IMPATIENT_TRIES: u32 = 4;

/// `kind` is `F_RDLCK`, `F_WRLCK` or `F_UNLCK`, and `end` the last byte.
#[derive(Clone, Copy)]
pub struct LockRange {
    pub owner: u64,
    pub pid: u32,
    pub kind: i32,
    pub start: u64,
    pub end: u64,
}

impl LockRange {
    fn raw(self) -> libc::flock {
        let length = if self.end >= i64::MAX as u64 { 0 } else { self.end - self.start + 1 };
        libc::flock {
            l_type: self.kind as i16,
            l_whence: libc::SEEK_SET as i16,
            l_start: self.start.cast_signed(),
            l_len: length.cast_signed(),
            l_pid: 0,
        }
    }
}

struct LockHolder {
    id: u64,
    pid: u32,
    file: Arc<OwnedFd>,
    /// The handle that it last came through. It may have closed an earlier one that a child still holds.
    handle: u64,
    /// No close of that handle is reported until the last, so the owner's end has to be noticed.
    process: Option<OwnedFd>,
}

impl LockHolder {
    fn has_ended(&self) -> bool {
        use rustix::event::{PollFd, PollFlags, Timespec, poll};
        let is_ready = |process| poll(&mut [PollFd::new(process, PollFlags::IN)], Some(&Timespec::default()));
        self.process.as_ref().is_some_and(|process| is_ready(process) == Ok(1))
    }
}

#[derive(Default)]
pub struct Locks {
    by_node: Mutex<FxHashMap<u64, Vec<LockHolder>>>,
    /// By request, and whether that has been interrupted.
    waiters: Mutex<FxHashMap<u64, Arc<AtomicBool>>>,
}

impl Locks {
    fn file_of(&self, handle: &Handle, range: LockRange) -> Result<Arc<OwnedFd>> {
        let mut by_node = self.by_node.lock();
        let owners = by_node.entry(handle.node).or_default();
        owners.retain(|owner| !owner.has_ended());
        if let Some(owner) = owners.iter_mut().find(|owner| owner.id == range.owner) {
            owner.handle = handle.id;
            return Ok(Arc::clone(&owner.file));
        }
        // It may come back through another handle, for the other kind of lock.
        let file = reopen(&*handle.file(), OFlags::RDWR).or_else(|_| reopen(&*handle.file(), handle.access));
        let file = Arc::new(file?);
        let process = Pid::from_raw(range.pid.cast_signed())
            .filter(|_| handle.access != OFlags::RDWR)
            .and_then(|pid| pidfd_open(pid, PidfdFlags::empty()).ok());
        owners.push(LockHolder {
            id: range.owner,
            pid: range.pid,
            file: Arc::clone(&file),
            handle: handle.id,
            process,
        });
        Ok(file)
    }

    pub fn set(&self, handle: &Handle, range: LockRange) -> Result<()> {
        sys::files::lock_range(self.file_of(handle, range)?.as_fd(), libc::F_OFD_SETLK, &mut range.raw())
    }

    /// The lock that stands in the way of `range`, or one of kind `F_UNLCK`.
    pub fn test(&self, handle: &Handle, range: LockRange) -> Result<LockRange> {
        let mut raw = range.raw();
        sys::files::lock_range(self.file_of(handle, range)?.as_fd(), libc::F_OFD_GETLK, &mut raw)?;
        let inside = || {
            let by_node = self.by_node.lock();
            let mut others = by_node.get(&handle.node)?.iter();
            others.find(|owner| owner.id != range.owner && owner.pid != 0).map(|owner| owner.pid)
        };
        let start = raw.l_start.cast_unsigned();
        Ok(LockRange {
            pid: u32::try_from(raw.l_pid).ok().or_else(inside).unwrap_or(0),
            kind: raw.l_type.into(),
            start,
            end: if raw.l_len == 0 { i64::MAX as u64 } else { start + raw.l_len.cast_unsigned() - 1 },
            ..range
        })
    }

    fn drop_owners(&self, node: u64, chosen: impl Fn(&LockHolder) -> bool) {
        let mut by_node = self.by_node.lock();
        if let Some(owners) = by_node.get_mut(&node) {
            owners.retain(|owner| !chosen(owner));
            if owners.is_empty() {
                by_node.remove(&node);
            }
        }
    }

    /// Closing any descriptor of a file ends its owner's record locks on it.
    pub fn flush(&self, node: u64, owner: u64) {
        self.drop_owners(node, |it| it.id == owner);
    }

    pub fn release(&self, handle: &Handle) {
        // Closing would not do it while the kernel keeps the file for passthrough.
        if handle.has_whole_lock.load(Relaxed) {
            let _ = lock_whole(handle, libc::F_UNLCK);
        }
        self.drop_owners(handle.node, |owner| owner.handle == handle.id);
    }

    pub fn interrupt(&self, request: u64) {
        self.waiters.lock().get(&request).inspect(|interrupted| interrupted.store(true, Relaxed));
    }
}

/// One try at a lock of the whole file, which belongs to the handle.
pub fn lock_whole(handle: &Handle, kind: i32) -> Result<()> {
    let operation = match kind {
        libc::F_RDLCK => FlockOperation::NonBlockingLockShared,
        libc::F_WRLCK => FlockOperation::NonBlockingLockExclusive,
        _ => FlockOperation::NonBlockingUnlock,
    };
    handle.has_whole_lock.store(true, Relaxed);
    fs::flock(handle.file(), operation)
}

impl Workspace {
    /// Calls `attempt` until it gets its lock, on a thread of its own if the first try does not.
    pub fn acquire(
        self: &Arc<Self>,
        (request, waits): (u64, bool),
        attempt: impl Fn(&Self) -> Result<()> + Send + 'static,
        answer: impl FnOnce(Result<()>) + Send + 'static,
    ) {
        let outcome = attempt(self);
        if outcome != Err(Errno::AGAIN) {
            return answer(outcome);
        }
        let (workspace, interrupted) = (Arc::clone(self), Arc::<AtomicBool>::default());
        let mut waiters = self.locks.waiters.lock();
        if waiters.len() >= MAX_WAITERS {
            return answer(Err(Errno::NOLCK));
        }
        let flag = Arc::clone(&interrupted);
        // If there is no thread, dropping `answer` fails the request.
        let waiter =
            std::thread::Builder::new().name("lock".to_owned()).stack_size(128 << 10).spawn(move || {
                let mut tries = 0;
                let outcome = loop {
                    std::thread::sleep(LONGEST_PAUSE.min(Duration::from_micros(250 << tries.min(8))));
                    tries += 1;
                    match attempt(&workspace) {
                        Err(Errno::AGAIN) if waits && flag.load(Relaxed) => break Err(Errno::INTR),
                        Err(Errno::AGAIN) if waits || tries < IMPATIENT_TRIES => {}
                        outcome => break outcome,
                    }
                };
                workspace.locks.waiters.lock().remove(&request);
                answer(outcome);
            });
        if waiter.is_ok() {
            waiters.insert(request, interrupted);
        }
    }
}
