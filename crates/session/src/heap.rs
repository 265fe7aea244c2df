//! The C library keeps what a burst of commands has used, unless it is told to give it back.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

const DELAY: Duration = Duration::from_secs(5);

static IS_DUE: AtomicBool = AtomicBool::new(false);

pub fn trim_soon() {
    if !IS_DUE.swap(true, Relaxed) {
        tokio::spawn(async {
            tokio::time::sleep(DELAY).await;
            IS_DUE.store(false, Relaxed);
            tokio::task::spawn_blocking(agentsh_sys::memory::trim_heap);
        });
    }
}
