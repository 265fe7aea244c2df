//! The table from the kernel's requests to the workspace, and from its results to replies.

use std::ffi::OsStr;
use std::os::fd::BorrowedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{SystemTime, UNIX_EPOCH};

use agentsh_base::files::time;
use agentsh_policy::files::Ops;
use agentsh_sys as sys;
use fuser::{
    AccessFlags, BsdFileFlags, CopyFileRangeFlags, FileAttr, FileHandle, FopenFlags, Generation, INodeNo,
    InitFlags, KernelConfig, LockOwner, OpenFlags, Owner, ReplyAttr, ReplyCreate, ReplyData,
    ReplyDirectoryPlus, ReplyEmpty, ReplyEntry, ReplyLock, ReplyLseek, ReplyOpen, ReplyStatfs, ReplyWrite,
    ReplyXattr, Request, RequestId, TimeOrNow, WriteFlags,
};
use rustix::fs::{self, FileType, Mode, OFlags, SeekFrom, Stat, Timespec, Timestamps, XattrFlags};
use rustix::io::{Errno, Result};

use crate::attributes::AttrChanges;
use crate::files::OpenedFile;
use crate::locks::{LockRange, lock_whole};
use crate::nodes::{Known, Name};
use crate::rules::Judge;
use crate::tree::file_type;
use crate::workspace::Workspace;

const MAX_WRITE: u32 = 1 << 20;
/// Allows the real folder to be on overlayfs, as in a container.
const STACK_DEPTH: u32 = 2;

pub struct FuseHandler(pub Arc<Workspace>);

/// Sends the error, or else what the closure makes of the value.
macro_rules! answer {
    ($reply:ident, $outcome:expr, |$value:pat_param| $send:expr) => {
        match $outcome {
            Ok($value) => $send,
            Err(errno) => $reply.error(fuser::Errno::from_i32(Errno::raw_os_error(errno))),
        }
    };
    ($reply:ident, $outcome:expr) => {
        answer!($reply, $outcome, |()| $reply.ok())
    };
}

fn timespec(time: Option<TimeOrNow>) -> Timespec {
    let since = |later: SystemTime, earlier| Timespec::try_from(later.duration_since(earlier).ok()?).ok();
    match time {
        None => Timespec { tv_sec: 0, tv_nsec: fs::UTIME_OMIT },
        Some(TimeOrNow::Now) => Timespec { tv_sec: 0, tv_nsec: fs::UTIME_NOW },
        Some(TimeOrNow::SpecificTime(time)) => since(time, UNIX_EPOCH)
            .or_else(|| Timespec::default().checked_sub(since(UNIX_EPOCH, time)?))
            .unwrap_or_default(),
    }
}

fn attributes(id: u64, stat: &Stat) -> FileAttr {
    FileAttr {
        ino: INodeNo(id),
        size: stat.st_size.cast_unsigned(),
        blocks: stat.st_blocks.cast_unsigned(),
        atime: time(stat.st_atime, stat.st_atime_nsec),
        mtime: time(stat.st_mtime, stat.st_mtime_nsec),
        ctime: time(stat.st_ctime, stat.st_ctime_nsec),
        crtime: UNIX_EPOCH,
        kind: match file_type(stat) {
            FileType::Directory => fuser::FileType::Directory,
            FileType::Symlink => fuser::FileType::Symlink,
            FileType::Fifo => fuser::FileType::NamedPipe,
            FileType::Socket => fuser::FileType::Socket,
            FileType::CharacterDevice => fuser::FileType::CharDevice,
            FileType::BlockDevice => fuser::FileType::BlockDevice,
            _ => fuser::FileType::RegularFile,
        },
        perm: (stat.st_mode & 0o7777) as u16,
        nlink: stat.st_nlink as u32,
        uid: stat.st_uid,
        gid: stat.st_gid,
        rdev: stat.st_rdev as u32,
        blksize: stat.st_blksize as u32,
        flags: 0,
    }
}

fn name(parent: INodeNo, name: &OsStr) -> Name {
    Name::new(parent.0, name.as_bytes())
}

fn open_flags(flags: i32) -> OFlags {
    OFlags::from_bits_retain(flags.cast_unsigned())
}

fn send_entry(reply: ReplyEntry, outcome: Result<Known>) {
    answer!(reply, outcome, |Known { id, generation, stat, ttl }| {
        reply.entry(&ttl, &attributes(id, &stat), Generation(generation))
    });
}

/// With a `room` of 0 the caller asks only for the size.
fn send_sized(reply: ReplyXattr, room: u32, outcome: Result<Vec<u8>>) {
    let fitting =
        outcome.and_then(|it| if room > 0 && it.len() > room as usize { Err(Errno::RANGE) } else { Ok(it) });
    answer!(reply, fitting, |bytes| if room == 0 {
        reply.size(bytes.len() as u32)
    } else {
        reply.data(&bytes)
    });
}

impl FuseHandler {
    /// The workspace, once this thread is on the CPU where it is wanted.
    fn here(&self) -> &Arc<Workspace> {
        self.0.shared.affinity.take();
        &self.0
    }

    fn judge(&self, request: &Request) -> Judge<'_> {
        Judge::new(&self.0, request.pid(), request.uid().zip(request.gid()))
    }

    fn create_file(&self, request: &Request, name: Name, how: (OFlags, u32, u32), reply: ReplyCreate) {
        let outcome = self.here().create(&self.judge(request), name, how, &|file| reply.open_backing(file));
        answer!(reply, outcome, |(Known { id, generation, stat, ttl }, OpenedFile { handle, backing })| {
            let (attributes, generation) = (attributes(id, &stat), Generation(generation));
            let (id, flags) = (FileHandle(handle.id), handle.flags());
            match backing {
                Some(backing) => {
                    reply.created_passthrough(&ttl, &attributes, generation, id, flags, &backing)
                }
                None => reply.created(&ttl, &attributes, generation, id, flags),
            }
        });
    }
}

impl fuser::Filesystem for FuseHandler {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> std::io::Result<()> {
        let workspace = &self.0;
        let mut wanted = InitFlags::FUSE_DO_READDIRPLUS
            | InitFlags::FUSE_DONT_MASK
            | InitFlags::FUSE_PARALLEL_DIROPS
            | InitFlags::FUSE_AUTO_INVAL_DATA
            | InitFlags::FUSE_HANDLE_KILLPRIV_V2;
        wanted.set(InitFlags::FUSE_POSIX_ACL, workspace.kernel_checks_access);
        // A held file is swapped for its copy while open, and nobody outside shares it.
        wanted.set(
            InitFlags::FUSE_PASSTHROUGH | InitFlags::FUSE_POSIX_LOCKS | InitFlags::FUSE_FLOCK_LOCKS,
            !workspace.tree.holds_changes(),
        );
        let agreed = wanted & config.capabilities();
        config.add_capabilities(agreed).map_err(|_| std::io::ErrorKind::Unsupported)?;
        let _ = config.set_max_write(MAX_WRITE);
        let passes =
            agreed.contains(InitFlags::FUSE_PASSTHROUGH) && config.set_max_stack_depth(STACK_DEPTH).is_ok();
        workspace.passthrough.store(passes, Relaxed);
        Ok(())
    }

    fn interrupt(&self, _: &Request, request: RequestId) -> std::result::Result<(), fuser::Errno> {
        self.here().locks.interrupt(request.0);
        Ok(())
    }

    fn lookup(&self, _: &Request, parent: INodeNo, last: &OsStr, reply: ReplyEntry) {
        send_entry(reply, self.here().look_up(name(parent, last)));
    }

    fn forget(&self, _: &Request, id: INodeNo, lookups: u64) {
        self.here().shared.nodes.lock().forget(id.0, lookups);
    }

    fn getattr(&self, _: &Request, id: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        answer!(reply, self.here().attributes(id.0), |(stat, ttl)| reply
            .attr(&ttl, &attributes(id.0, &stat)));
    }

    fn setattr(
        &self,
        request: &Request,
        id: INodeNo,
        mode: Option<u32>,
        user: Option<u32>,
        group: Option<u32>,
        length: Option<u64>,
        accessed: Option<TimeOrNow>,
        modified: Option<TimeOrNow>,
        _: Option<SystemTime>,
        handle: Option<FileHandle>,
        _: Option<SystemTime>,
        _: Option<SystemTime>,
        _: Option<SystemTime>,
        _: Option<BsdFileFlags>,
        _: bool,
        reply: ReplyAttr,
    ) {
        let times = accessed
            .or(modified)
            .map(|_| Timestamps { last_access: timespec(accessed), last_modification: timespec(modified) });
        let changes =
            AttrChanges { mode, owner: (user, group), length, times, handle: handle.map(|it| it.0) };
        let outcome = self.here().change(&self.judge(request), id.0, changes);
        answer!(reply, outcome, |(stat, ttl)| reply.attr(&ttl, &attributes(id.0, &stat)));
    }

    fn readlink(&self, _: &Request, id: INodeNo, reply: ReplyData) {
        answer!(reply, self.here().link_target(id.0), |target| reply.data(&target));
    }

    fn mknod(
        &self,
        request: &Request,
        parent: INodeNo,
        last: &OsStr,
        mode: u32,
        umask: u32,
        _: u32,
        _: Owner,
        reply: ReplyEntry,
    ) {
        let make = |()| self.here().make_node(&self.judge(request), name(parent, last), mode);
        send_entry(reply, sys::process::set_umask(umask).and_then(make));
    }

    fn mkdir(
        &self,
        request: &Request,
        parent: INodeNo,
        last: &OsStr,
        mode: u32,
        umask: u32,
        _: Owner,
        reply: ReplyEntry,
    ) {
        let make = |folder: BorrowedFd<'_>, last: &[u8]| {
            sys::process::set_umask(umask).and_then(|()| fs::mkdirat(folder, last, Mode::from_raw_mode(mode)))
        };
        send_entry(reply, self.here().make(&self.judge(request), (name(parent, last), Ops::MKDIR), make));
    }

    fn symlink(
        &self,
        request: &Request,
        parent: INodeNo,
        last: &OsStr,
        target: &Path,
        _: Owner,
        reply: ReplyEntry,
    ) {
        let make = |folder: BorrowedFd<'_>, last: &[u8]| fs::symlinkat(target, folder, last);
        send_entry(reply, self.here().make(&self.judge(request), (name(parent, last), Ops::SYMLINK), make));
    }

    fn link(&self, request: &Request, id: INodeNo, parent: INodeNo, last: &OsStr, reply: ReplyEntry) {
        send_entry(reply, self.here().link(&self.judge(request), id.0, name(parent, last)));
    }

    fn unlink(&self, request: &Request, parent: INodeNo, last: &OsStr, reply: ReplyEmpty) {
        answer!(reply, self.here().remove(&self.judge(request), &name(parent, last), Ops::UNLINK));
    }

    fn rmdir(&self, request: &Request, parent: INodeNo, last: &OsStr, reply: ReplyEmpty) {
        answer!(reply, self.here().remove(&self.judge(request), &name(parent, last), Ops::RMDIR));
    }

    fn rename(
        &self,
        request: &Request,
        parent: INodeNo,
        last: &OsStr,
        new_parent: INodeNo,
        new_last: &OsStr,
        flags: fuser::RenameFlags,
        _: Option<Owner>,
        reply: ReplyEmpty,
    ) {
        let (old, new) = (name(parent, last), name(new_parent, new_last));
        let flags = fs::RenameFlags::from_bits_retain(flags.bits());
        answer!(reply, self.here().rename(&self.judge(request), old, new, flags));
    }

    fn open(&self, request: &Request, id: INodeNo, flags: OpenFlags, _: bool, reply: ReplyOpen) {
        let outcome = self
            .here()
            .open(&self.judge(request), id.0, open_flags(flags.0), &|file| reply.open_backing(file));
        answer!(reply, outcome, |OpenedFile { handle, backing }| match backing {
            Some(backing) => reply.opened_passthrough(FileHandle(handle.id), handle.flags(), &backing),
            None => reply.opened(FileHandle(handle.id), handle.flags()),
        });
    }

    fn create(
        &self,
        request: &Request,
        parent: INodeNo,
        last: &OsStr,
        mode: u32,
        umask: u32,
        flags: i32,
        _: bool,
        _: Owner,
        reply: ReplyCreate,
    ) {
        self.create_file(request, name(parent, last), (open_flags(flags), mode, umask), reply);
    }

    fn tmpfile(
        &self,
        request: &Request,
        parent: INodeNo,
        mode: u32,
        umask: u32,
        flags: i32,
        _: bool,
        _: Owner,
        reply: ReplyCreate,
    ) {
        self.create_file(request, Name::new(parent.0, b""), (open_flags(flags), mode, umask), reply);
    }

    fn read(
        &self,
        _: &Request,
        _: INodeNo,
        handle: FileHandle,
        offset: u64,
        size: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        let outcome = self.here().files.get(handle.0).and_then(|handle| handle.read(offset, size));
        answer!(reply, outcome, |data| reply.data(&data));
    }

    fn write(
        &self,
        _: &Request,
        _: INodeNo,
        handle: FileHandle,
        offset: u64,
        data: &[u8],
        how: WriteFlags,
        flags: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyWrite,
    ) {
        let appends = flags.0 & libc::O_APPEND != 0 && !how.contains(WriteFlags::FUSE_WRITE_CACHE);
        let outcome = self.here().files.get(handle.0).and_then(|handle| handle.write(offset, data, appends));
        answer!(reply, outcome, |count| reply.written(count));
    }

    fn flush(&self, _: &Request, id: INodeNo, _: FileHandle, owner: LockOwner, reply: ReplyEmpty) {
        self.here().locks.flush(id.0, owner.0);
        reply.ok();
    }

    fn release(
        &self,
        _: &Request,
        _: INodeNo,
        handle: FileHandle,
        _: OpenFlags,
        _: Option<LockOwner>,
        _: bool,
        reply: ReplyEmpty,
    ) {
        self.here().release(handle.0);
        reply.ok();
    }

    fn fsync(&self, _: &Request, _: INodeNo, handle: FileHandle, data_only: bool, reply: ReplyEmpty) {
        let sync = if data_only { fs::fdatasync } else { fs::fsync };
        answer!(reply, self.here().files.get(handle.0).and_then(|handle| sync(handle.file())));
    }

    fn fallocate(
        &self,
        request: &Request,
        _: INodeNo,
        handle: FileHandle,
        offset: u64,
        length: u64,
        mode: i32,
        reply: ReplyEmpty,
    ) {
        let mode = fs::FallocateFlags::from_bits_retain(mode.cast_unsigned());
        answer!(reply, self.here().allocate(&self.judge(request), handle.0, mode, (offset, length)));
    }

    fn lseek(
        &self,
        _: &Request,
        _: INodeNo,
        handle: FileHandle,
        offset: i64,
        whence: i32,
        reply: ReplyLseek,
    ) {
        let goal = if whence == libc::SEEK_DATA { SeekFrom::Data } else { SeekFrom::Hole };
        let outcome =
            self.here().files.get(handle.0).and_then(|it| fs::seek(it.file(), goal(offset.cast_unsigned())));
        answer!(reply, outcome, |found| reply.offset(found.cast_signed()));
    }

    fn copy_file_range(
        &self,
        _: &Request,
        _: INodeNo,
        source: FileHandle,
        mut from: u64,
        _: INodeNo,
        destination: FileHandle,
        mut to: u64,
        length: u64,
        _: CopyFileRangeFlags,
        reply: ReplyWrite,
    ) {
        let outcome = self.here().files.get(source.0).and_then(|source| {
            let (destination, length) =
                (self.here().files.get(destination.0)?.file(), length.min(1 << 30) as usize);
            fs::copy_file_range(source.file(), Some(&mut from), destination, Some(&mut to), length)
        });
        answer!(reply, outcome, |count| reply.written(count as u32));
    }

    fn opendir(&self, request: &Request, id: INodeNo, _: OpenFlags, reply: ReplyOpen) {
        let outcome = self.here().open_folder(&self.judge(request), id.0);
        answer!(reply, outcome, |handle| reply.opened(FileHandle(handle), FopenFlags::empty()));
    }

    fn readdirplus(
        &self,
        _: &Request,
        id: INodeNo,
        handle: FileHandle,
        offset: u64,
        mut reply: ReplyDirectoryPlus,
    ) {
        let outcome =
            self.here().list((id.0, handle.0), offset, |next, name, Known { id, generation, stat, ttl }| {
                let name = OsStr::from_bytes(name);
                reply.add(INodeNo(*id), next, name, ttl, &attributes(*id, stat), Generation(*generation))
            });
        answer!(reply, outcome);
    }

    fn releasedir(&self, _: &Request, _: INodeNo, handle: FileHandle, _: OpenFlags, reply: ReplyEmpty) {
        self.here().close_folder(handle.0);
        reply.ok();
    }

    fn fsyncdir(&self, _: &Request, id: INodeNo, _: FileHandle, _: bool, reply: ReplyEmpty) {
        answer!(reply, self.here().sync_folder(id.0));
    }

    fn statfs(&self, _: &Request, _: INodeNo, reply: ReplyStatfs) {
        answer!(reply, self.here().space(), |it| {
            let (block, name, fragment) = (it.f_bsize as u32, it.f_namemax as u32, it.f_frsize as u32);
            reply.statfs(it.f_blocks, it.f_bfree, it.f_bavail, it.f_files, it.f_ffree, block, name, fragment)
        });
    }

    fn setxattr(
        &self,
        request: &Request,
        id: INodeNo,
        name: &OsStr,
        value: &[u8],
        flags: i32,
        _: u32,
        reply: ReplyEmpty,
    ) {
        let flags = XattrFlags::from_bits_retain(flags.cast_unsigned());
        answer!(
            reply,
            self.here().annotate(&self.judge(request), id.0, |path| fs::setxattr(path, name, value, flags))
        );
    }

    fn removexattr(&self, request: &Request, id: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        answer!(reply, self.here().annotate(&self.judge(request), id.0, |path| fs::removexattr(path, name)));
    }

    fn getxattr(&self, _: &Request, id: INodeNo, name: &OsStr, room: u32, reply: ReplyXattr) {
        let mut value = vec![0; room as usize];
        let outcome = self.here().attribute(id.0, name, &mut value);
        answer!(reply, outcome, |size| if room == 0 {
            reply.size(size as u32)
        } else {
            reply.data(&value[..size])
        });
    }

    fn listxattr(&self, _: &Request, id: INodeNo, room: u32, reply: ReplyXattr) {
        send_sized(reply, room, self.here().attribute_names(id.0));
    }

    fn access(&self, _: &Request, id: INodeNo, access: AccessFlags, reply: ReplyEmpty) {
        answer!(reply, self.here().access(id.0, fs::Access::from_bits_retain(access.bits().cast_unsigned())));
    }

    fn getlk(
        &self,
        _: &Request,
        _: INodeNo,
        handle: FileHandle,
        owner: LockOwner,
        start: u64,
        end: u64,
        kind: i32,
        pid: u32,
        reply: ReplyLock,
    ) {
        let range = LockRange { owner: owner.0, pid, kind, start, end };
        let outcome =
            self.here().files.get(handle.0).and_then(|handle| self.here().locks.test(&handle, range));
        answer!(reply, outcome, |found| reply.locked(found.start, found.end, found.kind, found.pid));
    }

    fn setlk(
        &self,
        request: &Request,
        _: INodeNo,
        handle: FileHandle,
        owner: LockOwner,
        start: u64,
        end: u64,
        kind: i32,
        pid: u32,
        waits: bool,
        reply: ReplyEmpty,
    ) {
        let range = LockRange { owner: owner.0, pid, kind, start, end };
        let attempt =
            move |workspace: &Workspace| workspace.locks.set(&*workspace.files.get(handle.0)?, range);
        self.here().acquire((request.request_id().0, waits), attempt, |outcome| answer!(reply, outcome));
    }

    fn flock(
        &self,
        request: &Request,
        _: INodeNo,
        handle: FileHandle,
        _: LockOwner,
        kind: i32,
        _: u32,
        waits: bool,
        reply: ReplyEmpty,
    ) {
        let attempt = move |workspace: &Workspace| lock_whole(&*workspace.files.get(handle.0)?, kind);
        self.here().acquire((request.request_id().0, waits), attempt, |outcome| answer!(reply, outcome));
    }
}
