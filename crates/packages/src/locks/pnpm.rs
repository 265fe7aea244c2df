//! `pnpm-lock.yaml`, versions 5 to 9. pnpm lays it out in one way, so it is read by lines.

use agentsh_policy::packages::Ecosystem;

use super::{bounds, npm, split_at_sign};
use crate::LockError;
use crate::package::{Package, Supply};

pub fn parse(text: &str) -> Result<Vec<Package>, LockError> {
    let format = text.lines().find_map(|line| line.strip_prefix("lockfileVersion:"));
    let is_old = unquoted(format.ok_or(LockError::Layout("it has no lockfileVersion"))?).starts_with('5');
    let (mut packages, mut is_inside) = (Vec::new(), false);
    let mut entry: Vec<&str> = Vec::new();
    for line in
        text.lines().filter(|line| !line.trim().is_empty() && !line.trim().starts_with('#')).chain(["end"])
    {
        let indent = line.len() - line.trim_start().len();
        if indent <= 2 && !entry.is_empty() {
            packages.extend(package(&std::mem::take(&mut entry), is_old)?);
            bounds::check_count(packages.len())?;
        }
        if indent == 0 {
            let section = line.split_once(':').filter(|(key, _)| unquoted(key) == "packages");
            if section.is_some_and(|(_, rest)| !matches!(rest.trim(), "" | "{}")) {
                return Err(LAYOUT);
            }
            is_inside = section.is_some();
        } else if is_inside && (indent == 2) == entry.is_empty() {
            entry.push(line.trim());
        } else if is_inside {
            return Err(LAYOUT);
        }
    }
    Ok(packages)
}

const LAYOUT: LockError = LockError::Layout("it is not laid out as pnpm does");

fn unquoted(text: &str) -> &str {
    text.trim().trim_matches(['\'', '"'])
}

fn package(lines: &[&str], is_old: bool) -> Result<Option<Package>, LockError> {
    let field = |name: &str| lines[1..].iter().find_map(|line| line.strip_prefix(name)).map(unquoted);
    let resolution = field("resolution:").unwrap_or_default();
    if resolution.contains("type: directory") {
        return Ok(None);
    }
    let key = unquoted(lines[0].strip_suffix(':').ok_or(LAYOUT)?).trim_start_matches('/');
    // What follows the version tells one set of peers from another.
    let keyed = if is_old {
        key.rsplit_once('/').map(|(name, rest)| (name, rest.split('_').next().unwrap_or(rest)))
    } else {
        split_at_sign(key.split('(').next().unwrap_or(key))
    };
    let name = field("name:").or(keyed.map(|it| it.0)).unwrap_or(key);
    let version = field("version:").or(keyed.map(|it| it.1)).filter(|version| !version.contains([':', '/']));
    if resolution.contains("type: git") {
        return Ok(Some(Package::new(Ecosystem::Npm, name, version, Supply::Elsewhere)));
    }
    let tarball = resolution.split_once("tarball:").and_then(|(_, rest)| rest.split([',', '}']).next());
    Ok(Some(npm::fetched(name, version, tarball.map(unquoted))))
}
