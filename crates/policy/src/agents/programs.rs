//! Which files are an agent's program.

use agentsh_base::path::basename;

use crate::ValueError;
use crate::paths::{self};
use crate::tree::PathTree;

#[derive(Debug, Default)]
pub struct Programs {
    names: Vec<Vec<u8>>,
    files: PathTree<()>,
}

impl Programs {
    /// An entry is a file's name, or a pattern for its whole path if it has a slash.
    pub fn compile<'a>(entries: impl IntoIterator<Item = &'a String>) -> Result<Self, ValueError> {
        let mut programs = Self::default();
        for entry in entries {
            if !entry.contains('/') {
                programs.names.push(entry.clone().into_bytes());
                continue;
            }
            let patterns = paths::parse(entry.as_bytes()).map_err(ValueError::within("path", entry))?;
            patterns.iter().for_each(|pattern| programs.files.insert(&pattern.0, ()));
        }
        Ok(programs)
    }

    pub fn contains(&self, path: &[u8]) -> bool {
        self.names.iter().any(|name| name == basename(path)) || self.files.contains(path)
    }
}
