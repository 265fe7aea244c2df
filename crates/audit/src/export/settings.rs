//! The config once it has been checked, with absolute paths.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;

use agentsh_policy::ValueError;
use ureq::http::{HeaderMap, HeaderName, HeaderValue, Uri};

use super::Error;
use super::chain::{Algorithm, ChainKey, Secret};
use super::head::{HEAD, LOCK, RETIRED, numbered};
use super::otlp::{Encoding, HEADER_VARIABLES};
use super::provenance::Provenance;
use crate::Retention;
use crate::files::suffixed;
use crate::tally::Tally;

/// Its `Debug` shows no secret.
#[derive(Debug, Clone, Default)]
pub struct AuditSettings {
    /// The SQLite database.
    pub store: PathBuf,
    pub retention: Retention,
    pub file: Option<FileSettings>,
    pub(super) watchtower: Option<SinkEndpoint>,
    pub(super) otlp: Option<OtlpSettings>,
    pub(super) provenance: Provenance,
    pub company: Option<Box<Company>>,
}

/// The company's sinks, which get a user's events as well as the user's own sinks do.
#[derive(Debug, Clone)]
pub struct Company {
    pub settings: AuditSettings,
    /// Those of its daemon.
    pub store: PathBuf,
    pub socket: PathBuf,
}

impl AuditSettings {
    /// A store with no sink.
    pub fn new(store: PathBuf) -> Self {
        Self { store, ..Self::default() }
    }

    pub fn is_signed(&self) -> bool {
        self.file.as_ref().is_some_and(|file| file.signing.is_some())
            || self.company.as_ref().is_some_and(|it| it.store == self.store && it.settings.is_signed())
    }

    /// What a session must neither read nor change, nor anything below: the store, the log, their
    /// state, keys, tokens and certificates. Some of them may not exist yet.
    pub fn protected(&self) -> Vec<PathBuf> {
        let mut paths =
            Vec::from(["", "-wal", "-shm", "-journal"].map(|suffix| suffixed(&self.store, suffix)));
        paths.extend([Tally::path(&self.store), crate::corruption::folder(&self.store)]);
        let has_cursors = self.endpoints().next().is_some() || self.company.is_some();
        paths.extend(has_cursors.then(|| cursor_folder(&self.store)));
        paths.extend(self.company.iter().flat_map(|company| company.settings.protected()));
        if let Some(FileSettings { path, max_backups, .. }) = &self.file {
            paths.extend((0..=*max_backups).map(|number| numbered(path, number)));
            paths.extend([HEAD, &format!("{HEAD}.new"), LOCK, RETIRED].map(|suffix| suffixed(path, suffix)));
        }
        paths.extend(self.endpoints().filter_map(|endpoint| endpoint.ca_file.clone()));
        paths.extend(self.secrets().filter_map(|secret| match secret {
            Secret::File(path) => Some(path.clone()),
            Secret::Variable(_) => None,
        }));
        paths
    }

    /// The variables that hold the key or a token. A session must not inherit them.
    pub fn secret_variables(&self) -> Vec<String> {
        let named = self.secrets().filter_map(|secret| match secret {
            Secret::Variable(name) => Some(name.as_str()),
            Secret::File(_) => None,
        });
        let standard = self.otlp.iter().filter(|otlp| otlp.use_environment).flat_map(|_| HEADER_VARIABLES);
        let companys = self.company.iter().flat_map(|company| company.settings.secret_variables());
        named.chain(standard).map(str::to_owned).chain(companys).collect()
    }

    pub(super) fn has_sinks(&self) -> bool {
        self.file.is_some() || self.endpoints().next().is_some()
    }

    fn endpoints(&self) -> impl Iterator<Item = &SinkEndpoint> {
        self.watchtower.iter().chain(self.otlp.as_ref().map(|otlp| &otlp.endpoint))
    }

    fn secrets(&self) -> impl Iterator<Item = &Secret> {
        let key = self.file.iter().filter_map(|file| Some(&file.signing.as_ref()?.0));
        key.chain(self.endpoints().filter_map(|endpoint| endpoint.token.as_ref()))
    }
}

pub(super) fn cursor_folder(store: &Path) -> PathBuf {
    suffixed(store, "-sinks")
}

#[derive(Debug, Clone)]
pub struct FileSettings {
    pub path: PathBuf,
    pub max_bytes: u64,
    pub(super) max_backups: u32,
    pub(super) signing: Option<(Secret, Algorithm)>,
}

impl FileSettings {
    pub(super) fn key(&self) -> Result<Option<ChainKey>, Error> {
        self.signing.as_ref().map(|(secret, algorithm)| ChainKey::read(secret, *algorithm)).transpose()
    }
}

#[derive(Debug, Clone, Default)]
pub(super) struct SinkEndpoint {
    /// `None` until the environment has had its say.
    pub url: Option<Url>,
    pub headers: HeaderMap,
    pub token: Option<Secret>,
    pub timeout: Option<Duration>,
    pub ca_file: Option<PathBuf>,
    /// The unix socket at which the URL is served.
    pub socket: Option<PathBuf>,
}

#[derive(Debug, Clone)]
pub(super) struct OtlpSettings {
    pub endpoint: SinkEndpoint,
    pub encoding: Option<Encoding>,
    pub resource: BTreeMap<String, String>,
    pub use_environment: bool,
}

/// It may hold a token, so neither its errors nor its `Debug` repeat it.
#[derive(Clone, derive_more::Debug)]
#[debug("{}", _0.host().unwrap_or_default())]
pub(super) struct Url(pub Uri);

impl Url {
    pub fn with_logs_path(self) -> Self {
        let query = self.0.query().map(|query| format!("?{query}")).unwrap_or_default();
        let mut parts = self.0.clone().into_parts();
        parts.path_and_query = format!("{}/v1/logs{query}", self.0.path().trim_end_matches('/')).parse().ok();
        Uri::from_parts(parts).map_or(self, Self)
    }
}

agentsh_policy::scalars!(Url);

impl FromStr for Url {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let on_the_web = |url: &Uri| {
            let host = url.host().unwrap_or_default();
            // A port that is not a number would quietly become the default one.
            let has_port = url.authority().is_some_and(|authority| !authority.as_str().ends_with(host));
            matches!(url.scheme_str(), Some("http" | "https"))
                && !host.is_empty()
                && has_port == url.port().is_some()
        };
        text.trim().parse().ok().filter(on_the_web).map(Self).ok_or("this is not an http or https URL")
    }
}

pub(super) fn header(name: &str, value: &str) -> Result<(HeaderName, HeaderValue), ValueError> {
    let name: HeaderName = name.parse().map_err(|_| "a header's name has a character that HTTP forbids")?;
    if ["content-length", "content-type", "content-encoding", "transfer-encoding"].contains(&name.as_str()) {
        return Err(ValueError::unusable("the header ", name.as_str(), "cannot be set"));
    }
    let mut value: HeaderValue = value
        .parse()
        .map_err(|_| ValueError::unusable("the header ", name.as_str(), "is not one line of text"))?;
    value.set_sensitive(true);
    Ok((name, value))
}
