//! The files that one command changed, gathered in memory and logged as one event when it ends.

use std::collections::{BTreeMap, HashMap};

use serde::{Deserialize, Serialize};

/// At this many paths, those of crowded folders are folded together.
const MAX_HELD: usize = 20_000;
/// How many entries an event lists.
const MAX_LISTED: usize = 200;
/// A folder with fewer entries is never folded.
const CROWD: usize = 16;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ChangeKind {
    Created,
    Modified,
    /// Something was renamed to it. Whether it was there before is not known.
    Written,
    Deleted,
    /// This many changes were made in a folder.
    Beneath(u64),
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Changed {
    pub path: String,
    pub change: ChangeKind,
}

#[derive(Debug, Default)]
pub struct ChangeLog {
    by_path: BTreeMap<Vec<u8>, ChangeKind>,
}

impl ChangeLog {
    /// What is made and removed again leaves no entry.
    pub fn note(&mut self, path: &[u8], change: ChangeKind) {
        let Some(known) = self.by_path.get_mut(path) else {
            if self.by_path.len() >= MAX_HELD {
                self.fold(MAX_HELD / 2);
            }
            self.by_path.insert(path.to_vec(), change);
            return;
        };
        match (*known, change) {
            (ChangeKind::Created, ChangeKind::Deleted) => drop(self.by_path.remove(path)),
            (ChangeKind::Created, _) => {}
            (ChangeKind::Beneath(count), _) => *known = ChangeKind::Beneath(count + 1),
            (_, ChangeKind::Deleted) => *known = ChangeKind::Deleted,
            _ => *known = ChangeKind::Modified,
        }
    }

    /// What is known of a folder's content moves along with it.
    pub fn moved(&mut self, from: &[u8], to: &[u8]) {
        let inside: Vec<_> =
            self.by_path.extract_if(agentsh_base::path::subtree(from), |_, _| true).collect();
        self.by_path
            .extend(inside.into_iter().map(|(path, change)| ([to, &path[from.len()..]].concat(), change)));
        self.note(from, ChangeKind::Deleted);
        self.note(to, ChangeKind::Written);
    }

    /// In order of path.
    pub fn take(&mut self) -> Vec<Changed> {
        self.fold(MAX_LISTED);
        let describe =
            |(path, change): (Vec<u8>, _)| Changed { path: agentsh_base::text::lossy(&path), change };
        std::mem::take(&mut self.by_path).into_iter().map(describe).collect()
    }

    /// Replaces the entries of the deepest and fullest folders by a count, until `limit` are left.
    fn fold(&mut self, limit: usize) {
        let mut folders: HashMap<&[u8], usize> = HashMap::new();
        if self.by_path.len() <= limit {
            return;
        }
        for folder in self.by_path.keys().flat_map(|path| above(path)) {
            *folders.entry(folder).or_default() += 1;
        }
        let mut crowded: Vec<_> = folders.iter().filter(|&(_, &count)| count >= CROWD).collect();
        crowded.sort_unstable_by_key(|&(folder, &count)| {
            (std::cmp::Reverse((above(folder).count(), count)), *folder)
        });
        let crowded: Vec<&[u8]> = crowded.into_iter().map(|(folder, _)| *folder).collect();

        let (mut left, mut folded) = (self.by_path.len(), HashMap::<Vec<u8>, u64>::new());
        for folder in crowded {
            let saved = folders[folder].saturating_sub(1);
            if left <= limit || (saved < CROWD - 1 && !folder.is_empty()) {
                continue;
            }
            above(folder).for_each(|outer| _ = folders.entry(outer).and_modify(|count| *count -= saved));
            left -= saved;
            folded.insert(folder.to_vec(), 0);
        }
        self.by_path.retain(|path, change| {
            let outermost = above(path).chain([path.as_slice()]).find(|folder| folded.contains_key(*folder));
            let Some(count) = outermost.and_then(|folder| folded.get_mut(folder)) else { return true };
            *count += if let ChangeKind::Beneath(inside) = *change { inside } else { 1 };
            false
        });
        let folded = folded.into_iter().filter(|&(_, count)| count > 0);
        self.by_path.extend(folded.map(|(folder, count)| (folder, ChangeKind::Beneath(count))));
    }
}

/// The folders that hold `path`, outermost first. The root is the empty path.
fn above(path: &[u8]) -> impl Iterator<Item = &[u8]> {
    path.iter().enumerate().filter(|&(_, &byte)| byte == b'/').map(|(at, _)| &path[..at])
}
