//! What one provider has said, for a time. Only whole answers are ever put here.
//!
//! The file is a line with the format's version, then a line for each answer: when it was given, its key
//! and its JSON, with tabs between. Lines are appended, so that a daemon and any number of `agentsh run`
//! can share it. One that does not parse is asked for again.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use serde::Serialize;
use serde::de::DeserializeOwned;

const HEADER: &str = "agentsh package cache 1\n";
/// Beyond this many answers it starts afresh.
const MAX_ENTRIES: usize = 200_000;

#[derive(Default)]
struct CacheState {
    entries: HashMap<String, (u64, String)>,
    /// Lines in the file, those that are out of date included. `None` if it has to be made.
    lines: Option<usize>,
}

pub struct Cache {
    file: PathBuf,
    pub ttl: Duration,
    state: Mutex<Option<CacheState>>,
}

pub fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

/// A clock that was set back must not keep an answer for longer.
pub fn is_within(given: u64, ttl: Duration) -> bool {
    now().checked_sub(given).is_some_and(|age| age < ttl.as_secs())
}

impl Cache {
    /// Each `source` of one provider has a file of its own.
    pub fn new(folder: &Path, provider: &str, source: impl Hash, ttl: Duration) -> Self {
        let mut hasher = DefaultHasher::new();
        source.hash(&mut hasher);
        Self {
            file: folder.join(format!("{provider}-{:016x}", hasher.finish())),
            ttl,
            state: Mutex::default(),
        }
    }

    /// For another file about the same source.
    pub fn beside(&self, ending: &str) -> PathBuf {
        self.file.with_added_extension(ending)
    }

    pub fn make_folder(&self) -> io::Result<()> {
        std::fs::DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(self.file.parent().unwrap_or(&self.file))
    }

    fn state(&self) -> MappedMutexGuard<'_, CacheState> {
        MutexGuard::map(self.state.lock(), |state| state.get_or_insert_with(|| self.load()))
    }

    fn load(&self) -> CacheState {
        let text = crate::locks::read_text(&self.file).unwrap_or_default();
        let Some(lines) = text.strip_prefix(HEADER) else { return CacheState::default() };
        let entry = |line: &str| {
            let (given, rest) = line.split_once('\t')?;
            let (given, (key, value)) = (given.parse().ok()?, rest.split_once('\t')?);
            is_within(given, self.ttl).then(|| (key.to_owned(), (given, value.to_owned())))
        };
        CacheState { entries: lines.lines().filter_map(entry).collect(), lines: Some(lines.lines().count()) }
    }

    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Option<T> {
        self.get_within(key, self.ttl)
    }

    pub fn get_within<T: DeserializeOwned>(&self, key: &str, ttl: Duration) -> Option<T> {
        let state = self.state();
        let (_, value) = state.entries.get(key).filter(|(given, _)| is_within(*given, ttl))?;
        serde_json::from_str(value).ok()
    }

    /// If the file cannot be written, the answers last as long as this process.
    pub fn put<T: Serialize>(&self, answers: impl IntoIterator<Item = (String, T)>) {
        let (mut state, given) = (self.state(), now());
        state.entries.retain(|_, (given, _)| is_within(*given, self.ttl));
        if state.entries.len() > MAX_ENTRIES {
            *state = CacheState::default();
        }
        let line = |key: &str, (given, value): &(u64, String)| format!("{given}\t{key}\t{value}\n");
        let mut added = String::new();
        for (key, answer) in answers.into_iter().filter(|(key, _)| !key.contains(['\t', '\n'])) {
            let Ok(value) = serde_json::to_string(&answer) else { continue };
            let entry = (given, value);
            added += &line(&key, &entry);
            state.entries.insert(key, entry);
        }
        if added.is_empty() {
            return;
        }
        let append = || std::fs::File::options().append(true).open(&self.file)?.write_all(added.as_bytes());
        state.lines = match state.lines.map(|lines| lines + added.lines().count()) {
            Some(lines) if lines < 2 * state.entries.len() + 1000 && append().is_ok() => Some(lines),
            _ => {
                let all: String = state.entries.iter().map(|(key, entry)| line(key, entry)).collect();
                self.replace(&all).ok().map(|()| state.entries.len())
            }
        };
    }

    fn replace(&self, lines: &str) -> io::Result<()> {
        self.make_folder()?;
        agentsh_base::files::replace(&self.file, [HEADER, lines].concat().as_bytes(), 0o600)
    }
}
