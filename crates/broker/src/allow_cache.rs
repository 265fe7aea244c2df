//! The allows that the kernel keeps, as marks on inodes.
//!
//! A write takes a file's mark off, but a rename does not. So all marks go when the session moves
//! something where it may not be read, when a command starts, and a second after the first was placed.

use std::time::{Duration, Instant};

use agentsh_sys::fanotify::Group;
use parking_lot::Mutex;
use rustix::io::Result;

/// The helper process that keeps the fanotify group open.
pub const HOLDER_NAME: &std::ffi::CStr = c"fanotify-holder";
const LIFETIME: Duration = Duration::from_secs(1);
/// A mark takes about 110 bytes of the kernel's memory.
pub const MAX_MARKS: usize = 100_000;

/// How many marks there are, and when they are to go.
#[derive(Default)]
pub struct Marks(Mutex<Option<(usize, Instant)>>);

pub struct Kept {
    pub group: Group,
    pub marks: std::sync::Arc<Marks>,
}

impl Kept {
    pub fn new(group: Group) -> Self {
        Self { group, marks: std::sync::Arc::default() }
    }

    pub fn forget(&self) -> Result<()> {
        self.marks.clear(&self.group)
    }
}

impl Marks {
    /// Runs `place`, which adds one. If that fails, the kernel only asks again.
    pub fn add(&self, group: &Group, place: impl FnOnce() -> Result<()>) {
        let mut marks = self.0.lock();
        if marks.is_some_and(|(count, _)| count >= MAX_MARKS) && group.pass_nothing().is_ok() {
            *marks = None;
        }
        if place().is_ok() {
            marks.get_or_insert_with(|| (0, Instant::now() + LIFETIME)).0 += 1;
        }
    }

    pub fn clear(&self, group: &Group) -> Result<()> {
        let mut marks = self.0.lock();
        marks.map(|_| group.pass_nothing()).transpose()?;
        *marks = None;
        Ok(())
    }

    /// `None` while there are none.
    pub fn time_left(&self) -> Option<Duration> {
        self.0.lock().map(|(_, until)| until.saturating_duration_since(Instant::now()))
    }
}
