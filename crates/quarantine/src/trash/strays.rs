//! What a session remembers, from one command to the next, of files outside its workspace.

use std::collections::{BTreeMap, HashMap};

use agentsh_base::path::{beneath, join, way_to};
use parking_lot::{Mutex, RwLock};
use rustix::fs::Stat;

use crate::node::{Inode, Time, inode};

const CAPACITY: usize = 100_000;

#[derive(Default)]
pub(crate) struct Strays {
    /// What it made in a temporary folder, each with the latest time at which it can have been born.
    made: Mutex<HashMap<Inode, Time>>,
    /// Where it has moved files that the policy kept, and from where.
    followed: RwLock<BTreeMap<Vec<u8>, Vec<u8>>>,
}

impl Strays {
    /// What is forgotten here passes for the user's.
    pub fn add(&self, stat: &Stat) {
        let mut made = self.made.lock();
        if made.len() >= CAPACITY {
            made.clear();
        }
        made.insert(inode(stat), Time::changed(stat));
    }

    pub fn forget(&self, stat: &Stat) {
        if stat.st_nlink == 1 {
            self.made.lock().remove(&inode(stat));
        }
    }

    /// A temporary file that has since been in the workspace is one no longer.
    pub fn made_by(&self, path: &[u8], stat: &Stat) -> Option<Time> {
        let born_by = self.made.lock().get(&inode(stat)).copied();
        born_by.filter(|_| self.source(path).is_none())
    }

    pub fn follow(&self, path: &[u8], source: Vec<u8>) {
        let mut followed = self.followed.write();
        if followed.len() < CAPACITY {
            followed.insert(path.to_vec(), source);
        }
    }

    pub fn source(&self, path: &[u8]) -> Option<Vec<u8>> {
        let followed = self.followed.read();
        if followed.is_empty() {
            return None;
        }
        way_to(path).rev().find_map(|top| Some(join(followed.get(top)?, beneath(path, top)?)))
    }
}
