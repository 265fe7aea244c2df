//! Errors that serve both a person and a system call.

use agentsh_base::text::printable_name;
use rustix::io::Errno;

use crate::StepChanges;

pub type Result<T, E = Error> = std::result::Result<T, E>;

const CONFLICTS_SHOWN: usize = 20;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The delete or rename itself failed, as it would have with no trash.
    #[error("{0}")]
    Call(Errno),
    #[error("cannot {step} {}: {cause}", printable_name(path))]
    Io { step: &'static str, path: Vec<u8>, cause: Errno },
    /// These paths hold newer work. Nothing was changed.
    #[error("{}", describe(.0))]
    Conflict(Vec<Vec<u8>>),
    #[error("{} has format version {found}, and this agentsh reads version {known}", printable_name(path))]
    Newer { path: Vec<u8>, found: u32, known: u32 },
    /// The last step has left nothing to bring back. Nothing was changed.
    #[error("{}", crate::trash::describe_refusal(last, earlier.as_deref()))]
    NothingKept { last: Box<StepChanges>, earlier: Option<Box<StepChanges>> },
    #[error("{0}")]
    NotFound(String),
    #[error("{0}")]
    Invalid(String),
}

fn describe(paths: &[Vec<u8>]) -> String {
    let mut text = "nothing was changed, because newer work is in the way:".to_owned();
    for path in paths.iter().take(CONFLICTS_SHOWN) {
        text += &format!("\n  {}", printable_name(path));
    }
    if paths.len() > CONFLICTS_SHOWN {
        text += &format!("\n  and {} more", paths.len() - CONFLICTS_SHOWN);
    }
    text + "\nWith --force, it goes to the trash."
}

impl Error {
    /// `None` if the caller's own call failed, as it would have with no trash.
    pub fn of_trash(&self) -> Option<&Self> {
        (!matches!(self, Self::Call(_))).then_some(self)
    }

    pub fn errno(&self) -> Errno {
        match self {
            Self::Call(cause) | Self::Io { cause, .. } => *cause,
            Self::Conflict(_) => Errno::EXIST,
            Self::NotFound(_) | Self::NothingKept { .. } => Errno::NOENT,
            Self::Newer { .. } | Self::Invalid(_) => Errno::IO,
        }
    }
}

impl From<Error> for Errno {
    fn from(error: Error) -> Self {
        error.errno()
    }
}

pub(crate) fn errno(error: std::io::Error) -> Errno {
    Errno::from_io_error(&error).unwrap_or(Errno::IO)
}

pub(crate) trait StepContext<T> {
    /// Names what was being done, and to what.
    fn step(self, step: &'static str, path: &[u8]) -> Result<T>;
}

impl<T> StepContext<T> for rustix::io::Result<T> {
    fn step(self, step: &'static str, path: &[u8]) -> Result<T> {
        self.map_err(|cause| Error::Io { step, path: path.to_vec(), cause })
    }
}

/// Turns "there is no such path" into `None`. A symlink on the way counts, since we follow none.
pub(crate) fn optional<T>(outcome: rustix::io::Result<T>) -> rustix::io::Result<Option<T>> {
    match outcome {
        Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => Ok(None),
        outcome => outcome.map(Some),
    }
}
