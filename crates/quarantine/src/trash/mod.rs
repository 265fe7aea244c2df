//! One user's trash: what commands have deleted or replaced, in a batch for each command.

mod batch;
mod bookkeeping;
mod changes;
mod editor;
mod journal;
mod plan;
mod replay;
mod restore;
mod room;
mod step;
mod store;
mod strays;
mod sweep;
mod undo;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use agentsh_base::path::{self, as_bytes, beneath};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

pub use self::batch::{Batch, DirEntryRef, Intent, Label, Renamed, Summary};
pub(crate) use self::changes::describe_refusal;
pub use self::changes::{Renaming, StepChanges, short_id};
pub(crate) use self::editor::Editor;
pub(crate) use self::journal::BatchOrigin;
use self::journal::{BatchHeader, Kept, Part};
pub use self::restore::Restore;
pub use self::sweep::{Eviction, Purge, Reason};
pub use self::undo::{Undo, Undone};
use crate::node::NodeKind;
use crate::{Error, Result};

pub const DEFAULT_TTL: Duration = Duration::from_hours(7 * 24);
pub const DEFAULT_QUOTA: u64 = 5_000_000_000;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Settings {
    /// The home trash itself.
    pub home: PathBuf,
    pub ttl: Duration,
    pub quota: u64,
}

impl Settings {
    /// The defaults, for the user with this [`state_dir`](crate::state_dir).
    pub fn in_state(state: &Path) -> Self {
        Self { home: state.join("trash"), ttl: DEFAULT_TTL, quota: DEFAULT_QUOTA }
    }
}

/// Names an entry: its batch, a dash, and its number there.
#[derive(Debug, Clone, PartialEq, Eq, Hash, derive_more::Display)]
#[display("{batch}-{number}")]
pub struct Token {
    batch: String,
    number: u64,
}

impl std::str::FromStr for Token {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let token = text.split_once('-').and_then(|(batch, number)| {
            Some(Self {
                batch: crate::places::as_id(batch.as_bytes())?.to_owned(),
                number: number.parse().ok()?,
            })
        });
        token.ok_or_else(|| not_in_trash(text))
    }
}

fn not_in_trash(token: &str) -> Error {
    Error::NotFound(format!("{} is not in the trash", agentsh_base::text::printable_name(token.as_bytes())))
}

/// How an entry was lost.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Loss {
    Deleted,
    Replaced,
    Truncated,
    /// It was opened to be written in place.
    Written,
    /// It was opened to be added to. Only its length is on record.
    Appended,
    /// Its mode, owner, times or extended attributes were set.
    Attributes,
}

impl Loss {
    /// The file lost its name, and not only some of what it was.
    fn is_removal(self) -> bool {
        matches!(self, Self::Deleted | Self::Replaced)
    }

    fn is_overwrite(self) -> bool {
        matches!(self, Self::Truncated | Self::Written)
    }
}

/// Why something cannot be brought back.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, derive_more::Display)]
#[serde(rename_all = "snake_case")]
pub enum Unrecoverable {
    #[display("it was too large to keep")]
    TooLarge,
    #[display("the disk was full")]
    DiskFull,
    #[display("it could not be read")]
    Unreadable,
    #[display("the trash dropped it to make room")]
    Evicted,
    /// Only the length of a file that was added to is kept.
    #[display("it was opened for an append, and then changed in place")]
    Rewritten,
    /// Of a file that was renamed or added to.
    #[display("it has been deleted or moved since")]
    Vanished,
    /// Through a descriptor or another name.
    #[display("it was written after its delete, and comes back with that change")]
    ChangedSince,
}

/// A file whose earlier content the trash does not have.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Missed {
    pub path: Vec<u8>,
    pub why: Unrecoverable,
}

#[derive(Debug, Clone)]
pub struct Entry {
    pub token: Token,
    pub path: Vec<u8>,
    pub size: u64,
    pub kind: NodeKind,
    /// The permission bits.
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    pub accessed: SystemTime,
    pub modified: SystemTime,
    pub kept_at: SystemTime,
    pub loss: Loss,
    pub session: String,
    pub command: String,
    pub workspace: PathBuf,
}

impl Entry {
    fn new(part: &Part, kept: &Kept) -> Self {
        Self {
            token: Token { batch: part.id.clone(), number: kept.number },
            path: kept.path.clone(),
            size: kept.meta.size,
            kind: kept.meta.kind,
            mode: kept.meta.mode,
            uid: kept.meta.uid,
            gid: kept.meta.gid,
            accessed: kept.meta.accessed.into(),
            modified: kept.meta.modified.into(),
            kept_at: kept.at.into(),
            loss: kept.loss,
            session: part.header.session.clone(),
            command: part.header.command.clone(),
            workspace: path::owned(&part.header.workspace),
        }
    }
}

/// A field that is not set selects everything.
#[derive(Debug, Clone, Default)]
pub struct Filter {
    pub session: Option<String>,
    /// A workspace, or a folder in one.
    pub workspace: Option<PathBuf>,
    pub command: Option<String>,
}

impl Filter {
    fn selects(&self, header: &BatchHeader) -> bool {
        self.session.as_ref().is_none_or(|session| *session == header.session)
            && self.command.as_ref().is_none_or(|command| header.is_named(command))
            && self
                .workspace
                .as_ref()
                .is_none_or(|folder| beneath(as_bytes(folder), &header.workspace).is_some())
    }
}

pub struct Trash {
    settings: Settings,
    /// Trashes on other mounts that were found by looking, and may not be registered here.
    discovered: Mutex<BTreeSet<Vec<u8>>>,
    pub(crate) strays: strays::Strays,
}

impl Trash {
    pub fn new(settings: Settings) -> Arc<Self> {
        Arc::new(Self { settings, discovered: Mutex::default(), strays: Default::default() })
    }

    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// Oldest first.
    pub fn list(&self, filter: Filter) -> Result<Vec<Entry>> {
        let mut entries = Vec::new();
        for part in self.select(&filter)? {
            entries.extend(part.read()?.present().map(|kept| Entry::new(&part, kept)));
        }
        entries.sort_by_key(|entry| (entry.kept_at, entry.token.number));
        Ok(entries)
    }

    pub fn entry(&self, token: &str) -> Result<Entry> {
        let Token { batch, number } = token.parse()?;
        for part in self.parts(Some(&batch))? {
            if let Some(kept) = part.read()?.present().find(|kept| kept.number == number) {
                return Ok(Entry::new(&part, kept));
            }
        }
        Err(not_in_trash(token))
    }

    fn select(&self, filter: &Filter) -> Result<Vec<Part>> {
        if let Some(folder) = &filter.workspace {
            self.discover(folder);
        }
        Ok(self.parts(None)?.into_iter().filter(|part| filter.selects(&part.header)).collect())
    }
}
