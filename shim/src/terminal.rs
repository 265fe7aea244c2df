//! The caller's terminal, while a command has a pty that stands in for it.
//!
//! We take the keyboard at once only when the command plainly has the terminal to itself. In a
//! pipeline or in the background we wait until the command stops for want of it, so that `less`
//! at the other end of a pipe keeps its keys.

use alloc::vec::Vec;

use crate::sys::{
    Fd, KernelStat, Termios, {self},
};

/// The device number of `/dev/tty`.
const CURRENT_TERMINAL: u64 = 5 << 8;

pub struct Terminal {
    pub input: Fd,
    pub output: Fd,
    /// The caller's descriptors that are this terminal.
    pub numbers: Vec<Fd>,
    /// The command should have the keyboard whenever we do.
    pub wanted: bool,
    /// The settings to put back. While there are some, we have the keyboard.
    saved: Option<Termios>,
    /// A Ctrl-C has gone to the command, which the caller's own job would have got too.
    pub interrupted: bool,
}

impl Terminal {
    pub fn find(open: &[Fd]) -> Option<Self> {
        let standard =
            [1, 2, 0].into_iter().find(|&fd| open.contains(&fd) && sys::terminal_settings(fd).is_ok());
        // With all three redirected, a password prompt still needs /dev/tty.
        let output = standard.or_else(|| sys::open(b"/dev/tty", sys::O_RDWR).ok())?;
        let device = KernelStat::of(output).ok()?.device();
        let is_it = |fd: &Fd| {
            KernelStat::of(*fd).is_ok_and(|stat| [device, CURRENT_TERMINAL].contains(&stat.device()))
        };
        let numbers: Vec<Fd> = open.iter().copied().filter(is_it).collect();
        let input = if numbers.contains(&0) { 0 } else { output };
        Some(Self {
            input,
            output,
            wanted: numbers.starts_with(&[0, 1]),
            numbers,
            saved: None,
            interrupted: false,
        })
    }

    /// A terminal that does not control us has no background.
    pub fn in_foreground(&self) -> bool {
        sys::foreground_group(self.input).map_or(true, |group| group == sys::process_group())
    }

    pub fn is_taken(&self) -> bool {
        self.saved.is_some()
    }

    /// Takes the keyboard if the command should have it now, and says whether it should.
    pub fn take(&mut self) -> bool {
        let entitled = self.wanted && self.in_foreground();
        if let (true, Ok(settings)) = (entitled, sys::terminal_settings(self.input)) {
            let saved = *self.saved.get_or_insert(settings);
            let _ = sys::set_terminal_settings(self.input, &raw(saved));
        } else {
            self.saved = None;
        }
        entitled
    }

    pub fn release(&mut self) {
        // If it was raw already, whoever made it so may have put it back since.
        if let Some(saved) = self.saved.take().filter(|&saved| saved != raw(saved) && self.in_foreground()) {
            let _ = sys::set_terminal_settings(self.input, &saved);
        }
    }

    /// Copies the keys that are waiting to `pipe`.
    pub fn relay(&mut self, pipe: Fd) {
        const VINTR: usize = 0;
        let mut keys = [0; 1024];
        match sys::read(self.input, &mut keys) {
            Ok(count @ 1..) => {
                self.interrupted =
                    self.saved.is_some_and(|saved| keys[..count].contains(&saved.characters[VINTR]));
                let _ = sys::write_all(pipe, &keys[..count]);
            }
            Err(sys::EAGAIN) => {}
            // The terminal has hung up.
            _ => (self.saved, self.wanted) = (None, false),
        }
    }
}

/// Every byte passes untouched, for the pty to interpret.
fn raw(mut settings: Termios) -> Termios {
    // IGNBRK, BRKINT, PARMRK, ISTRIP, INLCR, IGNCR, ICRNL, IXON.
    settings.input &= !0o2753;
    // OPOST.
    settings.output &= !1;
    // ISIG, ICANON, ECHO, ECHONL, IEXTEN.
    settings.local &= !0o100_113;
    // VTIME and VMIN.
    (settings.characters[5], settings.characters[6]) = (0, 1);
    settings
}
