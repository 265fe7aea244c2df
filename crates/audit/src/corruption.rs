//! Sets a corrupt store aside and starts another, so that it does not stop every command.

use std::io::{self};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use crate::EventKind;
use crate::event::Event;
use crate::files::{FileLock, if_present, make_folder, suffixed};
use crate::store::{Error, EventStore};
use crate::tally::Tally;

const LOCK_WAIT: Duration = Duration::from_secs(10);

/// What becomes of a store that SQLite finds to be corrupt.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum OnCorruption {
    /// It stays as evidence, and nothing more is stored.
    Fail,
    SetAside,
}

/// Tells one file at a path from the next.
pub(crate) type FileId = Option<(u64, u64)>;

pub(crate) fn file_id(path: &Path) -> FileId {
    path.metadata().ok().map(|file| (file.dev(), file.ino()))
}

pub(crate) fn folder(store: &Path) -> PathBuf {
    suffixed(store, "-corrupt")
}

/// Returns where it went, unless another process got there first.
fn move_away(path: &Path, corrupt: FileId) -> io::Result<Option<PathBuf>> {
    let _turn = FileLock::at(&Tally::path(path), LOCK_WAIT)?.ok_or(io::ErrorKind::WouldBlock)?;
    if file_id(path) != corrupt {
        return Ok(None);
    }
    let kept = folder(path).join(Event::time(SystemTime::now()) + ".db");
    make_folder(&folder(path))?;
    // The database goes last, so that no new one meets its write-ahead file.
    for suffix in ["-wal", "-shm", ""] {
        if_present(std::fs::rename(suffixed(path, suffix), suffixed(&kept, suffix)))?;
    }
    Ok(Some(kept))
}

/// Opens a new store in the place of the file `corrupt`, if that is what `error` calls for.
pub(crate) fn recover(
    error: Error,
    corrupt: FileId,
    how: OnCorruption,
    keeper: u32,
) -> Result<EventStore, Error> {
    let (Error::Corrupt { path, cause }, OnCorruption::SetAside) = (&error, how) else { return Err(error) };
    let kept = move_away(path, corrupt).map_err(|cause| Error::Create { path: path.clone(), cause })?;
    let mut store = EventStore::open(path)?;
    if let Some(kept) = kept {
        tracing::warn!("warning: the audit log {path:?} was corrupt ({cause}), and is now {kept:?}");
        let event = Event::new(EventKind::AuditStoreReplaced, "").with("reason", cause.to_string());
        store.append(&[(keeper, Event { path: kept.to_string_lossy().into_owned(), ..event })])?;
    }
    Ok(store)
}
