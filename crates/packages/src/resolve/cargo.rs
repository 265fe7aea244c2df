//! cargo. Nothing that it does here runs a crate's code.

use std::path::{Path, PathBuf};

use agentsh_policy::packages::Ecosystem;
use serde::Deserialize;

use super::context::{ResolveCtx, words};
use super::shadow::Shadow;
use crate::commands::{Install, Line, Parsed, Task};
use crate::package::{Package, Supply};
use crate::{ResolveError, locks};

const SETTINGS: &str = "-Z --config --offline";
const MAX_ALIASES: usize = 8;

#[derive(Deserialize)]
struct Metadata {
    workspace_root: PathBuf,
    packages: Vec<Member>,
}

#[derive(Deserialize)]
struct Member {
    name: String,
    manifest_path: PathBuf,
    dependencies: Vec<Dependency>,
}

#[derive(Deserialize)]
struct Dependency {
    name: String,
    path: Option<PathBuf>,
    registry: Option<String>,
    source: Option<String>,
}

pub fn resolve(cx: &mut ResolveCtx<'_>, parsed: &Parsed) -> Result<(), ResolveError> {
    let Parsed { task, verb, line } = parsed;
    let start = cx.folder(line, "-C");
    if *task == Task::Unknown {
        return match expand_alias(cx, &start, verb, line)? {
            Some(readings) => readings.iter().try_for_each(|parsed| resolve_verb(cx, parsed)),
            // It is a program of its own, and will run cargo again if it builds.
            None if is_plugin(cx, verb) => Ok(()),
            None => {
                cx.name_specs(line.operands())?;
                cx.try_each(line, |cx, spec| alone(cx, line, &start, spec));
                resolve_verb(cx, parsed)
            }
        };
    }
    resolve_verb(cx, parsed)
}

/// What the command comes to, if its verb is an alias.
fn expand_alias(
    cx: &mut ResolveCtx<'_>,
    start: &Path,
    verb: &str,
    line: &Line,
) -> Result<Option<Vec<Parsed>>, ResolveError> {
    let listed = cx.run(start, &[line.only("--config"), words("--list")].concat())?.stdout;
    let meaning = |verb: &str| {
        listed.lines().find_map(|it| {
            it.trim_start().strip_prefix(verb)?.strip_prefix(' ')?.trim_start().strip_prefix("alias: ")
        })
    };
    let (mut verb, mut line, mut expanded) = (verb.to_owned(), line.clone(), None);
    for _ in 0..MAX_ALIASES {
        let Some(meaning) = meaning(&verb) else { break };
        let arguments = [words(meaning), line.rewritten("", &[])].concat();
        let readings = Install { arguments, ..cx.job.install.clone() }.readings();
        let readings = expanded.insert(readings.map_err(|_| ResolveError::Alias(verb.clone()))?);
        let [Parsed { task: Task::Unknown, verb: next, line: rest }] = &readings[..] else { break };
        (verb, line) = (next.clone(), rest.clone());
    }
    // An alias may be changed in any of many files.
    if expanded.is_some() {
        cx.forbid_reuse();
    }
    Ok(expanded)
}

fn resolve_verb(cx: &mut ResolveCtx<'_>, Parsed { task, line, .. }: &Parsed) -> Result<(), ResolveError> {
    let start = cx.folder(line, "-C");
    let source = if line.has("--registry --index --git") { Supply::Elsewhere } else { Supply::Registry };
    let named = || {
        line.operands()
            .filter_map(|it| Package::named(Ecosystem::Cargo, it))
            .map(|it| Package { source, ..it })
    };
    match task {
        // The next build settles the versions.
        Task::Declare if line.has("--path") => Ok(()),
        Task::Declare => cx.name(named().collect()),
        Task::Alone if line.has("--list") => Ok(()),
        Task::Alone => match line.values("--path").last() {
            Some(folder) => project(
                cx,
                line,
                &start,
                &start.join(folder).join("Cargo.toml"),
                !line.has("--locked --frozen"),
            ),
            None if line.has("--git") && line.operands().next().is_none() => {
                let url = line.values("--git").last().unwrap_or_default();
                let name =
                    url.trim_end_matches('/').trim_end_matches(".git").rsplit('/').next().unwrap_or(url);
                alone(cx, line, &start, name).map_err(|cause| ResolveError::UnnamedCrate(cause.into()))
            }
            None => {
                cx.name(named().collect())?;
                line.operands().try_for_each(|spec| alone(cx, line, &start, spec))
            }
        },
        _ => {
            let given = line.values("--manifest-path").last().map(|file| start.join(file));
            let Some(manifest) = given.or_else(|| Some(cx.nearest(&start, "Cargo.toml")?.join("Cargo.toml")))
            else {
                return Ok(());
            };
            project(cx, line, &start, &manifest, false)
        }
    }
}

fn is_plugin(cx: &ResolveCtx<'_>, verb: &str) -> bool {
    let name = format!("cargo-{verb}");
    let home =
        cx.variable("CARGO_HOME").map(Path::to_owned).or_else(|| Some(cx.variable("HOME")?.join(".cargo")));
    cx.find_program(&name).is_some() || home.is_some_and(|home| home.join("bin").join(name).exists())
}

fn arguments(command: &str, line: &Line, manifest: &Path) -> Vec<String> {
    let mut arguments =
        [words(command), line.only(SETTINGS), vec![format!("--manifest-path={}", manifest.display())]]
            .concat();
    if line.has("--frozen") || command.contains("--locked") {
        arguments.retain(|word| word != "--offline");
        arguments.push("--offline".to_owned());
    }
    arguments
}

fn metadata(cx: &mut ResolveCtx<'_>, start: &Path, arguments: &[String]) -> Result<Metadata, ResolveError> {
    serde_json::from_str(&cx.run(start, arguments)?.stdout)
        .map_err(|_| ResolveError::Unclear("cargo's metadata is not valid"))
}

/// `cargo install` passes over the lock file, and so resolves `afresh`.
fn project(
    cx: &mut ResolveCtx<'_>,
    line: &Line,
    start: &Path,
    manifest: &Path,
    afresh: bool,
) -> Result<(), ResolveError> {
    cx.consult(manifest);
    let described =
        match metadata(cx, start, &arguments("metadata --format-version=1 --no-deps", line, manifest)) {
            // That needs no network, so the command itself will stop at the same fault, and say it better.
            Err(_) if cx.complaint().contains("Cargo.toml") => {
                cx.forbid_reuse();
                return Ok(());
            }
            described => described?,
        };
    let root = &described.workspace_root;
    let dependencies = || described.packages.iter().flat_map(|member| &member.dependencies);
    let manifests =
        dependencies().filter_map(|it| it.path.as_ref()).chain([root]).map(|it| it.join("Cargo.toml"));
    for file in manifests.chain(described.packages.iter().map(|member| member.manifest_path.clone())) {
        cx.consult(&file);
    }
    let files = [root.join("Cargo.lock")];
    let has_lock = cx.consult(&files[0]);
    if dependencies().next().is_none() {
        return Ok(());
    }
    let is_current = |cx: &mut ResolveCtx<'_>| {
        cx.run(start, &arguments("update --workspace --locked", line, manifest)).is_ok()
    };
    if line.has("--locked --frozen") && has_lock || (has_lock && !afresh && is_current(cx)) {
        return cx.locked(&files).map(|packages| cx.add(packages));
    }
    let is_public = |it: &&Dependency| {
        it.registry.is_none() && it.source.as_ref().is_some_and(|it| it.starts_with("registry+"))
    };
    let declared = dependencies()
        .filter(is_public)
        .map(|it| Package::new(Ecosystem::Cargo, &it.name, None, Supply::Registry));
    cx.name(declared.collect())?;

    let manifest = manifest.canonicalize().map_err(ResolveError::io("find", manifest))?;
    let mut shadow = Shadow::of(cx, root)?;
    shadow.open(start)?;
    let command = if afresh { "generate-lockfile" } else { "update --workspace" };
    cx.relock(&shadow, start, &arguments(command, line, &shadow.place(&manifest)), &files)
}

/// Resolves a crate as the one dependency of an empty project.
fn alone(cx: &mut ResolveCtx<'_>, line: &Line, start: &Path, spec: &str) -> Result<(), ResolveError> {
    let (name, version) =
        spec.split_once('@').unwrap_or((spec, line.values("--version --vers").last().unwrap_or("*")));
    // To `cargo install`, a bare version is that version alone.
    let exactly = if version.starts_with(|it: char| it.is_ascii_digit()) { "=" } else { "" };
    let features: Vec<&str> = line.values("-F --features").flat_map(|list| list.split([',', ' '])).collect();
    let mut wanted =
        format!("features = {features:?}, default-features = {}", !line.has("--no-default-features"));
    // In a repository, `*` would not match a pre-release.
    if version != "*" || !line.has("--git") {
        wanted += &format!(", version = {:?}", format!("{exactly}{}", version.replace("latest", "*")));
    }
    for key in ["registry", "index", "git", "branch", "tag", "rev"] {
        let (option, key) = (format!("--{key}"), key.replace("index", "registry-index"));
        wanted.extend(line.values(&option).last().map(|value| format!(", {key} = {value:?}")));
    }

    let manifest = cx.scratch(&format!("crate-{}/Cargo.toml", name.replace(['/', '.'], "")))?;
    let own = "[workspace]\n[package]\nname = \"agentsh-resolve\"\nversion = \"0.0.0\"\n[lib]\npath = \"Cargo.toml\"";
    cx.write(&manifest, &format!("{own}\n[dependencies]\n{name:?} = {{ {wanted} }}\n"))?;
    cx.run(start, &arguments("generate-lockfile", line, &manifest))?;
    let mut packages = locks::read(&manifest.with_file_name("Cargo.lock"))?;
    if line.has("--locked --frozen") {
        // The lock file that counts is in the crate, which this downloads and unpacks.
        let described = metadata(cx, start, &arguments("metadata --format-version=1", line, &manifest))?;
        let is_it = |other: &str| Ecosystem::Cargo.normalize(other) == Ecosystem::Cargo.normalize(name);
        let own = described.packages.iter().find(|it| is_it(&it.name)).and_then(|it| {
            // A repository's is at the top of its workspace.
            let folders = it.manifest_path.ancestors().skip(1).take(if line.has("--git") { 4 } else { 1 });
            folders.map(|folder| folder.join("Cargo.lock")).find(|lock| lock.exists())
        });
        if let Some(lock) = own {
            packages.retain(|package| is_it(&package.name));
            packages.extend(locks::read(&lock)?);
        }
    }
    cx.add_new(packages);
    Ok(())
}
