//! The state of one mount, and the way from a node to its real file.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use agentsh_base::files::thread_pin_path;
use agentsh_policy::Policy;
use agentsh_quarantine::{Batches, Held, Summary, Trash};
use parking_lot::{Mutex, RwLock};
use rustc_hash::FxHashSet;
use rustix::fs::{self, OFlags, Stat};
use rustix::io::{Errno, Result};

use crate::affinity::SharedAffinity;
use crate::files::OpenFiles;
use crate::folders::OpenFolders;
use crate::freshness::Freshness;
use crate::locks::Locks;
use crate::nodes::Nodes;
use crate::tree::{self, MergedTree};
use crate::{Requesters, Spec};

/// What the daemon's other threads see too. It owns no descriptor.
pub struct FuseShared {
    pub nodes: Mutex<Nodes>,
    /// Held for reading while a node's path is in use, and for writing by a rename.
    pub layout: RwLock<()>,
    pub freshness: Freshness,
    pub affinity: SharedAffinity,
    /// Those that have a share of the trash.
    pub commands: Mutex<FxHashSet<String>>,
    /// Where the new and changed files are, if changes are held.
    pub held_folder: Option<Vec<u8>>,
}

pub struct Workspace {
    pub shared: Arc<FuseShared>,
    pub tree: MergedTree,
    /// The real folder's path, as rules see it.
    pub folder: Vec<u8>,
    /// That folder, as it was at the start.
    pub root: Stat,
    pub policy: Arc<Policy>,
    pub requesters: Arc<dyn Requesters>,
    pub batches: Batches,
    pub files: OpenFiles,
    pub folders: OpenFolders,
    pub locks: Locks,
    pub kernel_checks_access: bool,
    pub passthrough: AtomicBool,
}

/// A node's real file.
pub struct Reached {
    pub file: OwnedFd,
    /// Within the workspace. `None` for an open file that has lost its name.
    pub path: Option<Vec<u8>>,
    pub stat: Stat,
}

impl FuseShared {
    /// Opens the first of a node's names that still leads to it. `ESTALE` has the kernel look the
    /// name up afresh.
    pub fn reach(&self, id: u64, open: impl Fn(&[u8]) -> Result<OwnedFd>) -> Result<Reached> {
        let (paths, identity) = self.nodes.lock().whereabouts(id)?;
        let mut failure = Errno::STALE;
        for path in paths {
            match open(&path) {
                Ok(file) => {
                    let stat = fs::fstat(&file)?;
                    if identity.admits(&stat) {
                        return Ok(Reached { file, path: Some(path), stat });
                    }
                }
                Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP | Errno::ISDIR) => {}
                Err(errno) => failure = errno,
            }
        }
        Err(failure)
    }
}

impl Workspace {
    pub fn new(spec: Spec) -> std::io::Result<Self> {
        let held = spec.review.map(|review| Held::open(&review.state, &spec.folder, &review.session));
        let held = held.transpose().map_err(std::io::Error::other)?;
        let held_folder = held.as_ref().map(|held| fs::readlink(thread_pin_path(&held.upper()), Vec::new()));
        let held_folder = held_folder.transpose()?.map(Vec::from);
        let tree = MergedTree::new(&spec.folder, held)?;
        let root = fs::fstat(tree.open(b"", OFlags::PATH)?)?;
        let shared = FuseShared {
            nodes: Mutex::new(Nodes::new(&root, tree.holds_changes())),
            layout: RwLock::default(),
            freshness: Freshness::default(),
            affinity: SharedAffinity::default(),
            commands: Mutex::default(),
            held_folder,
        };
        Ok(Self {
            shared: Arc::new(shared),
            tree,
            folder: spec.folder.into_os_string().into_encoded_bytes(),
            root,
            policy: spec.policy,
            requesters: spec.requesters,
            batches: Batches::new(Trash::new(spec.trash)),
            files: OpenFiles::default(),
            folders: OpenFolders::default(),
            locks: Locks::default(),
            kernel_checks_access: spec.kernel_checks_access,
            passthrough: AtomicBool::new(false),
        })
    }

    /// The path of `name` in the folder `parent`, within the workspace.
    pub fn path_in(&self, parent: u64, name: &[u8]) -> Result<Vec<u8>> {
        Ok(agentsh_base::path::join(&self.shared.nodes.lock().path(parent)?, name))
    }

    /// Opens a node by its name or, if it has none left, through a file that is open on it.
    pub fn reach(&self, id: u64, flags: OFlags) -> Result<Reached> {
        match self.shared.reach(id, |path| self.tree.open(path, flags)) {
            Err(Errno::STALE) => {
                let handle = self.files.any_on(id).ok_or(Errno::STALE)?;
                // What is held aside must not be written to the real file.
                if handle.is_original() && flags.intersects(OFlags::ACCMODE) {
                    return Err(Errno::ROFS);
                }
                let file = tree::reopen(&*handle.file(), flags)?;
                Ok(Reached { stat: fs::fstat(&file)?, file, path: None })
            }
            reached => reached,
        }
    }

    /// As [`Self::reach`], for a file that is about to be changed.
    pub fn reach_to_change(&self, id: u64, flags: OFlags) -> Result<Reached> {
        if self.tree.holds_changes() {
            let path = self.shared.nodes.lock().path(id);
            match path {
                Ok(path) => {
                    self.tree.prepare(&path)?;
                    self.files.move_to_copy(id, || self.tree.open(&path, OFlags::RDONLY))?;
                }
                Err(_) if self.files.any_on(id).is_some_and(|open| open.is_original()) => {
                    return Err(Errno::ROFS);
                }
                Err(_) => {}
            }
        }
        self.reach(id, flags)
    }

    pub fn finish(&self, command: &str, for_good: bool) -> Summary {
        if for_good {
            self.shared.commands.lock().remove(command);
        }
        self.batches.finish(command, for_good)
    }
}
