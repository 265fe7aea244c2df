//! Making, confining and waiting for processes.

use std::cell::Cell;
use std::ffi::{CStr, CString};
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};

use rustix::io::{Errno, Result};

use super::{Pid, check};

/// Runs `child` in a copy of this process, which then exits.
///
/// Only the helper processes call this, and they have a single thread whenever they do.
pub fn fork(child: impl FnOnce() -> i32) -> Result<Pid> {
    // SAFETY: with no other thread, no lock is held in the copy.
    match check(unsafe { libc::fork() })? {
        0 => exit(child()),
        pid => Ok(pid as Pid),
    }
}

pub fn exit(status: i32) -> ! {
    // SAFETY: it ends the process and runs nothing.
    unsafe { libc::_exit(status) }
}

/// Runs `child` in a new process that borrows this one's memory, and waits until it has called
/// `execve` or returned. That spares copying page tables. The caller must have no signal handlers.
pub fn vfork(mut child: &mut dyn FnMut() -> i32) -> Result<Pid> {
    extern "C" fn enter(closure: *mut libc::c_void) -> libc::c_int {
        // SAFETY: this is the pointer passed below, and its owner is suspended.
        unsafe { (*closure.cast::<&mut dyn FnMut() -> i32>())() }
    }
    let mut stack = Vec::<u128>::with_capacity(16 << 10);
    let top = stack.spare_capacity_mut().as_mut_ptr_range().end;
    let flags = libc::CLONE_VM | libc::CLONE_VFORK | libc::SIGCHLD;
    // SAFETY: the child has a stack of its own, and this thread sleeps for as long as the child
    // can touch their memory.
    check(unsafe { libc::clone(enter, top.cast(), flags, (&raw mut child).cast()) }).map(|pid| pid as Pid)
}

/// A list of strings in the form that `execve` takes.
pub struct Strings {
    _owned: Vec<CString>,
    pointers: Vec<*const libc::c_char>,
}

impl Strings {
    pub fn new<'a>(strings: impl IntoIterator<Item = &'a [u8]>) -> Result<Self> {
        let owned: Vec<CString> = strings
            .into_iter()
            .map(CString::new)
            .collect::<std::result::Result<_, _>>()
            .map_err(|_| Errno::INVAL)?;
        let pointers = owned.iter().map(|string| string.as_ptr()).chain([std::ptr::null()]).collect();
        Ok(Self { _owned: owned, pointers })
    }
}

/// Returns only if it failed.
pub fn execute(program: &CStr, argv: &Strings, environment: &Strings) -> Errno {
    // SAFETY: both lists end in a null pointer, and own the strings that they point to.
    let status =
        unsafe { libc::execve(program.as_ptr(), argv.pointers.as_ptr(), environment.pointers.as_ptr()) };
    check(status).err().unwrap_or(Errno::IO)
}

/// Makes `number` a copy of `file`, or closes it. For a process that is about to call `execve`, in
/// which no owner of the old descriptor will run again.
pub fn place(file: Option<BorrowedFd<'_>>, number: RawFd) -> Result<()> {
    // SAFETY: see above; no memory is passed.
    check(unsafe { file.map_or_else(|| libc::close(number), |file| libc::dup2(file.as_raw_fd(), number)) })
        .map(drop)
}

/// Closes whatever was inherited beyond the standard three. For the start of `main`.
pub fn close_inherited() {
    let listed = std::fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    let numbers: Vec<RawFd> = listed.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
    for number in numbers.into_iter().filter(|&number| number > 2) {
        // SAFETY: this early, nothing in the process owns a descriptor.
        unsafe { libc::close(number) };
    }
}

/// Writes as much of `name` as fits over the first word of this process's command line. For a helper.
pub fn rename(name: &[u8]) {
    unsafe extern "C" {
        static program_invocation_name: *mut libc::c_char;
    }
    // SAFETY: the C library points it at that word, which is writable, and which no other thread can be reading.
    let word = unsafe {
        std::slice::from_raw_parts_mut(program_invocation_name.cast(), libc::strlen(program_invocation_name))
    };
    word.iter_mut()
        .zip(name.iter().chain(std::iter::repeat(&0)))
        .for_each(|(old, new): (&mut u8, _)| *old = *new);
}

/// `setsid`. gVisor returns 0 for the new id, which rustix takes to be impossible.
pub fn lead_session() -> Result<()> {
    // SAFETY: no memory is passed.
    check(unsafe { libc::setsid() }).map(drop)
}

/// Sets a limit, or as much of it as the present hard limit allows.
pub fn limit(resource: u32, soft: u64, hard: u64) {
    let mut current = libc::rlimit64 { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: the kernel writes, and then reads, one structure.
    unsafe {
        if libc::getrlimit64(resource, &mut current) == 0 {
            let hard = hard.min(current.rlim_max);
            libc::setrlimit64(resource, &libc::rlimit64 { rlim_cur: soft.min(hard), rlim_max: hard });
        }
    }
}

/// A child that has changed state, with its wait status and what it used.
pub fn wait(which: Pid, options: libc::c_int) -> Result<Option<(Pid, libc::c_int, libc::rusage)>> {
    let mut status = 0;
    // SAFETY: all zeroes is a valid `rusage`.
    let mut usage: libc::rusage = unsafe { std::mem::zeroed() };
    // SAFETY: the kernel writes only to these two locals.
    let pid =
        rustix::io::retry_on_intr(|| check(unsafe { libc::wait4(which, &mut status, options, &mut usage) }))?;
    Ok((pid != 0).then_some((pid as Pid, status, usage)))
}

/// Gives the calling thread its own umask and working directory.
pub fn unshare_directories() -> Result<()> {
    // SAFETY: unlike CLONE_FILES, this flag takes nothing away that another thread relies on.
    check(unsafe { libc::unshare(libc::CLONE_FS) }).map(drop)
}

/// Gives a process that has one thread a mount namespace of its own and, if asked, a user namespace.
pub fn unshare_mounts(with_user_namespace: bool) -> Result<()> {
    let flags = libc::CLONE_NEWNS | if with_user_namespace { libc::CLONE_NEWUSER } else { 0 };
    // SAFETY: neither flag touches memory or descriptors.
    check(unsafe { libc::unshare(flags) }).map(drop)
}

/// Sets the umask of this thread alone, so that the file system applies it, or a default ACL in its place.
pub fn set_umask(umask: u32) -> Result<()> {
    thread_local! {
        static CURRENT: Cell<Option<u32>> = const { Cell::new(None) };
    }
    if CURRENT.get().is_none() {
        unshare_directories()?;
    }
    if CURRENT.replace(Some(umask)) != Some(umask) {
        rustix::process::umask(rustix::fs::Mode::from_raw_mode(umask));
    }
    Ok(())
}

/// Has `command` start in a terminal session of its own.
pub fn detach(command: &mut std::process::Command) {
    // SAFETY: the child only makes one system call.
    unsafe { std::os::unix::process::CommandExt::pre_exec(command, || Ok(lead_session()?)) };
}

/// Runs `work` on a new thread, so that what it changes of that thread ends with it.
pub fn on_own_thread<T: Send>(work: impl FnOnce() -> T + Send) -> std::io::Result<T> {
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().spawn_scoped(scope, work)?;
        thread.join().map_err(|_| std::io::Error::other("a thread failed"))
    })
}
