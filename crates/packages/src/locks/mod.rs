//! Lock files and requirements files, read for the packages in them. A project's own parts are left out.

pub(crate) mod bounds;
mod bun;
mod npm;
mod pnpm;
pub(crate) mod requirements;
mod tables;
mod yarn;

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use rustix::fs::{Mode, OFlags};

use self::requirements::Requirements;
use crate::LockError;
use crate::package::Package;

const MAX_FILE_BYTES: u64 = 64 << 20;

type LockParser = fn(&str) -> Result<Vec<Package>, LockError>;

fn parser(name: &str) -> Option<LockParser> {
    Some(match name {
        "package-lock.json" | "npm-shrinkwrap.json" => npm::parse,
        "pnpm-lock.yaml" => pnpm::parse,
        "yarn.lock" => yarn::parse,
        "bun.lock" => bun::parse,
        "Cargo.lock" => tables::cargo,
        "uv.lock" => tables::uv,
        "poetry.lock" => tables::poetry,
        _ if name.starts_with("pylock.") && name.ends_with(".toml") => tables::pylock,
        _ => return None,
    })
}

fn file_name(path: &Path) -> &str {
    path.file_name().and_then(|name| name.to_str()).unwrap_or_default()
}

/// Whether its name says which kind of file it is.
pub fn is_known(path: &Path) -> bool {
    parser(file_name(path)).is_some()
        || path.extension().is_some_and(|it| it.eq_ignore_ascii_case("txt") || it == "in")
}

/// Reads `file` as a file of the same kind as `like`.
pub fn read_as(file: &Path, like: &Path) -> Result<Vec<Package>, LockError> {
    let name = file_name(like);
    if parser(name).is_none() {
        return requirements::read(file, &mut |_| ()).map(Requirements::into_packages);
    }
    read_text(file)
        .map_err(LockError::Io)
        .and_then(|text| parse(name, &text))
        .map_err(|cause| cause.in_file(file))
}

/// The packages in the text of a file called `name`. It does no I/O, and so follows no `-r`.
pub fn parse(name: &str, text: &str) -> Result<Vec<Package>, LockError> {
    let mut packages = match parser(name) {
        Some(parse) if text.contains('\r') => parse(&text.replace("\r\n", "\n").replace('\r', "\n"))?,
        Some(parse) => parse(text)?,
        None => requirements::parse(text)?.into_packages(),
    };
    bounds::check_count(packages.len())?;
    packages.sort();
    packages.dedup();
    Ok(packages)
}

pub fn read(file: &Path) -> Result<Vec<Package>, LockError> {
    read_as(file, file)
}

/// Marks the packages that `before` does not have at that version.
pub fn mark_new(packages: &mut [Package], before: &[Package]) {
    let known: HashSet<_> = before.iter().map(|it| (&it.name, &it.version)).collect();
    packages.iter_mut().for_each(|it| it.is_new |= !known.contains(&(&it.name, &it.version)));
}

/// Any TOML file of a project's, within the limits for a lock file.
pub(crate) fn table(text: &str) -> Result<toml::Table, LockError> {
    tables::table_as(text)
}

/// UTF-8, or what a byte-order mark says: pip takes what PowerShell writes.
pub(crate) fn read_text(path: &Path) -> io::Result<String> {
    Ok(encoding_rs::UTF_8.decode(&read_bytes(path)?).0.into_owned())
}

/// A pipe is not even opened, since that would release its writer.
pub(crate) fn read_bytes(path: &Path) -> io::Result<Vec<u8>> {
    let irregular = || io::Error::other("it is not a regular file");
    if !path.metadata()?.is_file() {
        return Err(irregular());
    }
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    let file = File::from(rustix::fs::open(path, flags, Mode::empty())?);
    let mut bytes = Vec::new();
    Some(&file).filter(|it| it.metadata().is_ok_and(|it| it.is_file())).ok_or_else(irregular)?;
    if file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)? as u64 > MAX_FILE_BYTES {
        return Err(io::Error::other(LockError::OverLimit("it is larger than", 64, "MiB")));
    }
    Ok(bytes)
}

/// Splits `name@rest`, where the name may start with `@`.
fn split_at_sign(text: &str) -> Option<(&str, &str)> {
    let at = 1 + text.get(1..)?.find('@')?;
    Some((&text[..at], &text[at + 1..]))
}
