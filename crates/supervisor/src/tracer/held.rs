//! A traced call as the brokers see it, on the tracer's thread or on a worker's.

use std::cell::{Cell, RefCell};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicI32};

use agentsh_broker as broker;
use agentsh_broker::{Call, Replacement, Reply, Supervised};
use agentsh_sys::memory::Memory;
use agentsh_sys::ptrace::SyscallEntry;
use agentsh_sys::{Pid, arch};
use rustix::io::{Errno, Result};

use super::Shared;
use super::fd_passing::FdPassing;
use super::stopped::{Stopped, Stops};

/// What the tracer works on a stopped thread with.
pub struct TracerState {
    pub stops: Stops,
    pub fd_passing: FdPassing,
    pub last_umask: u64,
}

/// A call that has gone to a worker.
pub struct CallJob {
    pub thread: Pid,
    pub entry: SyscallEntry,
    /// The thread that has it in hand, or 0.
    pub worker: AtomicI32,
    pub is_gone: AtomicBool,
    /// Its thread has a signal to handle.
    pub is_interrupted: AtomicBool,
    /// The broker has said that it may take long.
    pub is_blocking: AtomicBool,
}

impl CallJob {
    pub fn new(thread: Pid, entry: SyscallEntry) -> Self {
        let (worker, [is_gone, is_interrupted, is_blocking]) = Default::default();
        Self { thread, entry, worker, is_gone, is_interrupted, is_blocking }
    }

    pub fn should_give_up(&self) -> bool {
        self.is_gone.load(SeqCst) || self.is_interrupted.load(SeqCst)
    }
}

pub enum TraceeAccess<'a> {
    Tracer(RefCell<(&'a mut TracerState, &'a mut Stopped)>),
    Worker(&'a Shared, &'a Arc<CallJob>),
    /// The thread is stopped, but not in a call.
    None,
}

pub struct HeldCall<'a> {
    thread: Pid,
    entry: SyscallEntry,
    memory: Memory,
    access: TraceeAccess<'a>,
    replacement: Cell<Option<Replacement>>,
}

/// The brokers' reply, and what an exec is to start in the end.
pub type CallVerdict = (Result<Reply>, Option<Replacement>);

impl<'a> HeldCall<'a> {
    pub fn new(thread: Pid, entry: SyscallEntry, access: TraceeAccess<'a>) -> Self {
        Self { thread, entry, memory: Memory::of(thread), access, replacement: Cell::new(None) }
    }

    pub fn judge(self, session: &Supervised) -> CallVerdict {
        (broker::decide(session, &self), self.replacement.take())
    }

    /// Runs `work` on the tracer's thread.
    fn drive<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut TracerState, &mut Stopped) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        match &self.access {
            TraceeAccess::Tracer(borrowed) => {
                let (tools, stopped) = &mut *borrowed.borrow_mut();
                work(tools, stopped)
            }
            TraceeAccess::Worker(shared, job) => {
                let (job, (done, outcome)) = (Arc::clone(job), std::sync::mpsc::sync_channel(1));
                shared.send(Box::new(move |tracer| drop(done.send(tracer.work_on(&job, work)))));
                outcome.recv().unwrap_or(Err(Errno::SRCH))
            }
            TraceeAccess::None => Err(Errno::NOSYS),
        }
    }
}

impl Call for HeldCall<'_> {
    fn thread(&self) -> Pid {
        self.thread
    }

    fn number(&self) -> Option<i64> {
        arch::native_number(self.entry.architecture, self.entry.number)
    }

    fn arguments(&self) -> [u64; 6] {
        self.entry.arguments
    }

    fn read(&self, address: u64, buffer: &mut [u8]) -> Result<usize> {
        self.memory.read(address, buffer)
    }

    fn write(&self, address: u64, bytes: &[u8]) -> Result<usize> {
        if !self.is_waiting() {
            return Err(Errno::SRCH);
        }
        match self.memory.write(address, bytes) {
            Err(Errno::NOSYS) => {
                let bytes = bytes.to_vec();
                self.drive(move |tools, stopped| stopped.write(&mut tools.stops, address, &bytes))
            }
            outcome => outcome,
        }
    }

    /// No other thread gets a tracee's id until the tracer has heard of its death. Even a fatal signal
    /// reaches a tracee only once its call is over, so one that has long to wait gives up for any.
    fn is_waiting(&self) -> bool {
        let TraceeAccess::Worker(_, job) = &self.access else { return true };
        !(job.is_gone.load(SeqCst) || job.is_interrupted.load(SeqCst) && job.is_blocking.load(SeqCst))
    }

    fn will_block(&self) -> Result<()> {
        match &self.access {
            TraceeAccess::Worker(_, job) if !job.should_give_up() => {
                job.is_blocking.store(true, SeqCst);
                Ok(())
            }
            _ => Err(Errno::INTR),
        }
    }

    fn descriptor(&self, number: RawFd) -> Result<OwnedFd> {
        self.drive(move |tools, stopped| tools.fd_passing.take((stopped, &mut tools.stops), number))
    }

    fn umask(&self) -> Result<u32> {
        // It cannot be read without being set, and the last one seen is likely to change nothing.
        self.drive(|TracerState { stops, last_umask, .. }, stopped| {
            let own = stopped.make(stops, libc::SYS_umask, &[*last_umask])?;
            if std::mem::replace(last_umask, own) != own {
                stopped.make(stops, libc::SYS_umask, &[own])?;
            }
            Ok(own as u32)
        })
    }

    fn replace_descriptor(&self, number: RawFd, file: BorrowedFd<'_>, close_on_exec: bool) -> Result<()> {
        let file = rustix::io::fcntl_dupfd_cloexec(file, 0)?;
        let flags = if close_on_exec { libc::O_CLOEXEC as u64 } else { 0 };
        self.drive(move |TracerState { stops, fd_passing, .. }, stopped| {
            let given = fd_passing.give((stopped, stops), file.as_fd(), true)?;
            let placed = stopped.make(stops, libc::SYS_dup3, &[given, number as u64, flags]);
            stopped.make(stops, libc::SYS_close, &[given]).and(placed).map(drop)
        })
    }

    /// The tracer does it once the broker has returned.
    fn relaunch(&self, replacement: &Replacement) -> Result<bool> {
        self.replacement.set(Some(replacement.clone()));
        Ok(true)
    }
}
