//! System calls, made directly.

use alloc::ffi::CString;
use alloc::vec::Vec;
use core::ffi::CStr;

use crate::arch;

pub type Fd = i32;
pub type Result<T> = core::result::Result<T, Errno>;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Errno(pub i32);

pub const ENOENT: Errno = Errno(2);
pub const EFBIG: Errno = Errno(27);
const EINTR: Errno = Errno(4);
pub const EAGAIN: Errno = Errno(11);
pub const EACCES: Errno = Errno(13);
const ENAMETOOLONG: Errno = Errno(36);
pub const ECONNREFUSED: Errno = Errno(111);

pub const SIGHUP: u32 = 1;
pub const SIGINT: u32 = 2;
pub const SIGQUIT: u32 = 3;
pub const SIGTERM: u32 = 15;
pub const SIGCONT: u32 = 18;
pub const SIGTSTP: u32 = 20;
pub const SIGTTIN: u32 = 21;
pub const SIGTTOU: u32 = 22;
pub const SIGWINCH: u32 = 28;

pub const POLLIN: i16 = 1;
const POLLOUT: i16 = 4;
pub const POLLNVAL: i16 = 0x20;

pub const O_RDWR: usize = 2;
const O_NOCTTY: usize = 0o400;
const CLOEXEC: usize = 0o2_000_000;
const AT_FDCWD: usize = (-100_isize).cast_unsigned();
const SOL_SOCKET: usize = 1;
const PATH_MAX: usize = 4096;

/// A signal's place in a set.
pub const fn bit(signal: u32) -> u64 {
    1 << (signal - 1)
}

/// # Safety
/// Each argument that the call takes as a pointer must be valid for what it does there.
unsafe fn call<const N: usize>(number: usize, given: [usize; N]) -> Result<usize> {
    let mut arguments = [0; 6];
    arguments[..N].copy_from_slice(&given);
    loop {
        // SAFETY: the caller's promise.
        let status = unsafe { arch::syscall(number, arguments) };
        match Errno(status.wrapping_neg() as i32) {
            _ if !(-4095..0).contains(&status) => return Ok(status.cast_unsigned()),
            EINTR => {}
            errno => return Err(errno),
        }
    }
}

/// For calls that take only values.
fn plain<const N: usize>(number: usize, arguments: [usize; N]) -> Result<usize> {
    // SAFETY: this module passes no pointer here, and unmaps nothing.
    unsafe { call(number, arguments) }
}

fn address<T: ?Sized>(value: &T) -> usize {
    core::ptr::from_ref(value).cast::<u8>() as usize
}

fn address_mut<T: ?Sized>(value: &mut T) -> usize {
    core::ptr::from_mut(value).cast::<u8>() as usize
}

pub fn c_string(bytes: &[u8]) -> CString {
    CString::new(bytes).unwrap_or_default()
}

pub fn read(fd: Fd, buffer: &mut [u8]) -> Result<usize> {
    // SAFETY: the kernel writes within the buffer.
    unsafe { call(arch::READ, [fd as usize, address_mut(buffer), buffer.len()]) }
}

pub fn write_all(fd: Fd, mut bytes: &[u8]) -> Result<()> {
    while !bytes.is_empty() {
        // SAFETY: the kernel reads within the slice.
        match unsafe { call(arch::WRITE, [fd as usize, address(bytes), bytes.len()]) } {
            Err(EAGAIN) => poll(&mut [PollFd::new(fd, POLLOUT)], -1)?,
            written => bytes = &bytes[written?..],
        }
    }
    Ok(())
}

pub fn open(path: &[u8], flags: usize) -> Result<Fd> {
    let path = c_string(path);
    // SAFETY: the path ends in a NUL.
    unsafe { call(arch::OPENAT, [AT_FDCWD, address(&*path), flags | CLOEXEC | O_NOCTTY]) }.map(|fd| fd as Fd)
}

/// For descriptors that this crate opened.
pub fn close(fd: Fd) {
    let _ = plain(arch::CLOSE, [fd as usize]);
}

/// Lets go of the files behind inherited descriptors, leaving the numbers taken.
pub fn let_go(descriptors: impl Iterator<Item = Fd>) {
    let Ok(null) = open(b"/dev/null", O_RDWR) else { return };
    for fd in descriptors {
        let _ = plain(arch::DUP3, [null as usize, fd as usize, CLOEXEC]);
    }
    close(null);
}

/// Fails with [`EFBIG`] for a file larger than 64 KiB.
pub fn read_file(path: &[u8]) -> Result<Vec<u8>> {
    const LIMIT: usize = 65_536;
    let fd = open(path, 0)?;
    let (mut content, mut chunk) = (Vec::new(), [0; 1024]);
    let outcome = loop {
        match read(fd, &mut chunk) {
            Ok(count) if content.len() + count > LIMIT => break Err(EFBIG),
            Ok(count @ 1..) => content.extend(&chunk[..count]),
            outcome => break outcome,
        }
    };
    close(fd);
    outcome.map(|_| content)
}

/// The kernel's `struct stat`, at its largest.
pub struct KernelStat([u64; 18]);

impl KernelStat {
    pub fn of(fd: Fd) -> Result<Self> {
        let mut stat = Self([0; 18]);
        // SAFETY: the kernel fills that one structure.
        unsafe { call(arch::FSTAT, [fd as usize, address_mut(&mut stat.0)]) }.map(|_| stat)
    }

    pub fn at(path: &[u8]) -> Result<Self> {
        let (path, mut stat) = (c_string(path), Self([0; 18]));
        // SAFETY: the path ends in a NUL, and the kernel fills that one structure.
        unsafe { call(arch::FSTATAT, [AT_FDCWD, address(&*path), address_mut(&mut stat.0), 0]) }.map(|_| stat)
    }

    pub fn identity(&self) -> (u64, u64) {
        (self.0[0], self.0[1])
    }

    pub fn device(&self) -> u64 {
        self.0[arch::STAT_RDEV]
    }
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct PollFd {
    pub fd: Fd,
    events: i16,
    pub happened: i16,
}

impl PollFd {
    pub fn new(fd: Fd, events: i16) -> Self {
        Self { fd, events, happened: 0 }
    }
}

/// A negative time means no limit.
pub fn poll(watched: &mut [PollFd], milliseconds: isize) -> Result<()> {
    let mut time = [milliseconds / 1000, milliseconds % 1000 * 1_000_000];
    let limit = if milliseconds < 0 { 0 } else { address_mut(&mut time) };
    // SAFETY: the kernel stays within the slice, and the two words of the time.
    unsafe { call(arch::PPOLL, [address_mut(watched), watched.len(), limit]) }.map(drop)
}

/// Fresh zeroed pages, never given back.
pub fn map(length: usize) -> Result<usize> {
    const READ_WRITE: usize = 3;
    const PRIVATE_ANONYMOUS: usize = 0x22;
    plain(arch::MMAP, [0, length, READ_WRITE, PRIVATE_ANONYMOUS, usize::MAX, 0])
}

pub fn is_ignored(signal: u32) -> bool {
    let mut action = [0_usize; 4];
    // SAFETY: the kernel's `sigaction` is four words.
    unsafe { call(arch::RT_SIGACTION, [signal as usize, 0, address_mut(&mut action), 8]) }.is_ok()
        && action[0] == 1
}

pub fn set_ignored(signal: u32, ignored: bool) {
    let action = [usize::from(ignored), 0, 0, 0];
    // SAFETY: the kernel reads four words, and neither 0 nor 1 is a function to call.
    let _ = unsafe { call(arch::RT_SIGACTION, [signal as usize, address(&action), 0, 8]) };
}

/// Sets the calling thread's mask, and returns the old one.
pub fn set_mask(blocked: u64) -> u64 {
    const SET: usize = 2;
    let mut old = 0_u64;
    // SAFETY: the kernel reads and writes one word each.
    let _ = unsafe { call(arch::RT_SIGPROCMASK, [SET, address(&blocked), address_mut(&mut old), 8]) };
    old
}

pub fn pending_signals() -> u64 {
    let mut pending = 0_u64;
    // SAFETY: the kernel writes one word.
    let _ = unsafe { call(arch::RT_SIGPENDING, [address_mut(&mut pending), 8]) };
    pending
}

pub fn signal_fd(signals: u64) -> Result<Fd> {
    // SAFETY: the kernel reads one word.
    unsafe { call(arch::SIGNALFD4, [usize::MAX, address(&signals), 8, CLOEXEC]) }.map(|fd| fd as Fd)
}

pub fn kill(target: i32, signal: u32) {
    let _ = plain(arch::KILL, [target as usize, signal as usize]);
}

/// The kernel's `struct termios`.
#[repr(C)]
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Termios {
    pub input: u32,
    pub output: u32,
    pub control: u32,
    pub local: u32,
    line: u8,
    pub characters: [u8; 19],
}

pub fn terminal_settings(fd: Fd) -> Result<Termios> {
    let mut settings = Termios::default();
    // SAFETY: TCGETS fills that one structure.
    unsafe { call(arch::IOCTL, [fd as usize, 0x5401, address_mut(&mut settings)]) }.map(|_| settings)
}

pub fn set_terminal_settings(fd: Fd, settings: &Termios) -> Result<()> {
    // SAFETY: TCSETSW reads that one structure.
    unsafe { call(arch::IOCTL, [fd as usize, 0x5403, address(settings)]) }.map(drop)
}

pub fn foreground_group(fd: Fd) -> Result<i32> {
    let mut group = 0_i32;
    // SAFETY: TIOCGPGRP writes one int.
    unsafe { call(arch::IOCTL, [fd as usize, 0x540f, address_mut(&mut group)]) }.map(|_| group)
}

pub fn pipe() -> Result<[Fd; 2]> {
    let mut ends = [0; 2];
    // SAFETY: the kernel writes two ints.
    unsafe { call(arch::PIPE2, [address_mut(&mut ends), CLOEXEC]) }.map(|_| ends)
}

pub fn connect(path: &[u8]) -> Result<Fd> {
    const UNIX: u8 = 1;
    const STREAM: usize = 1;
    const SEND_TIMEOUT: usize = 21;
    if path.len() > 107 {
        return Err(ENAMETOOLONG);
    }
    let name = [&[UNIX, 0], path].concat();
    let socket = plain(arch::SOCKET, [UNIX.into(), STREAM | CLOEXEC])? as Fd;
    // A daemon that is stopped accepts nobody, and once its queue is full a connect would wait forever.
    // SAFETY: the kernel reads the two words of the time.
    let _ = unsafe {
        call(arch::SETSOCKOPT, [socket as usize, SOL_SOCKET, SEND_TIMEOUT, address(&[10_i64, 0]), 16])
    };
    // SAFETY: the kernel reads within the slice.
    let outcome = unsafe { call(arch::CONNECT, [socket as usize, address(name.as_slice()), name.len()]) };
    outcome.map(|_| socket).inspect_err(|_| close(socket))
}

/// Has the kernel mark all that is sent on `socket` with its sender.
pub fn pass_credentials(socket: Fd) -> Result<usize> {
    const PASS_CREDENTIALS: usize = 16;
    // SAFETY: the kernel reads the four bytes.
    unsafe { call(arch::SETSOCKOPT, [socket as usize, SOL_SOCKET, PASS_CREDENTIALS, address(&1_u32), 4]) }
}

/// Its process and its user.
pub fn peer(socket: Fd) -> Result<(i32, u32)> {
    const PEER_CREDENTIALS: usize = 17;
    let (mut credentials, mut length) = ([0_u32; 3], 12_u32);
    // SAFETY: the kernel writes at most `length` bytes.
    unsafe {
        call(
            arch::GETSOCKOPT,
            [
                socket as usize,
                SOL_SOCKET,
                PEER_CREDENTIALS,
                address_mut(&mut credentials),
                address_mut(&mut length),
            ],
        )
    }
    .map(|_| (credentials[0].cast_signed(), credentials[1]))
}

pub fn send(socket: Fd, bytes: &[u8], files: &[Fd]) -> Result<usize> {
    const NO_SIGNAL: usize = 0x4000;
    const RIGHTS: i32 = 1;
    // A `cmsghdr`, whose length takes two ints, and then the descriptors.
    let control = [&[16 + 4 * files.len() as i32, 0, SOL_SOCKET as i32, RIGHTS], files].concat();
    let control_length = if files.is_empty() { 0 } else { 4 * control.len() };
    let part = [address(bytes), bytes.len()];
    let message = [0, 0, address(&part), 1, address(control.as_slice()), control_length, 0];
    // SAFETY: `message` is laid out as a `msghdr`, and each pointer has its slice's length.
    unsafe { call(arch::SENDMSG, [socket as usize, address(&message), NO_SIGNAL]) }
}

/// Returns only if it failed.
pub fn execute(program: &[u8], argv: &[&CStr], environment: &[&CStr]) -> Errno {
    let pointers = |list: &[&CStr]| list.iter().map(|text| address(*text)).chain([0]).collect::<Vec<usize>>();
    let (program, argv, environment) = (c_string(program), pointers(argv), pointers(environment));
    // SAFETY: every string ends in a NUL, and both lists in a null pointer.
    unsafe {
        call(arch::EXECVE, [address(&*program), address(argv.as_slice()), address(environment.as_slice())])
    }
    .err()
    .unwrap_or(ENOENT)
}

/// Runs a program to its end. For the shim itself, which has one thread.
pub fn run(program: &[u8], argv: &[&CStr], environment: &[&CStr]) -> Result<()> {
    const SIGCHLD: usize = 17;
    match plain(arch::CLONE, [SIGCHLD])? {
        0 => exit(execute(program, argv, environment).0),
        child => plain(arch::WAIT4, [child, 0, 0, 0]).map(drop),
    }
}

pub fn exit(status: i32) -> ! {
    loop {
        let _ = plain(arch::EXIT_GROUP, [status as usize]);
    }
}

fn fetch_path(fetch: impl FnOnce(&mut [u8]) -> Result<usize>) -> Result<Vec<u8>> {
    let mut buffer = [0; PATH_MAX];
    fetch(&mut buffer).map(|length| buffer[..length].to_vec())
}

pub fn current_directory() -> Result<Vec<u8>> {
    fetch_path(|buffer| {
        // SAFETY: the kernel writes within the buffer. Its count includes the NUL.
        unsafe { call(arch::GETCWD, [address_mut(buffer), buffer.len()]) }.map(|length| length - 1)
    })
}

pub fn read_link(path: &[u8]) -> Result<Vec<u8>> {
    let path = c_string(path);
    // SAFETY: the path ends in a NUL, and the kernel writes within the buffer.
    fetch_path(|buffer| unsafe {
        call(arch::READLINKAT, [AT_FDCWD, address(&*path), address_mut(buffer), buffer.len()])
    })
}

pub fn umask() -> u32 {
    let mask = plain(arch::UMASK, [0o077]).unwrap_or(0o077);
    let _ = plain(arch::UMASK, [mask]);
    mask as u32
}

/// 0 also for a process that is favoured.
pub fn niceness() -> u64 {
    plain(arch::GETPRIORITY, [0, 0]).map_or(0, |priority| 20_u64.saturating_sub(priority as u64))
}

/// The mask of the CPUs that we may run on. It is empty if there are too many for `mask`.
pub fn cpus(mask: &mut [u8; 128]) -> &[u8] {
    // SAFETY: the kernel writes at most that many bytes.
    let length = unsafe { call(arch::SCHED_GETAFFINITY, [0, mask.len(), address_mut(mask)]) };
    &mask[..length.unwrap_or(0)]
}

/// The soft and the hard limit.
pub fn limit(resource: usize) -> Result<[u64; 2]> {
    let mut limits = [0; 2];
    // SAFETY: the kernel writes two words.
    unsafe { call(arch::GETRLIMIT, [resource, address_mut(&mut limits)]) }.map(|_| limits)
}

pub fn forbid_core_dump() {
    const SET_DUMPABLE: usize = 4;
    let _ = prctl(SET_DUMPABLE);
}

pub(crate) fn prctl(option: usize) -> Result<usize> {
    plain(arch::PRCTL, [option])
}

pub fn process_id() -> i32 {
    plain(arch::GETPID, []).unwrap_or(0) as i32
}

pub fn process_group() -> i32 {
    plain(arch::GETPGID, [0]).unwrap_or(0) as i32
}

pub fn user_id() -> u32 {
    plain(arch::GETEUID, []).map_or(u32::MAX, |uid| uid as u32)
}
