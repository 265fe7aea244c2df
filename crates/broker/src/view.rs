//! A session's own mount namespace.

use std::os::fd::OwnedFd;

use agentsh_base::path::within;

/// A session has one for the overlay, for fanotify, or to show its workspace at a second path.
pub struct View {
    pub root: OwnedFd,
    pub names: ViewPaths,
}

/// Where the workspace is.
#[derive(Clone)]
pub struct ViewPaths {
    pub path: Vec<u8>,
    /// Where it is too.
    pub alias: Option<Vec<u8>>,
}

impl ViewPaths {
    /// The name by which rules know `path`.
    pub fn unalias(&self, path: Vec<u8>) -> Vec<u8> {
        match self.alias.as_ref().and_then(|alias| within(&path, alias)) {
            Some(rest) => [&self.path, rest].concat(),
            None => path,
        }
    }
}
