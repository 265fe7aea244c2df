//! A difference between two states of a workspace.

use std::fs::File;
use std::io::Read;
use std::os::fd::AsFd;

use rustix::fs::OFlags;

use crate::error::errno;
use crate::node::{self, NodeKind, Snapshot};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Change {
    /// Relative to the workspace.
    pub path: Vec<u8>,
    pub before: Option<Side>,
    pub after: Option<Side>,
    /// The workspace has changed here too, since the session first touched the path.
    pub conflicts: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Side {
    pub kind: NodeKind,
    pub mode: u32,
    pub size: u64,
}

impl From<Snapshot> for Side {
    fn from(Snapshot { kind, mode, size, .. }: Snapshot) -> Self {
        Self { kind, mode, size }
    }
}

/// A file's bytes or a symlink's target. Other kinds have none.
pub(crate) fn content(node: impl AsFd) -> rustix::io::Result<Vec<u8>> {
    match NodeKind::of(&rustix::fs::fstat(&node)?) {
        NodeKind::File => read_all(node::reopen(node, OFlags::RDONLY)?),
        NodeKind::Symlink => node::link_target(node),
        _ => Ok(Vec::new()),
    }
}

pub(crate) fn read_all(mut file: File) -> rustix::io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    file.read_to_end(&mut bytes).map_err(errno)?;
    Ok(bytes)
}
