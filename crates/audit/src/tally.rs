//! The count of events that could not be stored, kept for whichever process next can write.
//!
//! It is the length of a sparse file, which can grow on a disk that has no free block.

use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::files::{FileLock, suffixed};

pub struct Tally {
    lock: FileLock,
    pub count: u64,
}

impl Tally {
    pub fn path(store: &Path) -> PathBuf {
        suffixed(store, "-lost")
    }

    fn open(store: &Path) -> io::Result<Self> {
        let lock =
            FileLock::at(&Self::path(store), Duration::from_millis(200))?.ok_or(io::ErrorKind::WouldBlock)?;
        Ok(Self { count: lock.0.metadata()?.len(), lock })
    }

    pub fn add(store: &Path, count: u64) -> io::Result<()> {
        let tally = Self::open(store)?;
        tally.lock.0.set_len(tally.count + count)
    }

    /// What is waiting to be recorded. No other process gets it while this is held.
    pub fn claim(store: &Path) -> Option<Self> {
        Self::path(store).metadata().ok().filter(|file| file.len() > 0)?;
        Self::open(store).ok()
    }

    /// If this fails, the loss is recorded twice.
    pub fn clear(self) {
        let _ = self.lock.0.set_len(0);
    }
}
