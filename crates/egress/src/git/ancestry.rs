//! Which commits of a push descend from which.

use std::collections::{HashMap, HashSet};

use super::commands::{ObjectId, object_id};

/// For all the searches of one push. Past it, nothing more is shown to be a fast-forward.
const MAX_STEPS: usize = 4_000_000;

pub struct CommitGraph<'a> {
    parents: HashMap<ObjectId, Vec<ObjectId>>,
    /// A server may store these without their parents.
    shallow: HashSet<&'a ObjectId>,
    steps_left: usize,
    /// How many commits there were at the last search.
    pub searched: usize,
}

impl<'a> CommitGraph<'a> {
    pub fn new(shallow: &'a [ObjectId]) -> Self {
        Self {
            parents: HashMap::new(),
            shallow: shallow.iter().collect(),
            steps_left: MAX_STEPS,
            searched: 0,
        }
    }

    pub fn len(&self) -> usize {
        self.parents.len()
    }

    /// As for git, only the lines that come straight after `tree` name parents.
    pub fn add(&mut self, id: ObjectId, content: &[u8]) {
        let field = |line: &[u8], name: &[u8]| {
            object_id(line.strip_prefix(name)?.strip_suffix(b"\n")?).filter(|it| it.len() == id.len())
        };
        let mut lines = content.split_inclusive(|&byte| byte == b'\n');
        if lines.next().and_then(|line| field(line, b"tree ")).is_some() && !self.shallow.contains(&id) {
            let parents = lines.map_while(|line| field(line, b"parent ")).collect();
            self.parents.insert(id, parents);
        }
    }

    /// Whether the commits so far lead from `new` back to `old`.
    pub fn leads(&mut self, new: &ObjectId, old: &ObjectId) -> bool {
        let (mut pending, mut seen) = (vec![new], HashSet::new());
        while let Some(id) = pending.pop().filter(|_| self.steps_left > 0) {
            if id == old {
                return true;
            }
            if let Some(parents) = self.parents.get(id).filter(|_| seen.insert(id)) {
                self.steps_left = self.steps_left.saturating_sub(parents.len());
                pending.extend(parents);
            }
        }
        false
    }
}
