//! npm, pnpm, yarn and bun.

use std::path::{Path, PathBuf};

use agentsh_policy::packages::Ecosystem;
use serde_json::{Value, json};

use super::context::{ResolveCtx, words};
use super::shadow::{Shadow, members};
use crate::ResolveError;
use crate::commands::{Client, Line, Parsed, Task, is_in};
use crate::package::Package;

const FOLDER: &str = "--prefix -C --dir --cwd";
/// These would have the client write elsewhere, write no lock file, ask questions, or be told something twice.
const DROPPED: &str = "--prefix -C --dir --cwd --modules-folder --modules-dir --lockfile-dir --virtual-store-dir --mode \
                       --dry-run --no-save --no-package-lock --no-lockfile --pure-lockfile --silent -s --loglevel \
                       --lockfile-only --ignore-scripts --no-ignore-scripts -i --interactive --no-bail --yarn";
const REGISTRY: &str = "--registry --reg --userconfig --globalconfig --npmrc-auth-file --cache --tag --before --offline \
                        --prefer-offline --proxy --https-proxy --cafile --legacy-peer-deps --force --min-release-age \
                        --minimum-release-age --allow-git --allow-remote";
/// Yarn 1 takes these for the names of scripts, or refuses them.
const ONLY_IN_LATER_YARNS: &str =
    "up dlx dedupe rebuild patch-commit set.resolution version.apply workspaces.focus";

struct Project {
    /// Where the client starts.
    start: PathBuf,
    /// The nearest folder with a manifest.
    folder: PathBuf,
    workspace: Option<PathBuf>,
}

impl Project {
    fn find(cx: &mut ResolveCtx<'_>, start: PathBuf, is_given: bool) -> Self {
        let folder = cx.nearest(&start, "package.json").filter(|_| !is_given).unwrap_or(start.clone());
        let mut above = folder.ancestors().take(if is_given { 1 } else { usize::MAX });
        Self { workspace: above.find(|it| is_workspace(cx, it)).map(Path::to_owned), start, folder }
    }

    fn top(&self) -> &Path {
        self.workspace.as_ref().unwrap_or(&self.folder)
    }

    fn members(&self, cx: &mut ResolveCtx<'_>) -> Result<Vec<PathBuf>, ResolveError> {
        self.workspace.as_ref().map_or(Ok(vec![self.folder.clone()]), |top| members(cx, top, "package.json"))
    }

    fn lock_files(&self, cx: &mut ResolveCtx<'_>) -> Result<Vec<PathBuf>, ResolveError> {
        let mut folders = vec![self.top().to_owned(), self.folder.clone()];
        if cx.settings.is_off("shared-workspace-lockfile") || cx.settings.is_off("sharedworkspacelockfile") {
            folders.extend(self.members(cx)?);
        }
        folders.dedup();
        let mut files: Vec<_> = folders.iter().map(|folder| lock_file(cx, folder)).collect();
        // pnpm can be told to install crates and Python's packages too.
        for (setting, file) in [("cargo:", "Cargo.lock"), ("python:", "pylock.toml")] {
            let is_on = cx.job.install.client == Client::Pnpm && cx.settings.mentions(setting);
            files.extend(folders.iter().filter(|_| is_on).map(|folder| folder.join(file)));
        }
        Ok(files)
    }
}

pub fn resolve(cx: &mut ResolveCtx<'_>, parsed: &Parsed) -> Result<(), ResolveError> {
    let (Parsed { task, verb, line }, client) = (parsed, cx.job.install.client);
    // npm takes the folder that it is given for the project, and otherwise looks upwards.
    let project = Project::find(cx, cx.folder(line, FOLDER), client == Client::Npm && line.has(FOLDER));
    if client == Client::Yarn && is_in(ONLY_IN_LATER_YARNS, verb) && is_yarn_1(cx, &project.start)? {
        return Ok(());
    }
    let operands = || line.operands().map(str::to_owned);
    let specs: Vec<String> = match task {
        Task::Unknown if is_script(cx, &project, verb)? => return Ok(()),
        Task::Locked => {
            let files = project.lock_files(cx)?;
            if client == Client::Npm || (files.iter().any(|it| it.exists()) && !lacks_entries(cx, &project)?)
            {
                return cx.locked(&files).map(|packages| cx.add(packages));
            }
            Vec::new()
        }
        Task::Run => {
            let set =
                ["npm_config_package", "NPM_CONFIG_PACKAGE"].iter().find_map(|it| cx.variable(it)?.to_str());
            let mut specs: Vec<_> = line.values("-p --package").map(str::to_owned).collect();
            if specs.is_empty() {
                specs.extend(set.iter().flat_map(|it| it.split("\n\n")).map(str::to_owned).chain(operands()));
                specs.retain(|it| !is_installed(cx, &project.start, it));
            }
            specs
        }
        // To bun, `user/repository` is a template, whose dependencies it starts itself again to install.
        Task::Create => operands()
            .filter(|it| client != Client::Bun || it.starts_with('@') || !it.contains('/'))
            .map(|it| initializer(&it))
            .collect(),
        Task::Upgrade if line.operands().next().is_none() => global_names(cx)?,
        Task::Link => {
            let global = cx.folder_from("root --global")?;
            let is_there = |spec: &String| {
                Package::named(Ecosystem::Npm, spec)
                    .is_none_or(|it| it.name == *spec && global.join(spec).exists())
            };
            operands().filter(|spec| !is_there(spec)).collect()
        }
        Task::Alone if line.operands().next().is_none() => vec![".".to_owned()],
        Task::Add | Task::Alone | Task::Upgrade | Task::Unknown => operands().collect(),
        _ => Vec::new(),
    };
    cx.name(specs.iter().filter_map(|spec| named(spec)).collect())?;
    match task {
        Task::Run | Task::Create | Task::Alone | Task::Upgrade => {
            return alone(cx, line, &project.folder, specs);
        }
        Task::Link => alone(cx, line, &project.folder, specs)?,
        Task::Unknown => {
            cx.try_each(line, |cx, spec| alone(cx, line, &project.folder, vec![spec.to_owned()]))
        }
        _ if !project.folder.is_dir() => return alone(cx, line, &cx.here.clone(), specs),
        _ => {}
    }
    if !matches!(task, Task::Add | Task::Change)
        && !project.folder.join("package.json").exists()
        && project.workspace.is_none()
    {
        return Ok(());
    }
    relock(cx, &project, parsed)
}

fn named(spec: &str) -> Option<Package> {
    match spec.split_once(':') {
        Some(("pypi", spec)) => Package::named(Ecosystem::Pypi, spec),
        Some(("crate", spec)) => Package::named(Ecosystem::Cargo, spec),
        Some(("npm", spec)) => Package::named(Ecosystem::Npm, spec),
        _ => Package::named(Ecosystem::Npm, spec),
    }
}

fn registry_options(line: &Line) -> Vec<String> {
    line.only_if(|name| is_in(REGISTRY, name) || name.ends_with("registry"))
}

fn relock(
    cx: &mut ResolveCtx<'_>,
    project: &Project,
    Parsed { task, verb, line }: &Parsed,
) -> Result<(), ResolveError> {
    let mut shadow = Shadow::of(cx, project.top())?;
    shadow.open(&project.start)?;
    if project.workspace.is_some() {
        shadow.open_members(cx, "package.json")?;
    }
    // Without one, the client would look for a project above the shadow.
    if !project.folder.join("package.json").exists() {
        cx.write(&shadow.place(&project.folder.join("package.json")), "{}")?;
    }
    let mut added = lock_only(cx, &mut shadow, project.top(), verb)?;
    let is_yarn_1 = added.contains(&"--non-interactive");
    // The verb is exchanged where it would do more than install, or ask what to install.
    let mut line = line.clone();
    match (cx.job.install.client, verb.as_str()) {
        (Client::Npm | Client::Pnpm, "install-test" | "it") | (Client::Bun, "dedupe") => {
            line.replace_verb("install")
        }
        (Client::Bun, "up") => line.replace_verb("update"),
        (Client::Yarn, "upgrade-interactive" | "upgradeInteractive") if is_yarn_1 => {
            line.replace_verb("upgrade")
        }
        (Client::Yarn, "upgrade-interactive") => {
            line.replace_verb("up");
            added.extend(["*", "@*/*"]);
        }
        _ => {}
    }
    let arguments = match task {
        Task::Add | Task::Change => line.rewritten_with_verb(DROPPED, &added),
        _ => [words("install"), line.only_if(|name| name.ends_with("registry")), words(&added.join(" "))]
            .concat(),
    };
    let files = project.lock_files(cx)?;
    if ignores_lock(cx, &line) {
        files.iter().for_each(|file| drop(std::fs::remove_file(shadow.place(file))));
    }
    // These install what the lock file lacks, and do not write that down.
    if cx.job.install.client == Client::Npm && is_in("dedupe ddp prune", verb) {
        let installing = [words("install"), line.rewritten(DROPPED, &added)].concat();
        cx.run(&shadow.place(&project.start), &installing)?;
    }
    cx.relock(&shadow, &project.start, &arguments, &files)
}

/// Whether the client has been told to choose versions afresh, whatever the lock file says.
fn ignores_lock(cx: &ResolveCtx<'_>, line: &Line) -> bool {
    line.has("--no-package-lock --no-lockfile")
        || line.values("--package-lock --lockfile --config.lockfile").any(|it| it == "false")
        || cx.settings.is_off("package-lock")
        || cx.settings.is_off("lockfile")
}

/// Even with a frozen lock file, yarn 1 installs what a workspace's member asks for and the file lacks.
fn lacks_entries(cx: &mut ResolveCtx<'_>, project: &Project) -> Result<bool, ResolveError> {
    if cx.job.install.client != Client::Yarn {
        return Ok(false);
    }
    let lock = cx.text(&project.top().join("yarn.lock"));
    if lock.contains("\n__metadata:") {
        return Ok(false);
    }
    let headings = lock
        .lines()
        .filter(|line| !line.starts_with(' '))
        .flat_map(|line| line.trim_end_matches(':').split(", "));
    let locked: std::collections::HashSet<_> = headings.map(|request| request.trim_matches('"')).collect();
    let manifests: Vec<_> = project.members(cx)?.iter().map(|folder| manifest(cx, folder)).collect();
    let lists = manifests
        .iter()
        .flat_map(|it| ["dependencies", "devDependencies", "optionalDependencies"].map(|key| &it[key]));
    Ok(lists.filter_map(Value::as_object).flatten().any(|(name, range)| {
        !locked.contains(format!("{name}@{}", range.as_str().unwrap_or_default()).as_str())
            && !manifests.iter().any(|member| member["name"] == *name)
    }))
}

/// Whether a word that is in no table is something of the project's, which the client merely runs.
fn is_script(cx: &mut ResolveCtx<'_>, project: &Project, word: &str) -> Result<bool, ResolveError> {
    let client = cx.job.install.client;
    let has = |cx: &mut ResolveCtx<'_>, folder: &Path| {
        manifest(cx, folder)["scripts"].get(word).is_some()
            || cx.consult(&folder.join("node_modules/.bin").join(word))
    };
    if client == Client::Npm || word.is_empty() {
        return Ok(false);
    }
    Ok(project.start.ancestors().any(|folder| has(cx, folder))
        || (client != Client::Yarn && (cx.find_program(word).is_some() || project.start.join(word).exists()))
        || (client == Client::Bun && ["ts", "js", "tsx"].iter().any(|it| project.start.join(word).with_extension(it).exists()))
        // With Plug'n'Play, only the lock file lists the packages' programs.
        || (client == Client::Yarn && has_program(&cx.text(&project.top().join("yarn.lock")), word))
        || project.members(cx)?.iter().any(|folder| has(cx, folder)))
}

fn has_program(lock: &str, name: &str) -> bool {
    let lists = lock.split("\n  bin:").skip(1);
    let mut entries = lists.flat_map(|list| list.lines().skip(1).map_while(|line| line.strip_prefix("    ")));
    entries.any(|entry| entry.split_once(": ").is_some_and(|(key, _)| key.trim_matches('"') == name))
}

/// What is installed globally, but for links to the user's own folders.
fn global_names(cx: &mut ResolveCtx<'_>) -> Result<Vec<String>, ResolveError> {
    let listed = match cx.job.install.client {
        Client::Yarn => cx.folder_from("global dir").map(|folder| manifest(cx, &folder))?,
        Client::Bun => {
            let within = |name, rest: &str| cx.variable(name).map(|folder| folder.join(rest));
            let folder = within("BUN_INSTALL_GLOBAL_DIR", "").or(within("BUN_INSTALL", "install/global"));
            let folder = folder.or(within("HOME", ".bun/install/global")).unwrap_or_default();
            manifest(cx, &folder)
        }
        _ => serde_json::from_str(&cx.run(&cx.here.clone(), &words("ls --global --json --depth=0"))?.stdout)
            .map_err(|_| ResolveError::Unclear("the list of global packages is not valid"))?,
    };
    let projects = listed.as_array().map_or(std::slice::from_ref(&listed), Vec::as_slice);
    let all = projects.iter().filter_map(|project| project["dependencies"].as_object()).flatten();
    let is_link =
        |about: &Value| ["\"file:", "\"link:"].iter().any(|start| about.to_string().contains(start));
    Ok(all.filter(|(_, about)| !is_link(about)).map(|(name, _)| name.clone()).collect())
}

/// Resolves packages that are installed apart from the project, with its settings.
fn alone(
    cx: &mut ResolveCtx<'_>,
    line: &Line,
    project: &Path,
    specs: Vec<String>,
) -> Result<(), ResolveError> {
    if specs.is_empty() {
        return Ok(());
    }
    let mut shadow = Shadow::blank(cx, project)?;
    let manager = manifest(cx, project).get("packageManager").cloned();
    let manifest = manager.map_or(json!({}), |manager| json!({ "packageManager": manager }));
    cx.write(&shadow.place(&project.join("package.json")), &manifest.to_string())?;
    let lock = lock_file(cx, &shadow.place(project));
    if cx.job.install.client == Client::Yarn {
        cx.write(&lock, "")?;
    }
    let added = words(&lock_only(cx, &mut shadow, project, "add")?.join(" "));
    let specs = cx.anchored(specs);
    cx.run(&shadow.place(project), &[words("add"), registry_options(line), added, specs].concat())?;
    cx.add_new(crate::locks::read(&lock)?);
    Ok(())
}

fn is_yarn_1(cx: &mut ResolveCtx<'_>, folder: &Path) -> Result<bool, ResolveError> {
    Ok(cx.run(folder, &words("--version"))?.stdout.starts_with("1."))
}

/// The options with which the client writes its lock file, and runs no script. The first of each is
/// spare, in case the command's last option wants a value.
fn lock_only(
    cx: &mut ResolveCtx<'_>,
    shadow: &mut Shadow,
    top: &Path,
    verb: &str,
) -> Result<Vec<&'static str>, ResolveError> {
    let client = cx.job.install.client;
    let options = match client {
        Client::Npm => {
            "--no-fund --package-lock-only --ignore-scripts --package-lock --save --no-dry-run --no-global --loglevel=error"
        }
        // Since pnpm 12 an option may be given only once, and `remove` has no `--ignore-scripts`.
        Client::Pnpm => {
            "--config.update-notifier=false --lockfile-only --config.ignore-scripts=true --config.lockfile=true"
        }
        Client::Bun => "--no-summary --lockfile-only --ignore-scripts --save-text-lockfile",
        _ if is_yarn_1(cx, &shadow.place(top))? => {
            // Yarn 1 cannot stop at the lock file, so it unpacks into the shadow.
            "--non-interactive --non-interactive --ignore-scripts --no-bin-links --modules-folder=node_modules"
        }
        _ => {
            shadow.open(&top.join(".yarn"))?;
            let _ = std::fs::remove_file(shadow.place(&top.join(".yarn/cache")));
            "--mode=update-lockfile"
        }
    };
    let quicker = (client == Client::Npm && verb != "audit.fix").then_some("--no-audit");
    Ok(options.split(' ').chain(quicker).collect())
}

fn lock_file(cx: &mut ResolveCtx<'_>, folder: &Path) -> PathBuf {
    let client = cx.job.install.client;
    folder.join(match client {
        Client::Npm if cx.consult(&folder.join("npm-shrinkwrap.json")) => "npm-shrinkwrap.json",
        Client::Npm => "package-lock.json",
        Client::Pnpm => "pnpm-lock.yaml",
        Client::Bun => "bun.lock",
        _ => "yarn.lock",
    })
}

fn manifest(cx: &mut ResolveCtx<'_>, folder: &Path) -> Value {
    serde_json::from_str(&cx.text(&folder.join("package.json"))).unwrap_or_default()
}

fn is_workspace(cx: &mut ResolveCtx<'_>, folder: &Path) -> bool {
    match cx.job.install.client {
        Client::Pnpm => cx.consult(&folder.join("pnpm-workspace.yaml")),
        _ => manifest(cx, folder).get("workspaces").is_some(),
    }
}

/// Whether `npx` or `bunx` would run what the project has, or what is installed globally.
fn is_installed(cx: &mut ResolveCtx<'_>, start: &Path, spec: &str) -> bool {
    let client = cx.job.install.client;
    let is_bare = Package::named(Ecosystem::Npm, spec).is_some_and(|it| it.name == spec);
    let has = |folder: &Path| {
        let modules = folder.join("node_modules");
        let is_own = manifest(cx, folder)["bin"].get(spec).is_some();
        is_own || modules.join(".bin").join(spec).exists() || modules.join(spec).join("package.json").exists()
    };
    is_bare
        && matches!(client, Client::Npm | Client::Bun)
        && (start.ancestors().any(has)
            || (client == Client::Npm
                && cx.find_program(spec).is_some()
                && cx.folder_from("prefix --global").is_ok_and(|it| it.join("bin").join(spec).exists())))
}

/// The package that `npm init` means.
fn initializer(spec: &str) -> String {
    match spec.strip_prefix('@').map(|scoped| (scoped.split_once('/'), scoped.split_once('@'))) {
        Some((Some((scope, rest)), _)) => format!("@{scope}/create-{rest}"),
        Some((None, Some((scope, version)))) => format!("@{scope}/create@{version}"),
        Some((None, None)) => format!("{spec}/create"),
        None => format!("create-{spec}"),
    }
}
