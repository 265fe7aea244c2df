//! The small files that are kept beside the store and the log.

use std::fs::{DirBuilder, File, OpenOptions, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rustix::fs::OFlags;

pub fn suffixed(path: &Path, suffix: &str) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(suffix);
    name.into()
}

pub fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

pub fn make_folder(folder: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(folder)
}

/// Opens or creates a file for its owner's eyes only. In a folder that others can write, a link or
/// file that they planted is refused.
pub fn open_own(path: &Path, options: &mut OpenOptions) -> io::Result<File> {
    use std::os::unix::fs::MetadataExt;
    let flags = (OFlags::NOFOLLOW | OFlags::NONBLOCK).bits().cast_signed();
    let file = options.create(true).mode(0o600).custom_flags(flags).open(path)?;
    let found = file.metadata()?;
    if !found.is_file() {
        Err(io::Error::other("it is not a regular file"))
    } else if found.uid() != rustix::process::geteuid().as_raw() {
        Err(io::Error::other("it belongs to another user"))
    } else {
        Ok(file)
    }
}

/// After a crash, `path` holds the old bytes or the new.
pub fn replace(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let draft = suffixed(path, ".new");
    let mut file = open_own(&draft, File::options().write(true).truncate(true))?;
    file.write_all(bytes)?;
    file.sync_data()?;
    std::fs::rename(draft, path)
}

pub fn sync_folder_of(path: &Path) -> io::Result<()> {
    File::open(folder_of(path))?.sync_all()
}

/// `None` in place of the error for a file that is not there.
pub fn if_present<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(None),
        outcome => outcome.map(Some),
    }
}

/// An exclusive `flock`, which the kernel lifts if its holder dies.
pub struct FileLock(pub File);

impl FileLock {
    /// `None` if another holds it for longer than `patience`.
    pub fn take(file: File, patience: Duration) -> io::Result<Option<Self>> {
        let began = Instant::now();
        loop {
            match file.try_lock() {
                Ok(()) => return Ok(Some(Self(file))),
                Err(TryLockError::Error(cause)) => return Err(cause),
                Err(TryLockError::WouldBlock) if began.elapsed() >= patience => return Ok(None),
                Err(TryLockError::WouldBlock) => std::thread::sleep(Duration::from_millis(2)),
            }
        }
    }

    pub fn at(path: &Path, patience: Duration) -> io::Result<Option<Self>> {
        Self::take(open_own(path, File::options().write(true))?, patience)
    }
}

impl Drop for FileLock {
    /// Closing is not enough: a child that another thread has just forked shares the descriptor.
    fn drop(&mut self) {
        let _ = self.0.unlock();
    }
}
