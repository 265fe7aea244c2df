//! File contents, stored once each under their SHA-256.

use std::collections::HashSet;
use std::fs::File;
use std::io::ErrorKind;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileExt;

use ring::digest::{Context, SHA256};
use rustix::fs::{self, AtFlags, OFlags};
use rustix::io::{Errno, Result};

use crate::error::{errno, optional};
use crate::{node, places, tree};

const FOLDER: &[u8] = b"objects";
const STAGED: &[u8] = b"staged";
const CHUNK: u64 = 1 << 17;

/// The hash and length of a file.
pub(super) fn digest(file: &File) -> Result<(String, u64)> {
    let mut buffer = vec![0; (fs::fstat(file)?.st_size as u64 + 1).min(CHUNK) as usize];
    let (mut context, mut size) = (Context::new(&SHA256), 0);
    loop {
        match file.read_at(&mut buffer, size) {
            Ok(0) => break,
            Ok(read) => {
                context.update(&buffer[..read]);
                size += read as u64;
            }
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) => return Err(errno(error)),
        }
    }
    Ok((agentsh_base::digest::hex(context.finish().as_ref()), size))
}

fn is_hash(name: &[u8]) -> bool {
    name.len() == 64 && name.iter().all(u8::is_ascii_hexdigit)
}

pub(super) struct Objects(OwnedFd);

impl Objects {
    pub fn open(storage: impl AsFd) -> Result<Self> {
        places::make_folder(&storage, FOLDER)?;
        places::open_folder(storage, FOLDER).map(Self)
    }

    pub fn has(&self, hash: &str, size: u64) -> bool {
        node::lstat(&self.0, hash.as_bytes()).is_ok_and(|stat| stat.st_size as u64 == size)
    }

    pub fn get(&self, hash: &str) -> Result<File> {
        if is_hash(hash.as_bytes()) { places::open(&self.0, hash.as_bytes()) } else { Err(Errno::INVAL) }
    }

    /// Returns the hash, the length, and whether the content is new.
    pub fn add(&self, file: &File) -> Result<(String, u64, bool)> {
        let (hash, size) = digest(file)?;
        if self.has(&hash, size) {
            return Ok((hash, size, false));
        }
        places::staging(&self.0, STAGED, || {
            node::copy_content(file, &places::create(&self.0, STAGED, OFlags::TRUNC)?.into())?;
            // The file may be changing, so only the copy can give the name.
            let (hash, size) = digest(&places::open(&self.0, STAGED)?)?;
            fs::renameat(&self.0, STAGED, &self.0, &hash).map(|()| (hash, size, true))
        })
    }

    /// Removes all others, and returns how many bytes they held.
    pub fn retain(&self, used: &HashSet<String>) -> Result<u64> {
        let mut freed = 0;
        for name in tree::list(&self.0)? {
            if name == STAGED || (is_hash(&name) && !used.contains(&*String::from_utf8_lossy(&name))) {
                freed += node::lstat(&self.0, &name).map_or(0, |stat| stat.st_size as u64);
                optional(fs::unlinkat(&self.0, &name, AtFlags::empty()))?;
            }
        }
        Ok(freed)
    }
}
