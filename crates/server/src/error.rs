//! Why the server could not do what it was asked.

use std::path::PathBuf;

use tonic::{Code, Status};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Load(#[from] agentsh_policy::LoadError),
    #[error("{0}")]
    Invalid(String),
    #[error("session not found: {0}")]
    NoSession(String),
    #[error("session {0} exists already")]
    Duplicate(String),
    #[error("the daemon has its limit of {0} sessions; destroy one, or raise sessions.max_sessions")]
    TooManySessions(usize),
    #[error("{0} (rule=self-protection)")]
    Forbidden(&'static str),
    #[error("{0}")]
    Unsupported(String),
    #[error("another daemon is already serving {0:?}")]
    AlreadyServing(PathBuf),
    #[error("cannot {step}: {cause}")]
    Io { step: String, cause: std::io::Error },
    #[error(transparent)]
    Audit(#[from] agentsh_audit::Error),
    #[error(transparent)]
    Landlock(#[from] agentsh_landlock::Error),
    #[error(transparent)]
    Sandbox(#[from] agentsh_supervisor::Error),
}

impl Error {
    /// For `map_err`: names the step that failed.
    pub(crate) fn io<E: Into<std::io::Error>>(step: impl Into<String>) -> impl FnOnce(E) -> Self {
        move |cause| Self::Io { step: step.into(), cause: cause.into() }
    }
}

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        let code = match error {
            Error::Load(_) | Error::Invalid(_) => Code::InvalidArgument,
            Error::NoSession(_) => Code::NotFound,
            Error::Duplicate(_) => Code::AlreadyExists,
            Error::TooManySessions(_) => Code::ResourceExhausted,
            Error::Forbidden(_) => Code::PermissionDenied,
            Error::Unsupported(_) => Code::FailedPrecondition,
            _ => Code::Internal,
        };
        Self::new(code, error.to_string())
    }
}
