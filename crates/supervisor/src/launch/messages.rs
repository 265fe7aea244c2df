//! What the daemon and its helpers say to each other. Both ends are always the same binary.

use agentsh_broker::{Identity, Wiring};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

/// The launcher's first message, as an `Option`.
#[derive(Debug, Serialize, Deserialize)]
pub struct MountPlan {
    /// The workspace.
    pub path: Vec<u8>,
    /// An empty folder at which to show it too.
    pub alias: Option<Vec<u8>>,
    /// Mount the overlay over it.
    pub overlay: Option<OverlayPlan>,
    /// Mark every mount for fanotify, if this host can.
    pub marks: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct OverlayPlan {
    /// The daemon may not mount, so a user namespace is needed.
    pub is_unprivileged: bool,
    /// Sets `default_permissions`.
    pub kernel_checks_access: bool,
}

/// The launcher's answer to a plan. Unless it is `Nothing`, the root of the new namespace rides along last.
#[derive(Debug, Serialize, Deserialize)]
pub enum Mounted {
    Nothing,
    Alias,
    /// With `/dev/fuse`.
    Overlay,
    /// With `/dev/fuse` if there is an overlay, the fanotify group, the namespace, the daemon's mount table twice, and the session's.
    Marked {
        hidden: Vec<Vec<u8>>,
    },
}

/// Each of a confined launcher's later messages. A socket rides along, for the new process to serve.
#[derive(Debug, Serialize, Deserialize)]
pub enum LaunchRequest {
    Keeper,
    /// A copy of itself, in the Landlock layer and the cgroups that follow the socket.
    Launcher,
}

/// Its second. The files of its cgroups ride along, and then the Landlock ruleset, if any.
#[derive(Debug, Serialize, Deserialize)]
pub struct Confinement {
    pub owner: Identity,
    pub has_setuid: bool,
    pub filter: Vec<u8>,
    pub cgroups: usize,
    pub wiring: Wiring,
}

/// The launcher, once it is confined. The seccomp listener rides along, if there is one.
#[derive(Debug, Serialize, Deserialize)]
pub struct Confined {
    pub pid: i32,
    /// The kernel runs the filter. Otherwise a tracer has to stop at every call.
    pub is_filtered: bool,
    /// No signal takes a thread out of a call that the listener has received.
    pub is_shielded: bool,
    /// A keeper can adopt its command's orphans.
    pub has_subreapers: bool,
}

/// One follows the mounts, one confinement, and one the trial of the brokers, if there are any.
pub type LauncherReport<T = ()> = Result<T, Failure>;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Failure {
    pub text: String,
    /// The host lacks the interception, as against having run out of something, or any other fault.
    pub is_lack: bool,
}

impl Failure {
    /// For a step that only the interception needs.
    pub fn to_intercept(step: &str, cause: Errno) -> Self {
        let is_lack =
            !matches!(cause, Errno::MFILE | Errno::NFILE | Errno::AGAIN | Errno::NOMEM | Errno::SRCH);
        Self { text: format!("cannot {step}: {cause}"), is_lack }
    }
}

impl From<String> for Failure {
    fn from(text: String) -> Self {
        Self { text, is_lack: false }
    }
}

/// A command to start, with all that it would have inherited from its caller.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Spawn {
    /// A path, or a name to look up in the `PATH` of `environment`.
    pub program: Vec<u8>,
    pub argv: Vec<Vec<u8>>,
    pub environment: Vec<Vec<u8>>,
    pub directory: Vec<u8>,
    pub umask: u32,
    /// Resource, soft limit, hard limit.
    pub limits: Vec<(u32, u64, u64)>,
    /// 0 leaves it as it is.
    pub niceness: u32,
    /// A mask of the CPUs that it may run on. If empty, they are left as they are.
    pub cpus: Vec<u8>,
    pub ignored_signals: u64,
    pub blocked_signals: u64,
    /// It leads a process group of its own.
    pub own_group: bool,
    pub is_traced: bool,
    /// The number that each accompanying descriptor gets.
    pub descriptors: Vec<i32>,
    /// If set, one more descriptor follows those: the controlling terminal.
    pub terminal: Option<TerminalSpec>,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct TerminalSpec {
    /// Otherwise the command stops when it first needs the keyboard, as a background job does.
    pub foreground: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Instruction {
    Spawn(Box<Spawn>),
    /// Give the command its terminal's keyboard, or take it away.
    SetForeground {
        foreground: bool,
    },
}

/// A keeper's news, in this order. It begins with its own process id.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum KeeperEvent {
    Started {
        pid: i32,
    },
    /// The working directory or the program was unusable. `Empty` follows.
    NotStarted {
        bad_directory: bool,
        errno: i32,
    },
    Stopped {
        signal: i32,
    },
    /// The command has been moved to the foreground or the background, and may continue.
    Foregrounded,
    Exited(Exit),
    /// No process of this command is left.
    Empty,
}

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct Exit {
    /// The exit status, or 128 plus `signal`.
    pub code: i32,
    pub signal: Option<i32>,
    pub user_ms: u64,
    pub system_ms: u64,
    pub peak_kb: u64,
}
