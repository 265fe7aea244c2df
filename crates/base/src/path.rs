//! Paths as bytes, which is how the kernel has them. Nothing here looks at the disk.
//!
//! The paths hold no `.`, `..` or doubled slash. They may be relative, and longer than `PATH_MAX`.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

pub fn as_bytes(path: &Path) -> &[u8] {
    path.as_os_str().as_bytes()
}

pub fn bytes(path: &Path) -> Vec<u8> {
    as_bytes(path).to_vec()
}

pub fn path(bytes: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(bytes))
}

pub fn owned(bytes: &[u8]) -> PathBuf {
    path(bytes).to_owned()
}

/// The folder and the name. The folder of a bare name is empty.
pub fn split(path: &[u8]) -> (&[u8], &[u8]) {
    let Some(at) = path.iter().rposition(|&byte| byte == b'/') else { return (b"", path) };
    (&path[..at.max(1)], &path[at + 1..])
}

pub fn parent(path: &[u8]) -> &[u8] {
    split(path).0
}

pub fn basename(path: &[u8]) -> &[u8] {
    components(path).next_back().unwrap_or_default()
}

pub fn join(folder: &[u8], rest: &[u8]) -> Vec<u8> {
    let is_joined = folder.is_empty() || rest.is_empty() || folder.ends_with(b"/");
    [folder, if is_joined { b"" } else { b"/" }, rest].concat()
}

pub fn components(path: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> {
    path.split(|&byte| byte == b'/').filter(|name| !name.is_empty())
}

/// The folders above `path`, highest first, without the root.
pub fn above(path: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> {
    (1..path.len()).filter(|&at| path[at] == b'/').map(|at| &path[..at])
}

/// An absolute path and all that lead to it, from `/` down.
pub fn way_to(path: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> {
    [&b"/"[..]].into_iter().chain(above(path)).chain((path.len() > 1).then_some(path))
}

/// What follows `folder` in `path`, which is nothing or starts with a slash. `None` if `path` is elsewhere.
pub fn within<'p>(path: &'p [u8], folder: &[u8]) -> Option<&'p [u8]> {
    let rest = path.strip_prefix(folder.strip_suffix(b"/").unwrap_or(folder))?;
    matches!(rest, [] | [b'/', ..]).then_some(rest)
}

/// As [`within`], for text.
pub fn within_str<'p>(path: &'p str, folder: &str) -> Option<&'p str> {
    within(path.as_bytes(), folder.as_bytes()).map(|rest| &path[path.len() - rest.len()..])
}

/// Whether `path` is `folder`, or lies beneath it.
pub fn is_within(path: &[u8], folder: impl AsRef<[u8]>) -> bool {
    within(path, folder.as_ref()).is_some()
}

/// `path` relative to `folder`. Every path lies beneath the empty one.
pub fn beneath<'p>(path: &'p [u8], folder: &[u8]) -> Option<&'p [u8]> {
    if folder.is_empty() {
        return Some(path);
    }
    within(path, folder).map(|rest| rest.get(1..).unwrap_or_default())
}

/// The range of a sorted collection that holds all that is beneath `folder`, without itself.
pub fn subtree(folder: &[u8]) -> std::ops::Range<Vec<u8>> {
    [folder, b"/"].concat()..[folder, b"0"].concat()
}

/// Whether it holds no `.` or `..`.
pub fn is_plain(path: &[u8]) -> bool {
    components(path).all(|name| name != b"." && name != b"..")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_folder_holds_itself_and_whole_names_beneath_it() {
        assert_eq!(
            [("/a/b", "/a"), ("/a", "/a"), ("/ab", "/a"), ("/a", "/"), ("/a/b", "/a/")]
                .map(|(path, folder)| within_str(path, folder)),
            [Some("/b"), Some(""), None, Some("/a"), Some("/b")]
        );
        assert_eq!([beneath(b"/a/b", b"/"), beneath(b"a/b", b"")], [Some(&b"a/b"[..]); 2]);
    }
}
