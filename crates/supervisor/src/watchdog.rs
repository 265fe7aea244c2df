//! The clock of a back end's watchdog thread, which ticks while there is work and sleeps otherwise.

use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::Thread;
use std::time::Duration;

pub const TICK: Duration = Duration::from_millis(4);

#[derive(Default)]
pub struct Watchdog {
    pub thread: OnceLock<Thread>,
    is_asleep: AtomicBool,
}

impl Watchdog {
    pub fn wake(&self) {
        if self.is_asleep.load(SeqCst) && self.is_asleep.swap(false, SeqCst) {
            self.thread.get().into_iter().for_each(Thread::unpark);
        }
    }

    /// Runs `look`, then waits for one tick if that found work, and otherwise until the next [`Self::wake`].
    pub fn round(&self, look: impl FnOnce() -> bool) {
        // Set before looking, so that whatever happens afterwards is sure to clear it.
        self.is_asleep.store(true, SeqCst);
        if look() {
            self.is_asleep.store(false, SeqCst);
            std::thread::park_timeout(TICK);
        } else {
            std::thread::park();
        }
    }
}
