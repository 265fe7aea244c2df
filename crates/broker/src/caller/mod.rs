//! The process behind a held call: its memory, its descriptors and its place in the session.
//!
//! This is all that a broker knows of a call, and its only way to refuse one. It knows none of the brokers.

pub(crate) mod approval;
mod users;
mod verdicts;

use std::cell::{OnceCell, RefCell};
use std::os::fd::OwnedFd;
use std::sync::Arc;

use agentsh_policy::Policy;
use agentsh_policy::files::{Actor, Ops};
use agentsh_sys::Pid;
use agentsh_sys::procfs::{self, Fields};
use rustix::fs::{CWD, Stat, fstat};
use rustix::io::{Errno, Result};
use rustix::process::{PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};

pub(crate) use self::verdicts::Act;
use crate::broker::Supervised;
use crate::call::Call;
use crate::caller::approval::CallApprovals;
use crate::interfaces::record::Subject;
use crate::lineage::Ancestry;
use crate::lineage::grants::Grant;

/// The kernel's own limits, or above them.
pub const MAX_PARTS: u64 = 1024;
const PAGE: usize = 4096;
const PATH_MAX: usize = 4096;
/// The kernel's limits on one argument, and on all of them with the environment.
const MAX_ARGUMENT: usize = 32 * PAGE;
const MAX_ARGUMENTS: usize = 6 << 20;

thread_local! {
    /// Calls come in runs from one thread, and a handle on it is dear to make.
    static LAST_THREAD: RefCell<Option<(Pid, OwnedFd)>> = const { RefCell::new(None) };
    static LAST_STATUS: RefCell<Option<(Pid, OwnedFd)>> = const { RefCell::new(None) };
}

/// Each fact is looked up at most once a call, and only if it is needed.
pub struct Caller<'a> {
    pub session: &'a Supervised,
    pub call: &'a dyn Call,
    /// What the call changes if it succeeds.
    pub change: OnceCell<FileChange>,
    pub approvals: CallApprovals,
    /// What `openat2` asks of the resolution of its path.
    pub limits: OnceCell<rustix::fs::ResolveFlags>,
    process: OnceCell<Result<Pid>>,
    program: OnceCell<Option<Vec<u8>>>,
    ancestry: OnceCell<Option<Ancestry>>,
    grant: OnceCell<Option<Grant>>,
    live: OnceCell<Arc<Policy>>,
}

impl<'a> Caller<'a> {
    pub fn new(session: &'a Supervised, call: &'a dyn Call) -> Self {
        let (change, approvals, limits, process, program, ancestry, grant, live) = Default::default();
        Self { session, call, change, approvals, limits, process, program, ancestry, grant, live }
    }

    /// For an inquiry, which is about some other program than ours.
    pub fn posing_as(self, program: &[u8]) -> Self {
        Self { program: Some(program.to_vec()).into(), ..self }
    }

    /// The policy to ask about commands and the network, which can be reloaded.
    pub fn live(&self) -> &Policy {
        self.live.get_or_init(|| Arc::clone(&self.session.live.read()))
    }

    /// The id of the calling thread's process.
    pub fn process(&self) -> Result<Pid> {
        *self.process.get_or_init(|| procfs::process_of(self.call.thread()))
    }

    pub fn umask(&self) -> Result<u32> {
        let thread = self.call.thread();
        // The file can be read only while its thread lives, and so no other has that id.
        let known =
            |last: &Option<(Pid, OwnedFd)>| Fields::head(&last.as_ref().filter(|it| it.0 == thread)?.1).ok();
        let head = match LAST_STATUS.with_borrow(known) {
            Some(head) => head,
            None => {
                let status = procfs::open_file(CWD, &format!("/proc/{thread}/status"))?;
                let head = Fields::head(&status)?;
                LAST_STATUS.set(Some((thread, status)));
                head
            }
        };
        head.get("Umask", 8).map(|umask| umask as u32).or_else(|_| self.call.umask())
    }

    pub fn program(&self) -> Option<&[u8]> {
        let read = || procfs::program(self.call.thread()).map(|path| self.session.unalias(path));
        self.program.get_or_init(read).as_deref()
    }

    pub fn ancestry(&self) -> Option<&Ancestry> {
        self.ancestry.get_or_init(|| self.session.lineage.trace(self.process().ok()?)).as_ref()
    }

    /// As [`Self::ancestry`], for a process whose exec may begin a step, which `enter` decides.
    pub(crate) fn ancestry_for(&self, enter: impl FnOnce(Ancestry) -> Ancestry) -> Option<&Ancestry> {
        let traced = || Some(enter(self.session.lineage.trace(self.process().ok()?)?));
        self.ancestry.get_or_init(traced).as_ref()
    }

    /// Fails if the caller is gone, in which case nothing that was read about it can be trusted.
    pub fn verify(&self) -> Result<()> {
        if self.call.is_waiting() { Ok(()) } else { Err(Errno::SRCH) }
    }

    /// Says why, when the kernel keeps us from looking at the caller.
    pub fn inspected<T>(&self, outcome: Result<T>) -> Result<T> {
        let is_dying = || procfs::Stat::of(self.call.thread()).is_ok_and(|stat| stat.virtual_bytes == 0);
        outcome.map_err(|errno| match errno {
            Errno::PERM | Errno::ACCESS | Errno::NOSYS if !is_dying() => self.refuse(
                Act::new(Subject::Syscall, "inspect", format!("process {}", self.call.thread()).as_bytes()),
                "cannot-inspect",
                "This host does not let agentsh look into the process, so its call cannot be judged. \
                 A non-dumpable process needs a daemon that runs as root.",
            ),
            other => other,
        })
    }

    pub fn bytes(&self, address: u64, length: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; length];
        let whole = length == 0 || self.inspected(self.call.read(address, &mut bytes))? == length;
        if whole { Ok(bytes) } else { Err(Errno::FAULT) }
    }

    pub fn words<const N: usize>(&self, address: u64) -> Result<[u64; N]> {
        let bytes = self.bytes(address, 8 * N)?;
        Ok(std::array::from_fn(|index| u64::from_ne_bytes(bytes.as_chunks().0[index])))
    }

    /// A string of less than `limit` bytes, or `too_long`.
    pub fn string(&self, address: u64, limit: usize, too_long: Errno) -> Result<Vec<u8>> {
        let mut text = Vec::new();
        while text.len() < limit {
            let start = text.len();
            let at = address.checked_add(start as u64).ok_or(Errno::FAULT)?;
            // Most strings are short, and the page after one may not be mapped.
            let wanted =
                (PAGE - at as usize % PAGE).min(if start == 0 { 256 } else { PAGE }).min(limit - start);
            text.resize(start + wanted, 0);
            if self.inspected(self.call.read(at, &mut text[start..]))? != wanted {
                return Err(Errno::FAULT);
            }
            if let Some(end) = text[start..].iter().position(|&byte| byte == 0) {
                text.truncate(start + end);
                return Ok(text);
            }
        }
        Err(too_long)
    }

    /// An array of `iovec`.
    pub fn parts(&self, address: u64, count: u64) -> Result<Vec<(u64, u64)>> {
        if count > MAX_PARTS {
            return Err(Errno::MSGSIZE);
        }
        let words = self.bytes(address, 16 * count as usize)?;
        let (pairs, _) = words.as_chunks::<8>().0.as_chunks();
        Ok(pairs
            .iter()
            .map(|&[start, length]| (u64::from_ne_bytes(start), u64::from_ne_bytes(length)))
            .collect())
    }

    pub fn path(&self, address: u64) -> Result<Vec<u8>> {
        self.string(address, PATH_MAX, Errno::NAMETOOLONG)
    }

    /// A whole `argv` or `envp`.
    pub fn strings(&self, mut address: u64) -> Result<Vec<Vec<u8>>> {
        let (mut strings, mut total) = (Vec::new(), 0);
        while address != 0 {
            let count = ((PAGE - address as usize % PAGE) / 8).clamp(1, 32);
            for pointer in
                self.bytes(address, 8 * count)?.as_chunks().0.iter().map(|&word| u64::from_ne_bytes(word))
            {
                if pointer == 0 {
                    return Ok(strings);
                }
                let text = self.string(pointer, MAX_ARGUMENT, Errno::TOOBIG)?;
                total += text.len() + 9;
                if total > MAX_ARGUMENTS {
                    return Err(Errno::TOOBIG);
                }
                strings.push(text);
            }
            address = address.checked_add(8 * count as u64).ok_or(Errno::FAULT)?;
        }
        Ok(strings)
    }

    /// The very file behind one of the caller's descriptors.
    pub fn descriptor(&self, number: i32) -> Result<OwnedFd> {
        self.inspected(self.descriptor_of(self.call.thread(), number))
    }

    /// As [`Self::descriptor`], if `wanted` says so. Where taking one is dear, it looks first.
    pub fn descriptor_if(&self, number: i32, wanted: impl Fn(&Stat) -> bool) -> Option<OwnedFd> {
        let thread = self.call.thread();
        if !self.session.takes_descriptors && !wanted(&procfs::descriptor_stat(thread, number).ok()?) {
            return None;
        }
        self.descriptor_of(thread, number).ok().filter(|file| fstat(file).as_ref().is_ok_and(wanted))
    }

    pub fn descriptor_of(&self, thread: Pid, number: i32) -> Result<OwnedFd> {
        if number < 0 {
            return Err(Errno::BADF);
        }
        if !self.session.takes_descriptors {
            return self.call.descriptor(number);
        }
        let open = |pid: Pid, flags: PidfdFlags| {
            pidfd_open(rustix::process::Pid::from_raw(pid).ok_or(Errno::SRCH)?, flags)
        };
        let take = |handle: &OwnedFd| pidfd_getfd(handle, number, PidfdGetfdFlags::empty());
        // While the thread behind a handle lives, no other has its id.
        match LAST_THREAD.with_borrow(|last| last.as_ref().filter(|it| it.0 == thread).map(|it| take(&it.1)))
        {
            None | Some(Err(Errno::SRCH)) => {}
            Some(outcome) => return outcome,
        }
        match open(thread, PidfdFlags::from_bits_retain(libc::PIDFD_THREAD)) {
            // Before Linux 6.9 only a whole process has a handle.
            Err(Errno::INVAL) => {
                let handle = open(procfs::process_of(thread)?, PidfdFlags::empty())?;
                self.verify().and_then(|()| take(&handle))
            }
            handle => {
                let handle = handle?;
                self.verify()?;
                let file = take(&handle);
                LAST_THREAD.set(Some((thread, handle)));
                file
            }
        }
    }
}

impl Actor for Caller<'_> {
    fn program(&self) -> Option<&[u8]> {
        Caller::program(self).filter(|_| !self.session.lineage.traced.may_control(self.call.thread()))
    }

    fn grant(&self) -> Option<&str> {
        self.grant.get_or_init(|| self.session.lineage.grants.of_thread(self.call.thread())).map(|it| it.name)
    }
}

/// An operation, its path, and for a rename the new one.
pub(crate) type FileChange = (Ops, Vec<u8>, Option<Vec<u8>>);
