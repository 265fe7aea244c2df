//! `repos` and `refs`. Servers differ in how they read a repository's path, and many ignore case, so
//! a rule that allows has to match every reading, and a rule that refuses only one.

use std::str::FromStr;
use std::sync::Arc;

use crate::glob::{Wildcard, expand_braces};
use crate::network::{Authority, Host, Request};
use crate::tree::PathTree;
use crate::{ValueError, paths};

/// A repository, as a request names it.
#[derive(Debug, Clone, derive_more::Display)]
#[display("{host}{}", String::from_utf8_lossy(without_suffix(path.as_bytes())))]
pub struct Repo {
    pub host: Host,
    path: String,
    /// The path as strict and as lax servers read it, without a closing `.git`.
    readings: Vec<Vec<u8>>,
}

/// `path` without its closing `.git`, which may be a name of its own.
fn without_suffix(path: &[u8]) -> &[u8] {
    let path = path.strip_suffix(b".git").unwrap_or(path);
    path.strip_suffix(b"/").unwrap_or(path)
}

impl Repo {
    /// `None` if there is no telling where `path` leads.
    pub fn new(host: Host, path: &str) -> Option<Self> {
        let path = Request::normalize(path).trim_end_matches('/').to_owned();
        let readings = Request { methods: Vec::new(), path: &path, service: None }.readings()?;
        let joined = readings.iter().map(|names| [b"/", names.join(&b'/').as_slice()].concat());
        Some(Self { host, readings: joined.map(|it| without_suffix(&it).to_vec()).collect(), path })
    }
}

/// A URL's authority without its login, and its path. The scheme may be left out.
fn split(text: &str) -> (&str, &str) {
    let text = text.trim();
    let text = text.split_once("://").map_or(text, |(_, rest)| rest);
    let (authority, path) = text.split_at(text.find('/').unwrap_or(text.len()));
    (authority.rsplit('@').next().unwrap_or_default(), path)
}

impl FromStr for Repo {
    type Err = ValueError;

    fn from_str(text: &str) -> Result<Self, ValueError> {
        let (authority, path) = split(text);
        let repo = authority.parse::<Authority>().ok().and_then(|it| Self::new(it.host, path));
        repo.ok_or_else(|| ValueError::malformed(text, "a repository such as git.example.com/team/app"))
    }
}

/// One alternative of a `repos` entry, as a pattern for the host and one for the path.
pub fn split_repo_pattern(text: &str) -> Result<(String, String), &'static str> {
    let (authority, path) = split(text);
    let is_port = |port: &str| port == "*" || port.parse::<u16>().is_ok();
    let host = match authority.rsplit_once(':') {
        Some((host, port)) if is_port(port) => host,
        Some(_) if !authority.ends_with(']') => return Err("write it as HOST/PATH"),
        _ => authority,
    };
    let path = String::from_utf8_lossy(without_suffix(path.trim_end_matches('/').as_bytes()));
    match (Host::parse(host), host, &*path) {
        (_, "", _) => Err("it must start with a host"),
        (_, _, path) if path.contains('%') => Err("write it without percent-encoding"),
        (_, "**", path) | (_, "*", path @ "") => Ok(("*".to_owned(), format!("/**{path}"))),
        (_, _, "") => Err("it names no repository; for all of a host's, add `/**`"),
        (Some(host), _, path) => Ok((host.to_string().replace('[', "\\["), path.to_owned())),
        (None, host, path) => Ok((host.trim_end_matches('.').to_ascii_lowercase(), path.to_owned())),
    }
}

#[derive(Debug)]
struct RefGlob {
    exact: PathTree<()>,
    /// In lower case.
    folded: PathTree<()>,
}

impl RefGlob {
    fn parse(text: &str) -> Result<Self, ValueError> {
        let tree = |text: &str| paths::parse(text.as_bytes()).map(PathTree::from_iter);
        Ok(Self { exact: tree(text)?, folded: tree(&text.to_ascii_lowercase())? })
    }
}

#[derive(Debug, Clone)]
pub(super) struct RepoPattern(Arc<[(Wildcard, RefGlob)]>);

crate::scalars!(RepoPattern, RefPattern);

impl FromStr for RepoPattern {
    type Err = ValueError;

    fn from_str(text: &str) -> Result<Self, ValueError> {
        let alternative = |text: &String| {
            let (host, path) = split_repo_pattern(text)?;
            Ok((Wildcard::parse(host.as_bytes())?, RefGlob::parse(&path)?))
        };
        let parsed = expand_braces(text).and_then(|all| all.iter().map(alternative).collect());
        parsed.map(Self).map_err(ValueError::within("repository", text))
    }
}

impl RepoPattern {
    fn paths_on(&self, host: &Host) -> impl Iterator<Item = &RefGlob> + use<'_> {
        let host = host.to_string();
        self.0.iter().filter(move |(hosts, _)| hosts.matches(host.as_bytes())).map(|(_, paths)| paths)
    }

    pub fn covers(&self, host: &Host) -> bool {
        self.paths_on(host).next().is_some()
    }

    pub fn hosts(&self) -> impl Iterator<Item = Host> {
        self.0.iter().filter_map(|(hosts, _)| Host::parse(str::from_utf8(&hosts.literal()?).ok()?))
    }

    pub fn matches(&self, repo: &Repo, refuses: bool) -> bool {
        let is_among = |paths: &RefGlob, reading: &[u8]| {
            // git tries `PATH.git/.git` too.
            let lower = reading.to_ascii_lowercase();
            let once = without_suffix(&lower);
            [lower.as_slice(), once, without_suffix(once)].iter().any(|path| paths.folded.contains(path))
        };
        self.paths_on(&repo.host).any(|paths| {
            if refuses {
                repo.readings.iter().any(|reading| is_among(paths, reading))
            } else {
                repo.readings.iter().all(|reading| paths.exact.contains(reading))
            }
        })
    }
}

#[derive(Debug, Clone)]
pub(super) struct RefPattern(Arc<[RefGlob]>);

impl FromStr for RefPattern {
    type Err = ValueError;

    fn from_str(text: &str) -> Result<Self, ValueError> {
        let alternative = |text: &String| match text.as_str() {
            "*" => RefGlob::parse("/**"),
            _ if text.starts_with("refs/") || text.starts_with("**") => RefGlob::parse(&format!("/{text}")),
            _ => Err(ValueError::ShortRef(text.clone())),
        };
        let parsed = expand_braces(text.trim()).and_then(|all| all.iter().map(alternative).collect());
        parsed.map(Self).map_err(ValueError::within("ref", text))
    }
}

impl RefPattern {
    pub fn matches(&self, name: &str, refuses: bool) -> bool {
        if refuses {
            let name = name.to_ascii_lowercase();
            self.0.iter().any(|it| it.folded.contains(name.as_bytes()))
        } else {
            self.0.iter().any(|it| it.exact.contains(name.as_bytes()))
        }
    }
}

/// Whether `name` lies beneath `refs/`, and passes `git check-ref-format`.
pub fn is_ref_name(name: &[u8]) -> bool {
    let is_part = |part: &[u8]| !part.is_empty() && !part.starts_with(b".") && !part.ends_with(b".lock");
    name.starts_with(b"refs/")
        && !name.ends_with(b".")
        && name.split(|&byte| byte == b'/').all(is_part)
        && !name.iter().any(|byte| byte.is_ascii_control() || b" ~^:?*[\\".contains(byte))
        && !name.windows(2).any(|pair| pair == b".." || pair == b"@{")
}
