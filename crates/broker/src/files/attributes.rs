//! Calls that change a file's length, mode, owner, times or extended attributes.

use std::os::fd::AsFd;

use agentsh_ownership as ownership;
use agentsh_policy::files::{Kind, Ops};
use agentsh_sys as sys;
use rustix::fs::{self, AtFlags, FileType, Gid, Mode, OFlags, Timespec, Timestamps, Uid, XattrFlags};
use rustix::io::{Errno, Result};

use super::resolve::Node;
use super::{At, FileBroker, pin_name, pin_path};
use crate::call::Reply;

const MAX_ATTRIBUTE_NAME: usize = 256;
const MAX_ATTRIBUTE_VALUE: u64 = 65_536;

#[derive(Debug, Clone, Copy)]
#[cfg_attr(not(target_arch = "x86_64"), expect(dead_code, reason = "only old calls use the first two"))]
pub enum TimeFormat {
    Seconds,
    Microseconds,
    Nanoseconds,
}

/// The `u64`s other than a length are addresses in the caller.
#[derive(Debug, Clone, Copy)]
pub enum SetAttr {
    Length(u64),
    Mode(i32),
    Owner(u32, u32),
    Times(u64, TimeFormat),
    SetAttribute { name: u64, value: u64, size: u64, flags: i32 },
    RemoveAttribute { name: u64 },
}

impl SetAttr {
    pub(super) fn op(self) -> Ops {
        match self {
            Self::Length(_) => Ops::TRUNCATE,
            Self::Owner(..) => Ops::CHOWN,
            Self::Times(..) => Ops::TIMES,
            // Access control lists are attributes.
            Self::Mode(_) | Self::SetAttribute { .. } | Self::RemoveAttribute { .. } => Ops::CHMOD,
        }
    }
}

impl FileBroker<'_> {
    pub(crate) fn change(&self, at: At, change: SetAttr) -> Result<Reply> {
        let created = at.path.is_none().then(|| self.just_created(at.folder, change)).flatten();
        let is_new = created.is_some();
        let (node, _own_change) = match created {
            Some(node) => (node, None),
            None => match self.file_to_change(at, change)? {
                Some(found) => found,
                None => return Ok(Reply::DONE),
            },
        };
        // Going through the mount would cost several requests, but an older file's attributes are kept there.
        if let (SetAttr::Mode(_) | SetAttr::Owner(..) | SetAttr::Times(..), Some(mount)) =
            (change, self.mount_of(&node))
            && is_new
            && let Some(pin) = self.behind(&node)
        {
            self.apply(&Node { pin, stat: node.stat }, change)?;
            mount.overlay.changed(node.stat.st_ino);
            return Ok(Reply::DONE);
        }
        self.apply(&node, change).map(|()| Reply::DONE)
    }

    /// `None` if there is nothing to do.
    fn file_to_change(
        &self,
        at: At,
        change: SetAttr,
    ) -> Result<Option<(Node, Option<ownership::ChangeGuard<'_>>)>> {
        let op = change.op();
        let _layout = self.session.layout.read();
        let (place, node) = self.existing(at, &self.path_of(at)?, op)?;
        if self.has_attributes_already(&place, &node, change) {
            return Ok(None);
        }
        self.judge(&place, op)?;
        self.guard_attributes(&place, &node, change)?;
        self.device(&place, &node)?;
        self.verify()?;
        match change {
            SetAttr::Length(length) => self.before_truncation(&place, &node, length)?,
            _ => self.before_attributes(&place, &node)?,
        }
        let own_change =
            matches!(change, SetAttr::Length(_) | SetAttr::Times(..)).then(|| self.changing(&place));
        Ok(Some((node, own_change.flatten())))
    }

    fn apply(&self, node: &Node, change: SetAttr) -> Result<()> {
        let (pinned, name) = (&self.session.pinned, pin_name(&node.pin));
        // The calls that take only a descriptor are quicker, but not on every host.
        let or_by_name = |outcome: Result<()>, by_name: &dyn Fn() -> Result<()>| match outcome {
            Err(Errno::BADF | Errno::INVAL | Errno::NOSYS | Errno::NOENT | Errno::PERM) => by_name(),
            outcome => outcome,
        };
        let attribute = |address: u64| self.string(address, MAX_ATTRIBUTE_NAME, Errno::RANGE);
        match change {
            SetAttr::Length(length) => match node.file_type() {
                FileType::RegularFile => fs::ftruncate(
                    fs::openat(pinned, name, OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty())?,
                    length,
                ),
                FileType::Directory => Err(Errno::ISDIR),
                _ => Err(Errno::INVAL),
            },
            SetAttr::Mode(_) if node.kind() == Kind::Symlink => Err(Errno::OPNOTSUPP),
            SetAttr::Mode(mode) => {
                let mode = Mode::from_raw_mode(mode.cast_unsigned());
                let by_name = || fs::chmodat(pinned, &name, mode, AtFlags::empty());
                or_by_name(sys::files::set_mode(node.pin.as_fd(), mode), &by_name)
            }
            SetAttr::Owner(user, group) => {
                let (user, group) = (
                    (user != u32::MAX).then(|| Uid::from_raw(user)),
                    (group != u32::MAX).then(|| Gid::from_raw(group)),
                );
                let by_name = || fs::chownat(pinned, &name, user, group, AtFlags::empty());
                or_by_name(fs::chownat(&node.pin, "", user, group, AtFlags::EMPTY_PATH), &by_name)
            }
            SetAttr::Times(address, format) => {
                let times = self.times(address, format)?;
                let by_name = || fs::utimensat(pinned, &name, &times, AtFlags::empty());
                or_by_name(fs::utimensat(&node.pin, "", &times, AtFlags::EMPTY_PATH), &by_name)
            }
            SetAttr::SetAttribute { size, .. } if size > MAX_ATTRIBUTE_VALUE => Err(Errno::TOOBIG),
            SetAttr::SetAttribute { name, value, size, flags } => {
                let flags = XattrFlags::from_bits_retain(flags.cast_unsigned());
                fs::setxattr(pin_path(&node.pin), attribute(name)?, &self.bytes(value, size as usize)?, flags)
            }
            SetAttr::RemoveAttribute { name } => fs::removexattr(pin_path(&node.pin), attribute(name)?),
        }
    }

    fn times(&self, address: u64, format: TimeFormat) -> Result<Timestamps> {
        let [accessed, access_fraction, modified, modify_fraction] = match format {
            _ if address == 0 => [0, fs::UTIME_NOW, 0, fs::UTIME_NOW],
            TimeFormat::Nanoseconds => self.words(address)?.map(u64::cast_signed),
            TimeFormat::Seconds => self
                .words(address)
                .map(|[accessed, modified]| [accessed, 0, modified, 0])?
                .map(u64::cast_signed),
            TimeFormat::Microseconds => match self.words(address)?.map(u64::cast_signed) {
                [accessed, first @ 0..1_000_000, modified, second @ 0..1_000_000] => {
                    [accessed, first * 1000, modified, second * 1000]
                }
                _ => return Err(Errno::INVAL),
            },
        };
        Ok(Timestamps {
            last_access: Timespec { tv_sec: accessed, tv_nsec: access_fraction },
            last_modification: Timespec { tv_sec: modified, tv_nsec: modify_fraction },
        })
    }
}
