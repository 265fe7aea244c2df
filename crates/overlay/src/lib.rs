//! The FUSE workspace: a view of a real folder that enforces file rules, keeps what is deleted, and
//! can hold all changes aside. Someone else mounts it; this crate serves the connection.
//!
//! Its threads have a descriptor table of their own. Other threads of the daemon make requests of
//! the mount, and the kernel lets no thread die while a request of its is in hand. If they shared
//! a table, a killed daemon would wait forever for itself to close the device. So nothing that owns
//! a descriptor may pass between [`Overlay`] and those threads, except the device, once.
//!
//! No request is trusted. Start at `protocol.rs`, which hands each to the rules and then to the tree.

mod affinity;
mod attributes;
mod entries;
mod files;
mod folders;
mod freshness;
mod locks;
mod nodes;
mod protocol;
mod rules;
mod serve;
mod tree;
mod workspace;

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;
use std::sync::{Arc, mpsc};

use agentsh_policy::files::{Actor, FileTarget};
use agentsh_policy::{Policy, Rule};
use agentsh_quarantine::{Label, Settings, Summary};
use rustix::fs::{self, Mode, OFlags};

use crate::serve::Notification;
use crate::workspace::FuseShared;

/// The process behind a request.
pub trait Requester: Actor {
    /// A broker is making the request for it, and has applied the rules already.
    fn is_judged(&self) -> bool;
    fn command(&self) -> Arc<Label>;
    /// `token` names what went to the trash.
    fn report(&self, operation: &str, target: FileTarget<'_>, rule: &Rule, token: Option<&str>);
}

/// Neither this nor a [`Requester`] may own a descriptor.
pub trait Requesters: Send + Sync {
    fn identify(&self, thread: i32) -> Box<dyn Requester + '_>;
}

pub struct Spec {
    /// The real folder, absolute and free of symlinks.
    pub folder: PathBuf,
    pub policy: Arc<Policy>,
    pub requesters: Arc<dyn Requesters>,
    pub trash: Settings,
    pub review: Option<ReviewSpec>,
    /// The mount has `default_permissions`.
    pub kernel_checks_access: bool,
    /// Gives the calling thread the user's rights over files. With `CAP_SYS_ADMIN` besides, the
    /// kernel reads and writes open files itself.
    pub become_user: Box<dyn FnOnce() -> io::Result<()> + Send>,
}

/// Where changes are held, and under what name.
pub struct ReviewSpec {
    pub state: PathBuf,
    pub session: String,
}

/// The connection is served until the mount is gone.
pub struct Overlay {
    shared: Arc<FuseShared>,
    orders: mpsc::Sender<Notification>,
    /// The real folder, unless changes are held.
    real: Option<OwnedFd>,
}

impl Overlay {
    /// `device` is `/dev/fuse`, just mounted.
    pub fn start(device: OwnedFd, spec: Spec) -> io::Result<Self> {
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let real = spec.review.is_none().then(|| fs::open(&spec.folder, flags, Mode::empty())).transpose()?;
        let (orders, inbox) = mpsc::channel();
        Ok(Self { shared: serve::start(device, spec, inbox)?, orders, real })
    }

    /// An `O_PATH` descriptor of the real file that has this inode number in the mount. `None` if it
    /// has lost its name, or if changes are held.
    pub fn behind(&self, inode: u64) -> Option<OwnedFd> {
        let _layout = self.shared.layout.read();
        let root = self.real.as_ref()?.as_fd();
        Some(self.shared.reach(inode, |path| tree::beneath(root, path, OFlags::PATH)).ok()?.file)
    }

    /// Where the new and changed files are, if changes are held.
    pub fn held_folder(&self) -> Option<&[u8]> {
        self.shared.held_folder.as_deref()
    }

    /// Tells the kernel that the real file's attributes were changed.
    pub fn changed(&self, inode: u64) {
        if self.shared.nodes.lock().may_be_cached(inode) {
            self.ask(|done| Notification::Invalidate(inode, done));
        }
    }

    /// Stops the caching of this file, or of what is in this folder, for a watcher that will look
    /// as soon as it hears of a change.
    pub fn watch(&self, inode: u64) {
        self.shared.nodes.lock().watch(inode);
        self.refresh();
    }

    /// Has requests served on this CPU, or with `None` on any.
    pub fn serve_on(&self, cpu: Option<usize>) {
        self.shared.affinity.want(cpu);
    }

    /// Whether [`Self::refresh`] has anything to do.
    pub fn may_be_stale(&self) -> bool {
        self.shared.freshness.is_anything_cached()
    }

    /// Blocks until every edit that was made outside so far shows in the mount.
    pub fn refresh(&self) {
        if self.may_be_stale() {
            self.ask(Notification::Refresh);
        }
    }

    /// Whether [`Self::finish`] has anything to do.
    pub fn has_batch(&self, command: &str) -> bool {
        self.shared.commands.lock().contains(command)
    }

    /// Closes a command's share of the trash, for now or, with `for_good`, for good.
    pub fn finish(&self, command: &str, for_good: bool) -> Summary {
        self.ask(|done| Notification::Finish { command: command.to_owned(), for_good, done })
            .unwrap_or_default()
    }

    /// Blocks until the mount is gone and the held changes are free to be settled, or for a second.
    pub fn close(&self) {
        self.ask(Notification::Close);
    }

    fn ask<T>(&self, order: impl FnOnce(mpsc::SyncSender<T>) -> Notification) -> Option<T> {
        let (done, answer) = mpsc::sync_channel(1);
        self.orders.send(order(done)).ok()?;
        answer.recv().ok()
    }
}
