//! Rules with `changes`, applied to each call that can give a name another content.
//!
//! No inode that the session could write ever gets such a name: it may hold a descriptor, a mapping or
//! another link. What was judged is copied to a new inode, which only the broker has had open.

use std::io::Read;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::sync::atomic::Ordering::SeqCst;

use agentsh_base::path::{basename, join, parent, path as as_path};
use agentsh_policy::files::{FileAccess, FileTarget, Guard, Kind, Move, Ops, Sight};
use agentsh_policy::{Decision, Rule};
use agentsh_sys::procfs;
use parking_lot::ReentrantMutexGuard;
use rustix::fs::{self, Access, AtFlags, FileType, Mode, OFlags};
use rustix::io::{Errno, Result};

use super::drafts::{Original, content, finish_like, write_at};
use super::open::OURS;
use super::resolve::{Last, Node, Place};
use super::{FileBroker, SetAttr, pin_path};
use crate::caller::Act;
use crate::credentials::as_session;
use crate::interfaces::record::Subject;

/// Git may read the `config` of a folder that has one of these, whatever the folder is called.
const GIT_MARKERS: [&[u8]; 2] = [b"HEAD", b"worktrees"];
/// The start of a copy's name until it takes the place of its source.
const COPY_PREFIX: &str = ".agentsh-copy-";

/// The machine as the session's owner sees it, so that no caller gets past a guard by changing its user.
pub(crate) struct OwnerView;

impl FileAccess for OwnerView {
    fn read(&self, path: &[u8], limit: usize) -> Option<Vec<u8>> {
        as_session(|| as_path(path).is_file()).then_some(())?;
        let file = as_session(|| {
            std::fs::File::options().read(true).custom_flags(libc::O_NONBLOCK).open(as_path(path))
        });
        let mut text = Vec::new();
        file.ok()?.take(limit as u64).read_to_end(&mut text).ok().map(|_| text)
    }

    fn exists(&self, path: &[u8]) -> bool {
        as_session(|| as_path(path).symlink_metadata()).is_ok()
    }

    fn is_program(&self, path: &[u8]) -> bool {
        as_session(|| as_path(path).metadata()).is_ok_and(|it| it.is_file() && it.mode() & 0o111 != 0)
    }

    fn link_target(&self, path: &[u8]) -> Option<Vec<u8>> {
        as_session(|| as_path(path).read_link()).ok().map(|target| target.into_os_string().into_vec())
    }
}

/// The guards of one name that read its content. The others have had their say.
#[derive(Default)]
pub(super) struct Guarded<'a> {
    guards: Vec<Guard>,
    /// Keeps a folder from becoming a repository while its `config` is opened as a plain file.
    _turn: Option<ReentrantMutexGuard<'a, ()>>,
}

impl Guarded<'_> {
    pub fn is_empty(&self) -> bool {
        self.guards.is_empty()
    }

    pub fn around(self, file: OwnedFd, is_new: bool) -> Original {
        Original { file, guards: self.guards, is_new }
    }
}

/// The folder of which `path` would be the config or a hook, were that a repository by another name than `.git`.
fn git_folder(path: &[u8]) -> Option<&[u8]> {
    let folder = path.strip_suffix(b"/config").or(parent(path).strip_suffix(b"/hooks"))?;
    Some(folder).filter(|folder| !folder.ends_with(b"/.git"))
}

/// Whether the name alone shows that making this file takes more than a look at its rules.
pub(super) fn has_telling_name(path: &[u8]) -> bool {
    git_folder(path).is_some() || GIT_MARKERS.contains(&basename(path))
}

fn open_to_read(node: &Node) -> Result<OwnedFd> {
    fs::open(pin_path(&node.pin), OFlags::RDONLY | OURS, Mode::empty())
}

fn is_regular(node: &&Node) -> bool {
    node.file_type() == FileType::RegularFile
}

fn is_presets(rule: &&Rule) -> bool {
    rule.decision == Decision::Deny
        && rule.origin.built_in
        && rule.origin.line.is_some()
        && !rule.is_default()
}

impl<'a> FileBroker<'a> {
    fn is_repository(&self, folder: &[u8]) -> bool {
        GIT_MARKERS.iter().any(|marker| {
            fs::statat(&self.session.root, &join(folder, marker)[1..], AtFlags::SYMLINK_NOFOLLOW).err()
                != Some(Errno::NOENT)
        })
    }

    /// With `in_repository`, also those that it would have in a folder called `.git`.
    fn guards_of(&self, (path, sight): (&[u8], Sight<'_>), op: Ops, in_repository: bool) -> Vec<Guard> {
        let files = &self.session.policy.files;
        let mut guards = files.guards(path, op, self.caller, sight);
        if let Some(folder) = git_folder(path).filter(|_| in_repository) {
            for mut guard in
                files.guards(&[folder, b"/.git", &path[folder.len()..]].concat(), op, self.caller, sight)
            {
                if !guards.iter().any(|known| known.rule.is(&guard.rule)) {
                    guard.path = path.to_vec();
                    guards.push(guard);
                }
            }
        }
        guards
    }

    /// A rule that names a symlink on the way covers its target too.
    pub(crate) fn guards_at(&self, place: &Place, op: Ops) -> Vec<Guard> {
        let names = std::iter::once(&place.path).chain(&place.links).filter(|_| !place.is_anonymous);
        let sight = if place.node.is_some() { Sight::Named } else { Sight::New };
        let of = |path: &Vec<u8>| {
            self.guards_of((path, sight), op, git_folder(path).is_some_and(|it| self.is_repository(it)))
        };
        names.flat_map(of).collect()
    }

    fn enforce_all(
        &self,
        op: Ops,
        target: FileTarget<'_>,
        mut found: impl Iterator<Item = Rule>,
    ) -> Result<()> {
        found.try_for_each(|rule| self.enforce(Act::new(Subject::File, op.name(), target), &rule))
    }

    fn judge_names(&self, mut guards: Vec<Guard>, op: Ops, target: FileTarget<'_>) -> Result<Vec<Guard>> {
        self.enforce_all(op, target, guards.iter().filter_map(|guard| guard.by_name(&OwnerView)))?;
        guards.retain(Guard::reads_content);
        Ok(guards)
    }

    /// Judges `op` on `place` as far as its name tells. Keep the result until the name is made or opened.
    pub(super) fn guarded(&self, place: &Place, op: Ops) -> Result<Guarded<'a>> {
        if basename(&place.path).starts_with(COPY_PREFIX.as_bytes()) {
            let act = Act::new(Subject::File, op.name(), &place.path);
            return Err(self.refuse(act, "self-protection", "This name is reserved for agentsh."));
        }
        let _turn = self.enter_repository(place)?;
        Ok(Guarded { guards: self.judge_names(self.guards_at(place, op), op, (&place.path).into())?, _turn })
    }

    /// If a new entry at `place` makes its folder a repository, judges the config that lies ready there.
    pub(super) fn enter_repository(&self, place: &Place) -> Result<Option<ReentrantMutexGuard<'a, ()>>> {
        let turn = has_telling_name(&place.path).then(|| self.session.repositories.lock());
        let folder = parent(&place.path);
        if GIT_MARKERS.contains(&basename(&place.path)) && place.node.is_none() && !self.is_repository(folder)
        {
            let mut config = self.resolve(libc::AT_FDCWD, &join(folder, b"config"), Last::Entry)?;
            let [before, mut guards] =
                [false, true].map(|it| self.guards_of((&config.path, Sight::Named), Ops::MODIFY, it));
            guards.drain(..before.len());
            if config.node.is_some() {
                let (same, target) = (Place::vacant(config.path.clone()), place.path.as_slice());
                self.admit(&mut config, &same, guards, (Ops::MKFILE, target.into()))?;
            }
        }
        Ok(turn)
    }

    fn content_at(&self, place: &Place, node: Option<&Node>) -> Result<Vec<u8>> {
        let read = node.filter(is_regular).map(|node| open_to_read(node).and_then(content));
        read.transpose().map(Option::unwrap_or_default).map_err(|cause| self.cannot_judge(&place.path, cause))
    }

    fn judge_content(
        &self,
        guards: &[Guard],
        (old, new): (&[u8], &[u8]),
        act: (Ops, FileTarget<'_>),
    ) -> Result<()> {
        self.enforce_all(
            act.0,
            act.1,
            guards.iter().filter_map(|guard| guard.by_content(old, new, &OwnerView)),
        )
    }

    /// Refuses what is no regular file, since its content could not be judged.
    fn require_regular(&self, guards: &[Guard], act: (Ops, FileTarget<'_>)) -> Result<()> {
        let found = guards.iter().map(|guard| guard.saying("Only a regular file can have this name."));
        self.enforce_all(act.0, act.1, found)
    }

    /// For a symlink, a FIFO or a socket that is about to be made.
    pub(super) fn guard_special(&self, place: &Place, op: Ops) -> Result<Guarded<'a>> {
        let guarded = self.guarded(place, op)?;
        if op != Ops::MKFILE {
            self.require_regular(&guarded.guards, (op, (&place.path).into()))?;
        }
        Ok(guarded)
    }

    /// For a change of length, mode or owner by name.
    pub(super) fn guard_attributes(&self, place: &Place, node: &Node, change: SetAttr) -> Result<()> {
        let (op, length) =
            (change.op(), if let SetAttr::Length(length) = change { Some(length) } else { None });
        if node.kind() == Kind::Directory || (length.is_none() && op != Ops::CHMOD) {
            return Ok(());
        }
        let guarded = self.guarded(place, op)?;
        let Some(length) = length.filter(|_| !guarded.is_empty()) else { return Ok(()) };
        let old = self.content_at(place, Some(node))?;
        // Cut anywhere else, the content would have to stay as it is from this look until the cut.
        if length == 0 {
            return self.judge_content(&guarded.guards, (&old, b""), (op, (&place.path).into()));
        }
        let found = guarded.guards.iter().map(|it| it.saying("This file can only be cut to nothing."));
        self.enforce_all(op, (&place.path).into(), found)
    }

    pub(super) fn guard_removal(&self, place: &Place, op: Ops) -> Result<()> {
        self.judge_removal(place, self.guards_at(place, op), (op, (&place.path).into()))
    }

    fn judge_removal(&self, place: &Place, mut guards: Vec<Guard>, act: (Ops, FileTarget<'_>)) -> Result<()> {
        guards.retain(Guard::minds_removal);
        let Some(node) = place.node.as_ref().filter(|it| it.kind() != Kind::Directory) else { return Ok(()) };
        let guards = self.judge_names(guards, act.0, act.1)?;
        if guards.is_empty() {
            return Ok(());
        }
        self.judge_content(&guards, (&self.content_followed(place, node)?, b""), act)
    }

    /// What a program that opens `place` finds there.
    fn content_followed(&self, place: &Place, node: &Node) -> Result<Vec<u8>> {
        match node.kind() {
            Kind::Symlink => {
                let target = self.resolve(libc::AT_FDCWD, &place.path, Last::Follow).ok();
                self.content_at(place, target.and_then(|it| it.node).as_ref())
            }
            _ => self.content_at(place, Some(node)),
        }
    }

    /// Judges the file at `from` as the new content of `to`, and puts a copy of what was judged in its place.
    fn admit(
        &self,
        from: &mut Place,
        to: &Place,
        guards: Vec<Guard>,
        act: (Ops, FileTarget<'_>),
    ) -> Result<()> {
        let Some(node) = from.node.as_ref().filter(|it| it.kind() != Kind::Directory) else { return Ok(()) };
        if guards.is_empty() || !is_regular(&node) {
            return self.require_regular(&guards, act);
        }
        let old = to.node.as_ref().map(|there| self.content_followed(to, there)).transpose()?;
        let (old, mut new) = (old.unwrap_or_default(), self.content_at(from, Some(node))?);
        let is_being_written = self.holds_for_writing(node);
        // A program may rename its file before it has flushed it.
        if is_being_written && new.is_empty() {
            new.clone_from(&old);
        }
        self.judge_content(&guards, (&old, &new), act)?;
        let copy = self.place_copy((&from.path, node), &new, from, fs::RenameFlags::empty())?;
        let pin = fs::open(pin_path(&copy), OFlags::PATH | OURS, Mode::empty())?;
        if is_being_written {
            self.hand_over(self.changing(from), from, &copy);
            self.follow(
                to,
                (open_to_read(node)?, None),
                Some(new),
                false,
                Original { file: copy, guards, is_new: false },
            )?;
        }
        from.node = Some(self.node(pin)?);
        Ok(())
    }

    /// Whether the caller has this file open for writing. What it writes later must not be lost.
    fn holds_for_writing(&self, node: &Node) -> bool {
        let thread = self.call.thread();
        procfs::numbered_entries(&format!("/proc/{thread}/fd")).into_iter().any(|number| {
            procfs::descriptor_stat(thread, number).is_ok_and(|stat| node.is(&stat))
                && procfs::descriptor_flags(thread, number).is_some_and(|it| it.intersects(OFlags::ACCMODE))
        })
    }

    /// Puts a new file at `place` that holds `bytes`, and is otherwise like `model`, which is at `source`.
    fn place_copy(
        &self,
        (source, model): (&[u8], &Node),
        bytes: &[u8],
        place: &Place,
        how: fs::RenameFlags,
    ) -> Result<OwnedFd> {
        let owner = self.tracker().and_then(|tracker| tracker.owner_of_copy(source, &place.path));
        let (folder, model) = (self.folder_of(place), fs::fstat(&model.pin)?);
        let serial = self.session.name_changes.fetch_add(2, SeqCst);
        let name = format!("{COPY_PREFIX}{}-{serial}", rustix::thread::gettid().as_raw_pid());
        self.verify()?;
        let copy = fs::openat(
            folder,
            &name,
            OFlags::RDWR | OFlags::CREATE | OFlags::EXCL | OURS,
            Mode::RUSR | Mode::WUSR,
        )?;
        let placed = write_at(&copy, bytes, 0).and_then(|()| {
            finish_like(&copy, &model, &fs::fstat(&copy)?);
            self.displace(place, || fs::renameat_with(folder, &name, folder, place.name.as_slice(), how))
        });
        placed.inspect_err(|_| {
            let _ = fs::unlinkat(folder, &name, AtFlags::empty());
        })?;
        self.made(place);
        self.tracker().zip(owner).inspect(|(tracker, owner)| tracker.copied(*owner, &place.path));
        Ok(copy)
    }

    /// For one direction of a rename that the other rules allow. `carried` is what moves along with a
    /// folder and [`Self::may_be_guarded`].
    pub(super) fn guard_move(&self, from: &mut Place, to: &Place, carried: &[Vec<u8>]) -> Result<()> {
        let Some(kind) = from.node.as_ref().map(Node::kind) else { return Ok(()) };
        if kind != Kind::Directory {
            let old_name = from.path.clone();
            let shown = FileTarget { path: &old_name, to: Some(&to.path) };
            self.judge_removal(from, self.guards_at(from, Ops::RENAME), (Ops::RENAME, shown))?;
            let guards = self.guarded(to, Ops::RENAME)?.guards;
            let is_copied = !guards.is_empty();
            self.admit(from, to, guards, (Ops::RENAME, shown))?;
            if let Some(tracker) = self.tracker().filter(|_| is_copied) {
                tracker.moving(Move { from: &from.path, to: &to.path, kind });
            }
            return Ok(());
        }
        self.enter_repository(to)?;
        carried
            .iter()
            .try_for_each(|path| self.guard_carried(path, &[&to.path, &path[from.path.len()..]].concat()))
    }

    pub(super) fn may_be_guarded(&self, object: Move<'_>) -> bool {
        let is_named = |path| git_folder(path).is_some() || self.session.policy.files.is_guarded(path);
        object.kind != Kind::Directory && (is_named(object.from) || is_named(object.to))
    }

    /// A guard that holds under both names has judged the file already.
    fn guard_carried(&self, from: &[u8], to: &[u8]) -> Result<()> {
        let came_in_repository = git_folder(from).is_some_and(|it| self.is_repository(it));
        // A folder of hooks may also move into a repository that stays.
        let in_repository = came_in_repository || git_folder(to).is_some_and(|it| self.is_repository(it));
        let before = self.guards_of((from, Sight::Named), Ops::RENAME, came_in_repository);
        let after = self.guards_of((to, Sight::Carried(from)), Ops::RENAME, in_repository);
        let only = |these: &[Guard], others: &[Guard]| -> Vec<Guard> {
            let is_apart =
                |it: &&Guard| it.depends_on_place() || !others.iter().any(|other| other.rule.is(&it.rule));
            these.iter().filter(is_apart).cloned().collect()
        };
        let (left, entered) = (only(&before, &after), only(&after, &before));
        if left.is_empty() && entered.is_empty() {
            return Ok(());
        }
        let shown = FileTarget { path: from, to: Some(to) };
        let mut place = self.resolve(libc::AT_FDCWD, from, Last::Entry)?;
        self.judge_removal(&place, left, (Ops::RENAME, shown))?;
        let entered = self.judge_names(entered, Ops::RENAME, shown)?;
        self.admit(&mut place, &Place::vacant(to.to_vec()), entered, (Ops::RENAME, shown))
    }

    /// For a hard link that the other rules allow. `None` if a copy has been made in its stead.
    pub(super) fn guard_link(
        &self,
        (from, node): (&Place, &Node),
        to: &Place,
    ) -> Result<Option<[Guarded<'a>; 2]>> {
        let shown = FileTarget { path: &from.path, to: Some(&to.path) };
        let (source, destination) = (self.guarded_source(from)?, self.guarded(to, Ops::LINK)?);
        let act = (Ops::LINK, shown);
        if (source.is_empty() && destination.is_empty()) || !is_regular(&node) {
            self.require_regular(&destination.guards, act)?;
            return Ok(Some([source, destination]));
        }
        let new = self.content_at(from, Some(node))?;
        self.judge_content(&destination.guards, (b"", &new), act)?;
        self.place_copy((&from.path, node), &new, to, fs::RenameFlags::NOREPLACE).map(|_| None)
    }

    /// A second name would lead around these, and around a guard that only minds the name.
    fn guarded_source(&self, place: &Place) -> Result<Guarded<'a>> {
        if basename(&place.path).starts_with(COPY_PREFIX.as_bytes()) {
            return Err(Errno::NOENT);
        }
        let _turn = has_telling_name(&place.path).then(|| self.session.repositories.lock());
        let mut guards = self.guards_at(place, Ops::MODIFY);
        guards.retain(|guard| guard.reads_content() || guard.by_name(&OwnerView).is_some());
        Ok(Guarded { guards, _turn })
    }

    /// For an open of an existing file. If the result is not empty, the caller must get a draft.
    pub(super) fn guard_open(&self, place: &Place, node: &Node, flags: OFlags) -> Result<Guarded<'a>> {
        match (flags.intersects(OFlags::ACCMODE), flags.contains(OFlags::TRUNC)) {
            _ if !is_regular(&node) => {}
            (true, _) if place.is_anonymous => self.session.drafts.note_reopened(node),
            (true, _) => return self.guarded(place, Ops::MODIFY),
            (false, true) => self.guard_attributes(place, node, SetAttr::Length(0))?,
            (false, false) => {}
        }
        Ok(Guarded::default())
    }

    /// The rule of a preset by which a file of the user's can be read and not written. A deny that the user
    /// wrote, and our own protection, refuse the attempt itself.
    fn preset_refusal(&self, place: &Place, node: &Node) -> Option<&Rule> {
        let rule = Some(self.verdict(place, Ops::MODIFY)).filter(is_presets)?;
        let is_plain = is_regular(&node) && !place.is_anonymous && !place.is_deleted && place.held.is_none();
        (is_plain && self.verdict(place, Ops::OPEN).decision == Decision::Allow).then_some(rule)
    }

    /// Whether a preset guards this file, and it is as `change` would leave it. `chmod -R` and `chown -R` make
    /// such calls.
    pub(super) fn has_attributes_already(&self, place: &Place, node: &Node, change: SetAttr) -> bool {
        let is_kept = |asked: u32, now: u32| asked == u32::MAX || asked == now;
        let is_same = match change {
            SetAttr::Mode(mode) => mode.cast_unsigned() & 0o7777 == node.stat.st_mode & 0o7777,
            SetAttr::Owner(user, group) => {
                is_kept(user, node.stat.st_uid) && is_kept(group, node.stat.st_gid)
            }
            _ => false,
        };
        let is_owner = || [0, node.stat.st_uid].contains(&rustix::process::geteuid().as_raw());
        is_same && is_presets(&self.verdict(place, change.op())) && is_owner()
    }

    /// Formatters open each file for reading and writing, and leave most as they are.
    pub(super) fn open_unchangeable(
        &self,
        place: &Place,
        node: &Node,
        flags: OFlags,
    ) -> Result<Option<OwnedFd>> {
        let asked = flags & (OFlags::ACCMODE | OFlags::TRUNC | OFlags::APPEND | OFlags::DIRECTORY);
        let Some(rule) = (asked == OFlags::RDWR).then(|| self.preset_refusal(place, node)).flatten() else {
            return Ok(None);
        };
        fs::accessat(fs::CWD, pin_path(&node.pin), Access::WRITE_OK, AtFlags::EACCESS)?;
        let guards = vec![Guard::against_any_change(rule, &place.path)];
        self.draft(place, Original { file: open_to_read(node)?, guards, is_new: false }, flags).map(Some)
    }

    /// Whether this rename would replace such a file by its equal, as `sed -i` does where nothing matches.
    pub(super) fn replaces_with_equal(&self, from: &Place, to: &Place) -> bool {
        let Some((source, target)) = from.node.as_ref().filter(is_regular).zip(to.node.as_ref()) else {
            return false;
        };
        let read = |node| open_to_read(node).and_then(content).ok();
        self.preset_refusal(to, target).is_some()
            && !source.is(&target.stat)
            && [Ops::OPEN, Ops::RENAME, Ops::UNLINK].iter().all(|&op| self.verdict(from, op).permits())
            && read(source).is_some_and(|bytes| Some(bytes) == read(target))
    }
}
