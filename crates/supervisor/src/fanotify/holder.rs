//! The process that keeps a group open for as long as the session has a process.
//!
//! A closed group allows everything, and `pkill -9 agentsh` ends the daemon and all other helpers at once.
//! So this one goes by another name, and ends the session if the warden is gone.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use agentsh_sys as sys;
use agentsh_sys::fanotify::Group;
use agentsh_sys::files::isolate;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{PidfdFlags, getppid, pidfd_open};

use super::mounts::kill_members;
use crate::launch::channel;

const PAUSE: Timespec = Timespec { tv_sec: 0, tv_nsec: 10_000_000 };
/// After this many, it only waits.
const KILL_ROUNDS: usize = 100;

/// For the launcher, before it is confined. It must send its seccomp listener to the socket that it gets.
pub fn start(group: &Group, namespace: BorrowedFd<'_>) -> io::Result<UnixStream> {
    let warden = pidfd_open(getppid().ok_or(io::ErrorKind::NotFound)?, PidfdFlags::empty())?;
    let (ours, theirs) = UnixStream::pair()?;
    let numbers = [group.0.as_fd(), namespace, warden.as_fd(), theirs.as_fd()].map(|it| it.as_raw_fd());
    sys::process::fork(|| {
        // SAFETY: the four are distinct and open, and this process ends before any other owner runs again.
        let kept = unsafe { isolate(numbers) };
        i32::from(kept.map_err(io::Error::from).and_then(hold).is_err())
    })?;
    Ok(ours)
}

fn hold([_group, namespace, warden, launcher]: [OwnedFd; 4]) -> io::Result<()> {
    rustix::thread::set_name(agentsh_broker::HOLDER_NAME)?;
    sys::process::rename(b"holder");
    // With no filter loaded, no command has started.
    let Ok(((), files)) = channel::receive(&UnixStream::from(launcher)) else { return Ok(()) };
    let listener = files.first().ok_or(io::ErrorKind::InvalidData)?;
    // A listener hangs up once no process is left under its filter.
    let mut watched = [PollFd::new(listener, PollFlags::empty()), PollFd::new(&warden, PollFlags::IN)];
    rustix::io::retry_on_intr(|| poll(&mut watched, None))?;
    for round in 1.. {
        if watched[0].revents().contains(PollFlags::HUP) {
            break;
        }
        kill_members(namespace.as_fd());
        let _ = poll(&mut watched[..1], (round < KILL_ROUNDS).then_some(&PAUSE));
    }
    Ok(())
}
