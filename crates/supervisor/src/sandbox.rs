//! The daemon's handle on one confined session and the commands in it.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::time::Duration;

use agentsh_broker::{
    BrokerSpec, CommandSpec, Interception, Kept, Lineage, Supervised, View, ViewPaths, Wiring,
};
use agentsh_ownership::Tracker;
use agentsh_sys as sys;
use agentsh_sys::fanotify::Group;
use agentsh_sys::seccomp::NotifyFd;
use agentsh_sys::{Pid, procfs};
use parking_lot::{Mutex, RwLock};
use serde::de::DeserializeOwned;
use tokio::io::{AsyncReadExt, AsyncWriteExt, Interest};

use crate::fanotify::mounts::{Marked, Mirror};
use crate::launch::{
    Confined, Confinement, Failure, HELPER_ARGUMENT, Instruction, KeeperEvent, LaunchRequest, LauncherReport,
    MountPlan, Mounted, Spawn, channel,
};
use crate::{announced, fanotify, filter, notify, tracer};

/// A launcher answers in milliseconds. This only keeps a stuck one from holding the daemon.
const HELPER_DEADLINE: Duration = Duration::from_secs(20);

/// How often to look for the processes that a killed warden has left.
const KILL_ROUNDS: usize = 100;

static WARM: Mutex<Option<Helpers>> = Mutex::new(None);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot compile the seccomp filter: {0}")]
    Filter(#[from] filter::Error),
    #[error("cannot start the session's launcher: {0}")]
    Launcher(#[from] io::Error),
    #[error("{0}")]
    Confine(String),
    /// This host does not have the interception that was asked for, or it does not work.
    #[error("{0}")]
    Unavailable(String),
}

impl From<Failure> for Error {
    fn from(Failure { text, is_lack }: Failure) -> Self {
        if is_lack { Self::Unavailable(text) } else { Self::Confine(text) }
    }
}

pub struct SandboxSpec {
    pub interception: Interception,
    /// The Landlock ruleset, where the kernel has Landlock.
    pub ruleset: Option<OwnedFd>,
    /// The ruleset confines signals to the session.
    pub scoped: bool,
    /// The launcher writes `0` to each, and so enters its cgroup.
    pub cgroups: Vec<OwnedFd>,
    pub broker: BrokerSpec,
}

/// A session's warden, and its launcher. Dropping it ends them, and all below them.
pub struct Helpers {
    control: UnixStream,
    warden: Mutex<Child>,
    view: Option<View>,
    marked: Option<(Marked, Group)>,
}

/// Dropping it ends the session's processes.
pub struct Sandbox {
    helpers: Helpers,
    /// A keeper that is already forked, so that no command waits for one.
    spare: Mutex<Option<UnixStream>>,
    session: Arc<Supervised>,
    listener: Option<notify::Backend>,
    tracer: Option<tracer::Backend>,
    /// `None` also once the session has ended.
    fanotify: RwLock<Option<fanotify::Backend>>,
    /// The process two generations above the keepers.
    top: Pid,
}

impl Helpers {
    /// Has the next session's helpers load while its policy compiles. If that fails, `start` says why.
    pub fn warm_up() {
        *WARM.lock() = Self::spawn().ok();
    }

    fn spawn() -> io::Result<Self> {
        let (control, theirs) = UnixStream::pair()?;
        control.set_read_timeout(Some(HELPER_DEADLINE))?;
        control.set_write_timeout(Some(HELPER_DEADLINE))?;
        let mut command = Command::new("/proc/self/exe");
        std::os::unix::process::CommandExt::arg0(&mut command, "agentsh")
            .arg(HELPER_ARGUMENT)
            .env_clear()
            .current_dir("/");
        let warden =
            command.stdin(OwnedFd::from(theirs)).stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
        Ok(Self { control, warden: Mutex::new(warden), view: None, marked: None })
    }

    /// With a plan for an overlay, also returns `/dev/fuse`, mounted.
    pub fn start(plan: Option<MountPlan>) -> Result<(Self, Option<OwnedFd>), Error> {
        let warm = WARM.lock().take();
        let mut helpers = warm.map_or_else(Self::spawn, Ok)?;
        channel::send(&helpers.control, &plan, &[])?;
        let Some(MountPlan { path, alias, overlay, .. }) = plan else { return Ok((helpers, None)) };
        let (mounted, mut files) = helpers.report::<Mounted>()?;
        let Some(root) = files.pop() else { return Ok((helpers, None)) };
        if let Mounted::Marked { hidden } = mounted {
            let [group, namespace, wakes, ours, theirs] = files
                .split_off(usize::from(overlay.is_some()).min(files.len()))
                .try_into()
                .map_err(|_| io::Error::from(io::ErrorKind::InvalidData))?;
            let overlay = overlay.map(|_| path.clone());
            let tables = Mutex::new([ours.into(), theirs.into()]);
            let changes = Default::default();
            let mirror = Mirror {
                changes,
                root: root.try_clone()?,
                namespace,
                tables,
                hidden,
                alias: alias.clone(),
                overlay,
            };
            helpers.marked = Some((Marked { mirror, wakes }, Group(group)));
        }
        helpers.view = Some(View { root, names: ViewPaths { path, alias } });
        Ok((helpers, files.pop()))
    }

    /// The root of the session's mount namespace, if it has one of its own.
    pub fn root(&self) -> Option<BorrowedFd<'_>> {
        self.view.as_ref().map(|view| view.root.as_fd())
    }

    pub fn has_fanotify(&self) -> bool {
        self.marked.is_some()
    }

    fn report<T: DeserializeOwned>(&self) -> Result<(T, Vec<OwnedFd>), Error> {
        let (report, files) = channel::receive::<LauncherReport<T>>(&self.control)?;
        Ok((report?, files))
    }

    /// False if the warden was killed, and so may have left processes behind.
    fn end(&self) -> bool {
        let _ = self.control.shutdown(std::net::Shutdown::Both);
        self.warden.lock().wait().is_ok_and(|status| status.code().is_some())
    }
}

impl Drop for Helpers {
    fn drop(&mut self) {
        self.end();
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        self.end_helpers();
    }
}

impl Sandbox {
    /// Blocks for a few milliseconds. It fails unless a real call has been through the interception.
    pub fn start(mut helpers: Helpers, mut spec: SandboxSpec) -> Result<Self, Error> {
        let takes_descriptors = agentsh_broker::takes_descriptors(&spec.broker.owner);
        let wiring = Wiring::of(spec.interception, takes_descriptors);
        let ruleset = spec.ruleset.take();
        spec.broker.blocklist.settle(wiring.intercepts() && ruleset.is_some());
        // With fanotify, the copy of the launcher enters them, so that as many helpers count.
        let later_cgroups =
            if helpers.has_fanotify() { std::mem::take(&mut spec.cgroups) } else { Vec::new() };
        let filter = filter::compile(&spec, wiring, helpers.has_fanotify())?;
        let confinement = Confinement {
            owner: spec.broker.owner.clone(),
            has_setuid: spec.broker.has_setuid,
            filter,
            cgroups: spec.cgroups.len(),
            wiring,
        };
        let files: Vec<_> = spec.cgroups.iter().chain(&ruleset).map(AsFd::as_fd).collect();
        channel::send(&helpers.control, &confinement, &files)?;
        let (marked, kept) =
            helpers.marked.take().map(|(marked, group)| (marked, Arc::new(Kept::new(group)))).unzip();
        let session =
            Supervised::new(spec.broker, (helpers.view.take(), kept.clone()), wiring, takes_descriptors);
        let session = Arc::new(session.map_err(io::Error::from)?);
        let fanotify = marked
            .zip(kept)
            .map(|(marked, kept)| fanotify::Backend::start(marked, kept, &session, later_cgroups));
        let (fanotify, top) = (RwLock::new(fanotify.transpose()?), helpers.warden.lock().id().cast_signed());
        let (spare, listener, tracer) = Default::default();
        let mut sandbox = Self { helpers, spare, session, listener, tracer, fanotify, top };
        let (launcher, mut files) = sandbox.helpers.report::<Confined>()?;
        let launcher_pid = launcher.pid;
        if let Some(listener) = files.pop().map(NotifyFd::new) {
            listener.try_out().map_err(|cause| Failure::to_intercept("use the seccomp listener", cause))?;
            sandbox.listener =
                Some(notify::Backend::start(listener, launcher.is_shielded, Arc::clone(&sandbox.session))?);
        }
        if wiring.has_tracer() {
            let why = if wiring == Wiring::Both { ", which sockets need without pidfd_getfd" } else { "" };
            let tracer = tracer::Backend::start(launcher, confinement.filter, Arc::clone(&sandbox.session));
            sandbox.tracer =
                Some(tracer.map_err(|cause| {
                    Failure::to_intercept(&format!("use ptrace{why}"), sys::errno(&cause))
                })?);
            io::Write::write_all(&mut &sandbox.helpers.control, &[0])?;
        }
        if wiring.intercepts() {
            sandbox.helpers.report::<()>()?;
        }
        if let Some(fanotify) = sandbox.fanotify.get_mut() {
            fanotify.refresh(&sandbox.helpers.control)?;
            sandbox.top = launcher_pid;
        }
        Ok(sandbox)
    }

    /// Has a keeper forked ahead of the next command. Best called when nothing is waiting on us.
    pub fn prepare(&self) {
        self.fanotify.read().iter().for_each(fanotify::Backend::prepare);
        let mut spare = self.spare.lock();
        if spare.is_none() {
            *spare = self.new_keeper().ok();
        }
    }

    /// Has the file broker record what the session makes. It must come before the first command.
    pub fn track_ownership(&self, tracker: Tracker) {
        let _ = self.session.tracker.set(tracker);
    }

    /// Tells the file broker where to put the credentials that it sees. It must come before the first command.
    pub fn share_secrets(&self, secrets: Box<dyn agentsh_broker::KnownSecrets>) {
        let _ = self.session.secrets.set(secrets);
    }

    /// Blocks until the files that the session has finished writing are on record as its own.
    pub fn settle_ownership(&self) {
        self.session.tracker.get().inspect(|tracker| tracker.ledger().settle());
    }

    pub fn has_setuid(&self) -> bool {
        self.session.has_setuid
    }

    /// The process that all of the session's descend from, two generations above its keepers.
    pub fn warden(&self) -> i32 {
        self.top
    }

    fn new_keeper(&self) -> io::Result<UnixStream> {
        let (ours, theirs) = UnixStream::pair()?;
        match &*self.fanotify.read() {
            Some(fanotify) => fanotify.order_keeper(theirs.as_fd())?,
            // Once the session has ended, this fails.
            None => channel::send(&self.helpers.control, &LaunchRequest::Keeper, &[theirs.as_fd()])?,
        }
        Ok(ours)
    }

    /// Brings the session up to date for a command. Returns what it gets in place of each of `files`, if anything.
    fn refresh(&self, files: &[BorrowedFd<'_>]) -> io::Result<Vec<Option<OwnedFd>>> {
        let (mut spare, fanotify) = (self.spare.lock(), self.fanotify.read());
        let Some(fanotify) = &*fanotify else { return Ok(Vec::new()) };
        if fanotify.refresh(&self.helpers.control)? {
            *spare = None;
        }
        files.iter().map(|&file| fanotify.bring_in(file)).collect()
    }

    pub async fn spawn(
        &self,
        spawn: Spawn,
        files: &[BorrowedFd<'_>],
        command: CommandSpec,
    ) -> io::Result<Running> {
        let stand_ins = self.refresh(files)?;
        let own = |index: usize| stand_ins.get(index)?.as_ref().map(AsFd::as_fd);
        let files: Vec<_> =
            files.iter().enumerate().map(|(index, &file)| own(index).unwrap_or(file)).collect();
        let keeper = self.spare.lock().take().map_or_else(|| self.new_keeper(), Ok)?;
        keeper.set_nonblocking(true)?;
        let stream = tokio::net::UnixStream::from_std(keeper)?;
        let mut running = Running {
            stream,
            unread: Vec::new(),
            keeper: 0,
            pid: None,
            is_childless: false,
            session: Arc::clone(&self.session),
        };
        let greeting = tokio::time::timeout(HELPER_DEADLINE, running.receive::<u32>()).await?;
        running.keeper = greeting?.cast_signed();
        self.session.lineage.add(running.keeper, command);

        let is_unwatched = !self.session.wiring.intercepts();
        let judge = is_unwatched.then(|| announced::listen(Arc::clone(&self.session))).transpose()?;
        let files: Vec<_> = files.iter().copied().chain(judge.as_ref().map(AsFd::as_fd)).collect();
        let spawn = Spawn { is_traced: self.session.wiring.has_tracer(), ..spawn };
        let frame = channel::encode(&Instruction::Spawn(Box::new(spawn)))?;
        let stream = &mut running.stream;
        let sent =
            stream.async_io(Interest::WRITABLE, || channel::send_some(&*stream, &frame, &files)).await?;
        stream.write_all(&frame[sent..]).await?;
        Ok(running)
    }

    /// Resolves when the session's helpers are gone, whatever the reason.
    pub fn lost(&self) -> io::Result<impl Future<Output = ()> + use<>> {
        let pipe = self.helpers.warden.lock().stdout.as_ref().map(|pipe| pipe.as_fd().try_clone_to_owned());
        let watched = sys::watch(pipe.ok_or(io::ErrorKind::NotConnected)??, Interest::READABLE)?;
        Ok(async move { drop(watched.readable().await) })
    }

    /// Ends every process of the session, and blocks until they are gone.
    pub fn end(&self) {
        // The warden does this too, unless someone has killed it.
        for keeper in self.session.lineage.keepers() {
            signal_below(&self.session.lineage, keeper, libc::SIGKILL, |_| true);
        }
        self.end_helpers();
        self.session.tracker.get().inspect(|tracker| tracker.close());
    }

    fn end_helpers(&self) {
        let is_whole = self.helpers.end();
        let Some(fanotify) = self.fanotify.write().take() else { return };
        let is_deserted = || is_whole || self.listener.as_ref().is_none_or(notify::Backend::is_deserted);
        for _ in (0..KILL_ROUNDS).take_while(|_| !is_deserted()) {
            fanotify.kill_survivors();
            std::thread::sleep(Duration::from_millis(10));
        }
        fanotify.stop(is_deserted());
    }
}

fn signal_below(lineage: &Lineage, keeper: Pid, signal: i32, chosen: impl Fn(&procfs::Stat) -> bool) {
    for (pid, _, handle) in lineage.processes(keeper).filter(|(_, stat, _)| chosen(stat)) {
        procfs::signal(pid, &handle, signal);
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Recipients {
    /// The command's first process.
    Process,
    /// That process's group, as a terminal would signal it.
    Group,
    /// Every process that the command has started, daemons too.
    Tree,
}

/// One command. Keep it until [`KeeperEvent::Empty`], or its processes can no longer be told apart.
pub struct Running {
    stream: tokio::net::UnixStream,
    unread: Vec<u8>,
    keeper: Pid,
    pid: Option<Pid>,
    /// The keeper has said so.
    is_childless: bool,
    session: Arc<Supervised>,
}

impl Running {
    /// Cancel-safe. It fails if the session ends first.
    pub async fn next(&mut self) -> io::Result<KeeperEvent> {
        let mut report = if self.is_childless { KeeperEvent::Empty } else { self.receive().await? };
        match report {
            KeeperEvent::Started { pid } => self.pid = Some(pid),
            KeeperEvent::Exited(ref mut exit) => {
                self.pid = None;
                if !self.session.drafts.finish(self.keeper) && exit.code == 0 {
                    exit.code = 1;
                }
            }
            KeeperEvent::Empty => {
                self.is_childless = true;
                self.session.lineage.deserted(self.keeper).await;
            }
            _ => {}
        }
        Ok(report)
    }

    async fn receive<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        const LONGEST_REPORT: usize = 4096;
        loop {
            if let Some(message) = channel::decode(&mut self.unread)? {
                return Ok(message);
            }
            self.unread.reserve(256);
            if self.unread.len() > LONGEST_REPORT || self.stream.read_buf(&mut self.unread).await? == 0 {
                return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the session has ended"));
            }
        }
    }

    /// Moves the command to its terminal's foreground or background. [`KeeperEvent::Foregrounded`] follows.
    pub async fn set_foreground(&mut self, foreground: bool) -> io::Result<()> {
        self.stream.write_all(&channel::encode(&Instruction::SetForeground { foreground })?).await
    }

    pub fn signal(&self, signal: i32, recipients: Recipients) {
        if recipients == Recipients::Tree {
            return signal_below(&self.session.lineage, self.keeper, signal, |_| true);
        }
        // The handle comes first, so that the parent that we check is that process's.
        let Some((pid, Ok(handle))) = self.pid.map(|pid| (pid, procfs::open(pid))) else { return };
        let Some(first) = procfs::Stat::of(pid).ok().filter(|stat| stat.parent == self.keeper) else {
            return;
        };
        if recipients == Recipients::Group && !matches!(signal, libc::SIGKILL | libc::SIGSTOP) {
            // In one call, so that no fork slips past. The keeper may be in the group, and blocks it.
            let _ = sys::signals::send(-first.group, signal);
        } else if recipients == Recipients::Group {
            signal_below(&self.session.lineage, self.keeper, signal, |stat| stat.group == first.group);
        } else {
            procfs::signal(pid, &handle, signal);
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.session.lineage.remove(self.keeper);
    }
}
