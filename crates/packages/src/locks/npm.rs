//! `package-lock.json`, versions 1 to 3.

use std::collections::BTreeMap;

use agentsh_policy::packages::Ecosystem;
use serde::Deserialize;
use serde_json::Value;

use super::bounds;
use crate::LockError;
use crate::package::{Package, Supply, host_of};

#[derive(Deserialize)]
struct NpmLock {
    packages: Option<BTreeMap<String, NpmEntry>>,
    #[serde(default)]
    dependencies: BTreeMap<String, Nested>,
}

#[derive(Deserialize)]
struct NpmEntry {
    name: Option<String>,
    version: Option<String>,
    resolved: Option<String>,
    license: Option<Value>,
    #[serde(default)]
    link: bool,
}

#[derive(Deserialize)]
struct Nested {
    version: Option<String>,
    /// `false` in some old files.
    resolved: Option<Value>,
    #[serde(default)]
    dependencies: BTreeMap<String, Nested>,
}

pub fn parse(text: &str) -> Result<Vec<Package>, LockError> {
    bounds::check_json(text)?;
    let lock: NpmLock = serde_json::from_str(text)
        .map_err(|cause| bounds::invalid(cause.line(), &cause.to_string(), bounds::JSON_DEPTH))?;
    let mut packages = Vec::new();
    let Some(entries) = lock.packages else {
        gather(&lock.dependencies, &mut packages);
        return Ok(packages);
    };
    for (place, entry) in entries.iter().filter(|(_, entry)| !entry.link) {
        let Some((_, folder)) = place.rsplit_once("node_modules/") else { continue };
        let name = entry.name.as_deref().unwrap_or(folder);
        let package = fetched(name, entry.version.as_deref(), entry.resolved.as_deref());
        packages.push(package.licensed(entry.license.as_ref().and_then(Value::as_str)));
    }
    Ok(packages)
}

fn gather(entries: &BTreeMap<String, Nested>, packages: &mut Vec<Package>) {
    for (name, entry) in entries {
        let version = entry.version.as_deref().unwrap_or_default();
        let (name, version) =
            version.strip_prefix("npm:").and_then(super::split_at_sign).unwrap_or((name, version));
        match version.split_once(':') {
            Some(("file", place)) if !place.ends_with("gz") => {}
            Some(_) => packages.push(fetched(name, None, Some(version))),
            None => {
                packages.push(fetched(name, Some(version), entry.resolved.as_ref().and_then(Value::as_str)))
            }
        }
        gather(&entry.dependencies, packages);
    }
}

/// A registry's URL says what is really fetched, whatever the entry calls it.
pub(super) fn fetched(name: &str, version: Option<&str>, url: Option<&str>) -> Package {
    let package = |name: &str, version, source| Package::new(Ecosystem::Npm, name, version, source);
    let Some(url) = url else { return package(name, version, Supply::Registry) };
    let url = url.replace("%2f", "/").replace("%2F", "/").replace("%40", "@");
    let in_registry = || {
        let (folder, file) = url.strip_prefix("http")?.split(['#', '?']).next()?.rsplit_once("/-/")?;
        let (above, bare) = folder.rsplit_once('/')?;
        let version = file.rsplit('/').next()?.strip_prefix(bare)?.strip_prefix('-')?.strip_suffix(".tgz")?;
        let scope = above.rsplit('/').next().filter(|scope| scope.starts_with('@'));
        let name = scope.map_or_else(|| bare.to_owned(), |scope| format!("{scope}/{bare}"));
        Some(Package { host: Some(host_of(&url)), ..package(&name, Some(version), Supply::Registry) })
    };
    in_registry().unwrap_or_else(|| package(name, version, Supply::Elsewhere))
}
