//! From the paths that were used to the few patterns that a person would write for them.

use std::collections::{BTreeMap, BTreeSet};

use agentsh_base::path::within_str;
use agentsh_base::text::is_in;
use agentsh_policy::files::Ops;

use crate::learn::names::{self, MadeName};
use crate::learn::record::{Activity, Use};

pub const WORKSPACE: &str = "/workspace";
const HOME: &str = "~";
const TMPDIR: &str = "${TMPDIR:-/tmp}";
const TEMP: [&str; 4] = ["/tmp", "/var/tmp", "/dev/shm", TMPDIR];
/// glibc's `malloc` reads these in one run and not the next, as the timing of threads decides.
const MALLOC_READS: [&str; 2] = ["/proc/sys/vm/overcommit_memory", "/sys/devices/system/cpu/online"];

/// Folders that many programs share, or whose files other programs run. None is granted whole for
/// having many entries in use, and nor is a folder directly under the root or under `/home`.
const SHARED: &str = "~ ~/.cache ~/.config ~/.local ~/.local/share ~/.local/state ~/.local/bin ~/.cargo \
    ~/.cargo/bin ~/bin /var/lib /var/log /var/cache /var/spool /run/user /usr/bin /usr/sbin /usr/lib /usr/share \
    /usr/local /usr/local/bin /usr/local/lib /proc/sys";

/// Folders that tools fill, wherever in the workspace they are.
const OUTPUT: &str = "target node_modules dist build coverage htmlcov venv .venv .git .tox .nox .next .gradle \
    .cache .pytest_cache .mypy_cache .ruff_cache .hypothesis";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum AccessKind {
    Read,
    Write,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct PathGrant {
    /// Where it starts, which is empty for the root, and then a pattern for each name.
    pub steps: Vec<String>,
    pub is_tree: bool,
}

impl PathGrant {
    pub fn tree(steps: &[String]) -> Self {
        Self { steps: steps.to_vec(), is_tree: true }
    }

    pub fn is_in_workspace(&self) -> bool {
        self.steps[0] == WORKSPACE
    }

    pub fn is_device(&self) -> bool {
        let text = self.text();
        text.starts_with("/proc/") || (text.starts_with("/dev/") && !text.starts_with("/dev/shm"))
    }

    pub fn text(&self) -> String {
        let text = self.steps.join("/") + if self.is_tree { "/**" } else { "" };
        if text.is_empty() { "/".to_owned() } else { text }
    }
}

fn is_temp(steps: &[String]) -> bool {
    TEMP.contains(&steps.join("/").as_str())
}

fn is_shared(steps: &[String]) -> bool {
    match steps {
        [_] => true,
        [root, _] if root.is_empty() => true,
        [root, home, _] if root.is_empty() && home == "home" => true,
        _ => is_temp(steps) || is_in(SHARED, steps.join("/")),
    }
}

/// Whether this folder is all one tool's, so that another run will use other parts of it.
fn is_unit(steps: &[String], access: AccessKind) -> bool {
    let words: Vec<&str> = steps.iter().map(String::as_str).collect();
    let above = &steps[..steps.len() - 1];
    match (words.as_slice(), access) {
        (
            ["", "usr"] | ["", "opt", _] | ["", "nix", "store"] | ["", "proc", "self"] | ["", "sys", _, _],
            AccessKind::Read,
        ) => true,
        ([WORKSPACE, .., last], AccessKind::Write) => is_in(OUTPUT, last),
        ([HOME, first, ..], _) => first.starts_with('.') && is_shared(above) && !is_shared(steps),
        _ => is_temp(above),
    }
}

pub struct Paths<'a> {
    record: &'a Activity,
    /// The longest first.
    anchors: Vec<(&'static str, &'a str)>,
}

pub struct PathGrants {
    pub reads: BTreeSet<PathGrant>,
    pub writes: BTreeSet<PathGrant>,
}

impl<'a> Paths<'a> {
    pub fn new(record: &'a Activity, temporary: Option<&'a str>) -> Self {
        let temporary = temporary.filter(|folder| !TEMP.contains(folder)).unwrap_or_default();
        let mut anchors =
            vec![(WORKSPACE, record.workspace.as_str()), (HOME, &record.home), (TMPDIR, temporary)];
        anchors.retain(|(_, folder)| folder.len() > 1);
        anchors.sort_by_key(|(_, folder)| std::cmp::Reverse(folder.len()));
        Self { record, anchors }
    }

    fn split<'p>(&self, path: &'p str) -> (&'static str, &'p str) {
        let found = self.anchors.iter().find_map(|&(word, folder)| Some((word, within_str(path, folder)?)));
        found.unwrap_or(("", path.trim_end_matches('/')))
    }

    /// The one pattern for `path`, before crowded folders are collapsed.
    pub fn grant(&self, path: &str, access: AccessKind) -> PathGrant {
        let (anchor, rest) = self.split(path);
        let (mut steps, mut end) = (vec![anchor.to_owned()], path.len() - rest.len());
        if anchor == WORKSPACE && access == AccessKind::Read {
            return PathGrant::tree(&steps);
        }
        for name in rest.split('/').skip(1) {
            end += 1 + name.len();
            if name == "__pycache__" && access == AccessKind::Write {
                steps.truncate(if anchor == WORKSPACE { 1 } else { 4 });
                return PathGrant::tree(&[steps, vec!["**".to_owned(), name.to_owned()]].concat());
            }
            let used = path.get(..end).and_then(|it| self.record.files.get(it)).copied().unwrap_or_default();
            steps.push(step(&steps, name, used));
            // To have listed a folder is not to have read what is in it.
            let is_entered = end < path.len() || (used.is_folder && access == AccessKind::Write);
            let is_new = used.made && access == AccessKind::Write && !is_shared(&steps);
            if is_entered && (is_new || is_unit(&steps, access)) {
                return PathGrant::tree(&steps);
            }
        }
        PathGrant { steps, is_tree: false }
    }

    pub fn grants(&self, threshold: usize) -> PathGrants {
        let all = |access: AccessKind, ops: Ops| {
            let used = self.record.files.iter().filter(|(_, used)| used.ops.intersects(ops));
            used.map(|(path, _)| self.grant(path, access)).collect::<BTreeSet<_>>()
        };
        let writes = collapse(all(AccessKind::Write, !Ops::READ), threshold);
        let is_written = |grant: &PathGrant| is_covered(grant, &writes) || writes.contains(grant);
        let reads = all(AccessKind::Read, Ops::READ).into_iter().filter(|grant| !is_written(grant)).collect();
        let mut reads = collapse(reads, threshold);
        reads.extend(MALLOC_READS.map(|path| self.exactly(path)));
        // A session is told that it may write in a folder if any rule that grants names that folder.
        for (path, _) in self.record.files.iter().filter(|(_, used)| used.asked) {
            let folder = self.exactly(path);
            let is_named = reads.iter().chain(&writes).any(|it| it.steps.starts_with(&folder.steps));
            if !is_named && !is_written(&self.grant(path, AccessKind::Write)) {
                reads.insert(folder);
            }
        }
        PathGrants { reads, writes }
    }

    pub fn exactly(&self, path: &str) -> PathGrant {
        let (anchor, rest) = self.split(path);
        let mut steps = vec![anchor.to_owned()];
        rest.split('/').skip(1).for_each(|name| steps.push(step(&steps, name, Use::default())));
        PathGrant { steps, is_tree: false }
    }
}

fn step(above: &[String], name: &str, used: Use) -> String {
    let is_number = name.bytes().all(|byte| byte.is_ascii_digit());
    let pattern = match above {
        [root, top, ..] if root.is_empty() && is_number && (top == "proc" || top == "dev") => {
            return "[0-9]*".to_owned();
        }
        // Spelled plainly, it would mean the session's workspace, which is somewhere else.
        [root] if root.is_empty() && name == "workspace" => return "workspac[e]".to_owned(),
        _ => names::spell(
            name,
            used.made.then(|| MadeName { is_fleeting: used.gone, is_in_temp: is_temp(above) }),
        ),
    };
    if used.ops.contains(Ops::SYMLINK) { names::for_a_symlink(pattern) } else { pattern }
}

/// Whether another of `grants` covers this one.
fn is_covered(grant: &PathGrant, grants: &BTreeSet<PathGrant>) -> bool {
    let trees = (1..=grant.steps.len()).map(|depth| PathGrant::tree(&grant.steps[..depth]));
    trees.filter(|tree| tree != grant).any(|tree| grants.contains(&tree))
}

/// Replaces the entries of each crowded folder by that folder, from the deepest up.
fn collapse(mut grants: BTreeSet<PathGrant>, threshold: usize) -> BTreeSet<PathGrant> {
    let deepest = grants.iter().map(|grant| grant.steps.len()).max().unwrap_or(0);
    for depth in (1..deepest).rev() {
        let mut counts = BTreeMap::<&[String], usize>::new();
        for grant in grants
            .iter()
            .filter(|grant| grant.steps.len() > depth && !grant.steps.iter().any(|it| it == "**"))
        {
            *counts.entry(&grant.steps[..depth]).or_default() += 1;
        }
        let is_crowded = |(folder, count): &(&[String], usize)| match folder {
            _ if is_temp(folder) => count / 3 >= threshold,
            [only] if only == WORKSPACE => count / 2 >= threshold,
            _ => *count >= threshold && !is_shared(folder),
        };
        let crowded: Vec<PathGrant> =
            counts.into_iter().filter(is_crowded).map(|(folder, _)| PathGrant::tree(folder)).collect();
        if !crowded.is_empty() || depth == deepest - 1 {
            grants.extend(crowded);
            grants = uncovered(&grants);
        }
    }
    grants
}

fn uncovered(grants: &BTreeSet<PathGrant>) -> BTreeSet<PathGrant> {
    grants.iter().filter(|grant| !is_covered(grant, grants)).cloned().collect()
}

/// The patterns, with those that differ only in their last name in braces.
pub fn braced<'g>(grants: impl Iterator<Item = &'g PathGrant>) -> Vec<String> {
    const ROOM: usize = 80;
    let (mut lines, mut siblings) = (Vec::new(), BTreeMap::<_, Vec<Vec<&str>>>::new());
    for grant in grants {
        let [above @ .., _, last] = grant.steps.as_slice() else {
            lines.push(grant.text());
            continue;
        };
        let folder = grant.steps[..=above.len()].join("/");
        let room = ROOM.saturating_sub(folder.len());
        let groups = siblings.entry((folder, grant.is_tree)).or_default();
        match groups.last_mut() {
            Some(group) if group.iter().map(|name| name.len() + 1).sum::<usize>() + last.len() <= room => {
                group.push(last)
            }
            _ => groups.push(vec![last]),
        }
    }
    for ((folder, is_tree), groups) in siblings {
        let tail = if is_tree { "/**" } else { "" };
        lines.extend(groups.iter().map(|names| match names.as_slice() {
            [only] => format!("{folder}/{only}{tail}"),
            _ => format!("{folder}/{{{}}}{tail}", names.join(",")),
        }));
    }
    lines.sort_by_cached_key(|line| (!line.starts_with(WORKSPACE), !line.starts_with(HOME), line.clone()));
    lines
}
