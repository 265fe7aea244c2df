//! What is stored of a session: enough to start it again as it was, and nothing that may be a secret.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use agentsh_audit::Event;
use agentsh_base::path::{bytes, path};
use agentsh_policy::environment::{Variables, name_of, value_of};
use serde::{Deserialize, Serialize};

use super::pinned::PinnedPolicy;
use crate::config::Config;
use crate::policies::as_user;
use crate::session::Session;
use crate::{SessionInfo, SessionRequest};

pub(super) const FORMAT_VERSION: u32 = 1;

/// Variables whose values are settings, whatever they are.
const SETTINGS: [&str; 13] = [
    "HOME",
    "TMPDIR",
    "PATH",
    "LANG",
    "LANGUAGE",
    "TERM",
    "TZ",
    "USER",
    "LOGNAME",
    "SHELL",
    "NODE_ENV",
    "RAILS_ENV",
    "RUST_LOG",
];

/// What `export` has set, or with `None`, what `unset` has removed.
pub(super) type Exported = BTreeMap<Vec<u8>, Option<Vec<u8>>>;

/// A string where the bytes are UTF-8, and else an array of numbers.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub(super) enum Bytes {
    Text(String),
    Other(Vec<u8>),
}

impl Bytes {
    pub fn new(bytes: &[u8]) -> Self {
        str::from_utf8(bytes).map_or_else(|_| Self::Other(bytes.to_vec()), |text| Self::Text(text.to_owned()))
    }

    pub fn of_path(path: &Path) -> Self {
        Self::new(&bytes(path))
    }

    pub fn get(&self) -> &[u8] {
        match self {
            Self::Text(text) => text.as_bytes(),
            Self::Other(bytes) => bytes,
        }
    }

    pub fn path(&self) -> &Path {
        path(self.get())
    }
}

/// How a session came to be.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Creation {
    /// `session create`, or the same call of the API.
    Explicit,
    /// `exec` named an id that did not exist.
    OnDemand,
    /// A command named no session, and its user had none.
    Implicit,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct SessionFile {
    pub format_version: u32,
    pub id: String,
    pub owner: u32,
    pub created: SystemTime,
    pub creation: Creation,
    /// When its owner's shells were last sent to it. They go to the session with the latest.
    pub selected: Option<SystemTime>,
    /// A timeout ended it.
    pub expired: bool,
    /// The daemon's config, which has rules of its own.
    pub config: Option<Bytes>,
    pub system_dir: Option<Bytes>,
    pub policy: PinnedPolicy,
    pub mode: String,
    pub review: bool,
    pub real_paths: bool,
    pub workspace: Bytes,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub added_folders: Vec<Bytes>,
    pub project_root: Bytes,
    pub directory: Bytes,
    pub environment: Vec<Bytes>,
    pub exported: Vec<Bytes>,
    pub unset: Vec<Bytes>,
    /// The names of the exported variables whose values are left out.
    pub withheld: Vec<Bytes>,
}

/// Whether a variable is surely no secret: a known setting, a switch, or the path of a file.
fn is_storable(entry: &[u8]) -> bool {
    let (name, value) = (name_of(entry), value_of(entry));
    name.starts_with(b"LC_")
        || SETTINGS.iter().any(|known| known.as_bytes() == name)
        || matches!(value, [] | [b'0'..=b'9'] | b"true" | b"false")
        || (value.starts_with(b"/") && path(value).exists())
}

/// Those that may be stored, and the others.
fn sort_out(session: &Session, variables: Variables) -> (Variables, Variables) {
    let sorted =
        as_user(&session.owner, || Ok(variables.iter().cloned().partition(|entry| is_storable(entry))));
    sorted.unwrap_or((Vec::new(), variables))
}

fn spell(entries: &[Vec<u8>]) -> Vec<Bytes> {
    entries.iter().map(|entry| Bytes::new(entry)).collect()
}

impl SessionFile {
    pub fn new(session: &Session, request: &SessionRequest, config: &Config, creation: Creation) -> Self {
        let mut record = Self {
            format_version: FORMAT_VERSION,
            id: session.id.clone(),
            owner: session.owner.uid,
            created: session.created,
            creation,
            selected: None,
            expired: false,
            config: config.file.as_deref().map(|file| Bytes::of_path(&config_path(file))),
            system_dir: config.system_policy_dir.as_deref().map(Bytes::of_path),
            policy: PinnedPolicy::new(&request.policy, &config.default_policy, &session.policy),
            mode: session.mode.name().to_owned(),
            review: request.review,
            real_paths: request.real_paths || config.real_paths,
            workspace: Bytes::of_path(&session.workspace),
            added_folders: session.subject.added_folders.iter().map(|it| Bytes::of_path(it)).collect(),
            project_root: Bytes::of_path(&session.subject.project_root),
            directory: Bytes::of_path(&session.workspace),
            environment: spell(&sort_out(session, request.environment.clone()).0),
            exported: Vec::new(),
            unset: Vec::new(),
            withheld: Vec::new(),
        };
        record.follow(session);
        record
    }

    /// Takes over the session's working folder and variables as they are now.
    pub fn follow(&mut self, session: &Session) {
        let (mut set, mut unset) = (Vec::new(), Vec::new());
        {
            let state = session.state.lock();
            self.directory = Bytes::of_path(&state.directory);
            for (name, value) in &state.exported {
                match value {
                    Some(value) => set.push([name, &b"="[..], value].concat()),
                    None => unset.push(name.clone()),
                }
            }
        }
        let (stored, withheld) = sort_out(session, set);
        (self.exported, self.unset) = (spell(&stored), spell(&unset));
        self.withheld = withheld.iter().map(|entry| Bytes::new(name_of(entry))).collect();
    }

    /// It has what a session gets when nothing is asked for.
    pub fn is_plain(&self) -> bool {
        !self.policy.is_named() && !self.review
    }

    pub fn request(&self) -> SessionRequest {
        SessionRequest {
            id: self.id.clone(),
            workspace: self.workspace.get().to_vec(),
            policy: self.policy.requested.clone(),
            environment: self.environment.iter().map(|entry| entry.get().to_vec()).collect(),
            real_paths: self.real_paths,
            project_root: self.project_root.get().to_vec(),
            review: self.review,
            // One that has gone must not keep the session from resuming.
            added_folders: self
                .added_folders
                .iter()
                .filter(|it| it.path().is_dir())
                .map(|it| it.get().to_vec())
                .collect(),
        }
    }

    /// A variable whose value was left out is unset, so that no other value passes for it.
    pub fn exported(&self) -> Exported {
        let set = self.exported.iter().map(|entry| {
            let name = name_of(entry.get());
            (name.to_vec(), entry.get().get(name.len() + 1..).map(<[u8]>::to_vec))
        });
        set.chain(self.unset.iter().chain(&self.withheld).map(|name| (name.get().to_vec(), None))).collect()
    }

    pub fn describe(&self) -> SessionInfo {
        let text = |field: &Bytes| String::from_utf8_lossy(field.get()).into_owned();
        SessionInfo {
            id: self.id.clone(),
            state: if self.expired { "expired" } else { "suspended" }.to_owned(),
            created_at: Event::time(self.created),
            workspace: text(&self.workspace),
            policy: self.policy.name.clone(),
            cwd: text(&self.directory),
            owner: self.owner,
            mode: self.mode.clone(),
            added_folders: self.added_folders.iter().map(text).collect(),
            project_root: text(&self.project_root),
            ..SessionInfo::default()
        }
    }
}

/// One spelling for a config file. The last name stays, since a deployment may point it elsewhere.
pub(super) fn config_path(file: &Path) -> PathBuf {
    let resolved = || Some(file.parent()?.canonicalize().ok()?.join(file.file_name()?));
    resolved().unwrap_or_else(|| file.to_owned())
}
