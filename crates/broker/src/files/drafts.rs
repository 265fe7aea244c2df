//! Writes in place to a file that is judged by its content.
//!
//! No filter sees `write`, so the session never gets a descriptor that can write such a file. It gets a
//! draft: a copy in memory, which is judged when it is closed, and only then written to the file.

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use agentsh_policy::files::{Guard, MAX_JUDGED_BYTES, Ops};
use agentsh_policy::{Decision, Rule};
use agentsh_sys as sys;
use agentsh_sys::Pid;
use parking_lot::Mutex;
use rustc_hash::FxHashSet;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
use rustix::fs::{self, AtFlags, Gid, MemfdFlags, Mode, OFlags, Stat, Timestamps, Uid};
use rustix::io::{Errno, Result};

use super::guards::OwnerView;
use super::open::OURS;
use super::resolve::{Node, Place};
use super::{FileBroker, pin_path};
use crate::caller::Act;
use crate::interfaces::record::{Observer, Record, Subject};
use crate::lineage::callers::Callers;

/// Each holds a few of the daemon's descriptors, and a file's content.
const MAX_DRAFTS: usize = 64;
/// How long the watching thread outlasts the last draft.
const LINGER: Timespec = Timespec { tv_sec: 1, tv_nsec: 0 };

/// Of a millisecond each.
const HANDOVER_WAITS: usize = 1000;

/// What a draft is made for.
pub(super) struct Original {
    pub file: OwnedFd,
    pub guards: Vec<Guard>,
    /// It was made for this draft, and goes again if that is refused.
    pub is_new: bool,
}

/// Who opened a draft.
struct Author {
    observer: Arc<dyn Observer>,
    thread: Pid,
    pid: Option<Pid>,
    keeper: Option<Pid>,
    /// It is no part of an agent's run or an interactive shell, whose status is not that of one step.
    decides_status: bool,
    program: Vec<u8>,
}

struct Draft {
    copy: OwnedFd,
    /// The copy's, when it was handed out.
    stat: Stat,
    /// What the copy held then, unless the open asked for an empty file.
    start: Option<Vec<u8>>,
    appends: bool,
    /// Its mode, owner and times may be passed on.
    finishes: bool,
    watch: i32,
    /// Where the broker has its own copy of the descriptor that it is handing over.
    in_transit: Option<String>,
    writers: usize,
    original: Original,
    /// The folder and name of an original that is new.
    entry: Option<(OwnedFd, Vec<u8>)>,
    path: Vec<u8>,
    author: Author,
}

#[derive(Default)]
struct OpenDrafts {
    events: Option<Arc<OwnedFd>>,
    drafts: Vec<Draft>,
    /// The keepers of commands that were told that a write had worked, which was then refused.
    misled: FxHashSet<Pid>,
}

/// The drafts of one session.
pub struct Drafts {
    open: Mutex<OpenDrafts>,
    has_any: AtomicBool,
    callers: Arc<Callers>,
}

/// The whole of a file that is small enough to be judged.
pub(super) fn content(file: impl AsFd) -> Result<Vec<u8>> {
    let size = usize::try_from(fs::fstat(&file)?.st_size).ok().filter(|&size| size <= MAX_JUDGED_BYTES);
    let (mut content, mut length) = (vec![0; size.ok_or(Errno::FBIG)?], 0);
    while length < content.len()
        && let count @ 1.. = rustix::io::pread(&file, &mut content[length..], length as u64)?
    {
        length += count;
    }
    content.truncate(length);
    Ok(content)
}

pub(super) fn write_at(file: &OwnedFd, mut bytes: &[u8], mut offset: usize) -> Result<()> {
    while !bytes.is_empty() {
        let count = rustix::io::pwrite(file, bytes, offset as u64)?;
        (bytes, offset) = (&bytes[count..], offset + count);
    }
    Ok(())
}

/// Gives `file` the times of `model`, and its owner and mode where they are not as in `before`.
/// As in a copy, what the user may not set is left out.
pub(super) fn finish_like(file: &OwnedFd, model: &Stat, before: &Stat) {
    if (model.st_uid, model.st_gid) != (before.st_uid, before.st_gid) {
        let _ = fs::fchown(file, Some(Uid::from_raw(model.st_uid)), Some(Gid::from_raw(model.st_gid)));
    }
    if model.st_mode != before.st_mode {
        let _ = fs::fchmod(file, Mode::from_raw_mode(model.st_mode));
    }
    let time = |tv_sec, nanoseconds: u64| Timespec { tv_sec, tv_nsec: nanoseconds.cast_signed() };
    let (last_access, last_modification) =
        (time(model.st_atime, model.st_atime_nsec), time(model.st_mtime, model.st_mtime_nsec));
    let _ = fs::futimens(file, &Timestamps { last_access, last_modification });
}

impl Draft {
    fn report(&self, rule: &Rule) {
        let Author { observer, pid, program, .. } = &self.author;
        observer.record(Record {
            pid: *pid,
            program,
            ..Record::new(Subject::File, Ops::MODIFY.name(), &self.path, rule)
        });
    }

    /// False if a rule refuses it.
    fn save(&mut self) -> Result<bool> {
        let (file, written) = (&self.original.file, content(&self.copy)?);
        if self.start.as_ref() == Some(&written) {
            return Ok(true);
        }
        let old = content(file)?;
        // Others may have appended meanwhile.
        let new = match self.start.as_ref().and_then(|start| written.strip_prefix(start.as_slice())) {
            Some(added) if self.appends => [&old, added].concat(),
            _ => written.clone(),
        };
        for rule in self.original.guards.iter().filter_map(|guard| guard.by_content(&old, &new, &OwnerView)) {
            // The writer is not waiting, so there is no call to hold while a person answers.
            self.report(&if rule.asks() { rule.unaskable() } else { rule.clone() });
            if !rule.permits() {
                return Ok(false);
            }
        }
        // No reader may meet the end of the old content behind the start of the new.
        let kept = if new.starts_with(&old) { old.len() } else { fs::ftruncate(file, 0).map(|()| 0)? };
        write_at(file, &new[kept..], kept).inspect_err(|_| {
            let _ = fs::ftruncate(file, 0).and_then(|()| write_at(file, &old, 0));
        })?;
        if self.finishes {
            finish_like(file, &fs::fstat(&self.copy)?, &self.stat);
        }
        (self.start, self.entry) = (Some(written), None);
        Ok(true)
    }

    /// The caller runs on as soon as it has its descriptor, and its close is not the last while the broker has one too.
    fn await_handover(&mut self) {
        let Some(own) = self.in_transit.take() else { return };
        let is_held =
            || fs::stat(&own).is_ok_and(|it| (it.st_dev, it.st_ino) == (self.stat.st_dev, self.stat.st_ino));
        for _ in (0..HANDOVER_WAITS).take_while(|_| is_held()) {
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    /// False if what was written is not in the file.
    fn close(&mut self) -> bool {
        match self.save() {
            Ok(true) => return true,
            Ok(false) => {}
            Err(cause) => {
                let message = format!("The file is judged by its content, and could not be saved: {cause}.");
                self.report(&Rule::built_in("cannot-inspect", Decision::Deny, &message));
            }
        }
        if let Some((folder, name)) = self.entry.take()
            && let Ok(ours) = fs::fstat(&self.original.file)
            && let Ok(there) = fs::statat(&folder, name.as_slice(), AtFlags::SYMLINK_NOFOLLOW)
            && (there.st_ino, there.st_size) == (ours.st_ino, 0)
        {
            let _ = fs::unlinkat(&folder, name.as_slice(), AtFlags::empty());
        }
        false
    }
}

impl Drafts {
    pub fn new(callers: Arc<Callers>) -> Arc<Self> {
        Arc::new(Self { open: Mutex::default(), has_any: AtomicBool::new(false), callers })
    }

    /// Saves or refuses every draft that has been closed. With none open it makes no system call.
    pub fn settle(&self) {
        if !self.has_any.load(SeqCst) {
            return;
        }
        let OpenDrafts { events: Some(events), drafts, misled } = &mut *self.open.lock() else { return };
        drafts.iter_mut().for_each(Draft::await_handover);
        let mut buffer = [MaybeUninit::uninit(); 1024];
        let mut reader = inotify::Reader::new(&**events, &mut buffer);
        while let Ok(event) = reader.next() {
            let Some(at) = drafts.iter().position(|draft| draft.watch == event.wd()) else { continue };
            let draft = &mut drafts[at];
            if !self.callers.act_for(draft.author.thread, || draft.close()) {
                misled.extend(draft.author.keeper.filter(|_| draft.author.decides_status));
            }
            draft.writers -= 1;
            if draft.writers == 0 {
                let _ = inotify::remove_watch(&**events, drafts.remove(at).watch);
            }
        }
        self.has_any.store(!drafts.is_empty(), SeqCst);
    }

    /// For a command that has just exited. False if one of its writes was refused without its knowing.
    pub fn finish(&self, keeper: Pid) -> bool {
        self.settle();
        !self.open.lock().misled.remove(&keeper)
    }

    /// A file without a name is being opened for writing once more, as `/dev/stdout` can be.
    pub(super) fn note_reopened(&self, node: &Node) {
        if self.has_any.load(SeqCst) {
            self.open.lock().drafts.iter_mut().filter(|it| node.is(&it.stat)).for_each(|it| it.writers += 1);
        }
    }

    fn add(self: &Arc<Self>, mut draft: Draft) -> Result<()> {
        let mut open = self.open.lock();
        if open.drafts.len() == MAX_DRAFTS {
            return Err(Errno::MFILE);
        }
        let events = match &open.events {
            Some(events) => Arc::clone(events),
            None => {
                let events = Arc::new(inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?);
                let (drafts, watched) = (Arc::clone(self), Arc::clone(&events));
                let thread = std::thread::Builder::new().name("drafts".to_owned());
                // It inherits our credentials.
                crate::credentials::as_session(|| thread.spawn(move || drafts.watch(&watched)))
                    .map_err(|cause| sys::errno(&cause))?;
                Arc::clone(open.events.insert(events))
            }
        };
        draft.watch = inotify::add_watch(&*events, pin_path(&draft.copy), WatchFlags::CLOSE_WRITE)?;
        open.drafts.push(draft);
        self.has_any.store(true, SeqCst);
        Ok(())
    }

    /// For a writer that makes no trapped call after its `close`.
    fn watch(self: Arc<Self>, events: &OwnedFd) {
        loop {
            let is_quiet = poll(&mut [PollFd::new(events, PollFlags::IN)], Some(&LINGER)) == Ok(0);
            self.settle();
            let mut open = self.open.lock();
            if open.drafts.is_empty() {
                // Only word of removed watches can be left.
                while rustix::io::read(events, &mut [0; 1024]).is_ok() {}
            }
            if is_quiet && (open.drafts.is_empty() || Arc::strong_count(&self) == 1) {
                open.events = None;
                return;
            }
        }
    }
}

impl FileBroker<'_> {
    /// What the caller gets in place of a descriptor of `original`, which is at `place`.
    pub(super) fn draft(&self, place: &Place, original: Original, flags: OFlags) -> Result<OwnedFd> {
        let start = (!flags.contains(OFlags::TRUNC) && !original.is_new).then(|| content(&original.file));
        let start = start.transpose().map_err(|cause| self.cannot_judge(&place.path, cause))?;
        if start.as_ref().is_some_and(|start| !start.is_empty()) {
            // A file in memory can be opened again for reading.
            self.judge(place, Ops::OPEN)?;
        }
        let memory = fs::memfd_create("draft", MemfdFlags::CLOEXEC)?;
        write_at(&memory, start.as_deref().unwrap_or_default(), 0)?;
        let reopen = |flags| fs::open(pin_path(&memory), flags | OURS, Mode::empty());
        let (copy, theirs) = (reopen(OFlags::RDONLY)?, reopen(flags & (OFlags::ACCMODE | OFlags::APPEND))?);
        // The watch needs the right to read.
        let mut model = fs::fstat(&original.file)?;
        model.st_mode |= libc::S_IRUSR;
        finish_like(&memory, &model, &fs::fstat(&memory)?);
        if start.is_none() {
            fs::ftruncate(&memory, 0)?;
        }
        drop(memory);
        self.follow(place, (copy, Some(&theirs)), start, flags.contains(OFlags::APPEND), original)
            .map(|()| theirs)
    }

    /// Has what is written to `copy` go to `original` once it is closed. `theirs` is about to be handed over.
    pub(super) fn follow(
        &self,
        place: &Place,
        (copy, theirs): (OwnedFd, Option<&OwnedFd>),
        start: Option<Vec<u8>>,
        appends: bool,
        original: Original,
    ) -> Result<()> {
        let entry = original.is_new.then(|| rustix::io::fcntl_dupfd_cloexec(self.folder_of(place), 0));
        let author = Author {
            observer: Arc::clone(self.observer()),
            thread: self.call.thread(),
            pid: self.process().ok(),
            keeper: self.ancestry().and_then(|it| it.chain.last()).map(|(_, stat)| stat.parent),
            decides_status: self.ancestry().is_some_and(|it| !it.command.is_part_of_steps()),
            program: self.program().unwrap_or_default().to_vec(),
        };
        let draft = Draft {
            stat: fs::fstat(&copy)?,
            copy,
            start,
            appends,
            finishes: [Ops::CHMOD, Ops::CHOWN, Ops::TIMES]
                .iter()
                .all(|&op| self.verdict(place, op).permits()),
            watch: 0,
            in_transit: theirs.map(pin_path),
            writers: 1,
            entry: entry.transpose()?.map(|folder| (folder, place.name.clone())),
            original,
            path: place.path.clone(),
            author,
        };
        self.session.drafts.add(draft).map_err(|cause| self.cannot_judge(&place.path, cause))
    }

    pub(super) fn cannot_judge(&self, path: &[u8], cause: Errno) -> Errno {
        let message = format!("The file is judged by its content, which failed: {cause}.");
        self.refuse(Act::new(Subject::File, Ops::MODIFY.name(), path), "cannot-inspect", &message)
    }
}
