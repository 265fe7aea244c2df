//! Soft-delete, for files that are not in the overlay. That keeps its own.

use std::os::fd::AsFd;
use std::sync::Arc;

use agentsh_policy::Rule;
use agentsh_policy::files::{Kind, Ops};
use agentsh_quarantine::{Batch, DirEntryRef, Error, Intent, Renamed, TRASH_PREFIX, Token};
use agentsh_sys as sys;
use rustix::fs::{self, AtFlags, FileType, OFlags, RenameFlags, Stat};
use rustix::io::{Errno, Result};
use rustix::thread::CapabilitySet;

use super::resolve::{Node, Place};
use super::{At, FileBroker};
use crate::call::Reply;
use crate::credentials::{Assumed, as_session};

const MAX_LISTING: u32 = 64 << 10;
/// Where a `linux_dirent64` has its length and its name.
const LENGTH_AT: usize = 16;
const NAME_AT: usize = 19;

impl FileBroker<'_> {
    /// Notes that the command has made what is now at `place`, so that it can be told for scratch.
    pub(super) fn made(&self, place: &Place) {
        let look = || fs::statat(self.folder_of(place), place.name.as_slice(), AtFlags::SYMLINK_NOFOLLOW);
        self.made_at(&place.path, look);
    }

    pub(super) fn made_at(&self, path: &[u8], look: impl FnOnce() -> Result<Stat>) {
        let may_keep =
            self.session.policy.files.may_keep(path) || self.session.batches.source(path).is_some();
        if may_keep
            && !self.is_mounted(path)
            && let Ok(stat) = look()
        {
            as_session(|| self.batch().made(path, &stat));
        }
    }

    /// Notes that the command has given the file at `old` the name `new` too.
    pub(super) fn linked(&self, (old, node): (&Place, &Node), new: &Place) {
        let look = fs::statat(self.folder_of(new), new.name.as_slice(), AtFlags::SYMLINK_NOFOLLOW).ok();
        let from = self.end_of_rename(old, Some(&node.stat), node.kind());
        let to = self.end_of_rename(new, look.as_ref(), node.kind());
        if (from.is_kept || to.is_kept) && !self.is_mounted(&new.path) {
            as_session(|| self.batch().linked(from, to));
        }
    }

    /// Notes a rename that has been made.
    pub(super) fn renamed(&self, old: &Place, new: &Place, flags: RenameFlags) {
        let Some(node) = old.node.as_ref().filter(|node| node.file_type() != FileType::Socket) else {
            return;
        };
        let other = new.node.as_ref().map(|other| &other.stat);
        let from = self.end_of_rename(old, Some(&node.stat), node.kind());
        let to = self.end_of_rename(new, other, node.kind());
        if (from.is_kept || to.is_kept) && !self.is_mounted(&new.path) && !other.is_some_and(|it| node.is(it))
        {
            as_session(|| self.batch().renamed(from, to, flags.contains(RenameFlags::EXCHANGE)));
        }
    }

    fn end_of_rename<'t>(&self, place: &'t Place, stat: Option<&'t Stat>, kind: Kind) -> Renamed<'t> {
        Renamed { path: &place.path, stat, is_kept: self.keeper(&place.path, kind).is_some() }
    }

    fn is_mounted(&self, path: &[u8]) -> bool {
        self.session.mount.as_ref().is_some_and(|mount| mount.covers(path))
    }

    fn batch(&self) -> Arc<Batch> {
        self.session.batches.of(&self.session.callers.process(self.call.thread()).label())
    }

    /// The rule that keeps this file. A move takes no file out of its care.
    fn keeper(&self, path: &[u8], kind: Kind) -> Option<&Rule> {
        let files = &self.session.policy.files;
        files
            .keeper(path, kind, self.caller)
            .or_else(|| files.keeper(&self.session.batches.source(path)?, kind, self.caller))
    }

    /// Runs `keep` if what `op` destroys is to be kept here. False if it is not.
    fn keep(
        &self,
        (place, node): (&Place, &Node),
        op: Ops,
        keep: impl FnOnce(&Batch, &Stat) -> agentsh_quarantine::Result<Option<Token>>,
    ) -> Result<bool> {
        // A socket is of no use once its name has gone.
        if node.file_type() == FileType::Socket
            || place.is_anonymous
            || place.is_deleted
            || self.mount_of(node).is_some()
        {
            return Ok(false);
        }
        let Some(rule) = self.keeper(&place.path, node.kind()) else {
            return Ok(false);
        };
        let process = self.session.callers.process(self.call.thread());
        if (Ops::UNLINK | Ops::RMDIR | Ops::RENAME).contains(op) {
            self.may_remove(place, node)?;
        }
        let report =
            |rule: &Rule, token: Option<&str>| process.report(op.name(), (&place.path).into(), rule, token);
        let kept = as_session(|| keep(&self.session.batches.of(&process.label()), &node.stat));
        kept.as_ref().err().and_then(Error::of_trash).inspect(|it| report(&rule.failed_to_keep(it), None));
        kept?.inspect(|token| report(rule, Some(&token.to_string())));
        Ok(true)
    }

    fn entry_at<'t>(&'t self, place: &'t Place, stat: &'t Stat) -> DirEntryRef<'t> {
        let name = place.name.strip_suffix(b"/").unwrap_or(&place.name);
        DirEntryRef { folder: self.folder_of(place), name, path: &place.path, stat }
    }

    /// Unlinks a file or removes a folder.
    pub(super) fn discard(&self, place: &Place, node: &Node, op: Ops) -> Result<()> {
        // The kernel refuses these, each in its own way.
        let is_odd = matches!(self.entry_at(place, &node.stat).name, b"." | b"..")
            || (place.name.ends_with(b"/") && node.kind() != Kind::Directory);
        if !is_odd && self.keep((place, node), op, |batch, stat| batch.delete(self.entry_at(place, stat)))? {
            return Ok(());
        }
        let flags = if op == Ops::RMDIR { AtFlags::REMOVEDIR } else { AtFlags::empty() };
        fs::unlinkat(self.folder_of(place), place.name.as_slice(), flags)
    }

    /// Makes a rename onto `place`.
    pub(super) fn displace(&self, place: &Place, rename: impl Fn() -> Result<()>) -> Result<()> {
        let Some(node) = &place.node else { return rename() };
        let assumed = Assumed::current();
        let as_caller = || assumed.as_ref().map_or_else(&rename, |it| it.as_caller(&rename));
        let kept = self.keep((place, node), Ops::RENAME, |batch, stat| {
            batch.replace(self.entry_at(place, stat), as_caller)
        })?;
        if kept { Ok(()) } else { rename() }
    }

    pub(super) fn before_truncation(&self, place: &Place, node: &Node, length: u64) -> Result<()> {
        let shortens = length < node.stat.st_size.cast_unsigned();
        self.before(if shortens { Intent::Truncate } else { Intent::Append }, place, node)
    }

    pub(super) fn before_opening(&self, place: &Place, node: &Node, flags: OFlags) -> Result<()> {
        Intent::of(flags).map_or(Ok(()), |access| self.before(access, place, node))
    }

    /// Before a change of mode, owner, times or extended attributes.
    pub(super) fn before_attributes(&self, place: &Place, node: &Node) -> Result<()> {
        self.before(Intent::Attributes, place, node)
    }

    fn before(&self, access: Intent, place: &Place, node: &Node) -> Result<()> {
        if access != Intent::Attributes && node.file_type() != FileType::RegularFile {
            return Ok(());
        }
        let op = if access == Intent::Truncate { Ops::TRUNCATE } else { Ops::MODIFY };
        // One that the caller may not write is not about to be written.
        let is_read_only = || {
            let path = super::pin_path(&node.pin);
            place.held.is_none()
                && fs::accessat(fs::CWD, path, fs::Access::WRITE_OK, AtFlags::EACCESS).is_err()
        };
        let assumed = Assumed::current();
        let is_read_only = || assumed.as_ref().map_or_else(is_read_only, |it| it.as_caller(is_read_only));
        self.keep((place, node), op, |batch, stat| match access != Intent::Attributes && is_read_only() {
            true => Ok(None),
            false => batch.before(access, node.pin.as_fd(), &place.path, stat),
        })
        .map(drop)
    }

    /// `ftruncate`, or with no `length`, an `fallocate` that destroys content. Swapping the descriptor
    /// meanwhile gains nothing over overwriting the file.
    pub(crate) fn truncate_open(&self, number: i32, length: impl Into<Option<u64>>) -> Result<Reply> {
        let _layout = self.session.layout.read();
        let (mut place, node) = self.existing(At::descriptor(number), b"", Ops::empty())?;
        place.held = Some(fs::fcntl_getfl(&node.pin)?).filter(|flags| !flags.contains(OFlags::PATH));
        if place.held.is_none_or(|flags| flags.intersects(OFlags::ACCMODE)) {
            match length.into() {
                Some(length) => self.before_truncation(&place, &node, length)?,
                None => self.before(Intent::Write, &place, &node)?,
            }
        }
        Ok(Reply::Continue)
    }

    /// `getdents64`, where the workspace is a mount of its own and so has its trash inside. Rules keep
    /// the session out of that. This keeps programs from stumbling over it.
    pub(crate) fn list_without_trash(&self, number: i32, address: u64, room: u32) -> Result<Reply> {
        let shows_trash = |stat: &Stat| Some((stat.st_dev, stat.st_ino)) == self.session.shows_trash;
        let Some(folder) = self.descriptor_if(number, shows_trash) else { return Ok(Reply::Continue) };
        let (mut buffer, mut shown) = (vec![0; room.min(MAX_LISTING) as usize], Vec::new());
        while shown.is_empty()
            && let length @ 1.. = sys::files::read_entries(folder.as_fd(), &mut buffer)?
        {
            let mut rest = &buffer[..length];
            while let Some(&[low, high]) = rest.get(LENGTH_AT..LENGTH_AT + 2) {
                let entry;
                (entry, rest) = rest.split_at(u16::from_ne_bytes([low, high]).into());
                if !entry[NAME_AT..].starts_with(TRASH_PREFIX.as_bytes()) {
                    shown.extend(entry);
                }
            }
        }
        if !shown.is_empty() && self.call.write(address, &shown)? != shown.len() {
            return Err(Errno::FAULT);
        }
        Ok(Reply::Value(shown.len() as i64))
    }

    /// The kernel's own check, for a name that the trash is to take with the owner's rights.
    fn may_remove(&self, place: &Place, node: &Node) -> Result<()> {
        let Some(assumed) = Assumed::current() else { return Ok(()) };
        fs::accessat(
            self.folder_of(place),
            ".",
            fs::Access::WRITE_OK | fs::Access::EXEC_OK,
            AtFlags::EACCESS,
        )?;
        let folder = fs::fstat(self.folder_of(place))?;
        let is_guarded = folder.st_mode & libc::S_ISVTX != 0
            && ![folder.st_uid, node.stat.st_uid].contains(&assumed.caller.user.filesystem)
            && !assumed.caller.capabilities.contains(CapabilitySet::FOWNER);
        if is_guarded { Err(Errno::PERM) } else { Ok(()) }
    }
}
