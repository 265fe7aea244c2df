//! `yarn.lock`, in yarn 1's format and in that of later versions.

use super::{bounds, npm, split_at_sign};
use crate::LockError;
use crate::package::Package;

#[derive(Default)]
struct YarnEntry<'a> {
    /// The first of the requests that it answers.
    request: &'a str,
    version: Option<&'a str>,
    /// Yarn 1's URL.
    resolved: Option<&'a str>,
    /// Later versions' `name@protocol:version`.
    resolution: Option<&'a str>,
}

pub fn parse(text: &str) -> Result<Vec<Package>, LockError> {
    let mut entries: Vec<YarnEntry<'_>> = Vec::new();
    for (index, line) in
        text.lines().enumerate().filter(|(_, line)| !line.trim().is_empty() && !line.starts_with('#'))
    {
        let invalid = || LockError::InvalidLine(index + 1);
        let Some(field) = line.strip_prefix("  ") else {
            // YAML writes a very long key as `? key`, with its value after `: `.
            if !line.starts_with(": ") {
                let requests =
                    line.strip_prefix("? ").or(line.trim_end().strip_suffix(':')).ok_or_else(invalid)?;
                let request = requests.split(", ").next().unwrap_or(requests).trim_matches('"');
                entries.push(YarnEntry { request, ..YarnEntry::default() });
                bounds::check_count(entries.len())?;
            }
            continue;
        };
        let entry = entries.last_mut().ok_or_else(invalid)?;
        let Some((key, value)) = field.split_once(' ') else { continue };
        let value = Some(value.trim().trim_matches('"'));
        match key.trim_end_matches(':').trim_matches('"') {
            "version" => entry.version = value,
            "resolved" => entry.resolved = value,
            "resolution" => entry.resolution = value,
            _ => {}
        }
    }
    Ok(entries.iter().filter_map(package).collect())
}

fn package(entry: &YarnEntry<'_>) -> Option<Package> {
    let (name, wanted) = split_at_sign(entry.resolution.unwrap_or(entry.request))?;
    match wanted.split_once(':') {
        // What is patched has an entry of its own.
        Some(("workspace" | "link" | "portal" | "patch", _)) => None,
        Some(("file", place)) if !place.contains("gz") => None,
        Some(("npm", rest)) if entry.resolution.is_some() => {
            // The URL is written down only if it is not where a registry usually has it.
            let host = rest.contains("__archiveUrl").then(String::new);
            Some(Package { host, ..npm::fetched(name, rest.split("::").next(), None) })
        }
        Some(("npm", aliased)) => Some(npm::fetched(
            split_at_sign(aliased).map_or(aliased, |it| it.0),
            entry.version,
            entry.resolved,
        )),
        Some(_) => Some(npm::fetched(name, entry.version, entry.resolved.or(Some(wanted)))),
        None => Some(npm::fetched(name, entry.version, entry.resolved)),
    }
}
