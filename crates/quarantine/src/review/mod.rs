//! Changes held aside from a workspace: a tree of new and changed files, and a log of what the
//! session hid and of how the originals looked. Paths are relative to the workspace.

mod held;
mod settle;

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use agentsh_base::path::above;
use serde::{Deserialize, Serialize};

pub use self::held::Held;
pub use self::settle::Review;
use crate::lines::escaped;
use crate::node::{Snapshot, Time};

const VERSION: u32 = 1;
const LOG: &[u8] = b"log";
const UPPER: &[u8] = b"upper";

fn folder_in(state: &Path) -> PathBuf {
    state.join("review")
}

#[derive(Serialize, Deserialize)]
struct ReviewHeader {
    version: u32,
    session: String,
    #[serde(with = "escaped")]
    workspace: Vec<u8>,
    created: Time,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum ReviewRecord {
    /// How the workspace's entry looked when the session first changed or hid it.
    Seen {
        #[serde(with = "escaped")]
        path: Vec<u8>,
        look: Snapshot,
    },
    Hidden(#[serde(with = "escaped")] Vec<u8>),
}

#[derive(Default)]
struct ReviewLog {
    seen: HashMap<Vec<u8>, Snapshot>,
    hidden: HashSet<Vec<u8>>,
}

impl ReviewLog {
    fn add(&mut self, record: ReviewRecord) {
        match record {
            ReviewRecord::Seen { path, look } => drop(self.seen.entry(path).or_insert(look)),
            ReviewRecord::Hidden(path) => drop(self.hidden.insert(path)),
        }
    }

    fn hides(&self, path: &[u8]) -> bool {
        !self.hidden.is_empty() && above(path).chain([path]).any(|path| self.hidden.contains(path))
    }
}
