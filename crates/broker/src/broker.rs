//! What the brokers know about one session, and the entry point for each of its calls.

use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock};

use agentsh_ownership::Tracker;
use agentsh_policy::files::FileTarget;
use agentsh_policy::{Decision, Policy};
use agentsh_quarantine::Batches;
use agentsh_sys::Pid;
use parking_lot::{Mutex, ReentrantMutex, RwLock};
use rustix::fs::{Mode, OFlags};
use rustix::io::{Errno, Result};

use crate::allow_cache::Kept;
use crate::blocklist::{Blocklist, Syscall};
use crate::call::{Call, Reply};
use crate::caller::Caller;
use crate::credentials::Users;
use crate::dispatch::dispatch;
use crate::exec::ExecBroker;
use crate::identity::Identity;
use crate::interfaces::api::Api;
use crate::interfaces::egress::Egress;
use crate::interfaces::overlay::{Mount, OverlayControl};
use crate::interfaces::vetting::Vetter;
use crate::lineage::Lineage;
use crate::lineage::callers::Callers;
use crate::view::{View, ViewPaths};
use crate::wiring::Wiring;

/// The policy whose command and network rules are in force now.
pub type LivePolicy = Arc<RwLock<Arc<Policy>>>;

pub struct BrokerSpec {
    /// Its other rules are fixed as they stand at the start.
    pub policy: LivePolicy,
    pub egress: Arc<dyn Egress>,
    pub owner: Identity,
    /// Setuid programs work. The policy could mislead one, so this is only for an owner who can become root anyway.
    pub has_setuid: bool,
    pub blocklist: Blocklist,
    pub callers: Arc<Callers>,
    pub mount: Option<Mount>,
    /// For what the file broker itself deletes or replaces.
    pub batches: Arc<Batches>,
    /// The device and inode of a folder whose listing would show a trash.
    pub shows_trash: Option<(u64, u64)>,
    pub api: Arc<dyn Api>,
    pub vetter: Option<Arc<dyn Vetter>>,
}

/// What the brokers know about one session.
pub struct Supervised {
    pub owner: Identity,
    pub has_setuid: bool,
    pub(crate) users: Users,
    /// Some process has shared its descriptors with another.
    pub(crate) shares_descriptors: AtomicBool,
    pub lineage: Arc<Lineage>,
    pub wiring: Wiring,
    /// `pidfd_getfd` works.
    pub(crate) takes_descriptors: bool,
    /// As it was at the start.
    pub(crate) policy: Arc<Policy>,
    pub(crate) live: LivePolicy,
    pub(crate) egress: Arc<dyn Egress>,
    pub(crate) blocklist: Blocklist,
    pub(crate) callers: Arc<Callers>,
    pub(crate) api: Arc<dyn Api>,
    pub(crate) vetter: Option<Arc<dyn Vetter>>,
    /// As the session sees it.
    pub(crate) root: OwnedFd,
    /// Set if it has a mount namespace of its own.
    pub(crate) names: Option<ViewPaths>,
    pub(crate) mount: Option<Mount>,
    /// Set if it has fanotify.
    pub(crate) kept: Option<Arc<Kept>>,
    pub(crate) batches: Arc<Batches>,
    pub(crate) shows_trash: Option<(u64, u64)>,
    pub(crate) has_redirects: bool,
    /// Unset if no rule asks whose a file is.
    pub tracker: OnceLock<Tracker>,
    pub secrets: OnceLock<Box<dyn crate::KnownSecrets>>,
    /// The files for which a program has been told that it got a stand-in.
    pub(crate) announced_stand_ins: Mutex<rustc_hash::FxHashSet<Vec<u8>>>,
    /// Our own `/proc/self/fd`, through which a pinned file is opened or changed.
    pub(crate) pinned: OwnedFd,
    /// Held for reading from a path's resolution until its use, and for writing by what moves
    /// folders, so that a file is still where it was judged to be.
    pub(crate) layout: RwLock<()>,
    /// Changes with each rename, for a reader that cannot hold `layout`.
    pub(crate) renames: AtomicU64,
    /// Changes before and after a name is removed, moved or linked.
    pub(crate) name_changes: AtomicU64,
    pub(crate) just_created: Mutex<Option<crate::files::JustCreated>>,
    pub drafts: Arc<crate::files::Drafts>,
    /// Held while a folder may become a git repository, or its config is opened.
    pub(crate) repositories: ReentrantMutex<()>,
    pub(crate) starting: Mutex<Vec<crate::exec::images::Starting>>,
    pub(crate) sockets: crate::sockets::KnownSockets,
}

impl Supervised {
    /// Whether the config blocks this system call.
    pub fn blocks(&self, number: i64) -> bool {
        self.blocklist.syscalls.contains(&Syscall(number))
    }

    pub fn overlay(&self) -> Option<&dyn OverlayControl> {
        self.mount.as_ref().map(|mount| &*mount.overlay)
    }

    pub fn first_policy(&self) -> Arc<Policy> {
        Arc::clone(&self.policy)
    }

    /// The name by which rules know `path`.
    pub(crate) fn unalias(&self, path: Vec<u8>) -> Vec<u8> {
        self.names.iter().fold(path, |path, names| names.unalias(path))
    }

    pub fn names(&self) -> Option<&ViewPaths> {
        self.names.as_ref()
    }

    /// Whether a path into the workspace may lead elsewhere for the session than for us.
    pub(crate) fn has_own_workspace(&self) -> bool {
        self.mount.is_some() || self.names().is_some_and(|names| names.alias.is_some())
    }

    pub fn new(
        spec: BrokerSpec,
        (view, kept): (Option<View>, Option<Arc<Kept>>),
        wiring: Wiring,
        takes_descriptors: bool,
    ) -> Result<Self> {
        let folder = |path: &str| {
            rustix::fs::open(path, OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())
        };
        let policy = Arc::clone(&spec.policy.read());
        Ok(Self {
            users: Users::new(&spec.owner, spec.has_setuid),
            owner: spec.owner,
            has_setuid: spec.has_setuid,
            shares_descriptors: AtomicBool::new(false),
            wiring,
            takes_descriptors,
            lineage: Arc::clone(&spec.callers.lineage),
            has_redirects: policy.files.has(Decision::Redirect),
            tracker: OnceLock::new(),
            secrets: OnceLock::new(),
            announced_stand_ins: Mutex::default(),
            drafts: crate::files::Drafts::new(Arc::clone(&spec.callers)),
            repositories: ReentrantMutex::default(),
            policy,
            live: spec.policy,
            egress: spec.egress,
            blocklist: spec.blocklist,
            callers: spec.callers,
            api: spec.api,
            vetter: spec.vetter,
            names: view.as_ref().map(|view| view.names.clone()),
            root: view.map_or_else(|| folder("/"), |view| Ok(view.root))?,
            kept,
            mount: spec.mount,
            batches: spec.batches,
            shows_trash: spec.shows_trash,
            pinned: folder("/proc/self/fd")?,
            layout: RwLock::default(),
            renames: AtomicU64::default(),
            name_changes: AtomicU64::default(),
            just_created: Mutex::default(),
            starting: Mutex::default(),
            sockets: crate::sockets::KnownSockets::default(),
        })
    }
}

pub fn decide(session: &Supervised, call: &dyn Call) -> Result<Reply> {
    session.users.reset_thread();
    session.drafts.settle();
    let serve = || {
        let mut caller = Caller::new(session, call);
        let relaunched = ExecBroker::new(&caller).confirm_image()?;
        // An interrupted exec is made again, and must be known for our own then too.
        let note = |errno: &Errno| {
            if let (Errno::INTR, Some(relaunched)) = (*errno, relaunched) {
                let _ = ExecBroker::new(&Caller::new(session, call)).expect_second_exec(relaunched);
            }
        };
        loop {
            match dispatch(&caller, relaunched) {
                Err(errno) => {
                    caller = caller.after_asking().and_then(|it| it.ok_or(errno)).inspect_err(note)?
                }
                reply => {
                    if let Some((op, path, to)) = caller.change.get() {
                        session
                            .callers
                            .process(call.thread())
                            .changed(*op, FileTarget { path, to: to.as_deref() });
                    }
                    return reply;
                }
            }
        }
    };
    if session.mount.is_some() { session.callers.act_for(call.thread(), serve) } else { serve() }
}

/// For a backend that sees an exec end: fails if it has started something that the policy refuses.
pub fn confirm_exec(session: &Supervised, call: &dyn Call) -> Result<()> {
    // Under gVisor a handle stays with the thread that an exec by another has ended.
    for entry in session.starting.lock().iter_mut() {
        entry.renew_handle(call.thread())?;
    }
    ExecBroker::new(&Caller::new(session, call)).confirm_image().map(drop)
}

/// For a backend that sees a process end. gVisor's `/proc` would never tell a sweep.
pub fn forget_process(session: &Supervised, pid: Pid) {
    session.starting.lock().retain(|entry| entry.pid != pid);
}
