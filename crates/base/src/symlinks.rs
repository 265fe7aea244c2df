//! Follows the symlinks in a path that need not exist. The answer can be out of date at once, so the file
//! broker does not use this, but holds each folder open as it goes.

use std::borrow::Cow;
use std::collections::HashMap;

use rustix::io::Errno;

const MAX_SYMLINKS: usize = 40;

/// Reads each name once, since hundreds of paths in a policy share a few folders.
#[derive(Default)]
pub struct Links(HashMap<Vec<u8>, Result<Vec<u8>, Errno>>);

impl Links {
    /// The absolute path `given`, with its symlinks followed as far as it exists.
    pub fn follow(&mut self, given: &[u8]) -> Vec<u8> {
        let (mut resolved, mut links) = (Vec::with_capacity(given.len()), 0);
        let (mut pending, mut at) = (Cow::Borrowed(given), 0);
        // The length of the first part of `resolved` that does not exist.
        let mut missing = usize::MAX;
        while let Some(name) = pending.get(at..).and_then(|rest| rest.split(|&byte| byte == b'/').next()) {
            at += name.len() + 1;
            let folder = resolved.len();
            match name {
                b"" | b"." => continue,
                b".." => {
                    resolved.truncate(resolved.iter().rposition(|&byte| byte == b'/').unwrap_or(0));
                    missing = if resolved.len() < missing { usize::MAX } else { missing };
                    continue;
                }
                _ => {
                    resolved.push(b'/');
                    resolved.extend_from_slice(name);
                }
            }
            // Its links lead wherever the daemon's own files are.
            if resolved == b"/proc" {
                return given.to_vec();
            }
            match (folder < missing).then(|| self.target(&resolved)) {
                Some(Ok(target)) if links < MAX_SYMLINKS => {
                    resolved.truncate(if target.starts_with(b"/") { 0 } else { folder });
                    let next = [&target, &b"/"[..], pending.get(at..).unwrap_or_default()].concat();
                    (pending, at, links) = (Cow::Owned(next), 0, links + 1);
                }
                Some(Err(Errno::NOENT)) => missing = resolved.len(),
                _ => {}
            }
        }
        if resolved.is_empty() { b"/".to_vec() } else { resolved }
    }

    fn target(&mut self, path: &[u8]) -> Result<Vec<u8>, Errno> {
        if let Some(known) = self.0.get(path) {
            return known.clone();
        }
        let found = rustix::fs::readlink(path, Vec::new()).map(Vec::from);
        self.0.insert(path.to_vec(), found.clone());
        found
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn links_are_followed_as_far_as_the_path_exists_and_never_into_proc() {
        let scratch = tempfile::tempdir().unwrap();
        let root = scratch.path().canonicalize().unwrap();
        std::fs::create_dir_all(root.join("real/deep")).unwrap();
        symlink("real/deep", root.join("near")).unwrap();
        symlink(root.join("near"), root.join("far")).unwrap();
        symlink("/proc/self", root.join("own")).unwrap();
        symlink("round", root.join("round")).unwrap();
        let (mut links, root) = (Links::default(), root.to_str().unwrap());
        for (given, resolved) in [
            ("far/./new/file", "real/deep/new/file"),
            ("near/../x", "real/x"),
            ("missing/more/../../far", "real/deep"),
            ("own/fd", "own/fd"),
            ("round/x", "round/x"),
        ] {
            let found = links.follow(format!("{root}/{given}").as_bytes());
            assert_eq!(String::from_utf8(found).unwrap(), format!("{root}/{resolved}"));
        }
        assert_eq!(links.follow(b"/.."), b"/");
    }
}
