//! ptrace requests. Those for one tracee must all come from one thread.

use libc::user_regs_struct as Registers;
use rustix::io::{Errno, Result};

use super::{Pid, check};

/// For requests whose `data` is a value.
fn request(request: libc::c_uint, pid: Pid, address: u64, data: u64) -> Result<()> {
    // SAFETY: `address` is the tracee's, and none of these requests reads `data` as a pointer.
    check(unsafe { libc::ptrace(request, pid, address, data) }).map(drop)
}

/// Attaches without stopping the thread. It stops after an exec, and dies if we do.
pub fn seize(thread: Pid, options: i32) -> Result<()> {
    request(
        libc::PTRACE_SEIZE,
        thread,
        0,
        (options | libc::PTRACE_O_TRACEEXEC | libc::PTRACE_O_EXITKILL) as u64,
    )
}

/// With `to_next_call`, it stops again where a call starts or ends.
pub fn resume(thread: Pid, to_next_call: bool, signal: libc::c_int) -> Result<()> {
    request(if to_next_call { libc::PTRACE_SYSCALL } else { libc::PTRACE_CONT }, thread, 0, signal as u64)
}

/// Leaves a thread stopped until its process is continued.
pub fn listen(thread: Pid) -> Result<()> {
    request(libc::PTRACE_LISTEN, thread, 0, 0)
}

pub fn interrupt(thread: Pid) -> Result<()> {
    request(libc::PTRACE_INTERRUPT, thread, 0, 0)
}

pub fn detach(thread: Pid, signal: libc::c_int) -> Result<()> {
    request(libc::PTRACE_DETACH, thread, 0, signal as u64)
}

/// It reaches read-only code too.
pub fn write(thread: Pid, address: u64, bytes: &[u8]) -> Result<()> {
    let poke = |at: u64, word: [u8; 8]| request(libc::PTRACE_POKEDATA, thread, at, u64::from_ne_bytes(word));
    let Some(&last) = bytes.last_chunk() else {
        // Less than a word, so its neighbours must be written back.
        return bytes.iter().zip(address..).try_for_each(|(&byte, at)| {
            let mut word = [0; 8];
            // SAFETY: the kernel, unlike the C library's wrapper, stores the word where `data` points.
            check(unsafe {
                libc::syscall(libc::SYS_ptrace, libc::PTRACE_PEEKDATA, thread, at & !7, &raw mut word)
            })?;
            word[at as usize % 8] = byte;
            poke(at & !7, word)
        });
    };
    let (words, rest) = bytes.as_chunks();
    words.iter().zip((address..).step_by(8)).try_for_each(|(&word, at)| poke(at, word))?;
    if rest.is_empty() { Ok(()) } else { poke(address + bytes.len() as u64 - 8, last) }
}

/// The registers of a stopped thread. It fails with ENOEXEC for a 32-bit one.
pub fn registers(thread: Pid) -> Result<Registers> {
    // SAFETY: the structure is all integers.
    let mut registers: Registers = unsafe { std::mem::zeroed() };
    transfer(libc::PTRACE_GETREGSET, thread, libc::NT_PRSTATUS, &mut registers).map(|()| registers)
}

pub fn set_registers(thread: Pid, registers: &Registers) -> Result<()> {
    transfer(libc::PTRACE_SETREGSET, thread, libc::NT_PRSTATUS, &mut { *registers })
}

/// For a thread at the start of a call, which becomes the call `number`.
pub fn set_call(thread: Pid, registers: &Registers, number: i64) -> Result<()> {
    const NT_ARM_SYSTEM_CALL: i32 = 0x404;
    set_registers(thread, registers)?;
    if cfg!(target_arch = "aarch64") {
        transfer(libc::PTRACE_SETREGSET, thread, NT_ARM_SYSTEM_CALL, &mut (number as i32))?;
    }
    Ok(())
}

/// `T` must be all integers.
fn transfer<T>(request: libc::c_uint, thread: Pid, set: i32, registers: &mut T) -> Result<()> {
    let mut buffer = libc::iovec { iov_len: size_of::<T>(), iov_base: (&raw mut *registers).cast() };
    // SAFETY: the kernel touches no more of `registers` than `buffer` says it has.
    check(unsafe { libc::ptrace(request, thread, set as usize, &raw mut buffer) })?;
    // After a write, gVisor reports what is left and not what it took.
    if request == libc::PTRACE_SETREGSET || buffer.iov_len == size_of::<T>() {
        Ok(())
    } else {
        Err(Errno::NOEXEC)
    }
}

/// For requests that read or write at most `N` words, and whose `address` is that size or unused.
fn exchange<const N: usize>(request: libc::c_uint, thread: Pid, mut words: [u64; N]) -> Result<[u64; N]> {
    // SAFETY: see above.
    check(unsafe { libc::ptrace(request, thread, size_of_val(&words), &raw mut words) }).map(|_| words)
}

pub fn signal_mask(thread: Pid) -> Result<u64> {
    exchange(libc::PTRACE_GETSIGMASK, thread, [0]).map(|[mask]| mask)
}

pub fn set_signal_mask(thread: Pid, mask: u64) -> Result<()> {
    exchange(libc::PTRACE_SETSIGMASK, thread, [mask]).map(drop)
}

/// At the end of an exec, the thread that made it; at a birth, the new one.
pub fn other_thread(process: Pid) -> Result<Pid> {
    exchange(libc::PTRACE_GETEVENTMSG, process, [0]).map(|[thread]| thread as Pid)
}

/// Whether it is stopped where a call starts or ends.
pub fn is_at_call(thread: Pid) -> bool {
    exchange(libc::PTRACE_GETSIGINFO, thread, [0; 16])
        .is_ok_and(|info| info[1] as i32 == libc::SIGTRAP | 0x80)
}

/// A call that is about to be made.
#[derive(Debug, Clone, Copy)]
pub struct SyscallEntry {
    pub architecture: u32,
    pub number: i64,
    pub arguments: [u64; 6],
}

/// `None` unless the thread is at the start of a call. It fails with EIO where the host cannot tell.
pub fn entry(thread: Pid) -> Result<Option<SyscallEntry>> {
    let [head, _, _, number, arguments @ ..] = exchange(libc::PTRACE_GET_SYSCALL_INFO, thread, [0; 10])?;
    let is_entry = matches!(head as u8, libc::PTRACE_SYSCALL_INFO_ENTRY | libc::PTRACE_SYSCALL_INFO_SECCOMP);
    Ok(is_entry.then_some(SyscallEntry {
        architecture: (head >> 32) as u32,
        number: (number as i32).into(),
        arguments,
    }))
}

/// A tracee of this thread that has stopped or ended, with its wait status. It fails with EAGAIN if
/// there is none yet and it is not to wait.
pub fn next_change(waits: bool) -> Result<(Pid, i32)> {
    let (mut status, options) = (0, libc::__WALL | libc::__WNOTHREAD | if waits { 0 } else { libc::WNOHANG });
    // SAFETY: the kernel writes only to that local.
    match check(unsafe { libc::waitpid(-1, &mut status, options) })? {
        0 => Err(Errno::AGAIN),
        thread => Ok((thread as Pid, status)),
    }
}
