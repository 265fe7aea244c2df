//! One shell of a system, and swapping it for the shim and back.
//!
//! At every step the shell's name leads to a working program, so a crash leaves a usable system.

use std::fs;
use std::io::{self};
use std::path::{Path, PathBuf};

use agentsh_base::files::replace;
use agentsh_shell_shim::MARKER;

/// No shim is anywhere near this large, so a larger file need not be searched.
const MAX_SHIM_BYTES: u64 = 1 << 20;

pub struct Shell {
    pub name: &'static str,
    pub path: PathBuf,
    /// The original, exactly as it was: a symlink stays one.
    pub real: PathBuf,
}

fn is_present(path: &Path) -> bool {
    path.symlink_metadata().is_ok()
}

impl Shell {
    pub fn find(root: &Path, name: &'static str) -> Self {
        // An image's /bin may be a link to /usr/bin, which must not be taken for ours.
        let bin = root.join("bin");
        let bin =
            bin.read_link().map_or(bin, |target| root.join(target.strip_prefix("/").unwrap_or(&target)));
        let path = bin.join(name);
        Self { name, real: path.with_added_extension("real"), path }
    }

    pub fn exists(&self) -> bool {
        is_present(&self.path)
    }

    pub fn has_original(&self) -> bool {
        is_present(&self.real)
    }

    fn content(&self) -> Option<Vec<u8>> {
        self.path
            .symlink_metadata()
            .ok()
            .filter(|it| it.is_file() && it.len() <= MAX_SHIM_BYTES)
            .and_then(|_| fs::read(&self.path).ok())
    }

    pub fn is_shim(&self) -> bool {
        self.content().is_some_and(|bytes| bytes.windows(MARKER.len()).any(|part| part == MARKER.as_bytes()))
    }

    /// The shim was installed, and something else has been put in its place since.
    pub fn is_overwritten(&self) -> bool {
        // Any shim has this word in it, also another program's or a script that stands for one.
        let is_any_shim = |bytes: Vec<u8>| bytes.windows(7).any(|part| part == b"agentsh");
        self.has_original()
            && self.exists()
            && (self.path.is_symlink() || fs::read(&self.path).is_ok_and(|bytes| !is_any_shim(bytes)))
    }

    pub fn is(&self, shim: &[u8]) -> bool {
        self.content().as_deref() == Some(shim)
    }

    /// It is a link, as from `sh` to `bash`, and so no shell of its own.
    fn leads_to_a_shim(&self) -> bool {
        let target = self.path.read_link().map(|target| self.path.with_file_name(target));
        target.is_ok_and(|path| Self { name: self.name, path, real: PathBuf::new() }.is_shim())
    }

    pub fn install(&self, shim: &[u8]) -> io::Result<()> {
        // What has taken the shim's place is the newer shell.
        if self.is_overwritten() && !self.is(shim) && !self.leads_to_a_shim() {
            fs::remove_file(&self.real)?;
        }
        if !self.has_original() {
            if self.is_shim() || self.is(shim) {
                return Err(io::Error::other(format!(
                    "it is the shim already, and {} is missing",
                    self.real.display()
                )));
            }
            match self.path.read_link() {
                Ok(target) => std::os::unix::fs::symlink(target, &self.real)?,
                Err(_) => fs::hard_link(&self.path, &self.real)
                    .or_else(|_| fs::copy(&self.path, &self.real).map(drop))?,
            }
        }
        replace(&self.path, shim, 0o755)
    }

    pub fn uninstall(&self) -> io::Result<()> {
        if !self.is_overwritten() || self.leads_to_a_shim() {
            fs::rename(&self.real, &self.path)?;
        }
        // Renaming one link of a file onto another does nothing.
        if self.has_original() { fs::remove_file(&self.real) } else { Ok(()) }
    }
}
