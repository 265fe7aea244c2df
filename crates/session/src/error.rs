//! Why the server could not do what it was asked.

use std::path::PathBuf;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Load(#[from] agentsh_policy::LoadError),
    #[error(transparent)]
    Value(#[from] agentsh_policy::ValueError),
    #[error(transparent)]
    Oracle(#[from] agentsh_policy::question::OracleError),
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
    pub fn io<E: Into<std::io::Error>>(step: impl Into<String>) -> impl FnOnce(E) -> Self {
        move |cause| Self::Io { step: step.into(), cause: cause.into() }
    }
}
