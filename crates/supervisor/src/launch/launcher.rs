//! Enters the sandbox once, then forks a keeper for each socket that the daemon sends.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;

use agentsh_sys as sys;
use rustix::event::{PollFd, PollFlags, poll};

use super::confine::confine;
use super::{Confinement, LaunchRequest, LauncherReport, channel, keeper, mount};

pub fn run(control: UnixStream, warden: UnixStream) -> io::Result<()> {
    rustix::thread::set_name(c"agentsh-launch")?;
    // Landlock and the filter would both refuse the mounts, so they go first.
    let mut holder = None;
    if let (Some(plan), _) = channel::receive(&control)? {
        match mount::mount(&plan, &warden) {
            Ok(made) => {
                holder = made.holder;
                let files: Vec<_> = made.files.iter().map(AsFd::as_fd).collect();
                channel::send(&control, &LauncherReport::Ok(made.mounted), &files)?
            }
            Err(cause) => {
                return channel::send(&control, &LauncherReport::<()>::Err(cause.to_string().into()), &[]);
            }
        }
    }
    drop(warden);
    let (confinement, files) = channel::receive::<Confinement>(&control)?;
    confine(&control, &confinement, files, holder)?;
    serve(control, !confinement.wiring.intercepts(), false)
}

/// Returns when the daemon has closed the socket, and for a copy of the launcher, when no keeper is left
/// either. gVisor shows the warden no hang-up, so there it is the launcher's end that ends the session.
fn serve(control: UnixStream, announces: bool, is_copy: bool) -> io::Result<()> {
    let (mut own, mut is_listening) = (Some((control, sys::signals::child_events()?)), true);
    while let Some((control, children)) = &own {
        let _ = rustix::io::read(children, &mut [0; 128]);
        loop {
            match sys::process::wait(-1, libc::WNOHANG) {
                Ok(Some((_, 0, _))) => {}
                // Its processes now belong to no command, and so answer to no timeout.
                Ok(Some(_)) => return Err(io::Error::other("a keeper was lost")),
                Err(_) if !is_listening => return Ok(()),
                _ => break,
            }
        }
        let mut watched = [PollFd::new(children, PollFlags::IN), PollFd::new(control, PollFlags::IN)];
        rustix::io::retry_on_intr(|| poll(&mut watched[..1 + usize::from(is_listening)], None))?;
        if watched[1].revents().is_empty() {
            continue;
        }
        let (order, files) = match channel::receive(control) {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof && !is_copy => return Ok(()),
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
                is_listening = false;
                continue;
            }
            received => received?,
        };
        let mut files = Some(files);
        let forked = sys::process::fork(|| {
            own = None;
            i32::from(start(&order, files.take().unwrap_or_default(), announces).is_err())
        });
        // Without a keeper the daemon sees one socket close, and the session goes on.
        if matches!(order, LaunchRequest::Launcher) {
            forked?;
        }
    }
    Ok(())
}

fn start(order: &LaunchRequest, files: Vec<OwnedFd>, announces: bool) -> io::Result<()> {
    let mut files = files.into_iter();
    let socket = UnixStream::from(files.next().ok_or(io::ErrorKind::InvalidData)?);
    match order {
        LaunchRequest::Keeper => keeper::run(&socket, announces),
        LaunchRequest::Launcher => {
            sys::landlock::restrict_self(files.next().ok_or(io::ErrorKind::InvalidData)?.as_fd())?;
            files.try_for_each(|cgroup| rustix::io::write(cgroup, b"0").map(drop))?;
            serve(socket, announces, true)
        }
    }
}
