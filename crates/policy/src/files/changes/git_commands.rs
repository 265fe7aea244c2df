//! The settings by which a git config has git start a program, or read another config.

use agentsh_base::path::components;
use rustc_hash::FxHashSet;

use super::git_config::{GitSetting, entries};
use super::{FileAccess, MAX_JUDGED_BYTES, quoted};

/// A key of any section, git's own or a tool's, whose name ends like this names a program.
const PROGRAM_ENDINGS: [&str; 9] =
    ["cmd", "command", "program", "helper", "editor", "pager", "askpass", "hook", "textconv"];
const TRUTH_VALUES: [&str; 9] = ["", "true", "false", "yes", "no", "on", "off", "0", "1"];
/// Editors and pagers, which are harmless if the system has them and they get no arguments.
const VIEWERS: [&str; 8] = ["cat", "less", "more", "vi", "vim", "nvim", "nano", "emacs"];
/// What `git lfs install` sets, with and without `--skip-smudge`.
const LFS_FILTERS: [&str; 5] = [
    "git-lfs clean -- %f",
    "git-lfs smudge -- %f",
    "git-lfs smudge --skip -- %f",
    "git-lfs filter-process",
    "git-lfs filter-process --skip",
];
/// Any other scheme is handed to a program called `git-remote-SCHEME`.
const SCHEMES: [&str; 9] = ["https", "http", "ssh", "git", "file", "ftp", "ftps", "git+ssh", "ssh+git"];
const STRATEGIES: [&str; 6] = ["ort", "recursive", "resolve", "octopus", "ours", "subtree"];
/// No option of these names a program.
const PLAIN_COMMANDS: [&str; 18] = [
    "add",
    "blame",
    "branch",
    "checkout",
    "commit",
    "diff",
    "log",
    "ls-files",
    "reflog",
    "reset",
    "restore",
    "rev-parse",
    "shortlog",
    "show",
    "stash",
    "status",
    "switch",
    "tag",
];
/// Some options of these do, so they take only [`PLAIN_OPTIONS`].
const OTHER_COMMANDS: [&str; 7] = ["cherry-pick", "fetch", "merge", "pull", "push", "rebase", "remote"];
const PLAIN_OPTIONS: [&str; 15] = [
    "--abort",
    "--all",
    "--continue",
    "--ff-only",
    "--force-with-lease",
    "--no-commit",
    "--no-edit",
    "--no-ff",
    "--prune",
    "--rebase",
    "--squash",
    "-i",
    "-v",
    "origin",
    "HEAD",
];

/// A sentence about the first such setting that is new. Taking one away starts nothing.
pub fn first_new(
    path: &[u8],
    (old, new): (&[u8], &[u8]),
    users: &[Vec<u8>],
    around: &dyn FileAccess,
) -> Option<String> {
    let mut found = match entries(new) {
        Ok(found) => found,
        Err(cause) => return Some(format!("The new content cannot be judged: {cause}.")),
    };
    found.retain(|entry| runs_code(entry, path, around));
    let known = |text: &[u8]| entries(text).unwrap_or_default().into_iter().collect::<FxHashSet<_>>();
    if !found.is_empty() {
        let before = known(old);
        found.retain(|entry| !before.contains(entry));
    }
    // A copy of a repository brings the user's own settings along.
    for file in users {
        if !found.is_empty() {
            let chosen = known(&around.read(file, MAX_JUDGED_BYTES).unwrap_or_default());
            found.retain(|entry| !(chosen.contains(entry) && means_the_same_anywhere(entry)));
        }
    }
    let key = &found.first()?.key;
    // Projects set this from an install script.
    let hint =
        if key == b"core.hookspath" { " (`HUSKY=0` or `--ignore-scripts` installs without it)" } else { "" };
    Some(format!("The key {} can make git run a program{hint}.", quoted(key)))
}

/// A relative path would lead to the session's own files. Hooks have guards of their own.
fn means_the_same_anywhere(entry: &GitSetting) -> bool {
    let value = String::from_utf8_lossy(entry.value.as_deref().unwrap_or_default());
    let is_absolute = |word: &str| word.trim_start_matches(['!', '"', '\'']).starts_with(['/', '~']);
    match entry.parts() {
        (b"core", None, b"hookspath") => true,
        (b"core", None, b"worktree") => false,
        (b"include" | b"includeif", ..) => is_absolute(&value),
        _ => value.split_whitespace().all(|word| !word.contains('/') || is_absolute(word)),
    }
}

fn runs_code(entry: &GitSetting, path: &[u8], around: &dyn FileAccess) -> bool {
    let (section, subsection, name) = entry.parts();
    let lower = |text: &[u8]| String::from_utf8_lossy(text).to_ascii_lowercase();
    let (section, name) = (lower(section), lower(name));
    let subsection = String::from_utf8_lossy(subsection.unwrap_or_default());
    let Some(value) = entry.value.as_deref().map(String::from_utf8_lossy) else {
        return section == "url" && needs_helper(&subsection);
    };
    let value = value.as_ref();
    let is_truth = TRUTH_VALUES.iter().any(|word| word.eq_ignore_ascii_case(value));
    // As a command, `no` or `1` would be looked for on the PATH.
    let does_nothing = matches!(value, "" | "true" | "false" | ":");
    let is_viewer = || VIEWERS.contains(&value) && around.is_program(format!("/usr/bin/{value}").as_bytes());
    match (section.as_str(), name.as_str()) {
        ("", _) => false,
        ("alias", _) => !is_plain_alias(value),
        ("pager", _) => !is_truth && !is_viewer(),
        ("include" | "includeif", "path") => true,
        ("core", "fsmonitor") => !is_truth,
        ("core", "hookspath") => !matches!(value, "/dev/null" | ".git/hooks"),
        ("core", "worktree") => leaves_project(path, value.as_bytes()),
        ("credential", "helper") => !matches!(value, "" | "store") && !is_credential_cache(value),
        ("filter", "clean" | "smudge" | "process") => {
            !does_nothing && value != "cat" && !LFS_FILTERS.contains(&value)
        }
        ("url", _) => needs_helper(&subsection),
        ("remote" | "submodule", "url" | "pushurl") | ("branch", "remote" | "pushremote") => {
            needs_helper(value)
        }
        ("remote", "pushdefault") => needs_helper(value),
        ("submodule", "update") => value.starts_with('!'),
        ("protocol", "allow") => !SCHEMES.contains(&subsection.as_ref()) && value != "never",
        ("pull", "twohead" | "octopus") => !STRATEGIES.contains(&value),
        ("branch", "mergeoptions") => !value.split_whitespace().all(|word| PLAIN_OPTIONS.contains(&word)),
        ("sendemail", "smtpserver") => value.contains('/'),
        // A trace is appended to any file, a start-up file too.
        ("trace2", "normaltarget" | "perftarget" | "eventtarget") => !is_truth,
        ("init", "templatedir") | ("instaweb", "modulepath") | ("remote", "vcs") => !value.is_empty(),
        ("core", "gitproxy")
        | ("diff", "external")
        | ("merge", "driver")
        | ("interactive", "difffilter")
        | ("remote", "uploadpack" | "receivepack")
        | ("difftool" | "mergetool" | "browser" | "man", "path")
        | ("lfs", "path" | "args" | "clean" | "smudge")
        | ("instaweb", "httpd")
        | ("imap", "tunnel") => !does_nothing,
        ("advice" | "color", _) => false,
        _ if name.ends_with("editor") || name.ends_with("pager") => !does_nothing && !is_viewer(),
        _ => !does_nothing && PROGRAM_ENDINGS.iter().any(|ending| name.ends_with(ending)),
    }
}

fn is_credential_cache(value: &str) -> bool {
    let seconds = value.strip_prefix("cache --timeout").map(|rest| rest.trim_start_matches(['=', ' ']));
    value == "cache" || seconds.is_some_and(|seconds| seconds.parse::<u32>().is_ok())
}

/// Whether this is `TRANSPORT::ADDRESS`, or a URL whose scheme git does not have built in.
fn needs_helper(url: &str) -> bool {
    let end = url.find(|it: char| !it.is_ascii_alphanumeric() && !"+-.".contains(it)).unwrap_or(url.len());
    let (scheme, rest) = url.split_at(end);
    rest.starts_with("::") || (rest.starts_with("://") && !SCHEMES.contains(&scheme))
}

fn is_plain_alias(value: &str) -> bool {
    let unquoted = value.replace(['"', '\'', '\\'], "");
    let mut words = unquoted.split_whitespace();
    match value.split_whitespace().next().zip(words.next()) {
        // `--output` writes to any file.
        Some((command, _)) if PLAIN_COMMANDS.contains(&command) => {
            words.all(|word| !word.starts_with("--ou"))
        }
        Some((command, _)) if OTHER_COMMANDS.contains(&command) => {
            words.all(|word| PLAIN_OPTIONS.contains(&word))
        }
        _ => value.is_empty(),
    }
}

/// Whether `core.worktree` would have a checkout write outside the project that `config` belongs to, or
/// would make a plain folder of a project into a repository whose hooks no rule names.
fn leaves_project(config: &[u8], worktree: &[u8]) -> bool {
    let mut folder: Vec<&[u8]> = components(config).collect();
    folder.pop();
    let mut target = if worktree.starts_with(b"/") { Vec::new() } else { folder.clone() };
    for name in components(worktree).filter(|name| *name != b".") {
        if name == b".." {
            target.pop();
        } else {
            target.push(name);
        }
    }
    match folder.iter().position(|name| *name == b".git").map(|at| folder.split_at(at)) {
        // A submodule of a linked worktree, which may lie anywhere.
        Some((_, [_, b"worktrees", _, b"modules", ..])) => target.iter().any(|name| *name == b".git"),
        Some((project, _)) => !target.starts_with(project) || target.iter().any(|name| *name == b".git"),
        None => folder.starts_with(&target),
    }
}
