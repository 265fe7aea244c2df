//! What a command of `agentsh run` has left running, and is about to lose with its session.

use std::collections::BTreeSet;
use std::fs;
use std::time::Duration;

use super::journal::printable;
use super::reader::{MAX_ANCESTORS, parent, status};
use crate::engine::Engine;

/// A keeper and the launcher stand between a command's process and the warden.
const HELPERS_ABOVE: usize = 2;

impl Engine {
    /// Waits up to `patience` for the processes of all commands to end, and names those that have not.
    pub async fn still_running(&self, patience: Duration) -> BTreeSet<String> {
        let mut names = BTreeSet::new();
        for session in self.sessions(|_| true) {
            if tokio::time::timeout(patience, session.until_idle()).await.is_ok() {
                continue;
            }
            let warden = session.sandbox.warden().cast_unsigned();
            let is_member = |&pid: &u32| {
                let ancestors = std::iter::successors(parent(pid), |&pid| parent(pid));
                ancestors.take(MAX_ANCESTORS).skip(HELPERS_ABOVE).any(|ancestor| ancestor == warden)
                    && status(pid).is_some_and(|(state, _)| state != 'Z')
            };
            let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
            let members =
                entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).filter(is_member);
            let comms = members.filter_map(|pid| fs::read(format!("/proc/{pid}/comm")).ok());
            names.extend(comms.map(|name| printable(String::from_utf8_lossy(&name).trim_end())));
        }
        names
    }
}
