//! What can be brought back: the trash, checkpoints, and changes held for review.
//!
//! All of it acts with the calling thread's own rights. It trusts its own folders, and nothing in a workspace:
//! no symlink there is ever followed. `docs/reference/formats.md` describes what is on disk. Start at
//! [`Batch`], which keeps what one command destroys.
#![forbid(unsafe_code)]

mod batches;
mod change;
mod checkpoint;
mod error;
mod lines;
mod node;
mod places;
mod review;
mod trash;
mod tree;

pub use batches::Batches;
pub use change::{Change, Side};
pub use checkpoint::{Checkpoint, Checkpoints, Comparison, Progress};
pub use error::{Error, Result};
pub use node::NodeKind;
pub use places::{TRASH_PREFIX, state_dir, temporary_dir};
pub use review::{Held, Review};
pub use trash::{
    Batch, DEFAULT_QUOTA, DEFAULT_TTL, DirEntryRef, Entry, Eviction, Filter, Intent, Label, Loss, Missed,
    Purge, Reason, Renamed, Renaming, Restore, Settings, StepChanges, Summary, Token, Trash, Undo, Undone,
    Unrecoverable, short_id,
};
