//! How much one command may print.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use tokio::sync::Notify;

/// Shared by the command's streams.
pub struct Allowance {
    left: AtomicU64,
    is_exceeded: AtomicBool,
    exceeded: Notify,
}

impl Allowance {
    pub fn new(megabytes: Option<u64>) -> Self {
        let left = megabytes.map_or(u64::MAX, |megabytes| megabytes.saturating_mul(1 << 20));
        Self { left: left.into(), is_exceeded: false.into(), exceeded: Notify::new() }
    }

    /// Cuts `bytes` to what may still be printed.
    pub fn spend(&self, bytes: &mut Vec<u8>) {
        let wanted = bytes.len() as u64;
        let had = self.left.update(Ordering::Relaxed, Ordering::Relaxed, |left| left.saturating_sub(wanted));
        if had < wanted {
            bytes.truncate(had as usize);
            self.is_exceeded.store(true, Ordering::Relaxed);
            self.exceeded.notify_one();
        }
    }

    pub fn is_exceeded(&self) -> bool {
        self.is_exceeded.load(Ordering::Relaxed)
    }

    /// Resolves when output has been cut. Cancel-safe.
    pub async fn exceeded(&self) {
        self.exceeded.notified().await;
    }
}
