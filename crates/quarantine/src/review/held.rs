//! The copy-on-write layer of a session that is under review.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use agentsh_base::path::{above, as_bytes, split};
use parking_lot::{Mutex, RwLock};
use rustix::fs::{self, AtFlags, CWD, FlockOperation, OFlags};
use rustix::io::Errno;

use super::{LOG, Review, ReviewHeader, ReviewLog, ReviewRecord, UPPER, VERSION, folder_in};
use crate::error::{StepContext, optional};
use crate::node::{self, Meta, NodeKind, Snapshot, Time, is_folder};
use crate::tree::{self, Tree, is_ours, resolve};
use crate::{Result, lines, places};

const STAGED: &[u8] = b"staged";
const HOLD: &str = "hold a copy of";
const LOCK_WAIT: Duration = Duration::from_secs(3);

pub struct Held {
    state: PathBuf,
    id: String,
    /// Locked for as long as the session lives.
    folder: OwnedFd,
    upper: OwnedFd,
    workspace: OwnedFd,
    /// Held while copying or hiding, so that readers of `log` never wait for the disk.
    file: Mutex<OwnedFd>,
    log: RwLock<ReviewLog>,
}

fn tree_at(folder: &OwnedFd) -> Result<Tree> {
    rustix::io::fcntl_dupfd_cloexec(folder, 0).map(Tree::new).step("open", b"the held changes")
}

fn find(root: &OwnedFd, path: &[u8]) -> rustix::io::Result<OwnedFd> {
    let (folder, name) = split(path);
    if path.starts_with(b"/") || !agentsh_base::path::is_plain(name) {
        return Err(Errno::INVAL);
    }
    node::hold(resolve(root, folder)?, name)
}

impl Held {
    /// Goes on with the changes that this session holds to the workspace from an earlier start, if they
    /// are not settled yet. Otherwise it is [`Self::create`].
    pub fn open(state: &Path, workspace: &Path, session: &str) -> Result<Self> {
        let is_own = |review: &Review| review.session == session && review.workspace == workspace;
        let earlier = Review::list(state)?.into_iter().rfind(is_own);
        let resumed = earlier.map(|review| Self::resume(state, &review)).transpose()?.flatten();
        resumed.map_or_else(|| Self::create(state, workspace, session), Ok)
    }

    /// `None` if they were settled meanwhile.
    fn resume(state: &Path, review: &Review) -> Result<Option<Self>> {
        let (place, root) = (as_bytes(&review.folder), as_bytes(&review.workspace));
        let Some(folder) = places::open_own(&review.folder)? else { return Ok(None) };
        // A daemon that was killed takes a moment to let go.
        let began = Instant::now();
        while !places::try_lock(&folder) {
            if began.elapsed() > LOCK_WAIT {
                return Err(Errno::BUSY).step("take over the changes in", place);
            }
            std::thread::sleep(Duration::from_millis(5));
        }
        let Some(text) = optional(places::read(&folder, LOG)).step("read", place)? else { return Ok(None) };
        let mut log = ReviewLog::default();
        lines::parse(&text).for_each(|record| log.add(record));
        optional(fs::unlinkat(&folder, STAGED, AtFlags::empty())).step("write to", place)?;
        Ok(Some(Self {
            state: state.to_owned(),
            id: String::from_utf8_lossy(split(place).1).into_owned(),
            upper: places::open_folder(&folder, UPPER).step("open", place)?,
            workspace: resolve(CWD, root).step("open", root)?,
            file: Mutex::new(places::create(&folder, LOG, OFlags::APPEND).step("write to", place)?),
            log: RwLock::new(log),
            folder,
        }))
    }

    /// `workspace` is absolute, and free of symlinks.
    pub fn create(state: &Path, workspace: &Path, session: &str) -> Result<Self> {
        let workspace: PathBuf = workspace.components().collect();
        let path = as_bytes(&workspace);
        let lower = resolve(CWD, path).step("open", path)?;
        let (all, id) = (places::make_own(&folder_in(state))?, places::new_id());
        let header = ReviewHeader {
            version: VERSION,
            session: session.to_owned(),
            workspace: path.to_vec(),
            created: Time::now(),
        };
        let start = || {
            places::make_folder(&all, id.as_bytes())?;
            let folder = places::open_folder(&all, id.as_bytes())?;
            places::lock(&folder, FlockOperation::LockExclusive)?;
            places::make_folder(&folder, UPPER)?;
            let upper = places::open_folder(&folder, UPPER)?;
            let stat = fs::fstat(&lower)?;
            Meta::read(&lower, &stat).apply(&upper)?;
            let file = places::create(&folder, LOG, OFlags::APPEND)?;
            lines::append(&file, &[header])?;
            lines::append(&file, &[ReviewRecord::Seen { path: Vec::new(), look: Snapshot::of(&stat) }])?;
            Ok((folder, upper, file))
        };
        let (folder, upper, file) = start().step("write to", as_bytes(&folder_in(state)))?;
        let (file, log) = (Mutex::new(file), RwLock::default());
        Ok(Self { state: state.to_owned(), id, folder, upper, workspace: lower, file, log })
    }

    /// The root of the tree of new and changed files.
    pub fn upper(&self) -> BorrowedFd<'_> {
        self.upper.as_fd()
    }

    /// Whether the workspace's own entry at this path, or a folder above it, is hidden.
    pub fn is_hidden(&self, path: &[u8]) -> bool {
        self.log.read().hides(path)
    }

    /// How many paths an apply would change. It compares the two trees, so it is not cheap.
    pub fn changes(&self) -> usize {
        // What cannot be compared must not pass for nothing, and be thrown away.
        let changes =
            Review::open(&self.state, &self.id).and_then(|review| review.map(|it| it.changes()).transpose());
        changes.ok().flatten().map_or(1, |changes| changes.len())
    }

    fn record(&self, file: &OwnedFd, records: Vec<ReviewRecord>, path: &[u8]) -> Result<()> {
        lines::append(file, &records).step("record a change to", path)?;
        let mut log = self.log.write();
        records.into_iter().for_each(|record| log.add(record));
        Ok(())
    }

    /// Makes the path exist in the upper tree as it is in the workspace. A folder comes without its
    /// content. It fails with `ENOENT` for what is hidden, or is in neither.
    pub fn copy_up(&self, path: &[u8]) -> Result<()> {
        if find(&self.upper, path).is_ok() {
            return Ok(());
        }
        let (file, upper) = (self.file.lock(), tree_at(&self.upper)?);
        above(path).chain([path]).try_for_each(|path| self.copy_one(&file, &upper, path))
    }

    /// The same, with all that is visible beneath it.
    pub fn copy_up_tree(&self, path: &[u8]) -> Result<()> {
        self.copy_up(path)?;
        let (file, upper) = (self.file.lock(), tree_at(&self.upper)?);
        if self.is_hidden(path) {
            return Ok(());
        }
        let visible =
            tree_at(&self.workspace)?.walk(path, |path, _| !is_ours(path) && !self.is_hidden(path))?;
        for path in visible.keys() {
            // A file in the upper tree may stand where the workspace has a folder.
            if upper.stat(split(path).0)?.is_some_and(|stat| is_folder(&stat)) {
                self.copy_one(&file, &upper, path)?;
            }
        }
        Ok(())
    }

    fn copy_one(&self, file: &OwnedFd, upper: &Tree, path: &[u8]) -> Result<()> {
        if upper.stat(path)?.is_some() {
            return Ok(());
        }
        let original = if self.is_hidden(path) { Err(Errno::NOENT) } else { find(&self.workspace, path) };
        let original = original.step(HOLD, path)?;
        let meta = Meta::read(&original, &fs::fstat(&original).step(HOLD, path)?);
        self.record(file, vec![ReviewRecord::Seen { path: path.to_vec(), look: meta.look() }], path)?;
        let (parent, name) = split(path);
        let copy = || {
            let parent = upper.writable(parent)?;
            let before = Meta::of(&fs::fstat(&parent)?);
            if meta.kind == NodeKind::Folder {
                places::make_folder(&parent, name)?;
                meta.apply(tree::descend(&parent, name)?)?;
            } else {
                node::copy(&original, &self.folder, STAGED)?;
                meta.apply(node::hold(&self.folder, STAGED)?)?;
                node::rename_new(&self.folder, STAGED, &parent, name)?;
            }
            // To the session, nothing has happened in the folder.
            before.apply_times(parent)
        };
        places::staging(&self.folder, STAGED, copy).step(HOLD, path)
    }

    /// Hides the workspace's own entry and all beneath it, if it has one.
    pub fn hide(&self, path: &[u8]) -> Result<()> {
        let file = self.file.lock();
        if self.is_hidden(path) {
            return Ok(());
        }
        let stat =
            if path.is_empty() { Err(Errno::BUSY) } else { find(&self.workspace, path).and_then(fs::fstat) };
        let Some(stat) = optional(stat).step("hide", path)? else { return Ok(()) };
        let mut found = vec![(path.to_vec(), stat)];
        if is_folder(&stat) {
            found.extend(
                tree_at(&self.workspace)?.walk(path, |path, _| !is_ours(path) && !self.is_hidden(path))?,
            );
        }
        let seen =
            found.into_iter().map(|(path, stat)| ReviewRecord::Seen { path, look: Snapshot::of(&stat) });
        self.record(&file, seen.chain([ReviewRecord::Hidden(path.to_vec())]).collect(), path)
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        if self.changes() == 0
            && let Ok(all) = tree::descend(&self.folder, b"..")
        {
            let _ = fs::unlinkat(&self.folder, LOG, AtFlags::empty());
            let _ = Tree::new(all).erase(self.id.as_bytes());
        }
    }
}
