//! Lends the caller's terminal to a question, and gives the command its screen back afterwards.
//!
//! Only `agentsh run` asks at a terminal, and it has one command, so this state is the process's.

use std::os::fd::OwnedFd;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use rustix::termios::{LocalModes, Winsize, tcgetattr, tcgetwinsize, tcsetwinsize};

/// Long enough for a program to have seen the narrower size.
const RESIZE_WAIT: Duration = Duration::from_millis(200);
const MAX_MODE_BYTES: usize = 32;

static SCREEN: Mutex<Screen> =
    Mutex::new(Screen { is_alternate: false, hides_cursor: false, sequence: Vec::new(), pty: Weak::new() });

/// What the command has made of the terminal.
pub struct Screen {
    pub is_alternate: bool,
    pub hides_cursor: bool,
    /// The unfinished start of `ESC [ ? MODES h`, or of the same with `l`.
    sequence: Vec<u8>,
    pty: Weak<OwnedFd>,
}

/// Until the result is dropped, no command's output is written to its caller's descriptors.
pub fn hold_screen() -> MutexGuard<'static, Screen> {
    SCREEN.lock()
}

impl Screen {
    pub(super) fn attach(&mut self, master: &Arc<OwnedFd>) {
        self.pty = Arc::downgrade(master);
    }

    /// Takes note of output that goes to the terminal.
    pub(super) fn follow(&mut self, mut output: &[u8]) {
        loop {
            if self.sequence.is_empty() {
                output = &output[memchr::memchr(0x1b, output).unwrap_or(output.len())..];
            }
            let Some((&byte, rest)) = output.split_first() else { return };
            output = rest;
            match (self.sequence.len(), byte) {
                (_, 0x1b) => self.sequence = vec![byte],
                (1, b'[') | (2, b'?') | (3..MAX_MODE_BYTES, b'0'..=b'9' | b';') => self.sequence.push(byte),
                (3.., b'h' | b'l') => {
                    for mode in std::mem::take(&mut self.sequence)[3..].split(|&byte| byte == b';') {
                        match mode {
                            b"47" | b"1047" | b"1049" => self.is_alternate = byte == b'h',
                            b"25" => self.hides_cursor = byte == b'l',
                            _ => {}
                        }
                    }
                }
                _ => self.sequence.clear(),
            }
        }
    }

    /// Whether the command draws its own screen, as a program does that reads keys one by one.
    pub fn is_drawn_on(&self) -> bool {
        let settings = self.pty.upgrade().and_then(|pty| tcgetattr(pty).ok());
        self.is_alternate || settings.is_some_and(|it| !it.local_modes.contains(LocalModes::ICANON))
    }

    /// Has the command draw its whole screen again. Many programs do that only when the size changes.
    pub fn redraw(&self) {
        let Some(pty) = self.pty.upgrade() else { return };
        let Ok(size) = tcgetwinsize(&pty) else { return };
        let narrower = Winsize { ws_col: size.ws_col.saturating_sub(1), ..size };
        let _ = tcsetwinsize(&pty, narrower);
        let pty = Weak::clone(&self.pty);
        let widen = move || {
            std::thread::sleep(RESIZE_WAIT);
            // The user may have resized the window meanwhile.
            let is_as_left = |pty: &Arc<OwnedFd>| tcgetwinsize(pty).is_ok_and(|now| now == narrower);
            let _ = pty.upgrade().filter(is_as_left).map(|pty| tcsetwinsize(pty, size));
        };
        let _ = std::thread::Builder::new().name("redraw".to_owned()).spawn(widen);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn modes_are_followed_wherever_the_output_is_split() {
        let output = b"a\x1b[1m\x1b[?1049;25h\x1b\x1b[?25l?1049l";
        for split in 0..output.len() {
            let mut screen =
                Screen { is_alternate: false, hides_cursor: false, sequence: Vec::new(), pty: Weak::new() };
            [&output[..split], &output[split..]].into_iter().for_each(|part| screen.follow(part));
            assert!(screen.is_alternate && screen.hides_cursor, "at {split}");
            screen.follow(b"\x1b[?1049l");
            assert!(!screen.is_alternate);
        }
    }
}
