//! One record in the OSV format.

use std::cmp::Ordering;

use agentsh_policy::packages::{Advisory, Ecosystem, Severity};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::versions;
use crate::package::{Package, tidy};

/// CWE's "embedded malicious code".
const MALICIOUS_CODE: &str = "CWE-506";

pub fn ecosystem_name(ecosystem: Ecosystem) -> &'static str {
    ["npm", "PyPI", "crates.io"][ecosystem as usize]
}

#[serde_with::skip_serializing_none]
#[derive(Serialize, Deserialize)]
pub struct OsvRecord {
    pub id: String,
    #[serde(skip_serializing)]
    modified: Option<String>,
    aliases: Option<Vec<String>>,
    summary: Option<String>,
    withdrawn: Option<String>,
    severity: Option<Vec<Score>>,
    affected: Option<Vec<Affected>>,
    database_specific: Option<Extras>,
}

/// What is used of the fields that each database adds. Their types are that database's choice.
#[serde_with::apply(Value => #[serde(skip_serializing_if = "Value::is_null")])]
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Extras {
    severity: Value,
    cwe_ids: Value,
    informational: Value,
    categories: Value,
}

/// Since 1970, from one of OSV's times.
pub fn seconds(time: &str) -> Option<i64> {
    let since = humantime::parse_rfc3339(time).ok()?.duration_since(std::time::UNIX_EPOCH).ok()?;
    Some(since.as_secs().cast_signed())
}

#[derive(Serialize, Deserialize)]
struct Score {
    score: String,
}

#[serde_with::skip_serializing_none]
#[derive(Serialize, Deserialize)]
struct Affected {
    #[serde(default)]
    package: OsvPackage,
    severity: Option<Vec<Score>>,
    ranges: Option<Vec<Range>>,
    versions: Option<Vec<String>>,
    database_specific: Option<Extras>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct OsvPackage {
    ecosystem: String,
    name: String,
}

#[derive(Serialize, Deserialize)]
struct Range {
    r#type: String,
    events: Vec<RangeEvent>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum RangeEvent {
    Introduced(String),
    Fixed(String),
    LastAffected(String),
    Limit(String),
}

impl Range {
    fn covers(&self, ecosystem: Ecosystem, version: &str) -> bool {
        let compare = |one: &str, other: &str| match (one, other) {
            ("0", "0") => Ordering::Equal,
            ("0", _) => Ordering::Less,
            (_, "0") => Ordering::Greater,
            _ => versions::compare(ecosystem, one, other),
        };
        let (mut bounds, mut limits) = (Vec::new(), Vec::new());
        for event in &self.events {
            // At one version, a fix ends the last range before another starts.
            match event {
                RangeEvent::Fixed(at) => bounds.push((at, 0)),
                RangeEvent::Introduced(at) => bounds.push((at, 1)),
                RangeEvent::LastAffected(at) => bounds.push((at, 2)),
                RangeEvent::Limit(at) => limits.push(at),
            }
        }
        let passed = bounds.into_iter().filter(|&(at, kind)| compare(at, version).then(kind.cmp(&1)).is_le());
        let latest = passed.max_by(|one, other| compare(one.0, other.0).then(one.1.cmp(&other.1)));
        latest.is_some_and(|(_, kind)| kind == 1)
            && (limits.is_empty() || limits.iter().any(|at| *at == "*" || compare(version, at).is_lt()))
    }
}

impl Affected {
    fn ecosystem(&self) -> Option<Ecosystem> {
        Ecosystem::ALL.into_iter().find(|&it| ecosystem_name(it) == self.package.ecosystem)
    }

    /// With no version, whether it covers them all.
    fn covers(&self, ecosystem: Ecosystem, version: Option<&str>) -> bool {
        let mut ranges = self.ranges.iter().flatten().filter(|range| range.r#type != "GIT");
        let Some(version) = version else {
            return ranges.any(
                |range| matches!(&range.events[..], [RangeEvent::Introduced(at)] if at == "0" || at == "0.0.0-0"),
            );
        };
        self.versions.iter().flatten().any(|listed| versions::compare(ecosystem, listed, version).is_eq())
            || ranges.any(|range| range.covers(ecosystem, version))
    }
}

fn rate(vector: &str) -> Option<Severity> {
    let score = vector.parse::<cvss::Cvss>().ok()?.score();
    let floors =
        [(9.0, Severity::Critical), (7.0, Severity::High), (4.0, Severity::Medium), (0.1, Severity::Low)];
    Some(
        floors
            .into_iter()
            .find(|&(floor, _)| score >= floor)
            .map_or(Severity::Info, |(_, severity)| severity),
    )
}

fn has(list: &Value, word: &str) -> bool {
    list.as_array().is_some_and(|list| list.iter().any(|it| it == word))
}

impl OsvRecord {
    pub fn modified(&self) -> i64 {
        self.modified.as_deref().and_then(seconds).unwrap_or(0)
    }

    /// Each package that it is about, with its name normalized.
    pub fn subjects(&self) -> impl Iterator<Item = (Ecosystem, String)> {
        let named = self.affected.iter().flatten();
        named.filter_map(|it| {
            it.ecosystem().map(|ecosystem| (ecosystem, ecosystem.normalize(&it.package.name)))
        })
    }

    fn about(&self, package: &Package) -> impl Iterator<Item = &Affected> {
        let (ecosystem, name) = (package.ecosystem, package.ecosystem.normalize(&package.name));
        let all = self.affected.iter().flatten();
        all.filter(move |it| {
            it.ecosystem() == Some(ecosystem) && ecosystem.normalize(&it.package.name) == name
        })
    }

    pub fn affects(&self, package: &Package) -> bool {
        self.about(package).any(|affected| affected.covers(package.ecosystem, package.version.as_deref()))
    }

    /// `None` if it has been withdrawn.
    pub fn advisory(&self, package: &Package) -> Option<Advisory> {
        let own = || self.about(package);
        let extras = || own().flat_map(|it| &it.database_specific);
        let scores = self.severity.iter().chain(own().flat_map(|it| &it.severity)).flatten();
        let stated = || self.database_specific.as_ref()?.severity.as_str()?.parse().ok();
        // RustSec's notes that a crate is unmaintained.
        let is_note = extras().any(|it| it.informational.is_string());
        let aliases: Vec<String> = self.aliases.iter().flatten().take(20).cloned().collect();
        self.withdrawn.is_none().then(|| Advisory {
            id: tidy(&self.id, 60),
            summary: tidy(self.summary.as_deref().unwrap_or_default(), 80),
            severity: (scores.filter_map(|it| rate(&it.score)).max().or_else(stated)).unwrap_or(if is_note {
                Severity::Info
            } else {
                Severity::Medium
            }),
            is_malware: aliases.iter().chain([&self.id]).any(|id| id.starts_with("MAL-"))
                || self.database_specific.iter().any(|it| has(&it.cwe_ids, MALICIOUS_CODE))
                || extras().any(|it| has(&it.categories, "malicious")),
            aliases,
        })
    }
}
