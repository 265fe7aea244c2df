//! What the file broker tells the ledger. Its callers have the rights of the session's user.

use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime};

use agentsh_policy::Policy;
use agentsh_policy::files::{Inode, Move, Owner};
use rustix::fs::{self, FileType, Mode, OFlags};

use crate::ledger::{Ledger, WatchRequest};
use crate::log::LogEntry;
use crate::look::{FileState, Id};
use crate::writers::Writers;

/// How soon other sessions learn of a file that a running command has finished.
const SETTLE_EVERY: Duration = Duration::from_millis(50);

pub struct Tracker {
    policy: Arc<Policy>,
    ledger: Arc<Ledger>,
    /// In nanoseconds since 1970.
    started: i64,
    /// Most sessions never write a file whose owner matters.
    writers: OnceLock<Arc<Writers>>,
}

/// While it lasts, what happens to the file is the session's doing.
pub struct ChangeGuard<'a> {
    ledger: &'a Ledger,
    writers: &'a Writers,
    id: Id,
}

impl ChangeGuard<'_> {
    /// It goes on until the session closes `file`, which is in `folder`.
    pub fn lasts_for(self, file: BorrowedFd<'_>, folder: BorrowedFd<'_>) {
        self.writers.hand_over(self.id, file, folder);
    }
}

impl Drop for ChangeGuard<'_> {
    fn drop(&mut self) {
        self.writers.end(self.ledger, self.id);
    }
}

impl Tracker {
    /// Also has the policy's file rules consult the ledger.
    pub fn new(policy: Arc<Policy>, ledger: Ledger) -> Self {
        let ledger = Arc::new(ledger);
        policy.files.consult(ledger.clone());
        let started = SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_nanos() as i64);
        Self { policy, ledger, started, writers: OnceLock::new() }
    }

    pub fn ledger(&self) -> &Arc<Ledger> {
        &self.ledger
    }

    /// Whether this file has ever been a session's. True also if it cannot be looked at.
    pub fn has_known(&self, path: &[u8]) -> bool {
        self.ledger.look(path).map_or(true, |look| self.ledger.has_known(look.id))
    }

    /// Whether nobody has changed, moved or linked this file since the session began.
    pub fn is_as_at_start(&self, path: &[u8]) -> bool {
        self.ledger.look(path).is_ok_and(|look| look.changed < self.started)
    }

    /// The session has just made a folder, a symlink or a special file.
    pub fn made(&self, path: &[u8], is_folder: bool) {
        let files = &self.policy.files;
        if (is_folder && files.asks_about_folders() || files.hangs_on_owner(path))
            && let Ok(look) = self.ledger.look(path)
            && look.stamp.1 == 0
        {
            self.record(Owner::Session, &look, path);
        }
    }

    /// The session has just made a file, and nothing is in it yet.
    pub fn created(&self, path: &[u8]) -> Option<ChangeGuard<'_>> {
        // Another file may have taken the name already, but an empty one holds no secret.
        self.begin(self.pin(path)?, |look| (look.stamp.1 == 0).then_some(Owner::Session))
    }

    /// The session has given a file from `O_TMPFILE` its first name.
    pub fn named(&self, path: &[u8], inode: Inode) -> Option<ChangeGuard<'_>> {
        self.begin(self.pin(path)?, |look| (look.inode == inode).then_some(Owner::Session))
    }

    /// The policy lets the session change this file's content, length or times, and it is about to.
    pub fn changing(&self, path: &[u8]) -> Option<ChangeGuard<'_>> {
        let pin = self.pin(path)?;
        let before = FileState::of(&pin).ok()?;
        let is_own = matches!(self.ledger.on_record(&before, path), Some((_, true)));
        // After an edit, git no longer has its content.
        let is_tracked = !is_own && self.policy.files.is_tracked(path, Some(before.inode));
        self.begin(pin, |look| match self.ledger.on_record(look, path) {
            Some((owner, true)) => Some(owner),
            _ if is_tracked && look.stamp == before.stamp => Some(Owner::Adopted),
            // It must not become the session's again by being made to look as it did.
            Some(_) => {
                self.record(Owner::User, look, path);
                None
            }
            None => None,
        })
    }

    /// The policy lets the session give this file a new name, and it is about to. The file is found by
    /// its old name, so what becomes the session's is only what it could have copied.
    pub fn moving(&self, Move { from, to, .. }: Move<'_>) {
        if let Some((owner, look)) = self.carried(from, to) {
            self.record(owner, &look, to);
        }
    }

    /// Whose a copy of `from` would be at `to`, if that matters and it would not be the user's.
    pub fn owner_of_copy(&self, from: &[u8], to: &[u8]) -> Option<Owner> {
        self.carried(from, to).map(|(owner, _)| owner)
    }

    /// The broker has just put such a copy at `path`.
    pub fn copied(&self, owner: Owner, path: &[u8]) {
        self.ledger.look(path).iter().for_each(|look| self.record(owner, look, path));
    }

    fn carried(&self, from: &[u8], to: &[u8]) -> Option<(Owner, FileState)> {
        let files = &self.policy.files;
        if !files.hangs_on_owner(to) {
            return None;
        }
        self.ledger.settle();
        let look = self.ledger.look(from).ok()?;
        match self.ledger.on_record(&look, from) {
            Some((owner, true)) => Some((owner, look)),
            _ => files.is_at_hand(from, look.inode).then_some((Owner::Adopted, look)),
        }
    }

    /// For a session whose processes are gone.
    pub fn close(&self) {
        if let Some(watcher) = self.ledger.watcher.get() {
            self.ledger.settle();
            let _ = watcher.send(WatchRequest::Stop);
        }
    }

    fn record(&self, owner: Owner, look: &FileState, path: &[u8]) {
        self.ledger.record(&LogEntry::new(owner, look, &self.ledger.real(path)));
    }

    /// The regular file at `path`, if its owner matters.
    fn pin(&self, path: &[u8]) -> Option<OwnedFd> {
        if !self.policy.files.hangs_on_owner(path) {
            return None;
        }
        let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let pin = fs::open(&*self.ledger.real(path), flags, Mode::empty()).ok()?;
        (FileState::of(&pin).ok()?.file_type == FileType::RegularFile).then_some(pin)
    }

    fn begin(
        &self,
        pin: OwnedFd,
        owner: impl FnOnce(&FileState) -> Option<Owner>,
    ) -> Option<ChangeGuard<'_>> {
        let writers = self.writers.get_or_init(|| {
            let (writers, (orders, inbox)) = (Arc::new(Writers::new()), channel());
            let (watched, ledger) = (Arc::clone(&writers), Arc::clone(&self.ledger));
            // It inherits this thread's user, as whom it writes the log.
            let thread = std::thread::Builder::new().name("ownership".to_owned());
            if thread.spawn(move || watch(&watched, &ledger, &inbox)).is_ok() {
                let _ = self.ledger.watcher.set(orders);
            }
            writers
        });
        let watcher = self.ledger.watcher.get()?;
        let change =
            ChangeGuard { ledger: &self.ledger, writers, id: writers.begin(&self.ledger, pin, owner)? };
        watcher.send(WatchRequest::Wake).ok().map(|()| change)
    }
}

impl Drop for Tracker {
    fn drop(&mut self) {
        self.close();
    }
}

fn watch(writers: &Writers, ledger: &Ledger, orders: &Receiver<WatchRequest>) {
    let mut is_busy = false;
    loop {
        match orders.recv_timeout(if is_busy { SETTLE_EVERY } else { Duration::MAX }) {
            Ok(WatchRequest::Wake) => is_busy = true,
            Ok(WatchRequest::Settle(done)) => {
                is_busy = writers.settle(ledger);
                let _ = done.send(());
            }
            Err(RecvTimeoutError::Timeout) => is_busy = writers.settle(ledger),
            Ok(WatchRequest::Stop) | Err(RecvTimeoutError::Disconnected) => {
                return writers.settle_all(ledger);
            }
        }
    }
}
