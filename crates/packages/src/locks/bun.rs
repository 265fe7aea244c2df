//! `bun.lock`, which is JSON with a comma after each last item.

use std::collections::BTreeMap;

use agentsh_policy::packages::Ecosystem;
use serde::Deserialize;
use serde_json::Value;

use super::{bounds, npm, split_at_sign};
use crate::LockError;
use crate::package::{Package, Supply};

#[derive(Deserialize)]
struct BunLock {
    /// Each is `name@version`, its URL unless that is the built-in registry's, and more.
    #[serde(default)]
    packages: BTreeMap<String, Vec<Value>>,
}

fn without_last_commas(text: &str) -> Vec<u8> {
    let (mut bytes, mut comma, mut is_quoted, mut is_escaped) =
        (text.as_bytes().to_vec(), None, false, false);
    for (at, byte) in text.bytes().enumerate().filter(|(_, byte)| !byte.is_ascii_whitespace()) {
        if let (Some(comma), b']' | b'}') = (comma, byte) {
            bytes[comma] = b' ';
        }
        comma = Some(at).filter(|_| byte == b',' && !is_quoted);
        is_quoted ^= byte == b'"' && !is_escaped;
        is_escaped = byte == b'\\' && !is_escaped;
    }
    bytes
}

pub fn parse(text: &str) -> Result<Vec<Package>, LockError> {
    bounds::check_json(text)?;
    let lock: BunLock = serde_json::from_slice(&without_last_commas(text))
        .map_err(|cause| bounds::invalid(cause.line(), &cause.to_string(), bounds::JSON_DEPTH))?;
    let package = |entry: &Vec<Value>| {
        let (name, wanted) = split_at_sign(entry.first()?.as_str()?)?;
        match wanted.split_once(':') {
            Some(("http" | "https", _)) => Some(npm::fetched(name, None, Some(wanted))),
            Some(("workspace" | "link" | "root" | "file", _)) => None,
            None if !wanted.contains('/') => {
                Some(npm::fetched(name, Some(wanted), entry.get(1)?.as_str().filter(|url| !url.is_empty())))
            }
            _ => Some(Package::new(Ecosystem::Npm, name, None, Supply::Elsewhere)),
        }
    };
    Ok(lock.packages.values().filter_map(package).collect())
}
