//! Where a service's secret comes from and where it goes. The secret itself is never in a policy.

use std::str::FromStr;

use super::written;
use crate::load::{Compiler, Layer};
use crate::rule::Origin;
use crate::{LoadError, ValueError};

const SLOT: &str = "{{secret}}";
/// Fewer random characters could turn up by chance.
const RANDOM_LENGTHS: std::ops::RangeInclusive<usize> = 8..=1024;
/// They say where a request goes and where it ends.
const RESERVED_HEADERS: [&str; 5] = ["host", "content-length", "transfer-encoding", "connection", "upgrade"];

#[derive(Debug, Clone, Copy)]
pub(crate) enum ProviderKind {
    Variable,
    File,
    Command,
}

crate::scalars!(ProviderKind, Placeholder);

impl FromStr for ProviderKind {
    type Err = ValueError;

    fn from_str(word: &str) -> Result<Self, ValueError> {
        match word.to_ascii_lowercase().as_str() {
            "env" => Ok(Self::Variable),
            "file" => Ok(Self::File),
            "command" => Ok(Self::Command),
            _ => Err(ValueError::unsupported(
                "provider of type ",
                word,
                "; use `env`, `file`, or `command` with that store's client",
            )),
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, derive_more::Display)]
pub enum SecretSource {
    /// In the daemon's environment.
    #[display("the variable {_0}")]
    Variable(String),
    /// An absolute path.
    #[display("the file {_0}")]
    File(String),
    /// One that was written with `~`. The user chooses where that leads.
    #[display("the file {_0}")]
    HomeFile(String),
    /// A program and its arguments.
    #[display("the command {}", _0.first().map_or("", String::as_str))]
    Command(Vec<String>),
}

/// The shape of a placeholder.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Placeholder {
    pub prefix: String,
    /// How many random letters and digits follow.
    pub random: usize,
    pub suffix: String,
}

impl FromStr for Placeholder {
    type Err = ValueError;

    fn from_str(text: &str) -> Result<Self, ValueError> {
        let parts = || {
            let (prefix, rest) = text.split_once("{rand:")?;
            let (count, suffix) = rest.split_once('}')?;
            let random = count.parse().ok().filter(|count| RANDOM_LENGTHS.contains(count))?;
            let is_plain = text.bytes().all(|byte| byte.is_ascii_graphic()) && !suffix.contains('{');
            is_plain.then(|| Self { prefix: prefix.to_owned(), random, suffix: suffix.to_owned() })
        };
        parts().ok_or_else(|| "a format has one `{rand:N}`, N from 8 to 1024, as in `key_{rand:36}`".into())
    }
}

#[derive(Debug, Clone)]
pub enum Injection {
    /// This header is set on every request.
    Header { name: String, before: String, after: String },
    /// The secret takes the placeholder's place in the client's own `Authorization`.
    Authorization,
}

#[derive(Debug, Clone)]
pub struct Credential {
    pub source: SecretSource,
    /// Where the source is written, which is in `providers` if the service names one.
    pub origin: Origin,
    pub format: Placeholder,
    /// Holds the placeholder in the session.
    pub variable: String,
    pub injection: Injection,
    pub scrub_response: bool,
}

pub(super) fn check_variable(name: &str) -> Result<String, ValueError> {
    let is_name = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
        && name.starts_with(|first: char| !first.is_ascii_digit());
    if is_name { Ok(name.to_owned()) } else { Err(ValueError::malformed(name, "the name of a variable")) }
}

fn file(compiler: &Compiler<'_>, path: &str) -> Result<SecretSource, ValueError> {
    let home = compiler.context.homes.first().map(|home| String::from_utf8_lossy(home)).unwrap_or_default();
    match path.strip_prefix("~/") {
        Some(rest) => Ok(SecretSource::HomeFile(format!("{home}/{rest}"))),
        None if path.starts_with('/') => Ok(SecretSource::File(path.to_owned())),
        None => Err("the path of a secret must start with `/` or `~/`".into()),
    }
}

fn provided(
    compiler: &Compiler<'_>,
    provider: &written::ProviderSection,
) -> Result<SecretSource, ValueError> {
    if let Some(key) = provider.unknown.keys().next() {
        return Err(ValueError::unknown("key", key, &["type", "variable", "path", "command"]));
    }
    match (provider.kind.0, &provider.variable, &provider.path, &provider.command) {
        (ProviderKind::Variable, Some(name), None, None) => check_variable(name).map(SecretSource::Variable),
        (ProviderKind::File, None, Some(path), None) => file(compiler, path),
        (ProviderKind::Command, None, None, Some(words)) if !words.0.is_empty() => {
            Ok(SecretSource::Command(words.values().cloned().collect()))
        }
        _ => Err("`env` takes `variable`, `file` takes `path`, and `command` takes `command`".into()),
    }
}

pub(super) struct SecretProvider<'a> {
    name: &'a str,
    system: bool,
    source: SecretSource,
    origin: Origin,
}

pub(super) fn providers<'a>(compiler: &Compiler<'a>) -> Result<Vec<SecretProvider<'a>>, LoadError> {
    let mut providers = Vec::new();
    for layer in compiler.layers {
        for (name, written) in layer.document.providers.iter().flatten() {
            let line = written.line;
            let source = provided(compiler, &written.value)
                .map_err(|cause| layer.error(line, format!("provider {name}: {cause}")))?;
            providers.push(SecretProvider { name, system: layer.system, source, origin: layer.origin(line) });
        }
    }
    Ok(providers)
}

fn injection(header: &written::InjectedHeader) -> Result<Injection, ValueError> {
    let name = header.name.to_ascii_lowercase();
    let is_token = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
    if name.is_empty() || !is_token || RESERVED_HEADERS.contains(&name.as_str()) {
        return Err(ValueError::unusable("the header ", &header.name, "cannot carry a secret"));
    }
    match header.template.split_once(SLOT) {
        Some((before, after)) if !after.contains(SLOT) && !header.template.contains(char::is_control) => {
            Ok(Injection::Header { name, before: before.to_owned(), after: after.to_owned() })
        }
        _ => Err("`template` must be one line with one `{{secret}}`".into()),
    }
}

/// `stem` starts the names of the service's variables.
pub(super) fn credential(
    compiler: &Compiler<'_>,
    providers: &[SecretProvider<'_>],
    (layer, service): (&Layer, &written::HttpService),
    stem: &str,
) -> Result<Option<Credential>, ValueError> {
    let Some(secret) = &service.secret else {
        let is_used = service.inject.is_some() || service.scrub_response.is_some_and(|flag| flag.0.0);
        return if is_used { Err("`inject` and `scrub_response` need `secret`".into()) } else { Ok(None) };
    };
    let here = layer.origin(service.name.line);
    // The reference is not repeated in an error, in case it is the secret itself.
    let (source, origin) = match secret.reference.split_once("://") {
        Some(("env", name)) => (SecretSource::Variable(check_variable(name)?), here),
        Some(("file", path)) => (file(compiler, path)?, here),
        Some((scheme, _)) => {
            return Err(ValueError::unsupported("provider of type ", scheme, "; use `env://` or `file://`"));
        }
        // The operator's providers are not for a session's policy to borrow, nor to replace.
        None => providers
            .iter()
            .find(|provider| provider.name == secret.reference && provider.system == layer.system)
            .map(|provider| (provider.source.clone(), provider.origin.clone()))
            .ok_or("`secret.ref` must be `env://NAME`, `file:///PATH` or a name in `providers`")?,
    };
    let variable = match (&secret.expose_as, &source) {
        (Some(name), _) | (None, SecretSource::Variable(name)) => check_variable(name)?,
        (None, _) => check_variable(&format!("{stem}_TOKEN"))?,
    };
    let usual =
        || Placeholder { prefix: "agentsh-placeholder-".to_owned(), random: 16, suffix: String::new() };
    Ok(Some(Credential {
        source,
        origin,
        variable,
        format: secret.format.clone().map_or_else(usual, |format| format.0),
        injection: service
            .inject
            .as_ref()
            .map_or(Ok(Injection::Authorization), |it| injection(&it.header))?,
        scrub_response: service.scrub_response.is_none_or(|flag| flag.0.0),
    }))
}
