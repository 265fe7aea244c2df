//! The fanotify back end, which takes the opens of a walk through a tree off the broker.
//!
//! The filter passes a read-only open of a folder, and one that starts at a folder's descriptor and
//! follows no last symlink. Every mount of the session's namespace is marked, so the kernel asks about
//! the very file. Procfs and devices raise no events; see [`confinement`] for those.

mod confinement;
pub mod holder;
pub mod mounts;
mod reader;
mod suitability;

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::JoinHandle;

use agentsh_broker::{Kept, Supervised};
use agentsh_sys::fanotify::Group;
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, poll};

use self::confinement::Confiner;
use self::mounts::{Marked, Mirror};
pub use self::suitability::suits_fanotify;
use crate::launch::channel;

pub struct Backend {
    kept: Arc<Kept>,
    mirror: Arc<Mirror>,
    confiner: Mutex<Confiner>,
    answers: Arc<reader::ReplyPipe>,
    threads: Vec<JoinHandle<()>>,
}

impl Backend {
    pub fn start(
        marked: Marked,
        kept: Arc<Kept>,
        session: &Arc<Supervised>,
        cgroups: Vec<OwnedFd>,
    ) -> io::Result<Self> {
        let Marked { mirror, wakes } = marked;
        let (mirror, confiner) = (Arc::new(mirror), Mutex::new(Confiner::new(session, cgroups)));
        let (answers, judge) = reader::start(session, &kept)?;
        let mut backend = Self { kept, mirror, confiner, answers, threads: vec![judge] };
        let (mirror, kept, answers) =
            (Arc::clone(&backend.mirror), Arc::clone(&backend.kept), Arc::clone(&backend.answers));
        backend.threads.push(std::thread::Builder::new().name("mounts".to_owned()).spawn(move || {
            // The pipe has an error to report once the reader has gone.
            let mut watched =
                [PollFd::new(&wakes, PollFlags::PRI), PollFd::new(&answers.0, PollFlags::empty())];
            while rustix::io::retry_on_intr(|| poll(&mut watched, None)).is_ok()
                && watched[1].revents().is_empty()
            {
                mirror.catch_up(&kept.group);
            }
        })?);
        Ok(backend)
    }

    /// Makes all that has changed outside count for the next command. True if its keeper must be a new one.
    pub fn refresh(&self, launcher: &UnixStream) -> io::Result<bool> {
        self.mirror.catch_up(&self.kept.group);
        self.kept.forget()?;
        let changes = self.mirror.changes.load(SeqCst);
        self.confiner.lock().renew(self.mirror.root.as_fd(), changes, launcher)
    }

    /// Does some of the work of [`Self::refresh`] ahead of need.
    pub fn prepare(&self) {
        self.answers.forget();
    }

    /// Has a keeper forked that serves `socket`.
    pub fn order_keeper(&self, socket: BorrowedFd<'_>) -> io::Result<()> {
        self.confiner.lock().order_keeper(socket)
    }

    /// What a command gets in place of a descriptor from outside, if that is of a folder.
    pub fn bring_in(&self, file: BorrowedFd<'_>) -> io::Result<Option<OwnedFd>> {
        self.mirror.find_folder(file).map_err(|cause| {
            io::Error::other(format!(
                "cannot find the folder behind one of the caller's descriptors: {cause}"
            ))
        })
    }

    /// Kills the processes in the session's namespace, for when its warden has not.
    pub fn kill_survivors(&self) {
        mounts::kill_members(self.mirror.namespace.as_fd());
    }

    /// A closed group allows everything, so it stays open unless the session is sure to have no process.
    pub fn stop(mut self, is_deserted: bool) {
        self.join();
        if is_deserted {
            // On a failure the caller only waits longer.
            let _ = close_later(&self.kept, &self.mirror);
        } else {
            std::mem::forget(Arc::clone(&self.kept));
        }
    }

    fn join(&mut self) {
        self.answers.stop();
        self.threads.drain(..).for_each(|thread| drop(thread.join()));
    }
}

impl Drop for Backend {
    fn drop(&mut self) {
        self.join();
    }
}

/// The last close of a group takes about 15 ms, and that of a namespace some more. So they go into the
/// queue of a socket that only that queue holds, which the kernel's collector of such cycles then closes.
fn close_later(kept: &Kept, mirror: &Mirror) -> io::Result<()> {
    let (sender, cycle) = UnixStream::pair()?;
    let tables = mirror.tables.lock();
    let files = [cycle.as_fd(), kept.group.0.as_fd(), mirror.namespace.as_fd(), tables[1].as_fd()];
    channel::send(&sender, &(), &files)?;
    files[1..].iter().try_for_each(|&file| agentsh_sys::files::replace(file, mirror.root.as_fd()))?;
    drop(cycle);
    // Closing a unix socket is what starts the collector.
    drop(sender);
    Ok(())
}

/// Has a new group refuse an open on the marked mounts.
pub fn try_out(group: &Group) -> io::Result<()> {
    let refuse = || {
        poll(
            &mut [PollFd::new(&group.0, PollFlags::IN)],
            Some(&rustix::event::Timespec { tv_sec: 2, tv_nsec: 0 }),
        )?;
        group.events()?.iter().try_for_each(|event| group.answer(event.file.as_fd(), false))
    };
    let opened = std::thread::scope(|scope| {
        std::thread::Builder::new().spawn_scoped(scope, refuse).map(|_| std::fs::File::open("/"))
    })?;
    match opened {
        Err(error) if error.raw_os_error() == Some(libc::EPERM) => Ok(()),
        _ => Err(io::Error::other("it let through what a trial forbade")),
    }
}
