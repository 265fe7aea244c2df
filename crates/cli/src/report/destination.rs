//! A file that we are to write, and that must not take another's place unasked.

use std::ffi::OsString;
use std::io::Write;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use rustix::fs::{self, Access, AtFlags, Mode, OFlags};

/// It holds its folder open and follows no symlink, since a session may run before it is written.
pub struct ReportFile {
    path: PathBuf,
    folder: OwnedFd,
    name: OsString,
    replaces: bool,
}

impl ReportFile {
    /// Fails now if the write is bound to fail later.
    pub fn claim(path: Option<&Path>, replaces: bool) -> Result<Option<Self>> {
        let Some(path) = path else { return Ok(None) };
        let cannot = || format!("cannot write {}", path.display());
        let name = path.file_name().with_context(cannot)?.to_owned();
        let above = path.parent().filter(|above| !above.as_os_str().is_empty()).unwrap_or(Path::new("."));
        let folder = fs::open(above, OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())
            .with_context(cannot)?;
        match path.symlink_metadata() {
            Ok(found) if !found.is_file() && !found.is_symlink() => {
                bail!("{}: it is not a regular file", cannot())
            }
            Ok(_) if !replaces => bail!("{} exists; --force replaces it", path.display()),
            _ => fs::access(above, Access::WRITE_OK).with_context(cannot)?,
        }
        Ok(Some(Self { path: path.to_owned(), folder, name, replaces }))
    }

    /// What it replaces stays until all of `text` is written.
    pub fn write(self, text: &str) -> Result<()> {
        let draft = OsString::from(format!(".agentsh-draft-{}", std::process::id()));
        let first = if self.replaces { &draft } else { &self.name };
        let write = || -> std::io::Result<()> {
            let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
            let mut file = std::fs::File::from(fs::openat(&self.folder, first, flags, Mode::from(0o666))?);
            let mut written = file.write_all(text.as_bytes());
            if self.replaces {
                written =
                    written.and_then(|()| Ok(fs::renameat(&self.folder, first, &self.folder, &self.name)?));
            }
            written.inspect_err(|_| _ = fs::unlinkat(&self.folder, first, AtFlags::empty()))
        };
        write().with_context(|| format!("cannot write {}", self.path.display()))
    }
}
