//! uv.

use agentsh_policy::packages::Ecosystem;
use toml::Value;

use super::context::{ResolveCtx, words};
use super::python::{REQUIREMENTS, add_installed, index, name_all};
use super::shadow::{Shadow, members};
use crate::commands::{Line, Parsed, Task, is_in};
use crate::package::{Package, Supply};
use crate::{ResolveError, locks};

/// uv's options that bear on which versions it picks.
const UV_CHOICE: &str = "-i --index-url --index --default-index --extra-index-url -f --find-links --no-index --index-strategy \
                         --resolution --prerelease --exclude-newer --offline --config-file --no-config --cache-dir --no-cache \
                         --allow-insecure-host --keyring-provider --native-tls --no-sources --no-build -p --python \
                         --system-certs --trusted-host --cert --client-cert --pre --fork-strategy \
                         --exclude-newer-package --no-build-isolation --no-build-isolation-package -C --config-setting \
                         --config-settings -U --upgrade -P --upgrade-package";
/// Those that `pip compile` takes as well.
const PIP_CHOICE: &str = "-c --constraint --constraints --override --overrides --excludes -b --build-constraints \
                          --torch-backend --python-platform";

pub fn resolve(cx: &mut ResolveCtx<'_>, Parsed { task, verb, line }: &Parsed) -> Result<(), ResolveError> {
    let mut specs: Vec<&str> =
        line.values("--with -w --with-executables-from").flat_map(split_requirements).collect();
    let editables: Vec<_> = line.values("--with-editable").flat_map(split_requirements).collect();
    specs.extend(editables);
    let files: Vec<_> = line.values(REQUIREMENTS).collect();
    match task {
        Task::Alone if verb.starts_with("pip.") => pip(cx, verb, line),
        Task::Alone | Task::Run => tool(cx, line, specs, &files),
        Task::Upgrade => upgrade_tools(cx, line),
        Task::Unknown => {
            cx.name_specs(line.operands())?;
            cx.try_each(line, |cx, spec| alone(cx, line, &[spec], &[], Vec::new()));
            alone(cx, line, &specs, &files, Vec::new())?;
            project(cx, *task, verb, line)
        }
        _ => {
            let folder = cx.folder(line, "--directory");
            let is_script = |name: &&str| name.ends_with(".py") || line.has("--script -s --gui-script");
            let script = line.values("--script").chain(line.operands()).next().filter(is_script);
            let inline = script.and_then(|script| inline_dependencies(&cx.text(&folder.join(script))));
            specs.extend(inline.iter().flatten().map(String::as_str));
            if *task == Task::Add && line.has("--script") {
                specs.extend(line.operands());
            }
            if *task != Task::Add || line.has("--script") {
                alone(cx, line, &specs, &files, Vec::new())?;
            }
            let is_apart =
                inline.is_some() || line.has("--no-project") || line.values("--script").next().is_some();
            if is_apart || (*task == Task::SyncAndRun && line.has("--no-sync")) {
                return Ok(());
            }
            project(cx, *task, verb, line)
        }
    }
}

fn pip(cx: &mut ResolveCtx<'_>, verb: &str, line: &Line) -> Result<(), ResolveError> {
    let (mut specs, mut files) = (Vec::new(), line.values(REQUIREMENTS).collect::<Vec<_>>());
    if verb == "pip.sync" { &mut files } else { &mut specs }.extend(line.operands());
    name_all(cx, line, &specs, &files)?;
    let arguments =
        line.rewritten_with_verb("--quiet --dry-run --color --no-progress", &["--no-progress", "--dry-run"]);
    let arguments: Vec<_> = arguments.into_iter().filter_map(unquiet).collect();
    let said = cx.run(&cx.here.clone(), &arguments)?.stderr;
    if !said.lines().any(|line| line.starts_with("Would ")) {
        return Err(ResolveError::Unclear("uv did not say what it would install"));
    }
    let source = index(cx, line);
    cx.add(said.lines().filter_map(|line| pinned(line.strip_prefix(" + ")?, source)));
    Ok(())
}

fn tool(cx: &mut ResolveCtx<'_>, line: &Line, with: Vec<&str>, files: &[&str]) -> Result<(), ResolveError> {
    let written = line.values("--from").chain(line.operands()).next().unwrap_or_default();
    let tool = match written.split_once('@') {
        Some((name, "latest")) => name.to_owned(),
        Some((name, version)) if !written.contains('/') => format!("{name}=={version}"),
        _ => written.to_owned(),
    };
    let is_interpreter = |name: &str| {
        is_in(
            "python pythonw pypy cpython",
            name.trim_end_matches(|it: char| it.is_ascii_digit() || ".=".contains(it)),
        )
    };
    let is_bare = with.is_empty() && files.is_empty() && line.has_only("--from -q --quiet --offline");
    let specs: Vec<_> = Some(tool.as_str())
        .filter(|it| !it.is_empty() && !is_interpreter(it))
        .into_iter()
        .chain(with)
        .collect();
    let Err(cause) = alone(cx, line, &specs, files, Vec::new()) else { return Ok(()) };
    // `uvx` needs no index to run a tool that is installed.
    let Some(Package { name, .. }) =
        Package::named(Ecosystem::Pypi, written).filter(|it| is_bare && it.name == written)
    else {
        return Err(cause);
    };
    let folder =
        cx.folder_from("tool dir").ok().map(|it| it.join(name)).filter(|it| it.exists()).ok_or(cause)?;
    add_installed(cx, &folder)
}

/// Each tool has a receipt, with what was asked for and where.
fn upgrade_tools(cx: &mut ResolveCtx<'_>, line: &Line) -> Result<(), ResolveError> {
    let folder = cx.folder_from("tool dir")?;
    let mut wanted: Vec<String> =
        line.operands().map(|spec| spec.replace("@latest", "").replace('@', "==")).collect();
    if line.has("--all") {
        wanted.extend(
            folder
                .read_dir()
                .into_iter()
                .flatten()
                .flatten()
                .filter_map(|it| it.file_name().into_string().ok()),
        );
    }
    for spec in wanted {
        let Some(package) = Package::named(Ecosystem::Pypi, &spec) else { continue };
        let (environment, no_value) = (folder.join(&package.name), Value::Boolean(false));
        let receipt = environment.join("uv-receipt.toml");
        if !cx.consult(&receipt) {
            continue;
        }
        let receipt = Value::Table(locks::table(&cx.text(&receipt))?);
        let receipt = receipt.get("tool").unwrap_or(&no_value);
        let listed = |key: &str| {
            receipt.get(key).and_then(Value::as_array).into_iter().flatten().filter_map(requirement)
        };
        let mut specs: Vec<_> = listed("requirements").collect();
        specs.extend(Some(spec).filter(|spec| *spec != package.name));
        let mut options = receipt.get("options").map(recorded_options).unwrap_or_default();
        cx.settings.is_built_in &=
            !options.iter().any(|it| it.contains("index") || it.contains("find-links"));
        for key in ["constraints", "overrides"] {
            let file = cx.scratch(key)?.with_extension("txt");
            cx.write(&file, &listed(key).collect::<Vec<_>>().join("\n"))?;
            options.push(format!("--{key}={}", file.display()));
        }
        // What the command line says outranks the receipt, and uv takes most options only once.
        options.retain(|it| it.starts_with("--index=") || !line.has(it.split('=').next().unwrap_or(it)));
        options.extend((!line.has("-p --python")).then(|| format!("--python={}", environment.display())));
        alone(cx, line, &specs.iter().map(String::as_str).collect::<Vec<_>>(), &[], options)?;
    }
    Ok(())
}

/// One of a receipt's requirements, as a line of a requirements file.
fn requirement(written: &Value) -> Option<String> {
    let text = |key: &str| written.get(key).and_then(Value::as_str);
    let Some(name) = text("name") else { return written.as_str().map(str::to_owned) };
    let extras =
        written.get("extras").and_then(Value::as_array).into_iter().flatten().filter_map(Value::as_str);
    let git = text("git").map(|url| match url.split_once(['?', '#']) {
        Some((url, query)) => match query
            .split(['#', '&'])
            .find_map(|it| it.split_once('=').filter(|it| is_in("rev tag branch", it.0)))
        {
            Some((_, reference)) => format!("git+{url}@{reference}"),
            None => format!("git+{url}"),
        },
        None => format!("git+{url}"),
    });
    let place =
        git.or(["url", "path", "directory", "editable"].into_iter().find_map(text).map(str::to_owned));
    let wanted =
        place.map_or(text("specifier").unwrap_or_default().to_owned(), |place| format!(" @ {place}"));
    Some(format!("{name}[{}]{wanted}", extras.collect::<Vec<_>>().join(",")))
}

fn recorded_options(options: &Value) -> Vec<String> {
    let mut words = Vec::new();
    for key in "index index-url extra-index-url find-links index-strategy resolution prerelease exclude-newer"
        .split(' ')
    {
        let Some(value) = options.get(key) else { continue };
        for item in value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice) {
            let is_default = item.get("default").and_then(Value::as_bool) == Some(true);
            let key = if is_default { "default-index" } else { key };
            // Of several, the first is the one in force.
            if is_default && words.iter().any(|it: &String| it.starts_with("--default-index")) {
                continue;
            }
            words.extend(item.get("url").unwrap_or(item).as_str().map(|value| format!("--{key}={value}")));
        }
    }
    words.extend(
        options.get("no-index").filter(|it| it.as_bool() == Some(true)).map(|_| "--no-index".to_owned()),
    );
    words
}

/// `word` without the `q`s, if it is a run of uv's short options.
fn unquiet(word: String) -> Option<String> {
    match word.strip_prefix('-').filter(|letters| letters.chars().all(|letter| "qUnrecp".contains(letter))) {
        Some(letters) if letters.contains('q') => Some(word.replace('q', "")).filter(|left| left != "-"),
        _ => Some(word),
    }
}

/// `--with a,b` names two packages, and `--with 'a>1,<2'` one.
fn split_requirements(value: &str) -> Vec<&str> {
    if value.contains(['[', '<', '>', ';']) { vec![value] } else { value.split(',').collect() }
}

/// Reads a line of uv's output. `None` for a folder of the user's.
fn pinned(line: &str, source: Supply) -> Option<Package> {
    let (spec, place) = line.split_once(" @ ").or(line.split_once(" (from ")).unwrap_or((line, ""));
    let is_archive = [".whl", ".gz", ".zip"].iter().any(|ending| place.contains(ending));
    let package =
        Package::named(Ecosystem::Pypi, spec).filter(|_| is_archive || !place.starts_with("file:"))?;
    Some(Package { source: if place.is_empty() { source } else { Supply::Elsewhere }, ..package })
}

/// What a script asks for in its `# /// script` block. If that has sources or indexes of its own, nothing:
/// its environment is checked when Python starts in it.
fn inline_dependencies(script: &str) -> Option<Vec<String>> {
    let mut lines = script.lines().skip_while(|line| line.trim_end() != "# /// script");
    lines.next()?;
    let block: Vec<_> =
        lines.take_while(|line| line.trim_end() != "# ///").map_while(|it| it.strip_prefix('#')).collect();
    let block = locks::table(&block.join("\n")).ok()?;
    let listed = block.get("dependencies").filter(|_| !block.contains_key("tool")).and_then(Value::as_array);
    Some(listed.into_iter().flatten().filter_map(|it| it.as_str().map(str::to_owned)).collect())
}

fn alone(
    cx: &mut ResolveCtx<'_>,
    line: &Line,
    specs: &[&str],
    files: &[&str],
    more: Vec<String>,
) -> Result<(), ResolveError> {
    if specs.is_empty() && files.is_empty() {
        return Ok(());
    }
    name_all(cx, line, specs, files)?;
    let wanted = cx.scratch("wanted")?.with_extension("in");
    cx.write(&wanted, &specs.join("\n"))?;
    let files = files.iter().map(|&it| it.to_owned()).chain([wanted.display().to_string()]).collect();
    let options = line.only_if(|name| is_in(UV_CHOICE, name) || is_in(PIP_CHOICE, name));
    let mut arguments = [words("pip compile --no-header --no-annotate"), options, more, files].concat();
    let folder = cx.folder(line, "--directory");
    let said = cx.run(&folder, &arguments).or_else(|cause| {
        // For a tool or a script, uv goes on to find a Python that is new enough.
        let (_, needed) = cx.complaint().split_once("Python>=").ok_or(cause)?;
        let version: String = needed.chars().take_while(|it| it.is_ascii_digit() || *it == '.').collect();
        arguments.push(format!("--python-version={}", version.trim_end_matches('.')));
        cx.run(&folder, &arguments)
    })?;
    let source = index(cx, line);
    cx.add(said.stdout.lines().filter_map(|line| pinned(line, source)));
    Ok(())
}

fn project(cx: &mut ResolveCtx<'_>, task: Task, verb: &str, line: &Line) -> Result<(), ResolveError> {
    if task == Task::Add {
        let files: Vec<_> = line.values(REQUIREMENTS).collect();
        name_all(cx, line, &line.operands().collect::<Vec<_>>(), &files)?;
    }
    let start = cx.folder(line, "--directory").join(line.values("--project").last().unwrap_or("."));
    let chosen = cx.variable("UV_PROJECT").filter(|_| !line.has("--project")).map(|it| start.join(it));
    let start = chosen.unwrap_or(start);
    let start = start.canonicalize().unwrap_or(start);
    // They would lead the client out of the shadow.
    cx.job.environment.retain(|it| !it.starts_with(b"UV_PROJECT=") && !it.starts_with(b"UV_WORKING_DIR="));
    let Some(project) = cx.nearest(&start, "pyproject.toml") else { return Ok(()) };
    let mut manifest =
        |folder: &std::path::Path| locks::table(&cx.text(&folder.join("pyproject.toml"))).map(Value::Table);
    let setting = |manifest: &Value, key: &str| manifest.get("tool")?.get("uv")?.get(key).cloned();
    let workspace =
        project.ancestors().find(|it| manifest(it).is_ok_and(|it| setting(&it, "workspace").is_some()));
    if let Ok(own) = manifest(&project) {
        // It may hold only other tools' settings.
        let has_needs = own.get("project").or(own.get("dependency-groups")).is_some() || workspace.is_some();
        if !has_needs || setting(&own, "managed") == Some(Value::Boolean(false)) {
            return Ok(());
        }
    }
    let top = workspace.unwrap_or(&project);
    let mut files = vec![top.join("uv.lock"), project.join("uv.lock")];
    files.dedup();
    let is_edit = matches!(task, Task::Add | Task::Change);
    let is_on = |name: &&str| {
        cx.variable(name).is_some_and(|it| is_in("1 true t yes y on", it.to_string_lossy().to_lowercase()))
    };
    let is_locked = (line.has("--frozen --locked") || ["UV_FROZEN", "UV_LOCKED"].iter().any(is_on))
        && !line.has("--no-frozen --no-locked");
    if workspace.is_some() {
        members(cx, top, "pyproject.toml")?;
    }
    let locking =
        [words("lock"), line.only_if(|name| is_in(UV_CHOICE, name) || name == "--upgrade-group")].concat();
    // It writes nothing, so it needs no shadow.
    let is_current = |cx: &mut ResolveCtx<'_>| {
        cx.consult(&files[0])
            && !line.has("-U --upgrade -P --upgrade-package --upgrade-group")
            && cx.run(&start, &[locking.clone(), words("--locked")].concat()).is_ok()
    };
    if !is_edit && (is_locked || is_current(cx)) {
        return cx.locked(&files).map(|packages| cx.add(packages));
    }
    cx.job.environment.retain(|it| !it.starts_with(b"UV_FROZEN=") && !it.starts_with(b"UV_LOCKED="));
    let mut shadow = Shadow::of(cx, top)?;
    shadow.open(&start)?;
    if workspace.is_some() {
        shadow.open_members(cx, "pyproject.toml")?;
    }
    let dropped = "--directory --project --no-sync --frozen --active --no-progress";
    let arguments = match verb {
        "upgrade" => line.rewritten_with_verb(dropped, &["--no-progress"]),
        _ if is_edit => line.rewritten_with_verb(dropped, &["--no-progress", "--no-sync"]),
        _ => locking,
    };
    cx.relock(&shadow, &start, &arguments, &files)
}

/// uv's help has the address of its built-in index.
pub fn built_in_index(cx: &mut ResolveCtx<'_>) -> Option<String> {
    let help = cx.run(&cx.here.clone(), &words("lock --help")).ok()?.stdout;
    let (_, rest) = help.split_once("--default-index")?.1.split_once("<https://")?;
    Some(format!("https://{}", rest.split_once('>')?.0))
}
