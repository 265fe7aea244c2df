//! Finding things beneath a folder without following a symlink, at any depth, with a few descriptors.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::os::fd::{AsFd, OwnedFd};

use agentsh_base::path::{self, join, split};
use rustix::fs::{self, AtFlags, CWD, Mode, OFlags, ResolveFlags, Stat};
use rustix::io::{Errno, Result};

use crate::error::{StepContext, optional};
use crate::node::{self, is_folder};

const HOLD_FOLDER: OFlags = OFlags::PATH.union(OFlags::DIRECTORY).union(OFlags::CLOEXEC);
/// Safely under `PATH_MAX`.
const LONGEST_STEP: usize = 4000;

pub(crate) fn descend(folder: impl AsFd, name: &[u8]) -> Result<OwnedFd> {
    fs::openat(folder, name, HOLD_FOLDER | OFlags::NOFOLLOW, Mode::empty())
}

/// Opens a folder by a relative path, or by an absolute one whatever `from` is.
pub(crate) fn resolve(from: impl AsFd, path: &[u8]) -> Result<OwnedFd> {
    if !path::is_plain(path) {
        return Err(Errno::INVAL);
    }
    let mut at = descend(from, if path.starts_with(b"/") { b"/" } else { b"." })?;
    let mut rest = path.strip_prefix(b"/").unwrap_or(path);
    while !rest.is_empty() {
        let step = if rest.len() > LONGEST_STEP { split(&rest[..LONGEST_STEP]).0 } else { rest };
        at = match fs::openat2(&at, step, HOLD_FOLDER, Mode::empty(), ResolveFlags::NO_SYMLINKS) {
            // Before Linux 5.6, and under some containers' filters.
            Err(Errno::NOSYS | Errno::PERM) => path::components(step).try_fold(at, descend)?,
            opened => opened?,
        };
        rest = rest.get(step.len() + 1..).unwrap_or_default();
    }
    Ok(at)
}

pub(crate) fn list(folder: impl AsFd) -> Result<Vec<Vec<u8>>> {
    let mut names = Vec::new();
    for entry in fs::Dir::new(crate::places::open_folder(folder, b".")?)? {
        names.extend(Some(entry?.file_name().to_bytes().to_vec()).filter(|name| path::is_plain(name)));
    }
    Ok(names)
}

/// A folder and what is beneath it. Where the user's own folders shut the user out, it opens them
/// up, and closes them again when it is dropped.
pub(crate) struct Tree {
    root: OwnedFd,
    /// The true modes of the folders that are opened up.
    loosened: RefCell<BTreeMap<Vec<u8>, u32>>,
}

impl Tree {
    pub fn new(root: OwnedFd) -> Self {
        Self { root, loosened: RefCell::default() }
    }

    /// The tree in which paths are absolute.
    pub fn whole() -> crate::Result<Self> {
        Self::at(b"/")
    }

    pub fn at(path: &[u8]) -> crate::Result<Self> {
        resolve(CWD, path).map(Self::new).step("open", path)
    }

    fn loosen(&self, path: &[u8], folder: &OwnedFd, wanted: u32) -> Result<()> {
        let stat = fs::fstat(folder)?;
        let user = rustix::process::geteuid();
        if stat.st_mode & wanted != wanted && stat.st_uid == user.as_raw() && !user.is_root() {
            node::chmod(folder, stat.st_mode & 0o7777 | wanted)?;
            self.loosened.borrow_mut().entry(path.to_vec()).or_insert(stat.st_mode & 0o7777);
        }
        Ok(())
    }

    /// A folder that can be searched and listed.
    pub fn folder(&self, path: &[u8]) -> Result<OwnedFd> {
        let folder = match resolve(&self.root, path) {
            Err(Errno::ACCESS) => {
                let (mut at, mut so_far) = (rustix::io::fcntl_dupfd_cloexec(&self.root, 0)?, &path[..0]);
                for next in path::above(path).chain([path]).filter(|next| !next.is_empty()) {
                    self.loosen(so_far, &at, 0o100)?;
                    (at, so_far) = (descend(&at, split(next).1)?, next);
                }
                at
            }
            opened => opened?,
        };
        self.loosen(path, &folder, 0o500)?;
        Ok(folder)
    }

    pub fn writable(&self, path: &[u8]) -> Result<OwnedFd> {
        let folder = self.folder(path)?;
        self.loosen(path, &folder, 0o700)?;
        Ok(folder)
    }

    /// The folder is gone, or has been given another mode.
    pub fn forget(&self, path: &[u8]) {
        self.loosened.borrow_mut().remove(path);
    }

    /// A folder has been renamed, with all that is in it.
    pub fn moved(&self, from: &[u8], to: &[u8]) {
        let mut loosened = self.loosened.borrow_mut();
        let rename = |(old, mode): (Vec<u8>, u32)| {
            (path::beneath(&old, from).map(|rest| join(to, rest)).unwrap_or(old), mode)
        };
        *loosened = std::mem::take(&mut *loosened).into_iter().map(rename).collect();
    }

    pub fn hold(&self, path: &[u8]) -> Result<OwnedFd> {
        let (folder, name) = split(path);
        node::hold(self.folder(folder)?, name)
    }

    fn true_stat(&self, path: &[u8], mut stat: Stat) -> Stat {
        if let Some(mode) = self.loosened.borrow().get(path).filter(|_| is_folder(&stat)) {
            stat.st_mode = stat.st_mode & !0o7777 | mode;
        }
        stat
    }

    pub fn stat(&self, path: &[u8]) -> crate::Result<Option<Stat>> {
        let (folder, name) = split(path);
        let stat = optional(self.folder(folder).and_then(|folder| node::lstat(folder, name)));
        Ok(stat.step("look at", path)?.map(|stat| self.true_stat(path, stat)))
    }

    pub fn children(&self, path: &[u8]) -> Result<Vec<(Vec<u8>, Stat)>> {
        let folder = self.folder(path)?;
        let mut children = Vec::new();
        for name in list(&folder)? {
            if let Some(stat) = optional(node::lstat(&folder, &name))? {
                let child = join(path, &name);
                let stat = self.true_stat(&child, stat);
                children.push((child, stat));
            }
        }
        Ok(children)
    }

    /// All that is beneath `top` and passes `wanted`. A folder sorts before what is in it.
    pub fn walk(
        &self,
        top: &[u8],
        mut wanted: impl FnMut(&[u8], &Stat) -> bool,
    ) -> crate::Result<BTreeMap<Vec<u8>, Stat>> {
        let (mut found, mut pending) = (BTreeMap::new(), vec![top.to_vec()]);
        while let Some(folder) = pending.pop() {
            for (path, stat) in optional(self.children(&folder)).step("list", &folder)?.unwrap_or_default() {
                if wanted(&path, &stat) {
                    pending.extend(is_folder(&stat).then(|| path.clone()));
                    found.insert(path, stat);
                }
            }
        }
        Ok(found)
    }

    /// Removes a path and all beneath it, for good.
    pub fn erase(&self, top: &[u8]) -> crate::Result<()> {
        let Some(stat) = self.stat(top)? else { return Ok(()) };
        let mut found = self.walk(top, |_, _| true)?;
        found.insert(top.to_vec(), stat);
        for (path, stat) in found.iter().rev() {
            let (folder, name) = split(path);
            let flags = if is_folder(stat) { AtFlags::REMOVEDIR } else { AtFlags::empty() };
            optional(self.writable(folder).and_then(|folder| fs::unlinkat(folder, name, flags)))
                .step("remove", path)?;
            self.forget(path);
        }
        Ok(())
    }
}

impl Drop for Tree {
    fn drop(&mut self) {
        for (path, mode) in self.loosened.get_mut().iter().rev() {
            let _ = resolve(&self.root, path).and_then(|folder| node::chmod(folder, *mode));
        }
    }
}

/// Looks at absolute paths, changing nothing. It is quick with those that come folder by folder.
#[derive(Default)]
pub(crate) struct Finder {
    last: Option<(Vec<u8>, Option<OwnedFd>)>,
}

impl Finder {
    fn folder(&mut self, path: &[u8]) -> Option<&OwnedFd> {
        self.last.take_if(|(last, _)| last != path);
        self.last.get_or_insert_with(|| (path.to_vec(), resolve(CWD, path).ok())).1.as_ref()
    }

    pub fn stat(&mut self, path: &[u8]) -> Option<Stat> {
        let (folder, name) = split(path);
        node::lstat(self.folder(folder)?, name).ok()
    }

    pub fn hold(&mut self, path: &[u8]) -> Option<OwnedFd> {
        let (folder, name) = split(path);
        node::hold(self.folder(folder)?, name).ok()
    }
}

/// Whether the last name of a path is one of ours, which no session sees.
pub(crate) fn is_ours(path: &[u8]) -> bool {
    split(path).1.starts_with(crate::TRASH_PREFIX.as_bytes())
}
