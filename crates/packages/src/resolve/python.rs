//! What pip, uv and poetry have in common.
//!
//! To learn what a source distribution needs, each of them runs its build code. The daemon holds
//! that process, and [`being_built`] tells it whose code it is.

use std::path::{Path, PathBuf};

use agentsh_policy::packages::Ecosystem;

use super::context::ResolveCtx;
use crate::ResolveError;
use crate::commands::{Client, Line};
use crate::locks::{self, requirements};
use crate::package::{Package, Supply};
use crate::typosquats::is_established;

pub const REQUIREMENTS: &str = "-r --requirement --requirements --with-requirements";

pub fn new(name: &str, version: Option<&str>, source: Supply) -> Package {
    Package { is_new: true, ..Package::new(Ecosystem::Pypi, name, version, source) }
}

/// Where the packages come from that have no URL of their own.
pub fn index(cx: &ResolveCtx<'_>, line: &Line) -> Supply {
    let has_none =
        line.has("--no-index") || cx.variable("PIP_NO_INDEX").is_some_and(|it| it != "0" && it != "false");
    if has_none { Supply::Elsewhere } else { Supply::Registry }
}

/// Has the names on the command line judged, and those in its files. Says whether names are all that they hold.
pub fn name_all(
    cx: &mut ResolveCtx<'_>,
    line: &Line,
    specs: &[&str],
    files: &[&str],
) -> Result<bool, ResolveError> {
    let mut named: Vec<_> = specs.iter().filter_map(|spec| Package::named(Ecosystem::Pypi, spec)).collect();
    let (folder, mut is_plain) = (cx.folder(line, "--directory"), named.len() == specs.len());
    cx.settings.is_built_in &= !line.has("-i -f");
    // The dry run would read our stdin, find nothing, and call that the answer.
    let read = files.iter().try_for_each(|file| {
        if file.contains("://") || file.ends_with(".toml") || file.ends_with(".py") {
            (is_plain, cx.settings.is_built_in) = (false, false);
            return Ok(());
        }
        let found = requirements::read(&folder.join(file), &mut |file| _ = cx.consult(file))?;
        is_plain &= !found.has_more;
        cx.settings.is_built_in &= !found.may_name_index;
        named.extend(found.packages);
        Ok(())
    });
    // A file of constraints may name an index too.
    for file in line.values("-c --constraint --constraints") {
        cx.settings.is_built_in &=
            requirements::read(&folder.join(file), &mut |_| ()).is_ok_and(|it| !it.may_name_index);
    }
    let source = index(cx, line);
    cx.name(named.into_iter().map(|it| Package { source, ..it }).collect()).and(read).map(|()| is_plain)
}

/// The values of a field in the head of a `METADATA` or `PKG-INFO` file.
pub fn field<'a>(description: &'a str, name: &'a str) -> impl Iterator<Item = &'a str> {
    let head =
        description.lines().take_while(|line| !line.is_empty()).filter_map(|line| line.split_once(':'));
    head.filter(move |(key, _)| key.eq_ignore_ascii_case(name)).map(|(_, value)| value.trim())
}

/// The `.dist-info` folder of each package in a virtual environment.
pub fn installed(cx: &mut ResolveCtx<'_>, environment: &Path) -> Result<Vec<PathBuf>, ResolveError> {
    let list = |folder: &Path| {
        let entries = folder.read_dir().map_err(ResolveError::io("list", folder))?;
        Ok::<_, ResolveError>(entries.flatten().map(|entry| entry.path()))
    };
    let mut found = Vec::new();
    for folder in list(&environment.join("lib"))?.map(|python| python.join("site-packages")) {
        if cx.consult(&folder) {
            found.extend(list(&folder)?.filter(|it| it.extension().is_some_and(|it| it == "dist-info")));
        }
    }
    Ok(found)
}

/// Adds what is installed in a virtual environment, but for the user's own folders.
pub fn add_installed(cx: &mut ResolveCtx<'_>, environment: &Path) -> Result<(), ResolveError> {
    for folder in installed(cx, environment)? {
        let Some((name, version)) = folder.file_stem().and_then(|it| it.to_str()?.rsplit_once('-')) else {
            continue;
        };
        let direct = locks::read_text(&folder.join("direct_url.json")).ok();
        let package =
            new(name, Some(version), direct.as_ref().map_or(Supply::Registry, |_| Supply::Elsewhere));
        // Nothing there says which index it came from.
        let host = (!is_established(Ecosystem::Pypi, &package.name)).then(String::new);
        cx.add(
            Some(Package { host, ..package }).filter(|_| !direct.is_some_and(|it| it.contains("dir_info"))),
        );
    }
    Ok(())
}

/// Python is about to start in `environment`, maybe to build the package in the working folder.
pub fn filled_environment(cx: &mut ResolveCtx<'_>, environment: &Path) -> Result<(), ResolveError> {
    // Anything else that uv builds is the user's own.
    let is_fetched = matches!(cache_kind(&cx.here), Some("pypi" | "index" | "url"));
    if is_fetched || cx.job.install.client == Client::Poetry {
        let built = being_built(&cx.here, None);
        cx.add(built.into_iter().map(|it| Package { host: Some(String::new()), ..it }));
    }
    add_installed(cx, &cx.here.join(environment))
}

/// pip says in its log where it looks, unless that is only in its built-in index.
pub fn is_log_of_built_in_index(log: &str) -> bool {
    !log.is_empty() && !log.contains("Looking in ")
}

/// The source distribution that is unpacked in `folder`: by its own word, and by the name of the last
/// one that pip fetched, which it cannot choose.
pub fn being_built(folder: &Path, log: Option<(PathBuf, Supply)>) -> Vec<Package> {
    let text = |file: &Path| locks::read_text(file).unwrap_or_default();
    let (log, source) = log.map_or((String::new(), Supply::Registry), |(log, source)| (text(&log), source));
    let description = text(&folder.join("PKG-INFO"));
    let fetched = log.lines().rev().find_map(|line| {
        let (_, rest) = line.split_once(" Downloading ").or(line.split_once(" Using cached "))?;
        let file = rest.split([' ', '#']).next()?.rsplit('/').next()?;
        Some(
            [".tar.gz", ".zip", ".tar.bz2"]
                .iter()
                .find_map(|ending| file.strip_suffix(ending)?.rsplit_once('-')),
        )
    });
    let described =
        field(&description, "Name").next().map(|name| (name, field(&description, "Version").next()));
    let fetched = fetched.flatten().map(|(name, version)| (name, Some(version)));
    let is_direct = log
        .rsplit_once(" Collecting ")
        .is_some_and(|(_, rest)| rest.lines().take(1).any(|it| it.contains("://")));
    let source = match source {
        _ if log.is_empty() && cache_kind(folder) == Some("pypi") => Supply::Public,
        _ if log.is_empty() => Supply::Registry,
        // pip has no need to download what is on this machine.
        _ if fetched.is_none() || is_direct => Supply::Elsewhere,
        Supply::Public if !is_log_of_built_in_index(&log) => Supply::Registry,
        source => source,
    };
    let mut packages: Vec<_> =
        fetched.map(|(name, version)| new(name, version, source)).into_iter().collect();
    if let Some(own) =
        described.map(|(name, version)| new(name, version, source)).filter(|it| !packages.contains(it))
    {
        // It may be the user's own project, which is built after another was fetched.
        let is_other = packages.iter().any(|fetched| fetched.name != own.name);
        packages.push(if is_other { Package { source: Supply::Elsewhere, ..own } } else { own });
    }
    packages
}

/// uv unpacks each kind of source in a folder of its own in its cache. `pypi` is for its built-in index.
fn cache_kind(folder: &Path) -> Option<&str> {
    folder.to_str()?.split_once("/sdists-v")?.1.split('/').nth(1)
}
