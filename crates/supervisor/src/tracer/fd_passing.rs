//! Moving descriptors into and out of a tracee, over a socket that its process keeps until it execs.
//!
//! Its other threads can swap any descriptor and change any writable memory under a call that we have it
//! make. So each call is one that gains them nothing. A receive never does. The one `bind` and the
//! sends read their addresses from the fixed page, and a send with no address is no more than a write.
//! What a send carries may be any descriptor of theirs, and the brokers judge the one that arrives.

use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd, RawFd};

use agentsh_base::files::inode;
use agentsh_sys as sys;
use agentsh_sys::memory::{FIXED, Memory};
use agentsh_sys::{Pid, procfs, ptrace};
use rustc_hash::FxHashMap;
use rustix::io::{Errno, Result};
use rustix::net::{
    self, AddressFamily, SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags,
    SocketType,
};

use super::stopped::{Stopped, Stops};
use crate::launch::channel;

/// Out of the way of low numbers, and within the table that a process starts with: to grow that of a
/// threaded one takes the kernel milliseconds.
const LOWEST_NUMBER: u64 = 57;

const PAGE: u64 = 4096;
/// Offsets in the fixed page, after the `msghdr` of a send: the one `iovec`, and an address.
const PART: u64 = HEADER_BYTES;
const ADDRESS: u64 = PART + 16;
/// In the writable page, after the `msghdr` of a receive: the control data, and the byte sent.
const CONTROL: u64 = HEADER_BYTES;
const BYTE: u64 = CONTROL + CONTROL_BYTES;
const HEADER_BYTES: u64 = 56;
const CONTROL_BYTES: u64 = 24;

/// A `cmsghdr` for one descriptor.
const RIGHTS: [u64; 2] = [20, libc::SOL_SOCKET as u64 | (libc::SCM_RIGHTS as u64) << 32];

struct FdSocket {
    ours: OwnedFd,
    /// The number and the identity of the tracee's end.
    number: u64,
    identity: (u64, u64),
}

#[derive(Default)]
pub struct FdPassing {
    /// By process.
    lines: FxHashMap<Pid, FdSocket>,
    processes: FxHashMap<Pid, Pid>,
}

fn header() -> [u64; 7] {
    [0, 0, FIXED.page + PART, 1, FIXED.end + CONTROL, CONTROL_BYTES, 0]
}

fn bytes(words: &[u64]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_ne_bytes()).collect()
}

impl FdPassing {
    /// For a thread that has ended, or has just made an exec.
    pub fn forget(&mut self, thread: Pid) {
        self.lines.remove(&thread);
        self.processes.remove(&thread);
    }

    /// Returns the number that `file` has got, which is the lowest that was free.
    pub fn give(
        &mut self,
        at: (&mut Stopped, &mut Stops),
        file: BorrowedFd<'_>,
        close_on_exec: bool,
    ) -> Result<u64> {
        self.over_line(at, |stopped, stops, line| {
            post(line.ours.as_fd(), None, file)?;
            receive(stopped, stops, line.number, close_on_exec)
        })
    }

    pub fn take(&mut self, at: (&mut Stopped, &mut Stops), number: RawFd) -> Result<OwnedFd> {
        if procfs::lacks_descriptor(at.0.thread, number) {
            return Err(Errno::BADF);
        }
        self.over_line(at, |stopped, stops, line| {
            stopped.write(stops, FIXED.end + CONTROL, &bytes(&[RIGHTS[0], RIGHTS[1], number as u64]))?;
            let flags = (libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL) as u64;
            stopped.make(stops, libc::SYS_sendmsg, &[line.number, FIXED.page, flags])?;
            let mut files = Vec::new();
            channel::receive_some(&line.ours, &mut [0], &mut files).map_err(|_| Errno::BADF)?;
            files.pop().ok_or(Errno::BADF)
        })
    }

    fn over_line<T>(
        &mut self,
        (stopped, stops): (&mut Stopped, &mut Stops),
        work: impl FnOnce(&mut Stopped, &mut Stops, &FdSocket) -> Result<T>,
    ) -> Result<T> {
        let thread = stopped.thread;
        let process = self.processes.get(&thread).map_or_else(|| procfs::process_of(thread), |&it| Ok(it))?;
        self.processes.insert(thread, process);
        // The program may have closed its end, and have something else under that number.
        let is_intact = |line: &FdSocket| {
            procfs::descriptor_stat(thread, line.number as RawFd).map(|it| inode(&it)) == Ok(line.identity)
        };
        let line =
            self.lines.remove(&process).filter(is_intact).map_or_else(|| connect(stopped, stops), Ok)?;
        let outcome = work(stopped, stops, &line);
        if matches!(outcome, Ok(_) | Err(Errno::MFILE)) {
            self.lines.insert(process, line);
        } else {
            // A message may be left in it.
            let _ = stopped.make(stops, libc::SYS_close, &[line.number]);
        }
        outcome
    }
}

fn post(socket: BorrowedFd<'_>, to: Option<&SocketAddrUnix>, file: BorrowedFd<'_>) -> Result<()> {
    let (mut space, files) = ([MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))], [file]);
    let (mut control, data) = (SendAncillaryBuffer::new(&mut space), [IoSlice::new(&[0])]);
    control.push(SendAncillaryMessage::ScmRights(&files));
    match to {
        Some(address) => net::sendmsg_addr(socket, address, &data, &mut control, SendFlags::NOSIGNAL),
        None => net::sendmsg(socket, &data, &mut control, SendFlags::NOSIGNAL),
    }
    .map(drop)
}

fn receive(stopped: &mut Stopped, stops: &mut Stops, socket: u64, close_on_exec: bool) -> Result<u64> {
    stopped.write(stops, FIXED.end, &bytes(&[&header()[..], &[0; 3]].concat()))?;
    let flags = libc::MSG_DONTWAIT | if close_on_exec { libc::MSG_CMSG_CLOEXEC } else { 0 };
    stopped.make(stops, libc::SYS_recvmsg, &[socket, FIXED.end, flags as u64])?;
    let mut control = [0; CONTROL_BYTES as usize];
    Memory::of(stopped.thread).read(FIXED.end + CONTROL, &mut control)?;
    // The kernel drops a descriptor for which there is no room.
    let number =
        control.strip_prefix(bytes(&RIGHTS).as_slice()).and_then(<[u8]>::first_chunk).ok_or(Errno::MFILE)?;
    Ok(u32::from_ne_bytes(*number).into())
}

/// Whether the program itself is linked where our pages go.
fn is_in_the_way(thread: Pid) -> bool {
    // Mappings are listed from the lowest up, and ours have no file.
    let mut lowest = [0; 512];
    let maps = procfs::open_file(rustix::fs::CWD, &format!("/proc/{thread}/maps"));
    let length = maps.and_then(|maps| rustix::io::read(maps, &mut lowest)).unwrap_or(0);
    String::from_utf8_lossy(&lowest[..length]).lines().any(|line| {
        let start = line.split_once('-').and_then(|(start, _)| u64::from_str_radix(start, 16).ok());
        start.is_some_and(|start| start <= FIXED.end) && line.contains('/')
    })
}

/// Landlock lets no tracee dial us, so it binds a socket for a moment, and is sent the line's end there.
fn connect(stopped: &mut Stopped, stops: &mut Stops) -> Result<FdSocket> {
    if is_in_the_way(stopped.thread) {
        return Err(Errno::NOMEM);
    }
    let flags = (libc::MAP_FIXED | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS) as u64;
    for (page, access) in [(FIXED.page, libc::PROT_READ), (FIXED.end, libc::PROT_READ | libc::PROT_WRITE)] {
        // A filter of its own can feign success, but not with this result.
        if stopped.make(stops, libc::SYS_mmap, &[page, PAGE, access as u64, flags, u64::MAX, 0])? != page {
            return Err(Errno::NOMEM);
        }
    }
    let name = format!("agentsh-line:{:016x}", sys::random()?);
    let address = [&(libc::AF_UNIX as u16).to_ne_bytes()[..], &[0], name.as_bytes()].concat();
    ptrace::write(
        stopped.thread,
        FIXED.page,
        &[bytes(&header()), bytes(&[FIXED.end + BYTE, 1]), address.clone()].concat(),
    )?;

    let ours = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let sender = net::socket_with(AddressFamily::UNIX, SocketType::DGRAM, ours, None)?;
    let (ours, theirs) = net::socketpair(AddressFamily::UNIX, SocketType::DGRAM, ours, None)?;
    let identity = inode(&rustix::fs::fstat(&theirs)?);
    let kind = (libc::SOCK_DGRAM | libc::SOCK_CLOEXEC) as u64;
    let door = stopped.make(stops, libc::SYS_socket, &[libc::AF_UNIX as u64, kind, 0])?;
    let received = stopped
        .make(stops, libc::SYS_bind, &[door, FIXED.page + ADDRESS, address.len() as u64])
        .and_then(|_| {
            post(sender.as_fd(), Some(&SocketAddrUnix::new_abstract_name(name.as_bytes())?), theirs.as_fd())?;
            receive(stopped, stops, door, true)
        });
    stopped.make(stops, libc::SYS_close, &[door])?;
    let low = received?;
    let number =
        match stopped.make(stops, libc::SYS_fcntl, &[low, libc::F_DUPFD_CLOEXEC as u64, LOWEST_NUMBER]) {
            Ok(high) => stopped.make(stops, libc::SYS_close, &[low]).map(|_| high)?,
            Err(_) => low,
        };
    Ok(FdSocket { ours, number, identity })
}
