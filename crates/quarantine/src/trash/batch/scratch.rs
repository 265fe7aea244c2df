//! What a command has only just made, and so loses nothing by deleting.
//!
//! It is known by inode, which follows it through renames. Whatever is forgotten here gets kept.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::time::{Duration, Instant};

use rustix::fs::Stat;

use crate::node::{Inode, Time, inode, is_folder};

pub(super) const LIFETIME: Duration = Duration::from_mins(1);
const CAPACITY: usize = 200_000;

/// With the hash of a path, it stands for one name of a file that has others.
type LinkKey = (Inode, Option<u64>);

#[derive(Default)]
pub(super) struct Scratch {
    /// When it was made, by our clock and by the filesystem's.
    made: HashMap<LinkKey, (Instant, Time)>,
    pruned: Option<Instant>,
    hasher: RandomState,
}

fn has_other_names(stat: &Stat) -> bool {
    stat.st_nlink > 1 && !is_folder(stat)
}

impl Scratch {
    pub fn add(&mut self, path: &[u8], stat: &Stat, now: Instant) {
        let wait = if self.made.len() < CAPACITY { LIFETIME } else { LIFETIME / 60 };
        if now - *self.pruned.get_or_insert(now) >= wait {
            self.made.retain(|_, (at, _)| now - *at < LIFETIME);
            self.pruned = Some(now);
        }
        if self.made.len() < CAPACITY {
            // A new link to an old file does not make the old file scratch.
            let name = has_other_names(stat).then(|| self.hasher.hash_one(path));
            self.made.insert((inode(stat), name), (now, Time::changed(stat)));
        }
    }

    /// If it is scratch, the latest time at which its inode can have been born.
    pub fn find(&self, path: &[u8], stat: &Stat, now: Instant) -> Option<Time> {
        let by_name = || self.made.get(&(inode(stat), Some(self.hasher.hash_one(path))));
        let (at, born) = self.made.get(&(inode(stat), None)).or_else(by_name)?;
        (now - *at < LIFETIME).then_some(*born)
    }

    /// Like `find`, but a new name for an old file does not count.
    pub fn find_inode(&self, stat: &Stat, now: Instant) -> Option<Time> {
        self.made.get(&(inode(stat), None)).filter(|(at, _)| now - *at < LIFETIME).map(|&(_, born)| born)
    }

    pub fn remove(&mut self, path: &[u8], stat: &Stat) {
        self.made.remove(&(inode(stat), Some(self.hasher.hash_one(path))));
        if !has_other_names(stat) {
            self.made.remove(&(inode(stat), None));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_is_scratch_for_a_minute() {
        let (mut scratch, now, stat) = (Scratch::default(), Instant::now(), rustix::fs::stat("/").unwrap());
        scratch.add(b"/a", &stat, now);
        assert!(scratch.find(b"/renamed", &stat, now + Duration::from_secs(59)).is_some());
        assert!(scratch.find(b"/a", &stat, now + Duration::from_secs(61)).is_none());
    }

    #[test]
    fn memory_is_bounded_and_comes_back() {
        let (mut scratch, now, mut stat) =
            (Scratch::default(), Instant::now(), rustix::fs::stat("/").unwrap());
        for number in 0..CAPACITY as u64 + 10 {
            stat.st_ino = number;
            scratch.add(b"/a", &stat, now);
        }
        assert_eq!(scratch.made.len(), CAPACITY);
        scratch.add(b"/a", &stat, now + LIFETIME);
        assert_eq!(scratch.made.len(), 1);
    }
}
