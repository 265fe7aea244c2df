//! Has the launcher make the session's mounts, and joins the overlay to the brokers.

use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::mpsc::{Receiver, Sender, channel, sync_channel};
use std::sync::{Arc, Weak};
use std::time::Duration;

use agentsh_base::path::bytes;
use agentsh_broker::{Callers, Mount, Process};
use agentsh_overlay::{Overlay, Requester, Requesters, ReviewSpec, Spec};
use agentsh_policy::Rule;
use agentsh_policy::files::{Actor, FileTarget};
use agentsh_quarantine::{Label, Settings, state_dir};
use agentsh_supervisor::launch::{MountPlan, OverlayPlan};
use agentsh_supervisor::{Helpers, suits_fanotify};
use parking_lot::Mutex;
use rustix::fs::{self, Access, Mode, OFlags};
use rustix::thread::{CapabilitySet, capabilities};

use super::{Prepared, WorkspaceSpec};
use crate::session::VIRTUAL_ROOT;

/// The kernel's own file systems cannot be served through FUSE.
const UNSERVABLE: [&str; 3] = ["/proc", "/sys", "/dev/pts"];
/// A mount takes milliseconds, but on some hosts never returns.
const DEADLINE: Duration = Duration::from_secs(5);

/// Alive while an attempt that we gave up on is still stuck.
static STUCK: Mutex<Weak<()>> = Mutex::new(Weak::new());

#[derive(Debug, thiserror::Error)]
pub enum MountError {
    #[error("an earlier mount still hangs")]
    StillHanging,
    #[error("the mount hung for {} seconds", DEADLINE.as_secs())]
    Hung,
    #[error("the workspace overlaps {0}")]
    Overlaps(&'static str),
    #[error("the launcher did not mount it")]
    NotMounted,
    #[error("cannot {0}: {1}")]
    Step(&'static str, std::io::Error),
    #[error(transparent)]
    Launch(#[from] agentsh_supervisor::Error),
}
type MountResult = Result<(Arc<Overlay>, Prepared), MountError>;

/// A mount under way, on a thread that can be left behind. That thread undoes what it finishes too late.
pub struct Mounting {
    outcome: Receiver<MountResult>,
    thread: Weak<()>,
}

impl Mounting {
    pub fn begin(spec: &WorkspaceSpec, trash: &Settings, wants_fanotify: bool) -> Result<Self, MountError> {
        if STUCK.lock().strong_count() > 0 {
            return Err(MountError::StillHanging);
        }
        let ((sender, outcome), alive) = (channel(), Arc::new(()));
        let (thread, spec, trash) = (Arc::downgrade(&alive), spec.clone(), trash.clone());
        let work = move || drop((sender.send(mount(&spec, &trash, wants_fanotify)), alive));
        let spawned = std::thread::Builder::new().name("mount".to_owned()).spawn(work);
        spawned.map(|_| Self { outcome, thread }).map_err(|cause| MountError::Step("start a thread", cause))
    }

    pub fn finish(self) -> MountResult {
        self.outcome.recv_timeout(DEADLINE).unwrap_or_else(|_| {
            *STUCK.lock() = self.thread;
            Err(MountError::Hung)
        })
    }
}

fn is_privileged() -> bool {
    capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::SYS_ADMIN))
}

/// Whether it is worth trying when nobody has asked for it.
pub fn may_mount() -> bool {
    is_privileged() && fs::access("/dev/fuse", Access::READ_OK | Access::WRITE_OK).is_ok()
}

/// `/workspace`, if that hides nothing.
fn alias(spec: &WorkspaceSpec) -> Option<Vec<u8>> {
    let alias = Path::new(VIRTUAL_ROOT);
    let is_free = || {
        alias.symlink_metadata().is_ok_and(|it| it.is_dir())
            && alias.read_dir().is_ok_and(|mut it| it.next().is_none())
    };
    (!spec.real_paths && !spec.folder.starts_with(alias) && is_free()).then(|| bytes(alias))
}

/// Starts the helpers of a `landlock` session with as much of fanotify and `/workspace` as the host allows.
/// Every rule holds without either.
pub fn start_with_view(
    spec: &WorkspaceSpec,
    wants_fanotify: bool,
) -> Result<Helpers, agentsh_supervisor::Error> {
    if is_privileged() {
        let alias = alias(spec);
        let may_mark = wants_fanotify && suits_fanotify(&spec.policy.files, &spec.folder, &spec.owner);
        for marks in [may_mark.then_some(true), alias.is_some().then_some(false)].into_iter().flatten() {
            let plan = MountPlan { path: bytes(&spec.folder), alias: alias.clone(), overlay: None, marks };
            if let Ok((helpers, _)) = Helpers::start(Some(plan)) {
                return Ok(helpers);
            }
        }
    }
    Ok(Helpers::start(None)?.0)
}

fn mount(spec: &WorkspaceSpec, trash: &Settings, wants_fanotify: bool) -> MountResult {
    let overlaps = |own: &&str| spec.folder.starts_with(own) || Path::new(own).starts_with(&spec.folder);
    if let Some(own) = UNSERVABLE.into_iter().find(overlaps) {
        return Err(MountError::Overlaps(own));
    }
    // A root that stays root may do anything to files, so the kernel is spared asking for their modes.
    let (path, kernel_checks_access) =
        (bytes(&spec.folder), spec.owner.uid != 0 || agentsh_broker::root_can_change_user());
    let start = |marks| {
        let overlay = Some(OverlayPlan { is_unprivileged: !is_privileged(), kernel_checks_access });
        Helpers::start(Some(MountPlan { path: path.clone(), alias: alias(spec), overlay, marks }))
    };
    // With the other mounts marked, a walk through the workspace goes to the overlay alone.
    let marks = wants_fanotify
        && !spec.review
        && is_privileged()
        && suits_fanotify(&spec.policy.files, &spec.folder, &spec.owner);
    let started = start(marks).or_else(|error| if marks { start(false) } else { Err(error) });
    let (helpers, device) = started?;
    let (device, root) = device.zip(helpers.root()).ok_or(MountError::NotMounted)?;
    let owner = spec.owner.clone();
    let served = Spec {
        folder: spec.folder.clone(),
        policy: Arc::clone(&spec.policy),
        requesters: Arc::new(
            FuseCallers::start(&spec.callers).map_err(|cause| MountError::Step("serve it", cause))?,
        ),
        trash: trash.clone(),
        review: spec
            .review
            .then(|| ReviewSpec { state: state_dir(owner.uid, None), session: spec.id.clone() }),
        kernel_checks_access,
        become_user: Box::new(move || Ok(owner.serve_files_as()?)),
    };
    let overlay =
        Arc::new(Overlay::start(device, served).map_err(|cause| MountError::Step("serve it", cause))?);
    let (stat, top) = fs::openat(root, &path[1..], OFlags::PATH | OFlags::CLOEXEC, Mode::empty())
        .and_then(|top| Ok((fs::fstat(&top)?, top)))
        .map_err(|cause| MountError::Step("use the mount", cause.into()))?;
    let mount = Mount {
        stat,
        path,
        holds_changes: spec.review,
        overlay: Arc::new(OverlayHandle(Arc::clone(&overlay))),
    };
    Ok((overlay, Prepared { helpers, mount: Some(mount), top: Some(top), shows_trash: None }))
}

struct OverlayHandle(Arc<Overlay>);

impl agentsh_broker::OverlayControl for OverlayHandle {
    fn behind(&self, inode: u64) -> Option<OwnedFd> {
        self.0.behind(inode)
    }

    fn changed(&self, inode: u64) {
        self.0.changed(inode);
    }

    fn watch(&self, inode: u64) {
        self.0.watch(inode);
    }

    fn refresh(&self) {
        self.0.refresh();
    }

    fn serve_on(&self, cpu: Option<usize>) {
        self.0.serve_on(cpu);
    }
}

/// Tells the brokers' record what the overlay has decided.
type FuseReport = Box<dyn FnOnce(&Callers) + Send>;

struct FuseCallers {
    callers: Arc<Callers>,
    reports: Sender<FuseReport>,
}

impl FuseCallers {
    /// Recording an event uses descriptors out of sight, to wake the runtime and to get random bytes.
    /// The overlay's threads have a table of their own, so another thread does it for them.
    fn start(callers: &Arc<Callers>) -> std::io::Result<Self> {
        let ((reports, inbox), known) = (channel(), Arc::clone(callers));
        let serve = move || inbox.into_iter().for_each(|report: FuseReport| report(&known));
        std::thread::Builder::new().name("overlay-events".to_owned()).spawn(serve)?;
        Ok(Self { callers: Arc::clone(callers), reports })
    }
}

impl Requesters for FuseCallers {
    fn identify(&self, thread: i32) -> Box<dyn Requester + '_> {
        Box::new(FuseCaller { process: self.callers.identify(thread), thread, reports: &self.reports })
    }
}

struct FuseCaller<'a> {
    process: Process<'a>,
    thread: i32,
    reports: &'a Sender<FuseReport>,
}

impl Actor for FuseCaller<'_> {
    fn program(&self) -> Option<&[u8]> {
        self.process.program()
    }

    fn grant(&self) -> Option<&str> {
        self.process.grant()
    }
}

impl Requester for FuseCaller<'_> {
    fn is_judged(&self) -> bool {
        self.process.is_brokered
    }

    fn command(&self) -> Arc<Label> {
        self.process.label()
    }

    /// It waits, so that the process is still there to be looked at.
    fn report(&self, operation: &str, target: FileTarget<'_>, rule: &Rule, token: Option<&str>) {
        let (done, recorded) = sync_channel(1);
        let (thread, operation, rule) = (self.thread, operation.to_owned(), rule.clone());
        let (path, to, token) =
            (target.path.to_vec(), target.to.map(<[u8]>::to_vec), token.map(str::to_owned));
        let _ = self.reports.send(Box::new(move |callers| {
            let target = FileTarget { path: &path, to: to.as_deref() };
            callers.identify(thread).report(&operation, target, &rule, token.as_deref());
            let _ = done.send(());
        }));
        let _ = recorded.recv();
    }
}
