//! The overlay's threads: those that answer the kernel, and one that takes the daemon's orders.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::thread::Builder;
use std::time::Duration;

use agentsh_quarantine::Summary;
use agentsh_sys as sys;
use fuser::{INodeNo, Notifier, Session, SessionACL};

use crate::Spec;
use crate::protocol::FuseHandler;
use crate::workspace::{FuseShared, Workspace};

const THREADS: usize = 4;
const CLOSE_WAIT: Duration = Duration::from_secs(1);

pub enum Notification {
    Invalidate(u64, SyncSender<()>),
    Refresh(SyncSender<()>),
    Finish { command: String, for_good: bool, done: SyncSender<Summary> },
    Close(SyncSender<()>),
}

pub fn start(device: OwnedFd, spec: Spec, orders: Receiver<Notification>) -> io::Result<Arc<FuseShared>> {
    let (ready, started) = sync_channel(1);
    let number = device.as_raw_fd();
    Builder::new().name("overlay".to_owned()).spawn(move || {
        // SAFETY: `device` outlives the wait below. `spec`, `Shared` and the orders own no descriptor.
        let device = unsafe { sys::files::isolate([number]) }.map(|[device]| device);
        match device.map_err(Into::into).and_then(|device| FuseServer::new(device, spec)) {
            Ok(server) => {
                let _ = ready.send(Ok(Arc::clone(&server.workspace.shared)));
                server.obey(&orders);
            }
            Err(cause) => drop(ready.send(Err(cause))),
        }
    })?;
    started.recv().map_err(io::Error::other)?
}

struct FuseServer {
    workspace: Arc<Workspace>,
    notifier: Notifier,
    /// Closes when the kernel has let go of the connection.
    ended: Receiver<()>,
}

impl FuseServer {
    fn new(device: OwnedFd, mut spec: Spec) -> io::Result<Self> {
        std::mem::replace(&mut spec.become_user, Box::new(|| Ok(())))()?;
        let workspace = Arc::new(Workspace::new(spec)?);
        // A process of root's may become any user.
        let access = if workspace.kernel_checks_access { SessionACL::All } else { SessionACL::RootAndOwner };
        let mut config = fuser::Config::default();
        config.n_threads = Some(THREADS);
        let session = Session::from_fd(FuseHandler(Arc::clone(&workspace)), device, access, config)?;
        let (notifier, (alive, ended)) = (session.notifier(), sync_channel(0));
        Builder::new().name("overlay".to_owned()).spawn(move || drop((session.run(), alive)))?;
        Ok(Self { workspace, notifier, ended })
    }

    fn obey(self, orders: &Receiver<Notification>) {
        let Self { workspace, notifier, ended } = self;
        for order in orders {
            match order {
                Notification::Invalidate(inode, done) => {
                    // A negative offset spares the data. It fails only if nothing is cached.
                    let _ = notifier.inval_inode(INodeNo(inode), -1, 0);
                    let _ = done.send(());
                }
                Notification::Refresh(done) => {
                    workspace.shared.freshness.expire(&notifier);
                    let _ = done.send(());
                }
                Notification::Finish { command, for_good, done } => {
                    _ = done.send(workspace.finish(&command, for_good))
                }
                Notification::Close(done) => {
                    let _ = ended.recv_timeout(CLOSE_WAIT);
                    drop(workspace);
                    return done.send(()).unwrap_or_default();
                }
            }
        }
    }
}
