//! Path resolution, as the caller would have it done.
//!
//! The kernel is never asked to follow a symlink by its text: it would take `/proc/self` to be the
//! daemon, and we would not learn the path that rules are written against.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::LazyLock;

use agentsh_base::files::inode;
use agentsh_base::path::{is_within, join};
use agentsh_policy::files::Kind;
use agentsh_sys::procfs;
use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, ResolveFlags, Stat, StatxFlags};
use rustix::io::{Errno, Result};

use super::openat2::WalkLimits;
use super::special::ProcessEntry;
use super::{FileBroker, naming};

const MAX_SYMLINKS: usize = 40;
const PIN: OFlags = OFlags::PATH.union(OFlags::CLOEXEC);

/// What to do about a symlink at the end of a path.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Last {
    Follow,
    /// Follow it only if a slash comes after it.
    NoFollow,
    /// The call is about the name in its folder, whatever that holds.
    Entry,
}

/// A file, held by an `O_PATH` descriptor so that it cannot be swapped for another.
#[derive(Debug)]
pub struct Node {
    pub pin: OwnedFd,
    pub stat: Stat,
}

impl Node {
    pub fn new(pin: OwnedFd) -> Result<Self> {
        Ok(Self { stat: fs::fstat(&pin)?, pin })
    }

    pub fn file_type(&self) -> FileType {
        FileType::from_raw_mode(self.stat.st_mode)
    }

    pub fn kind(&self) -> Kind {
        Kind::from(self.file_type())
    }

    pub fn is(&self, other: &Stat) -> bool {
        inode(&self.stat) == inode(other)
    }
}

/// Where a path leads.
#[derive(Debug, Default)]
pub struct Place {
    /// Absolute and free of symlinks. The caller's own process folder is spelled `/proc/self`.
    pub path: Vec<u8>,
    /// `None` if the last name does not exist.
    pub node: Option<Node>,
    /// The folder that holds `name`; `None` is the root.
    folder: Option<OwnedFd>,
    /// The last name, with its trailing slash if it had one.
    pub name: Vec<u8>,
    /// The symlinks that stood for this file itself.
    pub links: Vec<Vec<u8>>,
    /// A pipe, a socket or a memory file, which has no path to judge.
    pub is_anonymous: bool,
    /// `path` is only where it would be now, had it not been deleted.
    pub is_deleted: bool,
    /// It was reached through a descriptor, which has this access to it already.
    pub held: Option<OFlags>,
    /// The way led through a process's own links, which would mean something else to us.
    pub through_proc: bool,
    /// Changes are held, and this is a file of the real workspace that the caller passed in.
    pub is_beneath_review: bool,
}

impl Place {
    /// A path whose folder is not there.
    pub fn vacant(path: Vec<u8>) -> Self {
        Self { path, ..Self::default() }
    }
}

/// The names in `path`, last first.
fn names(path: &[u8]) -> impl Iterator<Item = Vec<u8>> {
    path.rsplit(|&byte| byte == b'/').filter(|name| !name.is_empty()).map(<[u8]>::to_vec)
}

/// Where `path` leads from `folder` if it meets no symlink, unless it has a `..`.
pub fn lexical(folder: &[u8], path: &[u8]) -> Option<Vec<u8>> {
    let mut whole = Vec::with_capacity(folder.len() + path.len() + 1);
    whole.extend(folder.strip_suffix(b"/").unwrap_or(folder));
    for name in path.split(|&byte| byte == b'/').filter(|name| !matches!(name, [] | [b'.'])) {
        if name == b".." {
            return None;
        }
        whole.push(b'/');
        whole.extend(name);
    }
    Some(if whole.is_empty() { b"/".to_vec() } else { whole })
}

/// A folder reached on the way.
pub struct Position {
    /// `None` is the root.
    pub folder: Option<OwnedFd>,
    pub path: Vec<u8>,
}

impl Position {
    fn root() -> Self {
        Self { folder: None, path: b"/".to_vec() }
    }
}

impl FileBroker<'_> {
    pub(super) fn or_root<'f>(&'f self, folder: &'f Option<OwnedFd>) -> BorrowedFd<'f> {
        folder.as_ref().unwrap_or(&self.session.root).as_fd()
    }

    pub(crate) fn folder_of<'f>(&'f self, place: &'f Place) -> BorrowedFd<'f> {
        self.or_root(&place.folder)
    }

    /// Where the walk of `path` begins.
    pub(crate) fn start(&self, folder: i32, path: &[u8]) -> Result<Position> {
        match path.first() {
            None => Err(Errno::NOENT),
            Some(b'/') => Ok(Position::root()),
            Some(_) => {
                let folder = self.pin_descriptor(folder)?;
                let path = self.name_of(&folder)?.ok_or(Errno::NOTDIR)?;
                Ok(Position { folder: Some(folder), path })
            }
        }
    }

    fn pin_descriptor(&self, number: i32) -> Result<OwnedFd> {
        let by_name =
            |entry: &str| fs::open(format!("/proc/{}/{entry}", self.call.thread()), PIN, Mode::empty());
        if number == libc::AT_FDCWD {
            return self.inspected(by_name("cwd"));
        }
        if self.session.takes_descriptors {
            return self.inspected(self.descriptor_of(self.call.thread(), number));
        }
        match self.inspected(by_name(&format!("fd/{number}"))) {
            Err(Errno::NOENT) => Err(Errno::BADF),
            outcome => outcome,
        }
    }

    /// For a file in the overlay, only what the kernel has at hand: its type and its numbers are
    /// all that a broker needs, and a fresh look would cost a request.
    pub(crate) fn node(&self, pin: OwnedFd) -> Result<Node> {
        let Some(mount) = &self.session.mount else { return Node::new(pin) };
        let known =
            fs::statx(&pin, "", AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC, StatxFlags::BASIC_STATS)?;
        if fs::makedev(known.stx_dev_major, known.stx_dev_minor) != mount.stat.st_dev {
            return Node::new(pin);
        }
        let mut stat = mount.stat;
        (stat.st_ino, stat.st_mode, stat.st_nlink) =
            (known.stx_ino, known.stx_mode.into(), known.stx_nlink.into());
        (stat.st_uid, stat.st_rdev) =
            (known.stx_uid, fs::makedev(known.stx_rdev_major, known.stx_rdev_minor));
        Ok(Node { pin, stat })
    }

    fn name_of(&self, file: &OwnedFd) -> Result<Option<Vec<u8>>> {
        Ok(naming::name_of(self.session.root.as_fd(), self.session.pinned.as_fd(), file)?
            .map(|name| name.path))
    }

    pub(super) fn resolve_descriptor(&self, number: i32) -> Result<Place> {
        self.arrive(self.pin_descriptor(number)?, Place::default())
    }

    /// Completes `place` for a file that was reached by a jump and not by its name.
    pub(super) fn arrive(&self, file: OwnedFd, place: Place) -> Result<Place> {
        let name = naming::name_of(self.session.root.as_fd(), self.session.pinned.as_fd(), &file)?;
        let place = Place {
            is_anonymous: name.is_none(),
            is_deleted: name.as_ref().is_some_and(|name| name.is_former),
            path: name.map(|name| name.path).unwrap_or_default(),
            node: Some(self.node(file)?),
            ..place
        };
        self.guard(place)
    }

    pub(crate) fn resolve(&self, folder: i32, path: &[u8], last: Last) -> Result<Place> {
        self.walk(self.start(folder, path)?, path, last)
    }

    pub(crate) fn walk(&self, here: Position, path: &[u8], last: Last) -> Result<Place> {
        self.walk_within(&WalkLimits::NONE, here, path, last)
    }

    pub(super) fn walk_within(
        &self,
        limits: &WalkLimits,
        mut here: Position,
        path: &[u8],
        last: Last,
    ) -> Result<Place> {
        let mut place = Place::default();
        let mut pending: Vec<Vec<u8>> = names(path).collect();
        let mut slash = path.ends_with(b"/");
        let (mut links_left, mut may_skip) = (MAX_SYMLINKS, true);
        loop {
            if std::mem::take(&mut may_skip) && limits.is_empty() {
                self.skip_folders(&mut here, &mut pending)?;
            }
            let name = limits.step(&here.path, pending.pop().unwrap_or_else(|| b".".to_vec()))?;
            let is_last = pending.is_empty();
            let folder = self.or_root(&here.folder);
            let pin = || fs::openat(folder, name.as_slice(), PIN | OFlags::NOFOLLOW, Mode::empty());
            let node = match self.opening_in(&here.path, pin) {
                Err(Errno::NOENT) if is_last => None,
                opened => Some(self.node(opened?)?),
            };
            let path = match (name.as_slice(), &node) {
                (b".", _) => here.path.clone(),
                (b"..", Some(parent)) => self.name_of(&parent.pin)?.ok_or(Errno::NOENT)?,
                _ => join(&here.path, &name),
            };
            limits.pass(node.as_ref().map_or(folder, |node| node.pin.as_fd()), &path)?;

            let follows = !is_last || last == Last::Follow || (last == Last::NoFollow && slash);
            if let Some(link) = node.as_ref().filter(|node| follows && node.kind() == Kind::Symlink) {
                links_left = links_left.checked_sub(1).ok_or(Errno::LOOP)?;
                limits.follow(ProcessEntry::parse(&path).is_some())?;
                if let Some(entry) = ProcessEntry::parse(&path) {
                    place.through_proc = true;
                    let (file, held) = self.jump(folder, &name, &entry)?;
                    if is_last {
                        let place = self.arrive(file, Place { held, ..place })?;
                        return self.require_not_borrowed(&entry, &place).map(|()| place);
                    }
                    here = Position { path: self.name_of(&file)?.ok_or(Errno::NOTDIR)?, folder: Some(file) };
                } else {
                    let target = self.target_of(link, &path, folder)?;
                    place.through_proc |= is_within(&path, "/proc");
                    if is_last {
                        slash |= target.ends_with(b"/");
                        place.links.push(path);
                    }
                    pending.extend(names(&target));
                    if target.starts_with(b"/") {
                        here = limits.top()?.unwrap_or_else(Position::root);
                        limits.pass(self.or_root(&here.folder), &here.path)?;
                    }
                }
                may_skip = true;
            } else if let (false, Some(_)) = (is_last, &node) {
                here = Position { folder: node.map(|node| node.pin), path };
            } else {
                if slash
                    && last != Last::Entry
                    && node.as_ref().is_some_and(|node| node.kind() != Kind::Directory)
                {
                    return Err(Errno::NOTDIR);
                }
                let name = if slash { [name.as_slice(), b"/"].concat() } else { name };
                return self.guard(Place { path, node, folder: here.folder, name, ..place });
            }
        }
    }

    /// Goes down all but the last name in one call, if no symlink is in the way.
    fn skip_folders(&self, here: &mut Position, pending: &mut Vec<Vec<u8>>) -> Result<()> {
        let Some((_, folders @ [_, _, ..])) = pending.split_first() else { return Ok(()) };
        let relative = folders.iter().rev().map(Vec::as_slice).collect::<Vec<_>>().join(&b'/');
        let Some(path) = lexical(&here.path, &relative) else { return Ok(()) };
        let flags = PIN | OFlags::DIRECTORY;
        match fs::openat2(
            self.or_root(&here.folder),
            relative,
            flags,
            Mode::empty(),
            ResolveFlags::NO_SYMLINKS,
        ) {
            Ok(folder) => {
                *here = Position { folder: Some(folder), path };
                pending.truncate(1);
                Ok(())
            }
            Err(Errno::NOENT) => Err(Errno::NOENT),
            Err(_) => Ok(()),
        }
    }

    fn target_of(&self, link: &Node, path: &[u8], folder: BorrowedFd<'_>) -> Result<Vec<u8>> {
        static PROTECTED_SYMLINKS: LazyLock<bool> = LazyLock::new(|| {
            std::fs::read("/proc/sys/fs/protected_symlinks").map_or(true, |value| !value.starts_with(b"0"))
        });
        match path {
            b"/proc/self" => return Ok(self.process()?.to_string().into_bytes()),
            b"/proc/thread-self" => {
                return Ok(format!("{}/task/{}", self.process()?, self.call.thread()).into_bytes());
            }
            _ => {}
        }
        // The kernel's own guard against another user's link in a folder like /tmp.
        if link.stat.st_uid != self.file_user() && *PROTECTED_SYMLINKS {
            const SHARED: u32 = libc::S_ISVTX | libc::S_IWOTH;
            let folder = fs::statat(folder, "", AtFlags::EMPTY_PATH)?;
            if folder.st_mode & SHARED == SHARED && folder.st_uid != link.stat.st_uid {
                return Err(Errno::ACCESS);
            }
        }
        Ok(fs::readlinkat(&link.pin, "", Vec::new())?.into())
    }

    /// Follows a link such as `/proc/7/fd/3`, which leads to an open file and not to a path.
    fn jump(
        &self,
        folder: BorrowedFd<'_>,
        name: &[u8],
        entry: &ProcessEntry<'_>,
    ) -> Result<(OwnedFd, Option<OFlags>)> {
        self.check_process_entry(entry)?;
        let own = self.process()?;
        let number = entry.descriptor().filter(|_| entry.pid == own);
        if let Some(number) = number
            && let Ok(file) = self.descriptor_of(self.call.thread(), number)
        {
            let held = Some(fs::fcntl_getfl(&file)?).filter(|flags| !flags.contains(OFlags::PATH));
            return Ok((file, held));
        }
        let file = fs::openat(folder, name, PIN, Mode::empty())?;
        let held = number.and_then(|number| procfs::flags_of(self.call.thread(), number, &file));
        Ok((file, held.filter(|flags| !flags.contains(OFlags::PATH))))
    }
}
