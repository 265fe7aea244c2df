//! What can be known about a package, and the words that rules use for it.

use std::fmt::{self, Display};

use serde::{Deserialize, Serialize};

use crate::keywords;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Ecosystem {
    Npm,
    Pypi,
    Cargo,
}

impl Ecosystem {
    pub const ALL: [Self; 3] = [Self::Npm, Self::Pypi, Self::Cargo];

    pub fn as_str(self) -> &'static str {
        ["npm", "pypi", "cargo"][self as usize]
    }

    /// One spelling for all those that the registry takes to be the same name.
    pub fn normalize(self, name: &str) -> String {
        match self {
            Self::Npm => name.to_owned(),
            Self::Pypi => {
                let words = name.split(['-', '_', '.']).filter(|word| !word.is_empty());
                words.collect::<Vec<_>>().join("-").to_ascii_lowercase()
            }
            Self::Cargo => name.replace('_', "-").to_ascii_lowercase(),
        }
    }
}

keywords!(
    Ecosystem,
    "ecosystem",
    [("npm", Self::Npm), ("pypi", Self::Pypi), ("cargo", Self::Cargo), ("crates", Self::Cargo)]
);

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    Info,
    Low,
    #[default]
    Medium,
    High,
    Critical,
}

const SEVERITIES: [(&str, Severity); 6] = [
    ("info", Severity::Info),
    ("low", Severity::Low),
    ("medium", Severity::Medium),
    ("high", Severity::High),
    ("critical", Severity::Critical),
    ("moderate", Severity::Medium),
];

keywords!(Severity, "severity", SEVERITIES);

/// A published report of a vulnerability, or of malware.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Advisory {
    pub id: String,
    pub aliases: Vec<String>,
    pub summary: String,
    pub severity: Severity,
    pub is_malware: bool,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Fact {
    /// It would be installed. This is what a rule on names alone goes by.
    Wanted,
    /// The lock file did not have it before.
    New,
    Typosquat {
        of: String,
    },
    Advisory(Advisory),
    /// An SPDX expression, or whatever the package says in its place. Empty if it says nothing.
    Licence(String),
    Age {
        days: u32,
    },
    Scorecard(f32),
    NoProvenance,
}

/// A `finding_type`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum FactKind {
    Vulnerability,
    Licence,
    Provenance,
    Reputation,
    Malware,
    /// One kind of `Reputation`.
    Typosquat,
}

const KINDS: [(&str, FactKind); 6] = [
    ("vulnerability", FactKind::Vulnerability),
    ("license", FactKind::Licence),
    ("provenance", FactKind::Provenance),
    ("reputation", FactKind::Reputation),
    ("malware", FactKind::Malware),
    ("typosquat", FactKind::Typosquat),
];

keywords!(FactKind, "finding type", KINDS);

pub(super) const REASONS: [&str; 6] =
    ["typosquat", "new_package", "package_too_new", "low_scorecard", "license_unknown", "no_provenance"];

impl Fact {
    pub(super) fn kind(&self) -> Option<FactKind> {
        Some(match self {
            Self::Wanted => return None,
            Self::Advisory(advisory) if advisory.is_malware => FactKind::Malware,
            Self::Advisory(_) => FactKind::Vulnerability,
            Self::Licence(_) => FactKind::Licence,
            Self::NoProvenance => FactKind::Provenance,
            Self::New | Self::Typosquat { .. } | Self::Age { .. } | Self::Scorecard(_) => {
                FactKind::Reputation
            }
        })
    }

    pub fn finding_type(&self) -> &'static str {
        self.kind().map_or("name", |kind| KINDS[kind as usize].0)
    }

    /// The word for it in `reasons`.
    pub fn reason(&self) -> &str {
        match self {
            Self::Wanted => "name",
            Self::New => "new_package",
            Self::Typosquat { .. } => "typosquat",
            Self::Advisory(advisory) => &advisory.id,
            Self::Licence(text) if super::licences::is_known(text) => "license",
            Self::Licence(_) => "license_unknown",
            Self::Age { .. } => "package_too_new",
            Self::Scorecard(_) => "low_scorecard",
            Self::NoProvenance => "no_provenance",
        }
    }

    pub fn severity(&self) -> Severity {
        match self {
            Self::Advisory(advisory) if advisory.is_malware => Severity::Critical,
            Self::Advisory(advisory) => advisory.severity,
            Self::Typosquat { .. } => Severity::High,
            Self::Age { .. } => Severity::Medium,
            Self::Scorecard(_) | Self::Licence(_) => Severity::Low,
            Self::Wanted | Self::New | Self::NoProvenance => Severity::Info,
        }
    }
}

/// Reads on from the package's name.
impl Display for Fact {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Wanted => f.write_str("matches by name"),
            Self::New => f.write_str("is new to the project"),
            Self::Typosquat { of } => write!(f, "looks like a typosquat (did you mean {of}?)"),
            Self::Advisory(Advisory { id, is_malware: true, .. }) => write!(f, "is malware ({id})"),
            Self::Advisory(Advisory { id, severity, summary, .. }) => {
                write!(f, "has the {} advisory {id}", SEVERITIES[*severity as usize].0)?;
                if summary.is_empty() { Ok(()) } else { write!(f, " ({summary})") }
            }
            Self::Licence(text) if text.is_empty() => f.write_str("names no licence"),
            Self::Licence(text) => write!(f, "has the licence {text}"),
            Self::Age { days: 0 } => f.write_str("was published less than a day ago"),
            Self::Age { days: 1 } => f.write_str("was published a day ago"),
            Self::Age { days } => write!(f, "was published {days} days ago"),
            Self::Scorecard(score) => write!(f, "has a scorecard of {score:.1} out of 10"),
            Self::NoProvenance => f.write_str("has no verified provenance"),
        }
    }
}
