//! The database. Several processes may write it at once: a daemon, and any number of `run`s.

use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rusqlite::config::DbConfig;
use rusqlite::{Connection, ErrorCode, TransactionBehavior, named_params, params};

use crate::corruption::{FileId, file_id};
use crate::event::Event;
use crate::files::suffixed;

/// Kept in SQLite's `user_version`.
pub const FORMAT_VERSION: i64 = 1;

const LOCK_WAIT: Duration = Duration::from_secs(10);

/// Each process that opens the log reads all of its write-ahead file first.
const MAX_WAL_BYTES: u64 = 512 << 10;

/// Well under the request limits that collectors and web servers have by default.
const BATCH_BYTES: usize = 256 << 10;

const SCHEMA: &str = "
    CREATE TABLE IF NOT EXISTS events (
        sequence   INTEGER PRIMARY KEY,
        owner      INTEGER NOT NULL,
        timestamp  TEXT NOT NULL,
        session_id TEXT NOT NULL,
        type       TEXT NOT NULL,
        event      TEXT NOT NULL
    );
    CREATE INDEX IF NOT EXISTS events_by_session ON events (session_id);";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot create the audit log {path:?}: {cause}")]
    Create { path: PathBuf, cause: std::io::Error },
    #[error("cannot use the audit log {path:?}: {cause}")]
    Database { path: PathBuf, cause: rusqlite::Error },
    #[error("the audit log {path:?} is corrupt ({cause}); move it away to start a new one")]
    Corrupt { path: PathBuf, cause: rusqlite::Error },
    #[error(
        "the audit log {path:?} has format {found}, newer than this build's {FORMAT_VERSION}; upgrade agentsh"
    )]
    Newer { path: PathBuf, found: i64 },
}

impl Error {
    fn of_database(path: &Path, cause: rusqlite::Error) -> Self {
        let path = path.to_owned();
        match cause.sqlite_error_code() {
            Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase) => Self::Corrupt { path, cause },
            _ => Self::Database { path, cause },
        }
    }
}

/// Which events to read. Unset fields select everything.
#[derive(Debug, Clone, Default)]
pub struct EventFilter {
    pub owner: Option<u32>,
    pub session_id: Option<String>,
    /// With its steps.
    pub command_id: Option<String>,
    pub types: Vec<String>,
    pub decision: Option<String>,
    /// As [`Event::time`] spells times.
    pub since: Option<String>,
    pub until: Option<String>,
    pub path_like: Option<String>,
    pub domain_like: Option<String>,
    pub text_like: Option<String>,
    /// Only events stored after the one with this sequence number.
    pub after: i64,
    pub limit: u32,
    pub offset: u32,
    pub ascending: bool,
}

/// An event as it is stored.
#[derive(Debug, Clone)]
pub struct StoredEvent {
    pub sequence: i64,
    pub json: String,
}

#[derive(Debug)]
pub struct EventStore {
    pub(crate) connection: Connection,
    pub(crate) path: PathBuf,
    pub(crate) file: FileId,
}

impl EventStore {
    /// Opens the log, creating it for its owner's eyes only if it is missing.
    pub fn open(path: &Path) -> Result<Self, Error> {
        // Closing any descriptor of a database drops this process's locks on it, so an existing
        // one is left to SQLite.
        let create = || {
            path.parent().map_or(Ok(()), crate::files::make_folder)?;
            match File::options().write(true).create_new(true).mode(0o600).open(path) {
                Err(cause) if cause.kind() != std::io::ErrorKind::AlreadyExists => Err(cause),
                _ => Ok(()),
            }
        };
        create().map_err(|cause| Error::Create { path: path.to_owned(), cause })?;
        let database = |cause| Error::of_database(path, cause);
        let file = file_id(path);
        let connection = Connection::open(path).map_err(database)?;
        let started = Instant::now();
        let found = loop {
            // The switch to WAL does not wait for a lock, and two first runs can meet there.
            match prepare(&connection) {
                Err(cause)
                    if cause.sqlite_error_code() == Some(ErrorCode::DatabaseBusy)
                        && started.elapsed() < LOCK_WAIT =>
                {
                    std::thread::sleep(Duration::from_millis(5));
                }
                outcome => break outcome.map_err(database)?,
            }
        };
        if found > FORMAT_VERSION {
            return Err(Error::Newer { path: path.to_owned(), found });
        }
        Ok(Self { connection, path: path.to_owned(), file })
    }

    /// Goes over to the file that is at the store's path now, if some process has replaced it.
    pub(crate) fn follow_replacement(&mut self) -> Result<(), Error> {
        if file_id(&self.path).is_some_and(|now| Some(now) != self.file) {
            *self = Self::open(&self.path)?;
        }
        Ok(())
    }

    /// Stores all of `events`, each with the user who owns its session, or none.
    pub fn append(&mut self, events: &[(u32, Event)]) -> Result<(), Error> {
        let append = |connection: &mut Connection| {
            let transaction = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
            events.iter().try_for_each(|(owner, event)| insert(&transaction, *owner, event))?;
            transaction.commit()
        };
        append(&mut self.connection).map_err(|cause| self.failed(cause))?;
        self.shorten_wal();
        Ok(())
    }

    /// SQLite's own checkpoint shortens that file only at the same process's next write, which a
    /// short `run` never makes. If this one fails, the events are stored all the same.
    pub(crate) fn shorten_wal(&self) {
        if std::fs::metadata(suffixed(&self.path, "-wal")).is_ok_and(|wal| wal.len() > MAX_WAL_BYTES) {
            let _ = self.connection.busy_timeout(Duration::ZERO);
            let _ = self.connection.execute_batch("PRAGMA wal_checkpoint(TRUNCATE)");
            let _ = self.connection.busy_timeout(LOCK_WAIT);
        }
    }

    pub(crate) fn failed(&self, cause: rusqlite::Error) -> Error {
        Error::of_database(&self.path, cause)
    }

    /// The highest sequence number, or 0. Numbers are given out in a row, and trimming never reuses one.
    pub(crate) fn newest(&self) -> Result<i64, Error> {
        let sql = "SELECT coalesce(max(sequence), 0) FROM events";
        let read = || self.connection.prepare_cached(sql)?.query_row([], |row| row.get(0));
        read().map_err(|cause| self.failed(cause))
    }

    /// The sequence number of the first event that is dated after `timestamp`.
    pub(crate) fn first_later_than(&self, timestamp: &str) -> Result<Option<i64>, Error> {
        let sql = "SELECT min(sequence) FROM events WHERE timestamp > ?";
        self.connection.query_row(sql, [timestamp], |row| row.get(0)).map_err(|cause| self.failed(cause))
    }

    /// Up to `limit` events that follow `sequence`, and no more once they add up to a batch's size.
    pub(crate) fn after(&self, sequence: i64, limit: u32) -> Result<Vec<StoredEvent>, Error> {
        let sql = "SELECT sequence, event FROM events WHERE sequence > ? ORDER BY sequence LIMIT ?";
        let read = || {
            let mut statement = self.connection.prepare_cached(sql)?;
            let mut rows = statement.query(params![sequence, limit])?;
            let (mut batch, mut bytes) = (Vec::new(), 0);
            while bytes < BATCH_BYTES
                && let Some(row) = rows.next()?
            {
                let stored = StoredEvent { sequence: row.get(0)?, json: row.get(1)? };
                bytes += stored.json.len();
                batch.push(stored);
            }
            Ok(batch)
        };
        read().map_err(|cause| self.failed(cause))
    }

    pub fn query(&self, query: &EventFilter) -> Result<Vec<StoredEvent>, Error> {
        // Spelled out when it is set, so that SQLite uses the index.
        let session = if query.session_id.is_some() { "session_id = :session" } else { ":session IS NULL" };
        let order = if query.ascending { "ASC" } else { "DESC" };
        let sql = format!(
            "SELECT sequence, event FROM events
             WHERE sequence > :after AND {session}
               AND (:owner IS NULL OR owner = :owner)
               AND (:types = '[]' OR type IN (SELECT value FROM json_each(:types)))
               AND (:since IS NULL OR timestamp >= :since)
               AND (:until IS NULL OR timestamp <= :until)
               AND (:command IS NULL OR instr((event ->> 'command_id') || '.', :command || '.') = 1)
               AND (:decision IS NULL
                    OR :decision IN (event ->> '$.policy.decision', event ->> '$.policy.effective_decision'))
               AND (:path IS NULL OR event ->> 'path' LIKE :path)
               AND (:domain IS NULL OR event ->> 'domain' LIKE :domain)
               AND (:text IS NULL OR event LIKE :text)
             ORDER BY sequence {order} LIMIT :limit OFFSET :offset"
        );
        let read = || {
            let parameters = named_params! {
                ":after": query.after,
                ":session": query.session_id,
                ":owner": query.owner,
                ":types": serde_json::Value::from(query.types.as_slice()).to_string(),
                ":since": query.since,
                ":until": query.until,
                ":command": query.command_id,
                ":decision": query.decision,
                ":path": query.path_like,
                ":domain": query.domain_like,
                ":text": query.text_like,
                ":limit": query.limit,
                ":offset": query.offset,
            };
            let mut statement = self.connection.prepare_cached(&sql)?;
            let rows = statement
                .query_map(parameters, |row| Ok(StoredEvent { sequence: row.get(0)?, json: row.get(1)? }));
            rows?.collect::<Result<_, _>>()
        };
        read().map_err(|cause| self.failed(cause))
    }
}

pub(crate) fn insert(connection: &Connection, owner: u32, event: &Event) -> rusqlite::Result<()> {
    let json = serde_json::to_string(event)
        .map_err(|cause| rusqlite::Error::ToSqlConversionFailure(cause.into()))?;
    connection
        .prepare_cached(
            "INSERT INTO events (owner, timestamp, session_id, type, event) VALUES (?, ?, ?, ?, ?)",
        )?
        .execute(params![owner, event.timestamp, event.session_id, event.kind.to_string(), json])
        .map(drop)
}

/// Sets the connection up, and returns the format version that the file had.
fn prepare(connection: &Connection) -> rusqlite::Result<i64> {
    connection.busy_timeout(LOCK_WAIT)?;
    // A checkpoint syncs the disk, which would add its latency to the end of every `run`.
    connection.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true)?;
    connection.execute_batch("PRAGMA synchronous = NORMAL; PRAGMA wal_autocheckpoint = 0")?;
    let found = connection.pragma_query_value(None, "user_version", |row| row.get(0))?;
    if found == 0 {
        connection.execute_batch(&format!(
            "PRAGMA journal_mode = WAL; BEGIN IMMEDIATE; {SCHEMA} PRAGMA user_version = {FORMAT_VERSION}; COMMIT"
        ))?;
    }
    Ok(found)
}
