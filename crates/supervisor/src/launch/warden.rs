//! The one helper outside the sandbox. Once the daemon is gone, no process under the filter can
//! open `/proc` or send a signal, so the session could not be ended from within.

use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use agentsh_sys as sys;
use agentsh_sys::procfs;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{self, DumpableBehavior};

use super::launcher;

/// Usually only helpers are left, and these rounds end them without a search of all processes.
const QUICK_ROUNDS: u64 = 4;
const PAUSE: Duration = Duration::from_millis(1);

/// The body of `agentsh __session`, whose standard input is its socket to the daemon. Its
/// standard output is a pipe that nothing else holds, by which the daemon sees it end.
pub fn main() -> ! {
    // Helpers end when their sockets close. A stray signal must not take one away sooner.
    sys::signals::set_mask(u64::MAX);
    sys::signals::set_dispositions(u64::MAX, 0);
    sys::process::close_inherited();
    let outcome = guard();
    end_descendants();
    sys::process::exit(i32::from(outcome.is_err()))
}

fn guard() -> io::Result<()> {
    sys::process::lead_session()?;
    // Where this fails, orphans die with their tracer.
    let _ = process::set_child_subreaper(Some(process::getpid()));
    process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    rustix::thread::set_name(c"agentsh-warden")?;
    let control = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    rustix::stdio::dup2_stdin(io::stderr())?;

    // What the launcher sends here is never read, and so stays open for as long as any helper lives.
    let (deposit, queue) = UnixStream::pair()?;
    std::mem::forget(queue);
    let mut launchers = Some((control, deposit));
    let launcher = sys::process::fork(|| {
        let own = rustix::stdio::dup2_stdout(io::stderr()).ok().and(launchers.take());
        let outcome = own.map(|(control, deposit)| launcher::run(control, deposit));
        i32::from(!matches!(outcome, Some(Ok(()))))
    })?;
    let (control, _) = launchers.ok_or(io::ErrorKind::NotConnected)?;
    let children = sys::signals::child_events()?;
    loop {
        // Only the hang-up is ours. The messages are the launcher's.
        let mut watched = [PollFd::new(&control, PollFlags::RDHUP), PollFd::new(&children, PollFlags::IN)];
        let _ = rustix::io::read(&children, &mut [0; 128]);
        while let Some((pid, ..)) = sys::process::wait(-1, libc::WNOHANG)? {
            if pid == launcher {
                return Ok(());
            }
        }
        rustix::io::retry_on_intr(|| poll(&mut watched, None))?;
        if !watched[0].revents().is_empty() {
            return Ok(());
        }
    }
}

fn end_descendants() {
    let (own, events) = (std::process::id().cast_signed(), sys::signals::child_events());
    let adopts = process::set_child_subreaper(Some(process::getpid())).is_ok();
    for round in 0_u64.. {
        match procfs::children(own).filter(|_| adopts && round < QUICK_ROUNDS) {
            // Their ids are theirs until we have waited for them.
            Some(children) => children.into_iter().for_each(|pid| _ = sys::signals::send(pid, libc::SIGKILL)),
            None => procfs::descendants(own).for_each(|(pid, _, it)| procfs::signal(pid, &it, libc::SIGKILL)),
        }
        if let (Ok(events), true) = (&events, round < QUICK_ROUNDS) {
            let _ = poll(&mut [PollFd::new(events, PollFlags::IN)], Timespec::try_from(PAUSE).ok().as_ref());
            let _ = rustix::io::read(events, &mut [0; 128]);
        } else {
            std::thread::sleep(PAUSE);
        }
        loop {
            match sys::process::wait(-1, libc::WNOHANG | libc::__WALL) {
                Ok(Some(_)) => {}
                Ok(None) => break,
                Err(_) => return,
            }
        }
    }
}
