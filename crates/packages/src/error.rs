//! Why a lock file cannot be read, an install cannot be resolved, or a service gave no answer.

use std::io;
use std::path::{Path, PathBuf};

const EXCESS: &str = ", which is too much to check";

/// Whether `cause` is that of a file past a limit. Causes come from the resolver's process as text.
pub(crate) fn is_excess(cause: &str) -> bool {
    cause.contains(EXCESS)
}

/// None of these quotes the file, which may hold a token.
#[derive(Debug, thiserror::Error)]
pub enum LockError {
    /// What there is too much of, the limit, and its unit.
    #[error("{0} {1} {2}{EXCESS}")]
    OverLimit(&'static str, usize, &'static str),
    #[error("line {line} nests more than {deepest} deep{EXCESS}")]
    TooDeep { line: usize, deepest: usize },
    #[error("line {0} is not valid")]
    InvalidLine(usize),
    #[error("{0}")]
    Layout(&'static str),
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("cannot read {}: {cause}", file.display())]
    InFile { file: PathBuf, cause: Box<Self> },
}

impl LockError {
    pub(crate) fn in_file(self, file: &Path) -> Self {
        Self::InFile { file: file.to_owned(), cause: Box::new(self) }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum ResolveError {
    #[error("cannot {step} {}: {cause}", object.display())]
    Io { step: &'static str, object: PathBuf, cause: io::Error },
    #[error("{client} could not resolve it ({cause})")]
    ClientFailed { client: &'static str, cause: String },
    #[error("{0} wrote no lock file")]
    NoLockFile(&'static str),
    #[error("`{0} {1}` names no folder")]
    NoFolder(&'static str, String),
    #[error("name the crate after the URL: {0}")]
    UnnamedCrate(Box<Self>),
    #[error("the alias {0} is not understood")]
    Alias(String),
    #[error("{} has more than {limit} folders", project.display())]
    TooManyFolders { project: PathBuf, limit: usize },
    /// The command line, or what the client said, could not be understood.
    #[error("{0}")]
    Unclear(&'static str),
    #[error(transparent)]
    Lock(#[from] LockError),
}

impl ResolveError {
    /// For `map_err`.
    pub(crate) fn io(step: &'static str, object: impl AsRef<Path>) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::Io { step, object: object.as_ref().to_owned(), cause }
    }
}

#[derive(Debug, Clone, thiserror::Error)]
pub enum ProviderError {
    #[error("unreachable")]
    Unreachable,
    #[error("no answer in time")]
    Late,
    #[error("it hung up")]
    HungUp,
    #[error("rate-limited (HTTP 429)")]
    RateLimited,
    #[error("HTTP {0}{1}")]
    Status(u16, String),
    #[error("its answer is not valid")]
    InvalidAnswer,
    #[error("it answered only in part")]
    Partial,
    #[error("{0}")]
    Transport(String),
    #[error("unknown to it")]
    UnknownPackage,
    #[error("the version is not known")]
    NoVersion,
    #[error("cannot read {}: {cause}", file.display())]
    Unreadable { file: PathBuf, cause: String },
    #[error("{} is not an OSV record", .0.display())]
    NotARecord(PathBuf),
}
