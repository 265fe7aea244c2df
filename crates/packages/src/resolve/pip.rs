//! pip.

use std::path::Path;

use serde::Deserialize;

use super::context::{ResolveCtx, words};
use super::python::{REQUIREMENTS, index, is_log_of_built_in_index, name_all, new};
use super::wheelhouse;
use crate::commands::{Line, Parsed, Task};
use crate::package::Supply;
use crate::{ResolveError, locks};

const DROPPED: &str = "--python --report --log --log-file --local-log -d --dest -w --wheel-dir --no-verify -o --output \
                       --build-option";
/// Of the options of `install`, those that `download` lacks, as `-U` and the like are written.
const ONLY_FOR_INSTALL: &str = "-t --target --root --prefix --user --no-user -U --upgrade --upgrade-strategy \
                                --force-reinstall -I --ignore-installed --compile --no-compile --no-warn-conflicts \
                                --no-warn-script-location --install-option --root-user-action";
/// With it, pip would install a build's requirements without starting a pip that can be checked.
const IN_PROCESS: &str = "inprocess-build-deps";

#[derive(Deserialize)]
struct PipReport {
    install: Vec<Reported>,
}

#[derive(Deserialize)]
struct Reported {
    metadata: PipMetadata,
    #[serde(default)]
    is_direct: bool,
    download_info: serde_json::Value,
}

#[derive(Deserialize)]
struct PipMetadata {
    name: String,
    version: String,
    license: Option<String>,
    license_expression: Option<String>,
}

pub fn resolve(cx: &mut ResolveCtx<'_>, Parsed { task, verb, line }: &Parsed) -> Result<(), ResolveError> {
    let operands: Vec<_> = line.operands().collect();
    let is_plain = name_all(cx, line, &operands, &line.values(REQUIREMENTS).collect::<Vec<_>>())?;
    if *task == Task::Unknown {
        let options = line.only("-i --index-url --extra-index-url -f --find-links");
        cx.try_each(line, |cx, spec| dry_run(cx, line, [options.clone(), vec![spec.to_owned()]].concat()));
        let files = line.only(REQUIREMENTS);
        return if files.is_empty() { Ok(()) } else { dry_run(cx, line, [options, files].concat()) };
    }
    if let Some(packages) = is_plain.then(|| wheelhouse::contents(cx, line)).flatten() {
        cx.link.offer(packages).map_err(ResolveError::io("reach", "the daemon"))?;
    }
    let target = format!("--target={}", cx.scratch("target")?.display());
    // The other verbs fetch what is installed too, and `--platform` needs a target.
    let added = if verb == "install" {
        vec!["--no-input"]
    } else {
        vec!["--no-input", "--ignore-installed", &target]
    };
    let is_in_process = line.values("--use-feature").any(|it| it == IN_PROCESS);
    let dropped = format!("{DROPPED} {}", if is_in_process { "--use-feature" } else { "" });
    cx.job
        .environment
        .retain(|it| !(it.starts_with(b"PIP_") && String::from_utf8_lossy(it).contains(IN_PROCESS)));
    match dry_run(cx, line, line.rewritten(&dropped, &added)) {
        Err(_) if cx.complaint().contains("no such option: --dry-run") => download(cx, line),
        outcome => outcome,
    }
}

fn dry_run(cx: &mut ResolveCtx<'_>, line: &Line, arguments: Vec<String>) -> Result<(), ResolveError> {
    let report = cx.scratch("report")?;
    run(cx, line, &["install", "--dry-run"], arguments, format!("--report={}", report.display()))?;
    let text = locks::read_text(&report).map_err(|_| ResolveError::Unclear("pip wrote no report"))?;
    let report: PipReport =
        serde_json::from_str(&text).map_err(|_| ResolveError::Unclear("pip's report is not valid"))?;
    let index = index(cx, line);
    for Reported { metadata, is_direct, download_info } in report.install {
        let is_fetched = download_info["url"].as_str().is_some_and(|url| url.starts_with("http"));
        let source = if is_fetched && !is_direct { index } else { Supply::Elsewhere };
        let licence = metadata.license_expression.or(metadata.license);
        let package = new(&metadata.name, Some(&metadata.version), source).licensed(licence.as_deref());
        cx.add(download_info.get("dir_info").is_none().then_some(package));
    }
    Ok(())
}

/// Before 22.2, pip can tell what it would install only by fetching it.
fn download(cx: &mut ResolveCtx<'_>, line: &Line) -> Result<(), ResolveError> {
    let folder = cx.scratch("downloads")?;
    let arguments = line.rewritten(&format!("{DROPPED} {ONLY_FOR_INSTALL}"), &["--no-input"]);
    // As in `-qU`.
    let is_cluster =
        |word: &str| word.strip_prefix('-').is_some_and(|it| it.chars().all(|it| "qvUIre".contains(it)));
    let arguments =
        arguments.into_iter().map(|it| if is_cluster(&it) { it.replace(['U', 'I'], "q") } else { it });
    run(cx, line, &["download"], arguments.collect(), format!("--dest={}", folder.display()))?;
    // A file's name does not say where it came from.
    cx.settings.is_built_in = false;
    for file in folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.file_name()) {
        let source = index(cx, line);
        cx.add(name_and_version(Path::new(&file)).map(|(name, version)| new(name, Some(version), source)));
    }
    Ok(())
}

fn name_and_version(file: &Path) -> Option<(&str, &str)> {
    let stem = file.file_stem()?.to_str()?.trim_end_matches(".tar");
    if file.extension()? == "whl" {
        let mut parts = stem.split('-');
        return parts.next().zip(parts.next());
    }
    stem.rsplit_once('-')
}

fn run(
    cx: &mut ResolveCtx<'_>,
    line: &Line,
    verb: &[&str],
    mut rest: Vec<String>,
    output: String,
) -> Result<(), ResolveError> {
    let log = cx.scratch("log")?;
    let source = index(cx, line);
    cx.link.follow_log(
        &log,
        if source == Supply::Registry && cx.settings.is_built_in { Supply::Public } else { source },
    );
    let end = rest.iter().position(|word| word == "--").unwrap_or(rest.len());
    rest.splice(end..end, [format!("--log={}", log.display()), output]);
    // pip takes `--python` only before the verb.
    let outcome = cx.run(&cx.here.clone(), &[line.only("--python"), words(&verb.join(" ")), rest].concat());
    cx.settings.is_built_in &= is_log_of_built_in_index(&locks::read_text(&log).unwrap_or_default());
    outcome.map(drop)
}
