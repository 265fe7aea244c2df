//! The types of audit event.

use std::fmt;

use serde::de::IntoDeserializer;
use serde::{Deserialize, Serialize};

/// In JSON, and when shown, it is its name in snake case.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[rustfmt::skip]
pub enum EventKind {
    SessionCreated, SessionUpdated, SessionSelected, SessionExpired, SessionResumeFailed, SessionDestroyed,
    CommandStarted, CommandFinished, CommandKilled, CommandRedirected, Execve, AdminCommandStarted,
    AdminCommandFinished, LimitReached,
    FileOpen, FileWrite, FileCreate, FileDelete, FileAccess, FileTruncate, FileChmod, FileChown, FileTimes,
    FileRename, FileLink, FileMknod, FileRedirected, DirList, DirCreate, DirDelete, SymlinkCreate,
    FilesChanged,
    FileSoftDeleted, FileRestored, TrashError, TrashEvicted, TrashMissed,
    DnsQuery, DnsRedirect, NetConnect, NetHttpRequest, ConnectRedirect, UnixSocketOp, GitPush, ModelCall,
    McpOffer, McpCall,
    SignalSent, SignalBlocked, SignalRedirected, SignalAbsorbed, SeccompBlocked, SeccompSocketFamilyBlocked,
    DlpRedacted, PackageCheckCompleted, PackageWarning, PackageBlocked, PackageApproved, ApprovalRequested,
    ApprovalResolved,
    ShimLost, ShimMended, AuditChainReset, AuditEventsLost, AuditFileChanged, AuditSinkFailed, AuditSinkGap,
    AuditStoreReplaced, AuditStoreTrimmed,
    /// One that a later release has written.
    #[serde(untagged)]
    Other(String),
}

impl Default for EventKind {
    fn default() -> Self {
        Self::Other(String::new())
    }
}

impl From<&str> for EventKind {
    fn from(name: &str) -> Self {
        let known: Result<_, serde::de::value::Error> = Self::deserialize(name.into_deserializer());
        known.unwrap_or_else(|_| Self::Other(name.to_owned()))
    }
}

impl fmt::Display for EventKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}
