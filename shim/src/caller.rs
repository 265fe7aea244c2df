//! What a child of this process would inherit.

use alloc::vec::Vec;

use crate::sys::{
    Fd, PollFd, {self},
};
use crate::wire::Encoder;

/// Descriptors from here up are not passed on.
const MAX_DESCRIPTOR: u64 = 1024;
const RESOURCES: usize = 16;
const RLIMIT_NOFILE: usize = 7;

/// Left to act as usual: the faults, and the stops for using a terminal from the background.
const UNBLOCKED: u64 = sys::bit(4)
    | sys::bit(5)
    | sys::bit(7)
    | sys::bit(8)
    | sys::bit(11)
    | sys::bit(sys::SIGTTIN)
    | sys::bit(sys::SIGTTOU);
/// Blocked, but about this process and not the command: SIGPIPE, SIGCHLD, SIGURG, SIGXFSZ.
const OUR_OWN: u64 = sys::bit(13) | sys::bit(17) | sys::bit(23) | sys::bit(25);
/// The C library keeps these two for its threads.
const RESERVED: u64 = sys::bit(32) | sys::bit(33);

pub(crate) const BLOCKED: u64 = !(UNBLOCKED | RESERVED);
pub(crate) const FORWARDED: u64 = BLOCKED & !OUR_OWN;

pub struct Inherited {
    /// The open descriptors.
    pub open: Vec<Fd>,
    /// A `Caller` message with all but the environment, the folder and the descriptors.
    state: Encoder,
}

impl Inherited {
    /// Call it before opening a file, changing a limit or starting a thread. From then on signals
    /// are held for the command.
    pub fn capture() -> Self {
        let mut state = Encoder::default();
        let ignored = (1..=64).filter(|&signal| sys::is_ignored(signal)).map(sys::bit).sum();
        state.number(3, sys::umask().into()).number(5, ignored).number(6, sys::set_mask(BLOCKED));
        state.number(7, (sys::process_group() == sys::process_id()).into());
        state.number(9, sys::niceness()).bytes(10, sys::cpus(&mut [0; 128]));
        let mut descriptors = MAX_DESCRIPTOR;
        for resource in 0..RESOURCES {
            let Ok([soft, hard]) = sys::limit(resource) else { continue };
            state.bytes(4, &Encoder::default().number(1, resource as u64).number(2, soft).number(3, hard).0);
            if resource == RLIMIT_NOFILE {
                descriptors = descriptors.min(soft);
            }
        }
        // One call tells which are open.
        let mut all: Vec<PollFd> = (0..descriptors).map(|fd| PollFd::new(fd as Fd, 0)).collect();
        let polled = sys::poll(&mut all, 0).is_ok();
        let open = all.iter().filter(|it| if polled { it.happened & sys::POLLNVAL == 0 } else { it.fd < 3 });
        Self { open: open.map(|it| it.fd).collect(), state }
    }

    /// A `Caller` message without descriptors. An empty `directory` means the session's.
    pub fn describe<'a>(&self, environment: impl Iterator<Item = &'a [u8]>, directory: &[u8]) -> Vec<u8> {
        let mut message = Encoder(self.state.0.clone());
        for entry in environment {
            message.bytes(1, entry);
        }
        message.bytes(2, directory);
        message.0
    }
}
