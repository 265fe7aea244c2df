//! Files that other programs run or follow as they start: hooks, git's links, `.pth` files and commands.

use agentsh_base::path::{basename, components};

use super::{FileAccess, husky, quoted};

const LFS_HOOKS: [&[u8]; 4] = [b"pre-push", b"post-checkout", b"post-commit", b"post-merge"];
const SYSTEM_FOLDERS: [&[u8]; 6] =
    [b"/usr/local/sbin", b"/usr/local/bin", b"/usr/sbin", b"/usr/bin", b"/sbin", b"/bin"];
/// The line that setuptools installs as `distutils-precedence.pth`, without its blanks.
const SETUPTOOLS_LINE: &str = "importos;var='SETUPTOOLS_USE_DISTUTILS';enabled=os.environ.get(var,'local')=='local';\
                               enabledand__import__('_distutils_hack').add_shim();";

fn is_under(path: &[u8], folder: &[u8]) -> bool {
    agentsh_base::path::within(path, folder).is_some_and(|rest| !rest.is_empty())
}

fn has_part(text: &[u8], part: &[u8]) -> bool {
    text.windows(part.len()).any(|window| window == part)
}

/// Whether no content could pass. Outside `.git`, a hook manager rewrites its hooks at each install.
pub fn is_closed_hook(path: &[u8], around: &dyn FileAccess) -> bool {
    let may_be_stock = LFS_HOOKS.contains(&basename(path)) || husky::writes(path);
    !may_be_stock && (has_part(path, b"/.git/") || !around.exists(path))
}

pub fn is_harmless_hook(path: &[u8], content: &[u8]) -> bool {
    is_lfs_hook(path, content) || husky::is_stock(path, content)
}

/// Whether this is the hook that git-lfs installs, whose message differs from version to version.
fn is_lfs_hook(path: &[u8], content: &[u8]) -> bool {
    let call = format!("git lfs {} \"$@\"", String::from_utf8_lossy(basename(path)));
    let only_complains = |line: &str| {
        let complaint =
            line.strip_prefix("command -v git-lfs >/dev/null 2>&1 || { ")?.strip_suffix("; exit 2; }")?;
        let rest =
            complaint.strip_prefix("echo >&2 ").or(complaint.strip_prefix(r#"printf >&2 "\n%s\n\n" "#))?;
        let text = rest.strip_prefix('"')?.strip_suffix('"')?;
        Some(!text.replace("\\n", "").contains(['"', '$', '`', '\\', '\0']))
    };
    let lines: Vec<&str> = str::from_utf8(content).unwrap_or_default().split_terminator('\n').collect();
    LFS_HOOKS.contains(&basename(path))
        && matches!(lines[..], ["#!/bin/sh", check, last] if last == call && only_complains(check) == Some(true))
}

/// A sentence, if this `.git` file or `commondir` leads elsewhere than those that git itself writes for
/// a submodule or a worktree.
pub fn foreign_git_link(path: &[u8], content: &[u8], workspace: &[u8]) -> Option<String> {
    let line = content.trim_ascii_end();
    let own: Vec<&[u8]> = components(path).collect();
    let is_usual = match (own.as_slice(), line.strip_prefix(b"gitdir: ")) {
        _ if line.is_empty() => true,
        ([.., b"worktrees", _, b"commondir"], _) => line == b"../..",
        ([.., b"commondir"], _) | (_, None) => false,
        _ if path.strip_suffix(b"/.git") == Some(workspace) || line.contains(&0) => false,
        (_, Some(target)) => {
            let names: Vec<&[u8]> = components(target).skip_while(|name| *name == b"..").collect();
            let inside = names.iter().position(|name| name.ends_with(b".git") || *name == b".bare");
            !names.iter().any(|name| *name == b"..")
                && match inside.map(|at| &names[at + 1..]) {
                    Some([b"modules", _, ..] | [b"worktrees", _, b"modules", _, ..]) => true,
                    Some([b"worktrees", _]) => is_under(target, &[workspace, b"/.git"].concat()),
                    _ => false,
                }
        }
    };
    (!is_usual)
        .then(|| format!("It would send git to {}.", quoted(line.strip_prefix(b"gitdir: ").unwrap_or(line))))
}

/// The lines of a `.pth` file that Python runs. It splits as `str.splitlines` does.
fn imports(content: &[u8]) -> Vec<String> {
    let ends =
        ['\n', '\r', '\x0b', '\x0c', '\x1c', '\x1d', '\x1e', '\u{85}', '\u{2028}', '\u{2029}', '\u{fffd}'];
    let text = String::from_utf8_lossy(content);
    let lines = text.trim_start_matches('\u{feff}').split(ends);
    let runs = |line: &&str| line.starts_with("import ") || line.starts_with("import\t");
    // Older versions split at line feeds alone, and run the rest of such a line too.
    lines.chain(text.split(['\n', '\r'])).filter(runs).map(str::to_owned).collect()
}

/// A sentence about the first line that Python would newly run, other than setuptools' own two.
pub fn new_import(old: &[u8], new: &[u8]) -> Option<String> {
    let is_editable_install = |line: &str| {
        let (module, call) = line.strip_prefix("import ")?.split_once("; ")?;
        let is_name = module.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
        Some(is_name && module.starts_with("__editable___") && call == format!("{module}.install()"))
    };
    let before = imports(old);
    let is_new = |line: &String| {
        !before.contains(line)
            && line.replace(' ', "") != SETUPTOOLS_LINE
            && is_editable_install(line) != Some(true)
    };
    imports(new).into_iter().find(is_new).map(|line| format!("Python would run {}.", quoted(line.as_bytes())))
}

/// A sentence about the command that a program at `path` could be run in place of.
pub fn shadowed(
    path: &[u8],
    folders: &[Vec<u8>],
    workspace: &[u8],
    around: &dyn FileAccess,
) -> Option<String> {
    let name = basename(path);
    // A config may name it as a filter whether or not it is installed.
    if name == b"git-lfs" {
        return Some("Git runs a program of this name by itself.".to_owned());
    }
    // A project's own `bin` is there to stand in for the user's tools.
    let users =
        folders.iter().map(Vec::as_slice).filter(|it| !is_under(path, workspace) && !is_under(it, workspace));
    let mut others = SYSTEM_FOLDERS.into_iter().chain(users).map(|folder| [folder, b"/", name].concat());
    let other = others.find(|other| other != path && around.is_program(other))?;
    Some(format!("It would shadow {}.", quoted(&other)))
}

/// Whether a program is here, other than the launcher of an installed package. That package's code can be
/// changed anyway, and every upgrade replaces its launchers.
pub fn is_program(path: &[u8], around: &dyn FileAccess) -> bool {
    const PACKAGES: [&[u8]; 4] = [b"node_modules/", b"/pipx/venvs/", b"/uv/tools/", b"/install/global/"];
    const LAUNCHES: [&[u8]; 3] =
        [b"\n    sys.exit(", b"/node_modules/", b"\n# This file was generated by RubyGems."];
    let is_launcher = || match around.link_target(path) {
        Some(target) => PACKAGES.iter().any(|part| has_part(&target, part)),
        None => around.read(path, 2048).is_some_and(|text| {
            text.len() < 2048 && text.starts_with(b"#!") && LAUNCHES.iter().any(|part| has_part(&text, part))
        }),
    };
    around.is_program(path) && !is_launcher()
}
