//! Carrying out the brokers' replies.

use std::os::fd::{AsFd, OwnedFd, RawFd};

use agentsh_base::files::inode;
use agentsh_broker as broker;
use agentsh_broker::{Replacement, Reply};
use agentsh_sys::ptrace::{self, SyscallEntry};
use agentsh_sys::{Pid, arch, procfs, signals};
use rustix::fs::{self, FileType};
use rustix::io::{Errno, Result};

use super::events::Stop;
use super::held::{CallVerdict, HeldCall, TraceeAccess};
use super::stopped::Stopped;
use super::stops::{Tracer, WAIT_FOR_A_PEER};
use crate::relaunch::{self};

/// `/dev/null`, `/dev/urandom` and their kin.
const MEMORY_DEVICES: u32 = 1;

/// A thread that is opening a file itself, which must turn out to be the one that the broker opened.
pub struct Reopening {
    stopped: Stopped,
    file: OwnedFd,
    identity: (u64, u64),
    close_on_exec: bool,
}

impl Tracer {
    pub(super) fn answer(&mut self, mut stopped: Stopped, (reply, replacement): CallVerdict) -> Result<()> {
        let stops = &mut self.tools.stops;
        match reply {
            Err(errno) => stopped.answer(stops, (-errno.raw_os_error()).into()),
            Ok(Reply::Value(value)) => stopped.answer(stops, value),
            Ok(Reply::Descriptor { file, close_on_exec }) => self.hand_over(stopped, file, close_on_exec),
            Ok(Reply::Continue | Reply::Answered) => {
                stopped.restore(stops)?;
                let is_exec = [libc::SYS_execve, libc::SYS_execveat].contains(&stopped.call().0);
                if is_exec && (replacement.is_some() || !signals::is_first_thread(stopped.thread)) {
                    stopped.pass_filter(stops)?;
                    self.follow_exec(stopped.thread, replacement)
                } else if WAIT_FOR_A_PEER.contains(&stopped.call().0) {
                    stops.release_to_block(stopped.thread)
                } else {
                    stops.release(stopped.thread)
                }
            }
        }
    }

    /// Sending a descriptor takes a dozen stops the first time, and every program opens its libraries. So
    /// where opening a file twice makes no difference, the caller opens it too. It may have changed the
    /// path meanwhile, but with no other thread it cannot use what it gets before we have looked.
    fn hand_over(&mut self, mut stopped: Stopped, file: OwnedFd, close_on_exec: bool) -> Result<()> {
        let (number, mut arguments) = stopped.call();
        let Some(index) =
            arch::open_flags(number).filter(|_| stopped.is_untouched() && !self.shares_descriptors)
        else {
            return self.send(stopped, file, close_on_exec);
        };
        let (stat, flags) = (fs::fstat(&file)?, arguments[index] as i32);
        let is_repeatable = match FileType::from_raw_mode(stat.st_mode) {
            FileType::RegularFile | FileType::Directory => flags & libc::O_ACCMODE == libc::O_RDONLY,
            FileType::CharacterDevice => fs::major(stat.st_rdev) == MEMORY_DEVICES,
            _ => false,
        };
        if !is_repeatable || !procfs::is_sole_thread(stopped.thread) {
            return self.send(stopped, file, close_on_exec);
        }
        arguments[index] = (flags & !(libc::O_CREAT | libc::O_EXCL | libc::O_TRUNC) | libc::O_NOCTTY) as u64;
        stopped.start(&mut self.tools.stops, number, &arguments)?;
        self.reopening
            .insert(stopped.thread, Reopening { stopped, file, identity: inode(&stat), close_on_exec });
        Ok(())
    }

    pub(super) fn after_reopening(&mut self, reopening: Reopening) -> Result<()> {
        let Reopening { mut stopped, file, identity: expected, close_on_exec } = reopening;
        let (stops, thread) = (&mut self.tools.stops, stopped.thread);
        if let Ok(number) = stopped.outcome() {
            if procfs::descriptor_stat(thread, number as RawFd).map(|it| inode(&it)) == Ok(expected) {
                return stopped.answer(stops, number.cast_signed());
            }
            // That can be honest: a rule redirected it, or the file was just replaced.
            let _ = stopped.make(stops, libc::SYS_close, &[number]);
            if !procfs::lacks_descriptor(thread, number as RawFd) {
                return Err(Errno::BUSY);
            }
        }
        self.send(stopped, file, close_on_exec)
    }

    fn send(&mut self, mut stopped: Stopped, file: OwnedFd, close_on_exec: bool) -> Result<()> {
        let stops = &mut self.tools.stops;
        let given = self.tools.fd_passing.give((&mut stopped, stops), file.as_fd(), close_on_exec);
        // Our copy would keep a new program busy, or a FIFO's reader waiting.
        drop(file);
        stopped.answer(stops, given.map_or_else(|errno| (-errno.raw_os_error()).into(), u64::cast_signed))
    }

    /// Waits for the end of an exec. One made by any but a process's first thread takes over that one's id
    /// without notice, so nothing else may be touched meanwhile.
    fn follow_exec(&mut self, thread: Pid, replacement: Option<Replacement>) -> Result<()> {
        let process = procfs::process_of(thread)?;
        let is_ours = |other: Pid, stop: Stop| match stop {
            _ if other == thread => true,
            Stop::Exec | Stop::Ended => other == process,
            Stop::Call => {
                other == process && procfs::process_of(thread).is_err() && ptrace::is_at_call(process)
            }
            _ => false,
        };
        ptrace::resume(thread, true, 0)?;
        let events = &mut self.tools.stops.events;
        match events.first(is_ours)? {
            (_, Stop::Exec) if ptrace::other_thread(process) == Ok(thread) => {
                events.forget(process);
                self.forget(thread);
                self.after_exec(process, replacement)
            }
            (other, Stop::Call) if other == thread => {
                self.confirm(thread).and_then(|()| self.tools.stops.release(thread))
            }
            // It failed with its old program already gone, which the kernel ends in SIGSEGV.
            (_, Stop::Call) => {
                events.forget(process);
                self.forget(thread);
                self.forget(process);
                self.tools.stops.release(process)
            }
            (other, stop) => {
                events.put_back(other, stop);
                if stop == Stop::Ended {
                    self.forget(thread);
                }
                Ok(())
            }
        }
    }

    /// The new program has yet to run an instruction.
    pub(super) fn after_exec(&mut self, process: Pid, replacement: Option<Replacement>) -> Result<()> {
        self.forget(process);
        replacement
            .map_or_else(|| self.confirm(process), |it| relaunch::plant(process, &it))
            .map_err(|_| Errno::ACCESS)?;
        self.tools.stops.release(process)
    }

    fn confirm(&self, thread: Pid) -> Result<()> {
        let entry =
            SyscallEntry { architecture: arch::AUDIT_ARCH, number: libc::SYS_execve, arguments: [0; 6] };
        broker::confirm_exec(&self.shared.session, &HeldCall::new(thread, entry, TraceeAccess::None))
    }
}
