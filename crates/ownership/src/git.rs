//! Whether git tracks a file's content.
//!
//! git is not run, since a session can write its config. An index of any version holds each blob's hash as
//! plain bytes, so we hash the file and search for that. A session can write an index too, but it can put
//! there only the hash of content that it knows.

use std::fs::File;
use std::io::Read;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStringExt;

use agentsh_policy::files::Inode;
use ring::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY, SHA256};
use rustix::fs::{self, FileType, Mode, OFlags};

use crate::look::FileState;

const MAX_FILE: u64 = 1 << 20;
const MAX_INDEX: u64 = 256 << 20;

/// The content of a regular file. Nothing else is opened, because opening a device can have effects.
pub fn read(path: &[u8], limit: u64, pinned: Option<Inode>) -> Option<Vec<u8>> {
    let pin = fs::open(path, OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty()).ok()?;
    FileState::of(&pin).ok().filter(|look| {
        look.file_type == FileType::RegularFile
            && look.stamp.1 <= limit
            && pinned.is_none_or(|it| it == look.inode)
    })?;
    let (file, mut content) =
        (File::open(format!("/proc/thread-self/fd/{}", pin.as_raw_fd())).ok()?, Vec::new());
    file.take(limit + 1).read_to_end(&mut content).ok().filter(|&length| length as u64 <= limit)?;
    Some(content)
}

/// The folder that holds the index of the nearest repository or linked worktree.
fn git_folder(path: &[u8], real: &dyn Fn(&[u8]) -> Vec<u8>) -> Option<Vec<u8>> {
    let mut tops = (0..path.len()).rev().filter(|&at| path[at] == b'/').map(|at| &path[..=at]);
    let (top, look) =
        tops.find_map(|top| Some((top, FileState::at(&real(&[top, b".git"].concat())).ok()?)))?;
    let own = [top, b".git"].concat();
    if look.file_type == FileType::Directory {
        return Some(own);
    }
    let text = read(&real(&own), MAX_FILE, None)?;
    let named = text.strip_prefix(b"gitdir:")?.trim_ascii();
    let whole = if named.starts_with(b"/") { named.to_vec() } else { [top, named].concat() };
    Some(std::fs::canonicalize(std::ffi::OsString::from_vec(whole)).ok()?.into_os_string().into_vec())
}

/// `real` says where the file is that the session sees at a path.
pub fn index_with(path: &[u8], pinned: Option<Inode>, real: &dyn Fn(&[u8]) -> Vec<u8>) -> Option<Vec<u8>> {
    let folder = git_folder(path, real)?;
    let content = read(&real(path), MAX_FILE, pinned)?;
    // git may have changed the line ends on checkout.
    let is_kept = |&(at, _): &(usize, &u8)| !content[at..].starts_with(b"\r\n");
    let with_lf: Vec<u8> = content.iter().enumerate().filter(is_kept).map(|(_, &byte)| byte).collect();
    let mut hashes = Vec::new();
    for blob in std::iter::once(&content).chain((with_lf != content).then_some(&with_lf)) {
        for algorithm in [&SHA1_FOR_LEGACY_USE_ONLY, &SHA256] {
            let mut hash = Context::new(algorithm);
            hash.update(format!("blob {}\0", blob.len()).as_bytes());
            hash.update(blob);
            hashes.push(hash.finish());
        }
    }
    // With `core.splitIndex`, most entries are in a second file.
    let listed = std::iter::once_with(|| std::fs::read_dir(std::ffi::OsString::from_vec(folder.clone())));
    let names = listed.flatten().flatten().flatten().map(|entry| entry.file_name().into_vec());
    let names = [b"index".to_vec()].into_iter().chain(names.filter(|name| name.starts_with(b"sharedindex.")));
    names.map(|name| [&folder[..], b"/", &name].concat()).find(|index| {
        read(&real(index), MAX_INDEX, None).is_some_and(|index| {
            index.starts_with(b"DIRC")
                && hashes.iter().any(|hash| memchr::memmem::find(&index, hash.as_ref()).is_some())
        })
    })
}
