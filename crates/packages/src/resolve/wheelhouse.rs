//! With no index, pip can install only what is in the folders that it is given. If all of that passes,
//! it does not matter which of it pip would choose, and the dry run is spared.

use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use super::context::ResolveCtx;
use super::python::{field, installed, new};
use crate::archive;
use crate::commands::Line;
use crate::locks::read_text;
use crate::package::{Package, Supply};

/// With more, a dry run is as quick.
const MAX_WHEELS: usize = 500;
/// None of these gives pip another place to look in.
const OPTIONS: &str = "--no-index -f --find-links -r --requirement -q --quiet -qq -v --verbose -t --target --prefix -U \
                       --upgrade -I --ignore-installed --force-reinstall --no-deps --no-compile --no-cache-dir --pre \
                       --require-hashes --only-binary --prefer-binary --no-input --no-color --progress-bar \
                       --root-user-action --disable-pip-version-check --no-warn-script-location";
/// Settings that do.
const SETTINGS: [&str; 6] = ["find-links", "requirement", "constraint", "editable", "group", "python="];

/// A requirement with a URL is fetched whatever the options say.
fn needs_url(description: &str) -> bool {
    field(description, "Requires-Dist").any(|requirement| requirement.contains('@'))
}

fn wheel(file: &Path) -> Option<Package> {
    let mut descriptions = Vec::new();
    let is_description =
        |name: &[u8]| name.ends_with(b".dist-info/METADATA") && name.split(|&it| it == b'/').count() == 2;
    let take = |content: &[u8]| {
        descriptions.push(String::from_utf8_lossy(content).into_owned());
        Some(()).filter(|()| descriptions.len() == 1).ok_or(std::io::ErrorKind::InvalidData.into())
    };
    archive::read_each(file.is_file().then(|| File::open(file))?.ok()?, is_description, take).ok()?;
    let description = descriptions.pop().filter(|it| !needs_url(it))?;
    let first = |name| field(&description, name).next();
    let licence = first("License-Expression").or(first("License"));
    Some(new(first("Name")?, Some(first("Version")?), Supply::Elsewhere).licensed(licence))
}

/// Whether no package that pip may find installed can bring one from a URL.
fn is_self_contained(cx: &mut ResolveCtx<'_>, line: &Line) -> Option<bool> {
    if line.has("-t --target -I --ignore-installed --no-deps") {
        return Some(true);
    }
    let launcher = Path::new(OsStr::from_bytes(&cx.job.argv[0]));
    let launcher = if launcher.components().count() > 1 {
        cx.here.join(launcher)
    } else {
        cx.find_program(launcher.to_str()?)?
    };
    let environment = launcher.parent()?.parent()?;
    let settings = read_text(&environment.join("pyvenv.cfg")).ok()?;
    let is_apart =
        settings.contains("include-system-site-packages = false") && cx.variable("PYTHONPATH").is_none();
    let is_plain =
        |folder: &std::path::PathBuf| read_text(&folder.join("METADATA")).is_ok_and(|it| !needs_url(&it));
    Some(is_apart && installed(cx, environment).ok()?.iter().all(is_plain))
}

/// All that this command could install, if that is certain.
pub fn contents(cx: &mut ResolveCtx<'_>, line: &Line) -> Option<Vec<Package>> {
    let has_others = cx.settings.mentions_apart_from_options(&SETTINGS) || !cx.settings.is_whole;
    if !line.has("--no-index") || !line.has_only(OPTIONS) || has_others || !is_self_contained(cx, line)? {
        return None;
    }
    let mut files = Vec::new();
    for folder in line.values("-f --find-links") {
        files.extend(cx.here.join(folder).read_dir().ok()?.take(MAX_WHEELS + 1));
    }
    let files = Some(files).filter(|it| it.len() <= MAX_WHEELS)?.into_iter().map(|it| Some(it.ok()?.path()));
    // Any other file may be a source distribution, or a page of links.
    files.map(|file| wheel(&file.filter(|it| it.extension().is_some_and(|it| it == "whl"))?)).collect()
}
