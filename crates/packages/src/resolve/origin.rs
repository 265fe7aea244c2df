//! Settles whether the packages came from the client's built-in registry, once its settings show no other.
//!
//! No registry's address is built into agentsh. Where a lock file has addresses, the client is asked for its own.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use super::context::{ResolveCtx, words};
use super::uv;
use crate::commands::{Client, Install, is_in};
use crate::package::host_of;

/// `has_hosts` if a lock file says where some package comes from.
pub fn confirm(cx: &mut ResolveCtx<'_>, has_hosts: bool) {
    let client = cx.job.install.client;
    // npm and pip say for themselves what they use.
    let is_known = matches!(client, Client::Npm | Client::Pip) || !is_wrapped(cx);
    cx.settings.is_built_in &= is_known;
    if !cx.settings.is_built_in {
        return;
    }
    let here = cx.here.clone();
    let url = match client {
        Client::Npm => {
            let url = npm_registry(cx, &here);
            cx.settings.is_built_in &= url.is_some();
            url
        }
        Client::Yarn if has_hosts => cx.run(&here, &words("config get registry")).ok().map(|it| it.stdout),
        Client::Uv if has_hosts && !cx.job.install.is_environment() => uv::built_in_index(cx),
        _ => None,
    };
    cx.settings.built_in_host = url.map(|url| host_of(url.trim())).filter(|host| !host.is_empty());
}

/// npm lists its defaults first, and comments out each that something overrides.
fn npm_registry(cx: &mut ResolveCtx<'_>, folder: &Path) -> Option<String> {
    let listed = cx.run(folder, &words("config ls --long")).ok()?.stdout;
    let (_, rest) = listed.split_once("; \"default\" config from")?;
    let (defaults, others) = rest.split_once("\n; \"").unwrap_or((rest, ""));
    let is_telling =
        |line: &&str| line.starts_with("//") || line.contains(":registry") || line.starts_with('_');
    cx.settings.note_all(others.lines().filter(is_telling));
    defaults.lines().find_map(|line| Some(line.strip_prefix("registry = ")?.trim_matches('"').to_owned()))
}

/// Whether the held program only leads to the client, and so may give it settings that cannot be seen from here.
fn is_wrapped(cx: &ResolveCtx<'_>) -> bool {
    let program = Path::new(OsStr::from_bytes(&cx.job.program));
    let name = program.file_name().and_then(OsStr::to_str).unwrap_or_default();
    let mut first = Vec::new();
    let read =
        File::open(program).and_then(|file| BufReader::new(file.take(256)).read_until(b'\n', &mut first));
    match first.strip_prefix(b"#!").map(String::from_utf8_lossy) {
        Some(interpreter) => !interpreter.contains("node") && !interpreter.contains("python"),
        None => {
            let is_launcher = is_in("node nodejs rustup", name) || Install::is_python(name.as_bytes());
            read.is_err() || !(is_launcher || Client::called(name).is_some())
        }
    }
}
