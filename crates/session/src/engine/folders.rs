//! Adds folders to a session. The kernel fixes a session's file rights at its start, so it starts again.

use std::sync::Arc;
use std::time::Duration;

use agentsh_audit::EventKind;

use super::record::Bytes;
use super::{Engine, Peer};
use crate::Error;
use crate::session::{Session, added_folders};

/// A command that has just exited is on the list for a moment longer.
const PATIENCE: (u32, Duration) = (50, Duration::from_millis(20));

async fn require_idle(session: &Session) -> Result<(), Error> {
    let running = || Vec::from_iter(session.state.lock().commands.keys().cloned());
    for _ in 0..PATIENCE.0 {
        if running().is_empty() {
            return Ok(());
        }
        tokio::time::sleep(PATIENCE.1).await;
    }
    Err(Error::Conflict(format!(
        "adding a folder restarts the session, which still runs {}; wait for that, or end it with `agentsh kill {} COMMAND`",
        running().join(", "),
        session.id
    )))
}

impl Engine {
    /// Returns the session as it then runs.
    pub async fn add_folders(
        self: &Arc<Self>,
        peer: &Peer,
        session: Arc<Session>,
        given: &[Vec<u8>],
    ) -> Result<Arc<Session>, Error> {
        let mut new = added_folders(&session.owner, given, session.files.holds_changes)?;
        new.retain(|folder| !session.subject.folders().any(|known| known == folder));
        if new.is_empty() {
            return Ok(session);
        }
        let id = session.id.clone();
        if self.stored(peer, &id).is_none() {
            return Err(Error::Unsupported(format!(
                "session {id} is not stored, so it cannot take a new folder"
            )));
        }
        require_idle(&session).await?;
        let shown = Vec::from_iter(new.iter().map(|folder| folder.to_string_lossy().into_owned()));
        let new = Vec::from_iter(new.iter().map(|folder| Bytes::of_path(folder)));
        self.store_change(&session, move |record, _| record.added_folders.extend(new.clone())).await?;
        session
            .recorder
            .record(session.recorder.event(EventKind::SessionUpdated).with("added_folders", shown));
        self.suspend(session, "it starts again with another folder", false).await;
        self.wake(peer, &id, true).await?;
        self.find(peer, &id)
    }
}
