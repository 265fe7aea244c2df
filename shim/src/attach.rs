//! Runs one command in a session, standing in for it until it ends.

use alloc::vec::Vec;

use crate::caller::{BLOCKED, FORWARDED, Inherited};
use crate::grpc::{Call, Closed};
use crate::sys::{
    Fd, POLLIN, PollFd, SIGCONT, SIGINT, SIGQUIT, SIGTSTP, SIGTTIN, SIGTTOU, SIGWINCH, {self},
};
use crate::terminal::Terminal;
use crate::wire::{Encoder, field, fields};

/// How the command ended.
#[derive(Debug, Clone, Copy)]
pub struct Ending {
    pub code: i32,
    /// The signal that ended it, or 0.
    pub signal: u32,
    /// The `Outcome` of `sessions.proto`.
    pub outcome: u64,
    /// Ctrl-C ended it, on a terminal that was ours at the time.
    pub interrupted: bool,
}

#[derive(Debug)]
pub enum Lost {
    /// The daemon went away before the command ended.
    Closed,
    /// It never answered, and was not sent the command.
    Silent,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ServerKind {
    /// Another process, which may have been stopped.
    Daemon,
    /// A thread of this one.
    Embedded,
}

/// In milliseconds: how long a greeting may take before signals are looked at, how long in all, and
/// how long a signal that would end us waits for the daemon to pass it on.
const USUAL_WAIT: isize = 50;
const GREETING_WAIT: isize = 10_000;
const SIGNAL_WAIT: isize = 3000;

/// The signals by which a caller ends a command, unless it has them ignored.
fn ending_signals() -> u64 {
    let signals = [sys::SIGHUP, SIGINT, SIGQUIT, sys::SIGTERM].into_iter();
    signals.filter(|&signal| !sys::is_ignored(signal)).map(sys::bit).sum()
}

impl From<Closed> for Lost {
    fn from(_: Closed) -> Self {
        Self::Closed
    }
}

impl Ending {
    fn by(signal: u32) -> Self {
        Self { code: 128 + signal as i32, signal, outcome: 0, interrupted: false }
    }

    /// Ends this process the same way, so that its parent sees what it would have seen.
    pub fn imitate(self) -> ! {
        if (1..=64).contains(&self.signal) {
            sys::forbid_core_dump();
            sys::set_ignored(self.signal, false);
            sys::kill(if self.interrupted { 0 } else { sys::process_id() }, self.signal);
            sys::set_mask(!sys::bit(self.signal));
        }
        sys::exit(self.code)
    }
}

/// Something else in this process that wants the terminal for a while, whenever `wake_fd` is readable.
pub struct TerminalHook<'a> {
    pub wake_fd: Fd,
    pub play: &'a mut dyn FnMut(),
}

struct Attached {
    call: Call,
    terminal: Option<Terminal>,
    server: ServerKind,
    quiet: bool,
}

/// Sends `start`, a `Start` message, with the caller's descriptors. `quiet` drops notes on refusals.
pub fn attach(
    socket: Fd,
    start: &[u8],
    caller: &Inherited,
    server: ServerKind,
    quiet: bool,
    hook: Option<TerminalHook<'_>>,
) -> Result<Ending, Lost> {
    let mut attached = Attached {
        call: Call::new(socket, "/agentsh.v1.Sessions/Exec"),
        terminal: Terminal::find(&caller.open),
        server,
        quiet,
    };
    if server == ServerKind::Daemon
        && let Some(signal) = attached.await_greeting()?
    {
        return Ok(Ending::by(signal));
    }
    let ending = attached.begin(start, caller).and_then(|keys| attached.follow(keys, hook));
    attached.terminal.iter_mut().for_each(Terminal::release);
    ending
}

impl Attached {
    /// A command that lay in a stopped daemon's queue would keep the caller's pipes open, and would
    /// run long after we had given up. Returns the signal that ended the wait, if one did.
    fn await_greeting(&mut self) -> Result<Option<u32>, Lost> {
        self.call.greet()?;
        let mut watched = [self.call.socket, -1].map(|fd| PollFd::new(fd, POLLIN));
        sys::poll(&mut watched, USUAL_WAIT).map_err(|_| Lost::Closed)?;
        if watched[0].happened != 0 {
            return Ok(None);
        }
        watched[1].fd = sys::signal_fd(ending_signals()).map_err(|_| Lost::Closed)?;
        sys::poll(&mut watched, GREETING_WAIT).map_err(|_| Lost::Closed)?;
        let mut info = [0; 128];
        let outcome = match watched.map(|it| it.happened != 0) {
            [true, _] => Ok(None),
            [_, true] if sys::read(watched[1].fd, &mut info).is_ok() => Ok(Some(info[0].into())),
            _ => Err(Lost::Silent),
        };
        sys::close(watched[1].fd);
        outcome
    }

    /// Returns the pipe that takes the user's keys.
    fn begin(&mut self, start: &[u8], caller: &Inherited) -> Result<Fd, Lost> {
        let on_terminal =
            |fd: &Fd| self.terminal.as_ref().is_some_and(|terminal| terminal.numbers.contains(fd));
        let mut files: Vec<Fd> = caller.open.iter().copied().filter(|fd| !on_terminal(fd)).collect();
        let numbered = |numbers: &[Fd]| {
            let mut message = Encoder::default();
            for &number in numbers {
                message.number(1, number as u64);
            }
            message
        };
        let mut descriptors = numbered(&files);
        let (passed, mut keys) = (files.len(), [-1; 2]);
        if let Some(terminal) = &self.terminal {
            keys = sys::pipe().map_err(|_| Lost::Closed)?;
            files.extend([terminal.output, keys[0]]);
            descriptors.bytes(
                2,
                &numbered(&terminal.numbers)
                    .number(2, (terminal.wanted && terminal.in_foreground()).into())
                    .0,
            );
        }
        // A second `caller` field is merged into the first.
        let mut start = Encoder(start.to_vec());
        start.bytes(4, &Encoder::default().bytes(8, &descriptors.0).0);
        self.call.send(&Encoder::default().bytes(1, &start.0).0, &files)?;
        // When the command closes a pipe, the other end must see that. Notes still need stderr.
        sys::let_go(files[..passed].iter().copied().filter(|&fd| fd != 2));
        if self.terminal.is_some() {
            sys::close(keys[0]);
        }
        Ok(keys[1])
    }

    fn follow(&mut self, keys: Fd, mut hook: Option<TerminalHook<'_>>) -> Result<Ending, Lost> {
        let signals = sys::signal_fd(FORWARDED).map_err(|_| Lost::Closed)?;
        // A signal that should end the command, since which the daemon has said nothing.
        let mut unanswered = None;
        loop {
            let keyboard = self
                .terminal
                .as_ref()
                .filter(|terminal| terminal.is_taken())
                .map_or(-1, |terminal| terminal.input);
            let wake_fd = hook.as_ref().map_or(-1, |hook| hook.wake_fd);
            let mut watched =
                [self.call.socket, signals, wake_fd, keyboard].map(|fd| PollFd::new(fd, POLLIN));
            sys::poll(&mut watched, unanswered.map_or(-1, |_| SIGNAL_WAIT)).map_err(|_| Lost::Closed)?;
            if let Some(signal) = unanswered.filter(|_| watched.iter().all(|it| it.happened == 0)) {
                self.note(b"agentsh: the daemon does not answer; it will end the command once it does");
                return Ok(Ending::by(signal));
            } else if watched[0].happened != 0 {
                unanswered = None;
                self.call.receive()?;
                while let Some(message) = self.call.message().inspect_err(|closed| self.explain(closed))? {
                    if let Some(ending) = self.react(&message) {
                        return Ok(ending);
                    }
                }
            } else if watched[1].happened != 0 {
                let is_ending = |&signal: &u32| ending_signals() & sys::bit(signal) != 0;
                if let Some(signal) = self.forward(signals).filter(is_ending)
                    && self.server == ServerKind::Daemon
                {
                    unanswered = self.call.ping().ok().map(|()| signal);
                }
            } else if let Some(hook) = hook.as_mut().filter(|_| watched[2].happened != 0) {
                (hook.play)();
            } else if let Some(terminal) = &mut self.terminal {
                terminal.relay(keys);
            }
        }
    }

    /// Acts on one `ExecOutput`.
    fn react(&mut self, message: &[u8]) -> Option<Ending> {
        let output = fields(message).next()?;
        match output.tag {
            // Only now has the daemon copied the terminal's settings to the pty.
            1 => drop(self.terminal.as_mut().map(Terminal::take)),
            3 => self.stopped(field(output.bytes, 1).number as u32),
            4 => {
                self.terminal.iter_mut().for_each(Terminal::release);
                self.note(field(output.bytes, 3).bytes);
                let _ = sys::write_all(2, field(output.bytes, 4).bytes);
                let [code, signal, outcome] = [1, 2, 5].map(|tag| field(output.bytes, tag).number);
                let interrupted = signal == SIGINT.into()
                    && self.terminal.as_ref().is_some_and(|terminal| terminal.interrupted);
                return Some(Ending { code: code as i32, signal: signal as u32, outcome, interrupted });
            }
            5 => self.note(output.bytes),
            _ => {}
        }
        None
    }

    fn explain(&self, closed: &Closed) {
        if let Closed(Some(cause)) = closed {
            self.note(&[b"agentsh: ", cause.as_bytes()].concat());
        }
    }

    fn note(&self, text: &[u8]) {
        let is_raw = self
            .terminal
            .as_ref()
            .is_some_and(|terminal| terminal.is_taken() && terminal.numbers.contains(&2));
        for line in text.split(|&byte| byte == b'\n').filter(|line| !line.is_empty() && !self.quiet) {
            let _ = sys::write_all(2, &[line, if is_raw { b"\r\n" } else { b"\n" }].concat());
        }
    }

    /// Returns the signal that it has passed on.
    fn forward(&mut self, signals: Fd) -> Option<u32> {
        const FROM_KERNEL: [u8; 4] = 0x80_i32.to_ne_bytes();
        let mut info = [0; 128];
        sys::read(signals, &mut info).ok()?;
        let signal = u32::from(info[0]);
        if signal == SIGCONT {
            let foreground = self.terminal.as_mut().is_some_and(Terminal::take);
            self.resume(foreground);
            return None;
        }
        // What a terminal sends goes to a whole job. We cannot tell whether anything else did.
        let group = info[8..12] == FROM_KERNEL || [SIGINT, SIGQUIT, SIGTSTP].contains(&signal);
        self.tell(2, Encoder::default().number(1, signal.into()).number(2, group.into()));
        Some(signal)
    }

    /// The command has stopped, so we stop too, unless all it wants is a keyboard that we can give.
    fn stopped(&mut self, signal: u32) {
        let wants_keyboard = signal == SIGTTIN || signal == SIGTTOU;
        let Some(terminal) = &mut self.terminal else {
            // Whoever stopped it with SIGSTOP will continue it, and would not know to continue us.
            if signal == SIGTSTP && !suspend(sys::process_id(), signal) {
                self.resume(false);
            }
            return;
        };
        terminal.wanted |= wants_keyboard;
        if !(wants_keyboard && terminal.in_foreground()) {
            // A Ctrl-Z that we passed on would have stopped the caller's whole job.
            let target = if terminal.is_taken() { 0 } else { sys::process_id() };
            terminal.release();
            if suspend(target, if wants_keyboard { signal } else { SIGTSTP }) {
                return;
            }
        }
        let foreground = terminal.take() || wants_keyboard;
        self.resume(foreground);
    }

    fn resume(&mut self, foreground: bool) {
        if self.terminal.is_some() {
            self.tell(2, Encoder::default().number(1, SIGWINCH.into()));
        }
        self.tell(3, Encoder::default().number(1, foreground.into()));
    }

    /// Sends an `ExecInput`. If the connection is gone, the next read says so.
    fn tell(&mut self, tag: u64, input: &Encoder) {
        let _ = self.call.send(&Encoder::default().bytes(tag, &input.0).0, &[]);
    }
}

/// Stops until continued. False if the kernel declined, as it does when no shell could continue us.
fn suspend(target: i32, signal: u32) -> bool {
    sys::kill(target, signal);
    sys::set_mask(BLOCKED & !sys::bit(signal));
    sys::set_mask(BLOCKED);
    sys::pending_signals() & sys::bit(SIGCONT) != 0
}
