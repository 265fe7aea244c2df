//! Loading a filter, and the ioctls of its listener.

use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, Result};

use super::check;

const SYNC_WAKE_UP: libc::c_ulong = 1;

/// Puts the calling thread under `program`.
pub fn install(program: &[u8], flags: libc::c_ulong) -> Result<i64> {
    let length = u16::try_from(program.len() / size_of::<libc::sock_filter>()).map_err(|_| Errno::INVAL)?;
    let program = libc::sock_fprog { len: length, filter: program.as_ptr().cast_mut().cast() };
    // SAFETY: the kernel copies `length` instructions, which the slice holds.
    check(unsafe {
        libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &raw const program)
    })
}

/// As [`install`]. Returns the filter's listener, and whether a call that it has received is shielded
/// from signals, as it can be since Linux 5.19.
pub fn load(program: &[u8]) -> Result<(OwnedFd, bool)> {
    let load = |flags: libc::c_ulong| install(program, libc::SECCOMP_FILTER_FLAG_NEW_LISTENER | flags);
    let (listener, is_shielded) = match load(libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV) {
        Err(Errno::INVAL) => (load(0)?, false),
        outcome => (outcome?, true),
    };
    // SAFETY: the kernel has just made this descriptor, and nothing else knows it.
    Ok((unsafe { OwnedFd::from_raw_fd(listener as RawFd) }, is_shielded))
}

/// Makes the call with which a launcher tries out a broker, offering it `file` and some memory.
pub fn trial(option: u32, way: u64, file: BorrowedFd<'_>) -> Result<OwnedFd> {
    // SAFETY: the kernel knows no such option, and a broker only reads the four bytes.
    let answer = check(unsafe {
        libc::syscall(libc::SYS_prctl, u64::from(option), way, &raw const option, i64::from(file.as_raw_fd()))
    })?;
    if answer <= 2 {
        return Err(Errno::PROTO);
    }
    // SAFETY: the broker has just made this descriptor, and nothing else knows it.
    Ok(unsafe { OwnedFd::from_raw_fd(answer as RawFd) })
}

#[derive(Debug)]
pub struct NotifyFd(OwnedFd);

impl NotifyFd {
    /// Since Linux 6.6, the CPU is handed straight between caller and broker.
    pub fn new(descriptor: OwnedFd) -> Self {
        // SAFETY: the argument is a value, not a pointer.
        unsafe { libc::ioctl(descriptor.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SET_FLAGS, SYNC_WAKE_UP) };
        Self(descriptor)
    }

    /// Fails if the host blocks a request that we need. Each is made for a call that does not exist.
    pub fn try_out(&self) -> Result<()> {
        let requests = [
            (libc::SECCOMP_IOCTL_NOTIF_ID_VALID, Errno::NOENT),
            (libc::SECCOMP_IOCTL_NOTIF_SEND, Errno::NOENT),
            (libc::SECCOMP_IOCTL_NOTIF_ADDFD, Errno::NOENT),
            // It wants its buffer zeroed, and says so before it waits.
            (libc::SECCOMP_IOCTL_NOTIF_RECV, Errno::INVAL),
        ];
        requests.into_iter().try_for_each(|(request, expected)| {
            let mut argument = [0_u64; 16];
            argument[0] = u64::MAX;
            if request == libc::SECCOMP_IOCTL_NOTIF_ADDFD {
                argument[1] = u64::from(self.0.as_raw_fd().cast_unsigned()) << 32;
            }
            // SAFETY: the buffer is larger than any of these requests' structures.
            match check(unsafe { libc::ioctl(self.0.as_raw_fd(), request, &raw mut argument) }) {
                Err(errno) if errno == expected => Ok(()),
                outcome => Err(outcome.err().unwrap_or(Errno::PROTO)),
            }
        })
    }

    pub fn receive(&self) -> Result<libc::seccomp_notif> {
        let data = libc::seccomp_data { nr: 0, arch: 0, instruction_pointer: 0, args: [0; 6] };
        let mut notification = libc::seccomp_notif { id: 0, pid: 0, flags: 0, data };
        // SAFETY: the request's number encodes the size of the structure that the kernel fills.
        check(unsafe {
            libc::ioctl(self.0.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_RECV, &raw mut notification)
        })?;
        Ok(notification)
    }

    pub fn is_waiting(&self, id: u64) -> bool {
        // SAFETY: the kernel reads one u64, and `id` outlives the call.
        retry(|| unsafe {
            libc::ioctl(self.0.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_ID_VALID, &raw const id)
        })
        .is_ok()
    }

    /// True once no process is left under the filter.
    pub fn is_deserted(&self) -> bool {
        self.reports(PollFlags::HUP)
    }

    /// Whether a call waits that nobody has received.
    pub fn has_backlog(&self) -> bool {
        self.reports(PollFlags::IN)
    }

    fn reports(&self, event: PollFlags) -> bool {
        let mut watched = [PollFd::new(&self.0, PollFlags::IN)];
        poll(&mut watched, Some(&Timespec::default())).is_ok() && watched[0].revents().contains(event)
    }

    /// Ends the call with a value, or with the error whose number is `error`.
    pub fn answer(&self, id: u64, value: i64, error: i32) -> bool {
        self.send(libc::seccomp_notif_resp { id, val: value, error: -error, flags: 0 })
    }

    pub fn let_continue(&self, id: u64) -> bool {
        self.send(libc::seccomp_notif_resp {
            id,
            val: 0,
            error: 0,
            flags: libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32,
        })
    }

    /// False if the caller is no longer waiting.
    fn send(&self, response: libc::seccomp_notif_resp) -> bool {
        // SAFETY: the kernel reads the one structure.
        retry(|| unsafe {
            libc::ioctl(self.0.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SEND, &raw const response)
        })
        .is_ok()
    }

    /// Ends the call with a new descriptor of the caller's for `file`.
    pub fn answer_with(&self, id: u64, file: BorrowedFd<'_>, close_on_exec: bool) -> Result<()> {
        match self.add(id, file, libc::SECCOMP_ADDFD_FLAG_SEND, 0, close_on_exec) {
            // Before Linux 5.14 adding and answering are two steps.
            Err(Errno::INVAL) => self
                .add(id, file, 0, 0, close_on_exec)
                .and_then(|number| self.answer(id, number, 0).then_some(()).ok_or(Errno::NOENT)),
            outcome => outcome.map(drop),
        }
    }

    /// Puts `file` in the place of the caller's descriptor `number`.
    pub fn replace(&self, id: u64, file: BorrowedFd<'_>, number: RawFd, close_on_exec: bool) -> Result<()> {
        self.add(id, file, libc::SECCOMP_ADDFD_FLAG_SETFD, number, close_on_exec).map(drop)
    }

    fn add(
        &self,
        id: u64,
        file: BorrowedFd<'_>,
        flags: libc::c_ulong,
        number: RawFd,
        close_on_exec: bool,
    ) -> Result<i64> {
        let request = libc::seccomp_notif_addfd {
            id,
            flags: flags as u32,
            srcfd: file.as_raw_fd().cast_unsigned(),
            newfd: number.cast_unsigned(),
            newfd_flags: if close_on_exec { libc::O_CLOEXEC.cast_unsigned() } else { 0 },
        };
        // The kernel marks the call answered before it waits for the caller to take the descriptor.
        // If a signal cut that wait short, the call would return 0 as if it were one.
        let _shield = super::signals::SignalBlock::raise();
        // SAFETY: the kernel reads the one structure.
        check(unsafe { libc::ioctl(self.0.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_ADDFD, &raw const request) })
    }
}

fn retry(call: impl Fn() -> libc::c_int) -> Result<i64> {
    rustix::io::retry_on_intr(|| check(call()))
}
