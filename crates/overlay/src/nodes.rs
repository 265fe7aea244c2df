//! The inodes that the kernel knows, and the names by which it came to know them.
//!
//! A node holds no descriptor, so a tree of any size costs none. Its id is what `stat` shows as
//! the inode number, and is the real file's wherever that is free.

use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use rustix::fs::{FileType, Stat};
use rustix::io::{Errno, Result};
use smallvec::SmallVec;

use crate::freshness::{SLACK, TTL};
use crate::tree::file_type;

pub const ROOT: u64 = 1;
/// Ids from here up stand in for inode numbers that are taken, or are another file system's.
const FIRST_SPARE: u64 = 1 << 62;
/// Moves made outside the mount can leave two folders each recorded inside the other.
const MAX_DEPTH: usize = 1 << 15;
const MAX_NAMES: usize = 8;

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Name {
    pub parent: u64,
    pub name: Arc<[u8]>,
}

impl Name {
    pub fn new(parent: u64, name: &[u8]) -> Self {
        Self { parent, name: name.into() }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
enum NodeKey {
    Inode(u64, u64),
    /// While changes are held, a file's inode is swapped for a copy at its first change.
    Name(Name),
    Gone,
}

/// What a real file must be to pass for a node.
#[derive(Clone, Copy)]
pub struct FileIdentity {
    inode: Option<(u64, u64)>,
    file_type: FileType,
}

impl FileIdentity {
    /// A folder that was replaced outside lives on as whatever has its name, since a process may
    /// have it as its working folder.
    pub fn admits(self, stat: &Stat) -> bool {
        file_type(stat) == self.file_type
            && (self.file_type == FileType::Directory
                || self.inode.is_none_or(|inode| inode == (stat.st_dev, stat.st_ino)))
    }
}

struct FuseNode {
    key: NodeKey,
    file_type: FileType,
    /// Latest first. Only a file with hard links has several.
    names: SmallVec<[Name; 1]>,
    lookups: u64,
    /// Tells the kernel that this is not the deleted file that had the same number.
    generation: u64,
    open: u32,
    watched: bool,
    cached_until: Option<Instant>,
    /// What it was like when it lost its last name.
    remains: Option<Box<Stat>>,
}

impl FuseNode {
    fn new(key: NodeKey, stat: &Stat, generation: u64) -> Self {
        Self {
            key,
            file_type: file_type(stat),
            names: SmallVec::new(),
            lookups: 0,
            generation,
            open: 0,
            watched: false,
            cached_until: None,
            remains: None,
        }
    }
}

/// A node, as the kernel is told of it.
pub struct Known {
    pub id: u64,
    pub generation: u64,
    pub stat: Stat,
    pub ttl: Duration,
}

pub struct Nodes {
    by_id: FxHashMap<u64, FuseNode>,
    by_key: FxHashMap<NodeKey, u64>,
    device: u64,
    by_name: bool,
    counter: u64,
}

impl Nodes {
    pub fn new(root: &Stat, by_name: bool) -> Self {
        let by_id =
            FxHashMap::from_iter([(ROOT, FuseNode { lookups: 1, ..FuseNode::new(NodeKey::Gone, root, 0) })]);
        Self { by_id, by_key: FxHashMap::default(), device: root.st_dev, by_name, counter: 0 }
    }

    fn key(&self, name: Option<&Name>, stat: &Stat) -> NodeKey {
        match name {
            Some(name) if self.by_name => NodeKey::Name(name.clone()),
            _ => NodeKey::Inode(stat.st_dev, stat.st_ino),
        }
    }

    /// Counts one more look-up of the file `stat`. Without `cache`, the kernel is to ask again at once.
    pub fn attach(&mut self, name: Option<Name>, stat: Stat, cache: bool) -> Known {
        let key = self.key(name.as_ref(), &stat);
        self.counter += 1;
        let is_free = stat.st_dev == self.device
            && (ROOT + 1..FIRST_SPARE).contains(&stat.st_ino)
            && !self.by_id.contains_key(&stat.st_ino);
        let fresh = if is_free { stat.st_ino } else { FIRST_SPARE + self.counter };
        let id = *self.by_key.entry(key.clone()).or_insert(fresh);
        let node = self.by_id.entry(id).or_insert_with(|| FuseNode::new(key, &stat, self.counter));
        if node.open == 0 && (node.remains.is_some() || node.file_type != file_type(&stat)) {
            *node =
                FuseNode { lookups: node.lookups, ..FuseNode::new(node.key.clone(), &stat, self.counter) };
        }
        node.lookups += 1;
        let generation = node.generation;
        name.into_iter().for_each(|name| self.name(id, name, &stat));
        let ttl = if cache { self.lease(id) } else { Duration::ZERO };
        Known { id, generation, stat, ttl }
    }

    /// Records that the node is now found under `name`.
    pub fn name(&mut self, id: u64, name: Name, stat: &Stat) {
        let Some(node) = self.by_id.get_mut(&id) else { return };
        let has_others = stat.st_nlink > 1 && node.file_type != FileType::Directory;
        node.names.retain(|known| has_others && *known != name);
        node.names.truncate(MAX_NAMES - 1);
        node.names.insert(0, name.clone());
        node.remains = None;
        if self.by_name && node.key == NodeKey::Gone {
            node.key = NodeKey::Name(name);
            self.by_key.insert(node.key.clone(), id);
        }
    }

    /// Records that `name` no longer leads to the file `stat`, and returns its node if it has one.
    pub fn unname(&mut self, name: &Name, stat: &Stat) -> Option<u64> {
        let key = self.key(Some(name), stat);
        let id = if self.by_name { self.by_key.remove(&key)? } else { *self.by_key.get(&key)? };
        let node = self.by_id.get_mut(&id)?;
        node.names.retain(|known| known != name);
        if self.by_name {
            node.key = NodeKey::Gone;
        }
        if node.names.is_empty() && (stat.st_nlink <= 1 || node.file_type == FileType::Directory) {
            let mut remains = *stat;
            remains.st_nlink = 0;
            node.remains = Some(Box::new(remains));
        }
        Some(id)
    }

    pub fn forget(&mut self, id: u64, lookups: u64) {
        let Entry::Occupied(mut node) = self.by_id.entry(id) else { return };
        node.get_mut().lookups = node.get().lookups.saturating_sub(lookups);
        if node.get().lookups == 0 && id != ROOT {
            self.by_key.remove(&node.remove().key);
        }
    }

    fn spell(&self, name: &Name) -> Option<Vec<u8>> {
        let mut names: SmallVec<[&[u8]; 16]> = SmallVec::new();
        let mut next = name;
        while names.len() < MAX_DEPTH {
            names.push(&next.name);
            if next.parent == ROOT {
                names.reverse();
                return Some(names.join(&b'/'));
            }
            next = self.by_id.get(&next.parent)?.names.first()?;
        }
        None
    }

    pub fn path(&self, id: u64) -> Result<Vec<u8>> {
        self.whereabouts(id)?.0.into_iter().next().ok_or(Errno::NOENT)
    }

    pub fn whereabouts(&self, id: u64) -> Result<(SmallVec<[Vec<u8>; 1]>, FileIdentity)> {
        let node = self.by_id.get(&id).ok_or(Errno::STALE)?;
        let paths = node.names.iter().filter_map(|name| self.spell(name));
        let inode = if let NodeKey::Inode(device, inode) = node.key { Some((device, inode)) } else { None };
        Ok((
            paths.chain((id == ROOT).then(Vec::new)).collect(),
            FileIdentity { inode, file_type: node.file_type },
        ))
    }

    pub fn parent(&self, id: u64) -> u64 {
        self.by_id.get(&id).and_then(|node| node.names.first()).map_or(ROOT, |name| name.parent)
    }

    pub fn remains(&self, id: u64) -> Option<Stat> {
        self.by_id.get(&id)?.remains.as_deref().copied()
    }

    pub fn set_open(&mut self, id: u64, is_opened: bool) {
        if let Some(node) = self.by_id.get_mut(&id) {
            node.open = if is_opened { node.open + 1 } else { node.open.saturating_sub(1) };
        }
    }

    pub fn watch(&mut self, id: u64) {
        self.by_id.entry(id).and_modify(|node| node.watched = true);
    }

    pub fn is_watched(&self, id: u64) -> bool {
        self.by_id.get(&id).is_some_and(|node| node.watched)
    }

    /// How long the kernel may keep what it is about to be told of this node.
    pub fn lease(&mut self, id: u64) -> Duration {
        if self.is_watched(id) || self.is_watched(self.parent(id)) {
            return Duration::ZERO;
        }
        self.by_id.entry(id).and_modify(|node| node.cached_until = Some(Instant::now() + TTL + SLACK));
        TTL
    }

    pub fn may_be_cached(&self, id: u64) -> bool {
        self.by_id.get(&id).and_then(|node| node.cached_until).is_some_and(|until| Instant::now() < until)
    }
}
