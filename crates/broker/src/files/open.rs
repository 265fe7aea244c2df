//! `open` and `access`.

use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::SeqCst;

use agentsh_base::path::{is_within, join};
use agentsh_policy::Rule;
use agentsh_policy::files::{Kind, Ops, Sight};
use rustix::fs::{self, FileType, Mode, OFlags};
use rustix::io::{Errno, Result};

use super::resolve::{Last, Node, Place, Position, lexical};
use super::{At, FileBroker, pin_name};
use crate::call::Reply;
use crate::caller::Act;
use crate::interfaces::record::Subject;

/// On our own copy: it must not leak into a helper, nor become the daemon's terminal.
pub(super) const OURS: OFlags = OFlags::CLOEXEC.union(OFlags::NOCTTY);
/// `O_TMPFILE` without the `O_DIRECTORY` that it includes.
const UNNAMED: OFlags = OFlags::TMPFILE.difference(OFlags::DIRECTORY);
/// How often a name may appear between our look and our making of it.
const CREATE_ATTEMPTS: usize = 16;

pub(super) fn reads(flags: OFlags) -> bool {
    flags & OFlags::ACCMODE != OFlags::WRONLY
}

fn writes(flags: OFlags) -> bool {
    flags.intersects(OFlags::ACCMODE)
}

fn read_op(kind: Kind) -> Ops {
    if kind == Kind::Directory { Ops::LIST } else { Ops::OPEN }
}

impl FileBroker<'_> {
    pub(crate) fn open(&self, at: At, flags: i32, mode: i32) -> Result<Reply> {
        let flags = OFlags::from_bits_retain(flags.cast_unsigned());
        let mode = Mode::from_raw_mode(mode.cast_unsigned() & 0o7777);
        let path = self.path_of(at)?;
        let reply = |file| Reply::Descriptor { file, close_on_exec: flags.contains(OFlags::CLOEXEC) };
        if flags.contains(OFlags::CREATE)
            && let Some(file) = self.create_plainly(at.folder, &path, (flags, mode))?
        {
            return Ok(reply(file));
        }
        let mut attempts = 1;
        loop {
            match self.open_once(at.folder, &path, flags, mode) {
                Err(Errno::EXIST) if !flags.contains(OFlags::EXCL) && attempts < CREATE_ATTEMPTS => {
                    attempts += 1
                }
                opened => return opened.map(reply),
            }
        }
    }

    fn open_once(&self, folder: i32, path: &[u8], flags: OFlags, mode: Mode) -> Result<OwnedFd> {
        let changes = writes(flags) || flags.intersects(OFlags::CREATE | OFlags::TRUNC | UNNAMED);
        let renames = self.session.renames.load(SeqCst);
        // It may block, so it takes no lock. If a folder has moved meanwhile we look again, unless
        // the other end of a FIFO has seen us already.
        if !changes
            && let Some(file) = self.open_plainly(&self.start(folder, path)?, path, flags)?
            && (self.session.renames.load(SeqCst) == renames
                || FileType::from_raw_mode(fs::fstat(&file)?.st_mode) == FileType::Fifo)
        {
            return Ok(file);
        }
        let exclusive = flags.contains(OFlags::CREATE | OFlags::EXCL);
        let last = if exclusive || flags.contains(OFlags::NOFOLLOW) { Last::NoFollow } else { Last::Follow };
        let layout = self.session.layout.read();
        let ops = match (flags.contains(OFlags::CREATE), changes) {
            (true, _) => Ops::MKFILE | Ops::MODIFY,
            (false, true) => Ops::MODIFY,
            (false, false) if flags.contains(OFlags::DIRECTORY) => Ops::LIST,
            (false, false) => Ops::OPEN,
        };
        let place = self.resolve_for(ops, (folder, path), last)?;
        match &place.node {
            Some(node) if flags.intersects(UNNAMED) => {
                let unnamed = join(&place.path, b"#unnamed");
                self.enforce_on_file(
                    Ops::MKFILE,
                    &unnamed,
                    self.session.policy.files.decide(&unnamed, Ops::MKFILE, self.caller),
                )?;
                self.with_umask(|| fs::openat(&node.pin, ".", flags | OURS, mode))
            }
            Some(_) if exclusive => Err(Errno::EXIST),
            Some(node) => {
                let substitute = match node.file_type() {
                    FileType::Fifo => self.behind(node),
                    _ => self.device(&place, node)?,
                };
                if !changes && let Some(stand_in) = self.serve_stand_in(&place, node, flags)? {
                    return Ok(stand_in);
                }
                if let Some(draft) = self.open_unchangeable(&place, node, flags)? {
                    return Ok(draft);
                }
                self.judge_open(&place, node, flags)?;
                if writes(flags) {
                    self.require_not_memory(&place)?;
                }
                let guarded = self.guard_open(&place, node, flags)?;
                self.before_opening(&place, node, flags)?;
                let change = changes.then(|| self.changing(&place)).flatten();
                if !guarded.is_empty() {
                    let file = self.reopen(&place, node, None, OFlags::RDWR)?;
                    self.hand_over(change, &place, &file);
                    return self.draft(&place, guarded.around(file, false), flags);
                }
                // The file is pinned, and opening it may take as long as a FIFO likes.
                drop(layout);
                self.reopen(&place, node, substitute, flags)
                    .inspect(|file| self.hand_over(change.filter(|_| writes(flags)), &place, file))
            }
            None if flags.contains(OFlags::CREATE) => self.create(&place, flags, mode),
            None => Err(Errno::NOENT),
        }
    }

    fn create(&self, place: &Place, flags: OFlags, mode: Mode) -> Result<OwnedFd> {
        self.judge(place, Ops::MKFILE)?;
        if reads(flags) {
            self.enforce_on_file(Ops::OPEN, &place.path, self.verdict_on(place, Ops::OPEN, Sight::New))?;
        }
        let guarded = self.guarded(place, Ops::MKFILE)?;
        let needs_draft = writes(flags) && !guarded.is_empty();
        let ours = if needs_draft { OFlags::RDWR | OFlags::CREATE } else { flags } | OURS | OFlags::EXCL;
        let file =
            self.with_umask(|| fs::openat(self.folder_of(place), place.name.as_slice(), ours, mode))?;
        self.made(place);
        let change = self.tracker().and_then(|tracker| tracker.created(&place.path));
        self.hand_over(change.filter(|_| writes(flags)), place, &file);
        if needs_draft { self.draft(place, guarded.around(file, true), flags) } else { Ok(file) }
    }

    /// The name by which rules know `path` if no symlink is on its way, and that way from `start`.
    pub(super) fn plain_path<'p>(&self, start: &Position, path: &'p [u8]) -> Option<(Vec<u8>, &'p [u8])> {
        if self.limits.get().is_some() {
            return None;
        }
        let ordinary = |whole: &Vec<u8>| !is_within(whole, "/proc") && !is_within(whole, "/dev");
        // An absolute path would start from our root, which may not be the session's.
        let relative = path.iter().position(|&byte| byte != b'/').map_or(&b"."[..], |first| &path[first..]);
        Some((self.session.unalias(lexical(&start.path, path).filter(ordinary)?), relative))
    }

    /// The common case in one call: a read that the policy plainly allows, with no symlink on the way.
    fn open_plainly(&self, start: &Position, path: &[u8], flags: OFlags) -> Result<Option<OwnedFd>> {
        let Some((whole, relative)) = self.plain_path(start, path) else { return Ok(None) };
        let allowed = |op: Ops| self.session.policy.files.open_to_all(&whole, op) == op;
        let expected = if flags.contains(OFlags::DIRECTORY) { Ops::LIST } else { Ops::OPEN };
        if !allowed(expected) {
            return Ok(None);
        }
        // A FIFO in the overlay is not the one to wait on.
        let is_mounted = self.session.mount.as_ref().is_some_and(|mount| mount.covers(&whole));
        let hasty =
            if is_mounted && expected == Ops::OPEN { OFlags::NONBLOCK - flags } else { OFlags::empty() };
        let file = match self.open_unmarked(start, (&whole, relative), flags | OURS | hasty, Mode::empty()) {
            Ok(file) => file,
            Err(errno @ (Errno::NOENT | Errno::INTR)) => return Err(errno),
            Err(_) => return Ok(None),
        };
        let Node { pin: file, stat } = if is_mounted { self.node(file) } else { Node::new(file) }?;
        let settled = match FileType::from_raw_mode(stat.st_mode) {
            FileType::RegularFile => true,
            FileType::Fifo => !is_mounted,
            FileType::Directory if self.session.kept.is_some() => false,
            FileType::Directory => expected == Ops::LIST || allowed(Ops::LIST),
            _ => false,
        };
        if !hasty.is_empty() {
            fs::fcntl_setfl(&file, flags)?;
        }
        Ok((settled && !self.is_in_procfs(&file, &stat)?).then_some(file))
    }

    pub(super) fn judge_open(&self, place: &Place, node: &Node, flags: OFlags) -> Result<()> {
        let truncates = flags.contains(OFlags::TRUNC) && node.file_type() == FileType::RegularFile;
        match node.kind() {
            Kind::File | Kind::Symlink if flags.contains(OFlags::DIRECTORY) => return Err(Errno::NOTDIR),
            Kind::Symlink => return Err(Errno::LOOP),
            Kind::Directory if writes(flags) || flags.contains(OFlags::CREATE) => return Err(Errno::ISDIR),
            Kind::File | Kind::Directory => {}
        }
        // Opening /dev/stdin or /dev/fd/3 gains nothing over the descriptor itself.
        let (has_read, has_write) = place.held.map_or((false, false), |held| (reads(held), writes(held)));
        if reads(flags) && !has_read && node.kind() == Kind::File {
            self.judge(place, Ops::OPEN).and_then(|()| self.still_named(place))?;
        }
        let needs = [
            (reads(flags) && !has_read && node.kind() == Kind::Directory, Ops::LIST),
            (writes(flags) && !has_write, Ops::MODIFY),
            (truncates && !has_write, Ops::TRUNCATE),
        ];
        needs.into_iter().filter(|&(needed, _)| needed).try_for_each(|(_, op)| self.judge(place, op))
    }

    fn reopen(
        &self,
        place: &Place,
        node: &Node,
        substitute: Option<OwnedFd>,
        flags: OFlags,
    ) -> Result<OwnedFd> {
        if node.file_type() == FileType::Fifo && !place.is_anonymous && !flags.contains(OFlags::NONBLOCK) {
            self.call.will_block()?;
        }
        if writes(flags) || flags.contains(OFlags::TRUNC) {
            self.verify()?;
        }
        let substitute = substitute.or_else(|| self.unmarked(place, node));
        // Without O_CREAT, O_EXCL would ask for sole use of a device.
        let spent =
            if flags.contains(OFlags::CREATE) { OFlags::CREATE | OFlags::EXCL } else { OFlags::empty() };
        let flags = (flags - spent - OFlags::NOFOLLOW) | OURS;
        let name = pin_name(substitute.as_ref().unwrap_or(&node.pin));
        self.opening_in(&place.path, || fs::openat(&self.session.pinned, &name, flags, Mode::empty()))
    }

    /// Answers as `open` would. The kernel has the last word, since a lost race only misinforms
    /// the caller.
    pub(crate) fn access(&self, at: At, mode: i32) -> Result<Reply> {
        let (place, node) = self.existing(at, &self.path_of(at)?, Ops::empty())?;
        if place.is_anonymous || place.held.is_some() {
            return Ok(Reply::Continue);
        }
        let files = &self.session.policy.files;
        let read = read_op(node.kind());
        let verdicts = [
            (mode & libc::R_OK != 0 && !self.has_stand_in(&place, &node))
                .then(|| (read, self.verdict(&place, read).and(files.probe(&place.path, read, self.caller)))),
            (mode & libc::W_OK != 0).then(|| match node.kind() {
                Kind::Directory => {
                    (Ops::MKFILE, files.decide(&join(&place.path, b"#new"), Ops::MKFILE, self.caller))
                }
                _ => (Ops::MODIFY, self.verdict(&place, Ops::MODIFY)),
            }),
        ];
        let may_be_granted = |rule: &Rule| rule.asks() && self.observer().has_approver();
        // pip asks about the home folder before it makes its cache there.
        let in_part = |op: Ops, rule: &Rule| {
            op == Ops::MKFILE && rule.is_default() && files.grants_beneath(&place.path)
        };
        let objects = |rule: &Rule| (rule.objects() || rule.waived.is_some()) && !may_be_granted(rule);
        for (op, rule) in
            verdicts.into_iter().flatten().filter(|&(op, rule)| objects(rule) && !in_part(op, rule))
        {
            self.enforce(
                Act {
                    probe: rule.is_default() || !rule.objects(),
                    ..Act::new(Subject::File, op.name(), &place.path)
                },
                rule,
            )?;
        }
        Ok(Reply::Continue)
    }
}
