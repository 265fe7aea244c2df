//! Tells the session's writes from anybody else's.
//!
//! Writes are not trapped. But we hand over each descriptor that can write, and inotify reports closes and
//! writes in order. A write that comes after the session's last close is somebody else's.

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use agentsh_base::files::pin_path;
use agentsh_policy::files::Owner;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};

use crate::ledger::Ledger;
use crate::log::LogEntry;
use crate::look::{FileState, Id};

struct WrittenFile {
    /// The real file, wherever it moves.
    pin: OwnedFd,
    owner: Owner,
    /// Calls on it that a broker has in hand.
    calls: usize,
    /// Open file descriptions that the session has for writing it.
    descriptions: usize,
    write_watch: Option<i32>,
    /// Another than `write_watch` if the session has the file through the overlay.
    close_watch: Option<i32>,
}

impl WrittenFile {
    fn is_in_use(&self) -> bool {
        self.calls + self.descriptions > 0
    }
}

#[derive(Default)]
struct WatchedFiles {
    by_id: FxHashMap<Id, WrittenFile>,
    folder_watches: Vec<i32>,
}

pub struct Writers {
    /// Without it, a file is recorded as it is when it is opened, and so a write disowns it.
    inotify: Option<OwnedFd>,
    files: Mutex<WatchedFiles>,
}

impl Writers {
    pub fn new() -> Self {
        Self {
            inotify: inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).ok(),
            files: Mutex::default(),
        }
    }

    fn watch(&self, file: &impl AsFd, events: WatchFlags) -> Option<i32> {
        inotify::add_watch(self.inotify.as_ref()?, pin_path(file), events | WatchFlags::MASK_ADD).ok()
    }

    fn unwatch(&self, watch: i32) {
        let _ = self.inotify.as_ref().map(|inotify| inotify::remove_watch(inotify, watch));
    }

    /// For a broker that is about to change the file. `owner` is asked once earlier writes are accounted for.
    pub fn begin(
        &self,
        ledger: &Ledger,
        pin: OwnedFd,
        owner: impl FnOnce(&FileState) -> Option<Owner>,
    ) -> Option<Id> {
        let id = FileState::of(&pin).ok()?.id;
        let mut files = self.files.lock();
        self.settle_locked(ledger, &mut files);
        if let Some(written) = files.by_id.get_mut(&id) {
            written.calls += 1;
            return Some(id);
        }
        let owner = owner(&FileState::of(&pin).ok()?)?;
        let write_watch = self.watch(&pin, WatchFlags::MODIFY);
        files.by_id.insert(
            id,
            WrittenFile { pin, owner, calls: 1, descriptions: 0, write_watch, close_watch: None },
        );
        ledger.unsettled.lock().insert(id, owner);
        Some(id)
    }

    /// The session is about to get `file`, which is in `folder`.
    pub fn hand_over(&self, id: Id, file: BorrowedFd<'_>, folder: BorrowedFd<'_>) {
        // These may be requests to the overlay, whose threads may be waiting for the lock.
        let Some(watch) = self.watch(&file, WatchFlags::CLOSE_WRITE) else { return };
        let has_others = self.files.lock().by_id.get(&id).is_some_and(|it| it.descriptions > 0);
        // The kernel folds equal events that follow one another. The folder's come between two closes.
        let folder_watch = has_others.then(|| self.watch(&folder, WatchFlags::CLOSE_WRITE)).flatten();
        let mut files = self.files.lock();
        let folder_watch = folder_watch.filter(|watch| !files.folder_watches.contains(watch));
        files.folder_watches.extend(folder_watch);
        if let Some(written) = files.by_id.get_mut(&id) {
            written.descriptions += 1;
            written.close_watch = Some(watch);
        }
    }

    pub fn end(&self, ledger: &Ledger, id: Id) {
        let mut files = self.files.lock();
        self.read_events(&mut files);
        files.by_id.entry(id).and_modify(|written| written.calls -= 1);
        if files.by_id.get(&id).is_some_and(|written| !written.is_in_use()) {
            self.settle_locked(ledger, &mut files);
        }
    }

    /// Records the files that are no longer in use. True if others remain.
    pub fn settle(&self, ledger: &Ledger) -> bool {
        let mut files = self.files.lock();
        self.settle_locked(ledger, &mut files);
        !files.by_id.is_empty()
    }

    /// For a session whose processes are gone.
    pub fn settle_all(&self, ledger: &Ledger) {
        let mut files = self.files.lock();
        self.read_events(&mut files);
        files.by_id.values_mut().for_each(|written| written.descriptions = 0);
        self.settle_locked(ledger, &mut files);
    }

    fn settle_locked(&self, ledger: &Ledger, files: &mut WatchedFiles) {
        self.read_events(files);
        let idle = files.by_id.iter().filter(|(_, written)| !written.is_in_use());
        let looks: Vec<_> = idle.map(|(&id, written)| (id, FileState::of(&written.pin))).collect();
        if looks.is_empty() {
            return;
        }
        // A write just before the look would be part of it.
        self.read_events(files);
        for (id, look) in looks {
            let Some(written) = files.by_id.remove(&id) else { continue };
            if let (Ok(look), Ok(path)) = (look, rustix::fs::readlink(pin_path(&written.pin), Vec::new())) {
                ledger.record(&LogEntry::new(written.owner, &look, path.as_bytes()));
            }
            ledger.unsettled.lock().remove(&id);
            let other = written.close_watch.filter(|_| written.close_watch != written.write_watch);
            written.write_watch.into_iter().chain(other).for_each(|watch| self.unwatch(watch));
        }
        if files.by_id.is_empty() {
            files.folder_watches.drain(..).for_each(|watch| self.unwatch(watch));
        }
    }

    fn read_events(&self, files: &mut WatchedFiles) {
        let Some(inotify) = &self.inotify else { return };
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let mut events = inotify::Reader::new(inotify, &mut buffer);
        while let Ok(event) = events.next() {
            let (watch, what) = (Some(event.wd()), event.events());
            for written in files.by_id.values_mut() {
                if what.contains(ReadFlags::QUEUE_OVERFLOW) {
                    written.descriptions = 0;
                } else if what.contains(ReadFlags::CLOSE_WRITE) && watch == written.close_watch {
                    written.descriptions = written.descriptions.saturating_sub(1);
                } else if what.contains(ReadFlags::MODIFY)
                    && watch == written.write_watch
                    && !written.is_in_use()
                {
                    written.owner = Owner::User;
                }
            }
        }
    }
}
