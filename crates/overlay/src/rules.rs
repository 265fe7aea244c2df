//! The policy and the trash, as they apply to one request.

use std::cell::OnceCell;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use agentsh_base::path::join;
use agentsh_policy::files::{Actor, FileTarget, Kind, Move, Ops, Unjudged};
use agentsh_policy::{Decision, Rule};
use agentsh_quarantine::{Batch, Error, Intent, Renamed, Token};
use rustix::fs::{AtFlags, FileType, Gid, Stat, Uid, chownat, statat};
use rustix::io::{Errno, Result};

use crate::Requester;
use crate::tree::file_type;
use crate::workspace::Workspace;

/// Deeper folders are not searched, and so not moved.
const MAX_DEPTH: usize = 256;

/// Paths here are relative to the workspace.
pub struct Judge<'a> {
    workspace: &'a Workspace,
    thread: i32,
    /// Its user and group.
    ids: Option<(u32, u32)>,
    requester: OnceCell<Box<dyn Requester + 'a>>,
}

impl<'a> Judge<'a> {
    pub fn new(workspace: &'a Workspace, thread: u32, ids: Option<(u32, u32)>) -> Self {
        Self { workspace, thread: thread.cast_signed(), ids, requester: OnceCell::new() }
    }

    /// Gives a new file to a requester that has changed its user or group. With no `name`, it is `at` itself.
    pub fn give(&self, at: BorrowedFd<'_>, name: &[u8], stat: Stat) -> Result<Stat> {
        let Some(ids) = self.ids else { return Ok(stat) };
        let ours = || (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw());
        if ids == (stat.st_uid, stat.st_gid) || ours().0 != 0 || ids == ours() {
            return Ok(stat);
        }
        // Any other group has come from its folder.
        let group = (stat.st_gid == ours().1).then(|| Gid::from_raw(ids.1));
        let flags = AtFlags::SYMLINK_NOFOLLOW | AtFlags::EMPTY_PATH;
        chownat(at, name, Some(Uid::from_raw(ids.0)), group, flags)?;
        statat(at, name, flags)
    }

    fn requester(&self) -> &dyn Requester {
        self.requester.get_or_init(|| self.workspace.requesters.identify(self.thread)).as_ref()
    }

    fn actor(&self) -> &dyn Actor {
        self.requester()
    }

    fn real(&self, path: &[u8]) -> Vec<u8> {
        join(&self.workspace.folder, path)
    }

    fn enforce<'t>(&self, op: Ops, target: impl Into<FileTarget<'t>>, rule: &Rule) -> Result<()> {
        if !matches!(rule.decision, Decision::Allow | Decision::SoftDelete) {
            self.requester().report(op.name(), target.into(), &rule.unredirected(), None);
        }
        if rule.permits() { Ok(()) } else { Err(Errno::ACCESS) }
    }

    pub fn check(&self, path: &[u8], op: Ops) -> Result<()> {
        if self.requester().is_judged() {
            return Ok(());
        }
        let (path, files) = (self.real(path), &self.workspace.policy.files);
        let rule = match op {
            Ops::SYMLINK => files.symlink(&path, self.actor()),
            _ => files.decide(&path, op, self.actor()),
        };
        self.enforce(op, &path, rule)
    }

    /// A file that has lost its name has no rule, and only a broker can know who may have it.
    pub fn check_reached(&self, path: Option<&[u8]>, op: Ops) -> Result<()> {
        match path {
            Some(path) => self.check(path, op),
            None if self.requester().is_judged() => Ok(()),
            None => Err(Errno::ACCESS),
        }
    }

    pub fn check_link(&self, from: Option<&[u8]>, to: &[u8], stat: &Stat) -> Result<()> {
        let Some(from) = from.filter(|_| !self.requester().is_judged()) else {
            return self.check_reached(None, Ops::LINK);
        };
        let object = Move { from: &self.real(from), to: &self.real(to), kind: Kind::from(file_type(stat)) };
        self.enforce(Ops::LINK, object, self.workspace.policy.files.link(object, &Unjudged(self.actor())))
    }

    pub fn check_rename(&self, from: &[u8], to: &[u8], stat: &Stat, replaces: bool) -> Result<()> {
        if self.requester().is_judged() {
            return Ok(());
        }
        let object = Move { from: &self.real(from), to: &self.real(to), kind: Kind::from(file_type(stat)) };
        let rule = self.workspace.policy.files.rename(object, replaces, &Unjudged(self.actor()));
        self.enforce(Ops::RENAME, object, rule)?;
        if object.kind == Kind::Directory { self.check_carried(from, to, MAX_DEPTH) } else { Ok(()) }
    }

    fn check_carried(&self, from: &[u8], to: &[u8], depth: usize) -> Result<()> {
        let tree = &self.workspace.tree;
        for entry in tree.list(from)? {
            let (from, to) = (join(from, &entry.name), join(to, &entry.name));
            let kind = Kind::from(match entry.file_type {
                FileType::Unknown => file_type(&tree.stat(&from)?),
                known => known,
            });
            let object = Move { from: &self.real(&from), to: &self.real(&to), kind };
            if let Some(rule) = self.workspace.policy.files.carry(object, &Unjudged(self.actor())) {
                return self.enforce(Ops::RENAME, object, rule);
            }
            if kind == Kind::Directory {
                self.check_carried(&from, &to, depth.checked_sub(1).ok_or(Errno::ACCESS)?)?;
            }
        }
        Ok(())
    }

    fn batch(&self) -> Arc<Batch> {
        let label = self.requester().command();
        let mut commands = self.workspace.shared.commands.lock();
        if !commands.contains(&label.command) {
            commands.insert(label.command.clone());
        }
        self.workspace.batches.of(&label)
    }

    pub fn made(&self, path: &[u8], stat: &Stat) {
        let path = self.real(path);
        if !self.workspace.tree.holds_changes() && self.workspace.policy.files.may_keep(&path) {
            self.batch().made(&path, stat);
        }
    }

    /// `stat` is the file's, now that it has both names. A file from `O_TMPFILE` has no first one.
    pub fn linked(&self, from: Option<&[u8]>, to: &[u8], stat: &Stat) {
        let Some(from) = from else { return self.made(to, stat) };
        self.note_ends((from, stat), (to, Some(stat)), |batch, from, to| batch.linked(from, to));
    }

    /// Each end comes with what it held before.
    pub fn renamed(&self, from: (&[u8], &Stat), to: (&[u8], Option<&Stat>), exchanged: bool) {
        if file_type(from.1) != FileType::Socket {
            self.note_ends(from, to, |batch, from, to| batch.renamed(from, to, exchanged));
        }
    }

    fn note_ends(
        &self,
        (from, stat): (&[u8], &Stat),
        (to, other): (&[u8], Option<&Stat>),
        note: impl FnOnce(&Batch, Renamed<'_>, Renamed<'_>),
    ) {
        let (from, to) = (self.real(from), self.real(to));
        let from = Renamed { path: &from, stat: Some(stat), is_kept: self.keeper(&from, stat).is_some() };
        let to = Renamed { path: &to, stat: other, is_kept: self.keeper(&to, stat).is_some() };
        if from.is_kept || to.is_kept {
            note(&self.batch(), from, to);
        }
    }

    /// The rule that keeps the file with this real path. A move takes no file out of its care.
    fn keeper(&self, path: &[u8], stat: &Stat) -> Option<&Rule> {
        let Workspace { policy, tree, batches, .. } = self.workspace;
        // A socket is of no use once its name has gone.
        if tree.holds_changes() || file_type(stat) == FileType::Socket {
            return None;
        }
        let keeper = |path: &[u8]| policy.files.keeper(path, Kind::from(file_type(stat)), self.actor());
        keeper(path).or_else(|| keeper(&batches.source(path)?))
    }

    /// Keeps what `access` could destroy of a file that still has its name.
    pub fn before(
        &self,
        access: Intent,
        file: BorrowedFd<'_>,
        path: Option<&[u8]>,
        stat: &Stat,
    ) -> Result<()> {
        let Some(path) = path else { return Ok(()) };
        let op = if access == Intent::Truncate { Ops::TRUNCATE } else { Ops::MODIFY };
        self.keep((path, stat), op, |batch, path| batch.before(access, file, path, stat)).map(drop)
    }

    /// Runs `keep`, with the real path, if what `op` destroys is to be kept. False if it is not:
    /// no rule asks for that, or the real file is not touched.
    pub fn keep(
        &self,
        (path, stat): (&[u8], &Stat),
        op: Ops,
        keep: impl FnOnce(&Batch, &[u8]) -> agentsh_quarantine::Result<Option<Token>>,
    ) -> Result<bool> {
        let path = self.real(path);
        let Some(rule) = self.keeper(&path, stat) else { return Ok(false) };
        let report = |rule: &Rule, token: Option<&str>| {
            self.requester().report(op.name(), (&path).into(), rule, token)
        };
        let kept = keep(&self.batch(), &path);
        kept.as_ref().err().and_then(Error::of_trash).inspect(|it| report(&rule.failed_to_keep(it), None));
        kept?.inspect(|token| report(rule, Some(&token.to_string())));
        Ok(true)
    }
}
