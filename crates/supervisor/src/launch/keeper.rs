//! Starts one command and stays until the last of its processes has ended.
//!
//! A keeper has no more rights than the command. It leads the command's terminal session, since
//! the kernel lets Ctrl-Z stop only a job whose parent is in the same one.

use std::ffi::CString;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;

use agentsh_broker::{Replacement, find_program, is_executable};
use agentsh_sys as sys;
use agentsh_sys::Pid;
use agentsh_sys::process::Strings;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::process::{self, DumpableBehavior};
use rustix::termios::tcsetpgrp;
use rustix::thread::{CpuSet, sched_setaffinity};

use super::{Exit, Instruction, KeeperEvent, Spawn, channel};
use crate::announced::announce;

/// With `announces`, the last descriptor of a command is the socket for [`announce`].
pub fn run(daemon: &UnixStream, announces: bool) -> io::Result<()> {
    rustix::thread::set_name(c"agentsh-keeper")?;
    sys::process::lead_session()?;
    // Where this fails, a tracer knows the orphans.
    let _ = process::set_child_subreaper(Some(process::getpid()));
    // Until its exec the command shares our memory, which a daemon without root must be able to read.
    process::set_dumpable_behavior(DumpableBehavior::Dumpable)?;
    let children = sys::signals::child_events()?;
    // A daemon that has stopped listening is no fault of ours.
    let report = |report: KeeperEvent| drop(channel::send(daemon, &report, &[]));
    let _ = channel::send(daemon, &std::process::id(), &[]);

    let Ok((Instruction::Spawn(spawn), mut files)) = channel::receive(daemon) else { return Ok(()) };
    let judge = announces.then(|| files.pop().ok_or(io::ErrorKind::InvalidData)).transpose()?;
    let mut terminal = spawn.terminal.and_then(|_| files.pop());
    let started = start(&spawn, files, terminal.as_ref(), judge);
    let mut command = started.as_ref().ok().copied();
    terminal = terminal.filter(|_| command.is_some());
    report(started.map_or_else(|failure| failure, |pid| KeeperEvent::Started { pid }));

    let mut listening = true;
    loop {
        let _ = rustix::io::read(&children, &mut [0; 128]);
        let childless = loop {
            match sys::process::wait(-1, libc::WNOHANG | libc::WUNTRACED | libc::__WALL) {
                Ok(Some((pid, status, _))) if Some(pid) == command && libc::WIFSTOPPED(status) => {
                    report(KeeperEvent::Stopped { signal: libc::WSTOPSIG(status) });
                }
                Ok(Some((pid, status, usage))) if Some(pid) == command => {
                    (command, terminal) = (None, None);
                    report(KeeperEvent::Exited(exit(status, &usage)));
                }
                Ok(Some(_)) => {}
                outcome => break outcome.is_err(),
            }
        };
        if childless {
            break;
        }
        let mut watched = [PollFd::new(&children, PollFlags::IN), PollFd::new(daemon, PollFlags::IN)];
        rustix::io::retry_on_intr(|| poll(&mut watched[..1 + usize::from(listening)], None))?;
        if !watched[1].revents().is_empty() {
            match (channel::receive(daemon), &terminal, command.and_then(process::Pid::from_raw)) {
                (Ok((Instruction::SetForeground { foreground }, _)), Some(terminal), Some(group)) => {
                    let _ = tcsetpgrp(terminal, if foreground { group } else { process::getpid() });
                    report(KeeperEvent::Foregrounded);
                }
                (outcome, ..) => listening = outcome.is_ok(),
            }
        }
    }
    report(KeeperEvent::Empty);
    // Our id names this command until the daemon has let go of it.
    while channel::receive::<Instruction>(daemon).is_ok() {}
    Ok(())
}

fn exit(status: i32, usage: &libc::rusage) -> Exit {
    let milliseconds = |time: libc::timeval| (time.tv_sec * 1000 + time.tv_usec / 1000).cast_unsigned();
    let signal = libc::WIFSIGNALED(status).then(|| libc::WTERMSIG(status));
    Exit {
        code: signal.map_or(libc::WEXITSTATUS(status), |signal| 128 + signal),
        signal,
        user_ms: milliseconds(usage.ru_utime),
        system_ms: milliseconds(usage.ru_stime),
        peak_kb: usage.ru_maxrss.cast_unsigned(),
    }
}

fn start(
    spawn: &Spawn,
    files: Vec<OwnedFd>,
    terminal: Option<&OwnedFd>,
    judge: Option<OwnedFd>,
) -> Result<Pid, KeeperEvent> {
    let failed = |bad_directory: bool| {
        move |errno: Errno| KeeperEvent::NotStarted { bad_directory, errno: errno.raw_os_error() }
    };
    process::chdir(spawn.directory.as_slice()).map_err(failed(true))?;
    let outcome = ExecPlan::new(spawn, files, terminal, judge).and_then(|prepared| {
        let mut failure = None;
        let pid = sys::process::vfork(&mut || {
            failure = Some(prepared.enter().unwrap_or_else(|errno| errno));
            127
        })?;
        failure.map_or(Ok(pid), Err)
    });
    // A keeper may outlive its command by long, and must not keep a mount busy.
    let _ = process::chdir("/");
    outcome.map_err(failed(false))
}

/// The process group that the command joins: 0 for one of its own, or none to stay in ours.
fn group_for(spawn: &Spawn) -> Result<Option<Pid>, Errno> {
    if spawn.own_group || spawn.terminal.is_some() {
        return Ok(Some(0));
    }
    // Ours is orphaned, and gVisor hangs up on such a group whenever a member ends while another is
    // stopped. So under a tracer a child makes another, which lasts until we reap that child.
    let make = || sys::process::vfork(&mut || process::setpgid(None, None).is_err().into());
    spawn.is_traced.then(make).transpose()
}

/// All that the child needs, made beforehand so that it only has to make system calls.
struct ExecPlan<'a> {
    spawn: &'a Spawn,
    program: CString,
    argv: Strings,
    /// For a file with no `#!` line, which goes to the shell as `execvp` would send it.
    shell_argv: Strings,
    environment: Strings,
    files: Vec<OwnedFd>,
    terminal: Option<&'a OwnedFd>,
    group: Option<Pid>,
    judge: Option<UnixStream>,
}

impl<'a> ExecPlan<'a> {
    fn new(
        spawn: &'a Spawn,
        files: Vec<OwnedFd>,
        terminal: Option<&'a OwnedFd>,
        judge: Option<OwnedFd>,
    ) -> Result<Self, Errno> {
        terminal.map(process::ioctl_tiocsctty).transpose()?;
        let program = find_program(&spawn.program, &spawn.environment, is_executable)?;
        let argv = || spawn.argv.iter().map(Vec::as_slice);
        // Moved above every number that they are to take, so that placing one overwrites no other.
        let floor = spawn.descriptors.iter().max().map_or(3, |highest| highest.saturating_add(1).max(3));
        let raise = |file: OwnedFd| rustix::io::fcntl_dupfd_cloexec(file, floor);
        Ok(Self {
            spawn,
            argv: Strings::new(argv())?,
            shell_argv: Strings::new([b"/bin/sh", program.as_slice()].into_iter().chain(argv().skip(1)))?,
            program: CString::new(program).map_err(|_| Errno::INVAL)?,
            environment: Strings::new(spawn.environment.iter().map(Vec::as_slice))?,
            files: files.into_iter().map(raise).collect::<Result<_, _>>()?,
            terminal,
            group: group_for(spawn)?,
            judge: judge.map(raise).transpose()?.map(UnixStream::from),
        })
    }

    /// Becomes the command, or returns why not.
    fn enter(&self) -> Result<Errno, Errno> {
        let spawn = self.spawn;
        self.group.map(|group| process::setpgid(None, process::Pid::from_raw(group))).transpose()?;
        if let Some(terminal) = self.terminal.filter(|_| spawn.terminal.is_some_and(|it| it.foreground)) {
            tcsetpgrp(terminal, process::getpid())?;
        }
        (0..3)
            .filter(|number| !spawn.descriptors.contains(number))
            .try_for_each(|number| sys::process::place(None, number))?;
        for (file, &number) in self.files.iter().zip(&spawn.descriptors) {
            sys::process::place(Some(file.as_fd()), number)?;
        }
        process::umask(rustix::fs::Mode::from_raw_mode(spawn.umask & 0o777));
        schedule(spawn);
        spawn.limits.iter().for_each(|&(resource, soft, hard)| sys::process::limit(resource, soft, hard));
        sys::signals::set_dispositions(spawn.ignored_signals, u64::MAX);
        sys::signals::set_mask(spawn.blocked_signals);
        if let Some(Replacement { program, argv, environment }) = self.announce()? {
            let strings = |list: &[Vec<u8>]| Strings::new(list.iter().map(Vec::as_slice));
            let program = CString::new(program).map_err(|_| Errno::INVAL)?;
            return Ok(sys::process::execute(&program, &strings(&argv)?, &strings(&environment)?));
        }
        match sys::process::execute(&self.program, &self.argv, &self.environment) {
            Errno::NOEXEC => Ok(sys::process::execute(c"/bin/sh", &self.shell_argv, &self.environment)),
            errno => Ok(errno),
        }
    }

    /// Has the exec judged, if no filter will. Returns what the rules start in its place.
    fn announce(&self) -> Result<Option<Replacement>, Errno> {
        let Some(judge) = &self.judge else { return Ok(None) };
        let Spawn { argv, environment, .. } = self.spawn;
        let asked = Replacement {
            program: self.program.to_bytes().to_vec(),
            argv: argv.clone(),
            environment: environment.clone(),
        };
        let mut replacement = None;
        while let Some(next) = announce(judge, replacement.as_ref().unwrap_or(&asked))? {
            replacement = Some(next);
        }
        Ok(replacement)
    }
}

/// The session may be nicer than its caller, or have other CPUs, and then it stays so.
fn schedule(spawn: &Spawn) {
    if let niceness @ 1..=19 = spawn.niceness {
        let _ = process::setpriority_process(None, niceness.cast_signed());
    }
    let is_named = |cpu: &usize| spawn.cpus[cpu / 8] & (1 << (cpu % 8)) != 0;
    let mut cpus = CpuSet::new();
    (0..CpuSet::MAX_CPU.min(spawn.cpus.len() * 8)).filter(is_named).for_each(|cpu| cpus.set(cpu));
    if !spawn.cpus.is_empty() {
        let _ = sched_setaffinity(None, &cpus);
    }
}
