//! A fanotify group that is asked before a file is opened.

use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

use rustix::fs::OFlags;
use rustix::io::{Errno, Result};
use rustix::path::Arg;

use super::{Pid, check};

const EVENT_BYTES: usize = size_of::<libc::fanotify_event_metadata>();
const IGNORE: u32 = libc::FAN_MARK_ADD | libc::FAN_MARK_IGNORE | libc::FAN_MARK_EVICTABLE;

/// While one descriptor of it is open, an open on a marked mount waits for its answer.
#[derive(Debug)]
pub struct Group(pub OwnedFd);

/// An open that waits.
pub struct OpenEvent {
    /// Opened for reading, in a way that raises no event.
    pub file: OwnedFd,
    pub process: Pid,
}

impl Group {
    /// It needs `CAP_SYS_ADMIN`, and Linux 6.0, before which a folder's mark could count for its files too.
    pub fn new() -> Result<Self> {
        // The kernel allows an open for which a limited queue has no room.
        let unlimited = libc::FAN_UNLIMITED_QUEUE | libc::FAN_UNLIMITED_MARKS;
        let flags = libc::FAN_CLASS_CONTENT | libc::FAN_CLOEXEC | libc::FAN_NONBLOCK | unlimited;
        let for_events = (OFlags::RDONLY | OFlags::CLOEXEC | OFlags::LARGEFILE).bits();
        // SAFETY: no memory is passed.
        let number = check(unsafe { libc::fanotify_init(flags, for_events) })?;
        // SAFETY: the kernel has just made this descriptor, and nothing else knows it.
        let group = Self(unsafe { OwnedFd::from_raw_fd(number as RawFd) });
        // The kernel checks the flags before it looks for the file.
        match group.mark(IGNORE, libc::FAN_OPEN_PERM, rustix::fs::CWD, Some(c"")) {
            Err(Errno::NOENT) => Ok(group),
            _ => Err(Errno::NOSYS),
        }
    }

    fn mark(&self, flags: u32, mask: u64, at: BorrowedFd<'_>, name: Option<&std::ffi::CStr>) -> Result<()> {
        let name = name.map_or(std::ptr::null(), std::ffi::CStr::as_ptr);
        // SAFETY: the name is null, or a string that outlives the call.
        check(unsafe { libc::fanotify_mark(self.0.as_raw_fd(), flags, mask, at.as_raw_fd(), name) }).map(drop)
    }

    /// Has every open on the mount of `pin`, which may be `O_PATH`, wait for an answer.
    pub fn mark_mount(&self, pin: BorrowedFd<'_>) -> Result<()> {
        let (flags, mask) =
            (libc::FAN_MARK_ADD | libc::FAN_MARK_MOUNT, libc::FAN_OPEN_PERM | libc::FAN_ONDIR);
        format!("/proc/self/fd/{}", pin.as_raw_fd())
            .into_with_c_str(|path| self.mark(flags, mask, rustix::fs::CWD, Some(path)))
    }

    /// Lets a regular file be opened unasked until it is written to. With no name, `at` is the file.
    pub fn pass_file(&self, at: BorrowedFd<'_>, name: Option<&std::ffi::CStr>) -> Result<()> {
        self.mark(IGNORE | libc::FAN_MARK_DONT_FOLLOW, libc::FAN_OPEN_PERM, at, name)
    }

    /// Lets a folder be opened unasked, but not what is in it. `folder` may be `O_PATH`.
    pub fn pass_folder(&self, folder: BorrowedFd<'_>) -> Result<()> {
        // The kernel insists on this flag for a folder, which is never written to.
        let flags = IGNORE | libc::FAN_MARK_IGNORED_SURV_MODIFY | libc::FAN_MARK_ONLYDIR;
        self.mark(flags, libc::FAN_OPEN_PERM | libc::FAN_ONDIR, folder, Some(c"."))
    }

    /// Takes the marks off all files and folders, and leaves those on mounts.
    pub fn pass_nothing(&self) -> Result<()> {
        self.mark(libc::FAN_MARK_FLUSH, 0, rustix::fs::CWD, None)
    }

    /// The kernel itself refuses an open whose event it cannot deliver.
    pub fn events(&self) -> Result<Vec<OpenEvent>> {
        let mut buffer = [0; 32 * EVENT_BYTES];
        let length = rustix::io::read(&self.0, &mut buffer)?;
        let event = |bytes: &[u8; EVENT_BYTES]| {
            // SAFETY: any bytes of this length are such a structure, and this group's events have no more.
            let event = unsafe { bytes.as_ptr().cast::<libc::fanotify_event_metadata>().read_unaligned() };
            let number = Some(event.fd).filter(|&number| number >= 0)?;
            // SAFETY: the kernel has just made this descriptor, and nothing else knows it.
            Some(OpenEvent { file: unsafe { OwnedFd::from_raw_fd(number) }, process: event.pid })
        };
        Ok(buffer[..length].as_chunks().0.iter().filter_map(event).collect())
    }

    /// `file` is that of an [`OpenEvent`]. A refused open fails with `EPERM`.
    pub fn answer(&self, file: BorrowedFd<'_>, allows: bool) -> Result<()> {
        let verdict = if allows { libc::FAN_ALLOW } else { libc::FAN_DENY };
        let response = [file.as_raw_fd().to_ne_bytes(), verdict.to_ne_bytes()];
        rustix::io::write(&self.0, response.as_flattened()).map(drop)
    }
}

/// Makes a mount private, so that nothing spreads into it, and its device nodes useless unless `keeps_devices`.
pub fn seal_mount(mount: BorrowedFd<'_>, keeps_devices: bool) -> Result<()> {
    let attributes = libc::mount_attr {
        attr_set: if keeps_devices { 0 } else { libc::MOUNT_ATTR_NODEV },
        attr_clr: 0,
        propagation: libc::MS_PRIVATE,
        userns_fd: 0,
    };
    let (number, size) = (mount.as_raw_fd(), size_of_val(&attributes));
    // SAFETY: the kernel reads the empty string and the one structure.
    check(unsafe {
        libc::syscall(
            libc::SYS_mount_setattr,
            number,
            c"".as_ptr(),
            libc::AT_EMPTY_PATH,
            &raw const attributes,
            size,
        )
    })
    .map(drop)
}
