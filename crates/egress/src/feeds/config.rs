//! The `threat_feeds` section of the daemon's config.

use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;

use agentsh_policy::glob::Wildcard;
use agentsh_policy::yaml::{Flag, List, Span, Word, Words};
use agentsh_policy::{Decision, ValueError, keywords};
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer};
use ureq::http::{HeaderName, Uri};

use super::list::FeedFormat;
use super::names::{MAX_NAME, canonical, is_name_byte, with_parents};

const DEFAULT_INTERVAL: Duration = Duration::from_secs(6 * 3600);
/// Each has a task, and a thread while it is refreshed.
const MAX_FEEDS: usize = 256;

#[derive(Debug, Clone, Default, Deserialize, JsonSchema)]
#[serde(from = "FeedsSection")]
#[schemars(with = "FeedsSection")]
pub struct FeedsConfig {
    /// Where downloads are kept between runs. While it is empty, they are not kept.
    pub cache_dir: PathBuf,
    /// Nothing is read or fetched before the first look-up.
    pub is_on_demand: bool,
    pub(super) allowlist: Vec<Allowed>,
    pub(super) feeds: Vec<FeedConfig>,
}

impl FeedsConfig {
    /// No feed is listed, or the section is turned off.
    pub fn is_empty(&self) -> bool {
        self.feeds.is_empty()
    }

    /// Puts the feeds of `other` before these, and its allowlist in the place of this one.
    pub fn put_under(&mut self, other: &Self) {
        self.feeds.splice(..0, other.feeds.iter().cloned());
        self.allowlist.clone_from(&other.allowlist);
    }

    /// Makes the paths of local feeds relative to `folder`.
    pub fn anchor(&mut self, folder: &Path) {
        for feed in &mut self.feeds {
            if let Location::File(path) = &mut feed.location {
                *path = folder.join(&*path);
            }
        }
    }

    /// The variables that hold the feeds' keys, which no session is given.
    pub fn secret_variables(&self) -> impl Iterator<Item = &str> {
        self.feeds.iter().filter_map(|feed| Some(feed.key.as_ref()?.variable.as_str()))
    }

    /// The local feeds, which a session must not be able to edit.
    pub fn files(&self) -> impl Iterator<Item = &Path> {
        self.feeds.iter().filter_map(|feed| match &feed.location {
            Location::File(path) => Some(path.as_path()),
            Location::Url(_) => None,
        })
    }
}

#[derive(Debug, Clone)]
pub(super) struct FeedConfig {
    pub name: String,
    pub location: Location,
    pub format: FeedFormat,
    pub interval: Duration,
    pub action: Decision,
    pub key: Option<FeedKey>,
}

#[derive(Debug, Clone)]
pub(super) struct FeedKey {
    pub variable: String,
    pub place: KeyPlace,
}

#[derive(Debug, Clone)]
pub(super) enum KeyPlace {
    Header(HeaderName),
    /// In the URL's query.
    Parameter(String),
}

#[derive(Debug, Clone)]
pub(super) enum Location {
    Url(Uri),
    File(PathBuf),
}

agentsh_policy::scalars!(Location, Allowed, Interval);

impl FromStr for Location {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if let Some(path) = text.trim().strip_prefix("file://") {
            return Ok(Self::File(path.into()));
        }
        let on_the_web = |url: &Uri| {
            matches!(url.scheme_str(), Some("http" | "https"))
                && url.host().is_some_and(|host| !host.is_empty())
        };
        // The message leaves the URL out, because it may hold an access key.
        let url = text.trim().parse().ok().filter(on_the_web);
        url.map(Self::Url).ok_or("this is not an http or https URL; for a path, use `file`")
    }
}

/// An entry of the allowlist.
#[derive(Debug, Clone)]
pub(super) struct Allowed(Wildcard);

impl Allowed {
    pub fn covers(&self, name: &str) -> bool {
        with_parents(name).any(|name| self.0.matches(name.as_bytes()))
    }
}

impl FromStr for Allowed {
    type Err = ValueError;

    fn from_str(text: &str) -> Result<Self, ValueError> {
        let pattern = canonical(text.trim());
        if pattern.len() > MAX_NAME {
            return Err(ValueError::within("name", text)(ValueError::over(
                "it is longer than",
                MAX_NAME,
                "bytes",
            )));
        }
        let is_label = |label: &str| {
            !label.is_empty() && label.bytes().all(|byte| is_name_byte(byte) || b"*?".contains(&byte))
        };
        let glob = Wildcard::parse(pattern.as_bytes()).ok().filter(|_| pattern.split('.').all(is_label));
        glob.map(Self)
            .ok_or_else(|| ValueError::malformed(text, "a host name or a pattern such as *.example.com"))
    }
}

struct FeedAction(Decision);

keywords!(FeedAction, "action", [("deny", Decision::Deny), ("audit", Decision::Audit)], Self);

struct Interval(Duration);

impl FromStr for Interval {
    type Err = ValueError;

    fn from_str(word: &str) -> Result<Self, ValueError> {
        let Span(interval) = word.parse()?;
        if interval < Duration::from_secs(1) {
            return Err(ValueError::unusable(
                "",
                word,
                "is too short; a feed is refreshed at most once a second",
            ));
        }
        Ok(Self(interval))
    }
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
struct FeedsSection {
    enabled: Option<Word<Flag>>,
    action: Option<Word<FeedAction>>,
    allowlist: Words<Allowed>,
    sync_interval: Option<Word<Interval>>,
    #[schemars(with = "List<FeedEntry>")]
    feeds: FeedEntries,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct FeedEntry {
    name: Word<String>,
    url: Option<Word<Location>>,
    file: Option<Word<PathBuf>>,
    format: Word<FeedFormat>,
    refresh_interval: Option<Word<Interval>>,
    key_env: Option<Word<String>>,
    key_header: Option<Word<HeaderName>>,
    key_parameter: Option<Word<String>>,
    action: Option<Word<FeedAction>>,
}

/// Checked while `feeds` is being read, so that an error has that key's line.
#[derive(Default)]
struct FeedEntries(Vec<(Location, FeedEntry)>);

impl<'de> Deserialize<'de> for FeedEntries {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        List::of_at_most(MAX_FEEDS, "feeds", deserializer)?.try_into().map_err(serde::de::Error::custom)
    }
}

impl TryFrom<List<FeedEntry>> for FeedEntries {
    type Error = ValueError;

    fn try_from(List(written): List<FeedEntry>) -> Result<Self, ValueError> {
        let mut entries: Vec<(Location, FeedEntry)> = Vec::new();
        for mut entry in written {
            let Word(name) = &entry.name;
            // The name goes into denial notes and HTTP headers.
            if name.trim().is_empty() || name.contains(char::is_control) {
                return Err(ValueError::unusable(
                    "",
                    &name.escape_debug().to_string(),
                    "cannot be the name of a feed",
                ));
            }
            if entries.iter().any(|(_, earlier)| earlier.name.0 == *name) {
                return Err(ValueError::unusable("two feeds are named ", name, ""));
            }
            let location = match (entry.url.take(), entry.file.take()) {
                (Some(Word(location)), None) => location,
                (None, Some(Word(path))) => Location::File(path),
                _ => return Err(ValueError::unusable("feed ", name, "needs either `url` or `file`")),
            };
            let places = usize::from(entry.key_header.is_some()) + usize::from(entry.key_parameter.is_some());
            let can_have_key = entry.key_env.is_some() && matches!(location, Location::Url(_));
            if (places > 0 || entry.key_env.is_some()) && (places != 1 || !can_have_key) {
                return Err(ValueError::unusable(
                    "for a key, feed ",
                    name,
                    "needs `url`, `key_env`, and either `key_header` or `key_parameter`",
                ));
            }
            entries.push((location, entry));
        }
        Ok(Self(entries))
    }
}

impl From<FeedsSection> for FeedsConfig {
    fn from(section: FeedsSection) -> Self {
        if matches!(section.enabled, Some(Word(Flag(false)))) {
            return Self::default();
        }
        let action = section.action.map_or(Decision::Deny, |word| word.0.0);
        let interval = section.sync_interval.map_or(DEFAULT_INTERVAL, |word| word.0.0);
        let feeds = section.feeds.0.into_iter().map(|(location, entry)| FeedConfig {
            name: entry.name.0,
            location,
            key: (entry.key_header.map(|it| KeyPlace::Header(it.0)))
                .or(entry.key_parameter.map(|it| KeyPlace::Parameter(it.0)))
                .zip(entry.key_env)
                .map(|(place, Word(variable))| FeedKey { variable, place }),
            format: entry.format.0,
            interval: entry.refresh_interval.map_or(interval, |word| word.0.0),
            action: entry.action.map_or(action, |word| word.0.0),
        });
        let allowlist = section.allowlist.values().cloned().collect();
        Self { cache_dir: PathBuf::new(), is_on_demand: false, allowlist, feeds: feeds.collect() }
    }
}
