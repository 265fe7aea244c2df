//! poetry.

use super::context::{ResolveCtx, words};
use super::shadow::Shadow;
use crate::commands::{Line, Parsed, Task};
use crate::{ResolveError, locks};

const FOLDER: &str = "-C --directory -P --project";

pub fn resolve(cx: &mut ResolveCtx<'_>, Parsed { task, verb, line }: &Parsed) -> Result<(), ResolveError> {
    if matches!(task, Task::Add | Task::Unknown) || verb == "self.add" {
        cx.name_specs(line.operands())?;
    }
    match task {
        Task::Alone => return itself(cx, verb, line),
        Task::Unknown => cx.try_each(line, |cx, spec| alone(cx, "", vec![spec.to_owned()])),
        _ => {}
    }
    let start = cx.folder(line, FOLDER);
    let Some(project) = cx.nearest(&start, "pyproject.toml") else { return Ok(()) };
    let files = [project.join("poetry.lock")];
    let arguments = match task {
        // It refuses a lock file that is out of date.
        Task::Locked | Task::Unknown if cx.consult(&files[0]) => {
            return cx.locked(&files).map(|packages| cx.add(packages));
        }
        Task::Locked | Task::Unknown => words("lock --no-interaction"),
        _ if verb == "lock" => line.rewritten_with_verb(FOLDER, &["--no-interaction"]),
        _ => line.rewritten_with_verb(&format!("{FOLDER} --dry-run --sync"), &["--no-interaction", "--lock"]),
    };
    let mut shadow = Shadow::of(cx, &project)?;
    shadow.open(&start)?;
    cx.relock(&shadow, &start, &arguments, &files)
}

/// Poetry keeps its plugins as the dependencies of a project in its settings folder.
fn itself(cx: &mut ResolveCtx<'_>, verb: &str, line: &Line) -> Result<(), ResolveError> {
    let within = |name, rest: &str| cx.variable(name).map(|folder| folder.join(rest));
    let folder = within("POETRY_CONFIG_DIR", "").or(within("XDG_CONFIG_HOME", "pypoetry"));
    let folder = folder.or(within("HOME", ".config/pypoetry")).unwrap_or_default();
    let (manifest, lock) = (cx.text(&folder.join("pyproject.toml")), folder.join("poetry.lock"));
    let arguments = match verb {
        "self.add" => line.rewritten(&format!("{FOLDER} --dry-run"), &[]),
        "self.update" => words("poetry@latest"),
        _ if lock.exists() => return cx.locked(&[lock]).map(|packages| cx.add(packages)),
        _ if manifest.is_empty() => return Ok(()),
        _ => Vec::new(),
    };
    alone(cx, &manifest, arguments)
}

/// Resolves what `poetry add` would bring to a project with this manifest, or to an empty one.
fn alone(cx: &mut ResolveCtx<'_>, manifest: &str, specs: Vec<String>) -> Result<(), ResolveError> {
    let folder = cx.scratch("alone")?;
    let mut manifest = manifest.to_owned();
    if manifest.is_empty() {
        cx.write(&folder.join("pyproject.toml"), "[tool.poetry]\npackage-mode = false\n")?;
        let about = cx.run(&folder, &words("debug info"));
        let python = about.ok().and_then(|it| python_version(&it.stdout)).unwrap_or("*".to_owned());
        manifest = format!("[tool.poetry]\npackage-mode = false\ndependencies.python = {python:?}\n");
    }
    cx.write(&folder.join("pyproject.toml"), &manifest)?;
    let verb = if specs.is_empty() { "lock --no-interaction" } else { "add --no-interaction --lock" };
    cx.run(&folder, &[words(verb), cx.anchored(specs)].concat())?;
    cx.add_new(locks::read(&folder.join("poetry.lock"))?);
    Ok(())
}

fn python_version(information: &str) -> Option<String> {
    information.lines().find_map(|line| Some(line.strip_prefix("Python:")?.trim().to_owned()))
}
