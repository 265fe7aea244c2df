//! Turns a path as a rule writes it into patterns over resolved paths.

use agentsh_base::path::{components, within_str};

use crate::ValueError;
use crate::allowance::{self, NAME_BYTES};
use crate::glob::{Wildcard, escape, expand_braces, is_special};
use crate::load::{Context, Platform};

/// Each `**` inside a name doubles the patterns.
const MAX_INNER_RUNS: usize = 6;

pub const PATH_FOLDERS: &str = "PATH_FOLDERS";
pub const GIT_CONFIGS: &str = "GIT_CONFIGS";
pub const GIT_HOOKS: &str = "GIT_HOOKS";
pub const CONFIG_HOMES: &str = "CONFIG_HOMES";
pub const STARTUP_FILES: &str = "STARTUP_FILES";
pub const PATH_TREES: &str = "PATH_TREES";
pub const WORK_TREES: &str = "WORK_TREES";
pub const HOME_WORKSPACE: &str = "HOME_WORKSPACE";
pub const GIT_FOLDERS: &str = "GIT_FOLDERS";
pub const WORKSPACE_PARENT: &str = "WORKSPACE_PARENT";
/// The list of the folders that `/workspace` stands for besides the workspace.
pub const ADDED_FOLDERS: &str = "ADDED_FOLDERS";
/// Variables that stand for any number of paths, at the start of a pattern.
pub const LISTS: [&str; 10] = [
    GIT_FOLDERS,
    WORKSPACE_PARENT,
    PATH_TREES,
    WORK_TREES,
    HOME_WORKSPACE,
    PATH_FOLDERS,
    GIT_CONFIGS,
    GIT_HOOKS,
    CONFIG_HOMES,
    STARTUP_FILES,
];

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Segment {
    Literal(Vec<u8>),
    Wild(Wildcard),
    /// `**`: any number of names, or none.
    AnyDepth,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct PathPattern(pub Vec<Segment>);

impl PathPattern {
    pub fn exactly(path: &[u8]) -> Self {
        Self(components(path).map(|name| Segment::Literal(name.to_vec())).collect())
    }

    pub fn tree(path: &[u8]) -> Self {
        let mut pattern = Self::exactly(path);
        pattern.0.push(Segment::AnyDepth);
        pattern
    }

    /// The path before the first wildcard, and the segments from there on.
    pub fn split(&self) -> (Vec<u8>, &[Segment]) {
        let mut root = Vec::with_capacity(64);
        let mut rest = self.0.as_slice();
        while let [Segment::Literal(name), tail @ ..] = rest {
            root.push(b'/');
            root.extend(name);
            rest = tail;
        }
        (if root.is_empty() { b"/".to_vec() } else { root }, rest)
    }

    /// It names a link to an open file, as `/dev/stdout` does. No resolved path is such a link, and
    /// whoever followed it to build a grant would reach a file of the daemon's.
    fn is_descriptor(&self) -> bool {
        if !matches!(self.0.first(), Some(Segment::Literal(top)) if top == b"dev" || top == b"proc") {
            return false;
        }
        let (root, _) = self.split();
        matches!(root.as_slice(), b"/dev/stdin" | b"/dev/stdout" | b"/dev/stderr")
            || root.starts_with(b"/dev/fd/")
            || root.starts_with(b"/proc/self/fd/")
    }

    /// This pattern and, where it starts with a symlink, its twin that starts with the target.
    pub fn with_target(self, host: &dyn Platform) -> Vec<Self> {
        let (root, rest) = self.split();
        let target = host.resolve(&root);
        if target == root {
            return vec![self];
        }
        let mut twin = Self::exactly(&target);
        twin.0.extend_from_slice(rest);
        vec![self, twin]
    }
}

/// Compiles one entry of a rule. A rule that refuses covers every home that the user has.
pub fn compile(text: &str, refuses: bool, context: &Context<'_>) -> Result<Vec<PathPattern>, ValueError> {
    compile_with(text, refuses, context, &context.host.list(ADDED_FOLDERS))
}

/// For a path that names one place, so that `/workspace` is the workspace alone.
pub fn compile_place(text: &str, context: &Context<'_>) -> Result<Vec<PathPattern>, ValueError> {
    compile_with(text, false, context, &[])
}

fn compile_with(
    text: &str,
    refuses: bool,
    context: &Context<'_>,
    added: &[Vec<u8>],
) -> Result<Vec<PathPattern>, ValueError> {
    let compile_all = || {
        let homes = if refuses { &context.homes[..] } else { &context.homes[..context.homes.len().min(1)] };
        let mut patterns = Vec::new();
        for alternative in expand_braces(text)? {
            let mut expansions = Vec::new();
            let list = alternative.strip_prefix("${").and_then(|rest| rest.split_once('}'));
            if let Some((name, rest)) = list.filter(|(name, _)| LISTS.contains(name)) {
                let mut paths = context.host.list(name);
                if name == CONFIG_HOMES {
                    paths.extend(homes.iter().map(|home| [home.as_slice(), b"/.config"].concat()));
                }
                expansions.extend(paths.iter().map(|path| [&escape(path), rest.as_bytes()].concat()));
                allowance::spend_on_globs(expansions.iter().map(Vec::len).sum())?;
            } else {
                for workspace in std::iter::once(&context.workspace).chain(added) {
                    for home in homes {
                        let expanded = substitute(&alternative, (home, workspace), context)?;
                        expansions.extend((!expansions.contains(&expanded)).then_some(expanded));
                    }
                }
            }
            expansions.dedup();
            for expanded in expansions {
                patterns.extend(parse(&expanded)?.into_iter().flat_map(|one| one.with_target(context.host)));
            }
        }
        patterns.retain(|pattern| refuses || !pattern.is_descriptor());
        Ok(patterns)
    };
    compile_all().map_err(ValueError::within("path", text))
}

fn substitute(
    text: &str,
    (home, workspace): (&[u8], &[u8]),
    context: &Context<'_>,
) -> Result<Vec<u8>, ValueError> {
    let beneath = |prefix: &str| within_str(text, prefix);
    let (mut expanded, mut rest) = if let Some(rest) = beneath("~") {
        (escape(home), rest)
    } else if let Some(rest) = beneath("/workspace") {
        (escape(workspace), rest)
    } else if let Some(rest) = beneath("/proc/thread-self") {
        (b"/proc/self/task/*".to_vec(), rest)
    } else {
        (Vec::new(), text)
    };
    while let Some((before, after)) = rest.split_once("${") {
        let (reference, tail) = after.split_once('}').ok_or("a `${` is never closed")?;
        let (name, fallback) = reference.split_once(":-").map_or((reference, None), |(a, b)| (a, Some(b)));
        let value = match name {
            "HOME" => Some(home.to_vec()),
            "WORKSPACE" => Some(workspace.to_vec()),
            _ => context.host.variable(name).filter(|value| !value.is_empty()),
        };
        let fallback = fallback.map(|text| match text.strip_prefix('~') {
            Some(rest) if rest.is_empty() || rest.starts_with('/') => {
                [&escape(home), rest.as_bytes()].concat()
            }
            _ => text.as_bytes().to_vec(),
        });
        let value = value.map(|value| escape(&value)).or(fallback);
        expanded.extend(before.as_bytes());
        let value = value.ok_or_else(|| ValueError::UnsetVariable(name.to_owned()))?;
        allowance::spend_on_globs(value.len())?;
        expanded.extend(value);
        rest = tail;
    }
    expanded.extend(rest.as_bytes());
    Ok(expanded)
}

pub(crate) fn parse(text: &[u8]) -> Result<Vec<PathPattern>, ValueError> {
    if !text.starts_with(b"/") && !text.starts_with(b"**") {
        return Err("it must start with `/`, `~/` or `**` (write `**/NAME` for a name in any folder)".into());
    }
    let mut patterns = vec![Vec::with_capacity(components(text).count())];
    for name in components(text).filter(|name| *name != b".") {
        if name == b".." {
            return Err("rules see resolved paths, which never hold `..`".into());
        }
        if !name.iter().copied().any(is_special) {
            allowance::spend_on_globs(name.len() + NAME_BYTES)?;
            patterns.iter_mut().for_each(|head| head.push(Segment::Literal(name.to_vec())));
            continue;
        }
        let readings = parse_name(name)?;
        if patterns.len() * readings.len() > 1 << MAX_INNER_RUNS {
            return Err(too_many_runs());
        }
        if let [only] = readings.as_slice() {
            patterns.iter_mut().for_each(|head| head.extend_from_slice(only));
            continue;
        }
        let copies = patterns.len() * (readings.len() - 1);
        allowance::spend_on_globs(copies * (text.len() + NAME_BYTES * components(text).count()))?;
        patterns = patterns
            .iter()
            .flat_map(|head| readings.iter().map(move |tail| [head.as_slice(), tail].concat()))
            .collect();
    }
    Ok(patterns.into_iter().map(PathPattern).collect())
}

fn too_many_runs() -> ValueError {
    ValueError::over("it has more than", MAX_INNER_RUNS, "`**` inside names")
}

/// `a**b` crosses folders, so it reads as `a*b` or as `a*/**/*b`.
fn parse_name(name: &[u8]) -> Result<Vec<Vec<Segment>>, ValueError> {
    if name.len() > 1 && name.iter().all(|&byte| byte == b'*') {
        return Ok(vec![vec![Segment::AnyDepth]]);
    }
    let is_run = |at: &usize| name[*at..].starts_with(b"**") && !name[..*at].ends_with(b"\\");
    let runs: Vec<usize> = (0..name.len()).filter(is_run).collect();
    if runs.len() > MAX_INNER_RUNS {
        return Err(too_many_runs());
    }
    let whole = Wildcard::parse(name)?;
    let mut readings = vec![vec![whole.literal().map_or(Segment::Wild(whole), Segment::Literal)]];
    for at in runs {
        let head = [Segment::Wild(Wildcard::parse(&name[..=at])?), Segment::AnyDepth];
        readings.extend(parse_name(&name[at + 1..])?.iter().map(|tail| [&head, tail.as_slice()].concat()));
    }
    Ok(readings)
}
