//! The lock files that are a TOML table for each package: cargo's, uv's, poetry's and Python's own.

use std::collections::HashMap;

use agentsh_policy::packages::Ecosystem;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::bounds;
use crate::LockError;
use crate::package::{Package, Supply, host_of};

#[derive(Deserialize)]
struct TomlLock<S> {
    #[serde(default = "Vec::new")]
    package: Vec<TomlEntry<S>>,
}

#[derive(Deserialize)]
struct TomlEntry<S> {
    name: String,
    version: Option<String>,
    source: Option<S>,
}

/// The keys of uv's `source`, and of poetry's.
#[derive(Deserialize)]
struct LockSource {
    registry: Option<String>,
    git: Option<String>,
    url: Option<String>,
    path: Option<String>,
    r#type: Option<String>,
}

fn entries<S: DeserializeOwned>(text: &str) -> Result<Vec<TomlEntry<S>>, LockError> {
    table_as::<TomlLock<S>>(text).map(|lock| lock.package)
}

pub fn table_as<T: DeserializeOwned>(text: &str) -> Result<T, LockError> {
    bounds::check_toml(text)?;
    toml::from_str(text).map_err(|cause| {
        let before = text.get(..cause.span().map_or(0, |span| span.start)).unwrap_or_default();
        bounds::invalid(1 + before.matches('\n').count(), cause.message(), bounds::TOML_DEPTH)
    })
}

/// `source` gives `None` for a part of the project.
fn packages<S>(
    entries: &[TomlEntry<S>],
    ecosystem: Ecosystem,
    source: impl Fn(Option<&S>) -> Option<Supply>,
) -> Vec<Package> {
    let package = |it: &TomlEntry<S>| {
        Some(Package::new(ecosystem, &it.name, it.version.as_deref(), source(it.source.as_ref())?))
    };
    entries.iter().filter_map(package).collect()
}

pub fn cargo(text: &str) -> Result<Vec<Package>, LockError> {
    // Whichever mirror replaces the default registry, the lock file names its repository.
    let is_default = |source: &String| source.starts_with("registry+") && source.contains("/rust-lang/");
    let source = |source: Option<&String>| {
        source.map(|it| if is_default(it) { Supply::Registry } else { Supply::Elsewhere })
    };
    Ok(packages(&entries(text)?, Ecosystem::Cargo, source))
}

/// Of several indexes, the one that most packages come from is taken to be the public one or its mirror.
fn busiest<'a>(indexes: impl Iterator<Item = Option<&'a str>>) -> Option<&'a str> {
    let mut counts = HashMap::new();
    indexes.for_each(|index| *counts.entry(index).or_insert(0_usize) += 1);
    counts.into_iter().max_by_key(|&(index, count)| (count, index.is_none(), index))?.0
}

pub fn uv(text: &str) -> Result<Vec<Package>, LockError> {
    let entries = entries::<LockSource>(text)?;
    let indexes = entries.iter().filter_map(|it| it.source.as_ref()?.registry.as_deref());
    let main = busiest(indexes.filter(|index| index.starts_with("http")).map(Some));
    let found = packages(&entries, Ecosystem::Pypi, |origin| match origin? {
        LockSource { registry: Some(index), .. } if Some(index.as_str()) == main => Some(Supply::Registry),
        LockSource { registry: None, git: None, url: None, path: None, .. } => None,
        _ => Some(Supply::Elsewhere),
    });
    Ok(at_index(found, main))
}

pub fn poetry(text: &str) -> Result<Vec<Package>, LockError> {
    let entries = entries::<LockSource>(text)?;
    let main = busiest(entries.iter().filter_map(|it| match &it.source {
        None => Some(None),
        Some(origin) => (origin.r#type.as_deref() == Some("legacy")).then_some(origin.url.as_deref()),
    }));
    let found = packages(&entries, Ecosystem::Pypi, |origin| {
        match origin.map(|it| (it.r#type.as_deref(), it.url.as_deref())) {
            Some((Some("directory"), _)) => None,
            Some((_, url)) if url != main => Some(Supply::Elsewhere),
            _ => Some(Supply::Registry),
        }
    });
    Ok(at_index(found, main))
}

/// PEP 751's `pylock.toml`.
pub fn pylock(text: &str) -> Result<Vec<Package>, LockError> {
    let lock = super::table(text)?;
    let entries = || lock.get("packages").and_then(|it| it.as_array()).into_iter().flatten();
    let package = |entry: &toml::Value| {
        let text = |key: &str| entry.get(key).and_then(|it| it.as_str());
        let is_direct = entry.get("vcs").or(entry.get("archive")).is_some();
        let source = if is_direct { Supply::Elsewhere } else { Supply::Registry };
        let package = Package::new(Ecosystem::Pypi, text("name")?, text("version"), source);
        Some(Package { host: Some(host_of(text("index").unwrap_or_default())), ..package })
    };
    Ok(entries().filter(|entry| entry.get("directory").is_none()).filter_map(package).collect())
}

fn at_index(packages: Vec<Package>, index: Option<&str>) -> Vec<Package> {
    packages.into_iter().map(|it| Package { host: index.map(host_of), ..it }).collect()
}
