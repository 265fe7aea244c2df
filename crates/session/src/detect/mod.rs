//! Finds out what this host can enforce, by having each layer refuse something.

mod trial_session;

use std::io::ErrorKind;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use agentsh_broker::{BlockAction, Blocklist, Callers, Identity, Interception};
use agentsh_landlock::Version;
use agentsh_quarantine::Label;
use agentsh_supervisor::Helpers;
use agentsh_supervisor::launch::MountPlan;
use rustix::fs::OFlags;
use rustix::thread::{CapabilitySet, capability_is_in_bounding_set};

use self::trial_session::{TrialError, TrialHost, TrialSession};
use crate::limits::{Accountant, Census, Cgroups, Controller};
use crate::mode::Mode;
pub use crate::mode::forecast;
use crate::workspace::{self, Mounting, WorkspaceSpec};

/// A mount gives up sooner, and says why.
const DEADLINE: Duration = Duration::from_secs(6);
const THREAD_LIMIT: u64 = 4;

/// The first argument with which a trial starts this binary to make its attempts.
pub const TRIAL_ARGUMENT: &str = "__trial";

#[derive(Debug)]
pub struct Trial {
    /// What was seen to hold, or why nothing was.
    pub outcome: Result<String, String>,
    pub took: Duration,
}

#[derive(Debug)]
pub struct Findings {
    /// The brokers, over a seccomp listener.
    pub listener: Trial,
    pub ptrace: Trial,
    pub static_filter: Trial,
    pub landlock: Trial,
    pub landlock_version: Option<Version>,
    pub overlay: Trial,
    /// This user may not mount, and nothing says that root could not.
    pub overlay_is_likely: bool,
    pub fanotify: Trial,
    pub cgroups: Trial,
    pub cgroups_are_unified: bool,
    pub accounting: Trial,
}

impl Trial {
    pub fn held(&self) -> bool {
        self.outcome.is_ok()
    }

    async fn of(work: impl Future<Output = Result<String, TrialError>>) -> Self {
        let began = Instant::now();
        let hung = |_| format!("the trial hung for {} seconds", DEADLINE.as_secs());
        let outcome = tokio::time::timeout(DEADLINE, work).await.map_err(hung);
        Self {
            outcome: outcome.and_then(|done| done.map_err(|cause| cause.to_string())),
            took: began.elapsed(),
        }
    }
}

impl Findings {
    /// Provisioners ask as an ordinary user, about the daemon that they will start as root.
    pub fn mode(&self) -> Mode {
        let modes = [
            (Mode::Full, self.listener.held() && (self.overlay.held() || self.overlay_is_likely)),
            (Mode::Landlock, self.listener.held()),
            (Mode::Ptrace, self.ptrace.held()),
            (Mode::LandlockOnly, self.static_filter.held() && self.landlock.held()),
        ];
        modes.into_iter().find_map(|(mode, works)| works.then_some(mode)).unwrap_or(Mode::Minimal)
    }
}

/// The body of `agentsh __trial ACT`. It succeeds only if all that should fail did.
pub fn attempt() -> bool {
    // Connecting a datagram socket sends nothing, even where it is allowed.
    let connect = || std::net::UdpSocket::bind("0.0.0.0:0")?.connect("127.0.0.1:9");
    let crowd = || {
        (0..4 * THREAD_LIMIT)
            .any(|_| std::thread::Builder::new().spawn(|| std::thread::sleep(DEADLINE)).is_err())
    };
    match std::env::args_os().nth(2).as_deref().and_then(std::ffi::OsStr::to_str) {
        Some("rules") => {
            let start = || std::process::Command::new("/proc/self/exe").arg("refused").output().map(drop);
            let outcomes = [std::fs::File::open("/dev/zero").map(drop), start(), connect()];
            outcomes
                .iter()
                .all(|it| it.as_ref().is_err_and(|error| error.kind() == ErrorKind::PermissionDenied))
                && std::fs::File::open("/dev/null").is_ok()
        }
        Some("family") => connect().is_err_and(|error| error.raw_os_error() == Some(libc::EAFNOSUPPORT)),
        Some("crowd") => crowd(),
        Some("linger") => {
            crowd();
            std::thread::sleep(DEADLINE / 2);
            false
        }
        _ => false,
    }
}

/// The trials run side by side, so that all of them together take no longer than the deadline.
pub async fn examine() -> Findings {
    let (mut landlock_version, mut cgroups_are_unified) = (None, false);
    let try_landlock = async {
        let version = *landlock_version.insert(tokio::task::spawn_blocking(Version::proved).await???);
        Ok(format!("ABI {} refused to list a folder", version.number()))
    };
    let (listener, ptrace, static_filter, landlock, overlay, fanotify, cgroups, accounting) = tokio::join!(
        Trial::of(try_brokers(Interception::Notify)),
        Trial::of(try_brokers(Interception::Ptrace)),
        Trial::of(try_static_filter()),
        Trial::of(try_landlock),
        Trial::of(async { tokio::task::spawn_blocking(try_overlay).await? }),
        Trial::of(async { tokio::task::spawn_blocking(try_fanotify).await? }),
        Trial::of(try_cgroups(&mut cgroups_are_unified)),
        Trial::of(try_accounting()),
    );
    Findings {
        listener,
        ptrace,
        static_filter,
        landlock,
        landlock_version,
        overlay,
        overlay_is_likely: !rustix::process::geteuid().is_root() && root_could_mount(),
        fanotify,
        cgroups,
        cgroups_are_unified,
        accounting,
    }
}

/// The first mode without FUSE that works here. It makes no more trials than it must.
pub(crate) async fn best_plain_mode() -> Mode {
    for mode in [Mode::Landlock, Mode::Ptrace] {
        if Trial::of(try_brokers(mode.interception())).await.held() {
            return mode;
        }
    }
    let stands_alone = Trial::of(try_static_filter()).await.held() && matches!(Version::proved(), Ok(Ok(_)));
    if stands_alone { Mode::LandlockOnly } else { Mode::Minimal }
}

fn root_could_mount() -> bool {
    Path::new("/dev/fuse").exists() && capability_is_in_bounding_set(CapabilitySet::SYS_ADMIN) == Ok(true)
}

fn verdict(held: bool, seen: &str, otherwise: &str) -> Result<String, TrialError> {
    if held { Ok(seen.to_owned()) } else { Err(otherwise.into()) }
}

async fn try_brokers(interception: Interception) -> Result<String, TrialError> {
    let trial = TrialSession::start(interception, Blocklist::default(), Vec::new()).await?;
    let passed = trial.run("rules").await?.code == 0;
    let rules = trial.host.0.lock().clone();
    verdict(
        passed && ["file", "command", "network"].iter().all(|name| rules.iter().any(|rule| rule == name)),
        "a file, a program and an address were each refused by their rule",
        &format!("the trial program did not fare as it should; it was refused by {rules:?}"),
    )
}

async fn try_static_filter() -> Result<String, TrialError> {
    let blocklist = Blocklist {
        families: vec![(libc::AF_INET.to_string().parse()?, BlockAction::default())],
        ..Blocklist::default()
    };
    let trial = TrialSession::start(Interception::FilterOnly, blocklist, Vec::new()).await?;
    verdict(
        trial.run("family").await?.code == 0,
        "a socket family was refused",
        "a blocked call went through",
    )
}

/// Running into a memory limit would be reported to the host as an out-of-memory kill.
async fn try_cgroups(are_unified: &mut bool) -> Result<String, TrialError> {
    let mut cgroups = Cgroups::default();
    for (controller, value) in
        [(Controller::Pids, THREAD_LIMIT), (Controller::Memory, 256), (Controller::Cpu, 100)]
    {
        cgroups
            .add(controller, value)
            .map_err(|cause| format!("no {} cgroup: {cause}", controller.name()))?;
    }
    *are_unified = cgroups.is_unified();
    let trial =
        TrialSession::start(Interception::Nothing, Blocklist::default(), cgroups.entry_files()?).await?;
    verdict(
        trial.run("crowd").await?.code == 0 && !cgroups.newly_hit().is_empty(),
        "a process limit refused a thread; memory and CPU limits were set, but not run into",
        "a process limit was set, and refused nothing",
    )
}

async fn try_accounting() -> Result<String, TrialError> {
    let trial = TrialSession::start(Interception::Nothing, Blocklist::default(), Vec::new()).await?;
    let census = Census::below(trial.sandbox.warden(), Arc::clone(&trial.callers));
    let accountant = Accountant::start(census, &[(Controller::Pids, THREAD_LIMIT)], |_, _| ())?;
    let _active = accountant.attend();
    verdict(
        trial.run("linger").await?.signal == Some(libc::SIGKILL),
        "a command with too many threads was ended",
        "a command with too many threads went on",
    )
}

/// A launcher that marks its mounts makes the trial itself.
fn try_fanotify() -> Result<String, TrialError> {
    let plan = MountPlan { path: b"/".to_vec(), alias: None, overlay: None, marks: true };
    verdict(
        Helpers::start(Some(plan))?.0.has_fanotify(),
        "a marked mount refused a folder",
        "it needs CAP_SYS_ADMIN, Linux 6.0 and mounts that can all be marked; without it searches are slower",
    )
}

/// Mounts an overlay over `/etc`, in a namespace that nothing else enters, and reads two files
/// through it, past any broker.
fn try_overlay() -> Result<String, TrialError> {
    if !workspace::may_mount() {
        return Err("this process lacks /dev/fuse or CAP_SYS_ADMIN".into());
    }
    let spec = WorkspaceSpec {
        id: "trial".to_owned(),
        owner: Identity::current()?,
        folder: "/etc".into(),
        policy: trial_session::policy()?,
        callers: Callers::new(Arc::new(TrialHost::default()), Label::default()),
        real_paths: true,
        review: false,
    };
    let (_overlay, prepared) = Mounting::begin(&spec, &trial_session::no_trash(), false)?.finish()?;
    let top = prepared.top.as_ref().ok_or("nothing was mounted")?;
    let open = |name| rustix::fs::openat(top, name, OFlags::RDONLY | OFlags::CLOEXEC, 0.into()).map(drop);
    let outcomes = (open("."), open("passwd"));
    verdict(
        outcomes == (Ok(()), Err(rustix::io::Errno::ACCESS)),
        "a mount refused a file",
        &format!("the mount did not follow the policy: {outcomes:?}"),
    )
}
