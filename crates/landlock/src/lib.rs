//! A session's Landlock ruleset.
//!
//! Landlock grants whole trees. Under the brokers it is a [`floor`], and they enforce the rest. Without them it
//! stands [`alone`], comes as close to the policy as it can, and says where it does not. Either way it keeps
//! signals, abstract sockets and debuggers from reaching any process outside. It trusts the compiled policy and
//! the kernel. Start at [`floor`].

mod alone;
mod floor;
mod ports;
mod trees;

use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::OnceLock;

use landlock::{
    ABI, Access, AccessFs, BitFlags, PathBeneath, RulesetAttr, RulesetCreated, RulesetCreatedAttr,
    RulesetError,
};
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;

pub use self::alone::{SessionPaths, Shortfall, alone};
pub use self::floor::floor;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot build the Landlock ruleset: {0}")]
    Ruleset(#[from] RulesetError),
    #[error("cannot build the Landlock ruleset: the kernel made none")]
    Missing,
    #[error("cannot build the Landlock ruleset: the file rules divide more than {0} files and folders")]
    TooLarge(usize),
    #[error("cannot try Landlock out: {0}")]
    Trial(#[from] std::io::Error),
}

#[derive(Debug)]
pub struct Ruleset {
    /// For `landlock_restrict_self`.
    pub descriptor: OwnedFd,
    /// Signals and abstract sockets are confined to the session.
    pub scoped: bool,
}

impl Ruleset {
    fn new(version: Version, created: RulesetCreated) -> Result<Self, Error> {
        let descriptor = Option::<OwnedFd>::from(created).ok_or(Error::Missing)?;
        Ok(Self { descriptor, scoped: version.has_scopes() })
    }
}

/// A layer in which no file can be read or run unless it is one of `trees` or lies beneath one.
pub fn reads_beneath<'a>(trees: impl Iterator<Item = BorrowedFd<'a>>) -> Result<OwnedFd, Error> {
    let rules = trees.map(|tree| Ok::<_, RulesetError>(PathBeneath::new(tree, AccessFs::ReadFile)));
    let created =
        landlock::Ruleset::default().handle_access(AccessFs::ReadFile)?.create()?.add_rules(rules)?;
    Option::<OwnedFd>::from(created).ok_or(Error::Missing)
}

/// The ABI of a Landlock that has been seen to refuse something.
#[derive(Debug, Clone, Copy)]
pub struct Version(u32);

impl Version {
    /// The inner error says what this kernel lacks. The outer one is ours, and proves nothing.
    pub fn proved() -> Result<Result<Self, &'static str>, Error> {
        static KNOWN: OnceLock<Result<Version, &'static str>> = OnceLock::new();
        if let Some(&known) = KNOWN.get() {
            return Ok(known);
        }
        let found = match agentsh_sys::landlock::version() {
            0 => Err("this kernel has no Landlock, or a seccomp filter hides it"),
            abi if refuses_a_listing()? => Ok(Self(abi)),
            _ => Err("Landlock let through what a trial forbade"),
        };
        Ok(*KNOWN.get_or_init(|| found))
    }

    pub fn number(self) -> u32 {
        self.0
    }

    pub fn lets_files_move(self) -> bool {
        self.0 >= 2
    }

    pub fn governs_truncation(self) -> bool {
        self.0 >= 3
    }

    pub fn governs_tcp(self) -> bool {
        self.0 >= 4
    }

    pub fn has_scopes(self) -> bool {
        self.0 >= 6
    }

    pub fn governs_named_sockets(self) -> bool {
        self.0 >= 9
    }

    pub fn governs_udp(self) -> bool {
        self.0 >= 10
    }

    fn file_rights(self) -> BitFlags<AccessFs> {
        AccessFs::from_all(ABI::from(self.0.min(3).cast_signed()))
    }
}

/// Confines a thread of its own.
fn refuses_a_listing() -> Result<bool, Error> {
    let created = landlock::Ruleset::default().handle_access(AccessFs::ReadDir)?.create()?;
    let ruleset = Option::<OwnedFd>::from(created).ok_or(Error::Missing)?;
    let trial = std::thread::Builder::new().spawn(move || {
        let list = || rustix::fs::open("/proc", OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty()).map(drop);
        list()?;
        rustix::thread::set_no_new_privs(true)?;
        // If this fails, the listing shows it.
        let _ = agentsh_sys::landlock::restrict_self(std::os::fd::AsFd::as_fd(&ruleset));
        list().map(|()| false).or_else(|errno| if errno == Errno::ACCESS { Ok(true) } else { Err(errno) })
    })?;
    Ok(trial.join().map_err(|_| std::io::Error::other("its thread failed"))?.map_err(std::io::Error::from)?)
}
