//! The files that husky 9 writes to `.husky/_` at every install.
//!
//! They only call the script of each hook's name in `.husky`, which is guarded as a hook itself.

use agentsh_base::path::basename;

const HOOKS: [&str; 14] = [
    "applypatch-msg",
    "commit-msg",
    "post-applypatch",
    "post-checkout",
    "post-commit",
    "post-merge",
    "post-rewrite",
    "pre-applypatch",
    "pre-auto-gc",
    "pre-commit",
    "pre-merge-commit",
    "pre-push",
    "pre-rebase",
    "prepare-commit-msg",
];
const STUBS: [&str; 2] =
    ["#!/usr/bin/env sh\n. \"${0%/*}/h\"", "#!/usr/bin/env sh\n. \"$(dirname \"$0\")/h\""];
/// The SHA-256 of `h` in 9.0.11, and in 9.1.4 to 9.1.7.
const RUNNERS: [&str; 2] = [
    "548990e1c11285694096184993d907b258d41235461a7ca2551e3b53ff9d3a38",
    "70200b200ca709b0622784f93839a5b2872333a917a09afddefd7dc2d8cdc680",
];

/// The name of one of those files.
fn name(path: &[u8]) -> Option<&str> {
    let name = basename(path);
    let name =
        str::from_utf8(name).ok().filter(|_| path[..path.len() - name.len()].ends_with(b"/.husky/_/"))?;
    (HOOKS.contains(&name) || ["h", "husky.sh", ".gitignore"].contains(&name)).then_some(name)
}

pub fn writes(path: &[u8]) -> bool {
    name(path).is_some()
}

pub fn is_stock(path: &[u8], content: &[u8]) -> bool {
    let Some((name, text)) = name(path).zip(str::from_utf8(content).ok()) else { return false };
    match name {
        ".gitignore" => text == "*",
        "h" => RUNNERS.contains(&agentsh_base::digest::sha256(content).as_str()),
        "husky.sh" => only_prints(text),
        _ => STUBS.contains(&text),
    }
}

/// Whether this is one `echo` of a quoted text in which only `$0` is expanded.
fn only_prints(script: &str) -> bool {
    let Some(text) = script.strip_prefix("echo \"").and_then(|rest| rest.strip_suffix('"')) else {
        return false;
    };
    let mut rest = text.chars();
    while let Some(next) = rest.next() {
        let is_plain = match next {
            '\\' => matches!(rest.next(), Some('"' | '$')),
            '$' => rest.next() == Some('0'),
            _ => !matches!(next, '"' | '`' | '\0'),
        };
        if !is_plain {
            return false;
        }
    }
    true
}
