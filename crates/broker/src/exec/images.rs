//! The check after an exec.
//!
//! The kernel reads an exec's path and arguments again after we have judged them, and another
//! thread may have changed them by then. At the process's next trapped call, which for a
//! dynamically linked program comes before any of its own code, we look at what really started.

use std::os::fd::OwnedFd;

use agentsh_sys::{Pid, procfs};
use rustix::fs::{self, AtFlags, Stat};
use rustix::io::{Errno, Result};

use super::ExecBroker;
use crate::blocklist::BlockAction;
use crate::call::{Replacement, Reply};
use crate::caller::Act;
use crate::exec::Program;
use crate::exec::clients::GrantCandidate;
use crate::files::Last;
use crate::interfaces::record::Subject;

/// A program that makes no trapped call is never confirmed, so its entry waits for a sweep.
const SWEEP_EVERY: usize = 32;

/// A running program, as far as rules can tell one from another.
#[derive(Debug, PartialEq, Eq)]
pub struct Image {
    file: (u64, u64),
    /// The arguments as `/proc/PID/cmdline` has them.
    command_line: Vec<u8>,
}

impl Image {
    pub fn of(file: &Stat, argv: &[Vec<u8>]) -> Self {
        let command_line = argv.iter().flat_map(|word| word.iter().chain(&[0])).copied().collect();
        Self { file: (file.st_dev, file.st_ino), command_line }
    }

    fn running(process: &OwnedFd) -> Result<Self> {
        let file = fs::statat(process, "exe", AtFlags::empty())?;
        Ok(Self { file: (file.st_dev, file.st_ino), command_line: procfs::read_at(process, "cmdline")? })
    }
}

/// The exec that we ourselves have set a process to make.
#[derive(Debug, Clone, Copy)]
pub struct Relaunched {
    pub depth: u32,
    /// Its environment is already the program's own.
    pub settled: bool,
}

enum Expected {
    Image { new: Image, old: Option<Image>, depth: u32, former_depth: u32, client: Option<GrantCandidate> },
    SecondExec(Relaunched),
}

/// An exec that was let through and has not been looked at since.
pub struct Starting {
    thread: Pid,
    pub(crate) pid: Pid,
    handle: OwnedFd,
    expected: Expected,
}

impl Starting {
    pub(crate) fn renew_handle(&mut self, pid: Pid) -> Result<()> {
        if self.pid == pid && self.thread != pid {
            self.handle = procfs::open(pid)?;
        }
        Ok(())
    }

    /// The process has not yet become the program that is to be confirmed.
    fn is_unchanged(&self) -> bool {
        match &self.expected {
            Expected::Image { old, .. } => Image::running(&self.handle).ok() == *old,
            Expected::SecondExec(_) => true,
        }
    }

    fn has_ended(&self) -> bool {
        !procfs::is_alive(&self.handle)
    }

    /// Whether a call by `thread` shows that the exec is over. A thread that succeeds takes on
    /// its process's id.
    fn is_over_for(&self, thread: Pid) -> bool {
        thread == self.thread
            || (thread == self.pid
                && fs::statat(&self.handle, format!("task/{}", self.thread), AtFlags::empty()).is_err())
    }
}

impl ExecBroker<'_> {
    pub(crate) fn expect_image(&self, loaded: &Program, depth: u32, next_depth: u32) -> Result<()> {
        let ancestry = self.ancestry().ok_or(Errno::ACCESS)?;
        let (pid, ref stat) = ancestry.chain[0];
        let former_depth = self.session.lineage.next_depth(ancestry);
        let (new, client) = (Image::of(&loaded.node.stat, &loaded.argv), self.client(loaded));
        self.expect(|handle| Expected::Image {
            new,
            old: Image::running(handle).ok(),
            depth,
            former_depth,
            client,
        })?;
        self.session.lineage.set_next_depth(pid, stat.started, next_depth);
        Ok(())
    }

    fn expect(&self, expected: impl FnOnce(&OwnedFd) -> Expected) -> Result<()> {
        self.session.sockets.last_sender.lock().take();
        let pid = self.process()?;
        let handle = procfs::open(pid)?;
        let entry = Starting { thread: self.call.thread(), pid, expected: expected(&handle), handle };
        self.verify()?;
        let mut starting = self.session.starting.lock();
        starting.push(entry);
        if starting.len().is_multiple_of(SWEEP_EVERY) {
            starting.retain(|entry| !entry.has_ended());
        }
        Ok(())
    }

    pub(crate) fn expect_second_exec(&self, relaunched: Relaunched) -> Result<()> {
        self.expect(|_| Expected::SecondExec(relaunched))
    }

    pub(crate) fn relaunch(
        &self,
        act: Act<'_>,
        replacement: &Replacement,
        relaunched: Relaunched,
    ) -> Result<Reply> {
        // Noted first, since another worker may take the second exec before we are back.
        self.expect_second_exec(relaunched)?;
        let outcome = self.call.relaunch(replacement);
        if outcome != Ok(true) {
            self.session.starting.lock().retain(|entry| entry.thread != self.call.thread());
        }
        let reason =
            |cause| format!("Its rule needs the program changed as it starts, and ptrace failed: {cause}.");
        outcome.map(|_| Reply::Answered).map_err(|cause| self.refuse(act, "cannot-inspect", &reason(cause)))
    }

    /// Whether `file` is what an exec of the caller's, judged and not yet confirmed, is to load.
    pub(crate) fn is_loading(&self, file: &OwnedFd) -> bool {
        let Ok(Stat { st_dev, st_ino, .. }) = fs::fstat(file) else { return false };
        self.session.starting.lock().iter().any(|entry| {
            entry.pid == self.call.thread()
                && matches!(&entry.expected, Expected::Image { new, .. } if new.file == (st_dev, st_ino))
                && entry.is_unchanged()
        })
    }

    /// As [`Self::confirm_image`], for a process that may be in the middle of its exec, which opens files too.
    pub(crate) fn confirm_new_image(&self) -> Result<()> {
        let is_new = |entry: &Starting| entry.pid == self.call.thread() && !entry.is_unchanged();
        let has_new = self.session.starting.lock().iter().any(is_new);
        if has_new { self.confirm_image().map(drop) } else { Ok(()) }
    }

    /// Ends the caller if an exec of its started something that the policy refuses.
    pub(crate) fn confirm_image(&self) -> Result<Option<Relaunched>> {
        let thread = self.call.thread();
        let over: Vec<Starting> =
            self.session.starting.lock().extract_if(.., |entry| entry.is_over_for(thread)).collect();
        let mut relaunched = None;
        for entry in over {
            let running = Image::running(&entry.handle);
            match entry.expected {
                // Some earlier process had the caller's id.
                _ if running.is_err() && entry.has_ended() => {}
                Expected::SecondExec(second) => relaunched = Some(second),
                Expected::Image { new, old, client, .. } if running.as_ref() == Ok(&new) => {
                    // If the two are alike, the exec may have failed.
                    if let Some(client) = client.filter(|_| old.is_some_and(|old| old != new)) {
                        self.admit_client(client, entry.pid, &entry.handle);
                    }
                }
                Expected::Image { old, former_depth, .. } if running.as_ref().ok() == old.as_ref() => {
                    self.session.lineage.set_next_depth(
                        entry.pid,
                        procfs::Stat::of(entry.pid)?.started,
                        former_depth,
                    );
                }
                Expected::Image { depth, .. } => {
                    self.judge_running(running, depth)
                        .inspect_err(|_| self.processes.punish(BlockAction::Kill))?;
                }
            }
        }
        Ok(relaunched)
    }

    /// Judges a program that is not the one we expected. That can be honest: a file was upgraded
    /// in between, `binfmt_misc` stepped in, or a static program has edited its arguments.
    fn judge_running(&self, running: Result<Image>, depth: u32) -> Result<()> {
        let line = self.inspected(running)?.command_line;
        let argv: Vec<Vec<u8>> =
            line.strip_suffix(&[0]).unwrap_or(&line).split(|&byte| byte == 0).map(<[u8]>::to_vec).collect();
        let mut place = self.files.resolve(libc::AT_FDCWD, b"/proc/self/exe", Last::Follow)?;
        let node = place.node.take().ok_or(Errno::NOENT)?;
        let program = Program { typed: place.path.clone(), place, node, argv };
        // It is too late to redirect it, so that refuses too.
        match self.judge_program(&program, &[], depth, true).rule().filter(|rule| !rule.permits()) {
            Some(rule) => {
                self.record(
                    Act::new(Subject::Command, "exec", &program.typed),
                    rule,
                    Some((&program.argv, depth)),
                );
                Err(Errno::ACCESS)
            }
            None => self.files.judge(&program.place, agentsh_policy::files::Ops::OPEN),
        }
    }
}
