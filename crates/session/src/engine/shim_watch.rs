//! Notices when something has put another program in the shim's place.

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use agentsh_audit::{Event, EventKind};
use parking_lot::Mutex;

use super::Engine;

const INTERVAL: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(super) struct ShimWatch {
    find_lost: OnceLock<fn() -> Vec<PathBuf>>,
    /// Those that the log knows of.
    lost: Mutex<Vec<PathBuf>>,
}

impl Engine {
    /// `find_lost` lists the shells that were the shim and no longer are. It needs a runtime.
    pub fn watch_shim(self: &Arc<Self>, find_lost: fn() -> Vec<PathBuf>) {
        self.shared.shim.find_lost.get_or_init(|| find_lost);
        let engine = Arc::clone(self);
        tokio::spawn(async move {
            loop {
                engine.lost_shims();
                tokio::time::sleep(INTERVAL).await;
            }
        });
    }

    /// Looks now, and logs what has changed.
    pub fn lost_shims(&self) -> Vec<PathBuf> {
        let now = self.shared.shim.find_lost.get().map(|find| find()).unwrap_or_default();
        let before = std::mem::replace(&mut *self.shared.shim.lost.lock(), now.clone());
        for (kind, these, others) in
            [(EventKind::ShimLost, &now, &before), (EventKind::ShimMended, &before, &now)]
        {
            for shell in these.iter().filter(|shell| !others.contains(shell)) {
                let event =
                    Event { path: shell.to_string_lossy().into_owned(), ..Event::new(kind.clone(), "") };
                self.log.record(rustix::process::geteuid().as_raw(), event);
            }
        }
        now
    }
}
