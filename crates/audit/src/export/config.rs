//! The `audit` and `watchtower` sections of the daemon's config.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;

use agentsh_policy::ValueError;
use agentsh_policy::yaml::{Count, Either, Flag, Inert, Span, Spanned, Word, keyword, line};
use schemars::JsonSchema;
use serde::Deserialize;

use super::chain::{Algorithm, Secret};
use super::head::MAX_BACKUPS;
use super::otlp::Encoding;
use super::provenance::Provenance;
use super::settings::{AuditSettings, FileSettings, OtlpSettings, SinkEndpoint, Url, header};
use crate::Retention;

const DEFAULT_FILE: &str = "audit.jsonl";
const DEFAULT_FILE_MB: u32 = 50;
const DEFAULT_BACKUPS: u32 = 3;

/// A key without effect: its line, its name, and why.
pub type InertKey = (u64, &'static str, &'static str);
/// A line and what is wrong with it.
type Fault = (u64, String);

type Given<T> = Option<Spanned<T>>;

fn flag(key: &Given<Word<Flag>>) -> Option<bool> {
    key.as_ref().map(|key| key.value.0.0)
}

agentsh_policy::sections! {
    /// The `audit` section.
    pub struct AuditConfig {
        enabled: Given<Word<Flag>>,
        // Where the TypeScript SDK puts the keys of `storage`.
        sqlite_path: Given<PathBuf>,
        batch_size: Inert,
        flush_interval: Inert,
        channel_size: Inert,
        include: Inert,
        storage: Storage,
        output: Given<PathBuf>,
        rotation: Given<Rotation>,
        integrity: Given<IntegritySection>,
        encryption: Encryption,
        otlp: Given<OtlpSection>,
        host: Option<String>,
        image: Option<String>,
    }
    struct Storage {
        sqlite_path: Option<PathBuf>,
        max_size_mb: Option<Word<Count>>,
        max_age: Option<Word<Span>>,
        batch_size: Inert,
        flush_interval: Inert,
        channel_size: Inert,
    }
    struct Rotation {
        max_size_mb: Given<Word<Count>>,
        max_backups: Given<Word<Count>>,
        max_age_days: Inert,
        compress: Inert,
    }
    struct IntegritySection {
        enabled: Given<Word<Flag>>,
        algorithm: Word<Algorithm>,
        key_source: Given<Word<KeySource>>,
        key_file: Option<PathBuf>,
        key_env: Option<String>,
        aws_kms: Inert,
        azure_keyvault: Inert,
        hashicorp_vault: Inert,
        gcp_kms: Inert,
    }
    struct OtlpSection {
        enabled: Given<Word<Flag>>,
        endpoint: Option<Word<Url>>,
        protocol: Option<Word<Encoding>>,
        resource: BTreeMap<String, String>,
        use_environment: Word<Flag>,
        headers: BTreeMap<String, String>,
        token_file: Option<PathBuf>,
        token_env: Option<String>,
        timeout: Option<Word<Span>>,
        ca_file: Option<PathBuf>,
    }
    struct Receiver {
        enabled: Given<Word<Flag>>,
        url: Option<Word<Url>>,
        headers: BTreeMap<String, String>,
        token_file: Option<PathBuf>,
        token_env: Option<String>,
        timeout: Option<Word<Span>>,
        ca_file: Option<PathBuf>,
    }
}

/// Its other keys mean nothing while it is off, and it cannot be on.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default)]
struct Encryption {
    enabled: Given<Word<Flag>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum KeySource {
    File,
    Variable,
    Service(&'static str),
}

const KEY_SERVICES: [&str; 4] = ["aws_kms", "azure_keyvault", "hashicorp_vault", "gcp_kms"];

agentsh_policy::scalars!(KeySource);

impl FromStr for KeySource {
    type Err = ValueError;

    fn from_str(word: &str) -> Result<Self, ValueError> {
        match KEY_SERVICES.into_iter().find(|name| name.eq_ignore_ascii_case(word)) {
            Some(name) => Ok(Self::Service(name)),
            None => keyword("key source", word, &[("file", Self::File), ("env", Self::Variable)]),
        }
    }
}

/// The `watchtower` section: a URL, or a map with `url`.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(transparent)]
pub struct Watchtower(Given<Either<Word<Url>, Receiver>>);

impl AuditConfig {
    /// Checks the two sections, anchors their relative paths in `folder`, and lists the keys that have
    /// no effect. An error comes with its line. It reads no file and no variable.
    pub fn settle(
        self,
        watchtower: Watchtower,
        folder: &Path,
        default_store: &Path,
    ) -> Result<(AuditSettings, Vec<InertKey>), (u64, String)> {
        if let Some(key) = self.encryption.enabled.as_ref().filter(|key| key.value.0.0) {
            return Err((key.line, "this build cannot honour `audit.encryption`".to_owned()));
        }
        let named = self.storage.sqlite_path.as_ref().or(self.sqlite_path.as_ref().map(|path| &path.value));
        let store = named.map_or(default_store.to_owned(), |path| folder.join(path));
        let file = self.file(folder, &store)?;
        let notices = self.without_effect(file.is_some());
        let retention = Retention {
            max_bytes: self.storage.max_size_mb.map(|size| u64::from(size.0.0) << 20),
            max_age: self.storage.max_age.map(|age| age.0.0),
        };
        let receiver = |written| match written {
            Either::Short(url) => Receiver { url: Some(url), ..Receiver::default() },
            Either::Long(receiver) => receiver,
        };
        let watchtower =
            within(watchtower.0, "watchtower", |written| match receiver(written).settle(folder)? {
                Some(SinkEndpoint { url: None, .. }) => Err("it needs a `url`".into()),
                endpoint => Ok(endpoint),
            })?;
        let otlp = within(self.otlp, "audit.otlp", |otlp| otlp.settle(folder))?;
        let [host, image] = [self.host, self.image].map(|name| name.filter(|name| !name.is_empty()));
        let provenance = Provenance { host, image };
        Ok((AuditSettings { store, retention, file, watchtower, otlp, provenance, company: None }, notices))
    }

    fn file(&self, folder: &Path, store: &Path) -> Result<Option<FileSettings>, Fault> {
        let signing = self.integrity.as_ref().map(|section| section.value.settle(section.line, folder));
        let signing = signing.transpose()?.flatten();
        let path = match &self.output {
            Some(Spanned { value, line, .. }) => {
                let is_stream = ["stdout", "stderr"].iter().any(|name| value == Path::new(name));
                if is_stream || value.file_name().is_none() || folder.join(value) == store {
                    return Err((*line, "`audit.output` must name a file of its own".to_owned()));
                }
                folder.join(value)
            }
            None if signing.is_some() => store.with_file_name(DEFAULT_FILE),
            None => return Ok(None),
        };
        let count = |name, key: fn(&Rotation) -> &Given<Word<Count>>, default, max| match self
            .rotation
            .as_ref()
            .and_then(|it| key(&it.value).as_ref())
        {
            Some(key) if !(1..=max).contains(&key.value.0.0) => {
                Err((key.line, format!("`audit.rotation.{name}` must be from 1 to {max}")))
            }
            key => Ok(key.map_or(default, |key| key.value.0.0)),
        };
        let size = count("max_size_mb", |it| &it.max_size_mb, DEFAULT_FILE_MB, 1 << 20)?;
        let max_backups = count("max_backups", |it| &it.max_backups, DEFAULT_BACKUPS, MAX_BACKUPS)?;
        Ok(Some(FileSettings { path, max_bytes: u64::from(size) << 20, max_backups, signing }))
    }

    fn without_effect(&self, has_file: bool) -> Vec<InertKey> {
        const FIXED: &str = "events are written within 50 ms, and up to 65,536 can wait";
        let rotation =
            |key: fn(&Rotation) -> &Inert| line(key(&self.rotation.as_ref().filter(|_| has_file)?.value));
        let keys = [
            (
                line(&self.include),
                "audit.include",
                "commands and all decisions but a plain allow are always logged",
            ),
            (
                line(&self.enabled).filter(|_| flag(&self.enabled) == Some(false)),
                "audit.enabled",
                "the log is always on",
            ),
            (
                line(&self.sqlite_path).filter(|_| self.storage.sqlite_path.is_some()),
                "audit.sqlite_path",
                "`audit.storage.sqlite_path` is set too",
            ),
            (line(&self.batch_size), "audit.batch_size", FIXED),
            (line(&self.flush_interval), "audit.flush_interval", FIXED),
            (line(&self.channel_size), "audit.channel_size", FIXED),
            (line(&self.storage.batch_size), "audit.storage.batch_size", FIXED),
            (line(&self.storage.flush_interval), "audit.storage.flush_interval", FIXED),
            (line(&self.storage.channel_size), "audit.storage.channel_size", FIXED),
            (line(&self.rotation).filter(|_| !has_file), "audit.rotation", "there is no `audit.output`"),
            (
                rotation(|keys| &keys.max_age_days),
                "audit.rotation.max_age_days",
                "files are kept by size and number",
            ),
            (rotation(|keys| &keys.compress), "audit.rotation.compress", "rotated files stay plain text"),
        ];
        keys.into_iter().filter_map(|(line, key, why)| Some((line?, key, why))).collect()
    }
}

/// Settles a section if it is there, and gives an error the section's line and name.
fn within<S, T>(
    section: Given<S>,
    name: &str,
    settle: impl FnOnce(S) -> Result<Option<T>, ValueError>,
) -> Result<Option<T>, Fault> {
    let Some(Spanned { value, line, .. }) = section else { return Ok(None) };
    settle(value).map_err(|cause| (line, format!("`{name}`: {cause}")))
}

impl IntegritySection {
    /// A section that is there is on, unless it says otherwise.
    fn settle(&self, at: u64, folder: &Path) -> Result<Option<(Secret, Algorithm)>, Fault> {
        if flag(&self.enabled) == Some(false) {
            return Ok(None);
        }
        let source = self.key_source.as_ref().map(|source| source.value.0);
        let blocks = [&self.aws_kms, &self.azure_keyvault, &self.hashicorp_vault, &self.gcp_kms];
        let service = match source {
            Some(KeySource::Service(name)) => line(&self.key_source).zip(Some(name)),
            _ => blocks.into_iter().zip(KEY_SERVICES).find_map(|(block, name)| Some((line(block)?, name))),
        };
        if let Some((line, name)) = service {
            return Err((
                line,
                format!("this build cannot get the audit key from `{name}`; use `key_file` or `key_env`"),
            ));
        }
        let file = self.key_file.as_deref().filter(|_| source != Some(KeySource::Variable));
        let variable = self.key_env.clone().filter(|_| source != Some(KeySource::File));
        let secret = match (file, variable) {
            (Some(path), None) => Secret::File(folder.join(path)),
            (None, Some(name)) => Secret::Variable(name),
            _ => {
                let cause = "`audit.integrity` needs one of `key_file` and `key_env`, to match `key_source` if that is set";
                return Err((at, cause.to_owned()));
            }
        };
        Ok(Some((secret, self.algorithm.0)))
    }
}

impl Receiver {
    fn settle(self, folder: &Path) -> Result<Option<SinkEndpoint>, ValueError> {
        if flag(&self.enabled) == Some(false) {
            return Ok(None);
        }
        let token = match (self.token_file, self.token_env) {
            (Some(_), Some(_)) => return Err("give `token_file` or `token_env`, not both".into()),
            (file, variable) => {
                file.map(|path| Secret::File(folder.join(path))).or(variable.map(Secret::Variable))
            }
        };
        let timeout = self.timeout.map(|timeout| timeout.0.0);
        if timeout == Some(Duration::ZERO) {
            return Err("`timeout` cannot be zero".into());
        }
        Ok(Some(SinkEndpoint {
            url: self.url.map(|url| url.0),
            headers: self
                .headers
                .iter()
                .map(|(name, value)| header(name, value))
                .collect::<Result<_, _>>()?,
            token,
            timeout,
            socket: None,
            ca_file: self.ca_file.map(|path| folder.join(path)),
        }))
    }
}

impl OtlpSection {
    fn settle(self, folder: &Path) -> Result<Option<OtlpSettings>, ValueError> {
        let Self { enabled, headers, token_file, token_env, timeout, ca_file, .. } = self;
        let complete = |url: Url| if url.0.path().ends_with("/v1/logs") { url } else { url.with_logs_path() };
        let url = self.endpoint.map(|url| Word(complete(url.0)));
        let receiver = Receiver { enabled, url, headers, token_file, token_env, timeout, ca_file };
        let Some(endpoint) = receiver.settle(folder)? else { return Ok(None) };
        let use_environment = self.use_environment.0.0;
        if endpoint.url.is_none() && !use_environment {
            return Err("it needs an `endpoint`, or `use_environment: true`".into());
        }
        let encoding = self.protocol.map(|protocol| protocol.0);
        Ok(Some(OtlpSettings { endpoint, encoding, resource: self.resource, use_environment }))
    }
}
