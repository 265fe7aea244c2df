//! The two threads that answer a group's events.
//!
//! The reader allows what every process may read, and what the daemon itself opens. It waits for nothing,
//! so that no other thread of ours can wait for it in vain. The judge takes the rest to the file broker.
//!
//! The reader has a descriptor table of its own, since closing an event's file would otherwise release
//! the daemon's record locks on it. So it must call no code that keeps a descriptor.

use std::io::{self, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::Arc;
use std::sync::mpsc::{Sender, channel};
use std::thread::JoinHandle;

use agentsh_base::path::parent;
use agentsh_broker as broker;
use agentsh_broker::{Kept, Marks, Supervised, ViewPaths};
use agentsh_policy::Policy;
use agentsh_policy::files::Ops;
use agentsh_sys::Pid;
use agentsh_sys::fanotify::{Group, OpenEvent};
use agentsh_sys::files::isolate;
use rustc_hash::FxHashMap;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{self, FileType, Mode, OFlags, RawDir, ResolveFlags};
use rustix::io::{Errno, Result};

const PIN: OFlags = OFlags::PATH.union(OFlags::CLOEXEC);
const MAX_LISTED: usize = 4096;
/// How many of a folder's entries get their marks before its opener runs on. The rest get theirs meanwhile.
const HEAD_START: usize = 12;
/// No other event is answered while a folder's entries are judged, so there is a limit to them.
const MAX_ENTRIES: usize = 10_000;
/// In place of a descriptor's number.
const STOP: RawFd = -1;
const FORGET: RawFd = -2;

/// The pipe to the reader. Each message is the number of an event's file, and whether to allow it.
pub struct ReplyPipe(pub io::PipeWriter);

impl ReplyPipe {
    fn send(&self, number: RawFd, allows: bool) {
        // If the reader has gone, so has the session.
        let _ = (&self.0).write_all([number, allows.into()].map(i32::to_ne_bytes).as_flattened());
    }

    /// Has the marks taken off, without waiting for that.
    pub fn forget(&self) {
        self.send(FORGET, false);
    }

    pub fn stop(&self) {
        self.send(STOP, false);
    }
}

/// Returns the judge, which ends after the reader has.
pub fn start(session: &Arc<Supervised>, kept: &Kept) -> io::Result<(Arc<ReplyPipe>, JoinHandle<()>)> {
    let (heard, answers) = io::pipe().map(|(heard, answers)| (heard, Arc::new(ReplyPipe(answers))))?;
    let ((ready, started), (questions, asked)) = (channel(), channel());
    let (numbers, marks) = ([kept.group.0.as_raw_fd(), heard.as_raw_fd()], Arc::clone(&kept.marks));
    let (policy, names, owner) = (session.first_policy(), session.names().cloned(), session.owner.clone());
    std::thread::Builder::new().name("fanotify".to_owned()).spawn(move || {
        let prepare = || {
            owner.supervise_as()?;
            // SAFETY: both stay open until `ready` is answered, and nothing that this thread has holds one.
            let [group, heard] = unsafe { isolate(numbers) }?;
            let (root, own) =
                (fs::open("/", PIN, Mode::empty())?, fs::open("/proc/thread-self/fd", PIN, Mode::empty())?);
            let (group, waiting, listed) = (Group(group), FxHashMap::default(), FxHashMap::default());
            Ok(EventReader { group, heard, root, own, policy, names, marks, waiting, listed, questions })
        };
        match prepare() {
            Ok(mut reader) => {
                let _ = ready.send(Ok(rustix::thread::gettid().as_raw_pid()));
                // From then on every open waits, and none is allowed.
                let _ = reader.serve();
            }
            Err(cause) => drop(ready.send(Err::<Pid, Errno>(cause))),
        }
    })?;
    let reader = started.recv().map_err(io::Error::other)??;
    drop(heard);

    let (session, to_reader) = (Arc::clone(session), Arc::clone(&answers));
    let judge = std::thread::Builder::new().name("fanotify-judge".to_owned()).spawn(move || {
        let is_user = session.owner.supervise_as().is_ok();
        for (number, process) in asked {
            let pin = fs::open(format!("/proc/self/task/{reader}/fd/{number}"), PIN, Mode::empty());
            to_reader.send(number, is_user && broker::judge_passed(&session, process, pin).is_ok());
        }
    });
    Ok((Arc::clone(&answers), judge.inspect_err(|_| answers.stop())?))
}

struct EventReader {
    group: Group,
    heard: OwnedFd,
    /// The daemon's, on whose mounts an open raises no event.
    root: OwnedFd,
    /// This thread's folder of descriptors in `/proc`.
    own: OwnedFd,
    policy: Arc<Policy>,
    names: Option<ViewPaths>,
    marks: Arc<Marks>,
    /// The events that the judge has.
    waiting: FxHashMap<RawFd, OwnedFd>,
    /// Folders that may have been listed lately, and whether their files and their subfolders have been judged since.
    listed: FxHashMap<Vec<u8>, [bool; 2]>,
    /// Dropped last, so that the judge ends only when our copy of the group is closed.
    questions: Sender<(RawFd, Pid)>,
}

impl EventReader {
    fn serve(&mut self) -> Result<()> {
        let daemon = std::process::id().cast_signed();
        loop {
            let time_left = self.marks.time_left();
            if time_left.is_some_and(|left| left.is_zero()) {
                self.marks.clear(&self.group)?;
                continue;
            }
            let timeout = time_left.and_then(|left| Timespec::try_from(left).ok());
            let mut watched =
                [PollFd::new(&self.group.0, PollFlags::IN), PollFd::new(&self.heard, PollFlags::IN)];
            rustix::io::retry_on_intr(|| poll(&mut watched, timeout.as_ref()))?;
            let [has_events, has_answer] = watched.map(|it| !it.revents().is_empty());
            if has_answer {
                let mut message = [[0; 4]; 2];
                let length = rustix::io::read(&self.heard, message.as_flattened_mut())?;
                let [number, allows] = message.map(i32::from_ne_bytes);
                if number == FORGET {
                    self.marks.clear(&self.group)?;
                    continue;
                }
                let Some(file) = self.waiting.remove(&number).filter(|_| length > 0) else { return Ok(()) };
                // This fails if the process has been killed meanwhile.
                let _ = self.group.answer(file.as_fd(), allows != 0);
            }
            if has_events {
                for event in self.group.events().unwrap_or_default() {
                    let is_ours = event.process == daemon;
                    self.take(event, is_ours);
                }
            }
        }
    }

    fn take(&mut self, OpenEvent { file, process }: OpenEvent, is_ours: bool) {
        let Some((path, kind)) = self.plainly_allowed(&file) else {
            if is_ours {
                let _ = self.group.answer(file.as_fd(), true);
            } else {
                let _ = self.questions.send((file.as_raw_fd(), process));
                self.waiting.insert(file.as_raw_fd(), file);
            }
            return;
        };
        let (mut unanswered, is_folder) = (Some(file.as_fd()), kind.is_dir());
        if is_folder {
            self.marks.add(&self.group, || self.group.pass_folder(file.as_fd()));
            self.allow(&mut unanswered);
        } else {
            self.marks.add(&self.group, || self.group.pass_file(file.as_fd(), None));
        }
        // Whoever lists a folder and then opens something in it is likely to open the rest of that kind.
        let judged = self.listed.get_mut(parent(&path)).filter(|_| !is_ours);
        if judged.is_some_and(|judged| !std::mem::replace(&mut judged[usize::from(is_folder)], true)) {
            let _ = self.pass_entries(parent(&path), kind, &mut unanswered);
        }
        self.allow(&mut unanswered);
        if is_folder {
            self.note_listed(path);
        }
    }

    /// Answers at most once. That fails if the process has been killed meanwhile.
    fn allow(&self, unanswered: &mut Option<BorrowedFd<'_>>) {
        let _ = unanswered.take().map(|file| self.group.answer(file, true));
    }

    fn note_listed(&mut self, folder: Vec<u8>) {
        if self.listed.len() == MAX_LISTED {
            self.listed.clear();
        }
        self.listed.insert(folder, [false; 2]);
    }

    /// Its path and its kind, if every process may read it. A guarded file may have a draft to save first.
    fn plainly_allowed(&self, file: &OwnedFd) -> Option<(Vec<u8>, FileType)> {
        let kind = FileType::from_raw_mode(fs::fstat(file).ok()?.st_mode);
        let path: Vec<u8> = fs::readlinkat(&self.own, file.as_raw_fd().to_string(), Vec::new()).ok()?.into();
        if !path.starts_with(b"/") || path.ends_with(b" (deleted)") {
            return None;
        }
        let path = self.names.iter().fold(path, |path, names| names.unalias(path));
        self.policy.files.plain_reads_in(b"/", read_of(kind))(&path).then_some((path, kind))
    }

    /// Marks the entries of one kind that every process may read, and answers on the way.
    fn pass_entries(
        &mut self,
        path: &[u8],
        kind: FileType,
        unanswered: &mut Option<BorrowedFd<'_>>,
    ) -> Result<()> {
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let folder = fs::openat2(&self.root, path, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS)?;
        let (mut buffer, policy) = ([MaybeUninit::uninit(); 8 << 10], Arc::clone(&self.policy));
        let is_plain = policy.files.plain_reads_in(path, read_of(kind));
        let mut entries = RawDir::new(&folder, &mut buffer);
        for count in 0..MAX_ENTRIES {
            let Some(entry) = entries.next().transpose()? else { break };
            if count == HEAD_START {
                self.allow(unanswered);
            }
            let name = entry.file_name();
            if entry.file_type() != kind || name == c"." || name == c".." || !is_plain(name.to_bytes()) {
                continue;
            }
            if kind == FileType::RegularFile {
                self.marks.add(&self.group, || self.group.pass_file(folder.as_fd(), Some(name)));
                continue;
            }
            // What is mounted there may never answer.
            let resolve = ResolveFlags::NO_SYMLINKS | ResolveFlags::NO_XDEV;
            let open = || fs::openat2(&folder, name, PIN, Mode::empty(), resolve);
            self.marks.add(&self.group, || self.group.pass_folder(open()?.as_fd()));
            self.note_listed([path.strip_suffix(b"/").unwrap_or(path), b"/", name.to_bytes()].concat());
        }
        Ok(())
    }
}

fn read_of(kind: FileType) -> Ops {
    if kind.is_dir() { Ops::LIST } else { Ops::OPEN }
}
