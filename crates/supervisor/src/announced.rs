//! The command check of a session whose calls are not intercepted.
//!
//! A command's first process announces its exec over a socket, and the exec broker answers as if it
//! had been trapped. That process is still our own code. What it starts later is not seen.

use std::cell::Cell;
use std::io;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use agentsh_broker as broker;
use agentsh_broker::{Call, Replacement, Supervised};
use agentsh_sys::Pid;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, Result};

use crate::launch::channel;

/// What to announce instead, if anything, or the number of an error.
type Substitute = std::result::Result<Option<Replacement>, i32>;

/// Where the broker is told that the exec's arguments lie.
const BASE: u64 = 0x1000;

/// In the command's process: returns what it may start in place of `exec`, if not that.
pub fn announce(daemon: &UnixStream, exec: &Replacement) -> Result<Option<Replacement>> {
    let asked = channel::send(daemon, &(std::process::id(), exec), &[]);
    let (answer, _) =
        asked.and_then(|()| channel::receive::<Substitute>(daemon)).map_err(|_| Errno::ACCESS)?;
    answer.map_err(Errno::from_raw_os_error)
}

/// Returns the socket for one command, and answers it on a thread until it closes.
pub fn listen(session: Arc<Supervised>) -> io::Result<UnixStream> {
    let (socket, theirs) = UnixStream::pair()?;
    std::thread::Builder::new().name("broker".to_owned()).spawn(move || -> io::Result<()> {
        session.owner.supervise_as()?;
        loop {
            let ((pid, exec), _) = channel::receive::<(u32, Replacement)>(&socket)?;
            let (memory, arguments) = exec.lay_out(BASE);
            let call = Announced {
                socket: &socket,
                pid: pid.cast_signed(),
                memory,
                arguments,
                other: Cell::new(None),
            };
            let answer: Substitute =
                broker::decide(&session, &call).map(|_| call.other.take()).map_err(Errno::raw_os_error);
            channel::send(&socket, &answer, &[])?;
        }
    })?;
    Ok(theirs)
}

struct Announced<'a> {
    socket: &'a UnixStream,
    pid: Pid,
    memory: Vec<u8>,
    arguments: [u64; 3],
    other: Cell<Option<Replacement>>,
}

impl Call for Announced<'_> {
    fn thread(&self) -> Pid {
        self.pid
    }

    fn number(&self) -> Option<i64> {
        Some(libc::SYS_execve)
    }

    fn arguments(&self) -> [u64; 6] {
        let [program, argv, environment] = self.arguments;
        [program, argv, environment, 0, 0, 0]
    }

    fn read(&self, address: u64, buffer: &mut [u8]) -> Result<usize> {
        let rest =
            address.checked_sub(BASE).and_then(|at| self.memory.get(at as usize..)).ok_or(Errno::FAULT)?;
        let (known, beyond) = buffer.split_at_mut(rest.len().min(buffer.len()));
        known.copy_from_slice(&rest[..known.len()]);
        beyond.fill(0);
        Ok(buffer.len())
    }

    fn is_waiting(&self) -> bool {
        poll(&mut [PollFd::new(self.socket, PollFlags::RDHUP)], Some(&Timespec::default())) == Ok(0)
    }

    fn relaunch(&self, replacement: &Replacement) -> Result<bool> {
        self.other.set(Some(replacement.clone()));
        Ok(true)
    }
}
