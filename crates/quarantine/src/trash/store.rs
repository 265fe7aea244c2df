//! The folders that hold batches: the home trash, and one on each other mount, since a rename
//! cannot cross mounts.

use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use agentsh_base::path::{self, as_bytes, beneath, join, split, way_to};
use rustix::fs::{self, AtFlags, CWD, FlockOperation, StatxFlags};
use rustix::io::Errno;
use rustix::process::geteuid;

use super::Trash;
use super::journal::Part;
use crate::error::{StepContext, optional};
use crate::node::{self, Time};
use crate::tree::{self, resolve};
use crate::{Result, TRASH_PREFIX, places};

const IGNORE: &[u8] = b".gitignore";
/// In the home trash. Each file in it holds the path of a trash on another mount.
const REGISTER: &[u8] = b"mounts";

/// What two folders must share for a rename between them. Btrfs has many devices on one mount, and
/// a bind mount has one device on many.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct MountId {
    id: u64,
    device: u64,
}

pub(super) struct FolderId {
    pub mount: MountId,
    pub inode: node::Inode,
    pub times: (Time, Time),
}

impl FolderId {
    pub fn of(folder: impl AsFd) -> rustix::io::Result<Self> {
        let wanted = StatxFlags::MNT_ID | StatxFlags::INO | StatxFlags::ATIME | StatxFlags::MTIME;
        let (id, inode, times) = match fs::statx(&folder, "", AtFlags::EMPTY_PATH, wanted) {
            Ok(found) => (
                found.stx_mnt_id,
                (fs::makedev(found.stx_dev_major, found.stx_dev_minor), found.stx_ino),
                (found.stx_atime.into(), found.stx_mtime.into()),
            ),
            Err(_) => {
                let stat = fs::fstat(folder)?;
                let meta = node::Meta::of(&stat);
                (0, node::inode(&stat), (meta.accessed, meta.modified))
            }
        };
        Ok(Self { mount: MountId { id, device: inode.0 }, inode, times })
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) enum Store {
    Home(PathBuf),
    /// The path of a trash on another mount.
    Away(Vec<u8>),
}

fn own_name() -> Vec<u8> {
    format!("{TRASH_PREFIX}-{}", geteuid().as_raw()).into()
}

fn register_name(path: &[u8]) -> Vec<u8> {
    agentsh_base::digest::short(path.iter().copied()).into()
}

impl Store {
    pub fn path(&self) -> &[u8] {
        match self {
            Self::Home(path) => as_bytes(path),
            Self::Away(path) => path,
        }
    }

    /// The folder beneath which all of this store's entries were.
    pub fn base(&self) -> &[u8] {
        match self {
            Self::Home(_) => b"/",
            Self::Away(path) => split(path).0,
        }
    }

    /// A folder with our name that is not private to this user is not ours.
    pub fn open(&self) -> Result<Option<OwnedFd>> {
        match self {
            Self::Home(path) => places::open_own(path),
            Self::Away(path) => {
                let folder = resolve(CWD, path).and_then(|folder| places::open_folder(folder, b".")).ok();
                let is_private =
                    |stat: fs::Stat| stat.st_uid == geteuid().as_raw() && stat.st_mode & 0o77 == 0;
                Ok(folder.filter(|folder| fs::fstat(folder).is_ok_and(is_private)))
            }
        }
    }

    /// Makes the store if need be. It stays at least until the descriptor is closed.
    pub fn enter(&self, trash: &Trash) -> Result<OwnedFd> {
        let home = places::make_own(&trash.settings.home)?;
        let Self::Away(path) = self else {
            places::ensure(&home, IGNORE, b"*\n").step("write to", self.path())?;
            return Ok(home);
        };
        let (parent, name) = split(path);
        let parent = resolve(CWD, parent).step("create", path)?;
        let made = places::make_folder(&parent, name).step("create", path)?;
        let Some(store) = self.open()? else {
            // A filesystem without modes or owners cannot keep it private.
            let is_gone = node::lstat(&parent, name).is_err();
            if made {
                let _ = fs::unlinkat(&parent, name, AtFlags::REMOVEDIR);
            }
            return Err(if is_gone { Errno::NOENT } else { Errno::ACCESS }).step("use", path);
        };
        places::lock(&store, FlockOperation::LockShared).step("lock", path)?;
        places::ensure(&store, IGNORE, b"*\n").step("write to", path)?;
        places::make_folder(&home, REGISTER)
            .and_then(|_| places::ensure(tree::descend(&home, REGISTER)?, &register_name(path), path))
            .step("write to", as_bytes(&trash.settings.home))?;
        Ok(store)
    }

    pub fn remove_if_empty(&self, trash: &Trash) {
        let (Self::Away(path), Ok(Some(store))) = (self, self.open()) else { return };
        let is_empty = || tree::list(&store).is_ok_and(|names| names.iter().all(|name| name == IGNORE));
        if !places::try_lock(&store) || !is_empty() {
            return;
        }
        if let Ok(Some(home)) = places::open_own(&trash.settings.home) {
            let _ = fs::unlinkat(home, join(REGISTER, &register_name(path)), AtFlags::empty());
        }
        let (parent, name) = split(path);
        let _ = fs::unlinkat(&store, IGNORE, AtFlags::empty());
        let _ = resolve(CWD, parent).and_then(|parent| fs::unlinkat(parent, name, AtFlags::REMOVEDIR));
    }
}

/// Where a trash for `folder` could be, best first. Only the top of the mount and the folders that
/// lead to the workspace will do: a command may want to remove any other.
pub(super) fn candidates(folder: &[u8], mount: MountId, workspace: &[u8]) -> Vec<Store> {
    let on_mount = way_to(folder).filter_map(|above| {
        let opened = resolve(CWD, above).ok()?;
        (FolderId::of(&opened).ok()?.mount == mount).then_some((above, opened))
    });
    let is_usable = |opened: &OwnedFd| match node::lstat(opened, &own_name()) {
        Ok(stat) => stat.st_uid == geteuid().as_raw() && node::is_folder(&stat) && stat.st_mode & 0o77 == 0,
        Err(_) => places::can_write(opened),
    };
    on_mount
        .enumerate()
        .take_while(|(depth, (above, _))| *depth == 0 || beneath(workspace, above).is_some())
        .filter(|(_, (_, opened))| is_usable(opened))
        .map(|(_, (above, _))| Store::Away(join(above, &own_name())))
        .collect()
}

/// Mount points, as this thread sees them.
fn mount_points() -> Vec<Vec<u8>> {
    let table = std::fs::read("/proc/thread-self/mountinfo").unwrap_or_default();
    agentsh_base::mounts::lines(&table).flatten().map(|mount| mount.point).collect()
}

impl Trash {
    /// Whether a trash folder is inside this workspace, or a delete there would make one.
    pub fn would_lie_in(&self, workspace: &Path) -> bool {
        let home = &self.settings.home;
        let existing = home.ancestors().find_map(|above| Some((above, above.canonicalize().ok()?)));
        let Some((above, real)) = existing else { return true };
        let home_mount = resolve(CWD, as_bytes(&real)).and_then(FolderId::of).ok().map(|folder| folder.mount);
        if real.join(home.strip_prefix(above).unwrap_or(home)).starts_with(workspace) {
            return true;
        }
        let workspace = as_bytes(workspace);
        let inner = mount_points().into_iter().filter(|point| beneath(point, workspace).is_some());
        [workspace.to_vec()].into_iter().chain(inner).any(|folder| {
            let Ok(opened) = resolve(CWD, &folder) else { return false };
            let Ok(FolderId { mount, .. }) = FolderId::of(&opened) else { return false };
            let best = || candidates(&folder, mount, workspace).into_iter().next();
            tree::list(&opened).is_ok_and(|names| names.iter().any(|name| tree::is_ours(name)))
                || (Some(mount) != home_mount
                    && best().is_some_and(|store| beneath(store.path(), workspace).is_some()))
        })
    }

    /// Takes in the trashes in `folder` and above it, which another home trash may have made.
    /// Returns the ids of the other users who have one there.
    pub fn discover(&self, folder: &Path) -> Vec<u32> {
        let mut others = Vec::new();
        for above in way_to(as_bytes(folder)) {
            let Ok(opened) = resolve(CWD, above) else { break };
            if node::lstat(&opened, &own_name()).is_ok() {
                self.discovered.lock().insert(join(above, &own_name()));
            }
            others.extend(tree::list(&opened).unwrap_or_default().iter().filter_map(|name| {
                str::from_utf8(name).ok()?.strip_prefix(TRASH_PREFIX)?.strip_prefix('-')?.parse::<u32>().ok()
            }));
        }
        others.retain(|&uid| uid != geteuid().as_raw());
        others
    }

    pub(super) fn home(&self) -> Store {
        Store::Home(self.settings.home.clone())
    }

    pub(super) fn stores(&self) -> Result<Vec<Store>> {
        let mut away = self.discovered.lock().clone();
        if let Some(home) = self.home().open()?
            && let Some(register) =
                optional(tree::descend(home, REGISTER)).step("read", self.home().path())?
        {
            let names = tree::list(&register).step("read", self.home().path())?;
            away.extend(names.iter().filter_map(|name| places::read(&register, name).ok()));
        }
        away.retain(|path| path.starts_with(b"/") && path::is_plain(path) && tree::is_ours(path));
        // A volume that is mounted twice has one trash under two names.
        let mut seen = Vec::new();
        let mut stores = Vec::new();
        for store in [self.home()].into_iter().chain(away.into_iter().map(Store::Away)) {
            let Some(opened) = store.open()? else { continue };
            let inode = node::inode(&fs::fstat(opened).step("open", store.path())?);
            if !seen.contains(&inode) {
                seen.push(inode);
                stores.push(store);
            }
        }
        Ok(stores)
    }

    /// The parts of one batch, or of all.
    pub(super) fn parts(&self, batch: Option<&str>) -> Result<Vec<Part>> {
        let mut parts = Vec::new();
        for store in self.stores()? {
            let Some(opened) = store.open()? else { continue };
            let names = match batch {
                Some(id) => vec![id.into()],
                None => optional(tree::list(&opened)).step("list", store.path())?.unwrap_or_default(),
            };
            for id in names.iter().filter_map(|name| places::as_id(name)) {
                parts.extend(Part::find(&store, &opened, id)?);
            }
        }
        Ok(parts)
    }

    /// Keeps this user's other restores, undos and purges out. Commands never wait for it.
    pub(crate) fn lock(&self) -> Result<OwnedFd> {
        let home = places::make_own(&self.settings.home)?;
        places::lock(&home, FlockOperation::LockExclusive).step("lock", as_bytes(&self.settings.home))?;
        Ok(home)
    }
}
