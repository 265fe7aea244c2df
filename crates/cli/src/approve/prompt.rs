//! Asks the person at the terminal of `agentsh run`.
//!
//! The session has only a pty of its own. While a question is up, none of its output is shown and
//! no key reaches it. It can still have made the terminal type something, by a query sent earlier.
//! Such a reply begins with an escape, so input counts only once the keyboard has been quiet.

use std::fs::File;
use std::io::Write;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::Arc;
use std::time::Duration;

use agentsh_session::approvals::{ApprovalQueue, ApprovalReply, Pending};
use agentsh_session::command::{Screen, hold_screen};
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use rustix::io::Errno;
use rustix::termios::{self, OptionalActions, Termios};

/// Also keeps keys that were meant for the agent from being taken for an answer.
const QUIET: Duration = Duration::from_millis(400);
/// How often a job in the background looks whether it has the terminal yet.
const BACKGROUND_INTERVAL: Duration = Duration::from_millis(200);
/// Ends any unfinished escape sequence.
const CANCEL: &str = "\x18\x1b\\";
/// Puts colours, character set and line wrapping back.
const RESET: &str = "\x1b[0m\x1b(B\x0f\x1b[?7h";
const ESCAPE: u8 = 0x1b;
const MAX_ANSWER_BYTES: usize = 16;
const CHOICES: &str = "Allow it? y: once, a: always in this session, n: no, v: never in this session. [n] ";

pub struct Prompt {
    approval_queue: Arc<ApprovalQueue>,
    wake_fd: OwnedFd,
    terminal: File,
}

/// Puts the terminal's settings back.
struct Raw<'a>(&'a File, Termios);

impl Drop for Raw<'_> {
    fn drop(&mut self) {
        let _ = termios::tcsetattr(self.0, OptionalActions::Flush, &self.1);
    }
}

/// An empty screen in the place of the one that the command has drawn, which comes back on drop.
struct CleanScreen<'a>(&'a Prompt, &'a Screen);

impl<'a> CleanScreen<'a> {
    fn enter(prompt: &'a Prompt, screen: &'a Screen) -> std::io::Result<Self> {
        // The terminal keeps the main screen for us. The alternate one has to be drawn again.
        let keep = if screen.is_alternate { "\x1b7" } else { "\x1b[?1049h" };
        // Ends a synchronised update, asks for plain keys, shows the cursor and clears the screen.
        prompt.show(&format!("{CANCEL}\x1b[?2026l{keep}\x1b[>0u\x1b[?25h\x1b[0m\x1b[H\x1b[2J"))?;
        Ok(Self(prompt, screen))
    }
}

impl Drop for CleanScreen<'_> {
    fn drop(&mut self) {
        let Self(prompt, screen) = self;
        let back = if screen.is_alternate { "\x1b[2J\x1b8" } else { "\x1b[?1049l" };
        let cursor = if screen.hides_cursor { "\x1b[?25l" } else { "" };
        let _ = prompt.show(&format!("\x1b[<u{back}{cursor}"));
        if screen.is_alternate {
            screen.redraw();
        }
    }
}

enum PromptInput {
    Key(u8),
    Silence,
    /// The question has timed out, or its process has gone.
    Withdrawn,
}

impl Prompt {
    /// `None` if we have no terminal.
    pub fn attend(approval_queue: Arc<ApprovalQueue>) -> Option<Self> {
        let terminal = File::options().read(true).write(true).open("/dev/tty").ok()?;
        let wake_fd = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).ok()?;
        approval_queue.attend(wake_fd.try_clone().ok()?);
        Some(Self { approval_queue, wake_fd, terminal })
    }

    /// Readable when [`Self::answer_all`] should be called.
    pub fn wake_fd(&self) -> RawFd {
        self.wake_fd.as_raw_fd()
    }

    pub fn answer_all(&self) {
        let _ = rustix::io::read(&self.wake_fd, &mut [0; 8]);
        while let Some(question) = self.approval_queue.pending().into_iter().next() {
            if termios::tcgetpgrp(&self.terminal).is_ok_and(|group| group != rustix::process::getpgrp()) {
                std::thread::sleep(BACKGROUND_INTERVAL);
                let _ = rustix::io::write(&self.wake_fd, &1_u64.to_ne_bytes());
                return;
            }
            let failed = |cause| {
                Some(ApprovalReply {
                    reason: format!("the terminal failed: {cause}"),
                    ..ApprovalReply::default()
                })
            };
            if let Some(resolution) = self.ask(&question).unwrap_or_else(failed) {
                self.approval_queue
                    .resolve(&question, &ApprovalReply { by: "terminal".to_owned(), ..resolution });
            }
        }
    }

    fn show(&self, text: &str) -> std::io::Result<()> {
        (&self.terminal).write_all(text.replace('\n', "\r\n").as_bytes())
    }

    fn ask(&self, question: &Pending) -> std::io::Result<Option<ApprovalReply>> {
        let screen = hold_screen();
        let raw = Raw(&self.terminal, termios::tcgetattr(&self.terminal)?);
        let mut settings = raw.1.clone();
        settings.make_raw();
        termios::tcsetattr(&self.terminal, OptionalActions::Flush, &settings)?;
        if !self.await_quiet(question)? {
            return Ok(None);
        }
        let _clean = screen.is_drawn_on().then(|| CleanScreen::enter(self, &screen)).transpose()?;
        let Pending { operation, target, rule, source, message, program, .. } = question;
        let by = if question.kind == "command" || program.is_empty() {
            String::new()
        } else {
            format!(", for {program}")
        };
        self.show(&format!("{CANCEL}{RESET}\nagentsh: approval needed{by}:\n  {operation} {target}\n"))?;
        self.show(&format!("  {}\n", format!("(rule={rule}) [{source}] {message}").trim_end()))?;
        loop {
            self.show(CHOICES)?;
            let Some(line) = self.read_line(question)? else {
                return self.show("\nagentsh: it is no longer waiting\n").map(|()| None);
            };
            self.show("\n")?;
            let (allow, for_session) = match line.trim().to_lowercase().as_str() {
                "y" | "yes" => (true, false),
                "a" | "always" => (true, true),
                "" | "n" | "no" => (false, false),
                "v" | "never" => (false, true),
                _ => continue,
            };
            return Ok(Some(ApprovalReply { allow, for_session, ..ApprovalReply::default() }));
        }
    }

    /// `None` if the question is withdrawn first.
    fn read_line(&self, question: &Pending) -> std::io::Result<Option<String>> {
        let mut line = String::new();
        loop {
            match self.listen(question, None)? {
                PromptInput::Withdrawn => return Ok(None),
                PromptInput::Key(b'\r' | b'\n') => return Ok(Some(line)),
                // Ctrl-C and Ctrl-D.
                PromptInput::Key(3 | 4) => return Ok(Some(String::new())),
                PromptInput::Key(ESCAPE) if !self.await_quiet(question)? => return Ok(None),
                PromptInput::Key(8 | 127) if line.pop().is_some() => self.show("\x08 \x08")?,
                PromptInput::Key(key) if key.is_ascii_alphabetic() && line.len() < MAX_ANSWER_BYTES => {
                    line.push(key.into());
                    self.show(&line[line.len() - 1..])?;
                }
                PromptInput::Key(_) | PromptInput::Silence => {}
            }
        }
    }

    /// Discards input until there is none. False if the question is withdrawn first.
    fn await_quiet(&self, question: &Pending) -> std::io::Result<bool> {
        loop {
            match self.listen(question, Some(QUIET))? {
                PromptInput::Key(_) => {}
                heard => return Ok(matches!(heard, PromptInput::Silence)),
            }
        }
    }

    fn listen(&self, question: &Pending, patience: Option<Duration>) -> std::io::Result<PromptInput> {
        let patience = patience.and_then(|span| Timespec::try_from(span).ok());
        loop {
            let _ = rustix::io::read(&self.wake_fd, &mut [0; 8]);
            if !self.approval_queue.pending().iter().any(|it| it.id == question.id) {
                return Ok(PromptInput::Withdrawn);
            }
            let mut watched =
                [PollFd::new(&self.terminal, PollFlags::IN), PollFd::new(&self.wake_fd, PollFlags::IN)];
            match poll(&mut watched, patience.as_ref()) {
                Ok(0) => return Ok(PromptInput::Silence),
                Ok(_) if !watched[0].revents().is_empty() => {
                    let mut key = [0];
                    let count = rustix::io::read(&self.terminal, &mut key)?;
                    return if count == 0 { Err(Errno::IO.into()) } else { Ok(PromptInput::Key(key[0])) };
                }
                Ok(_) | Err(Errno::INTR) => {}
                Err(errno) => return Err(errno.into()),
            }
        }
    }
}
