//! Calls that add, remove or move a name in a folder.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::Ordering::SeqCst;

use agentsh_base::path::join;
use agentsh_policy::Rule;
use agentsh_policy::files::{Kind, Move, Ops, Sight};
use rustix::fs::{self, AtFlags, Dir, FileType, Mode, OFlags, RenameFlags};
use rustix::io::{Errno, Result};

use super::resolve::{Last, Place};
use super::{At, FileBroker, pin_name};
use crate::call::Reply;
use crate::caller::Act;
use crate::interfaces::record::Subject;

/// Deeper folders are not searched, and so not moved.
const MAX_DEPTH: usize = 256;

impl FileBroker<'_> {
    fn entry(&self, at: At, ops: Ops) -> Result<Place> {
        self.resolve_for(ops, (at.folder, &self.path_of(at)?), Last::Entry)
    }

    fn vacancy(&self, at: At, op: Ops) -> Result<Place> {
        Some(self.entry(at, op)?).filter(|place| place.node.is_none()).ok_or(Errno::EXIST)
    }

    fn changing_names(&self, change: impl FnOnce() -> Result<()>) -> Result<()> {
        self.session.name_changes.fetch_add(1, SeqCst);
        let outcome = change();
        self.session.name_changes.fetch_add(1, SeqCst);
        outcome
    }

    pub(crate) fn make_directory(&self, at: At, mode: i32) -> Result<Reply> {
        let _layout = self.session.layout.read();
        let place = self.vacancy(at, Ops::MKDIR)?;
        self.judge(&place, Ops::MKDIR)?;
        let _turn = self.enter_repository(&place)?;
        let mode = Mode::from_raw_mode(mode.cast_unsigned());
        self.with_umask(|| fs::mkdirat(self.folder_of(&place), place.name.as_slice(), mode))?;
        self.owns_new(&place, true);
        self.made(&place);
        Ok(Reply::DONE)
    }

    pub(crate) fn make_node(&self, at: At, mode: i32) -> Result<Reply> {
        let mode = mode.cast_unsigned();
        let file_type = match FileType::from_raw_mode(mode) {
            _ if mode & libc::S_IFMT == 0 => FileType::RegularFile,
            file_type @ (FileType::RegularFile | FileType::Fifo | FileType::Socket) => file_type,
            FileType::Unknown | FileType::Symlink => return Err(Errno::INVAL),
            _ => return Err(Errno::PERM),
        };
        let _layout = self.session.layout.read();
        let op = if file_type == FileType::RegularFile { Ops::MKFILE } else { Ops::MKNOD };
        let place = self.vacancy(at, op)?;
        self.judge(&place, op)?;
        let _guarded = self.guard_special(&place, op)?;
        let make = || {
            fs::mknodat(
                self.folder_of(&place),
                place.name.as_slice(),
                file_type,
                Mode::from_raw_mode(mode),
                0,
            )
        };
        self.with_umask(make)?;
        self.owns_new(&place, false);
        self.made(&place);
        Ok(Reply::DONE)
    }

    pub(crate) fn make_symlink(&self, target: u64, at: At) -> Result<Reply> {
        let target = self.path(target)?;
        let _layout = self.session.layout.read();
        let place = self.vacancy(at, Ops::SYMLINK)?;
        let _guarded = self.guard_special(&place, Ops::SYMLINK)?;
        self.enforce_on_file(
            Ops::SYMLINK,
            &place.path,
            self.session.policy.files.symlink(&place.path, self.caller),
        )?;
        self.verify()?;
        fs::symlinkat(target, self.folder_of(&place), place.name.as_slice())?;
        self.owns_new(&place, false);
        self.made(&place);
        Ok(Reply::DONE)
    }

    pub(crate) fn remove(&self, at: At, flags: i32) -> Result<Reply> {
        let _layout = self.session.layout.read();
        let place = self.entry(at, if flags == 0 { Ops::UNLINK } else { Ops::RMDIR })?;
        let node = place.node.as_ref().ok_or(Errno::NOENT)?;
        let op = match (flags, node.kind() == Kind::Directory) {
            (0, false) => Ops::UNLINK,
            (libc::AT_REMOVEDIR, true) => Ops::RMDIR,
            (0, true) => return Err(Errno::ISDIR),
            (libc::AT_REMOVEDIR, false) => return Err(Errno::NOTDIR),
            _ => return Err(Errno::INVAL),
        };
        self.judge(&place, op)?;
        self.guard_removal(&place, op)?;
        self.verify()?;
        self.require_unmounted(&place)?;
        self.changing_names(|| self.discard(&place, node, op)).map(|()| Reply::DONE)
    }

    pub(crate) fn link(&self, mut from: At, to: At) -> Result<Reply> {
        if from.flags & !(libc::AT_SYMLINK_FOLLOW | libc::AT_EMPTY_PATH) != 0 {
            return Err(Errno::INVAL);
        }
        // This call alone has a flag for following, and not one against.
        from.flags ^= if from.flags & libc::AT_SYMLINK_FOLLOW == 0 {
            libc::AT_SYMLINK_NOFOLLOW
        } else {
            libc::AT_SYMLINK_FOLLOW
        };
        let _layout = self.session.layout.read();
        let (old, node) = self.existing(from, &self.path_of(from)?, Ops::empty())?;
        let new = self.vacancy(to, Ops::LINK)?;
        if old.is_anonymous {
            return Err(Errno::XDEV);
        }
        // With no link left, the kernel itself takes only a file from O_TMPFILE.
        if node.stat.st_nlink > 0 {
            self.still_named(&old)?;
        }
        let files = &self.session.policy.files;
        let object = Move { from: &old.path, to: &new.path, kind: node.kind() };
        let is_unnamed = node.stat.st_nlink == 0;
        let sight = if is_unnamed { Sight::New } else { self.sight(&old.path, Some(&node)) };
        let rule = &files.link_on(object, self.caller, sight).unredirected();
        // The link would only make a file writable that no rule mentions, or open up one that is the
        // session's own only for now. Tools that are told "another device" copy instead, which is allowed.
        let may_copy = (rule.is_default()
            || files.is_conditional(rule) && self.verdict(&old, Ops::MODIFY).permits())
            && self.verdict(&old, Ops::OPEN).permits()
            && self.verdict(&new, Ops::MKFILE).permits();
        let act = Act { probe: may_copy, ..Act::new(Subject::File, Ops::LINK.name(), object) };
        self.enforce(act, rule).map_err(|errno| if may_copy { Errno::XDEV } else { errno })?;
        self.change.get_or_init(|| (Ops::LINK, new.path.clone(), None));
        let Some(_guarded) = self.guard_link((&old, &node), &new)? else { return Ok(Reply::DONE) };
        self.verify()?;
        self.tracker().filter(|_| !is_unnamed).inspect(|tracker| tracker.moving(object));
        let (pinned, folder, name) = (&self.session.pinned, self.folder_of(&new), new.name.as_slice());
        self.changing_names(|| {
            fs::linkat(pinned, pin_name(&node.pin), folder, name, AtFlags::SYMLINK_FOLLOW)
        })?;
        if let (true, Some(tracker), Some(inode)) = (is_unnamed, self.tracker(), self.real_inode(&node)) {
            tracker.named(&new.path, inode);
        }
        self.linked((&old, &node), &new);
        Ok(Reply::DONE)
    }

    pub(crate) fn rename(&self, from: At, to: At, flags: i32) -> Result<Reply> {
        let flags = RenameFlags::from_bits_retain(flags.cast_unsigned());
        if !(RenameFlags::NOREPLACE | RenameFlags::EXCHANGE).contains(flags) {
            return Err(Errno::INVAL);
        }
        let _layout = self.session.layout.write();
        let (mut old, mut new) = (self.entry(from, Ops::RENAME)?, self.entry(to, Ops::RENAME | Ops::MKFILE)?);
        if old.node.is_some() && new.node.is_some() && flags.contains(RenameFlags::NOREPLACE) {
            return Err(Errno::EXIST);
        }
        if let (true, Some(node)) = (flags.is_empty() && self.replaces_with_equal(&old, &new), &old.node) {
            return self.changing_names(|| self.discard(&old, node, Ops::UNLINK)).map(|()| Reply::DONE);
        }
        let carried = self.judge_move(&old, &new)?;
        self.guard_move(&mut old, &new, &carried)?;
        if flags.contains(RenameFlags::EXCHANGE) {
            let carried = self.judge_move(&new, &old)?;
            self.guard_move(&mut new, &old, &carried)?;
        }
        self.require_unmounted(&old).and(self.require_unmounted(&new))?;
        self.verify()?;
        // Counted on both sides, so that a reader that overlaps this in any way sees a change.
        self.session.renames.fetch_add(1, SeqCst);
        let (source, destination) = (self.folder_of(&old), self.folder_of(&new));
        let rename =
            || fs::renameat_with(source, old.name.as_slice(), destination, new.name.as_slice(), flags);
        // Between two names of one file, a rename does nothing.
        let is_idle = old.node.as_ref().zip(new.node.as_ref()).is_some_and(|(old, new)| old.is(&new.stat));
        let replaces = flags.is_empty() && !is_idle;
        let moved = self.changing_names(|| if replaces { self.displace(&new, rename) } else { rename() });
        moved.iter().for_each(|()| self.renamed(&old, &new, flags));
        self.session.renames.fetch_add(1, SeqCst);
        self.forget_allows(&old, &new, flags.contains(RenameFlags::EXCHANGE))?;
        moved.map(|()| Reply::DONE)
    }

    /// Returns the files in a folder that guards have yet to see.
    fn judge_move(&self, old: &Place, new: &Place) -> Result<Vec<Vec<u8>>> {
        let mut guarded = Vec::new();
        let node = old.node.as_ref().ok_or(Errno::NOENT)?;
        let object = Move { from: &old.path, to: &new.path, kind: node.kind() };
        let rule = self.session.policy.files.rename(object, new.node.is_some(), self.caller);
        self.enforce_on_file(Ops::RENAME, object, rule)?;
        self.tracker().inspect(|tracker| tracker.moving(object));
        if object.kind != Kind::Directory {
            return Ok(guarded);
        }
        let judged = match self.first_uncarried(node.pin.as_fd(), b".", object, MAX_DEPTH, &mut guarded) {
            Ok(None) => Ok(()),
            // The search has stopped there, so a grant would cover files that were never judged.
            Ok(Some(([from, to], rule))) if rule.asks() => {
                self.enforce_on_file(Ops::RENAME, Move { from: &from, to: &to, ..object }, &rule.unaskable())
            }
            Ok(Some(([from, to], rule))) => {
                self.enforce_on_file(Ops::RENAME, Move { from: &from, to: &to, ..object }, rule)
            }
            Err(cause) => Err(self.refuse(
                Act::new(Subject::File, Ops::RENAME.name(), object),
                "cannot-inspect",
                &format!("The folder could not be searched for protected files: {cause}."),
            )),
        };
        judged.map(|()| guarded)
    }

    /// Searches the folder `name` for something that may not move along with it.
    fn first_uncarried(
        &self,
        parent: BorrowedFd<'_>,
        name: &[u8],
        folder: Move<'_>,
        depth: usize,
        guarded: &mut Vec<Vec<u8>>,
    ) -> Result<Option<(BothPaths, &Rule)>> {
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let opened = fs::openat(parent, name, flags, Mode::empty())?;
        for entry in Dir::read_from(&opened)? {
            let entry = entry?;
            let name = entry.file_name().to_bytes();
            let kind = Kind::from(match entry.file_type() {
                _ if name == b"." || name == b".." => continue,
                FileType::Unknown => {
                    FileType::from_raw_mode(fs::statat(&opened, name, AtFlags::SYMLINK_NOFOLLOW)?.st_mode)
                }
                known => known,
            });
            let object = Move { from: &join(folder.from, name), to: &join(folder.to, name), kind };
            if let Some(rule) = self.session.policy.files.carry(object, self.caller) {
                return Ok(Some(([object.from.to_vec(), object.to.to_vec()], rule)));
            }
            self.tracker().inspect(|tracker| tracker.moving(object));
            guarded.extend(self.may_be_guarded(object).then(|| object.from.to_vec()));
            if kind == Kind::Directory
                && let found @ Some(_) = self.first_uncarried(
                    opened.as_fd(),
                    name,
                    object,
                    depth.checked_sub(1).ok_or(Errno::LOOP)?,
                    guarded,
                )?
            {
                return Ok(found);
            }
        }
        Ok(None)
    }
}

type BothPaths = [Vec<u8>; 2];
