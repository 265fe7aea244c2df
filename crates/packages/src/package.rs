//! One package, as an install or a lock file has it.

use agentsh_policy::packages::{Ecosystem, Fact, PackageRef};
use serde::{Deserialize, Serialize};

/// npm's limit, and the longest of the three.
const MAX_NAME_BYTES: usize = 214;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Supply {
    /// The registry that is built into the client. Only such a name is known to be no secret.
    Public,
    /// The client's main registry, which may be a company's own.
    Registry,
    /// A second registry, a repository, a URL or a file. Its name is not for others to hear.
    Elsewhere,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, derive_more::Display)]
#[display("{}{}", tidy(name, MAX_NAME_BYTES), version.as_ref().map(|it| format!("@{}", tidy(it, 60))).unwrap_or_default())]
pub struct Package {
    pub ecosystem: Ecosystem,
    pub name: String,
    pub version: Option<String>,
    pub source: Supply,
    /// The command names it or adds it. Otherwise the project had it already.
    pub is_new: bool,
    pub licence: Option<String>,
    /// The host that a lock file says it comes from.
    #[serde(skip)]
    pub host: Option<String>,
    /// A person typed the name, and may have spelt it otherwise than its author.
    #[serde(skip)]
    pub is_typed: bool,
}

/// With its port. Empty if there is none.
pub(crate) fn host_of(url: &str) -> String {
    let authority = url.split_once("://").and_then(|(_, rest)| rest.split(['/', '?', '#']).next());
    authority.and_then(|it| it.rsplit('@').next()).unwrap_or_default().to_ascii_lowercase()
}

fn is_word(text: &str, punctuation: &[u8]) -> bool {
    (1..=MAX_NAME_BYTES).contains(&text.len())
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || punctuation.contains(&byte))
}

/// Others' text, made fit for one line of a terminal.
pub(crate) fn tidy(text: &str, limit: usize) -> String {
    let words = text
        .split(|it: char| it.is_whitespace() || agentsh_base::text::is_active(it))
        .filter(|it| !it.is_empty());
    let line = words.collect::<Vec<_>>().join(" ");
    line.char_indices().nth(limit).map_or_else(|| line.clone(), |(end, _)| format!("{}...", &line[..end]))
}

impl Package {
    pub fn new(ecosystem: Ecosystem, name: &str, version: Option<&str>, source: Supply) -> Self {
        // The services know a crate only as its author spelt it.
        let name = if ecosystem == Ecosystem::Pypi { ecosystem.normalize(name) } else { name.to_owned() };
        let version = version.map(str::to_owned);
        Self { ecosystem, name, version, source, is_new: false, licence: None, host: None, is_typed: false }
    }

    /// Reads `name`, `name@1.2.3` or `name[extra]==1.2.3`, with any range in place of the version.
    /// `None` for a path, a URL or a repository.
    pub fn named(ecosystem: Ecosystem, spec: &str) -> Option<Self> {
        let spec = spec.trim();
        let is_separator = |it: char| "@=<>!~[;( ".contains(it);
        let end = spec.char_indices().skip(1).find(|&(_, it)| is_separator(it)).map_or(spec.len(), |it| it.0);
        let (name, rest) = spec.split_at(end);
        if let Some(aliased) = rest.strip_prefix("@npm:").filter(|it| !it.contains("@npm:")) {
            return Self::named(ecosystem, aliased);
        }
        let bare = match name.strip_prefix('@').filter(|_| ecosystem == Ecosystem::Npm) {
            Some(scoped) => scoped.split_once('/').filter(|(scope, _)| is_word(scope, b"-_.~"))?.1,
            None => name,
        };
        let wanted = rest.split(';').next()?.rsplit(']').next()?.trim();
        let is_file = [".tgz", ".gz", ".whl", ".zip"].iter().any(|ending| name.ends_with(ending));
        if !is_word(bare, b"-_.") || name.starts_with(['.', '-']) || is_file || wanted.contains([':', '/']) {
            return None;
        }
        let version = wanted
            .strip_prefix("==")
            .or(wanted.strip_prefix('@'))
            .map(|it| it.trim_start_matches(['=', ' ']));
        let is_exact = |version: &&str| {
            let parts = version.split(['-', '+']).next().unwrap_or_default().split('.');
            let is_whole =
                parts.clone().count() == 3 && parts.clone().all(|part| part.parse::<u64>().is_ok());
            version.starts_with(|it: char| it.is_ascii_digit())
                && is_word(version, b".-+!_")
                && (is_whole || ecosystem == Ecosystem::Pypi)
        };
        let package = Self::new(ecosystem, name, version.filter(is_exact), Supply::Registry);
        // Of a name that is all separators, PyPI's spelling leaves nothing.
        (!package.name.is_empty()).then_some(Self { is_new: true, ..package })
    }

    /// Takes a licence from the package's own description, if that is an expression of known licences.
    pub(crate) fn licensed(self, text: Option<&str>) -> Self {
        let is_known = |text: &&str| Fact::Licence((*text).to_owned()).reason() == "license";
        Self { licence: text.filter(is_known).map(str::to_owned), ..self }
    }

    /// Whether a registry could have such a name and version.
    pub(crate) fn is_well_formed(&self) -> bool {
        is_word(&self.name, b"-_.~@/") && self.version.as_ref().is_none_or(|it| is_word(it, b".-+!_"))
    }

    pub(crate) fn subject(&self) -> PackageRef<'_> {
        PackageRef { ecosystem: self.ecosystem, name: &self.name, version: self.version.as_deref() }
    }

    /// What tells it from other packages, in a cache.
    pub(crate) fn key(&self) -> String {
        format!("{} {} {}", self.ecosystem.as_str(), self.name, self.version.as_deref().unwrap_or("*"))
    }
}
