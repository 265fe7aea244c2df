//! Holds a session that resumes to the policy that it had.
//!
//! A running session keeps its policy when the files change, and a restart must not change that:
//! an SDK that provisions a second sandbox writes over the policy of the first. So the text of a
//! named policy is stored. The default policy and those of `system_dir` are the operator's, who
//! expects a restart to apply them, and are read again.

use std::path::Path;

use agentsh_base::digest::sha256;
use agentsh_dlp::{Redactor, Scope};
use agentsh_policy::{Notice, Policy, Source, yaml};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::record::SessionFile;
use crate::Error;

/// The keys of a policy under which people write values of their own.
const KEYS_WITH_VALUES: [&str; 2] = ["env_inject", "environment"];

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct PinnedPolicy {
    pub name: String,
    /// As the session's creator spelled it.
    pub requested: String,
    /// What the daemon's default was.
    pub default: String,
    /// The session's own file, or `preset:NAME`.
    source: String,
    /// That file, and those that it extends.
    files: Vec<PinnedFile>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct PinnedFile {
    path: String,
    sha256: String,
    /// Left out if it may hold a secret.
    text: Option<String>,
}

fn sets_values(node: &Value) -> bool {
    match node {
        Value::Object(map) => {
            map.iter().any(|(key, value)| KEYS_WITH_VALUES.contains(&key.as_str()) || sets_values(value))
        }
        Value::Array(items) => items.iter().any(sets_values),
        _ => false,
    }
}

fn storable_text(source: &Source) -> Option<String> {
    let text = str::from_utf8(&source.text).ok()?;
    let redactor = Redactor::new(&agentsh_dlp::DlpConfig::default(), Scope::Output);
    let is_clean = !sets_values(&yaml::parse(&source.label, &source.text).ok()?)
        && redactor.findings(&source.text).is_empty();
    is_clean.then(|| text.to_owned())
}

/// The files of the session's own policy, without the operator's.
fn own_files(policy: &Policy) -> impl Iterator<Item = &Source> {
    let own = policy.sources().iter().skip_while(|source| !std::ptr::eq(*source, policy.source()));
    own.filter(|source| !source.built_in)
}

impl PinnedPolicy {
    pub fn new(requested: &str, default: &str, policy: &Policy) -> Self {
        let mut pinned = Self {
            name: policy.name.clone(),
            requested: requested.to_owned(),
            default: default.to_owned(),
            source: policy.source().label.clone(),
            files: Vec::new(),
        };
        let is_named = pinned.is_named();
        pinned.files.extend(own_files(policy).map(|source| PinnedFile {
            path: source.label.clone(),
            sha256: sha256(&source.text),
            text: is_named.then(|| storable_text(source)).flatten(),
        }));
        pinned
    }

    pub fn is_named(&self) -> bool {
        !matches!(self.requested.as_str(), "" | "default")
    }

    pub fn is_built_in(&self) -> bool {
        self.files.is_empty()
    }
}

/// What the start of a session has to know if the session is being resumed.
#[derive(Debug)]
pub struct Resumption {
    id: String,
    policy: PinnedPolicy,
    /// Its files are taken as they are now.
    follows_edits: bool,
    notices: Mutex<Vec<Notice>>,
}

impl Resumption {
    pub(super) fn new(record: &SessionFile, is_reload: bool, notices: Vec<Notice>) -> Self {
        Self {
            id: record.id.clone(),
            policy: record.policy.clone(),
            follows_edits: is_reload || !record.policy.is_named(),
            notices: Mutex::new(notices),
        }
    }

    /// A file that has just been read, with the text that it had for the session.
    pub(crate) fn pin(&self, source: Source) -> Source {
        let stored = self.policy.files.iter().find(|file| file.path == source.label && !self.follows_edits);
        match stored.and_then(|file| file.text.as_ref()).filter(|text| text.as_bytes() != &*source.text) {
            Some(text) => {
                self.notices.lock().push(Notice::warning(format!(
                    "{} has changed, and session {} resumes under it as it was; `agentsh session reload {1}` applies the change",
                    source.label, self.id
                )));
                Source { text: text.clone().into_bytes().into(), ..source }
            }
            None => source,
        }
    }

    /// Refuses a policy that is not the session's. A name whose file has gone may now mean a preset.
    pub(crate) fn admit(&self, mut policy: Policy) -> Result<Policy, Error> {
        let PinnedPolicy { source, files, .. } = &self.policy;
        let is_used = |path: &str| own_files(&policy).any(|source| source.label == path);
        if let Some(gone) = files.iter().find(|file| !is_used(&file.path) && !Path::new(&file.path).exists())
        {
            return Err(Error::Conflict(format!("its policy {} has gone", gone.path)));
        }
        if source.starts_with('/') && *source != policy.source().label {
            let now = &policy.source().label;
            return Err(Error::Conflict(format!("its policy was {source}, and that name now means {now}")));
        }
        let is_as_it_was = |now: &&Source| {
            files.iter().any(|file| file.path == now.label && file.sha256 == sha256(&now.text))
        };
        if let Some(changed) = own_files(&policy).find(|now| !self.follows_edits && !is_as_it_was(now)) {
            return Err(Error::Conflict(format!(
                "its policy {} has changed, which `agentsh session reload {}` accepts",
                changed.label, self.id
            )));
        }
        policy.notices.append(&mut self.notices.lock());
        Ok(policy)
    }
}
