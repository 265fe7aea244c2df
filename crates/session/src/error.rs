//! Why the server could not do what it was asked.

use std::path::PathBuf;

use hyper::StatusCode;
use tonic::{Code, Status};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Load(#[from] agentsh_policy::LoadError),
    #[error("{0}")]
    Invalid(String),
    #[error("session not found: {0}")]
    NoSession(String),
    #[error(
        "session {id} cannot resume, so nothing was run: {cause}. `agentsh session destroy {id}` gives it up"
    )]
    NotResumed { id: String, cause: Box<Self> },
    #[error("session {0} exists already")]
    Duplicate(String),
    #[error("the daemon has its limit of {0} sessions; destroy one, or raise sessions.max_sessions")]
    TooManySessions(usize),
    #[error("{0} (rule=self-protection)")]
    Forbidden(&'static str),
    #[error("{0}")]
    Refused(String),
    #[error("{0}")]
    Unauthenticated(String),
    #[error("{0}")]
    NotFound(String),
    #[error("{0}")]
    TooLarge(String),
    #[error("{0}")]
    Conflict(String),
    #[error("{0}")]
    Unsupported(String),
    #[error("another daemon is already serving {0:?}")]
    AlreadyServing(PathBuf),
    #[error("cannot {step}: {cause}")]
    Io { step: String, cause: std::io::Error },
    #[error(transparent)]
    Audit(#[from] agentsh_audit::Error),
    #[error(transparent)]
    Export(#[from] agentsh_audit::export::Error),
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

    pub(crate) fn http_status(&self) -> StatusCode {
        match self {
            Self::Load(_) | Self::Invalid(_) | Self::Unsupported(_) => StatusCode::BAD_REQUEST,
            Self::Unauthenticated(_) => StatusCode::UNAUTHORIZED,
            Self::Forbidden(_) | Self::Refused(_) => StatusCode::FORBIDDEN,
            Self::NoSession(_) | Self::NotFound(_) => StatusCode::NOT_FOUND,
            Self::Duplicate(_) | Self::Conflict(_) | Self::NotResumed { .. } => StatusCode::CONFLICT,
            Self::TooLarge(_) => StatusCode::PAYLOAD_TOO_LARGE,
            Self::TooManySessions(_) => StatusCode::TOO_MANY_REQUESTS,
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        }
    }
}

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        let code = match error {
            Error::Load(_) | Error::Invalid(_) => Code::InvalidArgument,
            Error::NoSession(_) | Error::NotFound(_) => Code::NotFound,
            Error::Duplicate(_) => Code::AlreadyExists,
            Error::TooManySessions(_) | Error::TooLarge(_) => Code::ResourceExhausted,
            Error::Forbidden(_) | Error::Refused(_) => Code::PermissionDenied,
            Error::Unauthenticated(_) => Code::Unauthenticated,
            Error::Unsupported(_) | Error::Conflict(_) | Error::NotResumed { .. } => Code::FailedPrecondition,
            _ => Code::Internal,
        };
        Self::new(code, error.to_string())
    }
}
