//! Keeps an agent's login from the model and from tool calls, although the agent's own file tools can
//! read it.
//!
//! Its values are learned, so that the gateway masks them. A tool such as Codex's patch can also copy a
//! file that the model never sees, so what the agent has written is searched before a tool call starts.

use std::fs::File;
use std::io::Read;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;

use agentsh_base::stamp::FileStamp;
use agentsh_dlp::Secrets;
use parking_lot::Mutex;
use rustix::fs::{Mode, OFlags, ResolveFlags};

use super::settings::values_in;

const SECRET_WORDS: [&str; 6] = ["token", "key", "secret", "password", "access", "refresh"];
const MIN_SECRET_BYTES: usize = 12;
/// A write can come long after its open, so this many files stay under watch.
const WATCHED_FILES: usize = 64;
const MAX_SEARCHED_BYTES: u64 = 64 << 20;

pub struct Logins {
    secrets: Arc<Secrets>,
    state: Mutex<LoginState>,
}

#[derive(Default)]
struct LoginState {
    files: Vec<(PathBuf, Option<FileStamp>)>,
    values: Vec<String>,
    /// What the agent has written where tool calls can read, each as it was when last searched.
    written: Vec<(Vec<u8>, Option<FileStamp>)>,
}

impl Logins {
    pub fn new(files: &[PathBuf], secrets: Arc<Secrets>) -> Self {
        let files = files.iter().map(|file| (file.clone(), None)).collect();
        let logins = Self { secrets, state: Mutex::new(LoginState { files, ..LoginState::default() }) };
        logins.learn();
        logins
    }

    /// Learns the values in each login file that has changed.
    pub fn learn(&self) {
        let LoginState { files, values, .. } = &mut *self.state.lock();
        for (file, known) in files {
            let now = file.metadata().ok().as_ref().map(FileStamp::from);
            if std::mem::replace(known, now) == now {
                continue;
            }
            for (keys, value) in values_in(file) {
                let name = keys.last().map(|key| key.to_ascii_lowercase()).unwrap_or_default();
                let is_secret = SECRET_WORDS.iter().any(|word| name.ends_with(word))
                    && value.len() >= MIN_SECRET_BYTES
                    && !value.contains(char::is_whitespace)
                    && !value.starts_with(super::PLACEHOLDER);
                if is_secret && !values.contains(&value) {
                    self.secrets.learn_credential("agent-login-token", value.as_bytes());
                    values.push(value);
                }
            }
        }
    }

    pub fn watch(&self, file: &[u8]) {
        let written = &mut self.state.lock().written;
        if !written.iter().rev().take(WATCHED_FILES).any(|(known, _)| known == file) {
            written.push((file.to_vec(), None));
        }
    }

    /// Overwrites the login wherever the agent has copied it, and returns those files. Paths start at `root`.
    pub fn erase_copies(&self, root: &OwnedFd) -> Vec<Vec<u8>> {
        self.learn();
        let LoginState { values, written, .. } = &mut *self.state.lock();
        let erase = |file: &[u8], known: &mut Option<FileStamp>| -> std::io::Result<bool> {
            let open = |access: OFlags| {
                let (flags, resolve) =
                    (OFlags::NONBLOCK | OFlags::CLOEXEC, ResolveFlags::IN_ROOT | ResolveFlags::NO_SYMLINKS);
                rustix::fs::openat2(root, file, access | flags, Mode::empty(), resolve).map(File::from)
            };
            let (reader, mut content) = (open(OFlags::RDONLY)?, Vec::new());
            let found = reader.metadata()?;
            if !found.is_file() || known.replace(FileStamp::from(&found)) == Some(FileStamp::from(&found)) {
                return Ok(false);
            }
            reader.take(MAX_SEARCHED_BYTES).read_to_end(&mut content)?;
            let mut is_copy = false;
            for value in values.iter() {
                for at in memchr::memmem::find_iter(&content, value) {
                    open(OFlags::WRONLY)?.write_all_at("*".repeat(value.len()).as_bytes(), at as u64)?;
                    is_copy = true;
                }
            }
            Ok(is_copy)
        };
        let searched = written.iter_mut().filter(|_| !values.is_empty());
        let copies =
            searched.filter_map(|(file, known)| erase(file, known).ok()?.then(|| file.clone())).collect();
        written.drain(..written.len().saturating_sub(WATCHED_FILES));
        copies
    }
}
